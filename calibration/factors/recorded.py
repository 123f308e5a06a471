"""What a record was calibrated on, and how a deployment differs from that."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import structs

from roofcal.calibration.model.speculation import DRAFT_FIELDS
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import DTYPES
from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.facts import CHECKPOINT, SETTINGS, Facts
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import find_preset, shape_from_conditions
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.labels import factor_of
from roofcal.results.schema.conditions import declared
from roofcal.results.schema.device import KernelFactors
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record

# A share of a peak that the timings cannot explain: a measured ceiling is itself a few percent uncertain.
_IMPOSSIBLE_SHARE = 1.05
CARD = "card"  # among the options of a calibration: the data sheet of a GPU that the user declared
# What factors depend on, in the order in which a difference matters.
_LAYOUT = ("tp", "pp", "attention_dp", "ep")
_MATCHED = ("gpu", "model", "engine", "dtype", *_LAYOUT, "kv_dtype")
_LABELS = {"dtype": "{} weights", "kv_dtype": "{} KV cache"}
_LABELS |= {"tp": "TP {}", "ep": "EP {}", "attention_dp": "attention DP {}", "pp": "PP {}"}
_UNSPLIT = Facts.declared(**dict.fromkeys(_LAYOUT, 1))  # what a record or a question means by naming no layout


@dataclass(frozen=True, kw_only=True)
class Calibrated:
    """One set of a record's factors, and the deployment that it was measured `on`."""

    source: Literal["engine", "kernel", "fit"]
    on: Facts
    factors: EngineFactors | KernelFactors
    series: str | None = None
    rows: int = 0
    shape: dict[str, Any] = field(default_factory=dict)  # of a series' model


def calibrations(record: Record, series: str | None) -> list[Calibrated]:
    """The factors that a record holds, or those of one series."""
    found = [
        Calibrated(
            source="fit",
            on=_UNSPLIT | Facts.recorded(record.id, structs.asdict(fit) | fit.settings),
            factors=fit.factors,
            series=fit.series,
            rows=fit.measured_rows,
            shape=fit.shape,
        )
        for fit in record.fits
        if fit.measured_rows
    ]
    # A fit with no measured row holds only the built-in factors.
    if not record.fits and (factors := _engine_factors(record) or record.factors.kernel):
        source: Literal["engine", "kernel"] = "engine" if _engine_factors(record) else "kernel"
        found = [Calibrated(source=source, on=_measured_on(record), factors=factors)]
    if not found:
        raise InputError(
            f"record {record.id} holds no fitted factors. Give a finished `calibrate`, `watch` or `fit` record."
        )
    if series is not None:
        names = [entry.series for entry in found if entry.series]
        if series not in names:
            hint = did_you_mean(series, names) if names else "Leave --series out."
            raise InputError(f"record {record.id} has no fitted series {series[:80]!r}. {hint[:400]}")
        found = [entry for entry in found if entry.series == series]
    _require_possible(record, found)
    return found


def _engine_factors(record: Record) -> EngineFactors | None:
    """Find a record's engine factors. A watch has a whole set, even where its traffic measured only some."""
    return record.watch.model if record.watch else record.factors.engine


def _measured_on(record: Record) -> Facts:
    """Read the deployment that was measured. An unknown TP size or KV precision was fitted at its default."""
    facts = Facts.recorded(record.id, {name: condition.value for name, condition in record.conditions.items()})
    if not _engine_factors(record):
        facts = facts.without("engine", "engine_version", *SETTINGS)
    return _UNSPLIT | (facts.with_defaults() if facts["dtype"] in DTYPES else facts.without("dtype"))


def _require_possible(record: Record, found: list[Calibrated]) -> None:
    shares = [estimate.value for entry in found for estimate in (entry.factors.bandwidth_efficiency, entry.factors.mfu)]
    if min(shares) <= 0 or (not record.valid and len(found) == 1 and max(shares) > _IMPOSSIBLE_SHARE):
        raise InputError(
            f"record {record.id} has a factor of {min(shares) if min(shares) <= 0 else max(shares):.3g} times the peak,"
            " which no hardware gives. See `roofcal results show` for the cause, and calibrate again."
        )


def record_notices(record: Record) -> list[Notice]:
    notices = []
    if not record.valid:
        reason = next((f": {warning.message}" for warning in record.warnings if warning.invalidates), ".")
        notices.append(Notice("invalid_calibration", f"Record {record.id} is invalid{reason}"))
    elif record.status != "complete":
        notices.append(Notice("interrupted_calibration", f"Record {record.id} was interrupted before its checks."))
    if record.watch and (names := record.watch.built_in):
        listed = ", ".join(factor_of(name).label for name in names)
        message = f"The traffic of record {record.id} did not measure these factors, which rest on built-in values"
        notices.append(Notice("built_in_factors", f"{message}: {listed}."))
    stage = "engine" if _engine_factors(record) else "kernel"
    if gaps := [gap for gap in record.gaps if gap.conclusive and gap.stage == stage]:
        worst = max(gaps, key=lambda gap: abs(gap.gap))
        message = (
            f"These factors missed {len(gaps)} of their own record's checks, by up to {abs(worst.gap):.0%} "
            f"({worst.case}, {worst.metric}). See `roofcal results show {record.id}`."
        )
        notices.append(Notice("flagged_calibration", message))
    return notices


