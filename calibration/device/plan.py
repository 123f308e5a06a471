"""Which cases a calibration runs, in what order and for how long."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.device import cases
from roofcal.calibration.device.cases import Matrix
from roofcal.calibration.device.operations import REPACKING_KERNELS, Phase, operation
from roofcal.calibration.device.setup import DeviceInfo, DeviceSetup, padded
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.results.schema.device import Case, Op, Suite

_MIB, _GIB = 2**20, 2**30
_USABLE_SHARE = 0.9  # of free memory: the allocator rounds up, and libraries keep workspaces
_CPU_LAYER_BYTES = 2 * _GIB  # beyond this a CPU's passes take minutes
_TURN_BYTES = 64 * _MIB  # of distinct weights or KV cache, for one sample of an interleaved case
_MOST_COPIES = 2**15
_MOST_CACHED_TOKENS = 2**19  # about what a GPU holds of an 8B model
_ANCHOR_K, _ANCHOR_BATCHES = 16384, (1, 8, 32)
_LONG_PROMPTS = (12288, 16384)
_FP8_CACHE_BATCHES, _SCALED_BATCHES = (1, 32), (1, 32, 512)
_RANKS_SHARE = 0.2  # of the budget, where several GPUs are measured


class Effort(Struct, frozen=True, kw_only=True):
    """A run's time budget and sizes. Whole passes use sizes that kernels were timed at, to trace a gap to one."""

    budget_s: float  # for all cases on one device
    case_s: float
    pass_s: float
    trial_s: float = 0.05  # of each candidate kernel
    heat_s: float = 0.0
    longest_call_s: float  # of a kernel; a whole pass may take five times as long
    square: int
    batches: tuple[int, ...]
    prompts: tuple[int, ...]
    attention_batches: tuple[int, ...]
    contexts: tuple[int, ...]
    decode_passes: tuple[tuple[int, int], ...]
    prefill_passes: tuple[int, ...]


_GPU = Effort(
    budget_s=150,
    case_s=0.5,
    pass_s=1.0,
    heat_s=4.0,
    longest_call_s=0.4,
    square=8192,
    batches=(1, 2, 4, 8, 16, 32, 64, 128, 256, 512),
    prompts=(512, 1024, 2048, 4096, 8192),
    attention_batches=(1, 8, 32, 128),
    contexts=(1024, 4096, 16384),
    decode_passes=((1, 1024), (1, 16384), (8, 4096), (32, 1024), (128, 1024)),
    prefill_passes=(512, 2048, 8192),
)
_CPU = Effort(
    budget_s=60,
    case_s=0.5,
    pass_s=1.2,
    longest_call_s=0.35,
    square=1024,
    batches=(1, 2, 4, 8, 16, 64),
    prompts=(128, 256, 512),
    attention_batches=(1, 4, 16),
    contexts=(256, 1024),
    decode_passes=((1, 256), (4, 1024), (16, 256)),
    prefill_passes=(128, 512),
)
_EFFORTS = {
    ("cuda", False): _GPU,
    ("cuda", True): replace(
        _GPU,
        budget_s=40,
        case_s=0.15,
        pass_s=0.4,
        heat_s=2.0,
        batches=(1, 8, 32, 128, 512),
        prompts=(512, 2048),
        attention_batches=(1, 32),
        contexts=(1024, 4096),
        decode_passes=((1, 1024), (32, 1024)),
        prefill_passes=(2048,),
    ),
    ("cpu", False): _CPU,
    ("cpu", True): replace(
        _CPU,
        budget_s=25,
        case_s=0.1,
        pass_s=0.4,
        longest_call_s=0.15,
        batches=(1, 4, 16),
        prompts=(64, 256),
        prefill_passes=(64, 256),
    ),
}


def effort_of(setup: DeviceSetup) -> Effort:
    effort = _EFFORTS[setup.device.kind, setup.quick]
    return replace(effort, budget_s=(1 - _RANKS_SHARE) * effort.budget_s) if setup.cards else effort


def rotation_bytes(device: DeviceInfo) -> int:
    if device.kind == "cuda":
        return max(_GIB, 8 * device.cache_bytes)
    return min(max(256 * _MIB, 8 * device.cache_bytes), 2 * _GIB)


def copies(setup: DeviceSetup, bytes_each: int) -> int:
    """How many copies a case rotates through. An interleaved one needs few, as the cache is flushed between turns."""
    return math.ceil(
        (min(_TURN_BYTES, setup.rotation_bytes) if setup.interleaved else setup.rotation_bytes) / bytes_each
    )


