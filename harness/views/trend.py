"""A history of figures in the terminal."""

import math
from collections.abc import Sequence

from roofcal.harness.terminal import heading, say, table
from roofcal.results.compare.trend import conditions_text
from roofcal.results.labels import metric_label, metric_title
from roofcal.results.schema.trend import Trend, TrendPoint
from roofcal.results.text import counted, figure, percent

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 60
_MOST_ROWS = 20


def _sparkline(values: Sequence[float]) -> str:
    """Draw bars from zero, so that noise looks flat. In a long history a bar is the highest of several records."""
    step = math.ceil(len(values) / _MOST_BARS)
    highs = [max(values[at : at + step]) for at in range(0, len(values), step)]
    return "".join(_BARS[round(value / max(highs) * (len(_BARS) - 1))] for value in highs)


def show_trend(trend: Trend) -> None:
    marked = {(change.record, change.series, change.metric) for change in trend.changes}

    def cell(point: TrendPoint, metric: str) -> str:
        return figure(point.values.get(metric)) + ("*" if (point.record, point.series, metric) in marked else " ")

    for series, lines in trend.lines().items():
        points = [point for point in trend.points if point.series == series]
        simulated = " (simulated)" * any(point.simulated for point in points)
        heading(f"{series}: {counted(len(points), 'record')}{simulated}")
        charts = [[metric_label(name), _sparkline([p.values[name] for p in line])] for name, line in lines.items()]
        table(["", ""], charts, "ll")
        say()
        rows = [
            [
                p.record,
                p.label or "",
                p.engine_version or "",
                *(cell(p, name) for name in lines),
                "invalid" * (not p.valid),
            ]
            for p in points[-_MOST_ROWS:]
        ]
        table(["record", "label", "version", *map(metric_title, lines), ""], rows, f"lll{'r' * len(lines)}l")
        if len(points) > _MOST_ROWS:
            say(f"These are the last {_MOST_ROWS}. --json has them all.", "dim")
    heading("Changes (*)")
    for changes in trend.changes_by_record():
        say(f"{changes[0].record} {changes[0].label or ''}".strip() + f": {conditions_text(changes[0])}", "bold")
        for change in changes:
            moved = f"{figure(change.before)} -> {figure(change.after)} ({percent(change.ratio - 1, signed=True)})"
            judged = "worse" if change.worse else "better"
            say(f"  {metric_title(change.metric)}, at {change.series}: {moved}, {judged}", "red" * change.worse or None)
    if not trend.changes:
        say("none beyond noise")
