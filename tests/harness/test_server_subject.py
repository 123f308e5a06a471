"""What a server is taken to be, from flags and from evidence."""

import shlex

import pytest

from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.server_subject import identify, read_declared
from roofcal.loadgen.server.command import command_facts
from roofcal.loadgen.server.info import Dialect, ServerInfo
from roofcal.results.errors import InputError

H100 = "NVIDIA H100 80GB HBM3"


def subject(flags=None, served="default", command="", cards=(), **told):
    server = ServerInfo(dialect=Dialect(model=served), **told)
    return identify(
        read_declared(CalibrateOptions.parse(**flags or {})), server, command_facts(shlex.split(command)), cards
    )


def test_nothing_is_defaulted():
    with pytest.raises(InputError, match=r"GPU, model and precision.*--gpu.*--model.*--dtype"):
        subject()


def test_a_checkpoints_name_shows_the_model_but_not_the_precision_it_runs_in():
    with pytest.raises(InputError, match="the server's precision,"):
        subject({"gpu": "h100"}, root="meta-llama/Llama-3.1-8B-Instruct")


def test_names_that_disagree_show_nothing():
    with pytest.raises(InputError, match=r"both llama-3\.1-70b and llama-3\.1-8b"):
        subject({"gpu": "h100", "dtype": "bf16"}, served="llama-3.1-8b", root="/models/Llama-3.1-70B")


@pytest.mark.parametrize(
    ("flags", "dtype"), [("", "bf16"), ("--dtype half", "fp16"), ("--quantization fp8 --dtype bfloat16", "fp8")]
)
def test_a_local_server_is_read_from_its_command_and_its_cards(flags, dtype):
    found = subject(command=f"vllm serve meta-llama/Llama-3.1-70B-Instruct -tp 4 {flags}", cards=[H100] * 4)
    assert (found.facts.gpu.id, found.facts.shape.layers, found.facts["dtype"], found.facts["tp"]) == (
        "h100-sxm",
        80,
        dtype,
        4,
    )
    assert {found.conditions[name].source for name in ("gpu", "model", "dtype", "tp")} == {"detected"}


@pytest.mark.parametrize("flags", ["--config settings.yaml", "--quantization modelopt"])
def test_a_precision_that_the_command_leaves_open_is_asked_for(flags):
    with pytest.raises(InputError, match="--dtype"):
        subject(command=f"vllm serve meta-llama/Llama-3.1-8B {flags}", cards=[H100])


def test_what_is_only_assumed_is_marked_unknown():
    found = subject({"gpu": "h200", "model": "qwen3-8b", "dtype": "fp8"}, engine="trtllm")
    assert (found.facts["tp"], found.facts["kv_dtype"]) == (1, "fp8")
    assert [found.conditions[name].source for name in ("gpu", "engine", "tp")] == ["declared", "detected", "unknown"]


def test_a_flag_stands_against_the_evidence_with_a_warning():
    found = subject({"gpu": "h100", "model": "qwen3-8b", "dtype": "bf16"}, dtype="fp8", parameters=32_000_000_000)
    assert found.facts["dtype"] == "bf16"
    assert [warning.code for warning in found.warnings] == ["declared_differs"] * 2
