"""A device calibration on one screen."""

from collections.abc import Iterator

from roofcal.harness.terminal import say, table
from roofcal.harness.views.layout import columns, show_gap_count
from roofcal.results.figures import scaled_fp8_ratios
from roofcal.results.labels import factor_of, gap_status
from roofcal.results.schema.device import DeviceReport, KernelFactors, KernelFit, PassSummary, value_of
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.record import Record
from roofcal.results.text import figure, gibibytes, interval, percent

_MOST_CAUSES = 3
_FACTOR_ROWS = (
    ("bandwidth_efficiency", "decode_gemm", "weight streaming"),
    ("mfu", "prefill_gemm", "prefill GEMMs"),
    ("kv_efficiency", "decode_attention", "decode attention"),
    ("attention_mfu", "prefill_attention", "prefill attention"),
)


def _bandwidth(bytes_per_s: float | None) -> str:
    return "-" if bytes_per_s is None else f"{figure(bytes_per_s / 1e9)} GB/s"


def _flops(flops_per_s: float | None) -> str:
    if flops_per_s is None:
        return "-"
    return f"{figure(flops_per_s / 1e12)} TFLOP/s" if flops_per_s >= 1e12 else f"{figure(flops_per_s / 1e9)} GFLOP/s"


def _title(record: Record, report: DeviceReport) -> str:
    threads = record.conditions.get("device.threads")
    size = f"{threads.value} threads" if threads else gibibytes(report.memory_bytes)
    shard = f", one shard of TP {report.tp}" if report.tp > 1 else ""
    layers = f", {report.layers_run} of {report.layers} layers" if 0 < report.layers_run < report.layers else ""
    simulated = "SIMULATED: " if any(warning.code == "simulated_device" for warning in record.warnings) else ""
    return f"{simulated}{report.name}, {size}: {report.model} in {report.dtype}{shard}{layers}"


def _ceilings(report: DeviceReport) -> Iterator[str]:
    read, sustained = report.read_bytes_per_s, report.sustained_flops_per_s
    burst = report.burst_flops_per_s.get(report.dtype)
    if report.peaks_basis == "measured":
        rates = f"read {_bandwidth(value_of(read))}, GEMM {_flops(report.peak_flops_per_s)}"
        yield f"No data sheet applies, so the peaks are the measured ceilings: {rates}."
        return

    def beside(rate: Estimate | None, peak: float | None) -> str:
        return f" ({percent(rate.value / peak)})" if rate and peak else ""

    peak_bytes, peak_flops = report.peak_bytes_per_s, report.peak_flops_per_s
    peaks = f"{_bandwidth(peak_bytes)}, {_flops(peak_flops)} dense"
    yield f"{report.peaks_basis.capitalize()} peaks of the {report.gpu}: {peaks}."
    yield (
        f"Measured ceilings: read {_bandwidth(value_of(read))}{beside(read, peak_bytes)},"
        f" GEMM {_flops(value_of(burst))} in bursts{beside(burst, peak_flops)}"
        f" and {_flops(value_of(sustained))} sustained{beside(sustained, peak_flops)}."
    )


def _gpu_lines(report: DeviceReport) -> Iterator[str]:
    if others := {dtype: rate for dtype, rate in report.burst_flops_per_s.items() if dtype != report.dtype}:
        yield f"Other precisions, in bursts: {', '.join(f'{d} {_flops(r.value)}' for d, r in others.items())}."
    if health := report.health:
        failed = [check.detail for check in health.checks if check.passed is False]
        unknown = [check.name.replace("_", " ") for check in health.checks if check.passed is None]
        notes = "; ".join(failed) or (f"not checked: {', '.join(unknown)}" if unknown else "no check failed")
        yield f"Health: {health.verdict} ({notes})."
    if report.cards:
        noun = "GPU" if report.kind == "cuda" else "rank"
        rates = sorted(report.cards, key=lambda gpu: gpu.sustained_flops_per_s or 0)
        ends = (f"{_flops(gpu.sustained_flops_per_s)} ({noun} {gpu.card})" for gpu in (rates[0], rates[-1]))
        yield f"Sustained GEMM on {len(rates)} {noun}s at once: {' to '.join(ends)}."
    if reduce := report.all_reduce:
        latency, bus = figure(reduce.latency_s.value * 1e6), _bandwidth(reduce.bus_bytes_per_s)
        yield f"{_library(report)} all-reduce on {reduce.ranks} ranks: {latency} µs latency, {bus} bus bandwidth."


def _library(report: DeviceReport) -> str:
    return "NCCL" if report.kind == "cuda" else "Gloo"


def _fit(report: DeviceReport, suite: str, dtype: str | None = None) -> KernelFit | None:
    return next((fit for fit in report.fits if fit.suite == suite and dtype in (None, fit.dtype)), None)


