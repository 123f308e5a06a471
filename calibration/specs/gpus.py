"""The table of GPUs, and the data-sheet format that it shares with a user's own GPU."""

from importlib.resources import files
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from roofcal.calibration.specs.deployment import Gpu
from roofcal.results.errors import InputError, did_you_mean

_MIB = 2**20
_ALIASES = {"h100": "h100-sxm", "h200": "h200-sxm"}

# The upper bounds catch a figure given in the wrong unit, such as bytes for gigabytes.
_Figure = Annotated[float, Meta(ge=0.001, le=1e6)]


class DataSheet(Struct, kw_only=True, forbid_unknown_fields=True):
    """A GPU in the units that makers print. `nvlink_gb_s` counts both directions, as they do."""

    id: Annotated[str, Meta(min_length=1, max_length=80)] | None = None
    device_names: tuple[str, ...] = ()
    compute_capability: str | None = None
    tflops: Annotated[dict[Literal["fp32", "bf16", "fp16", "fp8", "fp4"], _Figure], Meta(min_length=1)]
    bandwidth_gb_s: _Figure
    memory_gb: _Figure
    memory_mib: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    l2_mib: _Figure | None = None
    nvlink_gb_s: _Figure | None = None
    power_w: _Figure | None = None
    bus_bits: Annotated[int, Meta(gt=0, le=10**6)] | None = None
    memory_clock_mhz: _Figure | None = None
    unverified: tuple[str, ...] = ()
    source: str = "declared by the user"


def gpu_from_sheet(sheet: DataSheet, default_id: str) -> Gpu:
    return Gpu(
        id=sheet.id or default_id,
        device_names=sheet.device_names,
        flops_per_s={arithmetic: tflops * 1e12 for arithmetic, tflops in sheet.tflops.items()},
        bandwidth_bytes_per_s=sheet.bandwidth_gb_s * 1e9,
        memory_label_gb=sheet.memory_gb,
        memory_bytes=round(sheet.memory_mib * _MIB if sheet.memory_mib else sheet.memory_gb * 1e9),
        link_bytes_per_s=sheet.nvlink_gb_s and sheet.nvlink_gb_s * 1e9 / 2,
        power_w=sheet.power_w,
        compute_capability=sheet.compute_capability,
        l2_bytes=round(sheet.l2_mib * _MIB) if sheet.l2_mib else None,
        bus_bits=sheet.bus_bits,
        memory_clock_hz=sheet.memory_clock_mhz and sheet.memory_clock_mhz * 1e6,
        unverified=sheet.unverified,
        source=sheet.source,
    )


_SHEETS = msgspec.toml.decode(
    files("roofcal.calibration.specs").joinpath("gpus.toml").read_bytes(), type=dict[str, DataSheet]
)
GPUS = {name: gpu_from_sheet(sheet, name) for name, sheet in _SHEETS.items()}


def find_gpu(name: str) -> Gpu:
    """Find a GPU by its id or device name, in upper or lower case. A near miss is never matched."""
    key = "-".join(name.lower().replace("_", " ").split())
    if gpu := GPUS.get(_ALIASES.get(key, key)):
        return gpu
    for gpu in GPUS.values():
        if name.strip().lower() in map(str.lower, gpu.device_names):
            return gpu
    variants = [known for known in GPUS if known.startswith(f"{key}-")]
    hint = f"Did you mean {' or '.join(variants)}?" if variants else did_you_mean(key, [*GPUS, *_ALIASES])
    raise InputError(f"unknown GPU {name[:80]!r}. {hint} For another GPU, pass a JSON file of its data sheet.")


def gpu_by_device_name(device_name: str) -> Gpu | None:
    """Find a GPU by its exact name. "NVIDIA H100" and a MIG slice differ from "NVIDIA H100 80GB HBM3"."""
    return next((gpu for gpu in GPUS.values() if device_name in gpu.device_names), None)


def pin_rate_bytes_per_s(*, bus_bits: int, memory_clock_hz: float) -> float:
    """Peak bandwidth from the bus, which moves data on both edges of the clock."""
    return 2 * memory_clock_hz * bus_bits / 8
