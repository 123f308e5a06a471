"""What a server is taken to be, from flags and from evidence."""

import json
import shlex

import pytest

from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.server_subject import identify, read_declared
from roofcal.loadgen.endpoint import Dialect
from roofcal.loadgen.server.command import command_facts
from roofcal.loadgen.server.info import ServerInfo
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


@pytest.mark.parametrize(
    ("command", "told", "tp", "replicas", "sizes"),
    [
        ("vllm serve deepseek-r1 -dp 8 --enable-expert-parallel", {}, 8, 1, {"ep": 8, "attention_dp": 8}),
        ("vllm serve deepseek-r1 -tp 2 -dp 4", {"replicas": 4}, 8, 1, {"attention_dp": 4}),
        ("", {"engine": "vllm", "replicas": 16, "workers": 2}, 8, 2, {"attention_dp": 8}),
        ("vllm serve deepseek-r1 -tp 4 -pp 2", {}, 4, 1, {"pp": 2}),
        ("sglang serve deepseek-r1 --tp 8 --dp-size 8 --enable-dp-attention", {}, 8, 1, {"attention_dp": 8}),
        (
            "trtllm-serve deepseek-r1 --tp_size 8 --ep_size 8 --enable_attention_dp",
            {},
            8,
            1,
            {"ep": 8, "attention_dp": 8},
        ),
        ("sglang serve deepseek-r1 --tp 8 --dp 2", {}, 8, 2, {}),
    ],
)
def test_every_gpu_is_counted_once_and_the_layout_is_modelled(command, told, tp, replicas, sizes):
    found = subject({"gpu": "h200", "model": "deepseek-r1", "dtype": "fp8"}, command=command, **told)
    assert (found.facts["tp"], found.facts["replicas"]) == (tp, replicas)
    kept = {name: found.conditions.get(f"server.{name}") for name in ("ep", "attention_dp", "pp")}
    assert {name: condition.value for name, condition in kept.items() if condition} == sizes
    assert {name: getattr(found.facts.deployment(), name) for name in sizes} == sizes
    assert [warning.code for warning in found.warnings] == ["expert_parallel"] * ("ep" in sizes)


def test_flags_that_count_gpus_as_the_model_does_agree_with_vllms_dp_ranks():
    flags = {"gpu": "h200", "model": "deepseek-r1", "dtype": "fp8", "tp": 8, "attention_dp": 4}
    found = subject(flags, command="vllm serve deepseek-r1 -tp 2 -dp 4 --max-num-seqs 16")
    assert (found.facts.deployment().gpus, found.facts["max_batch"], found.warnings) == (8, 64, [])


def test_the_dp_ranks_of_a_dense_model_are_replicas_and_those_of_a_mixture_pool_their_limits():
    told = {"engine": "vllm", "replicas": 4, "max_batch": 16}
    dense, mixture = (subject({"gpu": "h200", "model": m, "dtype": "fp8"}, **told) for m in ("qwen3-8b", "deepseek-r1"))
    assert [(one.facts["replicas"], one.facts["max_batch"]) for one in (dense, mixture)] == [(4, 16), (1, 64)]


@pytest.mark.parametrize(
    ("flags", "dtype", "kv_dtype"),
    [
        ("-q modelopt_fp8 --kv-cache-dtype fp8_ds_mla", "fp8", "fp8"),
        ("-q modelopt_fp4", "nvfp4", "bf16"),
        ("-q awq_marlin", "int4", "bf16"),
    ],
)
def test_the_engines_names_for_precisions(flags, dtype, kv_dtype):
    found = subject({"gpu": "b200"}, command=f"vllm serve llama-3.1-8b {flags} --gpu-memory-util .8")
    assert [found.facts[name] for name in ("dtype", "kv_dtype", "gpu_memory_utilization")] == [dtype, kv_dtype, 0.8]


def test_compressed_tensors_leaves_the_precision_to_the_checkpoint(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2}
    group = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8, "type": "float"}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    config = {"model_type": "llama", "vocab_size": 1000, "quantization_config": quantization} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert subject({"gpu": "h100"}, command=f"vllm serve {tmp_path} -q compressed-tensors").facts["dtype"] == "fp8"
