"""roofcal's Python API, which `import roofcal` offers too. It stays stable; every other module is internal.

There is a function for each command, whose keyword arguments are the command's flags, with underscores. A number may
be given as it is or as text such as "8k", and a comma-separated flag as a list. Nothing here prints. Bad input raises
InputError, and a run that fails raises RoofcalError.
"""

import os
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from roofcal.calibration.decide.verdict import CheckOutput
from roofcal.harness.answer import specs
from roofcal.harness.answer.plan_output import PlanOutput
from roofcal.harness.answer.predict_output import PredictOutput
from roofcal.harness.archive import select
from roofcal.harness.archive.compare import run_compare
from roofcal.harness.archive.gate import enforce_objectives
from roofcal.harness.archive.rerun import RerunOutput, run_rerun
from roofcal.harness.archive.verify import read_stored
from roofcal.harness.flags import answer, archive, measure
from roofcal.harness.flags.keywords import with_keywords
from roofcal.harness.flags.watch import WatchOptions
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import GateError, InputError, RoofcalError
from roofcal.results.schema import record as schema
from roofcal.results.schema.comparison import Comparison
from roofcal.results.schema.trend import Trend
from roofcal.results.store.archive import Stored

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "CheckOutput",
    "Comparison",
    "GateError",
    "InputError",
    "PlanOutput",
    "PredictOutput",
    "Record",
    "RerunOutput",
    "RoofcalError",
    "Trend",
    "calibrate",
    "check",
    "compare",
    "dataframe",
    "export",
    "fit",
    "gpus",
    "import_results",
    "list_records",
    "load",
    "models",
    "plan",
    "predict",
    "read_record",
    "read_records",
    "report",
    "rerun",
    "serve",
    "trend",
    "verify",
    "watch",
]

_Path = str | os.PathLike[str]


class Record(schema.Record, kw_only=True, dict=True):
    """One archived run. Its attributes are the keys of `record.json`."""

    def to_frame(self, table: str | None = None) -> "pd.DataFrame":
        """Its `runs`, `requests`, `factors`, `gaps` or `kernels`, with the conditions on every row.

        The default is `runs` where it has any, and else `factors`.
        """
        from roofcal.results.store.export import default_table, to_frame

        stored = [Stored(self, vars(self).get("folder", Path(self.id)))]
        return to_frame(stored, table or default_table(stored))


def _public(stored: Stored) -> Record:
    record = Record(**msgspec.structs.asdict(stored.record))
    vars(record)["folder"] = stored.folder.absolute()
    return record


def _archived(record: schema.Record, archive: Path) -> Record:
    return _public(Stored(record, archive / record.id))


@with_keywords
def calibrate(options: measure.CalibrateOptions, *, progress: Progress | None = None) -> Record:
    """Measure this machine's GPU, or the server at `url`. The record has its `factors` and `gaps`."""
    from roofcal.harness.measure.calibrate import run_calibration

    return _archived(run_calibration(options, progress or silent), options.archive)


@with_keywords
def load(url: str | None = None, *, options: measure.LoadOptions, progress: Progress | None = None) -> Record:
    """Load-test an endpoint. The summaries are in the record's `runs`. `progress` is given a line now and then.

    With `gate`, a missed objective or an invalid run raises GateError, whose `result` is the record.
    """
    from roofcal.harness.measure.load import run_load

    record = _archived(run_load(options, progress or silent), options.archive)
    if options.gate:
        enforce_objectives(record)
    return record


@with_keywords
def watch(options: WatchOptions, *, progress: Progress | None = None) -> Record:
    """Calibrate a server from its metrics, live or past, sending it no request. The findings are in `watch`."""
    from roofcal.harness.measure.watch import run_watch

    return _archived(run_watch(options, progress or silent), options.archive)


@with_keywords
def fit(options: answer.FitOptions) -> Record:
    """Fit each series of a table of measurements. The factors are in the record's `fits`, and predictions in `out`."""
    from roofcal.harness.answer.fit import run_fit

    return _archived(run_fit(options), options.archive)


