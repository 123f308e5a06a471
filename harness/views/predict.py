"""`roofcal predict` on one screen."""

from roofcal.calibration.decide.speculation_gain import Speculation
from roofcal.calibration.decide.training import Training
from roofcal.calibration.factors.choice import FactorsUsed
from roofcal.calibration.factors.recorded import setting_label
from roofcal.calibration.model.memory import Memory
from roofcal.calibration.model.scenario import IMPROVEMENT
from roofcal.calibration.specs.engines import engine_flag
from roofcal.harness.answer.phrases import HOURS_A_MONTH, engine_name, factor_notes
from roofcal.harness.answer.predict_output import PredictedRow, PredictOutput, SingleStream, WhatIf
from roofcal.harness.terminal import say, show_warnings, table
from roofcal.harness.views.layout import columns, facts
from roofcal.results.labels import factor_of, token_lengths
from roofcal.results.text import counted, dollars, figure, gibibytes

_BOUNDS = {"bandwidth": "memory-bandwidth", "compute": "compute", "capacity": "capacity"}
_WIDE_SPREAD = 0.5  # beyond this, a single ± figure would mislead


def show_prediction(answer: PredictOutput) -> None:
    if answer.training:
        _show_training(answer, answer.training)
    elif answer.memory:
        _show_heading(answer)
        if answer.single_stream:
            _show_serving(answer, answer.memory, answer.single_stream)
        else:
            _show_misfit(answer, answer.memory)
    if answer.warnings:
        say()
        show_warnings(answer.warnings)


def show_factors(used: FactorsUsed) -> None:
    *notes, last = factor_notes(used)
    for note in notes:
        say(note)
    say(last, "yellow" if used.extrapolation else None)


def _show_heading(answer: PredictOutput) -> None:
    setup = answer.deployment
    cache = "" if setup.kv_dtype == setup.dtype else f" ({setup.kv_dtype} KV cache)"
    engine = "" if answer.factors.first_order else f" under {engine_name(setup.engine)}"
    routing = ", round-robin routing" if setup.replicas > 1 and not answer.cached_share else ""
    say(
        f"{setup.model} in {setup.dtype}{cache} on {setup.hardware}{engine}, "
        f"{token_lengths(answer.prompt_tokens, answer.output_tokens)}{routing}",
        "bold",
    )


def _memory_line(used: Memory, gpus: int) -> str:
    weights, cache, rest = (
        figure(size / gpus / 2**30)
        for size in (used.weight_bytes, used.kv_bytes, used.activation_bytes + used.reserve_bytes)
    )
    other = "activations and reserve" if used.activation_bytes else "reserve"
    return f"{gibibytes(used.total_bytes / gpus)} per GPU: {weights} weights, {cache} KV cache, {rest} {other}"


def _show_misfit(answer: PredictOutput, used: Memory) -> None:
    say()
    setup = answer.deployment
    gpus = ((answer.prefill_misfit and setup.prefill_tp) or setup.tp) * setup.pp
    if setup.prefill_workers:
        pool = "prefill" if answer.prefill_misfit else "decode"
        say(f"These figures are a {pool} worker's, whose size is --{pool}-tp.")
    if used.kv_bytes and used.weight_bytes < used.total_bytes:
        say(f"Does not fit: the KV cache holds {answer.kv_tokens:,} tokens, which is less than one request.", "red")
        say(f"Memory is {_memory_line(used, gpus)}.")
    else:
        room = ", which leaves no room for a KV cache" if used.weight_bytes < used.total_bytes else ""
        weights, total = gibibytes(used.weight_bytes / gpus), gibibytes(used.total_bytes / gpus)
        say(f"Does not fit: the weights take {weights} per GPU, out of {total}{room}.", "red")
    fitting = [change for change in answer.what_if if change.max_batch]
    if not fitting:
        say("No single change makes it fit. Try a larger --gpu and --tp together with a smaller --dtype.")
        return
    say()
    rows = [[_named(row), f"{row.max_batch:,}", figure(row.stream_tok_s), figure(row.peak_tok_s)] for row in fitting]
    table(["fits with", "max batch", "batch-1 tok/s", "peak tok/s"], rows)
    say()
    show_factors(answer.factors)
    if names := [_named(row) for row in fitting if _extrapolates(answer, row)]:
        say(f"An extrapolation with {' and '.join(names)}: these factors were not measured on that setup.")


