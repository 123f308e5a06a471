"""A quoted figure against the ceiling: the verdict in words, and what could explain a figure that is too high."""

import math
from collections.abc import Iterator
from typing import Any

from roofcal.calibration.decide.layouts import LayoutSizes
from roofcal.calibration.decide.verdict import CheckOutput, Claim
from roofcal.calibration.model.ceiling import IMPLAUSIBLE_SHARE, Ceiling, Setting, Verdict, ceiling, missing, verdict
from roofcal.calibration.model.memory import check_layout
from roofcal.calibration.model.notices import hardware_notices
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.facts import Facts
from roofcal.results.text import figure, gigabytes

# Drafters seldom get more tokens per step accepted.
_USUAL_SPECULATION = 5
_NOTABLE = 1.2  # times the prediction; any less is within its error


def claim_of(facts: Facts, **figure_and_load: Any) -> Claim:
    """Build a claim from what is known of its deployment, and the other fields of Claim."""
    fields: dict[str, Any] = {name: facts.shown(name) for name in ("gpu", "model", "dtype", "kv_dtype")}
    fields |= {name: facts[name] or 1 for name in ("tp", "replicas")}
    fields |= {name: facts[name] for name in LayoutSizes.__struct_fields__ if name in facts}
    return Claim(**fields, **figure_and_load)


def setting_of(claim: Claim, gpu: Gpu, model: ModelShape, *, any_concurrency: bool = False) -> Setting:
    # Only the layout is checked: a GPU can run weights of a precision that it has no units for.
    layout = Facts.declared(gpu=gpu, model=model, dtype="bf16", **claim.sizes).deployment()
    check_layout(layout)
    return Setting(
        gpu=gpu,
        model=model,
        tp=claim.tp,
        attention_dp=claim.attention_dp,
        pp=claim.pp,
        replicas=layout.decoders,
        prefill_gpus=layout.gpus - layout.decoders * layout.replica_gpus,
        dtype=claim.dtype,
        kv_dtype=claim.kv_dtype,
        concurrency=math.inf if any_concurrency else claim.concurrency,
        prompt_tokens=claim.prompt_tokens,
        output_tokens=claim.output_tokens,
        tokens_per_step=claim.speculative or 1.0,
        cached_share=claim.cached_share,
    )


def judge(claim: Claim, setting: Setting, typical_tok_s: float = 0.0) -> CheckOutput:
    limit, found = ceiling(setting), verdict(claim.tok_s, setting, typical_tok_s)
    return CheckOutput(
        verdict=found,
        ceiling_tok_s=limit.tok_s,
        missing=missing(setting),
        reason=_reason(found, claim.tok_s, setting, limit),
        claim=claim,
        ceiling=limit,
        implied_mbu=claim.tok_s / limit.bandwidth_tok_s if limit.tok_s else None,
        implied_mfu=claim.tok_s / limit.compute_tok_s if limit.tok_s else None,
        assumptions=list(_assumptions(setting, limit)),
        explanations=list(_explanations(claim.tok_s, setting, limit)) if found in ("impossible", "implausible") else [],
        warnings=list(hardware_notices(setting.gpu, 1)),
    )


def above_prediction(claim: Claim, scenario: Scenario, expected_tok_s: float) -> Iterator[str]:
    """Say how far a claim is above what the engine is predicted to do, and whether its KV cache is why."""
    if (claim.speculative and not scenario.deployment.draft_method) or claim.tok_s <= _NOTABLE * expected_tok_s:
        return
    ratio = figure(claim.tok_s / expected_tok_s, 2)
    yield f"The claim is {ratio} times the {figure(expected_tok_s)} tok/s predicted for a typical engine."
    if claim.concurrency and scenario.max_concurrency < claim.concurrency:
        room = f"{scenario.max_concurrency:,} of the {claim.concurrency:,.0f} requests"
        yield f"That engine has room for only {room}, with a KV cache in {scenario.deployment.kv_dtype}."


def _reason(found: Verdict, tok_s: float, setting: Setting, limit: Ceiling) -> str:
    if not limit.tok_s:
        even = "" if setting.dtype else ", even in 4 bits"
        weights = f"Its weights take at least {gigabytes(limit.weight_bytes)}{even}"
        if limit.weight_bytes < limit.memory_bytes:
            weights += f", and one request's cache {gigabytes(limit.sequence_bytes)}"
        return f"the model does not fit in {gigabytes(limit.memory_bytes)}. {weights}."
    claimed, share = f"{tok_s:,.15g} tok/s", tok_s / limit.tok_s
    top = f"the ceiling of {figure(limit.tok_s)} tok/s"
    if found == "impossible":
        whatever = ", whatever the missing conditions are" if missing(setting) else ""
        return f"{claimed} is {f'{figure(share, 2)} times' if share >= 1.5 else 'above'} {top}{whatever}."
    if found == "underspecified":
        return f"{claimed} is possible under some conditions, but the claim does not give its own."
    if found == "implausible" and share <= IMPLAUSIBLE_SHARE:
        even_tok_s = ceiling(setting, even_routing=True).tok_s
        return (
            f"{claimed} needs a batch whose tokens keep choosing the same experts, as identical prompts do. "
            f"With even routing the ceiling is {figure(even_tok_s)} tok/s."
        )
    usual = "; tuned systems reach 60 to 80%" if found == "implausible" else ""
    return f"{claimed} is {figure(share * 100, 2)}% of {top}{usual}."


def _assumptions(setting: Setting, limit: Ceiling) -> Iterator[str]:
    if not limit.tok_s:
        return
    yield "no speculative decoding" if setting.tokens_per_step == 1 else "drafting costs nothing"
    yield "all requests share their cached tokens" if setting.cached_share else "no cached prompts"
    if setting.prefill_gpus:
        yield "a free KV transfer, with FLOP/s counted in the busier pool"
    if setting.kv_dtype is None:
        yield "an 8-bit KV cache"
    if setting.model.experts and limit.batch > 1:
        yield "all tokens of a step choose the same experts"


def _explanations(tok_s: float, setting: Setting, limit: Ceiling) -> Iterator[str]:
    """Suggest why a figure is higher than its conditions allow."""
    if not limit.tok_s:
        needed = math.ceil((limit.weight_bytes + limit.sequence_bytes) / setting.gpu.memory_bytes)
        yield f"It takes at least {needed} of these GPUs (--tp), or a lower precision."
        return
    steps = setting.tokens_per_step * tok_s / limit.bandwidth_tok_s
    if 1 < steps <= _USUAL_SPECULATION and setting.tokens_per_step == 1 and tok_s < limit.compute_tok_s:
        needed_tokens = math.floor(steps * 10) / 10
        yield f"It may use speculative decoding, with over {needed_tokens} tokens per step (--speculative)."
    reachable_tok_s = IMPLAUSIBLE_SHARE * limit.tok_s
    if setting.prompt_tokens and setting.output_tokens:
        output_tok_s = tok_s * setting.output_tokens / (setting.prompt_tokens + setting.output_tokens)
        if output_tok_s <= reachable_tok_s < tok_s:
            yield f"It may count prompt tokens too, which would make it {figure(output_tok_s)} output tok/s."
    decode_tok_s = ceiling(setting, prefill=False).tok_s
    if reachable_tok_s < tok_s <= IMPLAUSIBLE_SHARE * decode_tok_s:
        yield f"It may leave out prefill, or cache the prompts: decode alone allows {figure(decode_tok_s)} tok/s."
    if tok_s > limit.tok_s:
        yield "It may be summed over more GPUs or more streams than stated (--tp, --replicas, --concurrency)."
