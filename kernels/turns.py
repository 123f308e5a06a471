"""Time one sample of a case whose data stays in memory between samples. This is a CPU worker's half of interleaving."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import cycle

from roofcal.calibration.device.cases import cold_bytes
from roofcal.calibration.device.operations import operation
from roofcal.kernels.rounds import data_of
from roofcal.kernels.timing import Call
from roofcal.results.schema.device import Case


class Interleaver:
    """The cases that have been built. `flush` reads enough other memory to empty the cache."""

    def __init__(self, flush: Call, clock: Callable[[], float]) -> None:
        self._flush, self._clock = flush, clock
        self._calls: dict[Case, Sequence[Call]] = {}
        self._read_since_flush: set[Hashable] = set()

    def __contains__(self, case: Case) -> bool:
        return case in self._calls

    def add(self, case: Case, calls: Sequence[Call]) -> float:
        """Keep a case's calls. Returns the time of one, on data that may still be in the cache."""
        self._calls[case] = calls
        self._read_since_flush.add(data_of(case))
        return self._time(calls, 0.0)[0]

    def take(self, case: Case, seconds: float) -> tuple[float, int]:
        """The time of one call on cold data, and the number of calls that it is the mean of."""
        # A memory ceiling sweeps the cache by itself, and a square GEMM is compute-bound.
        wants_cold = cold_bytes(case) and case.suite not in ("ceiling", "drift")
        if wants_cold and data_of(case) in self._read_since_flush:
            self._flush()
            self._read_since_flush.clear()
        self._read_since_flush.add(data_of(case))
        # A turn ends with its rotation, as a second lap would find the weights in the cache.
        return self._time(self._calls[case] if operation(case).rotates else cycle(self._calls[case]), seconds)

    def _time(self, calls: Iterable[Call], seconds: float) -> tuple[float, int]:
        """The first call wakes the threads and loads the code, so it counts only where it is the only one."""
        marks = [self._clock()]
        for call in calls:
            call()
            marks.append(self._clock())
            if marks[-1] - marks[0] >= seconds:
                break
        count = max(len(marks) - 2, 1)
        return max(marks[-1] - marks[-1 - count], 1e-9) / count, count
