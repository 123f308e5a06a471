"""Our byte and FLOP counts against torch's own count of what the very same calls do."""

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from roofcal.calibration.device import cases as kernel_cases
from roofcal.calibration.device.cases import Matrix, attention_case, gemm_case, pass_case
from roofcal.calibration.model import counts
from roofcal.calibration.specs.models import PRESETS
from roofcal.kernels import work
from roofcal.kernels.decoder import Decoder
from roofcal.kernels.workspace import Workspace
from roofcal.results.schema.device import Case
from tests.kernels.setups import TINY, tiny_setup

META, CPU = torch.device("meta"), torch.device("cpu")


class Bytes(TorchDispatchMode):
    """The sizes of all tensors going into and out of operations that are not views."""

    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            tensors = {id(leaf): leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)}
            self.total += sum(tensor.nbytes for tensor in tensors.values())
        return result


def bytes_of(call):
    with Bytes() as counter:
        call()
    return counter.total


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.fixture
def any_backend(monkeypatch):
    """Meta tensors have no fused attention, and torch counts none on a CPU."""
    monkeypatch.setitem(work.attend.__globals__["_BACKENDS"], "flash", torch.nn.attention.SDPBackend.MATH)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8", "nvfp4"])
def test_gemm(dtype):
    case = gemm_case("decode_gemm", Matrix("qkv", 6144, 4096), 128, dtype)
    call = Workspace(tiny_setup(dtype), META).build(case).calls[0]
    assert bytes_of(call) == pytest.approx(case.traffic_bytes, abs=8)  # fp8's two scales
    assert flops_of(call) * (2 if dtype == "nvfp4" else 1) == case.flops  # torch counts packed pairs as one


def test_the_rotation_is_of_distinct_weights_and_fills_its_size():
    case = gemm_case("decode_gemm", Matrix("out", 192, 192), 1, "fp32")
    weights = work.gemm_weights(tiny_setup(), case, CPU)
    assert len({weight.data.data_ptr() for weight in weights}) * 192 * 192 * 4 >= 2**20


@pytest.mark.parametrize("op", ["read", "copy"])
def test_memory(op):
    case = Case(suite="ceiling", op=op, name=op, dtype="fp32", traffic_bytes=2**22, backend="torch")
    built = Workspace(tiny_setup(), CPU).build(case)
    assert bytes_of(built.calls[0]) == pytest.approx(2**22, rel=1e-3)


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_attention_bytes(phase):
    case = replace(attention_case(phase, TINY, 2, 64, "fp32"), backend="flash")
    call = Workspace(tiny_setup(), CPU).build(case).calls[0]
    assert bytes_of(call) == pytest.approx(case.traffic_bytes, rel=0.02)  # the kernel also returns its row sums


@pytest.mark.usefixtures("any_backend")
@pytest.mark.parametrize(("phase", "share"), [("decode", 1), ("prefill", 65 / 128)])  # torch ignores the causal mask
def test_attention_flops(phase, share):
    case = replace(attention_case(phase, TINY, 2, 64, "fp32"), backend="flash")
    assert flops_of(Workspace(tiny_setup(), CPU).build(case).calls[0]) * share == case.flops


@pytest.mark.usefixtures("any_backend")
def test_a_decode_step():
    decoder = Decoder(TINY, "fp32", "fp32", CPU)
    case = replace(pass_case("decode", TINY, 4, 100, "fp32", "fp32"), backend="flash")
    assert flops_of(Workspace(tiny_setup(), CPU).build(case).calls[0]) == case.flops
    cached = [tensor for kv in decoder.new_caches(4, 100, "fp32", paged=False) for tensor in kv[:2]]
    held = [decoder.head.data, *cached, *(w.data for layer in decoder.layers for w in layer.weights.values())]
    assert sum(tensor.nbytes for tensor in held) == case.traffic_bytes


@pytest.mark.parametrize("name", ["llama-3.1-8b", "llama-3.1-70b", "qwen3-32b", "smollm2-135m"])
def test_passes_count_as_the_serving_model_does(name):
    shape = PRESETS[name]
    step, prefill = (
        pass_case("decode", shape, 1, 2048, "fp8", "bf16"),
        pass_case("prefill", shape, 1, 2048, "fp8", "bf16"),
    )
    assert step.traffic_bytes == counts.streamed_weight_bytes(shape, "fp8") + counts.kv_bytes(shape, "bf16", 2048)
    assert prefill.flops == pytest.approx(counts.prefill_flops(shape, 2048), rel=1e-3)


@pytest.mark.parametrize("name", ["mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"])
@pytest.mark.parametrize("batch", [1, 512])
def test_a_mixtures_step_reads_the_experts_that_its_tokens_reach(name, batch):
    shape = PRESETS[name]
    parts = kernel_cases.pass_parts("decode", shape, batch, 2048, "bf16", "bf16")
    read = sum(calls * kernel_cases.cold_bytes(case) for case, calls in parts if case.op == "grouped_gemm")
    assert read == 2 * (counts.active_expert_params(shape) if batch == 1 else counts.expert_params(shape))


def test_latent_attention_reads_one_compressed_head():
    case = attention_case("decode", PRESETS["deepseek-v3"], 2, 1000, "fp8")
    assert case.traffic_bytes == 2 * 1000 * 576 + 2 * 128 * (576 + 512) * 2  # the cache, then queries and results
    assert case.flops == 2 * 2 * 1000 * 128 * (576 + 512)


@pytest.mark.parametrize("name", ["mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"])
def test_the_matrices_of_a_mixture_add_up_to_its_parameters(name):
    shape = PRESETS[name]
    sizes = {matrix.name: matrix.n * matrix.k for matrix in kernel_cases.layer_matrices(shape)}
    expert = sizes.pop("expert_gate_up") + sizes.pop("expert_down")
    assert expert * shape.experts * (shape.layers - shape.dense_layers) == counts.expert_params(shape)
    attention = sum(size for name, size in sizes.items() if name.removeprefix("shared_") not in ("gate_up", "down"))
    parts = counts.part_params(shape)
    assert attention * shape.layers == parts["qkv"] + parts["attention_out"]
