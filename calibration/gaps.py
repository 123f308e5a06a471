"""The one rule by which a prediction is held against a measurement."""

from typing import Literal

from roofcal.results.schema.findings import Estimate, Gap


def relative_gap(*, measured: float, predicted: float) -> float:
    return (measured - predicted) / measured


def take_gap(
    stage: Literal["kernel", "engine"],
    case: str,
    metric: str,
    *,
    predicted: Estimate,
    measured: Estimate,
    threshold: float,
) -> Gap:
    """Flag a gap above the threshold. It is conclusive when the two intervals do not meet either."""
    gap = relative_gap(measured=measured.value, predicted=predicted.value)
    flagged = abs(gap) > threshold
    apart = measured.low > predicted.high or measured.high < predicted.low
    return Gap(
        stage=stage,
        case=case,
        metric=metric,
        predicted=predicted.value,
        measured=measured.value,
        gap=gap,
        flagged=flagged,
        conclusive=flagged and apart,
        predicted_low=predicted.low,
        predicted_high=predicted.high,
        measured_low=measured.low,
        measured_high=measured.high,
    )
