"""`roofcal results export` and `results report`: records as a table or as a page."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from roofcal.harness.archive.compare import run_compare
from roofcal.harness.archive.select import read_selected, save
from roofcal.harness.archive.verify import read_stored
from roofcal.harness.flags.answer import FitOptions
from roofcal.harness.flags.archive import CompareOptions, ExportOptions, ReportOptions
from roofcal.harness.flags.config import config_text
from roofcal.harness.flags.measure import CalibrateOptions, LoadOptions
from roofcal.harness.flags.options import Options
from roofcal.results.errors import InputError
from roofcal.results.report.pages import record_report
from roofcal.results.store import export
from roofcal.results.store.archive import Stored
from roofcal.results.store.manifest import REPORT
from roofcal.results.store.redact import REDACTED

_FORMATS = {".csv": "csv", ".parquet": "parquet", ".md": "markdown", ".toml": "toml"}
_OPTIONS: dict[str, type[Options]] = {"load": LoadOptions, "calibrate": CalibrateOptions, "fit": FitOptions}


class ResultsExportOutput(Struct, kw_only=True):
    path: str
    format: str
    table: str
    rows: int
    records: list[str]


class ResultsReportOutput(Struct):
    path: str


def _format(name: str | None, out: Path | None) -> str:
    if name:
        form: str | None = _FORMATS.get(f".{name.lower()}", name.lower())
    else:
        form = _FORMATS.get(out.suffix.lower()) if out and out.suffix else "csv"
    if form not in _FORMATS.values():
        raise InputError(f"cannot write {name or out}. Give --format csv, parquet or markdown, or toml for a config.")
    if form == "parquet" and out is None:
        raise InputError("Parquet needs a file for the table. Add --out.")
    return str(form)


def run_export(
    options: ExportOptions, warn: Callable[[str], None], write: Callable[[str], object]
) -> ResultsExportOutput:
    """Export records. `warn` gets a line for each one left out, and `write` gets the text where no file is named."""
    form = _format(options.format, options.out)
    found, problems = read_selected(options, options.records)
    for problem in problems:
        warn(f"left out: {problem}")
    if not found:
        raise InputError(f"no records to export from {options.archive}. See `roofcal results list`.")
    table = "options" if form == "toml" else options.table or export.default_table(found)
    data, ids = _config(found, options) if form == "toml" else export.encode(found, table, form)
    if without := len(found) - len(set(ids)):
        warn(f"{without} of {len(found)} records have no rows of {table}. --table names other tables.")
    if options.out:
        save(options.out, data)
    else:
        write(data.decode())
    kept = list(dict.fromkeys(ids))
    return ResultsExportOutput(path=str(options.out), format=form, table=table, rows=len(ids), records=kept)


def _config(found: list[Stored], options: ExportOptions) -> tuple[bytes, list[str]]:
    """Write the config that repeats a record's run. The label is left out, since it names that run alone."""
    record = found[0].record
    if len(found) > 1 or options.table:
        raise InputError("a config holds the flags of one record. Name one, such as latest, and leave out --table.")
    if record.kind not in _OPTIONS:
        raise InputError(f"a config is written from a record of {', '.join(_OPTIONS)}, and this is {record.id}.")
    folder = options.out.parent if options.out else Path()
    text = config_text(_OPTIONS[record.kind], record.options | {"label": None}, folder, REDACTED)
    return f"# For `roofcal {record.kind} --config`.\n{text}".encode(errors="replace"), [record.id]


def run_report(options: ReportOptions) -> ResultsReportOutput:
    if options.candidate is None:
        stored = read_stored(options.record, options.archive)
        out = options.out or stored.folder / REPORT
        save(out, record_report(stored.record).encode(errors="replace"))
    else:
        out = options.out or Path("comparison.html")
        pair = CompareOptions(baseline=options.record, candidate=options.candidate, out=out, archive=options.archive)
        run_compare(pair)
    return ResultsReportOutput(str(out))
