"""A model's shape and precision from a Hugging Face config.json.

Only known families are read. A config cannot show that its blocks are plain attention and gated MLPs, so any other
family is refused by name rather than taken for dense.
"""

from collections.abc import Mapping
from typing import Any

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import parse_dtype
from roofcal.calibration.specs.models import check_shape
from roofcal.results.errors import InputError

Config = Mapping[str, Any]

# What each family's class in transformers assumes for a key that its config leaves out.
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_FAMILIES: dict[str, Config] = {
    **{
        family: {}
        for family in (
            *("llama", "mistral", "ministral", "ministral3", "mixtral", "qwen2", "phi3", "phimoe", "olmo", "olmo2"),
            *("olmo3", "olmoe", "granite", "granitemoe", "internlm2", "internlm3", "exaone4", "stablelm", "seed_oss"),
            *("glm", "glm4", "glm4_moe", "deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2", "gpt_oss"),
            *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "minimax_m2"),
            *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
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
    | {"num_attention_heads": 8, "num_key_value_heads": 4},
    # Three layers in four attend within a chunk, which holds as much cache as a window of that size.
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
}
_UNMODELLED = {
    "global_head_dim": "its global and sliding layers have heads of different sizes",
    "index_topk": "its attention is sparse",
    "linear_num_key_heads": "some of its layers use linear attention",
    "hybrid_override_pattern": "some of its layers are state-space layers",
    "mamba_d_state": "some of its layers are state-space layers",
    "state_size": "its layers are state-space layers",
    "is_encoder_decoder": "it has an encoder",
    "num_kv_shared_layers": "its layers share one KV cache",
    "cross_attention_layers": "it has cross-attention layers",
    "block_configs": "its layers differ in shape",
}
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_NESTS = ("text_config", "llm_config", "language_config")


def _decoder(config: Config) -> Config:
    """The language model of a multimodal config. Its towers are not counted."""
    for key in _NESTS:
        if isinstance(nested := config.get(key), dict):
            inherited = {name: config[name] for name in ("model_type", "tie_word_embeddings") if name in config}
            return inherited | nested
    return config


def _count(config: Config, *keys: str, default: int | None = 0) -> int:
    """The first of the keys that is set. A default of None makes it required."""
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if type(value) not in (int, float) or not 0 <= value <= 10**8 or value != int(value):
            raise InputError(f"{key} is {str(value)[:40]!r} and not a size. Correct the config.")
        return int(value)
    if default is None:
        raise InputError(f"it has no {keys[0]}. Pass the config.json of a language model, or a preset.")
    return default


def _list(config: Config, key: str) -> list[Any]:
    value = config.get(key) or []
    if not isinstance(value, list):
        raise InputError(f"{key} is not a list. Correct the config.")
    return value


def _known_family(config: Config, outer: Config) -> Config:
    """The config with its family's defaults filled in."""
    family = config.get("model_type")
    if not isinstance(family, str):
        raise InputError("it has no model_type. Pass the config.json of a language model, or a preset.")
    reasons = [reason for key, reason in _UNMODELLED.items() if config.get(key)]
    reasons += [f"it has {str(kind)[:40]} layers" for kind in _list(config, "layer_types") if kind not in _LAYER_TYPES]
    if family not in _FAMILIES:
        reasons.append("its blocks are not known to be attention and a gated MLP")
    classes = "".join(f" ({str(name)[:60]})" for name in _list(outer, "architectures")[:1])
    if "Classification" in classes or "Reward" in classes:
        reasons.append("it does not generate text")
    if reasons:
        raise InputError(
            f"the {family[:60]} architecture{classes} cannot be modelled: {reasons[0]}."
            " `roofcal load` measures a server without a model."
        )
    return {**_FAMILIES[family], **config}


def _sliding(config: Config, layers: int) -> dict[str, int]:
    window = _count(config, "sliding_window", "attention_chunk_size")
    is_qwen = config["model_type"].startswith("qwen")
    if not window or not config.get("use_sliding_window", not is_qwen):
        return {}
    if kinds := _list(config, "layer_types"):
        sliding = sum(kind != "full_attention" for kind in kinds[:layers])
    elif period := _count(config, "sliding_window_pattern"):
        sliding = layers - layers // period
    else:
        sliding = max(0, layers - _count(config, "max_window_layers"))
    return {"sliding_window": window, "sliding_layers": sliding} if sliding else {}


def _experts(config: Config, layers: int) -> dict[str, int]:
    experts = _count(config, "n_routed_experts", "num_local_experts", "num_experts")
    if not experts:
        if "moe" in config["model_type"] or config["model_type"] == "mixtral" or config.get("num_experts_per_tok"):
            raise InputError(
                "it is a mixture of experts, but has no num_local_experts. Add their number to the config."
            )
        return {}
    size = _count(config, "moe_intermediate_size", "intermediate_size")
    shared_size = _count(config, "shared_expert_intermediate_size", "shared_intermediate_size")
    if size and shared_size % size:
        raise InputError("its shared expert is no multiple of a routed one, which cannot be modelled. Pass a preset.")
    period = _count(config, "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq") or 1
    sparse = (layers - _count(config, "first_k_dense_replace")) // period - len(_list(config, "mlp_only_layers"))
    return {
        "experts": experts,
        "active_experts": _count(config, "num_experts_per_tok", "experts_per_token", default=None),
        "shared_experts": _count(config, "n_shared_experts") or shared_size // max(size, 1),
        "moe_intermediate": size,
        "dense_layers": layers - (len(_list(config, "moe_layers")) or sparse),
    }


def _attention(config: Config, hidden: int) -> dict[str, int]:
    heads = _count(config, "num_attention_heads", default=None)
    sizes = {"heads": heads, "kv_heads": _count(config, "num_key_value_heads", default=heads)}
    if not _count(config, "kv_lora_rank"):
        return sizes | {"head_dim": _count(config, "head_dim", default=hidden // max(heads, 1))}
    plain, rotary = (_count(config, key, default=None) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
    if _count(config, "v_head_dim", default=plain) != plain:
        raise InputError("its latent keys and values differ in size, which cannot be modelled. Pass a preset.")
    ranks = {key: _count(config, key) for key in ("q_lora_rank", "kv_lora_rank")}
    return sizes | ranks | {"head_dim": plain + rotary, "qk_rope_head_dim": rotary}


def shape_from_config(config: object, name: str) -> ModelShape:
    try:
        if not isinstance(config, dict):
            raise InputError("it is not a JSON object. Pass the model's config.json.")
        decoder = _known_family(_decoder(config), config)
        layers = _count(decoder, "num_hidden_layers", default=None)
        hidden = _count(decoder, "hidden_size", default=None)
        shape = ModelShape(
            name=name,
            layers=layers,
            hidden=hidden,
            intermediate=_count(decoder, "intermediate_size_mlp", "intermediate_size", default=None),
            vocab=_count(decoder, "vocab_size", default=None),
            tied_embeddings=decoder.get("tie_word_embeddings") is True,
            **_attention(decoder, hidden) | _experts(decoder, layers) | _sliding(decoder, layers),
        )
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return check_shape(shape)


def _quantised_dtype(scheme: Config) -> str | None:
    """From `quantization_config`, or from the `quantization` of ModelOpt's hf_quant_config.json."""
    method = str(scheme.get("quant_algo") or scheme.get("quant_method")).lower()
    for mark, dtype in (("mxfp4", "mxfp4"), ("fp4", "nvfp4"), ("w4a", "int4"), ("fp8", "fp8"), ("w8a", "int8")):
        if mark in method:
            return dtype
    groups = scheme.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    weights = group.get("weights") if isinstance(group, dict) else None
    if isinstance(weights, dict):
        four_bit_float = "mxfp4" if weights.get("group_size") == 32 else "nvfp4"
        kinds = {"float8": "fp8", "float4": four_bit_float, "int8": "int8", "int4": "int4"}
        return kinds.get(f"{weights.get('type')}{weights.get('num_bits')}")
    if scheme.get("load_in_4bit") or "int4" in method:
        return "int4"
    if scheme.get("load_in_8bit"):
        return "int8"
    return {"4": "int4", "8": "int8"}.get(str(scheme.get("bits", scheme.get("w_bit"))))


def dtype_from_config(config: Config) -> str | None:
    """The precision that engines load the checkpoint in. None where its quantisation is not a known one."""
    decoder = _decoder(config)
    if scheme := config.get("quantization_config") or decoder.get("quantization_config"):
        return _quantised_dtype(scheme) if isinstance(scheme, dict) else None
    stored = (part.get(key) for part in (decoder, config) for key in ("dtype", "torch_dtype"))
    try:
        dtype = parse_dtype(str(next(filter(None, stored), "bf16")))
    except InputError:
        return None
    return "bf16" if dtype == "fp32" else dtype  # engines narrow a 32-bit checkpoint as they load it
