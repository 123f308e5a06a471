"""What the server could do with more of the traffic that was seen: its capacity, and the rate that meets an SLO."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.model.closed_form import batch_cap
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import Factors, step_timer
from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.server.slo_trial import SloTrial
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.watch.windows import MetricsWindow
from roofcal.calibration.watch.work import MeanStep, mean_prompts, mean_step
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.watch import ObservedTraffic

_REQUESTS = 2000


class Saturation(NamedTuple):
    """A replica whose queue never empties."""

    step: MeanStep
    starts: float  # requests for each decode step

    def req_s(self, deployment: Deployment, factors: Factors) -> float:
        return self.starts / self.step.time_s(step_timer(deployment, factors), limits(deployment))


def saturation(deployment: Deployment, whole: MetricsWindow, context: float, room: float | None) -> Saturation:
    """Fill the batch with the requests of `whole`. `room` is how many the KV cache holds, by its usage gauge."""
    caps, prompts = limits(deployment), mean_prompts(whole)
    decodes = max(1.0, whole.decodes / whole.replies)
    if room is None or caps.admission == "whole":  # the gauge does not show what is set aside
        room = min(room or math.inf, batch_cap(deployment, max(1.0, context - decodes / 2), decodes))
    batch = min(caps.max_batch, room)
    if caps.mixed_steps and caps.chunked_prefill:  # the token budget lets requests in no faster than this
        batch = min(batch, caps.max_step_tokens / (1 + prompts.computed / decodes))
    starts = max(batch, 1e-3) / decodes
    return Saturation(mean_step(max(1.0, batch), context, starts, prompts, caps), starts)


def traffic_sample(deployment: Deployment, traffic: ObservedTraffic) -> Schedule:
    """Draw requests like those seen: lognormal prompts of that mean and spread, and replies of the mean length."""
    output = max(1, round(traffic.output_tokens or 1))
    lengths = np.random.default_rng(0).lognormal(0, math.sqrt(math.log1p((traffic.prompt_cv or 0) ** 2)), _REQUESTS)
    longest = max(1, limits(deployment).kv_tokens - output)
    prompts = (lengths / lengths.mean() * (traffic.prompt_tokens or 1)).clip(1, longest).astype(np.int32)
    return Schedule(np.zeros(_REQUESTS), prompts, np.full(_REQUESTS, output, np.int32))


def slo_req_s(simulator: Simulator, traffic: ObservedTraffic, slo: Slo, capacity_req_s: float) -> float:
    """Find the highest Poisson rate at which one simulated replica meets the SLO."""
    deployment = replace(simulator.deployment, prefix_caching=True)  # the hits were seen, wherever they came from
    simulator = Simulator(deployment, simulator.factors, slowdown=simulator.slowdown, cached_share=traffic.cached_share)
    return SloTrial(simulator, traffic_sample(deployment, traffic), slo, requests=_REQUESTS).highest_req_s(
        capacity_req_s
    )
