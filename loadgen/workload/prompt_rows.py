"""Read one row of a prompt file: a request, or a conversation of several."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from roofcal.loadgen.workload.conversations import Message, as_messages, as_tools, split_turns
from roofcal.loadgen.workload.lengths import MOST_TOKENS
from roofcal.loadgen.workload.traces import OUTPUT_NAMES, tokens_in
from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json
from roofcal.results.readers.quantities import MOST_SECONDS
from roofcal.results.readers.tables import Row, Table, fold

# The first form whose first field has text is the prompt, joined by blank lines with that form's other fields.
_TEXT_FORMS = (
    ("prompt",),
    ("instruction", "context", "input"),
    ("text",),
    ("text_input",),
    ("input", "context", "question"),
    ("question", "context"),
)
_TEXTS = {name for form in _TEXT_FORMS for name in form}
_SYSTEM = ("system", "system_prompt")
_LIMITS = ("output_tokens", *OUTPUT_NAMES, "max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens")
_CONVERSATIONS = ("conversations", "conversation", "turns")
# Streaming is how tokens are timed, and a data set's answers and lengths are no part of a request.
_NEVER_SENT = {"stream", "stream_options", "output", "response", "answer", "completion", "input_length", "hash_ids"}
_NEVER_SENT |= _TEXTS
# What ShareGPT, LMSYS-Chat, WildChat and MT-Bench note about a conversation. `model` is the one that once answered.
_METADATA = {"id", "model", "source", "language", "turn", "category", "question_id", "reference", "redacted", "toxic"}
_METADATA |= {"header", "country", "state", "hashed_ip"}
_METADATA |= {"openai_moderation", "detoxify_moderation", "conversation_hash"}

PROMPT_FIELDS = (*_TEXTS, *_CONVERSATIONS, "messages", "body")
FIELDS = {fold(name): name for name in (*_NEVER_SENT, *_SYSTEM, *_LIMITS, *PROMPT_FIELDS, "history")}


@dataclass(slots=True)
class GivenTurn:
    """One request as the file has it."""

    content: str | list[Message]
    fields: dict[str, Any]  # the rest of its body
    limit: int  # on the reply's tokens; 0 if there is none
    reply: list[Message] | None = None
    delay_s: float | None = None


class RowReader:
    """Reads rows, and notes which of their fields are sent. With `split_all`, any `messages` is a conversation."""

    def __init__(self, table: Table, split_all: bool) -> None:
        self.sent: dict[str, None] = {}
        self.unused: dict[str, None] = {}
        self._split_all = split_all
        ours = {table.places.get(name) for name in ("session", "delay", "timestamp")}
        self._names = {
            place: FIELDS.get(fold(title), title or f"column {place + 1}")
            for place, title in enumerate(table.header)
            if place not in ours
        }

    def turns(self, row: Row) -> list[GivenTurn]:
        """List a row's requests. A conversation in which nothing is asked has none."""
        fields = self._fields(row)
        limit = _limit(row, fields)
        name = next((name for name in _CONVERSATIONS if isinstance(fields.get(name), list)), None)
        try:
            turns = self._conversation(row, fields, name, limit) if name else self._request(row, fields, limit)
        except ValueError as error:
            raise row.error(f'the conversation {error}. Give each message a "from" and a "value".') from None
        self._drop(fields, _NEVER_SENT)
        self.sent |= dict.fromkeys(fields)
        for turn in turns:
            turn.fields = fields | turn.fields if turn.fields else fields  # shared, to save memory
        return turns

    def _request(self, row: Row, fields: dict[str, Any], limit: int) -> list[GivenTurn]:
        """Read a row as one request or, if its messages end with a reply, as a conversation to replay."""
        content = _content(row, fields)
        if isinstance(history := fields.get("history"), list):
            del fields["history"]
            content = as_messages(history) + as_chat(content) if history else content
        if system := _system(fields):
            content = system + as_chat(content)
        if isinstance(content, str) or fields.get("continue_final_message"):
            return [GivenTurn(content, {}, limit)]
        if self._split_all or content[-1]["role"] == "assistant":
            return [GivenTurn(added, {}, limit, reply) for added, reply in split_turns(content)]
        return [GivenTurn(content, {}, limit)]

    def _conversation(self, row: Row, fields: dict[str, Any], name: str, limit: int) -> list[GivenTurn]:
        entries, system = fields.pop(name), _system(fields)
        self._drop(fields, _METADATA)
        if tools := as_tools(fields.pop("tools", None)):
            fields["tools"] = tools
        if name != "turns" or any(isinstance(one, dict) and one.keys() & {"from", "content"} for one in entries):
            return [GivenTurn(added, {}, limit, reply) for added, reply in split_turns(system + as_messages(entries))]
        turns = [self._listed_turn(row, entry, limit) for entry in entries]
        for turn in turns[:1]:
            turn.content = system + as_chat(turn.content)
        return turns

    def _listed_turn(self, row: Row, entry: Any, limit: int) -> GivenTurn:
        """Read an entry of `turns`: a question, as in MT-Bench, or an object with a delay in ms, as in AIPerf."""
        fields = dict(entry) if isinstance(entry, dict) else {"text": entry}
        delay_ms = fields.pop("delay", None)
        if delay_ms is not None and not (isinstance(delay_ms, int | float) and 0 <= delay_ms / 1e3 <= MOST_SECONDS):
            raise row.error(f"a turn's delay is {str(delay_ms)[:40]!r}. Give a number of milliseconds.")
        content, limit = _content(row, fields), _limit(row, fields, nested=True) or limit
        self._drop(fields, _NEVER_SENT | {"role", "timestamp"})
        self.sent |= dict.fromkeys(fields)
        return GivenTurn(as_chat(content), fields, limit, None, None if delay_ms is None else delay_ms / 1e3)

    def _drop(self, fields: dict[str, Any], names: set[str]) -> None:
        self.unused |= dict.fromkeys(name for name in list(fields) if name in names and fields.pop(name) != "")

    def _fields(self, row: Row) -> dict[str, Any]:
        """Collect a row's fields. In an OpenAI batch file they are those of `body`."""
        fields = {name: row.cells[place] for place, name in self._names.items() if row.cells[place] is not None}
        if row.table.is_csv:
            fields = {name: _typed(name, cell) for name, cell in fields.items() if cell.strip()}
        if isinstance(body := fields.get("body"), dict):
            self.unused |= dict.fromkeys(name for name in fields if name != "body")
            fields = {name: value for name, value in body.items() if value is not None}
        if fields.get("n", 1) != 1:
            raise row.error('"n" asks for several replies, whose tokens cannot be timed apart. Remove it.')
        return fields


