"""Derive a device's report, factors, gaps and warnings from its raw samples. The result is repeatable."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.device.cases import cold_bytes, label, phase_of
from roofcal.calibration.device.fit import Roofline, fit_roofline, median_estimate
from roofcal.calibration.device.health import assess
from roofcal.calibration.device.multi_gpu import all_reduce_summary, gpu_summaries
from roofcal.calibration.device.notices import device_notices, factor_notices, largest_decode_attention
from roofcal.calibration.device.operations import operation
from roofcal.calibration.device.passes import Fits, pass_gap, summarise_pass
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.device.side_cases import skip_if_wrong_side_case
from roofcal.calibration.specs.dtypes import bytes_per_weight, peak_flops_per_s, supports
from roofcal.results.errors import InputError
from roofcal.results.schema.device import (
    CaseSamples,
    CaseSummary,
    DeviceReport,
    KernelFactors,
    KernelFit,
    Skip,
    value_of,
)
from roofcal.results.schema.findings import Estimate, Gap, Notice
from roofcal.results.schema.record import Record

_UNFITTED = ("ceiling", "backend", "pass", "drift", "cards", "scaled_gemm")
_ABOVE_LARGEST = 1.05  # fixed costs are at most this part of a GEMM on 1 GB


class DeviceFindings(Struct, frozen=True):
    report: DeviceReport
    factors: KernelFactors | None
    gaps: list[Gap]
    warnings: list[Notice]

    def add_to(self, record: Record) -> None:
        record.device, record.factors.kernel = self.report, self.factors
        record.gaps += self.gaps
        record.warnings += self.warnings


def summarise_case(samples: CaseSamples) -> CaseSummary:
    case, time_s = samples.case, median_estimate(samples.times_s)
    low, high = np.percentile(samples.times_s, [25, 75])
    return CaseSummary(
        label=label(case, samples.card),
        case=case,
        time_s=time_s,
        spread=float(high - low) / time_s.value,
        samples=len(samples.times_s),
        bytes_per_s=case.traffic_bytes / time_s.value,
        flops_per_s=case.flops / time_s.value,
        ended_s=samples.ended_s,
        telemetry=samples.telemetry,
        waited_share=samples.waited_share,
    )


def _fastest(summaries: Iterable[CaseSummary]) -> Estimate | None:
    """The best rate: of FLOPs for a GEMM, and otherwise of bytes."""
    works = [(summary.case.flops or summary.case.traffic_bytes, summary.time_s) for summary in summaries]
    rates = [Estimate(work / time_s.value, work / time_s.high, work / time_s.low) for work, time_s in works]
    return max(rates, key=lambda rate: rate.value, default=None)


def _gemm_ceiling(timed: Sequence[CaseSummary], dtype: str) -> float | None:
    """The fastest GEMM, once the square has run. A noisy host can slow that alone, and a beaten rate is no ceiling."""
    gemms = [s for s in timed if s.case.op == "gemm" and s.case.dtype == dtype and s.case.suite != "cards"]
    has_square = any(s.case.suite == "ceiling" and s.case.pace != "sustained" for s in gemms)
    return value_of(_fastest(gemms)) if has_square else None


def _attention_backends(timed: Sequence[CaseSummary]) -> dict[str, str]:
    """By phase, the kernel that won the largest case."""
    cases = (s.case for s in timed if operation(s.case).part == "attention" and s.case.suite != "backend")
    return {phase_of(case): case.backend for case in sorted(cases, key=lambda case: case.traffic_bytes)}


def _drift(timed: Sequence[CaseSummary], *, gemm: bool) -> float | None:
    """The change in the time of a memory or GEMM ceiling that was repeated at the end of the run."""
    again = next((s for s in timed if s.case.suite == "drift" and bool(s.case.flops) == gemm), None)
    first = next((s for s in timed if again and s.case == replace(again.case, suite="ceiling")), None)
    return again.time_s.value / first.time_s.value - 1 if again and first else None


def _ceilings(setup: DeviceSetup, timed: Sequence[CaseSummary]) -> DeviceReport:
    """Start the report with the figures that need no fit."""
    ceilings = [summary for summary in timed if summary.case.suite == "ceiling"]
    squares = [summary for summary in ceilings if summary.case.op == "gemm"]
    read = _fastest(summary for summary in ceilings if summary.case.op != "gemm")
    bursts = {
        dtype: rate
        for dtype in dict.fromkeys(summary.case.dtype for summary in squares)
        if (rate := _fastest(s for s in squares if s.case.dtype == dtype and s.case.pace != "sustained"))
    }
    sheet = setup.sheet if setup.sheet and supports(setup.sheet, setup.dtype) else None
    basis: Literal["published", "declared", "measured"] = "declared" if setup.sheet_declared else "published"
    return DeviceReport(
        name=setup.device.name,
        kind=setup.device.kind,
        gpu=setup.sheet.id if setup.sheet else None,
        memory_bytes=setup.device.memory_bytes,
        model=setup.model.name,
        dtype=setup.dtype,
        kv_dtype=setup.kv_dtype,
        tp=setup.tp,
        layers=setup.model.layers,
        layers_run=setup.layers_run,
        peaks_basis=basis if sheet else "measured",
        peak_bytes_per_s=sheet.bandwidth_bytes_per_s if sheet else value_of(read),
        peak_flops_per_s=peak_flops_per_s(sheet, setup.dtype) if sheet else _gemm_ceiling(timed, setup.dtype),
        read_bytes_per_s=read,
        burst_flops_per_s=bursts,
        sustained_flops_per_s=_fastest(summary for summary in squares if summary.case.pace == "sustained"),
        attention_backends=_attention_backends(timed),
        drift=_drift(timed, gemm=False),
        gemm_drift=_drift(timed, gemm=True),
    )


def _most_bytes_per_s(report: DeviceReport, group: Sequence[CaseSummary]) -> float:
    """Bound a GPU's fitted weight streaming by its largest matrices, which many small ones would otherwise outvote."""
    large = [s.bytes_per_s for s in group if s.case.suite == "decode_gemm" and cold_bytes(s.case) >= 1e9]
    return _ABOVE_LARGEST * max(large) if large and report.kind == "cuda" else math.inf


