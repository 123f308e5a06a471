"""Figures over a history of records, and where they changed."""

from msgspec import Struct

from roofcal.results.frames import Tabular
from roofcal.results.schema.comparison import Difference


class TrendPoint(Struct, frozen=True, kw_only=True):
    """One record at one load or case. Points of one `series` are of the same benchmark. `values` is by metric."""

    record: str
    label: str | None
    created: str
    engine_version: str | None
    series: str
    valid: bool
    simulated: bool
    values: dict[str, float]


class TrendChange(Struct, frozen=True, kw_only=True):
    """A figure moved to a new level at `record`. `conditions` are those that differ from the record before it."""

    record: str
    label: str | None
    previous: str
    series: str
    metric: str
    before: float
    after: float
    ratio: float
    worse: bool
    conditions: list[Difference]


class Trend(Tabular, kw_only=True):
    """Points and changes are in order of time."""

    _ROWS = "points"

    points: list[TrendPoint]
    changes: list[TrendChange]

    def lines(self) -> dict[str, dict[str, list[TrendPoint]]]:
        """Group the points by series, and then by each metric that they have."""
        lines: dict[str, dict[str, list[TrendPoint]]] = {}
        for point in self.points:
            for metric in point.values:
                lines.setdefault(point.series, {}).setdefault(metric, []).append(point)
        return lines

    def changes_by_record(self) -> list[list[TrendChange]]:
        """Group the changes that came between the same two records, and so have the same conditions."""
        groups: dict[tuple[str, str], list[TrendChange]] = {}
        for change in self.changes:
            groups.setdefault((change.record, change.previous), []).append(change)
        return list(groups.values())
