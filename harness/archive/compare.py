"""`roofcal results compare`: from names and flags to a comparison."""

from roofcal.harness.archive.select import read_side, save
from roofcal.harness.flags.archive import CompareOptions
from roofcal.results.compare.verdict import compare
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.schema.comparison import Comparison


def run_compare(options: CompareOptions) -> Comparison:
    old, new = (read_side([name], options.archive) for name in (options.baseline, options.candidate))
    records = [stored.record for stored in (*old, *new)]
    known = {"simulated", *(key for record in records for key in record.conditions)}
    known |= {f"method.{name}" for record in records for name in record.methods}
    keys = [key.strip() for key in options.ignore.split(",") if key.strip()]
    if strange := [key for key in keys if key not in known]:
        raise InputError(f"--ignore names no condition {strange[0][:40]!r}. {did_you_mean(strange[0], known)}")
    comparison = compare(old, new, tolerance=options.tolerance, ignore=keys)
    if options.out:
        from roofcal.results.report.pages import comparison_report

        save(options.out, comparison_report(comparison, records[0], records[-1]).encode(errors="replace"))
    return comparison
