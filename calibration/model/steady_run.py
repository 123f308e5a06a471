"""Simulate one steady load. `predict` does so for short replies, where the closed form is not sound.

A short reply's TPOT turns on whether its few steps happen to meet a prefill, which no mean batch can tell.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.model.closed_form import Prediction
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import Factors
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.results.schema.requests import Schedule

# Queueing is slower to average out than a closed loop's rounds.
_OPEN_REQUESTS, _CLOSED_REQUESTS = 4000, 600


class Means(NamedTuple):
    ttft_s: float
    tpot_s: float
    req_s: float


def simulated_means(
    deployment: Deployment, factors: Factors, load: Workload, count: int, margin: int, seed: int = 0
) -> Means:
    """The means of one replica's share of `count` requests, less `margin` at the start and at the end.

    A closed loop's replies vary in length, so that its clients drift apart.
    """
    rng, output, replicas = np.random.default_rng([count, seed]), round(load.output_tokens), deployment.replicas
    if load.rate:
        gaps = rng.gamma(replicas, 1, count) if load.arrivals == "poisson" else np.ones(count)
        arrival_s, outputs = np.cumsum(gaps / gaps.mean() * replicas / load.rate), np.full(count, output)
    else:
        arrival_s, outputs = np.zeros(count), rng.integers(output - output // 2, output + output // 2 + 1, count)
    prompts, clients = np.full(count, load.prompt_tokens, np.int32), round((load.concurrency or 0) / replicas)
    schedule = Schedule(
        arrival_s, prompts, outputs.astype(np.int32), clients or None, prefix_tokens=int(load.prefix_tokens)
    )
    cached = np.full(count, load.cached_tokens, np.int32) if load.cached_share else None
    simulation = simulate(replace(deployment, replicas=1), factors, schedule, cached_tokens=cached)
    rows = simulation.samples.requests[margin:-margin]
    return Means(
        float((rows["first_s"] - rows["scheduled_s"]).mean()),
        float((rows["last_s"] - rows["first_s"]).sum() / (rows["output_tokens"] - 1).sum()),
        float(replicas * len(rows) / np.ptp(rows["scheduled_s"])),
    )


def with_simulated_tpot(point: Prediction, deployment: Deployment, factors: Factors, load: Workload) -> Prediction:
    """Correct a point of the closed form. Its throughput stands, and so does a rate's TTFT, which stays monotone."""
    margin = math.ceil(2 * point.concurrency / deployment.replicas) + 30
    count = max(_OPEN_REQUESTS if load.rate else _CLOSED_REQUESTS, margin) + 2 * margin
    simulated, gaps = simulated_means(deployment, factors, load, count, margin), load.output_tokens - 1
    if load.rate:
        in_flight = point.req_s * (point.ttft_s + gaps * simulated.tpot_s)
        return replace(point, tpot_s=simulated.tpot_s, concurrency=in_flight)
    # Throughput fixes a client's time for each request, and the simulation splits it at the first token.
    scale = (point.ttft_s + gaps * point.tpot_s) / (simulated.ttft_s + gaps * simulated.tpot_s)
    return replace(point, ttft_s=scale * simulated.ttft_s, tpot_s=scale * simulated.tpot_s)
