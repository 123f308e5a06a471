"""A device calibration on one screen."""

from collections.abc import Iterator

from roofcal.harness import terminal
from roofcal.results.figures import scaled_fp8_ratios
from roofcal.results.labels import factor_of, gap_status
from roofcal.results.schema.device import DeviceReport, KernelFactors, KernelFit, PassSummary, value_of
from roofcal.results.schema.findings import Estimate, Gap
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


def _arithmetic(flops_per_s: float | None) -> str:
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
        rates = f"read {_bandwidth(value_of(read))}, GEMM {_arithmetic(report.peak_flops_per_s)}"
        yield f"No data sheet applies, so the peaks are the measured ceilings: {rates}."
        return

    def beside(rate: Estimate | None, peak: float | None) -> str:
        return f" ({percent(rate.value / peak)})" if rate and peak else ""

    peak_bytes, peak_flops = report.peak_bytes_per_s, report.peak_flops_per_s
    peaks = f"{_bandwidth(peak_bytes)}, {_arithmetic(peak_flops)} dense"
    yield f"{report.peaks_basis.capitalize()} peaks of the {report.gpu}: {peaks}."
    yield (
        f"Measured ceilings: read {_bandwidth(value_of(read))}{beside(read, peak_bytes)},"
        f" GEMM {_arithmetic(value_of(burst))} in bursts{beside(burst, peak_flops)}"
        f" and {_arithmetic(value_of(sustained))} sustained{beside(sustained, peak_flops)}."
    )


def _gpu_lines(report: DeviceReport) -> Iterator[str]:
    if others := {dtype: rate for dtype, rate in report.burst_flops_per_s.items() if dtype != report.dtype}:
        yield f"Other precisions, in bursts: {', '.join(f'{d} {_arithmetic(r.value)}' for d, r in others.items())}."
    if health := report.health:
        failed = [check.detail for check in health.checks if check.passed is False]
        unknown = [check.name.replace("_", " ") for check in health.checks if check.passed is None]
        notes = "; ".join(failed) or (f"not checked: {', '.join(unknown)}" if unknown else "no check failed")
        yield f"Health: {health.verdict} ({notes})."
    if report.cards:
        noun = "GPU" if report.kind == "cuda" else "rank"
        rates = sorted(report.cards, key=lambda gpu: gpu.sustained_flops_per_s or 0)
        ends = (f"{_arithmetic(gpu.sustained_flops_per_s)} ({noun} {gpu.card})" for gpu in (rates[0], rates[-1]))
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
        rates = f"{_bandwidth(decode.bytes_per_s.value)} in decode, {_arithmetic(value_of(prefill.flops_per_s))}"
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
            rate, peak = _arithmetic(fit.flops_per_s.value), _arithmetic(fit.flops_per_s.value / share.value)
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


def _pass_row(summary: PassSummary, gap: Gap | None, with_energy: bool) -> list[str]:
    decode = summary.phase == "decode"
    return [
        summary.case,
        figure(summary.predicted_s.value * 1e3 if summary.predicted_s else None),
        figure(summary.measured_s.value * 1e3),
        percent(gap.gap if gap else None, signed=True),
        figure(summary.tok_s),
        *([figure(summary.tok_s_without_allreduce_latency)] if summary.tok_s_without_allreduce_latency else []),
        f"{percent(summary.plain_mbu)} MBU" if decode else f"{percent(summary.plain_mfu)} MFU",
        *([figure(summary.joules_per_token)] if with_energy else []),
        gap_status(gap) if gap else "",
    ]


def _show_passes(record: Record, report: DeviceReport) -> None:
    gaps = {gap.case: gap for gap in record.gaps if gap.stage == "kernel"}
    energy = any(summary.joules_per_token for summary in report.passes)
    speed = "tok/s" if report.passes[0].tok_s_basis == "measured" else "tok/s, extrapolated"
    header = [
        "forward pass",
        "predicted ms",
        "measured ms",
        "gap",
        speed,
        *(["without all-reduce latency"] if report.passes[0].tok_s_without_allreduce_latency else []),
        "of peak",
        *(["J/token"] if energy else []),
        "",
    ]
    rows = [_pass_row(summary, gaps.get(summary.case), energy) for summary in report.passes]
    terminal.say()
    terminal.table(header, rows, "l" + "r" * (len(header) - 2) + "l")
    flagged = sorted((gap for gap in gaps.values() if gap.flagged), key=lambda gap: -abs(gap.gap))
    terminal.say()
    if gaps:
        terminal.say(
            f"{len(flagged) or 'None'} of {len(gaps)} gaps above {record.threshold:.0%}{':' if flagged else '.'}"
        )
    for gap in flagged[:_MOST_CAUSES]:
        for cause in gap.causes[:1]:
            terminal.say(f"  {gap.case}: {cause.message}")


def _meaning(report: DeviceReport) -> Iterator[str]:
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
    terminal.say(_title(record, report), "bold")
    for line in (*_ceilings(report), *_gpu_lines(report)):
        terminal.say(line)
    if record.factors.kernel:
        terminal.say()
        header = ["factor", "fitted on", "value (95% interval)", "rate", "peak", "overhead", "fit error"]
        terminal.table(header, _factor_rows(report, record.factors.kernel), "lll")
    for line in _other_kernels(report):
        terminal.say(line)
    if report.passes:
        _show_passes(record, report)
    else:
        terminal.say()
    for line in _meaning(report):
        terminal.say(line)
