"""The ratio of a figure, candidate over baseline, and its uncertainty. All of it is worked out on logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from roofcal.results.compare.measures import Measure, Values, is_backlogged
from roofcal.results.compare.names import RUN_FIGURES
from roofcal.results.compare.tails import heavier_tail_chance, lag_correlation, percentile_error

_ENOUGH_RUNS = 4  # of baseline and candidate together, to take the noise from their scatter
_DRIFT_DEVIATIONS = 1.64
_LEAST_DRIFT = 0.005  # a few repeats may agree by luck
_MOST_CORRELATION = 0.8
_MOST_LENGTH_NOISE = 0.2  # mean lengths that differ by more were asked for, and not drawn by chance


@dataclass(frozen=True)
class Ratio:
    """One figure of the candidate over that of the baseline."""

    old: Measure  # the baseline's last repeat
    new: Measure  # and the candidate's
    repeats: tuple[int, int]
    baseline: float
    candidate: float
    error: float | None  # the standard error of the ratio's log
    freedom: float = math.inf  # the error's degrees of freedom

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

    def is_significant(self, miss: float, margin: float) -> bool:
        """Say whether the change is beyond noise. A percentile's also is if its whole tail moved by over `margin`."""
        if (interval := self.interval(miss)) is None:
            return False
        if not interval[0] <= 1 <= interval[1]:
            return True
        light, heavy = (self.old, self.new) if self.value > 1 else (self.new, self.old)
        if not (sum(self.repeats) < _ENOUGH_RUNS and light.histograms and heavy.histograms and light.percentile):
            return False
        with_drift = math.exp(math.hypot(math.log(margin), _DRIFT_DEVIATIONS * _run_to_run_noise(light, heavy)))
        return heavier_tail_chance(light.histograms, heavy.histograms, light.percentile, with_drift) <= miss / 2


def ratio(baseline: Sequence[Measure], candidate: Sequence[Measure]) -> Ratio | None:
    """Estimate a figure's ratio from one run of each, or from repeats. None if they share no case."""
    runs = [*baseline, *candidate]
    shared = [key for key in runs[0].parts if all(key in measure.parts for measure in runs)]
    if runs[0].parts and not shared:
        return None
    old, new = (np.array([_logs(measure, shared) for measure in side]) for side in (baseline, candidate))
    means = math.exp(old.mean()), math.exp(new.mean())
    with_error = partial(Ratio, baseline[-1], candidate[-1], (len(old), len(new)), *means)
    if len(runs) >= _ENOUGH_RUNS:
        return with_error(*_between_runs(old.mean(axis=1), new.mean(axis=1)))
    within = _across_cases(new.mean(axis=0) - old.mean(axis=0)) if shared else _within_runs(baseline[-1], candidate[-1])
    if within is None or any(measure.disturbed for measure in runs):
        return with_error(None)
    error, freedom = within
    total = math.hypot(error, _run_to_run_noise(baseline[-1], candidate[-1]))
    # Welch and Satterthwaite's degrees of freedom, with the drift taken as known.
    return with_error(total, freedom * (total / max(error, 1e-9)) ** 4)


def _run_to_run_noise(old: Measure, new: Measure) -> float:
    """Estimate the noise that one run cannot show: drift, the seed and a busy host. Queues magnify the first two."""
    gain = max(old.queue_gain, new.queue_gain)
    rate = lengths = 0.0
    if old.offered and new.offered:
        rate, *both = (abs(math.log(b / a)) for a, b in zip(old.offered, new.offered, strict=True))
        lengths = min(max(both), _MOST_LENGTH_NOISE)
    uneven = [math.log(new.case_times_s[key] / s) for key, s in old.case_times_s.items() if key in new.case_times_s]
    host = float(np.std(uneven)) if uneven else 0.0
    # The throughput of a server that keeps up follows the rate that the seed happened to draw.
    echoes = old.metric in RUN_FIGURES and old.run is not None and not is_backlogged(old.run)
    rate *= gain - 1 + echoes
    return math.hypot(gain * math.hypot(old.drift, new.drift, lengths), rate, old.resolution, host)


def _logs(measure: Measure, shared: list[object]) -> Values:
    return np.log([measure.parts[key] for key in shared] or [measure.value])


def _between_runs(old: Values, new: Values) -> tuple[float, float]:
    """Estimate the noise from repeats. Baseline and candidate are pooled, so that one may be a single run."""
    freedom = len(old) + len(new) - 2
    variance = (old.var() * len(old) + new.var() * len(new)) / freedom
    return math.sqrt(max(variance, _LEAST_DRIFT**2) * (1 / len(old) + 1 / len(new))), freedom


def _across_cases(differences: Values) -> tuple[float, float]:
    if len(differences) < 2:
        return 0.0, math.inf
    return float(differences.std(ddof=1)) / math.sqrt(len(differences)), len(differences) - 1


def _within_runs(old: Measure, new: Measure) -> tuple[float, float] | None:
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
    # What correlation is left between neighbours widens the error.
    correlation = min(max(lag_correlation(differences), 0), _MOST_CORRELATION)
    return math.sqrt(differences.var(ddof=1) / count * (1 + correlation) / (1 - correlation)), count - 1
