"""Fit a roofline with a fixed cost to kernel times.

    time = launch_s + input_s x inputs + smooth maximum of bytes / bytes_per_s and FLOPs / flops_per_s

The fit is on log time, so every case counts by its relative error, under a loss that one odd shape cannot drag.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roofcal.calibration.device.operations import FIXED_ROWS, operation
from roofcal.results.schema.device import Case
from roofcal.results.schema.findings import Estimate

Floats = NDArray[np.float64]

_TYPICAL_ERROR = 0.05  # of one case. Larger errors count linearly.
_ENOUGH_FREEDOM = 10  # cases beyond the parameters, to judge their scatter by

_LAUNCH, _BANDWIDTH, _RATE, _SHARPNESS, _INPUT, _BEND = range(6)
# Priors are log-normal. They settle what the cases leave open, such as the FLOP rate of decode attention.
_PRIOR_WIDTHS = np.array([1.0, 0.5, 0.5, 0.3, 1.5, 0.3])
_LOG_LOWEST = np.array([-8.0, -5.0, -5.0, -0.75, -8.0, -0.7])
_LOG_HIGHEST = np.array([3.0, 5.0, 5.0, 1.0, 2.0, 0.7])


@dataclass(frozen=True)
class Roofline:
    """The logarithms of the parameters, their covariance, and Student's t for 95%.

    The input term is folded into the fixed cost and the FLOP rate that are reported, at the shapes that were fitted.
    """

    logs: Floats
    covariance: Floats
    quantile: float
    fixed_inputs: float
    inputs_per_flop: float

    def times_s(self, cases: Sequence[Case]) -> Floats:
        return _times_s(self.logs, _work(cases))

    def total_s(self, cases: Sequence[Case], calls: Sequence[int]) -> Estimate:
        """So many calls of each case, with the interval that the parameters' own uncertainty gives."""
        work = _work(cases)
        return self._estimate(lambda values: np.dot(calls, _times_s(np.log(values), work)))

    @property
    def launch_s(self) -> Estimate:
        return self._estimate(lambda values: values[_LAUNCH] + self.fixed_inputs * values[_INPUT])

    @property
    def bytes_per_s(self) -> Estimate:
        return self._estimate(lambda values: values[_BANDWIDTH])

    @property
    def flops_per_s(self) -> Estimate:
        return self._estimate(lambda values: 1 / (1 / values[_RATE] + self.inputs_per_flop * values[_INPUT]))

    @property
    def sharpness(self) -> float:
        return math.exp(self.logs[_SHARPNESS])

    def _estimate(self, figure: Callable[[Floats], float]) -> Estimate:
        """Estimate a function of the parameters. Its interval comes from the delta method, on its logarithm."""
        value, steps = float(figure(np.exp(self.logs))), np.eye(len(self.logs)) * 1e-6
        slopes = np.array([math.log(figure(np.exp(self.logs + step)) / value) / 1e-6 for step in steps])
        half = self.quantile * math.sqrt(max(slopes @ self.covariance @ slopes, 0.0))
        return Estimate(value, value * math.exp(-half), value * math.exp(half))


def _work(cases: Sequence[Case]) -> Floats:
    return np.array([(case.traffic_bytes, case.flops, operation(case).inputs(case)) for case in cases], float).T


def _smooth_max(first: ArrayLike, second: ArrayLike, sharpness: float) -> Floats:
    result: Floats = (np.power(first, sharpness) + np.power(second, sharpness)) ** (1 / sharpness)
    return result


def _times_s(logs: Floats, work: Floats) -> Floats:
    launch_s, bytes_per_s, flops_per_s, sharpness, input_s, bend = np.exp(logs)
    traffic_bytes, flops, inputs = work
    busy_s = inputs * input_s + _smooth_max(traffic_bytes / bytes_per_s, flops / flops_per_s, sharpness)
    return _smooth_max(launch_s, busy_s, bend)


def fit_roofline(
    cases: Sequence[Case],
    times_s: Sequence[float],
    *,
    bytes_per_s: float = 0.0,
    flops_per_s: float = 0.0,
    most_bytes_per_s: float = math.inf,
) -> Roofline:
    """Fit cases of one operation. The priors centre on the best rates among them, or on the two given, if higher."""
    from scipy.optimize import least_squares
    from scipy.special import stdtrit

    work, times = _work(cases), np.asarray(times_s, float)
    bandwidth = max(bytes_per_s, (work[0] / times).max())
    rate = max(flops_per_s, (work[1] / times).max(), 1.0)
    kind = operation(cases[0])
    centre = np.log([times.min() / 3, bandwidth, rate, kind.sharpness, 2 / bandwidth, 1.0])
    free = np.array([True, True, work[1].any(), work[1].any(), work[2].any(), kind.bends])

    def complete(offsets: Floats) -> Floats:
        logs: Floats = centre.copy()
        logs[free] += offsets
        return logs

    def residuals(offsets: Floats, typical_error: float) -> Floats:
        errors = np.log(times / _times_s(complete(offsets), work)) / typical_error
        softened = errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2)))  # soft L1, which the priors must not share
        return np.concatenate([softened, offsets / _PRIOR_WIDTHS[free]])

    highest = _LOG_HIGHEST.copy()
    highest[_BANDWIDTH] = min(highest[_BANDWIDTH], math.log(max(most_bytes_per_s / bandwidth, 1.0)))
    bounds, freedom = (_LOG_LOWEST[free], highest[free]), len(times) - int(free.sum())
    found = least_squares(residuals, np.zeros(free.sum()), bounds=bounds, args=(_TYPICAL_ERROR,))
    if freedom >= _ENOUGH_FREEDOM:  # cases that agree better than is typical outweigh the priors by that much more
        spread = math.sqrt(np.sum(found.fun[: len(times)] ** 2) / freedom)
        found = least_squares(residuals, found.x, bounds=bounds, args=(_TYPICAL_ERROR * np.clip(spread, 0.1, 1),))
    covariance = np.zeros((len(centre), len(centre)))
    covariance[np.ix_(free, free)] = _covariance(np.asarray(found.jac), found.fun[: len(times)], freedom)
    return Roofline(
        logs=complete(found.x),
        covariance=covariance,
        quantile=float(stdtrit(max(freedom, 3), 0.975)),
        fixed_inputs=FIXED_ROWS * float(np.mean([case.k for case in cases])),
        inputs_per_flop=sum(case.batch * case.k for case in cases) / max(work[1].sum(), 1.0),
    )


def _covariance(jacobian: Floats, errors: Floats, freedom: int) -> NDArray[np.floating]:
    """Invert the information matrix. The cases' scatter scales their part of it, and the priors keep their widths."""
    scatter = max(float(np.sum(errors**2)) / freedom, 0.01) if freedom > 0 else 1.0
    of_cases, of_priors = np.split(jacobian, [len(errors)])
    return np.linalg.inv(of_cases.T @ of_cases / scatter + of_priors.T @ of_priors)


def median_estimate(samples: Sequence[float]) -> Estimate:
    """The median, between the order statistics that hold it 95% of the time whatever the distribution."""
    ordered, count = sorted(samples), len(samples)
    rank, below = 0, 1
    while (below := below + math.comb(count, rank + 1)) * 40 <= 2**count:
        rank += 1
    return Estimate(float(np.median(ordered)), ordered[rank], ordered[-1 - rank])
