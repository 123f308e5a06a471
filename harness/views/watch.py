"""A watch in the terminal."""

from roofcal.harness.terminal import say, table, tell
from roofcal.harness.views.advice import show_advice
from roofcal.harness.views.calibrate import show_causes, show_health
from roofcal.harness.views.layout import show_figures
from roofcal.results import labels
from roofcal.results.schema.record import Record
from roofcal.results.text import clock, counted, figure, percent
from roofcal.results.watch_figures import watch_factors, watch_figures


def show_watch(record: Record) -> None:
    if (report := record.watch) is None:
        say("The watch ended before it had measured anything.")
        return
    where = report.sources[0] if len(report.sources) == 1 else counted(len(report.sources), "server")
    say(f"{labels.title(record)} at {where}", "bold")
    say(f"Watched for {clock(report.duration_s)} from {report.started}, with no request sent.")
    say()
    show_figures(watch_figures(record))
    say()
    rows = [[shown.label, shown.quantity, shown.note] for shown in watch_factors(report).values()]
    table(["engine factor", "value", "95% interval"], rows, "lrl")
    if record.gaps:
        rows = [
            [
                gap.case,
                figure(gap.predicted),
                figure(gap.measured),
                percent(gap.gap, signed=True),
                labels.gap_status(gap),
            ]
            for gap in record.gaps
        ]
        say()
        say("Mean step time in ms, prefill included, in windows that the fit did not see:")
        table(["time", "predicted", "simulated" if record.simulated else "measured", "gap", ""], rows, "lrrrl")
        show_causes(record.gaps, record.threshold)
    show_advice(record)
    show_health(record)


def tell_so_far(record: Record) -> None:
    """Print the findings of a watch that is still running, on standard error."""
    if (report := record.watch) is None:
        return
    factors = watch_factors(report)
    for shown in (*watch_figures(record), factors["bandwidth_efficiency"], factors["mfu"]):
        tell(f"  {labels.sentence(shown.label):<20}  {shown.quantity}" + f" ({shown.note})" * bool(shown.note))
    for gap in record.gaps:
        if gap.flagged:
            tell(
                f"  {gap.case}: step time {percent(gap.gap, signed=True)} off the prediction, {labels.gap_status(gap)}"
            )
    for warning in record.warnings:
        if warning.code == "server_slowed" or warning.invalidates:
            tell(f"  warning: {warning.message}")
