"""`roofcal load`."""

import os

from typer import Exit

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json, Strict, command_line, finish, measure
from roofcal.harness.flags.measure import LoadOptions
from roofcal.results.errors import RoofcalError


def load(options: LoadOptions, strict: Strict = False, json: Json = False) -> None:
    """Load-test an endpoint.

    By default: Poisson arrivals at 1 request/s for 30 s, with 512 tokens in and 128 out. The deployment flags only
    describe the server for the record.

    Example: roofcal load --url localhost:8000 --rate 4,8 --slo ttft.p99=500ms,tpot.p99=30ms
    """
    # OpenBLAS starts a thread for each core, and they spin beside the first requests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from roofcal.harness.archive.gate import enforce_objectives, gate_passed_text
    from roofcal.harness.measure.load import run_load
    from roofcal.harness.measure.outputs import load_output
    from roofcal.harness.views.load import show_runs
    from roofcal.results.compare.measures import is_sound

    record = measure(lambda progress: run_load(options, progress, command_line()))
    finish(record, options.archive, json, load_output, show_runs, "\nRecord")
    if not any(run.requests.ok for run in record.runs):
        errors = [f"{error.kind}: {error.message.rstrip('.')}" for run in record.runs for error in run.errors]
        raise RoofcalError(f"no request succeeded ({', '.join(errors[:1])}). See the server's log.")
    if record.max_rate and record.max_rate.limited_by == "server_died":
        raise RoofcalError("the server died during the search. See its log.")
    if options.gate:
        enforce_objectives(record)
        (terminal.tell if json else terminal.say)(gate_passed_text(record))
    if strict and not is_sound(record):
        raise Exit(3)
