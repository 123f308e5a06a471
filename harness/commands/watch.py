"""`roofcal watch`."""

import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from typer import Exit

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json, Strict, command_line, finish, measure
from roofcal.harness.flags.watch import WatchOptions

if TYPE_CHECKING:
    from roofcal.results.schema.record import Record


def watch(options: WatchOptions, strict: Strict = False, json: Json = False) -> None:
    """Calibrate a server from its metrics, sending it no request.

    It fits the engine's factors to the traffic that is there, and gives the capacity for that traffic and the share
    of it in use. It reads vLLM, SGLang or TensorRT-LLM: live, from Prometheus, or from saved scrapes.

    Example: roofcal watch --url localhost:8000 --gpu h100 --model llama-3.1-8b --dtype bf16 --duration 10m
    """
    # OpenBLAS starts a thread for each core, and they spin after every small fit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from roofcal.harness.measure.watch import run_watch
    from roofcal.harness.measure.watch_output import watch_output
    from roofcal.harness.views.watch import show_watch, tell_so_far

    def on_refit(progress: terminal.Progress, record: "Record") -> None:
        progress("so far:")
        terminal.write("\n" * sys.stderr.isatty(), sys.stderr)
        tell_so_far(record)

    record = measure(lambda progress: run_watch(options, progress, command_line(), partial(on_refit, progress)))
    finish(record, options.archive, json, watch_output, show_watch, "Record" if record.valid else "Invalid record")
    slowed = any(warning.code == "server_slowed" for warning in record.warnings)
    if strict and (slowed or not record.valid or any(gap.conclusive for gap in record.gaps)):
        raise Exit(3)
