"""Extract a record's figures for a comparison, each with evidence of its run-to-run noise."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from roofcal.results.compare.names import RUN_FIGURES, latency_parts
from roofcal.results.compare.tails import Histograms, histograms
from roofcal.results.labels import load_label
from roofcal.results.metrics.latencies import Rows, measured, request_latencies_s
from roofcal.results.metrics.summary import summarize_pieces
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.factors import FACTORS
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Latency, MaxRate, Run
from roofcal.results.schema.server import Probe
from roofcal.results.schema.watch import WatchReport
from roofcal.results.store.archive import Stored
from roofcal.results.store.samples import read_pieces, require_intact

# How far a whole run moves from one start to the next, which nothing inside the run can show (standard deviations).
RUN_DRIFT = 0.015
CPU_DRIFT = 0.03
TTFT_RESOLUTION_MS = 0.3  # of a client and a network

USUAL = ("output_tok_s", "ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms", "itl_p99_ms")  # of each run
MOST_BATCHES = 10
_USUAL_FACTORS = ("bandwidth_efficiency", "mfu")
_MOST_GAIN = 8.0
_SUITES = {
    "decode_gemm": "weight streaming",
    "prefill_gemm": "prefill GEMMs",
    "decode_attention": "decode attention",
    "prefill_attention": "prefill attention",
    "all_reduce": "all-reduce",
}

Key = tuple[str, str]  # a case and a metric
Values = NDArray[np.float64]
Parts = dict[object, float]


class Offered(NamedTuple):
    """The rate and the mean lengths that a schedule happened to draw."""

    rate: float
    prompt_tokens: float
    output_tokens: float


@dataclass(frozen=True, kw_only=True)
class Measure:
    """One figure. Its noise comes from `histograms`, `series`, `parts` or `error`; with none it has no interval."""

    case: str
    metric: str
    value: float
    higher_is_better: bool = False
    decides: bool = True  # whether it counts towards a verdict
    valid: bool = True
    drift: float = RUN_DRIFT
    series: Values | None = None  # one value per request, in the order of the schedule
    histograms: Histograms | None = None  # of the latency that `value` is a percentile of
    percentile: float | None = None
    requests: int = 0
    batches: int = 0  # stretches of the run that are long enough to be nearly independent
    parts: Parts = field(default_factory=dict)  # `value` is the geometric mean of these cases
    case_times_s: dict[str, float] = field(default_factory=dict)  # on a CPU: a busy host slows them unevenly
    disturbed: bool = False  # other work took its cores, so that only repeats can tell its noise
    error: float | None = None  # relative standard error
    resolution: float = 0.0  # relative
    queue_gain: float = 1.0  # by how much a queue magnifies a change in speed or in load
    offered: Offered | None = None
    run: Run | None = None


def measures(stored: Stored, named: Collection[str] = (), noise: bool = True) -> dict[Key, Measure]:
    """List a record's usual figures and the `named` metrics, by case and metric. Of two runs at one load, the later.

    Without `noise`, samples are read only for a percentile that the summary lacks.
    """
    record = stored.record
    found = [*(_device(record.device, record.valid) if record.device else ()), *_server(record, named)]
    found += _watch(record.watch, named, record.valid) if record.watch else []
    for fit in record.fits:
        factors = structs.asdict(fit.factors)
        found += _factors(fit.series, factors, named, decides=fit.measured_rows > 0, valid=record.valid)
    for run in record.runs:
        if noise:
            require_intact(stored, run, may_be_absent=True)
        found += _run(run, stored.folder, dict.fromkeys([*USUAL, *named]), noise)
    if record.max_rate:
        found.append(_max_rate(record.max_rate, record.runs))
    if had_busy_host(record):
        found = [replace(item, disturbed=True) for item in found]
    return {(item.case, item.metric): item for item in found if math.isfinite(item.value) and item.value > 0}


def is_sound(record: Record) -> bool:
    """Say whether a record is valid. A search is meant to overload the server, so only its result is judged."""
    found = record.max_rate
    return found.rate is not None and found.limited_by != "client" if found else record.valid


def is_backlogged(run: Run) -> bool:
    """Say whether requests came faster than they were served, so that latency grows with run length."""
    return run.saturated or (run.rate is None and run.concurrency is None)


def _run(run: Run, folder: Path, metrics: Collection[str], noise: bool) -> Iterator[Measure]:
    rows = _measured_rows(run, folder) if noise else None
    series = {} if rows is None else _request_series(run, rows)
    latencies = {metric: parts for metric in metrics if (parts := latency_parts(metric))}
    tails = {}
    if rows is not None and run.setup:
        wanted = {name for name, statistic in latencies.values() if statistic != "mean"}
        tails = histograms(read_pieces(folder, run.setup.name), rows["index"], run.setup.warmup_s, wanted)
    count, stretches = run.measured_requests or run.requests.ok, _stretches(run)
    batches = int(np.clip(stretches, min(count, 3), MOST_BATCHES))
    case, offered = load_label(run), None if rows is None else _offered(run, rows)
    of_run = partial(Measure, case=case, valid=run.valid, requests=count, batches=batches, offered=offered, run=run)

    def with_series(measure: Measure, name: str, spread: Latency | None) -> Measure:
        values = series.get(name, np.zeros(0))
        return replace(measure, series=values if len(values) > 1 else None, error=_summary_error(spread, batches))

    for metric in metrics:
        if metric in RUN_FIGURES and (total := getattr(run, metric)) is not None:
            # Goodput is 0 when every request misses the SLO, and a ratio needs more than that.
            value = total or (metric == "goodput_req_s") * (run.req_s or 0) / max(count, 1) / 2
            measure = of_run(metric=metric, value=value, higher_is_better=metric != "usd_per_mtok")
            measure = with_series(measure, "pace", run.tpot_ms or run.e2e_ms)
            yield replace(measure, queue_gain=_goodput_gain(run)) if metric == "goodput_req_s" else measure
        elif metric in latencies and (value := _latency_ms(run, folder, *latencies[metric])):
            name, statistic = latencies[metric]
            spread = getattr(run, f"{name}_ms")
            gain = _queue_gain(series, "ttft" if name == "ttft" else "tpot") if run.rate and series else 1.0
            resolution = TTFT_RESOLUTION_MS / value if name == "ttft" else 0.0
            measure = of_run(metric=metric, value=value, queue_gain=gain, resolution=resolution)
            if statistic == "mean":
                yield with_series(measure, "tpot" if name == "itl" else name, spread)
            else:
                level = float(statistic[1:])
                error = _percentile_error(spread, level, stretches)
                yield replace(measure, percentile=level, histograms=tails.get(name), error=error)


def _latency_ms(run: Run, folder: Path, name: str, statistic: str) -> float | None:
    """Look up a statistic of a latency. One that the summary lacks is derived by the same code, as an SLO's value."""
    latency = getattr(run, f"{name}_ms")
    if latency is None or hasattr(latency, statistic) or (setup := run.setup) is None:
        return getattr(latency, statistic, None)
    asking = structs.replace(setup, slo=f"{name}.{statistic}=1s")
    result = summarize_pieces(lambda: read_pieces(folder, setup.name), asking).slo
    return result.bounds[0].value_ms if result else None


