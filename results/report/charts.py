"""The report's charts. Each is drawn from what the record holds, and is left out where that is nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from roofcal.results.labels import load_label, metric_label, metric_unit, run_labels
from roofcal.results.report.lettering import width_px
from roofcal.results.report.plot import LEFT, RIGHT, WIDTH, Axis, Chart, Colour, Point, Series, Style
from roofcal.results.schema.device import CaseSummary, DeviceReport, value_of
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Moment, Run
from roofcal.results.schema.server import ServerReport
from roofcal.results.schema.watch import WatchReport
from roofcal.results.text import dollars, figure

_FLOPS = {"GFLOP/s": 1e9, "TFLOP/s": 1e12}
_INTENSITY = Axis("Arithmetic intensity, FLOP/byte", log=True)
_KERNEL_GROUPS: tuple[tuple[str, Colour, tuple[str, ...]], ...] = (
    ("Decode GEMMs", "blue", ("decode_gemm", "decode_experts")),
    ("Prefill GEMMs", "orange", ("prefill_gemm", "prefill_experts")),
    ("Attention", "green", ("decode_attention", "prefill_attention")),
    ("Forward passes", "purple", ("pass",)),
)
_LATENCY_TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between tokens",
    "e2e": "Time to last token",
}
_TAIL_COLOURS: tuple[Colour, ...] = ("orange", "purple", "green")
_PROBE_GROUPS: tuple[tuple[str, Colour], ...] = (("decode", "blue"), ("prefill", "orange"), ("mixed", "green"))


def rooflines(record: Record) -> Iterator[Chart]:
    if record.device:
        yield _device_roofline(record.device)
        yield _streaming(record.device)
    if record.server:
        yield _server_roofline(record.server)
        yield _decode_steps(record.server)


def _roof(name: str, style: Style, bytes_per_s: float | None, flops_per_s: float | None, unit: str) -> list[Series]:
    """The roof, and its ridge as an unseen point that keeps it in view."""
    if not (bytes_per_s and flops_per_s):
        return []
    ridge, top = flops_per_s / bytes_per_s, flops_per_s / _FLOPS[unit]
    outline = [Point(ridge / 1e5, top / 1e5), Point(ridge, top), Point(ridge * 1e5, top)]
    label = f"{name}: {figure(bytes_per_s / 1e9)} GB/s, {figure(top)} {unit}"
    return [Series(label, style, "ink", outline, guide=True), Series("", "line", "ink", [Point(ridge, top)])]


def _case_tip(timed: CaseSummary) -> str:
    rates = f"{figure(timed.bytes_per_s / 1e9)} GB/s, {figure(timed.flops_per_s / 1e12)} TFLOP/s"
    return f"{timed.label}: {figure(timed.time_s.value * 1e3)} ms, {rates}"


def _device_roofline(device: DeviceReport) -> Chart:
    published, unit = device.peaks_basis != "measured", "GFLOP/s" if device.kind == "cpu" else "TFLOP/s"
    name = "Data sheet" if published else "Measured peaks"
    series = _roof(name, "line", device.peak_bytes_per_s, device.peak_flops_per_s, unit)
    if published:
        read, sustained = value_of(device.read_bytes_per_s), value_of(device.sustained_flops_per_s)
        series += _roof("Measured peaks", "dashed", read, sustained, unit)
    for name, colour, suites in _KERNEL_GROUPS:
        cases = [timed for timed in device.cases if timed.case.suite in suites and timed.case.traffic_bytes]
        points = [Point(t.case.flops / t.case.traffic_bytes, t.flops_per_s / _FLOPS[unit], _case_tip(t)) for t in cases]
        series.append(Series(name, "dots", colour, points))
    return Chart("Kernels under the roofline", _INTENSITY, Axis(unit, log=True), series)


def _streaming(device: DeviceReport) -> Chart:
    batches: dict[int, list[CaseSummary]] = defaultdict(list)
    for timed in device.cases:
        if timed.case.suite == "decode_gemm":
            batches[timed.case.batch].append(timed)

    def points(seconds: Callable[[CaseSummary], float | None]) -> Iterator[Point]:
        for batch, cases in sorted(batches.items()):
            if total_s := sum(seconds(timed) or 0 for timed in cases):
                rate = sum(timed.case.traffic_bytes for timed in cases) / total_s / 1e9
                yield Point(batch, rate, f"batch {batch}: {figure(rate)} GB/s")

    peak = "Measured peak" if device.peaks_basis == "measured" else "Data sheet"
    series = [
        Series(peak, "level", "ink", [Point(1, (device.peak_bytes_per_s or -1) / 1e9)]),
        Series("Fit", "dashed", "grey", list(points(lambda timed: timed.fitted_s))),
        Series("Decode GEMMs", "joined", "blue", list(points(lambda timed: timed.time_s.value))),
    ]
    return Chart("Decode GEMM bandwidth by batch size", Axis("Batch", log=True), Axis("GB/s"), series)


def _server_roofline(server: ServerReport) -> Chart:
    series = []
    for kind, colour in _PROBE_GROUPS:
        points = [
            Point(
                probe.flops / probe.traffic_bytes,
                probe.flops / probe.time_s.value / 1e12,
                f"{kind}, batch {probe.batch}, prompt {probe.prompt_tokens:,}: {figure(probe.time_s.value * 1e3)} ms",
            )
            for probe in server.probes
            if probe.kind == kind and probe.traffic_bytes and probe.flops and probe.time_s.value
        ]
        series.append(Series(f"{kind.capitalize()} steps", "dots", colour, points))
    if any(one.points for one in series):
        series = _roof("Peak", "line", server.peak_bytes_per_s, server.peak_flops_per_s, "TFLOP/s") + series
    return Chart("The server's steps under the roofline", _INTENSITY, Axis("TFLOP/s", log=True), series)


def _decode_steps(server: ServerReport) -> Chart:
    probes = [(p.traffic_bytes / 1e9, p) for p in server.probes if p.kind == "decode" and p.traffic_bytes]
    timed = [Point(gb, p.time_s.value * 1e3, f"batch {p.batch}, context {p.context:,.0f}") for gb, p in probes]
    fitted = [Point(gb, p.fitted_s * 1e3, hollow=True) for gb, p in probes if p.fitted_s]
    floor = [Point(0, 0), Point(1e5, 1e17 / (server.peak_bytes_per_s or -1))]
    series = [
        Series("At peak bandwidth", "line", "ink", floor, guide=True),
        Series("Fit", "dots", "grey", fitted),  # no line: a step's time depends on its batch too
        Series("Decode steps", "dots", "blue", timed),
    ]
    return Chart("Step time by bytes read", Axis("Weights and KV cache read, GB"), Axis("ms"), series)


def load_curves(record: Record) -> Iterator[Chart]:
    """Chart latency and throughput by load. That takes two runs, or one and a predicted curve."""
    if len(record.runs) < (1 if record.curve else 2):
        return
    bounded = {bound.metric for run in record.runs if run.slo for bound in run.slo.bounds}
    for metric in _LATENCY_TITLES:
        if metric in {"ttft", "tpot", *bounded}:
            yield _latency(record, metric)
    yield _frontier(record)
    yield _served(record)


def _runs_along_load(record: Record) -> tuple[Axis, list[tuple[float, Run]]]:
    if any(run.rate for run in record.runs):
        axis, loads = Axis("Offered load, req/s", log=None), [run.offered_req_s for run in record.runs]
    else:
        axis, loads = Axis("Concurrency", log=None), [run.concurrency for run in record.runs]
    placed = [(load, run) for load, run in zip(loads, record.runs, strict=True) if load]
    return axis, sorted(placed, key=lambda pair: pair[0])


def _run_point(run: Run, x: float, y: float, unit: str, label: str = "") -> Point:
    return Point(x, y, f"{load_label(run)}: {figure(y)} {unit}" + " (invalid)" * (not run.valid), label, not run.valid)


def _latency(record: Record, metric: str) -> Chart:
    axis, runs = _runs_along_load(record)
    # A calibration overloads the server to time its capacity. Latency there only tells how long the run was.
    runs = [(x, run) for x, run in runs if not (record.curve and run.saturated)]
    bounds = {b.statistic: b.limit_ms for _, run in runs if run.slo for b in run.slo.bounds if b.metric == metric}
    limits = list(bounds.items())[: len(_TAIL_COLOURS)]
    series = [Series(f"SLO: {name} within {ms:,g} ms", "level", "red", [Point(1, ms)]) for name, ms in limits]
    if metric in ("ttft", "tpot"):
        model = [Point(point.req_s, getattr(point, f"{metric}_ms")) for point in record.curve]
        series.append(Series("Predicted mean", "dashed", "ink", model))
    tails = [name for name in bounds or ["p99"] if name != "mean"]
    colours: dict[str, Colour] = {**dict(zip(tails, _TAIL_COLOURS, strict=False)), "mean": "blue"}
    for statistic, colour in colours.items():
        values = ((x, run, _latency_ms(run, metric, statistic)) for x, run in runs)
        points = [_run_point(run, x, value, "ms") for x, run, value in values if value]
        series.append(Series(statistic.replace("mean", "Mean"), "joined", colour, points))
    return Chart(_LATENCY_TITLES[metric], axis, Axis("ms", log=None), series)


def _latency_ms(run: Run, metric: str, statistic: str) -> float | None:
    """Look a statistic up in the run's SLO, which alone holds percentiles such as p95, and else in its summary."""
    for bound in run.slo.bounds if run.slo else ():
        if (bound.metric, bound.statistic) == (metric, statistic):
            return bound.value_ms
    return getattr(getattr(run, f"{metric}_ms"), statistic, None)


