"""What measuring a device leaves in a record: the raw samples of each case, and the report derived from them."""

from typing import Literal

from msgspec import Struct

from roofcal.results.schema.findings import Estimate

SETUP_FILE = "device.json"  # the device, its data sheet and the model, as the cases were planned from them
SAMPLES_FILE = "kernels.jsonl"  # one CaseSamples a line
# Each goes up when a change would give other figures for the same device.
DEVICE_METHODS = {"kernel_timing": 2, "kernel_fit": 1, "whole_pass": 1}

Op = Literal[
    "read",
    "copy",
    "gemm",
    "rowwise_gemm",
    "block_gemm",
    "grouped_gemm",
    "decode_attention",
    "latent_attention",
    "prefill_attention",
    "layer_ops",
    "moe_ops",
    "token_ops",
    "decode_pass",
    "prefill_pass",
    "all_reduce",
]
Suite = Literal[
    "ceiling",  # read, copy and a large square GEMM
    "decode_gemm",  # weight streaming by batch
    "burst_gemm",  # prefill GEMMs with rests between samples
    "prefill_gemm",  # the same on a heated GPU
    "decode_experts",  # grouped GEMMs over the experts that a batch reaches
    "prefill_experts",
    "scaled_gemm",  # fp8 with row-wise or block scales
    "backend",  # trials: each candidate kernel of a case, timed briefly
    "decode_attention",
    "prefill_attention",
    "layer_ops",  # one layer's norms, rotary embedding, cache write and activation
    "moe_ops",  # the same in a layer of experts, with its routing
    "token_ops",  # embedding look-up, last norm and sampling
    "pass",
    "drift",  # the first case again, and on a GPU the first GEMM
    "cards",  # every GPU at once
    "all_reduce",
]


def value_of(estimate: Estimate | None) -> float | None:
    return None if estimate is None else estimate.value


