"""What a record was calibrated on, and how far a question strays from that."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import DTYPES, default_kv_dtype, parse_dtype
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import find_preset, shape_from_conditions
from roofcal.harness.answer.question import DeploymentQuestion, setup_of
from roofcal.harness.resolve import resolve_deployment, resolve_gpu, resolve_model
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.schema.conditions import declared
from roofcal.results.schema.device import KernelFactors
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import open_record

# A share of a peak that the timings cannot explain: a measured ceiling is itself a few percent uncertain.
_IMPOSSIBLE_SHARE = 1.05
_CARD = "card"  # among the options of a calibration
_LIMITS = ("max_batch", "max_step_tokens", "kv_tokens", "chunked_prefill")


class Wanted(Struct, frozen=True, kw_only=True):
    """In the order in which a difference matters. None is not known, or not asked."""

    gpu: str | None = None
    model: str | None = None
    engine: str | None = None
    dtype: str | None = None
    tp: int | None = None
    kv_dtype: str | None = None

    @classmethod
    def of(cls, deployment: Deployment) -> "Wanted":
        setup = setup_of(deployment)
        return cls(**{name: getattr(setup, name) for name in cls.__struct_fields__})


class Calibrated(Struct, frozen=True, kw_only=True):
    source: Literal["engine", "kernel", "fit"]
    on: Wanted
    factors: EngineFactors | KernelFactors
    series: str | None = None
    rows: int = 0
    shape: dict[str, Any] = {}  # of a series' model
    limits: dict[str, int] = {}  # the engine's, under the names of a Deployment


def read_calibration(name: str | Path, archive: Path, series: str | None) -> tuple[Record, list[Calibrated]]:
    record = open_record(name, archive).record
    found = [
        Calibrated(
            source="fit",
            on=Wanted(**{name: getattr(fit, name) for name in Wanted.__struct_fields__}),
            factors=fit.factors,
            series=fit.series,
            rows=fit.measured_rows,
            shape=fit.shape,
            limits=_limits({name: getattr(fit, name, None) for name in _LIMITS}),
        )
        for fit in record.fits
        if fit.measured_rows
    ]
    if factors := record.factors.engine or record.factors.kernel:
        source: Literal["engine", "kernel"] = "engine" if record.factors.engine else "kernel"
        told = {name.removeprefix("server."): it.value for name, it in record.conditions.items() if "server." in name}
        limits = _limits(told) if record.factors.engine else {}
        found = found or [Calibrated(source=source, on=_measured_on(record), factors=factors, limits=limits)]
    if not found:
        raise InputError(f"record {record.id} holds no fitted factors. Give a finished `calibrate` or `fit` record.")
    if series is not None:
        names = [entry.series for entry in found if entry.series]
        if series not in names:
            hint = did_you_mean(series, names) if names else "Leave --series out."
            raise InputError(f"record {record.id} has no fitted series {series[:80]!r}. {hint[:400]}")
        found = [entry for entry in found if entry.series == series]
    _require_possible(record, found)
    return record, found


def _limits(told: Mapping[str, object]) -> dict[str, int]:
    values = ((name, told.get(name)) for name in _LIMITS)
    return {name: value for name, value in values if isinstance(value, int) and (value > 0 or value is False)}


def _measured_on(record: Record) -> Wanted:
    """A server that did not tell its TP size or cache precision was fitted with the defaults."""
    values = {name: condition.value for name, condition in record.conditions.items()}
    texts = {name: None if values.get(name) is None else str(values[name]) for name in Wanted.__struct_fields__}
    tp, dtype = values.get("tp"), texts["dtype"] if texts["dtype"] in DTYPES else None
    return Wanted(
        gpu=texts["gpu"],
        model=texts["model"],
        engine=texts["engine"] if record.factors.engine else None,
        dtype=dtype,
        tp=tp if isinstance(tp, int) else 1,
        kv_dtype=texts["kv_dtype"] or (dtype and default_kv_dtype(dtype, texts["engine"])),
    )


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
    stage = "engine" if record.factors.engine else "kernel"
    if gaps := [gap for gap in record.gaps if gap.conclusive and gap.stage == stage]:
        worst = max(gaps, key=lambda gap: abs(gap.gap))
        message = (
            f"These factors missed {len(gaps)} of their own record's checks, by up to {abs(worst.gap):.0%} "
            f"({worst.case}, {worst.metric}). See `roofcal results show {record.id}`."
        )
        notices.append(Notice("flagged_calibration", message))
    return notices


def _unlike(on: Wanted, wanted: Wanted) -> list[str]:
    pairs = ((name, getattr(on, name), getattr(wanted, name)) for name in Wanted.__struct_fields__)
    return [name for name, measured, asked in pairs if None not in (measured, asked) and measured != asked]


def closest(calibrated: Sequence[Calibrated], wanted: Wanted) -> Calibrated:
    """Of equally close series, the one nearest in TP size, and then the one with the most measurements."""

    def distance(entry: Calibrated) -> tuple[float, ...]:
        unlike = _unlike(entry.on, wanted)
        sizes = entry.on.tp or 1, wanted.tp or 1
        return (*(name in unlike for name in Wanted.__struct_fields__), max(sizes) / min(sizes), -entry.rows)

    return min(calibrated, key=distance)


def differences(match: Calibrated, wanted: Wanted) -> str | None:
    """Why the factors are an extrapolation, if they are."""
    unlike = _unlike(match.on, wanted)
    labels = {"tp": "TP {}", "dtype": "{} weights", "kv_dtype": "{} KV cache"}

    def named(side: Wanted) -> str:
        return ", ".join(labels.get(name, "{}").format(getattr(side, name)) for name in unlike)

    return f"calibrated on {named(match.on)} and carried to {named(wanted)}" if unlike else None


def calibrated_deployment(question: DeploymentQuestion, record: Record, calibrated: Sequence[Calibrated]) -> Deployment:
    """The deployment asked for. What the flags leave out is as it was calibrated."""
    own = [entry.on for entry in calibrated if question.gpu and (entry.on.gpu or "").lower() == question.gpu.lower()]
    gpu = None if question.gpu is None else recorded_gpu(record, own[0]) if own else resolve_gpu(question.gpu)
    shape = None if question.model is None else resolve_model(question.model)[0]
    wanted = Wanted(
        gpu=gpu.id if gpu else None,
        model=shape.name if shape else None,
        engine=question.engine and parse_engine(question.engine),
        dtype=question.dtype and parse_dtype(question.dtype),
        tp=question.tp,
    )
    match = closest(calibrated, wanted)
    on = match.on
    for flag, name, asked in (("--gpu", "gpu", gpu), ("--model", "model", shape)):
        if asked is None and len({getattr(entry.on, name) for entry in calibrated}) > 1:
            raise InputError(f"record {record.id} fits {len(calibrated)} series. Choose with {flag} or --series.")
    same_model = wanted.model in (None, on.model)
    dtype = question.dtype or (on.dtype if same_model else None)
    deployment = resolve_deployment(
        gpu=gpu or recorded_gpu(record, on),
        model=question.model or recorded_model(record, match),
        dtype=dtype,
        kv_dtype=question.kv_dtype or (on.kv_dtype if same_model and wanted.dtype in (None, on.dtype) else None),
        tp=on.tp if question.tp is None and same_model else question.tp,
        replicas=question.replicas,
        engine=question.engine or known_engine(on.engine),
    )
    return with_server_limits(deployment, calibrated)


def with_server_limits(deployment: Deployment, calibrated: Sequence[Calibrated]) -> Deployment:
    """A server's own limits hold only for the very deployment that was measured."""
    wanted = Wanted.of(deployment)
    match = closest(calibrated, wanted)
    return deployment if _unlike(match.on, wanted) else structs.replace(deployment, **match.limits)


