"""`roofcal results`."""

from typer import Exit

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json, Strict, command_line
from roofcal.harness.flags.archive import (
    CompareOptions,
    ExportOptions,
    Filters,
    ImportOptions,
    ReportOptions,
    ShowOptions,
    TrendOptions,
    VerifyOptions,
)
from roofcal.results.errors import InputError
from roofcal.results.text import counted


def list_(options: Filters, json: Json = False) -> None:
    """List the records, oldest first."""
    from roofcal.harness.archive.select import ResultsListOutput, select
    from roofcal.harness.views.results import show_list

    entries = select(options)
    if json:
        terminal.show_json(ResultsListOutput(entries))
    elif entries:
        show_list(entries)
    else:
        terminal.say(f"No records in {options.archive}{' match' * bool(options.stored())}.")


def show(options: ShowOptions, json: Json = False) -> None:
    """Show one record."""
    from roofcal.harness.archive.verify import read_stored
    from roofcal.harness.views.results import show_record

    stored = read_stored(options.record, options.archive)
    if json:
        terminal.show_json(stored.record)
    else:
        show_record(stored, options.conditions)


def compare(options: CompareOptions, strict: Strict = False, json: Json = False) -> None:
    """Say whether a candidate is faster or slower than a baseline.

    Example: roofcal results compare v1 v2 --gate ttft.p99=10%,tpot.mean=5% --out comment.md
    """
    from roofcal.harness.archive.compare import run_compare
    from roofcal.harness.archive.gate import enforce_comparison
    from roofcal.harness.views.compare import show_comparison

    prints_markdown = options.format == "markdown" and options.out is None
    if json and prints_markdown:
        raise InputError("--json needs a file for the Markdown. Add --out.")
    comparison = run_compare(options, terminal.write)
    if json:
        terminal.show_json(comparison)
    elif not prints_markdown:
        show_comparison(comparison)
        if options.out:
            terminal.say(f"Report: {options.out}")
    enforce_comparison(comparison, strict)


def trend(options: TrendOptions, json: Json = False) -> None:
    """Chart figures over records, and mark where they changed and which conditions changed with them.

    Example: roofcal results trend --metric ttft.p99,output_tok_s --since 30d --out trend.html
    """
    from roofcal.harness.archive.trend import run_trend
    from roofcal.harness.views.trend import show_trend

    found = run_trend(options, terminal.tell)
    (terminal.show_json if json else show_trend)(found)
    if options.out and not json:
        terminal.say(f"Report: {options.out}")


def export(options: ExportOptions, json: Json = False) -> None:
    """Write a table with the conditions on every row, or a record's config. `roofcal fit` reads the CSV of runs."""
    from roofcal.harness.archive.exporting import run_export

    if json and options.out is None:
        raise InputError("--json needs a file for the table. Add --out.")
    output = run_export(options, terminal.tell, terminal.write)
    if json:
        terminal.show_json(output)
    elif options.out and output.format == "toml":
        terminal.say(f"{options.out}: the flags of {output.records[0]}")
    elif options.out:
        terminal.say(f"{options.out}: {counted(output.rows, 'row')} of {output.table}")


def import_(options: ImportOptions, json: Json = False) -> None:
    """Add roofcal's records from elsewhere, or another tool's results, to the archive.

    Records come as a folder, a record.json, or a zip or tar file. Results come from vllm bench serve, SGLang, GuideLLM,
    AIPerf, inference-perf or MLPerf, and flags add the conditions that they leave out.
    """
    from roofcal.harness.archive.importing import import_files, import_output
    from roofcal.harness.views.results import show_imported

    stored = import_files(options, command_line(), terminal.tell)
    if json:
        terminal.show_json(import_output(stored))
    else:
        show_imported(stored)


def verify(options: VerifyOptions, json: Json = False) -> None:
    """Check the checksums, and derive the summaries from the samples again. Exits with 1 if a record is damaged."""
    from roofcal.harness.archive.select import run_verify
    from roofcal.harness.views.results import show_verifications

    output = run_verify(options)
    (terminal.show_json if json else show_verifications)(output)
    if not output.ok:
        raise Exit(1)


def report(options: ReportOptions, json: Json = False) -> None:
    """Write the HTML report of a record, or of a comparison of two."""
    from roofcal.harness.archive.exporting import run_report

    output = run_report(options)
    if json:
        terminal.show_json(output)
    else:
        terminal.say(f"Report: {output.path}")


COMMANDS = (list_, show, compare, trend, export, import_, verify, report)
