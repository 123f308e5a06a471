"""Factors for users who have no measurement yet, fitted to published ones by benchmarks/builtin_factors.py.

In the coordinates of `parameters`, they are a sum of effects: one for all, and one each for the engine, the card, the
width of the weights and a mixture of experts. What the data lacks has no effect.
"""

from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from roofcal.calibration.model.step import FACTOR_NAMES
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.table.parameters import NAMES, to_value
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Estimate

Z_95 = 1.96
_EFFICIENCIES = ("bandwidth_efficiency", "kv_efficiency", "mfu")


class Builtins(Struct, frozen=True, kw_only=True):
    sources: list[str]
    effects: dict[str, dict[str, float]]
    spread: dict[str, float]  # the standard deviation of one deployment about the sum of its effects
    seen: list[tuple[str, ...]]  # the combinations of effects that were measured
    largest_tp: int

    def centre(self, effects: tuple[str, ...]) -> dict[str, float]:
        known = [self.effects[effect] for effect in effects if effect in self.effects]
        return {name: sum(effect[name] for effect in known) for name in NAMES}


@cache
def builtins() -> Builtins:
    return msgspec.json.decode(
        files("roofcal.calibration.factors").joinpath("builtin.json").read_bytes(), type=Builtins
    )


def effects_of(gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None) -> tuple[str, ...]:
    """An unknown engine is taken for vLLM, as it is in its limits."""
    bits = 4 * round(2 * bytes_per_weight(dtype))
    sparse = ("experts",) if model and model.experts else ()
    return ("all", engine or "vllm", gpu.id, f"{bits}-bit", *sparse)


def extrapolation(gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None, tp: int) -> str | None:
    """What the published data lacks of this combination."""
    table = builtins()
    _, engine, card, width, *sparse = effects = effects_of(gpu, engine, dtype, model)
    if missing := [effect for effect in effects if effect not in table.effects]:
        return f"the published data has no {' or '.join(missing)}"
    if effects not in table.seen:
        kind = "mixture of experts" if sparse else "dense model"
        return f"the published data has no {width} {kind} under {engine} on {card}"
    if model and model.kv_lora_rank:
        return "the published data has no model with latent attention"
    if tp > table.largest_tp:
        return f"the published data has no TP size above {table.largest_tp}"
    return None


def builtin_factors(
    gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None = None, tp: int = 1
) -> tuple[EngineFactors, str | None]:
    """The factors, with the range that deployments span, and why they are an extrapolation if they are one."""
    table = builtins()
    centre = table.centre(effects_of(gpu, engine, dtype, model))

    def estimate(name: str) -> Estimate:
        values = (to_value(name, centre[name] + z * table.spread[name]) for z in (0, -Z_95, Z_95))
        return Estimate(*(min(value, 1.0) if name in _EFFICIENCIES else value for value in values))

    factors = EngineFactors(**{name: estimate(name) for name in FACTOR_NAMES})  # type: ignore[arg-type]
    return factors, extrapolation(gpu, engine, dtype, model, tp)
