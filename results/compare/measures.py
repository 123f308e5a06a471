"""Extract a record's figures for a comparison, each with evidence of its run-to-run noise."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roofcal.results.labels import load_label
from roofcal.results.metrics.latencies import Rows, measured, request_latencies_s
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Latency, Run
from roofcal.results.schema.server import Probe
from roofcal.results.store.archive import Stored
from roofcal.results.store.samples import read_pieces, require_intact

# How far a whole run moves from one start to the next, which nothing inside the run can show (standard deviations).
RUN_DRIFT = 0.015
CPU_DRIFT = 0.03
TTFT_RESOLUTION_MS = 0.3  # of a client and a network

MOST_BATCHES = 10
_MOST_GAIN = 8.0
_SUITES = {
    "decode_gemm": "weight streaming",
    "prefill_gemm": "prefill GEMMs",
    "decode_attention": "decode attention",
    "prefill_attention": "prefill attention",
    "all_reduce": "all-reduce",
}

Values = NDArray[np.float64]
Parts = dict[object, float]


@dataclass(frozen=True)
class Offered:
    """The rate and the mean lengths that a schedule happened to draw."""

    rate: float
    prompt_tokens: float
    output_tokens: float


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One figure. Its noise comes from `series`, else `parts`, else `error`; with none it has no interval."""

    case: str
    metric: str
    value: float
    higher_is_better: bool = False
    decides: bool = True
    valid: bool = True
    drift: float = RUN_DRIFT
    series: Values | None = None  # one value a request, in the order of the schedule
    batches: int = 0  # stretches of the run that are long enough to be nearly independent
    parts: Parts = field(default_factory=dict)  # `value` is the geometric mean of these cases
    witnesses: dict[str, float] = field(default_factory=dict)  # cases that a busy host would slow unevenly
    disturbed: bool = False  # other work took its cores, so that only repeats can tell its noise
    error: float | None = None  # relative standard error
    resolution: float = 0.0  # relative
    gain: float = 1.0  # by how much a queue magnifies a change in speed or in load
    offered: Offered | None = None
    run: Run | None = None


def measures(stored: Stored) -> dict[tuple[str, str], Measure]:
    """List a record's figures by case and metric. Where a load was run twice, the later run is used."""
    record = stored.record
    found = [*(_device(record.device, record.valid) if record.device else ()), *_server(record)]
    for fit in record.fits:
        found += _factors(fit.series, fit.factors, decides=fit.measured_rows > 0, valid=record.valid)
    for run in record.runs:
        require_intact(stored, run, may_be_absent=True)
        found += _run(run, stored.folder)
    if had_busy_host(record):
        found = [replace(item, disturbed=True) for item in found]
    return {(item.case, item.metric): item for item in found if math.isfinite(item.value) and item.value > 0}


def is_backlogged(run: Run) -> bool:
    """Say whether requests came faster than they were served, so that latency grows with run length."""
    return run.saturated or (run.rate is None and run.concurrency is None)


def _run(run: Run, folder: Path) -> Iterator[Measure]:
    rows = _measured_rows(run, folder)
    series = {} if rows is None else _request_series(run, rows)
    offered = None if rows is None else _offered(run, rows)
    batches = _batches(run)

    def measure(metric: str, value: float, spread: Latency | None) -> Measure:
        values = series.get(metric)
        return Measure(
            case=load_label(run),
            metric=metric,
            value=value,
            higher_is_better=metric == "output_tok_s",
            decides="p99" not in metric,
            valid=run.valid,
            series=values if values is not None and len(values) > 1 else None,
            batches=batches,
            error=_summary_error(spread, batches),
            gain=_gain(series, metric) if run.rate and series else 1.0,
            resolution=TTFT_RESOLUTION_MS / value if metric == "ttft_ms" else 0.0,
            offered=offered,
            run=run,
        )

    if run.output_tok_s:
        yield measure("output_tok_s", run.output_tok_s, run.tpot_ms or run.e2e_ms)
    for name, latency in (("ttft", run.ttft_ms), ("tpot", run.tpot_ms)):
        if latency and latency.mean:
            yield measure(f"{name}_ms", latency.mean, latency)
        if latency and latency.p99:
            yield measure(f"{name}_p99_ms", latency.p99, None)


def _batches(run: Run) -> int:
    """Count the nearly independent stretches of a run. Each spans two request lifetimes."""
    count = run.measured_requests or run.requests.ok
    if run.e2e_ms and run.e2e_ms.mean:
        life_ms = run.e2e_ms.mean
    else:
        ttft_ms, tpot_ms = ((latency and latency.mean) or 0 for latency in (run.ttft_ms, run.tpot_ms))
        life_ms = ttft_ms + tpot_ms * run.output_tokens / max(count, 1)
    open_together = max(1.0, (run.req_s or 0) * life_ms / 1e3)
    return int(np.clip(count / open_together / 2, min(count, 3), MOST_BATCHES))


def _summary_error(latency: Latency | None, batches: int) -> float | None:
    """Estimate the relative error from percentiles alone, counting each stretch as one request."""
    if latency is None or not latency.mean or latency.p50 is None or batches < 2:
        return None
    # In a normal distribution, p90 and p99 lie 1.28 and 2.33 deviations above the median.
    tails = [(tail - latency.p50) / z for tail, z in ((latency.p90, 1.28), (latency.p99, 2.33)) if tail is not None]
    return max(tails) / latency.mean / math.sqrt(batches) if tails else None


