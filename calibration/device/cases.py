"""The kernels of one tensor-parallel shard of a model, with the bytes and FLOPs of each."""

from typing import Literal, NamedTuple

from msgspec.structs import asdict, replace

from roofcal.calibration.device.operations import Phase, operation
from roofcal.calibration.device.setup import DeviceSetup, activation_dtype
from roofcal.calibration.model.counts import experts_touched
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, unquantised
from roofcal.results.schema.device import Case, Op, Suite

FP8_BLOCK = 128  # the side of a block of weights that share one scale


class Matrix(NamedTuple):
    """Weights of n x k, and the layers that have them. A routed matrix is one of each expert's."""

    name: str
    n: int
    k: int
    layers: Literal["all", "dense", "moe"] = "all"
    routed: bool = False


def dense_layers(shape: ModelShape) -> int:
    return min(shape.dense_layers, shape.layers) if shape.experts else shape.layers


def layer_matrices(shape: ModelShape) -> list[Matrix]:
    """A layer's matrices. Projections that read the same input are fused, as engines fuse them."""

    def mlp(prefix: str, width: int, layers: Literal["dense", "moe"], routed: bool = False) -> list[Matrix]:
        sizes = {"gate_up": (2 * width, shape.hidden), "down": (shape.hidden, width)}
        return [Matrix(prefix + name, n, k, layers, routed) for name, (n, k) in sizes.items()]

    return [
        *_attention_matrices(shape),
        *(mlp("", shape.intermediate, "dense") if not shape.experts or shape.dense_layers else ()),
        *(mlp("shared_", shape.shared_experts * shape.moe_intermediate, "moe") if shape.shared_experts else ()),
        *(mlp("expert_", shape.moe_intermediate, "moe", routed=True) if shape.experts else ()),
    ]


def _attention_matrices(shape: ModelShape) -> list[Matrix]:
    hidden, queries = shape.hidden, shape.heads * shape.head_dim
    if not shape.kv_lora_rank:
        return [Matrix("qkv", queries + 2 * shape.kv_heads * shape.head_dim, hidden), Matrix("out", hidden, queries)]
    values = shape.heads * (shape.head_dim - shape.qk_rope_head_dim)
    latent = shape.kv_lora_rank + shape.qk_rope_head_dim
    return [
        Matrix("qkv_down", (shape.q_lora_rank or queries) + latent, hidden),
        *([Matrix("q_up", queries, shape.q_lora_rank)] if shape.q_lora_rank else []),
        Matrix("kv_up", 2 * values, shape.kv_lora_rank),
        Matrix("out", hidden, values),
    ]


def head_matrix(shape: ModelShape) -> Matrix:
    return Matrix("head", shape.vocab, shape.hidden)


def why_no_pass(setup: DeviceSetup) -> str | None:
    """Why no whole pass is built for this model and precision, or None where one is."""
    if setup.model.experts and setup.dtype == "nvfp4":
        return "there is no grouped GEMM for nvfp4 experts"
    return "the whole pass is not built for latent attention" if setup.model.kv_lora_rank else None


def _bytes(elements: float, dtype: str) -> int:
    return round(elements * bytes_per_weight(dtype))


def gemm_case(suite: Suite, matrix: Matrix, rows: int, dtype: str) -> Case:
    """Describe a GEMM whose weights and input are in `dtype`. The output is never quantised."""
    name, n, k = matrix[:3]
    traffic = _bytes((n + rows) * k, dtype) + _bytes(rows * n, unquantised(dtype))
    return Case(
        suite=suite,
        op="gemm",
        name=name,
        dtype=dtype,
        batch=rows,
        n=n,
        k=k,
        traffic_bytes=traffic,
        flops=2 * rows * n * k,
    )


def experts_reached(shape: ModelShape, tokens: int) -> int:
    """How many of a layer's experts so many tokens are expected to reach under uniform routing."""
    return round(shape.experts * experts_touched(shape, tokens))


