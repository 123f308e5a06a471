"""The card table, presets, precisions, counts and memory."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.model import counts, memory
from roofcal.calibration.model.limits import limits
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import default_kv_dtype, parse_dtype, parse_kv_dtype, peak_flops_per_s
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.specs.gpus import GPUS, find_gpu, gpu_by_device_name, pin_rate_bytes_per_s
from roofcal.calibration.specs.models import (
    PRESETS,
    check_shape,
    find_preset,
    preset_dtype,
    shape_conditions,
    shape_from_conditions,
)
from roofcal.results.errors import InputError


def deployment(model="llama-3.1-8b", gpu="h100-sxm", dtype="bf16", **more):
    return Deployment(model=PRESETS[model], gpu=GPUS[gpu], dtype=dtype, kv_dtype="bf16", **more)


def reference(shared, name):
    with (shared / "reference" / name).open() as file:
        return [{key: cell.rstrip("?") for key, cell in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("text", "card"),
    [
        ("H100", "h100-sxm"),
        (" h200 ", "h200-sxm"),
        ("H100 PCIe", "h100-pcie"),
        ("NVIDIA B200", "b200"),
        ("RTX_4090", "rtx-4090"),
    ],
)
def test_cards_are_found_as_people_type_them(text, card):
    assert find_gpu(text).id == card


@pytest.mark.parametrize(("text", "hint"), [("h1000", "h100"), ("a100", "a100-pcie-80"), ("NVIDIA H100", "h100")])
def test_a_near_miss_is_suggested_and_never_matched(text, hint):
    with pytest.raises(InputError, match=hint):
        find_gpu(text)


def test_device_names_match_exactly():
    assert gpu_by_device_name("NVIDIA H100 80GB HBM3").id == "h100-sxm"
    assert gpu_by_device_name("NVIDIA H100 80GB HBM3 MIG 3g.40gb") is None
    assert gpu_by_device_name("NVIDIA H100") is None


@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS.values() if gpu.bus_bits], ids=lambda gpu: gpu.id)
def test_bandwidth_agrees_with_bus_width_times_clock(gpu):
    pin_rate = pin_rate_bytes_per_s(bus_bits=gpu.bus_bits, memory_clock_hz=gpu.memory_clock_hz)
    assert gpu.bandwidth_bytes_per_s == pytest.approx(pin_rate, rel=0.025)


def test_cards_agree_with_the_reference_table(shared):
    rows = reference(shared, "gpus.csv")
    assert [row["id"] for row in rows] == list(GPUS)
    for row in rows:
        gpu = GPUS[row["id"]]
        for kind in ("bf16", "fp8", "fp4"):
            assert gpu.flops_per_s.get(kind, 0) == float(row[f"{kind}_dense_tflops"].replace("none", "0")) * 1e12
        assert gpu.bandwidth_bytes_per_s == float(row["bandwidth_gbs"]) * 1e9
        assert ("memory_mib" in gpu.unverified) == (not row["memory_mib_seen"])
        assert gpu.source


def test_parameter_counts_agree_with_the_reference_table(shared):
    for row in reference(shared, "models.csv"):
        shape = check_shape(PRESETS[row["model"]])
        found = (counts.params(shape), counts.active_params(shape), counts.expert_params(shape))
        assert found == tuple(int(row[f"computed_{kind}params"]) for kind in ("", "active_", "expert_")), shape.name


@pytest.mark.parametrize(
    ("name", "total", "active"),  # as the makers state them
    [
        ("llama-3.1-8b", 8.03e9, 8.03e9),
        ("smollm2-135m", 134.5e6, 134.5e6),
        ("gemma-2-9b", 9.24e9, 9.24e9),
        ("mixtral-8x7b", 46.7e9, 12.9e9),
        ("deepseek-v3", 671e9, 37.5e9),
    ],
)
def test_parameter_counts(name, total, active):
    assert counts.params(PRESETS[name]) == pytest.approx(total, rel=0.002)
    assert counts.active_params(PRESETS[name]) == pytest.approx(active, rel=0.002)


@pytest.mark.parametrize(
    ("text", "name", "dtype"),
    [
        ("Llama-3.1-8B", "llama-3.1-8b", "bf16"),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", "llama-3.1-70b", "bf16"),
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b", "fp16"),
        ("Qwen/Qwen3-32B-FP8", "qwen3-32b", "fp8"),
        ("google/gemma-3-27b-it", "gemma-3-27b", "bf16"),
        ("openai/gpt-oss-120b", "gpt-oss-120b", "mxfp4"),
    ],
)
def test_presets_answer_to_their_hub_ids(text, name, dtype):
    assert (find_preset(text).name, preset_dtype(text)) == (name, dtype)


@pytest.mark.parametrize("text", ["llama-3.1-7b", "someone/Llama-3.1-8B", "mistralai/Mistral-7B-v0.3", "", "a\nb"])
def test_other_names_are_no_preset(text):
    assert find_preset(text) is None


@pytest.mark.parametrize("shape", PRESETS.values(), ids=PRESETS)
def test_a_shape_survives_a_record(shape):
    assert shape_from_conditions(shape_conditions(shape)) == shape


@pytest.mark.parametrize(
    ("model", "kv_dtype", "tp", "expected"),
    [
        ("llama-3.1-8b", "bf16", 1, 131_072),
        ("llama-3.1-8b", "fp8", 8, 65_536),
        ("qwen3-235b-a22b", "bf16", 8, 2 * 94 * 8 * 128 * 2),  # four KV heads, each copied once
        ("deepseek-v3", "bf16", 1, 70_272),  # DeepSeek's own figure
        ("deepseek-v3", "bf16", 8, 8 * 70_272),
    ],
)
def test_kv_bytes_a_token(model, kv_dtype, tp, expected):
    assert counts.kv_bytes_per_token(PRESETS[model], kv_dtype, tp) == expected


def test_quantised_checkpoints_keep_some_weights_wide():
    assert counts.stored_weight_bytes(PRESETS["llama-3.1-70b"], "fp8") == pytest.approx(72.7e9, rel=0.001)
    assert counts.stored_weight_bytes(PRESETS["gpt-oss-120b"], "mxfp4") == pytest.approx(60.8 * 2**30, rel=0.005)


@given(st.integers(0, 400), st.integers(1, 400))
def test_sliding_attention_matches_a_count_token_by_token(cached, new):
    shape = PRESETS["gpt-oss-20b"]  # half of its layers see 128 tokens
    positions = [cached + token + 0.5 for token in range(new)]
    pairs = shape.layers * sum(p + min(p, 128) for p in positions) / 2
    assert counts.prefill_attention_flops(shape, new, cached) == pytest.approx(4 * 64 * 64 * pairs)


def test_experts_touched():
    mixtral = PRESETS["mixtral-8x7b"]
    assert counts.experts_touched(mixtral, 3) == 1 - 27 / 64
    assert counts.experts_touched(mixtral, 1, skew=2) == pytest.approx(0.25)
    assert counts.experts_touched(mixtral, 3, skew=1) == pytest.approx(0.5)  # odds of 1 to 3 a token, three times
    assert counts.experts_touched(replace(mixtral, active_experts=8), 3, skew=1) == 1


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"),
    [
        ("h100-sxm", "fp8", 1979),
        ("h100-sxm", "int4", 989.4),
        ("h100-sxm", "mxfp4", 989.4),
        ("b200", "nvfp4", 9000),
        ("t4", "int8", 65),
    ],
)
def test_the_peak_is_that_of_the_arithmetic(gpu, dtype, tflops):
    assert peak_flops_per_s(GPUS[gpu], dtype) == tflops * 1e12


def test_spellings_of_precisions_and_engines():
    assert [parse_dtype(text) for text in ("BF16", "torch.float16", "fp8-e4m3", "AWQ")] == [
        "bf16",
        "fp16",
        "fp8",
        "int4",
    ]
    assert [parse_engine(text) for text in ("vLLM", "TensorRT-LLM", "llama.cpp")] == ["vllm", "trtllm", "llamacpp"]
    assert [default_kv_dtype("fp8", engine) for engine in ("trtllm", "vllm")] == ["fp8", "bf16"]
    for parse, text in ((parse_dtype, "fp7"), (parse_kv_dtype, "mxfp4"), (parse_engine, "tgi")):
        with pytest.raises(InputError, match=text):
            parse(text)


def test_memory_is_all_accounted_for():
    used = memory.memory(deployment())
    assert used.weight_bytes + used.activation_bytes + used.reserve_bytes + used.kv_bytes == pytest.approx(
        85.5e9, rel=1e-3
    )
    assert memory.kv_capacity_tokens(deployment(kv_tokens=1234)) == 1234


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: memory.check_deployment(deployment(tp=3)), "1, 2, 4, 8, 16, 32"),
        (lambda: memory.check_deployment(deployment("qwen2.5-7b", tp=7)), "TP 7 does not divide"),
        (lambda: memory.check_deployment(deployment(dtype="nvfp4")), "no nvfp4 peak"),
        (lambda: memory.require_fit(deployment("llama-3.1-70b")), "131.4 of 79.6 GiB per GPU"),
        (lambda: memory.require_fit(deployment(), context=10**6), "1,000,000 tokens does not fit"),
    ],
)
def test_what_cannot_run_is_refused(check, message):
    with pytest.raises(InputError, match=message):
        check()


def test_engines_have_their_own_defaults():
    rules = [limits(deployment(engine=engine)) for engine in ("vllm", "trtllm", "sglang")]
    assert [(one.chunked_prefill, one.mixed_steps, one.admission) for one in rules] == [
        (True, True, "prompt"),
        (False, True, "whole"),
        (True, False, "peak"),
    ]
    chunks = {"t4": 2048, "l40s": 4096, "a100-sxm-80": 8192, "h200-sxm": 8192, "b200": 16384}
    assert {gpu: limits(deployment(gpu=gpu, engine="sglang")).max_step_tokens for gpu in chunks} == chunks
    assert limits(deployment(engine="trtllm", chunked_prefill=True, max_batch=7)).max_batch == 7
    assert limits(deployment(gpu="l40s")).max_step_tokens == 2048
