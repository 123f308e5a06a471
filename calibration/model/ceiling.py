"""The physical ceiling on output tokens a second, and the verdict on a figure that somebody quotes.

Every doubt goes the claim's way: data-sheet peaks, every weight at its nominal size, no memory in reserve, no cost of
communication, and prefill hidden behind decode. A condition that is not given takes its most favourable value.
"""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.specs.layers import Recurrent

Verdict = Literal["impossible", "implausible", "plausible", "underspecified"]

IMPLAUSIBLE_SHARE = 0.9
_ROUNDING = 1.005  # how far above the prediction a figure still counts as typical
_BEST_DTYPE = "int4"
_BEST_KV_DTYPE = "fp8"
_OUTPUT_LENGTHS = tuple(round(2 ** (power / 4)) for power in range(81))
_ARITHMETIC_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "fp4": 4}


class Setting(Struct, frozen=True, kw_only=True):
    """The conditions of a claim. None is one that it leaves out."""

    gpu: Gpu
    model: ModelShape
    tp: int = 1
    attention_dp: int = 1
    pp: int = 1
    replicas: int = 1
    prefill_gpus: int = 0  # of a separate pool, in all. `replicas` then only decode.
    dtype: str | None = None
    kv_dtype: str | None = None
    concurrency: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    tokens_per_step: float = 1.0  # above 1 with speculative decoding
    cached_share: float = 0.0  # of the prompt: a prefix of all requests, which is held and read once


class Ceiling(Struct, frozen=True, kw_only=True):
    """Throughputs are summed over replicas, and 0 where the model does not fit. The rest is of one replica."""

    tok_s: float
    bandwidth_tok_s: float  # if moving bytes were all the work
    compute_tok_s: float  # if arithmetic were
    bound: Literal["bandwidth", "compute", "capacity"]
    batch: float
    memory_bytes: float
    weight_bytes: float
    sequence_bytes: float  # the cache of one whole request
    step_bytes: float
    token_flops: float  # with its share of the prefill
    bytes_per_s: float
    flops_per_s: float


def nominal_bytes(dtype: str) -> float:
    """Without the scales that a 4-bit format carries."""
    return math.floor(8 * bytes_per_weight(dtype)) / 8


def missing(setting: Setting) -> list[str]:
    """The conditions without which a figure means nothing."""
    names = ("dtype", "concurrency", "prompt_tokens", "output_tokens")
    return [name for name in names if getattr(setting, name) is None]


def ceiling(setting: Setting, *, even_routing: bool = False, prefill: bool = True) -> Ceiling:
    """All tokens of a step go to the same experts, unless `even_routing`. Without `prefill`, prompts cost nothing."""
    options = (_ceiling(setting, *lengths, even_routing, prefill) for lengths in _lengths(setting))
    return max(options, key=lambda option: option.tok_s)


def verdict(tok_s: float, setting: Setting, typical_tok_s: float = 0.0) -> Verdict:
    """The first verdict that applies. A batch whose tokens all choose the same experts is possible, but not plausible.

    `typical_tok_s` is what the built-in factors predict, and is never implausible. Real routing is uneven, so for a
    mixture of experts it can beat the ceiling of even routing.
    """
    if tok_s > ceiling(setting).tok_s:
        return "impossible"
    if missing(setting):
        return "underspecified"
    seen_tok_s = typical_tok_s * _ROUNDING
    plausible_tok_s = max(seen_tok_s, IMPLAUSIBLE_SHARE * ceiling(setting, even_routing=True).tok_s)
    return "implausible" if tok_s > plausible_tok_s else "plausible"


def _lengths(setting: Setting) -> Iterator[tuple[float, float]]:
    """A short prompt is always best. A longer reply spreads the prefill thinner, but reads more cache."""
    for output in _OUTPUT_LENGTHS if setting.output_tokens is None else (setting.output_tokens,):
        yield setting.prompt_tokens or 1, output


def _fastest_flops_per_s(gpu: Gpu, dtype: str) -> float:
    """Weights may be widened to any arithmetic that holds them."""
    bits = 8 * nominal_bytes(dtype)
    peaks = [peak for name, peak in gpu.flops_per_s.items() if _ARITHMETIC_BITS[name] >= bits]
    # GPUs without fp8 units multiply 8-bit integers at twice their 16-bit rate, and tf32 runs at half of it.
    half = max(gpu.flops_per_s.get(name, 0.0) for name in ("bf16", "fp16"))
    return max([*peaks, half * 16 / max(bits, 8)]) or max(gpu.flops_per_s.values())


