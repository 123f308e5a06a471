"""`roofcal predict` on one screen."""

from roofcal.calibration.decide.training import Training
from roofcal.calibration.model.memory import Memory
from roofcal.calibration.model.scenario import IMPROVEMENT
from roofcal.harness.answer.predict_output import PredictedRow, PredictOutput, SingleStream, WhatIf
from roofcal.harness.answer.question import HOURS_A_MONTH
from roofcal.harness.terminal import say, show_warnings, table
from roofcal.harness.views.phrases import cards, counted, dollars, engine_name, facts, gigabytes, show_factors
from roofcal.results.text import figure

_FACTORS = {"bandwidth_efficiency": "bandwidth efficiency", "mfu": "MFU", "fixed_costs": "fixed costs"}
_WIDE_SPREAD = 0.5  # beyond this, one figure for both sides would mislead
_CHANGES = {"dtype": "{} weights", "kv_dtype": "{} KV cache", "gpu": "{}", "tp": "TP {}"}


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


def _show_heading(answer: PredictOutput) -> None:
    setup = answer.deployment
    cache = "" if setup.kv_dtype == setup.dtype else f" ({setup.kv_dtype} KV cache)"
    engine = "" if answer.factors.first_order else f" under {engine_name(setup.engine)}"
    say(
        f"{setup.model} in {setup.dtype}{cache} on {cards(setup.gpu, setup.tp, setup.replicas)}{engine}, "
        f"{answer.prompt_tokens:,} tokens in and {answer.output_tokens:,} out",
        "bold",
    )


def _memory_line(used: Memory) -> str:
    rest = used.activation_bytes + used.reserve_bytes
    return (
        f"{gigabytes(used.total_bytes)}: {figure(used.weight_bytes / 1e9)} weights, {figure(used.kv_bytes / 1e9)} KV "
        f"cache, {figure(rest / 1e9)} {'activations and reserve' if used.activation_bytes else 'reserve'}"
    )


def _show_misfit(answer: PredictOutput, used: Memory) -> None:
    say()
    if used.kv_bytes and used.weight_bytes < used.total_bytes:
        say(f"Does not fit: the KV cache holds {answer.kv_tokens:,} tokens, which is less than one request.", "red")
        say(f"Memory is {_memory_line(used)}.")
    else:
        room = ", which leaves no room for a KV cache" if used.weight_bytes < used.total_bytes else ""
        say(
            f"Does not fit: the weights take {figure(used.weight_bytes / 1e9)} of {gigabytes(used.total_bytes)}{room}.",
            "red",
        )
    fitting = [change for change in answer.what_if if change.max_batch]
    if not fitting:
        say("No single change makes it fit. Try a larger --gpu and --tp together with a smaller --dtype.")
        return
    say()
    rows = [[_named(row), f"{row.max_batch:,}", figure(row.stream_tok_s), figure(row.peak_tok_s)] for row in fitting]
    table(["it fits with", "largest batch", "one stream tok/s", "peak tok/s"], rows)
    say()
    show_factors(answer.factors)
    _show_footnote(answer, fitting)


def _show_serving(answer: PredictOutput, used: Memory, stream: SingleStream) -> None:
    show_factors(answer.factors)
    say()
    each = " a replica" if answer.deployment.replicas > 1 else ""
    limit = "the KV cache" if answer.max_batch_by == "memory" else "the engine's cap (--max-batch)"
    lines = [
        ("Memory", f"fits in {_memory_line(used)}"),
        ("KV cache", f"{answer.kv_tokens:,} tokens{each}, at {answer.kv_bytes_per_token:,.0f} bytes a token"),
        ("Largest batch", f"{answer.max_batch:,}{each}, set by {limit}"),
        (
            "One stream",
            f"{figure(stream.tok_s, 4 if answer.factors.first_order else 3)} tok/s, TTFT {figure(stream.ttft_ms)} ms, "
            f"prefill {figure(stream.prefill_tok_s)} tok/s",
        ),
    ]
    if hourly := answer.usd_per_hour:
        busy = "" if answer.utilization == 1 else f"; tokens are costed at {answer.utilization * 100:.3g}% utilisation"
        lines.append(("Cost", f"{dollars(hourly)} an hour, {dollars(hourly * HOURS_A_MONTH)} a month{busy}"))
    facts(lines)
    say()
    _show_curve(answer)
    say()
    _show_what_if(answer, stream)


def _cell(row: PredictedRow, name: str, digits: int) -> str:
    value, interval = getattr(row, name), row.intervals.get(name)
    if interval is None or not value:
        return figure(value, digits)
    if interval.high is None:
        return f"{figure(value, digits)} or more"
    spread = max(value - interval.low, interval.high - value) / value
    if spread > _WIDE_SPREAD:
        return f"{figure(value, digits)} ({figure(interval.low, 2)} to {figure(interval.high, 2)})"
    return figure(value, digits) + (f" ±{spread * 100:.{0 if spread >= 0.0095 else 1}f}%" if spread >= 5e-4 else "")


