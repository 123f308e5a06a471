"""Rules that stop a run early, once its outcome is clear and it only burdens the server."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from roofcal.results.metrics.latencies import failed, request_latencies_s
from roofcal.results.metrics.slo import Slo, allowed_misses
from roofcal.results.schema.requests import Outcome, Samples
from roofcal.results.schema.runs import Run, Stop

WATCH_S = 10.0
BACKLOG = 32
SLOWDOWN = 10.0
FAILURES = 20
SILENCE_S = 30.0


class Runaway:
    """Stops a run when for 10 s every request has failed, or the queue keeps growing and TTFT is 10x its best."""

    def __init__(self, slo: Slo = (), watch_queue: bool = True) -> None:
        self._watch_queue = watch_queue
        self._least_wait_s = max([1.0, *(2 * bound.limit_s for bound in slo if bound.metric == "ttft")])
        self._history: deque[tuple[float, int, float]] = deque()  # time, in flight, least TTFT of those that ended
        self._best_ttft_s = math.inf
        self._last_ok_s = self._longest_s = 0.0
        self._failures = 0

    def __call__(self, at_s: float, samples: Samples, in_flight: int) -> Stop | None:
        rows = samples.requests
        ok = rows[rows["error"] == Outcome.OK]
        self._failures += int(failed(rows).sum())
        if len(ok):
            self._last_ok_s, self._failures = at_s, 0
            self._longest_s = max(self._longest_s, float((ok["last_s"] - ok["scheduled_s"]).max()))
        if self._failures >= FAILURES and at_s - self._last_ok_s >= WATCH_S and self._failures > in_flight:
            return "failures"
        ttft_s = float((ok["first_s"] - ok["scheduled_s"]).min(initial=math.inf))
        self._best_ttft_s = min(self._best_ttft_s, ttft_s)
        self._history.append((at_s, in_flight, ttft_s))
        if at_s - self._history[0][0] < WATCH_S:
            return None
        self._history.popleft()
        return "overload" if self._watch_queue and len(self._history) >= 4 and self._is_overloaded() else None

    def _is_overloaded(self) -> bool:
        quarters = np.array_split(np.array(self._history), 4)
        open_requests = np.array([quarter[:, 1].mean() for quarter in quarters])
        growth = open_requests[-1] - open_requests[0]
        growing = growth >= max(BACKLOG, 0.1 * open_requests[0]) and (np.diff(open_requests) > growth / 10).all()
        recent_ttft_s = quarters[-1][:, 2].min()
        # Until something has ended, a slow server and a full one look alike.
        slow = math.isfinite(recent_ttft_s) and recent_ttft_s > max(SLOWDOWN * self._best_ttft_s, self._least_wait_s)
        hung = self._longest_s and self._history[-1][0] - self._last_ok_s > max(WATCH_S, SLOWDOWN * self._longest_s)
        return bool(growing and (slow or hung))


class Silence:
    """Stops a run when requests are open and no byte has come for 30 s, or ten times the longest TTFT if that is more.

    Until a request has ended, a slow server and a frozen one look alike, unless earlier runs say what to expect.
    """

    def __init__(self, earlier: Sequence[Run] = ()) -> None:
        self._usual_s = min((run.ttft_ms.max / 1e3 for run in earlier if run.ttft_ms and run.ttft_ms.max), default=None)
        self._heard_s = 0.0

    def __call__(self, at_s: float, samples: Samples, in_flight: int) -> Stop | None:
        ok = samples.requests[samples.requests["error"] == Outcome.OK]
        if len(ok):
            self._usual_s = float((ok["first_s"] - ok["scheduled_s"]).max(initial=self._usual_s or 0))
        if not in_flight or (samples.counts and samples.counts.reads):
            self._heard_s = at_s
        if self._usual_s is None:
            return None
        return "silence" if at_s - self._heard_s > max(SILENCE_S, SLOWDOWN * self._usual_s) else None


class LostCause:
    """Stops a search's trial once more requests have missed a bound than the whole trial may."""

    def __init__(self, slo: Slo, requests: int, warmup_s: float) -> None:
        self._warmup_s = warmup_s
        self._left = {
            bound: allowed_misses(requests, bound.percentile or 100)
            for bound in slo
            if bound.metric != "itl" and bound.statistic != "mean"
        }

    def __call__(self, at_s: float, samples: Samples, in_flight: int) -> Stop | None:
        rows = samples.requests[samples.requests["scheduled_s"] >= self._warmup_s]
        latencies = request_latencies_s(rows)
        for bound in self._left:
            self._left[bound] -= int(((latencies[bound.metric] > bound.limit_s) | failed(rows)).sum())
        return "objective" if min(self._left.values(), default=0) < 0 else None
