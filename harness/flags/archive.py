"""The flags of the `results` commands."""

from pathlib import Path

from roofcal.harness.flags.groups import (
    ArchiveFlags,
    DeploymentFlags,
    GateFlags,
    LabelFlags,
    MeanLengthFlags,
    PriceFlags,
)
from roofcal.harness.flags.options import Options, argument, flag, switch
from roofcal.harness.flags.parsers import count, listed, metric, number, one_of, path, share

_NAMES = "An id, a unique start or end of one, a label, a path, latest or latest~1."


class Filters(ArchiveFlags):
    """Names match in any case, whole or in part. Dates are UTC, and both ends count."""

    gpu: str | None = flag("ID", "Only records of this GPU.")
    model: str | None = flag("NAME", "Only models whose name contains this.")
    engine: str | None = flag("NAME", "Only records of this engine.")
    label: str | None = flag("TEXT", "Only records with this label. A * matches anything.")
    kind: str | None = flag("KIND", "Only records made by this command, such as load or calibrate.")
    since: str | None = flag("DATE", "From this UTC date, or an age such as 7d.")
    until: str | None = flag("DATE", "Up to and including this date.")


class RecordsArgument(Options):
    records: tuple[str, ...] = argument("[RECORD]...", f"{_NAMES} Default: every record.", default=(), repeats=True)


class ShowOptions(ArchiveFlags):
    record: str = argument("[RECORD]", _NAMES, default="latest")
    conditions: bool = switch("Show every condition.")


class CompareOptions(GateFlags, ArchiveFlags):
    baseline: str = argument("BASELINE", f"{_NAMES} For repeats, A,B,C or a folder of records.", required=True)
    candidate: str = argument("[CANDIDATE]", "Likewise.", default="latest")
    tolerance: float = flag("SHARE", "A smaller change does not count.", share(), 0.05)
    ignore: str = flag("KEY,...", "Compare although these conditions differ.", default="")
    out: Path | None = flag("FILE", "Also write a report: Markdown if it ends in .md, else HTML.", path)
    format: str | None = flag("NAME", "markdown prints a comment for a pull request.", one_of("markdown"))


class TrendOptions(RecordsArgument, Filters):
    metric: tuple[str, ...] = flag(
        "FIGURE,...", "Such as ttft.p99,output_tok_s. Default: the figures that `compare` shows.", listed(metric), ()
    )
    tolerance: float = flag("SHARE", "A smaller change does not count.", share(), 0.05)
    out: Path | None = flag("FILE", "Also write the charts as an HTML page.", path)


class ExportOptions(RecordsArgument, Filters):
    table: str | None = flag(
        "NAME", "runs, requests, turns, stages, factors, gaps or kernels. Default: runs, if there are any."
    )
    format: str | None = flag(
        "NAME", "csv, parquet, markdown, or toml for a record's --config. Default: by --out, else csv."
    )
    out: Path | None = flag("FILE", "Default: standard output.", path)


class ImportOptions(DeploymentFlags, MeanLengthFlags, PriceFlags, LabelFlags, ArchiveFlags):
    files: tuple[Path, ...] = argument(
        "FILE...", "Result files, or roofcal's records.", path, (), repeats=True, required=True, stored_as=None
    )
    rate: float | None = flag("R", "The open-loop rate, where the file states no load.", number())
    concurrency: int | None = flag("N", "The closed-loop concurrency, likewise.", count())


class VerifyOptions(RecordsArgument, ArchiveFlags):
    pass


class ReportOptions(ArchiveFlags):
    record: str = argument("[RECORD]", _NAMES, default="latest")
    candidate: str | None = argument("[CANDIDATE]", "Report how this record compares with the first.")
    out: Path | None = flag("FILE", "Default: the record's report.html, or comparison.html.", path)
