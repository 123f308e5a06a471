"""Phrases about the answers of `predict`, `plan` and `check`, shared by the terminal and the HTML page."""

from collections.abc import Iterator

from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.results.labels import factor_of

HOURS_A_MONTH = 730


def engine_name(engine: str | None) -> str:
    return engine or "vllm (assumed)"


def source_name(used: FactorsUsed) -> str:
    record = f"record {used.record}{' (simulated)' if used.simulated else ''}"
    return {
        "builtin": "built-in factors",
        "default": "default factors" if len(used.given) < len(used.values) else "your factors",
        "engine": f"the server's factors in {record}",
        "kernel": f"the kernel factors in {record}" + ("" if used.first_order else " and built-in overheads"),
        "fit": f"series {used.series} of {record}",
    }[used.source]


def factor_notes(used: FactorsUsed) -> Iterator[str]:
    """Say which factors a prediction used, how far off they may be, and whether it is an extrapolation."""
    mixed = used.source != "default" or len(used.given) < len(used.values)
    values = ", ".join(
        f"{factor_of(name).label} {used.values[name]:.3g}{' (given)' if mixed and name in used.given else ''}"
        for name in ("bandwidth_efficiency", "mfu")
        if name in used.values
    )
    yield f"Predicted{' to first order' if used.first_order else ''} with {source_name(used)}: {values}."
    if error := used.error:
        ranges = {"throughput": error.output_tok_s, "TPOT": error.tpot, "TTFT": error.ttft}
        times = ", ".join(f"{name} {it.low:.2g}-{it.high:.2g}x" for name, it in ranges.items())
        yield f"Uncalibrated. In 95% of published runs, measured / predicted is: {times}."
    if used.extrapolation:
        yield f"An extrapolation: {used.extrapolation.rstrip('.')}."
