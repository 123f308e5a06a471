"""An engine's flags for a deployment. Those marked `servers` go through the real parsers."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from roofcal.calibration.decide.launching import Launch, engine_flags, serve_command
from roofcal.calibration.specs.engines import ENGINES
from roofcal.harness.resolve import resolve_deployment
from roofcal.loadgen.server.command import command_facts, split_command

WIDE = {"model": "deepseek-v3", "tp": 16, "ep": 16, "attention_dp": 16, "max_batch": 2048, "kv_dtype": "fp8"}
TUNED = {"dtype": "fp8", "tp": 2, "pp": 2, "max_step_tokens": 4096, "gpu_memory_utilization": 0.8}
SWITCHED = {"dtype": "fp16", "chunked_prefill": False, "prefix_caching": False}


def launch(engine, checkpoint=None, role=None, **flags):
    deployment = resolve_deployment(**{"gpu": "h100", "model": "llama-3.1-8b", "engine": engine} | flags)
    return Launch(deployment, checkpoint, 16384, role)


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (
            "vllm",
            "vllm serve M --tensor-parallel-size 1 --data-parallel-size 16 --enable-expert-parallel"
            " --kv-cache-dtype fp8 --max-model-len 16384 --max-num-seqs 128 --nnodes 2 --node-rank 0"
            " --master-addr HEAD_NODE",
        ),
        (
            "sglang",
            "sglang serve --model-path M --tp-size 16 --ep-size 16 --attn-dp-size 16 --kv-cache-dtype fp8_e4m3"
            " --context-length 16384 --max-running-requests 2048 --nnodes 2 --node-rank 0"
            " --dist-init-addr HEAD_NODE:20000",
        ),
        (
            "trtllm",
            "trtllm-serve M --tp_size 16 --ep_size 16 --enable_attention_dp --kv_cache_dtype fp8 --max_seq_len 16384"
            " --max_batch_size 128",
        ),
    ],
)
def test_each_engine_counts_dp_attention_in_its_own_way(engine, expected):
    assert serve_command(launch(engine, **WIDE), "M") == expected


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("model", ["my models/it's $(here); ok", "-x"])
def test_a_command_reads_back_as_its_deployment(engine, model):
    facts = command_facts(split_command(serve_command(launch(engine, **TUNED), model)))
    told = {"engine": engine, "tp": "2", "pp": "2", "max_step_tokens": "4096", "gpu_memory_utilization": "0.8"}
    assert facts.items() >= (told | {"model": "./-x" if model == "-x" else model}).items()


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_of_the_table_has_a_command(engine):
    assert command_facts(split_command(serve_command(launch(engine, max_batch=24), "m")))["max_batch"] == "24"


def test_what_an_engine_cannot_do_is_named():
    assert engine_flags(launch("vllm", **WIDE | {"ep": 4}))[1] == ["EP over part of a replica"]
    assert engine_flags(launch("trtllm", kv_dtype="int8"))[1] == ["a KV cache in int8"]
    assert [launch(engine, "bf16", dtype="fp8").needs_checkpoint for engine in ("vllm", "trtllm")] == [False, True]
    assert launch("vllm", "bf16", dtype="int4").needs_checkpoint


_PARSE = """
import argparse, json, sys
{parser}
for words in json.load(sys.stdin):
    assert not [word for word in words if word.startswith("--") and word not in parser._option_string_actions], words
    print("PARSED", json.dumps(vars(parser.parse_args(words)), default=str))
"""
_PARSERS = {
    "vllm": "from vllm.entrypoints.common.cli_args import make_arg_parser\n"
    "from vllm.utils.argparse_utils import FlexibleArgumentParser\nparser = make_arg_parser(FlexibleArgumentParser())",
    "sglang": "from sglang.srt.server_args import ServerArgs\n"
    "ServerArgs.add_cli_args(parser := argparse.ArgumentParser())",
}
_PARSED = {
    "vllm": [
        {"tensor_parallel_size": 1, "data_parallel_size": 16, "enable_expert_parallel": True, "max_model_len": 16384},
        {"quantization": "fp8", "pipeline_parallel_size": 2, "max_num_batched_tokens": 4096},
        {"dtype": "float16", "enable_prefix_caching": False, "max_num_batched_tokens": 16384},
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}},
    ],
    "sglang": [
        {"tp_size": 16, "attn_dp_size": 16, "ep_size": 16, "context_length": 16384, "kv_cache_dtype": "fp8_e4m3"},
        {"quantization": "fp8", "pp_size": 2, "chunked_prefill_size": 4096, "mem_fraction_static": 0.8},
        {"dtype": "float16", "disable_radix_cache": True, "chunked_prefill_size": -1},
        {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4, "disaggregation_mode": "prefill"},
    ],
}


@pytest.mark.servers
@pytest.mark.timeout(600)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_real_parser_takes_the_flags(shared, engine):
    rigs = Path(os.environ.get("ROOFCAL_RIGS") or Path.home() / ".cache/roofcal-rigs")
    if not (python := next(rigs.glob(f"{engine}-[0-9]*/bin/python"), None)):
        pytest.skip(f"needs the rig paced-{engine} to have been run once")
    launches = [
        launch(engine, **WIDE),
        launch(engine, "bf16", **TUNED),
        launch(engine, "bf16", **SWITCHED),
        launch(engine, role="prefill", **WIDE, draft_method="mtp"),
        launch(engine, role="decode", draft_method="eagle3"),
        launch(engine, "bf16", dtype="fp8", draft_method="ngram", engine_version="1.0.1"),
    ]
    commands = json.dumps([shlex.split(serve_command(one, "org/model"))[2:] for one in launches])
    env = {"PYTHONPATH": f"{shared}/rigs/paced-{engine}/plugin", "PYTHONPYCACHEPREFIX": str(rigs / "bytecode")}
    env |= {"HF_HUB_OFFLINE": "1", "SGLANG_USE_CPU_ENGINE": "1"}
    script = [python, "-P", "-c", _PARSE.format(parser=_PARSERS[engine])]
    done = subprocess.run(script, input=commands, env=os.environ | env, capture_output=True, text=True, check=False)
    parsed = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("PARSED ")]
    assert len(parsed) == len(launches), done.stderr[-2000:]
    for found, expected in zip(parsed, _PARSED[engine], strict=False):
        assert {name: found[name] for name in expected} == expected


def test_vllms_batch_limit_is_held_to_its_token_budget():
    flags, _ = engine_flags(launch("vllm", max_batch=512, max_step_tokens=256))
    assert (flags["--max-num-seqs"], flags["--max-num-batched-tokens"]) == ("256", "256")
