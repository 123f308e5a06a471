import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.model import counts
from roofcal.calibration.specs.hf_config import dtype_from_config, shape_from_config
from roofcal.calibration.specs.models import PRESETS, find_preset
from roofcal.harness.resolve import resolve_deployment, resolve_gpu, resolve_model
from roofcal.results.errors import InputError

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


def read(**changes):
    return shape_from_config(LLAMA | changes, "llama-3.1-8b")


def test_every_makers_config_is_read_or_refused_by_name(shared):
    paths = {path.stem: path for path in (shared / "data/configs").glob("*.json")}
    scout, _ = resolve_model(str(paths.pop("Llama-4-Scout")))
    assert counts.active_params(scout) == pytest.approx(17e9, rel=0.02)
    assert counts.params(scout) == pytest.approx(109e9, rel=0.02)  # Meta's figure has the vision tower too
    assert len(paths) >= 15
    for name, path in paths.items():
        shape, preset = resolve_model(str(path))[0], find_preset(name)
        assert shape == replace(preset, name=name, quantization=shape.quantization)
    dtypes = {"DeepSeek-V3": "fp8", "Qwen3-32B-FP8": "fp8", "gpt-oss-120b": "mxfp4", "Llama-2-7B": "fp16"}
    assert {name: resolve_model(str(paths[name]))[1] for name in dtypes} == dtypes


def test_a_plain_config_and_a_nested_one():
    assert read() == PRESETS["llama-3.1-8b"]
    assert shape_from_config({"model_type": "llava", "text_config": LLAMA}, "llama-3.1-8b") == read()


def test_keys_that_a_config_leaves_to_its_family():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 48, "hidden_size": 3840, "intermediate_size": 15360}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024, "vocab_size": 262144}
    tower = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": tower}
    assert shape_from_config(config, "gemma-3-12b") == PRESETS["gemma-3-12b"]


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"model_type": "mistral"}, 32),
        ({"model_type": "gemma2"}, 16),
        ({"model_type": "qwen2", "max_window_layers": 28}, 0),
        ({"model_type": "qwen2", "max_window_layers": 28, "use_sliding_window": True}, 4),
        ({"model_type": "olmo3", "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8}, 24),
    ],
)
def test_sliding_layers(changes, layers):
    assert read(sliding_window=4096, **changes).sliding_layers == layers


def test_a_shared_expert_given_by_its_size():
    config = {"model_type": "qwen2_moe", "num_hidden_layers": 24, "hidden_size": 2048, "num_attention_heads": 16}
    config |= {"intermediate_size": 5632, "vocab_size": 151936, "num_experts": 60, "num_experts_per_tok": 4}
    shape = shape_from_config(
        config | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}, "A2.7B"
    )
    assert (counts.params(shape), counts.active_params(shape)) == pytest.approx((14.3e9, 2.7e9), rel=0.005)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "jamba .* state-space"),
        ({"layer_types": ["conv"] * 32}, "llama .* conv layers"),
        ({"model_type": "gpt_neox"}, "gpt_neox architecture cannot be modelled"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "mixtral"}, "no num_local_experts"),
        ({"model_type": "deepseek_v3", "num_experts_per_tok": 8, "n_routed_experts": 4}, "8 of 4 experts"),
        ({"num_experts_per_tok": 2, "moe_num_experts": 8}, "no num_local_experts"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_hidden_layers": -1}, "not a size"),
        ({"num_hidden_layers": 0}, "layers is 0"),
        ({"num_key_value_heads": 5}, "5 KV heads do not divide"),
    ],
)
def test_what_cannot_be_modelled_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


KEYS = [*LLAMA, "layer_types", "sliding_window", "num_experts", "kv_lora_rank", "text_config", "quantization_config"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=2
)


@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_any_damage_gives_a_model_or_a_refusal(changes):
    with suppress(InputError):
        assert counts.params(read(**changes)) > 0
    assert dtype_from_config(LLAMA | changes) in ("bf16", None)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "gptq", "bits": 3}, None),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        ({"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}, "fp8"),
    ],
)
def test_quantised_checkpoints(scheme, dtype):
    assert dtype_from_config(LLAMA | {"quantization_config": scheme}) == dtype


def test_a_folder_with_its_quantisation_in_a_second_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert resolve_deployment(gpu="h100", model=str(tmp_path)).dtype == "fp8"
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MIXED"}}')
    with pytest.raises(InputError, match="--dtype"):
        resolve_deployment(gpu="h100", model=str(tmp_path))


def test_a_hub_id_is_downloaded_and_a_failure_names_the_fix(tmp_path, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    (tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def download(repo, name, **_):
        if (repo, name) != ("acme/tuned", "config.json"):
            raise LocalEntryNotFoundError("offline")
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert resolve_model("acme/tuned") == (replace(read(), name="acme/tuned"), "bf16")
    with pytest.raises(InputError, match=r"Did you mean qwen3-8b"):
        resolve_model("Qwen/Qwen3-9B")


def test_a_users_own_card(tmp_path):
    path = tmp_path / "mi300x.json"
    path.write_text('{"tflops": {"bf16": 1307}, "bandwidth_gb_s": 5300, "memory_gb": 192}')
    gpu = resolve_gpu(str(path))
    assert (gpu.id, gpu.bandwidth_bytes_per_s, gpu.memory_bytes) == ("mi300x", 5.3e12, 192e9)
    path.write_text('{"tflops": {"bf16": 1307}, "bandwidth_gb_s": 5.3e12, "memory_gb": 192}')
    with pytest.raises(InputError, match="bandwidth_gb_s"):
        resolve_gpu(str(path))
