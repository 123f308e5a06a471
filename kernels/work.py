"""Turn a case into calls to time, with a check of their values."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.calibration.device.cases import attention_widths, cold_bytes, new_tokens, phase_of
from roofcal.calibration.device.plan import copies
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels.after_gemm import AfterGemmOps
from roofcal.kernels.attention import PAGED, attend
from roofcal.kernels.checks import (
    QUANTISER_TOLERANCES,
    TOLERANCES,
    CheckedOps,
    attention_error,
    chunks,
    product_error,
    worst,
)
from roofcal.kernels.decoder import Decoder, Pass
from roofcal.kernels.experts import routing_of
from roofcal.kernels.kv_cache import KvCache, random_caches
from roofcal.kernels.linear import (
    FLOATS,
    Operand,
    Projection,
    projection,
    random_operand,
    relative_error,
    repeated,
)
from roofcal.kernels.small_ops import PlainOps, rotary_angles
from roofcal.kernels.timing import Call
from roofcal.kernels.workspace import Work, Workspace, checked_work
from roofcal.results.schema.device import Case

_COPY_PIECE = 2**26  # floats. In a graph, one copy of 2 GiB runs at half speed on a GB200 (pytorch/pytorch#191284).
_LOGITS_TOLERANCE = 0.5  # between two runs of one pass. Unrelated logits differ by 1.4.
_ROW = 4096
_MIB_OF_FLOATS = 2**18


def _random_floats(count: int, device: torch.device) -> Tensor:
    """One MiB of normal values over and over, each time with another mean, so that a wrong offset shows."""
    means = torch.randn(count // _MIB_OF_FLOATS, 1, device=device)
    return (torch.randn(_MIB_OF_FLOATS, device=device) + means).flatten()


def floats_to_read(space: Workspace, size_bytes: int) -> Tensor:
    return space.keep(("read", size_bytes), lambda: _random_floats(size_bytes // 4, space.device))


def read_work(space: Workspace, case: Case) -> Work:
    source = floats_to_read(space, case.traffic_bytes)
    call: Call
    if case.backend == "triton":
        from roofcal.kernels.fused_ops import read_sums

        call = partial(read_sums, source)
    elif case.backend == "numpy":
        call = partial(np.matmul, source.numpy().reshape(-1, _ROW), np.ones(_ROW, np.float32))
    else:
        call = partial(source.view(-1, _ROW).sum, 1)

    def error(sums: Tensor) -> float:
        runs = source.view(len(sums), -1)
        wanted = [runs[rows].double().sum(1) for rows in chunks(len(runs), runs.shape[1], runs.device)]
        return relative_error(sums, torch.cat(wanted))

    return checked_work([call], error, TOLERANCES["fp32"])


def copy_work(space: Workspace, case: Case) -> Work:
    """Copy one tensor to another. Half of the case's bytes are read, and half are written."""
    space.clear()
    source, target = _random_floats(case.traffic_bytes // 4, space.device).chunk(2)
    target.zero_()
    pieces = list(zip(torch.split(target, _COPY_PIECE), torch.split(source, _COPY_PIECE), strict=True))

    def copy() -> Tensor:
        for into, piece in pieces:
            into.copy_(piece)
        return target

    return checked_work([copy], lambda result: float(not torch.equal(result, source)), 0.0)


def gemm_weights(setup: DeviceSetup, case: Case, device: torch.device) -> list[Operand]:
    weight = random_operand(case.n, case.k, case.dtype, device, case.k**-0.5)
    return repeated(weight, copies(setup, cold_bytes(case)))


def gemm_work(space: Workspace, case: Case) -> Work:
    laid_out: dict[str, list[Projection]] = {}  # the same weights, in each kernel's layout
    key = case.n, case.k, case.dtype
    weights, laid_out = space.keep(key, lambda: (gemm_weights(space.setup, case, space.device), laid_out))
    x = random_operand(case.batch, case.k, case.dtype, weights[0].data.device)
    calls: list[Call]
    if case.backend == "numpy":
        calls = [partial(np.matmul, x.data.numpy(), weight.data.numpy().T) for weight in weights]
    else:
        if case.backend not in laid_out:
            laid_out[case.backend] = [projection(weight, case.backend) for weight in weights]
        calls = [partial(project, x) for project in laid_out[case.backend]]
    return checked_work(calls, lambda result: product_error(result, x, weights[-1]), TOLERANCES[case.dtype])


def attention_work(space: Workspace, case: Case) -> Work:
    """Attend over a KV cache: a cold one in decode, and in a prefill one that has only just been written."""
    space.clear()
    setup, shape, phase = space.setup, space.setup.shard, phase_of(case)
    _, key_width, value_width = attention_widths(phase, shape)
    random = partial(torch.randn, dtype=FLOATS[setup.activation_dtype], device=space.device)
    queries = random(case.batch, new_tokens(case) // case.batch, shape.heads, key_width)
    if phase == "decode":
        count, paged = copies(setup, cold_bytes(case)), case.backend == PAGED
        caches = random_caches(shape, case.batch, case.context, case.dtype, count, space.device, paged=paged)
    else:
        keys, values = (random(case.batch, case.kv_heads, case.context, width) for width in (key_width, value_width))
        caches = [KvCache(keys, values, torch.arange(case.batch, device=space.device)[:, None], key_width**-0.5)]
    calls = [partial(attend, queries, kv, case.context, case.backend) for kv in caches]
    error = partial(attention_error, queries=queries, kv=caches[-1], context=case.context)
    return checked_work(calls, error, TOLERANCES[setup.activation_dtype])


def _tolerance(setup: DeviceSetup, dtype: str) -> float:
    """Return the tolerance of operations that write both `dtype` and the KV cache."""
    return max(QUANTISER_TOLERANCES[dtype], QUANTISER_TOLERANCES[setup.kv_dtype])


def _small_ops_work(space: Workspace, run: Callable[[PlainOps], object], dtype: str) -> Work:
    """Time `run` on the small operations. Its inputs stay in the cache, as they do after a real pass's GEMM."""
    space.clear()
    ops = space.ops

    def error() -> float:
        checked = CheckedOps(ops, space.device)
        run(checked)
        return worst(checked.errors)

    timed = AfterGemmOps(space.device, space.setup.shard.hidden, space.clock) if space.setup.interleaved else ops
    return Work([partial(run, timed)], error, _tolerance(space.setup, dtype))


def _activations(space: Workspace, rows: int, *widths: int) -> list[Tensor]:
    dtype = FLOATS[space.setup.activation_dtype]
    return [torch.randn(rows, width, dtype=dtype, device=space.device) for width in widths]


def _attention_ops(space: Workspace, case: Case, mlp_dtype: str) -> Callable[[PlainOps], Operand]:
    """A layer's small operations up to the input of its MLP, which they return."""
    shape, tokens = space.setup.shard, case.batch
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    update, residual, qkv, mixed = _activations(space, tokens, shape.hidden, shape.hidden, queries + 2 * keys, queries)
    weight, angles = update.new_empty(shape.hidden).uniform_(0.8, 1.2), rotary_angles(tokens, shape.head_dim, update)
    (kv,) = random_caches(shape, 1, tokens, space.setup.kv_dtype, 1, space.device, paged=False)

    def run(ops: PlainOps) -> Operand:
        summed, _ = ops.add_norm(update, residual, weight, case.dtype)
        ops.rotate_and_cache(qkv, angles, kv, 0)
        ops.operand(mixed, case.dtype)
        return ops.add_norm(update, summed, weight, mlp_dtype)[1]

    return run


def layer_ops_work(space: Workspace, case: Case) -> Work:
    before_mlp = _attention_ops(space, case, case.dtype)
    (gate_up,) = _activations(space, case.batch, 2 * space.setup.shard.intermediate)
    return _small_ops_work(space, lambda ops: (before_mlp(ops), ops.silu_gate(gate_up, case.dtype)), case.dtype)


def moe_ops_work(space: Workspace, case: Case) -> Work:
    shape, dtype = space.setup.shard, case.dtype
    before_mlp = _attention_ops(space, case, space.setup.activation_dtype)
    routing = routing_of(shape, case.batch, space.device)
    gate_up, outputs = _activations(space, len(routing.tokens), 2 * shape.moe_intermediate, shape.hidden)
    (shared,) = _activations(space, case.batch, 2 * shape.shared_experts * shape.moe_intermediate)
    router = _activations(space, shape.experts, shape.hidden)[0] * shape.hidden**-0.5

    def run(ops: PlainOps) -> None:
        normed = before_mlp(ops).data
        ops.dispatch(normed, routing, dtype)
        ops.silu_gate(gate_up, dtype)
        update = ops.combine(outputs, F.linear(normed, router), routing)
        if shape.shared_experts:
            ops.operand(normed, dtype)
            ops.silu_gate(shared, dtype)
            update += normed

    return _small_ops_work(space, run, dtype)


def token_ops_work(space: Workspace, case: Case) -> Work:
    shape, dtype = space.setup.shard, space.setup.activation_dtype
    table, logits = _activations(space, case.batch, shape.hidden, shape.vocab)
    tokens, weight = torch.arange(case.batch, device=space.device), table.new_empty(shape.hidden).uniform_(0.8, 1.2)

    def run(ops: PlainOps) -> None:
        rows = F.embedding(tokens, table)
        logits.argmax(1)
        ops.add_norm(rows, torch.zeros_like(rows), weight, dtype)

    return _small_ops_work(space, run, dtype)


def pass_work(space: Workspace, case: Case) -> Work:
    """Run a whole forward pass. The check runs it again, with each kernel against a reference, and compares the logits.

    The logits alone would not do: attention over a random cache adds so little to them that it could be left out.
    """
    setup, ops, device = space.setup, space.ops, space.device
    decoder = space.keep("decoder", lambda: Decoder(setup.shard, setup.dtype, setup.activation_dtype, device))
    count, tolerance = new_tokens(case) // case.batch, _tolerance(setup, case.dtype)
    kv_dtype = setup.kv_dtype if phase_of(case) == "decode" else setup.activation_dtype
    caches = decoder.new_caches(case.batch, case.context, kv_dtype, paged=case.backend == PAGED)
    tokens = torch.randint(decoder.shape.vocab, (case.batch, count), device=device)
    forward = Pass(decoder, ops, dict(case.kernels, attention=case.backend), tokens, caches, case.context - count)

    def step() -> Tensor:
        logits = forward.logits()
        logits.argmax(1)
        return logits

    def error(timed: Tensor) -> float:
        checked = CheckedOps(ops, device)
        change = relative_error(timed, forward.logits(checked))
        return worst([*checked.errors, change * tolerance / _LOGITS_TOLERANCE])

    return checked_work([step], error, tolerance)
