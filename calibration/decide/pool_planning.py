"""The cheapest separate pools: each pool's layout and workers are chosen in closed form, then settled in simulation."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, product

from roofcal.calibration.decide.fleet import OutOfWork
from roofcal.calibration.decide.planning import (
    SLACK,
    Candidate,
    Fleet,
    Goal,
    Layout,
    Rejection,
    Result,
    Trials,
    cannot_run,
    screen,
    too_slow_alone,
)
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
        seconds = [layout for layout, rejection in screened if not rejection]
        firsts = [layout for layout in prefills if layout.kind == kind and not cannot_run(layout, goal.traffic)]
        if workers:
            pairs = (pair for pair in product(firsts, seconds) if _stages(pair[0]) == _stages(pair[1]))
            yield from (screen(_with_workers(_paired(*pair), *workers), goal) for pair in pairs)
        else:
            yield from _free_ratios(firsts, seconds, goal)


def _stages(layout: Layout) -> int:
    return layout.replica.deployment.pp


def _paired(prefill: Layout, decode: Layout) -> Layout:
    return decode.changed(**{f"prefill_{size}": getattr(prefill.replica.deployment, size) for size in SIZES})


def _with_workers(layout: Layout, prefill: int, decode: int) -> Layout:
    return layout.changed(prefill_workers=prefill, decode_workers=decode)


def _free_ratios(prefills: list[Layout], decodes: list[Layout], goal: Goal) -> Iterator[Candidate | Rejection]:
    """Neither pool slows the other, so the decode pool is sized first, and then a prefill pool for it."""
    after_first_token = tuple(bound for bound in goal.slo if bound.metric != "ttft")
    sized = []
    for layout in decodes:
        if count := _fewest_workers(partial(_with_workers, layout, _AMPLE), goal, after_first_token):
            sized.append((count, layout))
        else:
            yield Rejection(layout, "latency", "its decode steps are too slow for the SLO")
    sized.sort(key=lambda entry: entry[0] * entry[1].replica.deployment.replica_gpus)
    yield from (Rejection(layout, "cost", "no fewer GPUs to decode") for _, layout in sized[_DECODE_FINALISTS:])
    for (decoders, decode), prefill in product(sized[:_DECODE_FINALISTS], prefills):
        if _stages(prefill) == _stages(decode):
            yield _with_prefill_pool(_paired(prefill, decode), decoders, goal)


def _with_prefill_pool(pair: Layout, decoders: int, goal: Goal) -> Candidate | Rejection:
    if rejection := too_slow_alone(_with_workers(pair, 1, 1), goal):
        return rejection
    prefillers = _fewest_workers(lambda count: _with_workers(pair, count, decoders), goal, goal.slo)
    if prefillers is None:
        return Rejection(_with_workers(pair, 1, 1), "latency", "its prefill is too slow for the SLO")
    batch = _with_workers(pair, prefillers, decoders).replica.at(rate=goal.traffic.rate).concurrency / decoders
    each = min(max(_REPLICA_REQUESTS / batch, _REPLICA_DECODERS[0]), _REPLICA_DECODERS[1])
    replicas = min(prefillers, math.ceil(decoders / each))
    layout = _with_workers(pair, math.ceil(prefillers / replicas), math.ceil(decoders / replicas))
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


def with_workers(fleet: Fleet, prefill: int, decode: int) -> Fleet:
    """The fleet with so many workers in each replica."""
    return replace(fleet, layout=_with_workers(fleet.layout, prefill, decode), trial=None)


def workers_of(fleet: Fleet) -> tuple[int, int]:
    deployment = fleet.layout.replica.deployment
    return deployment.prefill_workers or 1, deployment.decode_workers or 1


def confirm_pools(finalist: Candidate, trials: Trials, rival_usd: float) -> Result:
    """Grow whichever pool misses the SLO in simulation, then shrink each. One that outgrows its rival stays pending."""
    fleet = finalist.fleet
    for growth in _GROWTHS:
        if fleet.usd_per_hour >= rival_usd:
            return replace(finalist, fleet=fleet)
        if trials.passes(fleet):
            break
        fleet = _grown(trials.tried(fleet), trials.goal, growth)
    else:
        return Rejection(fleet.layout, "latency", f"it misses the SLO even on {fleet.gpus:,} GPUs")
    (prefill, decode), (likely_prefill, likely_decode) = workers_of(fleet), workers_of(finalist.fleet)

    def passes(prefill: int, decode: int) -> bool:
        nonlocal fleet
        smaller = with_workers(fleet, prefill, decode)
        fleet = smaller if trials.passes(smaller) else fleet
        return fleet is smaller

    with suppress(OutOfWork):  # the smallest that has passed stands
        fewest(lambda count: passes(count, decode), (likely_prefill + prefill + 1) // 2, 1, prefill, SLACK)
        fewest(partial(passes, workers_of(fleet)[0]), (likely_decode + decode + 1) // 2, 1, decode, SLACK)
    return trials.tried(fleet)


def _grown(tried: Fleet, goal: Goal, growth: float) -> Fleet:
    """A late first token is the prefill pool's fault, unless that is mostly idle. Anything else may be either's."""
    missed = {bound.metric for bound in tried.trial.missed} if tried.trial else set()
    prefill_req_s, _ = tried.layout.replica.pool_req_s or (math.inf, math.inf)
    prefill_load = goal.traffic.rate / tried.replicas / prefill_req_s
    more_prefill = not missed or bool(missed & {"ttft", "e2e"})
    more_decode = missed != {"ttft"} or prefill_load < _MOSTLY_IDLE
    counts = zip(workers_of(tried), (more_prefill, more_decode), strict=True)
    return with_workers(tried, *(count + more * math.ceil(count * growth) for count, more in counts))
