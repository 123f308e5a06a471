"""The answer of `roofcal plan`."""

from msgspec import Struct

from roofcal.calibration.decide.planning import Cause
from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.harness.answer.question import Setup
from roofcal.results.frames import Tabular
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.runs import BoundResult, Latency


class Price(Struct, frozen=True):
    """USD a GPU-hour. `sample_of` is the month in which a sample price was noted, and null for the user's own."""

    usd: float
    sample_of: str | None


class PlannedFleet(Struct, frozen=True, kw_only=True):
    """A fleet that met the objectives in simulation. `load` is the share of its capacity that the mean rate takes."""

    deployment: Setup
    gpus: int  # rented, which whole nodes can make more than TP x replicas
    usd_per_hour: float
    usd_per_mtok: float
    load: float
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    bounds: list[BoundResult]
    simulated_requests: int
    cached_share: float = 0.0  # of the prompt tokens, in the simulation
    factors: FactorsUsed


class RuledOut(Struct, frozen=True, kw_only=True):
    gpu: str
    dtype: str
    tp: int
    cause: Cause
    reason: str
    usd_per_hour: float | None = None  # where cost is the cause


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
    verify_command: str | None = None
    warnings: list[Notice] = []
