"""Read the sessions of a trace: rows that share a session_id, as Mooncake's do, or name a parent, as Bailian's do."""

from array import array
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.session_columns import delay_s, delay_unit_s, group_turns
from roofcal.loadgen.workload.sessions import numbered_turns, whole_prompts
from roofcal.results.readers.tables import Row, Table, fold
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule, Sessions

_ADDED_NAMES = ("inputlength", "newtokens")  # columns that hold only what a turn adds


class TraceSessions:
    """Collects each row's session and delay."""

    def __init__(self, table: Table, time_unit: str | None) -> None:
        self._table, self._unit_s = table, delay_unit_s(table, time_unit)
        self._has_parents, self._has_delays = "parent" in table, "delay" in table
        self._numbers: dict[str, int] = {}  # by id: the first row that has it
        self._parents: list[str | None] = []
        self._sessions, self._delays_s = array("q"), array("f")

    def add(self, row: Row) -> bool:
        """Note a row, and return whether it continues a session of the rows above."""
        place, name = len(self._sessions), row.text("session")
        self._sessions.append(self._numbers.setdefault(name, place) if name else place)
        self._delays_s.append((self._has_delays and delay_s(row, self._unit_s)) or 0)
        if self._has_parents:
            self._parents.append(row.text("parent"))
        return self._sessions[-1] != place

    def arrange(self, rows: Schedule, notices: list[Notice]) -> Schedule | None:
        """Order the rows, whose times may be NaN, into sessions. None if no session has a second turn."""
        order, counts, time_s = group_turns(self._linked(rows.arrival_s), rows.arrival_s)
        if counts.max() == 1:
            return None
        turn, schedule = numbered_turns(counts), rows.take(order)
        arrival_s = np.repeat(time_s[turn == 0], counts)
        prompts, carries_history = self._prompts(schedule, turn > 0, notices)
        think_s = np.asarray(self._delays_s)[order]
        if think_s.any() and fold(self._table.title("delay")) == "delay" and self._table.is_csv:
            message = f"The trace's delay was read in units of {self._unit_s:g} s. If that is wrong, name it delay_s."
            notices.append(Notice("trace_assumed", message))
        sessions = Sessions(turn, think_s, (time_s - arrival_s).astype(np.float32), carries_history)
        return replace(schedule, arrival_s=arrival_s, prompt_tokens=prompts, sessions=sessions)

    def _linked(self, time_s: NDArray[np.float64]) -> NDArray[np.int64]:
        """Put each row in its parent's session. A second child of one parent is a branch, and starts its own."""
        sessions, continued = np.array(self._sessions), set()
        for place in np.argsort(time_s, kind="stable").tolist() if self._has_parents else ():
            parent = self._numbers.get(self._parents[place] or "")
            if parent is not None and parent not in continued:
                sessions[place] = sessions[parent]
                continued.add(parent)
        return sessions

    def _prompts(
        self, schedule: Schedule, later: NDArray[np.bool_], notices: list[Notice]
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Return the whole prompts, and which carry history. The trace may give only what each turn adds."""
        lengths, title = schedule.prompt_tokens, self._table.title("prompt_tokens")
        if (blocks := schedule.prefixes) is not None:
            opening = np.append(blocks.blocks, -1)[blocks.starts[:-1]]
            if self._has_parents or (opening == np.roll(opening, 1))[later].mean() > 0.5:
                return lengths, np.zeros_like(later)  # the blocks already say what a turn shares
        holds_history = later & (lengths > np.roll(lengths + schedule.output_tokens, 1))
        looks_whole, named_added = holds_history[later].mean() > 0.5, fold(title) in _ADDED_NAMES
        if self._has_parents or (looks_whole and not named_added):
            return lengths, holds_history
        assumed = f"The trace's {title} was read as what each turn adds to its session's history."
        if not named_added:
            fix = "It is too short to hold the history. Name it new_tokens to confirm that."
            notices.append(Notice("trace_assumed", f"{assumed} {fix}"))
        elif looks_whole and fold(title) == "inputlength":
            notices.append(Notice("trace_assumed", f"{assumed} If it is the whole prompt, name it prompt_tokens."))
        return whole_prompts(lengths, schedule.output_tokens, later), later
