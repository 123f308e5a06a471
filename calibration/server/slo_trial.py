"""The highest Poisson rate at which one simulated replica meets an SLO."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from roofcal.calibration.model.bisection import largest
from roofcal.calibration.server.forecast import Simulator
from roofcal.results.metrics.slo import Slo, meets
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.requests import Schedule

_REPLY_TOKENS = 200  # longer replies make a trial of fewer requests
_PRECISION = 0.025
_LOWEST_SHARE = 0.005  # of capacity


@dataclass(frozen=True)
class SloTrial:
    """Sends the requests of `sample` at any rate. Rates are those of all replicas, which get an equal share."""

    simulator: Simulator
    sample: Schedule
    slo: Slo
    seed: int = 0
    requests: int = 800

    @cached_property
    def _replica(self) -> tuple[Simulator, Schedule]:
        """One replica, and its requests at one a second."""
        sample = self.sample
        count = max(200, int(self.requests * min(1, _REPLY_TOKENS / sample.output_tokens.mean())))
        columns = (sample.prompt_tokens, sample.output_tokens, self.simulator.hit_tokens(sample))
        prompts, outputs, hits = (np.resize(column, count) for column in columns)
        arrivals_s = np.random.default_rng(self.seed).exponential(1, count).cumsum()
        schedule = Schedule(arrivals_s, prompts, outputs, prefix_tokens=sample.prefix_tokens)
        return replace(self.simulator.with_settings(replicas=1), cached_tokens=hits), schedule

    def holds(self, req_s: float) -> bool:
        (simulator, schedule), rate = self._replica, req_s / self.simulator.deployment.replicas
        samples = simulator.run(replace(schedule, arrival_s=schedule.arrival_s / rate)).samples
        run = summarize(samples, rate=rate, concurrency=None, warmup_s=len(schedule) / rate / 10, slo=self.slo)
        return meets(run) and not run.saturated

    def highest_req_s(self, capacity_req_s: float, least_req_s: float = 0.0) -> float:
        """Search from `least_req_s` up to capacity. Returns 0 if no rate in that range meets the SLO."""
        least = max(least_req_s, _LOWEST_SHARE * capacity_req_s)
        if least > capacity_req_s or not self.holds(least):
            return 0.0
        return largest(lambda rate: rate == least or self.holds(rate), least, capacity_req_s, _PRECISION) or 0.0
