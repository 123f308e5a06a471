"""Hybrids, sparse attention and mixed head sizes: their parameters, cache, state and the cost of a step."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.model import counts, memory
from roofcal.calibration.model.ceiling import Setting, ceiling
from roofcal.calibration.model.step import Factors, Steps
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.hf_config import dtype_from_config, shape_from_config
from roofcal.calibration.specs.models import PRESETS, find_preset, preset_dtype
from roofcal.results.errors import InputError

SIZES = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "vocab_size": 1000}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "intermediate_size": 2048}
INDEX = {"index_topk": 64, "index_n_heads": 4, "index_head_dim": 32}
CONFIGS = {
    "qwen3_next": {"num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    "nemotron_h": {"hybrid_override_pattern": "MEM*ME-M", "mamba_num_heads": 8, "mamba_head_dim": 64}
    | {"n_groups": 2, "ssm_state_size": 16},
    "glm_moe_dsa": {"kv_lora_rank": 64, "q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
    | INDEX
    | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "deepseek_v4": {"compress_ratios": [0, 4, 128, 4, 128, 4, 128, 4, 0], "head_dim": 64, "sliding_window": 16}
    | INDEX
    | {"q_lora_rank": 96, "o_lora_rank": 32, "o_groups": 2},
    "gemma4_text": {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "enable_moe_block": True},
    "kimi_linear": {"linear_attn_config": {"kda_layers": [1, 2, 3], "num_heads": 8, "head_dim": 16}},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 1.5}}] * 6
        + [{"attention": {"no_op": True}, "ffn": {"ffn_mult": 3}}] * 2
    },
    "minimax_m3": {
        "sparse_attention_config": {"use_sparse_attention": True, "sparse_num_index_heads": 2, "sparse_index_dim": 32}
        | {"sparse_topk_blocks": 4, "sparse_block_size": 16, "sparse_attention_freq": [0, 0, 1, 1, 1, 1, 1, 1]}
    },
}


def config(family, **changes):
    return SIZES | EXPERTS | CONFIGS[family] | {"model_type": family} | changes


@pytest.mark.parametrize(
    ("name", "billions"),
    [  # as the makers state them
        ("qwen3-next-80b-a3b", 80),
        ("qwen3.5-27b", 27),
        ("qwen3.5-35b-a3b", 35),
        ("qwen3.5-122b-a10b", 122),
        ("qwen3.5-397b-a17b", 397),
        ("nemotron-3-super-120b-a12b", 120),
        ("nemotron-3-ultra-550b-a55b", 550),
        ("deepseek-v3.2", 671),
        ("deepseek-v4-pro", 1600),
        ("glm-5", 744),
        ("kimi-k2.5", 1000),
        ("kimi-k3", 2800),
        ("minimax-m2.5", 230),
        ("gemma-4-26b-a4b", 26),
        ("gemma-4-31b", 31),
        ("mimo-v2-flash", 309),
    ],
)
def test_parameter_counts_agree_with_the_makers(name, billions):
    assert counts.params(PRESETS[name]) + PRESETS[name].vision_params == pytest.approx(billions * 1e9, rel=0.03)


def test_presets_agree_with_the_makers_configs(shared):
    compared = 0
    for path in (shared / "data/today/configs").glob("*.json"):
        document = json.loads(path.read_text())
        shape = shape_from_config(document, path.stem)
        if preset := find_preset(path.stem) or find_preset(f"NVIDIA-{path.stem}"):
            compared += 1
            assert shape == replace(preset, name=path.stem, quantization=shape.quantization and preset.quantization)
            assert dtype_from_config(document) == preset_dtype(preset.name)
    assert compared == 12


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_next", [("Attention", 2), ("Recurrent", 6), ("Experts", 8)]),
        ("nemotron_h", [("Attention", 1), ("Recurrent", 4), ("Mlp", 1), ("Experts", 2)]),
        ("glm_moe_dsa", [("LatentAttention", 4), ("LatentAttention", 4), ("Experts", 8)]),  # indexers in 0-2 and 6
        ("deepseek_v4", [*(("CompressedAttention", layers) for layers in (1, 4, 3)), ("Experts", 8)]),
        ("gemma4_text", [("Attention", 1), ("Attention", 7), ("Mlp", 8), ("Experts", 8)]),
        ("kimi_linear", [("Attention", 5), ("Recurrent", 3), ("Experts", 8)]),
        ("nemotron-nas", [("Attention", 6), ("Mlp", 6), ("Mlp", 2)]),
        ("minimax_m3", [("Attention", 2), ("Attention", 6), ("Experts", 8)]),
    ],
)
def test_each_family_is_read_as_its_kinds_of_layer(family, expected):
    assert [(type(kind).__name__, kind.layers) for kind in shape_from_config(config(family), "x").kinds] == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 2}, "share one KV cache"),
        ("nemotron_h", {"hybrid_override_pattern": "MEM*MEXM"}, "it has X layers"),
        ("nemotron_h", {"hybrid_override_pattern": "MEM*"}, "lists 4 of its 8 layers"),
        ("nemotron_h", {"hybrid_override_pattern": "MEMEMEME"}, "no attention layer"),
        ("deepseek_v4", {"compress_ratios": [2] * 8}, "compress by 2"),
        ("qwen3_next", {"layer_types": ["retention"] * 8}, "it has retention layers"),
        ("qwen3_next", {"linear_key_head_dim": None}, "no linear_key_head_dim"),
    ],
)
def test_what_is_still_unknown_is_refused_by_name(family, changes, message):
    with pytest.raises(InputError, match=message):
        shape_from_config(config(family, **changes), "x")


@given(st.data(), st.sampled_from(sorted(CONFIGS)), st.sampled_from([None, 0, 1, 99, -1, 0.5, "x", [], [{}], {"a": 1}]))
def test_a_damaged_config_gives_a_usable_model_or_a_refusal(data, family, value):
    damaged = config(family, **{data.draw(st.sampled_from(sorted(config(family)))): value})
    with suppress(InputError):
        on = Deployment(model=shape_from_config(damaged, "x"), gpu=GPUS["b200"], dtype="bf16", kv_dtype="bf16")
        assert memory.max_sequences(on, 100) > 0


@pytest.mark.parametrize(
    ("name", "held", "moved"),
    [  # a sequence of 32,768 tokens in a 16-bit cache
        ("deepseek-v3.2", 61 * 32768 * (1152 + 128), 61 * (2048 * 1152 + 32768 * 128)),
        (
            "deepseek-v4-pro",
            61 * 128 * 1024 + 30 * 8192 * (1024 + 128) + 31 * 256 * 1024,
            61 * 128 * 1024 + 30 * (1024 * 1024 + 8192 * 128) + 31 * 256 * 1024,
        ),
        ("gemma-4-26b-a4b", both := 5 * 32768 * 2 * 2 * 512 * 2 + 25 * 1024 * 2 * 8 * 256 * 2, both),
        ("mimo-v2-flash", both := (9 * 32768 * 4 + 39 * 128 * 8) * (192 + 128) * 2, both),
        (
            "nemotron-3-nano-30b-a3b",
            (kv := 6 * 32768 * 2 * 2 * 128 * 2) + (state := 23 * (64 * 64 * 128 * 4 + 3 * 6144 * 2)),
            kv + 2 * state,
        ),
    ],
)
def test_what_a_sequence_holds_and_what_a_step_moves(name, held, moved):
    assert counts.kv_bytes(PRESETS[name], "bf16", 32768) == held
    assert counts.kv_traffic_bytes(PRESETS[name], "bf16", 32768) == moved


@pytest.mark.parametrize("shape", PRESETS.values(), ids=list(PRESETS))
def test_a_step_takes_the_time_of_its_bytes_or_of_its_flops(shape):
    gpu = replace(GPUS["b200"], flops_per_s={"bf16": 1e15}, bandwidth_bytes_per_s=1e12)
    on = Deployment(model=shape, gpu=gpu, dtype="bf16", kv_dtype="bf16")
    reading = Steps(on, Factors(bandwidth_efficiency=1, kv_efficiency=1, mfu=1e9))
    moved = counts.streamed_weight_bytes(shape, "bf16", 4) + 4 * counts.kv_traffic_bytes(shape, "bf16", 9000)
    assert reading.mean_s(4, 8999) == pytest.approx(moved / 1e12)
    computing = Steps(on, Factors(bandwidth_efficiency=1e9, kv_efficiency=1e9, mfu=1))
    assert computing.step_s(0, 0, [(3000, 6000, True)]) == pytest.approx(counts.prefill_flops(shape, 6000, 3000) / 1e15)
    assert computing.mean_s(1, 9000) == pytest.approx(counts.decode_flops(shape, 9000) / 1e15, rel=1e-3)


def test_gpus_hold_copies_of_what_they_cannot_divide():
    shape = PRESETS["deepseek-v3"]
    copied = 61 * 7168 * (1536 + 576) + 2 * 58 * 7168 * 256  # the down projections in fp8, and the routers in bf16
    assert counts.stored_weight_bytes(shape, "fp8", 8) - counts.stored_weight_bytes(shape, "fp8") == 7 * copied


def test_tp_must_divide_recurrent_heads_too():
    shape = shape_from_config(config("qwen3_next", linear_num_value_heads=12), "x")
    assert [tp for tp in range(1, 17) if memory.splits(shape, tp)] == [1, 2, 4]


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({}, 0),
        ({"max_position_embeddings": 32768, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 131_072),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 2}}, 8192),
        ({"max_position_embeddings": 131_072, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 131_072),
    ],
)
def test_context_length(changes, tokens):
    assert shape_from_config(config("qwen3_next", **changes), "x").context_tokens == tokens


def test_the_ceiling_credits_sparse_reads_and_a_16_bit_state():
    def sequence_step_bytes(name):
        setting = Setting(gpu=GPUS["b200"], model=PRESETS[name], tp=8, prompt_tokens=32768, output_tokens=1)
        one, two = (ceiling(replace(setting, concurrency=batch), prefill=False).step_bytes for batch in (1, 2))
        return two - one

    assert sequence_step_bytes("deepseek-v3.2") == pytest.approx(61 * (2048 * 576 + 32768 * 128))
    state = 23 * (64 * 64 * 128 + 3 * 6144) * 2
    assert sequence_step_bytes("nemotron-3-nano-30b-a3b") == pytest.approx(6 * 32768 * 512 + 2 * state)