def _fit_suites(report: DeviceReport, timed: Sequence[CaseSummary]) -> Fits:
    """Fit each suite. A rate that its cases never reach, such as bandwidth in a prefill, starts from the ceiling."""
    groups: dict[tuple[str, str], list[CaseSummary]] = defaultdict(list)
    for summary in timed:
        if summary.case.suite not in _UNFITTED:
            groups[summary.case.suite, summary.case.dtype].append(summary)
    fits = {}
    for (suite, dtype), group in groups.items():
        read = report.read_bytes_per_s if suite.startswith(("prefill", "burst")) else None
        burst = report.burst_flops_per_s.get(dtype) if suite.startswith("decode") else None
        fits[suite, dtype] = fit_roofline(
            [summary.case for summary in group],
            [summary.time_s.value for summary in group],
            bytes_per_s=read.value if read else 0.0,
            flops_per_s=burst.value if burst else 0.0,
            most_bytes_per_s=_most_bytes_per_s(report, group),
        )
    return fits


def _with_fitted_time(fits: Fits, summary: CaseSummary) -> CaseSummary:
    fit = fits.get((summary.case.suite, summary.case.dtype))
    return replace(summary, fitted_s=float(fit.times_s([summary.case])[0])) if fit else summary


def _describe_fit(fit: Roofline, group: Sequence[CaseSummary]) -> KernelFit:
    case = group[0].case
    return KernelFit(
        suite=case.suite,
        dtype=case.dtype,
        launch_s=fit.launch_s,
        bytes_per_s=fit.bytes_per_s,
        flops_per_s=fit.flops_per_s if case.flops and operation(case).reports_flops else None,
        sharpness=fit.sharpness,
        cases=len(group),
        median_error=statistics.median(abs((s.fitted_s or 0) / s.time_s.value - 1) for s in group),
    )


def _kv_share_of_ceiling(report: DeviceReport, fit: Roofline | None) -> float | None:
    """Divide decode attention's rate by the read ceiling, net of the fixed cost, which dominates a small cache."""
    largest, ceiling = largest_decode_attention(report), report.read_bytes_per_s
    if not (report.kind == "cuda" and largest and fit and ceiling):
        return None
    busy_s = max(largest.time_s.value - fit.launch_s.value, largest.time_s.value / 2)
    return largest.case.traffic_bytes / busy_s / ceiling.value


