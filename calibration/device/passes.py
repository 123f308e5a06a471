"""Predict whole passes from the kernel fits, and explain where a measured pass departs from its prediction."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from roofcal.calibration.device.cases import all_reduce_case, new_tokens, parts_of, phase_of
from roofcal.calibration.device.fit import Roofline
from roofcal.calibration.device.operations import operation
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.gaps import take_gap
from roofcal.results.schema.device import Case, CaseSummary, DeviceReport, PassSummary
from roofcal.results.schema.findings import Cause, Estimate, Gap
from roofcal.results.text import figure

Fits = Mapping[tuple[str, str], Roofline]  # by suite and precision

_PARTS = {"gemm": "GEMMs", "attention": "Attention", "small_ops": "Small operations"}
NOISY_HOST = 0.1  # the share of a case spent waiting for a core, above which its time is not the CPU's own
_LEAST_SHARE = 0.1
_NOISY_SPREAD = 0.15
_CLOCK_CHANGE = 0.05


def _part(kernel: Case) -> str:
    return str(operation(kernel).part)


def _fitted_s(fits: Fits, kernel: Case) -> float:
    return float(fits[kernel.suite, kernel.dtype].times_s([kernel])[0])


def predict_pass(setup: DeviceSetup, fits: Fits, case: Case) -> tuple[Estimate | None, dict[str, float]]:
    """The sum of the pass's kernels, and that sum by part. None where some kind of kernel could not be fitted."""
    by_fit, parts = defaultdict(list), dict.fromkeys(_PARTS, 0.0)
    for kernel, calls in parts_of(setup, case):
        if (kernel.suite, kernel.dtype) not in fits:
            return None, {}
        by_fit[kernel.suite, kernel.dtype].append((kernel, calls))
        parts[_part(kernel)] += calls * _fitted_s(fits, kernel)
    totals = [fits[key].total_s([k for k, _ in group], [n for _, n in group]) for key, group in by_fit.items()]
    value = sum(total.value for total in totals)
    # The fits are independent, so their uncertainties add in quadrature.
    below = math.hypot(*(total.value - total.low for total in totals))
    above = math.hypot(*(total.high - total.value for total in totals))
    return Estimate(value, value - below, value + above), parts


def _whole_model_s(setup: DeviceSetup, fits: Fits, measured: CaseSummary, with_all_reduce: bool) -> float:
    """Extrapolate a pass: add the layers that did not fit and the TP group's all-reduces, where measured."""
    case, time_s, layers = measured.case, measured.time_s.value, setup.model.layers
    once = [kernel for kernel, _ in parts_of(setup, case) if kernel.name in ("head", "token")]
    once_s = sum(_fitted_s(fits, kernel) for kernel in once if (kernel.suite, kernel.dtype) in fits)
    time_s += max(time_s - once_s, 0.0) / setup.layers_run * (layers - setup.layers_run)
    if with_all_reduce:
        fit = next(fit for (suite, _), fit in fits.items() if suite == "all_reduce")
        message = all_reduce_case(setup.tp, new_tokens(case) * setup.model.hidden, setup.activation_dtype)
        time_s += 2 * layers * float(fit.times_s([message])[0])
    return time_s


def summarise_pass(setup: DeviceSetup, fits: Fits, measured: CaseSummary, report: DeviceReport) -> PassSummary:
    case, peak_bytes_per_s, peak_flops_per_s = measured.case, report.peak_bytes_per_s, report.peak_flops_per_s
    all_reduce = report.all_reduce if report.all_reduce and report.all_reduce.ranks == setup.tp else None
    predicted, parts = predict_pass(setup, fits, case)
    tokens, time_s = new_tokens(case), _whole_model_s(setup, fits, measured, all_reduce is not None)
    tok_s = tokens / time_s
    # NCCL takes 19 µs for a small message on 8 H100s where vLLM's own kernel takes 5, so an engine lies between
    # the speeds with and without that latency.
    latency_s = 2 * setup.model.layers * all_reduce.latency_s.value if all_reduce else 0.0
    power_w = measured.telemetry.power_w if measured.telemetry else None
    return PassSummary(
        phase=phase_of(case),
        case=measured.label,
        batch=case.batch,
        context=case.context,
        measured_s=measured.time_s,
        predicted_s=predicted,
        predicted_parts_s=parts,
        tok_s=tok_s,
        tok_s_basis="measured" if setup.layers_run == setup.model.layers and setup.tp == 1 else "extrapolated",
        plain_mbu=peak_bytes_per_s and measured.bytes_per_s / peak_bytes_per_s,
        plain_mfu=peak_flops_per_s and measured.flops_per_s / peak_flops_per_s,
        joules_per_token=power_w and setup.tp * power_w / tok_s,
        tok_s_without_allreduce_latency=tokens / (time_s - latency_s) if all_reduce else None,
    )


