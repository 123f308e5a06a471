"""Fit one series of a table: bounded least squares on log measurements, with a robust loss and priors.

A few rows cannot fix every factor, so two priors compete, and the one with more evidence wins. One is the built-in
factors, for an engine like the published ones. The other is wide, for any roofline at all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from roofcal.calibration.factors.builtin import Z_95, Builtins, effects_of
from roofcal.calibration.table.observations import Floats, Observation, RowModel, log_measured
from roofcal.calibration.table.parameters import FITTED_FACTORS, NAMES, PARAMETERS, WIDE_PRIORS, to_value
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Estimate

DRAWS = 80
# Published rows scatter about their series' fit as Student's t, with about these scales in TTFT, TPOT and throughput.
SCATTER = np.array([0.10, 0.025, 0.025])
FREEDOM = 3.0
# Rows that a fit has not seen have longer tails than that. So many scales hold 95% of the published ones.
_SCALES_95 = np.array([6.5, 5.0, 4.0])
# In judging a series' own scatter, the published one counts as this many rows.
_SCATTER_ROWS = 4
_BOUND_SIGMAS = 12.0
_NARROWING = 0.25  # of a prior's spread: rows that take off less have not determined the parameter

# Every decode step reads the same weights, so only the cache's slope shows the bandwidth. In NVIDIA's published
# kernel timings the two efficiencies are within 5% of each other. Twice that is allowed.
_TIE = 0.1
# The wide prior suits hardly any published series better.
_ANY_ROOFLINE_ODDS = 1 / 50


@dataclass(frozen=True)
class Belief:
    """A normal distribution over the coordinates of NAMES, and the scale of a measurement's scatter in each metric."""

    centre: Floats
    covariance: Floats
    scatter: Floats
    undetermined: tuple[str, ...] = NAMES  # those that are still about their prior


def table_effects(rows: Sequence[Observation]) -> dict[str, float]:
    """Weigh the rows' effects. Static batches have their own: the published ones ran on slower, older engines."""
    static = {"static": 1.0} if all(row.workload.load == "static" for row in rows) else {}
    each = [effects_of(row.deployment) for row in rows]
    # Layouts can differ from row to row, and each effect counts for the share of the rows that have it.
    names = dict.fromkeys(name for effects in each for name in effects)
    return {name: sum(effects.get(name, 0) for effects in each) / len(each) for name in names} | static


def builtin_belief(rows: Sequence[Observation], table: Builtins) -> Belief:
    centre = table.centre(table_effects(rows), rows[0].deployment.model)
    spread = np.array([table.spread[name] for name in NAMES])
    above = np.array([[table.correlations.get(one, {}).get(other, 0.0) for other in NAMES] for one in NAMES])
    covariance = (np.eye(len(NAMES)) + above + above.T) * np.outer(spread, spread)
    return Belief(np.array([centre[name] for name in NAMES]), covariance, SCATTER)


def independent_belief(priors: dict[str, tuple[float, float]]) -> Belief:
    """From each parameter's value and the spread of its coordinate."""
    centre = np.array([PARAMETERS[name].coordinate(priors[name][0]) for name in NAMES])
    return Belief(centre, np.diag([priors[name][1] ** 2 for name in NAMES]), SCATTER)


def _any_roofline() -> Belief:
    belief = independent_belief(WIDE_PRIORS)
    weights, cache = NAMES.index("bandwidth_efficiency"), NAMES.index("kv_efficiency")
    belief.covariance[weights, cache] = belief.covariance[cache, weights] = (
        belief.covariance[cache, cache] - _TIE**2 / 2
    )
    return belief


def robust_weights(errors: Floats, freedom: float = FREEDOM) -> Floats:
    """The weights under which least squares takes the step that Student's t would. Errors are in scales."""
    return (freedom + 1) / (freedom + errors**2)


