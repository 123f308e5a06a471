"""The verdict and the key figures that open a record's report."""

from collections.abc import Iterator
from dataclasses import replace

from roofcal.results import figures, labels
from roofcal.results.figures import Shown
from roofcal.results.health import Headline, Tone, health
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run
from roofcal.results.server_figures import delivery, server_figures
from roofcal.results.text import dollars, figure, percent
from roofcal.results.watch_figures import watch_figures


def notices(record: Record) -> list[tuple[str, Notice]]:
    """List every warning with the loads that it concerns: those that invalidate, then the first of each code."""
    found = [("", notice) for notice in dict.fromkeys(record.warnings)]
    found += [pair for pair in figures.run_warnings(record) if pair[1] not in record.warnings]
    first = {notice.code: notice for _, notice in reversed(found)}
    return sorted(found, key=lambda pair: (not pair[1].invalidates, first[pair[1].code] != pair[1]))


def headline(record: Record) -> Headline:
    if record.status != "complete":
        return Headline("warn", "Interrupted", "The run did not finish. This report holds what it measured until then.")
    runs = figures.valid_runs(record)
    if not record.valid and (not runs or any(notice.invalidates for notice in record.warnings)):
        causes = (notice.message for _, notice in notices(record) if notice.invalidates)
        return Headline("bad", "Invalid: do not quote these figures", next(causes, ""))
    if record.kind == "fit":
        rows = sum(fit.measured_rows for fit in record.fits)
        detail = "Use the factors with --calibration. Errors here are on the fitted rows, and will be larger on others."
        return Headline("plain", f"{len(record.fits):,} series fitted on {rows:,} measured rows", detail)
    if record.kind in ("calibrate", "watch"):
        found = health(record)
        return replace(found, detail=" ".join(filter(None, (found.detail, delivery(record)))))
    if runs:
        return _load(record, runs)
    return Headline("plain", "Nothing was measured", "No run of this record delivered a token.")


def _load(record: Record, runs: list[Run]) -> Headline:
    best, invalid = figures.best_run(record, runs), sum(not run.valid for run in record.runs)
    speed = f"{figure(best.output_tok_s)} output tok/s"
    load = f"{'at ' if best.rate else 'with ' if best.concurrency else 'when sent '}{labels.load_label(best)}"
    left_out = f" Invalid, and left out of this verdict: {invalid} of {len(record.runs)} runs." * bool(invalid)
    lengths = f" Requests: {labels.lengths_label(record)}." * bool(labels.lengths_label(record))
    if best.slo is None:
        tool = labels.condition_value(record, "source.tool")
        source = f"As reported by {tool}." if record.kind == "import" else "No SLO was set."
        peak = f"The highest of {len(runs)} loads. " * (len(runs) > 1)
        return Headline("warn" if invalid else "plain", f"{speed} {load}", peak + source + lengths + left_out)
    bounds = labels.slo_label(best.slo)
    if not best.slo.met or (record.max_rate and record.max_rate.rate is None):
        return Headline("bad", "No load met the SLO", f"The SLO is {bounds}.{lengths}{left_out}")
    doubt = " The run had too few requests to claim its percentiles at 99% confidence." * (not best.slo.proven)
    if record.max_rate and record.max_rate.limited_by != "server":
        doubt += " The server may do more: the search was limited by its " + record.max_rate.limited_by + "."
    tone: Tone = "warn" if invalid else "good"
    return Headline(tone, f"Meets the SLO {load}", f"That is {speed}, with {bounds}.{lengths}{doubt}{left_out}")


def tiles(record: Record) -> list[Shown]:
    if any(notice.invalidates for notice in record.warnings):
        return []
    if record.watch:
        return list(watch_figures(record))
    if record.fits:
        alone = figures.series_factors(record.fits[0]) if len(record.fits) == 1 else {}
        return [*_efficiencies("", alone), *figures.fit_figures(record)]
    if record.kind != "calibrate" and (runs := figures.valid_runs(record)):
        return list(_run_tiles(figures.best_run(record, runs)))
    engine, kernels = figures.server_factors(record), figures.kernel_factors(record)
    efficiencies = _efficiencies("engine ", engine) if engine else _efficiencies("kernel ", kernels)
    return [*server_figures(record), *efficiencies, *_pass_tiles(record)]


def _efficiencies(stage: str, factors: dict[str, Shown]) -> Iterator[Shown]:
    for shown in filter(None, map(factors.get, ("bandwidth_efficiency", "mfu"))):
        yield replace(shown, label=stage + shown.label, unit="of peak")


def _pass_tiles(record: Record) -> Iterator[Shown]:
    every = record.device.passes if record.device and not record.server else []
    for phase in ("decode", "prefill"):
        if passes := [done for done in every if done.phase == phase]:
            fastest = max(passes, key=lambda done: done.tok_s)
            basis = ", extrapolated" * (fastest.tok_s_basis != "measured")
            yield Shown(f"Fastest {phase}", figure(fastest.tok_s), "tok/s", fastest.case + basis)


def _run_tiles(run: Run) -> Iterator[Shown]:
    inputs = f"{figure(run.input_tok_s)} input tok/s" if run.input_tok_s else ""
    yield Shown(labels.metric_label("output_tok_s"), figure(run.output_tok_s), "tok/s", inputs)
    bounds = run.slo.bounds if run.slo else []
    for bound in bounds[:6]:
        limit = f"{'within' if bound.met else 'misses'} the SLO of {bound.limit_ms:,g} ms"
        yield Shown(labels.bound_label(bound), figure(bound.value_ms), "ms", limit)
    for name, latency in (("TTFT", run.ttft_ms), ("TPOT", run.tpot_ms)):
        if latency and latency.p50 is not None and name.lower() not in {bound.metric for bound in bounds}:
            tail = f"p99 {figure(latency.p99)} ms" * (latency.p99 is not None)
            yield Shown(f"Median {name}", figure(latency.p50), "ms", tail)
    yield Shown(labels.metric_label("req_s"), figure(run.req_s), "req/s", labels.counts_label(run.requests))
    if run.cached_share:
        yield Shown("Cache hits", percent(run.cached_share), "of prompt tokens")
    if run.usd_per_mtok:
        each = f"{dollars(1e3 * run.usd_per_request)} per 1,000 requests" if run.usd_per_request else ""
        yield Shown("Cost", dollars(run.usd_per_mtok), "/M output tokens", each)