def _frontier(record: Record) -> Chart:
    points = [
        _run_point(run, 1e3 / run.tpot_ms.mean, run.output_tok_s, "tok/s", _cost_or_load(run))
        for _, run in _runs_along_load(record)[1]
        if run.tpot_ms and run.tpot_ms.mean and run.output_tok_s
    ]
    model = [Point(1e3 / point.tpot_ms, point.output_tok_s) for point in record.curve if point.tpot_ms]
    priced = any(run.usd_per_mtok for run in record.runs)
    series = [
        Series("Predicted", "dashed", "ink", model, guide=True),
        Series("Runs" + ", with $/M output tokens" * priced, "joined", "blue", points),
    ]
    x, y = Axis("tok/s/user (1 / mean TPOT)"), Axis("Output tok/s")
    return Chart("Throughput vs tok/s/user", x, y, series)


def _cost_or_load(run: Run) -> str:
    return dollars(run.usd_per_mtok) if run.usd_per_mtok else load_label(run)


def _served(record: Record) -> Chart:
    """Served against offered load, which shows where the server stops keeping up."""
    axis, runs = _runs_along_load(record)
    served = [_run_point(run, x, run.req_s, "req/s") for x, run in runs if run.req_s]
    good = [_run_point(run, x, run.goodput_req_s, "req/s") for x, run in runs if run.goodput_req_s is not None]
    series = [Series("Served", "joined", "blue", served), Series("Goodput (within the SLO)", "joined", "green", good)]
    return Chart("Requests served", axis, Axis("req/s"), series)


