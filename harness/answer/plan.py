"""The cheapest deployment that meets a target."""

import math
from collections.abc import Iterator

import msgspec

from roofcal.calibration.decide.daily import mean_share
from roofcal.calibration.decide.fleet import Fleet, Goal
from roofcal.calibration.decide.planning import Ranking, Rejection, SearchBudget, confirm, screen, search
from roofcal.calibration.decide.pool_planning import confirm_pools, screen_pools
from roofcal.calibration.factors.builtin import Ratios
from roofcal.calibration.model.memory import context_warnings
from roofcal.calibration.model.notices import hardware_notices
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.specs.pools import pools
from roofcal.harness.answer.hits import hit_notices
from roofcal.harness.answer.plan_day import price_day, read_day
from roofcal.harness.answer.plan_goal import read_goal, verify_command
from roofcal.harness.answer.plan_launch import add_commands
from roofcal.harness.answer.plan_layouts import SearchSpace
from roofcal.harness.answer.plan_output import (
    ApiComparison,
    PlannedFleet,
    PlanOutput,
    PoolsVerdict,
    Price,
    Quantized,
    RuledOut,
)
from roofcal.harness.answer.prices import SAMPLE_PRICES_NOTED, offers
from roofcal.harness.answer.question import setup_of
from roofcal.harness.flags.answer import PlanOptions
from roofcal.harness.terminal import Progress, silent
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.metrics.slo import slo_text
from roofcal.results.schema.findings import Notice

# In units of simulated work, about a microsecond each. With the screening, they keep a plan within 30 s.
_BUDGET = SearchBudget(winner=8e6, others=6e6, most=11e6)
_VERDICT_BUDGET = SearchBudget(winner=3e6, others=0, most=6e6)
_DAY_WORK = 3e6
_THIN_MARGIN = 0.1
_FEW_REQUESTS = 500  # five of them above a p99


def run_plan(options: PlanOptions, progress: Progress = silent) -> PlanOutput:
    """Rank the fleets that meet the target. If none does, `plans` is empty; only bad input raises InputError."""
    options, day = read_day(options)
    offered = offers(options.gpus, options.price)
    space = SearchSpace.read(options, offered)
    source, utilization = space.source, mean_share(day) if day else options.utilization
    goal, notices = read_goal(options)

    def report(fleet: Fleet) -> None:
        progress(f"Simulating {setup_of(fleet.deployment).hardware} in {fleet.deployment.dtype}")

    if space.pools_only:
        layouts, prefills = (space.layouts(goal.traffic, pool) for pool in ("decode_", "prefill_"))
        screened = list(screen_pools(prefills, layouts, goal, space.workers))
        outcome = search(screened, confirm if space.workers else confirm_pools, goal, _BUDGET, report)
    else:
        layouts = space.layouts(goal.traffic)
        outcome = search([screen(layout, goal) for layout in layouts], confirm, goal, _BUDGET, report)
    kinds = list(dict.fromkeys(layout.kind[:2] for layout in layouts))
    best = outcome.fleets[0] if outcome.fleets else None
    replica = (best.layout if best else layouts[0]).replica
    shown, used = replica.deployment, source.choose(replica.deployment).used
    plans = [_planned(fleet, goal, space, utilization) for fleet in outcome.fleets]
    answer = PlanOutput(
        plans=plans,
        ruled_out=sorted(
            map(_ruled_out, outcome.rejections), key=lambda it: (kinds.index((it.gpu, it.dtype)), it.tp * it.pp, it.pp)
        ),
        left_out=list(space.left_out(layouts)),
        model=shown.model.name,
        engine=shown.engine,
        rate=goal.traffic.rate,
        prompt_tokens=goal.traffic.mean_prompt,
        output_tokens=goal.traffic.mean_output,
        slo=slo_text(goal.slo) or None,
        max_load=goal.max_load,
        node_gpus=goal.node_gpus,
        utilization=utilization,
        routing=shown.routing or "round-robin",
        draft_method=shown.draft_method,
        acceptance_length=replica.acceptance_length if shown.draft_method else None,
        prices={offer.gpu.id: Price(offer.price, SAMPLE_PRICES_NOTED if offer.sample else None) for offer in offered},
        factors=used,
        warnings=[*source.warnings(used), *notices],
    )
    if outcome.cut_short:
        message = "The search ran out of time before it simulated every layout that might be cheaper."
        answer.warnings.append(Notice("search_cut_short", f"{message} Narrow it with --gpu, --dtype or --tp."))
    answer.warnings += _winner_notices(plans[0], shown) if plans else []
    answer.warnings += context_warnings(shown.model, goal.traffic.longest)
    hits_asked = goal.traffic.cached_share is not None or goal.traffic.requests.shares_prefixes
    answer.warnings += hit_notices(shown, hits_asked, source.record)
    if space.allows_pools and not space.pools_only:
        screened, to_beat_usd = list(screen_pools(layouts, layouts, goal)), best.usd_per_hour if best else math.inf
        pooled = search(screened, confirm_pools, goal, _VERDICT_BUDGET, report, to_beat_usd)
        answer.pools = _verdict(pooled, goal, space, utilization)
    if best:
        answer.daily = price_day(best, goal, day, _DAY_WORK) if day else None
        gpu = next(offer.name for offer in offered if offer.gpu is shown.gpu)
        model = options.model or shown.model.name
        answer.verify_command = verify_command(best, gpu, model, goal, options)
        add_commands(answer, best.deployment, space.checkpoint(shown).dtype, model, goal.traffic.longest)
        if options.api_price:
            answer.api = _against_api(best, goal, utilization, options.api_prompt_price or 0.0, options.api_price)
    if options.report:
        from roofcal.harness.answer.pages import write_plan

        runnable = [it.layout for it in outcome.rejections if it.cause not in ("precision", "tp", "memory")]
        write_plan(options.report, answer, [*(fleet.layout for fleet in outcome.fleets), *runnable], best)
    return answer


