"""Reads a model's shape and precision from a Hugging Face config.json.

Only known families are read. A config cannot show that its blocks are of the kinds that its keys suggest, so any other
family is refused by name. To add one whose layers are of known kinds, list it in `_FAMILIES`.
"""

from typing import Any

from msgspec.structs import replace

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import parse_dtype
from roofcal.calibration.specs.hf_layers import (
    Config,
    Unmodelled,
    listed,
    mlp_width,
    nemotron_h_blocks,
    read_kinds,
    section,
    size,
)
from roofcal.calibration.specs.models import check_shape, shape_from_kinds
from roofcal.calibration.specs.quantization import read_quantization, scheme_dtype
from roofcal.results.errors import InputError

# What each family's class in transformers assumes for a key that its config leaves out.
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_QWEN_HYBRID = {"head_dim": 256, "full_attention_interval": 4, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
_FAMILIES: dict[str, Config] = {
    **{
        family: {}
        for family in (
            *("llama", "mistral", "ministral", "ministral3", "mixtral", "qwen2", "phi3", "phimoe", "olmo", "olmo2"),
            *("olmo3", "olmoe", "granite", "granitemoe", "internlm2", "internlm3", "exaone4", "stablelm", "seed_oss"),
            *("glm", "glm4", "glm4_moe", "deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2", "gpt_oss"),
            *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "minimax_m2"),
            *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text", "glm4_moe_lite", "mimo", "mimo_v2"),
            *("deepseek_v32", "glm_moe_dsa", "kimi_linear", "mimo_v2_flash", "nemotron_h", "nemotron-nas"),
            *("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text", "step3p5", "step3p7", "deepseek_v4", "deepseek_ref"),
        )
    },
    "qwen3": {"head_dim": 128},
    "qwen3_vl_text": {"head_dim": 128},
    "smollm3": {"tie_word_embeddings": True},
    "cohere": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True, "sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "vocab_size": 262_208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072},
    "gemma4_text": _GEMMA | {"sliding_window": 512, "sliding_window_pattern": 6, "global_head_dim": 512},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe"), _QWEN_HYBRID),
    # Three layers in four attend within a chunk, which holds as much cache as a window of that size.
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
}
_UNMODELLED = {
    "mamba_d_state": "its state-space layers are of a kind that is not modelled",
    "state_size": "its layers are all state-space layers",
    "is_encoder_decoder": "it has an encoder",
    "num_kv_shared_layers": "its layers share one KV cache",
    "hidden_size_per_layer_input": "each of its layers has an embedding table",
    "cross_attention_layers": "it has cross-attention layers",
    "attention_other_setting": "its attention_other_setting is not read",
    "per_layer_config": "its per_layer_config is not read",
    "dsa_config": "its dsa_config is not read",
}
_NESTS = ("text_config", "llm_config", "language_config")
# A config leaves out the sizes of a vision tower that are CLIP ViT-L's. Llama 4's may leave out the tower.
_LLAMA_4_TOWER = {"num_hidden_layers": 34, "hidden_size": 1408, "intermediate_size": 5632}
_GATED_TOWERS = ("gemma4_vision", "qwen2_5_vl", "pixtral")


def _decoder(config: Config) -> Config:
    """The language model's part of a config, which may be multimodal."""
    for key in _NESTS:
        if isinstance(nested := config.get(key), dict):
            inherited = {name: config[name] for name in ("model_type", "tie_word_embeddings") if name in config}
            return inherited | nested
    return config


def _known_family(decoder: Config, classes: str) -> Config:
    """The config with its family's defaults filled in."""
    for key, reason in _UNMODELLED.items():
        if decoder.get(key):
            raise Unmodelled(reason)
    if decoder["model_type"] not in _FAMILIES:
        raise Unmodelled("its kinds of layer are not known")
    if "Classification" in classes or "Reward" in classes:
        raise Unmodelled("it does not generate text")
    return {**_FAMILIES[decoder["model_type"]], **decoder}


def _context_tokens(decoder: Config) -> int:
    """The context length as vLLM derives it. Some kinds of RoPE scaling stretch the stated one."""
    stated = size(decoder, "max_position_embeddings", "max_sequence_length", "seq_length", "model_max_length")
    rope = section(decoder, "rope_scaling") or section(decoder, "rope_parameters")
    method, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    if not isinstance(factor, int | float) or not 1 < factor < 10**4 or decoder["model_type"].startswith("gemma"):
        return stated
    if method == "yarn":
        return max(stated, int(factor * size(rope, "original_max_position_embeddings", default=stated)))
    return int(factor * stated) if method in ("linear", "dynamic") else stated


