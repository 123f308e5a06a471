"""Fit the engine's factors to windows of traffic that nobody chose.

As in a calibration, the weights' efficiency is tied to the KV cache's, since every step reads the same weights.
The priors are as wide as the times that they hide in, so a narrow interval can only come from the traffic. Efficiencies
are fitted as their inverses: a step's time is nearly linear in those, and the intervals come from linear refits.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import least_squares, lsq_linear

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import Factors, central, step_timer
from roofcal.calibration.server.causes import DRIFT
from roofcal.calibration.server.fit import DRAWS, HELD_BY, tie_sigma, with_fitted
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.watch.windows import MetricsWindow
from roofcal.calibration.watch.work import Timing
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.schema.factors import DEFAULTS, EFFICIENCIES, ROOFLINE, EngineFactors
from roofcal.results.schema.findings import Estimate

LEAST_WINDOWS = 6

_WIDEST_RATIO = 1.6  # of the ends of an efficiency's interval, for it to count as measured
_NARROWING = 3  # an overhead counts as measured when the traffic makes it this much surer than its prior
_LEAST_STEP_SCATTER, _LEAST_TTFT_SCATTER = 0.015, 0.1
# A mixture's step is far from linear in its batch and its prompts, so its mean step errs in ways that repeat. Its
# windows together count as no more exact than this.
_EXPERTS_ERROR = 0.01
# Errors that no number of windows averages away: of taking a window's steps to be alike, and of counters that lag.
_MEAN_STEP_ERROR, _LAG_ERROR = 0.02, 0.06
_OUTLIER, _CHANGE_SIGMAS = 2.0, 5.0  # in standard errors
_SLOWDOWN = "slowdown"
# Only the KV cache's slope tells the weights' read from the per-step overhead, and only MFU prefill from the rest.
_RESTS_ON = {
    "kv_efficiency": ("bandwidth_efficiency", "layer_overhead_s"),
    "mfu": ("overlap", "prefill_step_overhead_s", "request_overhead_s", "prompt_token_overhead_s", "wait_steps"),
}

_Floats = NDArray[np.float64]


class Period(NamedTuple):
    """Part of a watch: of one source, or of all."""

    start_s: float
    end_s: float
    source: float | None = None

    def holds(self, window: MetricsWindow) -> bool:
        return self.start_s <= window.start_s < self.end_s and self.source in (None, window.source)


@dataclass(frozen=True)
class Fit:
    """The factors describe the server outside the `changed` period, in which steps were longer by `slowdown`."""

    factors: Factors
    draws: list[Factors]
    measured: tuple[str, ...]
    scatter: float  # of a window about the model, relative
    changed: Period | None
    slowdown: Estimate

    def estimate(self, figure: Callable[[Factors], float]) -> Estimate:
        return spanning(figure(self.factors), [figure(factors) for factors in self.draws])

    def where_narrow(self, interval: Callable[[str], Estimate]) -> "Fit":
        """Count an efficiency with a wide interval as not measured, and with it the factors that rest on it."""
        wide = [name for name in _RESTS_ON if not (one := interval(name)).high < _WIDEST_RATIO * one.low]
        lost = {name for efficiency in wide for name in (efficiency, *_RESTS_ON[efficiency])}
        return dataclasses.replace(self, measured=tuple(name for name in self.measured if name not in lost))


class RoughFit(NamedTuple):
    """A fit with no intervals, to choose between deployments."""

    factors: Factors
    misfit: float  # -2 log likelihood
    persistence: float

    def worse_than(self, best: "RoughFit") -> float:
        """By how much, in chi-square."""
        return (self.misfit - best.misfit) / best.persistence**2


class _Parameter(NamedTuple):
    centre: float
    width: float
    least: float = 0.0
    most: float = math.inf


class _Problem:
    """The least-squares problem. Each parameter is counted in the widths of its prior."""

    def __init__(
        self,
        deployment: Deployment,
        timings: Sequence[Timing],
        builtin: EngineFactors,
        changed: Period | None,
        pinned: Collection[str],
    ) -> None:
        self.deployment, self.timings, self.caps = deployment, timings, limits(deployment)
        self.light = [timing for timing in timings if timing.ttft_s]
        pinned = set(pinned) & {"kv_efficiency", "mfu"}  # the weights' efficiency follows the cache's by its tie
        held = {name: DEFAULTS[name] for name, efficiency in HELD_BY.items() if efficiency not in pinned}
        self.start = replace(central(builtin), **held)
        self.measured_s = np.array([one.step_s for one in timings] + [one.ttft_s for one in self.light])
        self.is_step = np.arange(len(self.measured_s)) < len(timings)
        self.in_change = self.rows_of(changed) if changed else np.zeros(len(self.measured_s))
        self.scatter = 0.05
        self.sigmas = np.where(self.is_step, self.scatter, 3 * _LEAST_TTFT_SCATTER)
        slowness = float(np.median((self.measured_s / self.times_s(ROOFLINE))[self.is_step]))
        priors = self._priors(slowness) | ({_SLOWDOWN: _Parameter(0.0, 3.0, -0.9)} if changed else {})
        for name in pinned:
            known = getattr(builtin, name)
            priors[name] = _Parameter(1 / known.value, (1 / known.low - 1 / known.high) / 3.92, 1.0)
        self.names = tuple(priors)
        centres, self.widths, least, most = np.array(list(priors.values())).T
        self.centres, self.bounds = centres / self.widths, (least / self.widths, most / self.widths)
        self.tie = np.zeros(len(priors))
        self.x = np.clip(self.centres, self.bounds[0] + 1e-3, self.bounds[1] - 1e-3)

    def _priors(self, slowness: float) -> dict[str, _Parameter]:
        start, step_s = self.start, min(timing.step_s for timing in self.timings)
        layers = self.deployment.model.layers
        priors = {name: _Parameter(slowness, 3 * slowness, slowness / 20) for name in EFFICIENCIES} | {
            "overlap": _Parameter(start.overlap, 0.5, 0.0, 1.0),
            "layer_overhead_s": _Parameter(min(start.layer_overhead_s, step_s / layers / 2), step_s / layers / 2),
            "sequence_overhead_s": _Parameter(start.sequence_overhead_s, step_s / 100),
            "layer_launch_s": _Parameter(start.layer_launch_s, start.layer_launch_s),
        }
        if self.deployment.model.experts:
            priors["routing_skew"] = _Parameter(start.routing_skew, 4.0)
        if not self.caps.mixed_steps:
            priors["prefill_step_overhead_s"] = _Parameter(0.0, step_s / 2)
        if self.light:
            ttft_s = float(self.measured_s[~self.is_step].min())
            priors |= {
                "request_overhead_s": _Parameter(min(start.request_overhead_s, ttft_s), ttft_s),
                "prompt_token_overhead_s": _Parameter(start.prompt_token_overhead_s, start.prompt_token_overhead_s),
                "wait_steps": _Parameter(start.wait_steps, 1.0),
            }
        return priors

    def rows_of(self, period: Period) -> _Floats:
        return np.array([period.holds(one.window) for one in (*self.timings, *self.light)], dtype=np.float64)

    def values(self, x: _Floats) -> dict[str, float]:
        return dict(zip(self.names, (x * self.widths).tolist(), strict=True))

    def factors(self, x: _Floats) -> Factors:
        values = {name: 1 / value if name in EFFICIENCIES else value for name, value in self.values(x).items()}
        values.pop(_SLOWDOWN, None)
        return with_fitted(self.start, values, self.deployment.tp)

    def times_s(self, factors: Factors) -> _Floats:
        timer = step_timer(self.deployment, factors)
        steps_s = [timing.step.time_s(timer, self.caps) for timing in self.timings]
        return np.array(steps_s + [timing.predicted_ttft_s(timer, factors, self.caps) for timing in self.light])

    def errors(self, x: _Floats) -> _Floats:
        slowed = 1 + self.values(x).get(_SLOWDOWN, 0.0) * self.in_change
        errors: _Floats = np.log(self.times_s(self.factors(x)) * slowed / self.measured_s)
        return errors

    def residuals(self, x: _Floats) -> _Floats:
        return np.concatenate([self.errors(x) / self.sigmas, x - self.centres, [self.tie @ x]])

    def solve(self) -> None:
        """Fit, and estimate the scatter, in turn."""
        weights, cache = (self.names.index(name) for name in ("bandwidth_efficiency", "kv_efficiency"))
        for _ in range(3):
            tie_width = tie_sigma(self.deployment) * self.x[weights] * self.widths[weights]
            self.tie[[weights, cache]] = self.widths[weights] / tie_width, -self.widths[cache] / tie_width
            found = least_squares(
                self.residuals, self.x, bounds=self.bounds, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-4, max_nfev=25
            )
            self.x = found.x
            self._estimate_noise()

    def _estimate_noise(self) -> None:
        timer, errors = step_timer(self.deployment, self.factors(self.x)), self.errors(self.x)
        steps = [one.noise(timer, self.caps) for one in self.timings]
        waits = [
            math.hypot(one.starts_per_s * (one.ttft_s or 0), one.busy_share * one.step_s / (one.ttft_s or 1) / 3)
            for one in self.light
        ]
        freedom = math.sqrt(len(steps) / max(len(steps) - 4, 1))
        least = _EXPERTS_ERROR * len(steps) ** 0.5 if self.deployment.model.experts else 0.0
        self.scatter = max(_LEAST_STEP_SCATTER, least, _scatter(errors[self.is_step] * freedom, np.array(steps)))
        ttft_scatter = max(_LEAST_TTFT_SCATTER, _scatter(errors[~self.is_step], np.array(waits)))
        self.sigmas = np.concatenate([np.hypot(steps, self.scatter), np.hypot(waits, ttft_scatter)])

    def linearised(self) -> tuple[_Floats, _Floats]:
        """The Jacobian and the residuals, with outliers given the weight that the fit gave them."""
        residuals, steps = self.residuals(self.x), np.where(self.x + 1e-3 < self.bounds[1], 1e-3, -1e-3)
        moved = [self.residuals(self.x + change) for change in np.diag(steps)]
        weights = np.ones(len(residuals))
        weights[: len(self.sigmas)] = (1 + (residuals[: len(self.sigmas)] / _OUTLIER) ** 2) ** -0.25
        return weights[:, None] * (np.array(moved).T - residuals[:, None]) / steps, weights * residuals

    def persistence(self, residuals: _Floats) -> float:
        """The factor by which intervals widen because a source's neighbouring windows err alike."""
        order = np.argsort([timing.window.source for timing in self.timings], kind="stable")
        own = residuals[order].clip(-3, 3)
        alike = min(max(float(own[1:] @ own[:-1]) / max(float(own @ own), len(own)), 0.0), 0.8)
        return math.sqrt((1 + alike) / (1 - alike))

    def draws(self) -> Iterator[_Floats]:
        """Refit with the windows and the priors disturbed."""
        jacobian, residuals = self.linearised()
        rng, rows = np.random.default_rng(0), len(self.sigmas)
        noise = np.concatenate([np.full(rows, self.persistence(residuals)), np.ones(len(residuals) - rows)])
        jacobian, residuals = jacobian / noise[:, None], residuals / noise
        room = (self.bounds[0] - self.x, self.bounds[1] - self.x)
        for _ in range(DRAWS):
            change = lsq_linear(jacobian, rng.normal(size=len(noise)) - residuals, room, method="bvls").x
            yield np.clip(self.x + change, *self.bounds)


