"""`roofcal fit`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from roofcal.harness import options as flags

_Table = Annotated[Path, Argument(metavar="TABLE", help="CSV, TSV or JSONL of loads and their measurements.")]
_Out = Annotated[Path | None, Option("--out", metavar="FILE", help="Write the rows as CSV, with predictions added.")]


def fit(
    table: _Table,
    out: _Out = None,
    seed: flags.Seed = 0,
    strict: flags.Strict = False,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Fit measurements made anywhere, and predict every row.

    A row needs gpu, model, prompt_tokens, output_tokens, and concurrency or request_rate. It may have series, tp,
    weight_dtype, kv_dtype, engine and load (open, closed, static or offline). Its measurements are means: ttft_ms,
    tpot_ms and output_tok_s. Leave them empty to ask for a prediction.

    Example: roofcal fit runs.csv --out predicted.csv
    """
    from roofcal.harness import terminal
    from roofcal.harness.answer.fit import FitOptions, fit_output, run_fit
    from roofcal.harness.views.fit import show_fit

    with terminal.progress() as progress:
        record = run_fit(FitOptions(table=table, out=out, seed=seed), archive, progress, ["roofcal", *sys.argv[1:]])
    if json:
        terminal.show_json(fit_output(record, archive / record.id, out))
    else:
        show_fit(record)
        terminal.show_warnings(record.warnings)
        terminal.say(f"\nPredictions: {out or archive / record.id / 'table.csv'}\nRecord: {archive / record.id}")
    if strict and not record.valid:
        raise Exit(3)
