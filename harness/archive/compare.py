"""`roofcal results compare`: from names and flags to a comparison."""

from collections.abc import Callable

from roofcal.harness.archive.select import read_named, save
from roofcal.harness.flags.archive import CompareOptions
from roofcal.harness.terminal import silent
from roofcal.results.compare.verdict import compare
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.report.comparison_markdown import comparison_markdown
from roofcal.results.schema.comparison import Comparison


def run_compare(options: CompareOptions, write: Callable[[str], object] = silent) -> Comparison:
    """Compare the records, and write the report that was asked for. `write` gets Markdown that has no file."""
    old, new = (read_named([name], options.archive) for name in (options.baseline, options.candidate))
    records = [stored.record for stored in (*old, *new)]
    known = {"simulated", *(key for record in records for key in record.conditions)}
    known |= {f"method.{name}" for record in records for name in record.methods}
    keys = [key.strip() for key in options.ignore.split(",") if key.strip()]
    if unknown := [key for key in keys if key not in known]:
        raise InputError(f"--ignore names no condition {unknown[0][:40]!r}. {did_you_mean(unknown[0], known)}")
    comparison = compare(old, new, tolerance=options.tolerance, ignore=keys, gate=options.gate)
    shown = comparison, old[-1].record, new[-1].record
    if options.out and (options.format == "markdown" or options.out.suffix.lower() in (".md", ".markdown")):
        save(options.out, comparison_markdown(*shown).encode(errors="replace"))
    elif options.out:
        from roofcal.results.report.pages import comparison_report

        save(options.out, comparison_report(*shown).encode(errors="replace"))
    elif options.format == "markdown":
        write(comparison_markdown(*shown))
    return comparison
