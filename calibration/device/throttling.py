"""Which cases a GPU's thermal or hardware slowdown really slowed.

A healthy GPU raises these flags for a moment now and then, so a flag alone proves nothing. The power cap is not among
them: every GPU reaches it under a sustained GEMM.
"""

import statistics
from collections.abc import Collection, Sequence

from roofcal.calibration.device.cases import label
from roofcal.results.schema.device import CaseSamples, Telemetry

SLOWDOWNS = ("hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake")
_LASTING_SHARE = 0.25  # of a case's polls
_LASTING_POLLS = 2  # in the whole run: a short case, or a slow NVML, has so few that one poll is a large share
_MEDIAN_SHARE = 0.5  # a shorter slowdown cannot move a case's median time
_CLOCK_DROP = 0.95
_LOWEST_CAPPED_CLOCK = 0.65  # of the maximum. Under its power cap an H200 is reported to hold about 75%.


def lasting(reading: Telemetry, reasons: Collection[str]) -> list[str]:
    """The throttle reasons, of those given, that held for a good part of a case."""
    return [reason for reason in reasons if reading.throttle.get(reason, 0) >= _LASTING_SHARE]


def slowdown_share(reading: Telemetry) -> float:
    return max(reading.throttle.get(reason, 0) for reason in SLOWDOWNS)


def _usual_clock_hz(reading: Telemetry, unflagged: Sequence[Telemetry], max_clock_hz: float | None) -> float | None:
    """The clock to expect without a slowdown: that of the other cases that were, or were not, at the power cap."""
    capped = lasting(reading, ["power_cap"])
    clocks = [other.sm_clock_hz for other in unflagged if other.sm_clock_hz and lasting(other, ["power_cap"]) == capped]
    if clocks:
        return min(clocks) if capped else statistics.median(clocks)
    return max_clock_hz and max_clock_hz * (_LOWEST_CAPPED_CLOCK if capped else 1)


def slowed_cases(
    samples: Sequence[CaseSamples], late: Collection[str], max_clock_hz: float | None
) -> list[CaseSamples]:
    """The flagged cases whose clock fell, or whose label is in `late`: a power brake need not show in the clock.

    Where the clock cannot be judged, a flag that lasted for half of a case is believed.
    """
    readings = [(sample, sample.telemetry) for sample in samples if sample.telemetry]
    unflagged = [reading for _, reading in readings if not lasting(reading, SLOWDOWNS)]

    def was_slowed(sample: CaseSamples, reading: Telemetry) -> bool:
        clock, usual = reading.sm_clock_hz, _usual_clock_hz(reading, unflagged, max_clock_hz)
        if clock and usual and clock < _CLOCK_DROP * usual:
            return True
        suspect = label(sample.case, sample.card) in late or not (clock and usual)
        return suspect and slowdown_share(reading) >= _MEDIAN_SHARE

    slowed = [(s, reading) for s, reading in readings if lasting(reading, SLOWDOWNS) and was_slowed(s, reading)]
    polls = sum(round(slowdown_share(reading) * reading.polls) for _, reading in slowed)
    return [sample for sample, _ in slowed] if polls >= _LASTING_POLLS else []
