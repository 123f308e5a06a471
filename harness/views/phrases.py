"""Phrases that the views of `predict`, `plan` and `check` share."""

from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.harness.answer.question import source_name
from roofcal.harness.terminal import say
from roofcal.results.labels import factor_of


def engine_name(engine: str | None) -> str:
    return engine or "vllm (assumed)"


def show_factors(used: FactorsUsed, verb: str = "Predicted") -> None:
    mixed = used.source != "default" or len(used.given) < len(used.values)
    values = ", ".join(
        f"{factor_of(name).label} {used.values[name]:.3g}{' (given)' if mixed and name in used.given else ''}"
        for name in ("bandwidth_efficiency", "mfu")
        if name in used.values
    )
    say(f"{verb}{' to first order' if used.first_order else ''} with {source_name(used)}: {values}.")
    if error := used.error:
        ranges = {"throughput": error.output_tok_s, "TPOT": error.tpot, "TTFT": error.ttft}
        times = ", ".join(f"{name} {it.low:.2g}-{it.high:.2g}x" for name, it in ranges.items())
        say(f"Uncalibrated. In 95% of published runs, measured / predicted is: {times}.")
    if used.extrapolation:
        say(f"An extrapolation: {used.extrapolation.rstrip('.')}.", "yellow")
