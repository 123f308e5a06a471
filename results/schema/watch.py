"""What watching a server's metrics leaves in a record."""

from msgspec import Struct

from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Estimate

# Goes up when a change would give other figures for the same metrics.
WATCH_METHOD = 1
WINDOWS_FILE = "windows.csv"


class ObservedTraffic(Struct, frozen=True, kw_only=True):
    """The traffic of one replica, as a mean over time and replicas. A figure is None where no request shows it."""

    requests: int  # of all replicas
    req_s: float
    output_tok_s: float
    prompt_tokens: float | None
    prompt_cv: float | None  # standard deviation over mean, from the buckets of the server's histogram
    output_tokens: float | None
    cached_share: float | None  # of prompt tokens
    context_tokens: float | None  # the mean KV length that an output token attends to
    running: float
    waiting: float
    kv_usage: float
    preemptions: int  # of all replicas
    ttft_ms: float | None  # as the server times them
    itl_ms: float | None


class WatchPoint(Struct, frozen=True, kw_only=True):
    """A stretch of the watch, for the report's charts. Rates and requests are those of one replica."""

    at_s: float
    req_s: float
    output_tok_s: float
    running: float
    waiting: float
    step_ms: float | None = None
    predicted_step_ms: float | None = None


class SpeedChange(Struct, frozen=True, kw_only=True):
    """A period in which steps took longer, or less long, than the same work did otherwise."""

    slowdown: Estimate  # 0.3 is 30% longer
    start_s: float  # from the start of the watch
    end_s: float | None  # None if it lasted to the end
    source: str | None  # None for all of them


class WatchReport(Struct, kw_only=True):
    """The watch section of a record. Capacity, rates and costs are those of the whole deployment."""

    started: str  # ISO 8601, UTC
    duration_s: float
    sources: list[str]  # the servers whose metrics were read
    replicas_per_source: float
    replicas: int
    windows: int  # the rows of windows.csv that this report covers
    restarts: int = 0
    missed_scrapes: int = 0
    traffic: ObservedTraffic
    timeline: list[WatchPoint] = []
    # The factors that the traffic determined. No other is a measurement.
    measured: dict[str, Estimate] = {}
    # For predictions: the measured factors, with those of `built_in` resting on the built-in values.
    model: EngineFactors | None = None
    built_in: list[str] = []
    # The time that the same work would take, as a share of the time that it took. Neither needs a fit.
    roofline_share: float | None = None
    typical_share: float | None = None
    step_s: Estimate | None = None  # of decode, at the traffic's mean batch and context
    reference_steps_s: dict[str, Estimate] = {}  # fixed batches and prompts, so that records compare across traffic
    change: SpeedChange | None = None
    capacity_req_s: Estimate | None = None
    capacity_batch: float | None = None  # of one replica
    load_share: float | None = None
    slo: str | None = None
    slo_req_s: float | None = None  # the highest rate that meets it; 0 if none does
    usd_per_mtok: float | None = None  # of output tokens, at the load seen
    capacity_usd_per_mtok: float | None = None
