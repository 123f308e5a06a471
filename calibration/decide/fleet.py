"""One fleet under the plan's traffic, in simulation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.simulation import simulate, stated_hits
from roofcal.calibration.model.step import Chunk, step_timer
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.results.metrics.slo import Slo
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.requests import Samples
from roofcal.results.schema.runs import BoundResult, Run

# What each costs to simulate and summarise, in roughly microseconds. Quiet steps are taken many at a time.
_REQUEST_WORK, _TIMED_STEP_WORK, _QUIET_STEP_WORK, _GAP_WORK = 20.0, 3.5, 0.25, 0.09
_POOLED, _INTERLEAVED = 1.2, 3.0  # times a timed step: of a decode worker, and of workers that wait for each other


class OutOfWork(Exception):
    """The trial would take more work than is left."""


@dataclass(frozen=True)
class FleetRun:
    run: Run
    work: float  # a search limits this rather than time, so that its answer is the same on every machine

    @property
    def saturated(self) -> bool:
        return any(warning.code == "saturated" for warning in self.run.warnings)

    @property
    def missed(self) -> list[BoundResult]:
        return [bound for bound in self.run.slo.bounds if not bound.met] if self.run.slo else []

    @property
    def passed(self) -> bool:
        return not self.saturated and not self.missed


def run_trial(replica: Scenario, replicas: int, traffic: Traffic, slo: Slo, most_work: float) -> FleetRun:
    in_flight = min(replica.at(rate=traffic.rate / replicas).concurrency, replica.max_concurrency)
    prefill_steps = traffic.mean_prompt / limits(prefill_pool(replica.deployment)).max_step_tokens
    excerpt = traffic.excerpt(replicas, in_flight, prefill_steps, replica.deployment.routing)
    deployment = structs.replace(replica.deployment, replicas=excerpt.replicas)
    timed = any(bound.metric == "itl" for bound in slo)
    tokens = float(excerpt.schedule.output_tokens.sum())
    batch, timed_step_work = max(1.0, in_flight / replica.deployment.decoders), _TIMED_STEP_WORK
    work = _REQUEST_WORK * len(excerpt.schedule) + tokens * (_QUIET_STEP_WORK / batch + _GAP_WORK * timed)
    if deployment.prefill_workers:  # only decode steps pass the timer
        work += (_REQUEST_WORK + _TIMED_STEP_WORK * max(1.0, prefill_steps)) * len(excerpt.schedule)
        timed_step_work *= _INTERLEAVED if traffic.requests.sessions else _POOLED
    step_s = step_timer(deployment, replica.factors)

    def counted(sequences: float, context_tokens: float, chunks: Sequence[Chunk]) -> float:
        nonlocal work
        work += timed_step_work
        if work > most_work:
            raise OutOfWork
        return step_s(sequences, context_tokens, chunks)

    samples = simulate(
        deployment,
        replica.factors,
        excerpt.schedule,
        cached_tokens=stated_hits(excerpt.schedule, traffic.cached_share),
        timer=counted,
        fleet=replicas,
        pause_share=excerpt.pause_share,
    ).samples
    run = summarize(
        samples if timed else _without_gaps(samples),
        rate=traffic.rate * excerpt.replicas / replicas,
        concurrency=None,
        warmup_s=excerpt.warmup_s,
        slo=slo,
    )
    return FleetRun(run, work)


def _without_gaps(samples: Samples) -> Samples:
    """Summarising the gap before every token takes longer than simulating them, and only ITL needs it."""
    rows = samples.requests.copy()
    rows["gaps"] = 0
    return Samples(rows, np.empty(0, np.float32), np.empty(0, np.uint16))
