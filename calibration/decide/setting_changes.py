"""The changes to a running server's settings that the model can judge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from roofcal.calibration.decide.layouts import TP_SIZES
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.memory import block_misfit, check_deployment, fits, kv_capacity_tokens, step_limits
from roofcal.calibration.model.speculation import DRAFT_FIELDS, draft_tokens
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.calibration.specs.engines import engine_of
from roofcal.results.errors import InputError
from roofcal.results.text import counted

_BATCH_CAPS = tuple(2**power for power in range(2, 11))
_TOKEN_BUDGETS = tuple(2**power for power in range(8, 15))
_HIGHEST_MEMORY_SHARE = 0.92
# A cache this near the modelled size is taken to fill the GPU, since the memory model has errors of its own.
_FULL_CACHE = 0.8


@dataclass(frozen=True)
class Change:
    """One field of a deployment with a new value. `deployment` also has whatever must change with it."""

    field: str
    deployment: Deployment
    caveat: Literal["accuracy", "assumption"] | None = None
    note: str = ""


def changes(deployment: Deployment, longest_tokens: int) -> Iterator[Change]:
    """List the changes with which the engine would start and still hold the longest request.

    The values of one field come in order of their distance from the present one.
    """
    for kind in (_scheduling, _memory, _precisions, _drafts, _layouts):
        yield from (change for change in kind(deployment) if _starts(change.deployment, longest_tokens))


def lifted_limits(deployment: Deployment) -> list[Change]:
    """List what is set below the engine's default: the batch cap, the token budget, the KV cache, prefix caching."""
    usual = step_limits(replace(deployment, max_batch=None, max_step_tokens=None))
    pairs = zip(("max_batch", "max_step_tokens"), step_limits(deployment), usual, strict=True)
    raised: dict[str, object] = {field: default for field, value, default in pairs if value < default}
    raised |= {} if limits(deployment).prefix_caching else {"prefix_caching": True}
    found = [Change(field, replace(deployment, **{field: value})) for field, value in raised.items()]
    return [*found, *_memory(deployment)]


def well_set(deployment: Deployment) -> Deployment:
    """Lift all those limits at once."""
    fields = {change.field: getattr(change.deployment, change.field) for change in lifted_limits(deployment)}
    return replace(deployment, **fields | ({"kv_tokens": None} if "gpu_memory_utilization" in fields else {}))


def _starts(deployment: Deployment, longest_tokens: int) -> bool:
    try:
        check_deployment(deployment)
    except InputError:
        return False
    return fits(deployment, longest_tokens) and not block_misfit(deployment)


def _nearest_first(values: tuple[int, ...], ranks: int, present: int) -> list[int]:
    return sorted({ranks * value for value in values} - {present}, key=lambda value: abs(math.log(value / present)))


def _scheduling(deployment: Deployment) -> Iterator[Change]:
    """vLLM refuses a token budget below the batch cap or, without chunked prefill, below the context length."""
    caps, (batch, budget), ranks = limits(deployment), step_limits(deployment), deployment.attention_dp
    for value in _nearest_first(_BATCH_CAPS, ranks, batch):
        if value <= budget or not caps.mixed_steps:
            yield Change("max_batch", replace(deployment, max_batch=value))
    for value in _nearest_first(_TOKEN_BUDGETS, ranks, budget):
        if value > budget or (caps.chunked_prefill and (value >= batch or not caps.mixed_steps)):
            yield Change("max_step_tokens", replace(deployment, max_step_tokens=value))
    if not caps.chunked_prefill:
        yield Change("chunked_prefill", replace(deployment, chunked_prefill=True))
    if not caps.prefix_caching:
        yield Change("prefix_caching", replace(deployment, prefix_caching=True))


def _memory(deployment: Deployment) -> Iterator[Change]:
    """Propose no share above the engine's default, as only a trial can show whether that runs out of memory."""
    usual = engine_of(deployment.engine).memory(deployment).share
    share = math.floor(100 * min(usual, _HIGHEST_MEMORY_SHARE) + 1e-9) / 100
    filled = replace(deployment, gpu_memory_utilization=share, kv_tokens=None)
    now, then = kv_capacity_tokens(deployment), kv_capacity_tokens(filled)
    if now < _FULL_CACHE * then:
        note = f"The KV cache would grow from {now:,} to about {then:,} tokens, if nothing else uses the GPU's memory."
        yield Change("gpu_memory_utilization", filled, note=note)


def _resized(before: Deployment, **fields: object) -> Deployment:
    """Apply a change to what a GPU holds. A cache of known size keeps its ratio to the modelled size."""
    after = replace(before, kv_tokens=None, **fields)
    if before.kv_tokens is None:
        return after
    ratio = before.kv_tokens / max(1, kv_capacity_tokens(replace(before, kv_tokens=None)))
    return replace(after, kv_tokens=max(1, int(min(ratio, 1.0) * kv_capacity_tokens(after))))


def _precisions(deployment: Deployment) -> Iterator[Change]:
    if not supports(deployment.gpu, "fp8"):
        return
    note = "Changes the model's outputs, so check accuracy first. Assumes fp8 kernels as efficient as the present ones."
    if bytes_per_weight(deployment.kv_dtype) > 1:
        yield Change("kv_dtype", _resized(deployment, kv_dtype="fp8"), "accuracy", note)
    if bytes_per_weight(deployment.dtype) > 1:
        yield Change("dtype", _resized(deployment, dtype="fp8"), "accuracy", note)


def _drafts(deployment: Deployment) -> Iterator[Change]:
    if deployment.draft_method:
        note = "Assumes that steps without drafts cost what the model says. None was timed."
        yield Change("draft_method", _resized(deployment, **dict.fromkeys(DRAFT_FIELDS)), "assumption", note)
    else:
        method = "mtp" if deployment.model.mtp_layers else "eagle3"
        drafting = _resized(deployment, draft_method=method)
        note = "Assumes a typical acceptance rate, which depends on your text."
        note += " Needs an EAGLE-3 head trained for this model." * (method == "eagle3")
        yield Change("draft_method", replace(drafting, draft_tokens=draft_tokens(drafting)), "assumption", note)


def _layouts(deployment: Deployment) -> Iterator[Change]:
    """Other ways to use the same GPUs."""
    tp, note = deployment.tp, "Assumes that the measured factors hold in the new layout."
    gpus = tp * deployment.replicas
    if deployment.ep == deployment.attention_dp == 1:
        for size in _nearest_first(TP_SIZES, 1, tp):
            if not gpus % size:
                split = _resized(deployment, tp=size, replicas=gpus // size)
                yield Change("tp", split, "assumption", f"Run {counted(split.replicas, 'replica')}. {note}")
    if deployment.model.experts and tp > 1:
        yield Change("ep", _resized(deployment, ep=tp if deployment.ep == 1 else 1), "assumption", note)
        ranks = tp if deployment.attention_dp == 1 else 1
        # An engine's limits are those of one attention rank.
        batch, budget = (value * ranks // deployment.attention_dp for value in step_limits(deployment))
        split = _resized(deployment, attention_dp=ranks, max_batch=batch, max_step_tokens=budget)
        yield Change("attention_dp", split, "assumption", note)