def _scatter(errors: _Floats, known: _Floats) -> float:
    """The scatter that, on top of each error's known noise, makes the median error as large as a normal one."""
    trials = np.geomspace(0.003, 1.0, 60)
    fits = [s for s in trials if not len(errors) or np.median(abs(errors) / np.hypot(known, s)) <= 0.6745]
    return float(fits[0] if fits else trials[-1])


def _suspect_period(problem: _Problem) -> Period | None:
    """Find the period, or the source, whose errors the factors can least account for: a score test."""
    windows = [timing.window for timing in problem.timings]
    starts = sorted({window.start_s for window in windows})
    edges = [*starts[2 :: max(1, len(starts) // 40)], math.inf]
    periods = [Period(start, end) for at, start in enumerate(edges) for end in edges[at + 1 :]]
    if len(sources := {window.source for window in windows}) > 1:
        periods += [Period(start, math.inf, source) for source in sorted(sources) for start in (0.0, *edges[:-1:4])]
    jacobian, residuals = problem.linearised()
    basis = np.linalg.qr(jacobian)[0]
    weights = problem.is_step / problem.sigmas
    best, best_sigmas = None, _CHANGE_SIGMAS / 2
    for period in periods:
        column = np.zeros(len(residuals))
        column[: len(weights)] = problem.rows_of(period) * weights
        if 3 <= np.count_nonzero(column) <= len(windows) - 3:
            column -= basis @ (basis.T @ column)
            if (sigmas := abs(column @ residuals) / (np.linalg.norm(column) + 1e-9)) > best_sigmas:
                best, best_sigmas = period, sigmas
    return best


def _solved(problem: _Problem, changed: Period | None) -> Fit:
    """Draw the intervals of a solved problem, and judge which factors it measured."""
    points, rng = list(problem.draws()), np.random.default_rng(1)
    windows = [timing.window for timing in problem.timings]
    doubt = sum(window.context_doubt_s for window in windows) / (sum(window.context_s for window in windows) or 1)
    error, draws = _MEAN_STEP_ERROR if any(window.steps for window in windows) else _LAG_ERROR, []
    for factors in map(problem.factors, points):
        reads, flops = np.exp(rng.normal(0, [math.hypot(error, doubt / 2), error])).tolist()
        draws.append(replace(factors, kv_efficiency=factors.kv_efficiency * reads, mfu=factors.mfu * flops))
    best = problem.factors(problem.x)
    spreads = dict(zip(problem.names, np.std(points, axis=0).tolist(), strict=True))
    slowdowns = [problem.values(x).get(_SLOWDOWN, 0.0) for x in (problem.x, *points)]
    narrowed = [name for name, spread in spreads.items() if spread < 1 / _NARROWING or name in EFFICIENCIES]
    names = tuple(name for name in narrowed if name != _SLOWDOWN)
    fit = Fit(best, draws, names, problem.scatter, changed, spanning(slowdowns[0], slowdowns[1:]))
    return fit.where_narrow(lambda name: fit.estimate(attrgetter(name)))


def fit_windows(deployment: Deployment, timings: Sequence[Timing], builtin: EngineFactors) -> Fit:
    """Fit at least `LEAST_WINDOWS` windows, with a change of speed if they show one beyond doubt."""
    steady = _Problem(deployment, timings, builtin, None, ())
    steady.solve()
    if period := _suspect_period(steady):
        problem = _Problem(deployment, timings, builtin, period, ())
        problem.solve()
        fit = _solved(problem, period)
        size, error = abs(fit.slowdown.value), (fit.slowdown.high - fit.slowdown.low) / 3.92
        lag = float(np.mean([timing.lag_doubt for timing in timings if period.holds(timing.window)]))
        if size > max(DRIFT, _CHANGE_SIGMAS * error) + lag:
            return fit
    return _solved(steady, None)


def fit_roughly(
    deployment: Deployment, timings: Sequence[Timing], builtin: EngineFactors, changed: Period | None
) -> RoughFit:
    problem = _Problem(deployment, timings, builtin, changed, ())
    problem.solve()
    residuals = problem.residuals(problem.x)
    loss = 2 * _OUTLIER * (np.hypot(_OUTLIER, residuals) - _OUTLIER)  # the soft L1 of the fit
    misfit = float(loss.sum() + 2 * np.log(problem.sigmas).sum())
    return RoughFit(problem.factors(problem.x), misfit, problem.persistence(residuals))


def refit(
    fit: Fit, deployment: Deployment, timings: Sequence[Timing], builtin: EngineFactors, pinned: Collection[str] = ()
) -> Fit:
    """Fit again with the same period of change: to other windows, or with the built-in prior on `pinned` factors."""
    problem = _Problem(deployment, timings, builtin, fit.changed, pinned)
    problem.solve()
    return _solved(problem, fit.changed)
