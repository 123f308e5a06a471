"""`roofcal fit`: fit each series of a table, predict every row, and keep the lot as a record."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.model.step import central
from roofcal.calibration.specs.facts import FIELDS, SETTINGS, Facts
from roofcal.calibration.specs.models import shape_conditions
from roofcal.calibration.table.notices import row_notices, series_notices
from roofcal.calibration.table.observations import Observation, RowModel
from roofcal.calibration.table.parameters import NAMES, factors_at
from roofcal.calibration.table.series import MEASURED, TableRow, fit_rows
from roofcal.harness.answer.fit_table import Measurements, Subjects, read_measurements, with_predictions
from roofcal.harness.flags.answer import FitOptions
from roofcal.harness.host import host_conditions
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.readers.documents import read_bytes
from roofcal.results.schema.conditions import Conditions, Scalar, declared, unknown
from roofcal.results.schema.factors import SeriesFit
from roofcal.results.schema.findings import Estimate, Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored, new_record, write_output

METHOD = 2

_TABLE, _STATE = "table.csv", "fit.json"
_PROGRESS_LINES = 10
_MOST_STATE_BYTES = 64 * 2**20


class FitOutput(Struct, kw_only=True):
    """`record` is the record's folder, and `out` the table with its predictions. Draws stay in the record."""

    record: str
    out: str | None
    valid: bool
    simulated: bool
    warnings: list[Notice]
    series: list[SeriesFit]


class _State(Struct):
    """What a record keeps beside its table, so that its predictions can be derived again."""

    subjects: Subjects
    points: dict[str, dict[str, float]]


def _identity(entry: TableRow) -> dict[str, Scalar | None]:
    facts, load = Facts.of(entry.observation.deployment), entry.observation.workload
    return {
        **{key: facts.shown(key) for key in FIELDS if key not in SETTINGS},
        "engine": facts["engine"] or entry.other_engine,
        **{key: getattr(load, key) for key in ("load", "prompt_tokens", "output_tokens")},
    }


def _conditions(table: Measurements, seed: int) -> Conditions:
    """What every row has in common."""
    identities = [_identity(entry) for entry in table.entries]
    conditions = {
        key: declared(value) if all(row[key] == value for row in identities) else unknown("differs from row to row")
        for key, value in identities[0].items()
    }
    shapes = {entry.observation.deployment.model for entry in table.entries}
    shape = shape_conditions(shapes.pop()) if len(shapes) == 1 else {}
    return conditions | {"seed": declared(seed)} | shape | host_conditions()


