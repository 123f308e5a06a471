"""The result of comparing two sets of records."""

from typing import Literal

from msgspec import Struct

from roofcal.results.frames import Tabular
from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.findings import Notice

Change = Literal["faster", "slower", "same", "inconclusive"]
Verdict = Literal["faster", "slower", "same", "inconclusive", "not comparable"]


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
