"""A fit of a table, on the terminal."""

from roofcal.harness import terminal
from roofcal.harness.answer.fit_checks import error, median_error
from roofcal.results.schema.factors import SeriesFit
from roofcal.results.schema.record import Record
from roofcal.results.text import figure, interval, percent

_METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "output_tok_s": "tok/s"}
# Each factor's label, and the scale of the unit in it.
_FACTORS = {
    "bandwidth_efficiency": ("bandwidth efficiency", 1.0),
    "kv_efficiency": ("KV efficiency", 1.0),
    "mfu": ("MFU", 1.0),
    "overlap": ("overlap", 1.0),
    "layer_overhead_s": ("fixed cost a layer, µs", 1e6),
    "sequence_overhead_s": ("cost a sequence, µs", 1e6),
    "request_overhead_s": ("delay a request, ms", 1e3),
    "prompt_token_overhead_s": ("delay a prompt token, µs", 1e6),
    "layer_launch_s": ("prefill launches a layer, µs", 1e6),
    "activation_traffic": ("activation traffic", 1.0),
    "wait_steps": ("steps waited", 1.0),
    "allreduce_latency_s": ("all-reduce latency, µs", 1e6),
    "routing_skew": ("routing skew", 1.0),
}
_MOST_ROWS_SHOWN = 12


def _applies(name: str, fit: SeriesFit) -> bool:
    if name == "allreduce_latency_s":
        return fit.tp > 1
    return name != "routing_skew" or "experts" in fit.shape


def _show_one(fit: SeriesFit) -> None:
    basis = f"fitted to {fit.measured_rows} measured rows" if fit.measured_rows else "built in, as no row is measured"
    terminal.say(f"{fit.model} in {fit.dtype} on {fit.tp} x {fit.gpu}, {fit.engine or 'engine unknown'}")
    terminal.heading(f"Factors, {basis}")
    rows = [
        (label, interval(getattr(fit.factors, name), scale))
        for name, (label, scale) in _FACTORS.items()
        if _applies(name, fit)
    ]
    rows += [("KV cache, tokens", f"{fit.kv_tokens:,}")] if fit.kv_tokens else []
    rows += [("plain MBU and MFU, predicted", f"{figure(fit.factors.plain_mbu)} and {figure(fit.factors.plain_mfu)}")]
    terminal.table(("", "value (95% interval)"), rows, "ll")

    count = len(_METRICS)
    lines = [fit.values[start : start + count] for start in range(0, len(fit.values), count)]
    terminal.heading("Predicted, with the miss where a row was measured")
    terminal.table(
        ("line", "load", "TTFT ms", "TPOT ms", "tok/s"),
        [
            (
                str(line[0].line),
                line[0].case,
                *(figure(v.predicted.value) + (f" ({percent(error(v))})" if v.measured else "") for v in line),
            )
            for line in lines[:_MOST_ROWS_SHOWN]
        ],
        "rl",
    )
    if len(lines) > _MOST_ROWS_SHOWN:
        terminal.say(f"and {len(lines) - _MOST_ROWS_SHOWN:,} more rows")


def _show_many(fits: list[SeriesFit]) -> None:
    header = ("series", "measured", "bandwidth", "KV", "MFU", "µs a layer", *_METRICS.values())
    terminal.table(
        header,
        [
            (
                fit.series,
                str(fit.measured_rows or "built in"),
                *(figure(factor.value) for factor in (fit.factors.bandwidth_efficiency, fit.factors.kv_efficiency)),
                figure(fit.factors.mfu.value),
                figure(fit.factors.layer_overhead_s.value * 1e6),
                *(percent(median_error(fit.values, metric)) for metric in _METRICS),
            )
            for fit in fits
        ],
    )


def show_fit(record: Record) -> None:
    if record.simulated:
        terminal.say("Simulated: some rows were not measured on a real server.", "bold")
    if len(record.fits) == 1:
        _show_one(record.fits[0])
    else:
        _show_many(record.fits)
    values = [value for fit in record.fits for value in fit.values]
    errors = {label: median_error(values, metric) for metric, label in _METRICS.items()}
    if misses := [f"{label} {percent(miss)}" for label, miss in errors.items() if miss is not None]:
        terminal.say(f"\nMedian miss on the rows that were fitted: {', '.join(misses)}. Other rows will miss by more.")
