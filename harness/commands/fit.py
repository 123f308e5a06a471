"""`roofcal fit`."""

from typer import Exit

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json, Strict, command_line
from roofcal.harness.flags.answer import FitOptions


def fit(options: FitOptions, strict: Strict = False, json: Json = False) -> None:
    """Fit measurements made anywhere, and predict every row.

    A row needs gpu, model, prompt_tokens, output_tokens, and concurrency or request_rate. It may have series, load
    (open, closed, static or offline), and any deployment flag of `predict` with underscores, such as tp or kv_dtype.
    Its measurements are means: ttft_ms, tpot_ms and output_tok_s. Leave them empty to ask for a prediction.

    Example: roofcal fit runs.csv --out predicted.csv
    """
    from roofcal.harness.answer.fit import fit_output, run_fit
    from roofcal.harness.views.fit import show_fit

    with terminal.progress() as progress:
        record = run_fit(options, progress, command_line())
    folder = options.archive / record.id
    if json:
        terminal.show_json(fit_output(record, folder, options.out))
    else:
        show_fit(record)
        terminal.show_warnings(record.warnings)
        terminal.say(f"\nPredictions: {options.out or folder / 'table.csv'}\nRecord: {folder}")
    if strict and not record.valid:
        raise Exit(3)
