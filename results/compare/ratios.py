"""The ratio of one figure between two sides, and its uncertainty. All of it is worked out on logarithms."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from roofcal.results.compare.measures import Measure, Values, is_backlogged
from roofcal.results.compare.names import RUN_FIGURES
from roofcal.results.compare.tails import heavier_tail_chance, percentile_error

_ENOUGH_RUNS = 4  # on both sides together, to take the noise from their scatter
_DRIFT_DEVIATIONS = 1.64
_LEAST_DRIFT = 0.005  # a few repeats may agree by luck
_MOST_CORRELATION = 0.8
_MOST_LUCK = 0.2  # lengths that differ by more were asked for


@dataclass(frozen=True)
class Ratio:
    """Candidate over baseline. `error` is the standard error of its log, with `freedom` degrees of freedom."""

    baseline: float
    candidate: float
    error: float | None
    freedom: float = math.inf

    @property
    def value(self) -> float:
        return self.candidate / self.baseline

    def interval(self, miss: float) -> tuple[float, float] | None:
        """Return the confidence interval that misses the true ratio with probability `miss`."""
        from scipy.special import stdtrit

        if self.error is None:
            return None
        reach = math.exp(min(float(stdtrit(min(self.freedom, 1e6), 1 - miss / 2)) * self.error, 20))
        return self.value / reach, self.value * reach


@dataclass(frozen=True)
class Compared:
    """A figure on both sides. `old` and `new` are the last of each side's repeats; the smaller side has `repeats`."""

    old: Measure
    new: Measure
    ratio: Ratio
    repeats: int
    is_single_pair: bool  # its noise was estimated from inside the runs

    def is_significant(self, miss: float, margin: float) -> bool:
        """Say whether the change is beyond noise. A percentile's also is if its whole tail moved by over `margin`."""
        if (interval := self.ratio.interval(miss)) is None:
            return False
        if not interval[0] <= 1 <= interval[1]:
            return True
        light, heavy = (self.old, self.new) if self.ratio.value > 1 else (self.new, self.old)
        if not (self.is_single_pair and light.histograms and heavy.histograms and light.percentile):
            return False
        with_drift = math.exp(math.hypot(math.log(margin), _DRIFT_DEVIATIONS * _unseen(light, heavy)))
        return heavier_tail_chance(light.histograms, heavy.histograms, light.percentile, with_drift) <= miss / 2


def compared(baseline: Sequence[Measure], candidate: Sequence[Measure]) -> Compared | None:
    found, sizes = ratio(baseline, candidate), (len(baseline), len(candidate))
    return Compared(baseline[-1], candidate[-1], found, min(sizes), sum(sizes) < _ENOUGH_RUNS) if found else None


def ratio(baseline: Sequence[Measure], candidate: Sequence[Measure]) -> Ratio | None:
    """Estimate a figure's ratio from one run or several repeats per side. None if they share no case."""
    everyone = [*baseline, *candidate]
    shared = [key for key in everyone[0].parts if all(key in measure.parts for measure in everyone)]
    if everyone[0].parts and not shared:
        return None
    old, new = (np.array([_logs(measure, shared) for measure in side]) for side in (baseline, candidate))
    values = math.exp(old.mean()), math.exp(new.mean())
    if len(everyone) >= _ENOUGH_RUNS:
        return Ratio(*values, *_between_runs(old.mean(axis=1), new.mean(axis=1)))
    within = _across_cases(new.mean(axis=0) - old.mean(axis=0)) if shared else _within(baseline[-1], candidate[-1])
    if within is None or any(measure.disturbed for measure in everyone):
        return Ratio(*values, None)
    error, freedom = within
    total = math.hypot(error, _unseen(baseline[-1], candidate[-1]))
    # Welch and Satterthwaite's degrees of freedom, with the drift taken as known.
    return Ratio(*values, total, freedom * (total / max(error, 1e-9)) ** 4)


def _unseen(old: Measure, new: Measure) -> float:
    """Estimate the noise that one run cannot show: drift, the seed and a busy host. Queues magnify the first two."""
    gain = max(old.gain, new.gain)
    rate = lengths = 0.0
    if old.offered and new.offered:
        rate, *both = (abs(math.log(b / a)) for a, b in zip(astuple(old.offered), astuple(new.offered), strict=True))
        lengths = min(max(both), _MOST_LUCK)
    uneven = [math.log(new.witnesses[key] / time) for key, time in old.witnesses.items() if key in new.witnesses]
    host = float(np.std(uneven)) if uneven else 0.0
    # The throughput of a server that keeps up follows the rate that the seed happened to draw.
    echoes = old.metric in RUN_FIGURES and old.run is not None and not is_backlogged(old.run)
    rate *= gain - 1 + echoes
    return math.hypot(gain * math.hypot(old.drift, new.drift, lengths), rate, old.resolution, host)


def _logs(measure: Measure, shared: list[object]) -> Values:
    return np.log([measure.parts[key] for key in shared] or [measure.value])


def _between_runs(old: Values, new: Values) -> tuple[float, float]:
    """Estimate the noise from repeats. The sides are pooled, so that one of them may be a single run."""
    freedom = len(old) + len(new) - 2
    variance = (old.var() * len(old) + new.var() * len(new)) / freedom
    return math.sqrt(max(variance, _LEAST_DRIFT**2) * (1 / len(old) + 1 / len(new))), freedom


def _across_cases(differences: Values) -> tuple[float, float]:
    if len(differences) < 2:
        return 0.0, math.inf
    return float(differences.std(ddof=1)) / math.sqrt(len(differences)), len(differences) - 1


def _within(old: Measure, new: Measure) -> tuple[float, float] | None:
    if old.histograms and new.histograms and old.percentile:
        return percentile_error(old.histograms, new.histograms, old.percentile)
    if old.series is not None and new.series is not None:
        return _batch_means(old.series, new.series, min(old.batches, new.batches, len(old.series), len(new.series)))
    if old.error is None or new.error is None:
        return None
    return math.hypot(old.error, new.error), (old.batches + new.batches - 2 if old.batches else math.inf)


def _batch_means(old: Values, new: Values, count: int) -> tuple[float, float]:
    """Estimate the noise by batch means: long stretches of requests are nearly independent.

    Stretches are paired by position. With one seed both runs met the same bursts, which then cancel.
    """
    shares = [np.array([part.mean() for part in np.array_split(side, count)]) / side.mean() for side in (old, new)]
    differences = shares[1] - shares[0]
    differences -= differences.mean()
    squares = float(differences @ differences)
    # What correlation is left between neighbours widens the error. The estimate runs low by about 1 / count.
    neighbours = float(differences[1:] @ differences[:-1]) / (squares or 1) + 1 / count
    correlation = min(max(neighbours, 0), _MOST_CORRELATION)
    return math.sqrt(squares / (count - 1) / count * (1 + correlation) / (1 - correlation)), count - 1
