"""Each value check fails on a planted fault, and the run's other guards hold."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from roofcal.calibration.device import cases
from roofcal.kernels import decoder, experts, timing, work
from roofcal.kernels.attention import attend
from roofcal.kernels.case_runner import CaseRunner
from roofcal.kernels.checks import TOLERANCES, product_error
from roofcal.kernels.linear import Operand, random_operand, widened
from roofcal.kernels.protocol import Order
from roofcal.kernels.scaled_fp8 import random_scaled
from roofcal.kernels.small_ops import PlainOps
from roofcal.kernels.workspace import Workspace
from roofcal.results.schema.device import Case
from tests.kernels.setups import TINY, TINY_LATENT, TINY_MOE, tiny_setup

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def values_ok(case, model=TINY):
    samples = CaseRunner(tiny_setup(model=model)).run(Order(case, 0.001)).samples
    assert samples.skipped is None
    return samples.values_ok


def whole_pass(phase, model):
    case = cases.pass_case(phase, model, 2, 70, "fp32", "fp32")
    return replace(case, backend="flash", kernels=(("expert_gate_up", "loop"), ("expert_down", "loop")))


def spoiled(function, spoil):
    """The same function, with its result changed in place."""

    def broken(*arguments):
        result = function(*arguments)
        spoil(result.data if isinstance(result, Operand) else result)
        return result

    return broken


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "nvfp4", "block"])
@pytest.mark.parametrize("corner", [(0, 0), (296, 1000), (140, 1272)])
def test_one_small_wrong_tile_anywhere_fails_a_gemm(dtype, corner):
    if dtype == "block":
        x, weight = random_scaled(304, 512, (1, 128), CPU), random_scaled(1280, 512, (128, 128), CPU)
    else:
        x, weight = random_operand(304, 512, dtype, CPU), random_operand(1280, 512, dtype, CPU, 0.05)
    result = (widened(x) @ widened(weight).T / weight.global_scale).bfloat16()
    assert product_error(result, x, weight) < 0.003
    result[corner[0] : corner[0] + 8, corner[1] : corner[1] + 8] = 0
    assert product_error(result, x, weight) > TOLERANCES.get(dtype, TOLERANCES["fp8"])


def test_rounding_in_one_large_row_does_not_fail_a_gemm():
    x, weight = random_operand(4096, 64, "bf16", CPU), random_operand(1024, 64, "bf16", CPU)
    x.data[0] *= 100
    assert product_error((widened(x) @ widened(weight).T).bfloat16(), x, weight) < 0.003


def test_the_check_sees_what_the_timed_calls_gave(monkeypatch):
    """A device that is right until it gets hot, and right again as soon as the timing ends."""
    hot, sampler = [False], timing.wall_sampler

    def heating(calls):
        def sample(repeats, count):
            hot[0] = True
            times_s = sampler(calls)(max(repeats, len(calls)), count)
            hot[0] = False
            return times_s

        return sample

    monkeypatch.setattr(timing, "wall_sampler", heating)
    monkeypatch.setattr(work, "projection", lambda weight, kernel: lambda x: x.data @ weight.data.T + hot[0])
    assert values_ok(cases.gemm_case("decode_gemm", cases.Matrix("out", 192, 192), 4, "fp32")) is False


@pytest.mark.parametrize("phase", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        pytest.param(decoder, "attend", torch.Tensor.zero_, id="no-attention"),
        pytest.param(decoder, "attend", lambda mixed: mixed[-1, :32].zero_(), id="one-head"),
        pytest.param(decoder, "grouped_linear", lambda rows: rows[-1].zero_(), id="one-expert-row"),
    ],
)
def test_a_pass_fails_when_a_kernel_is_wrong(monkeypatch, phase, owner, name, spoil):
    assert values_ok(whole_pass(phase, TINY_MOE), TINY_MOE)
    monkeypatch.setattr(owner, name, spoiled(getattr(owner, name), spoil))
    assert values_ok(whole_pass(phase, TINY_MOE), TINY_MOE) is False


@pytest.mark.parametrize("name", ["silu_gate", "rotate_and_cache", "combine"])
@pytest.mark.parametrize("case", [whole_pass("decode", TINY_MOE), cases.moe_ops_case(TINY_MOE, 3, "fp32")])
def test_a_wrong_small_operation_fails(name, case):
    ops = PlainOps(CPU)
    setattr(ops, name, spoiled(getattr(ops, name), lambda result: result[-1].neg_()))
    built = Workspace(tiny_setup(model=TINY_MOE), CPU, ops).build(case)
    assert built.error() > built.tolerance


def test_a_pass_fails_when_its_timed_logits_are_not_those_of_the_checked_run():
    space = Workspace(tiny_setup(), CPU)
    built = space.build(whole_pass("decode", TINY))
    built.calls[0]()
    space.keep("decoder", None).layers[1].weights["down"].data.normal_()  # a layer whose kernels are not checked
    assert built.error() > built.tolerance


def test_a_grouped_gemm_fails_when_it_reads_the_next_expert(monkeypatch):
    case = cases.matrix_case("decode", TINY_MOE, cases.layer_matrices(TINY_MOE)[-1], 2, "fp32")
    assert values_ok(replace(case, backend="loop"), TINY_MOE)
    right = experts.grouped_linear
    monkeypatch.setattr(experts, "grouped_linear", lambda x, w, *rest: right(x, Operand(w.data.roll(1, 0)), *rest))
    assert values_ok(replace(case, backend="loop"), TINY_MOE) is False


@pytest.mark.parametrize(("phase", "kernel"), [("decode", "matmul"), ("prefill", "flash")])
def test_latent_attention_fails_without_its_rotary_part(monkeypatch, phase, kernel):
    case = replace(cases.attention_case(phase, TINY_LATENT, 2, 70, "fp32"), backend=kernel)
    assert values_ok(case, TINY_LATENT)
    without = torch.nn.functional.pad
    monkeypatch.setattr(work, "attend", lambda q, *rest: attend(without(q[..., :-16], (0, 16)), *rest))
    assert values_ok(case, TINY_LATENT) is False


def memory_case(op, size_bytes):
    return Case(suite="ceiling", op=op, name=op, dtype="fp32", traffic_bytes=size_bytes, backend="torch")


def test_a_read_fails_when_it_reads_its_first_megabyte_twice():
    space = Workspace(tiny_setup(), CPU)
    built = space.build(memory_case("read", 2**22))
    floats = work.floats_to_read(space, 2**22).view(4, -1)
    second = floats[1].clone()
    floats[1] = floats[0]
    built.calls[0]()
    floats[1] = second
    assert built.error() > built.tolerance


def test_a_copy_of_2_gib_goes_in_pieces_of_256_mib(monkeypatch):
    monkeypatch.setattr(work, "_random_floats", lambda count, device: torch.empty(count, device="meta"))
    built, sizes = Workspace(tiny_setup(), CPU).build(memory_case("copy", 2**32)), []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: sizes.append(source.nbytes))
    built.calls[0]()
    assert sizes == [2**28] * 8


def test_a_copy_fails_when_it_leaves_out_its_first_value(monkeypatch):
    built, copy = Workspace(tiny_setup(), CPU).build(memory_case("copy", 2**21)), torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: copy(target[1:], source[1:]))
    assert built.error() > built.tolerance


@pytest.mark.parametrize(
    ("raised", "seen"), [(torch.OutOfMemoryError, torch.OutOfMemoryError), (RuntimeError, timing.CaptureError)]
)
def test_running_out_of_memory_in_a_capture_is_no_failed_capture(monkeypatch, raised, seen):
    def call():
        raise raised

    cuda = SimpleNamespace(CUDAGraph=object, graph=lambda graph, stream: nullcontext(), current_stream=object)
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError))
    monkeypatch.setattr(timing, "time_on_stream", lambda *arguments, ahead: [1.0])
    with pytest.raises(RuntimeError) as caught:
        timing.cuda_unit([call], graph=True)
    assert caught.type is seen
