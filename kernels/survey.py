"""Print the CUDA devices that torch can use. usage: python -m roofcal.kernels.survey INDEX [UUID...]

Only device INDEX is given a context, to learn its free memory, and not even that one if its UUID is listed.
"""

import os
import sys
import warnings

import msgspec
import torch

from roofcal.calibration.device.setup import DeviceInfo
from roofcal.calibration.specs.gpus import pin_rate_bytes_per_s
from roofcal.kernels.nvml import gpu_conditions
from roofcal.kernels.protocol import Survey, first_line
from roofcal.results.schema.conditions import Conditions, detected, unknown

_STAND_IN_VBIOS = "00.00.00.00.00"
_CAPABILITY_NEEDED = {"bf16": (8, 0), "fp8": (8, 9), "nvfp4": (10, 0)}


def _lacks(name: str, capability: tuple[int, int]) -> dict[str, str]:
    """List the precisions that a GPU cannot run. torch's own checks count emulated bf16, and leave out nvfp4."""
    lacks = {
        dtype: "{} needs compute capability {}.{}, and the {} has {}.{}".format(dtype, *needed, name, *capability)
        for dtype, needed in _CAPABILITY_NEEDED.items()
        if capability < needed
    }
    if not hasattr(torch, "float4_e2m1fn_x2"):
        lacks.setdefault("nvfp4", f"torch {torch.__version__} has no nvfp4")
    return lacks


def is_stand_in(conditions: Conditions) -> bool:
    """Whether the driver is the tests' stand-in. A real vGPU reports the same VBIOS of zeros."""
    blank = conditions["device.vbios"].value == _STAND_IN_VBIOS
    return "NULL_GPU" in os.environ or (blank and conditions["device.virtualisation"].value != "vGPU")


def describe(index: int, *, measured: bool, untouched: list[str]) -> DeviceInfo:
    gpu = torch.cuda.get_device_properties(index)
    uuid, capability = f"GPU-{gpu.uuid}", (gpu.major, gpu.minor)
    bus_bits, clock_hz = getattr(gpu, "memory_bus_width", 0), getattr(gpu, "memory_clock_rate", 0) * 1e3
    pin_rate = pin_rate_bytes_per_s(bus_bits=bus_bits, memory_clock_hz=clock_hz) or None
    conditions = gpu_conditions(uuid) | {
        "device.uuid": detected(uuid),
        "device.capability": detected(f"{gpu.major}.{gpu.minor}"),
        "device.multiprocessors": detected(gpu.multi_processor_count),
        "device.pin_rate_bytes_per_s": detected(pin_rate, "2 x memory clock x bus width")
        if pin_rate
        else unknown("the GPU does not report its memory bus"),
        "software.torch": detected(str(torch.__version__)),
        "software.cuda": detected(str(torch.version.cuda)),
    }
    return DeviceInfo(
        kind="cuda",
        name=gpu.name,
        index=index,
        uuid=uuid,
        capability=capability,
        memory_bytes=gpu.total_memory,
        free_bytes=torch.cuda.mem_get_info(index)[0] if measured and uuid not in untouched else 0,
        cache_bytes=gpu.L2_cache_size,
        pin_rate_bytes_per_s=pin_rate,
        lacks=_lacks(gpu.name, capability),
        mig="MIG" in gpu.name.split() or conditions["device.mig"].value is True,
        simulated=is_stand_in(conditions),
        conditions=conditions,
    )


def survey(measured: int, untouched: list[str]) -> Survey:
    if torch.version.cuda is None:
        return Survey([], f"torch {torch.__version__} was built without CUDA")
    try:
        with warnings.catch_warnings(record=True) as caught:  # such as a driver that is too old
            warnings.simplefilter("always")
            if not torch.cuda.is_available():
                return Survey([], str(caught[0].message).split(". ")[0] if caught else "torch sees no CUDA device")
        indices = range(torch.cuda.device_count())
        return Survey([describe(index, measured=index == measured, untouched=untouched) for index in indices])
    except RuntimeError as error:
        return Survey([], first_line(error))


if __name__ == "__main__":
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(survey(int(sys.argv[1]), sys.argv[2:])) + b"\n")
