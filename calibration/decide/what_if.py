"""Which limit binds at each concurrency, and the changes to a deployment that `predict` compares."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct, structs

from roofcal.calibration.model.bisection import fewest
from roofcal.calibration.model.memory import splits
from roofcal.calibration.model.scenario import IMPROVEMENT, Bound, Scenario
from roofcal.calibration.model.step import FACTOR_NAMES
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.calibration.specs.gpus import GPUS

# The GPU that a cloud offers as the next step up.
_NEXT_GPU = {
    **dict.fromkeys(("l4", "a10g"), "l40s"),
    **dict.fromkeys(("l40s", "a100-sxm-40", "a100-sxm-80", "a100-pcie-40", "a100-pcie-80"), "h100-sxm"),
    **dict.fromkeys(("h100-pcie", "h100-nvl"), "h200-nvl"),
    **dict.fromkeys(("h200-sxm", "h200-nvl"), "b200"),
    **dict.fromkeys(("gh200-96", "gh200-144"), "gb200"),
    "t4": "l4",
    "h100-sxm": "h200-sxm",
    "b200": "b300",
    "gb200": "gb300",
    "rtx-4090": "rtx-5090",
}
_TP_SIZES = (1, 2, 4, 8, 16, 32)


class Regime(Struct, frozen=True):
    """The ceiling that binds from this concurrency on."""

    bound: Bound
    from_concurrency: int


def regimes(scenario: Scenario) -> list[Regime]:
    most = scenario.max_concurrency

    def bound(concurrency: int) -> Bound:
        return scenario.bound(scenario.at(concurrency=concurrency))

    def changed(concurrency: int) -> bool:
        return bound(concurrency) != found[-1].bound

    found = [Regime(bound(1), 1)]
    for power in range(1, most.bit_length() + 1):
        end = min(2**power, most)
        if changed(end) and (start := fewest(changed, end, 2 ** (power - 1), end)):
            found.append(Regime(bound(start), start))
    return [*found, Regime("capacity", most + 1)]


def better_factors(scenario: Scenario) -> Iterator[tuple[str, Scenario]]:
    """Each kind of factor improved by the same share."""
    yield "bandwidth_efficiency", scenario.more_bandwidth
    yield "mfu", scenario.more_compute
    if not scenario.first_order:
        fixed_costs = tuple(name for name in FACTOR_NAMES if name.endswith("_s"))
        yield "fixed_costs", scenario.scaled(fixed_costs, 1 - IMPROVEMENT)


def doubling_batches(most: int) -> list[int]:
    """List the powers of two well below `most`, and then `most`."""
    return [*(2**power for power in range(most.bit_length()) if 2**power < 0.8 * most), most]


def upgrades(scenario: Scenario) -> Iterator[tuple[str, Deployment]]:
    """8-bit weights, an 8-bit cache and the next GPU, where they are a change; more GPUs where nothing fits."""
    deployment = scenario.deployment
    eight_bits = "fp8" if supports(deployment.gpu, "fp8") else "int8"
    if bytes_per_weight(deployment.dtype) > 1:
        yield "dtype", _changed(scenario, dtype=eight_bits)
    if bytes_per_weight(deployment.kv_dtype) > 1:
        yield "kv_dtype", _changed(scenario, kv_dtype="fp8")
    newer = GPUS.get(_NEXT_GPU.get(deployment.gpu.id, ""))
    if newer and supports(newer, deployment.dtype):
        yield "gpu", _changed(scenario, gpu=newer)
    if not scenario.max_batch and (larger := _smallest_that_fits(scenario)):
        yield "tp", larger


def _smallest_that_fits(scenario: Scenario) -> Deployment | None:
    """Find the smallest TP size that holds the model and one request."""
    given = scenario.deployment
    whole = (tp for tp in _TP_SIZES if not tp % given.ep and not tp % given.attention_dp)
    options = (_changed(scenario, tp=tp) for tp in whole if splits(given.model, tp // given.attention_dp))
    return next((one for one in options if replace(scenario, deployment=one).max_batch), None)


def _changed(scenario: Scenario, **change: object) -> Deployment:
    """Change the deployment. A KV cache whose size was given grows by the memory that the change frees."""
    given = scenario.deployment
    if given.kv_tokens is None:
        return structs.replace(given, **change)
    before = replace(scenario, deployment=structs.replace(given, kv_tokens=None))
    after = replace(scenario, deployment=structs.replace(before.deployment, **change))
    kv_bytes = scenario.memory.kv_bytes + after.memory.kv_bytes - before.memory.kv_bytes
    return structs.replace(after.deployment, kv_tokens=max(1, int(kv_bytes / after.kv_bytes_per_token)))