def _goodput_gain(run: Run) -> float:
    """Estimate how much an SLO magnifies noise: the more requests miss it, the more of them lie near its limit."""
    return min((run.req_s or 1) / (run.goodput_req_s or 1e-9), 2.0) ** 3


def _max_rate(found: MaxRate, trials: list[Run]) -> Measure:
    """Describe a search's result. The true rate lies anywhere between it and the lowest that failed."""
    slo = next((run.setup.slo for run in trials if run.setup), None)
    bracketed = found.rate and found.failing_rate and found.limited_by == "server"
    error = abs(math.log((found.failing_rate or 1) / (found.rate or 1))) if bracketed else None
    return Measure(case=f"search, {slo}", metric="max_rate", value=found.rate or 0, higher_is_better=True, error=error)


def _stretches(run: Run) -> float:
    """Count the nearly independent stretches of a run. Each spans two request lifetimes."""
    count = run.measured_requests or run.requests.ok
    if run.e2e_ms and run.e2e_ms.mean:
        life_ms = run.e2e_ms.mean
    else:
        ttft_ms, tpot_ms = ((latency and latency.mean) or 0 for latency in (run.ttft_ms, run.tpot_ms))
        life_ms = ttft_ms + tpot_ms * run.output_tokens / max(count, 1)
    return count / max(1.0, (run.req_s or 0) * life_ms / 1e3) / 2


def _percentile_error(latency: Latency, percentile: float, stretches: float) -> float | None:
    """Estimate a percentile's relative error from p50 and p99 alone, as for a lognormal with a request a stretch."""
    if not (latency.p50 and latency.p99) or stretches < 2:
        return None
    normal, share = NormalDist(), percentile / 100
    deviation = abs(math.log(latency.p99 / latency.p50)) / normal.inv_cdf(0.99)
    return deviation * math.sqrt(share * (1 - share) / stretches) / normal.pdf(normal.inv_cdf(share))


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


