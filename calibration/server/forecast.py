"""Predict a run by simulating its exact schedule, and compare the measured run with that."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from roofcal.calibration.gaps import take_gap
from roofcal.calibration.model.prefix_cache import ideal_hit_tokens, sharing
from roofcal.calibration.model.routing import route
from roofcal.calibration.model.simulation import Simulation, simulate, stated_hits
from roofcal.calibration.model.step import Chunk, Factors, step_timer
from roofcal.calibration.server.probe_times import mean_estimate
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.metrics.latencies import measured, request_latencies_s
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.schema.findings import Estimate, Gap
from roofcal.results.schema.requests import Samples, Schedule

METRICS = ("output_tok_s", "tpot_ms", "ttft_ms")
_DRAWS = 39  # the least and the greatest of 39 bound the middle 95%
_BLOCKS = 6


@dataclass(frozen=True)
class Simulator:
    """The inputs of a simulation. The last three add effects that a measured run may have shown."""

    deployment: Deployment
    factors: Factors
    late_tokens: bool = field(default=False, kw_only=True)  # see `simulate`
    cached_share: float | None = field(default=None, kw_only=True)  # as stated, in place of the schedule's own hits
    slowdown: float = 1.0  # of every step
    cached_tokens: NDArray[np.int32] | None = None
    delay_s: NDArray[np.float64] | None = None

    def run(self, schedule: Schedule) -> Simulation:
        modelled = step_timer(self.deployment, self.factors)

        def slowed(sequences: float, context: float, chunks: Sequence[Chunk]) -> float:
            return self.slowdown * modelled(sequences, context, chunks)

        return simulate(
            self.deployment,
            self.factors,
            schedule,
            cached_tokens=stated_hits(schedule, self.cached_share)
            if self.cached_tokens is None
            else self.cached_tokens,
            delay_s=self.delay_s,
            late_tokens=self.late_tokens,
            timer=modelled if self.slowdown == 1 else slowed,
        )

    def with_settings(self, **settings: object) -> "Simulator":
        return replace(self, deployment=structs.replace(self.deployment, **settings))

    def hit_tokens(self, schedule: Schedule) -> NDArray[np.int32]:
        """Each request's cache hits if nothing is evicted."""
        if (stated := stated_hits(schedule, self.cached_share)) is not None:
            return stated
        shared, warm = sharing(schedule)
        shared = route(schedule, shared, self.deployment.routing, self.deployment.replicas)[1]
        return np.array(ideal_hit_tokens(schedule, shared, warm), np.int32)

    def run_queued(self, schedule: Schedule, count: int, staggered: int = 0) -> Simulation:
        """Queue so many of these requests at once, each with the hits that it would have had in its turn.

        The first `staggered` are cut to evenly spread shares of their replies, so that they end one by one.
        """
        columns = (schedule.prompt_tokens, schedule.output_tokens, self.hit_tokens(schedule))
        prompts, outputs, hits = (np.resize(column, count) for column in columns)
        outputs[:staggered] = np.ceil(outputs[:staggered] * np.linspace(0, 1, staggered + 1)[1:])
        common = 0.0 if schedule.sessions else schedule.shared_prefix
        queued = Schedule(np.zeros(count), prompts, outputs, shared_prefix=common, prefix_tokens=schedule.prefix_tokens)
        # A front end that is slower on long prompts would sort this queue by length.
        factors = structs.replace(self.factors, prompt_token_overhead_s=0.0)
        return replace(self, factors=factors, cached_tokens=hits).run(queued)


@dataclass(frozen=True)
class Forecast:
    simulation: Simulation
    metrics: dict[str, Estimate]


def metrics_of(samples: Samples, warmup_s: float = 0.0) -> dict[str, float]:
    """Compute mean latencies, and throughput from the first request to the last token.

    Two runs of one schedule share their ramp and drain, but might not share a steady window.
    """
    rows = samples.requests[measured(samples.requests, warmup_s)]
    if not len(rows):
        return {}
    latencies = request_latencies_s(rows)
    found = {"output_tok_s": float(rows["output_tokens"].sum() / (rows["last_s"].max() - rows["scheduled_s"].min()))}
    for name in ("tpot", "ttft"):
        if len(values := latencies[name][np.isfinite(latencies[name])]):
            found[f"{name}_ms"] = 1e3 * float(values.mean())
    return {name: value for name, value in found.items() if value > 0}


def forecast(
    simulator: Simulator, draws: Sequence[Factors], scatter: float, schedule: Schedule, warmup_s: float = 0.0
) -> Forecast:
    """Predict a run. Intervals cover the factors' uncertainty and `scatter`, a new timing's noise in log."""
    simulation = simulator.run(schedule)
    slowdowns = np.exp(np.random.default_rng(0).normal(0, scatter, _DRAWS)).tolist()
    others = [
        metrics_of(replace(simulator, factors=factors, slowdown=slowdown).run(schedule).samples, warmup_s)
        for factors, slowdown in zip(draws, slowdowns, strict=False)
    ]
    central = metrics_of(simulation.samples, warmup_s)
    return Forecast(simulation, {k: spanning(v, [other.get(k, v) for other in others]) for k, v in central.items()})


def measured_metrics(samples: Samples, predicted: Samples, warmup_s: float = 0.0) -> dict[str, Estimate]:
    """Estimate a run's metrics. Noise is taken from each request's difference from its simulated twin.

    Neighbours share a queue, so the differences are averaged over blocks before they are taken as independent.
    """
    rows = samples.requests[measured(samples.requests, warmup_s)]
    twins = predicted.requests[rows["index"]]
    ours, theirs = request_latencies_s(rows), request_latencies_s(twins)
    estimates = {}
    for metric, value in metrics_of(samples, warmup_s).items():
        name = "e2e" if metric == "output_tok_s" else metric.removesuffix("_ms")
        differences = (ours[name] - theirs[name])[np.isfinite(ours[name] - theirs[name])]
        blocks = np.array_split(differences, min(_BLOCKS, len(differences))) if len(differences) else [np.zeros(1)]
        noise = mean_estimate(np.array([block.mean() for block in blocks]))
        span_s = rows["last_s"].max() - rows["scheduled_s"].min()
        half = (noise.high - noise.value) * float(value / span_s if metric == "output_tok_s" else 1e3)
        estimates[metric] = Estimate(value, max(value - half, 0.0), value + half)
    return estimates


def take_gaps(case: str, predicted: Forecast, samples: Samples, threshold: float, warmup_s: float = 0.0) -> list[Gap]:
    found = measured_metrics(samples, predicted.simulation.samples, warmup_s)
    return [
        take_gap("engine", case, name, predicted=predicted.metrics[name], measured=found[name], threshold=threshold)
        for name in METRICS
        if name in found and name in predicted.metrics
    ]


def capacity_req_s(simulator: Simulator, schedule: Schedule) -> float:
    """Predict req/s under a queue that never empties, between its ramp-up and its drain.

    Equal requests that start together prefill in waves. Real arrivals are staggered, and their prefill rides along
    with memory-bound decode steps, which serves more.
    """
    count = 200 * simulator.deployment.decoders
    while True:
        batch = simulator.run_queued(schedule, count).peak_batch * simulator.deployment.decoders
        if count >= min(6 * batch, 20_000):
            batch = max(1, min(batch, count // 3))
            ends_s = np.sort(simulator.run_queued(schedule, count, batch).samples.requests["last_s"])
            steady_s = float(ends_s[-batch - 1] - ends_s[batch - 1])
            return (count - 2 * batch) / steady_s if steady_s else count / float(ends_s[-1])
        count *= 3
