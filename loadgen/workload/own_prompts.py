"""Read the user's own prompts and conversations. Their text is sent, and never stored."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.bodies import FollowUp, OwnPrompt
from roofcal.loadgen.workload.prompt_rows import FIELDS, PROMPT_FIELDS, GivenTurn, RowReader, as_chat, as_text
from roofcal.loadgen.workload.session_columns import DELAY_NAMES, SESSION_NAMES, delay_s, delay_unit_s, group_turns
from roofcal.loadgen.workload.sessions import numbered_turns
from roofcal.loadgen.workload.trace_times import TIME_NAMES, Times
from roofcal.results.errors import InputError
from roofcal.results.readers.tables import Table, listed
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule, Sessions

MOST_PROMPTS = 1_000_000
MOST_BYTES = 1 << 30
TOKENS_PER_BYTE = 0.25  # of English, under today's tokenizers

_CHAT_ONLY = {"messages", "tools", "tool_choice", "functions", "chat_template_kwargs"}
_COLUMNS = dict.fromkeys(FIELDS.values(), ()) | {
    "session": SESSION_NAMES,
    "delay": DELAY_NAMES,
    "timestamp": TIME_NAMES,
}


@dataclass(frozen=True, kw_only=True)
class OwnPrompts:
    """A file's requests, session by session. `rows` has an entry for each, with these meanings until a run fills it:

    `prompt_tokens` are the bytes of text that the request adds, `output_tokens` are 0 where the file gives none,
    and `think_s` is NaN where it gives none.
    """

    prompts: list[OwnPrompt] = field(repr=False)
    rows: Schedule
    reply_bytes: NDArray[np.int32]  # of the file's own reply to each request
    common_bytes: int  # of text that opens every session, such as tools and a system prompt
    is_timed: bool
    digest: str
    notices: list[Notice]
    # How a server counts the text. These are rough until it has been asked.
    tokens_per_byte: float = TOKENS_PER_BYTE
    template_tokens: float = 0.0

    @property
    def need_chat(self) -> bool:
        rich = (prompt for prompt in self.prompts if not isinstance(prompt, str))
        return any(not isinstance(prompt, dict) or _CHAT_ONLY & prompt.keys() for prompt in rich)


def holds_prompts(path: Path) -> bool:
    """Say whether a file holds text, unlike a trace, whose `prompt` or `input` is a length."""
    with suppress(InputError):
        for row in Table(path, _COLUMNS, free_text=True):
            values = (row.value(name) for name in PROMPT_FIELDS)
            return any(isinstance(one, list | dict) or sum(map(str.isalpha, str(one or ""))) > 1 for one in values)
    return False


def read_prompts(
    path: Path, *, most_turns: int | None = None, use_times: bool = False, time_unit: str | None = None
) -> OwnPrompts:
    """Read a prompt file. With `use_times`, a column of times, if it has one, says when each session starts."""
    table = Table(path, _COLUMNS, max_rows=MOST_PROMPTS, free_text=True)
    if table.places.keys().isdisjoint(PROMPT_FIELDS):
        raise InputError(f'{path} has no prompts. Put {{"prompt": "..."}} or {{"messages": [...]}} on each line.')
    if table.is_csv:
        table.check_quotes()
    reader = RowReader(table, split_all=bool(most_turns) and "session" not in table)
    times = Times(table, time_unit) if use_times and "timestamp" in table else None
    rows, sessions, skipped = _read_rows(table, reader, times, delay_unit_s(table, time_unit))
    if not rows:
        raise InputError(f"{path} holds no prompt. Add one on each line.")
    if str(rows[-1][0].content).lower() == "total" and rows[-1][0].limit == sum(one[0].limit for one in rows[:-1]) > 0:
        raise InputError(f"{path} ends with a Total row, which is not a prompt. Remove it.")
    order, counts, time_s = group_turns(np.array(sessions), times.arrival_s() if times else np.zeros(len(rows)))
    timed_rows = zip(order.tolist(), time_s.tolist(), strict=True)
    conversations = (
        [(turn, at_s) for place, at_s in islice(timed_rows, count) for turn in rows[place]] for count in counts.tolist()
    )
    own = _assemble((turns[:most_turns] for turns in conversations), is_timed=times is not None)
    if "timestamp" in table and not times:
        reader.unused[table.title("timestamp")] = None
    return replace(own, notices=[*_notices(path, reader, skipped), *(times.notices if times else ())])


def _read_rows(
    table: Table, reader: RowReader, times: Times | None, unit_s: float
) -> tuple[list[list[GivenTurn]], list[int], int]:
    """Return the turns of each row, the number of each row's session, and how many rows asked nothing."""
    rows: list[list[GivenTurn]] = []
    numbers: dict[str, int] = {}
    sessions, skipped, size = [], 0, 0
    for row in table:
        if not (turns := reader.turns(row)):
            skipped += 1
            continue
        try:
            size += len(msgspec.json.encode(turns))
        except (UnicodeError, TypeError):
            raise row.error("this row holds something that is not text or JSON. Save the file as UTF-8.") from None
        if size > MOST_BYTES:
            raise InputError(
                f"{table.path} holds over {MOST_BYTES >> 30} GiB of prompts, which is the limit. Split it."
            )
        name = row.text("session")
        sessions.append(numbers.setdefault(name, len(rows)) if name else len(rows))
        if (delay := delay_s(row, unit_s)) is not None:
            turns[0].delay_s = delay
        if times:
            times.add(row, may_be_empty=sessions[-1] != len(rows))
        rows.append(turns)
    return rows, sessions, skipped


