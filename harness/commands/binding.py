"""Give a command the flags of its options class."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from roofcal.harness.flags.options import Flag, Options

Json = Annotated[bool, Option("--json", help="Print one JSON object. Progress goes to standard error.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 3 on a significant gap, an invalid run or a regression.")]


def command_line() -> list[str]:
    return ["roofcal", *sys.argv[1:]]


def _parameter(flag: Flag) -> inspect.Parameter:
    """Typer only collects the text. The flag's own parser reads it, as it does for the Python API."""
    kind: Any = bool if flag.kind == "switch" else list[str] if flag.repeats else str
    shown = flag.kind != "switch" and flag.default not in (None, (), "", 0)
    default = f"{flag.default:g}" if isinstance(flag.default, float) else flag.default
    details: dict[str, Any] = {"help": flag.help + f" Default: {default}." * shown, "show_default": False}
    if flag.kind == "argument":
        declared = Argument(metavar=flag.metavar, **details)
    elif flag.kind == "switch":
        declared = Option(flag.name if flag.default is False else f"{flag.name}/--no-{flag.name[2:]}", **details)
    else:
        declared = Option(*(flag.spellings or [flag.name]), metavar=flag.metavar, **details)
    return inspect.Parameter(
        flag.key,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if flag.required else None,
        annotation=Annotated[kind | None, declared],
    )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command(options, ...)` as a function for Typer. Its other parameters are flags of the command line alone."""
    first, *own = inspect.signature(command).parameters.values()
    kind: type[Options] = first.annotation

    def run(**given: Any) -> None:
        outputs = {parameter.name: given.pop(parameter.name) for parameter in own}
        command(kind.parse(**given), **outputs)

    parameters = [*map(_parameter, kind.flags.values()), *(one.replace(kind=one.KEYWORD_ONLY) for one in own)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = command.__name__.rstrip("_"), command.__doc__
    return run