def _line(rows: Sequence[tuple[float, object]], name: str, colour: Colour, key: str, scale: float = 1) -> Series:
    """Draw one field of timed rows. Those that lack it are left out."""
    values = ((at, getattr(row, key, None)) for at, row in rows)
    return Series(name, "line", colour, [Point(at, value * scale) for at, value in values if value is not None])


def timelines(record: Record) -> Iterator[Chart]:
    """Chart the runs over time, one after another, and then the GPU's clocks."""
    moments: list[tuple[float, Moment]] = []
    marks, start_s = [], 0.0
    for run, label in zip(record.runs, run_labels(record), strict=True):
        if run.timeline:
            marks.append((start_s, label))
            moments += [(start_s + moment.at_s, moment) for moment in run.timeline]
            start_s += run.timeline[-1].at_s + run.timeline[0].at_s
    ends = [at for at, _ in marks[1:]] + [start_s]
    marks = [(at, _within(label, (end - at) / (start_s or 1))) for (at, label), end in zip(marks, ends, strict=False)]
    line = partial(_line, moments)
    time = Axis("Seconds" if len(marks) < 2 else "Seconds, the runs end to end")
    marks = marks if 1 < len(marks) <= 40 else []
    queue = [line("Running", "green", "running"), line("Waiting", "red", "waiting")]
    in_flight = line("In flight", "blue", "in_flight")
    yield Chart("Running and waiting requests", time, Axis("Requests"), [in_flight, *queue], marks)
    yield Chart("Throughput", time, Axis("Output tok/s"), [line("", "blue", "output_tok_s")], marks)
    yield Chart("Time to first token", time, Axis("ms", log=None), [line("", "orange", "ttft_ms")], marks)
    yield Chart("KV cache in use", time, Axis("%"), [line("", "purple", "kv_usage", 100)], marks)
    if record.device:
        yield from _clocks(record.device.cases)
    if record.watch:
        yield from _watched(record.watch)