def matrix_case(phase: Phase, shape: ModelShape, matrix: Matrix, tokens: int, dtype: str) -> Case:
    """A layer's matrix times so many tokens. For a routed one, that is a grouped GEMM over the experts they reach."""
    if not matrix.routed:
        return gemm_case("decode_gemm" if phase == "decode" else "prefill_gemm", matrix, tokens, dtype)
    suite: Suite = "decode_experts" if phase == "decode" else "prefill_experts"
    case, experts = gemm_case(suite, matrix, tokens * shape.active_experts, dtype), experts_reached(shape, tokens)
    traffic = case.traffic_bytes + (experts - 1) * cold_bytes(case)
    return replace(case, op="grouped_gemm", experts=experts, traffic_bytes=traffic)


def attention_widths(phase: Phase, shape: ModelShape) -> tuple[int, int, int]:
    """The KV heads that the kernel sees, and the width of a key and of a value.

    Latent attention decodes straight from its one compressed head, and expands that to full heads for a prefill.
    """
    if not shape.kv_lora_rank:
        return shape.kv_heads, shape.head_dim, shape.head_dim
    if phase == "decode":
        return 1, shape.kv_lora_rank + shape.qk_rope_head_dim, shape.kv_lora_rank
    return shape.heads, shape.head_dim, shape.head_dim - shape.qk_rope_head_dim


