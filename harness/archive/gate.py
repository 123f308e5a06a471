"""`--gate` and `--strict`: from a load test or a comparison to an exit status."""

from collections.abc import Iterator

from roofcal.results.compare.measures import is_sound
from roofcal.results.errors import GateError, InputError
from roofcal.results.labels import load_label
from roofcal.results.schema.comparison import Comparison
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run
from roofcal.results.text import figure

_SEARCH_FAILURES = {"client": "the client limited the search", "unmeasurable": "the SLO could not be measured"}


def enforce_objectives(record: Record) -> None:
    """Raise GateError if a load test was invalid or missed an objective."""
    if record.max_rate:
        failures = [] if is_sound(record) else [_SEARCH_FAILURES.get(record.max_rate.limited_by, "no rate met the SLO")]
    else:
        failures = [f"{load_label(run)}: {failure}" for run in record.runs for failure in _failures(run)]
        failures += [w.message.rstrip(".") for w in record.warnings if w.invalidates]
    if failures:
        raise GateError(f"gate failed. {'; '.join(failures)}.", record)


def _failures(run: Run) -> Iterator[str]:
    if not run.valid:
        yield f"invalid run ({', '.join(w.code for w in run.warnings if w.invalidates)})"
    missed = [bound for bound in run.slo.bounds if not bound.met] if run.slo else []
    for bound in missed:
        name, limit = f"{bound.metric}.{bound.statistic}", f"{bound.limit_ms:g} ms"
        if bound.value_ms is None:
            yield f"{name} could not be measured"
        elif bound.value_ms > bound.limit_ms:
            yield f"{name} is {figure(bound.value_ms)} ms, over its limit of {limit}"
        else:
            yield f"{name} missed {limit} in {bound.misses:,} of {bound.samples:,} samples, counting failed requests"
    if run.slo and not run.slo.met and not missed:
        yield "the run stopped early, so its SLO was missed"


def gate_passed_text(record: Record) -> str:
    """Say what a passed gate shows, and how many samples it would take to prove an objective that it does not."""
    if not any(run.slo for run in record.runs):
        return "gate passed: the runs are valid. No objective was set with --slo."
    unproven = [
        f"{bound.metric}.{bound.statistic} at {load_label(run)} has {bound.samples:,} samples, and needs {needed:,}"
        for run in ([] if record.max_rate else record.runs)
        for bound in (run.slo.bounds if run.slo else ())
        if (needed := bound.needed or 0) > bound.samples
    ]
    return "gate passed." + f" Too few samples to prove it: {'; '.join(unproven)}." * bool(unproven)


def enforce_comparison(comparison: Comparison, strict: bool) -> None:
    """Raise if the gate failed or, under `strict`, any figure is slower. What could not be compared never passes."""
    if comparison.gate and comparison.gate.status == "failed":
        raise GateError(f"gate failed. {comparison.gate.reason}", comparison)
    if comparison.gate and comparison.gate.status == "not comparable":
        raise InputError(f"the gate could not compare. {comparison.gate.reason}")
    if strict and comparison.verdict == "slower":
        raise GateError("the candidate is slower than the baseline.", comparison)
    if strict and not comparison.valid:
        raise GateError("a record is invalid or interrupted. Run it again.", comparison)
    if strict and comparison.verdict == "not comparable":
        raise InputError(f"not comparable. {comparison.reason}")
