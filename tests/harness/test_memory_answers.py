"""What the commands say of a model's context, its checkpoint and the memory that they leave."""

import json

import pytest

from tests.calibration.test_hf_config import LLAMA
from tests.harness.answers import ask, refusal


def warning(answer, code):
    return next((notice["message"] for notice in answer["warnings"] if notice["code"] == code), "")


@pytest.mark.parametrize("command", ["predict", "plan --rate 0.01", "check --tok-s 20 --concurrency 1"])
def test_a_request_beyond_the_context_is_warned_of(cli, command):
    question = f"{command} --gpu h100 --model llama-2-7b --output-tokens 96 --prompt-tokens"
    assert "4,096-token context" in warning(ask(cli, f"{question} 30k"), "beyond_context")
    assert not warning(ask(cli, f"{question} 4000"), "beyond_context")


@pytest.mark.parametrize("prefix", ["", "acme--model_"])
def test_the_cache_is_in_the_checkpoints_precision(cli, tmp_path, prefix):
    (tmp_path / f"{prefix}config.json").write_text(json.dumps(LLAMA))
    scheme = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / f"{prefix}hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    question = f"predict --gpu h100 --model {tmp_path}/{prefix}config.json --concurrency 1"
    answer = ask(cli, question)
    assert (answer["deployment"]["kv_dtype"], answer["kv_bytes_per_token"]) == ("fp8", 65_536)
    assert ask(cli, f"{question} --kv-dtype bf16")["kv_bytes_per_token"] == 131_072


def test_a_layout_that_would_split_fp8_blocks_is_never_planned(cli):
    question = "--gpu h100 --model Qwen/Qwen3-235B-A22B-FP8"
    answer = ask(cli, f"plan {question} --rate 1")
    assert [plan["deployment"]["tp"] for plan in answer["plans"]] == [4]
    assert "192 columns" in next(entry["reason"] for entry in answer["ruled_out"] if entry["tp"] == 8)
    assert "at TP 8" in warning(ask(cli, f"predict {question} --tp 8 --concurrency 1"), "block_split")


def test_predict_counts_parameters(cli):
    answer = ask(cli, "predict --gpu b200 --model qwen3.5-397b-a17b --dtype fp8 --tp 4 --concurrency 1")
    assert answer["parameters"] == pytest.approx({"total": 397e9, "active": 17e9}, rel=0.03)


def test_a_device_does_not_time_layers_that_it_has_no_kernels_for(cli):
    assert "cannot be timed on a device" in refusal(cli, "calibrate --device cpu --model qwen3.5-27b")
