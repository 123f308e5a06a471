"""Terminal output. Results go to standard output; progress and errors go to standard error."""

import io
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from roofcal.results.errors import RoofcalError
from roofcal.results.schema.findings import Notice
from roofcal.results.text import spelled_out

if TYPE_CHECKING:
    from rich.console import RenderableType

Progress = Callable[[str], None]

_PIPED_WIDTH = 200


def plain(text: str) -> str:
    """The text with anything that a terminal would act on spelled out."""
    return spelled_out(text, keep="\n")


def write(text: str, stream: TextIO | None = None) -> None:
    """Write to standard output, or to `stream`. A run goes on when its reader has left or its log is full."""
    stream = stream or sys.stdout
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise RoofcalError(f"cannot write to standard output: {str(error.strerror).lower()}.") from None


def _rendered(content: "RenderableType", **how: Any) -> str:
    from rich.console import Console

    on_screen, text = sys.stdout.isatty(), io.StringIO()
    width = shutil.get_terminal_size().columns if on_screen else _PIPED_WIDTH
    console = Console(file=text, force_terminal=on_screen, width=width, markup=False, highlight=False, emoji=False)
    console.print(content, **how)
    return text.getvalue()


def say(text: str = "", style: str | None = None) -> None:
    write(_rendered(plain(text), style=style, soft_wrap=True))


def heading(text: str) -> None:
    say()
    say(text, "bold")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "") -> None:
    """`align` has an l or r for each column. By default the first is left-aligned and the rest are right-aligned."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=any(header))
    for title, side in zip(header, (align or "l").ljust(len(header), "r"), strict=True):
        grid.add_column(plain(title), justify="left" if side == "l" else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(plain(cell).replace("\n", " ") for cell in row))
    write("".join(f"{line.rstrip()}\n" for line in _rendered(grid).splitlines()))


def show_warnings(warnings: Iterable[Notice]) -> None:
    for warning in warnings:
        label, style = ("invalid", "red") if warning.invalidates else ("warning", "yellow")
        say(f"{label}: {warning.message}", style)


def show_json(result: object) -> None:
    write(msgspec.json.format(msgspec.json.encode(result)).decode() + "\n")


def tell(text: str) -> None:
    """One line on standard error."""
    write(plain(" ".join(text.splitlines())) + "\n", sys.stderr)


@contextmanager
def progress() -> Iterator[Progress]:
    """A line of status: rewritten in place on a terminal, appended to a log. No thread runs beside a measurement."""
    start = time.monotonic()
    live = sys.stderr.isatty()

    def report(message: str) -> None:
        line = f"[{time.monotonic() - start:4.0f} s] {message}"
        if live:
            write("\r\x1b[K" + plain(line)[: shutil.get_terminal_size().columns - 1], sys.stderr)
        else:
            tell(line)

    try:
        yield report
    finally:
        if live:
            write("\r\x1b[K", sys.stderr)


@contextmanager
def heartbeat(report: Progress, what: str, timeout_s: float, every_s: float = 10.0) -> Iterator[None]:
    """Reports `what`, and again while the block waits for a server. It runs a thread, so it is not for timed work."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(every_s):
            report(f"{what}: still waiting for a reply (--timeout: {timeout_s:g} s)")

    report(what)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def silent(message: str) -> None:
    """Progress for callers that want none."""
