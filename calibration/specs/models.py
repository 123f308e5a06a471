"""Model shapes: their kinds of layer, the presets, and their place among a record's conditions."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, fields, replace

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.dtypes import DTYPES, KV_DTYPES
from roofcal.calibration.specs.layers import (
    AnyAttention,
    Attention,
    CompressedAttention,
    Experts,
    Kind,
    LatentAttention,
    Mlp,
)
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import CHECKPOINT_KEYS, Condition, Conditions

MOST_SIZE = 10**8
_NESTED = ("kinds", "quantization")  # a record keeps these as JSON text


def kinds_of(shape: ModelShape) -> tuple[Kind, ...]:
    """The model's layers, grouped by kind. Attention and the MLP after it count apart."""
    if shape.kinds:
        return shape.kinds
    sizes: dict[str, Any] = {
        "layers": shape.layers - shape.sliding_layers,
        "heads": shape.heads,
        "head_dim": shape.head_dim,
    }
    attention: AnyAttention = Attention(**sizes, kv_heads=shape.kv_heads)
    if shape.kv_lora_rank:
        rope_dim = shape.qk_rope_head_dim
        ranks: dict[str, Any] = {"q_rank": shape.q_lora_rank, "kv_rank": shape.kv_lora_rank}
        attention = LatentAttention(**sizes | ranks, rope_dim=rope_dim, value_dim=shape.head_dim - rope_dim)
    dense = shape.dense_layers if shape.experts else shape.layers
    kinds = (
        attention,
        replace(attention, layers=shape.sliding_layers, window=shape.sliding_window),
        Mlp(layers=dense, width=shape.intermediate),
        Experts(
            layers=shape.layers - dense,
            experts=shape.experts,
            active=shape.active_experts,
            width=shape.moe_intermediate,
            shared_width=shape.shared_experts * shape.moe_intermediate,
        ),
    )
    return tuple(kind for kind in kinds if kind.layers)


def shape_from_kinds(kinds: Iterable[Kind], **given: Any) -> ModelShape:
    """Build a shape from its kinds of layer. It keeps `kinds` only where the plain sizes cannot describe them."""
    kinds = tuple(kind for kind in kinds if kind.layers)
    attention = [kind for kind in kinds if isinstance(kind, AnyAttention)]
    mlps = [kind for kind in kinds if isinstance(kind, Mlp | Experts)]
    if not attention or not mlps:
        raise InputError(
            f"{given['name']} has no {'MLP' if attention else 'attention'} layer, which cannot be modelled."
        )
    first = attention[0]
    sizes: dict[str, Any] = {"heads": first.heads, "kv_heads": 1, "head_dim": first.head_dim}
    sizes["intermediate"] = mlps[0].width
    if isinstance(first, Attention):
        sizes["kv_heads"] = first.kv_heads
    elif isinstance(first, LatentAttention):
        sizes |= {"kv_heads": first.heads, "qk_rope_head_dim": first.rope_dim}
        sizes |= {"q_lora_rank": first.q_rank, "kv_lora_rank": first.kv_rank}
    if sliding := [kind for kind in attention if kind.window]:
        sizes |= {"sliding_window": sliding[0].window, "sliding_layers": sum(kind.layers for kind in sliding)}
    if routed := next((kind for kind in mlps if isinstance(kind, Experts)), None):
        sizes |= {"experts": routed.experts, "active_experts": routed.active, "moe_intermediate": routed.width}
        sizes["shared_experts"] = routed.shared_width // max(routed.width, 1)
        sizes["dense_layers"] = sum(kind.layers for kind in mlps if isinstance(kind, Mlp))
    plain = ModelShape(**sizes | given)
    return plain if kinds_of(plain) == kinds else replace(plain, kinds=kinds, intermediate=mlps[0].width)


def _preset(name: str, row: dict[str, Any]) -> ModelShape:
    given = {key: value for key, value in row.items() if key in ModelShape.__struct_fields__} | {"name": name}
    if kinds := given.pop("kinds", None):
        given = asdict(shape_from_kinds(msgspec.convert(kinds, list[Kind]), **given))
    return msgspec.convert(given, ModelShape)


_TABLE = tomllib.loads(files("roofcal.calibration.specs").joinpath("models.toml").read_text(encoding="utf-8"))
PRESETS = {name: _preset(name, row) for name, row in _TABLE.items()}

# A preset answers to its own name, and to its Hugging Face ids with or without the owner.
_NAMES = {
    spelling.lower(): name
    for name, row in _TABLE.items()
    for hub_id in row["hub_ids"]
    for spelling in (name, hub_id, hub_id.partition("/")[2])
}
# Tuning changes the weights' values and not their shape.
_VARIANT = re.compile(r"(?P<base>.+?)(?:-(?:instruct|chat|it|pt|base))?(?:-hf)?(?:-(?P<dtype>fp8))?")


