"""Figures as people read them, the same in the terminal and in the report."""

import math

from roofcal.results.schema.findings import Estimate


def figure(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits and thousands separators, or a dash for no value."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    decimals = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{value:,.{min(max(decimals, 0), 9)}f}"


def percent(share: float | None, signed: bool = False) -> str:
    if share is None or not math.isfinite(share):
        return "-"
    return f"{share:+.1%}" if signed else f"{share:.1%}"


def interval(estimate: Estimate, scale: float = 1.0, decimals: int | None = None) -> str:
    """`0.712 (0.698 to 0.725)`. Fixed `decimals` suit a value that may be next to zero."""
    numbers = (number * scale for number in (estimate.value, estimate.low, estimate.high))
    value, low, high = (figure(number) if decimals is None else f"{number:,.{decimals}f}" for number in numbers)
    return value if estimate.low == estimate.high else f"{value} ({low} to {high})"
