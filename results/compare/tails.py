"""The noise of a latency percentile.

Slow requests come in bursts, so they are not independent samples. A run is cut into consecutive stretches, each with
its own histogram, and only whole stretches are resampled. They are paired by position between the two runs.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.latencies import measured, request_latencies_s, token_gaps_s
from roofcal.results.schema.requests import Samples

Counts = NDArray[np.float64]  # a row for each stretch, and a column for each bin

_STRETCHES = (60, 30, 20, 15, 12, 10, 6, 5, 3, 2)  # each divides the first
_FEWEST_MERGED = 5
_LEAST_REQUESTS = 4  # in a stretch
_MOST_CORRELATION = 0.3  # between neighbouring stretches
_BIN = 0.01  # on a log scale, so a bin is 1% wide
_SHORTEST_S, _BINS = 1e-6, 2400
_BURST_SCATTER = 0.2  # assumed, of the log ratio of one burst that is run twice
_LEAST_BURST, _MOST_BURST_SHARE, _SHARED_BURST = 5, 0.2, 0.8  # samples; share of the stretches; share in common
_RESAMPLES, _SWAPS = 400, 4000
_WIDER = (1, 2, 4, 10, 30)  # times the percentile's own tail: for p99, the slowest 1%, 2%, 4%, 10% and 30%


@dataclass(frozen=True)
class Histograms:
    """One latency over a run. `counts` holds only the bins in use, from `first_bin` on."""

    counts: NDArray[np.float32]
    first_bin: int
    requests: int


def histograms(
    pieces: Iterable[Samples], indexes: NDArray[Any], warmup_s: float, latencies: Collection[str]
) -> dict[str, Histograms]:
    """Count these latencies by stretch. `indexes` are the measured requests' places in the schedule, in order."""
    size = _STRETCHES[0] * _BINS
    totals = {name: np.zeros(size) for name in latencies}
    for piece in pieces:
        rows = piece.requests
        kept = measured(rows, warmup_s)
        stretch = np.searchsorted(indexes, rows["index"]) * _STRETCHES[0] // len(indexes)
        by_request = request_latencies_s(rows)
        for name, total in totals.items():
            if name == "itl":
                owners, values = np.repeat(np.arange(len(rows)), rows["gaps"]), token_gaps_s(piece).astype(float)
            else:
                owners, values = np.arange(len(rows)), by_request[name]
            use = kept[owners] & np.isfinite(values)
            bins = (np.log(np.maximum(values[use] / _SHORTEST_S, 1)) / _BIN).astype(int).clip(max=_BINS - 1)
            weights = piece.gap_tokens[use] if name == "itl" else None
            total += np.bincount(stretch[owners[use]] * _BINS + bins, weights, size)
    found = {}
    for name, total in totals.items():
        counts = total.reshape(-1, _BINS)
        if len(used := np.flatnonzero(counts.any(axis=0))):
            found[name] = Histograms(counts[:, used[0] : used[-1] + 1].astype(np.float32), int(used[0]), len(indexes))
    return found


def percentile_error(old: Histograms, new: Histograms, percentile: float) -> tuple[float, float] | None:
    """Estimate the standard error of the log ratio of a percentile, and its degrees of freedom, by a bootstrap.

    The error is at least what two neighbouring stretches add, so that a stall in one run is never significant.
    A burst that both runs met at the same place is no such accident, and is given a fixed scatter instead.
    """
    if (sides := _paired(old, new)) is None:
        return None
    count = len(sides[0])
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    left_out = 1 - np.eye(count) - np.eye(count, k=1) * (count > 2)
    weights = np.vstack([np.ones(count), left_out, drawn])
    before, after = (_percentile_bins(weights @ side.cumsum(axis=1), percentile) for side in sides)
    whole, without, resampled = np.split((after - before) * _BIN, [1, count + 1])
    error = max(float(resampled.std()), float(np.abs(without - whole).max()))
    if error > _BURST_SCATTER and _is_inside(old, new, percentile) and _is_inside(new, old, percentile):
        return _BURST_SCATTER, math.inf
    return error, count - 1