class Case(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One thing to time. Bytes and FLOPs are those of one call."""

    suite: Suite
    op: Op
    name: str  # of the matrix, for a GEMM
    dtype: str
    traffic_bytes: int
    flops: int = 0
    batch: int = 1  # rows of a GEMM, sequences, tokens of the small operations, or ranks of an all-reduce
    context: int = 0  # tokens of each sequence
    n: int = 0  # a GEMM's weights are n x k
    k: int = 0
    kv_heads: int = 0
    experts: int = 0  # those that a grouped GEMM reads
    backend: str = ""  # the kernel that ran it, where there is a choice; for a whole pass, that of its attention
    kernels: tuple[tuple[str, str], ...] = ()  # of a whole pass: the name and kernel of each part that has a choice
    pace: Literal["steady", "burst", "sustained"] = "steady"


class Telemetry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """NVML's readings while a case was timed. `unknown` has the reason for each field that it refused."""

    polls: int
    sm_clock_hz: float | None = None  # median
    memory_clock_hz: float | None = None
    power_w: float | None = None  # mean
    temperature_c: float | None = None  # highest
    memory_temperature_c: float | None = None  # at the end
    throttle: dict[str, float] = {}  # each reason's share of the polls
    other_processes: int | None = None
    unknown: dict[str, str] = {}


class CaseSamples(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The seconds of one call in each sample, or why there are none."""

    case: Case
    times_s: list[float] = []
    skipped: str | None = None
    timing: Literal["graph", "eager", "wall"] | None = None
    calls_per_sample: int = 0
    fallback: str | None = None  # what was replaced by something slower, and why
    value_error: float | None = None  # relative to a higher-precision reference
    values_ok: bool | None = None
    telemetry: Telemetry | None = None
    waited_share: float | None = None  # on a CPU: the part of its time that a thread spent waiting for a core
    error_counts: dict[int, dict[str, int]] = {}  # NVML's counters by GPU, read after a few cases
    card: int | None = None  # where several were measured at once
    ended_s: float = 0.0  # since the first case began


class CaseSummary(Struct, frozen=True, kw_only=True):
    """A median with its interval. `spread` is the interquartile range over the median."""

    label: str  # unique in a report, and the same from run to run
    case: Case
    time_s: Estimate
    spread: float
    samples: int
    bytes_per_s: float
    flops_per_s: float
    fitted_s: float | None = None  # what its suite's fit gives; for a whole pass, the prediction
    ended_s: float = 0.0
    telemetry: Telemetry | None = None
    waited_share: float | None = None


class Skip(Struct, frozen=True):
    case: str
    reason: str


class KernelFit(Struct, frozen=True, kw_only=True):
    """time = launch_s + ((bytes / bytes_per_s)^sharpness + (FLOPs / flops_per_s)^sharpness)^(1 / sharpness).

    For GEMMs these are averages over the shapes fitted. Each case's `fitted_s` also knows its own shape.
    """

    suite: Suite
    dtype: str
    launch_s: Estimate
    bytes_per_s: Estimate
    flops_per_s: Estimate | None  # None where the cases do no arithmetic to speak of
    sharpness: float
    cases: int
    median_error: float  # on the cases fitted


class PassSummary(Struct, frozen=True, kw_only=True):
    """A whole decode step or prefill. Times are of the layers that ran; `tok_s` is of the whole model."""

    phase: Literal["decode", "prefill"]
    case: str  # as in the record's gaps
    batch: int
    context: int
    measured_s: Estimate
    predicted_s: Estimate | None
    predicted_parts_s: dict[str, float]
    tok_s: float
    tok_s_basis: Literal["measured", "extrapolated"]  # extrapolated: to all layers, or with all-reduce added
    plain_mbu: float | None
    plain_mfu: float | None
    joules_per_token: float | None  # of all the GPUs of the TP group
    # Where all-reduce was added: `tok_s` if it cost only its transfer time. An engine's own kernel lies in between.
    tok_s_without_allreduce_latency: float | None = None


class CardSummary(Struct, frozen=True, kw_only=True):
    """One of several GPUs that were loaded at once."""

    card: int
    read_bytes_per_s: float | None
    sustained_flops_per_s: float | None
    slow: bool  # beside the others
    share_of_solo: float | None = None  # the lower of its two rates, over that of one GPU loaded alone


class AllReduce(Struct, frozen=True, kw_only=True):
    """The slowest rank's fixed cost, and its rate at large sizes. The bus rate is that x 2 (ranks - 1) / ranks."""

    ranks: int
    latency_s: Estimate
    bytes_per_s: Estimate
    bus_bytes_per_s: float


class HealthCheck(Struct, frozen=True):
    """`passed` is None where the check could not be made."""

    name: str
    passed: bool | None
    detail: str


class Health(Struct, frozen=True, kw_only=True):
    verdict: Literal["healthy", "mig", "shared", "throttled", "degraded", "unknown"]
    checks: list[HealthCheck]


class KernelFactors(Struct, frozen=True, kw_only=True):
    """Slopes of the kernel fits as shares of the peaks, and the simple ratios of the whole passes."""

    bandwidth_efficiency: Estimate
    mfu: Estimate
    decode_launch_s: Estimate | None = None  # the fixed cost of a GEMM, split out of bandwidth_efficiency
    prefill_launch_s: Estimate | None = None  # and out of mfu
    kv_efficiency: Estimate | None = None  # decode attention
    attention_mfu: Estimate | None = None  # prefill attention, of the 16-bit peak
    plain_mbu: float | None = None  # the decode step of the smallest batch
    plain_mfu: float | None = None  # the longest prefill
    # On a GPU: the rate of the largest decode attention, net of its fixed cost, over the read ceiling.
    kv_share_of_ceiling: float | None = None

    @property
    def attention_is_slow(self) -> bool:
        """Whether `kv_efficiency` reflects a poor kernel, and not the GPU: engines' kernels reach about 90%."""
        return self.kv_share_of_ceiling is not None and self.kv_share_of_ceiling < 0.8


class DeviceReport(Struct, kw_only=True):
    """The device section of a record. A figure is None where its cases were skipped."""

    name: str
    kind: Literal["cuda", "cpu"]
    gpu: str | None  # the data sheet's id
    memory_bytes: int
    model: str
    dtype: str
    kv_dtype: str
    tp: int
    layers: int
    layers_run: int  # in the whole passes; 0 where there are none
    # What the factors are shares of. Without a data sheet these are the measured ceilings.
    peaks_basis: Literal["published", "declared", "measured"]
    peak_bytes_per_s: float | None
    peak_flops_per_s: float | None
    read_bytes_per_s: Estimate | None = None  # the faster of the read kernel and the copy
    burst_flops_per_s: dict[str, Estimate] = {}  # a large square GEMM, by precision
    sustained_flops_per_s: Estimate | None = None  # the same in `dtype`, on a heated GPU
    compute_bound_batch: float | None = None  # where weight streaming turns compute-bound
    attention_backends: dict[str, str] = {}  # by phase, the kernel of the largest case
    drift: float | None = None  # change in the first case's time by the end of the run
    gemm_drift: float | None = None  # the same for the first GEMM, on a GPU
    fits: list[KernelFit] = []
    passes: list[PassSummary] = []
    cards: list[CardSummary] = []
    all_reduce: AllReduce | None = None
    health: Health | None = None  # None for a CPU
    cases: list[CaseSummary] = []
    skips: list[Skip] = []
