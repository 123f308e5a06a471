"""Which token budgets fit a watch, where the server does not report its own.

A small budget spreads each prompt over many steps, whose weight reads it then shares with the decodes. Taken for the
default, such a server would seem to have a far higher MFU and capacity than it has.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import Factors, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.watch.fit import Period, RoughFit, fit_roughly
from roofcal.calibration.watch.work import Timing, mean_prompts
from roofcal.results.schema.factors import EFFICIENCIES, EngineFactors
from roofcal.results.schema.findings import Estimate

_SMALLEST = 64
_MOST_TIMINGS = 80  # as there is a fit for each budget
# Chi-square above that of the best budget. The second is high, as a budget can also soak up the model's own errors.
_RIVAL, _RULED_OUT = 8.0, 25.0
_MARGIN, _LEAST_VOTES = 1.2, 3


@dataclass(frozen=True)
class Budgets:
    """The deployment with each plausible budget, and the factors that go with it. The first is the one taken."""

    fits: Sequence[tuple[Deployment, Factors]] = ()

    @property
    def matter(self) -> bool:
        """Whether the default is ruled out, or another budget would move an efficiency by over a tenth."""
        ranges = [[getattr(factors, name) for _, factors in self.fits] for name in EFFICIENCIES]
        return bool(self.fits) and (
            self.fits[0][0].max_step_tokens is not None or any(max(one) > 1.1 * min(one) for one in ranges)
        )

    def tokens(self) -> list[int]:
        return [limits(deployment).max_step_tokens for deployment, _ in self.fits]

    def covering(self, estimate: Estimate, figure: Callable[[Deployment, Factors], float]) -> Estimate:
        """Widen the interval of a figure to hold under any of them."""
        values = [figure(*fit) for fit in self.fits] or [1.0]
        return Estimate(estimate.value, estimate.low * min(values) / values[0], estimate.high * max(values) / values[0])


def plausible_budgets(
    deployment: Deployment,
    timings: Sequence[Timing],
    builtin: EngineFactors,
    changed: Period | None,
    bounds: tuple[float, float],
) -> Budgets:
    """Try the engine's default, and each half of it in turn. The default is taken unless it is ruled out.

    `bounds` are those that the counters set on the budget.
    """
    timings = timings[:: math.ceil(len(timings) / _MOST_TIMINGS)]
    tried: list[tuple[Deployment, RoughFit]] = []
    candidate, tokens = deployment, limits(deployment).max_step_tokens
    while not tried or tokens >= max(_SMALLEST, bounds[0]):
        caps = limits(candidate)
        fit = fit_roughly(candidate, [one.under(caps) for one in timings], builtin, changed)
        if tried and _stalls_too_long(candidate, fit.factors, timings):  # then so they do for any smaller budget
            break
        tried.append((candidate, fit))
        tokens //= 2
        candidate = replace(deployment, max_step_tokens=tokens)
    tried = [(one, fit) for one, fit in tried if not _stalls_too_short(one, fit.factors, timings)] or tried
    tried = [(one, fit) for one, fit in tried if limits(one).max_step_tokens <= bounds[1]] or tried
    best = min((fit for _, fit in tried), key=lambda fit: fit.misfit)
    kept = [(one, fit) for one, fit in tried if fit.worse_than(best) < _RULED_OUT]
    if kept[0][0] is deployment:
        kept[1:] = [(one, fit) for one, fit in kept[1:] if fit.worse_than(best) < _RIVAL]
    else:
        kept.sort(key=lambda pair: pair[1].misfit)
    return Budgets([(one, fit.factors) for one, fit in kept])


def _stalls_too_long(deployment: Deployment, factors: Factors, timings: Sequence[Timing]) -> bool:
    """Whether streams often paused for longer than a full step at the end of a long prompt takes."""
    timer, budget, votes = step_timer(deployment, factors), limits(deployment).max_step_tokens, []
    for one in filter(_shows_stalls, timings):
        step, prompts = one.step, mean_prompts(one.window)
        chunk = (2 * prompts.spread * (prompts.computed + prompts.cached), budget, True)
        votes.append(one.window.longest_itl_above_s > _MARGIN * timer(step.batch, step.batch * step.context, [chunk]))
    return sum(votes) >= max(_LEAST_VOTES, len(votes) / 10)


def _stalls_too_short(deployment: Deployment, factors: Factors, timings: Sequence[Timing]) -> bool:
    """Whether streams often never paused for as long as the first chunk of the mean prompt takes."""
    timer, budget, votes = step_timer(deployment, factors), limits(deployment).max_step_tokens, []
    for one in filter(_shows_stalls, timings):
        chunk = (0, min(budget, mean_prompts(one.window).computed), True)
        votes.append(one.window.longest_itl_below_s * _MARGIN < timer(0, 0, [chunk]))
    return sum(votes) >= max(_LEAST_VOTES, len(votes) / 10)


def _shows_stalls(timing: Timing) -> bool:
    """Whether its prompts met decoding streams, and nothing else paused those."""
    window = timing.window
    return bool(window.longest_itl_below_s and window.prompts) and not (window.idle_readings or window.preemptions)
