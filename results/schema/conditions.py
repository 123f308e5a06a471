"""The conditions beside a result, each marked with how it is known."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

Scalar = str | int | float | bool


class Condition(Struct, frozen=True):
    """`note` holds the evidence for a detected value, or the reason why it is unknown."""

    value: Scalar | None
    source: Literal["detected", "declared", "unknown"]
    note: str = ""


Conditions = dict[str, Condition]

# What was measured. Every record holds all of these, if only as unknown. Dotted keys (`device.driver`,
# `host.cpu`, `software.torch`, `model.layers`, `server.max_batch`, `workload.trace`) add the circumstances.
IDENTITY = (
    "gpu",
    "tp",
    "replicas",
    "model",
    "dtype",
    "kv_dtype",
    "engine",
    "engine_version",
    "scenario",
    "load",
    "prompt_tokens",
    "output_tokens",
    "seed",
)
# The `model.*` keys that can differ between two checkpoints with the same layers.
CHECKPOINT_KEYS = ("name", "context_tokens", "mtp_layers", "vision_params", "quantization")


def layout_sizes(conditions: Conditions) -> dict[str, int]:
    """The whole numbers among the conditions, by the names of their flags. The layout's sizes are some of them."""
    values = {key.removeprefix("server."): condition.value for key, condition in conditions.items()}
    return {name: value for name, value in values.items() if isinstance(value, int)}


def total_gpus(sizes: Mapping[str, int]) -> int:
    """Count the GPUs of a layout, both pools included. A size that is not known counts as 1."""
    tp = sizes.get("tp", 1)
    stage = tp * sizes.get("decode_workers", 1) + sizes.get("prefill_workers", 0) * sizes.get("prefill_tp", tp)
    return stage * sizes.get("pp", 1) * sizes.get("replicas", 1)


def gpu_count(conditions: Conditions) -> int:
    return total_gpus(layout_sizes(conditions))


def detected(value: Scalar, note: str = "") -> Condition:
    return Condition(value, "detected", note)


def unknown(reason: str) -> Condition:
    return Condition(None, "unknown", reason)


def declared(value: Scalar | None, flag: str = "") -> Condition:
    """What the user said, or unknown where they said nothing."""
    if value is None:
        return unknown(f"not declared with {flag}" if flag else "not declared")
    return Condition(value, "declared")
