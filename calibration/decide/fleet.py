"""A fleet of replicas of one layout: what it costs, and whether it carries a plan's traffic in simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model import objectives
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.simulation import simulate, stated_hits
from roofcal.calibration.model.step import Chunk, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.results.metrics.slo import Slo
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.requests import Samples
from roofcal.results.schema.runs import BoundResult, Run

# The work of simulating and summarising each, in roughly microseconds. Quiet steps are taken many at a time.
_REQUEST_WORK, _TIMED_STEP_WORK, _QUIET_STEP_WORK, _GAP_WORK = 20.0, 3.5, 0.25, 0.09
_POOLED, _INTERLEAVED = 1.2, 3.0  # times a timed step: of a decode worker, and of workers that wait for each other


class OutOfWork(Exception):
    """The simulation would exceed the search's budget. That counts work, not time, so that every machine agrees."""


@dataclass(frozen=True)
class Goal:
    traffic: Traffic
    slo: Slo
    max_load: float  # the largest share of a replica's capacity to plan on
    node_gpus: int = 1


@dataclass(frozen=True)
class Layout:
    """One replica, and the price of each of its GPUs."""

    replica: Scenario
    price: float

    @property
    def deployment(self) -> Deployment:
        return self.replica.deployment

    @property
    def kind(self) -> tuple[str, str, str]:
        return self.deployment.gpu.id, self.deployment.dtype, self.deployment.kv_dtype

    def covers(self, other: "Layout") -> bool:
        """Whether the other must be cheaper to be of use: both have one GPU and weights, and its cache is no wider."""
        return self.kind[:2] == other.kind[:2] and bytes_per_weight(self.kind[2]) >= bytes_per_weight(other.kind[2])

    def changed(self, **fields: Any) -> "Layout":
        return replace(self, replica=replace(self.replica, deployment=structs.replace(self.deployment, **fields)))

    def with_workers(self, prefill: int, decode: int) -> "Layout":
        return self.changed(prefill_workers=prefill, decode_workers=decode)


@dataclass(frozen=True)
class Fleet:
    """Copies of a layout, in blocks: the smallest rental that holds a replica, filled with as many as fit.

    With separate pools a block is one replica, and the workers of all share the nodes.
    """

    layout: Layout
    node_gpus: int
    blocks: int
    run: Run | None = None  # once it has been simulated

    @property
    def deployment(self) -> Deployment:
        return structs.replace(self.layout.deployment, replicas=self.replicas)

    @property
    def replicas(self) -> int:
        one = self.layout.deployment
        return self.blocks * (1 if one.prefill_workers else max(1, self.node_gpus // one.gpus))

    @property
    def gpus(self) -> int:
        one = self.layout.deployment
        if one.prefill_workers:
            return math.ceil(self.blocks * one.gpus / self.node_gpus) * self.node_gpus
        return self.blocks * math.ceil(one.gpus / self.node_gpus) * self.node_gpus

    @property
    def usd_per_hour(self) -> float:
        return round(self.gpus * self.layout.price, 9)

    @property
    def pool_sizes(self) -> tuple[int, ...]:
        """What scales with the traffic: a replica's prefill and decode workers or, in one pool, the blocks."""
        prefill, decode = self.layout.deployment.prefill_workers, self.layout.deployment.decode_workers
        return (prefill, decode) if prefill and decode else (self.blocks,)

    def sized(self, *sizes: int) -> "Fleet":
        """The fleet with so many blocks or, given two sizes, so many prefill and decode workers in each replica."""
        if len(sizes) == 2:
            return replace(self, layout=self.layout.with_workers(*sizes), run=None)
        return replace(self, blocks=sizes[0], run=None)

    def load(self, rate: float) -> float:
        """The share of its capacity in use, with the cache hits that its simulation had."""
        replica = self.layout.replica
        if self.run and replica.cached_share:
            replica = replace(replica, cached_share=self.run.cached_share or 0.0)
        return rate / self.replicas / objectives.capacity_req_s(replica)


class Trials:
    """Simulates sizes of one layout, each once. Raises OutOfWork when they would take more than `most_work` in all."""

    def __init__(self, goal: Goal, most_work: float) -> None:
        self.goal, self.spent, self._most_work = goal, 0.0, most_work
        self._runs: dict[tuple[int, ...], Run] = {}

    def run(self, fleet: Fleet) -> Run:
        size = fleet.blocks, *fleet.pool_sizes
        if size not in self._runs:
            self._runs[size], work = _simulate(fleet, self.goal, self._most_work - self.spent)
            self.spent += work
        return self._runs[size]

    def simulated(self, fleet: Fleet) -> Fleet:
        return replace(fleet, run=self.run(fleet))

    def missed(self, fleet: Fleet) -> list[BoundResult]:
        slo = self.run(fleet).slo
        return [bound for bound in slo.bounds if not bound.met] if slo else []

    def passes(self, fleet: Fleet) -> bool:
        def has_room(fleet: Fleet) -> bool:
            return round(fleet.load(self.goal.traffic.rate), 9) <= self.goal.max_load

        if not has_room(fleet) or self.run(fleet).saturated or self.missed(fleet):
            return False
        return has_room(self.simulated(fleet))  # which may have had fewer cache hits


def _simulate(fleet: Fleet, goal: Goal, most_work: float) -> tuple[Run, float]:
    """Simulate enough of the traffic to judge the fleet, and count the work that it took."""
    replica, replicas, traffic, slo = fleet.layout.replica, fleet.replicas, goal.traffic, goal.slo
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
    return run, work


def _without_gaps(samples: Samples) -> Samples:
    """Drop the gaps between tokens. Only ITL needs them, and summarising them takes longer than the simulation."""
    rows = samples.requests.copy()
    rows["gaps"] = 0
    return Samples(rows, np.empty(0, np.float32), np.empty(0, np.uint16))