def _queue_gain(series: dict[str, Values], latency: str) -> float:
    """Estimate how much queueing magnifies noise. Open-loop load stretches latency by 1 / (1 - utilisation).

    The stretch shows in TPOT against that of the luckiest requests, and in the tail of TTFT once requests wait.
    """
    gain = 1.0
    for name, percentile, power in (("tpot", 2, 1), ("ttft", 50, 2)):
        if latency in (name, "ttft") and len(series[name]):
            gain *= max(series[name].mean() / (np.percentile(series[name], percentile) or math.inf), 1.0) ** power
    return min(float(gain), _MOST_GAIN)


def _request_series(run: Run, rows: Rows) -> dict[str, Values]:
    latencies = request_latencies_s(rows)
    # Throughput is the inverse of a request's time in a closed loop, and of when it ends in a backlog.
    pace = latencies["e2e"] if run.concurrency else rows["last_s"]
    return {name: values[np.isfinite(values)] for name, values in (latencies | {"pace": pace}).items()}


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
    drift, case_times_s = _drift(device.drift), {}
    if device.kind == "cpu" and device.cases:  # which other programs share, so the whole run may have been slowed
        drift = math.hypot(drift, CPU_DRIFT, float(np.median([timed.spread for timed in device.cases])))
        case_times_s = {timed.label: timed.time_s.value for timed in device.cases if timed.time_s.value > 0}
    for phase, case in (("decode", "decode steps"), ("prefill", "prefills")):
        speeds: Parts = {(done.batch, done.context): done.tok_s for done in device.passes if done.phase == phase}
        yield replace(_group(case, "tok_s", speeds, valid, drift), case_times_s=case_times_s)
    suites: dict[str, Parts] = defaultdict(dict)
    for timed in device.cases:
        shape = timed.case
        suites[shape.suite][shape.name, shape.batch, shape.context, shape.n, shape.k] = timed.time_s.value * 1e3
    for suite, case in _SUITES.items():
        yield replace(_group(case, "time_ms", suites[suite], valid, drift), case_times_s=case_times_s)


def _drift(change: float | None) -> float:
    """Estimate run-to-run drift from a case that was timed at both ends of the run."""
    return max(RUN_DRIFT, abs(math.log1p(max(change or 0, -0.99))) / 2)


def _server(record: Record, named: Collection[str]) -> Iterator[Measure]:
    def shape(probe: Probe) -> object:
        return probe.batch, probe.prompt_tokens, round(math.log2(max(probe.context, 1)))

    probes = [probe for probe in record.server.probes if not probe.repeat] if record.server else []
    drift = _drift(record.server.drift if record.server else None)
    for kind in ("decode", "prefill", "mixed"):
        times_ms = {shape(probe): probe.time_s.value * 1e3 for probe in probes if probe.kind == kind}
        yield _group(f"server, {kind} probes", "time_ms", times_ms, record.valid, drift)
    if record.factors.engine and not (record.fits or record.watch):
        # Factors trade off against each other, so the probes decide.
        yield from _factors("engine", structs.asdict(record.factors.engine), named, decides=False, valid=record.valid)


def _factors(
    case: str, factors: Mapping[str, Estimate], named: Collection[str], decides: bool, valid: bool
) -> Iterator[Measure]:
    for name in dict.fromkeys([*_USUAL_FACTORS, *named]):
        if name not in FACTORS or (estimate := factors.get(name)) is None:
            continue
        yield Measure(
            case=case,
            metric=name,
            value=estimate.value,
            higher_is_better=name.endswith(("efficiency", "mfu")) or FACTORS[name].kind == "fraction",
            decides=decides and name in _USUAL_FACTORS,
            valid=valid,
            error=_relative_error(estimate),
        )


def _watch(report: WatchReport, named: Collection[str], valid: bool) -> Iterator[Measure]:
    """List a watch's figures. No two see the same traffic, so the fitted times of fixed batches decide."""
    for case, time_s in report.reference_steps_s.items():
        yield Measure(case=case, metric="time_ms", value=1e3 * time_s.value, valid=valid, error=_relative_error(time_s))
    yield from _factors("engine", report.measured, named, decides=False, valid=valid)
    if capacity := report.capacity_req_s:
        yield Measure(
            case="capacity for its own traffic",
            metric="req_s",
            value=capacity.value,
            higher_is_better=True,
            decides=False,
            valid=valid,
            error=_relative_error(capacity),
        )


def _relative_error(estimate: Estimate) -> float:
    return (estimate.high - estimate.low) / 3.92 / (estimate.value or math.nan)
