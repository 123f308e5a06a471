"""Read the user's own prompts, one request a row. Their text is sent, and never stored."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from roofcal.loadgen.workload.bodies import OwnPrompt
from roofcal.loadgen.workload.lengths import MOST_TOKENS
from roofcal.loadgen.workload.traces import OUTPUT_NAMES, SESSION_NAMES, tokens_in
from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json
from roofcal.results.readers.tables import Row, Table, fold, listed
from roofcal.results.schema.findings import Notice

MOST_PROMPTS = 1_000_000
MOST_BYTES = 1 << 30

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
_CONVERSATIONS = ("conversations", "conversation", "turns", "history")
# Streaming is how tokens are timed, and a data set's answers are no part of a request.
_NEVER_SENT = {"stream", "stream_options", "output", "response", "answer", "completion", *_TEXTS}
_CHAT_ONLY = {"messages", "tools", "tool_choice", "functions", "chat_template_kwargs"}
_NO_SESSIONS = (
    'and sessions cannot be replayed yet. Give each request a row of its own, with its history in "messages".'
)
_NAMES = {fold(name): name for name in (*_NEVER_SENT, *_SYSTEM, *_LIMITS, *_CONVERSATIONS, "messages", "body")}


@dataclass(frozen=True)
class OwnPrompts:
    prompts: list[OwnPrompt] = field(repr=False)
    output_tokens: list[int]  # 0 where a row gives none
    digest: str
    notices: list[Notice] = field(default_factory=list)

    @property
    def need_chat(self) -> bool:
        rich = (prompt for prompt in self.prompts if not isinstance(prompt, str))
        return any(isinstance(prompt, list) or _CHAT_ONLY & prompt.keys() for prompt in rich)


def read_prompts(path: Path) -> OwnPrompts:
    columns = dict.fromkeys(_NAMES.values(), ()) | {"session": SESSION_NAMES}
    table = Table(path, columns, max_rows=MOST_PROMPTS, free_text=True)
    if table.places.keys().isdisjoint((*_TEXTS, *_CONVERSATIONS, "messages", "body")):
        raise InputError(f'{path} has no prompts. Put {{"prompt": "..."}} or {{"messages": [...]}} on each line.')
    names = [_NAMES.get(fold(title), title or f"column {place}") for place, title in enumerate(table.header, 1)]
    prompts, outputs, digest, size, sessions = [], [], hashlib.sha256(), 0, set()
    sent: dict[str, None] = {}
    unused: dict[str, None] = {}
    for row in table:
        if (session := row.text("session")) in sessions:
            raise row.error(f"this row continues a session, {_NO_SESSIONS}")
        sessions |= {session} if session else set()
        fields = _fields(row, names, unused)
        content, limit = _content(row, fields), _limit(row, fields)
        unused |= dict.fromkeys(name for name in list(fields) if name in _NEVER_SENT and fields.pop(name) != "")
        sent |= dict.fromkeys(fields)
        prompts.append({"prompt" if isinstance(content, str) else "messages": content} | fields if fields else content)
        outputs.append(limit)
        try:
            encoded = msgspec.json.encode([prompts[-1], limit])
        except (UnicodeError, TypeError):
            raise row.error("this row holds something that is not text or JSON. Save the file as UTF-8.") from None
        digest.update(encoded)
        if (size := size + len(encoded)) > MOST_BYTES:
            raise InputError(f"{path} holds over {MOST_BYTES >> 30} GiB of prompts, which is the limit. Split it.")
    if not prompts:
        raise InputError(f"{path} holds no prompt. Add one on each line.")
    notices = (
        [Notice("unused_columns", f"These fields of {path.name} are not sent: {listed(unused)}.")] if unused else []
    )
    if sent:
        message = f"These fields of {path.name} are sent as given, beside the prompt: {listed(sent)}."
        notices.append(Notice("prompt_fields", f"{message} A server may ignore one that it does not know."))
    return OwnPrompts(prompts, outputs, digest.hexdigest()[:16], notices)


def _fields(row: Row, names: list[str], unused: dict[str, None]) -> dict[str, Any]:
    """Collect a row's fields. In an OpenAI batch file they are those of `body`."""
    fields = {name: cell for name, cell in zip(names, row.cells, strict=True) if cell is not None}
    if row.table.is_csv:
        fields = {name: _typed(name, cell) for name, cell in fields.items() if cell.strip()}
    if isinstance(body := fields.get("body"), dict):
        unused |= dict.fromkeys(name for name in fields if name != "body")
        fields = {name: value for name, value in body.items() if value is not None}
    if name := next((name for name in _CONVERSATIONS if fields.get(name)), None):
        raise row.error(f'"{name}" holds a conversation, as in ShareGPT, {_NO_SESSIONS}')
    if fields.get("n", 1) != 1:
        raise row.error('"n" asks for several replies, whose tokens cannot be timed apart. Remove it.')
    return fields


def _typed(name: str, cell: str) -> Any:
    """A CSV holds only text, but a server wants 0.1 as a number and tools as a list."""
    with suppress(InputError):
        return cell if name in _TEXTS or name in _SYSTEM else parse_json(cell, name)
    return cell


def _content(row: Row, fields: dict[str, Any]) -> str | list[dict[str, Any]]:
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
    if system := [{"role": "system", "content": text} for name in _SYSTEM if (text := fields.pop(name, None))]:
        return system + ([{"role": "user", "content": content}] if isinstance(content, str) else content)
    return content


def _limit(row: Row, fields: dict[str, Any]) -> int:
    """Take the reply's length out of a row's fields, whatever it is called there. 0 if there is none."""
    limits = {}
    for name in filter(fields.__contains__, _LIMITS):
        value = fields[name] if name == "max_completion_tokens" else fields.pop(name)
        if row.value(name) is not None:
            limits[name] = tokens_in(row, name) if row.text(name) else 0
        elif type(value) is int and 0 <= value <= MOST_TOKENS:
            limits[name] = value
        else:
            raise row.error(f"{name} is {str(value)[:40]!r}. Give a number of tokens, up to {MOST_TOKENS:,}.")
    if len(set(limits.values()) - {0}) > 1:
        raise row.error(f"{' and '.join(limits)} give different lengths for the reply. Keep one.")
    return max(limits.values(), default=0)