def _within(label: str, share: float) -> str:
    """Return as much of a run's name as fits over its share of the chart: all, the part after a comma, or none."""
    room_px = share * (WIDTH - LEFT - RIGHT)
    return next((text for text in (label, label.rpartition(", ")[2]) if width_px(text) < room_px), "")


def _watched(report: WatchReport) -> Iterator[Chart]:
    line = partial(_line, [(point.at_s / 60, point) for point in report.timeline])
    time, marks = Axis("Minutes"), [(report.change.start_s / 60, "speed changed")] if report.change else []
    steps = [line("Measured", "blue", "step_ms"), line("Fitted", "grey", "predicted_step_ms")]
    yield Chart("Mean step time, prefill included", time, Axis("ms"), steps, marks)
    load = [line("Served", "blue", "req_s", report.replicas)]
    if report.capacity_req_s:
        load.append(Series("Capacity for the mean request", "level", "red", [Point(0, report.capacity_req_s.value)]))
    yield Chart("Load", time, Axis("req/s"), load)
    yield Chart("Throughput", time, Axis("Output tok/s"), [line("", "blue", "output_tok_s", report.replicas)])
    queue = [line("Running", "green", "running"), line("Waiting", "red", "waiting")]
    yield Chart("Running and waiting requests", time, Axis("Requests on a replica"), queue)


def _clocks(cases: Sequence[CaseSummary]) -> Iterator[Chart]:
    line = partial(_line, [(timed.ended_s, timed.telemetry) for timed in sorted(cases, key=lambda it: it.ended_s)])
    order = Axis("Seconds into the kernel suites")
    clocks = [line("SM", "blue", "sm_clock_hz", 1e-6), line("Memory", "green", "memory_clock_hz", 1e-6)]
    yield Chart("Clocks", order, Axis("MHz"), clocks)
    heat = [line("Power, W", "orange", "power_w"), line("Temperature, °C", "red", "temperature_c")]
    yield Chart("Power and temperature", order, Axis("W and °C"), heat)


def _agreement(title: str, unit: str, points: Sequence[Point], threshold: float) -> Chart:
    """Predicted (y) against measured (x), with the band in which a gap is not flagged."""
    ends = (1e-9, 1e12)
    band = [Point(x, x * (1 + threshold)) for x in ends] + [Point(x, x * max(1 - threshold, 1e-3)) for x in ends[::-1]]
    series = [
        Series(f"Within {threshold:.0%}", "band", "green", band, guide=True),
        Series("", "dashed", "grey", [Point(x, x) for x in ends], guide=True),
        Series("", "dots", "blue", points),
    ]
    return Chart(title, Axis(f"Measured, {unit}", log=True), Axis(f"Predicted, {unit}", log=True), series)


def agreements(record: Record) -> Iterator[Chart]:
    """Chart predicted against measured for the rows of a fitted table."""
    for metric in ("tpot_ms", "ttft_ms", "output_tok_s"):
        points = [
            Point(value.measured, value.predicted.value, f"line {value.line}: {value.case}")
            for fit in record.fits
            for value in fit.values
            if value.metric == metric and value.measured
        ]
        yield _agreement(metric_label(metric), metric_unit(metric), points, record.threshold)


def overlays(baseline: Record, candidate: Record) -> Iterator[Chart]:
    """Chart the baseline's and the candidate's measured curves together."""
    for old, new in zip(_comparable_charts(baseline), _comparable_charts(candidate), strict=True):
        sides: tuple[tuple[str, Colour, Chart], ...] = (("Baseline", "grey", old), ("Candidate", "blue", new))
        series = [
            Series(name, "joined", colour, [replace(point, label="") for point in chart.series[-1].points])
            for name, colour, chart in sides
            if chart.series and chart.x == old.x
        ]
        if len(series) == 2 and all(len(one.points) > 1 for one in series):
            yield Chart(old.title + ", mean" * old.title.startswith("Time"), old.x, old.y, series)


def _comparable_charts(record: Record) -> list[Chart]:
    """In each of these, the last series is the measured one."""
    streaming = _streaming(record.device) if record.device else Chart("", _INTENSITY, _INTENSITY, [])
    return [_latency(record, "ttft"), _latency(record, "tpot"), _frontier(record), streaming]
