"""From data to the coordinates of a chart, which the report's templates draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 16, 12, 42
MOST_POINTS = 400  # of a series, which bounds the size of a report

_LARGEST = 1e30


@dataclass(frozen=True)
class Point:
    """`tip` shows on hover, and `label` stands beside the point."""

    x: float
    y: float
    tip: str = ""
    label: str = ""
    hollow: bool = False


@dataclass(frozen=True)
class Series:
    """A `level` is one y across the whole chart. A `guide` is clipped to what the other series span."""

    name: str
    style: Literal["dots", "line", "joined", "dashed", "level", "band"]
    colour: Literal["blue", "orange", "green", "purple", "red", "grey", "ink"]
    points: Sequence[Point]
    guide: bool = False


@dataclass(frozen=True)
class Axis:
    """With `log` None, the axis turns logarithmic when its values span a factor of 40."""

    title: str
    log: bool | None = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    marks: Sequence[tuple[float, str]] = ()  # vertical rules with a label


@dataclass(frozen=True)
class Drawing:
    """A chart in pixels."""

    chart: Chart
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]
    marks: list[tuple[float, str]] = field(default_factory=list)


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    log: bool
    ticks: list[float]

    def share(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return value / self.high


def draw(chart: Chart) -> Drawing | None:
    """Lay out a chart in pixels, or return None if it has nothing to show."""
    series = [kept for one in chart.series if (kept := _drawable(one, chart)).points]
    data = [point for one in series if not one.guide for point in one.points]
    xs = [point.x for one in series if not one.guide and one.style != "level" for point in one.points]
    if not xs:
        return None
    x, y = _scale(xs, chart.x.log), _scale([point.y for point in data], chart.y.log)

    def across(value: float) -> float:
        return round(LEFT + x.share(value) * (WIDTH - LEFT - RIGHT), 1)

    def down(value: float) -> float:
        return round(HEIGHT - BOTTOM - y.share(value) * (HEIGHT - TOP - BOTTOM), 1)

    def placed(one: Series) -> Series:
        if one.style == "level":
            level = down(one.points[0].y)
            return replace(one, points=[Point(LEFT, level), Point(WIDTH - RIGHT, level)])
        points = (p for p in one.points if (p.x > 0 or not x.log) and (p.y > 0 or not y.log))
        return replace(one, points=_without_crowding([replace(p, x=across(p.x), y=down(p.y)) for p in points]))

    return Drawing(
        chart,
        [(across(tick), tick_text(tick)) for tick in x.ticks],
        [(down(tick), tick_text(tick)) for tick in y.ticks],
        [placed(one) for one in series],
        [(across(at), text) for at, text in chart.marks if 0 <= at <= x.high],
    )


def tick_text(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e5, "k")):
        if size <= value < 1e12:
            return f"{value / (1e3 if suffix == 'k' else size):.4g}{suffix}"
    return f"{value:,.5g}"


def _drawable(series: Series, chart: Chart) -> Series:
    def fits(value: float, axis: Axis) -> bool:
        return 1 / _LARGEST < value < _LARGEST or (value == 0 and axis.log is False)

    points = [point for point in series.points if fits(point.x, chart.x) and fits(point.y, chart.y)]
    return replace(series, points=points[:: math.ceil(len(points) / MOST_POINTS) or 1])


def _scale(values: list[float], log: bool | None) -> _Scale:
    low, high = min(values), max(values)
    if log or (log is None and high > 40 * low):
        low, high = low / 1.35, high * 1.35
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        multiples = (1, 1.5, 2, 3, 5, 7) if high < 8 * low else (1, 2, 5) if high < 400 * low else (1,)
        ticks = [tick for power in decades for m in multiples if low <= (tick := m * 10.0**power) <= high]
        return _Scale(low, high, True, ticks[:: math.ceil(len(ticks) / 9) or 1])
    high = (high or 1) * 1.08
    unit = 10.0 ** math.floor(math.log10(high / 6))
    step = next(m * unit for m in (1, 2, 5, 10) if high / (m * unit) <= 6.5)
    return _Scale(0, high, False, [step * count for count in range(int(high / step) + 1)])


def _without_crowding(points: list[Point]) -> list[Point]:
    """Drop each label that would overprint an earlier one. Its point keeps its tooltip."""
    labelled: list[Point] = []
    for index, point in enumerate(points):
        if any(abs(point.x - other.x) < 7 * len(point.label) and abs(point.y - other.y) < 14 for other in labelled):
            points[index] = replace(point, label="")
        elif point.label:
            labelled.append(point)
    return points
