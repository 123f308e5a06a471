"""The Triton kernels' values: on a GPU, or on the CPU under TRITON_INTERPRET=1, as `make test-null-gpu` runs them."""

import os

import pytest
import torch
from msgspec.structs import replace

from roofcal.kernels.kv_cache import random_caches
from roofcal.kernels.linear import FLOATS, relative_error, to_nvfp4, widened
from roofcal.kernels.routing import draw_routing
from roofcal.kernels.small_ops import PlainOps, rotary_angles
from tests.kernels.setups import TINY

pytestmark = pytest.mark.gpu
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# What rounding to the format costs.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-2, "fp8": 0.04, "nvfp4": 0.13}
if INTERPRETED:  # its cast to fp8 drops the carry where rounding up reaches a power of two, which halves 2% of values
    TOLERANCES |= {"fp8": 0.11}


@pytest.fixture
def fused():
    from roofcal.kernels import fused_ops

    torch.manual_seed(0)
    return fused_ops


@pytest.fixture(params=TOLERANCES)
def dtype(request):
    needed = {"bf16": (8, 0), "fp8": (8, 9), "nvfp4": (8, 9)}.get(request.param, (0, 0))
    if not INTERPRETED and torch.cuda.get_device_capability() < needed:
        pytest.skip(f"this GPU has no {request.param}")
    return request.param


def random(dtype, *size):
    return torch.randn(*size, device=DEVICE).to(FLOATS.get(dtype, torch.bfloat16))


def test_the_read_kernel_sums_every_value(fused):
    source = random("fp32", 3, fused.READ_BLOCK * fused.READ_STEPS)
    assert relative_error(fused.read_sums(source.flatten()), source.double().sum(1)) < 1e-5


def test_add_norm(fused, dtype):
    update, residual, weight = random(dtype, 3, 576), random(dtype, 3, 576), random(dtype, 576)
    summed, normed = fused.FusedOps(DEVICE).add_norm(update, residual, weight, dtype, 0.5)
    exact = update.double() / 2 + residual.double()
    assert relative_error(summed, exact) < min(TOLERANCES[dtype], 1e-2)
    wanted = exact / exact.square().mean(1, keepdim=True).sqrt() * weight.double()
    assert relative_error(widened(normed), wanted) < TOLERANCES[dtype]


def test_silu_gate(fused, dtype):
    gate_up = random(dtype, 3, 2 * 1344)
    gate, up = gate_up.double().chunk(2, 1)
    result = fused.FusedOps(DEVICE).silu_gate(gate_up * 4, dtype, 0.25)
    assert relative_error(widened(result), gate / (1 + (-gate).exp()) * up) < TOLERANCES[dtype]


def test_operand(fused, dtype):
    values = random(dtype, 3, 1344)
    assert relative_error(widened(fused.FusedOps(DEVICE).operand(values, dtype)), values) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", ["fp8"], indirect=True)
def test_fp8_saturates_instead_of_overflowing(fused, dtype):
    values = torch.full((1, 64), -1000.0, device=DEVICE)
    assert widened(fused.FusedOps(DEVICE).operand(values, dtype)).unique().tolist() == [-448 / 16]


@pytest.mark.parametrize("dtype", ["nvfp4"], indirect=True)
def test_nvfp4_is_packed_and_tiled_bit_for_bit_as_in_torch(fused, dtype):
    values = random("fp32", 130, 144).clamp(-6, 6)
    values[:, ::16] = 6  # with scales that are powers of two, no rounding is in doubt
    values *= 2.0 ** torch.randint(-3, 4, (130, 9), device=DEVICE).repeat_interleave(16, 1)
    result, wanted = fused.FusedOps(DEVICE).operand(values, dtype), to_nvfp4(values)
    assert torch.equal(result.data, wanted.data)
    assert torch.equal(result.scale.view(torch.uint8), wanted.scale.view(torch.uint8))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(6, 2, 80), (4, 4, 64), (8, 1, 128)])
@pytest.mark.parametrize(("tokens", "start"), [(5, 0), (1, 21)])
@pytest.mark.parametrize(("dtype", "paged"), [("fp16", False), ("fp16", True), ("fp8", True)], indirect=["dtype"])
def test_rotation_and_the_cache_write(fused, heads, kv_heads, head_dim, tokens, start, dtype, paged):
    qkv = random("fp16", 2 * tokens, (heads + 2 * kv_heads) * head_dim)
    angles, shape = rotary_angles(40, head_dim, qkv), replace(TINY, kv_heads=kv_heads, head_dim=head_dim)
    kv, wanted_kv = random_caches(shape, 2, 40, dtype, 2, DEVICE, paged=paged)
    before = kv.read(slice(None), 0, 40)[1]
    wanted = PlainOps(DEVICE).rotate_and_cache(qkv.double() / 2, angles.double(), wanted_kv, start)
    assert relative_error(fused.FusedOps(DEVICE).rotate_and_cache(qkv, angles, kv, start, 0.5), wanted) < 1e-3
    assert relative_error(kv.keys.float(), wanted_kv.keys.float()) < TOLERANCES[dtype]
    before[:, start : start + tokens] = qkv.view(2, tokens, -1, head_dim)[:, :, -kv_heads:] / 2
    assert relative_error(kv.read(slice(None), 0, 40)[1], before) < TOLERANCES[dtype]


def test_combine(fused):
    routing, outputs, logits = draw_routing(5, 3, 6, 8, DEVICE), random("fp16", 15, 1100), random("fp16", 5, 8)
    wanted = PlainOps(DEVICE).combine(outputs.double(), logits.double(), routing)
    assert relative_error(fused.FusedOps(DEVICE).combine(outputs, logits, routing), wanted) < 1e-3


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
def test_offsets_do_not_wrap_past_two_billion_elements(fused):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    gate_up = torch.empty(2**31 // 28672 + 2, 28672, dtype=torch.float16, device=DEVICE).normal_()
    gate, up = gate_up[-1].double().chunk(2)
    result = fused.FusedOps(DEVICE).silu_gate(gate_up, "fp16").data[-1]
    assert relative_error(result, gate / (1 + (-gate).exp()) * up) < 1e-3
    del gate_up, result
    torch.cuda.empty_cache()
