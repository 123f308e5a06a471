"""The cheapest fleets that carry some traffic: screen every layout in closed form, then simulate the finalists."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from roofcal.calibration.decide.fleet_run import FleetRun, OutOfWork, run_trial
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model import memory, objectives
from roofcal.calibration.model.bisection import fewest
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.results.metrics.slo import Slo
from roofcal.results.text import figure

Cause = Literal["precision", "tp", "memory", "latency", "cost", "untried"]

# In trial.py's units: the work after which no layout is begun, for the lead or for a lesser rank, and the most in all.
_WORK_FOR_WINNER, _WORK_FOR_OTHERS, _MOST_WORK = 9_000_000, 6_000_000, 12_000_000
_SLACK = 0.02  # a large fleet is sized to within this share
_LONELY_MARGIN = 4
_SCREEN_DOUBT = 1.2  # a replica may take this many times the rate that the closed form allows it


@dataclass(frozen=True)
class Goal:
    traffic: Traffic
    slo: Slo
    max_load: float  # the largest share of a replica's capacity to plan on
    node_gpus: int = 1


@dataclass(frozen=True)
class Layout:
    """One replica, and the price of each of its cards."""

    replica: Scenario
    price: float


@dataclass(frozen=True)
class Fleet:
    """Copies of a layout, in blocks: the smallest rental that holds a replica, filled with as many as fit."""

    layout: Layout
    node_gpus: int
    blocks: int
    trial: FleetRun | None = None

    @property
    def replicas(self) -> int:
        return self.blocks * max(1, self.node_gpus // self.layout.replica.deployment.replica_gpus)

    @property
    def gpus(self) -> int:
        return self.blocks * math.ceil(self.layout.replica.deployment.replica_gpus / self.node_gpus) * self.node_gpus

    @property
    def usd_per_hour(self) -> float:
        return round(self.gpus * self.layout.price, 9)

    @property
    def kind(self) -> tuple[str, str]:
        return self.layout.replica.deployment.gpu.id, self.layout.replica.deployment.dtype

    def sized(self, blocks: int) -> "Fleet":
        return replace(self, blocks=blocks)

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
    """The best fleet of each card and precision, ranked."""

    fleets: list[Fleet]
    rejections: list[Rejection]


Result = Fleet | Candidate | Rejection


def search(layouts: Iterable[Layout], goal: Goal, progress: Callable[[Fleet], None] = lambda _: None) -> Ranking:
    screened = [screen(layout, goal) for layout in layouts]
    rejections = [entry for entry in screened if isinstance(entry, Rejection)]
    pending = sorted(
        (entry for entry in screened if isinstance(entry, Candidate)), key=lambda it: _rank(it.fleet, goal)
    )
    passed: list[Fleet] = []
    work = 0.0
    while turn := _next(pending, passed, work):
        finalist, rival_usd = turn
        progress(finalist.fleet)
        result, spent = confirm(finalist, goal, rival_usd, _MOST_WORK - work)
        work += spent
        place = pending.index(finalist)
        pending[place : place + 1] = [result] if isinstance(result, Candidate) else []
        passed += [result] if isinstance(result, Fleet) else []
        rejections += [result] if isinstance(result, Rejection) else []
    return _ranked(sorted(passed, key=lambda fleet: _rank(fleet, goal)), pending, rejections)


def _ranked(passed: list[Fleet], pending: list[Candidate], rejections: list[Rejection]) -> Ranking:
    """A fleet stands for its card and precision only if no other layout of those is still likely to cost less."""
    leaders: dict[tuple[str, str], Fleet] = {}
    for fleet in passed:
        settled = all(it.fleet.kind != fleet.kind or it.fleet.usd_per_hour >= fleet.usd_per_hour for it in pending)
        if fleet.kind not in leaders and (settled or not leaders):
            leaders[fleet.kind] = fleet
        else:
            rejections.append(Rejection(fleet.layout, "cost", f"takes {fleet.gpus:,} GPUs", fleet.usd_per_hour))
    return Ranking(list(leaders.values()), rejections + [_left_over(it.fleet, _cheapest_usd(passed)) for it in pending])


def _left_over(fleet: Fleet, cheapest_usd: float) -> Rejection:
    if fleet.usd_per_hour < cheapest_usd:
        return Rejection(fleet.layout, "untried", "the search ran out of time")
    return Rejection(fleet.layout, "cost", f"takes {fleet.gpus:,} GPUs or more", fleet.usd_per_hour)


def _rank(fleet: Fleet, goal: Goal) -> tuple[float, float, float]:
    """At one price, the wider weights, and then the fleet with more to spare."""
    return fleet.usd_per_hour, -bytes_per_weight(fleet.kind[1]), fleet.load(goal.traffic.rate)


def _cheapest_usd(fleets: Iterable[Fleet]) -> float:
    return min((fleet.usd_per_hour for fleet in fleets), default=math.inf)


def _next(pending: list[Candidate], passed: list[Fleet], work: float) -> tuple[Candidate, float] | None:
    """A layout and the cost that it must beat: first for the lead, then within its own card and precision."""
    leading = [(finalist, _cheapest_usd(passed)) for finalist in pending if work < _WORK_FOR_WINNER]
    following = [
        (finalist, _cheapest_usd(fleet for fleet in passed if fleet.kind == finalist.fleet.kind))
        for finalist in pending
        if work < _WORK_FOR_OTHERS
    ]
    following.sort(key=lambda turn: math.isinf(turn[1]))  # settle one kind before starting on the next
    return next(((finalist, usd) for finalist, usd in leading + following if finalist.hoped_usd < usd), None)


def screen(layout: Layout, goal: Goal) -> Candidate | Rejection:
    """The fleet that meets the objectives at the mean, or why no number of replicas can."""
    if rejection := _cannot_run(layout, goal.traffic) or _too_slow_alone(layout, goal):
        return rejection
    # A mean can miss a bound that a median meets, so the simulation gets the last word there too.
    rate = objectives.highest_rate(layout.replica, goal.slo) or math.inf
    least = _blocks(layout, goal, goal.max_load * objectives.capacity_req_s(layout.replica))
    likely, hoped = (max(least, _blocks(layout, goal, rate * doubt)) for doubt in (1, _SCREEN_DOUBT))
    return Candidate(Fleet(layout, goal.node_gpus, likely), least, hoped)


def _blocks(layout: Layout, goal: Goal, replica_rate: float) -> int:
    return max(1, math.ceil(goal.traffic.rate / replica_rate / Fleet(layout, goal.node_gpus, 1).replicas))


def _cannot_run(layout: Layout, traffic: Traffic) -> Rejection | None:
    deployment = layout.replica.deployment
    if not supports(deployment.gpu, deployment.dtype):
        return Rejection(layout, "precision", f"the card has no {deployment.dtype} arithmetic")
    if not memory.splits(deployment.model, deployment.tp):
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


def _too_slow_alone(layout: Layout, goal: Goal) -> Rejection | None:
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


def confirm(finalist: Candidate, goal: Goal, rival_usd: float, most_work: float) -> tuple[Result, float]:
    """The smallest fleet that passes in simulation, and the work that it took to find.

    One trial tells whether the layout can cost less than its rival. If not, it stays a finalist, known to be larger.
    """
    fleet = finalist.fleet
    trials: dict[int, FleetRun] = {}

    def spent() -> float:
        return sum(trial.work for trial in trials.values())

    def passes(blocks: int) -> bool:
        if blocks not in trials:
            replicas = fleet.sized(blocks).replicas
            trials[blocks] = run_trial(fleet.layout.replica, replicas, goal.traffic, goal.slo, most_work - spent())
        tried = replace(fleet, blocks=blocks, trial=trials[blocks])
        return trials[blocks].passed and round(tried.load(goal.traffic.rate), 9) <= goal.max_load

    lonely = math.ceil(goal.traffic.rate / objectives.lone_req_s(fleet.layout.replica) / fleet.sized(1).replicas)
    most = max(_LONELY_MARGIN * lonely, fleet.blocks)  # more replicas than this would change nothing
    cheaper = math.ceil(round(min(rival_usd / fleet.sized(1).usd_per_hour, most + 1), 6)) - 1
    try:
        if cheaper < most and not passes(cheaper):
            return Candidate(fleet.sized(max(fleet.blocks, cheaper + 1)), cheaper + 1, cheaper + 1), spent()
        blocks = fewest(passes, fleet.blocks, finalist.least, cheaper, slack=_SLACK)
    except OutOfWork:
        return finalist, most_work
    if blocks:
        return replace(fleet, blocks=blocks, trial=trials[blocks]), spent()
    misses = (f"{bound.metric}.{bound.statistic} is {figure(bound.value_ms)} ms" for bound in trials[most].missed)
    reason = f"{next(misses, 'the queue grows')} even on {fleet.sized(most).gpus:,} GPUs"
    return Rejection(fleet.layout, "latency", reason), spent()