def closest(calibrated: Sequence[Calibrated], asked: Facts) -> Calibrated:
    """The best match. Of equally close series, the nearest in TP size, and then the one with the most measurements."""

    def distance(entry: Calibrated) -> tuple[float, ...]:
        unlike = entry.on.unlike(asked, _MATCHED)
        sizes = entry.on["tp"] or 1, asked["tp"] or 1
        return (*(name in unlike for name in _MATCHED), max(sizes) / min(sizes), -entry.rows)

    return min(calibrated, key=distance)


def setting_label(name: str, value: object) -> str:
    """Write one field of a deployment in words, such as `fp8 weights` or `TP 2`."""
    return _LABELS.get(name, "{}").format(value)


def differences(match: Calibrated, asked: Facts) -> str | None:
    """Say why the factors are an extrapolation, or return None if they are not."""
    unlike = match.on.unlike(asked, _MATCHED)
    old, new = (", ".join(setting_label(name, facts.shown(name)) for name in unlike) for facts in (match.on, asked))
    return f"calibrated on {old} and extrapolated to {new}" if unlike else None


def from_record(asked: Facts, record: Record, calibrated: Sequence[Calibrated], names: Sequence[str]) -> Facts:
    """Fill in the GPU, the model or both (`names`) and the engine, as they were calibrated."""
    match = closest(calibrated, asked)
    for name in names:
        if name not in asked and len({entry.on[name] for entry in calibrated}) > 1:
            raise InputError(f"record {record.id} fits {len(calibrated)} series. Choose with --{name} or --series.")
    if match.on["engine"] in ENGINES and not match.on.unlike(asked, ["engine"]):
        asked = match.on.only("engine", "engine_version") | asked
    if "gpu" in names and "gpu" not in asked:
        asked |= Facts.detected(record.id, gpu=recorded_gpu(record, match.on["gpu"]))
    if "model" not in asked:
        asked |= Facts.detected(record.id, model=recorded_model(record, match), **{CHECKPOINT: match.on["dtype"]})
    return asked


def as_calibrated(asked: Facts, record: Record, calibrated: Sequence[Calibrated]) -> Facts:
    """The deployment asked for. What the flags leave out is as it was calibrated, if the model is the same."""
    on = closest(calibrated, asked).on
    unlike = on.unlike(asked, ["model", "dtype"])
    layout = ("pp",) if on.unlike(asked, ["tp"]) else _LAYOUT  # EP and DP attention divide the TP size
    carried = () if "model" in unlike else layout if unlike else (*layout, "dtype", "kv_dtype")
    return with_settings(on.only(*carried) | from_record(asked, record, calibrated, ["gpu", "model"]), calibrated)


def with_settings(asked: Facts, calibrated: Sequence[Calibrated]) -> Facts:
    """Add the measured server's settings, which hold only for the very deployment that was measured."""
    if not calibrated:
        return asked
    complete = _UNSPLIT | asked.with_defaults()
    on = closest(calibrated, complete).on
    if on.unlike(complete, _MATCHED):
        return asked
    resized = asked["gpu_memory_utilization"] not in (None, on["gpu_memory_utilization"])
    if any(asked[name] not in (None, on[name]) for name in DRAFT_FIELDS[:-1]):
        on = on.without("draft_steps", "acceptance_length")  # these were of another draft
    return on.only(*SETTINGS).without(*["kv_tokens"] * resized) | asked


def recorded_model(record: Record, match: Calibrated) -> ModelShape:
    of_series = {f"model.{name}": declared(value) for name, value in match.shape.items()}
    shape = shape_from_conditions(of_series or record.conditions) or find_preset(match.on["model"] or "")
    if shape is None:
        raise InputError(f"record {record.id} lacks the shape of {match.on['model'] or 'its model'}. Add --model.")
    return shape


def recorded_gpu(record: Record, name: str | None) -> Gpu:
    """Find a record's GPU: the user's own data sheet, one of the table, or else the device's measured ceilings."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(record.options.get(CARD), Gpu)
    if name in GPUS:
        return GPUS[str(name)]
    device = record.device
    if device is None or not (device.peak_bytes_per_s and device.peak_flops_per_s):
        raise InputError(f"record {record.id} does not hold the peaks of {name or 'its GPU'}. Add --gpu.")
    measured = {"int8": "bf16", "int4": "bf16", "mxfp4": "bf16", "nvfp4": "fp4"}.get(device.dtype, device.dtype)
    arithmetics = ("fp32", "bf16", "fp16") if device.kind == "cpu" else (measured,)
    return Gpu(
        id=name or device.name,
        flops_per_s=dict.fromkeys(arithmetics, device.peak_flops_per_s),
        bandwidth_bytes_per_s=device.peak_bytes_per_s,
        memory_label_gb=device.memory_bytes / 1e9,
        memory_bytes=device.memory_bytes,
        source=device.peaks_basis,
    )
