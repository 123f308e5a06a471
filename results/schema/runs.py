"""The summary of one load run."""

from typing import Literal

from msgspec import Struct

from roofcal.results.frames import Brief
from roofcal.results.schema.findings import Notice


class Latency(Struct, frozen=True):
    """Milliseconds. An imported result may lack some."""

    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None


class RequestCounts(Struct, frozen=True):
    """The whole run, warm-up included. The rest of `scheduled` was cut short or never sent, as the run ended early."""

    scheduled: int
    ok: int
    failed: int | None  # None only in an import, where the file does not count failures


class ErrorCount(Struct, frozen=True):
    kind: str
    count: int
    message: str  # the first of its kind


class Window(Struct, frozen=True):
    """Where throughput was taken. A run too short to have a steady part is taken whole."""

    start_s: float
    end_s: float
    steady: bool


class InFlight(Struct, frozen=True):
    """Open requests: counted over the window, at their peak, and as Little's law gives them."""

    mean: float
    max: int
    littles_law: float | None


# What timed the chunks: the kernel when their bytes arrived, or the client's process when it read them.
Clock = Literal["kernel", "process", "mixed"]


class ClientLoad(Struct, frozen=True, kw_only=True):
    """The client's own state. In a pause it was due to run and got no CPU; when busy, it ran and fell behind."""

    cpu_s: float
    pauses: int
    paused_s: float
    longest_pause_ms: float
    busy_s: float
    clock: Clock = "process"
    clock_steps: int = 0  # of the wall clock
    shared_chunks: int | None = None  # read together with the next chunk of their stream, and given its time


class ServerSample(Struct, kw_only=True, omit_defaults=True):
    """One reading of a server's metrics, under names common to all engines. From `preemptions` on, they only grow."""

    at_s: float = 0.0
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    preemptions: float | None = None
    cache_hits: float | None = None
    cache_queries: float | None = None
    draft_tokens: float | None = None
    ttft_sum_s: float | None = None
    ttft_count: float | None = None
    queue_sum_s: float | None = None
    queue_count: float | None = None
    prefill_sum_s: float | None = None
    prefill_count: float | None = None


class ServerLoad(Struct, frozen=True, kw_only=True):
    """The server's metrics over a run. Counts are the growth from its start to its end."""

    running_mean: float | None
    running_max: float | None
    waiting_mean: float | None
    waiting_max: float | None
    kv_usage_max: float | None
    preemptions: float | None
    cache_hit_share: float | None
    draft_tokens: float | None
    # Means by the server's own clock.
    ttft_ms: float | None
    queue_ms: float | None
    prefill_ms: float | None


class Moment(Struct, frozen=True, kw_only=True):
    """One slice of the timeline, around `at_s`. TTFT is the mean of the requests that fell due in it."""

    at_s: float
    in_flight: float
    output_tok_s: float
    ttft_ms: float | None
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None


class BoundResult(Struct, frozen=True, kw_only=True):
    """One bound of an objective. `needed` samples would prove a percentile, at 99% confidence, with these misses."""

    metric: str
    statistic: str
    limit_ms: float
    value_ms: float | None
    met: bool
    samples: int
    misses: int
    needed: int | None


class SloResult(Struct, frozen=True):
    """`proven` is false when the bounds were met, but by too few requests to claim their percentiles."""

    met: bool
    proven: bool
    bounds: list[BoundResult]


# "server_died" leaves no rate: the trials before it may already have met a failing server.
SearchLimit = Literal["server", "client", "range", "server_died", "unmeasurable"]


class MaxRate(Struct, frozen=True, kw_only=True):
    """The highest rate found to meet an objective, or None, and the lowest found not to."""

    rate: float | None
    failing_rate: float | None
    proven: bool  # by enough requests to claim its percentiles
    limited_by: SearchLimit


Stop = Literal["interrupted", "overload", "failures", "objective", "deadline", "silence"]


class RunSetup(Struct, frozen=True, kw_only=True):
    """All that a summary needs beside the samples."""

    name: str = ""  # the stem of the run's files in its record
    rate: float | None = None
    concurrency: int | None = None
    arrivals: str | None = None  # poisson, constant, gamma or trace
    scheduled: int | None = None
    warmup_s: float = 0.0
    slo: str | None = None
    usd_per_hour: float | None = None
    workers: int = 1
    lockstep: bool = False  # requests went in queries of `concurrency`
    cache_intended: bool = False  # prompts share prefixes by design
    fixed_outputs: bool = True  # replies were to run to their full length
    fixed_prompts: bool = True  # prompts were made to a length
    stopped: Stop | None = None


class Run(Brief, Struct, kw_only=True):
    """Token counts are totals over the ok requests after the warm-up."""

    rate: float | None
    concurrency: int | None
    valid: bool
    warnings: list[Notice]
    requests: RequestCounts
    prompt_tokens: int
    output_tokens: int
    req_s: float | None
    goodput_req_s: float | None
    output_tok_s: float | None
    usd_per_mtok: float | None
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    itl_ms: Latency | None
    e2e_ms: Latency | None
    send_lag_ms: Latency | None
    chunk_gap_ms: Latency | None = None
    query_ms: Latency | None = None  # multi-stream: until a query's last token
    withheld: list[str] = []  # latencies, such as tpot, that are null because the streams cannot support them
    saturated: bool = False
    measured_requests: int | None = None  # ok, and after the warm-up
    cached_tokens: int | None = None
    errors: list[ErrorCount] = []
    window: Window | None = None
    in_flight: InFlight | None = None
    slo: SloResult | None = None
    client: ClientLoad | None = None
    server: ServerLoad | None = None
    timeline: list[Moment] = []
    setup: RunSetup | None = None