def _other_kernels(report: DeviceReport) -> Iterator[str]:
    """The kernels that were timed and that no factor stands for."""
    if (decode := _fit(report, "decode_experts")) and (prefill := _fit(report, "prefill_experts")):
        rates = f"{_bandwidth(decode.bytes_per_s.value)} in decode, {_flops(value_of(prefill.flops_per_s))}"
        yield f"Grouped GEMMs for experts: {rates} in prefill."
    if report.kv_dtype != "fp8" and (fit := _fit(report, "decode_attention", "fp8")):
        yield f"Decode attention over an fp8 KV cache: {_bandwidth(fit.bytes_per_s.value)}."
    for op, name in (("rowwise_gemm", "Row-wise"), ("block_gemm", "Block")):
        if ratios := scaled_fp8_ratios(report, op):
            times = ", ".join(f"{ratio:.2f}x at {rows:,}" for rows, ratio in ratios.items())
            yield f"{name} fp8 GEMM time relative to per-tensor fp8, by tokens: {times}."


def _factor_rows(report: DeviceReport, factors: KernelFactors) -> Iterator[list[str]]:
    for name, suite, kernels in _FACTOR_ROWS:
        dtype = {"decode_attention": report.kv_dtype}.get(suite, report.dtype if suite.endswith("gemm") else None)
        share, fit = getattr(factors, name), _fit(report, suite, dtype)
        if share is None or fit is None:
            continue
        if name.endswith("mfu") and fit.flops_per_s:
            rate, peak = _flops(fit.flops_per_s.value), _flops(fit.flops_per_s.value / share.value)
        else:
            rate, peak = _bandwidth(fit.bytes_per_s.value), _bandwidth(report.peak_bytes_per_s)
        backend = report.attention_backends.get(suite.removesuffix("_attention"))
        on = f"{kernels} ({backend})" if backend and report.kind == "cuda" else kernels
        yield [
            factor_of(name).label,
            on,
            interval(share),
            rate,
            peak,
            f"{figure(fit.launch_s.value * 1e6, 2)} µs",
            percent(fit.median_error),
        ]


def _of_peak(summary: PassSummary) -> str:
    return f"{percent(summary.plain_mbu)} MBU" if summary.phase == "decode" else f"{percent(summary.plain_mfu)} MFU"


def _show_passes(record: Record, passes: list[PassSummary]) -> None:
    by_case = {gap.case: gap for gap in record.gaps if gap.stage == "kernel"}
    gaps = [by_case.get(one.case) for one in passes]
    cells = {
        "forward pass": [one.case for one in passes],
        "predicted ms": [figure(one.predicted_s.value * 1e3 if one.predicted_s else None) for one in passes],
        "measured ms": [figure(one.measured_s.value * 1e3) for one in passes],
        "gap": [percent(gap.gap if gap else None, signed=True) for gap in gaps],
        "tok/s" if passes[0].tok_s_basis == "measured" else "tok/s, extrapolated": [figure(it.tok_s) for it in passes],
    }
    if passes[0].tok_s_without_allreduce_latency:
        cells["without all-reduce latency"] = [figure(one.tok_s_without_allreduce_latency) for one in passes]
    cells["of peak"] = [_of_peak(one) for one in passes]
    if any(one.joules_per_token for one in passes):
        cells["J/token"] = [figure(one.joules_per_token) for one in passes]
    cells[""] = [gap_status(gap) if gap else "" for gap in gaps]
    columns(cells, "l" + "r" * (len(cells) - 2) + "l")
    say()
    if by_case:
        show_gap_count(by_case.values(), record.threshold)
    flagged = sorted((gap for gap in by_case.values() if gap.flagged), key=lambda gap: -abs(gap.gap))
    for gap in flagged[:_MOST_CAUSES]:
        for cause in gap.causes[:1]:
            say(f"  {gap.case}: {cause.message}")


def _conclusions(report: DeviceReport) -> Iterator[str]:
    steps = [summary for summary in report.passes if summary.phase == "decode"]
    prefills = [summary for summary in report.passes if summary.phase == "prefill"]
    if steps and prefills:
        one, most, prompt = steps[0], max(steps, key=lambda step: step.tok_s), prefills[-1]
        together = f", {figure(most.tok_s)} tok/s at batch {most.batch}" if most.batch > one.batch else ""
        decode = f"decode {figure(one.tok_s)} tok/s at batch {one.batch}{together}"
        yield f"Before server overheads: {decode}; prefill {figure(prompt.tok_s)} tok/s."
        if without := one.tok_s_without_allreduce_latency:
            yield (
                f"{_library(report)}'s all-reduce latency is {percent(1 - one.tok_s / without)} of the smallest step."
                f" An engine with its own kernel should lie between {figure(one.tok_s)} and {figure(without)} tok/s."
            )
    if report.compute_bound_batch:
        yield f"Decode GEMMs become compute-bound near batch {figure(report.compute_bound_batch, 2)}."


def show_device(record: Record) -> None:
    report = record.device
    if report is None:
        return
    say(_title(record, report), "bold")
    for line in (*_ceilings(report), *_gpu_lines(report)):
        say(line)
    if record.factors.kernel:
        say()
        header = ["factor", "fitted on", "value (95% interval)", "rate", "peak", "overhead", "fit error"]
        table(header, _factor_rows(report, record.factors.kernel), "lll")
    for line in _other_kernels(report):
        say(line)
    say()
    if report.passes:
        _show_passes(record, report.passes)
    for line in _conclusions(report):
        say(line)
