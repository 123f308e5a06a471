"""Turn a case into calls to time, with a check of their values."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.calibration.device.cases import cold_bytes, layer_kv_bytes, new_tokens, phase_of
from roofcal.calibration.device.plan import copies
from roofcal.calibration.device.setup import Setup
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.attention import attend, attend_one
from roofcal.kernels.decoder import Decoder
from roofcal.kernels.linear import (
    FLOATS,
    Operand,
    Projection,
    projection,
    random_operand,
    relative_error,
    repeated,
    widened,
)
from roofcal.kernels.small_ops import PlainOps, rotary_angles
from roofcal.kernels.timing import Call
from roofcal.kernels.workspace import Work, Workspace
from roofcal.results.schema.device import Case

# Rounding stays several times below these. A wrong layout or index gives errors near 1.
_TOLERANCES = {"fp32": 2e-3, "bf16": 3e-2, "fp16": 1e-2, "fp8": 6e-2, "nvfp4": 6e-2}
# Two right quantisers round values near a midpoint in opposite directions, by a whole step of the format.
QUANTISER_TOLERANCES = _TOLERANCES | {"nvfp4": 0.15}
_CHECKED_ROWS, _CHECKED_COLUMNS = 160, 256  # past the first tile of nvfp4's scales
_ROW = 4096
_MIB_OF_FLOATS = 2**18


def _random_floats(count: int, device: torch.device) -> Tensor:
    """One MiB of normal values over and over, and then another."""
    floats = torch.empty(count // _MIB_OF_FLOATS, _MIB_OF_FLOATS, device=device)
    floats.copy_(torch.randn(_MIB_OF_FLOATS, device=device))[-1].normal_()
    return floats.flatten()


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

    def error() -> float:
        sums = torch.as_tensor(call())
        tail = source.view(len(sums), -1)[-64:]  # an offset that wrapped would find other values
        return relative_error(sums[-64:], tail.double().sum(1))

    return Work([call], error, _TOLERANCES["fp32"])


def copy_work(space: Workspace, case: Case) -> Work:
    """Half of the bytes are read, and half are written."""
    space.clear()
    source, target = _random_floats(case.traffic_bytes // 4, space.device).chunk(2)
    target.zero_()
    call = partial(target.copy_, source)
    return Work([call], lambda: relative_error(call()[-_ROW:], source[-_ROW:]), 0.0)


def gemm_weights(setup: Setup, case: Case, device: torch.device) -> list[Operand]:
    weight = random_operand(case.n, case.k, case.dtype, device, case.k**-0.5)
    return repeated(weight, copies(setup, cold_bytes(case)))


def gemm_work(space: Workspace, case: Case) -> Work:
    laid_out: dict[str, list[Projection]] = {}  # the same weights, as each kernel wants them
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

    def error() -> float:
        # On the host, so that the reference shares no library with what it checks.
        rows, columns = widened(x, _CHECKED_ROWS)[::11].cpu(), widened(weights[-1], _CHECKED_COLUMNS)[::7].cpu()
        result = torch.as_tensor(calls[-1]())[:_CHECKED_ROWS:11, :_CHECKED_COLUMNS:7]
        return relative_error(result, rows @ columns.T)

    return Work(calls, error, _TOLERANCES[case.dtype])


def attention_work(space: Workspace, case: Case) -> Work:
    """A decode step finds its cache cold. A prefill has only just written it."""
    space.clear()
    setup, device = space.setup, space.device
    shape, decode = setup.shard, phase_of(case) == "decode"
    tokens = 1 if decode else case.context
    count = copies(setup, layer_kv_bytes(shape, case.batch * case.context, case.dtype)) if decode else 1
    random = partial(torch.randn, dtype=FLOATS[case.dtype], device=device)
    queries = random(case.batch, tokens, shape.heads, shape.head_dim)
    first = random(2, case.batch, shape.kv_heads, case.context, shape.head_dim)
    caches = first.expand(count, *first.shape).contiguous()
    calls = [partial(attend, queries, keys, values, case.backend) for keys, values in caches]

    def error() -> float:
        token = tokens // 2  # in a prefill, one that must not see the later half
        seen, group = case.context if decode else token + 1, shape.heads // shape.kv_heads
        reference = attend_one(queries[-1, token, -group:].cpu(), *caches[-1, :, -1, -1, :seen].cpu())
        result = calls[-1]().view(case.batch, tokens, shape.heads, shape.head_dim)
        return relative_error(result[-1, token, -group:], reference)

    return Work(calls, error, _TOLERANCES[case.dtype])


def _layer_inputs(shape: ModelShape, tokens: int, like: Tensor) -> list[Tensor]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    widths = shape.hidden, shape.hidden, queries + 2 * keys, queries, 2 * shape.intermediate
    return [
        *(like.new_empty(tokens, width).normal_() for width in widths),
        like.new_empty(shape.hidden).uniform_(0.8, 1.2),
        rotary_angles(tokens, shape.head_dim, like),
        like.new_zeros(2, 1, shape.kv_heads, tokens, shape.head_dim),
    ]


def _layer_ops(ops: PlainOps, dtype: str, inputs: list[Tensor]) -> list[Operand]:
    update, residual, qkv, mixed, gate_up, weight, angles, cache = inputs
    residual, first = ops.add_norm(update, residual, weight, dtype)
    queries = ops.rotate_and_cache(qkv, angles, cache[0], cache[1], 0)
    residual, second = ops.add_norm(update, residual, weight, dtype)
    results = [first, second, ops.operand(mixed, dtype), ops.silu_gate(gate_up, dtype)]
    return [*results, Operand(residual), Operand(queries), Operand(cache)]


def layer_ops_work(space: Workspace, case: Case) -> Work:
    """The inputs are not rotated: in a real pass the GEMM before has only just written them."""
    space.clear()
    setup, ops, device = space.setup, space.ops, space.device
    like = torch.empty(0, dtype=FLOATS[setup.kv_dtype], device=device)
    call = partial(_layer_ops, ops, case.dtype, _layer_inputs(setup.shard, case.batch, like))

    def error() -> float:
        inputs = _layer_inputs(setup.shard, min(case.batch, _CHECKED_ROWS), like)
        expected = _layer_ops(PlainOps(device), case.dtype, [tensor.double() for tensor in inputs])
        pairs = zip(_layer_ops(ops, case.dtype, inputs), expected, strict=True)
        return float(np.max([relative_error(widened(result), widened(wanted)) for result, wanted in pairs]))

    return Work([call], error, QUANTISER_TOLERANCES[case.dtype])


def token_ops_work(space: Workspace, case: Case) -> Work:
    space.clear()
    setup, ops, device, shape = space.setup, space.ops, space.device, space.setup.shard
    random = partial(torch.randn, dtype=FLOATS[setup.kv_dtype], device=device)
    table, weight, logits = random(case.batch, shape.hidden), random(shape.hidden), random(case.batch, shape.vocab)
    tokens = torch.arange(case.batch, device=device)

    def call() -> Tensor:
        rows = F.embedding(tokens, table)
        logits.argmax(1)
        return ops.add_norm(rows, torch.zeros_like(rows), weight, setup.kv_dtype)[1].data

    def error() -> float:
        return relative_error(call(), table.double() / table.double().square().mean(1, keepdim=True).sqrt() * weight)

    return Work([call], error, _TOLERANCES[setup.kv_dtype])


def pass_work(space: Workspace, case: Case) -> Work:
    """A float64 model would not fit beside this one, so the check is that the logits have the size that they must."""
    setup, ops = space.setup, space.ops
    decoder = space.keep(
        ("decoder", type(ops).__name__), lambda: Decoder(setup.shard, setup.dtype, setup.kv_dtype, ops, space.device)
    )
    cache = decoder.new_cache(case.batch, case.context)
    count = new_tokens(case) // case.batch
    tokens = torch.randint(decoder.shape.vocab, (case.batch, count), device=cache.angles.device)
    logits = partial(decoder.logits, tokens, cache, case.context - count, case.backend, dict(case.kernels))
    # A normed vector of mean square 1 meets a head of variance 1 / k.
    return Work([lambda: logits().argmax(1)], lambda: abs(float(logits().float().square().mean().sqrt()) - 1), 0.5)
