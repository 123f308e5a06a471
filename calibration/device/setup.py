"""What a device calibration starts from. It is stored beside the samples, so that they can be summarised again."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import unquantised
from roofcal.results.schema.conditions import Conditions

MEASURED_DTYPES = ("fp32", "bf16", "fp16", "fp8", "nvfp4")
_ALIGNMENT = 64  # engines pad a shard's widths, as tensor cores want aligned rows and nvfp4 requires them


def padded(width: float) -> int:
    return -int(-width // _ALIGNMENT) * _ALIGNMENT


def activation_dtype(dtype: str, kv_dtype: str) -> str:
    """The precision of the activations and the output head: that of the KV cache, unless the cache is quantised."""
    return unquantised(dtype) if kv_dtype == "fp8" else kv_dtype


def shard(shape: ModelShape, tp: int) -> ModelShape:
    """What one of `tp` GPUs holds. KV heads are copied once the GPUs outnumber them."""
    return replace(
        shape,
        heads=shape.heads // tp,
        kv_heads=max(1, shape.kv_heads // tp),
        intermediate=padded(shape.intermediate / tp),
        moe_intermediate=padded(shape.moe_intermediate / tp),
        vocab=padded(shape.vocab / tp),
    )


class DeviceInfo(Struct, frozen=True, kw_only=True):
    """The device as it reports itself."""

    kind: Literal["cuda", "cpu"]
    name: str
    index: int = 0
    uuid: str = ""
    capability: tuple[int, int] = (0, 0)
    memory_bytes: int
    free_bytes: int
    cache_bytes: int  # L2 of a GPU, last level of a CPU
    threads: int = 1
    pin_rate_bytes_per_s: float | None = None  # from the bus width and the memory clock
    lacks: dict[str, str] = {}  # precisions that the GPU or this torch cannot run, with the reason
    mig: bool = False
    simulated: bool = False
    shared_with: str | None = None  # what else was using it at the start
    conditions: Conditions = {}


class DeviceSetup(Struct, frozen=True, kw_only=True):
    device: DeviceInfo
    sheet: Gpu | None = None
    sheet_declared: bool = False
    model: ModelShape
    dtype: str
    kv_dtype: str
    tp: int = 1
    layers_run: int = 0
    rotation_bytes: int  # of distinct weights, read in turn so that none is still in the cache
    cards: tuple[int, ...] = ()  # loaded at once, where there are several
    interleaved: bool = False  # all cases stay in memory and take turns, one sample each
    quick: bool = False
    seed: int = 0

    @property
    def shard(self) -> ModelShape:
        """One GPU's share of the layers that the whole passes run. A mixture keeps its share of dense layers."""
        model, run = self.model, self.layers_run
        dense = round(model.dense_layers * run / model.layers) if run else model.dense_layers
        return replace(shard(model, self.tp), layers=run, dense_layers=dense)

    @property
    def activation_dtype(self) -> str:
        return activation_dtype(self.dtype, self.kv_dtype)
