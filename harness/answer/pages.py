"""Turn the answers of `predict` and `plan` into the plain data of their HTML page, and write it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from roofcal.calibration.decide.fleet import Fleet, Layout
from roofcal.calibration.decide.what_if import doubling_batches
from roofcal.harness.answer.phrases import HOURS_A_MONTH, factor_notes
from roofcal.harness.answer.plan_output import PlannedFleet, PlanOutput
from roofcal.harness.answer.predict import run_predict
from roofcal.harness.answer.predict_output import PredictedRow, PredictOutput
from roofcal.harness.answer.prices import SAMPLE_PRICES, SAMPLE_PRICES_NOTED
from roofcal.harness.answer.question import Setup, setup_of
from roofcal.harness.flags.answer import PredictOptions
from roofcal.results.errors import InputError
from roofcal.results.figures import Shown
from roofcal.results.health import Headline
from roofcal.results.labels import token_lengths
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.report.decision_page import CostPoint, Decision, Load, decision_report
from roofcal.results.store.archive import write_output
from roofcal.results.text import counted, dollars, figure

_STEPS = 32


def _write(path: Path, decision: Decision) -> None:
    try:
        write_output(path, decision_report(decision).encode(errors="replace"))
    except OSError as error:
        raise InputError(f"--report cannot write {path}: {error.strerror}. Give another file.") from error


def _named(setup: Setup) -> str:
    return f"{setup.hardware} in {setup.dtype}" + f", {setup.kv_dtype} KV cache" * (setup.kv_dtype != setup.dtype)


def _price_note(gpu: str, usd: float, sample: bool) -> str:
    whose = f"a sample price of {SAMPLE_PRICES_NOTED}" if sample else "your price"
    return f"{gpu} costs {dollars(usd)} per GPU-hour: {whose}."


def write_prediction(path: Path, options: PredictOptions, answer: PredictOutput) -> None:
    setup, lengths = answer.deployment, token_lengths(answer.prompt_tokens, answer.output_tokens)
    whole = options.changed(rate=None, concurrency=None)
    choices, notes = _across_gpus(whole, setup.gpu)
    page = Decision(
        command="predict",
        subject=f"{setup.model} on {_named(setup)}, {lengths}",
        headline=Headline("bad", "The model does not fit", "These GPUs cannot hold the weights and one request."),
        choices=choices,
        notes=[*factor_notes(answer.factors), *notes],
        warnings=answer.warnings,
    )
    if answer.fits:
        rows = run_predict(whole).rows if options.rate or options.concurrency else answer.rows
        page = _with_figures(page, answer, rows)
    _write(path, page)


def _with_figures(page: Decision, answer: PredictOutput, curve: Sequence[PredictedRow]) -> Decision:
    """Describe the busiest load asked for. The winner is the cheapest choice that is as fast for each user."""
    row = max(answer.rows, key=lambda it: (not it.saturated, it.concurrency))
    gpu, usd = answer.deployment.gpu, row.usd_per_mtok
    own = [CostPoint(gpu, "this deployment", row.user_tok_s, usd)] if usd else []
    as_fast = (it for it in (*own, *page.choices) if it.user_tok_s >= 0.999 * row.user_tok_s)
    winner = min(as_fast, key=lambda it: it.usd_per_mtok, default=None)
    load = f"{row.rate:g} req/s" if row.rate else f"concurrency {row.concurrency:,.0f}"
    detail = "The server is saturated at this load. " * row.saturated
    if winner:
        detail += f"The cheapest point charted with {figure(row.user_tok_s)} tok/s/user or more is {winner.name}: "
        detail += f"{dollars(winner.usd_per_mtok)} per M output tokens."
    tiles = [
        Shown("Speed per user", figure(row.user_tok_s), "tok/s/user", f"at {load}"),
        Shown("Mean TTFT", figure(row.ttft_ms), "ms", f"at {load}"),
        Shown("Peak throughput", figure(answer.peak_tok_s), "output tok/s", f"max batch {answer.max_batch:,}"),
    ]
    if usd:
        tiles.append(Shown("Cost", dollars(usd), "per M output tokens", f"at {load}"))
    table = [["Concurrency", "req/s", "Output tok/s", "tok/s/user", "TTFT, ms", "TPOT, ms", "$/M out", "Bound"]]
    for it in answer.rows:
        values = (it.req_s, it.output_tok_s, it.user_tok_s, it.ttft_ms, it.tpot_ms, it.usd_per_mtok)
        table.append([f"{it.concurrency:,.0f}", *map(figure, values), it.bound])
    title = f"{figure(row.output_tok_s)} output tok/s at {load}"
    headline = Headline("warn" if row.saturated else "plain", title, detail)
    loads = [Load(it.concurrency, it.output_tok_s, it.ttft_ms, it.tpot_ms, it.bound) for it in curve]
    return replace(page, headline=headline, tiles=tiles, loads=loads, winner=winner, table=table)


def _across_gpus(options: PredictOptions, own: str) -> tuple[list[CostPoint], list[str]]:
    """Predict the same deployment on its own GPU and the usual three, at a larger TP size where it does not fit."""
    choices, notes = [], []
    for gpu in dict.fromkeys([own, *SAMPLE_PRICES]):
        given = options.price if gpu == own else None
        if (price := given or SAMPLE_PRICES.get(gpu)) is None:
            notes.append(f"{gpu} has no sample price, so its cost is not charted. Give --price.")
            continue
        try:
            asked = options.changed(price=price, **({} if gpu == own else {"gpu": gpu, "kv_tokens": None}))
            answer = run_predict(asked)
            if tp := next((it.value for it in answer.what_if if it.change == "tp"), None):
                asked = asked.changed(tp=tp)
                answer = run_predict(asked)
            if answer.fits:  # doubling steps are too coarse to say which GPU is the cheapest at one speed
                most = answer.rows[-1].concurrency
                steps = {round(most ** (step / _STEPS)) for step in range(_STEPS + 1)}
                answer = run_predict(asked.changed(concurrency=sorted(steps)))
        except InputError as error:
            notes.append(f"{gpu} is not charted: {error}")
            continue
        name, doubt = _named(answer.deployment), answer.factors.extrapolation
        choices += [
            CostPoint(gpu, f"{name}, concurrency {it.concurrency:,.0f}", it.user_tok_s, it.usd_per_mtok)
            for it in answer.rows
            if it.usd_per_mtok
        ]
        note = _price_note(gpu, price, not given) + " Its curve is an extrapolation." * bool(doubt)
        notes.append(note if answer.fits else f"{gpu} is not charted: the model does not fit.")
    return choices, notes


def _layout_choices(layout: Layout, utilization: float) -> Iterator[CostPoint]:
    scenario, deployment = layout.replica, layout.deployment
    name, usd_per_hour = _named(setup_of(deployment)), layout.price * deployment.gpus
    for clients in doubling_batches(scenario.max_concurrency):
        if (point := scenario.at(concurrency=clients)).tpot_s:
            cost = usd_per_mtok(usd_per_hour, point.output_tok_s, utilization)
            yield CostPoint(deployment.gpu.id, f"{name}, concurrency {clients:,}", 1 / point.tpot_s, cost)


def write_plan(path: Path, answer: PlanOutput, layouts: Sequence[Layout], best: Fleet | None) -> None:
    """Write a plan's page. `layouts` are those that can run the model, whether or not they meet the target."""
    target = f"{answer.rate:,.4g} req/s, {token_lengths(answer.prompt_tokens, answer.output_tokens)}"
    prices = [_price_note(gpu, it.usd, bool(it.sample_of)) for gpu, it in answer.prices.items()]
    curves = "Each GPU's curve is the best of its layouts in a closed loop, with no SLO. The winner is a whole fleet "
    curves += "under your traffic and SLO, with headroom, so it can lie above the frontier."
    page = Decision(
        command="plan",
        subject=f"{answer.model} at {target}" + f", SLO {answer.slo}" * bool(answer.slo),
        headline=Headline("bad", "No layout meets the target", "Relax the SLO, or widen --gpu, --dtype or --tp."),
        choices=[choice for layout in layouts for choice in _layout_choices(layout, answer.utilization)],
        notes=[*factor_notes(answer.factors), curves, *prices],
        warnings=answer.warnings,
    )
    _write(path, _with_winner(page, answer, best) if best else page)


