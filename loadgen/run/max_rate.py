"""Search for the highest rate that meets an SLO: short trials to find it, then long ones to prove it."""

import math
from collections.abc import Callable

from roofcal.results.metrics.slo import Slo, meets, samples_needed
from roofcal.results.schema.runs import MaxRate, Run, SearchLimit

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
    is_alive: Callable[[], bool] = lambda: True,
    so_far: Callable[[MaxRate], None] = lambda found: None,
) -> MaxRate:
    """Find the highest rate that meets the SLO. A trial lasts several times `request_s`, one request's rough time.

    `is_alive` is asked after a trial that lost requests, to tell an overloaded server from a dead one.
    `so_far` gets the result after each rate, so that an interrupted search keeps what it found.
    """
    search = _Search(trial, slo, max(TRIAL_S, 6 * request_s), fixed_size)
    rate: float | None = start
    while rate is not None and search.trials < MOST_TRIALS:
        run = search.run(rate)
        if _lost_requests(run) and not is_alive():
            search.give_up(rate, "server_died")
        elif any(bound.metric in run.withheld for bound in slo) and not search.passed:
            search.give_up(rate, "unmeasurable")
        so_far(search.result())
        rate = search.next_rate(start, most)
    return search.result()


def _lost_requests(run: Run) -> bool:
    silent = any(warning.code == "stopped_answering" for warning in run.warnings)
    return bool(run.requests.failed or silent or (run.setup and run.setup.stopped))


class _Search:
    def __init__(self, trial: RunAtRate, slo: Slo, trial_s: float, fixed_size: bool) -> None:
        self._trial, self._trial_s, self._fixed_size = trial, trial_s, fixed_size
        self._proof = max([0, *(samples_needed(b.percentile, PROOF_MISSES) for b in slo if b.percentile)])
        self._proving = False
        self.passed: dict[float, Run] = {}
        self._settled: set[float] = set()  # rates that had a long trial
        self._failing, self._no_lower_rate = math.inf, False
        self._limit: SearchLimit = "range"
        self.trials = 0

    @property
    def _best(self) -> float | None:
        return max((rate for rate in self.passed if rate < self._failing), default=None)

    def give_up(self, rate: float, limit: SearchLimit) -> None:
        """End the search with no rate."""
        self.passed.clear()
        self._failing, self._limit, self._no_lower_rate = rate, limit, True

    def run(self, rate: float) -> Run:
        requests = max(10, rate * self._trial_s)
        if self._proving:
            requests = max(2 * requests, min(self._proof, rate * PROOF_S))
        for _ in range(2):  # a run in which the client lagged says nothing of the server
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
            self.passed[rate] = run
        else:
            self._failing, self._limit = rate, "client" if spoiled else "server"
            # With requests seldom overlapping, a lower rate would do no better.
            self._no_lower_rate = bool(run.in_flight and run.in_flight.mean < 0.2)
        return run

    def next_rate(self, start: float, most: float) -> float | None:
        best = self._best
        if best is None:
            lower = self._failing / (PRECISION**4 if self._proving else 2)
            return None if self._no_lower_rate or lower < start / 256 else _rounded(lower)
        if math.isinf(self._failing) and best < most:
            return min(_rounded(2 * best), most)
        if PRECISION < self._failing / best < math.inf:
            return _rounded(math.sqrt(best * self._failing))
        self._proving = True
        return None if best in self._settled else best

    def result(self) -> MaxRate:
        best = self._best
        slo = None if best is None else self.passed[best].slo
        return MaxRate(
            rate=best,
            failing_rate=self._failing if math.isfinite(self._failing) else None,
            proven=bool(slo and slo.proven),
            limited_by=self._limit,
        )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
