"""The warnings of a watch: what its traffic could not measure, what changed, and what was wrong with the metrics."""

from collections.abc import Iterator, Sequence

from roofcal.calibration.model.limits import limits
from roofcal.calibration.server.notices import above_peak
from roofcal.calibration.watch.findings import Analysis
from roofcal.results.schema.findings import Notice, is_valid
from roofcal.results.schema.watch import SpeedChange
from roofcal.results.text import clock

_EXPERTS_REMEDY = "For a mixture of experts even those seldom do, so run `roofcal calibrate` on a spare replica."
_SMALL_BUDGET = 512  # about the ridge point of a GPU, in tokens a step


def of_analysis(analysis: Analysis) -> Iterator[Notice]:
    report, deployment, budgets = analysis.report, analysis.deployment, analysis.budgets
    if report.change:
        yield _changed(report.change)
    if budgets.matter:
        yield _budget_inferred(budgets.tokens())
    yield from _unmeasured(analysis)
    too_fast = list(above_peak(report.model, data_sheet=True, measured=report.measured)) if report.model else []
    yield from too_fast
    if (report.roofline_share or 0) > 1.05 and is_valid(too_fast):
        message = f"Steps ran at {report.roofline_share:.0%} of the roofline. Check --gpu, --model, --dtype and --tp."
        yield Notice("factor_above_one", message, invalidates=True)
    if report.capacity_batch and deployment.max_batch is None:
        yield Notice(
            "batch_limit_assumed",
            f"Capacity is for {report.capacity_batch:,.0f} requests at once on a replica. The server does not report "
            f"its batch limit, so the default of {limits(deployment).max_batch:,} is assumed. "
            "If it is lower, give --max-num-seqs.",
        )
    if analysis.has_unknown_draft:
        yield Notice(
            "speculative_decoding",
            "The server decodes speculatively, so its factors include the cost of drafting and verifying, its capacity "
            "can read high, and no rate is given for an SLO. Give --draft-method and --draft-tokens.",
        )


def _budget_inferred(tokens: Sequence[int]) -> Notice:
    message = f"The server does not report its token budget. It is taken as {tokens[0]:,}"
    if len(tokens) > 1:
        message += f". The timing fits any from {min(tokens):,} to {max(tokens):,}, which widens the intervals"
    else:
        message += ", the only power of two that fits the timing"
    return Notice("token_budget_inferred", f"{message}. Give the real one with --max-step-tokens.")


def _changed(change: SpeedChange) -> Notice:
    slower, where = change.slowdown.value > 0, f" on {change.source}" if change.source else ""
    when = f"From {clock(change.start_s)} " + ("on" if change.end_s is None else f"to {clock(change.end_s)}")
    message = f"{when}, the same work took {abs(change.slowdown.value):.0%} {'more' if slower else 'less'} time{where}."
    message += " The factors are those of the rest of the watch"
    message += ", while capacity and `results compare` include the change." if change.end_s is None else "."
    if slower:
        return Notice("server_slowed", f"{message} Check the GPU's clocks, the host's CPU and what was deployed.")
    return Notice("drift", message)


def _unmeasured(analysis: Analysis) -> Iterator[Notice]:
    report, deployment = analysis.report, analysis.deployment
    if report.model is None:
        cause = "The server was idle" if not report.traffic.output_tok_s else "There was too little traffic to fit"
        message = f"{cause}, so no factor is measured. Watch for a few minutes while it serves requests."
        yield Notice("too_little_traffic", message)
        return
    remedy = _EXPERTS_REMEDY if deployment.model.experts else "Watch for longer."
    if "kv_efficiency" not in report.measured:
        yield Notice(
            "factor_not_measured",
            "Bandwidth efficiency is not measured: KV cache reads varied too little to tell it from per-step overhead. "
            f"That takes periods of short and of long contexts, at several requests at once. {remedy}",
        )
    if "mfu" not in report.measured:
        if (budget := min(analysis.budgets.tokens(), default=limits(deployment).max_step_tokens)) <= _SMALL_BUDGET:
            remedy = f"Under a token budget of {budget:,}, prefill may never be compute-bound."
        yield Notice(
            "factor_not_measured",
            "MFU is not measured: prefill was too small or too steady a part of the time. That takes periods of short "
            f"and of long prompts that miss the prefix cache. {remedy}",
        )
    if report.capacity_req_s is None:
        yield Notice(
            "factor_not_measured",
            "Capacity is not given, nor what follows from it: this traffic does not show how steps grow up to a full "
            "batch. Watch through a busier period, or run `roofcal calibrate` on a spare replica.",
        )
