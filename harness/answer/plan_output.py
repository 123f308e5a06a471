"""The answer of `roofcal plan`."""

from typing import Literal

from msgspec import Struct

from roofcal.calibration.decide.planning import Cause
from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.harness.answer.question import Setup
from roofcal.results.frames import Tabular
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.runs import BoundResult, Latency

Quantized = Literal["weights", "kv_cache"]


class Price(Struct, frozen=True):
    """USD a GPU-hour. `sample_of` is the month in which a sample price was noted, and null for the user's own."""

    usd: float
    sample_of: str | None


class PlannedFleet(Struct, frozen=True, kw_only=True):
    """A fleet that met the objectives in simulation. `load` is the share of its capacity that the mean rate takes."""

    deployment: Setup
    gpus: int  # rented, which whole nodes can make more than it uses
    usd_per_hour: float
    # 95%: the bill of the fleet that the load would need, if capacity were off by the built-in factors' error.
    usd_per_hour_range: tuple[float, float] | None = None
    usd_per_mtok: float
    load: float
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    bounds: list[BoundResult]
    simulated_requests: int
    cached_share: float = 0.0  # of the prompt tokens, in the simulation
    factors: FactorsUsed
    quantized: list[Quantized] = []  # narrower than in the checkpoint, which can cost accuracy


class RuledOut(Struct, frozen=True, kw_only=True):
    gpu: str
    dtype: str
    tp: int
    cause: Cause
    reason: str
    usd_per_hour: float | None = None  # where cost is the cause
    kv_dtype: str
    ep: int = 1
    attention_dp: int = 1
    pp: int = 1


class PoolsVerdict(Struct, frozen=True, kw_only=True):
    """Whether separate prefill and decode pools cost less than the first of `plans`. Null: the search did not finish.

    Where they pay, `plan` is the cheapest, in simulation. Otherwise `from_usd_per_hour` is the least that any might
    cost, and null if none meets the objectives.
    """

    pays: bool | None
    plan: PlannedFleet | None = None
    from_usd_per_hour: float | None = None


class DayPeriod(Struct, frozen=True):
    start_hour: float
    hours: float
    rate: float
    gpus: int  # of the autoscaled fleet


class DayBill(Struct, frozen=True, kw_only=True):
    gpu_hours: float
    usd_per_day: float
    usd_per_mtok: float


class DailyCost(Struct, frozen=True, kw_only=True):
    """A day in the winner's layout. The autoscaled fleet is resized at no cost, and never to nothing."""

    fixed: DayBill
    autoscaled: DayBill
    periods: list[DayPeriod]
    all_simulated: bool  # if not, some periods were sized in proportion to a busier one


class ApiComparison(Struct, frozen=True, kw_only=True):
    """The API's bill at the plan's utilisation. Renting the winner is cheaper above `break_even_utilization`."""

    usd_per_mtok: float  # for a million output tokens with their prompts
    usd_per_hour: float
    break_even_utilization: float


class PlanOutput(Tabular, Struct, kw_only=True):
    """`plans` ranks the best of each GPU and precision, and is empty where none will do. Lengths are means."""

    _ROWS = "plans"

    plans: list[PlannedFleet]
    ruled_out: list[RuledOut]
    model: str
    engine: str | None
    rate: float
    prompt_tokens: float
    output_tokens: float
    slo: str | None
    max_load: float
    node_gpus: int
    utilization: float
    routing: str = "round-robin"
    draft_method: str | None = None
    acceptance_length: float | None = None
    prices: dict[str, Price]
    factors: FactorsUsed
    api: ApiComparison | None = None
    pools: PoolsVerdict | None = None  # null where pools were ruled out, or are all that `plans` has
    daily: DailyCost | None = None
    left_out: list[str] = []  # of the search
    serve_command: str | None = None  # starts one replica of the first of `plans`, or one of its decode workers
    prefill_serve_command: str | None = None
    serve_notes: list[str] = []
    verify_command: str | None = None
    warnings: list[Notice] = []
