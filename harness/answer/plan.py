"""The cheapest deployment that meets a target."""

from collections.abc import Iterator
from itertools import product

from msgspec import structs

from roofcal.calibration.decide.planning import Fleet, Goal, Layout, Ranking, Rejection, search
from roofcal.calibration.model.memory import check_deployment, splits
from roofcal.calibration.model.scenario import Scenario, usd_per_mtok
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, default_kv_dtype, parse_dtype
from roofcal.calibration.specs.engines import parse_engine
from roofcal.harness.answer.calibrated import Wanted, closest, known_engine, recorded_model, with_server_limits
from roofcal.harness.answer.factor_source import FactorSource, factor_source
from roofcal.harness.answer.plan_goal import read_goal, verify_command
from roofcal.harness.answer.plan_output import ApiComparison, PlannedFleet, PlanOptions, PlanOutput, Price, RuledOut
from roofcal.harness.answer.prices import SAMPLE_PRICES_NOTED, Offer, offers
from roofcal.harness.answer.question import given, hardware_notices, listed, parse_clients, setup_of
from roofcal.harness.resolve import MOST_TP, checkpoint_dtype, resolve_model
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError
from roofcal.results.metrics.slo import slo_text
from roofcal.results.readers.quantities import parse_count, parse_number, parse_share
from roofcal.results.schema.findings import Notice

_TP_SIZES = (1, 2, 4, 8)
_THIN_MARGIN = 0.1
_FEW_REQUESTS = 500  # five of them above a p99


def run_plan(options: PlanOptions, progress: Progress = silent) -> PlanOutput:
    """That nothing meets the target is an answer, with no plans. Only unusable input raises InputError."""
    source = factor_source(options)
    cards = offers(options.gpu, options.price)
    utilization = given(options.utilization, "--utilization", parse_share) or 1.0
    api_prices = _api_prices(options)
    goal, notices = read_goal(options)
    layouts = list(_layouts(options, cards, source, goal))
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
        prices={card.gpu.id: Price(card.price, SAMPLE_PRICES_NOTED if card.sample else None) for card in cards},
        factors=source.choose(shown).used,
        warnings=[*source.warnings(source.choose(shown).used), *notices, *_notices(outcome, goal)],
    )
    if best:
        gpu = next(card.name for card in cards if card.gpu is shown.gpu)
        answer.verify_command = verify_command(best, gpu, options.model or shown.model.name, goal, options)
        answer.api = api_prices and _against_api(best, goal, utilization, *api_prices)
    return answer


def _named(layout: Layout) -> str:
    deployment = layout.replica.deployment
    return f"{deployment.gpu.id} in {deployment.dtype} at TP {deployment.tp}"


def _subject(options: PlanOptions, source: FactorSource) -> tuple[ModelShape, str | None, str | None]:
    """The model, its checkpoint's precision and the engine. A record supplies those that the flags leave out."""
    engine = None if options.engine is None else parse_engine(options.engine)
    named = None if options.model is None else resolve_model(options.model)
    if source.record is None:
        if named is None:
            raise InputError("no model was named. Add --model, such as --model llama-3.1-8b.")
        return *named, engine
    match = closest(source.calibrated, Wanted(model=named[0].name if named else None, engine=engine))
    if named is None and len({entry.on.model for entry in source.calibrated}) > 1:
        raise InputError(f"record {source.record.id} fits several models. Choose with --model or --series.")
    return *(named or (recorded_model(source.record, match), match.on.dtype)), engine or known_engine(match.on.engine)


def _dtypes(options: PlanOptions, shape: ModelShape, hint: str | None, gpu: Gpu) -> list[str]:
    """Unless told: the checkpoint's own precision, and fp8. Four bits cost accuracy, so they are the user's call."""
    if named := listed(options.dtype, "--dtype", parse_dtype):
        return list(dict.fromkeys(named))
    own = checkpoint_dtype(shape, "bf16" if hint == "fp32" else hint, gpu)
    return [own, "fp8"] if bytes_per_weight(own) > 1 else [own]


def _layouts(options: PlanOptions, cards: list[Offer], source: FactorSource, goal: Goal) -> Iterator[Layout]:
    shape, hint, engine = _subject(options, source)
    kv_dtype = options.cache_dtype()
    sizes = listed(options.tp, "--tp", lambda text, flag: parse_count(text, flag, most=MOST_TP))
    told = {
        "max_batch": given(options.max_batch, "--max-batch", parse_clients),
        "chunked_prefill": options.chunked_prefill,
    }
    for card in cards:
        for dtype, tp in product(_dtypes(options, shape, hint, card.gpu), dict.fromkeys(sizes or _TP_SIZES)):
            cache = kv_dtype or default_kv_dtype(dtype, engine)
            deployment = Deployment(model=shape, gpu=card.gpu, dtype=dtype, kv_dtype=cache, tp=tp, engine=engine)
            if sizes and not splits(shape, tp):
                check_deployment(deployment)  # the user's own size is refused, where one of ours is ruled out
            if source.record:
                deployment = with_server_limits(deployment, source.calibrated)
            deployment = structs.replace(deployment, **{name: it for name, it in told.items() if it is not None})
            lengths = goal.traffic.mean_prompt, goal.traffic.mean_output
            yield Layout(Scenario(deployment, source.choose(deployment).factors, *lengths), card.price)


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
    prompt = parse_number(options.api_prompt_price or 0, "--api-prompt-price", allow_zero=True, most=1e4)
    return prompt, parse_number(options.api_price, "--api-price", most=1e4)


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
        yield from hardware_notices(deployment.gpu, deployment.tp)
        requests = (fleet.trial.run.measured_requests or 0) if fleet.trial else 0
        for bound in fleet.trial.run.slo.bounds if fleet.trial and fleet.trial.run.slo else []:
            if (spare := 1 - (bound.value_ms or 0) / bound.limit_ms) < _THIN_MARGIN:
                message = f"The winner meets {bound.metric}.{bound.statistic} with only {spare:.1%} to spare."
                yield Notice(
                    "thin_margin", f"{message} The model may be off by more: verify it, or plan for a tighter bound."
                )
        if requests < _FEW_REQUESTS and any(bound.statistic != "mean" for bound in goal.slo):
            yield Notice("few_requests", f"The winner's percentiles rest on only {requests:,} simulated requests.")