def _vision_params(config: Config, text_hidden: int) -> int:
    """The parameters of the vision tower's layers and of its projector."""
    tower = section(config, "vision_config") or (_LLAMA_4_TOWER if config.get("model_type") == "llama4" else {})
    if not tower:
        return 0
    layers = size(tower, "num_hidden_layers", "depth", "vt_num_hidden_layers", default=24)
    hidden = size(tower, "embed_dim", "vt_hidden_size", "hidden_size", default=1024)
    width = size(tower, "intermediate_size", "vt_intermediate_size", default=4 * hidden)
    matrices = 3 if tower.get("model_type") in _GATED_TOWERS else 2
    merged = 4 * hidden * any(key in tower for key in ("spatial_merge_size", "merge_kernel_size"))  # 2 x 2 patches
    projector = merged * (merged + text_hidden) or hidden * text_hidden
    return layers * hidden * (4 * size(tower, "qkv_hidden_size", default=hidden) + matrices * width) + projector


def _scheme(config: Config) -> Any:
    """The checkpoint's `quantization_config`, with the keys outside it that bear on it. None where it has none."""
    decoder = _decoder(config)
    scheme = config.get("quantization_config") or decoder.get("quantization_config") or None
    if isinstance(scheme, dict) and decoder.get("model_type") in ("deepseek_v4", "deepseek_ref"):
        return {"expert_dtype": decoder.get("expert_dtype")} | scheme | {"kv_cache_scheme": "fp8"}
    return scheme


def with_modelopt(config: Config, quant_config: Config) -> dict[str, Any]:
    """Merge in an hf_quant_config.json, where ModelOpt states the quantisation that config.json may leave out."""
    stated = quant_config.get("quantization", quant_config)
    if not stated or not isinstance(stated, dict):
        raise InputError("hf_quant_config.json has no `quantization`. Correct it, or pass a config.json without it.")
    scheme = _scheme(config)
    return {**config, "quantization_config": (scheme if isinstance(scheme, dict) else {}) | stated}


def shape_from_config(config: object, name: str) -> ModelShape:
    if not isinstance(config, dict):
        raise InputError(f"{name}: it is not a JSON object. Pass the model's config.json.")
    family, classes = _decoder(config).get("model_type"), ""
    if not isinstance(family, str):
        raise InputError(f"{name}: it has no model_type. Pass the config.json of a language model, or a preset.")
    try:
        classes = "".join(f" ({str(first)[:60]})" for first in listed(config, "architectures")[:1])
        decoder = _known_family(_decoder(config), classes)
        layers = size(decoder, "num_hidden_layers", default=len(nemotron_h_blocks(decoder)) or None)
        if not layers:
            raise InputError("num_hidden_layers is 0. Correct the config.")
        hidden = size(decoder, "hidden_size", default=None)
        kinds = read_kinds(decoder, layers)
        sizes = {
            "vocab": size(decoder, "vocab_size", default=None),
            "tied_embeddings": decoder.get("tie_word_embeddings") is True,
            "context_tokens": _context_tokens(decoder),
            "mtp_layers": size(decoder, "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
            "vision_params": _vision_params(config, hidden),
        } | ({"intermediate": width} if (width := mlp_width(decoder, default=0)) else {})
    except Unmodelled as reason:
        raise InputError(
            f"{name}: the {family[:60]} architecture{classes} cannot be modelled: {reason}."
            " `roofcal load` measures a server without a model."
        ) from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    shape = check_shape(shape_from_kinds(kinds, name=name, layers=layers, hidden=hidden, **sizes))
    scheme = _scheme(config)
    return replace(shape, quantization=read_quantization(shape, scheme, family)) if isinstance(scheme, dict) else shape


def dtype_from_config(config: Config) -> str | None:
    """The precision that engines load the checkpoint in. None where its quantisation is not a known one."""
    if scheme := _scheme(config):
        return scheme_dtype(scheme) if isinstance(scheme, dict) else None
    stored = (part.get(key) for part in (_decoder(config), config) for key in ("dtype", "torch_dtype"))
    try:
        dtype = parse_dtype(str(next(filter(None, stored), "bf16")))
    except InputError:
        return None
    return "bf16" if dtype == "fp32" else dtype  # engines narrow a 32-bit checkpoint as they load it
