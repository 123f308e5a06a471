"""From a watch's windows to its findings: factors, held-out gaps, capacity, and the rate that meets an SLO."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress, groupby
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.gaps import take_gap
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import StepTimer, central, step_timer
from roofcal.calibration.server.fit import HELD_BY, with_intervals
from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.watch import observed
from roofcal.calibration.watch.capacity import saturation, slo_req_s
from roofcal.calibration.watch.fit import LEAST_WINDOWS, Fit, fit_windows, refit
from roofcal.calibration.watch.token_budget import Budgets, plausible_budgets
from roofcal.calibration.watch.windows import MetricsWindow, total, widened
from roofcal.calibration.watch.work import MeanStep, Timing, timing
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.factors import DEFAULTS, EFFICIENCIES, FACTORS, ROOFLINE, EngineFactors, features
from roofcal.results.schema.findings import Cause, Estimate, Gap
from roofcal.results.schema.watch import SpeedChange, WatchReport
from roofcal.results.text import clock

_MOST_TIMINGS, _NEWEST = 320, 60
_HELD_OUT = 4  # one window in so many
_CASES = 6
_MEAN_REQUEST_ERROR = 0.1  # at 95%, of capacity: real requests differ, come in bunches and are preempted
_SPECULATES = 1.05  # tokens that a request gains in a step
_WIDEST_CAPACITY, _WIDEST_STEP = 1.8, 1.25  # the ratio of an interval's ends, beyond which no figure is given
_REFERENCE_STEPS = {
    f"decode, batch {batch} at {context:,} tokens": MeanStep(batch, context, 0.0, [])
    for batch in (1, 4, 16, 64, 256)
    for context in (512, 2048, 8192)
} | {f"prefill, {tokens:,} tokens": MeanStep(0, 0, 1.0, [(0, tokens, True)]) for tokens in (1024, 4096)}


@dataclass
class Analysis:
    """Fills in a report that already holds the traffic."""

    deployment: Deployment
    windows: Sequence[MetricsWindow]
    report: WatchReport
    threshold: float
    slo: Slo = ()
    knows_token_budget: bool = True
    reports_speculation: bool = False
    gaps: list[Gap] = field(default_factory=list)
    budgets: Budgets = field(default_factory=Budgets)

    @cached_property
    def _whole(self) -> MetricsWindow:
        return total(self.windows)

    @property
    def has_unknown_draft(self) -> bool:
        """Whether the server speculates, by its word or by its tokens a step, in a way that is not modelled."""
        whole = self._whole
        speculates = self.reports_speculation or whole.decode_tokens > _SPECULATES * whole.decodes
        return speculates and not self.deployment.draft_method

    def run(self) -> None:
        self._caps = limits(self.deployment)
        builtin, timings = builtin_estimates(self.deployment), self._timings()
        # Counted by source, so that each has its share of held-out windows.
        places = np.argsort(np.argsort([one.window.source for one in timings], kind="stable"))
        is_unseen = places % _HELD_OUT == _HELD_OUT - 1
        fit = self._fit(timings, builtin) if (~is_unseen).sum() >= LEAST_WINDOWS else None
        deployment, timings = self.deployment, [one.under(self._caps) for one in timings]
        if timings:
            self.report.roofline_share, self.report.typical_share = (
                self._mean_s(timings, step_timer(deployment, factors)) / _measured_s(timings)
                for factors in (ROOFLINE, central(builtin))
            )
        if not fit:
            return
        unmeasured = [name for name in EFFICIENCIES if name not in fit.measured]
        self._factors(fit, refit(fit, deployment, timings, builtin, unmeasured) if unmeasured else fit)
        self._steps(fit, timings)
        seen, unseen = list(compress(timings, ~is_unseen)), list(compress(timings, is_unseen))
        self.gaps = list(self._gaps(refit(fit, deployment, seen, builtin), unseen))
        self._capacity(fit)

    def _fit(self, timings: Sequence[Timing], builtin: EngineFactors) -> Fit:
        """Fit the factors, and with them a token budget that is not known."""
        given, caps = self.deployment, self._caps
        fit = fit_windows(given, timings, builtin)
        if self.knows_token_budget or not (caps.chunked_prefill and caps.mixed_steps):
            return fit
        bounds = observed.token_budget_bounds(self.windows, self.report.replicas_per_source)
        self.budgets = plausible_budgets(given, timings, builtin, fit.changed, bounds)
        if (taken := self.budgets.fits[0][0]) is not given:
            self.deployment, self._caps = taken, limits(taken)
            fit = fit_windows(taken, [one.under(self._caps) for one in timings], builtin)
        return fit.where_narrow(partial(self._factor, fit))

    def _factor(self, fit: Fit, name: str) -> Estimate:
        estimate = fit.estimate(attrgetter(name))
        if name not in EFFICIENCIES:
            return estimate
        return self.budgets.covering(estimate, lambda _, factors: getattr(factors, name))

    def _timings(self) -> list[Timing]:
        """Choose a width for the windows, and keep an even sample of them with the newest."""
        whole = self._whole
        width_s = min(max(self.report.duration_s / 40, 4.0), 16.0)
        if not whole.steps and whole.prompts:  # such an engine counts a request's tokens only when it ends
            width_s = max(width_s, min(3 * (whole.itl_s + whole.ttft_s) / whole.prompts, 120.0))
        found = (timing(wide, self.report.replicas_per_source, self._caps) for wide in widened(self.windows, width_s))
        timings = [one for one in found if one]
        if len(timings) <= _MOST_TIMINGS:
            return timings
        older = np.random.default_rng(0).choice(len(timings) - _NEWEST, _MOST_TIMINGS - _NEWEST, replace=False)
        return [timings[at] for at in sorted(older)] + timings[-_NEWEST:]

    def _mean_s(self, timings: Sequence[Timing], timer: StepTimer) -> float:
        return _over_steps(timings, [one.step.time_s(timer, self._caps) for one in timings])

    def _factors(self, fit: Fit, filled: Fit) -> None:
        report, deployment = self.report, self.deployment
        report.measured = {name: self._factor(fit, name) for name in fit.measured}
        report.model = with_intervals(filled.factors, filled.draws)
        present = features(tp=deployment.tp, experts=deployment.model.experts, draft=deployment.draft_method)
        held = [name for name in HELD_BY if getattr(filled.factors, name) == DEFAULTS[name]]
        report.built_in = [
            name
            for name, factor in FACTORS.items()
            if name not in (*fit.measured, *held) and factor.applies(present) and factor.usual
        ]

    def _steps(self, fit: Fit, timings: Sequence[Timing]) -> None:
        report = self.report
        timers = [step_timer(self.deployment, factors) for factors in (fit.factors, *fit.draws)]

        def known_s(step: MeanStep) -> Estimate | None:
            best, *drawn = (timer(step.batch, step.batch * step.context, step.chunks) for timer in timers)
            return _if_narrow(spanning(best, drawn), _WIDEST_STEP)

        batch = _over_steps(timings, [one.step.batch for one in timings])
        context = _over_steps(timings, [one.step.batch * one.step.context for one in timings]) / batch
        report.step_s = known_s(MeanStep(batch, context, 0.0, []))
        largest = max(one.step.batch for one in timings)
        steps = {name: known_s(step) for name, step in _REFERENCE_STEPS.items() if step.batch <= 2 * largest}
        report.reference_steps_s = {name: one.scaled(1 / self._speed(fit)) for name, one in steps.items() if one}
        ends = np.array([one.at_s for one in report.timeline])
        nearest = groupby(timings, lambda one: int(abs(ends - (one.window.start_s + one.window.end_s) / 2).argmin()))
        for at, group in nearest:
            own = list(group)
            times = {"step_ms": 1e3 * _measured_s(own), "predicted_step_ms": 1e3 * self._mean_s(own, timers[0])}
            report.timeline[at] = replace(report.timeline[at], **times)
        if period := fit.changed:
            report.change = SpeedChange(
                slowdown=fit.slowdown,
                start_s=period.start_s,
                end_s=period.end_s if math.isfinite(period.end_s) else None,
                source=None if period.source is None else report.sources[int(period.source)],
            )

    def _gaps(self, fit: Fit, unseen: Sequence[Timing]) -> Iterator[Gap]:
        """Predict the held-out windows, a stretch of the watch at a time, as if the speed had never changed."""
        timer, *drawn = (step_timer(self.deployment, factors) for factors in (fit.factors, *fit.draws))
        cases: dict[tuple[int, bool], list[Timing]] = {}
        for one in unseen:
            stretch = int(_CASES * one.window.start_s / self.report.duration_s)
            cases.setdefault((stretch, bool(fit.changed and fit.changed.holds(one.window))), []).append(one)
        for (_, changed), own in cases.items():
            whole, measured_ms = total(one.window for one in own), 1e3 * _measured_s(own)
            predicted = spanning(1e3 * self._mean_s(own, timer), [1e3 * self._mean_s(own, other) for other in drawn])
            noise = math.hypot(*(math.hypot(fit.scatter, one.noise(timer, self._caps)) for one in own)) / len(own)
            change = self.report.change if changed else None
            case = f"{clock(whole.start_s)} to {clock(whole.end_s)}" + (
                f", {change.source}" if change and change.source else ""
            )
            measured = Estimate(measured_ms, measured_ms * math.exp(-2 * noise), measured_ms * math.exp(2 * noise))
            gap = take_gap("engine", case, "step_ms", predicted=predicted, measured=measured, threshold=self.threshold)
            yield replace(gap, causes=_causes(whole, change)) if gap.flagged else gap

    def _speed(self, fit: Fit) -> float:
        """The speed now, over that of the factors. They differ by a change that has lasted."""
        if not (fit.changed and math.isinf(fit.changed.end_s)):
            return 1.0
        share = 1.0 if fit.changed.source is None else 1 / len(self.report.sources)
        return 1 + share * (1 / (1 + fit.slowdown.value) - 1)

    def _capacity(self, fit: Fit) -> None:
        report, deployment, traffic = self.report, self.deployment, self.report.traffic
        whole = self._whole
        if not (whole.prompts and traffic.context_tokens):
            return
        room = observed.cache_room(self.windows, report.replicas_per_source)
        filled = partial(saturation, whole=whole, context=traffic.context_tokens, room=room)
        full = filled(deployment)
        speed = self._speed(fit)
        capacity = fit.estimate(lambda factors: speed * report.replicas * full.req_s(deployment, factors))
        capacity = self.budgets.covering(capacity, lambda one, factors: filled(one).req_s(one, factors))
        capacity = capacity.widened(_MEAN_REQUEST_ERROR)
        if not _if_narrow(capacity, _WIDEST_CAPACITY):
            return
        report.capacity_req_s, report.capacity_batch = capacity, full.step.batch
        arriving_req_s = traffic.req_s + observed.queued_req_s(self.windows, report.replicas_per_source)
        report.load_share = arriving_req_s * report.replicas / capacity.value
        if self.slo and not self.has_unknown_draft:
            accepted = whole.decode_tokens / whole.decodes if deployment.draft_method else None
            one = replace(deployment, replicas=1, acceptance_length=accepted)
            replica = Simulator(one, fit.factors, slowdown=1 / speed)
            report.slo_req_s = report.replicas * slo_req_s(replica, traffic, self.slo, capacity.value / report.replicas)


def _over_steps(timings: Sequence[Timing], values: Sequence[float]) -> float:
    """Average a figure of each window over all their steps."""
    return float(np.average(values, weights=[one.window.decodes / one.step.batch for one in timings]))


def _measured_s(timings: Sequence[Timing]) -> float:
    return _over_steps(timings, [one.step_s for one in timings])


def _if_narrow(estimate: Estimate, widest: float) -> Estimate | None:
    return estimate if estimate.high < widest * estimate.low else None


def _causes(whole: MetricsWindow, change: SpeedChange | None) -> list[Cause]:
    if change:
        return [Cause("drift", f"The same work took {change.slowdown.value:+.0%} in this part of the watch.")]
    if whole.preemptions:
        return [
            Cause("preemption", f"{whole.preemptions:,.0f} requests were preempted, and their work was done again.")
        ]
    return [
        Cause("unexplained", "The metrics show no cause. Look at the GPU's clocks and the host's CPU at that time.")
    ]