def _measured_rows(run: Run, folder: Path) -> Rows | None:
    """Read a run's measured requests in schedule order. An import has none."""
    if run.setup is None:
        return None
    pieces = [p.requests[measured(p.requests, run.setup.warmup_s)] for p in read_pieces(folder, run.setup.name)]
    return np.sort(np.concatenate(pieces), order="index") if sum(map(len, pieces)) else None


def _offered(run: Run, rows: Rows) -> Offered:
    span_s = float(np.ptp(rows["scheduled_s"])) if run.rate else 0.0
    prompt, output = (max(float(rows[f"asked_{side}_tokens"].mean()), 1) for side in ("prompt", "output"))
    return Offered(len(rows) / span_s if span_s else 1.0, prompt, output)


def _gain(series: dict[str, Values], metric: str) -> float:
    """Estimate how much queueing magnifies noise. Open-loop load stretches latency by 1 / (1 - utilisation).

    The stretch shows in TPOT against that of the luckiest requests, and in the tail of TTFT once requests wait.
    """
    gain = 1.0
    for name, percentile, power in (("tpot_ms", 2, 1), ("ttft_ms", 50, 2)):
        if metric in (name, "ttft_ms") and len(series[name]):
            gain *= max(series[name].mean() / (np.percentile(series[name], percentile) or math.inf), 1.0) ** power
    return min(float(gain), _MOST_GAIN)


def _request_series(run: Run, rows: Rows) -> dict[str, Values]:
    latencies = request_latencies_s(rows)
    # Throughput is the inverse of a request's time in a closed loop, and of when it ends in a backlog.
    pace = latencies["e2e"] if run.concurrency else rows["last_s"]
    series = {"ttft_ms": latencies["ttft"], "tpot_ms": latencies["tpot"], "output_tok_s": pace}
    return {metric: values[np.isfinite(values)] for metric, values in series.items()}


def _group(case: str, metric: str, parts: Parts, valid: bool, drift: float = RUN_DRIFT) -> Measure:
    parts = {key: value for key, value in parts.items() if math.isfinite(value) and value > 0}
    value = math.exp(np.log(list(parts.values())).mean()) if parts else math.nan
    higher_is_better = metric == "tok_s"
    return Measure(
        case=case, metric=metric, value=value, higher_is_better=higher_is_better, valid=valid, drift=drift, parts=parts
    )


def had_busy_host(record: Record) -> bool:
    return any(warning.code == "noisy_host" for warning in record.warnings)


def _device(device: DeviceReport, valid: bool) -> Iterator[Measure]:
    drift, witnesses = _drift(device.drift), {}
    if device.kind == "cpu" and device.cases:  # which other programs share, so the whole run may have been slowed
        drift = math.hypot(drift, CPU_DRIFT, float(np.median([timed.spread for timed in device.cases])))
        witnesses = {timed.label: timed.time_s.value for timed in device.cases if timed.time_s.value > 0}
    for phase, case in (("decode", "decode steps"), ("prefill", "prefills")):
        speeds: Parts = {(done.batch, done.context): done.tok_s for done in device.passes if done.phase == phase}
        yield replace(_group(case, "tok_s", speeds, valid, drift), witnesses=witnesses)
    suites: dict[str, Parts] = defaultdict(dict)
    for timed in device.cases:
        shape = timed.case
        suites[shape.suite][shape.name, shape.batch, shape.context, shape.n, shape.k] = timed.time_s.value * 1e3
    for suite, case in _SUITES.items():
        yield replace(_group(case, "time_ms", suites[suite], valid, drift), witnesses=witnesses)


def _drift(change: float | None) -> float:
    """Estimate run-to-run drift from a case that was timed at both ends of the run."""
    return max(RUN_DRIFT, abs(math.log1p(max(change or 0, -0.99))) / 2)


def _server(record: Record) -> Iterator[Measure]:
    def shape(probe: Probe) -> object:
        return probe.batch, probe.prompt_tokens, round(math.log2(max(probe.context, 1)))

    probes = [probe for probe in record.server.probes if not probe.repeat] if record.server else []
    drift = _drift(record.server.drift if record.server else None)
    for kind in ("decode", "prefill", "mixed"):
        times_ms = {shape(probe): probe.time_s.value * 1e3 for probe in probes if probe.kind == kind}
        yield _group(f"server, {kind} probes", "time_ms", times_ms, record.valid, drift)
    if record.factors.engine and not record.fits:
        # Factors trade off against each other, so the probes decide.
        yield from _factors("engine", record.factors.engine, decides=False, valid=record.valid)


def _factors(case: str, factors: EngineFactors, decides: bool, valid: bool) -> Iterator[Measure]:
    for name in ("bandwidth_efficiency", "mfu"):
        estimate: Estimate = getattr(factors, name)
        yield Measure(
            case=case,
            metric=name,
            value=estimate.value,
            higher_is_better=True,
            decides=decides,
            valid=valid,
            error=(estimate.high - estimate.low) / 3.92 / (estimate.value or math.nan),
        )
