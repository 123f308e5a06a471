"""`roofcal results`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roofcal.harness import options as flags
from roofcal.harness.options import DEFAULT_ARCHIVE
from roofcal.results.errors import InputError

app = typer.Typer(no_args_is_help=True, help="List, show, compare, export, import and verify records.")

_NAMES = "An id, a unique start or end of one, a path, latest or latest~1."
_FORMATS = {".csv": "csv", ".parquet": "parquet", ".md": "markdown"}

Records = Annotated[list[str] | None, Argument(metavar="[RECORD]...", help=f"{_NAMES} Default: every record.")]
OfGpu = Annotated[str | None, Option("--gpu", metavar="ID", help="Only records of this card.")]
OfModel = Annotated[str | None, Option("--model", metavar="NAME", help="Only models whose name holds this.")]
OfEngine = Annotated[str | None, Option("--engine", metavar="NAME", help="Only records of this engine.")]
OfKind = Annotated[str | None, Option("--kind", metavar="KIND", help="calibrate, load, fit or import.")]
Since = Annotated[str | None, Option("--since", metavar="DATE", help="From this UTC date, or age such as 7d.")]
Until = Annotated[str | None, Option("--until", metavar="DATE", help="Up to and including this date.")]
Tolerance = Annotated[str, Option("--tolerance", metavar="SHARE", help="A smaller change does not count.")]
Ignore = Annotated[
    str, Option("--ignore", metavar="KEY,...", help="Judge although these conditions differ.", show_default=False)
]


@app.command("list")
def list_(
    gpu: OfGpu = None,
    model: OfModel = None,
    engine: OfEngine = None,
    kind: OfKind = None,
    since: Since = None,
    until: Until = None,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """List the records, oldest first."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import select as results
    from roofcal.harness.views import results as results_view

    filters = results.Filters(gpu=gpu, model=model, engine=engine, kind=kind, since=since, until=until)
    entries = results.select(archive, filters)
    if json:
        terminal.show_json(results.ResultsListOutput(entries))
    elif entries:
        results_view.show_list(entries)
    else:
        terminal.say(f"No records in {archive}{' match' * (filters != results.Filters())}.")


