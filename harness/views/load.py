"""A load test in the terminal, and as JSON."""

from pathlib import Path

from msgspec import Struct

from roofcal.harness import terminal
from roofcal.harness.measure.load_run import load_label
from roofcal.results import labels
from roofcal.results.metrics.slo import meets
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Latency, MaxRate, Run
from roofcal.results.text import figure, percent


class LoadOutput(Struct, kw_only=True):
    """What `roofcal load --json` prints. `record` is the record's folder."""

    record: str
    valid: bool
    simulated: bool
    warnings: list[Notice]
    runs: list[Run]
    max_rate: MaxRate | None


def load_output(record: Record, folder: Path) -> LoadOutput:
    return LoadOutput(
        record=str(folder),
        valid=record.valid,
        simulated=record.simulated,
        warnings=record.warnings,
        runs=record.runs,
        max_rate=record.max_rate,
    )


def show_runs(record: Record) -> None:
    """The runs and their own warnings. The record's warnings and path are left to the caller."""
    terminal.say(_title(record), "bold")
    if len(record.runs) == 1:
        _show_one(record.runs[0])
    elif record.runs:
        _show_many(record.runs)
    if record.max_rate:
        terminal.heading(_found(record.max_rate))
    if warnings := _run_warnings(record):
        terminal.say()
        terminal.show_warnings(warnings)


def _title(record: Record) -> str:
    def told(key: str) -> str:
        return str(labels.told(record, key) or "")

    server = " ".join(filter(None, (told("engine"), told("engine_version"))))
    lengths = f"{told('prompt_tokens')} tokens in, {told('output_tokens')} out" if told("prompt_tokens") else ""
    if told("workload.trace") or told("workload.prompts_sha256"):
        lengths = told("workload.trace") or "own prompts"
    load = f"{told('workload.arrivals')} arrivals" if told("workload.arrivals") else told("scenario")
    parts = (told("model"), server, told("gpu"), load, lengths)
    return ("SIMULATED: " if record.simulated else "") + ", ".join(filter(None, parts))


def _show_one(run: Run) -> None:
    counts = run.requests
    terminal.say(
        f"{_label(run)}: {counts.ok:,} of {counts.scheduled:,} requests ok, {counts.failed:,} failed. "
        f"The run is {'valid' if run.valid else 'INVALID'}."
    )
    series = {
        "TTFT": run.ttft_ms,
        "TPOT": run.tpot_ms,
        "ITL": run.itl_ms,
        "end to end": run.e2e_ms,
        "query": run.query_ms,
        "send lag": run.send_lag_ms,
    }
    if rows := [[name, *map(figure, (v.mean, v.p50, v.p90, v.p99, v.max))] for name, v in series.items() if v]:
        terminal.say()
        terminal.table(["ms", "mean", "p50", "p90", "p99", "max"], rows)
    if facts := _facts(run):
        terminal.say()
        terminal.table(["", ""], facts, "ll")


def _facts(run: Run) -> list[list[str]]:
    facts = []
    if run.output_tok_s is not None:
        window = run.window
        when = f", from {window.start_s:.1f} to {window.end_s:.1f} s" if window else ""
        facts.append(
            ["throughput", f"{figure(run.req_s)} requests/s, {figure(run.output_tok_s)} output tokens/s{when}"]
        )
    if run.slo:
        facts.append(["goodput", f"{figure(run.goodput_req_s)} requests/s"])
        for bound in run.slo.bounds:
            verdict = f"{'met' if bound.met else 'MISSED'}: {figure(bound.value_ms)} ms against {bound.limit_ms:g}"
            facts.append([f"{bound.metric}.{bound.statistic}", verdict])
    if run.usd_per_mtok is not None:
        facts.append(["cost", f"${figure(run.usd_per_mtok)} a million output tokens"])
    if flight := run.in_flight:
        law = f" (Little's law: {figure(flight.littles_law)})" if flight.littles_law else ""
        facts.append(["in flight", f"{figure(flight.mean)} on average{law}, {flight.max:,} at most"])
    if server := run.server:
        told = (
            (server.running_max, f"{server.running_max or 0:,.0f} running"),
            (server.waiting_max, f"{server.waiting_max or 0:,.0f} waiting"),
            (server.kv_usage_max, f"{percent(server.kv_usage_max)} of the KV cache"),
        )
        facts.append(["server's peaks", ", ".join(text for value, text in told if value is not None) or "-"])
    return facts


def _show_many(runs: list[Run]) -> None:
    def pair(latency: Latency | None) -> str:
        return f"{figure(latency.p50)} / {figure(latency.p99)}" if latency else "-"

    columns = {
        "load": [_label(run) for run in runs],
        "ok": [f"{run.requests.ok:,}" for run in runs],
        "req/s": [figure(run.req_s) for run in runs],
        "goodput": [figure(run.goodput_req_s) for run in runs],
        "tok/s": [figure(run.output_tok_s) for run in runs],
        "TTFT ms\np50 / p99": [pair(run.ttft_ms) for run in runs],
        "TPOT ms\np50 / p99": [pair(run.tpot_ms) for run in runs],
        "$/Mtok": [figure(run.usd_per_mtok) for run in runs],
        "": [_verdict(run) for run in runs],
    }
    shown = {title: cells for title, cells in columns.items() if set(cells) - {"-", ""}}
    terminal.say()
    align = "".join("l" if title in ("load", "") else "r" for title in shown)
    terminal.table(list(shown), zip(*shown.values(), strict=True), align)


def _label(run: Run) -> str:
    if run.setup and run.setup.lockstep:
        return f"queries of {run.concurrency}"
    return load_label(run.rate, run.concurrency)


def _verdict(run: Run) -> str:
    words = {
        "met": meets(run),
        "missed": run.slo and not meets(run),
        "saturated": run.saturated,
        "INVALID": not run.valid,
    }
    return ", ".join(word for word, applies in words.items() if applies)


def _found(found: MaxRate) -> str:
    above = f"{found.failing_rate or 0:g}"
    limit = {
        "server": f"{above} does not",
        "client": f"at {above} the client fell behind, so the server may do more: give it idle cores, or --workers",
        "range": "no higher rate was tried",
    }[found.limited_by]
    if found.rate is None and found.limited_by == "client":
        return f"No rate was found: even {limit}."
    if found.rate is None:
        return f"No rate met the objective, down to {above} a second."
    proof = "" if found.proven else " Its requests were too few to claim the percentiles."
    return f"{found.rate:g} requests a second meets the objective; {limit}.{proof}"


def _run_warnings(record: Record) -> list[Notice]:
    """One that all runs share is said once. A search's trials are short and end early by design."""
    if len(record.runs) == 1:
        return record.runs[0].warnings
    expected = ("too_few_requests", "stopped_early", "short_run", "saturated", "unsteady") if record.max_rate else ()
    shared = [w for run in record.runs[:1] for w in run.warnings if all(w in other.warnings for other in record.runs)]
    return shared + [
        Notice(warning.code, f"{_label(run)}: {warning.message}", warning.invalidates)
        for run in record.runs
        for warning in run.warnings
        if warning not in shared and warning.code not in expected
    ]
