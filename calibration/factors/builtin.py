"""Factors for users who have no measurement yet, fitted to published ones by benchmarks/builtin_factors.py.

In each factor's coordinate they are a sum of effects: a common one, and one each for the engine, the GPU, the weight
precision and MoE. An engine or GPU that the data lacks adds no effect.
"""

from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.results.schema.factors import DEFAULTS, FACTORS, EngineFactors
from roofcal.results.schema.findings import Estimate, exact

Z_95 = 1.96


class Builtins(Struct, frozen=True, kw_only=True):
    sources: list[str]
    effects: dict[str, dict[str, float]]
    spread: dict[str, float]  # the standard deviation of one deployment about the sum of its effects
    seen: list[tuple[str, ...]]  # the combinations of effects that were measured
    largest_tp: int

    def centre(self, effects: tuple[str, ...]) -> dict[str, float]:
        known = [self.effects[effect] for effect in effects if effect in self.effects]
        return {name: sum(effect.get(name, 0) for effect in known) for name in self.spread}


@cache
def builtins() -> Builtins:
    """Read builtin.json. A factor that is newer than the file takes its usual prior."""
    data = files("roofcal.calibration.factors").joinpath("builtin.json").read_bytes()
    table = msgspec.json.decode(data, type=Builtins)
    for name, factor in FACTORS.items():
        if factor.usual and name not in table.spread:
            table.effects["all"][name], table.spread[name] = factor.coordinate(factor.usual[0]), factor.usual[1]
    return table


def effects_of(gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None) -> tuple[str, ...]:
    """An unknown engine is taken for vLLM, as it is in its limits."""
    bits = 4 * round(2 * bytes_per_weight(dtype))
    sparse = ("experts",) if model and model.experts else ()
    return ("all", engine or "vllm", gpu.id, f"{bits}-bit", *sparse)


def extrapolation(gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None, tp: int) -> str | None:
    """Say why the published data does not cover this deployment, or return None if it does."""
    table = builtins()
    _, engine, gpu_id, width, *sparse = effects = effects_of(gpu, engine, dtype, model)
    if missing := [effect for effect in effects if effect not in table.effects]:
        return f"the published data has no {' or '.join(missing)}"
    if effects not in table.seen:
        kind = "mixture of experts" if sparse else "dense model"
        return f"the published data has no {width} {kind} under {engine} on {gpu_id}"
    if model and model.kv_lora_rank:
        return "the published data has no model with latent attention"
    if tp > table.largest_tp:
        return f"the published data has no TP size above {table.largest_tp}"
    return None


def builtin_factors(
    gpu: Gpu, engine: str | None, dtype: str, model: ModelShape | None = None, tp: int = 1
) -> tuple[EngineFactors, str | None]:
    """Return the built-in factors, with the range that deployments span, and the reason if they are extrapolated."""
    table = builtins()
    centre = table.centre(effects_of(gpu, engine, dtype, model))

    def estimate(name: str) -> Estimate:
        factor = FACTORS[name]
        if not factor.usual:
            return exact(DEFAULTS[name])
        values = (factor.value(centre[name] + z * table.spread[name]) for z in (0, -Z_95, Z_95))
        return Estimate(*(min(value, 1.0) if factor.kind == "efficiency" else value for value in values))

    factors = EngineFactors(**{name: estimate(name) for name in FACTORS})  # type: ignore[arg-type]
    return factors, extrapolation(gpu, engine, dtype, model, tp)
