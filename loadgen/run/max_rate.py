"""The highest rate that meets an objective: short trials to find it, then long ones to prove it."""

import math
from collections.abc import Callable
from typing import Literal

from roofcal.results.metrics.slo import Slo, meets, samples_needed
from roofcal.results.schema.runs import MaxRate, Run

PRECISION = 1.05
MOST_TRIALS = 30
MOST_RATE = 1e6
TRIAL_S = 10.0
PROOF_S = 600.0  # MLPerf's length of a run, and the longest that a proof may take
PROOF_MISSES = 5

# Runs a rate, with this many requests after the warm-up, or with the number that the user has fixed.
RunAtRate = Callable[[float, int | None], Run]


def find_max_rate(
    trial: RunAtRate,
    slo: Slo,
    *,
    start: float,
    most: float = MOST_RATE,
    request_s: float = 0.0,
    fixed_size: bool = False,
    so_far: Callable[[MaxRate], None] = lambda found: None,
) -> MaxRate:
    """`request_s` is roughly how long one request takes. A trial lasts several times that.

    `so_far` gets the result after each rate, so that an interrupted search keeps what it found.
    """
    search = _Search(trial, slo, max(TRIAL_S, 6 * request_s), fixed_size)
    rate: float | None = start
    while rate is not None and search.trials < MOST_TRIALS:
        search.run(rate)
        so_far(search.result())
        rate = search.next_rate(start, most)
    return search.result()


class _Search:
    def __init__(self, trial: RunAtRate, slo: Slo, trial_s: float, fixed_size: bool) -> None:
        self._trial, self._trial_s, self._fixed_size = trial, trial_s, fixed_size
        self._proof = max([0, *(samples_needed(b.percentile, PROOF_MISSES) for b in slo if b.percentile)])
        self._proving = False
        self._passed: dict[float, Run] = {}
        self._settled: set[float] = set()  # rates that had a long trial
        self._failing, self._hopeless = math.inf, False
        self._limit: Literal["server", "client", "range"] = "range"
        self.trials = 0

    @property
    def _best(self) -> float | None:
        return max((rate for rate in self._passed if rate < self._failing), default=None)

    def run(self, rate: float) -> None:
        requests = max(10, rate * self._trial_s)
        if self._proving:
            requests = max(2 * requests, min(self._proof, rate * PROOF_S))
        for _ in range(2):  # a run that the client spoiled says nothing of the server
            self.trials += 1
            run = self._trial(rate, None if self._fixed_size else math.ceil(requests))
            spoiled = any(w.invalidates and w.code in ("client_lag", "host_pause") for w in run.warnings)
            if not spoiled:
                break
        if self._proving or self._fixed_size:
            self._settled.add(rate)
        # A trial that was long enough for a proof and gave none is too near the limit.
        doubtful = self._proving and requests >= self._proof and not (run.slo and run.slo.proven)
        if meets(run) and run.valid and not run.saturated and not doubtful:
            self._passed[rate] = run
        else:
            self._failing, self._limit = rate, "client" if spoiled else "server"
            # With requests seldom overlapping, a lower rate would do no better.
            self._hopeless = bool(run.in_flight and run.in_flight.mean < 0.2)

    def next_rate(self, start: float, most: float) -> float | None:
        best = self._best
        if best is None:
            lower = self._failing / (PRECISION**4 if self._proving else 2)
            return None if self._hopeless or lower < start / 256 else _rounded(lower)
        if math.isinf(self._failing) and best < most:
            return min(_rounded(2 * best), most)
        if PRECISION < self._failing / best < math.inf:
            return _rounded(math.sqrt(best * self._failing))
        self._proving = True
        return None if best in self._settled else best

    def result(self) -> MaxRate:
        best = self._best
        slo = None if best is None else self._passed[best].slo
        return MaxRate(
            rate=best,
            failing_rate=self._failing if math.isfinite(self._failing) else None,
            proven=bool(slo and slo.proven),
            limited_by=self._limit,
        )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
