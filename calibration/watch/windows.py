"""From readings of a server's counters to windows: a few seconds of one server's work, as sums that can be added."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from roofcal.calibration.specs.engines.engine import ITLS_UP_TO

WINDOW_S = 4.0
MOST_WINDOWS = 8000  # in memory. Beyond that, neighbours are merged.

# One scrape, by the keys of `Metrics.counters`, summed over the server's data-parallel ranks. `ranks` counts those.
Reading = Mapping[str, float]
GAUGES = ("ranks", "running", "waiting", "kv_usage", "context_tokens", "started")


class MetricsWindow(NamedTuple):
    """The growth of each counter, and the integral of each gauge over time (`running_s` is in request-seconds)."""

    source: float
    start_s: float
    end_s: float
    # The next three are maxima, not sums.
    peak_running: float = 0.0
    longest_itl_above_s: float = 0.0  # the bounds of its histogram bucket. Both are 0 where there is none.
    longest_itl_below_s: float = 0.0
    seconds: float = 0.0  # that were watched. A restart leaves a hole between the start and the end.
    idle_readings: float = 0.0
    steps: float = 0.0  # in which a rank's batch decoded. 0 where the engine does not count them.
    decodes: float = 0.0  # the sum of those batches' sizes
    decode_tokens: float = 0.0  # more than `decodes` under speculative decoding
    itl_s: float = 0.0
    itl_tokens: float = 0.0  # that `itl_s` covers
    prompts: float = 0.0
    unfinished: float = 0.0  # the growth in requests whose prompt is counted, and only part of their reply
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0
    ttft_s: float = 0.0
    ttft_count: float = 0.0
    preemptions: float = 0.0
    # The histogram of prompt lengths: its count, and the sums of its buckets' midpoints and of their squares.
    length_count: float = 0.0
    length_sum: float = 0.0
    length_squares: float = 0.0
    running_s: float = 0.0
    waiting_s: float = 0.0
    kv_usage_s: float = 0.0
    context_s: float = 0.0  # the running requests' KV lengths, with a shared prefix counted for each of them
    context_doubt_s: float = 0.0  # by how much that could be off
    capped_s: float = 0.0  # in which requests waited though the KV cache had room
    capped_running_s: float = 0.0

    @property
    def replies(self) -> float:
        """The whole replies that the decoded tokens make up. One in flight is half done, on average."""
        return max(self.prompts - self.unfinished / 2, self.prompts / 2)

    @property
    def prompt_spread(self) -> float:
        """The mean square of the prompts' lengths, over the square of their mean."""
        return max(1.0, self.length_count * self.length_squares / self.length_sum**2) if self.length_sum else 1.0


def total(windows: Iterable[MetricsWindow]) -> MetricsWindow:
    """Add up one or more windows."""
    source, starts, *others = zip(*windows, strict=True)
    return MetricsWindow(source[0], min(starts), *map(max, others[:4]), *map(sum, others[4:]))


def merged(windows: Iterable[MetricsWindow], key: Callable[[MetricsWindow], Hashable]) -> list[MetricsWindow]:
    """Add up the windows that share a key, and order the sums by time."""
    sums: dict[Hashable, MetricsWindow] = {}
    for window in windows:
        group = key(window)
        sums[group] = total([sums[group], window]) if group in sums else window
    return sorted(sums.values(), key=lambda window: (window.end_s, window.source))


