"""Phrases that the views of `predict`, `plan` and `check` share."""

from collections.abc import Iterable

from roofcal.harness.answer.factor_source import FactorsUsed
from roofcal.harness.terminal import say
from roofcal.results.text import figure

_LABELS = {"bandwidth_efficiency": "bandwidth efficiency", "mfu": "MFU"}


def gigabytes(size_bytes: float) -> str:
    return f"{figure(size_bytes / 1e9)} GB"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "-"
    return f"${usd:,.0f}" if usd >= 1000 else f"${usd:,.2f}" if usd >= 1 else f"${figure(usd)}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def cards(gpu: str, tp: int, replicas: int) -> str:
    layout = [f"TP {tp}"] * (tp > 1) + [f"{replicas:,} replicas"] * (replicas > 1)
    return f"{tp * replicas:,} x {gpu}" + (f" ({', '.join(layout)})" if layout else "")


def engine_name(engine: str | None) -> str:
    return engine or "vllm (assumed)"


def facts(lines: Iterable[tuple[str, str]]) -> None:
    """Labelled lines. They are not a table, so that a narrow terminal wraps them and a copy keeps them whole."""
    pairs = list(lines)
    width = max(len(label) for label, _ in pairs)
    for label, text in pairs:
        say(f"{label:<{width}}  {text}")


def source_name(used: FactorsUsed) -> str:
    record = f"record {used.record}{' (simulated)' if used.simulated else ''}"
    return {
        "builtin": "built-in factors",
        "default": "default factors" if len(used.given) < len(used.values) else "your factors",
        "engine": f"the server's factors in {record}",
        "kernel": f"the kernel factors in {record}" + ("" if used.first_order else " and built-in fixed costs"),
        "fit": f"series {used.series} of {record}",
    }[used.source]


def show_factors(used: FactorsUsed, verb: str = "Predicted") -> None:
    mixed = used.source != "default" or len(used.given) < len(used.values)
    values = ", ".join(
        f"{label} {used.values[name]:.3g}{' (given)' if mixed and name in used.given else ''}"
        for name, label in _LABELS.items()
        if name in used.values
    )
    say(f"{verb}{' to first order' if used.first_order else ''} with {source_name(used)}: {values}.")
    if used.extrapolation:
        say(f"An extrapolation: {used.extrapolation.rstrip('.')}.", "yellow")
