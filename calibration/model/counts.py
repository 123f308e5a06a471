"""Parameters, bytes and FLOPs of a model, added up from its kinds of layer.

A function that takes `tp` sums over that many GPUs, and so counts what they hold in copies once for each. Each of
their `ranks` of DP attention holds a copy of every part but those in `SPLIT_PARTS`.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, unquantised
from roofcal.calibration.specs.layers import AnyAttention, Experts, Mlp, Part, Recurrent
from roofcal.calibration.specs.models import kinds_of

SPLIT_PARTS = ("experts", "mlp")
ATTENTION_PARTS: tuple[Part, ...] = ("qkv", "attention_out", "recurrent")

_MOST_SKEW = 30.0  # beyond it the powers overflow, and hardly more experts are touched than by one token
_STATE_FLOPS = 6  # a token decays each element of a recurrent state, adds to it and reads it out


class WeightGroup(NamedTuple):
    """The weights of one part of the layers that are in one precision."""

    part: Part
    dtype: str
    params: float
    bytes: float


class CacheGroup(NamedTuple):
    """The KV cache of all layers that keep and read the same stretch of the context. See `layers.Cache`."""

    window: float
    reach: float
    indexer: bool
    bytes_per_token: float
    decode_flops: float
    prefill_flops: float


@lru_cache(maxsize=256)
def part_params(shape: ModelShape, tp: int = 1, ranks: int = 1) -> dict[Part, float]:
    """The layers' parameters, by part."""
    parts: dict[Part, float] = defaultdict(float)
    for kind in kinds_of(shape):
        for part, count, shards in kind.weights(shape.hidden):
            parts[part] += kind.layers * count * max(1 if part in SPLIT_PARTS else ranks, tp / shards)
    return dict(parts)


def vocab_params(shape: ModelShape) -> int:
    """The parameters of one vocabulary table: the input embedding or the output head."""
    return shape.vocab * shape.hidden


def _table_params(shape: ModelShape) -> int:
    return vocab_params(shape) * (1 if shape.tied_embeddings else 2)


def expert_params(shape: ModelShape) -> int:
    """The parameters of all routed experts."""
    return round(part_params(shape).get("experts", 0))


def common_params(shape: ModelShape) -> int:
    """The layers' parameters that every token is multiplied by: all but the routed experts."""
    return round(sum(part_params(shape).values())) - expert_params(shape)


def active_expert_params(shape: ModelShape) -> int:
    return expert_params(shape) * shape.active_experts // max(shape.experts, 1)


def active_layer_params(shape: ModelShape) -> int:
    """The layers' parameters that one token is multiplied by."""
    return common_params(shape) + active_expert_params(shape)


def params(shape: ModelShape) -> int:
    """The language model's parameters, without a vision tower or MTP layers."""
    return common_params(shape) + expert_params(shape) + _table_params(shape)


def active_params(shape: ModelShape) -> int:
    return active_layer_params(shape) + _table_params(shape)


def _precisions(shape: ModelShape, dtype: str, part: Part) -> list[tuple[str, float]]:
    """The precisions that a part is stored in, each with its share.

    What a 4-bit checkpoint leaves wider is taken to stay so in the other 4-bit formats.
    """
    scheme = shape.quantization
    if part == "router":
        return [(unquantised(dtype), 1.0)]
    if scheme and (scheme.dtype == dtype or max(bytes_per_weight(scheme.dtype), bytes_per_weight(dtype)) < 1):
        others = [(other, share) for name, other, share in scheme.exceptions if name == part]
        return [(dtype, max(0.0, 1 - sum(share for _, share in others))), *others]
    # Of a mixture, MXFP4 checkpoints quantise the experts alone, and most of NVIDIA's NVFP4 ones all but attention.
    wide = part != "experts" if dtype == "mxfp4" else dtype == "nvfp4" and part in ATTENTION_PARTS
    return [(unquantised(dtype) if wide and shape.experts else dtype, 1.0)]


