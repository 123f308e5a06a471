"""Kernels and the decoder against float64 references that share no code with them."""

import math

import pytest
import torch
from msgspec.structs import replace

from roofcal.calibration.device.plan import planned_cases
from roofcal.kernels import work
from roofcal.kernels.attention import attend
from roofcal.kernels.case_runner import CaseRunner
from roofcal.kernels.decoder import Decoder, Pass
from roofcal.kernels.kv_cache import random_caches
from roofcal.kernels.linear import Operand, linear, random_operand, relative_error, repeated, to_nvfp4, widened
from roofcal.kernels.protocol import Order
from roofcal.kernels.small_ops import PlainOps
from tests.kernels.references import naive_attention, naive_logits
from tests.kernels.setups import DEVICES, TINY, tiny_setup

NEEDS = {"bf16": (8, 0), "fp8": (8, 9), "nvfp4": (10, 0)}


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # as the bench does
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def require(device, dtype):
    if device == "cpu" and dtype == "nvfp4":
        pytest.skip("a CPU cannot multiply nvfp4")
    if device == "cuda" and torch.cuda.get_device_capability() < NEEDS.get(dtype, (0, 0)):
        pytest.skip(f"this card has no {dtype}")


def ops_and_backend(device):
    if device == "cpu":
        return PlainOps(torch.device(device)), "flash"
    from roofcal.kernels.fused_ops import FusedOps

    return FusedOps(torch.device(device)), "flash" if torch.cuda.get_device_capability() >= (8, 0) else "efficient"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 0.01), ("bf16", 0.04), ("fp8", 0.2), ("nvfp4", 0.6)]
)
def test_a_prefill_and_a_cached_step_match_the_full_pass(device, dtype, tolerance):
    require(device, dtype)
    ops, backend = ops_and_backend(device)
    backend = "efficient" if (device, dtype) == ("cuda", "fp32") else backend
    decoder = Decoder(TINY, dtype, tiny_setup(dtype).kv_dtype, torch.device(device))
    tokens = torch.randint(TINY.vocab, (2, 10), device=device)
    caches = decoder.new_caches(2, 16, decoder.activation_dtype, paged=False)
    prefilled = Pass(decoder, ops, {"attention": backend}, tokens[:, :9], caches, 0).logits()
    stepped = Pass(decoder, ops, {"attention": backend}, tokens[:, 9:], caches, 9).logits()
    for sequence in range(2):
        assert relative_error(prefilled[sequence], naive_logits(decoder, tokens[sequence, :9])) < tolerance
        assert relative_error(stepped[sequence], naive_logits(decoder, tokens[sequence])) < tolerance


def test_every_layer_has_weights_of_its_own():
    decoder = Decoder(TINY, "fp32", "fp32", torch.device("cpu"))
    assert len({layer.weights["qkv"].data.data_ptr() for layer in decoder.layers}) == TINY.layers
    assert not torch.equal(decoder.layers[0].weights["qkv"].data, decoder.layers[1].weights["qkv"].data)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "flash"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("flash", "cudnn", "cudnn_gqa", "efficient")),
    ],
)
@pytest.mark.parametrize("tokens", [1, 70])
def test_attention_matches_the_reference(device, backend, tokens):
    require(device, "fp16" if backend == "efficient" else "bf16")
    queries = torch.randn(2, tokens, 8, 64, device=device).half()
    (kv,) = random_caches(replace(TINY, head_dim=64), 2, 70, "fp16", 1, torch.device(device), paged=False)
    keys, values, result = kv.keys, kv.values, attend(queries, kv, 70, backend).view(2, tokens, -1)
    operands = (tensor.cpu().double() for tensor in (queries[1], keys[1].transpose(0, 1), values[1].transpose(0, 1)))
    assert relative_error(result[1], naive_attention(*operands)) < 3e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 130])
