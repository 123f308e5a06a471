"""`roofcal check`: the verdict first, then the evidence."""

from collections.abc import Iterator

from roofcal.calibration.decide.verdict import CheckOutput, Claim, Translation
from roofcal.calibration.model.ceiling import Ceiling
from roofcal.calibration.specs.facts import flag_of
from roofcal.harness.terminal import say, show_warnings, table
from roofcal.harness.views.layout import facts
from roofcal.harness.views.predict import show_factors
from roofcal.results.labels import hardware_label
from roofcal.results.text import counted, dollars, figure, gigabytes

_STYLES = {"impossible": "bold red", "implausible": "bold yellow", "underspecified": "bold", "plausible": "bold green"}
_MISSING = {
    "gpu": "the GPU",
    "tp": "the number of GPUs",
    "model": "the model",
    "dtype": "precision",
    "concurrency": "concurrency",
    "prompt_tokens": "prompt length",
    "output_tokens": "output length",
    "mlperf_prompt_tokens": "its mean prompt length",
}


def show_check(answer: CheckOutput) -> None:
    if low := answer.low_end:
        say(f"{low.verdict.capitalize()} at the low end: {low.reason}", _STYLES[low.verdict])
    say(f"{answer.verdict.capitalize()}{' at the high end' * bool(low)}: {answer.reason}", _STYLES[answer.verdict])
    say()
    facts(_evidence(answer))
    if answer.explanations:
        say()
        for explanation in answer.explanations:
            say(explanation)
    if answer.mlperf and answer.mlperf.output_tok_s is not None:
        say()
        _show_translation(answer, answer.mlperf)
    if answer.factors:
        say()
        show_factors(answer.factors)
    show_warnings(answer.warnings)


def _evidence(answer: CheckOutput) -> Iterator[tuple[str, str]]:
    claim, limit = answer.claim, answer.ceiling
    if result := answer.mlperf:
        bounds = f"under the SLO {result.slo}" if result.slo else "with no SLO"
        yield "Result", f"MLPerf {result.scenario.capitalize()}, {figure(result.req_s)} req/s {bounds}"
    yield "Claim", _claim(claim, counted_gpus="tp" not in answer.missing)
    if limit and limit.tok_s:
        best = "at best " if answer.missing else ""
        yield "Ceiling", f"{best}{figure(limit.tok_s)} tok/s: {_cause(limit)}"
        if answer.verdict != "underspecified":
            mbu, mfu = (figure((share or 0) * 100, 2) for share in (answer.implied_mbu, answer.implied_mfu))
            least = "at least " if answer.missing or answer.mlperf else ""
            yield "Implies", f"{least}{mbu}% of peak bandwidth and {mfu}% of dense peak FLOP/s"
        else:
            yield "Implies", f"at least {figure(claim.tok_s / limit.tok_s * 100, 2)}% of the ceiling"
    if answer.missing:
        yield "Not stated", ", ".join(f"{_MISSING[name]} ({flag_of(name)})" for name in answer.missing)
    if answer.assumptions:
        yield "Assumed", ", ".join(answer.assumptions)
    if answer.mlperf and answer.mlperf.discounts:
        return  # the rest is about the user's conditions, and follows the discounts
    if answer.expected_tok_s:
        plainly = " without speculative decoding" if claim.speculative and not answer.expected_speculates else ""
        ends = " to ".join(figure(end, 2) for end in answer.expected_range_tok_s or ())
        yield "Predicted", f"{figure(answer.expected_tok_s)} tok/s{plainly}" + (ends and f" (95%: {ends})")
    if answer.usd_per_mtok:
        yield "Cost", f"{_cost(answer)}, if the claim holds"


def _cost(answer: CheckOutput) -> str:
    busy = "" if answer.utilization == 1 else f" at {answer.utilization * 100:.3g}% utilisation"
    return f"{dollars(answer.usd_per_mtok)}/M output tokens{busy}"


def _claim(claim: Claim, counted_gpus: bool) -> str:
    hardware = claim.gpu and (hardware_label(claim.gpu, claim.sizes) if counted_gpus else claim.gpu)
    subject = {"{:,.15g} tok/s": claim.tok_s, "of {}": claim.model, "in {}": claim.dtype, "on {}": hardware}
    load = {
        "{} KV cache": claim.kv_dtype,
        "{}": claim.concurrency and f"concurrency {claim.concurrency:,}",
        "{:,} input tokens": claim.prompt_tokens,
        "{:,} output tokens": claim.output_tokens,
        "{:g} tokens per step": claim.speculative,
        "{:.0%} cache hits": claim.cached_share,
    }
    first, rest = ([form.format(value) for form, value in part.items() if value] for part in (subject, load))
    return ", ".join([" ".join(first), *rest])


def _cause(limit: Ceiling) -> str:
    if limit.bound == "compute":
        flops, peak = figure(limit.token_flops / 1e9), figure(limit.flops_per_s / 1e12)
        return f"an output token takes {flops} GFLOP with its prefill, at a dense peak of {peak} TFLOP/s"
    full = ", the most that fits in memory" if limit.bound == "capacity" else ""
    return (
        f"each step reads {gigabytes(limit.step_bytes)} at {figure(limit.bytes_per_s / 1e12)} TB/s "
        f"for a batch of {limit.batch:,.0f}{full}"
    )


def _show_translation(answer: CheckOutput, result: Translation) -> None:
    if not result.discounts:
        say("To translate it, add your --prompt-tokens, --output-tokens, --dtype or --slo.")
        return
    gpus = answer.claim.gpus
    rows = [["published", "", "", figure(answer.claim.tok_s), figure(answer.claim.tok_s / gpus), ""]]
    for step in result.discounts:
        speeds = figure(step.output_tok_s), figure(step.output_tok_s / gpus)
        rows.append([step.change, step.to, f"x {step.factor:.2f}", *speeds, str(step.tp or "-")])
    table(["change", "to", "ratio", "output tok/s", "per GPU", "best TP"], rows, "ll")
    say()
    if not result.output_tok_s:
        say(f"No layout of {counted(gpus, 'GPU')} fits the model and meets the SLO under your conditions.", "red")
        return
    cost = f", for {_cost(answer)}" if answer.usd_per_mtok else ""
    say(f"With the same tuning, your conditions give {figure(result.output_tok_s)} tok/s{cost}.")
    if answer.expected_tok_s:
        say(f"Ignoring the MLPerf result, the model predicts {figure(answer.expected_tok_s)} tok/s.")
    if any(step.change == "latency" for step in result.discounts):
        say("The SLO is applied to mean latencies here, which is optimistic. `roofcal plan` simulates percentiles.")
