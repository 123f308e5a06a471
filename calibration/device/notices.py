"""The warnings of a device calibration, and what makes one invalid."""

import statistics
from collections.abc import Iterator, Sequence

from roofcal.calibration.device.cases import label, why_no_pass
from roofcal.calibration.device.hardware_errors import name_gpus
from roofcal.calibration.device.operations import TRITON_KERNELS
from roofcal.calibration.device.passes import NOISY_HOST
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.device.side_cases import BANDWIDTH_MARGIN, BOOST_MARGIN, beaten_limit, is_side_case
from roofcal.calibration.device.trials import WRONG_VALUES
from roofcal.results.schema.device import CaseSamples, CaseSummary, DeviceReport, KernelFactors
from roofcal.results.schema.findings import Notice
from roofcal.results.text import counted

_PIN_RATE_MISMATCH = 0.07  # older drivers overstate a B200's bus by 6.7%
_DRIFT = {"cuda": 0.05, "cpu": 0.15}
_NOISY_SPREAD = {"cuda": 0.05, "cpu": 0.15}
_INVALID_GEMM_DRIFT = 0.1  # a healthy GPU boosts a little less once it is warm
_LOOSE_FACTOR = 1.25  # the top of its interval, over its value
_FACTOR_LIMITS = {
    "bandwidth_efficiency": BANDWIDTH_MARGIN,
    "kv_efficiency": BANDWIDTH_MARGIN,
    "mfu": BOOST_MARGIN,
    "attention_mfu": BOOST_MARGIN,
}


def _physics(setup: DeviceSetup, report: DeviceReport) -> Iterator[Notice]:
    sheet, pin_rate = setup.sheet, setup.device.pin_rate_bytes_per_s
    measured = (summary for summary in report.cases if not is_side_case(setup, summary.case))
    excesses = [(*beaten, s.label) for s in measured if (beaten := beaten_limit(setup, s.case, s.time_s.value))]
    if excesses:
        ratio, limit, name = max(excesses)
        cause = "the data sheet given with --gpu" if setup.sheet_declared else "the timer or the GPU's name"
        worst = f"worst: {name}, at {ratio:,.2f} times the {limit}"
        message = f"{counted(len(excesses), 'case')} beat a physical limit ({worst}). Suspect {cause}."
        yield Notice("above_physical_limit", message, invalidates=True)
    if sheet and pin_rate and abs(pin_rate / sheet.bandwidth_bytes_per_s - 1) > _PIN_RATE_MISMATCH:
        yield Notice(
            "pin_rate_mismatch",
            f"Bus width x memory clock gives {pin_rate / 1e9:,.0f} GB/s, but the data sheet of {sheet.id} says"
            f" {sheet.bandwidth_bytes_per_s / 1e9:,.0f}. If this is another board, declare it with --gpu FILE.",
        )


