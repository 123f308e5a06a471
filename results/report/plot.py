"""From data to the coordinates of a chart, which the report's templates draw as SVG."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from roofcal.results.report.lettering import Box, Label, around, place, shortened, width_px

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 68, 16, 18, 42
MOST_POINTS = 400  # of a series, which bounds the size of a report

Style = Literal["dots", "line", "joined", "dashed", "level", "band", "ring"]
Colour = Literal["blue", "orange", "green", "purple", "red", "grey", "ink"]
# Those of a saved chart. A page takes its own from report.css, which follows the reader's dark mode.
COLOURS: dict[Colour, str] = {
    "blue": "#1f6fd1",
    "orange": "#d9730d",
    "green": "#12855a",
    "purple": "#8348c9",
    "red": "#cc2f3a",
    "grey": "#828d9b",
    "ink": "#18202b",
}

_LARGEST = 1e30
_LINE_PX = 17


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
    style: Style
    colour: Colour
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
    caption: str = ""  # what it is about, for when it is saved without its page


@dataclass(frozen=True)
class Drawing:
    """A chart in pixels."""

    chart: Chart
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]
    marks: list[tuple[float, str]]

    @property
    def axis_labels(self) -> list[Label]:
        """Place the texts of the ticks and the marks. One that has no room is left out."""
        below = HEIGHT - BOTTOM + 19
        choices = [[Label(LEFT - 7, round(y + 4, 1), text, "end")] for y, text in self.y_ticks]
        choices += [[Label(x, below, text, anchor) for anchor in ("middle", "end")] for x, text in self.x_ticks]
        choices += [[Label(x + 4, 12, text), Label(x - 4, 12, text, "end")] for x, text in self.marks if text]
        return place(choices, Box(16, 0, WIDTH, HEIGHT))

    @property
    def point_labels(self) -> list[Label]:
        """Place the points' labels clear of every dot, those of the last series first. A point keeps its tooltip."""
        dots = [p for one in self.series if one.style in ("dots", "joined", "ring") for p in one.points]
        choices = [around(p.x, p.y, p.label) for one in self.series[::-1] for p in one.points if p.label]
        taken = (Box(p.x - 3, p.y - 2, p.x + 3, p.y + 2) for p in dots)
        return place(choices, Box(LEFT, TOP, WIDTH, HEIGHT - BOTTOM), taken)


@dataclass(frozen=True)
class Sheet:
    """The layout of a saved chart: a title and a caption above `top`, then the chart, then its legend."""

    title: str
    caption: list[Label]
    top: int
    legend: list[tuple[Series, Label]]
    height: int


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
        shown = (p for p in one.points if (p.x > 0 or not x.log) and (p.y > 0 or not y.log))
        return replace(one, points=[replace(p, x=across(p.x), y=down(p.y)) for p in shown])

    return Drawing(
        chart,
        [(across(tick), tick_text(tick)) for tick in x.ticks],
        [(down(tick), tick_text(tick)) for tick in y.ticks],
        [placed(one) for one in series],
        [(across(at), text) for at, text in chart.marks if x.low <= at <= x.high],
    )


def sheet(drawing: Drawing) -> Sheet:
    lines = textwrap.wrap(drawing.chart.caption, 68, max_lines=3, placeholder="…")
    caption = [Label(0, 43 + _LINE_PX * row, shortened(line, WIDTH)) for row, line in enumerate(lines)]
    top = 36 + _LINE_PX * len(lines)
    legend, x, y = [], 0, top + HEIGHT + _LINE_PX
    for series in drawing.series:
        if name := shortened(series.name, WIDTH - 24):
            if x and x + 24 + width_px(name) > WIDTH:
                x, y = 0, y + _LINE_PX
            legend.append((series, Label(x + 24, y, name)))
            x += 30 + math.ceil(width_px(name))
    return Sheet(shortened(drawing.chart.title, WIDTH, 14), caption, top, legend, y + 14)


def points(pairs: Iterable[tuple[float, float]]) -> list[Point]:
    return [Point(x, y) for x, y in pairs]


def tick_text(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e5, "k")):
        if size <= value < 1e12:
            return f"{value / (1e3 if suffix == 'k' else size):.4g}{suffix}"
    return f"{value:,.5g}"


def _drawable(series: Series, chart: Chart) -> Series:
    def fits(value: float, axis: Axis) -> bool:
        return 1 / _LARGEST < value < _LARGEST or (value == 0 and axis.log is False)

    kept = [point for point in series.points if fits(point.x, chart.x) and fits(point.y, chart.y)]
    return replace(series, points=kept[:: math.ceil(len(kept) / MOST_POINTS) or 1])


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
