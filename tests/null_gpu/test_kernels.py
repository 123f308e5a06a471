"""What the CUDA path launches, and what Triton makes of our kernels."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.null_gpu
HERE = Path(__file__).resolve().parent


@pytest.mark.parametrize(
    ("card", "dtype", "backend"),
    [("h100", "bf16", "flash"), ("h100", "fp8", "flash"), ("b200", "nvfp4", "flash"), ("t4", "fp16", "efficient")],
)
def test_a_layer_takes_at_most_14_launches(null_gpu, card, dtype, backend):
    for names in json.loads(null_gpu(HERE / "launches.py", "llama-3.1-8b", dtype, backend, card=card).stdout).values():
        assert 9 <= len(names) <= 14, names
        assert sum(name.startswith("cublas") for name in names) == 4
        assert any("flash_fwd" in name or "fmha_cutlass" in name for name in names)
        assert not any("softmax" in name.lower() for name in names)  # the math backend


def test_a_layer_of_experts_on_a_paged_cache_takes_at_most_14_launches(null_gpu):
    for names in json.loads(null_gpu(HERE / "launches.py", "qwen3-30b-a3b", "bf16", "paged").stdout).values():
        assert 12 <= len(names) <= 14, names
        assert sum(name.startswith("cublas") for name in names) == 3  # qkv, out and the router


def test_fp32_is_not_tf32_in_a_container_that_turns_it_on(null_gpu):
    script = """
import torch
from roofcal.kernels.case_runner import CaseRunner
from tests.kernels.setups import h100_setup
print(torch.backends.cuda.matmul.allow_tf32)
CaseRunner(h100_setup(dtype="fp32"))
print(torch.backends.cuda.matmul.allow_tf32)
"""
    root = f"import sys; sys.path.append({str(HERE.parents[1])!r})"
    assert null_gpu("-c", root + script, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1").stdout.split() == ["True", "False"]


def test_cards_are_measured_even_where_nccl_does_not_start(null_gpu):
    job = json.loads(null_gpu(HERE / "ranks.py").stdout)
    assert [(sample["case"]["op"], "times_s" in sample) for sample in job["samples"]] == [
        ("copy", True),
        ("gemm", True),
    ] * 2
    assert job["failure"]


def ptx(kernel, pointers, constants, capability, warps, stages=3):
    """Pointers are known to be aligned, as those of torch's tensors are."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = kernel.arg_names
    signature = (
        dict.fromkeys(names, "i32") | dict(zip(names, pointers, strict=False)) | dict.fromkeys(constants, "constexpr")
    )
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps, "num_stages": stages}
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 227 * 1024
    return compiled.asm["ptx"]


def loads(text):
    return re.findall(r"ld\.global[.\w:]*", text)


@pytest.mark.parametrize("capability", [90, 100])
def test_the_read_kernel_has_128_bit_loads_and_64_bit_offsets(capability):
    from roofcal.kernels import fused_ops, triton_kernels

    constants = {"BLOCK": fused_ops.READ_BLOCK, "STEPS": fused_ops.READ_STEPS}
    text = ptx(triton_kernels.read_sum, ["*fp32", "*fp32"], constants, capability, fused_ops.READ_WARPS)
    assert f".target sm_{capability}" in text
    assert loads(text) == ["ld.global.v4.b32"] * 16
    # The program's number is widened before it is scaled.
    program = re.search(r"mov\.u32\s+(%r\d+), %ctaid\.x", text)[1]
    uses = re.findall(rf"^\s*([\w.]+)\s+%\w+, {program}\b", text, re.MULTILINE)
    assert uses
    assert all("wide" in use or "64" in use for use in uses), uses


@pytest.mark.parametrize("capability", [90, 100])
def test_the_norm_and_the_activation_have_128_bit_loads(capability):
    from roofcal.kernels import triton_kernels

    norm = {"WIDTH": 5120, "BLOCK": 8192, "EPSILON": 1e-5, "GAIN": 0, "SCALE": 1.0}
    assert set(loads(ptx(triton_kernels.add_norm, ["*bf16"] * 5, norm, capability, 16))) == {"ld.global.v4.b32"}
    gate = {"WIDTH": 14336, "BLOCK": 1024, "GAIN": 16.0, "SCALE": 1.0}
    assert set(loads(ptx(triton_kernels.silu_gate, ["*bf16", "*fp8e4nv"], gate, capability, 4))) == {"ld.global.v4.b32"}


def copies_16_bytes_asynchronously(text):
    return bool(re.search(r"cp\.async\.cg\.shared\.global .*, 0x10", text))


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(
    ("model", "dtype"), [("llama-3.1-8b", "bf16"), ("llama-3.1-8b", "fp8"), ("deepseek-v3", "bf16")]
)
def test_paged_attention_streams_its_cache_into_tensor_cores(capability, model, dtype):
    import torch

    from roofcal.calibration.specs.models import PRESETS
    from roofcal.kernels import triton_attention as paged
    from roofcal.kernels.kv_cache import random_caches

    (kv,) = random_caches(PRESETS[model], 1, 32, dtype, 1, torch.device("cpu"), paged=True)
    cache = {"bf16": "*bf16", "fp8": "*fp8e4nv"}[dtype]
    pointers = ["*bf16", cache, cache, "*i32", "*fp32", "*fp32"]
    text = ptx(paged.attend_split, pointers, paged.constants(16, kv), capability, paged.WARPS, paged.STAGES)
    assert copies_16_bytes_asynchronously(text)
    assert "mma" in text
    assert not [load for load in loads(text) if load.endswith(("b8", "b16"))]


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(("scaling", "rows"), [("none", 16), ("row", 64), ("block", 128)])
def test_the_grouped_gemm_streams_its_weights_into_tensor_cores(capability, scaling, rows):
    from roofcal.kernels import triton_gemm

    constants = triton_gemm.constants(1536, 2048, scaling, rows, 2 if scaling == "none" else 1)
    options = constants.pop("num_warps"), constants.pop("num_stages")
    pointers = ["*bf16" if scaling == "none" else "*fp8e4nv"] * 2 + ["*bf16", "*fp32", "*fp32", "*i32"]
    text = ptx(triton_gemm.grouped_gemm, pointers, constants, capability, *options)
    assert copies_16_bytes_asynchronously(text)
    assert "mma" in text


def test_the_values_of_the_triton_kernels_under_the_interpreter():
    files = [HERE.parent / "kernels" / name for name in ("test_fused.py", "test_triton_kernels.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