def _show_serving(answer: PredictOutput, used: Memory, stream: SingleStream) -> None:
    show_factors(answer.factors)
    say()
    setup, digits = answer.deployment, 4 if answer.factors.first_order else 3
    each = " per decode worker" if setup.prefill_workers else " per replica" * (setup.replicas > 1)
    limit = "the KV cache" if answer.max_batch_by == "memory" else engine_flag(setup.engine, "max_batch")
    prefill_speed = f"TTFT {figure(stream.ttft_ms)} ms, prefill {figure(stream.prefill_tok_s)} tok/s"
    lines = [
        ("Memory", f"fits in {_memory_line(used, setup.tp * setup.pp)}"),
        ("KV cache", f"{answer.kv_tokens:,} tokens{each}, at {answer.kv_bytes_per_token:,.0f} bytes/token"),
        ("Max batch", f"{answer.max_batch:,}{each}, limited by {limit}"),
        ("Batch 1", f"{figure(stream.tok_s, digits)} tok/s, {prefill_speed}"),
    ]
    if answer.pool_req_s:
        prefill, decode = map(figure, answer.pool_req_s)
        lines.append(("Pools", f"prefill takes up to {prefill} req/s, and decode up to {decode}"))
    if answer.cached_share:
        held = f"; a prefix of {answer.prefix_tokens:,} is held once" if answer.prefix_tokens else ""
        lines.append(("Cache hits", f"{answer.cached_share:.0%} of prompt tokens need no prefill{held}"))
    if answer.speculation:
        lines.append(("Speculation", _draft(answer.speculation)))
    if hourly := answer.usd_per_hour:
        busy = "" if answer.utilization == 1 else f"; $/M tokens assumes {answer.utilization * 100:.3g}% utilisation"
        lines.append(("Cost", f"{dollars(hourly)}/hour, {dollars(hourly * HOURS_A_MONTH)}/month{busy}"))
    facts(lines)
    say()
    _show_curve(answer, digits)
    say()
    _show_what_if(answer, stream)


def _draft(gain: Speculation) -> str:
    source = {"given": "", "calibration": " (calibrated)", "typical": " (typical; give --acceptance-length)"}
    drafts = f"{gain.method}, {counted(gain.draft_tokens, 'draft token')}"
    return f"{drafts}, acceptance length {figure(gain.acceptance_length)}{source[gain.acceptance_source]}"


def _draft_verdict(gain: Speculation) -> str:
    speeds = f"{gain.stream_speedup:.2f}x at batch 1, and {gain.peak_speedup:.2f}x the peak throughput"
    if gain.pays_up_to is None:
        return f"Speculation still pays at a full batch: {speeds}."
    if gain.pays_up_to:
        return f"Speculation stops paying above {counted(gain.pays_up_to, 'concurrent request')}: {speeds}."
    needed = f"Batch 1 needs an acceptance length of {figure(gain.break_even_acceptance)}"
    return f"Speculation pays at no load: {speeds}. {needed}."


def _cell(answer: PredictOutput, row: PredictedRow, name: str, digits: int) -> str:
    # The built-in factors' error is the same in every row, and is shown once.
    value, interval = getattr(row, name), None if answer.factors.error else row.intervals.get(name)
    if interval is None or not value:
        return figure(value, digits)
    if interval.high is None:
        return f"{figure(value, digits)} or more"
    spread = max(value - interval.low, interval.high - value) / value
    if spread > _WIDE_SPREAD:
        return f"{figure(value, digits)} ({figure(interval.low, 2)} to {figure(interval.high, 2)})"
    return figure(value, digits) + (f" ±{spread * 100:.{0 if spread >= 0.0095 else 1}f}%" if spread >= 5e-4 else "")


def _show_curve(answer: PredictOutput, digits: int) -> None:
    rows = answer.rows
    if rows[0].rate is None:
        cells = {"concurrency": [f"{row.concurrency:,.0f}" for row in rows]}
    else:
        cells = {
            "offered req/s": [f"{row.rate:,.10g}" for row in rows],
            "in flight": [figure(row.in_flight) for row in rows],
        }
    cells |= {
        "req/s": [figure(row.req_s, digits) for row in rows],
        "output tok/s": [_cell(answer, row, "output_tok_s", digits) for row in rows],
        "tok/s/user": [figure(row.user_tok_s) for row in rows],
        "TTFT ms": [_cell(answer, row, "ttft_ms", digits) for row in rows],
        "TPOT ms": [_cell(answer, row, "tpot_ms", digits) for row in rows],
        "prefill share": [f"{row.prefill_share:.1%}" for row in rows],
    }
    if answer.speculation:
        cells["speed-up"] = [f"{row.speculation_speedup:.2f}x" for row in rows]
    if answer.usd_per_hour:
        cells["$/M out"] = [figure(row.usd_per_mtok) for row in rows]
    cells["bound"] = [row.bound for row in rows]
    columns(cells, "r" * (len(cells) - 1) + "l")
    say()
    say(_regimes(answer))
    if answer.speculation:
        say(_draft_verdict(answer.speculation))
    if any(row.ttft_ms is None for row in rows):
        most = next(row.req_s for row in rows if row.ttft_ms is None)
        say(f"Above {figure(most)} req/s the server is saturated: the queue and TTFT grow without limit.", "yellow")
    if any(row.intervals for row in rows) and not answer.factors.error:
        say("Intervals are 95%. They cover the uncertainty of the factors, but not the model's own error.")