def _with_narrow_state(shape: ModelShape) -> ModelShape:
    """An engine can be told to keep a recurrent state in 16 bits."""
    kinds = (replace(kind, state_bytes=2) if isinstance(kind, Recurrent) else kind for kind in shape.kinds)
    return replace(shape, kinds=tuple(kinds))


def _ceiling(setting: Setting, prompt: float, output: float, even_routing: bool, prefill: bool) -> Ceiling:
    shape, gpu, dtype = _with_narrow_state(setting.model), setting.gpu, setting.dtype or _BEST_DTYPE
    kv_dtype = setting.kv_dtype or _BEST_KV_DTYPE
    gpus, parts = setting.tp * setting.pp, counts.part_params(shape)
    copied = (setting.attention_dp - 1) * sum(parts.get(part, 0) for part in counts.ATTENTION_PARTS)
    memory_bytes = gpu.memory_bytes * gpus
    weight_bytes = (counts.params(shape) + copied) * nominal_bytes(dtype)
    # The mean of the two ends is exact for full attention, and too low rather than too high for sliding windows.
    ends = (prompt, prompt + output - 1)
    first_bytes, last_bytes = (counts.kv_bytes(shape, kv_dtype, context) for context in ends)
    cache_bytes = (first_bytes + last_bytes) / 2
    read_bytes = sum(counts.kv_traffic_bytes(shape, kv_dtype, context) for context in ends) / 2
    cached = min(setting.cached_share * prompt, prompt - 1)
    own = [context - cached for context in ends]
    common_bytes = cache_bytes - sum(counts.kv_bytes(shape, kv_dtype, context) for context in own) / 2
    common_read_bytes = read_bytes - sum(counts.kv_traffic_bytes(shape, kv_dtype, context) for context in own) / 2

    clients = setting.concurrency or math.inf
    busy = min(setting.replicas, max(1.0, clients))
    room = max(1.0, (memory_bytes - weight_bytes - common_bytes) / (cache_bytes - common_bytes))
    batch = min(clients / busy, room)
    # Each micro-batch of a pipeline reads the weights. With fewer requests than stages, the idle ones count as reading.
    micro_batch = max(1.0, batch / setting.pp)
    touched = counts.experts_touched(shape, micro_batch if even_routing else 1)
    streamed = counts.common_params(shape) + counts.vocab_params(shape) + counts.expert_params(shape) * touched
    decoded = (output - 1) / output if prefill else 1.0  # the first token comes out of the prefill
    kv_read_bytes = common_read_bytes + micro_batch * (read_bytes - common_read_bytes)
    step_bytes = setting.pp * ((streamed + copied) * nominal_bytes(dtype) + kv_read_bytes * decoded)
    token_flops = decoded * sum(counts.decode_flops(shape, context) for context in ends) / 2
    prefill_flops = counts.prefill_flops(shape, prompt - cached, cached) / output if prefill else 0.0

    flops_per_s = _fastest_flops_per_s(gpu, dtype) * gpus
    prefill_share = setting.prefill_gpus / (busy * gpus)  # prefill GPUs for each that decodes
    if not prefill_share:
        token_flops += prefill_flops
    elif prefill_flops > prefill_share * token_flops:
        token_flops, flops_per_s = prefill_flops, prefill_share * flops_per_s
    running = busy if weight_bytes + last_bytes <= memory_bytes else 0
    steps_per_s = gpu.bandwidth_bytes_per_s * gpus / step_bytes
    bandwidth_tok_s = running * steps_per_s * batch * setting.tokens_per_step
    compute_tok_s = running * flops_per_s / token_flops
    full = not running or room < clients / busy
    return Ceiling(
        tok_s=min(bandwidth_tok_s, compute_tok_s),
        bandwidth_tok_s=bandwidth_tok_s,
        compute_tok_s=compute_tok_s,
        bound="compute" if compute_tok_s < bandwidth_tok_s else "capacity" if full else "bandwidth",
        batch=batch,
        memory_bytes=memory_bytes,
        weight_bytes=weight_bytes,
        sequence_bytes=last_bytes,
        step_bytes=step_bytes,
        token_flops=token_flops,
        bytes_per_s=gpu.bandwidth_bytes_per_s * gpus,
        flops_per_s=flops_per_s,
    )
