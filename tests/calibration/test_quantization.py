"""What a quantised checkpoint keeps in other precisions, and its KV cache's."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.calibration.model import counts
from roofcal.calibration.specs.dtypes import default_kv_dtype
from roofcal.calibration.specs.hf_config import dtype_from_config, shape_from_config, with_modelopt
from roofcal.calibration.specs.models import PRESETS, check_shape
from roofcal.results.errors import InputError

# One dense layer, then three with experts.
MOE = {"model_type": "glm4_moe", "num_hidden_layers": 4, "first_k_dense_replace": 1, "hidden_size": 1024}
MOE |= {"num_attention_heads": 8, "intermediate_size": 4096, "vocab_size": 1000, "n_routed_experts": 8}
MOE |= {"num_experts_per_tok": 2, "moe_intermediate_size": 512, "n_shared_experts": 1}
ATTENTION = {"qkv": 1, "attention_out": 1}


def read(**scheme):
    return shape_from_config(MOE | {"quantization_config": scheme}, "x")


@pytest.mark.parametrize("key", ["ignore", "exclude_modules", "modules_to_not_convert"])
@pytest.mark.parametrize(
    ("names", "wide"),
    [
        (["lm_head", "re:.*mlp.gate$", "model.layers.2.mlp.gate", "model.layers.1.input_layernorm"], {}),
        (["model.visual.blocks.0.attn.qkv", "model.layers.4*", "mtp.layers.0*", "*.self_attn.indexer*"], {}),
        (["re:.*self_attn.*"], ATTENTION),
        (["model.layers.*.self_attn"], ATTENTION),
        (["model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.k_proj"], {"qkv": 0.25}),
        (["model.layers.3.self_attn.o_proj"], {"attention_out": 0.25}),
        ([r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"], {"mlp": 1}),
        (["*.mlp.shared_experts.*"], {"shared_experts": 1}),
        (["model.layers.0*"], {"qkv": 0.25, "attention_out": 0.25, "mlp": 1}),
        (["model.layers.2.mlp*"], {"experts": 1 / 3, "shared_experts": 1 / 3}),
    ],
)
def test_excluded_modules_stay_in_16_bits(key, names, wide):
    exceptions = read(quant_algo="NVFP4", **{key: names}).quantization.exceptions
    assert {(part, dtype): share for part, dtype, share in exceptions} == {(part, "bf16"): wide[part] for part in wide}


def test_a_checkpoint_of_mixed_precisions():
    modules = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in (1, 2, 3)}
    modules |= {f"model.layers.{layer}.self_attn.o_proj": {"quant_algo": "FP8"} for layer in range(4)}
    config = with_modelopt(MOE, {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}})
    assert dtype_from_config(config) == "nvfp4"
    found = {weights.part: weights.dtype for weights in counts.layer_weights(shape_from_config(config, "x"), "nvfp4")}
    wide = dict.fromkeys(("qkv", "mlp", "shared_experts", "router"), "bf16")
    assert found == wide | {"experts": "nvfp4", "attention_out": "fp8"}


def test_kimi_k2_5_reads_its_wide_weights_every_step():
    kimi = PRESETS["kimi-k2.5"]
    wide, experts = 11.7e9 - 1.17e9, 60 * 3 * 7168 * 2048  # all else but the input embedding; one expert a layer
    assert counts.streamed_weight_bytes(kimi, "int4") == pytest.approx(2 * wide + 8 * experts * 4.5 / 8, rel=0.005)
    assert counts.streamed_weight_bytes(kimi, "fp8") == pytest.approx(wide + 1.34e9 + 8 * experts, rel=0.005)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", None])
@pytest.mark.parametrize(
    ("scheme", "kv_dtype"),
    [
        ({"quant_method": "fp8"}, "bf16"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": None}, "bf16"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, "fp8"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_algo": "FP8", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "fp8"),
    ],
)
def test_the_kv_cache_is_the_checkpoints_on_every_engine(engine, scheme, kv_dtype):
    assert default_kv_dtype("fp8", engine, read(**scheme)) == kv_dtype


def test_a_checkpoint_that_quantises_only_its_kv_cache():
    config = with_modelopt(MOE, {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    assert dtype_from_config(config) == "bf16"
    assert default_kv_dtype("bf16", "vllm", shape_from_config(config, "x")) == "fp8"


def test_blocks_are_read_in_both_spellings():
    weights = {"type": "float", "num_bits": 8, "block_structure": [128, 128]}
    assert read(config_groups={"group_0": {"weights": weights}}).quantization.block == 128
    assert read(quant_method="fp8", weight_block_size=[128, 128]).quantization.block == 128
    assert read(quant_method="fp8").quantization.block == 0


KEYS = ["ignore", "quantized_layers", "config_groups", "kv_cache_scheme", "weight_block_size", "weights", "targets"]
WORDS = st.sampled_from([*KEYS, "model.layers.1.mlp", "layers.0", "re:(", "quant_algo"])
JSON = st.recursive(st.none() | st.integers() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=4)


@given(st.dictionaries(WORDS, JSON, max_size=2))
def test_any_scheme_gives_weights_between_its_precision_and_16_bits(damage):
    with suppress(InputError):
        shape = check_shape(read(**{"quant_method": "fp8"} | damage))
        assert 1 <= counts.stored_weight_bytes(shape, "fp8") / counts.params(shape) <= 2