def known_engine(name: str | None) -> str | None:
    try:
        return name and parse_engine(name)
    except InputError:
        return None


def recorded_model(record: Record, match: Calibrated) -> ModelShape:
    told = {f"model.{name}": declared(value) for name, value in match.shape.items()}
    shape = shape_from_conditions(told or record.conditions) or find_preset(match.on.model or "")
    if shape is None:
        raise InputError(f"record {record.id} does not hold the shape of {match.on.model or 'its model'}. Add --model.")
    return shape


def recorded_gpu(record: Record, on: Wanted) -> Gpu:
    """A user's own card is kept in the record, and a device without a data sheet has its measured ceilings."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(record.options.get(_CARD), Gpu)
    if on.gpu in GPUS:
        return GPUS[str(on.gpu)]
    device = record.device
    if device is None or not (device.peak_bytes_per_s and device.peak_flops_per_s):
        raise InputError(f"record {record.id} does not hold the peaks of {on.gpu or 'its card'}. Add --gpu.")
    measured = {"int8": "bf16", "int4": "bf16", "mxfp4": "bf16", "nvfp4": "fp4"}.get(device.dtype, device.dtype)
    arithmetics = ("fp32", "bf16", "fp16") if device.kind == "cpu" else (measured,)
    return Gpu(
        id=on.gpu or device.name,
        flops_per_s=dict.fromkeys(arithmetics, device.peak_flops_per_s),
        bandwidth_bytes_per_s=device.peak_bytes_per_s,
        memory_label_gb=device.memory_bytes / 1e9,
        memory_bytes=device.memory_bytes,
        source=device.peaks_basis,
    )
