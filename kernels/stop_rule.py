"""How long to warm, heat and sample. Nothing here knows a device."""

import math
import statistics
import time
from collections.abc import Callable

# Times `count` samples in a row, each of `repeats` units of work, and returns each sample's seconds.
Sampler = Callable[[int, int], list[float]]

_SHORTEST_SAMPLE_S = 0.004
_USUAL_SAMPLES, _ENOUGH_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 50, 10, 3, 200
_TIME_CAP = 3.0  # times the seconds asked for, which a slow case may take to reach enough samples
_HEAT_ROUND_S = 0.5
_SETTLED = 0.02


def warm_up(sample: Sampler, seconds: float) -> float:
    """Keep the device busy for about so long. Returns the time of one unit."""
    unit_s = max(sample(1, 1)[0], 1e-7)
    repeats = math.ceil(_SHORTEST_SAMPLE_S / unit_s)
    count = min(int(seconds / (repeats * unit_s)), _MOST_SAMPLES)
    return max(statistics.median(sample(repeats, count)) / repeats, 1e-7) if count else unit_s


def heat(sample: Sampler, seconds: float, clock_hz: Callable[[], float | None]) -> None:
    """Load the GPU for `seconds`, and then until the clock has settled, or three times as long has passed."""
    start = time.monotonic()
    # With one unit queued ahead, the host's clock bounds a timer that reads too little, which would heat for ever.
    unit_s = max(warm_up(sample, 0.0), (time.monotonic() - start) / 2)
    repeats = math.ceil(_HEAT_ROUND_S / unit_s)
    rounds = math.ceil(seconds / (repeats * unit_s))
    clocks: list[float] = []
    for done in range(1, 3 * rounds + 1):
        sample(repeats, 1)
        clocks = [*clocks[-2:], clock_hz() or 0.0]
        if done >= rounds and max(clocks) - min(clocks) <= _SETTLED * max(clocks):
            return


def sample_sizes(unit_s: float, seconds: float, *, burst: bool = False) -> tuple[int, int]:
    """The units in each sample, and the number of samples.

    A burst is as short as can be timed well, and there are just enough of them.
    """
    repeats = math.ceil(max(_SHORTEST_SAMPLE_S, 0 if burst else seconds / _USUAL_SAMPLES) / unit_s)
    sample_s = repeats * unit_s
    wanted = _ENOUGH_SAMPLES if burst else max(_ENOUGH_SAMPLES, math.ceil(seconds / sample_s))
    return repeats, max(_FEWEST_SAMPLES, min(wanted, int(_TIME_CAP * seconds / sample_s)))
