"""Search a calibrated server's settings for those that raise its capacity, or its highest rate within an SLO."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
from msgspec import structs

from roofcal.calibration.decide.setting_changes import Change, changes
from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model import objectives
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.fit import bounds_mfu_only
from roofcal.calibration.server.forecast import Simulator, capacity_req_s
from roofcal.calibration.server.slo_trial import SloTrial
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.requests import Schedule

LEAST_GAIN = 0.1  # a smaller one is within the model's own error
_NEARLY = 1.05  # a value that is further from the present one must gain this much more
_MODEL_ERROR = 0.1  # of a gain in log, as the new setting was never timed
_ACCEPTANCE_RATES = (0.5, 0.85)  # of a draft that has not been tried
_DRAWS = 39
_SLO_REPEATS, _STUDENT_T = 4, 2.78


@dataclass(frozen=True)
class Gain:
    """A change, with the metric after it. `ratio` is None where the metric was 0 before."""

    change: Change
    after_req_s: float
    ratio: Estimate | None


@dataclass(frozen=True)
class Tuner:
    """Judges each change alone, on the requests of `sample`. `draws` carry the uncertainty of the factors."""

    simulator: Simulator
    draws: Sequence[Factors]
    sample: Schedule
    slo: Slo = ()

    @cached_property
    def present_req_s(self) -> float:
        return self.req_s(self.simulator.deployment)

    def req_s(self, deployment: Deployment) -> float:
        """Simulate the metric under these settings."""
        if self.slo:
            return self._slo_req_s(deployment, self.simulator.factors)
        return capacity_req_s(replace(self.simulator, deployment=deployment), self.sample)

    def with_typical_mfu(self) -> "Tuner | None":
        """Assume an MFU if no step was compute-bound, so that the fit only bounds it. Otherwise None.

        It is taken to fall as far short of the built-in one as the bandwidth efficiency does.
        """
        one, factors = self.simulator.deployment, self.simulator.factors
        if not bounds_mfu_only(spanning(factors.mfu, [draw.mfu for draw in self.draws])):
            return None
        builtin = builtin_estimates(one)
        shortfall = min(1.0, factors.bandwidth_efficiency / builtin.bandwidth_efficiency.value)
        typical = max(factors.mfu, shortfall * builtin.mfu.value)
        values = (
            np.random.default_rng(0).uniform(factors.mfu, max(typical, builtin.mfu.value), len(self.draws)).tolist()
        )
        drawn = [structs.replace(draw, mfu=mfu) for draw, mfu in zip(self.draws, values, strict=True)]
        return replace(
            self, simulator=replace(self.simulator, factors=structs.replace(factors, mfu=typical)), draws=drawn
        )

    def gains(self) -> list[Gain]:
        """Find the best value of each setting that is worth changing. Those with a caveat come last."""
        longest = int((self.sample.prompt_tokens + self.sample.output_tokens).max())
        settings = groupby(changes(self.simulator.deployment, longest), lambda change: change.field)
        judge = self._within_slo if self.slo else self._at_capacity
        found = [gain for _, values in settings if (gain := judge(list(values)))]
        sure = [gain for gain in found if not gain.ratio or gain.ratio.low > 1]
        return sorted(sure, key=lambda gain: (gain.change.caveat is not None, -gain.after_req_s))

    def _at_capacity(self, values: list[Change]) -> Gain | None:
        """The closed form picks the value and gives the interval. The simulation must agree, and gives the gain."""
        present, factors = self.simulator.deployment, self.simulator.factors
        rough = [self._rough_req_s(value.deployment, factors) for value in values]
        before, best = self._rough_req_s(present, factors), max(rough)
        enough = min(best, max(best / _NEARLY, best - (best - before) / 10))
        change, rough_req_s = next(pair for pair in zip(values, rough, strict=True) if pair[1] >= enough)
        rough_ratio = rough_req_s / before
        if rough_ratio < 1 + LEAST_GAIN / 2:
            return None
        after = self.req_s(change.deployment)
        if (ratio := after / self.present_req_s) < 1 + LEAST_GAIN:
            return None
        drawn = [
            self._rough_req_s(change.deployment, one) / self._rough_req_s(present, one) for one in self._draws(_DRAWS)
        ]
        spread = spanning(0.0, np.log(np.array(drawn) / rough_ratio).tolist())
        # The two models differ most where requests of one length move in waves, which real traffic may or may not do.
        apart = math.log(rough_ratio / ratio)
        down, up = math.hypot(spread.low, min(apart, 0)), math.hypot(spread.high, max(apart, 0))
        estimate, nearer = _with_interval(ratio, down, up), values[: values.index(change)]
        if estimate.low <= 1 and nearer:  # a smaller change rests less on what was never timed
            return self._at_capacity(nearer)
        return Gain(change, after, estimate)

    def _within_slo(self, values: list[Change]) -> Gain | None:
        """Percentiles need the simulation. A value that cannot beat the best so far takes one trial."""
        before = self.present_req_s
        best, after = None, 0.0
        for value in values:
            least = max((1 + LEAST_GAIN) * before, _NEARLY * after)
            if rate := self._slo_req_s(value.deployment, self.simulator.factors, least=least):
                best, after = value, rate
        if best is None or not before:
            return Gain(best, after, None) if best else None
        again = [
            self._slo_req_s(best.deployment, factors, seed, after / 4) / max(base, before / 4)
            for seed, (factors, base) in enumerate(self._slo_repeats, 1)
        ]
        errors = np.log(np.maximum(again, after / before / 4) / (after / before))
        half = _STUDENT_T * float(np.sqrt(np.mean(errors**2)))
        return Gain(best, after, _with_interval(after / before, half, half))

    @cached_property
    def _slo_repeats(self) -> list[tuple[Factors, float]]:
        """The present settings again, each time with other factors and other arrivals."""
        present, least = self.simulator.deployment, self.present_req_s / 4
        drawn = enumerate(self._draws(_SLO_REPEATS), 1)
        return [(factors, self._slo_req_s(present, factors, seed, least)) for seed, factors in drawn]

    def _draws(self, count: int) -> Iterator[Factors]:
        drawn = self.draws or [self.simulator.factors]
        for number, rate in enumerate(np.linspace(*_ACCEPTANCE_RATES, count).tolist()):
            factors = drawn[number % len(drawn)]
            yield factors if self.simulator.deployment.draft_method else structs.replace(factors, acceptance_rate=rate)

    def _slo_req_s(self, deployment: Deployment, factors: Factors, seed: int = 0, least: float = 0.0) -> float:
        trial = SloTrial(replace(self.simulator, deployment=deployment, factors=factors), self.sample, self.slo, seed)
        return trial.highest_req_s(self._rough_req_s(deployment, factors), least)

    @cached_property
    def _mean_request(self) -> Scenario:
        simulator, sample = self.simulator, self.sample
        prompt, output = float(sample.prompt_tokens.mean()), float(sample.output_tokens.mean())
        share = float(simulator.hit_tokens(sample).mean()) / prompt
        common = min(sample.prefix_tokens or sample.shared_prefix * prompt, prompt - 1)
        return Scenario(
            simulator.deployment, simulator.factors, prompt, output, cached_share=share, prefix_tokens=common
        )

    def _rough_req_s(self, deployment: Deployment, factors: Factors) -> float:
        scenario = replace(self._mean_request, deployment=deployment, factors=factors)
        return objectives.capacity_req_s(scenario) / self.simulator.slowdown


def _with_interval(ratio: float, down: float, up: float) -> Estimate:
    """Add the model's own error to an interval that reaches `down` and `up` from the ratio, in log."""
    return Estimate(ratio, ratio / math.exp(down), ratio * math.exp(up)).widened(_MODEL_ERROR * math.log(ratio))
