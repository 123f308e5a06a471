"""The result of comparing two sets of records."""

from typing import Literal

from msgspec import Struct

from roofcal.results.frames import Tabular
from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.findings import Notice

Change = Literal["faster", "slower", "same", "inconclusive"]
Verdict = Literal["faster", "slower", "same", "inconclusive", "not comparable"]
GateStatus = Literal["passed", "failed", "inconclusive", "not comparable"]


class Difference(Struct, frozen=True):
    """A condition that differs. One that `blocks` makes the sides not comparable. None is unknown."""

    key: str
    baseline: Scalar | None
    candidate: Scalar | None
    blocks: bool = False


class Figure(Struct, frozen=True, kw_only=True):
    """`ratio` is candidate over baseline, with its 95% interval. `change` is None where it does not decide."""

    case: str
    metric: str
    baseline: float
    candidate: float
    ratio: float
    low: float | None
    high: float | None
    higher_is_better: bool
    change: Change | None


class Check(Struct, frozen=True, kw_only=True):
    """One figure against its limit in `--gate`. `limit` and `worse_by` are shares of the baseline.

    An inconclusive check estimates how many requests, or runs like these, each side would need.
    """

    case: str
    metric: str
    limit: float
    worse_by: float
    status: GateStatus
    requests: int | None
    needed_requests: int | None
    needed_runs: int | None


class Gate(Struct, frozen=True):
    """The command exits with 3 on `failed`, and with 2 on `not comparable`."""

    status: GateStatus
    reason: str
    checks: list[Check]

    @property
    def inconclusive(self) -> list[Check]:
        return [check for check in self.checks if check.status == "inconclusive"]


class Comparison(Tabular, Struct, kw_only=True):
    """The verdict is on the candidate. `valid` is false if a record was invalid or interrupted."""

    _ROWS = "figures"

    baseline: list[str]
    candidate: list[str]
    differences: list[Difference]
    figures: list[Figure]
    verdict: Verdict
    reason: str
    tolerance: float
    valid: bool
    simulated: bool
    warnings: list[Notice]
    gate: Gate | None = None

    def result_text(self, row: Figure) -> str:
        """Give a figure's change and its result in the gate: `slower, gate failed`."""
        checks = self.gate.checks if self.gate else []
        gated = [f"gate {check.status}" for check in checks if (check.case, check.metric) == (row.case, row.metric)]
        return ", ".join(filter(None, [row.change, *gated])) or "not judged"
