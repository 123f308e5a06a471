"""Listings, records and verifications in the terminal."""

import shlex
from collections.abc import Sequence

from roofcal.harness.archive.select import ResultsVerifyOutput
from roofcal.harness.terminal import heading, plain, say, show_warnings, table, write
from roofcal.results.labels import condition_text, condition_value, subject
from roofcal.results.schema.conditions import IDENTITY
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored
from roofcal.results.store.catalog import Entry
from roofcal.results.store.manifest import REPORT
from roofcal.results.text import counted, figure


def _list_row(entry: Entry) -> list[str]:
    marks = [entry.status] * (entry.status != "complete") + ["simulated"] * entry.simulated
    marks += [entry.problem or "invalid"] * (not entry.valid) + ["SLO missed"] * (entry.slo_met is False)
    engine = " ".join(filter(None, (entry.engine, entry.engine_version)))
    load = entry.load and entry.load + f" (best of {entry.runs})" * (entry.runs > 1)
    names = [(name or "-")[:40] for name in (entry.label, entry.gpu, entry.model, entry.dtype, engine, load)]
    figures = map(figure, (entry.output_tok_s, entry.ttft_p99_ms, entry.tpot_p99_ms))
    return [entry.id, *names, *figures, ", ".join(marks)]


def show_list(entries: Sequence[Entry]) -> None:
    """Print one line for each record. It is padded by hand: rich takes over a second for a thousand rows."""
    titles = ["id", "label", "GPU", "model", "dtype", "engine", "load", "tok/s", "p99 TTFT ms", "p99 TPOT ms", ""]
    rows = [titles, *map(_list_row, entries)]
    rows = [[plain(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [*[str.ljust] * 7, *[str.rjust] * 3, str.ljust]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    write("".join(f"{line.rstrip()}\n" for line in lines))


def show_record(stored: Stored, every_condition: bool) -> None:
    record = stored.record
    marks = [record.status, "valid" if record.valid else "invalid", *["simulated"] * record.simulated]
    say(f"{record.id}: {subject(record)}".replace("\n", " "), "bold")
    say(f"{record.created[:19].replace('T', ' ')} UTC, {', '.join(marks)}")
    if record.label:
        say(f"Label: {record.label}".replace("\n", " "))
    if record.command:
        say(f"$ {shlex.join(record.command)}".replace("\n", " "))
    heading("Conditions")
    shown = {key: c for key, c in record.conditions.items() if every_condition or key in IDENTITY}
    rows = [(key, condition_text(c.value), "" if c.value is None else c.source, c.note) for key, c in shown.items()]
    table(["", "", "", ""], rows, "llll")
    if len(shown) < len(record.conditions):
        say(f"and {len(record.conditions) - len(shown)} more, which --conditions shows", "dim")
    say()
    show_findings(record)
    say()
    say(f"Record: {stored.folder}")
    if (stored.folder / REPORT).exists():
        say(f"Report: {stored.folder / REPORT}")


def show_findings(record: Record) -> None:
    """Print a record's results as the command that made it did."""
    if record.kind == "calibrate":
        from roofcal.harness.views.calibrate import show_calibration

        show_calibration(record)
    elif record.kind == "watch":
        from roofcal.harness.views.watch import show_watch

        show_watch(record)
    elif record.kind == "fit":
        from roofcal.harness.views.fit import show_fit

        show_fit(record)
    else:
        from roofcal.harness.views.load import show_runs

        show_runs(record)
    show_warnings(record.warnings)


def show_imported(records: Sequence[Stored]) -> None:
    for stored in records:
        record = stored.record
        if record.kind != "import":
            say(f"{stored.folder}: {subject(record)}".replace("\n", " "))
            continue
        file, tool = (condition_value(record, f"source.{key}") for key in ("file", "tool"))
        say(f"{file} ({tool}): {subject(record)}", "bold")
        show_findings(record)
        say(f"Record: {stored.folder}\n")


def show_verifications(output: ResultsVerifyOutput) -> None:
    for result in output.records:
        if result.ok:
            summaries = f"{result.summaries} {'summary' if result.summaries == 1 else 'summaries'}"
            say(f"{result.id}: ok ({counted(result.files, 'checksum')}, {summaries})")
        else:
            say(f"{result.id}: damaged", "red")
        for line in (*result.problems, *result.notes):
            say(f"  {line}".replace("\n", " "))
