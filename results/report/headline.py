"""A record's verdict and its few main figures, which open its report."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Literal

from roofcal.results.labels import load_label, metric_label, told
from roofcal.results.schema.findings import Estimate, Notice
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run
from roofcal.results.text import figure, percent

Tone = Literal["good", "warn", "bad", "plain"]


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str
    detail: str


@dataclass(frozen=True)
class Tile:
    name: str
    value: str
    unit: str = ""
    note: str = ""


def notices(record: Record) -> list[tuple[str, Notice]]:
    """Every warning once, with the loads that it concerns. Those that invalidate lead, then the first of each kind."""
    loads: dict[Notice, list[str]] = {notice: [] for notice in record.warnings}
    # A calibration judges its runs in its own warnings. A search's other trials are short or overloaded by design.
    for run in record.runs if record.kind != "calibrate" else ():
        if not (record.max_rate and run.valid and run.rate != record.max_rate.rate):
            for notice in run.warnings:
                loads.setdefault(notice, []).append(load_label(run))
    first = {notice.code: notice for notice in reversed(loads)}
    found = [(", ".join(where) if 0 < len(where) < len(record.runs) else "", notice) for notice, where in loads.items()]
    return sorted(found, key=lambda pair: (not pair[1].invalidates, first[pair[1].code] != pair[1]))


def headline(record: Record) -> Headline:
    if record.status != "complete":
        return Headline("warn", "Interrupted", "The run did not finish. This report holds what it measured until then.")
    sound = [run for run in record.runs if run.valid and run.output_tok_s]
    if not record.valid and (not sound or any(notice.invalidates for notice in record.warnings)):
        causes = (notice.message for _, notice in notices(record) if notice.invalidates)
        return Headline("bad", "Invalid: do not quote these figures", next(causes, ""))
    if record.kind == "fit":
        rows = sum(fit.measured_rows for fit in record.fits)
        detail = "Use the factors with --calibration. Rows that a fit has seen do not test it."
        return Headline("plain", f"{len(record.fits):,} series fitted on {rows:,} measured rows", detail)
    if record.gaps:
        return _gaps(record)
    if sound:
        return _load(record, sound)
    return Headline("plain", "No prediction was checked", "The record holds no case that a fit had not seen.")


def _gaps(record: Record) -> Headline:
    count, limit = len(record.gaps), f"{record.threshold:.0%}"
    worst = max(record.gaps, key=lambda gap: (gap.conclusive, abs(gap.gap)))
    largest = f"{percent(worst.gap, signed=True)} ({worst.case}: {metric_label(worst.metric)})"
    flagged = [gap for gap in record.gaps if gap.flagged]
    if not flagged:
        detail = f"All {count} predictions lie within {limit} of runs that the fit did not see. The widest gap is"
        return Headline("good", "The roofline model explains this system", f"{detail} {largest}.")
    title = f"{len(flagged)} of {count} predictions miss{'es' * (len(flagged) == 1)} by over {limit}"
    if conclusive := sum(gap.conclusive for gap in flagged):
        cause = f" {worst.causes[0].message}" if worst.causes else ""
        return Headline("bad", title, f"Noise cannot account for {conclusive} of them. The widest is {largest}.{cause}")
    return Headline("warn", title, f"Noise could account for each, so none is conclusive. The widest is {largest}.")


def _best(record: Record, runs: list[Run]) -> Run:
    """The highest throughput, within the objective where any run met it. In a search, the last trial of its answer."""
    if found := [run for run in runs if record.max_rate and run.rate == record.max_rate.rate]:
        return found[-1]  # a higher rate may have passed its short trial, and failed the long one
    return max(runs, key=lambda run: (bool(run.slo and run.slo.met), run.output_tok_s or 0))


def _load(record: Record, sound: list[Run]) -> Headline:
    best, invalid = _best(record, sound), sum(not run.valid for run in record.runs)
    speed = f"{figure(best.output_tok_s)} output tokens a second"
    load = f"{'at ' if best.rate else 'with ' if best.concurrency else 'when sent '}{load_label(best)}"
    left_out = f" Invalid, and left out of this verdict: {invalid} of {len(record.runs)} runs." * bool(invalid)
    if best.slo is None:
        source = (
            f"As reported by {told(record, 'source.tool')}." if record.kind == "import" else "No objective was set."
        )
        peak = f"The highest of {len(sound)} loads. " * (len(sound) > 1)
        return Headline("warn" if invalid else "plain", f"{speed} {load}", peak + source + left_out)
    bounds = " and ".join(f"{b.statistic} {b.metric.upper()} within {b.limit_ms:,g} ms" for b in best.slo.bounds)
    if not best.slo.met or (record.max_rate and record.max_rate.rate is None):
        return Headline("bad", "No load met the objective", f"The objective is {bounds}.{left_out}")
    doubt = " The run had too few requests to prove its percentiles." * (not best.slo.proven)
    if record.max_rate and record.max_rate.limited_by != "server":
        doubt += " The server may do more: the search was limited by its " + record.max_rate.limited_by + "."
    tone: Tone = "warn" if invalid else "good"
    return Headline(tone, f"Meets the objective {load}", f"That is {speed}, with {bounds}.{doubt}{left_out}")


def tiles(record: Record) -> list[Tile]:
    if any(notice.invalidates for notice in record.warnings):
        return []
    if record.fits:
        return list(_fit_tiles(record))
    sound = [run for run in record.runs if run.valid and run.output_tok_s]
    if record.kind != "calibrate" and sound:
        return list(_run_tiles(_best(record, sound)))
    return list(_calibration_tiles(record, sound))[:6]


def _share(name: str, estimate: Estimate) -> Tile:
    return Tile(
        name, f"{estimate.value * 100:.1f}", "% of peak", f"{percent(estimate.low)} to {percent(estimate.high)}"
    )


def _calibration_tiles(record: Record, sound: list[Run]) -> Iterator[Tile]:
    for stage, factors in (("Kernel", record.factors.kernel), ("Engine", record.factors.engine)):
        if factors:
            yield _share(f"{stage} bandwidth", factors.bandwidth_efficiency)
            yield _share(f"{stage} MFU", factors.mfu)
    if sound:
        best = max(sound, key=lambda run: run.output_tok_s or 0)
        yield Tile("Highest throughput", figure(best.output_tok_s), "tok/s", f"offered {load_label(best)}")
        if best.usd_per_mtok:
            yield Tile("Cost at that load", f"${figure(best.usd_per_mtok)}", "", "a million output tokens")
    if record.server and record.server.capacity_req_s:
        yield Tile("Capacity", figure(record.server.capacity_req_s), "req/s", "predicted")
    for phase in ("decode", "prefill") if record.device and not record.server else ():
        if passes := [done for done in (record.device.passes if record.device else ()) if done.phase == phase]:
            fastest = max(passes, key=lambda done: done.tok_s)
            basis = ", extrapolated" * (fastest.tok_s_basis != "measured")
            yield Tile(f"Fastest {phase}", figure(fastest.tok_s), "tok/s", fastest.case + basis)


def _fit_tiles(record: Record) -> Iterator[Tile]:
    if len(record.fits) == 1:
        yield _share("Bandwidth efficiency", record.fits[0].factors.bandwidth_efficiency)
        yield _share("MFU", record.fits[0].factors.mfu)
    for metric in ("tpot_ms", "ttft_ms", "output_tok_s"):
        values = (value for fit in record.fits for value in fit.values if value.metric == metric)
        if errors := [abs(1 - value.predicted.value / value.measured) for value in values if value.measured]:
            within = sum(error <= record.threshold for error in errors)
            note = f"{within:,} of {len(errors):,} rows within {record.threshold:.0%}"
            yield Tile(f"{metric_label(metric)}, median error", f"{median(errors) * 100:.1f}", "%", note)


def _run_tiles(run: Run) -> Iterator[Tile]:
    yield Tile("Throughput", figure(run.output_tok_s), "tok/s", "output tokens")
    for name, latency in (("TTFT", run.ttft_ms), ("TPOT", run.tpot_ms)):
        if latency and latency.p50 is not None:
            yield Tile(f"Median {name}", figure(latency.p50), "ms", f"p99 {figure(latency.p99)} ms")
    yield Tile("Requests served", figure(run.req_s), "req/s", f"{run.requests.ok:,} ok, {run.requests.failed:,} failed")
    if run.usd_per_mtok:
        yield Tile("Cost", f"${figure(run.usd_per_mtok)}", "", "a million output tokens")
