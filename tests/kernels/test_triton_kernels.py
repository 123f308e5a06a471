"""Paged attention and the grouped GEMM against float64: on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import pytest
import torch
from msgspec.structs import replace

from roofcal.kernels.attention import attend
from roofcal.kernels.checks import attention_error
from roofcal.kernels.experts import grouped_linear, random_experts
from roofcal.kernels.kv_cache import random_caches
from roofcal.kernels.linear import Operand, random_operand, relative_error, widened
from roofcal.kernels.routing import group_rows
from roofcal.kernels.scaled_fp8 import random_scaled
from tests.kernels.references import naive_attention
from tests.kernels.setups import TINY
from tests.kernels.test_fused import DEVICE, INTERPRETED

pytestmark = pytest.mark.gpu
LATENT = {"heads": 40, "head_dim": 192, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        from triton.runtime import interpreter

        # Triton 3.6 takes int() of a one-element array for a loop's bound, which NumPy 2.4 refuses.
        patch = interpreter._patch_lang_tensor

        def patched(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


@pytest.fixture(params=["fp16", "fp8"] if INTERPRETED else ["fp16", "bf16", "fp8"])  # its bf16 products are wrong
def dtype(request):
    needed = {"fp16": (0, 0), "bf16": (8, 0), "fp8": (8, 9)}[request.param]
    if not INTERPRETED and torch.cuda.get_device_capability() < needed:
        pytest.skip(f"this GPU has no {request.param}")
    return request.param


@pytest.mark.parametrize(
    ("sizes", "batch", "context"),
    [
        pytest.param({"heads": 8, "kv_heads": 2, "head_dim": 128}, 1, 300, id="split-with-a-short-last-page"),
        pytest.param({"heads": 6, "kv_heads": 2, "head_dim": 80}, 4, 150, id="one-split-of-several-tiles"),
        pytest.param({"heads": 2, "kv_heads": 2, "head_dim": 64}, 2, 1, id="one-token"),
        pytest.param(LATENT, 1, 100, id="latent"),
    ],
)
def test_paged_attention(dtype, sizes, batch, context):
    shape = replace(TINY, **sizes)
    if INTERPRETED or torch.cuda.get_device_capability() < (8, 0):  # too slow, or too little shared memory
        shape = replace(shape, kv_lora_rank=shape.kv_lora_rank // 8)
    (kv,) = random_caches(shape, batch, context + 20, dtype, 1, DEVICE, paged=True)
    queries = torch.randn(batch, 1, shape.heads, kv.keys.shape[3], device=DEVICE)
    queries = queries.bfloat16() if dtype == "bf16" else queries.half()
    result = attend(queries, kv, context, "paged")
    for sequence, pages in enumerate(kv.table.tolist()):
        keys, values = (
            torch.cat([cache[page].float().cpu().double() for page in pages], 1).transpose(0, 1)[:context]
            / (16 if dtype == "fp8" else 1)
            for cache in (kv.keys, kv.values)
        )
        wanted = naive_attention(queries[sequence].cpu().double(), keys, values, shape.head_dim)
        assert relative_error(result[sequence], wanted[0]) < (1e-2 if dtype == "bf16" else 2e-3)
    assert attention_error(result, queries, kv, context) < 0.01


@pytest.mark.parametrize(("context", "programs", "splits"), [(1024, 8, 16), (16384, 256, 9), (1024, 1024, 1)])
def test_the_context_is_split_until_an_h100_is_full(context, programs, splits):
    from roofcal.kernels.triton_attention import tiles_per_split

    assert -(-context // (64 * tiles_per_split(context, programs, 64, 132))) == splits


@pytest.mark.parametrize("counts", [[1, 0, 3, 0], [0, 70, 1, 20], [300, 0, 0, 129], [2] * 11], ids=str)
def test_grouped_gemm(dtype, counts):
    weights, x = random_experts(len(counts), 192, 320, dtype, DEVICE), random_operand(sum(counts), 320, dtype, DEVICE)
    result = grouped_linear(x, weights, group_rows(counts, DEVICE), "triton")
    wanted = [rows @ widened(weights.expert(index)).T for index, rows in enumerate(widened(x).split(counts))]
    assert relative_error(result, torch.cat(wanted)) < 1e-2


@pytest.mark.parametrize("dtype", ["fp8"], indirect=True)
@pytest.mark.parametrize("rows", [1, 70, 130])
@pytest.mark.parametrize("block", [(1, 384), (128, 128)], ids=["row-wise", "block"])
def test_scaled_gemm(dtype, rows, block):
    from roofcal.kernels.triton_gemm import multiply

    x, weight = random_scaled(rows, 384, (1, block[1]), DEVICE), random_scaled(256, 384, block, DEVICE)
    by_columns = Operand(x.data, x.scale.t().contiguous().t())
    left = x.data.float() * x.scale.repeat_interleave(block[1], 1)
    right = weight.data.float() * weight.scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    assert (
        relative_error(multiply(by_columns, weight, group_rows([rows], DEVICE)), left.double() @ right.double().T)
        < 1e-2
    )