def _check_out(out: Path, table: Path) -> None:
    if os.path.isdir(out):
        raise InputError(f"--out {out} is a folder. Name a file.")
    if os.path.isfile(out) and os.path.exists(table) and out.samefile(table):
        raise InputError(f"--out {out} is the table itself, which would be overwritten. Name another file.")
    folder = Path(os.path.realpath(out)).parent
    if not (os.access(out, os.W_OK) if os.path.exists(out) else os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write {out}: its folder is missing, or it is read-only. Name another with --out.")


def _write_out(out: Path, data: bytes, kept: Path) -> None:
    try:
        write_output(out, data)
    except OSError as error:
        raise RoofcalError(
            f"cannot write {out}: {str(error.strerror).lower()}. The predictions are in {kept}."
        ) from None


def _predictions(table: Measurements, fits: Sequence[SeriesFit]) -> list[list[float]]:
    """List each row's predictions, in the table's order."""
    values = {fit.series: iter(fit.values) for fit in fits}
    return [[next(values[entry.series]).predicted.value for _ in MEASURED] for entry in table.entries]


def _fit_table(table: Measurements, options: FitOptions, progress: Progress, command: Sequence[str]) -> Record:
    groups = table.by_series()
    conditions = _conditions(table, options.seed)
    with new_record(options.archive, "fit", command=command, options=options.stored(), conditions=conditions) as writer:
        record, results = writer.record, []
        record.methods["fit"] = METHOD
        record.simulated = any(entry.simulated for entry in table.entries)
        for number, (name, entries) in enumerate(groups.items(), 1):
            if (number - 1) % math.ceil(len(groups) / _PROGRESS_LINES) == 0:
                progress(f"Fitting series {number} of {len(groups)}")
            results.append(fit_rows(name, entries, options.seed))
            record.fits.append(results[-1].fit)
        if len(results) == 1:
            record.factors.engine = record.fits[0].factors
        overloaded = sorted(line for result in results for line in result.overloaded)
        passed_over = sorted(line for result in results for line in result.passed_over)
        record.warnings += table.notices
        record.warnings += series_notices(record.fits, groups) + row_notices(table.entries, overloaded, passed_over)
        predictions = _predictions(table, record.fits)
        # Columns that were not understood could hold anything, secrets too, so the record leaves them out.
        writer.append(_TABLE, with_predictions(table, predictions, other_columns=False))
        points = {result.fit.series: result.point for result in results}
        writer.append(_STATE, msgspec.json.encode(_State(table.subjects, points)))
    if options.out:
        _write_out(options.out, with_predictions(table, predictions, other_columns=True), writer.folder / _TABLE)
    return record


def run_fit(options: FitOptions, progress: Progress = silent, command: Sequence[str] = ()) -> Record:
    if options.out:
        _check_out(options.out, options.table)
    return _fit_table(read_measurements(options.table), options, progress, command)


def fit_output(record: Record, folder: Path, out: Path | None) -> FitOutput:
    series = [replace(fit, factors=replace(fit.factors, draws={})) for fit in record.fits]
    return FitOutput(
        record=str(folder),
        out=str(out) if out else None,
        valid=record.valid,
        simulated=record.simulated,
        warnings=record.warnings,
        series=series,
    )


def _stored_table(stored: Stored) -> tuple[Measurements, _State]:
    if not (stored.folder / _STATE).exists():
        raise InputError(f"{stored.record.id} did not finish, and holds no table. Run `roofcal fit` on it again.")
    try:
        state = msgspec.json.decode(read_bytes(stored.folder / _STATE, _MOST_STATE_BYTES), type=_State)
    except msgspec.DecodeError as error:
        raise InputError(f"{stored.folder / _STATE} is damaged ({error}). Run `roofcal fit` again.") from None
    state.subjects.closed = True
    return read_measurements(stored.folder / _TABLE, state.subjects), state


def rerun_fit(stored: Stored, archive: Path, progress: Progress, command: Sequence[str] = ()) -> Record:
    """Fit a record's table again. Neither the original nor the files that it names need still exist."""
    options = FitOptions.from_record(stored.record.options, table=stored.folder / _TABLE, archive=archive)
    return _fit_table(_stored_table(stored)[0], options, progress, command)


def _agrees(fit: SeriesFit, rows: list[Observation], point: dict[str, float]) -> bool:
    if set(point) != set(NAMES) or len(fit.values) != len(rows) * len(MEASURED):
        return False
    predicted = np.exp(RowModel(rows).log_predicted(np.array([point[name] for name in NAMES])))
    stored = np.reshape([value.predicted.value for value in fit.values], predicted.shape) * list(MEASURED.values())
    reported, found = (msgspec.structs.astuple(one) for one in (central(fit.factors), factors_at(point)))
    return bool(np.allclose(predicted, stored, rtol=1e-4, atol=0) and np.allclose(reported, found, rtol=1e-6, atol=0))


def _centred(estimate: Estimate) -> bool:
    """Whether a prediction is the geometric mean of its interval, as a fitted one is under every method."""
    return not (estimate.low and estimate.high) or math.isclose(
        estimate.value * estimate.value, estimate.low * estimate.high, rel_tol=1e-4
    )


def recheck_fit(stored: Stored) -> list[str]:
    """The series whose stored factors and table no longer give their stored predictions."""
    if stored.record.status != "complete":
        return []
    if (method := stored.record.methods.get("fit", 1)) != METHOD:
        # From method 2 on, the interval of a series with no measurement is lopsided.
        return [
            f"the predictions of series {fit.series} do not match their intervals"
            for fit in stored.record.fits
            if not all(_centred(value.predicted) for value in fit.values) and (fit.measured_rows or method == 1)
        ]
    try:
        table, state = _stored_table(stored)
    except InputError as error:
        return [str(error)]
    groups = table.by_series()
    return [
        f"the factors and predictions of series {fit.series} do not follow from its stored table"
        for fit in stored.record.fits
        if not _agrees(
            fit, [entry.observation for entry in groups.get(fit.series, [])], state.points.get(fit.series, {})
        )
    ]
