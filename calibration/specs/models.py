"""Model presets, and a shape's place among a record's conditions."""

import re
import tomllib
from importlib.resources import files
from typing import Literal

import msgspec

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import Condition, Conditions

_TABLE = tomllib.loads(files("roofcal.calibration.specs").joinpath("models.toml").read_text(encoding="utf-8"))
PRESETS = {name: msgspec.convert(row | {"name": name}, ModelShape) for name, row in _TABLE.items()}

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


def preset_dtype(name: str) -> str | None:
    """The precision of the checkpoint of that name. None where it is no preset."""
    preset, suffix = _look_up(name)
    return (suffix or _TABLE[preset].get("dtype", "bf16")) if preset else None


def shape_conditions(shape: ModelShape, source: Literal["detected", "declared"] = "declared") -> Conditions:
    """The whole shape as `model.*`, so that a record stands without the config.json that it came from."""
    return {f"model.{key}": Condition(value, source) for key, value in msgspec.structs.asdict(shape).items() if value}


def shape_from_conditions(conditions: Conditions) -> ModelShape | None:
    """None where the record holds no shape."""
    values = {
        key: conditions[f"model.{key}"].value for key in ModelShape.__struct_fields__ if f"model.{key}" in conditions
    }
    if values.get("layers") is None:
        return None
    try:
        return check_shape(msgspec.convert(values, ModelShape))
    except msgspec.ValidationError as error:
        raise InputError(f"the record's model shape is damaged ({error}). Pass --model.") from None


def check_shape(shape: ModelShape) -> ModelShape:
    """Refuse a shape that no transformer has."""
    sizes = {key: value for key, value in msgspec.structs.asdict(shape).items() if type(value) is int}
    required = ("layers", "hidden", "heads", "kv_heads", "head_dim", "intermediate", "vocab")
    faults = [f"{key} is {value}" for key, value in sizes.items() if not (key in required) <= value <= 10**8]
    if not faults:
        rules = {
            f"{shape.kv_heads} KV heads do not divide {shape.heads} heads": shape.heads % shape.kv_heads,
            f"{shape.active_experts} of {shape.experts} experts are active": shape.experts
            and not 0 < shape.active_experts <= shape.experts,
            "the experts have no size": shape.experts and not shape.moe_intermediate,
            "there are more dense layers than layers": shape.dense_layers > shape.layers,
            "there are more sliding layers than layers": shape.sliding_layers > shape.layers,
            "the sliding layers have no window": shape.sliding_layers and not shape.sliding_window,
            "the rotary part fills the whole head": shape.qk_rope_head_dim >= shape.head_dim,
        }
        faults = [fault for fault, broken in rules.items() if broken]
    if faults:
        raise InputError(f"{shape.name} is no possible model: {faults[0]}. Correct its configuration.")
    return shape
