"""Follow figures over many records, and find where each moved to a new level."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise

import numpy as np

from roofcal.results.compare.differences import differing
from roofcal.results.compare.measures import RUN_DRIFT, Key, Measure, Values, measures
from roofcal.results.compare.ratios import ratio
from roofcal.results.labels import condition_text, condition_value, lengths_label
from roofcal.results.schema.record import Record
from roofcal.results.schema.trend import Trend, TrendChange, TrendPoint
from roofcal.results.store.archive import Stored

FALSE_ALARMS = 0.01  # for each figure's whole history
LONG_HISTORY = 8  # records, from which the history itself shows the noise

_STEP_OVER_NOISE = 5  # times the median difference between neighbours

Row = tuple[Stored, dict[str, Measure]]


def trend(records: Sequence[Stored], metrics: Sequence[str], tolerance: float) -> Trend:
    """Chart `metrics`, or else the usual figures. Invalid and interrupted runs are shown, and mark no change."""
    by_id = {stored.record.id: stored for stored in records}

    @cache
    def with_noise(name: str) -> dict[Key, Measure]:
        return measures(by_id[name], metrics)

    points: list[TrendPoint] = []
    changes: list[TrendChange] = []
    for series, rows in _series(sorted(records, key=lambda stored: stored.record.created), metrics):
        points += [_point(series, stored.record, found) for stored, found in rows]
        for metric in dict.fromkeys(metric for _, found in rows for metric in found):
            line = [(s.record, found[metric]) for s, found in rows if metric in found and _is_valid(s.record, found)]
            changes += _changes(series, line, with_noise, tolerance)
    return Trend(
        points=sorted(points, key=lambda point: point.created),
        changes=sorted(changes, key=lambda change: by_id[change.record].record.created),
    )


def _is_valid(record: Record, found: dict[str, Measure]) -> bool:
    return record.status == "complete" and all(measure.valid for measure in found.values())


def _point(series: str, record: Record, found: dict[str, Measure]) -> TrendPoint:
    version = condition_value(record, "engine_version")
    return TrendPoint(
        record=record.id,
        label=record.label,
        created=record.created,
        engine_version=None if version is None else str(version),
        series=series,
        valid=_is_valid(record, found),
        simulated=record.simulated,
        values={metric: measure.value for metric, measure in found.items()},
    )


def _benchmark(row: Row) -> str:
    record = row[0].record
    words = (condition_value(record, "model"), condition_value(record, "gpu"), lengths_label(record))
    return ", ".join(str(word) for word in (*words, "simulated" * record.simulated) if word)


def _series(records: Sequence[Stored], metrics: Sequence[str]) -> Iterator[tuple[str, list[Row]]]:
    """Group the figures by load or case. Benchmarks that take turns in one archive become series of their own."""
    cases: dict[str, dict[str, Row]] = defaultdict(dict)
    for stored in records:
        is_search = stored.record.max_rate is not None  # whose trials are at other rates each time
        for (case, metric), measure in measures(stored, metrics, noise=False).items():
            if (metric in metrics or not metrics) and not (is_search and measure.run):
                cases[case].setdefault(stored.record.id, (stored, {}))[1][metric] = measure
    for case, by_record in cases.items():
        rows = list(by_record.values())
        turns = [name for name, _ in groupby(rows, _benchmark)]
        if len(turns) == len(set(turns)):
            yield case, rows
        else:
            for name in dict.fromkeys(turns):
                yield f"{case}, {name}", [row for row in rows if _benchmark(row) == name]


def _changes(
    series: str, line: list[tuple[Record, Measure]], with_noise: Callable[[str], dict[Key, Measure]], tolerance: float
) -> Iterator[TrendChange]:
    logs, least = np.log([measure.value for _, measure in line]), math.log1p(tolerance)

    def neighbours_differ(at: int) -> bool:
        key = line[at][1].case, line[at][1].metric
        pair = ratio(*([with_noise(record.id)[key]] for record, _ in line[at - 1 : at + 1]))
        return pair is not None and pair.is_significant(2 * FALSE_ALARMS / (len(line) - 1), 1 + tolerance)

    if len(line) >= LONG_HISTORY:
        starts = level_starts(logs)
    else:
        starts = [at for at in range(1, len(line)) if abs(logs[at] - logs[at - 1]) > least and neighbours_differ(at)]
    levels = [float(part.mean()) for part in np.split(logs, starts)] if starts else []
    for at, (before, after) in zip(starts, pairwise(levels), strict=True):
        (old, earlier), (new, measure) = line[at - 1], line[at]
        if abs(after - before) > least:
            yield TrendChange(
                record=new.id,
                label=new.label,
                previous=old.id,
                series=series,
                metric=measure.metric,
                before=math.exp(before),
                after=math.exp(after),
                ratio=math.exp(after - before),
                worse=(after < before) == measure.higher_is_better,
                conditions=differing(old, new, [(earlier.run, measure.run)] if earlier.run and measure.run else [], ()),
            )


def level_starts(logs: Values) -> list[int]:
    """Cut a history into flat levels by optimal partitioning, and return where each but the first starts.

    The noise is that between neighbours, without the steps. Each cut must explain more than chance would anywhere.
    """
    from scipy.special import stdtrit

    count, moves = len(logs), np.abs(np.diff(logs))
    calm = moves[moves <= _STEP_OVER_NOISE * max(float(np.median(moves)), RUN_DRIFT)]
    variance = max(float(np.mean(calm**2)) / 2, RUN_DRIFT**2)
    penalty = variance * float(stdtrit(len(calm), FALSE_ALARMS / count)) ** 2
    sums, squares = (np.append(0, np.cumsum((logs - logs[0]) ** power)) for power in (1, 2))
    best, start_of = np.zeros(count + 1), [0] * (count + 1)
    for end in range(1, count + 1):
        scatter = squares[end] - squares[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        start_of[end] = int(np.argmin(best[:end] + scatter))
        best[end] = best[start_of[end]] + scatter[start_of[end]] + penalty
    starts, end = [], count
    while end := start_of[end]:
        starts.append(end)
    return starts[::-1]


def conditions_text(change: TrendChange) -> str:
    """List the conditions that changed with a figure."""
    moves = (f"{d.key} {condition_text(d.baseline)} -> {condition_text(d.candidate)}" for d in change.conditions)
    return "; ".join(moves) or "no recorded condition changed"