def _verdict(pooled: Ranking, goal: Goal, space: SearchSpace, utilization: float) -> PoolsVerdict:
    if pooled.fleets:
        return PoolsVerdict(pays=True, plan=_planned(pooled.fleets[0], goal, space, utilization))
    if pooled.cut_short:
        return PoolsVerdict(pays=None)
    costs = (rejection.usd_per_hour for rejection in pooled.rejections if rejection.usd_per_hour)
    return PoolsVerdict(pays=False, from_usd_per_hour=min(costs, default=None))


def _planned(fleet: Fleet, goal: Goal, space: SearchSpace, utilization: float) -> PlannedFleet:
    deployment, traffic, source = fleet.deployment, goal.traffic, space.source
    stored = space.checkpoint(deployment)
    widths: dict[Quantized, tuple[str, str]] = {
        "weights": (deployment.dtype, stored.dtype),
        "kv_cache": (deployment.kv_dtype, stored.kv_dtype),
    }
    run, used = fleet.run, source.choose(deployment).used
    assert run, "a fleet is ranked only once it has passed in simulation"
    return PlannedFleet(
        deployment=setup_of(deployment),
        gpus=fleet.gpus,
        usd_per_hour=fleet.usd_per_hour,
        usd_per_hour_range=_bill_range(fleet, goal, used.error.output_tok_s) if used.error else None,
        usd_per_mtok=usd_per_mtok(fleet.usd_per_hour, traffic.rate * traffic.mean_output, utilization),
        load=fleet.load(traffic.rate),
        ttft_ms=run.ttft_ms,
        tpot_ms=run.tpot_ms,
        bounds=run.slo.bounds if run.slo else [],
        cached_share=run.cached_share or 0.0,
        simulated_requests=run.measured_requests or 0,
        factors=used,
        quantized=[
            part for part, (dtype, own) in widths.items() if bytes_per_weight(dtype) < min(2, bytes_per_weight(own))
        ],
    )


def _bill_range(fleet: Fleet, goal: Goal, capacity: Ratios) -> tuple[float, float]:
    """Price the fleet at each end of its capacity's range. Where the SLO set a size, one less was too few."""
    rate, pool_req_s = goal.traffic.rate, fleet.layout.replica.pool_req_s
    loads = [rate / fleet.replicas / req_s for req_s in pool_req_s] if pool_req_s else [fleet.load(rate)]

    def usd(ratio: float) -> float:
        sizes = [
            math.ceil(max(count - 1, count * load / goal.max_load) / ratio)
            for count, load in zip(fleet.pool_sizes, loads, strict=True)
        ]
        return fleet.sized(*sizes).usd_per_hour

    return min(usd(capacity.high), fleet.usd_per_hour), max(usd(capacity.low), fleet.usd_per_hour)


def _ruled_out(rejection: Rejection) -> RuledOut:
    why = {"cause": rejection.cause, "reason": rejection.reason, "usd_per_hour": rejection.usd_per_hour}
    return msgspec.convert(msgspec.structs.asdict(setup_of(rejection.layout.deployment)) | why, RuledOut)


def _against_api(fleet: Fleet, goal: Goal, utilization: float, prompt_usd: float, output_usd: float) -> ApiComparison:
    traffic = goal.traffic
    per_mtok = output_usd + prompt_usd * traffic.mean_prompt / traffic.mean_output
    full_usd_per_hour = per_mtok * traffic.rate * traffic.mean_output * 3600 / 1e6
    return ApiComparison(
        usd_per_mtok=per_mtok,
        usd_per_hour=full_usd_per_hour * utilization,
        break_even_utilization=fleet.usd_per_hour / full_usd_per_hour,
    )


def _winner_notices(plan: PlannedFleet, deployment: Deployment) -> Iterator[Notice]:
    yield from hardware_notices(deployment.gpu, max(pool.replica_gpus for pool in pools(deployment).values()))
    for bound in plan.bounds:
        if (spare := 1 - (bound.value_ms or 0) / bound.limit_ms) < _THIN_MARGIN:
            message = f"The winner meets {bound.metric}.{bound.statistic} with only {spare:.1%} to spare."
            advice = "The model may be off by more: verify it, or plan for a tighter bound."
            yield Notice("thin_margin", f"{message} {advice}")
    if (requests := plan.simulated_requests) < _FEW_REQUESTS and any(it.statistic != "mean" for it in plan.bounds):
        yield Notice("few_requests", f"The winner's percentiles rest on only {requests:,} simulated requests.")
