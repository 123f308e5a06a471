"""Blocks of terminal output that several views use."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from roofcal.harness.terminal import say, table
from roofcal.results.figures import Shown
from roofcal.results.schema.findings import Gap


def facts(lines: Iterable[tuple[str, str]]) -> None:
    """Print labelled lines. They are not a table, so that a narrow terminal wraps them and a copy keeps them whole."""
    pairs = list(lines)
    width = max((len(label) for label, _ in pairs), default=0)
    for label, text in pairs:
        say(f"{label:<{width}}  {text}")


def columns(cells: Mapping[str, Sequence[str]], align: str = "") -> None:
    """Print a table that is given as a title and its cells for each column."""
    table(list(cells), zip(*cells.values(), strict=True), align)


def show_gap_count(gaps: Collection[Gap], threshold: float) -> None:
    flagged = sum(gap.flagged for gap in gaps)
    say(f"{flagged or 'None'} of {len(gaps)} gaps above {threshold:.0%}{':' if flagged else '.'}")


def show_figures(figures: Iterable[Shown]) -> None:
    facts((shown.label, f"{shown.quantity} ({shown.note})") for shown in figures)
