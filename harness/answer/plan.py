"""The cheapest deployment that meets a target."""

from collections.abc import Iterator
from itertools import product

from msgspec import structs

from roofcal.calibration.decide.planning import Fleet, Goal, Layout, Ranking, Rejection, search
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.factors.recorded import from_record, with_settings
from roofcal.calibration.model.memory import check_split, context_warnings
from roofcal.calibration.model.notices import hardware_notices
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.speculation import check_draft
from roofcal.calibration.specs.dtypes import bytes_per_weight
from roofcal.calibration.specs.facts import CHECKPOINT, Facts, flag_of
from roofcal.harness.answer.hits import hit_notices
from roofcal.harness.answer.plan_goal import read_goal, verify_command
from roofcal.harness.answer.plan_output import ApiComparison, PlannedFleet, PlanOutput, Price, RuledOut
from roofcal.harness.answer.prices import SAMPLE_PRICES_NOTED, Offer, offers
from roofcal.harness.answer.question import read_question, setup_of
from roofcal.harness.flags.answer import PlanOptions
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.metrics.slo import slo_text
from roofcal.results.schema.findings import Notice

_TP_SIZES = (1, 2, 4, 8)
_THIN_MARGIN = 0.1
_FEW_REQUESTS = 500  # five of them above a p99


def run_plan(options: PlanOptions, progress: Progress = silent) -> PlanOutput:
    """That nothing meets the target is an answer, with no plans. Only unusable input raises InputError."""
    asked, source = read_question(options)
    offered, utilization = offers(options.gpus, options.price), options.utilization
    api_prices = _api_prices(options)
    goal, notices = read_goal(options)
    layouts = list(_layouts(options, asked, offered, source, goal))
    outcome = search(layouts, goal, lambda fleet: progress(f"Simulating {_named(fleet.layout)}"))
    best = outcome.fleets[0] if outcome.fleets else None
    shown = (best.layout if best else layouts[0]).replica.deployment
    answer = PlanOutput(
        plans=[_planned(fleet, goal, source, utilization) for fleet in outcome.fleets],
        ruled_out=[_ruled_out(entry) for entry in sorted(outcome.rejections, key=lambda it: layouts.index(it.layout))],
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
        acceptance_length=(best.layout if best else layouts[0]).replica.acceptance_length
        if shown.draft_method
        else None,
        prices={offer.gpu.id: Price(offer.price, SAMPLE_PRICES_NOTED if offer.sample else None) for offer in offered},
        factors=source.choose(shown).used,
        warnings=[*source.warnings(source.choose(shown).used), *notices, *_notices(outcome, goal)],
    )
    answer.warnings += context_warnings(shown.model, goal.traffic.longest)
    hits_asked = goal.traffic.cached_share is not None or goal.traffic.requests.shares_prefixes
    answer.warnings += hit_notices(shown, hits_asked, source.record)
    if best:
        gpu = next(offer.name for offer in offered if offer.gpu is shown.gpu)
        answer.verify_command = verify_command(best, gpu, options.model or shown.model.name, goal, options)
        answer.api = api_prices and _against_api(best, goal, utilization, *api_prices)
    return answer


def _named(layout: Layout) -> str:
    deployment = layout.replica.deployment
    return f"{deployment.gpu.id} in {deployment.dtype} at TP {deployment.tp}"


def _dtypes(options: PlanOptions, facts: Facts) -> list[str]:
    """By default the checkpoint's own precision, and fp8. Four bits cost accuracy, so they are the user's call."""
    if options.dtypes:
        return list(dict.fromkeys(options.dtypes))
    own = (facts.without(CHECKPOINT) if facts[CHECKPOINT] == "fp32" else facts).deployment().dtype
    return [own, "fp8"] if bytes_per_weight(own) > 1 else [own]


