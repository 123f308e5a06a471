"""Fitted factors as a record stores them."""

from msgspec import Struct

from roofcal.results.schema.findings import Estimate, exact


class EngineFactors(Struct, frozen=True, kw_only=True):
    """The serving model's parameters. Efficiencies are slopes, left once the fixed costs are split out."""

    bandwidth_efficiency: Estimate
    kv_efficiency: Estimate
    mfu: Estimate
    overlap: Estimate
    layer_overhead_s: Estimate
    sequence_overhead_s: Estimate
    request_overhead_s: Estimate
    prompt_token_overhead_s: Estimate
    allreduce_latency_s: Estimate
    activation_traffic: Estimate = exact(0.0)
    routing_skew: Estimate = exact(0.0)
    layer_launch_s: Estimate = exact(0.0)
    wait_steps: Estimate = exact(0.0)
    # The simple ratios, work / time / peak, that people quote.
    plain_mbu: float | None = None
    plain_mfu: float | None = None
    # Parameter sets drawn from the fit, by name. They carry its correlations into a prediction's interval.
    draws: dict[str, list[float]] = {}


class FittedValue(Struct, frozen=True, kw_only=True):
    """One metric of one row of a fitted table: `ttft_ms`, `tpot_ms` or `output_tok_s`."""

    line: int
    case: str
    metric: str
    predicted: Estimate  # the interval is for a new measurement, so it includes the scatter about the model
    measured: float | None = None
    fitted: bool = False  # whether the fit saw the measurement


class SeriesFit(Struct, frozen=True, kw_only=True):
    """The factors of one series of a fitted table."""

    series: str
    gpu: str
    model: str
    dtype: str
    kv_dtype: str
    tp: int
    engine: str | None
    measured_rows: int
    factors: EngineFactors
    replicas: int = 1
    shape: dict[str, str | int | bool] = {}  # the model's, so that the record stands without its config.json
    # Engine limits that the table gave. `kv_tokens` is fitted where rows ran into it.
    max_batch: int | None = None
    kv_tokens: int | None = None
    chunked_prefill: bool | None = None
    values: list[FittedValue] = []