@lru_cache(maxsize=256)
def layer_weights(shape: ModelShape, dtype: str, tp: int = 1, ranks: int = 1) -> tuple[WeightGroup, ...]:
    """The layers' weights, by part and precision."""
    group = shape.quantization.int4_group if shape.quantization else 0

    def weight_bytes(precision: str) -> float:
        return 0.5 + 2 / group if precision == "int4" and group > 0 else bytes_per_weight(precision)

    return tuple(
        WeightGroup(part, stored_in, share * count, share * count * weight_bytes(stored_in))
        for part, count in part_params(shape, tp, ranks).items()
        for stored_in, share in _precisions(shape, dtype, part)
        if share and count
    )


def table_bytes(shape: ModelShape, dtype: str) -> float:
    """The bytes of one vocabulary table, which quantised checkpoints keep in 16 bits."""
    return vocab_params(shape) * bytes_per_weight(unquantised(dtype))


def stored_weight_bytes(shape: ModelShape, dtype: str, tp: int = 1, ranks: int = 1) -> float:
    """The bytes of the language model's weights."""
    layers = sum(weights.bytes for weights in layer_weights(shape, dtype, tp, ranks))
    return layers + ranks * (2 - shape.tied_embeddings) * table_bytes(shape, dtype)


def expert_bytes(shape: ModelShape, dtype: str) -> float:
    return sum(weights.bytes for weights in layer_weights(shape, dtype) if weights.part == "experts")


def experts_touched(shape: ModelShape, tokens: float, skew: float = 0.0) -> float:
    """The expected share of a layer's experts that so many tokens reach.

    `skew` is the squared coefficient of variation of the experts' popularity, which is taken to be gamma-distributed.
    At 0, routing is even.
    """
    if not shape.experts or tokens <= 0:
        return 0.0
    missed = 1 - shape.active_experts / shape.experts
    if skew < 1e-6 or not missed:
        return float(1 - missed**tokens)
    skew = min(skew, _MOST_SKEW)
    return float(1 - (1 + tokens * (missed**-skew - 1)) ** (-1 / skew))


def streamed_weight_bytes(shape: ModelShape, dtype: str, tokens: float = 1, tp: int = 1, ranks: int = 1) -> float:
    """The bytes of weights that a step of so many tokens reads. The input embedding is looked up, not streamed."""
    common = sum(weights.bytes for weights in layer_weights(shape, dtype, tp, ranks) if weights.part != "experts")
    return common + expert_bytes(shape, dtype) * experts_touched(shape, tokens) + ranks * table_bytes(shape, dtype)


@lru_cache(maxsize=256)
def blocks(shape: ModelShape) -> int:
    """How many attention, recurrent and MLP blocks a token passes. Under TP, each ends in an all-reduce."""
    return min(2 * shape.layers, sum(kind.layers for kind in kinds_of(shape)))


def kernels_per_layer(shape: ModelShape) -> float:
    return sum(kind.layers * kind.kernels for kind in kinds_of(shape)) / shape.layers


@lru_cache(maxsize=256)
def mlp_blocks(shape: ModelShape) -> tuple[int, int]:
    """How many of those blocks are mixtures of experts, and how many are dense MLPs."""
    mixtures, mlps = (sum(kind.layers for kind in kinds_of(shape) if isinstance(kind, one)) for one in (Experts, Mlp))
    return mixtures, min(mlps, max(0, shape.layers - mixtures))


@lru_cache(maxsize=256)
def activation_bytes_per_token(shape: ModelShape, dtype: str, tp: int = 1, ep: int = 1, ranks: int = 1) -> float:
    """The mean bytes that a GPU's small kernels read and write for a token, when none is fused with a GEMM."""
    elements = 4 * shape.hidden * blocks(shape) / ranks  # a norm reads the input and the residual, and writes both
    for kind in kinds_of(shape):
        if isinstance(kind, AnyAttention):  # the queries and the output, each written and then read
            elements += kind.layers * 2 * 2 * kind.heads * kind.head_dim / tp
        elif isinstance(kind, Recurrent):  # likewise the values, the gate and the output
            elements += kind.layers * 2 * 3 * kind.heads * kind.value_dim / tp
        elif isinstance(kind, Mlp):  # likewise the activation function's inputs and output
            elements += kind.layers * 2 * (2 + kind.gated) * kind.width / tp
        elif isinstance(kind, Experts):  # the same, with a copy to each expert and one back
            gating = 2 * (2 + kind.gated) * (kind.width * kind.active + kind.shared_width) / tp
            elements += kind.layers * (gating + 4 * kind.active * (kind.latent or shape.hidden) / ep)
    return elements * bytes_per_weight(unquantised(dtype))


