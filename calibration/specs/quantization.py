"""Reads how a checkpoint is quantised, from `quantization_config` or from ModelOpt's hf_quant_config.json.

Checkpoints name modules by path, glob or regular expression. None is run as a pattern: the words in it say which part
of the model it means, and the number after `layers` which layer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from roofcal.calibration.specs.deployment import ModelShape, Quantization
from roofcal.calibration.specs.dtypes import KV_DTYPES
from roofcal.calibration.specs.hf_layers import Config
from roofcal.calibration.specs.layers import Part
from roofcal.calibration.specs.models import kinds_of

_METHODS = (("mxfp4", "mxfp4"), ("fp4", "nvfp4"), ("w4a", "int4"), ("int4", "int4"), ("fp8", "fp8"), ("w8a", "int8"))
_EXCLUDED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_KV_ONLY = (None, "modelopt", "compressed-tensors")  # methods that may quantise the KV cache and no weight
_LAYER = re.compile(r"layers\.(\d{1,6})(?!\d)(.*)")
# The first that a module's name contains says what it is. Those that stand for no part are small, or counted apart.
_WORDS: tuple[tuple[str, tuple[Part, ...]], ...] = (
    (r"norm|bias|conv1d|mtp|visual|vision|index|router|gate\b(?!\|)|_proj_(a|b|ba)\b|\.[bfg](_[ab])?_proj", ()),
    (r"shared?_expert", ("shared_experts",)),
    (r"experts", ("experts",)),
    (r"linear_attn|mamba|mixer\.(in|out)_proj", ("recurrent",)),
    (r"\bo_proj", ("attention_out",)),
    (r"\b(q|k|v|kv|qkv)(_[ab])?_proj", ("qkv",)),
    (r"attn|attention", ("qkv", "attention_out")),
    (r"mlp|feed_forward|ffn|(up|down)_proj", ("mlp",)),
)


def _named_dtype(method: object) -> str | None:
    return next((dtype for mark, dtype in _METHODS if mark in str(method).lower()), None)


def _described_dtype(numbers: object) -> str | None:
    """From compressed-tensors' description of weights or of a KV cache."""
    if not isinstance(numbers, dict):
        return None
    four_bit_float = "mxfp4" if numbers.get("group_size") == 32 else "nvfp4"
    kinds = {"float8": "fp8", "float4": four_bit_float, "int8": "int8", "int4": "int4"}
    return kinds.get(f"{numbers.get('type')}{numbers.get('num_bits')}")


def _stated_kv_dtype(scheme: Config) -> str | None:
    cache = scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")
    kv_dtype = _described_dtype(cache) or ("int8" if cache == "INT8" else _named_dtype(cache))
    return kv_dtype if kv_dtype in KV_DTYPES else None


def _entries(value: object) -> dict[str, Config]:
    return {key: entry for key, entry in value.items() if isinstance(entry, dict)} if isinstance(value, dict) else {}


def _names(value: object) -> list[str]:
    return [str(name)[:300] for name in value] if isinstance(value, list) else []


def _module(name: str) -> tuple[int | None, tuple[Part, ...] | None]:
    """The layer that a name means, or None for all of them; and its parts, or None for the whole layer."""
    name = name.replace("\\", "")
    layer = _LAYER.search(name)
    if layer and not layer[2].strip(".*$") and not re.search(_WORDS[0][0], name):
        return int(layer[1]), None
    return int(layer[1]) if layer else None, next((parts for words, parts in _WORDS if re.search(words, name)), ())


def _mixed(scheme: Config) -> dict[str, str | None]:
    """The precision of each named module, where the checkpoint has several. {} where it has one."""
    if modules := _entries(scheme.get("quantized_layers")):
        return {name[:300]: _named_dtype(entry.get("quant_algo")) for name, entry in modules.items()}
    groups = _entries(scheme.get("config_groups")).values()
    named = {name: _described_dtype(group.get("weights")) for group in groups for name in _names(group.get("targets"))}
    return {} if "Linear" in named or len(groups) < 2 else named


