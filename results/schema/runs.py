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


class RequestCounts(Struct, frozen=True, omit_defaults=True):
    """The whole run, warm-up included. The rest of `scheduled` was cut short or never sent, as the run ended early."""

    scheduled: int
    ok: int
    failed: int
    failures_known: bool = True  # False for an import whose file does not count them. `failed` is then 0.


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
    verifications: float | None = None  # one for each sequence in each speculative step
    accepted_tokens: float | None = None  # of the drafts
    generated_tokens: float | None = None  # read only where the server does not count those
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
    acceptance_length: float | None = None  # tokens gained in a speculative step, the bonus token included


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
    time_scale: float | None = None  # the speed of a trace at `rate`


Stop = Literal["interrupted", "overload", "failures", "objective", "deadline", "silence"]


class Ramp(Struct, frozen=True):
    """An arrival rate that holds until `start_s`, and then changes linearly until `end_s`."""

    from_rate: float
    to_rate: float
    start_s: float
    end_s: float

    @property
    def arrivals(self) -> float:
        return self.from_rate * self.start_s + (self.from_rate + self.to_rate) / 2 * (self.end_s - self.start_s)

    def rate_at(self, at_s: float) -> float:
        return self.from_rate + (self.to_rate - self.from_rate) * (at_s - self.start_s) / (self.end_s - self.start_s)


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
    mean_turns: float | None = None  # with sessions, whose arrivals `rate` then counts
    ramp: Ramp | None = None  # `rate` is then its mean


class RequestGroup(Struct, frozen=True, kw_only=True):
    """Some of a run's requests after the warm-up. Latencies are those of the ok ones; the rest were not finished."""

    requests: int
    ok: int
    failed: int
    mean_prompt_tokens: float | None
    cached_share: float | None
    slo_share: float | None  # of the requests, those within every bound
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    e2e_ms: Latency | None


class TurnGroup(RequestGroup, frozen=True, kw_only=True):
    """The requests of one turn, counted from 1, or of a range of later turns."""

    turn: int
    last_turn: int


class Stage(RequestGroup, frozen=True, kw_only=True):
    """The requests that fell due in one stretch of a ramp. `rate` was offered in it, and `req_s` completed."""

    start_s: float
    end_s: float
    rate: float
    req_s: float
    output_tok_s: float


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
    cached_share: float | None = None  # of prompt tokens: by the replies' usage, or else by the server's metrics
    input_tok_s: float | None = None
    usd_per_request: float | None = None
    sessions: int | None = None  # begun
    turns: list[TurnGroup] = []
    stages: list[Stage] = []
    errors: list[ErrorCount] = []
    window: Window | None = None
    in_flight: InFlight | None = None
    slo: SloResult | None = None
    client: ClientLoad | None = None
    server: ServerLoad | None = None
    timeline: list[Moment] = []
    setup: RunSetup | None = None

    @property
    def offered_req_s(self) -> float | None:
        """The offered rate with every turn counted. With sessions, `rate` counts only their arrivals."""
        return self.rate and self.rate * ((self.setup and self.setup.mean_turns) or 1)
