"""The kernel operations. Each is declared here once, with its label, its builder, its candidates and its fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.results.schema.device import Case, Op

Phase = Literal["decode", "prefill"]
Part = Literal["gemm", "attention", "small_ops"]

# A GEMM's input is staged before it is multiplied, and every output tile walks all of k however few the rows.
# That walk costs about as much as this many rows.
FIXED_ROWS = 128
# Decode attention sets up each sequence and KV head apart, which costs about as much as reading one tile of the cache.
_TILE_ELEMENTS = 2**14
TRITON_KERNELS = ("paged", "triton")  # roofcal's own. Unlike torch's, none has reason to decline a case.
REPACKING_KERNELS = ("onednn", "transposed")  # each holds a copy of the weights, in a layout of its own


def _nothing(case: Case) -> int:
    return 0


def _all_traffic(case: Case) -> int:
    return case.traffic_bytes


def _weight_bytes(case: Case) -> int:
    return round(case.n * case.k * bytes_per_weight(case.dtype))


def _expert_bytes(case: Case) -> int:
    return case.experts * _weight_bytes(case)


def _gemm_inputs(case: Case) -> int:
    return (case.batch + FIXED_ROWS) * case.k


def _attention_tiles(case: Case) -> int:
    return case.batch * case.kv_heads * _TILE_ELEMENTS


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One kind of case. The builder is given by name, because only `kernels` may import torch."""

    label: str  # formatted with the case's fields, and `kib`
    builder: str | None  # "module:function" in kernels/, taking a Workspace and a Case. None: it needs several ranks.
    # The kernels that compete for each case, by kind of device, or by that and a precision, such as "cuda fp8".
    # The first runs where no trial has ranked them.
    candidates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    part: Part | None = None  # what it counts towards in a whole pass
    phase: Phase | None = None  # where it belongs to only one
    cold_bytes: Callable[[Case], int] = _nothing  # what must come from memory, and not from the cache
    rotates: bool = False  # through copies of its cold bytes
    heats: bool = True  # whether its first sustained case heats the GPU first
    # The fit
    inputs: Callable[[Case], int] = _nothing  # elements that cost time beyond their bytes and FLOPs
    sharpness: float = 2.2  # the prior of the roofline's knee: 1 is a plain sum, and infinity a hard maximum
    bends: bool = False  # whether middling sizes may take more than latency plus transfer
    reports_flops: bool = True  # False where its cases never reach their FLOP rate


_GEMM = Operation(
    label="{name} GEMM {batch}x{n}x{k} {dtype}",
    builder="work:gemm_work",
    candidates={"cpu": ("torch", *REPACKING_KERNELS, "weight_first")},
    part="gemm",
    cold_bytes=_weight_bytes,
    rotates=True,
    inputs=_gemm_inputs,
    sharpness=5.0,
)
_SCALED_GEMM = replace(_GEMM, candidates={"cuda": ("torch", "triton")}, heats=False)
_DECODE_ATTENTION = Operation(
    label="decode attention, batch {batch}, context {context}",
    builder="work:attention_work",
    candidates={
        "cuda": ("flash", "cudnn", "cudnn_gqa", "efficient", "paged"),
        "cuda fp32": ("efficient",),
        "cuda fp8": ("paged",),
        "cpu": ("flash",),
    },
    part="attention",
    phase="decode",
    cold_bytes=_all_traffic,
    rotates=True,
    inputs=_attention_tiles,
    reports_flops=False,
)

OPERATIONS: dict[Op, Operation] = {
    "read": Operation(label="read", builder="work:read_work", cold_bytes=_all_traffic),
    "copy": Operation(label="copy", builder="work:copy_work", cold_bytes=_all_traffic),
    "gemm": _GEMM,
    "rowwise_gemm": replace(_SCALED_GEMM, label=_GEMM.label + ", row-wise scales", builder="scaled_fp8:rowwise_work"),
    "block_gemm": replace(_SCALED_GEMM, label=_GEMM.label + ", block scales", builder="scaled_fp8:block_work"),
    "grouped_gemm": replace(
        _GEMM,
        label=_GEMM.label + " over {experts} experts",
        builder="experts:grouped_work",
        candidates={"cuda": ("loop", "torch", "triton"), "cuda fp32": ("loop",), "cpu": ("loop",)},
        cold_bytes=_expert_bytes,
        heats=False,
    ),
    "decode_attention": _DECODE_ATTENTION,
    "latent_attention": replace(
        _DECODE_ATTENTION,
        label="latent " + _DECODE_ATTENTION.label,
        candidates={"cuda": ("matmul", "paged"), "cuda fp32": ("matmul",), "cuda fp8": ("paged",), "cpu": ("matmul",)},
    ),
    "prefill_attention": Operation(
        label="prefill attention, {context} tokens",
        builder="work:attention_work",
        candidates={"cuda": ("flash", "cudnn", "efficient"), "cpu": ("flash",)},
        part="attention",
        phase="prefill",
        heats=False,  # it follows the prefill GEMMs
    ),
    "layer_ops": Operation(
        label="small operations of a layer, {batch} tokens", builder="work:layer_ops_work", part="small_ops"
    ),
    "moe_ops": Operation(
        label="routing and small operations of a layer, {batch} tokens", builder="work:moe_ops_work", part="small_ops"
    ),
    "token_ops": Operation(
        label="embedding and sampling, batch {batch}", builder="work:token_ops_work", part="small_ops"
    ),
    "decode_pass": Operation(
        label="decode step, batch {batch}, context {context}",
        builder="work:pass_work",
        phase="decode",
        cold_bytes=_all_traffic,
    ),
    "prefill_pass": Operation(label="prefill, {context} tokens", builder="work:pass_work", phase="prefill"),
    # A collective changes protocol as messages grow.
    "all_reduce": Operation(label="all-reduce of {kib} KiB on {batch} ranks", builder=None, bends=True),
}


def operation(case: Case) -> Operation:
    if case.op not in OPERATIONS:
        raise ValueError(f"unknown kernel operation {case.op!r}; the known ones are {', '.join(OPERATIONS)}")
    return OPERATIONS[case.op]
