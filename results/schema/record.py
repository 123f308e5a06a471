"""The manifest of one run: `record.json`."""

from typing import Any, Literal

from msgspec import Struct, field

from roofcal.results.frames import Brief
from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.device import DeviceReport, KernelFactors
from roofcal.results.schema.factors import EngineFactors, SeriesFit
from roofcal.results.schema.findings import DEFAULT_THRESHOLD, Gap, Notice, SettingAdvice
from roofcal.results.schema.runs import MaxRate, Run
from roofcal.results.schema.server import ServerReport
from roofcal.results.schema.watch import WatchReport

FORMAT_VERSION = 1

Kind = Literal["calibrate", "load", "fit", "import", "watch"]


class FactorSet(Struct):
    kernel: KernelFactors | None = None
    engine: EngineFactors | None = None


class Rung(Struct, frozen=True, kw_only=True):
    """One level of the breakdown from data sheet to served load: one workload's throughput at each level."""

    name: str
    output_tok_s: float
    basis: Literal["published", "predicted", "measured", "simulated"]
    note: str


class CurvePoint(Struct, frozen=True, kw_only=True):
    """The calibrated model at one load, stored so that the report needs no model."""

    req_s: float
    output_tok_s: float
    ttft_ms: float
    tpot_ms: float
    usd_per_mtok: float | None = None


class Record(Brief, Struct, kw_only=True):
    """Everything about a run but its raw samples, which lie beside it under the names in `checksums`."""

    format_version: int = FORMAT_VERSION
    id: str
    kind: Kind
    status: Literal["complete", "interrupted"] = "interrupted"
    created: str  # ISO 8601, UTC
    label: str | None = None  # from --label
    command: list[str] = []  # without secrets
    options: dict[str, Any] = {}  # what `rerun` needs, without secrets
    methods: dict[str, int] = {}  # a version for each way of measuring
    conditions: Conditions = {}
    valid: bool = True
    simulated: bool = False
    warnings: list[Notice] = []
    threshold: float = DEFAULT_THRESHOLD
    factors: FactorSet = field(default_factory=FactorSet)
    gaps: list[Gap] = []
    device: DeviceReport | None = None
    server: ServerReport | None = None
    watch: WatchReport | None = None
    advice: list[SettingAdvice] = []  # best first, and those with a caveat last
    advice_notes: list[str] = []  # what costs speed but cannot be sized, what was not judged, or that all is well
    runs: list[Run] = []
    max_rate: MaxRate | None = None
    fits: list[SeriesFit] = []
    ladder: list[Rung] = []
    curve: list[CurvePoint] = []
    checksums: dict[str, str] = {}