def _factors(setup: DeviceSetup, report: DeviceReport, fits: Fits) -> KernelFactors | None:
    decode, prefill = (fits.get((suite, setup.dtype)) for suite in ("decode_gemm", "prefill_gemm"))
    bandwidth, rate = report.peak_bytes_per_s, report.peak_flops_per_s
    if not (decode and prefill and bandwidth and rate):
        return None
    kv = fits.get(("decode_attention", setup.kv_dtype))
    attention = fits.get(("prefill_attention", setup.activation_dtype))
    if setup.sheet and report.peaks_basis != "measured":
        attention_peak = peak_flops_per_s(setup.sheet, setup.activation_dtype)
    else:
        attention_peak = _gemm_ceiling(report.cases, setup.activation_dtype) or rate
    steps = sorted((p for p in report.passes if p.phase == "decode"), key=lambda p: (p.batch, p.context))
    prefills = sorted((p for p in report.passes if p.phase == "prefill"), key=lambda p: p.context)
    return KernelFactors(
        bandwidth_efficiency=decode.bytes_per_s.scaled(1 / bandwidth),
        mfu=prefill.flops_per_s.scaled(1 / rate),
        decode_launch_s=decode.launch_s,
        prefill_launch_s=prefill.launch_s,
        kv_efficiency=kv.bytes_per_s.scaled(1 / bandwidth) if kv else None,
        attention_mfu=attention.flops_per_s.scaled(1 / attention_peak) if attention else None,
        plain_mbu=steps[0].plain_mbu if steps else None,
        plain_mfu=prefills[-1].plain_mfu if prefills else None,
        kv_share_of_ceiling=_kv_share_of_ceiling(report, kv),
    )


def summarise(setup: DeviceSetup, samples: Sequence[CaseSamples], threshold: float) -> DeviceFindings:
    """Summarise a run's samples. Any part of them will do, so an interrupted run keeps what it has."""
    samples = [skip_if_wrong_side_case(setup, sample) for sample in samples]
    timed = [summarise_case(sample) for sample in samples if sample.times_s]
    report = _ceilings(setup, timed)
    fits = _fit_suites(report, timed)
    timed = [_with_fitted_time(fits, summary) for summary in timed]
    report.fits = [
        _describe_fit(fit, [s for s in timed if (s.case.suite, s.case.dtype) == key]) for key, fit in fits.items()
    ]
    if decode := fits.get(("decode_gemm", setup.dtype)):
        flops_per_byte = decode.flops_per_s.value / decode.bytes_per_s.value
        report.compute_bound_batch = flops_per_byte * bytes_per_weight(setup.dtype) / 2
    report.all_reduce = all_reduce_summary(fits, timed)

    passes = sorted((summary for summary in timed if summary.case.suite == "pass"), key=lambda s: s.case.op)
    report.passes = [summarise_pass(setup, fits, summary, report) for summary in passes]
    predicted = {summary.case: summary.predicted_s.value for summary in report.passes if summary.predicted_s}
    report.cases = [replace(s, fitted_s=predicted[s.label]) if s.label in predicted else s for s in timed]
    report.skips = [Skip(label(sample.case, sample.card), sample.skipped) for sample in samples if sample.skipped]
    report.cards = gpu_summaries(report, samples)
    report.health, unhealthy = assess(setup, report, samples) if setup.device.kind == "cuda" else (None, [])

    gaps = [gap for summary in passes if (gap := pass_gap(setup, fits, summary, report, threshold))]
    factors = _factors(setup, report, fits)
    warnings = [*unhealthy, *device_notices(setup, report, samples), *factor_notices(report, factors)]
    return DeviceFindings(report, factors, gaps, warnings)


def rederive(setup: bytes, samples: bytes, threshold: float) -> DeviceFindings:
    """Summarise the contents of a record's SETUP_FILE and SAMPLES_FILE, less a last line that a kill cut short."""
    try:
        whole_lines = samples[: samples.rfind(b"\n") + 1]
        cases = msgspec.json.Decoder(CaseSamples).decode_lines(whole_lines)
        return summarise(msgspec.json.decode(setup, type=DeviceSetup), cases, threshold)
    except (msgspec.DecodeError, ValueError, ArithmeticError, LookupError) as error:
        raise InputError(f"the record's device samples are damaged ({error}). Restore it from a copy.") from None