def _regimes(answer: PredictOutput) -> str:
    first, *middle, full = answer.regimes
    changes = "".join(
        f", then {_BOUNDS[it.bound]}-bound from {it.from_concurrency:,} concurrent requests" for it in middle
    )
    what = "Decode is" if answer.factors.first_order else "Throughput is"
    batch_flag = engine_flag(answer.deployment.engine, "max_batch")
    limit = "KV-cache-limited" if answer.max_batch_by == "memory" else f"Limited by {batch_flag}"
    return (
        f"{what} {_BOUNDS[first.bound]}-bound {'at low load' if middle else 'at every load'}{changes}.\n"
        f"{limit} above {counted(full.from_concurrency - 1, 'concurrent request')}: further requests queue."
    )


def _lever(name: str) -> str:
    return "overheads" if name == "fixed_costs" else factor_of(name).label


def _named(row: WhatIf) -> str:
    if row.value is not None:
        return setting_label(row.change, row.value)
    return f"{_lever(row.change)} {-IMPROVEMENT if row.change == 'fixed_costs' else IMPROVEMENT:+.0%}"


def _gain(new: float | None, old: float | None) -> str:
    if not new or not old:
        return "-"
    ratio = new / old
    if ratio >= 2:
        return f"{figure(ratio, 2)}x"
    return "0%" if abs(ratio - 1) < 0.005 else f"{ratio - 1:+.0%}"


def _show_what_if(answer: PredictOutput, stream: SingleStream) -> None:
    focus = answer.focus_concurrency
    at_peak = focus == answer.max_batch * answer.deployment.replicas * (answer.deployment.decode_workers or 1)
    rows = answer.what_if
    marks = ["*" if _extrapolates(answer, row) else "" for row in rows]
    cells = {
        "what if": [_named(row) + mark for row, mark in zip(rows, marks, strict=True)],
        "max batch": [f"{row.max_batch:,}" for row in rows],
        "batch-1 tok/s": [_gain(row.stream_tok_s, stream.tok_s) for row in rows],
        "batch-1 TTFT": [_gain(row.ttft_ms, stream.ttft_ms) for row in rows],
    }
    if not at_peak:
        cells[f"tok/s at concurrency {focus:,}"] = [_gain(row.output_tok_s, answer.focus_tok_s) for row in rows]
    cells["peak tok/s"] = [_gain(row.peak_tok_s, answer.peak_tok_s) for row in rows]
    columns(cells)
    say()
    where = "at the max batch" if at_peak else f"at concurrency {focus or 1:,}"
    alone = max((row for row in rows if row.value is None), key=lambda row: row.stream_tok_s or 0).change
    also = "" if alone == answer.matters_most or focus == 1 else f"; at batch 1 it is {_lever(alone)}"
    say(f"The biggest lever {where} is {_lever(str(answer.matters_most))}{also}.")
    if any(marks):
        say("* An extrapolation: these factors were not measured on that setup.")


def _extrapolates(answer: PredictOutput, row: WhatIf) -> bool:
    return row.extrapolation not in (None, answer.factors.extrapolation)


def _large(count: int) -> str:
    size, unit = next(((size, unit) for size, unit in ((10**12, "T"), (10**9, "B")) if count >= size), (1, ""))
    return f"{count / size:,.10g}{unit}"


def _show_training(answer: PredictOutput, run: Training) -> None:
    setup = answer.deployment
    length = f", sequences of {answer.prompt_tokens:,} tokens" if answer.prompt_tokens else ""
    say(f"Training {setup.model} in {setup.dtype} on {run.gpus:,} x {setup.gpu}{length}", "bold")
    show_factors(answer.factors)
    say()
    counting = "with attention" if answer.prompt_tokens else "6N, without attention"
    verdict = "fits" if answer.fits else "does not fit"
    state = f"weights, gradients and Adam state take {gibibytes(run.state_bytes)} in all"
    lines = [
        ("Per GPU", f"{figure(run.tok_s_per_gpu)} tok/s, at {figure(run.token_flops / 1e9)} GFLOP/token ({counting})"),
        ("All GPUs", f"{figure(run.tok_s)} tok/s at {run.goodput * 100:.3g}% goodput"),
        ("Memory", f"{verdict}: {state}, which needs {counted(run.min_gpus, 'GPU')} before activations"),
    ]
    if run.tokens:
        cost = f", {dollars(run.usd)}" if run.usd else ""
        hours = f"{figure(run.gpu_hours)} GPU-hours{cost}"
        lines.append(("Time", f"{figure(run.days)} days for {_large(run.tokens)} tokens: {hours}"))
    facts(lines)
