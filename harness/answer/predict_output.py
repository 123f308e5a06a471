"""The answer of `roofcal predict`, as its JSON and the Python API give it."""

from typing import Literal

from msgspec import Struct

from roofcal.calibration.decide.speculation_gain import Speculation
from roofcal.calibration.decide.training import Training
from roofcal.calibration.decide.what_if import Regime
from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.calibration.model.memory import Memory
from roofcal.calibration.model.scenario import Bound
from roofcal.harness.answer.question import Setup
from roofcal.results.frames import Tabular
from roofcal.results.schema.findings import Notice


class Interval(Struct, frozen=True):
    """95% of the calibration's draws or, with no calibration, of published measurements about the model.

    `high` is null where the server may be saturated.
    """

    low: float
    high: float | None


class PredictedRow(Struct, frozen=True, kw_only=True):
    """Means at one load, summed over replicas. Above capacity, a rate has no `ttft_ms` and no `in_flight`."""

    rate: float | None
    concurrency: float
    req_s: float
    output_tok_s: float
    user_tok_s: float
    ttft_ms: float | None
    tpot_ms: float
    prefill_share: float
    in_flight: float | None
    usd_per_mtok: float | None
    bound: Bound
    saturated: bool
    speculation_speedup: float | None = None  # TPOT without speculation, over `tpot_ms`
    intervals: dict[str, Interval] = {}


class SingleStream(Struct, frozen=True, kw_only=True):
    """One request on an idle server."""

    tok_s: float
    ttft_ms: float
    prefill_tok_s: float


class WhatIf(Struct, frozen=True, kw_only=True):
    """The figures after one change. `output_tok_s` is at the answer's `focus_concurrency`.

    A factor's `value` is null: it is 10% better. The speeds are null where the model does not fit.
    """

    change: str
    value: str | None
    extrapolation: str | None = None
    max_batch: int
    stream_tok_s: float | None = None
    ttft_ms: float | None = None
    output_tok_s: float | None = None
    peak_tok_s: float | None = None


class Parameters(Struct, frozen=True):
    """`total` includes a vision tower. `active` is what one token uses, with both vocabulary tables."""

    total: int
    active: int


class PredictOutput(Tabular, Struct, kw_only=True):
    """`max_batch` and `memory` are of one replica. With `--training`, only `fits` and `training` hold figures."""

    _ROWS = "rows"

    fits: bool
    max_batch: int = 0
    rows: list[PredictedRow] = []
    deployment: Setup
    factors: FactorsUsed
    parameters: Parameters | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_share: float = 0.0  # of the prompt tokens, a fixed prefix included
    prefix_tokens: int = 0
    speculation: Speculation | None = None
    memory: Memory | None = None
    kv_bytes_per_token: float | None = None
    kv_tokens: int | None = None
    max_batch_by: Literal["memory", "engine"] | None = None
    single_stream: SingleStream | None = None
    peak_tok_s: float | None = None
    pool_req_s: tuple[float, float] | None = None  # the capacities of separate pools: prefill, then decode
    prefill_misfit: bool = False  # a prefill worker does not fit, and `memory` and `kv_tokens` are its own
    regimes: list[Regime] = []
    focus_concurrency: int | None = None
    focus_tok_s: float | None = None
    matters_most: str | None = None
    what_if: list[WhatIf] = []
    usd_per_hour: float | None = None
    utilization: float = 1.0
    training: Training | None = None
    warnings: list[Notice] = []
