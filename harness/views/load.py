"""A load test in the terminal."""

from collections.abc import Iterator

from msgspec.structs import replace

from roofcal.harness.terminal import heading, say, show_warnings, table
from roofcal.harness.views.layout import columns, facts
from roofcal.results import figures, labels
from roofcal.results.run_tables import filled, median_and_tail, run_tables
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import MaxRate, Run
from roofcal.results.text import counted, dollars, figure, percent


def show_runs(record: Record) -> None:
    """Print the runs and their own warnings. The record's warnings and path are left to the caller."""
    say(_title(record), "bold")
    if len(record.runs) == 1:
        _show_one(record.runs[0])
    elif record.runs:
        _show_many(record.runs)
    _show_breakdowns(record)
    if record.max_rate:
        heading(_max_rate(record.max_rate, labels.rate_unit(record.runs[0].setup if record.runs else None)))
    if warnings := figures.run_warnings(record):
        say()
        show_warnings(replace(it, message=f"{loads}: {it.message}") if loads else it for loads, it in warnings)


def _show_breakdowns(record: Record) -> None:
    """Print each run by stage and by turn. Of a search, only the trial at the rate that it found."""
    found = record.max_rate
    for run in [run for run in record.runs if run.rate == found.rate][-1:] if found else record.runs:
        for title, cells in run_tables(run):
            heading(f"{title}, at {labels.load_label(run)}" if len(record.runs) > 1 else title)
            columns(cells)


def _title(record: Record) -> str:
    arrivals = labels.condition_value(record, "workload.arrivals")
    load = f"{arrivals} arrivals" if arrivals else labels.condition_value(record, "scenario")
    parts = (labels.title(record), load, labels.lengths_label(record))
    return ", ".join(str(part) for part in parts if part)


def _show_one(run: Run) -> None:
    sessions = f", in {counted(run.sessions, 'session')}" if run.sessions else ""
    say(
        f"{labels.load_label(run)}: {labels.counts_label(run.requests)}{sessions}. "
        f"The run is {'valid' if run.valid else 'INVALID'}."
    )
    series = {label: getattr(run, f"{name}_ms") for name, label in labels.LATENCIES.items()}
    if rows := [[name, *map(figure, (v.mean, v.p50, v.p90, v.p99, v.max))] for name, v in series.items() if v]:
        say()
        table(["ms", "mean", "p50", "p90", "p99", "max"], rows)
    if lines := list(_facts(run)):
        say()
        facts(lines)


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    if run.output_tok_s is not None:
        when = f", from {run.window.start_s:.1f} to {run.window.end_s:.1f} s" if run.window else ""
        inputs = f"{figure(run.input_tok_s)} input and " if run.input_tok_s else ""
        yield "throughput", f"{figure(run.req_s)} req/s, {inputs}{figure(run.output_tok_s)} output tok/s{when}"
    if run.cached_share is not None:
        source = ", by the server's metrics" * (run.cached_tokens is None)
        yield "cache hits", f"{percent(run.cached_share)} of prompt tokens{source}"
    if run.server and run.server.acceptance_length:
        yield "speculation", f"acceptance length {figure(run.server.acceptance_length)}, by the server's metrics"
    if run.slo:
        yield "goodput", f"{figure(run.goodput_req_s)} req/s"
        for bound in run.slo.bounds:
            value = "no figure" if bound.value_ms is None else f"{figure(bound.value_ms)} ms"
            verdict = f"{'met' if bound.met else 'MISSED'}: {value}, limit {bound.limit_ms:g} ms"
            yield f"{bound.metric}.{bound.statistic}", verdict
    if run.usd_per_mtok is not None:
        each = f", {dollars(1e3 * run.usd_per_request)} per 1,000 requests" if run.usd_per_request else ""
        yield "cost", f"{dollars(run.usd_per_mtok)}/M output tokens{each}"
    if flight := run.in_flight:
        law = f" (Little's law: {figure(flight.littles_law)})" if flight.littles_law else ""
        yield "in flight", f"mean {figure(flight.mean)}{law}, max {flight.max:,}"
    if server := run.server:
        peaks = (
            (server.running_max, f"{server.running_max or 0:,.0f} running"),
            (server.waiting_max, f"{server.waiting_max or 0:,.0f} waiting"),
            (server.kv_usage_max, f"{percent(server.kv_usage_max)} KV cache usage"),
        )
        yield "server peak", ", ".join(text for value, text in peaks if value is not None) or "-"


def _show_many(runs: list[Run]) -> None:
    cells = {
        "load": [labels.load_label(run) for run in runs],
        "ok": [f"{run.requests.ok:,}" for run in runs],
        "req/s": [figure(run.req_s) for run in runs],
        "goodput\nreq/s": [figure(run.goodput_req_s) for run in runs],
        "input\ntok/s": [figure(run.input_tok_s) for run in runs],
        "cache\nhits": [percent(run.cached_share or None) for run in runs],
        "output\ntok/s": [figure(run.output_tok_s) for run in runs],
        "TTFT ms\np50 / p99": [median_and_tail(run.ttft_ms) for run in runs],
        "TPOT ms\np50 / p99": [median_and_tail(run.tpot_ms) for run in runs],
        "$/M output\ntokens": [figure(run.usd_per_mtok) for run in runs],
        "$/1,000\nrequests": [figure(run.usd_per_request and 1e3 * run.usd_per_request) for run in runs],
        "": [", ".join(labels.run_status(run)) for run in runs],
    }
    shown = filled(cells)
    say()
    columns(shown, "".join("l" if title in ("load", "") else "r" for title in shown))


def _max_rate(found: MaxRate, unit: str) -> str:
    above = f"{found.failing_rate or 0:g} {unit}"
    if found.limited_by == "server_died":
        return f"No rate was found: the server died during the trial at {above}."
    if found.limited_by == "unmeasurable":
        return "No rate was found: the SLO bounds a latency that this server's streams do not show."
    limit = {
        "server": f"{above} does not",
        "client": f"at {above} the client fell behind, so the server may do more: give it idle cores, or --workers",
        "range": "no higher rate was tried",
    }[found.limited_by]
    if found.rate is None and found.limited_by == "client":
        return f"No rate was found: even {limit}."
    if found.rate is None:
        return f"No rate met the SLO, down to {above}."
    proof = "" if found.proven else " There were too few requests to claim the percentiles at 99% confidence."
    speed = f" (the trace at --time-scale {found.time_scale:.3g})" if found.time_scale else ""
    return f"{found.rate:g} {unit}{speed} meets the SLO; {limit}.{proof}"
