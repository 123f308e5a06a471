"""Figures derived from a record for display. The terminal and the report both take them from here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import median

from roofcal.results.labels import condition_value, factor_of, load_label, metric_label
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.factors import FACTORS, EngineFactors, FittedValue, SeriesFit, features
from roofcal.results.schema.findings import Estimate, Notice
from roofcal.results.schema.record import Record, Rung
from roofcal.results.schema.runs import Run
from roofcal.results.text import figure, percent

FIT_METRICS = ("ttft_ms", "tpot_ms", "output_tok_s")
UNDETERMINED = "not determined by the rows"
_SCALES = {"": 1, "ms": 1e3, "µs": 1e6}
_NEGLIGIBLE = 0.005  # in the unit shown: a fit that ends on its bound of zero leaves a residue


@dataclass(frozen=True)
class Shown:
    """One figure as text. `note` gives its interval or its basis."""

    label: str
    value: str
    unit: str = ""
    note: str = ""

    @property
    def quantity(self) -> str:
        return f"{self.value} {self.unit}".strip()


def shown_factor(name: str, estimate: Estimate | float) -> Shown:
    """Format a factor in its unit, with its 95% interval as the note."""
    factor = factor_of(name)
    if not isinstance(estimate, Estimate):
        return Shown(factor.label, percent(estimate))
    numbers = (number * _SCALES[factor.unit] for number in (estimate.value, estimate.low, estimate.high))
    value, low, high = (figure(0 if factor.unit and abs(number) < _NEGLIGIBLE else number) for number in numbers)
    return Shown(factor.label, value, factor.unit, f"{low} to {high}" * (low != high))


def _shown_factors(values: dict[str, Estimate | float | None]) -> dict[str, Shown]:
    return {name: shown_factor(name, value) for name, value in values.items() if value is not None}


def kernel_factors(record: Record) -> dict[str, Shown]:
    factors = record.factors.kernel
    return _shown_factors({name: getattr(factors, name) for name in factors.__struct_fields__} if factors else {})


def series_factors(fit: SeriesFit) -> dict[str, Shown]:
    """List the factors that apply to one series of a fitted table, and mark those that its rows did not determine."""
    draft, ranks = fit.settings.get("draft_method"), fit.settings.get("attention_dp", 1)
    present = features(tp=fit.tp, experts=fit.shape.get("experts"), draft=draft, attention_dp=ranks)
    names = [name for name, factor in FACTORS.items() if factor.usual and factor.applies(present)]
    shown = _shown_factors({name: getattr(fit.factors, name) for name in (*names, "plain_mbu", "plain_mfu")})
    for name in shown.keys() & fit.undetermined:
        shown[name] = replace(shown[name], note=f"{shown[name].note}; {UNDETERMINED}")
    return shown


def server_factors(record: Record) -> dict[str, Shown]:
    """List the factors that a server's probes measured. One that the fit held constant has no interval."""
    factors, layers, tp = record.factors.engine, condition_value(record, "model.layers"), condition_value(record, "tp")
    if factors is None:
        return {}
    values: dict[str, Estimate | float | None] = {}
    for name, factor in FACTORS.items():
        estimate = getattr(factors, name)
        if name == "layer_overhead_s" and isinstance(layers, int):
            values["step_overhead_s"] = _step_overhead_s(factors, layers, 0 if tp in (None, 1) else 2)
        elif factor.kind == "efficiency" or (estimate.low != estimate.high and name != "allreduce_latency_s"):
            values[name] = estimate
    return _shown_factors(values | {"plain_mbu": factors.plain_mbu, "plain_mfu": factors.plain_mfu})


def _step_overhead_s(factors: EngineFactors, layers: int, allreduces: int) -> Estimate:
    """Sum each layer's overhead and all-reduce latency, which probes at one TP size cannot tell apart."""
    layer_s, allreduce_s = factors.layer_overhead_s.value, factors.allreduce_latency_s.value
    layer_draws = factors.draws.get("layer_overhead_s", [])
    allreduce_draws = factors.draws.get("allreduce_latency_s", [allreduce_s] * len(layer_draws))
    pairs = zip(layer_draws or [layer_s] * len(allreduce_draws), allreduce_draws, strict=False)
    return spanning(layers * (layer_s + allreduces * allreduce_s), [layers * (a + allreduces * b) for a, b in pairs])


def fit_error(value: FittedValue) -> float | None:
    """Return the size of a prediction's relative error, or None if the row has no measurement."""
    return abs(value.predicted.value / value.measured - 1) if value.measured else None


def fit_errors(fits: Iterable[SeriesFit], metric: str) -> list[float]:
    """List the errors in one metric, over the measurements that the fit saw."""
    return [fit_error(one) or 0.0 for fit in fits for one in fit.values if one.fitted and one.metric == metric]


def median_fit_error(fits: Iterable[SeriesFit], metric: str) -> float | None:
    return median(errors) if (errors := fit_errors(fits, metric)) else None


def fit_figures(record: Record) -> Iterator[Shown]:
    for metric in FIT_METRICS:
        if errors := fit_errors(record.fits, metric):
            within = sum(error <= record.threshold for error in errors)
            note = f"{within:,} of {len(errors):,} rows within {record.threshold:.0%}"
            yield Shown(f"{metric_label(metric)}, median error", percent(median(errors)), "", note)


def valid_runs(record: Record) -> list[Run]:
    return [run for run in record.runs if run.valid and run.output_tok_s]


def best_run(record: Record, runs: list[Run]) -> Run:
    """Pick the highest throughput, within the SLO if any run met it. In a search, the last trial at the rate found."""
    if found := [run for run in runs if record.max_rate and run.rate == record.max_rate.rate]:
        return found[-1]  # a higher rate may have passed its short trial, and failed the long one
    return max(runs, key=lambda run: (bool(run.slo and run.slo.met), run.output_tok_s or 0))


def shares_of_peak(levels: list[Rung]) -> list[float]:
    """Divide each level of the throughput breakdown by the first, which is the hardware's peak."""
    return [level.output_tok_s / (levels[0].output_tok_s or 1) for level in levels]


def run_warnings(record: Record) -> list[tuple[str, Notice]]:
    """List each warning of the runs once, with the loads that it concerns unless it concerns them all.

    A calibration reports on its runs in its own warnings. A search's other trials are short or overloaded by design.
    """
    by_design = ("too_few_requests", "stopped_early", "short_run", "saturated", "unsteady")
    loads: dict[Notice, list[str]] = {}
    for run in record.runs if record.kind != "calibrate" else ():
        other_trial = record.max_rate and run.rate != record.max_rate.rate
        for notice in run.warnings:
            if notice.invalidates or not (other_trial and notice.code in by_design):
                loads.setdefault(notice, []).append(load_label(run))
    return [(", ".join(where) * (len(where) < len(record.runs)), notice) for notice, where in loads.items()]


def scaled_fp8_ratios(report: DeviceReport, op: str) -> dict[int, float]:
    """By rows, the time of a row-wise or block fp8 GEMM over that of the same GEMM with per-tensor scales."""
    plain = {
        (s.case.name, s.case.batch, s.case.pace): s.time_s.value
        for s in report.cases
        if s.case.suite in ("decode_gemm", "prefill_gemm")
    }
    return {
        s.case.batch: s.time_s.value / plain[key]
        for s in report.cases
        if (s.case.suite, s.case.op) == ("scaled_gemm", op)
        and (key := (s.case.name, s.case.batch, s.case.pace)) in plain
    }