def _is_inside(one: Histograms, other: Histograms, percentile: float) -> bool:
    """Say whether one run's slowest requests lie in the stretches that hold the other's, as when a burst repeats."""

    def beyond(side: Histograms, level: float) -> NDArray[np.float32]:
        cut = _percentile_bins(side.counts.sum(axis=0, keepdims=True).cumsum(axis=1, dtype=float), level)[0]
        counts: NDArray[np.float32] = side.counts[:, cut:].sum(axis=1)
        return counts

    slowest, slow = beyond(one, percentile), beyond(other, max(2 * percentile - 100, 0)) > 0
    is_burst = slowest.sum() >= _LEAST_BURST and slow.mean() <= _MOST_BURST_SHARE
    return bool(is_burst and slowest[slow].sum() >= _SHARED_BURST * slowest.sum())


def heavier_tail_chance(light: Histograms, heavy: Histograms, percentile: float, margin: float) -> float:
    """Test whether `heavy` has more slow requests than `light`, even after its latencies are divided by `margin`.

    A p99 of 1,000 requests rests on ten of them, so wider tails are counted too. The result is a one-sided p-value:
    how often swapping stretches between the runs gives as lopsided a count, in any of those tails.
    """
    if (sides := _paired(light, heavy, math.ceil(math.log(margin) / _BIN))) is None:
        return 1.0
    shares = [side.cumsum(axis=1) / np.maximum(side.sum(axis=1, keepdims=True), 1) for side in sides]
    pooled = (shares[0] + shares[1]).sum(axis=0, keepdims=True)
    levels = {min(percentile, max(100 - wider * (100 - percentile), 50)) for wider in _WIDER}
    cuts = [int(_percentile_bins(pooled, level)[0]) for level in levels]
    excess = (shares[0] - shares[1])[:, cuts]
    excess /= np.maximum(np.linalg.norm(excess, axis=0), 1e-12)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SWAPS, len(excess)))
    as_lopsided = (signs @ excess).max(axis=1) >= excess.sum(axis=0).max() - 1e-9
    return (int(as_lopsided.sum()) + 1) / (_SWAPS + 1)


def _percentile_bins(cumulative: Counts, percentile: float) -> NDArray[np.intp]:
    """Find the bin that holds the percentile, in each row of cumulative counts."""
    bins: NDArray[np.intp] = (cumulative < cumulative[:, -1:] * (percentile / 100)).sum(axis=1)
    return bins


def _paired(old: Histograms, new: Histograms, shift: int = 0) -> tuple[Counts, Counts] | None:
    """Put two runs on the same bins, with `new` moved down by `shift`. Merge stretches until they are independent."""
    starts = (old.first_bin, new.first_bin - shift)
    aligned = [
        np.pad(side.counts, ((0, 0), (at - min(starts), 0))) for side, at in zip((old, new), starts, strict=True)
    ]
    width = max(side.shape[1] for side in aligned)
    aligned = [np.pad(side, ((0, 0), (0, width - side.shape[1]))) for side in aligned]
    sides = None
    for count in (n for n in _STRETCHES if n * _LEAST_REQUESTS <= min(old.requests, new.requests)):
        before, after = (side.reshape(count, -1, width).sum(axis=1, dtype=float) for side in aligned)
        sides = before, after
        if count <= _FEWEST_MERGED or _correlation(before, after) <= _MOST_CORRELATION:
            break
    return sides


def _correlation(old: Counts, new: Counts) -> float:
    """Correlate each stretch's difference in mean log latency with the next one's."""
    before, after = (side @ np.arange(side.shape[1]) / np.maximum(side.sum(axis=1), 1) for side in (old, new))
    return lag_correlation(after - before)


def lag_correlation(values: NDArray[np.float64]) -> float:
    """Correlate each value with the next. The plain estimate runs low by about 1 / count, which is added."""
    centred = values - values.mean()
    return float(centred[1:] @ centred[:-1]) / (float(centred @ centred) or 1) + 1 / len(values)
