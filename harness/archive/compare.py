"""`roofcal results compare`: from names and flags to a comparison, and from a comparison to an exit status."""

from pathlib import Path

from roofcal.harness.archive.select import read_side, save
from roofcal.results.compare.verdict import DEFAULT_TOLERANCE, Comparison, compare
from roofcal.results.errors import InputError, RoofcalError, did_you_mean
from roofcal.results.readers.quantities import parse_share


class RegressionError(RoofcalError):
    """--strict, and the candidate is slower or a run was invalid."""

    exit_status = 3


def compare_named(
    baseline: str,
    candidate: str,
    archive: Path,
    tolerance: str | float = DEFAULT_TOLERANCE,
    ignore: str = "",
    out: Path | None = None,
) -> Comparison:
    """`out` is where the HTML report goes, if one is wanted."""
    share = parse_share(tolerance, "--tolerance")
    old, new = read_side([baseline], archive), read_side([candidate], archive)
    records = [stored.record for stored in (*old, *new)]
    known = {"simulated", *(key for record in records for key in record.conditions)}
    known |= {f"method.{name}" for record in records for name in record.methods}
    keys = [key.strip() for key in ignore.split(",") if key.strip()]
    if strange := [key for key in keys if key not in known]:
        raise InputError(f"--ignore names no condition {strange[0][:40]!r}. {did_you_mean(strange[0], known)}")
    comparison = compare(old, new, tolerance=share, ignore=keys)
    if out is not None:
        from roofcal.results.report.pages import comparison_report

        save(out, comparison_report(comparison, records[0], records[-1]).encode(errors="replace"))
    return comparison


def gate(comparison: Comparison) -> None:
    """A gate that could not compare must not pass."""
    if comparison.verdict == "slower":
        raise RegressionError("the candidate is slower than the baseline.")
    if not comparison.valid:
        raise RegressionError("a record is invalid or interrupted. Run it again.")
    if comparison.verdict == "not comparable":
        raise InputError(f"not comparable. {comparison.reason}")
