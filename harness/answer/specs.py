"""`roofcal gpus` and `roofcal models`: what the built-in tables hold."""

from msgspec import Struct

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Gpu
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS, preset_dtype
from roofcal.results.frames import Tabular


class KnownGpus(Tabular):
    _ROWS = "gpus"

    gpus: list[Gpu]


class KnownModel(Struct, frozen=True, kw_only=True):
    """`dtype` is the checkpoint's. `kv_bytes_per_token` is for a 16-bit cache."""

    name: str
    parameters: int
    active_parameters: int
    layers: int
    dtype: str | None
    kv_bytes_per_token: float


class KnownModels(Tabular):
    _ROWS = "models"

    models: list[KnownModel]


def known_gpus() -> KnownGpus:
    return KnownGpus(list(GPUS.values()))


def known_models() -> KnownModels:
    return KnownModels(
        [
            KnownModel(
                name=name,
                parameters=counts.params(shape),
                active_parameters=counts.active_params(shape),
                layers=shape.layers,
                dtype=preset_dtype(name),
                kv_bytes_per_token=counts.kv_bytes_per_token(shape, "bf16"),
            )
            for name, shape in PRESETS.items()
        ]
    )