def _show_curve(answer: PredictOutput) -> None:
    rows, digits = answer.rows, 4 if answer.factors.first_order else 3
    if rows[0].rate is None:
        columns = {"concurrency": [f"{row.concurrency:,.0f}" for row in rows]}
    else:
        columns = {"rate": [f"{row.rate:,.10g}" for row in rows], "in flight": [figure(row.in_flight) for row in rows]}
    columns |= {
        "req/s": [figure(row.req_s, digits) for row in rows],
        "output tok/s": [_cell(row, "output_tok_s", digits) for row in rows],
        "tok/s a user": [figure(row.user_tok_s) for row in rows],
        "TTFT ms": [_cell(row, "ttft_ms", digits) for row in rows],
        "TPOT ms": [_cell(row, "tpot_ms", digits) for row in rows],
        "prefill": [f"{row.prefill_share:.1%}" for row in rows],
    }
    if answer.usd_per_hour:
        columns["$/M out"] = [figure(row.usd_per_mtok) for row in rows]
    columns["bound"] = [row.bound for row in rows]
    table(list(columns), zip(*columns.values(), strict=True), "r" * (len(columns) - 1) + "l")
    say()
    say(_regimes(answer))
    if any(row.ttft_ms is None for row in rows):
        most = next(row.req_s for row in rows if row.ttft_ms is None)
        say(f"Above {figure(most)} requests a second the queue grows without end, so TTFT has no value.", "yellow")
    if any(row.intervals for row in rows):
        say("Intervals are 95%, and hold the doubt in the factors but not the model's own error.")


def _regimes(answer: PredictOutput) -> str:
    first, *middle, full = answer.regimes
    changes = "".join(f", then {regime.bound} from {regime.from_concurrency:,} in flight" for regime in middle)
    what = " the decode step" if answer.factors.first_order else ""
    return (
        f"{first.bound.capitalize()} binds{what} {'at first' if middle else 'throughout'}{changes}. "
        f"Capacity binds above {full.from_concurrency - 1:,}, where requests queue."
    )


def _named(row: WhatIf) -> str:
    if row.value is not None:
        return _CHANGES[row.change].format(row.value)
    return f"{_FACTORS[row.change]} {-IMPROVEMENT if row.change == 'fixed_costs' else IMPROVEMENT:+.0%}"


def _gain(new: float | None, old: float | None) -> str:
    if not new or not old:
        return "-"
    ratio = new / old
    if ratio >= 2:
        return f"{figure(ratio, 2)}x"
    return "0%" if abs(ratio - 1) < 0.005 else f"{ratio - 1:+.0%}"


def _show_what_if(answer: PredictOutput, stream: SingleStream) -> None:
    focus = answer.focus_concurrency
    at_peak = focus == answer.max_batch * answer.deployment.replicas
    rows = answer.what_if
    marks = ["*" if row.extrapolation not in (None, answer.factors.extrapolation) else "" for row in rows]
    columns = {
        "what if": [_named(row) + mark for row, mark in zip(rows, marks, strict=True)],
        "largest batch": [f"{row.max_batch:,}" for row in rows],
        "one stream": [_gain(row.stream_tok_s, stream.tok_s) for row in rows],
        "its TTFT": [_gain(row.ttft_ms, stream.ttft_ms) for row in rows],
    }
    if not at_peak:
        columns[f"tok/s at {focus:,}"] = [_gain(row.output_tok_s, answer.focus_tok_s) for row in rows]
    columns["peak tok/s"] = [_gain(row.peak_tok_s, answer.peak_tok_s) for row in rows]
    table(list(columns), zip(*columns.values(), strict=True))
    say()
    where = "at the largest batch" if at_peak else f"with {counted(focus or 1, 'request')} in flight"
    alone = max((row for row in rows if row.value is None), key=lambda row: row.stream_tok_s or 0).change
    also = "" if alone == answer.matters_most or focus == 1 else f"; for one stream's speed, {_FACTORS[alone]}"
    say(f"What matters most {where} is {_FACTORS[str(answer.matters_most)]}{also}.")
    if any(marks):
        say("* An extrapolation: these factors were not measured on that setup.")


def _show_footnote(answer: PredictOutput, rows: list[WhatIf]) -> None:
    if names := [_named(row) for row in rows if row.extrapolation not in (None, answer.factors.extrapolation)]:
        say(f"An extrapolation with {' and '.join(names)}: these factors were not measured on that setup.")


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
    lines = [
        (
            "One GPU",
            f"{figure(run.tok_s_per_gpu)} tok/s, at {figure(run.token_flops / 1e9)} GFLOP a token ({counting})",
        ),
        ("All GPUs", f"{figure(run.tok_s)} tok/s at {run.goodput * 100:.3g}% goodput"),
        (
            "Memory",
            f"{verdict}: weights, gradients and Adam's state take {gigabytes(run.state_bytes)}, "
            f"or {counted(run.min_gpus, 'GPU')} before activations",
        ),
    ]
    if run.tokens:
        cost = f", {dollars(run.usd)}" if run.usd else ""
        hours = f"{figure(run.gpu_hours)} GPU-hours{cost}"
        lines.append(("Time", f"{figure(run.days)} days for {_large(run.tokens)} tokens: {hours}"))
    facts(lines)