@with_keywords
def predict(options: answer.PredictOptions) -> PredictOutput:
    """Predict what fits, how fast it runs and what it costs. There is a row for each load."""
    from roofcal.harness.answer.predict import run_predict

    found = run_predict(options)
    if options.report:
        from roofcal.harness.answer.pages import write_prediction

        write_prediction(options.report, options, found)
    return found


@with_keywords
def plan(options: answer.PlanOptions, *, progress: Progress | None = None) -> PlanOutput:
    """Find the cheapest deployments that meet a target. `plans` ranks them."""
    from roofcal.harness.answer.plan import run_plan

    return run_plan(options, progress or silent)


@with_keywords
def check(options: answer.CheckOptions) -> CheckOutput:
    """Check a quoted tok/s figure, or an MLPerf result, against the hardware's limits."""
    from roofcal.harness.answer.check import run_check

    return run_check(options)


@with_keywords
def serve(options: measure.ServeOptions) -> AbstractContextManager[str]:
    """Run a simulated server for the length of a `with` block, which gets its URL. Port 0 takes a free one."""
    from roofcal.harness.simserver.serve import serving

    return serving(options)


@with_keywords
def rerun(options: measure.RerunOptions, *, progress: Progress | None = None) -> RerunOutput:
    """Repeat a run from its record. The result has the new `record` and its `comparison` with the old."""
    return run_rerun(options, progress or silent)[1]


def gpus() -> specs.KnownGpus:
    """The GPUs that `gpu` knows, with their data-sheet peaks."""
    return specs.known_gpus()


def models() -> specs.KnownModels:
    """The models that `model` knows by name, with their sizes."""
    return specs.known_models()


@with_keywords
def list_records(options: archive.Filters) -> select.ResultsListOutput:
    """List the archive, oldest first, without reading whole records."""
    return select.ResultsListOutput(select.select(options))


def read_record(name: _Path = "latest", *, archive: _Path = "records") -> Record:
    """Read the record that an id, a unique prefix, a path or `latest` names."""
    return _public(read_stored(os.fspath(name), Path(archive)))


@with_keywords
def read_records(options: archive.Filters) -> list[Record]:
    """Read the records that pass the filters. A damaged one is left out, with a warning."""
    return [_public(stored) for stored in _selected(options)]


@with_keywords
def dataframe(table: str = "runs", *, options: archive.Filters) -> "pd.DataFrame":
    """Gather the records' `runs`, `requests`, `factors`, `gaps` or `kernels`, with the conditions on every row."""
    from roofcal.results.store.export import to_frame

    return to_frame(_selected(options), table)


@with_keywords
def compare(options: archive.CompareOptions) -> Comparison:
    """Say whether a candidate record is faster or slower than a baseline. With `gate`, see its `gate.status`."""
    return run_compare(options)


@with_keywords
def trend(options: archive.TrendOptions) -> Trend:
    """Follow figures over records. `points` has their values, and `changes` where they moved to a new level."""
    from roofcal.harness.archive.trend import run_trend

    return run_trend(options, _warn)


@with_keywords
def export(options: archive.ExportOptions) -> Path:
    """Write a table of records to `out`, and return that path. `dataframe` gives one with no file."""
    from roofcal.harness.archive.exporting import run_export

    if options.out is None:
        raise InputError("export needs a file for the table. Give `out`, or use `dataframe`.")
    run_export(options, _warn, silent)
    return options.out


@with_keywords
def import_results(options: archive.ImportOptions) -> list[Record]:
    """Store roofcal's records from elsewhere, or other tools' result files. Keywords add what those leave out."""
    from roofcal.harness.archive.importing import import_files

    return [_public(stored) for stored in import_files(options)]


@with_keywords
def verify(options: archive.VerifyOptions) -> select.ResultsVerifyOutput:
    """Check records' checksums, and derive their summaries again. `ok` says whether all are sound."""
    return select.run_verify(options)


@with_keywords
def report(options: archive.ReportOptions) -> Path:
    """Write the HTML report of a record, or of a comparison of two, and return its path."""
    from roofcal.harness.archive.exporting import run_report

    return Path(run_report(options).path)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # the user's own line


def _selected(filters: archive.Filters) -> list[Stored]:
    records, problems = select.read_selected(filters)
    for problem in problems:
        _warn(problem)
    return records
