"""Reads a model's kinds of layer from the language-model part of a Hugging Face config."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from roofcal.calibration.specs.layers import (
    Attention,
    CompressedAttention,
    Experts,
    Kind,
    LatentAttention,
    Mlp,
    Recurrent,
)
from roofcal.calibration.specs.models import MOST_SIZE
from roofcal.results.errors import InputError

Config = Mapping[str, Any]

_SLIDING = ("sliding_attention", "chunked_attention")
# Where sliding and global layers differ in size, these keys replace the usual ones: Gemma 4's, then MiMo's and Step's.
_GLOBAL_KEYS = {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"}
_SLIDING_KEYS = {f"swa_{key}": key for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")}
_SLIDING_KEYS["num_sliding_attention_heads"] = "num_attention_heads"
_NEMOTRON_H = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_NEMOTRON_H |= {"linear_attention": "mamba", "full_attention": "attention"}
_V4_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class Unmodelled(InputError):
    """The config is sound, but has something that the model lacks. The message is a clause that says what."""


def size(config: Config, *keys: str, default: int | None = 0) -> int:
    """The value of the first of the keys that is set. A default of None makes one required."""
    for key in keys:
        value = config.get(key)
        if value is None:
            continue
        if type(value) not in (int, float) or not 0 <= value <= MOST_SIZE or value != int(value):
            raise InputError(f"{key} is {str(value)[:40]!r} and not a size. Correct the config.")
        return int(value)
    if default is None:
        raise InputError(f"it has no {keys[0]}. Pass the config.json of a language model, or a preset.")
    return default


def listed(config: Config, key: str) -> list[Any]:
    value = config.get(key) or []
    if not isinstance(value, list):
        raise InputError(f"{key} is not a list. Correct the config.")
    return value


def section(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"{key} is not a JSON object. Correct the config.")
    return value


def _required(config: Config, **keys: str) -> dict[str, Any]:
    """Fields of a kind, each from the key that is named for it."""
    return {field: size(config, key, default=None) for field, key in keys.items()}


def _each_layer(config: Config, key: str, layers: int) -> list[Any]:
    """A list with an entry for each layer, or [] where there is none. Entries past the end are of MTP layers."""
    entries = listed(config, key)
    if 0 < len(entries) < layers:
        raise InputError(f"{key} lists {len(entries)} of its {layers} layers. Correct the config.")
    return entries[:layers]


def _state_bytes(config: Config) -> int:
    """Engines keep a recurrent state in fp32, unless the config asks for 16 bits."""
    return 2 if "16" in str(config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")) else 4


def _linear_attention(config: Config, layers: int) -> Recurrent | None:
    """Kimi's KDA layers or Qwen's Gated DeltaNet layers, where the model has either."""
    if kda := section(config, "linear_attn_config"):
        heads, head_dim = (size(kda, key, default=None) for key in ("num_heads", "head_dim"))
        return Recurrent(
            layers=len(listed(kda, "kda_layers")),
            heads=heads,
            value_dim=head_dim,
            key_heads=heads,
            key_dim=head_dim,
            conv=size(kda, "short_conv_kernel_size", default=4),
            gate_rank=0 if kda.get("use_full_rank_gate") else head_dim,
            decay_rank=head_dim,
        )
    types, period = _each_layer(config, "layer_types", layers), size(config, "full_attention_interval")
    count = types.count("linear_attention") if types else period and layers - layers // period
    if not count:
        return None
    return Recurrent(
        layers=count,
        **_required(config, heads="linear_num_value_heads", value_dim="linear_value_head_dim"),
        **_required(config, key_heads="linear_num_key_heads", key_dim="linear_key_head_dim"),
        conv=size(config, "linear_conv_kernel_dim", default=4),
        state_bytes=_state_bytes(config),
    )


def _sliding_layers(config: Config, layers: int) -> int:
    is_qwen = config["model_type"].startswith("qwen")
    if not size(config, "sliding_window", "attention_chunk_size") or not config.get("use_sliding_window", not is_qwen):
        return 0
    if types := _each_layer(config, "layer_types", layers):
        return sum(name in _SLIDING for name in types)
    if marks := _each_layer(config, "hybrid_layer_pattern", layers):
        return marks.count(1)
    if period := size(config, "sliding_window_pattern"):
        return layers - layers // period
    return max(0, layers - size(config, "max_window_layers"))


def _attention(config: Config, layers: int, *, sliding: bool = False) -> Attention | LatentAttention:
    """The model's sliding-window attention, or its global attention."""
    own = _SLIDING_KEYS if sliding else _GLOBAL_KEYS
    config = {**config, **{usual: config[key] for key, usual in own.items() if config.get(key) is not None}}
    heads = size(config, "num_attention_heads", default=None)
    common: dict[str, Any] = {"layers": layers, "heads": heads}
    common["window"] = size(config, "sliding_window", "attention_chunk_size") if sliding else 0
    common["output_gate"] = any(config.get(f"{name}_output_gate") for name in ("attn", "attention", "mla_use"))
    if size(config, "kv_lora_rank"):
        plain, rotary = (size(config, key, default=None) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
        return LatentAttention(
            **common,
            head_dim=plain + rotary,
            rope_dim=rotary,
            value_dim=size(config, "v_head_dim", default=plain),
            q_rank=size(config, "q_lora_rank"),
            kv_rank=size(config, "kv_lora_rank"),
        )
    head_dim = size(config, "head_dim", "attention_head_dim", default=size(config, "hidden_size") // max(heads, 1))
    value_dim = size(config, "v_head_dim", default=head_dim)
    return Attention(
        **common,
        head_dim=head_dim,
        kv_heads=size(config, "num_key_value_heads", default=heads),
        value_dim=0 if value_dim == head_dim else value_dim,
        keys_as_values=not sliding and config.get("attention_k_eq_v") is True,
    )


def _sparse(config: Config, dense: Attention | LatentAttention) -> Iterator[Kind]:
    """Divide full-attention layers into those that are dense, sparse with an indexer, and sparse without one."""
    layers = dense.layers
    if top_k := size(config, "index_topk"):
        index = _required(config, index_heads="index_n_heads", index_dim="index_head_dim")
        period, first = size(config, "index_topk_freq") or 1, size(config, "index_skip_topk_offset", default=2)
        reusing = _each_layer(config, "indexer_types", layers).count("shared")
        reusing = reusing or (later := max(0, layers - first)) - later // period
        yield replace(dense, layers=layers - reusing, top_k=top_k, **index)
        yield replace(dense, layers=reusing, top_k=top_k)
    elif (blocks := section(config, "sparse_attention_config")).get("use_sparse_attention"):
        index = _required(blocks, index_heads="sparse_num_index_heads", index_dim="sparse_index_dim")
        top_k = size(blocks, "sparse_topk_blocks", default=None) * size(blocks, "sparse_block_size", default=None)
        plain = _each_layer(blocks, "sparse_attention_freq", layers).count(0)
        yield replace(dense, layers=plain)
        yield replace(dense, layers=layers - plain, top_k=top_k, **index)
    else:
        yield dense


def _experts(config: Config, layers: int) -> Experts | None:
    experts = size(config, "n_routed_experts", "num_local_experts", "num_experts")
    if config.get("enable_moe_block") is False:
        return None
    if not experts:
        if (
            "moe" in config["model_type"]
            or config["model_type"] == "mixtral"
            or any(config.get(key) for key in ("num_experts_per_tok", "moe_top_k", "moe_num_experts"))
        ):
            raise InputError("it is a mixture of experts, but has no num_local_experts. Add that to the config.")
        return None
    width = size(config, "moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared_keys = ("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size")
    active_keys = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
    return Experts(
        layers=layers,
        experts=experts,
        active=size(config, *active_keys, default=None),
        width=width,
        shared_width=size(config, *shared_keys, "share_expert_dim")
        or width * size(config, "n_shared_experts", "num_shared_experts"),
        latent=size(config, "moe_latent_size", "routed_expert_hidden_size"),
    )


def _routed_layers(config: Config, layers: int) -> int:
    """How many layers of a mixture of experts have experts."""
    if types := _each_layer(config, "mlp_layer_types", layers):
        return layers - types.count("dense")
    if isinstance(config.get("moe_layer_freq"), list):
        return layers - _each_layer(config, "moe_layer_freq", layers).count(0)
    period = size(config, "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq") or 1
    regular = (layers - size(config, "first_k_dense_replace")) // period - len(listed(config, "mlp_only_layers"))
    return len(listed(config, "moe_layers")) or regular


def mlp_width(config: Config, default: int | None = None) -> int:
    return size(config, "intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", default=default)


def _mlps(config: Config, layers: int) -> Iterator[Kind]:
    routed = _experts(config, _routed_layers(config, layers))
    # Gemma 4 runs a dense MLP beside the experts of every layer.
    if dense := layers - (routed.layers if routed and not config.get("enable_moe_block") else 0):
        yield Mlp(layers=dense, width=mlp_width(config))
    if routed:
        yield routed


def _transformer(config: Config, layers: int) -> Iterator[Kind]:
    """Each layer is attention of some kind and then an MLP, which is true of all but the families below."""
    known = ("full_attention", "linear_attention", "deepseek_sparse_attention", *_SLIDING)
    for name in listed(config, "layer_types"):
        if name not in known:
            raise Unmodelled(f"it has {str(name)[:40]} layers")
    linear, sliding = _linear_attention(config, layers), _sliding_layers(config, layers)
    yield from _sparse(config, _attention(config, layers - sliding - (linear.layers if linear else 0)))
    yield _attention(config, sliding, sliding=True)
    if linear:
        yield linear
    yield from _mlps(config, layers)


def nemotron_h_blocks(config: Config) -> list[str]:
    names = listed(config, "layers_block_type") or str(config.get("hybrid_override_pattern") or "")
    return [_NEMOTRON_H.get(str(name), str(name)) for name in names]


def _nemotron_h(config: Config, layers: int) -> Iterator[Kind]:
    """Each layer is one block: Mamba-2, attention, an MLP or experts. No MLP has a gate."""
    blocks = Counter(nemotron_h_blocks(config))
    if others := blocks.keys() - _NEMOTRON_H.values():
        raise Unmodelled(f"it has {min(others)[:40]} layers")
    if blocks.total() != layers:
        raise InputError(f"hybrid_override_pattern lists {blocks.total()} of its {layers} layers. Correct the config.")
    yield _attention(config, blocks["attention"])
    yield Recurrent(
        layers=blocks["mamba"],
        **_required(config, heads="mamba_num_heads", value_dim="mamba_head_dim"),
        **_required(config, key_heads="n_groups", key_dim="ssm_state_size"),
        conv=size(config, "conv_kernel", default=4),
        state_bytes=_state_bytes(config),
    )
    yield Mlp(layers=blocks["mlp"], width=mlp_width(config), gated=False)
    if routed := _experts({**config, "model_type": "moe"}, blocks["moe"]) if blocks["moe"] else None:
        yield replace(routed, gated=False)


def _nemotron_nas(config: Config, layers: int) -> Iterator[Kind]:
    """A pruned Llama: each layer has its own number of KV heads and MLP width, and may lack either block."""
    groups: Counter[int] = Counter()
    widths: Counter[int] = Counter()
    for block in _each_layer(config, "block_configs", layers):
        attention, mlp = (section(block if isinstance(block, dict) else {}, key) for key in ("attention", "ffn"))
        if attention.get("replace_with_linear") or mlp.get("replace_with_linear") or attention.get("window_length"):
            raise Unmodelled("some of its blocks are replaced by a linear layer, or have a window of their own")
        if not attention.get("no_op"):
            groups[size(attention, "n_heads_in_group", default=None)] += 1
        if not mlp.get("no_op"):
            multiple: Any = mlp.get("ffn_mult")
            if type(multiple) not in (int, float) or not 0 < multiple < 1000:
                raise InputError(f"ffn_mult is {str(multiple)[:40]!r} and not a size. Correct the config.")
            widths[-(-int(2 * multiple * size(config, "hidden_size") / 3) // 256) * 256] += 1
    for group, count in groups.items():
        kv_heads = size(config, "num_attention_heads") // max(group, 1)
        yield _attention({**config, "num_key_value_heads": kv_heads}, count)
    yield from (Mlp(layers=count, width=width) for width, count in widths.items())


def _deepseek_v4(config: Config, layers: int) -> Iterator[Kind]:
    """The layers that compress by 4 are sparse. The small matrices that mix the residual streams are left out."""
    ratios = _each_layer(config, "compress_ratios", layers)
    ratios = ratios or [_V4_RATIOS.get(str(name), name) for name in _each_layer(config, "layer_types", layers)]
    if others := [ratio for ratio in ratios if ratio not in (0, 4, 128)]:
        raise Unmodelled(f"it has layers that compress by {str(others[0])[:40]}")
    plain = CompressedAttention(
        layers=ratios.count(0),
        **_required(config, heads="num_attention_heads", head_dim="head_dim", window="sliding_window"),
        **_required(config, q_rank="q_lora_rank", out_rank="o_lora_rank", out_groups="o_groups"),
    )
    index = _required(config, top_k="index_topk", index_heads="index_n_heads", index_dim="index_head_dim")
    yield plain
    yield replace(plain, layers=ratios.count(4), ratio=4, **index)
    yield replace(plain, layers=ratios.count(128), ratio=128)
    yield from _mlps(config, layers)


_READERS: dict[str, Callable[[Config, int], Iterator[Kind]]] = {
    "nemotron_h": _nemotron_h,
    "nemotron-nas": _nemotron_nas,
    "deepseek_v4": _deepseek_v4,
    "deepseek_ref": _deepseek_v4,
}


def read_kinds(config: Config, layers: int) -> list[Kind]:
    return list(_READERS.get(config["model_type"], _transformer)(config, layers))
