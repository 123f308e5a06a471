"""What `roofcal load` and `roofcal calibrate` print with --json."""

from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.findings import Gap, Notice, SettingAdvice
from roofcal.results.schema.record import FactorSet, Record, Rung
from roofcal.results.schema.runs import MaxRate, Run
from roofcal.results.schema.server import ServerReport


class RecordOutput(Struct, kw_only=True):
    """What every measuring command prints."""

    record: str
    valid: bool
    simulated: bool
    warnings: list[Notice]


Output = TypeVar("Output", bound=RecordOutput)


def _from_record(kind: type[Output], record: Record, folder: Path) -> Output:
    """Fill an output with the record's fields of the same names."""
    shared = {name: getattr(record, name) for name in kind.__struct_fields__ if name != "record"}
    return kind(**shared, record=str(folder))


class LoadOutput(RecordOutput, kw_only=True):
    """What `roofcal load --json` prints. `record` is the record's folder."""

    runs: list[Run]
    max_rate: MaxRate | None


def load_output(record: Record, folder: Path) -> LoadOutput:
    return _from_record(LoadOutput, record, folder)


class CalibrateOutput(RecordOutput, kw_only=True):
    """What `roofcal calibrate --json` prints. `record` is the record's folder."""

    factors: FactorSet
    gaps: list[Gap]
    ladder: list[Rung]
    advice: list[SettingAdvice]
    advice_notes: list[str]
    conditions: Conditions
    device: DeviceReport | None
    server: ServerReport | None
    runs: list[Run]


def calibrate_output(record: Record, folder: Path) -> CalibrateOutput:
    """Build what `--json` prints. The fit's draws, the kernel cases and the timelines stay in the record."""
    engine = record.factors.engine
    brief = replace(
        record,
        factors=replace(record.factors, engine=engine and replace(engine, draws={})),
        device=record.device and replace(record.device, cases=[]),
        runs=[replace(run, timeline=[]) for run in record.runs],
    )
    return _from_record(CalibrateOutput, brief, folder)
