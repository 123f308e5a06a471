"""What a calibrated server delivers and costs. The terminal and the report both take it from here."""

from collections.abc import Iterator

from roofcal.results.figures import Shown, best_run, valid_runs
from roofcal.results.labels import condition_value, lengths_label, load_label, slo_label, token_lengths
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run
from roofcal.results.text import dollars, figure


def _capacity(record: Record) -> tuple[float, float | None, str] | None:
    """Return the one figure for capacity, in tok/s and req/s, with its basis. A measurement beats the prediction."""
    server, runs = record.server, valid_runs(record)
    basis = "simulated" if record.simulated else "measured"
    predicted = server and server.capacity_tok_s
    if top := max(runs, key=lambda run: run.output_tok_s or 0, default=None):
        served = top.output_tok_s or 0
        if any(run.saturated and run.window and run.window.steady for run in runs):
            return served, top.req_s, f"{basis} under overload"
        if served >= (predicted or 0):
            return served, top.req_s, f"{basis}, and a lower bound"
    return (predicted, server.capacity_req_s, "predicted") if server and predicted else None


def _price(record: Record) -> float | None:
    return next((run.setup.usd_per_hour for run in record.runs if run.setup), None)


def server_figures(record: Record) -> Iterator[Shown]:
    if (server := record.server) is None:
        return
    basis, price = "simulated" if record.simulated else "measured", _price(record)
    if capacity := _capacity(record):
        tok_s, req_s, how = capacity
        yield Shown("Capacity", figure(tok_s), "output tok/s", f"{figure(req_s)} req/s; {how}")
        if price:
            cost = dollars(usd_per_mtok(price, tok_s))
            yield Shown("Cost at capacity", cost, "per M output tokens", f"at {dollars(price)}/hour")
    if sustained := [run for run in valid_runs(record) if not run.saturated]:
        yield from _sustained(best_run(record, sustained))
    if alone := [probe for probe in server.probes if probe.kind == "decode" and probe.batch == 1]:
        unit = "steps/s" if condition_value(record, "server.draft_method") else "tok/s/user"
        yield Shown("Decode at batch 1", figure(1 / alone[-1].time_s.value), unit, basis)


def _sustained(run: Run) -> Iterator[Shown]:
    """Describe the busiest load that the server kept up with. Latency under overload only tells a run's length."""
    if run.slo and run.slo.met:
        cost = f", {dollars(run.usd_per_mtok)}/M" if run.usd_per_mtok else ""
        note = f"at {load_label(run)}{cost}; {slo_label(run.slo)}"
        yield Shown("Busiest run within the SLO", figure(run.output_tok_s), "output tok/s", note)
    elif run.ttft_ms:
        tpot = f"mean TPOT {figure(run.tpot_ms.mean)} ms; " if run.tpot_ms else ""
        yield Shown("Mean TTFT", figure(run.ttft_ms.mean), "ms", f"{tpot}at {load_label(run)}")


def delivery(record: Record) -> str:
    """Say in a sentence what a calibrated or watched server delivers and costs, and at which lengths."""
    if record.watch and (traffic := record.watch.traffic).output_tok_s:
        opening = "The server delivered"
        tok_s, cost = traffic.output_tok_s * record.watch.replicas, record.watch.usd_per_mtok
        lengths = f"a mean of {token_lengths(traffic.prompt_tokens, traffic.output_tokens)}"
        lengths *= bool(traffic.prompt_tokens)
    elif record.server and (capacity := _capacity(record)):
        tok_s, _, how = capacity
        opening = "As configured, the server " + ("is predicted to deliver up to" if how == "predicted" else "delivers")
        cost = usd_per_mtok(price, tok_s) if (price := _price(record)) else None
        lengths = lengths_label(record)
    else:
        return ""
    priced = f", for {dollars(cost)} per M output tokens" if cost else ""
    return f"{opening} {figure(tok_s)} output tok/s{f' with {lengths}' * bool(lengths)}{priced}."
