"""What a builder is given, and what it returns."""

import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from roofcal.calibration.device.operations import operation
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels.after_gemm import PausingClock
from roofcal.kernels.small_ops import PlainOps
from roofcal.kernels.timing import Call
from roofcal.results.schema.device import Case

_Kept = TypeVar("_Kept")


class Work(NamedTuple):
    """`calls` is one rotation. `error` compares a result with a reference: that of the last timed call, if any."""

    calls: Sequence[Call]
    error: Callable[[], float]
    tolerance: float


class _Recorded:
    """A call that keeps its last result. Inside a graph, that is the memory which every replay writes."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call, self._result = call, None

    def __call__(self) -> None:
        self._result = None  # freed first, so that it takes no more memory than the other calls
        self._result = self._call()

    def take(self) -> torch.Tensor:
        """The result since the last `take`. If there is none, the call is made now."""
        result, self._result = self._result, None
        return torch.as_tensor(self._call() if result is None else result)


def checked_work(calls: Sequence[Call], error_of: Callable[[torch.Tensor], float], tolerance: float) -> Work:
    """Build work whose value check is given the result of the rotation's last call, as it was timed."""
    last = _Recorded(calls[-1])
    return Work([*calls[:-1], last], lambda: error_of(last.take()), tolerance)


class Workspace:
    """A device, the small operations in use on it, and the tensors that outlive one case."""

    def __init__(self, setup: DeviceSetup, device: torch.device, ops: PlainOps | None = None) -> None:
        self.setup, self.device, self.ops = setup, device, ops or PlainOps(device)
        self.clock = PausingClock()  # of interleaved cases
        self._kept: dict[Hashable, Any] = {}

    def keep(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """Make something once for the cases in a row that ask for it. What was kept before is cleared first."""
        if key not in self._kept:
            self.clear()
            self._kept[key] = make()
        kept: _Kept = self._kept[key]
        return kept

    def clear(self) -> None:
        """Free what was kept, unless the cases are interleaved and will come back for it."""
        if self.setup.interleaved:
            return
        self._kept.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def build(self, case: Case) -> Work:
        """Call the builder that the case's operation declares."""
        name = operation(case).builder
        if name is None:
            raise ValueError(f"{case.op} does not run on a single device")
        builder: Callable[[Workspace, Case], Work] = pkgutil.resolve_name(f"roofcal.kernels.{name}")
        return builder(self, case)
