"""The answer of `roofcal check`."""

from typing import Literal

from msgspec import Struct

from roofcal.calibration.decide.layouts import LayoutSizes
from roofcal.calibration.decide.translate import Discount
from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.calibration.model.ceiling import Ceiling, Verdict
from roofcal.results.frames import Tabular
from roofcal.results.schema.conditions import total_gpus
from roofcal.results.schema.findings import Notice


class Claim(LayoutSizes, frozen=True):
    """A figure with its conditions. Null is one that it leaves out."""

    tok_s: float
    gpu: str | None
    model: str | None
    dtype: str | None
    kv_dtype: str | None
    tp: int
    replicas: int
    concurrency: float | None
    prompt_tokens: float | None
    output_tokens: float | None
    speculative: float | None
    cached_share: float = 0.0  # of the prompt tokens, a fixed prefix included

    @property
    def gpus(self) -> int:
        return total_gpus(self.sizes)


class Translation(Struct, kw_only=True):
    """An MLPerf result, and what is left of it under the user's conditions. `slo` holds the result's own bounds."""

    scenario: Literal["server", "offline"]
    valid: bool  # a leaderboard figure is taken to be
    req_s: float
    slo: str | None
    discounts: list[Discount] = []
    output_tok_s: float | None = None


class LowEnd(Struct, frozen=True):
    """The lower end of a claimed range. The rest of the answer is about its upper end."""

    tok_s: float
    verdict: Verdict
    reason: str


class CheckOutput(Tabular, Struct, kw_only=True):
    """`ceiling_tok_s` is 0 where the model does not fit, and null without a GPU or a model.

    Where conditions are missing, the ceiling is the highest that any of their values allows, and the implied
    efficiencies are those of that case. `expected_tok_s` is what the factors predict.
    """

    verdict: Verdict
    ceiling_tok_s: float | None = None
    missing: list[str]
    reason: str
    claim: Claim
    low_end: LowEnd | None = None
    ceiling: Ceiling | None = None
    implied_mbu: float | None = None
    implied_mfu: float | None = None
    assumptions: list[str] = []
    explanations: list[str] = []
    expected_tok_s: float | None = None
    expected_range_tok_s: tuple[float, float] | None = None  # 95%, from the built-in factors' error
    expected_speculates: bool = False  # that takes --draft-method: --speculative alone names no draft to time
    factors: FactorsUsed | None = None
    usd_per_mtok: float | None = None
    utilization: float = 1.0
    mlperf: Translation | None = None
    warnings: list[Notice] = []
