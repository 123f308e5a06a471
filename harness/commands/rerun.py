"""`roofcal rerun`."""

from typer import Exit

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json, Strict, command_line
from roofcal.harness.flags.measure import RerunOptions
from roofcal.results.errors import RoofcalError


def rerun(options: RerunOptions, strict: Strict = False, json: Json = False) -> None:
    """Repeat a run from its record, and compare the two."""
    from roofcal.harness.archive.gate import enforce_comparison
    from roofcal.harness.archive.rerun import run_rerun
    from roofcal.harness.views.compare import show_comparison

    try:
        with terminal.progress() as progress:
            record, output = run_rerun(options, progress, command_line(), announce=terminal.tell)
    except KeyboardInterrupt:
        terminal.tell("Interrupted. `roofcal results show latest` has what was measured.")
        raise Exit(130) from None
    if json:
        terminal.show_json(output)
    else:
        show_comparison(output.comparison)
        terminal.say(f"\nRecord: {output.record}")
    if record.status == "interrupted":
        raise Exit(130)
    if record.runs and not any(run.requests.ok for run in record.runs):
        raise RoofcalError("no request succeeded. See the server's log.")
    enforce_comparison(output.comparison, strict)