def _method(samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    if wrong := [sample for sample in samples if sample.values_ok is False]:
        names = f"{counted(len(wrong), 'case')} gave wrong values (first: {label(wrong[0].case, wrong[0].card)})"
        yield Notice("wrong_values", f"{names}. Suspect the device or this torch build.", invalidates=True)
    if eager := [sample for sample in samples if sample.timing == "eager" and sample.case.op != "all_reduce"]:
        message = f"CUDA graph capture failed, so {counted(len(eager), 'case')} ran in eager mode."
        yield Notice("eager_timing", f"{message} Short kernels include launch overhead. Try another torch release.")
    for fallback in dict.fromkeys(sample.fallback for sample in samples if sample.fallback):
        yield Notice(
            "fallback", f"The {fallback}. That slows the forward passes. Triton needs gcc and Python's headers."
        )


def _failed_kernels(samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    """Warn of kernels that gave wrong values, and of roofcal's own that did not run. torch's may decline a case."""
    failed: dict[str, CaseSamples] = {}
    for trial in (sample for sample in samples if sample.case.suite == "backend" and sample.skipped):
        if trial.skipped == WRONG_VALUES or trial.case.backend in TRITON_KERNELS:
            failed.setdefault(f"{trial.case.op} {trial.case.backend}", trial)
    for trial in failed.values():
        message = f"A candidate kernel failed its trial ({label(trial.case)}): {trial.skipped}."
        yield Notice("kernel_failed", f"{message} Only kernels that passed were timed, and they may be slower.")


def _stability(setup: DeviceSetup, report: DeviceReport) -> Iterator[Notice]:
    kind = setup.device.kind
    for first, drift, invalid_above in (("case", report.drift, 0), ("GEMM", report.gemm_drift, _INVALID_GEMM_DRIFT)):
        if drift is not None and abs(drift) > _DRIFT[kind]:
            message = f"The first {first}'s time had changed by {drift:+.0%} when it was repeated at the end."
            advice = "The clocks or the load changed during the run. Run again on a quiet machine."
            yield Notice("drift", f"{message} {advice}", invalidates=kind == "cuda" and abs(drift) > invalid_above)
    measured = [summary for summary in report.cases if summary.case.suite != "backend"]
    spread = statistics.median(summary.spread for summary in measured) if measured else 0.0
    if disturbed := [summary for summary in measured if (summary.waited_share or 0) > NOISY_HOST]:
        message = f"Other processes took cores from {len(disturbed)} of {len(measured)} cases, which ran slower."
        yield Notice("noisy_host", f"{message} Run again on a quiet machine.")
    elif spread > _NOISY_SPREAD[kind]:
        yield Notice("noisy", f"A typical case's samples spread by {spread:.0%}. Something else is using this machine.")
    if slow := [gpu.card for gpu in report.cards if gpu.slow]:
        message = f"Slower than the other GPUs: {name_gpus(slow)}. A TP group runs at the speed of its slowest."
        yield Notice("slow_card", message)


def _coverage(setup: DeviceSetup, report: DeviceReport, samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    model, device = setup.model, setup.device
    if device.simulated:
        yield Notice(
            "simulated_device", "This GPU is a stand-in that computes nothing. No figure here is a measurement."
        )
    if device.kind == "cuda" and not setup.sheet and not device.mig:
        message = f"There is no data sheet for {device.name!r}, so factors are shares of the measured ceilings."
        yield Notice("unknown_card", f"{message} Declare one with --gpu FILE.")
    if reason := device.lacks.get(setup.dtype):
        yield Notice("precision_skipped", f"The GEMMs and forward passes were skipped: {reason}. Try another --dtype.")
    elif reason := why_no_pass(setup):
        yield Notice("no_whole_pass", f"The factors are not checked on {model.name}, as {reason}.")
    elif 0 < setup.layers_run < model.layers:
        why = "fit in memory" if device.kind == "cuda" else "fit a CPU's memory and time"
        message = f"The forward passes ran the {setup.layers_run} of {model.layers} layers that {why}."
        yield Notice("partial_model", f"{message} tok/s is extrapolated to all layers.")
    if setup.tp > 1 and report.passes and not (report.all_reduce and report.all_reduce.ranks == setup.tp):
        message = f"One shard of {setup.tp} ran, and no all-reduce among {setup.tp} GPUs was measured."
        yield Notice("no_all_reduce", f"{message} Without it, tok/s is an upper bound.")
    if model.sliding_layers and any(summary.context > model.sliding_window for summary in report.passes):
        yield Notice("no_sliding_window", "The forward passes use full attention, not the model's sliding window.")
    expected = {*device.lacks.values(), why_no_pass(setup)}
    lost = [s for s in samples if s.skipped and s.skipped not in expected and s.case.suite != "backend"]
    if lost:
        first = f"{label(lost[0].case, lost[0].card)}: {lost[0].skipped}"
        planned = sum(sample.case.suite != "backend" for sample in samples)
        yield Notice("cases_skipped", f"{len(lost)} of {planned} cases were skipped (first: {first}).")


def largest_decode_attention(report: DeviceReport) -> CaseSummary | None:
    """The decode attention case that reads the most bytes of a cache in the run's precision."""
    own = (s for s in report.cases if (s.case.suite, s.case.dtype) == ("decode_attention", report.kv_dtype))
    return max(own, key=lambda summary: summary.case.traffic_bytes, default=None)


def factor_notices(report: DeviceReport, factors: KernelFactors | None) -> Iterator[Notice]:
    """Warn of factors that are missing, impossible or poorly determined. A measured peak is no physical limit."""
    if factors is None:
        message = "No factors were fitted: that needs the ceilings, and both decode and prefill GEMMs."
        yield Notice("no_kernel_factors", message, invalidates=True)
        return
    shares = {name: share for name in _FACTOR_LIMITS if (share := getattr(factors, name))}
    if above := [name for name, share in shares.items() if share.value > 1]:
        values = ", ".join(f"{name} {shares[name].value:,.3f}" for name in above)
        why = "Either that peak is too low, or the kernels were too small to show their rate."
        message = f"Above the {report.peaks_basis} peak: {values}. {why}"
        impossible = report.peaks_basis != "measured" and any(shares[n].value > _FACTOR_LIMITS[n] for n in above)
        yield Notice("factor_above_peak", message, invalidates=impossible)
    if loose := {name: share for name, share in shares.items() if share.high > _LOOSE_FACTOR * share.value}:
        ranges = ", ".join(f"{name} ({share.low:.2f} to {share.high:.2f})" for name, share in loose.items())
        message = f"Poorly determined: {ranges}. The kernels were too few, too small or too scattered to fix the rate."
        yield Notice("factor_uncertain", f"{message} Predictions for other shapes are unreliable.")
    if factors.attention_is_slow and (largest := largest_decode_attention(report)):
        kernel = f" ({largest.case.backend})" if largest.case.backend else ""
        yield Notice(
            "slow_attention",
            f"The fastest decode attention kernel{kernel} read the largest cache at {factors.kv_share_of_ceiling:.0%}"
            " of the read ceiling. Engines' kernels reach about 90%, so kv_efficiency probably understates this GPU.",
        )


def device_notices(setup: DeviceSetup, report: DeviceReport, samples: Sequence[CaseSamples]) -> Iterator[Notice]:
    yield from _physics(setup, report)
    yield from _method(samples)
    yield from _failed_kernels(samples)
    yield from _stability(setup, report)
    yield from _coverage(setup, report, samples)
