"""`roofcal plan`: the winner, the ranking, what was ruled out, and how to verify it."""

from collections import defaultdict
from collections.abc import Iterator

from roofcal.harness.answer.plan_output import PlannedFleet, PlanOutput, RuledOut
from roofcal.harness.answer.question import HOURS_A_MONTH
from roofcal.harness.terminal import heading, say, show_warnings, table
from roofcal.harness.views.layout import facts
from roofcal.harness.views.phrases import engine_name, source_name
from roofcal.results.labels import gpu_layout, token_lengths
from roofcal.results.text import dollars, figure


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
        say(f"No layout meets the target. {advice}", "bold red")
    if answer.ruled_out:
        heading("Ruled out")
        facts(_ruled_out(answer.ruled_out))
    say()
    facts(_basis(answer))
    if reasons := {plan.factors.extrapolation for plan in answer.plans} - {None}:
        reason = reasons.pop() if len(reasons) == 1 else "the factors were not measured on that setup"
        say(f"* An extrapolation: {reason}.", "yellow")
    show_warnings(answer.warnings)
    if answer.verify_command:
        heading("To verify the cheapest layout, run this with your server's URL")
        say(answer.verify_command)


def _latencies(plan: PlannedFleet) -> dict[str, float | None]:
    """List each latency that the SLO names, and p99 TTFT and TPOT if it does not name them."""
    bounded = {bound.metric for bound in plan.bounds}
    usual = {"ttft": plan.ttft_ms, "tpot": plan.tpot_ms}
    figures = {f"{name.upper()} p99 ms": it.p99 if it else None for name, it in usual.items() if name not in bounded}
    figures |= {f"{bound.metric.upper()} {bound.statistic} ms": bound.value_ms for bound in plan.bounds}
    return dict(sorted(figures.items(), reverse=True))


def _show_ranking(answer: PlanOutput) -> None:
    best = answer.plans[0]
    setup = best.deployment
    spare = best.gpus - setup.tp * setup.replicas
    say(
        f"Cheapest: {gpu_layout(setup.gpu, setup.tp, setup.replicas)} in {setup.dtype} "
        f"with a {setup.kv_dtype} KV cache, {dollars(best.usd_per_hour)}/hour, "
        f"{dollars(best.usd_per_hour * HOURS_A_MONTH)}/month" + (f", with {spare} idle" if spare else ""),
        "bold",
    )
    say()
    rows = [
        [
            plan.deployment.gpu + ("*" if plan.factors.extrapolation else ""),
            plan.deployment.dtype,
            *(f"{count:,}" for count in (plan.deployment.tp, plan.deployment.replicas, plan.gpus)),
            f"{plan.usd_per_hour:,.2f}",
            figure(plan.usd_per_mtok),
            f"{plan.load:.0%}",
            *map(figure, _latencies(plan).values()),
        ]
        for plan in answer.plans
    ]
    table(
        ["GPU", "weights", "TP", "replicas", "GPUs", "$/hour", "$/M out", "of capacity", *_latencies(best)], rows, "ll"
    )


def _ruled_out(entries: list[RuledOut]) -> Iterator[tuple[str, str]]:
    """A line for each GPU and precision."""
    kinds: defaultdict[str, defaultdict[str, list[RuledOut]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        kinds[f"{entry.gpu} {entry.dtype}"][entry.cause].append(entry)
    for kind, causes in kinds.items():
        yield kind, "; ".join(map(_grouped, causes.values()))


def _grouped(group: list[RuledOut]) -> str:
    """Describe the TP sizes that fail for one cause, by the largest, which comes closest."""
    last, sizes = group[-1], f"TP {', '.join(str(entry.tp) for entry in group)}"
    if costs := [entry.usd_per_hour for entry in group if entry.usd_per_hour]:
        return f"{sizes}: no cheaper, from {dollars(min(costs))}/hour"
    if last.cause == "precision":
        return last.reason
    return f"{sizes}: {last.reason}{f' at TP {last.tp}' if group[0].reason != last.reason else ''}"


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
    yield (
        "Assumed",
        ", ".join([*terms, f"load at most {answer.max_load * 100:.3g}% of capacity", f"{answer.routing} routing"]),
    )
    engine = engine_name(answer.engine)
    yield (
        "Latencies",
        f"{'simulated' if answer.plans else 'predicted'} under {engine} with {source_name(answer.factors)}",
    )
    if api := answer.api:
        yield (
            "API",
            f"{dollars(api.usd_per_hour)}/hour, or {dollars(api.usd_per_mtok)}/M output tokens, input tokens included",
        )
        yield "Break-even", _break_even(api.break_even_utilization, answer.rate)


def _break_even(utilization: float, rate: float) -> str:
    share = f"{figure(utilization * 100, 2)}% utilisation"
    if utilization > 1:
        return f"never: renting would need {share}, so the API is cheaper"
    return f"{share}: renting is cheaper above a mean of {figure(utilization * rate)} req/s"
