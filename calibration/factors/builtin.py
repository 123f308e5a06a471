"""Factors for users who have no measurement yet, fitted to published ones by benchmarks/builtin_factors.py.

In each factor's coordinate they are a sum of effects: a common one, and one each for the engine, its age, the GPU and
its generation, the weight precision and the features in use. What the data lacks adds no effect.
"""

import math
import re
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from roofcal.calibration.model.counts import kernels_per_layer
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.specs.engines.engine import release
from roofcal.calibration.specs.models import kinds_of
from roofcal.results.schema.factors import DEFAULTS, FACTORS, EngineFactors
from roofcal.results.schema.findings import Estimate, exact

Z_95 = 1.96

# Engines get faster. From each of these releases on, roughly the years by which it came out before 2026.
_AGES: dict[str, dict[tuple[int, ...], float]] = {
    "vllm": {(0, 0): 1.3, (0, 7): 1.0, (0, 8): 0.7, (0, 10): 0.45, (0, 11): 0.25, (0, 12): 0.1, (0, 14): -0.15},
    "sglang": {(0, 0): 0.9, (0, 5): 0.3, (0, 5, 6): 0.0},
    "trtllm": {(0, 0): 0.9, (1, 0): 0.45, (1, 1): 0.3, (1, 2): 0.0},
}
_USUAL_AGE = 0.3  # of a version that is not known
# The per-layer times are fitted for a Llama layer, and scale with a layer's kernels.
_LLAMA_KERNELS = 10
_PER_KERNEL = ("layer_overhead_s", "layer_launch_s")


class Ratios(Struct, frozen=True):
    """The range of measured / predicted that holds 95% of measurements."""

    low: float
    high: float

    def about(self, predicted: float) -> Estimate:
        return Estimate(predicted, predicted * self.low, predicted * self.high)


class ModelError(Struct, frozen=True, kw_only=True):
    """The error of the built-in factors on published measurements of a model family that they were not fitted to."""

    ttft: Ratios
    tpot: Ratios
    output_tok_s: Ratios

    def at_rate(self, predicted: float, offered: float, capacity: float) -> Estimate:
        """Throughput under an arrival rate, which is in doubt only as far as the capacity may be below the rate."""
        range_ = self.output_tok_s.about(capacity)
        return Estimate(predicted, min(predicted, range_.low), max(predicted, min(offered, range_.high)))


class Builtins(Struct, frozen=True, kw_only=True):
    sources: list[str]
    effects: dict[str, dict[str, float]]
    spread: dict[str, float]  # the standard deviation of one deployment about the sum of its effects
    correlations: dict[str, dict[str, float]]  # of those departures, each pair once
    error: ModelError
    seen: list[tuple[str, ...]]  # the values of `combination` that were measured
    layer_kinds: list[str]
    largest_tp: int

    def centre(self, effects: dict[str, float], model: ModelShape) -> dict[str, float]:
        known = [(self.effects[name], weight) for name, weight in effects.items() if name in self.effects]
        offsets = kernel_offsets(model)
        return {
            name: offsets.get(name, 0) + sum(weight * effect.get(name, 0) for effect, weight in known)
            for name in self.spread
        }


@cache
def builtins() -> Builtins:
    """Read builtin.json. A factor that is newer than the file takes its usual prior."""
    data = files("roofcal.calibration.factors").joinpath("builtin.json").read_bytes()
    table = msgspec.json.decode(data, type=Builtins)
    for name, factor in FACTORS.items():
        if factor.usual and name not in table.spread:
            table.effects["all"][name], table.spread[name] = factor.coordinate(factor.usual[0]), factor.usual[1]
    return table


def kernel_offsets(model: ModelShape) -> dict[str, float]:
    """What the count of a layer's kernels adds to the factors' coordinates. It is not fitted."""
    return dict.fromkeys(_PER_KERNEL, math.log(kernels_per_layer(model) / _LLAMA_KERNELS))


def combination(deployment: Deployment) -> tuple[str, ...]:
    """The engine, the GPU, the weights' width, and whether it has experts. An unnamed engine is taken for vLLM."""
    bits = 4 * round(2 * bytes_per_weight(deployment.dtype))
    return (
        deployment.engine or "vllm",
        deployment.gpu.id,
        f"{bits}-bit",
        *["experts"] * bool(deployment.model.experts),
    )


def effects_of(deployment: Deployment) -> dict[str, float]:
    """The effects that apply to a deployment, each with its weight."""
    features = ["attention_dp"] * (deployment.attention_dp > 1) + ["mtp"] * (deployment.draft_method == "mtp")
    features += ["pools"] * bool(deployment.prefill_workers)
    # Kernels for mixtures differ more than others between generations of GPUs, and have improved faster.
    varying = {generation(deployment.gpu): 1.0, "age": _age(deployment)}
    varying |= {f"{name} experts": weight for name, weight in varying.items() if deployment.model.experts}
    return dict.fromkeys(("all", *combination(deployment), *features), 1.0) | varying


def generation(gpu: Gpu) -> str:
    """GPUs of one generation, such as the H100 and H200, run the same kernels."""
    return "sm" + (gpu.compute_capability or "").partition(".")[0]


def _age(deployment: Deployment) -> float:
    version, ages = release(deployment), _AGES.get(deployment.engine or "vllm")
    if ages and (nightly := re.search(r"\b(20\d\d)([01]\d)\d\d\b", deployment.engine_version or "")) and not version:
        age = 2026 - int(nightly[1]) - (int(nightly[2]) - 1) / 12
        return min(max(age, min(ages.values())), max(ages.values()))
    return ages[max(since for since in ages if since <= version)] if version and ages else _USUAL_AGE


def layer_kinds(model: ModelShape) -> set[str]:
    return {str(kind.__struct_config__.tag).replace("_", " ") for kind in kinds_of(model)}


def extrapolation(deployment: Deployment) -> str | None:
    """Say why the published data does not cover this deployment, or return None if it does."""
    table = builtins()
    engine, gpu_id, width, *sparse = parts = combination(deployment)
    if missing := [part for part in parts if part not in table.effects]:
        return f"the published data has no {' or '.join(missing)}"
    if parts not in table.seen:
        kind = "mixture of experts" if sparse else "dense model"
        return f"the published data has no {width} {kind} under {engine} on {gpu_id}"
    if missing := sorted(layer_kinds(deployment.model) - set(table.layer_kinds)):
        return f"the published data has no model with {' or '.join(missing)}"
    if deployment.tp > table.largest_tp:
        return f"the published data has no TP size above {table.largest_tp}"
    if deployment.pp > 1:
        return "the published data has hardly any run with pipeline stages"
    return None


def builtin_estimates(deployment: Deployment) -> EngineFactors:
    """The built-in factors, each with the range that published deployments span."""
    table = builtins()
    centre = table.centre(effects_of(deployment), deployment.model)

    def estimate(name: str) -> Estimate:
        factor = FACTORS[name]
        if not factor.usual:
            return exact(DEFAULTS[name])
        values = (factor.value(centre[name] + z * table.spread[name]) for z in (0, -Z_95, Z_95))
        return Estimate(*(min(value, 1.0) if factor.kind == "efficiency" else value for value in values))

    return EngineFactors(**{name: estimate(name) for name in FACTORS})  # type: ignore[arg-type]
