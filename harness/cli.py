"""The `roofcal` command: its subcommands, and the one place where errors become exit statuses."""

import atexit
import gc
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from roofcal.harness.commands import results, specs
from roofcal.harness.commands.binding import with_flags
from roofcal.harness.commands.calibrate import calibrate
from roofcal.harness.commands.check import check
from roofcal.harness.commands.fit import fit
from roofcal.harness.commands.load import load
from roofcal.harness.commands.plan import plan
from roofcal.harness.commands.predict import predict
from roofcal.harness.commands.rerun import rerun
from roofcal.harness.commands.serve import serve
from roofcal.harness.commands.watch import watch
from roofcal.harness.terminal import tell
from roofcal.results.errors import RoofcalError

# Plain help: drawing it with rich would double the start-up time.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"roofcal {version('roofcal')}")
        raise typer.Exit


@app.callback()
def roofcal(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Measure what a GPU and an LLM server really deliver, and whether a roofline model explains it."""


_results = typer.Typer(no_args_is_help=True, help="List, show, compare, chart, export, import and verify records.")
for command in (calibrate, watch, load, fit, predict, plan, check, serve, rerun):
    app.command()(with_flags(command))
for listing in (specs.gpus, specs.models):
    app.command()(listing)
for subcommand in results.COMMANDS:
    _results.command()(with_flags(subcommand))
app.add_typer(_results, name="results")


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def main() -> None:
    atexit.register(gc.freeze)  # collecting every module on the way out takes up to 0.2 s
    # A CI runner cancels with SIGTERM and a dropped SSH session with SIGHUP. Both end a run as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        app(prog_name="roofcal")
    except (RoofcalError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(getattr(error, "exit_status", RoofcalError.exit_status))
