"""What a run concludes: estimates, gaps with their causes, and warnings."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

DEFAULT_THRESHOLD = 0.2


class Estimate(Struct, frozen=True):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def widened(self, error: float) -> "Estimate":
        """Add an independent error, given as the half-width of its own interval in log."""
        down, up = (math.hypot(math.log(end / self.value), error) for end in (self.low, self.high))
        return Estimate(self.value, self.value / math.exp(down), self.value * math.exp(up))


class Notice(Struct, frozen=True):
    """A warning: what was seen, the likely cause and the remedy. `codes.py` lists the codes."""

    code: str
    message: str
    invalidates: bool = False  # makes the run invalid


class Cause(Struct, frozen=True):
    """One explanation of a gap. `share` is the fraction of the gap that it accounts for, where that is computable."""

    code: str
    message: str
    share: float | None = None


class Gap(Struct, frozen=True, kw_only=True):
    """A prediction against a measurement that the fit did not see. The metric's name carries the unit."""

    stage: Literal["kernel", "engine"]
    case: str
    metric: str
    predicted: float
    measured: float
    gap: float  # (measured - predicted) / measured
    flagged: bool
    conclusive: bool
    causes: list[Cause] = []
    predicted_low: float
    predicted_high: float
    measured_low: float
    measured_high: float


class SettingAdvice(Struct, frozen=True, kw_only=True):
    """A change to one of the engine's own flags, and its predicted gain in a metric. A gain of 0.5 is +50%.

    The gain is that of this change alone. `metric` is capacity_req_s, or slo_req_s: the highest rate within the SLO.
    """

    setting: str
    current: str | int | float | bool | None
    proposed: str | int | float | bool
    metric: str
    gain: Estimate
    flags: str = ""  # the change, as it is typed on the engine's command line
    caveat: Literal["accuracy", "assumption"] | None = None  # it alters the model's outputs, or rests on a guess
    note: str = ""


def exact(value: float) -> Estimate:
    """A value that was given rather than estimated."""
    return Estimate(value, value, value)


def is_valid(warnings: Iterable[Notice]) -> bool:
    return not any(warning.invalidates for warning in warnings)
