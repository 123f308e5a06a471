"""The messages between a calibration and the processes that hold the device."""

from typing import Literal

from msgspec import Struct

from roofcal.calibration.device.setup import DeviceInfo
from roofcal.results.schema.device import Case, CaseSamples

RANKS_JOB = "job.json"  # the DeviceSetup and the Orders of a torchrun job


class Order(Struct, frozen=True):
    """Time one case for about `seconds`, after heating the GPU for at least `heat_s`.

    Where the DeviceSetup is interleaved, an order yields one sample.
    """

    case: Case
    seconds: float
    heat_s: float = 0.0
    graph: bool = True
    fused: bool = True


class Response(Struct, frozen=True):
    """After a `fault` the process has ended: a failed capture or a CUDA error leaves its context unfit for use."""

    samples: CaseSamples
    fault: Literal["capture", "crash"] | None = None


class Survey(Struct, frozen=True):
    """The GPUs that torch can use, or why there are none."""

    gpus: list[DeviceInfo]
    reason: str = ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
