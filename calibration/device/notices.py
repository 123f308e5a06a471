"""The warnings of a device calibration, and what makes one invalid."""

import statistics
from collections.abc import Iterator, Sequence

from roofcal.calibration.device.cases import cold_bytes, label, why_no_pass
from roofcal.calibration.device.passes import NOISY_HOST
from roofcal.calibration.device.setup import Setup
from roofcal.calibration.specs.dtypes import peak_flops_per_s, supports
from roofcal.results.schema.device import CaseSamples, DeviceReport
from roofcal.results.schema.findings import Notice

_BANDWIDTH_MARGIN = 1.01  # data sheets round
_BOOST_MARGIN = 1.25  # FLOP peaks are stated at a clock that cards exceed: an H100 by 8%, and a GeForce by more
_PIN_RATE_MISMATCH = 0.07  # older drivers overstate a B200's bus by 6.7%
_DRIFT = {"cuda": 0.05, "cpu": 0.15}
_NOISY_SPREAD = {"cuda": 0.05, "cpu": 0.15}
_TAINTS = ("alone", "slowdown")


def _physics(setup: Setup, report: DeviceReport) -> Iterator[Notice]:
    sheet, pin_rate = setup.sheet, setup.device.pin_rate_bytes_per_s
    bandwidth = max(sheet.bandwidth_bytes_per_s if sheet else 0, pin_rate or 0)
    excesses = []
    for summary in report.cases:
        case, rate = summary.case, cold_bytes(summary.case) / summary.time_s.value
        if bandwidth and rate > _BANDWIDTH_MARGIN * bandwidth:
            excesses.append((rate / bandwidth, "memory bandwidth", summary.label))
        if sheet and case.flops and supports(sheet, case.dtype):
            ratio = summary.flops_per_s / peak_flops_per_s(sheet, case.dtype)
            excesses += [(ratio, "FLOP peak", summary.label)] if ratio > _BOOST_MARGIN else []
    if excesses:
        ratio, limit, name = max(excesses)
        cause = "the data sheet given with --gpu" if setup.sheet_declared else "the timer or the card's name"
        cases = len({name for _, _, name in excesses})
        message = (
            f"{cases} cases beat a physical limit (worst: {name}, at {ratio:,.2f} times the {limit}). Suspect {cause}."
        )
        yield Notice("above_physical_limit", message, invalidates=True)
    if sheet and pin_rate and abs(pin_rate / sheet.bandwidth_bytes_per_s - 1) > _PIN_RATE_MISMATCH:
        yield Notice(
            "pin_rate_mismatch",
            f"Bus width x memory clock gives {pin_rate / 1e9:,.0f} GB/s, but the data sheet of {sheet.id} says"
            f" {sheet.bandwidth_bytes_per_s / 1e9:,.0f}. If this is another board, declare it with --gpu FILE.",
        )


def _method(samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    if wrong := [sample for sample in samples if sample.values_ok is False]:
        names = f"{len(wrong)} cases gave wrong values (first: {label(wrong[0].case, wrong[0].card)})"
        yield Notice("wrong_values", f"{names}. Suspect the card or this torch build.", invalidates=True)
    if eager := [sample for sample in samples if sample.timing == "eager" and sample.case.op != "all_reduce"]:
        message = f"CUDA graph capture failed, so {len(eager)} cases were launched one by one."
        yield Notice("eager_timing", f"{message} Short kernels then time the host. Try another torch release.")
    for fallback in dict.fromkeys(sample.fallback for sample in samples if sample.fallback):
        yield Notice(
            "fallback", f"The {fallback}. Whole passes are slower for it. Triton needs gcc and Python's headers."
        )


def _stability(setup: Setup, report: DeviceReport) -> Iterator[Notice]:
    kind = setup.device.kind
    if report.drift is not None and abs(report.drift) > _DRIFT[kind]:
        message = (
            f"The first case's time had changed by {report.drift:+.0%} at the end: the load or the clocks changed."
        )
        yield Notice("drift", f"{message} Run again on a quiet machine.", invalidates=kind == "cuda")
    spread = statistics.median(case.spread for case in report.cases) if report.cases else 0.0
    if disturbed := [case for case in report.cases if (case.waited_share or 0) > NOISY_HOST]:
        message = f"Other processes took cores from {len(disturbed)} of {len(report.cases)} cases, which ran slower."
        yield Notice("noisy_host", f"{message} Run again on a quiet machine.")
    elif spread > _NOISY_SPREAD[kind]:
        yield Notice("noisy", f"A typical case's samples spread by {spread:.0%}. Something else is using this machine.")
    for check in report.health.checks if report.health else ():
        if check.passed is False:
            message = f"The card is not at its best: {check.detail}. These figures do not stand for others of its kind."
            yield Notice(f"health_{check.name}", message, invalidates=check.name in _TAINTS)
    if slow := [str(card.card) for card in report.cards if card.slow]:
        yield Notice(
            "slow_card", f"Card {' and '.join(slow)} lags the others, and a TP group runs at its slowest card."
        )


def _coverage(setup: Setup, report: DeviceReport, samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    model, device = setup.model, setup.device
    if device.simulated:
        yield Notice(
            "simulated_device", "This card is a stand-in that computes nothing. No figure here is a measurement."
        )
    if device.kind == "cuda" and not setup.sheet and not device.mig:
        message = f"There is no data sheet for {device.name!r}, so factors are shares of the measured ceilings."
        yield Notice("unknown_card", f"{message} Declare one with --gpu FILE.")
    if reason := device.lacks.get(setup.dtype):
        yield Notice("precision_skipped", f"The GEMMs and whole passes were skipped: {reason}. Try another --dtype.")
    elif reason := why_no_pass(model):
        yield Notice("no_whole_pass", f"The factors are not checked on {model.name}, as {reason}.")
    elif 0 < setup.layers_run < model.layers:
        why = "fit in memory" if device.kind == "cuda" else "fit a CPU's memory and time"
        message = f"The whole passes ran the {setup.layers_run} of {model.layers} layers that {why}."
        yield Notice("partial_model", f"{message} Tokens a second are extrapolated to all of them.")
    if setup.tp > 1 and report.passes and not (report.all_reduce and report.all_reduce.ranks == setup.tp):
        message = f"One shard of {setup.tp} ran, and no all-reduce among {setup.tp} cards was measured."
        yield Notice("no_all_reduce", f"{message} Tokens a second leave it out, and so are an upper bound.")
    if model.sliding_layers and any(summary.context > model.sliding_window for summary in report.passes):
        yield Notice("no_sliding_window", "The whole passes attend to all of the context, not to a sliding window.")
    expected = {*device.lacks.values(), why_no_pass(model)}
    lost = [s for s in samples if s.skipped and s.skipped not in expected and s.case.suite != "backend"]
    if lost:
        first = f"{label(lost[0].case, lost[0].card)}: {lost[0].skipped}"
        yield Notice("cases_skipped", f"{len(lost)} of {len(samples)} cases were skipped (first: {first}).")


def device_notices(setup: Setup, report: DeviceReport, samples: Sequence[CaseSamples]) -> list[Notice]:
    return [*_physics(setup, report), *_method(samples), *_stability(setup, report), *_coverage(setup, report, samples)]
