"""The cheapest fleets that carry some traffic: screen every layout in closed form, then simulate the best."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from roofcal.calibration.decide.fleet import Fleet, Goal, Layout, OutOfWork, Trials
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model import memory, objectives
from roofcal.calibration.model.bisection import fewest
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import step_timer
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.results.text import figure

# From the furthest from passing to the closest.
Cause = Literal["precision", "tp", "memory", "latency", "cost", "untried"]

SLACK = 0.02  # a large fleet is sized to within this share
_IDLE_MARGIN = 4  # times the fleet in which requests seldom overlap
_SCREEN_PRECISION = 0.02
_OPTIMISM = 1.2  # a replica may take this many times the rate that the closed form allows it


@dataclass(frozen=True)
class SearchBudget:
    """The simulated work after which to begin no layout for first place, none for a lower rank, and to stop."""

    winner: float
    others: float
    most: float


@dataclass(frozen=True)
class Rejection:
    layout: Layout
    cause: Cause
    reason: str
    usd_per_hour: float | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A layout that has yet to pass in simulation."""

    fleet: Fleet  # at its likely size
    min_blocks: int  # fewer cannot pass
    optimistic_blocks: int  # if the closed form underrates it

    @property
    def optimistic_usd(self) -> float:
        return self.fleet.sized(self.optimistic_blocks).usd_per_hour


@dataclass(frozen=True)
class Ranking:
    """The best fleet of each GPU and precision, ranked."""

    fleets: list[Fleet]
    rejections: list[Rejection]

    @property
    def cut_short(self) -> bool:
        return any(rejection.cause == "untried" for rejection in self.rejections)


Result = Fleet | Candidate | Rejection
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
        (candidate, rival_usd), trials = turn, Trials(goal, budget.most - work)
        progress(candidate.fleet)
        try:
            result = confirm(candidate, trials, rival_usd)
        except OutOfWork:
            break
        work += trials.spent
        if isinstance(result, Candidate):
            pending[pending.index(candidate)] = result
            continue
        pending.remove(candidate)
        if isinstance(result, Fleet):
            passed.append(result)
        else:
            rejections.append(result)
    cheapest_usd = min(to_beat_usd, _cheapest_usd(passed))
    leaders, others = _leaders(sorted(passed, key=lambda fleet: _rank(fleet, goal)), pending)
    return Ranking(leaders, [*rejections, *others, *(_left_over(it.fleet, cheapest_usd) for it in pending)])


def _leaders(passed: list[Fleet], pending: list[Candidate]) -> tuple[list[Fleet], list[Rejection]]:
    """Rank the fleets that passed, and reject each that a cheaper layout covers, or is likely to."""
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
    """Order by price, then by the wider weights and KV cache, fewer pipeline stages, and more spare capacity."""
    widths = (-bytes_per_weight(dtype) for dtype in fleet.layout.kind[1:])
    return fleet.usd_per_hour, *widths, fleet.layout.deployment.pp, fleet.load(goal.traffic.rate)


def _cheapest_usd(fleets: Iterable[Fleet]) -> float:
    return min((fleet.usd_per_hour for fleet in fleets), default=math.inf)


def _next(
    pending: list[Candidate], passed: list[Fleet], work: float, budget: SearchBudget, to_beat_usd: float
) -> tuple[Candidate, float] | None:
    """Pick the next candidate and the cost to beat: first the cheapest fleet's, then that of its own kind."""
    lead_usd = min(to_beat_usd, _cheapest_usd(passed))
    if work < budget.winner and (leading := [it for it in pending if it.optimistic_usd < lead_usd]):
        return min(leading, key=lambda it: it.fleet.usd_per_hour), lead_usd
    if work >= budget.others:
        return None
    rivals = ((it, _cheapest_usd(fleet for fleet in passed if fleet.layout.covers(it.fleet.layout))) for it in pending)

    def order(turn: tuple[Candidate, float]) -> tuple[bool, float, bool]:
        """Likely gains first, then wide caches before narrow ones, and one kind settled before the next."""
        fleet, rival_usd = turn[0].fleet, turn[1]
        return fleet.usd_per_hour >= rival_usd, -bytes_per_weight(fleet.layout.kind[2]), math.isinf(rival_usd)

    return min(((it, usd) for it, usd in rivals if it.optimistic_usd < usd), key=order, default=None)


def screen(layout: Layout, goal: Goal) -> Candidate | Rejection:
    """The fleet that meets the objectives at the mean, or why no number of replicas can."""
    if rejection := cannot_run(layout, goal.traffic) or too_slow_alone(layout, goal):
        return rejection
    # A mean can miss a bound that a median meets, so the simulation gets the last word there too.
    rate = objectives.highest_rate(layout.replica, goal.slo, _SCREEN_PRECISION) or math.inf
    rate = min(rate, _rate_with_rare_stalls(layout, goal))
    least = _blocks(layout, goal, goal.max_load * objectives.capacity_req_s(layout.replica))
    likely, optimistic = (max(least, _blocks(layout, goal, rate * ratio)) for ratio in (1, _OPTIMISM))
    return Candidate(Fleet(layout, goal.node_gpus, likely), least, optimistic)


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
    deployment = layout.deployment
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
    """Reject a layout that misses a bound at batch 1, on a request whose length is at that bound's percentile."""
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


def confirm(candidate: Candidate, trials: Trials, rival_usd: float) -> Result:
    """Find the fewest replicas that pass in simulation.

    One trial shows whether the layout can cost under `rival_usd`. If not, it stays a candidate, known to be larger.
    """
    fleet, rate = candidate.fleet, trials.goal.traffic.rate
    idle_blocks = math.ceil(rate / objectives.lone_req_s(fleet.layout.replica) / fleet.sized(1).replicas)
    most = max(_IDLE_MARGIN * idle_blocks, fleet.blocks)  # more replicas than this would change nothing
    too_costly = fewest(lambda blocks: fleet.sized(blocks).usd_per_hour >= rival_usd, fleet.blocks, 1, most)
    cheaper = most if too_costly is None else too_costly - 1
    if too_costly and not trials.passes(fleet.sized(cheaper)):
        return Candidate(fleet.sized(max(fleet.blocks, too_costly)), too_costly, too_costly)
    if blocks := fewest(
        lambda blocks: trials.passes(fleet.sized(blocks)), fleet.blocks, candidate.min_blocks, cheaper, SLACK
    ):
        return trials.simulated(fleet.sized(blocks))
    largest = fleet.sized(most)
    misses = (f"{bound.metric}.{bound.statistic} is {figure(bound.value_ms)} ms" for bound in trials.missed(largest))
    return Rejection(fleet.layout, "latency", f"{next(misses, 'the queue grows')} even on {largest.gpus:,} GPUs")
