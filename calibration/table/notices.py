"""What a fit of a table should tell its user beside the numbers."""

from collections.abc import Iterable, Sequence

from roofcal.calibration.factors.builtin import extrapolation
from roofcal.calibration.model.memory import fits
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import supports
from roofcal.calibration.table.series import TableRow
from roofcal.results.figures import fit_error
from roofcal.results.schema.factors import SeriesFit
from roofcal.results.schema.findings import DEFAULT_THRESHOLD, Notice

_LISTED = 5
_FEW_ROWS = 3
# An outlier of a fit takes more than a gap in this metric's own noise, and TTFT is far the noisiest.
_MISS = {"ttft_ms": 2 * DEFAULT_THRESHOLD, "tpot_ms": DEFAULT_THRESHOLD, "output_tok_s": DEFAULT_THRESHOLD}


def _some(items: Iterable[object]) -> str:
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(str(item)[:80] for item in distinct[:_LISTED]) + more


def _notices(found: Iterable[tuple[str, str, Sequence[object]]]) -> list[Notice]:
    """One for each kind that has cases. Its message lists them."""
    return [Notice(code, text.format(_some(cases)), code == "above_peak") for code, text, cases in found if cases]


def row_notices(entries: Sequence[TableRow], overloaded: Sequence[int], passed_over: Sequence[int]) -> list[Notice]:
    def too_large(entry: TableRow) -> bool:
        load = entry.observation.workload
        return not fits(entry.observation.deployment, load.prompt_tokens + load.output_tokens)

    def lacks_precision(deployment: Deployment) -> bool:
        return not supports(deployment.gpu, deployment.dtype)

    return _notices(
        [
            (
                "does_not_fit",
                "By our estimate the model and one request do not fit in memory (lines {}). They are predicted as if"
                " they did. Check tp and weight_dtype, or add a kv_tokens column.",
                [entry.line for entry in entries if too_large(entry)],
            ),
            (
                "weight_only",
                "The GPU has no peak for the weights' precision (lines {}), so they are taken to be widened as they"
                " are read. Check weight_dtype.",
                [entry.line for entry in entries if lacks_precision(entry.observation.deployment)],
            ),
            (
                "unknown_engine",
                "These engines are not known, and are taken to schedule as vLLM does: {}. Add max_batch, kv_tokens and"
                " chunked_prefill columns where they differ.",
                [entry.other_engine for entry in entries if entry.other_engine],
            ),
            (
                "saturated",
                "The rate is above the predicted capacity (lines {}), so the queue grows without end. Those rows give"
                " the capacity, and the TTFT at 99% of it.",
                overloaded,
            ),
            (
                "invalid_rows",
                "Rows marked as not valid were predicted and not fitted (lines {}).",
                [entry.line for entry in entries if not entry.valid],
            ),
            (
                "rows_sampled",
                "A long series was fitted on evenly spaced rows, and the rest only predicted (lines {}).",
                passed_over,
            ),
        ]
    )


def _mixed(entries: Sequence[TableRow]) -> bool:
    deployments = (entry.observation.deployment for entry in entries)
    return len({(one.gpu.id, one.model, one.dtype, one.kv_dtype, one.tp, one.engine) for one in deployments}) > 1


def _unseen(entries: Sequence[TableRow]) -> str | None:
    if engine := entries[0].other_engine:
        return f"the published data has no {engine}"
    return extrapolation(entries[0].observation.deployment)


def _above_peak(fit: SeriesFit) -> bool:
    factors = fit.factors
    return any(factor.low > 1 for factor in (factors.bandwidth_efficiency, factors.kv_efficiency, factors.mfu))


def series_notices(series: Sequence[SeriesFit], groups: dict[str, list[TableRow]]) -> list[Notice]:
    values = [value for fit in series for value in fit.values if value.fitted]
    return _notices(
        [
            (
                "above_peak",
                "A factor is above 1, which beats the data sheet (series {}). Check the GPU, the model and both"
                " precisions, and whether prefixes were cached or decoding was speculative.",
                [fit.series for fit in series if _above_peak(fit)],
            ),
            (
                "outliers",
                "The fit misses TPOT or throughput by over 20%, or TTFT by over 40% (lines {}). Such rows count for"
                " little in it. Check them, and whether their series ran with one configuration.",
                sorted(value.line for value in values if (fit_error(value) or 0) > _MISS[value.metric]),
            ),
            (
                "few_rows",
                "One or two measured rows set the level and little else, so most factors are still the built-in ones"
                " (series {}). Add a light load, a heavy one and a long prompt.",
                [fit.series for fit in series if 0 < fit.measured_rows < _FEW_ROWS],
            ),
            (
                "mixed_series",
                "Rows of different deployments share one set of factors, which is an extrapolation between them"
                " (series {}). Name them apart to fit each alone.",
                [name for name, entries in groups.items() if _mixed(entries)],
            ),
            (
                "extrapolation",
                "The built-in factors are an extrapolation for a series with no measurement: {}. Measure a few rows.",
                [why for fit in series if not fit.measured_rows and (why := _unseen(groups[fit.series]))],
            ),
        ]
    )
