"""What the commands share: their flags, and running and printing work that makes a record."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from roofcal.harness import terminal
from roofcal.harness.flags.config import CONFIG, with_config
from roofcal.harness.flags.options import Flag, Options

if TYPE_CHECKING:
    from roofcal.results.schema.record import Record

_STRICT = "Exit with 3 on a significant gap, an invalid run or a regression."

Json = Annotated[bool, Option("--json", help="Print one JSON object. Progress goes to standard error.")]
Strict = Annotated[bool, Option("--strict/--no-strict", help=_STRICT, show_default=False)]


def command_line() -> list[str]:
    return ["roofcal", *sys.argv[1:]]


def measure(run: Callable[[terminal.Progress], "Record"]) -> "Record":
    """Run a measurement under a progress line. After Ctrl-C, return the record of what was measured until then."""
    from roofcal.harness.measure.load import Interrupted

    try:
        with terminal.progress() as progress:
            return run(progress)
    except Interrupted as interruption:
        return interruption.record


def finish(
    record: "Record",
    archive: Path,
    json: bool,
    as_json: Callable[["Record", Path], object],
    view: Callable[["Record"], None],
    caption: str,
) -> None:
    """Print a new record as JSON, or else with its warnings and its folder. Exit with 130 if it was interrupted."""
    folder = archive / record.id
    if json:
        terminal.show_json(as_json(record, folder))
    else:
        view(record)
        terminal.show_warnings(record.warnings)
        terminal.say(f"{caption}: {folder}")
    if record.status == "interrupted":
        raise Exit(130)


def _parameter(flag: Flag) -> inspect.Parameter:
    """Declare a flag to Typer, which only collects its text. The flag's own parser reads it, as for the API."""
    kind: Any = bool if flag.kind == "switch" else list[str] if flag.repeats else str
    shown = flag.kind != "switch" and flag.default not in (None, (), "", 0)
    default = f"{flag.default:g}" if isinstance(flag.default, float) else flag.default
    details: dict[str, Any] = {"help": flag.help + f" Default: {default}." * shown, "show_default": False}
    if flag.kind == "argument":
        declared = Argument(metavar=flag.metavar, **details)
    elif flag.kind == "switch":
        declared = Option(f"{flag.name}/--no-{flag.name[2:]}", **details)
    else:
        declared = Option(*(flag.spellings or [flag.name]), metavar=flag.metavar, **details)
    return inspect.Parameter(
        flag.key,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,  # a required flag may come from --config
        annotation=Annotated[kind | None, declared],
    )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command(options, ...)` for Typer. Its other parameters are switches that the Python API lacks."""
    first, *own = inspect.signature(command).parameters.values()
    kind: type[Options] = first.annotation

    def run(**given: Any) -> None:
        given = with_config(kind, given, [one.name for one in own])
        switches = {one.name: bool(given.pop(one.name)) for one in own}
        command(kind.parse(**given), **switches)

    parameters = [_parameter(flag) for flag in (*kind.flags.values(), CONFIG)]
    parameters += [one.replace(kind=one.KEYWORD_ONLY, default=None) for one in own]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = command.__name__.rstrip("_"), command.__doc__
    return run