def as_chat(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def as_text(content: str | list[Message]) -> bytes:
    """Join the text of a prompt or a reply, tool calls included."""
    parts = [part for one in as_chat(content) for part in (one.get("content"), one.get("tool_calls")) if part]
    return b"".join(part.encode() if isinstance(part, str) else msgspec.json.encode(part) for part in parts)


def _typed(name: str, cell: str) -> Any:
    """Parse a CSV cell as JSON if it can be, since a server wants 0.1 as a number and tools as a list."""
    with suppress(InputError):
        return cell if name in _TEXTS or name in _SYSTEM else parse_json(cell, name)
    return cell


def _system(fields: dict[str, Any]) -> list[Message]:
    return [{"role": "system", "content": text} for name in _SYSTEM if (text := fields.pop(name, None))]


def _content(row: Row, fields: dict[str, Any]) -> str | list[Message]:
    """Take the prompt out of a row's fields."""
    content = fields.pop("messages", None) or (fields.pop("prompt") if isinstance(fields.get("prompt"), list) else None)
    if content is None:
        texts = {name for name in _TEXTS if isinstance(fields.get(name), str) and fields[name].strip()}
        form = next((form for form in _TEXT_FORMS if form[0] in texts), ())
        content = "\n\n".join(fields.pop(name) for name in form if name in texts)
    elif not isinstance(content, list) or not all(isinstance(one, dict) and "role" in one for one in content):
        content = ""
    if not content:
        raise row.error('there is no prompt. Give "prompt" some text, or "messages" a list of roles and contents.')
    return content


def _limit(row: Row, fields: dict[str, Any], nested: bool = False) -> int:
    """Take the reply's length out of a row's fields, or a `nested` turn's, whatever it is called. 0 if absent."""
    limits = {}
    for name in filter(fields.__contains__, _LIMITS):
        value = fields[name] if name == "max_completion_tokens" else fields.pop(name)
        if not nested and row.value(name) is not None:
            limits[name] = tokens_in(row, name) if row.text(name) else 0
        elif type(value) is int and 0 <= value <= MOST_TOKENS:
            limits[name] = value
        else:
            raise row.error(f"{name} is {str(value)[:40]!r}. Give a number of tokens, up to {MOST_TOKENS:,}.")
    if len(set(limits.values()) - {0}) > 1:
        raise row.error(f"{' and '.join(limits)} give different lengths for the reply. Keep one.")
    return max(limits.values(), default=0)