def widened(windows: Iterable[MetricsWindow], width_s: float) -> list[MetricsWindow]:
    """Merge each source's windows into ones of about this width."""
    return merged(windows, lambda window: (window.source, (window.start_s + window.end_s) / 2 // width_s))


class Windows:
    """All the windows of a watch, in bounded memory."""

    def __init__(self) -> None:
        self.count = 0  # that were added
        self._values, self._width_s = array("d"), WINDOW_S

    def add(self, window: MetricsWindow) -> None:
        self.count += 1
        self._values.extend(window)
        if len(self._values) > MOST_WINDOWS * len(window):
            self._width_s *= 2
            self._values = array("d", (value for wider in widened(self, self._width_s) for value in wider))

    def __iter__(self) -> Iterator[MetricsWindow]:
        size = len(MetricsWindow._fields)
        return (MetricsWindow._make(self._values[at : at + size]) for at in range(0, len(self._values), size))


class _Context(NamedTuple):
    tokens: float
    doubt: float


class Tracker:
    """Follows one server's readings, and closes a window every few seconds."""

    def __init__(self, source: int, kv_tokens: float) -> None:
        """`kv_tokens` is the size of one rank's KV cache."""
        self.source, self.kv_tokens = source, kv_tokens
        self.readings = self.restarts = self.damaged = 0
        self._last: tuple[float, Reading, _Context] | None = None
        self._open: MetricsWindow | None = None
        self._lost = (0.0, 0.0)  # requests, and their tokens, that started and never finished
        self._unprefilled: deque[float] = deque(maxlen=15)
        self._recent = MetricsWindow(source, 0, 0)  # the last minute or so

    def add(self, at_s: float, reading: Reading) -> MetricsWindow | None:
        """Take the next reading, and return the window that it closes."""
        if self._last and at_s <= self._last[0]:
            return None
        self.readings += 1
        if self._last and _restarted(self._last[1], reading):
            self.restarts, self._last, self._lost = self.restarts + 1, None, (0.0, 0.0)
        # A counter that the last page lacked may hold a whole lifetime's count, so it too starts a new baseline.
        if self._last is None or _gained_a_counter(self._last[1], reading):
            self._last = at_s, reading, self._context(reading)
            return None
        then_s, then, then_context = self._last
        if _counting(then) - reading.keys():
            self.damaged += 1  # a page that was cut short
            return None
        window = _counted(self.source, then_s, at_s, then, reading)
        kept = math.exp(-window.seconds / 60)
        self._recent = total([MetricsWindow._make(kept * value for value in self._recent), window])
        context = self._context(reading)
        self._last = at_s, reading, context
        window = _with_gauges(window, (then, reading), (then_context, context))
        self._open = total([self._open, window]) if self._open else window
        is_due = self._open.seconds > 0.9 * WINDOW_S
        return self.close() if self._is_between_prefills(reading) and is_due else None

    def _is_between_prefills(self, reading: Reading) -> bool:
        """A prefill's tokens are counted after its time has passed, so a window should not end during one.

        Aborted prompts never finish. So the fewest unfinished ones of the last few scrapes stand for none.
        """
        self._unprefilled.append(reading.get("prompts", 0) - reading["prefilled"] if "prefilled" in reading else 0)
        is_overdue = self._open is not None and self._open.seconds > 3 * WINDOW_S
        return is_overdue or self._unprefilled[-1] == min(self._unprefilled)

    def close(self) -> MetricsWindow | None:
        window, self._open = self._open, None
        return window and MetricsWindow._make(round(value, 6) for value in window)

    def _context(self, reading: Reading) -> _Context:
        """Sum the running requests' KV lengths. The usage gauge will not do, as it counts a shared prefix once."""
        running = reading["running"]
        least = reading.get("kv_usage", 0) * self.kv_tokens
        if reading.get("context_tokens", -1) >= least / 2:  # far less is a figure left over from an earlier batch
            return _Context(reading["context_tokens"] if running else 0.0, 0.0)
        if "finished_prompt_tokens" in reading and "steps" in reading:
            # Tokens are counted as they come, and again when their request ends. The difference is in flight.
            requests = reading.get("prompts", 0) - reading.get("finished", 0)
            tokens = reading.get("prompt_tokens", 0) + reading.get("output_tokens", 0)
            tokens -= reading["finished_prompt_tokens"] + reading.get("finished_output_tokens", 0)
            if not running and not reading.get("waiting"):
                self._lost = requests, tokens
            requests, tokens = requests - self._lost[0], tokens - self._lost[1]
            if 0 < requests <= running and tokens > 0:  # more means that some were aborted, and never counted again
                return _Context(tokens / requests * running, 0.0)
        recent = self._recent
        if not (running and recent.prompts):
            return _Context(least if running else 0.0, 0.0)
        most = least + max(0.0, running - reading["ranks"]) * recent.cached_tokens / recent.prompts
        by_lengths = running * (recent.prompt_tokens + recent.decode_tokens / 2) / recent.prompts
        if not least:  # there is no gauge
            return _Context(by_lengths, by_lengths / 3)
        return _Context(min(max(by_lengths, least), most), (most - least) / 2)


def _counting(reading: Reading) -> set[str]:
    """The counters that are above zero."""
    return {name for name, value in reading.items() if value and name not in GAUGES}


def _restarted(then: Reading, now: Reading) -> bool:
    fell = any(now[name] < value for name, value in then.items() if name in now and name not in GAUGES)
    # A fresh server may list no counter at all, and its first requests may outnumber those before.
    is_blank = now.keys() <= set(GAUGES) and bool(_counting(then))
    is_new_process = "started" in now and "started" in then and abs(now["started"] - then["started"]) > 5
    return fell or is_blank or is_new_process


def _gained_a_counter(then: Reading, now: Reading) -> bool:
    return bool(_counting(then) and _counting(now) - then.keys())


def _counted(source: int, then_s: float, now_s: float, then: Reading, now: Reading) -> MetricsWindow:
    """Take the counters' growth. Engines count different things, and what one lacks follows from the rest."""
    grown = {name: value - then.get(name, 0) for name, value in now.items() if name not in GAUGES}
    if "computed_tokens" in grown:
        grown["prompt_tokens"] = grown["computed_tokens"] + grown.get("cached_tokens", 0)
    grown.setdefault("decode_tokens", max(0.0, grown.get("output_tokens", 0) - grown.get("prompts", 0)))
    grown.setdefault("decodes", grown["decode_tokens"])
    grown.setdefault("itl_tokens", grown["decode_tokens"])
    grown["unfinished"] = now["running"] - then["running"] if "steps" in grown else 0.0
    grown["steps"] = grown.get("steps", 0) / now["ranks"]
    counters = {name: value for name, value in grown.items() if name in MetricsWindow._fields}
    return MetricsWindow(source, then_s, now_s, seconds=now_s - then_s, **counters, **_longest_itl(grown))


def _longest_itl(grown: Reading) -> dict[str, float]:
    up_to = {float(key.removeprefix(ITLS_UP_TO)): count for key, count in grown.items() if key.startswith(ITLS_UP_TO)}
    if not (count := up_to.get(math.inf)):
        return {}
    above = max((bound for bound, fewer in up_to.items() if fewer < count), default=0.0)
    return {"longest_itl_above_s": above, "longest_itl_below_s": min(bound for bound in up_to if bound > above)}


def _with_gauges(
    window: MetricsWindow, ends: tuple[Reading, Reading], contexts: tuple[_Context, _Context]
) -> MetricsWindow:
    half_s = window.seconds / 2
    # Between two scrapes, the context may have been anywhere from one's to the other's.
    unseen = abs(contexts[0].tokens - contexts[1].tokens) / 2
    capped = [end for end in ends if end.get("waiting") and end.get("kv_usage", 0) / end["ranks"] < 0.9]
    return window._replace(
        peak_running=max(end["running"] for end in ends),
        idle_readings=sum(not end["running"] for end in ends),
        running_s=half_s * sum(end["running"] for end in ends),
        waiting_s=half_s * sum(end.get("waiting", 0) for end in ends),
        kv_usage_s=half_s * sum(end.get("kv_usage", 0) / end["ranks"] for end in ends),
        context_s=half_s * sum(context.tokens for context in contexts),
        context_doubt_s=half_s * (unseen + sum(context.doubt for context in contexts)),
        capped_s=half_s * len(capped),
        capped_running_s=half_s * sum(end["running"] for end in capped),
    )


def header() -> str:
    return ",".join(MetricsWindow._fields) + "\n"


def row(window: MetricsWindow) -> str:
    """Write a window as a line of CSV, which reads back to the same numbers."""
    return ",".join(repr(float(value)).removesuffix(".0") for value in window) + "\n"


def read_windows(lines: Iterable[str]) -> Windows:
    """Read what `header` and `row` wrote. Raises ValueError or TypeError if it is damaged."""
    windows, rows = Windows(), iter(lines)
    names = next(rows, "").strip().split(",")
    for line in rows:
        windows.add(MetricsWindow(**dict(zip(names, map(float, line.split(",")), strict=True))))
    return windows
