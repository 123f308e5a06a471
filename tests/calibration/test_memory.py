"""How each engine sizes its KV cache, and which layouts can start."""

import csv
import re
import statistics

import pytest
from msgspec.structs import replace

from roofcal.calibration.model import memory
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import find_gpu
from roofcal.calibration.specs.models import PRESETS
from roofcal.harness.resolve import resolve_model

GIB = 2**30


def deployment(model="llama-3.1-8b", gpu="h100", dtype="bf16", kv_dtype="bf16", **settings):
    shape = PRESETS[model] if isinstance(model, str) else model
    return Deployment(model=shape, gpu=find_gpu(gpu), dtype=dtype, kv_dtype=kv_dtype, **settings)


def kv_gib(*model, **settings):
    return memory.memory(deployment(*model, **settings)).kv_bytes / settings.get("tp", 1) / GIB


def test_the_cache_agrees_with_vllms_start_up_logs(shared):
    folder, errors = shared / "data/today", []
    with (folder / "memory.csv").open(newline="") as file:
        for row in (row for row in csv.DictReader(file) if row["pp"] == "1"):
            shape = PRESETS.get(row["model"]) or resolve_model(str(folder / row["model"]))[0]
            sequences = re.search(r"max_num_seqs (\d+)", row["notes"])
            found = kv_gib(
                shape,
                row["gpu"],
                row["weight_dtype"],
                tp=int(row["tp"]),
                engine_version=row["engine_version"],
                gpu_memory_utilization=float(row["gpu_memory_utilization"]),
                max_step_tokens=int(row["max_step_tokens"] or 0) or None,
                max_batch=sequences and int(sequences[1]),
            )
            errors.append(abs(found - float(row["kv_gib"])))
    assert len(errors) > 30
    assert statistics.median(errors) < 0.5
    assert max(errors) < 2.5


@pytest.mark.parametrize(
    ("version", "expected_gib"),
    [  # 79.19 GiB that CUDA sees; 14.96 of weights; 1.89 of activations; 0.25 of libraries; 0.8 of graphs
        ("0.16.0", 0.9 * 79.19 - 14.96 - 1.89 - 2.94 - 0.25),
        ("v0.19.0", 0.9 * 79.19 - 14.96 - 1.89 - 0.25),
        ("0.21.0rc1", 0.92 * 79.19 - 14.96 - 1.89 - 0.25 - 0.8),
        ("0.35.0+cu130", 79.19 - 0.5 - 14.96 - 1.75 * 1.89 - 0.25 - 0.8),
        *((unknown, 0.92 * 79.19 - 14.96 - 1.89 - 0.25 - 0.8) for unknown in (None, "nightly", "0.1.dev9+g12ab")),
    ],
)
def test_vllm_sizes_its_cache_by_version(version, expected_gib):
    assert kv_gib(engine="vllm", engine_version=version) == pytest.approx(expected_gib, abs=0.05)


def test_sglang_reserves_for_its_chunk_and_graphs():
    # 512 + 1.5 x 8,192 + 128 + 2 x 256 + 464 MiB of 81,559 leave a mem_fraction_static of 0.83.
    assert kv_gib(engine="sglang") == pytest.approx(0.83 * (79.19 - 0.75) - 14.96, abs=0.1)
    assert kv_gib(engine="sglang", gpu_memory_utilization=0.7) == pytest.approx(0.7 * 78.44 - 14.96, abs=0.1)


def test_tensorrt_llms_share_is_of_what_is_free():
    assert kv_gib(engine="trtllm", gpu_memory_utilization=0.45) == pytest.approx(kv_gib(engine="trtllm") / 2)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llamacpp"])
def test_no_share_takes_memory_that_is_in_use(engine):
    used = memory.memory(deployment(engine=engine, tp=2, gpu_memory_utilization=1.0))
    assert used.reserve_bytes / 2 > 3 * GIB  # the driver, NCCL and graphs
    assert used.weight_bytes + used.activation_bytes + used.reserve_bytes + used.kv_bytes == pytest.approx(
        used.total_bytes
    )


def test_a_vision_tower_and_mxfp4_padding_are_loaded():
    gemma = PRESETS["gemma-3-27b"]
    assert kv_gib(replace(gemma, vision_params=0)) - kv_gib(gemma) == pytest.approx(2 * 417e6 / GIB, rel=0.01)
    loaded = memory.memory(deployment("gpt-oss-20b", dtype="mxfp4", tp=2)).weight_bytes / 2 / GIB
    assert loaded == pytest.approx(7.01, rel=0.01)  # as vLLM logged it


def test_a_sequence_holds_its_windows_and_its_state():
    assert memory.held_tokens(deployment(), 5000) == 5000
    assert memory.held_tokens(deployment("gpt-oss-120b"), 5000) == (5000 + 128) / 2
    assert memory.held_tokens(deployment("gpt-oss-120b", engine="sglang"), 5000) == pytest.approx(5000 * 1.8 / 2)
    # 36 states of 32 x 128 x 128 floats and 3 x 8,192 halves, against 12 x 2 x 2 x 256 halves a token.
    state_tokens = 36 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) / 24576
    assert memory.held_tokens(deployment("qwen3-next-80b-a3b"), 1000) == pytest.approx(1000 + state_tokens)
    split = deployment("qwen3-next-80b-a3b", engine="sglang")
    assert memory.held_tokens(split, 1000) == pytest.approx(state_tokens * 1.9 / 0.9)
    assert memory.held_tokens(split, 100_000) == pytest.approx(190_000)


@pytest.mark.parametrize(
    ("model", "engine", "context", "ratio"),
    [
        ("llama-3.1-8b", "vllm", 131_072, 1),
        ("llama-3.1-8b", "sglang", None, 1),
        ("gpt-oss-120b", "vllm", 131_072, 1.78),
        ("gemma-3-27b", "vllm", 131_072, 3.67),
        ("gpt-oss-120b", "vllm", 8192, 1),  # two steps in flight cover so short a context
        ("gemma-3-27b", "vllm", None, 62 / 10),  # a block spans 10 layers
        ("gpt-oss-120b", "sglang", None, 2 / 1.8),
        ("gpt-oss-120b", "trtllm", None, 1),
    ],
)
def test_a_servers_count_of_tokens_is_not_credited_with_windows_twice(model, engine, context, ratio):
    tokens = memory.reported_kv_tokens(deployment(model, engine=engine), 10**6, context)
    assert 10**6 / tokens == pytest.approx(ratio, rel=0.005)


@pytest.mark.parametrize(
    ("model", "settings", "starts"),
    [
        ("qwen3-235b-a22b", {"tp": 8}, False),
        ("qwen3-235b-a22b", {"tp": 4}, True),
        ("qwen3-235b-a22b", {"tp": 8, "dtype": "bf16"}, True),
        ("qwen3-235b-a22b", {"tp": 8, "engine_version": "0.35.0"}, True),
        ("minimax-m2.5", {"tp": 8, "engine": "sglang"}, False),
        ("deepseek-v3", {"tp": 16}, True),
        ("deepseek-v3", {"tp": 32}, False),
        ("llama-3.1-70b", {"tp": 64}, True),
    ],
)
def test_block_fp8_splits_only_into_whole_blocks(model, settings, starts):
    assert (memory.block_misfit(deployment(model, **{"dtype": "fp8"} | settings)) is None) == starts