def _with_winner(page: Decision, answer: PlanOutput, best: Fleet) -> Decision:
    plan, scenario = answer.plans[0], replace(best.layout.replica, deployment=best.deployment)
    name, tpot_ms = _named(plan.deployment), plan.tpot_ms and plan.tpot_ms.mean
    points = [(clients, scenario.at(concurrency=clients)) for clients in doubling_batches(scenario.max_concurrency)]
    detail = f"It meets the target in simulation, at {plan.load:.0%} of its capacity."
    detail += " Its precisions are narrower than the checkpoint's, which can cost accuracy." * bool(plan.quantized)
    if answer.pools and (pooled := answer.pools.plan):
        detail += f" Separate prefill and decode pools cost less: {dollars(pooled.usd_per_hour)}/hour (--pools)."
    titles = ["Fleet", "$/hour", "$/M out", "Of capacity", "p99 TTFT, ms", "p99 TPOT, ms"]
    return replace(
        page,
        headline=Headline("good", f"Cheapest: {name}, {dollars(plan.usd_per_hour)}/hour", detail),
        tiles=list(_plan_tiles(answer, plan)),
        loads=[Load(n, it.output_tok_s, it.ttft_s * 1e3, it.tpot_s * 1e3, scenario.bound(it)) for n, it in points],
        winner=CostPoint(plan.deployment.gpu, name, 1e3 / tpot_ms, plan.usd_per_mtok) if tpot_ms else None,
        table=[titles, *map(_plan_row, answer.plans)],
        notes=[*page.notes, *([f"Serve it with `{answer.serve_command}`"] if answer.serve_command else [])],
    )


def _plan_tiles(answer: PlanOutput, plan: PlannedFleet) -> Iterator[Shown]:
    yield Shown(
        "Bill", dollars(plan.usd_per_hour * HOURS_A_MONTH), "per month", f"{counted(plan.gpus, 'GPU')}, always on"
    )
    yield Shown("Cost", dollars(plan.usd_per_mtok), "per M output tokens")
    for bound in plan.bounds:
        label = f"{bound.metric.upper()} {bound.statistic}"
        yield Shown(label, figure(bound.value_ms), "ms", f"within the SLO of {bound.limit_ms:,.4g} ms")
    if day := answer.daily:
        yield Shown(
            "Autoscaled", dollars(day.autoscaled.usd_per_day), "per day", f"{dollars(day.fixed.usd_per_day)} fixed"
        )


def _plan_row(plan: PlannedFleet) -> list[str]:
    tails = (figure(latency.p99 if latency else None) for latency in (plan.ttft_ms, plan.tpot_ms))
    return [_named(plan.deployment), f"{plan.usd_per_hour:,.2f}", figure(plan.usd_per_mtok), f"{plan.load:.0%}", *tails]