@lru_cache(maxsize=256)
def cache_groups(shape: ModelShape, kv_dtype: str = "bf16", tp: int = 1) -> tuple[CacheGroup, ...]:
    """The KV cache, grouped by the stretch of the context that it covers."""
    found: dict[tuple[float, float, bool], tuple[float, float, float]] = defaultdict(lambda: (0.0, 0.0, 0.0))
    for kind in kinds_of(shape):
        for cache in kind.caches():
            key = cache.window, cache.reach, cache.indexer
            stored = cache.elements * max(1, tp / cache.shards) * bytes_per_weight("fp8" if cache.indexer else kv_dtype)
            runs = kind.layers * (tp if cache.indexer else 1)
            held, decode, prefill = found[key]
            found[key] = (
                held + kind.layers * stored,
                decode + runs * cache.decode_flops,
                prefill + runs * cache.prefill_flops,
            )
    return tuple(CacheGroup(*key, *sums) for key, sums in found.items())


@lru_cache(maxsize=256)
def state_bytes(shape: ModelShape) -> int:
    """The recurrent state of one sequence, whatever its length. A step reads it and writes it back."""
    return sum(kind.layers * kind.sequence_bytes for kind in kinds_of(shape) if isinstance(kind, Recurrent))


@lru_cache(maxsize=256)
def state_flops(shape: ModelShape) -> int:
    """The FLOPs of updating the recurrent state with one token."""
    recurrent = (kind for kind in kinds_of(shape) if isinstance(kind, Recurrent))
    return _STATE_FLOPS * sum(kind.layers * kind.state_elements for kind in recurrent)


def kv_bytes_per_token(shape: ModelShape, kv_dtype: str, tp: int = 1) -> float:
    """The bytes of one token's KV cache in every layer."""
    return sum(group.bytes_per_token for group in cache_groups(shape, kv_dtype, tp))


def kv_bytes(shape: ModelShape, kv_dtype: str, context: float, tp: int = 1) -> float:
    """The bytes that one sequence holds: its KV cache, less what has left a window, and its recurrent state."""
    held = sum(group.bytes_per_token * min(context, group.window) for group in cache_groups(shape, kv_dtype, tp))
    return held + state_bytes(shape)


def kv_traffic_bytes(shape: ModelShape, kv_dtype: str, context: float, tp: int = 1) -> float:
    """The bytes of KV cache and recurrent state that decoding one token of a sequence moves."""
    read = sum(group.bytes_per_token * min(context, group.reach) for group in cache_groups(shape, kv_dtype, tp))
    return read + 2 * state_bytes(shape)


def attended_pairs(cached: float, new: float, reach: float = math.inf) -> float:
    """Query-key pairs when `new` tokens follow `cached` ones under a causal mask, and each reads `reach` at most."""
    pairs = new * (cached + new / 2)
    if cached + new <= reach:
        return pairs
    start, end = max(0.0, cached - reach), cached + new - reach
    return pairs - (end * end - start * start) / 2


def decode_flops(shape: ModelShape, context: float) -> float:
    """The FLOPs of one new token after `context` cached ones."""
    attention = sum(group.decode_flops * attended_pairs(context, 1, group.reach) for group in cache_groups(shape))
    return 2 * (active_layer_params(shape) + vocab_params(shape)) + state_flops(shape) + attention


def prefill_attention_flops(shape: ModelShape, tokens: float, cached: float = 0) -> float:
    """The FLOPs of a prompt's attention and recurrence, without their projections."""
    attention = sum(group.prefill_flops * attended_pairs(cached, tokens, group.reach) for group in cache_groups(shape))
    return attention + state_flops(shape) * tokens


def prefill_flops(shape: ModelShape, tokens: float, cached: float = 0) -> float:
    """The FLOPs of one prompt. The output head runs for its last token only."""
    matrices = 2 * (active_layer_params(shape) * tokens + vocab_params(shape))
    return matrices + prefill_attention_flops(shape, tokens, cached)
