"""A calibration in the terminal."""

from roofcal.harness.terminal import say, table
from roofcal.harness.views.advice import show_advice
from roofcal.harness.views.device import show_device
from roofcal.harness.views.layout import show_figures, show_gap_count
from roofcal.results import figures, labels
from roofcal.results.health import health
from roofcal.results.schema.findings import Gap
from roofcal.results.schema.record import Record, Rung
from roofcal.results.schema.server import ServerReport
from roofcal.results.server_figures import server_figures
from roofcal.results.text import figure, percent

_MOST_CAUSES = 3
_REPORT_ONLY = ("overlap", "prompt_token_overhead_s", "layer_launch_s", "wait_steps", "routing_skew")


def show_calibration(record: Record) -> None:
    show_device(record)
    if (server := record.server) is None:
        return
    if record.device:
        say()
    say(f"{labels.title(record)} at {labels.condition_value(record, 'server.url')}", "bold")
    if record.device is None and (device := record.conditions.get("device.name")):
        say(f"No kernels were measured: {device.note}.")
    if record.factors.engine is None:
        say(f"{len(server.probes)} probes were kept. The run ended before they were fitted.")
        return
    say()
    _show_factors(record, server)
    if gaps := [gap for gap in record.gaps if gap.stage == "engine"]:
        _show_gaps(record, gaps)
        show_causes(gaps, record.threshold)
    if record.ladder:
        _show_breakdown(record.ladder)
    say()
    show_figures(server_figures(record))
    show_advice(record)
    show_health(record)


def show_health(record: Record) -> None:
    if record.valid and record.status == "complete":
        found = health(record)
        say(f"\n{found.title}.", "bold")
        say(found.detail)


def _show_factors(record: Record, server: ServerReport) -> None:
    shown = figures.server_factors(record)
    bandwidth = f"of {figure(server.peak_bytes_per_s / 1e9)} GB/s"
    mbu, mfu = (shown.pop(name).value if name in shown else "-" for name in ("plain_mbu", "plain_mfu"))
    notes = {
        "bandwidth_efficiency": f"{bandwidth}; plain MBU {mbu}",
        "kv_efficiency": bandwidth,
        "mfu": f"of {figure(server.peak_flops_per_s / 1e12)} TFLOP/s; plain MFU {mfu}",
        "step_overhead_s": "" if labels.condition_value(record, "tp") in (None, 1) else "includes all-reduce latency",
        "sequence_overhead_s": "in every step",
        "request_overhead_s": "outside the engine",
    }
    rows = [
        [it.label, it.quantity, it.note, notes.get(name, "")] for name, it in shown.items() if name not in _REPORT_ONLY
    ]
    table(["engine factor", "value", "95% interval", ""], rows, "lrll")


def _show_gaps(record: Record, gaps: list[Gap]) -> None:
    rows = [
        [
            gap.case if place == 0 or gaps[place - 1].case != gap.case else "",
            f"{labels.gap_label(gap)}, {labels.metric_unit(gap.metric)}",
            figure(gap.predicted),
            figure(gap.measured),
            percent(gap.gap, signed=True),
            labels.gap_status(gap),
        ]
        for place, gap in enumerate(gaps)
    ]
    say()
    say(f"Validation on held-out load, {labels.lengths_label(record)}:")
    table(["load", "metric", "predicted", "simulated" if record.simulated else "measured", "gap", ""], rows, "llrrrl")


def show_causes(gaps: list[Gap], threshold: float) -> None:
    """List the gaps above the threshold with their causes, and explain each cause once."""
    flagged = [gap for gap in gaps if gap.flagged]
    show_gap_count(gaps, threshold)
    explained: set[str] = set()
    for gap in sorted(flagged, key=lambda gap: (not gap.conclusive, -abs(gap.gap))):
        causes = [cause for cause in gap.causes if cause.share != 0][:_MOST_CAUSES]
        shares = ", ".join(cause.code + ("" if cause.share is None else f" {cause.share:.0%}") for cause in causes)
        size = f"{percent(gap.gap, signed=True)}, {labels.gap_status(gap)}"
        say(f"  {gap.case}: {labels.gap_label(gap)} {size}. Causes: {shares}")
        for cause in causes:
            if cause.code not in explained and (cause.code != "unexplained" or cause is causes[0]):
                explained.add(cause.code)
                say(f"    {cause.message}")


def _show_breakdown(levels: list[Rung]) -> None:
    rows = [
        [level.name, figure(level.output_tok_s), percent(share), f"{level.basis}: {level.note}"]
        for level, share in zip(levels, figures.shares_of_peak(levels), strict=True)
    ]
    say()
    table(["breakdown", "output tok/s", "of peak", ""], rows, "lrrl")