@app.command()
def show(
    record: Annotated[str, Argument(metavar="[RECORD]", help=_NAMES)] = "latest",
    conditions: Annotated[bool, Option("--conditions", help="Show every condition.")] = False,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Show one record."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import verify as results_verify
    from roofcal.harness.views import results as results_view

    stored = results_verify.read_stored(record, archive)
    if json:
        terminal.show_json(stored.record)
    else:
        results_view.show_record(stored, conditions)


@app.command()
def compare(
    baseline: Annotated[str, Argument(metavar="BASELINE", help=f"{_NAMES} For repeats, A,B,C or a folder of records.")],
    candidate: Annotated[str, Argument(metavar="[CANDIDATE]", help="The same.")] = "latest",
    tolerance: Tolerance = "5%",
    ignore: Ignore = "",
    out: Annotated[Path | None, Option("--out", metavar="FILE", help="Also write an HTML report.")] = None,
    strict: flags.Strict = False,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Say whether a candidate is faster or slower than a baseline."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import compare as results_compare
    from roofcal.harness.views import results as results_view

    comparison = results_compare.compare_named(baseline, candidate, archive, tolerance, ignore, out)
    if json:
        terminal.show_json(comparison)
    else:
        results_view.show_comparison(comparison)
        if out:
            terminal.say(f"Report: {out}")
    if strict:
        results_compare.gate(comparison)


@app.command()
def export(
    records: Records = None,
    table: Annotated[
        str | None,
        Option("--table", metavar="NAME", help="runs, requests, factors, gaps or kernels. Default: runs, if any."),
    ] = None,
    format_: Annotated[
        str | None, Option("--format", metavar="NAME", help="csv, parquet or markdown. Default: by --out, else csv.")
    ] = None,
    out: Annotated[Path | None, Option("--out", metavar="FILE", help="Default: standard output.")] = None,
    gpu: OfGpu = None,
    model: OfModel = None,
    engine: OfEngine = None,
    kind: OfKind = None,
    since: Since = None,
    until: Until = None,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Write a tidy table with the conditions on every row. `roofcal fit` reads the CSV of runs."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import select as results
    from roofcal.results.store import export as tables

    form = _format(format_, out)
    if out is None and (json or form == "parquet"):
        raise InputError(f"{'--json' if json else 'Parquet'} needs a file for the table. Add --out.")
    filters = results.Filters(gpu=gpu, model=model, engine=engine, kind=kind, since=since, until=until)
    found, problems = results.read_selected(archive, filters, records or ())
    for problem in problems:
        terminal.tell(f"left out: {problem}")
    if not found:
        raise InputError(f"no records to export from {archive}. See `roofcal results list`.")
    table = table or tables.default_table(found)
    data, ids = tables.encode(found, table, form)
    if without := len(found) - len(set(ids)):
        terminal.tell(f"{without} of {len(found)} records have no rows of {table}. --table names other tables.")
    if out is None:
        sys.stdout.write(data.decode())
        return
    results.save(out, data)
    if json:
        kept = list(dict.fromkeys(ids))
        terminal.show_json(
            results.ResultsExportOutput(path=str(out), format=form, table=table, rows=len(ids), records=kept)
        )
    else:
        terminal.say(f"{out}: {len(ids):,} row{'s' * (len(ids) != 1)} of {table}")


def _format(name: str | None, out: Path | None) -> str:
    form = (
        _FORMATS.get(f".{name}".lower(), str(name).lower())
        if name
        else _FORMATS.get(out.suffix.lower() if out and out.suffix else ".csv")
    )
    if form not in _FORMATS.values():
        raise InputError(f"cannot write {name or out}. Give --format csv, parquet or markdown.")
    return str(form)


@app.command("import")
def import_(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Result files, as the tool wrote them.")],
    gpu: flags.Gpu = None,
    tp: flags.Tp = None,
    replicas: flags.Replicas = None,
    model: flags.Model = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    engine: flags.Engine = None,
    engine_version: Annotated[str | None, Option("--engine-version", metavar="V", help="Its version.")] = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    rate: Annotated[str | None, Option("--rate", metavar="R", help="Where the file states no load.")] = None,
    concurrency: Annotated[str | None, Option("--concurrency", metavar="N", help="The same, closed loop.")] = None,
    price: flags.Price = None,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Store results of vllm bench serve, GuideLLM, AIPerf, inference-perf or MLPerf. Flags add missing conditions."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import importing as results_import
    from roofcal.harness.archive import select as results
    from roofcal.harness.views import results as results_view

    options = results_import.ImportOptions(
        gpu=gpu,
        tp=tp,
        replicas=replicas,
        model=model,
        dtype=dtype,
        kv_dtype=kv_dtype,
        engine=engine,
        engine_version=engine_version,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        rate=rate,
        concurrency=concurrency,
        price=price,
    )
    stored = results_import.import_files(files, options, archive, ["roofcal", *sys.argv[1:]])
    if json:
        terminal.show_json(results.ResultsImportOutput([results.imported(one) for one in stored]))
    else:
        results_view.show_imported(stored)


@app.command()
def verify(records: Records = None, archive: flags.Archive = DEFAULT_ARCHIVE, json: flags.Json = False) -> None:
    """Check the checksums, and derive the summaries from the samples again. Exits with 1 if a record is damaged."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import select as results
    from roofcal.harness.archive import verify as results_verify
    from roofcal.harness.views import results as results_view
    from roofcal.results.store.archive import find_folder, record_folders

    folders = [find_folder(name, archive) for name in records] if records else record_folders(archive)
    if not folders:
        raise InputError(f"no records in {archive}. Name a record, or give --archive.")
    checked = [results_verify.verify(folder) for folder in folders]
    output = results.ResultsVerifyOutput(all(result.ok for result in checked), checked)
    if json:
        terminal.show_json(output)
    else:
        results_view.show_verifications(checked)
    if not output.ok:
        raise typer.Exit(1)


@app.command()
def report(
    record: Annotated[str, Argument(metavar="[RECORD]", help=_NAMES)] = "latest",
    candidate: Annotated[str | None, Argument(metavar="[CANDIDATE]", help="Report how this compares with it.")] = None,
    out: Annotated[
        Path | None, Option("--out", metavar="FILE", help="Default: the record's report.html, or comparison.html.")
    ] = None,
    archive: flags.Archive = DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Write the HTML report of a record, or of a comparison of two."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import compare as results_compare
    from roofcal.harness.archive import select as results
    from roofcal.harness.archive import verify as results_verify
    from roofcal.results.report.pages import record_report
    from roofcal.results.store.manifest import REPORT

    if candidate is None:
        stored = results_verify.read_stored(record, archive)
        out = out or stored.folder / REPORT
        results.save(out, record_report(stored.record).encode(errors="replace"))
    else:
        out = out or Path("comparison.html")
        results_compare.compare_named(record, candidate, archive, out=out)
    if json:
        terminal.show_json(results.ResultsReportOutput(str(out)))
    else:
        terminal.say(f"Report: {out}")