def attention_case(phase: Phase, shape: ModelShape, batch: int, context: int, dtype: str) -> Case:
    """One layer's attention over a cache in `dtype`. A causal prefill computes half of all pairs of tokens."""
    decode, (kv_heads, key_width, value_width) = phase == "decode", attention_widths(phase, shape)
    queries, pairs = (1, context) if decode else (context, context * (context + 1) // 2)
    latent, width = decode and shape.kv_lora_rank, key_width + value_width
    cached = batch * context * kv_heads * (key_width if latent else width)
    op: Op = "latent_attention" if latent else "decode_attention" if decode else "prefill_attention"
    return Case(
        suite="decode_attention" if decode else "prefill_attention",
        op=op,
        name="attention",
        kv_heads=kv_heads,
        dtype=dtype,
        batch=batch,
        context=context,
        traffic_bytes=_bytes(cached, dtype) + _bytes(batch * queries * shape.heads * width, unquantised(dtype)),
        flops=2 * batch * shape.heads * width * pairs,
    )


def _attention_ops_elements(shape: ModelShape) -> int:
    """What one token reads and writes in two residual norms, and in the rotary embedding with the cache write."""
    return 2 * 4 * shape.hidden + 2 * (shape.heads + 2 * shape.kv_heads) * shape.head_dim


def layer_ops_case(shape: ModelShape, tokens: int, dtype: str) -> Case:
    """A dense layer's norms, rotary embedding, cache write and activation, and the quantising of its GEMMs' inputs."""
    traffic = _bytes(tokens * (_attention_ops_elements(shape) + 3 * shape.intermediate), unquantised(dtype))
    return Case(suite="layer_ops", op="layer_ops", name="layer", dtype=dtype, batch=tokens, traffic_bytes=traffic)


def moe_ops_case(shape: ModelShape, tokens: int, dtype: str) -> Case:
    """The same for a layer of experts, with its router, the copies to the experts and the sum of their outputs."""
    activations = 3 * (shape.active_experts + shape.shared_experts) * shape.moe_intermediate
    elements = _attention_ops_elements(shape) + activations + (3 + 2 * shape.active_experts) * shape.hidden
    traffic = _bytes(tokens * elements, unquantised(dtype))
    return Case(suite="moe_ops", op="moe_ops", name="moe", dtype=dtype, batch=tokens, traffic_bytes=traffic)


def token_ops_case(shape: ModelShape, tokens: int, dtype: str) -> Case:
    """The embedding look-up, the last norm and greedy sampling."""
    traffic = _bytes(tokens * (6 * shape.hidden + shape.vocab), unquantised(dtype))
    return Case(suite="token_ops", op="token_ops", name="token", dtype=dtype, batch=tokens, traffic_bytes=traffic)


def all_reduce_case(ranks: int, elements: int, dtype: str) -> Case:
    traffic = _bytes(elements, dtype)
    return Case(suite="all_reduce", op="all_reduce", name="sum", dtype=dtype, batch=ranks, traffic_bytes=traffic)


def pass_parts(
    phase: Phase, shape: ModelShape, batch: int, context: int, dtype: str, kv_dtype: str
) -> list[tuple[Case, int]]:
    """The kernels of a whole pass, each with its number of calls. A prefill attends to keys that are not quantised."""
    tokens, activations = batch if phase == "decode" else batch * context, activation_dtype(dtype, kv_dtype)
    layers = {"all": shape.layers, "dense": dense_layers(shape), "moe": shape.layers - dense_layers(shape)}
    parts = [
        *(
            (matrix_case(phase, shape, matrix, tokens, dtype), layers[matrix.layers])
            for matrix in layer_matrices(shape)
        ),
        (gemm_case("decode_gemm", head_matrix(shape), batch, activations), 1),  # quantisation leaves the head alone
        (attention_case(phase, shape, batch, context, kv_dtype if phase == "decode" else activations), shape.layers),
        (layer_ops_case(shape, tokens, dtype), layers["dense"]),
        (moe_ops_case(shape, tokens, dtype), layers["moe"]),
        (token_ops_case(shape, batch, dtype), 1),
    ]
    return [(case, calls) for case, calls in parts if calls]


def pass_case(phase: Phase, shape: ModelShape, batch: int, context: int, dtype: str, kv_dtype: str) -> Case:
    """Describe a whole pass. As in MBU, its bytes are the KV cache and the weights, less the input embedding."""
    parts = pass_parts(phase, shape, batch, context, dtype, kv_dtype)
    return Case(
        suite="pass",
        op="decode_pass" if phase == "decode" else "prefill_pass",
        name=phase,
        dtype=dtype,
        batch=batch,
        context=context,
        traffic_bytes=sum(calls * cold_bytes(case) for case, calls in parts if operation(case).part == "gemm")
        + shape.layers * layer_kv_bytes(shape, batch * context, kv_dtype),
        flops=sum(calls * case.flops for case, calls in parts),
    )


def phase_of(case: Case) -> Phase:
    phase = operation(case).phase
    if phase is None:
        raise ValueError(f"{case.op} belongs to no single phase")
    return phase


def parts_of(setup: DeviceSetup, case: Case) -> list[tuple[Case, int]]:
    """The kernels of a planned whole pass, each with its number of calls."""
    return pass_parts(phase_of(case), setup.shard, case.batch, case.context, setup.dtype, setup.kv_dtype)


def new_tokens(case: Case) -> int:
    """The tokens that a pass or an attention case computes, over all of its sequences."""
    return case.batch * (1 if phase_of(case) == "decode" else case.context)


def layer_kv_bytes(shape: ModelShape, tokens: int, kv_dtype: str) -> int:
    return _bytes(2 * tokens * shape.kv_heads * shape.head_dim, kv_dtype)


def layer_weight_bytes(shape: ModelShape, dtype: str) -> int:
    """The weights of the largest kind of layer."""
    sizes = {"all": 0, "dense": 0, "moe": 0}
    for matrix in layer_matrices(shape):
        sizes[matrix.layers] += _bytes(matrix.n * matrix.k * (shape.experts if matrix.routed else 1), dtype)
    return sizes["all"] + max(sizes["dense"], sizes["moe"])


def cold_bytes(case: Case) -> int:
    """The bytes that have to come from memory. Activations may stay in the cache from one call to the next."""
    return operation(case).cold_bytes(case)


def label(case: Case, card: int | None = None) -> str:
    """A case in a few words."""
    text = operation(case).label.format(**asdict(case), kib=case.traffic_bytes >> 10)
    notes = [
        "fp8 cache" if operation(case).part == "attention" and case.dtype == "fp8" else "",
        case.backend if case.suite in ("ceiling", "backend") else "",
        "prefill" if case.suite in ("prefill_gemm", "prefill_experts") else "",
        case.pace if operation(case).part == "gemm" and case.pace != "steady" else "",
        "again" if case.suite == "drift" else "",
        "" if card is None else f"card {card}",
    ]
    return ", ".join(filter(None, [text, *notes]))
