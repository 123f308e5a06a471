"""The figures of a watch for display. The terminal, live and at the end, and the report all take them from here."""

from collections.abc import Iterator

from roofcal.results.figures import Shown, shown_factor
from roofcal.results.labels import factor_of, token_lengths
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.record import Record
from roofcal.results.schema.watch import WatchReport
from roofcal.results.text import dollars, figure, percent

_ALWAYS_LISTED = ("bandwidth_efficiency", "kv_efficiency", "mfu")


def watch_factors(report: WatchReport) -> dict[str, Shown]:
    """List the measured factors. An efficiency that the traffic could not measure is listed as such."""
    missing = {name: Shown(factor_of(name).label, "not measured") for name in _ALWAYS_LISTED}
    return missing | {name: shown_factor(name, estimate) for name, estimate in report.measured.items()}


def _between(estimate: Estimate, scale: float = 1.0) -> str:
    return f"{figure(estimate.low * scale)} to {figure(estimate.high * scale)}"


def watch_figures(record: Record) -> Iterator[Shown]:
    if (report := record.watch) is None:
        return
    traffic, replicas = report.traffic, report.replicas
    tok_s = f"{figure(traffic.output_tok_s * replicas)} output tok/s"
    yield Shown("Traffic", figure(traffic.req_s * replicas), "req/s", f"{tok_s}, {traffic.requests:,} requests seen")
    if traffic.prompt_tokens:
        spread = "" if traffic.prompt_cv is None else f"; prompts vary by {traffic.prompt_cv:.0%} of the mean"
        lengths = token_lengths(traffic.prompt_tokens, traffic.output_tokens)
        yield Shown("Prefix cache hits", percent(traffic.cached_share), "of prompt tokens", f"mean {lengths}{spread}")
    if traffic.itl_ms:
        yield Shown(
            "Mean ITL",
            figure(traffic.itl_ms),
            "ms",
            f"mean TTFT {figure(traffic.ttft_ms)} ms; as the server times them",
        )
    if report.roofline_share and report.typical_share:
        typical = f"{report.typical_share:.0%} of a typical engine's speed on this work"
        yield Shown("Efficiency", percent(report.roofline_share), "of the roofline", typical)
    if step := report.step_s:
        yield Shown("Decode step", figure(step.value * 1e3), "ms", f"{_between(step, 1e3)}; fitted, at the mean batch")
    if capacity := report.capacity_req_s:
        yield Shown("Capacity", figure(capacity.value), "req/s", f"{_between(capacity)}; predicted, for this traffic")
        held = f"{figure(traffic.running)} running and {figure(traffic.waiting)} waiting on a replica, on average"
        yield Shown("Load", percent(report.load_share), "of capacity", held)
    if report.slo_req_s:
        yield Shown("SLO holds up to", figure(report.slo_req_s), "req/s", f"{report.slo}; predicted, Poisson arrivals")
    elif report.slo_req_s == 0:
        yield Shown("SLO holds up to", "no rate", "", f"{report.slo} is predicted to fail at 1% of capacity")
    if report.usd_per_mtok:
        full = f"; {dollars(report.capacity_usd_per_mtok)} at capacity" if report.capacity_usd_per_mtok else ""
        yield Shown("Cost", dollars(report.usd_per_mtok), "per M output tokens", f"at the load seen{full}")
