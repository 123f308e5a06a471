"""One series of a table: its rows, its fit, and the prediction for each row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from roofcal.calibration.factors.builtin import builtins
from roofcal.calibration.model.step import central
from roofcal.calibration.specs.deployment import Workload
from roofcal.calibration.specs.facts import FIELDS, Facts
from roofcal.calibration.specs.models import shape_values
from roofcal.calibration.table import fit as fitting
from roofcal.calibration.table.observations import Observation, RowModel, informative, plain_ratios
from roofcal.calibration.table.parameters import NAMES
from roofcal.results.schema.factors import FACTORS, FittedValue, SeriesFit
from roofcal.results.schema.findings import Estimate

# Each measured column, with its value in SI units. The order is that of `observations.METRICS`.
MEASURED = {"ttft_ms": 1e-3, "tpot_ms": 1e-3, "output_tok_s": 1.0}
# More rows than this sharpen nothing, as the model's own error remains, and each costs time.
MOST_FITTED_ROWS = 200


@dataclass(frozen=True)
class TableRow:
    """One row. One that its table marks as not `valid` is predicted and not fitted."""

    line: int
    cells: list[str]
    series: str
    observation: Observation
    valid: bool
    simulated: bool
    other_engine: str | None  # the name in the table, where it is not a known one


@dataclass(frozen=True)
class FittedSeries:
    """`overloaded` and `passed_over` are lines: those above capacity, and those that a long series did not fit on."""

    fit: SeriesFit
    point: dict[str, float]
    overloaded: list[int]
    passed_over: list[int]


def _case(load: Workload) -> str:
    offered = f" {load.rate:.4g}/s" if load.rate else f" x{load.concurrency:g}" if load.concurrency else ""
    return f"{load.load}{offered}, {load.prompt_tokens:,.0f} in, {load.output_tokens:,.0f} out"


def _values(entry: TableRow, predicted: Sequence[Estimate], fitted: bool) -> list[FittedValue]:
    row = entry.observation
    columns = zip(
        MEASURED.items(), predicted, (row.ttft_s, row.tpot_s, row.output_tok_s), informative(row), strict=True
    )
    return [
        FittedValue(
            line=entry.line,
            case=_case(row.workload),
            metric=name,
            predicted=Estimate(*(float(f"{value / unit:.6g}") for value in msgspec.structs.astuple(estimate))),
            measured=measured and float(f"{measured / unit:.12g}"),
            fitted=fitted and used is not None,
        )
        for (name, unit), estimate, measured, used in columns
    ]


def fit_rows(name: str, entries: list[TableRow], seed: int) -> FittedSeries:
    """Fit the measured rows of one series, and predict all of them."""
    usable = [entry for entry in entries if entry.valid and any(informative(entry.observation))]
    chosen = usable[:: math.ceil(len(usable) / MOST_FITTED_ROWS) or 1]
    rows, measured = [entry.observation for entry in entries], [entry.observation for entry in chosen]
    belief = fitting.builtin_belief(measured or rows, builtins())
    if measured:
        belief = fitting.fit_series(measured, belief)
    factors = fitting.engine_factors(belief, measured, seed)
    first, lines = (measured or rows)[0], {entry.line for entry in chosen}
    mbu, mfu = plain_ratios(first, central(factors))
    predictions = fitting.predict_rows(rows, belief) if measured else fitting.predict_unfitted(rows, builtins())
    predictors = RowModel(rows).predictors(belief.centre)
    fitted_kv_tokens = predictors[rows.index(first)].caps.kv_tokens if fitting.shows_cache(belief) else None
    facts = Facts.declared(kv_tokens=fitted_kv_tokens) | Facts.of(first.deployment)
    own_fields = [name for name in FIELDS if name in SeriesFit.__struct_fields__]
    named: dict[str, Any] = {name: facts.shown(name) for name in own_fields}
    cached_share = sum(row.workload.cached_tokens / row.workload.prompt_tokens / len(measured) for row in measured)
    fit = SeriesFit(
        **named,
        series=name,
        measured_rows=len(measured),
        factors=replace(factors, plain_mbu=mbu, plain_mfu=mfu),
        undetermined=[name for name in belief.undetermined if name in FACTORS],
        shape=shape_values(first.deployment.model),
        cached_share=cached_share or None,
        settings={name: fact.shown for name, fact in facts.without(*own_fields).known.items()},
        values=[
            value
            for entry, predicted in zip(entries, predictions, strict=True)
            for value in _values(entry, predicted, entry.line in lines)
        ],
    )
    overloaded = [
        entry.line
        for entry, row, predictor in zip(entries, rows, predictors, strict=True)
        if row.workload.rate and predictor.predict(row.workload).saturated
    ]
    point = dict(zip(NAMES, belief.centre.tolist(), strict=True))
    return FittedSeries(fit, point, overloaded, [entry.line for entry in usable if entry.line not in lines])
