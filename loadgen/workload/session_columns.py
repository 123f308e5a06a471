"""The columns that make a table's rows the turns of sessions. Traces and prompt files share them."""

import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.trace_times import UNITS_S
from roofcal.results.readers.quantities import MOST_SECONDS
from roofcal.results.readers.tables import Row, Table, fold

SESSION_NAMES = ("session_id", "conversation_id", "chat_id")
DELAY_NAMES = ("delay_ms", "delay_s", "think_time", "think_time_s", "think_time_ms")


def delay_unit_s(table: Table, time_unit: str | None) -> float:
    """Find the unit of the delay column. A bare `delay` is in milliseconds, as AIPerf writes it."""
    name = fold(table.title("delay"))
    named = "ms" if name.endswith("ms") else "s" if name.endswith("s") else None
    return UNITS_S[named or time_unit or ("ms" if name == "delay" else "s")]


def delay_s(row: Row, unit_s: float) -> float | None:
    """Read how long a turn waits after the reply before it."""
    if (delay := row.number("delay")) is None:
        return None
    if not 0 <= delay * unit_s <= MOST_SECONDS:
        raise row.error(f"{row.table.title('delay')} is {delay:g}. Give the wait after the reply before, or 0.")
    if delay and "session" not in row.table:
        raise row.error(f"{row.table.title('delay')} waits for an earlier reply. Add a session_id to say which.")
    return delay * unit_s


def group_turns(
    session: NDArray[np.int64], time_s: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    """Order rows by their session's start, then by turn. Returns that order, each session's turns, and each row's time.

    A row whose time is NaN follows the one above it in its session, and takes its time.
    """
    order = np.argsort(session, kind="stable")
    timed = np.maximum.accumulate(np.where(np.isnan(time_s[order]), 0, np.arange(len(order))))
    filled = np.empty_like(time_s)
    filled[order] = time_s[order][timed]
    _, numbers, counts = np.unique(session, return_inverse=True, return_counts=True)
    start_s = np.full(len(counts), np.inf)
    np.minimum.at(start_s, numbers, filled)
    order = np.lexsort((filled, numbers, start_s[numbers]))
    return order, counts[np.argsort(start_s, kind="stable")], filled[order]
