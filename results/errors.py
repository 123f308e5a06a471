"""Errors meant for the user. The message is one line: the cause, then the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class RoofcalError(Exception):
    """The run failed, or no request succeeded. A second argument is shown to the user, but kept out of records."""

    exit_status = 1

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


class InputError(RoofcalError):
    """Something that the user gave cannot be used."""

    exit_status = 2


class GateError(RoofcalError):
    """A gate failed. `result` is the record or the comparison that failed it."""

    exit_status = 3

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest names, or with all of them when none is near."""
    names = sorted(known)
    near = get_close_matches(name.lower(), names, n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(near)}?" if near else f"Known: {', '.join(names)}."
