"""The kernels of one tensor-parallel shard of a model, with the bytes and FLOPs of each."""

from typing import Literal, NamedTuple

from msgspec.structs import asdict

from roofcal.calibration.device.operations import Phase, operation
from roofcal.calibration.device.setup import Setup
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, unquantised
from roofcal.results.schema.device import Case, Suite


class Matrix(NamedTuple):
    """Weights of n x k. An expert sees only its `token_share` of a prompt."""

    name: str
    n: int
    k: int
    token_share: float = 1.0


def layer_matrices(shape: ModelShape) -> list[Matrix]:
    """Projections that read the same input are fused, as engines fuse them."""
    hidden, matrices = shape.hidden, _attention_matrices(shape)
    if not shape.experts or shape.dense_layers:
        matrices += [Matrix("gate_up", 2 * shape.intermediate, hidden), Matrix("down", hidden, shape.intermediate)]
    if shape.experts:
        width, share = shape.moe_intermediate, shape.active_experts / shape.experts
        matrices += [Matrix("expert_gate_up", 2 * width, hidden, share), Matrix("expert_down", hidden, width, share)]
    return matrices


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


def why_no_pass(shape: ModelShape) -> str | None:
    """Why the whole pass is not built for this architecture, or None where it is."""
    if shape.experts:
        return "the whole pass is not built for a mixture of experts"
    return "the whole pass is not built for latent attention" if shape.kv_lora_rank else None


def _bytes(elements: float, dtype: str) -> int:
    return round(elements * bytes_per_weight(dtype))


def gemm_case(suite: Suite, matrix: Matrix, rows: int, dtype: str) -> Case:
    """Weights and input are in `dtype`. The output is never quantised."""
    name, n, k, _ = matrix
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


def attention_case(phase: Phase, shape: ModelShape, batch: int, context: int, dtype: str) -> Case:
    """One layer. Decode has one query a sequence; a causal prefill has half of all pairs."""
    queries = 1 if phase == "decode" else context
    pairs = context if phase == "decode" else context * (context + 1) // 2
    elements = 2 * batch * shape.head_dim * (shape.kv_heads * context + shape.heads * queries)
    op: Literal["decode_attention", "prefill_attention"] = (
        "decode_attention" if phase == "decode" else "prefill_attention"
    )
    return Case(
        suite=op,
        op=op,
        name="attention",
        kv_heads=shape.kv_heads,
        dtype=dtype,
        batch=batch,
        context=context,
        traffic_bytes=_bytes(elements, dtype),
        flops=4 * batch * shape.heads * shape.head_dim * pairs,
    )


def layer_ops_case(shape: ModelShape, tokens: int, dtype: str) -> Case:
    """Two residual norms, the rotary embedding with the cache write, the activation, and what a GEMM's input needs."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    elements = 2 * 4 * shape.hidden + 2 * (queries + 2 * keys) + 3 * shape.intermediate
    traffic = _bytes(tokens * elements, unquantised(dtype))
    return Case(suite="layer_ops", op="layer_ops", name="layer", dtype=dtype, batch=tokens, traffic_bytes=traffic)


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
    """The kernels of a whole pass of a dense model, each with its number of calls."""
    tokens = batch if phase == "decode" else batch * context
    suite: Suite = "decode_gemm" if phase == "decode" else "prefill_gemm"
    return [
        *((gemm_case(suite, matrix, tokens, dtype), shape.layers) for matrix in layer_matrices(shape)),
        (gemm_case("decode_gemm", head_matrix(shape), batch, kv_dtype), 1),  # quantisation leaves the head alone
        (attention_case(phase, shape, batch, context, kv_dtype), shape.layers),
        (layer_ops_case(shape, tokens, dtype), shape.layers),
        (token_ops_case(shape, batch, dtype), 1),
    ]


def pass_case(phase: Phase, shape: ModelShape, batch: int, context: int, dtype: str, kv_dtype: str) -> Case:
    """The bytes are those that MBU counts: the weights once, without the input embedding, and the KV cache."""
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


def parts_of(setup: Setup, case: Case) -> list[tuple[Case, int]]:
    """The kernels of a planned whole pass, each with its number of calls."""
    return pass_parts(phase_of(case), setup.shard, case.batch, case.context, setup.dtype, setup.kv_dtype)


def new_tokens(case: Case) -> int:
    """The tokens that a pass or an attention case computes, over all of its sequences."""
    return case.batch * (1 if phase_of(case) == "decode" else case.context)


def layer_kv_bytes(shape: ModelShape, tokens: int, kv_dtype: str) -> int:
    return _bytes(2 * tokens * shape.kv_heads * shape.head_dim, kv_dtype)


def layer_weight_bytes(shape: ModelShape, dtype: str) -> int:
    return sum(_bytes(matrix.n * matrix.k, dtype) for matrix in layer_matrices(shape))


def cold_bytes(case: Case) -> int:
    """The bytes that have to come from memory. Activations may stay in the cache from one call to the next."""
    return operation(case).cold_bytes(case)


def label(case: Case, card: int | None = None) -> str:
    """A case in a few words."""
    text = operation(case).label.format(**asdict(case), kib=case.traffic_bytes >> 10)
    notes = [
        case.backend if case.suite in ("ceiling", "backend") else "",
        "prefill" if case.suite == "prefill_gemm" else "",
        case.pace if operation(case).part == "gemm" and case.pace != "steady" else "",
        "again" if case.suite == "drift" else "",
        "" if card is None else f"card {card}",
    ]
    return ", ".join(filter(None, [text, *notes]))
