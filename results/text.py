"""Formats of numbers and of users' text, shared by the terminal, the report and exports."""

import math
import re

from roofcal.results.schema.findings import Estimate

# Control and bidirectional-override characters, with which a server's text could hide or rewrite what is shown.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def spelled_out(text: str, keep: str = "") -> str:
    """Replace such characters by their escapes, except those to `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else found[0].encode("unicode_escape").decode(), text)


def figure(value: float | None, digits: int = 3) -> str:
    """Format with at least `digits` significant digits and thousands separators, or a dash for no value."""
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


def interval(estimate: Estimate) -> str:
    """Format as `0.712 (0.698 to 0.725)`."""
    value, low, high = map(figure, (estimate.value, estimate.low, estimate.high))
    return value if estimate.low == estimate.high else f"{value} ({low} to {high})"


def gigabytes(size_bytes: float) -> str:
    return f"{figure(size_bytes / 1e9)} GB"


def gibibytes(size_bytes: float) -> str:
    """Format a size of memory, in the unit that nvidia-smi and the engines' logs use. Traffic is in GB."""
    return f"{figure(size_bytes / 2**30)} GiB"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "-"
    return f"${usd:,.0f}" if usd >= 1000 else f"${usd:,.2f}" if usd >= 1 else f"${figure(usd)}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def clock(seconds: float) -> str:
    """Format a time since the start as `4:05` or `13:04:05`."""
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"
