"""The cheapest fleets that carry some traffic: screen every layout in closed form, then simulate the finalists."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from msgspec import structs

from roofcal.calibration.decide.fleet import FleetRun, OutOfWork, run_trial
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model import memory, objectives
from roofcal.calibration.model.bisection import fewest
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.step import step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.results.metrics.slo import Slo
from roofcal.results.text import figure

# From the furthest from passing to the closest.
Cause = Literal["precision", "tp", "memory", "latency", "cost", "untried"]

SLACK = 0.02  # a large fleet is sized to within this share
_LONELY_MARGIN = 4
_SCREEN_PRECISION = 0.02
_SCREEN_DOUBT = 1.2  # a replica may take this many times the rate that the closed form allows it

Kind = tuple[str, str, str]  # a GPU, and the precisions of the weights and the KV cache


@dataclass(frozen=True)
class SearchBudget:
    """In units of `FleetRun.work`: when to begin no more layouts for the lead or a lesser rank, and when to stop."""

    winner: float
    others: float
    most: float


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
    def kind(self) -> Kind:
        deployment = self.replica.deployment
        return deployment.gpu.id, deployment.dtype, deployment.kv_dtype

    def covers(self, other: "Layout") -> bool:
        """Whether it leaves the other no reason to cost as much: the same GPU and weights, and a KV cache as wide."""
        return self.kind[:2] == other.kind[:2] and bytes_per_weight(self.kind[2]) >= bytes_per_weight(other.kind[2])

    def changed(self, **fields: Any) -> "Layout":
        deployment = structs.replace(self.replica.deployment, **fields)
        return replace(self, replica=replace(self.replica, deployment=deployment))


@dataclass(frozen=True)
class Fleet:
    """Copies of a layout, in blocks: the smallest rental that holds a replica, filled with as many as fit.

    With separate pools a block is one replica, and the workers of all share the nodes.
    """

    layout: Layout
    node_gpus: int
    blocks: int
    trial: FleetRun | None = None

    @property
    def deployment(self) -> Deployment:
        return structs.replace(self.layout.replica.deployment, replicas=self.replicas)

    @property
    def replicas(self) -> int:
        one = self.layout.replica.deployment
        return self.blocks * (1 if one.prefill_workers else max(1, self.node_gpus // one.gpus))

    @property
    def gpus(self) -> int:
        one = self.layout.replica.deployment
        if one.prefill_workers:
            return math.ceil(self.blocks * one.gpus / self.node_gpus) * self.node_gpus
        return self.blocks * math.ceil(one.gpus / self.node_gpus) * self.node_gpus

    @property
    def usd_per_hour(self) -> float:
        return round(self.gpus * self.layout.price, 9)

    def sized(self, blocks: int) -> "Fleet":
        return replace(self, blocks=blocks, trial=None)

    def load(self, rate: float) -> float:
        """The share of its capacity in use, with the cache hits that its trial had."""
        replica = self.layout.replica
        if self.trial and replica.cached_share:
            replica = replace(replica, cached_share=self.trial.run.cached_share or 0.0)
        return rate / self.replicas / objectives.capacity_req_s(replica)


@dataclass(frozen=True)
class Rejection:
    layout: Layout
    cause: Cause
    reason: str
    usd_per_hour: float | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """The likely fleet, the fewest blocks that could do, and the fewest that it is worth hoping for."""

    fleet: Fleet
    least: int
    hoped: int

    @property
    def hoped_usd(self) -> float:
        return self.fleet.sized(self.hoped).usd_per_hour


@dataclass(frozen=True)
class Ranking:
    """The best fleet of each GPU and precision, ranked."""

    fleets: list[Fleet]
    rejections: list[Rejection]


Result = Fleet | Candidate | Rejection


class Trials:
    """Simulates sizes of one layout, each once. Raises OutOfWork when they would take more than `most_work` in all."""

    def __init__(self, goal: Goal, most_work: float) -> None:
        self.goal, self.spent, self._most_work = goal, 0.0, most_work
        self._runs: dict[tuple[int | None, ...], FleetRun] = {}

    def tried(self, fleet: Fleet) -> Fleet:
        replica, goal = fleet.layout.replica, self.goal
        size = fleet.blocks, replica.deployment.prefill_workers, replica.deployment.decode_workers
        if size not in self._runs:
            self._runs[size] = run_trial(replica, fleet.replicas, goal.traffic, goal.slo, self._most_work - self.spent)
            self.spent += self._runs[size].work
        return replace(fleet, trial=self._runs[size])

    def passes(self, fleet: Fleet) -> bool:
        def has_room(fleet: Fleet) -> bool:
            return round(fleet.load(self.goal.traffic.rate), 9) <= self.goal.max_load

        if not has_room(fleet):
            return False
        tried = self.tried(fleet)  # which may have had fewer cache hits
        return bool(tried.trial and tried.trial.passed) and has_room(tried)


Confirm = Callable[[Candidate, Trials, float], Result]


def search(
    screened: list[Candidate | Rejection],
    confirm: Confirm,
    goal: Goal,
    budget: SearchBudget,
    progress: Callable[[Fleet], None],
    to_beat_usd: float = math.inf,
) -> Ranking:
    """Simulate the candidates that could cost least, and less than `to_beat_usd`, for as long as the budget lasts."""
    rejections = [entry for entry in screened if isinstance(entry, Rejection)]
    pending = [entry for entry in screened if isinstance(entry, Candidate)]
    pending.sort(key=lambda it: _rank(it.fleet, goal))
    passed: list[Fleet] = []
    work = 0.0
    while turn := _next(pending, passed, work, budget, to_beat_usd):
        (finalist, rival_usd), trials = turn, Trials(goal, budget.most - work)
        progress(finalist.fleet)
        try:
            result = confirm(finalist, trials, rival_usd)
        except OutOfWork:
            break
        work += trials.spent
        place = pending.index(finalist)
        pending[place : place + 1] = [result] if isinstance(result, Candidate) else []
        passed += [result] if isinstance(result, Fleet) else []
        rejections += [result] if isinstance(result, Rejection) else []
    cheapest_usd = min(to_beat_usd, _cheapest_usd(passed))
    leaders, others = _leaders(sorted(passed, key=lambda fleet: _rank(fleet, goal)), pending)
    return Ranking(leaders, [*rejections, *others, *(_left_over(it.fleet, cheapest_usd) for it in pending)])


def _leaders(passed: list[Fleet], pending: list[Candidate]) -> tuple[list[Fleet], list[Rejection]]:
    """A fleet stands for its GPU and precisions only if no layout that covers it costs less, or is likely to."""
    leaders: list[Fleet] = []
    others = []
    for fleet in passed:
        cheaper = [*leaders, *(it.fleet for it in pending if it.fleet.usd_per_hour < fleet.usd_per_hour)]
        if leaders and any(other.layout.covers(fleet.layout) for other in cheaper):
            others.append(Rejection(fleet.layout, "cost", f"takes {fleet.gpus:,} GPUs", fleet.usd_per_hour))
        else:
            leaders.append(fleet)
    return leaders, others


def _left_over(fleet: Fleet, cheapest_usd: float) -> Rejection:
    if fleet.usd_per_hour < cheapest_usd:
        return Rejection(fleet.layout, "untried", "the search ran out of time")
    return Rejection(fleet.layout, "cost", f"takes {fleet.gpus:,} GPUs or more", fleet.usd_per_hour)


def _rank(fleet: Fleet, goal: Goal) -> tuple[float, ...]:
    """At one price: the wider weights and KV cache, then fewer stages, and then the fleet with more to spare."""
    widths = (-bytes_per_weight(dtype) for dtype in fleet.layout.kind[1:])
    return fleet.usd_per_hour, *widths, fleet.layout.replica.deployment.pp, fleet.load(goal.traffic.rate)


def _cheapest_usd(fleets: Iterable[Fleet]) -> float:
    return min((fleet.usd_per_hour for fleet in fleets), default=math.inf)


def _next(
    pending: list[Candidate], passed: list[Fleet], work: float, budget: SearchBudget, to_beat_usd: float
) -> tuple[Candidate, float] | None:
    """A layout and the cost that it must beat: first for the lead, then within its own GPU and precisions."""
    lead_usd = min(to_beat_usd, _cheapest_usd(passed))
    if work < budget.winner and (leading := [it for it in pending if it.hoped_usd < lead_usd]):
        return min(leading, key=lambda it: it.fleet.usd_per_hour), lead_usd
    if work >= budget.others:
        return None
    rivals = ((it, _cheapest_usd(fleet for fleet in passed if fleet.layout.covers(it.fleet.layout))) for it in pending)

    def order(turn: tuple[Candidate, float]) -> tuple[bool, float, bool]:
        """Likely gains before hoped ones and wide caches before narrow ones, and one kind settled before the next."""
        fleet, rival_usd = turn[0].fleet, turn[1]
        return fleet.usd_per_hour >= rival_usd, -bytes_per_weight(fleet.layout.kind[2]), math.isinf(rival_usd)

    return min(((it, usd) for it, usd in rivals if it.hoped_usd < usd), key=order, default=None)


def screen(layout: Layout, goal: Goal) -> Candidate | Rejection:
    """The fleet that meets the objectives at the mean, or why no number of replicas can."""
    if rejection := cannot_run(layout, goal.traffic) or too_slow_alone(layout, goal):
        return rejection
    # A mean can miss a bound that a median meets, so the simulation gets the last word there too.
    rate = objectives.highest_rate(layout.replica, goal.slo, _SCREEN_PRECISION) or math.inf
    rate = min(rate, _rate_with_rare_stalls(layout, goal))
    least = _blocks(layout, goal, goal.max_load * objectives.capacity_req_s(layout.replica))
    likely, hoped = (max(least, _blocks(layout, goal, rate * doubt)) for doubt in (1, _SCREEN_DOUBT))
    return Candidate(Fleet(layout, goal.node_gpus, likely), least, hoped)


def _rate_with_rare_stalls(layout: Layout, goal: Goal) -> float:
    """The most req/s at which the prefills that outlast an ITL bound are too few to reach its percentile.

    Each stalls every stream once, however small the batch. A mean does not show that.
    """
    replica, rate = layout.replica, math.inf
    bounds = [(bound.limit_s, bound.percentile) for bound in goal.slo if bound.metric == "itl" and bound.percentile]
    if not bounds or replica.deployment.prefill_workers:
        return rate
    step_s, caps = step_timer(replica.deployment, replica.factors), limits(replica.deployment)
    prompts = np.quantile(goal.traffic.prompt_tokens, np.linspace(0.025, 0.975, 20)) * (1 - replica.cached_share)
    prompts = prompts.clip(1, caps.max_step_tokens / replica.deployment.attention_dp if caps.chunked_prefill else None)
    stalls_s = np.array([step_s(1, replica.context, [(0, tokens, True)]) for tokens in prompts.tolist()])
    for limit_s, percentile in bounds:
        if percentile < 100 and (share := float((stalls_s > limit_s).mean())):
            rate = min(rate, (1 - percentile / 100) / share / step_s(1, replica.context, ()))
    return max(rate, objectives.lone_req_s(replica))  # below that, a prompt seldom meets a stream


def _blocks(layout: Layout, goal: Goal, replica_rate: float) -> int:
    return max(1, math.ceil(goal.traffic.rate / replica_rate / Fleet(layout, goal.node_gpus, 1).replicas))


def cannot_run(layout: Layout, traffic: Traffic) -> Rejection | None:
    deployment = layout.replica.deployment
    if not supports(deployment.gpu, deployment.dtype):
        return Rejection(layout, "precision", f"the GPU has no {deployment.dtype} arithmetic")
    if not memory.splits(deployment.model, deployment.attention_tp):
        shape = deployment.model
        return Rejection(layout, "tp", f"does not divide {shape.heads} heads and {shape.kv_heads} KV heads")
    if reason := memory.block_misfit(deployment):
        return Rejection(layout, "tp", reason)
    if not memory.fits(deployment):
        weights_gb = memory.memory(deployment).weight_bytes / 1e9
        return Rejection(layout, "memory", f"{figure(weights_gb)} GB of weights leave no room for a KV cache")
    if not memory.fits(deployment, traffic.longest):
        tokens = memory.kv_capacity_tokens(deployment)
        return Rejection(layout, "memory", f"a request of {traffic.longest:,} tokens overflows a cache of {tokens:,}")
    return None


def too_slow_alone(layout: Layout, goal: Goal) -> Rejection | None:
    """Each bound is tried on a lone request with the prompt that stands at its percentile."""
    for bound in goal.slo:
        alone = layout.replica
        if bound.metric == "ttft" and bound.statistic != "mean":
            prompt = np.percentile(goal.traffic.prompt_tokens, bound.percentile or 100, method="lower")
            alone = replace(alone, prompt_tokens=float(prompt), output_tokens=1)
        elif bound.metric == "e2e" and bound.statistic != "mean":
            output = np.percentile(goal.traffic.output_tokens, bound.percentile or 100, method="lower")
            alone = replace(alone, prompt_tokens=float(goal.traffic.prompt_tokens.min()), output_tokens=float(output))
        alone_s = objectives.mean_s(alone, objectives.idle(alone), bound.metric)
        if alone_s > bound.limit_s:
            name = f"{bound.metric}.{bound.statistic}"
            return Rejection(layout, "latency", f"{name} is {figure(alone_s * 1e3)} ms even on an idle server")
    return None


def confirm(finalist: Candidate, trials: Trials, rival_usd: float) -> Result:
    """The fewest replicas that pass in simulation.

    One trial tells whether the layout can cost less than its rival. If not, it stays a finalist, known to be larger.
    """
    fleet, rate = finalist.fleet, trials.goal.traffic.rate
    lonely = math.ceil(rate / objectives.lone_req_s(fleet.layout.replica) / fleet.sized(1).replicas)
    most = max(_LONELY_MARGIN * lonely, fleet.blocks)  # more replicas than this would change nothing
    too_dear = fewest(lambda blocks: fleet.sized(blocks).usd_per_hour >= rival_usd, fleet.blocks, 1, most)
    cheaper = most if too_dear is None else too_dear - 1
    if too_dear and not trials.passes(fleet.sized(cheaper)):
        return Candidate(fleet.sized(max(fleet.blocks, too_dear)), too_dear, too_dear)
    if blocks := fewest(
        lambda blocks: trials.passes(fleet.sized(blocks)), fleet.blocks, finalist.least, cheaper, SLACK
    ):
        return trials.tried(fleet.sized(blocks))
    largest = trials.tried(fleet.sized(most))
    missed = largest.trial.missed if largest.trial else []
    misses = (f"{bound.metric}.{bound.statistic} is {figure(bound.value_ms)} ms" for bound in missed)
    return Rejection(fleet.layout, "latency", f"{next(misses, 'the queue grows')} even on {largest.gpus:,} GPUs")