def _layouts(
    options: PlanOptions, asked: Facts, offered: list[Offer], source: FactorSource, goal: Goal
) -> Iterator[Layout]:
    if source.record:
        asked = from_record(asked, source.record, source.calibrated, ["model"])
    for offer in offered:
        on_gpu = asked | Facts.declared(gpu=offer.gpu)
        for dtype, tp in product(_dtypes(options, on_gpu), dict.fromkeys(options.tp_sizes or _TP_SIZES)):
            facts = on_gpu | Facts.declared(dtype=dtype, tp=tp)
            deployment = (with_settings(facts, source.calibrated) if source.record else facts).deployment()
            check_draft(deployment, flag_of)
            if options.tp_sizes:
                check_split(deployment.model, tp)  # the user's own size is refused, where one of ours is ruled out
            lengths = goal.traffic.mean_prompt, goal.traffic.mean_output
            hits = {"cached_share": goal.traffic.best_cached_share, "prefix_tokens": goal.traffic.common_tokens}
            yield Layout(Scenario(deployment, source.choose(deployment).factors, *lengths, False, **hits), offer.price)


def _planned(fleet: Fleet, goal: Goal, source: FactorSource, utilization: float) -> PlannedFleet:
    deployment, traffic = fleet.layout.replica.deployment, goal.traffic
    run = fleet.trial.run if fleet.trial else None
    return PlannedFleet(
        deployment=structs.replace(setup_of(deployment), replicas=fleet.replicas),
        gpus=fleet.gpus,
        usd_per_hour=fleet.usd_per_hour,
        usd_per_mtok=usd_per_mtok(fleet.usd_per_hour, traffic.rate * traffic.mean_output, utilization),
        load=fleet.load(traffic.rate),
        ttft_ms=run.ttft_ms if run else None,
        tpot_ms=run.tpot_ms if run else None,
        bounds=run.slo.bounds if run and run.slo else [],
        cached_share=(run and run.cached_share) or 0.0,
        simulated_requests=(run.measured_requests or 0) if run else 0,
        factors=source.choose(deployment).used,
    )


def _ruled_out(rejection: Rejection) -> RuledOut:
    deployment = rejection.layout.replica.deployment
    return RuledOut(
        gpu=deployment.gpu.id,
        dtype=deployment.dtype,
        tp=deployment.tp,
        cause=rejection.cause,
        reason=rejection.reason,
        usd_per_hour=rejection.usd_per_hour,
    )


def _api_prices(options: PlanOptions) -> tuple[float, float] | None:
    """USD for a million prompt tokens and a million output tokens."""
    if options.api_price is None:
        if options.api_prompt_price is not None:
            raise InputError("--api-prompt-price needs the price of output tokens too. Add --api-price.")
        return None
    return options.api_prompt_price or 0.0, options.api_price


def _against_api(fleet: Fleet, goal: Goal, utilization: float, prompt_usd: float, output_usd: float) -> ApiComparison:
    traffic = goal.traffic
    per_mtok = output_usd + prompt_usd * traffic.mean_prompt / traffic.mean_output
    full_usd_per_hour = per_mtok * traffic.rate * traffic.mean_output * 3600 / 1e6
    return ApiComparison(
        usd_per_mtok=per_mtok,
        usd_per_hour=full_usd_per_hour * utilization,
        break_even_utilization=fleet.usd_per_hour / full_usd_per_hour,
    )


def _notices(outcome: Ranking, goal: Goal) -> Iterator[Notice]:
    if any(rejection.cause == "untried" for rejection in outcome.rejections):
        message = "The search ran out of time before it simulated every layout that might be cheaper."
        yield Notice("search_cut_short", f"{message} Narrow it with --gpu, --dtype or --tp.")
    for fleet in outcome.fleets[:1]:
        deployment = fleet.layout.replica.deployment
        yield from hardware_notices(deployment.gpu, deployment.replica_gpus)
        requests = (fleet.trial.run.measured_requests or 0) if fleet.trial else 0
        for bound in fleet.trial.run.slo.bounds if fleet.trial and fleet.trial.run.slo else []:
            if (spare := 1 - (bound.value_ms or 0) / bound.limit_ms) < _THIN_MARGIN:
                message = f"The winner meets {bound.metric}.{bound.statistic} with only {spare:.1%} to spare."
                yield Notice(
                    "thin_margin", f"{message} The model may be off by more: verify it, or plan for a tighter bound."
                )
        if requests < _FEW_REQUESTS and any(bound.statistic != "mean" for bound in goal.slo):
            yield Notice("few_requests", f"The winner's percentiles rest on only {requests:,} simulated requests.")
