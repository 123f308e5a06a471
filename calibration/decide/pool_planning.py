"""The cheapest separate pools: each pool's layout and workers are chosen in closed form, then settled in simulation."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, product

from roofcal.calibration.decide.fleet import Fleet, Goal, Layout, OutOfWork, Trials
from roofcal.calibration.decide.planning import SLACK, Candidate, Rejection, Result, cannot_run, screen, too_slow_alone
from roofcal.calibration.model import objectives
from roofcal.calibration.model.bisection import fewest
from roofcal.calibration.specs.pools import SIZES
from roofcal.results.metrics.slo import Slo

_DECODE_FINALISTS = 2  # layouts of each GPU and precision that are paired with every prefill layout
_AMPLE = 10**9  # workers of a pool that is not being sized
_MOST_EXCESS = 16  # times the workers that capacity alone asks for
_GROWTHS = (0.15, 0.3, 0.5, 1.0, 1.0, 0.0)  # of a pool, after each trial that fails
_MOSTLY_IDLE = 0.25
# Large pools are split into equal replicas that a trial can fill: each has this many decode workers, or as many
# more as hold so many requests.
_REPLICA_DECODERS, _REPLICA_REQUESTS = (4, 16), 1500


def screen_pools(
    prefills: Sequence[Layout], decodes: Sequence[Layout], goal: Goal, workers: tuple[int, int] | None = None
) -> Iterator[Candidate | Rejection]:
    """Pair layouts of one GPU and precision, which must be adjacent. `workers` fixes a replica's prefill and decode."""
    for kind, group in groupby(decodes, lambda layout: layout.kind):
        screened = [(layout, cannot_run(layout, goal.traffic)) for layout in group]
        yield from (rejection for _, rejection in screened if rejection)
        decoders = [layout for layout, rejection in screened if not rejection]
        prefillers = [layout for layout in prefills if layout.kind == kind and not cannot_run(layout, goal.traffic)]
        if workers:
            for prefill, decode in product(prefillers, decoders):
                if prefill.deployment.pp == decode.deployment.pp:
                    yield screen(_paired(prefill, decode).with_workers(*workers), goal)
        else:
            yield from _free_ratios(prefillers, decoders, goal)


def _paired(prefill: Layout, decode: Layout) -> Layout:
    return decode.changed(**{f"prefill_{size}": getattr(prefill.deployment, size) for size in SIZES})


def _free_ratios(prefills: list[Layout], decodes: list[Layout], goal: Goal) -> Iterator[Candidate | Rejection]:
    """Size the decode pool, and then a prefill pool for it. Neither pool slows the other."""
    after_first_token = tuple(bound for bound in goal.slo if bound.metric != "ttft")
    sized = []
    for layout in decodes:
        if count := _fewest_workers(partial(layout.with_workers, _AMPLE), goal, after_first_token):
            sized.append((count, layout))
        else:
            yield Rejection(layout, "latency", "its decode steps are too slow for the SLO")
    sized.sort(key=lambda entry: entry[0] * entry[1].deployment.replica_gpus)
    yield from (Rejection(layout, "cost", "no fewer GPUs to decode") for _, layout in sized[_DECODE_FINALISTS:])
    for (decoders, decode), prefill in product(sized[:_DECODE_FINALISTS], prefills):
        if prefill.deployment.pp == decode.deployment.pp:
            yield _with_prefill_pool(_paired(prefill, decode), decoders, goal)


def _with_prefill_pool(pair: Layout, decoders: int, goal: Goal) -> Candidate | Rejection:
    if rejection := too_slow_alone(pair.with_workers(1, 1), goal):
        return rejection
    prefillers = _fewest_workers(lambda count: pair.with_workers(count, decoders), goal, goal.slo)
    if prefillers is None:
        return Rejection(pair.with_workers(1, 1), "latency", "its prefill is too slow for the SLO")
    batch = pair.with_workers(prefillers, decoders).replica.at(rate=goal.traffic.rate).concurrency / decoders
    each = min(max(_REPLICA_REQUESTS / batch, _REPLICA_DECODERS[0]), _REPLICA_DECODERS[1])
    replicas = min(prefillers, math.ceil(decoders / each))
    layout = pair.with_workers(math.ceil(prefillers / replicas), math.ceil(decoders / replicas))
    return Candidate(Fleet(layout, goal.node_gpus, replicas), replicas, replicas)


def _fewest_workers(sized: Callable[[int], Layout], goal: Goal, slo: Slo) -> int | None:
    """The smallest pool that keeps up and meets these objectives at the mean, with the other pool as it is."""
    rate = goal.traffic.rate

    def meets(count: int) -> bool:
        scenario = sized(count).replica
        point = scenario.at(rate=rate)
        return not point.saturated and not objectives.missed(scenario, point, slo)

    least = math.ceil(rate / goal.max_load / objectives.capacity_req_s(sized(1).replica))
    most = _MOST_EXCESS * least
    return fewest(meets, least, least, most, SLACK) if meets(most) else None


def confirm_pools(candidate: Candidate, trials: Trials, rival_usd: float) -> Result:
    """Grow whichever pool misses the SLO in simulation, then shrink each. One that outgrows its rival stays pending."""
    fleet = candidate.fleet
    for growth in _GROWTHS:
        if fleet.usd_per_hour >= rival_usd:
            return replace(candidate, fleet=fleet)
        if trials.passes(fleet):
            break
        fleet = _grown(fleet, trials, growth)
    else:
        return Rejection(fleet.layout, "latency", f"it misses the SLO even on {fleet.gpus:,} GPUs")
    (prefill, decode), (likely_prefill, likely_decode) = fleet.pool_sizes, candidate.fleet.pool_sizes

    def passes(prefill: int, decode: int) -> bool:
        nonlocal fleet
        smaller = fleet.sized(prefill, decode)
        fleet = smaller if trials.passes(smaller) else fleet
        return fleet is smaller

    with suppress(OutOfWork):  # the smallest that has passed stands
        fewest(lambda count: passes(count, decode), (likely_prefill + prefill + 1) // 2, 1, prefill, SLACK)
        fewest(partial(passes, fleet.pool_sizes[0]), (likely_decode + decode + 1) // 2, 1, decode, SLACK)
    return trials.simulated(fleet)


def _grown(fleet: Fleet, trials: Trials, growth: float) -> Fleet:
    """Grow the pools that may have caused a miss. For TTFT alone that is prefill, unless it is mostly idle."""
    missed = {bound.metric for bound in trials.missed(fleet)}
    prefill_req_s, _ = fleet.layout.replica.pool_req_s or (math.inf, math.inf)
    prefill_load = trials.goal.traffic.rate / fleet.replicas / prefill_req_s
    more_prefill = not missed or bool(missed & {"ttft", "e2e"})
    more_decode = missed != {"ttft"} or prefill_load < _MOSTLY_IDLE
    counts = zip(fleet.pool_sizes, (more_prefill, more_decode), strict=True)
    return fleet.sized(*(count + more * math.ceil(count * growth) for count, more in counts))