class Problem:
    """The measured rows of one series."""

    def __init__(self, rows: Sequence[Observation]) -> None:
        self.model, measured = RowModel(rows), log_measured(rows)
        self.known = ~np.isnan(measured)
        self.metrics = np.nonzero(self.known)[1]
        self.measured, self.scales = measured[self.known], SCATTER[self.metrics]
        self._last: tuple[bytes, Floats] = (b"", measured)

    def _predicted(self, x: Floats) -> Floats:
        if self._last[0] != x.tobytes():
            self._last = (x.tobytes(), self.model.log_predicted(x))
        return self._last[1]

    def errors(self, x: Floats) -> Floats:
        """The log errors, in units of each metric's scatter."""
        errors: Floats = (self._predicted(x)[self.known] - self.measured) / self.scales
        return errors

    def slopes(self, x: Floats) -> Floats:
        slopes: Floats = self.model.slopes(x, self._predicted(x))[self.known] / self.scales[:, None]
        return slopes

    def solve(self, prior: Belief, start: Floats, freedom: float = FREEDOM, steps: int = 25) -> tuple[float, Floats]:
        """The likeliest point near `start`, and its negative log probability."""
        # In these units the prior is a unit normal about 1. About 0, the solver would begin with a step of no length.
        root = np.linalg.cholesky(prior.covariance)
        count = len(self.measured)

        def point(units: Floats) -> Floats:
            return prior.centre + root @ (units - 1)

        def residuals(units: Floats) -> Floats:
            return np.concatenate([self.errors(point(units)), units - 1])

        def jacobian(units: Floats) -> Floats:
            return np.vstack([self.slopes(point(units)) @ root, np.eye(len(units))])

        def loss(squares: Floats) -> Floats:
            """Student's t for the rows and a normal for the prior: the value, the slope and no curvature."""
            values = np.stack([squares, np.ones_like(squares), np.zeros_like(squares)])
            values[0, :count] = (freedom + 1) * np.log1p(squares[:count] / freedom)
            values[1, :count] = (freedom + 1) / (freedom + squares[:count])
            return values

        guess = np.linalg.solve(root, start - prior.centre).clip(1 - _BOUND_SIGMAS, _BOUND_SIGMAS - 1)
        bounds = (1 - _BOUND_SIGMAS, 1 + _BOUND_SIGMAS)
        options: dict[str, Any] = {"loss": loss, "ftol": 2e-3, "max_nfev": steps}
        found = least_squares(residuals, guess + 1, jacobian, bounds=bounds, **options)
        return float(found.cost), point(found.x)

    def best(self, prior: Belief) -> tuple[float, Floats]:
        """A robust loss and a cache limit both make local minima, so the search starts from several points."""
        starts = [self.solve(prior, prior.centre, freedom=1000, steps=6)[1], prior.centre]
        queued = self.errors(prior.centre)[self.metrics == 0] * SCATTER[0] < -1
        if queued.any():  # a TTFT far above the prediction may be a wait for room in a smaller cache
            starts.append(prior.centre - math.log(2) * (np.array(NAMES) == "kv_room"))
        return min((self.solve(prior, start) for start in starts), key=lambda found: found[0])

    def information(self, x: Floats) -> tuple[Floats, Floats]:
        """The curvature and the gradient of the rows' negative log likelihood."""
        errors, slopes = self.errors(x), self.slopes(x)
        weighted = slopes.T * robust_weights(errors)
        return weighted @ slopes, weighted @ errors

    def posterior(self, prior: Belief) -> tuple[float, Belief]:
        """The log evidence for the prior, and what it becomes, both by Laplace's approximation."""
        cost, x = self.best(prior)
        covariance = np.linalg.inv(self.information(x)[0] + np.linalg.inv(prior.covariance))
        evidence = -cost + (np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(prior.covariance)[1]) / 2
        before, after = np.sqrt(np.diag(prior.covariance)), np.sqrt(np.diag(covariance))
        unchanged = (after > (1 - _NARROWING) * before) & (abs(x - prior.centre) < Z_95 * before)
        undetermined = tuple(compress(NAMES, unchanged))
        return float(evidence), Belief(x, covariance, self._scatter(x, covariance), undetermined)

    def _scatter(self, x: Floats, covariance: Floats) -> Floats:
        """Each metric's scale, from the errors and the freedom that the fit has left them."""
        errors, slopes = self.errors(x), self.slopes(x)
        weights = robust_weights(errors)
        spare = 1 - weights * np.einsum("ij,jk,ik->i", slopes, covariance, slopes)
        squares, rows = (np.bincount(self.metrics, terms, len(SCATTER)) for terms in (weights * errors**2, spare))
        scatter: Floats = SCATTER * np.sqrt((squares + _SCATTER_ROWS) / (rows + _SCATTER_ROWS))
        return scatter

    def draw(self, belief: Belief, seed: int) -> Floats:
        """Points of the posterior, one a row.

        Costs that the rows fix only as a sum lie on a curved ridge, which a normal draw leaves. Each draw is brought
        back to the predictions that the linear model gave it.
        """
        errors, slopes = self.errors(belief.centre), self.slopes(belief.centre)
        gain = belief.covariance @ slopes.T * robust_weights(errors)
        normal = np.random.default_rng(seed).standard_normal((DRAWS // 2, len(NAMES)))
        points = belief.centre + np.vstack([normal, -normal]) @ np.linalg.cholesky(belief.covariance).T
        for point in points:
            aim = errors + slopes @ (point - belief.centre)
            point -= np.clip(gain @ (self.errors(point) - aim), -0.5, 0.5)
        return points


def fit_series(measured: Sequence[Observation], prior: Belief) -> Belief:
    """Fit under both priors, and return the likelier posterior. At least one row must be `informative`."""
    problem = Problem(measured)
    evidence, usual = problem.posterior(prior)
    other_evidence, other = problem.posterior(_any_roofline())
    return other if other_evidence + math.log(_ANY_ROOFLINE_ODDS) > evidence else usual


def shows_cache(belief: Belief) -> bool:
    """Whether rows ran into the KV cache's limit, and so fixed its size within a tenth."""
    place = NAMES.index("kv_room")
    return bool(Z_95 * math.sqrt(belief.covariance[place, place]) < 0.1)


def engine_factors(belief: Belief, measured: Sequence[Observation], seed: int = 0) -> EngineFactors:
    """The factors with their 95% intervals, and draws that carry their correlations."""
    margins = Z_95 * np.sqrt(np.diag(belief.covariance))
    estimates = {
        name: Estimate(*(to_value(name, centre + side * margin) for side in (0, -1, 1)))
        for name, centre, margin in zip(FITTED_FACTORS, belief.centre.tolist(), margins.tolist(), strict=False)
    }
    points = Problem(measured).draw(belief, seed).T.tolist() if measured else []
    draws = {
        name: [float(f"{to_value(name, coordinate):.4g}") for coordinate in column]
        for name, column in zip(FITTED_FACTORS, points, strict=False)
    }
    return EngineFactors(**estimates, draws=draws)  # type: ignore[arg-type]


def predict_unfitted(rows: Sequence[Observation], table: Builtins) -> list[list[Estimate]]:
    """For each row and metric, the built-in factors' prediction, and the range of their error on left-out data."""
    model, centre = RowModel(rows), builtin_belief(rows, table).centre
    found = []
    for row, predictor, values in zip(rows, model.predictors(centre), np.exp(model.log_predicted(centre)), strict=True):
        ttft_s, tpot_s, tok_s = values.tolist()
        throughput = table.error.output_tok_s.about(tok_s)
        if row.workload.rate:
            capacity = predictor.predict(replace(row.workload, load="offline", rate=None)).output_tok_s
            throughput = table.error.at_rate(tok_s, row.workload.rate * row.workload.output_tokens, capacity)
        found.append([table.error.ttft.about(ttft_s), table.error.tpot.about(tpot_s), throughput])
    return found


def predict_rows(rows: Sequence[Observation], belief: Belief) -> list[list[Estimate]]:
    """For each row and metric, the prediction and the interval that holds 95% of new measurements."""
    model = RowModel(rows)
    centres = model.log_predicted(belief.centre)
    slopes = model.slopes(belief.centre, centres)
    variances = np.einsum("rmi,ij,rmj->rm", slopes, belief.covariance, slopes)
    margins = np.sqrt(Z_95**2 * variances + (_SCALES_95 * belief.scatter) ** 2).clip(max=10)
    values = np.exp(np.stack([centres, centres - margins, centres + margins], axis=-1))
    return [[Estimate(*metric) for metric in row] for row in values.tolist()]