def expert_pool(setup: DeviceSetup, case: Case) -> int:
    """How many experts a grouped GEMM holds: a layer's, and enough more to rotate through."""
    return setup.model.experts + copies(setup, cases.cold_bytes(case) // case.experts)


def _workspace_bytes(setup: DeviceSetup, tokens: int) -> int:
    """A layer's activations, with room for the unfused operations' copies, and for making the weights."""
    shape = setup.shard
    routed = shape.active_experts * (8 * shape.moe_intermediate + 5 * shape.hidden)
    width = max(8 * shape.intermediate, routed) + 8 * shape.hidden + 4 * shape.heads * shape.head_dim
    return round(tokens * width * bytes_per_weight(setup.activation_dtype)) + 512 * _MIB


def _head_bytes(setup: DeviceSetup) -> int:
    return round(setup.shard.vocab * setup.shard.hidden * bytes_per_weight(setup.activation_dtype))


def layers_that_fit(setup: DeviceSetup) -> int:
    """Count the layers that fit beside the output head, and the cache and activations of the longest prefill."""
    shape, tokens = setup.shard, max(effort_of(setup).prefill_passes)
    room = _USABLE_SHARE * setup.device.free_bytes - _head_bytes(setup) - _workspace_bytes(setup, tokens)
    kv_bytes = cases.layer_kv_bytes(shape, 4 * tokens, setup.activation_dtype)
    layer = cases.layer_weight_bytes(shape, setup.dtype) + kv_bytes
    if setup.device.kind == "cpu":
        room = min(room, max(_CPU_LAYER_BYTES, layer))
    return max(0, min(setup.model.layers, int(room // layer)))


def _needed_bytes(setup: DeviceSetup, case: Case) -> int:
    shape = setup.shard
    if case.suite == "pass":
        tokens = case.batch * case.context
        kv_dtype = setup.kv_dtype if cases.phase_of(case) == "decode" else setup.activation_dtype
        layer = cases.layer_weight_bytes(shape, case.dtype) + cases.layer_kv_bytes(shape, tokens, kv_dtype)
        return shape.layers * layer + _head_bytes(setup) + _workspace_bytes(setup, cases.new_tokens(case))
    cold = cases.cold_bytes(case)
    held = copies(setup, cold) + 1 if operation(case).rotates else 1
    held_bytes = expert_pool(setup, case) * cold // case.experts if case.experts else held * cold
    return held_bytes + 3 * (case.traffic_bytes - cold)


def _decoder_bytes(setup: DeviceSetup) -> int:
    return setup.layers_run * cases.layer_weight_bytes(setup.shard, setup.dtype) + _head_bytes(setup)


def has_room_to_repack(setup: DeviceSetup) -> bool:
    """Whether the weights fit in memory once more for each kernel that lays them out anew."""
    largest = max(_decoder_bytes(setup), cases.layer_weight_bytes(setup.shard, setup.dtype), setup.rotation_bytes)
    tokens = max(effort_of(setup).prefill_passes)
    needed = (1 + len(REPACKING_KERNELS)) * largest + _workspace_bytes(setup, tokens)
    return setup.interleaved or needed <= _USABLE_SHARE * setup.device.free_bytes


def can_interleave(setup: DeviceSetup) -> bool:
    """Whether this is a CPU with memory for all of its cases at once, each matrix in every kernel's layout."""
    if setup.device.kind != "cpu":
        return False
    setup = replace(setup, interleaved=True)
    weights, others = {}, _workspace_bytes(setup, max(effort_of(setup).prefill_passes))
    for case in planned_cases(setup):
        if case.suite == "pass":
            others += setup.layers_run * cases.layer_kv_bytes(setup.shard, case.batch * case.context, setup.kv_dtype)
        elif case.op == "gemm":
            cold = cases.cold_bytes(case)
            weights[case.n, case.k] = copies(setup, cold) * cold
        else:
            others += _needed_bytes(setup, case)
    needed = (1 + len(REPACKING_KERNELS)) * (sum(weights.values()) + _decoder_bytes(setup)) + others
    return needed <= _USABLE_SHARE * setup.device.free_bytes


def why_skip(setup: DeviceSetup, case: Case) -> str | None:
    """Why a case cannot run here. It is never shrunk instead, as it would then measure the cache."""
    if reason := setup.device.lacks.get(case.dtype):
        return reason
    if case.suite == "pass" and not setup.layers_run:
        return cases.why_no_pass(setup) or "not even one layer fits in memory"
    if operation(case).rotates and copies(setup, cases.cold_bytes(case)) > _MOST_COPIES:
        return "too small to be kept out of the cache"
    needed, free = _needed_bytes(setup, case), setup.device.free_bytes
    if needed > _USABLE_SHARE * free:
        return f"needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free"
    return None


def _memory_case(setup: DeviceSetup, op: Literal["read", "copy"], backend: str, suite: Suite = "ceiling") -> Case:
    # A longer stream than the rotation, where it fits, hides the launch and leaves the cache no share to speak of.
    roomy = setup.device.kind == "cuda" and setup.device.free_bytes > 8 * setup.rotation_bytes
    size = math.ceil(setup.rotation_bytes * (4 if roomy else 1) / _MIB) * _MIB
    return Case(suite=suite, op=op, name=op, dtype="fp32", traffic_bytes=size, backend=backend)


def _square_case(setup: DeviceSetup, dtype: str, suite: Suite = "ceiling") -> Case:
    size = effort_of(setup).square // (2 if dtype == "fp32" and setup.device.kind == "cuda" else 1)
    return cases.gemm_case(suite, Matrix("square", size, size), size, dtype)


def _ceilings(setup: DeviceSetup) -> Iterator[Case]:
    if setup.device.kind == "cuda":
        yield from (_memory_case(setup, "read", "triton"), _memory_case(setup, "copy", "torch"))
        for dtype in dict.fromkeys((setup.dtype, "bf16", "fp16", "fp8", "nvfp4")):
            yield replace(_square_case(setup, dtype), pace="burst")
        return
    # Which library's BLAS is faster depends on who made the processor, and a ceiling is the best at hand.
    yield from (_memory_case(setup, "read", backend) for backend in ("torch", "numpy"))
    yield _memory_case(setup, "copy", "torch")
    yield _square_case(setup, setup.dtype)  # on the winner of torch's kernels
    if setup.dtype == "fp32":
        yield replace(_square_case(setup, setup.dtype), backend="numpy")


def _single_matrices(setup: DeviceSetup) -> list[Matrix]:
    """List the matrices that are timed as plain GEMMs. nvfp4 has no grouped GEMM, so its experts are among them."""
    return [matrix for matrix in cases.layer_matrices(setup.shard) if not matrix.routed or setup.dtype == "nvfp4"]


def _decode_gemms(setup: DeviceSetup) -> Iterator[Case]:
    matrices = [(matrix, setup.dtype) for matrix in _single_matrices(setup)]
    matrices.append((cases.head_matrix(setup.shard), setup.activation_dtype))
    for matrix, dtype in matrices:
        yield from (cases.gemm_case("decode_gemm", matrix, batch, dtype) for batch in effort_of(setup).batches)
    largest = max(matrix.n * matrix.k for matrix, dtype in matrices if dtype == setup.dtype)
    if setup.device.kind == "cuda" and largest * bytes_per_weight(setup.dtype) < 1e9:
        # Small matrices are mostly fixed cost, and leave the fit's bandwidth free to pass the pin rate.
        anchor = Matrix("anchor", padded(_GIB / bytes_per_weight(setup.dtype) / _ANCHOR_K), _ANCHOR_K)
        yield from (cases.gemm_case("decode_gemm", anchor, batch, setup.dtype) for batch in _ANCHOR_BATCHES)


def _prefill_gemms(setup: DeviceSetup, suite: Suite, prompts: tuple[int, ...]) -> Iterator[Case]:
    for matrix in _single_matrices(setup):
        share = setup.model.active_experts / setup.model.experts if matrix.routed else 1
        for rows in dict.fromkeys(max(1, round(prompt * share)) for prompt in prompts):
            yield cases.gemm_case(suite, matrix, rows, setup.dtype)


def _grouped_gemms(setup: DeviceSetup, phase: Phase, sizes: tuple[int, ...]) -> Iterator[Case]:
    for matrix in cases.layer_matrices(setup.shard):
        if matrix not in _single_matrices(setup):
            yield from (cases.matrix_case(phase, setup.shard, matrix, tokens, setup.dtype) for tokens in sizes)


def _scaled_gemms(setup: DeviceSetup, sizes: tuple[int, ...]) -> Iterator[Case]:
    """In an fp8 run, the largest matrix again with row-wise and with block scales, to set beside per-tensor ones."""
    if setup.dtype != "fp8":
        return
    matrices = _single_matrices(setup)
    in_blocks = [matrix for matrix in matrices if not matrix.n % cases.FP8_BLOCK and not matrix.k % cases.FP8_BLOCK]
    largest = max(in_blocks or matrices, key=lambda matrix: matrix.n * matrix.k)
    ops: tuple[Op, ...] = ("rowwise_gemm", "block_gemm") if in_blocks else ("rowwise_gemm",)
    for op, rows in product(ops, sizes):
        yield replace(cases.gemm_case("scaled_gemm", largest, rows, "fp8"), op=op)


def _decode_attention(setup: DeviceSetup) -> Iterator[Case]:
    """Plan decode attention over the run's KV cache and, on a GPU with fp8, at a few sizes over an fp8 one."""
    effort, device = effort_of(setup), setup.device
    batches = {setup.kv_dtype: effort.attention_batches}
    if device.kind == "cuda" and "fp8" not in device.lacks and setup.dtype != "fp32":
        batches.setdefault("fp8", _FP8_CACHE_BATCHES)
    for dtype, counts in batches.items():
        for batch, context in product(counts, effort.contexts):
            if batch * context <= _MOST_CACHED_TOKENS:
                yield cases.attention_case("decode", setup.shard, batch, context, dtype)


def _small_ops(setup: DeviceSetup) -> Iterator[Case]:
    effort, shape = effort_of(setup), setup.shard
    batches = sorted({batch for batch, _ in effort.decode_passes})
    sizes = (*batches, *effort.prefill_passes)
    if not shape.experts or shape.dense_layers:
        yield from (cases.layer_ops_case(shape, tokens, setup.dtype) for tokens in sizes)
    if shape.experts:
        yield from (cases.moe_ops_case(shape, tokens, setup.dtype) for tokens in sizes)
    yield from (cases.token_ops_case(shape, batch, setup.dtype) for batch in batches)


def _whole_pass(setup: DeviceSetup, phase: Phase, batch: int, context: int) -> Case:
    return cases.pass_case(phase, setup.shard, batch, context, setup.dtype, setup.kv_dtype)


def planned_cases(setup: DeviceSetup) -> list[Case]:
    """List a run's cases in order: bursts while the GPU is cool, and whole passes after all that predicts them."""
    effort, cuda = effort_of(setup), setup.device.kind == "cuda"
    bursts = _prefill_gemms(setup, "burst_gemm", effort.prefill_passes) if cuda else ()
    # Attention's rate matters most, and shows best, on long prompts.
    attended = (*effort.prompts, *(length for length in _LONG_PROMPTS if cuda))
    heated = [
        *([_square_case(setup, setup.dtype)] if cuda else []),
        *_prefill_gemms(setup, "prefill_gemm", effort.prompts),
        *_grouped_gemms(setup, "prefill", effort.prompts),
        *_scaled_gemms(setup, effort.prompts[-1:]),
        *(cases.attention_case("prefill", setup.shard, 1, prompt, setup.activation_dtype) for prompt in attended),
        *(_whole_pass(setup, "prefill", 1, prompt) for prompt in effort.prefill_passes),
    ]
    return [
        *_ceilings(setup),
        *(replace(case, pace="burst") for case in bursts),
        *_decode_gemms(setup),
        *_grouped_gemms(setup, "decode", effort.batches),
        *_scaled_gemms(setup, _SCALED_BATCHES),
        *_decode_attention(setup),
        *(() if cases.why_no_pass(setup) else _small_ops(setup)),
        *(replace(case, pace="sustained") if cuda else case for case in heated),
        *(_whole_pass(setup, "decode", batch, context) for batch, context in effort.decode_passes),
    ]


def rank_cases(setup: DeviceSetup) -> list[Case]:
    """List the cases that several GPUs run at once. The all-reduce spans the TP group, if there are enough GPUs."""
    cuda = setup.device.kind == "cuda"
    ranks = setup.tp if 1 < setup.tp <= len(setup.cards) else len(setup.cards)
    sizes = (8 * 1024 << shift for shift in (range(0, 17, 2 if setup.quick else 1) if cuda else range(0, 11, 2)))
    dtype = "bf16" if cuda else "fp32"  # both have the range for many sums in a row, which fp16 has not
    return [
        _memory_case(setup, "copy", "torch", "cards"),
        replace(_square_case(setup, setup.activation_dtype, "cards"), pace="sustained"),
        *(cases.all_reduce_case(ranks, round(size / bytes_per_weight(dtype)), dtype) for size in sizes),
    ]
