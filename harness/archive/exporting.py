"""`roofcal results export` and `results report`: records as a table or as a page."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from roofcal.harness.archive.compare import run_compare
from roofcal.harness.archive.select import read_selected, save
from roofcal.harness.archive.verify import read_stored
from roofcal.harness.flags.archive import CompareOptions, ExportOptions, ReportOptions
from roofcal.results.errors import InputError
from roofcal.results.report.pages import record_report
from roofcal.results.store import export
from roofcal.results.store.manifest import REPORT

_FORMATS = {".csv": "csv", ".parquet": "parquet", ".md": "markdown"}


class ResultsExportOutput(Struct, kw_only=True):
    path: str
    format: str
    table: str
    rows: int
    records: list[str]


class ResultsReportOutput(Struct):
    path: str


def _format(name: str | None, out: Path | None) -> str:
    form = (
        _FORMATS.get(f".{name}".lower(), str(name).lower())
        if name
        else _FORMATS.get(out.suffix.lower() if out and out.suffix else ".csv")
    )
    if form not in _FORMATS.values():
        raise InputError(f"cannot write {name or out}. Give --format csv, parquet or markdown.")
    if form == "parquet" and out is None:
        raise InputError("Parquet needs a file for the table. Add --out.")
    return str(form)


def run_export(
    options: ExportOptions, warn: Callable[[str], None], write: Callable[[str], object]
) -> ResultsExportOutput:
    """`warn` is told of records that are left out, and `write` gets the table where no file is named."""
    form = _format(options.format, options.out)
    found, problems = read_selected(options, options.records)
    for problem in problems:
        warn(f"left out: {problem}")
    if not found:
        raise InputError(f"no records to export from {options.archive}. See `roofcal results list`.")
    table = options.table or export.default_table(found)
    data, ids = export.encode(found, table, form)
    if without := len(found) - len(set(ids)):
        warn(f"{without} of {len(found)} records have no rows of {table}. --table names other tables.")
    if options.out:
        save(options.out, data)
    else:
        write(data.decode())
    kept = list(dict.fromkeys(ids))
    return ResultsExportOutput(path=str(options.out), format=form, table=table, rows=len(ids), records=kept)


def run_report(options: ReportOptions) -> ResultsReportOutput:
    if options.candidate is None:
        stored = read_stored(options.record, options.archive)
        out = options.out or stored.folder / REPORT
        save(out, record_report(stored.record).encode(errors="replace"))
    else:
        out = options.out or Path("comparison.html")
        run_compare(
            CompareOptions(baseline=options.record, candidate=options.candidate, out=out, archive=options.archive)
        )
    return ResultsReportOutput(str(out))