def scheme_dtype(scheme: Config) -> str | None:
    """The precision of the experts, or of the MLPs where there are none. None where it is not a known one."""
    if mixed := _mixed(scheme):
        for part in ("experts", "mlp"):
            if dtypes := [dtype for name, dtype in mixed.items() if _module(name)[1] == (part,)]:
                return Counter(dtypes).most_common(1)[0][0] if None not in mixed.values() else None
        return None
    if dtype := _named_dtype(scheme.get("quant_algo") or scheme.get("quant_method")):
        # DeepSeek V4's experts are MXFP4, in a checkpoint that calls itself fp8.
        return "mxfp4" if dtype == "fp8" and scheme.get("expert_dtype") == "fp4" else dtype
    if groups := _entries(scheme.get("config_groups")):
        return _described_dtype(next(iter(groups.values())).get("weights"))
    if _stated_kv_dtype(scheme) and not scheme.get("quant_algo") and scheme.get("quant_method") in _KV_ONLY:
        return "bf16"
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "int4" if scheme.get("load_in_4bit") else "int8"
    return {"4": "int4", "8": "int8"}.get(str(scheme.get("bits", scheme.get("w_bit"))))


def _layers_with(shape: ModelShape) -> Counter[Part]:
    layers: Counter[Part] = Counter()
    for kind in kinds_of(shape):
        layers.update({weights.part: kind.layers for weights in kind.weights(shape.hidden) if weights.params})
    del layers["router"]  # never quantised
    return layers


def _places(shape: ModelShape, name: str, kda: bool) -> Iterator[tuple[Part, int | None]]:
    """The parts and layers of this model that a module's name covers."""
    layer, parts = _module(name)
    if layer is not None and layer >= shape.layers:  # an MTP layer
        return
    # Dense layers come first. Where every layer has a dense MLP as well as experts, `mlp` is that one.
    routed = layer is not None and shape.experts and shape.dense_layers <= layer
    mlp: tuple[Part, ...] = ("experts", "shared_experts") if routed else ("mlp",)
    if parts is None:
        parts = ("qkv", "attention_out", *mlp)
    elif parts == ("mlp",) and "proj" not in name:
        parts = mlp
    elif kda and parts == ("qkv", "attention_out"):  # Kimi calls its linear attention self_attn too
        parts = (*parts, "recurrent")
    yield from ((part, layer) for part in parts)


def _exceptions(shape: ModelShape, scheme: Config, dtype: str, kda: bool) -> Iterator[tuple[Part, str, float]]:
    mixed = _mixed(scheme)
    # What a mixed checkpoint does not name is in the precision of the checkpoint that it was made from.
    in_two = bool(mixed) or scheme.get("expert_dtype") == "fp4"
    rest = "fp8" if in_two and scheme.get("quant_method") == "fp8" else "bf16"
    named = mixed or {name: rest for key in _EXCLUDED for name in _names(scheme.get(key))}
    found: defaultdict[Part, dict[int | None, str]] = defaultdict(dict)
    for name, stored in named.items():
        for part, layer in _places(shape, name, kda):
            found[part][layer] = stored or dtype
    for part, layers in _layers_with(shape).items():
        default = found[part].pop(None, rest if mixed or (in_two and part != "experts") else dtype)
        stored_in = Counter(list(found[part].values())[:layers])
        stored_in[default] += layers - stored_in.total()
        yield from ((part, other, count / layers) for other, count in stored_in.items() if count and other != dtype)


def _stated_size(scheme: Config, *keys: str) -> int:
    """A size that the scheme or one of its groups states, alone or as the sides of a block. 0 where none does."""
    groups = [group.get("weights") for group in _entries(scheme.get("config_groups")).values()]
    for value in (part.get(key) for part in (scheme, *groups) if isinstance(part, dict) for key in keys):
        side = value[0] if isinstance(value, list) and value else value
        if type(side) is int and 0 < side < 10**6:
            return side
    return 0


def read_quantization(shape: ModelShape, scheme: Config, family: str) -> Quantization | None:
    """None where the checkpoint is quantised in a way that is not known."""
    dtype = scheme_dtype(scheme)
    if dtype is None:
        return None
    int4_group = _stated_size(scheme, "group_size", "q_group_size") if dtype == "int4" else 0
    return Quantization(
        dtype=dtype,
        kv_dtype=_stated_kv_dtype(scheme),
        block=_stated_size(scheme, "weight_block_size", "block_structure") if dtype == "fp8" else 0,
        int4_group=0 if int4_group == 128 else int4_group,
        exceptions=tuple(_exceptions(shape, scheme, dtype, kda=family == "kimi_linear")),
    )