def _look_up(name: str) -> tuple[str | None, str | None]:
    match = _VARIANT.fullmatch(name.strip().lower())
    return (_NAMES.get(match["base"]), match["dtype"]) if match else (None, None)


def find_preset(name: str) -> ModelShape | None:
    preset, _ = _look_up(name)
    return PRESETS[preset] if preset else None


def preset_hub_id(name: str) -> str | None:
    """The Hugging Face id of the preset with this name: the one of that very name, or else its first."""
    preset, _ = _look_up(name)
    hub_ids: list[str] = _TABLE[preset]["hub_ids"] if preset else []
    return min(hub_ids, key=lambda hub_id: not hub_id.lower().endswith(f"/{name.strip().lower()}"), default=None)


def preset_dtype(name: str) -> str | None:
    """The precision of the checkpoint with this name. None where the name is not a preset's."""
    preset, suffix = _look_up(name)
    return (suffix or _TABLE[preset].get("dtype", "bf16")) if preset else None


def same_architecture(one: ModelShape, other: ModelShape) -> bool:
    """Whether two checkpoints have the same layers, as a model and its quantised or long-context copy do."""
    return replace(one, **{key: getattr(other, key) for key in CHECKPOINT_KEYS}) == other


def shape_values(shape: ModelShape) -> dict[str, Any]:
    """The fields that are set, each as a number, a truth value or text."""
    values = {key: value for key, value in asdict(shape).items() if value}
    return values | {key: msgspec.json.encode(values[key]).decode() for key in _NESTED if key in values}


def shape_conditions(shape: ModelShape, source: Literal["detected", "declared"] = "declared") -> Conditions:
    """The whole shape as `model.*`, so that a record stands without the config.json that it came from."""
    return {f"model.{key}": Condition(value, source) for key, value in shape_values(shape).items()}


def shape_from_conditions(conditions: Conditions) -> ModelShape | None:
    """Read a shape back from a record's conditions. None where they hold none."""
    values: dict[str, Any] = {
        key: conditions[f"model.{key}"].value for key in ModelShape.__struct_fields__ if f"model.{key}" in conditions
    }
    if values.get("layers") is None:
        return None
    try:
        values |= {key: msgspec.json.decode(str(values[key])) for key in _NESTED if key in values}
        return check_shape(msgspec.convert(values, ModelShape))
    except msgspec.DecodeError as error:
        raise InputError(f"the record's model shape is damaged ({error}). Pass --model.") from None


def check_shape(shape: ModelShape) -> ModelShape:
    """Refuse a shape that no model can have."""
    if fault := next(_faults(shape), None):
        raise InputError(f"{shape.name} is not a possible model: {fault}. Correct its configuration.")
    return shape


def _faults(shape: ModelShape) -> Iterator[str]:
    """Only the first is to be read: each check relies on those before it."""
    for sized in (shape, *shape.kinds):
        for field in fields(sized):
            value, most = getattr(sized, field.name), 10**12 if field.name == "vision_params" else MOST_SIZE
            if type(value) is int and not field.required <= value <= most:
                yield f"{field.name} is {value}"
    if max(shape.dense_layers, shape.sliding_layers, *(kind.layers for kind in shape.kinds), 0) > shape.layers:
        yield "it has more layers of one kind than it has layers"
    if shape.sliding_layers and not shape.sliding_window:
        yield "its sliding layers have no window"
    if not any(kind.caches() for kind in kinds_of(shape)):
        yield "it has no attention layer"
    for kind in kinds_of(shape):
        if isinstance(kind, Attention) and kind.heads % kind.kv_heads:
            yield f"{kind.kv_heads} KV heads do not divide {kind.heads} heads"
        if isinstance(kind, LatentAttention) and kind.rope_dim >= kind.head_dim:
            yield "the rotary part fills the whole head"
        if isinstance(kind, CompressedAttention) and not kind.window:
            yield "its compressed attention has no window"
        if isinstance(kind, Experts) and not 0 < kind.active <= kind.experts:
            yield f"{kind.active} of {kind.experts} experts are active"
        if isinstance(kind, Experts) and not kind.width:
            yield "its experts have no size"
    if scheme := shape.quantization:
        known = all(dtype in DTYPES and 0 <= share <= 1 for _, dtype, share in scheme.exceptions)
        if not known or scheme.dtype not in DTYPES or scheme.kv_dtype not in (None, *KV_DTYPES):
            yield "its quantisation is not a known one"
