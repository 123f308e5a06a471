"""What `roofcal watch` prints with --json."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from roofcal.harness.measure.outputs import RecordOutput
from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.findings import Estimate, Gap, SettingAdvice
from roofcal.results.schema.record import Record
from roofcal.results.schema.watch import WatchReport


class MeasuredFactors(Struct):
    """`engine` holds only the factors that the traffic measured, and is null where that is none."""

    engine: dict[str, Estimate] | None


class WatchOutput(RecordOutput, kw_only=True):
    """What `roofcal watch --json` prints. `record` is the record's folder."""

    factors: MeasuredFactors
    capacity_req_s: Estimate | None
    load_share: float | None
    advice: list[SettingAdvice]
    advice_notes: list[str]
    gaps: list[Gap]
    conditions: Conditions
    watch: WatchReport | None


def watch_output(record: Record, folder: Path) -> WatchOutput:
    """Build what `--json` prints. The timeline, and the factors that rest on built-in values, stay in the record."""
    report = record.watch
    return WatchOutput(
        record=str(folder),
        valid=record.valid,
        simulated=record.simulated,
        warnings=record.warnings,
        factors=MeasuredFactors((report.measured or None) if report else None),
        capacity_req_s=report.capacity_req_s if report else None,
        load_share=report.load_share if report else None,
        advice=record.advice,
        advice_notes=record.advice_notes,
        gaps=record.gaps,
        conditions=record.conditions,
        watch=report and replace(report, timeline=[], model=None),
    )