def test_a_gemm_matches_the_product_of_its_exact_operands(device, dtype, rows):
    require(device, dtype)
    x = random_operand(rows, 256, dtype, torch.device(device))
    weight = repeated(random_operand(192, 256, dtype, torch.device(device), 1 / 16), 3)[2]
    assert relative_error(linear(x, weight) * weight.global_scale, widened(x).cpu() @ widened(weight).cpu().T) < 1e-2


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8", "nvfp4"])
def test_random_operands_are_normal_with_the_spread_asked_for(dtype, monkeypatch):
    monkeypatch.setattr("roofcal.kernels.linear._CHUNK_ELEMENTS", 1)  # several chunks
    values = widened(random_operand(300, 256, dtype, torch.device("cpu"), 0.05))
    assert values.std().item() == pytest.approx(0.05, rel=0.03)
    assert (values**4).mean().item() / 0.05**4 == pytest.approx(3, abs=0.4)


def test_nvfp4_weights_have_no_subnormal_scale():
    weight = random_operand(128, 16384, "nvfp4", torch.device("cpu"), 16384**-0.5)
    assert weight.scale.float().min() >= torch.finfo(torch.float8_e4m3fn).smallest_normal


def test_nvfp4_has_the_layout_that_cublas_documents():
    values = torch.zeros(130, 128)
    values[129, 80:84] = torch.tensor([12.0, -1.0, 3.0, -8.0])  # a scale of 2: 6, -0.5, 1.5 and -4
    data, scale, _ = to_nvfp4(values)
    assert data[129, 40:42].tolist() == [0x97, 0xE3]  # the first value is in the low four bits
    # Row 129, block 5: the fourth tile of 512, then row 1 of 32 at 16 each, then block 1 of 4.
    assert scale.float()[3 * 512 + 16 + 1] == 2
    assert torch.equal(widened(Operand(data, scale)), values.double())


def first_cases(setup):
    return list({(c.op, c.backend): c for c in reversed(planned_cases(setup)) if c.name != "square"}.values())


def with_backend(case):
    return replace(case, backend=case.backend or "flash") if case.op.endswith(("attention", "pass")) else case


@pytest.mark.parametrize("case", first_cases(tiny_setup(quick=True)), ids=lambda case: f"{case.op}-{case.backend}")
def test_each_kind_of_case_runs_and_checks_its_values(case):
    samples = CaseRunner(tiny_setup()).run(Order(with_backend(case), 0.002)).samples
    assert samples.skipped is None
    assert samples.values_ok
    assert len(samples.times_s) >= 3


@pytest.mark.parametrize(
    ("op", "name", "broken"),
    [
        ("gemm", "linear.linear", lambda x, weight: x.data.flip(1) @ weight.data.T),
        ("decode_attention", "work.attend", lambda q, kv, context, backend: attend(q, kv, 1, backend)),
        ("prefill_attention", "work.attend", lambda q, kv, *rest: attend(q, kv._replace(keys=kv.keys.flip(2)), *rest)),
        ("gemm", "linear.linear", lambda x, weight: x.data @ weight.data.T * math.nan),
    ],
)
def test_the_check_during_a_run_catches_wrong_values(monkeypatch, op, name, broken):
    monkeypatch.setattr(f"roofcal.kernels.{name}", broken)
    case = next(case for case in first_cases(tiny_setup(quick=True)) if case.op == op)
    assert CaseRunner(tiny_setup()).run(Order(with_backend(case), 0.002)).samples.values_ok is False


def test_a_backend_with_wrong_values_in_its_trial_is_passed_over(monkeypatch):
    monkeypatch.setattr(work, "attend", lambda *arguments: -attend(*arguments))
    case = next(case for case in first_cases(tiny_setup(quick=True)) if case.op == "decode_attention")
    samples = CaseRunner(tiny_setup()).run(Order(replace(case, suite="backend", backend="flash"), 0.002)).samples
    assert (samples.skipped, samples.times_s, samples.values_ok) == ("its values are wrong", [], None)
    assert samples.value_error == pytest.approx(2)


def test_a_failing_case_is_a_skip_with_its_reason():
    case = next(case for case in first_cases(tiny_setup(quick=True)) if case.op == "decode_attention")
    reply = CaseRunner(tiny_setup()).run(Order(replace(case, backend="cudnn"), 0.002))
    assert reply.fault is None
    assert reply.samples.skipped
    assert not reply.samples.times_s
