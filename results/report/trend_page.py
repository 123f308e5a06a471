"""The HTML page of a trend: a chart for each figure, with its changes numbered."""

import math
from dataclasses import replace

from roofcal.results.health import Headline
from roofcal.results.labels import metric_label, metric_unit
from roofcal.results.report import plot
from roofcal.results.report.pages import render
from roofcal.results.schema.trend import Trend, TrendPoint
from roofcal.results.text import counted, figure

_MOST_CHARTS = 24  # which keeps the page under 2 MB
_MOST_TICKS = 5
_LONGEST_TICK = 11
_MARK_SPACING = 1 / 20  # of the chart's width, between two numbers


def trend_report(trend: Trend) -> str:
    groups = trend.changes_by_record()
    numbers = {(c.record, c.series, c.metric): number for number, group in enumerate(groups, 1) for c in group}
    lines = [(series, metric, line) for series, own in trend.lines().items() for metric, line in own.items()]
    lines.sort(key=lambda one: -len(one[2]))
    sections: dict[str, list[plot.Drawing]] = {}
    for series, metric, line in lines[:_MOST_CHARTS]:
        if drawing := _drawing(metric, line[-plot.MOST_POINTS :], numbers):
            sections.setdefault(series, []).append(drawing)
    return render(
        "report_trend.j2",
        trend=trend,
        records=len({point.record for point in trend.points}),
        headline=_headline(trend),
        sections=sections,
        groups=groups,
        undrawn=max(len(lines) - _MOST_CHARTS, 0),
    )


def _headline(trend: Trend) -> Headline:
    if not trend.changes:
        return Headline("good", "No change beyond noise", "No figure moved to a new level in these records.")
    groups = trend.changes_by_record()
    latest = max(groups[-1], key=lambda change: (change.worse, abs(math.log(change.ratio))))
    moved = f"{metric_label(latest.metric)} went from {figure(latest.before)} to {figure(latest.after)}"
    detail = f"The latest came with {latest.label or latest.record}: {moved} {metric_unit(latest.metric)}"
    return Headline("bad" if latest.worse else "good", counted(len(groups), "change"), f"{detail.strip()}.")


def _drawing(metric: str, line: list[TrendPoint], numbers: dict[tuple[str, str, str], int]) -> plot.Drawing | None:
    points, marks, labelled = [], [], -math.inf
    for place, point in enumerate(line, 1):
        value = point.values[metric]
        tip = f"{figure(value)}: {point.label or ''} {point.record}"
        points.append(plot.Point(place, value, tip, hollow=not point.valid))
        if number := numbers.get((point.record, point.series, metric)):
            has_room = place - labelled >= _MARK_SPACING * len(line)
            labelled = place if has_room else labelled
            marks.append((place - 0.5, str(number) * has_room))
    axes = plot.Axis("Records, oldest first"), plot.Axis(metric_unit(metric))
    drawing = plot.draw(plot.Chart(metric_label(metric), *axes, [plot.Series("", "joined", "blue", points)], marks))
    if drawing is None:
        return None
    ticks = [(drawn.x, _tick(point)) for drawn, point in zip(drawing.series[0].points, line, strict=False)]
    return replace(drawing, x_ticks=ticks[:: -math.ceil(len(ticks) / _MOST_TICKS)])


def _tick(point: TrendPoint) -> str:
    name = point.label or point.created[:10]
    return name if len(name) <= _LONGEST_TICK else name[: _LONGEST_TICK - 1] + "…"
