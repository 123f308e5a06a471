"""`roofcal fit` in the terminal."""

from roofcal.harness.terminal import heading, say, table
from roofcal.harness.views.layout import show_figures
from roofcal.results import figures
from roofcal.results.labels import factor_of
from roofcal.results.schema.factors import EFFICIENCIES, SeriesFit
from roofcal.results.schema.record import Record
from roofcal.results.text import counted, figure, percent

_COLUMNS = dict(zip(figures.FIT_METRICS, ("TTFT ms", "TPOT ms", "output tok/s"), strict=True))
_MOST_ROWS_SHOWN = 12


def show_fit(record: Record) -> None:
    if record.simulated:
        say("SIMULATED: some rows were not measured on a real server.", "bold")
    if len(record.fits) == 1:
        _show_factors(record.fits[0])
        _show_rows(record.fits[0])
    else:
        _show_series(record.fits)
    if errors := list(figures.fit_figures(record)):
        heading("Errors on the fitted rows (expect larger ones on other rows)")
        show_figures(errors)


def _show_factors(fit: SeriesFit) -> None:
    say(f"{fit.model} in {fit.dtype} on {fit.tp} x {fit.gpu}, {fit.engine or 'engine unknown'}")
    basis = f"fitted to {counted(fit.measured_rows, 'measured row')}"
    heading(f"Factors, {basis if fit.measured_rows else 'built in, as no row is measured'}")
    rows = [(shown.label, shown.quantity, shown.note or "predicted") for shown in figures.series_factors(fit).values()]
    rows += [("KV cache tokens", f"{fit.kv_tokens:,}", "")] if fit.kv_tokens else []
    table(("", "value", "95% interval"), rows, "lrl")


def _show_rows(fit: SeriesFit) -> None:
    count = len(_COLUMNS)
    lines = [fit.values[start : start + count] for start in range(0, len(fit.values), count)]
    rows = [
        (str(line[0].line), line[0].case, *(figure(n) for one in line for n in (one.predicted.value, one.measured)))
        for line in lines[:_MOST_ROWS_SHOWN]
    ]
    titles = (title for name in _COLUMNS.values() for title in (f"{name}\npredicted", "measured"))
    say()
    table(("line", "load", *titles), rows, "rl")
    if len(lines) > _MOST_ROWS_SHOWN:
        say(f"and {len(lines) - _MOST_ROWS_SHOWN:,} more rows")


def _factor_cells(fit: SeriesFit, names: tuple[str, ...]) -> list[str]:
    shown = figures.series_factors(fit)
    return [shown[name].quantity + ("*" if name in fit.undetermined else " ") for name in names]


def _show_series(fits: list[SeriesFit]) -> None:
    names = (*EFFICIENCIES, "layer_overhead_s")
    factor_titles = ("\n".join(factor_of(name).label.rsplit(" ", 1)) for name in names)
    error_titles = (f"{title.removesuffix(' ms')}\nerror" for title in _COLUMNS.values())
    rows = [
        (
            fit.series,
            str(fit.measured_rows or "built in"),
            *_factor_cells(fit, names),
            *(percent(figures.median_fit_error([fit], metric)) for metric in _COLUMNS),
        )
        for fit in fits
    ]
    table(("series", "measured\nrows", *factor_titles, *error_titles), rows)
    if any(cell.endswith("*") for row in rows for cell in row[2:]):
        say(f"* This factor is {figures.UNDETERMINED}.")
