"""Parameters, bytes and FLOPs of a model, summed over its tensor-parallel shards. Norms and biases are left out."""

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, unquantised

_MOST_SKEW = 30.0  # beyond it the powers overflow, and hardly more experts are touched than by one token


def moe_layers(shape: ModelShape) -> int:
    return shape.layers - shape.dense_layers if shape.experts else 0


def vocab_params(shape: ModelShape) -> int:
    """One vocabulary table: the input embedding or the output head."""
    return shape.vocab * shape.hidden


def attention_params(shape: ModelShape) -> int:
    """The projections of one layer."""
    if not shape.kv_lora_rank:
        return 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    query_width = shape.heads * shape.head_dim
    value_width = shape.heads * (shape.head_dim - shape.qk_rope_head_dim)
    query = shape.q_lora_rank * (shape.hidden + query_width) if shape.q_lora_rank else shape.hidden * query_width
    latent = shape.hidden * (shape.kv_lora_rank + shape.qk_rope_head_dim) + 2 * shape.kv_lora_rank * value_width
    return query + latent + value_width * shape.hidden


def expert_params(shape: ModelShape) -> int:
    """All routed experts of all layers."""
    return moe_layers(shape) * shape.experts * 3 * shape.hidden * shape.moe_intermediate


def common_params(shape: ModelShape) -> int:
    """The layers' weights that every token passes: attention, dense MLPs, routers and shared experts."""
    sparse = moe_layers(shape)
    dense_mlps = (shape.layers - sparse) * 3 * shape.hidden * shape.intermediate
    beside_experts = sparse * shape.hidden * (shape.experts + 3 * shape.shared_experts * shape.moe_intermediate)
    return shape.layers * attention_params(shape) + dense_mlps + beside_experts


def active_expert_params(shape: ModelShape) -> int:
    return expert_params(shape) * shape.active_experts // shape.experts if shape.experts else 0


def active_layer_params(shape: ModelShape) -> int:
    """The layers' weights that one token is multiplied by."""
    return common_params(shape) + active_expert_params(shape)


def _table_params(shape: ModelShape) -> int:
    return vocab_params(shape) * (1 if shape.tied_embeddings else 2)


def params(shape: ModelShape) -> int:
    return common_params(shape) + expert_params(shape) + _table_params(shape)


def active_params(shape: ModelShape) -> int:
    return active_layer_params(shape) + _table_params(shape)


def common_dtype(shape: ModelShape, dtype: str) -> str:
    """MXFP4 checkpoints of a mixture of experts quantise the experts alone."""
    return unquantised(dtype) if dtype == "mxfp4" and shape.experts else dtype


def stored_weight_bytes(shape: ModelShape, dtype: str) -> float:
    """The checkpoint in memory. Quantised ones keep the vocabulary tables in 16 bits."""
    return (
        common_params(shape) * bytes_per_weight(common_dtype(shape, dtype))
        + expert_params(shape) * bytes_per_weight(dtype)
        + _table_params(shape) * bytes_per_weight(unquantised(dtype))
    )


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


def activation_bytes_per_token(shape: ModelShape, dtype: str, tp: int = 1) -> float:
    """What one shard's small kernels read and write for a token when none is fused with a matrix product."""
    routed = shape.moe_intermediate * (shape.active_experts + shape.shared_experts)
    norms = 2 * 4 * shape.hidden  # twice a layer: read the input and the residual, write both
    gating = 2 * 3 * (routed or shape.intermediate) / tp  # two inputs and an output, each written and then read
    rotary = 2 * 2 * shape.heads * shape.head_dim / tp  # the queries, and attention's output
    routing = 4 * shape.active_experts * shape.hidden  # a copy to each expert, and one back
    return shape.layers * (norms + gating + rotary + routing) * bytes_per_weight(unquantised(dtype))


def streamed_weight_bytes(shape: ModelShape, dtype: str, tokens: float = 1) -> float:
    """The weights that a step of so many tokens reads. The input embedding is looked up, not streamed."""
    return (
        common_params(shape) * bytes_per_weight(common_dtype(shape, dtype))
        + expert_params(shape) * bytes_per_weight(dtype) * experts_touched(shape, tokens)
        + vocab_params(shape) * bytes_per_weight(unquantised(dtype))
    )


def kv_bytes_per_token(shape: ModelShape, kv_dtype: str, tp: int = 1) -> float:
    """Over all layers and shards. Every shard holds the whole latent, and at least one KV head."""
    if shape.kv_lora_rank:
        elements = tp * (shape.kv_lora_rank + shape.qk_rope_head_dim)
    else:
        elements = 2 * tp * -(-shape.kv_heads // tp) * shape.head_dim
    return shape.layers * elements * bytes_per_weight(kv_dtype)


def attended_tokens(shape: ModelShape, context: float) -> float:
    """The cached tokens that the mean layer keeps and reads: the context, less what falls out of sliding windows."""
    return context - shape.sliding_layers / shape.layers * max(0.0, context - shape.sliding_window)


def kv_bytes(shape: ModelShape, kv_dtype: str, context: float, tp: int = 1) -> float:
    """The cache of one sequence."""
    return attended_tokens(shape, context) * kv_bytes_per_token(shape, kv_dtype, tp)


def attended_pairs(shape: ModelShape, cached: float, new: float) -> float:
    """Query-key pairs of the mean layer, when `new` tokens follow `cached` ones under a causal mask."""
    pairs = new * (cached + new / 2)
    if not shape.sliding_layers:
        return pairs
    start, end = (max(0.0, position - shape.sliding_window) for position in (cached, cached + new))
    return pairs - shape.sliding_layers / shape.layers * (end * end - start * start) / 2


def flops_per_pair(shape: ModelShape, *, decode: bool) -> int:
    """Attention FLOPs of one query-key pair over all layers. Latent attention decodes against the latent itself."""
    if decode and shape.kv_lora_rank:
        width = 2 * shape.kv_lora_rank + shape.qk_rope_head_dim
    else:
        width = 2 * shape.head_dim - shape.qk_rope_head_dim
    return 2 * shape.layers * shape.heads * width


def decode_flops(shape: ModelShape, context: float) -> float:
    """One new token after `context` cached ones."""
    attention = flops_per_pair(shape, decode=True) * attended_pairs(shape, context, 1)
    return 2 * (active_layer_params(shape) + vocab_params(shape)) + attention


def prefill_flops(shape: ModelShape, tokens: float, cached: float = 0) -> float:
    """One prompt. The output head runs for its last token only."""
    attention = flops_per_pair(shape, decode=False) * attended_pairs(shape, cached, tokens)
    return 2 * (active_layer_params(shape) * tokens + vocab_params(shape)) + attention
