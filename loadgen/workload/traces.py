"""Read a trace into a schedule: Azure's, Mooncake's, BurstGPT's, Bailian's, or any table of times and lengths."""

import io
import zipfile
from array import array
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from roofcal.loadgen.workload.lengths import MOST_TOKENS
from roofcal.loadgen.workload.session_columns import DELAY_NAMES, SESSION_NAMES
from roofcal.loadgen.workload.trace_sessions import TraceSessions
from roofcal.loadgen.workload.trace_times import TIME_NAMES, Times
from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json
from roofcal.results.readers.tables import Row, Table, fold, listed
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Prefixes, Schedule, Sessions

MOONCAKE_BLOCK_TOKENS = 512
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 8, 4, 1)

PROMPT_NAMES = ("context_tokens", "input_length", "request_tokens", "input_tokens", "prompt_length", "prompt_len")
OUTPUT_NAMES = ("generated_tokens", "output_length", "response_tokens", "completion_tokens", "output_len")
_COLUMNS = {
    "timestamp": TIME_NAMES,
    "prompt_tokens": [*PROMPT_NAMES, "new_tokens", "input_len", "num_prefill_tokens", "isl", "input", "prompt"],
    "output_tokens": [*OUTPUT_NAMES, "num_decode_tokens", "osl", "output", "max_tokens"],
    "hash_ids": [],
    "session": SESSION_NAMES,
    "parent": ["parent_chat_id", "parent_id"],
    "delay": DELAY_NAMES,
}


@dataclass(frozen=True)
class Trace:
    schedule: Schedule
    notices: list[Notice] = field(default_factory=list)


def load_trace(path: Path, time_unit: str | None = None) -> Trace:
    """Read a trace in order of time, from 0, with warnings about what was left out or assumed."""
    table = Table(path, _COLUMNS, required=["timestamp", "prompt_tokens", "output_tokens"])
    times, prompts, outputs, blocks = Times(table, time_unit), array("i"), array("i"), _Blocks()
    has_blocks, skipped = "hash_ids" in table, 0
    # BurstGPT's sessions are only labels: each row has its own time and its whole prompt.
    has_sessions = ("session" in table or "delay" in table) and fold(table.title("prompt_tokens")) != "requesttokens"
    sessions = TraceSessions(table, time_unit) if has_sessions else None
    for row in table:
        prompt, output = tokens_in(row, "prompt_tokens"), tokens_in(row, "output_tokens")
        if not (prompt and output):  # how logs show a failed request
            skipped += 1
            continue
        times.add(row, may_be_empty=sessions is not None and sessions.add(row))
        prompts.append(prompt)
        outputs.append(output)
        if has_blocks:
            blocks.add(row)
    if not prompts:
        raise InputError(f"{path} holds no request with a prompt and an output. Add a row for each request.")
    arrival_s, notices = times.arrival_s(), [*times.notices, *table.commented_rows()]
    rows = Schedule(arrival_s, np.asarray(prompts), np.asarray(outputs), prefixes=blocks.prefixes(prompts, notices))
    # Ties go by their lengths, so that the order of the rows does not matter.
    schedule = (sessions and sessions.arrange(rows, notices)) or rows.take(np.lexsort((outputs, prompts, times.values)))
    if skipped:
        message = f"{skipped:,} rows of the trace have a length of 0 and were left out."
        notices.append(Notice("trace_rows_skipped", message))
    if unused := table.unused(*() if schedule.sessions else ("session", "parent", "delay")):
        notices.append(Notice("unused_columns", f"These columns of {path.name} are not used: {listed(unused)}."))
    return Trace(schedule, notices)


def tokens_in(row: Row, name: str) -> int:
    tokens = row.count(name)
    if tokens is None or not 0 <= tokens <= MOST_TOKENS:
        shown = "empty" if tokens is None else f"{tokens:.12g}"
        raise row.error(f"{row.table.title(name)} is {shown}. Give a number of tokens, up to {MOST_TOKENS:,}.")
    return tokens


class _Blocks:
    """Mooncake's hash_ids: one for each block of a prompt, and equal where prompts open alike."""

    def __init__(self) -> None:
        self._numbers: dict[float | str, int] = {}
        self._blocks, self._counts = array("q"), array("q")

    def add(self, row: Row) -> None:
        ids = row.value("hash_ids")
        if not isinstance(ids, list):
            with suppress(InputError):
                ids = parse_json(row.text("hash_ids") or "[]", "hash_ids")
        if not isinstance(ids, list) or not all(type(one) in (int, float, str) for one in ids):
            raise row.error("hash_ids is not a list of block ids. Write it like [0, 1, 7].")
        self._blocks.extend(self._numbers.setdefault(one, len(self._numbers)) for one in ids)
        self._counts.append(len(ids))

    def prefixes(self, prompts: "array[int]", notices: list[Notice]) -> Prefixes | None:
        if not self._blocks:
            return None
        counts = np.asarray(self._counts)
        # Other traces in this form have smaller blocks, which shows in how many a prompt has.
        tokens = np.asarray(prompts)
        sizes = (size for size in _BLOCK_SIZES if (abs(counts - tokens / size) < 1)[counts > 0].mean() > 0.9)
        if (size := next(sizes, None)) is None:
            size = MOONCAKE_BLOCK_TOKENS
            message = f"No block size fits the trace's hash_ids, so Mooncake's {size} tokens is assumed."
            notices.append(Notice("trace_assumed", f"{message} Give one id for each block of a prompt."))
        return Prefixes(np.asarray(self._blocks), np.concatenate(([0], np.cumsum(counts))), size)


def encode_trace(schedule: Schedule) -> bytes:
    """Encode a schedule as NumPy's .npz, so that its record can be rerun without the trace file."""
    arrays = {name: getattr(schedule, name) for name in ("arrival_s", "prompt_tokens", "output_tokens")}
    if prefixes := schedule.prefixes:
        arrays |= {"blocks": prefixes.blocks, "starts": prefixes.starts, "block_tokens": prefixes.block_tokens}
    if sessions := schedule.sessions:
        arrays |= vars(sessions)
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_stored_trace(path: Path) -> Schedule:
    try:
        with np.load(path) as stored:
            blocks = "blocks" in stored and Prefixes(stored["blocks"], stored["starts"], int(stored["block_tokens"]))
            columns = stored["arrival_s"], stored["prompt_tokens"], stored["output_tokens"]
            sessions = Sessions(*(stored[one.name] for one in fields(Sessions))) if "turn" in stored else None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is missing or damaged. Restore it, or run roofcal load with the trace.") from None
    return Schedule(*columns, prefixes=blocks or None, sessions=sessions)
