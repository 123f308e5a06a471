"""Speculative decoding: the draft model that each method runs, and the tokens that a step gains."""

import math
from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from roofcal.calibration.model import counts
from roofcal.calibration.model.bisection import largest
from roofcal.calibration.specs.deployment import Deployment, ModelShape
from roofcal.calibration.specs.dtypes import unquantised
from roofcal.calibration.specs.layers import AnyAttention, Attention, Experts, Kind, Mlp
from roofcal.calibration.specs.models import kinds_of, shape_from_kinds
from roofcal.results.errors import InputError
from roofcal.results.schema.factors import USUAL_ACCEPTANCE_RATE, Factors

DRAFT_FIELDS = ("draft_method", "draft_tokens", "draft_steps", "acceptance_length")

_DEFAULT_DRAFT_TOKENS = 3
_LEAST_RATE = 1e-3
# A long reply repeats itself, and is easier to draft. Beyond this length, rejections fall as this power of it: in
# InferenceX's MTP runs, replies eight times as long have a lower TPOT, although their contexts are longer.
_SHORT_REPLY_TOKENS, _REPETITION = 1000, 0.15
_EAGLE3_VOCAB = 32_000  # its published heads draft from the commonest tokens only
_EAGLE_HEAD_DIM, _EAGLE_KV_HEADS = 128, 8


def draft_tokens(deployment: Deployment) -> int:
    """The drafted tokens that a step verifies for each sequence."""
    if not deployment.draft_method:
        return 0
    return deployment.draft_tokens or deployment.draft_steps or _DEFAULT_DRAFT_TOKENS


def draft_steps(deployment: Deployment) -> int:
    """The depth of the draft. It is below `draft_tokens` where the draft is a tree."""
    return min(deployment.draft_steps or draft_tokens(deployment), draft_tokens(deployment))


def _length(deployment: Deployment, rate: float) -> float:
    return sum(rate**depth for depth in range(draft_steps(deployment) + 1))


def acceptance_length(deployment: Deployment, factors: Factors, output_tokens: float = 0) -> float:
    """The mean tokens that a sequence gains in a step: the accepted drafts, and one from the model itself.

    Unless it is stated, each draft is accepted at one rate, provided that those before it were.
    """
    if not deployment.draft_method:
        return 1.0
    rejected = 1 - (factors.acceptance_rate or USUAL_ACCEPTANCE_RATE)
    rate = 1 - rejected * max(1.0, output_tokens / _SHORT_REPLY_TOKENS) ** -_REPETITION
    return deployment.acceptance_length or _length(deployment, rate)


def acceptance_rate(deployment: Deployment, length: float) -> float:
    """The rate at which each draft must be accepted for this acceptance length."""
    return largest(lambda rate: _length(deployment, rate) <= length, _LEAST_RATE, 1) or _LEAST_RATE


def decode_steps(tokens: float, gained: float) -> float:
    """The mean steps that decode so many tokens, at `gained` a step. The last step's surplus is thrown away."""
    return max(min(tokens, 1.0), (tokens + (gained - 1) / 2) / gained) if tokens else 0.0


def _projection(shape: ModelShape, inputs: int) -> Mlp:
    """A matrix from so many hidden states down to one, as the ungated MLP of the same size."""
    return Mlp(layers=1, width=inputs * shape.hidden // 2, gated=False)


@lru_cache(maxsize=64)
def _draft_shape(shape: ModelShape, method: str) -> ModelShape:
    """MTP runs one more layer of the model's own kind. EAGLE runs one dense layer of the model's width."""
    kinds = kinds_of(shape)
    attention = max((kind for kind in kinds if isinstance(kind, AnyAttention)), key=lambda kind: not kind.window)
    mlp = max((kind for kind in kinds if isinstance(kind, Mlp | Experts)), key=lambda kind: isinstance(kind, Experts))
    if method != "mtp":
        if not isinstance(attention, Attention):
            heads = math.ceil(shape.hidden / _EAGLE_HEAD_DIM)
            attention = Attention(layers=1, heads=heads, head_dim=_EAGLE_HEAD_DIM, kv_heads=_EAGLE_KV_HEADS)
        attention = replace(attention, window=0)
        mlp = Mlp(layers=1, width=4 * shape.hidden) if isinstance(mlp, Experts) else mlp
    layer: list[Kind] = [replace(attention, layers=1), replace(mlp, layers=1)]
    layer.append(_projection(shape, 3 if method == "eagle3" else 2))
    vocab = min(shape.vocab, _EAGLE3_VOCAB) if method == "eagle3" else shape.vocab
    sizes = {"layers": 1, "hidden": shape.hidden, "vocab": vocab, "tied_embeddings": True}
    return shape_from_kinds(layer, name=f"{shape.name} {method}", **sizes)


def draft_deployment(deployment: Deployment) -> Deployment | None:
    """The draft model on the same GPUs, or None where no model drafts. An EAGLE head is in 16 bits."""
    method = deployment.draft_method
    if method is None or method == "ngram":
        return None
    own = method == "mtp"
    dtype, ep = (deployment.dtype, deployment.ep) if own else (unquantised(deployment.dtype), 1)
    return replace(
        deployment, model=_draft_shape(deployment.model, method), dtype=dtype, ep=ep, pp=1, draft_method=None
    )


def draft_weight_bytes(deployment: Deployment) -> float:
    """The draft's weights, over one stage's GPUs. Only EAGLE-3 has an output head of its own."""
    if not (draft := draft_deployment(deployment)):
        return 0.0
    layer = sum(
        weights.bytes for weights in counts.layer_weights(draft.model, draft.dtype, draft.tp, draft.attention_dp)
    )
    head = counts.table_bytes(draft.model, draft.dtype) * draft.attention_dp
    return layer + head * (deployment.draft_method == "eagle3")


def draft_kv_bytes_per_token(deployment: Deployment) -> float:
    draft = draft_deployment(deployment)
    return counts.kv_bytes_per_token(draft.model, draft.kv_dtype, draft.attention_tp) if draft else 0.0


def check_draft(deployment: Deployment, name: Callable[[str], str]) -> None:
    """Refuse settings of speculation that contradict each other. `name` gives a field's flag or column."""
    given = [field for field in DRAFT_FIELDS if getattr(deployment, field)]
    if given and not deployment.draft_method:
        raise InputError(f"{name(given[0])} needs {name('draft_method')}: mtp, eagle, eagle3 or ngram.")
    tokens, steps = draft_tokens(deployment), deployment.draft_steps or 0
    if steps > tokens:
        raise InputError(
            f"{name('draft_steps')} {steps} drafts more than the {tokens} tokens of {name('draft_tokens')}."
            " Each step drafts at least one."
        )
    most = draft_steps(deployment) + 1
    if (deployment.acceptance_length or 1) > most:
        raise InputError(
            f"{name('acceptance_length')} {deployment.acceptance_length:g} is impossible with a draft {most - 1} deep,"
            f" which gains at most {most} tokens a step. Check {name('draft_tokens')}."
        )
