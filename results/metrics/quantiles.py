"""Exact percentiles of more values than memory holds, in two passes.

Non-negative float32 values sort as their bits do. The first pass counts the upper 16 bits, which tells in which
bucket a rank lies. The second counts the lower 16 bits in those buckets alone.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roofcal.results.schema.findings import Estimate, exact
from roofcal.results.schema.runs import Latency

Values = NDArray[Any]

USUAL_PERCENTILES = (50, 90, 99)


def _bits(values: Values) -> NDArray[np.uint32]:
    return np.abs(values, dtype=np.float32).view(np.uint32)


def _add(counts: NDArray[np.float64], keys: Values, weights: Values | None) -> None:
    found = np.bincount(keys, weights)
    counts[: len(found)] += found


class Distribution:
    """Give every value to `add`, then every value again to `refine`. A weight counts a value that many times."""

    def __init__(self, percentiles: Iterable[float]) -> None:
        self.count = 0
        self.total = 0.0
        self.max = 0.0
        self._percentiles = tuple(percentiles)
        self._upper = np.zeros(1 << 15)
        self._lower: dict[int, NDArray[np.float64]] = {}

    def add(self, values: Values, weights: Values | None = None) -> None:
        if not len(values):
            return
        self.count += len(values) if weights is None else int(weights.sum(dtype=np.int64))
        self.total += float((values if weights is None else values * weights).sum(dtype=np.float64))
        self.max = max(self.max, float(values.max()))
        _add(self._upper, _bits(values) >> 16, weights)

    def refine(self, values: Values, weights: Values | None = None) -> None:
        if not len(values):
            return
        if not self._lower:
            ranks = [rank for percentile in self._percentiles for rank in self._ranks(percentile)[:2]]
            self._lower = {self._bucket(rank)[0]: np.zeros(1 << 16) for rank in ranks}
        bits = _bits(values)
        upper = bits >> 16
        for bucket, counts in self._lower.items():
            inside = upper == bucket
            _add(counts, bits[inside] & 0xFFFF, None if weights is None else weights[inside])

    @property
    def mean(self) -> float:
        return self.total / self.count

    def percentile(self, percentile: float) -> float:
        """Interpolate linearly between the two nearest ranks, as numpy does by default."""
        below, above, part = self._ranks(percentile)
        low, high = self._value(below), self._value(above)
        return min(low + (high - low) * part, self.max)

    def latency(self) -> Latency | None:
        """Summarise values that are in seconds."""
        if not self.count:
            return None
        seconds = (self.mean, *map(self.percentile, USUAL_PERCENTILES), self.max)
        return Latency(*(round(value * 1e3, 6) for value in seconds))

    def _ranks(self, percentile: float) -> tuple[int, int, float]:
        position = (self.count - 1) * percentile / 100
        return math.floor(position), math.ceil(position), position % 1

    def _bucket(self, rank: int) -> tuple[int, float]:
        """Find the bucket that holds a rank, and the rank within it."""
        reached = np.cumsum(self._upper)
        bucket = int(np.searchsorted(reached, rank, side="right"))
        return bucket, rank - (reached[bucket] - self._upper[bucket])

    def _value(self, rank: int) -> float:
        bucket, within = self._bucket(rank)
        lower = int(np.searchsorted(np.cumsum(self._lower[bucket]), within, side="right"))
        return float(np.array(bucket << 16 | lower, np.uint32).view(np.float32))


def latency_of(values_s: Values) -> Latency | None:
    """Summarise values that fit in memory."""
    series = Distribution(USUAL_PERCENTILES)
    series.add(values_s)
    series.refine(values_s)
    return series.latency()


def spanning(value: float, draws: Sequence[float]) -> Estimate:
    """Return the value with the middle 95% of the draws as its interval, widened if need be to hold the value."""
    if not len(draws):
        return exact(value)
    low, high = np.quantile(draws, [0.025, 0.975], method="weibull")
    return Estimate(value, min(value, float(low)), max(value, float(high)))
