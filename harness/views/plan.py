"""`roofcal plan`: the winner, the ranking, what was ruled out, and how to verify it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import get_args

from roofcal.calibration.decide.planning import Cause
from roofcal.harness.answer.phrases import HOURS_A_MONTH, engine_name, source_name
from roofcal.harness.answer.plan_output import DailyCost, PlannedFleet, PlanOutput, RuledOut
from roofcal.harness.terminal import heading, say, show_warnings
from roofcal.harness.views.layout import columns, facts
from roofcal.results.labels import token_lengths, worker_layout
from roofcal.results.schema.conditions import total_gpus
from roofcal.results.text import dollars, figure

_LOSSY = "!"
_MOST_CHANGES = 24


def show_plan(answer: PlanOutput) -> None:
    lengths = token_lengths(answer.prompt_tokens, answer.output_tokens)
    rate = f"{answer.rate:,.0f}" if answer.rate >= 1000 else f"{answer.rate:.4g}"
    within = f", SLO {answer.slo}" if answer.slo else ""
    say(f"{answer.model} at {rate} req/s, {lengths}{within}")
    say()
    if answer.plans:
        _show_ranking(answer)
    else:
        untried = any(entry.cause == "untried" for entry in answer.ruled_out)
        advice = "The search did not finish." if untried else "Relax the SLO, or widen --gpu, --dtype or --tp."
        pooled = answer.pools and answer.pools.pays
        say(f"No layout{' of one pool' if pooled else ''} meets the target. {advice}", "bold red")
    if verdict := _pools_verdict(answer):
        say()
        say(verdict, "bold" if answer.pools and answer.pools.pays else "")
    if answer.daily:
        _show_day(answer.daily)
    if ruled_out := list(_ruled_out(answer)):
        heading("Ruled out")
        facts(ruled_out)
    say()
    facts(_basis(answer))
    if reasons := {plan.factors.extrapolation for plan in answer.plans} - {None}:
        reason = reasons.pop() if len(reasons) == 1 else "the factors were not measured on that setup"
        say(f"* An extrapolation: {reason}.", "yellow")
    show_warnings(answer.warnings)
    if answer.plans:
        _show_commands(answer)
    if answer.verify_command:
        heading("To verify the cheapest layout, run this with your server's URL")
        say(answer.verify_command)


def _show_commands(answer: PlanOutput) -> None:
    heading("To serve the cheapest layout")
    for command in filter(None, [answer.prefill_serve_command, answer.serve_command]):
        say(command)
    for note in answer.serve_notes:
        say(f"# {note}")


def _latencies(plan: PlannedFleet) -> dict[str, float | None]:
    """List each latency that the SLO names, and p99 TTFT and TPOT if it does not name them."""
    bounded = {bound.metric for bound in plan.bounds}
    usual = {"ttft": plan.ttft_ms, "tpot": plan.tpot_ms}
    figures = {f"{name.upper()} p99 ms": it.p99 if it else None for name, it in usual.items() if name not in bounded}
    figures |= {f"{bound.metric.upper()} {bound.statistic} ms": bound.value_ms for bound in plan.bounds}
    return dict(sorted(figures.items(), reverse=True))


def _described(plan: PlannedFleet) -> str:
    setup = plan.deployment
    article = "an" if setup.kv_dtype[0] in "fin" else "a"
    cache = f"{article} {setup.kv_dtype} KV cache"
    return f"{setup.hardware} in {setup.dtype} with {cache}, {dollars(plan.usd_per_hour)}/hour"


def _show_ranking(answer: PlanOutput) -> None:
    best, plans = answer.plans[0], answer.plans
    spare = best.gpus - total_gpus(best.deployment.sizes)
    title = "Cheapest in one pool" if answer.pools and answer.pools.pays else "Cheapest"
    monthly = f"{dollars(best.usd_per_hour * HOURS_A_MONTH)}/month"
    say(f"{title}: {_described(best)}, {monthly}" + (f", with {spare} idle" if spare else ""), "bold")
    if (bill := best.usd_per_hour_range) and bill[0] < bill[1]:
        say(f"Within the model's error, this load may need {dollars(bill[0])} to {dollars(bill[1])}/hour of such GPUs.")
    say()
    setups, latencies = [plan.deployment for plan in plans], [_latencies(plan) for plan in plans]
    cells = {
        "GPU": [plan.deployment.gpu + "*" * bool(plan.factors.extrapolation) for plan in plans],
        "weights": [plan.deployment.dtype + _LOSSY * ("weights" in plan.quantized) for plan in plans],
        "KV": [plan.deployment.kv_dtype + _LOSSY * ("kv_cache" in plan.quantized) for plan in plans],
    }
    if best.deployment.prefill_workers:
        cells |= {pool: [_pool(setup.sizes, pool) for setup in setups] for pool in ("prefill", "decode")}
    else:
        for name, title in {"tp": "TP", "ep": "EP", "attention_dp": "attn DP", "pp": "PP"}.items():
            if name == "tp" or any(setup.sizes[name] > 1 for setup in setups):
                cells[title] = [str(setup.sizes[name]) for setup in setups]
    cells |= {
        "replicas": [f"{setup.replicas:,}" for setup in setups],
        "GPUs": [f"{plan.gpus:,}" for plan in plans],
        "$/hour": [f"{plan.usd_per_hour:,.2f}" for plan in plans],
        "$/M out": [figure(plan.usd_per_mtok) for plan in plans],
        "of capacity": [f"{plan.load:.0%}" for plan in plans],
    }
    cells |= {title: [figure(row[title]) for row in latencies] for title in latencies[0]}
    columns(cells, "lllll" if best.deployment.prefill_workers else "lll")
    if any(plan.quantized for plan in plans):
        say(f"{_LOSSY} Narrower than the checkpoint, which can cost accuracy: evaluate it before you choose it.")


def _pool(sizes: dict[str, int], pool: str) -> str:
    return f"{sizes[f'{pool}_workers']:,} x {worker_layout(sizes, f'{pool}_') or 'TP 1'}"


def _pools_verdict(answer: PlanOutput) -> str | None:
    verdict, subject = answer.pools, "Separate prefill and decode pools"
    if verdict is None:
        return None
    if plan := verdict.plan:
        saved = f", {1 - plan.usd_per_hour / answer.plans[0].usd_per_hour:.0%} less" if answer.plans else ""
        lossy = " Its precisions can cost accuracy." * bool(plan.quantized)
        return f"{subject} pay: {_described(plan)}{saved}.{lossy} Add --pools to plan with them."
    if verdict.pays is None:
        return f"{subject} might pay, but their search did not finish. Add --pools to search only those."
    if verdict.from_usd_per_hour is None:
        return f"{subject} do not meet the target{'' if answer.plans else ' either'}."
    return f"{subject} do not pay: they cost {dollars(verdict.from_usd_per_hour)}/hour or more."


def _show_day(day: DailyCost) -> None:
    heading("A day of this traffic, in the cheapest layout")
    bills, gpus = (day.fixed, day.autoscaled), [period.gpus for period in day.periods]
    cells = {
        "fleet": ["fixed", "autoscaled"],
        "GPUs": [f"{max(gpus):,}", " to ".join(f"{it:,}" for it in sorted({min(gpus), max(gpus)}))],
        "GPU-hours": [figure(bill.gpu_hours) for bill in bills],
        "$/day": [f"{bill.usd_per_day:,.2f}" for bill in bills],
        "$/month": [f"{bill.usd_per_day * HOURS_A_MONTH / 24:,.0f}" for bill in bills],
        "$/M out": [figure(bill.usd_per_mtok) for bill in bills],
    }
    columns(cells)
    changes = [next(periods) for _, periods in groupby(day.periods, lambda period: period.gpus)]
    if 1 < len(changes) <= _MOST_CHANGES:
        say("Autoscaled GPUs: " + ", ".join(f"{it.gpus:,} from {_clock(it.start_hour)}" for it in changes))
    saved = 1 - day.autoscaled.usd_per_day / day.fixed.usd_per_day
    say(
        f"Autoscaling saves {saved:.0%}, before the time that replicas take to start."
        if saved > 1e-9
        else "Autoscaling saves nothing: no period can do with fewer GPUs."
    )
    if not day.all_simulated:
        say("Some periods were sized in proportion to a busier one, and not simulated.", "yellow")


def _clock(hour: float) -> str:
    return "{:02}:{:02}".format(*divmod(round(hour * 60), 60))


def _ruled_out(answer: PlanOutput) -> Iterator[tuple[str, str]]:
    """Write a line for each GPU and precision. An unranked TP size is described by its variant that came closest."""
    ranked = {(it.gpu, it.dtype, it.tp, it.pp) for it in (plan.deployment for plan in answer.plans)}
    for (gpu, dtype), entries in groupby(answer.ruled_out, lambda it: (it.gpu, it.dtype)):
        causes: defaultdict[str, list[RuledOut]] = defaultdict(list)
        for size, variants in groupby(entries, lambda it: (it.tp, it.pp)):
            closest = max(variants, key=lambda it: (get_args(Cause).index(it.cause), -(it.usd_per_hour or math.inf)))
            if (gpu, dtype, *size) not in ranked:
                causes[closest.cause].append(closest)
        if causes:
            own = (it.usd_per_hour for it in answer.plans if (it.deployment.gpu, it.deployment.dtype) == (gpu, dtype))
            ranked_usd = min(own, default=0.0)
            yield f"{gpu} {dtype}", "; ".join(_grouped(group, ranked_usd) for group in causes.values())


def _grouped(group: list[RuledOut], ranked_usd: float) -> str:
    """Describe the sizes that fail for one cause, by the largest, which comes closest."""
    last, plain = group[-1], ", ".join(str(entry.tp) for entry in group if entry.pp == 1)
    staged = [entry for entry in group if entry.pp > 1]
    pipelines = _size(staged[0]) if len(staged) == 1 else f"{len(staged)} pipelines" * bool(staged)
    sizes = " and ".join(filter(None, [plain and f"TP {plain}", pipelines]))
    if costs := [entry.usd_per_hour for entry in group if entry.usd_per_hour]:
        return f"{sizes}: no cheaper{' than the winner' * (min(costs) < ranked_usd)}, from {dollars(min(costs))}/hour"
    if last.cause == "precision":
        return last.reason
    last = max(group, key=lambda entry: (entry.pp == 1, entry.tp))
    return f"{sizes}: {last.reason}{f' at {_size(last)}' if len({it.reason for it in group}) > 1 else ''}"


def _size(entry: RuledOut) -> str:
    return f"TP {entry.tp}" + f" x PP {entry.pp}" * (entry.pp > 1)


def _basis(answer: PlanOutput) -> Iterator[tuple[str, str]]:
    for noted in dict.fromkeys(price.sample_of for price in answer.prices.values()):
        prices = ", ".join(f"{gpu} {dollars(it.usd)}" for gpu, it in answer.prices.items() if it.sample_of == noted)
        whose = f"sample prices of {noted}; give yours with --price" if noted else "yours"
        yield "Prices", f"{prices} per GPU-hour ({whose})"
    terms = [f"whole nodes of {answer.node_gpus}"] if answer.node_gpus > 1 else []
    terms += [f"traffic averages {answer.utilization * 100:.3g}% of this rate"] if answer.utilization < 1 else []
    if answer.draft_method:
        terms.append(f"{answer.draft_method} with an acceptance length of {figure(answer.acceptance_length)}")
    if answer.plans and (share := answer.plans[0].cached_share):
        yield "Cache hits", f"{share:.0%} of prompt tokens, in the cheapest layout"
    terms += [f"load at most {answer.max_load * 100:.3g}% of capacity", f"{answer.routing} routing"]
    yield "Assumed", ", ".join(terms)
    if answer.left_out:
        yield "Left out", "; ".join(answer.left_out)
    how = "simulated" if answer.plans else "predicted"
    yield "Latencies", f"{how} under {engine_name(answer.engine)} with {source_name(answer.factors)}"
    if api := answer.api:
        per_mtok = f"{dollars(api.usd_per_mtok)}/M output tokens, input tokens included"
        yield "API", f"{dollars(api.usd_per_hour)}/hour, or {per_mtok}"
        yield "Break-even", _break_even(api.break_even_utilization, answer.rate)


def _break_even(utilization: float, rate: float) -> str:
    share = f"{figure(utilization * 100, 2)}% utilisation"
    if utilization > 1:
        return f"never: renting would need {share}, so the API is cheaper"
    return f"{share}: renting is cheaper above a mean of {figure(utilization * rate)} req/s"