def _assemble(conversations: Iterator[list[tuple[GivenTurn, float]]], is_timed: bool) -> OwnPrompts:
    """Concatenate the conversations into one schedule, with a digest that shows whether the file has changed."""
    prompts: list[OwnPrompt] = []
    counts, facts, digest = [], [], hashlib.sha256()
    common: bytes | None = None
    for turns in conversations:
        counts.append(len(turns))
        (first, start_s), before = turns[0], None
        if common != b"":
            common = os.path.commonprefix([_text(first), common or _text(first)]) or b""  # noqa: RUF071 (text, not paths)
        for turn, at_s in turns:
            prompts.append(prompt := _prompt(turn, before, first))
            follows, think_s = isinstance(prompt, FollowUp), math.nan if turn.delay_s is None else turn.delay_s
            added_text = as_text(turn.content) if follows else _text(turn)
            sizes = len(added_text), turn.limit, len(as_text(turn.reply or []))
            facts.append((*sizes, start_s, at_s - start_s, think_s, follows))
            timing = [at_s, turn.delay_s] if is_timed or before else []
            digest.update(msgspec.json.encode([prompt, turn.limit, *timing]))
            before = turn
    added, limits, replies, arrival_s, not_before_s, thinks_s, carries = np.array(facts, np.float64).T
    waits_s = thinks_s.astype(np.float32), not_before_s.astype(np.float32)
    sessions = Sessions(numbered_turns(counts), *waits_s, carries > 0) if max(counts) > 1 else None
    rows = Schedule(arrival_s.copy(), added.astype(np.int32), limits.astype(np.int32), sessions=sessions)
    return OwnPrompts(
        prompts=prompts,
        rows=rows,
        reply_bytes=replies.astype(np.int32),
        common_bytes=len(common or b"") if len(counts) > 1 else 0,
        is_timed=is_timed,
        digest=digest.hexdigest()[:16],
        notices=[],
    )


def _text(turn: GivenTurn) -> bytes:
    """Join a request's tools and prompt, which is roughly how a chat template lays them out."""
    return (msgspec.json.encode(turn.fields["tools"]) if "tools" in turn.fields else b"") + as_text(turn.content)


def _prompt(turn: GivenTurn, before: GivenTurn | None, first: GivenTurn) -> OwnPrompt:
    """Build a turn's prompt. A later turn is a FollowUp, unless its messages already hold the whole history."""
    content = turn.content
    is_whole = isinstance(content, list) and len(content) > 1 and content[0] == as_chat(first.content)[0]
    if before and not is_whole:
        return FollowUp(as_chat(content), turn.fields, before.reply or [])
    return {"prompt" if isinstance(content, str) else "messages": content} | turn.fields if turn.fields else content


def _notices(path: Path, reader: RowReader, skipped: int) -> Iterator[Notice]:
    if reader.unused:
        yield Notice("unused_columns", f"These fields of {path.name} are not sent: {listed(reader.unused)}.")
    if reader.sent:
        message = f"These fields of {path.name} are sent as given, beside the prompt: {listed(reader.sent)}."
        yield Notice("prompt_fields", f"{message} A server may ignore one that it does not know.")
    if skipped:
        yield Notice("trace_rows_skipped", f"{skipped:,} conversations of {path.name} ask nothing, and were left out.")