def pass_gap(
    setup: DeviceSetup, fits: Fits, measured: CaseSummary, report: DeviceReport, threshold: float
) -> Gap | None:
    """Compare a pass with its prediction. The run's drift and any waits for a core widen the measured interval."""
    predicted, fitted_s = predict_pass(setup, fits, measured.case)
    if predicted is None:
        return None
    kernels = parts_of(setup, measured.case)
    timed = {replace(summary.case, backend="", pace="steady"): summary for summary in report.cases}
    alone = {kernel: timed[kernel] for kernel, _ in kernels if kernel in timed}
    waited = max(summary.waited_share or 0.0 for summary in (measured, *alone.values()))
    drift = 0.0 if setup.interleaved else report.drift or 0.0  # interleaved, a pass and its kernels drift together
    # Threads that meet at barriers lose more than their waits: they all stand still while any one of them waits.
    noise = max(math.exp(abs(math.log1p(drift))), 1 / max(1 - 2 * waited, 0.1))
    time_s = measured.time_s
    gap = take_gap(
        "kernel",
        measured.label,
        "step_ms" if phase_of(measured.case) == "decode" else "prefill_ms",
        predicted=predicted.scaled(1e3),
        measured=Estimate(time_s.value, time_s.low / noise, time_s.high * noise).scaled(1e3),
        threshold=threshold,
    )
    if not gap.flagged:
        return gap
    causes = _causes(fits, measured, fitted_s, kernels, alone)
    if waited > NOISY_HOST:
        message = f"Other processes held a core for up to {waited:.0%} of the time that this pass or its kernels ran."
        causes.insert(len(causes) if gap.conclusive else 0, Cause("noisy_host", message))
    return replace(gap, causes=causes)


def _causes(
    fits: Fits,
    measured: CaseSummary,
    fitted_s: Mapping[str, float],
    kernels: Sequence[tuple[Case, int]],
    alone: Mapping[Case, CaseSummary],
) -> list[Cause]:
    """Split the gap into what each fit misses at these very shapes, and what appears only when they run together."""
    alone_s = dict.fromkeys(_PARTS, 0.0)
    for kernel, calls in kernels:
        alone_s[_part(kernel)] += calls * (alone[kernel].time_s.value if kernel in alone else _fitted_s(fits, kernel))
    time_s = measured.time_s.value
    gap_s, together_s = time_s - sum(fitted_s.values()), time_s - sum(alone_s.values())
    causes = [
        Cause(
            f"{part}_off_roofline",
            f"{name} took {figure(alone_s[part] * 1e3)} ms when timed alone at this size, but the fit over all sizes"
            f" predicts {figure(fitted_s[part] * 1e3)} ms.",
            (alone_s[part] - fitted_s[part]) / gap_s,
        )
        for part, name in _PARTS.items()
    ]
    why = "more than its kernels timed alone: they evict each other's data, or wait on launches"
    if together_s < 0:
        why = "less than its kernels timed alone: they find data in the cache, or the clock was higher"
    causes.append(Cause("between_kernels", f"{figure(abs(together_s) * 1e3)} ms {why}.", together_s / gap_s))
    shared = sorted((c for c in causes if (c.share or 0) >= _LEAST_SHARE), key=lambda cause: -(cause.share or 0))
    return shared + _circumstances(measured, alone.get(kernels[0][0]))


def _circumstances(measured: CaseSummary, gemm: CaseSummary | None) -> list[Cause]:
    causes = []
    during, before = (summary and summary.telemetry and summary.telemetry.sm_clock_hz for summary in (measured, gemm))
    if during and before and abs(during / before - 1) > _CLOCK_CHANGE:
        message = f"The clock was {during / 1e6:.0f} MHz in the pass and {before / 1e6:.0f} MHz under its GEMMs."
        causes.append(Cause("clock_changed", message))
    if measured.spread > _NOISY_SPREAD:
        causes.append(Cause("noisy_pass", f"The pass's own samples spread by {measured.spread:.0%}."))
    return causes
