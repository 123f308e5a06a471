"""One streamed reply: its events, when its tokens came, and whether it succeeded. This is the hot path."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from roofcal.loadgen.client.tokens import FINISH, NO_COUNT, attribute, running_steps, unstreamed
from roofcal.results.schema.requests import Outcome

MAX_EVENT_BYTES = 4 << 20
MAX_ERROR_BYTES = 64 << 10
# A stream may hold this many events for each token asked for, and this many more. Other lines count for less.
EVENTS_PER_TOKEN, SPARE_EVENTS = 4, 1000

_MOST_TOKENS = 2**31 - 1
_NO_STREAM = "the reply is not a stream of events"


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    role: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


class Reply:
    """A stream's parser. Set `now` to the time of a read, then `feed` its body. A fault sets `error` and `message`."""

    __slots__ = (
        "_bare",
        "_budget",
        "_data",
        "_named_error",
        "_opens_blank",
        "_pending",
        "_plain",
        "_reasoned",
        "cached_tokens",
        "counts",
        "done",
        "error",
        "finished",
        "message",
        "now",
        "sizes",
        "status",
        "text",
        "times",
        "usage",
    )

    def __init__(self, asked_tokens: int) -> None:
        self.now = 0.0
        self.status = 0
        self.error = Outcome.OK
        self.message = ""
        self.finished = self.done = False  # a finish reason came; [DONE] came
        self.usage: _Usage | None = None
        self.cached_tokens = -1
        self.text: list[str] | None = None  # set to a list to keep the answer's pieces, without any reasoning
        # For each chunk that may hold tokens: its time, its bytes of text, and the server's running count, if any.
        self.times, self.sizes, self.counts = array("d"), array("i"), array("i")
        self._budget: float = EVENTS_PER_TOKEN * asked_tokens + SPARE_EVENTS
        self._plain = True  # a 200, between two events
        self._pending = bytearray()
        self._data = bytearray()
        self._named_error = self._bare = self._reasoned = self._opens_blank = False

    def begin(self, status: int) -> None:
        self.status, self._plain = status, status == 200

    def feed(self, body: bytes) -> None:
        whole = body[:6] == b"data: " and body[-3:] == b"}\n\n" and len(body) < MAX_EVENT_BYTES
        if not (whole and self.take_event(body[6:])):
            self._feed_lines(body)

    def take_event(self, data: bytes) -> bool:
        """Read what looks like one whole event, skipping the line parser. False means that it must go to `feed`."""
        try:
            event = _decode(data)
        except _UNREADABLE:
            return False
        if event.choices is None or not self._plain:
            return False
        self._on_event(event)
        return True

    def _on_event(self, event: _Event) -> None:
        self._budget -= 1
        if event.error or self._budget < 0:
            self._fail_event(event.error)
            return
        usage = event.usage
        if usage is not None:
            self._on_usage(usage)
        if not event.choices:
            return
        choice = event.choices[0]
        delta = choice.delta
        text = choice.text if delta is None else delta.content or self._other_output(delta)
        if choice.finish_reason:
            self._on_finish(choice.finish_reason)
        if text:
            if text.__class__ is not str:  # content in parts
                text = str(text)
            elif self.text is not None and (delta is None or delta.content):
                self.text.append(text)
            if not self.times:
                self._opens_blank = text.isspace()
            self.sizes.append(len(text) if text.isascii() else len(text.encode(errors="replace")))
        elif delta is not None and delta.role and not self.times and not (usage and usage.completion_tokens):
            return  # a chat's opening chunk
        else:
            self.sizes.append(FINISH if choice.finish_reason else 0)
        self.times.append(self.now)
        if usage is not None and usage.completion_tokens is not None:
            if missing := len(self.times) - len(self.counts) - 1:
                self.counts.extend([NO_COUNT] * missing)
            self.counts.append(usage.completion_tokens)

    def _other_output(self, delta: _Delta) -> Any:
        """Return a delta's reasoning, or the text of its tool calls."""
        if reasoning := delta.reasoning or delta.reasoning_content:
            self._reasoned = True
            return reasoning
        return delta.tool_calls and (_tool_text(delta.tool_calls) or " ")

    def _on_usage(self, usage: _Usage) -> None:
        if not (
            0 <= (usage.completion_tokens or 0) <= _MOST_TOKENS and 0 <= (usage.prompt_tokens or 0) <= _MOST_TOKENS
        ):
            usage.completion_tokens = None
            self.fail(Outcome.MALFORMED, "the usage holds an impossible count")
            return
        if usage.completion_tokens is not None:
            self.usage = usage
        details = usage.prompt_tokens_details
        if details is not None and details.cached_tokens is not None:
            self.cached_tokens = min(max(details.cached_tokens, -1), _MOST_TOKENS)

    def _on_finish(self, reason: str) -> None:
        self.finished = True
        if reason in ("abort", "error", "cancelled"):
            self.fail(Outcome.STREAM_ERROR, f"the server ended the reply with finish_reason {reason}")

    def _fail_event(self, error: Any) -> None:
        if error:
            self.fail(Outcome.STREAM_ERROR, error_message({"error": error}))
        else:
            limit = f"{EVENTS_PER_TOKEN} events for each token asked for, and {SPARE_EVENTS:,} more"
            self.fail(Outcome.TOO_LARGE, f"the stream passed the limit of {limit}")

    def fail(self, error: Outcome, message: str) -> None:
        """Mark the reply as failed, unless it already is."""
        if not self.error:
            self.error, self.message, self._plain = error, message, False

    def _feed_lines(self, body: bytes) -> None:
        """Parse server-sent events in full: any line ending, comments, and events split at any byte."""
        if self.error or not body:
            return
        pending = self._pending
        if self.status != 200:
            pending += body
            if len(pending) > MAX_ERROR_BYTES:
                self.end()
            return
        # A CR at the end may be half of a CRLF, so it is remembered and its LF dropped.
        if pending == b"\r":
            pending.clear()
            body = body.removeprefix(b"\n")
        for line in body.splitlines(keepends=True):
            pending += line
            if len(pending) + len(self._data) > MAX_EVENT_BYTES:
                self.fail(Outcome.TOO_LARGE, f"an event passed the limit of {MAX_EVENT_BYTES >> 20} MiB")
            elif line[-1] in b"\r\n":
                self._on_line(bytes(pending).rstrip(b"\r\n"))
                pending.clear()
            if self.error:
                return
        if body.endswith(b"\r"):
            pending += b"\r"
        self._plain = not (pending or self._data or self._named_error)

    def _on_line(self, line: bytes) -> None:
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data" or name == b"error":  # older llama.cpp sends a field named error
            self._data += value + b"\n"
            self._named_error |= name == b"error"
        elif not line and self._data:
            data = bytes(self._data).strip()
            self._data.clear()
            self._on_data(data)
        elif name.lstrip()[:1] in (b"{", b"<") or (self._data and name not in (b"", b"event", b"id", b"retry")):
            self._bare |= not self._data  # no stream at all, but it may be an error worth reading
            self._data += line + b"\n"
        else:
            self._named_error |= name == b"event" and value.strip() == b"error"
            self._spend(len(line))

    def _spend(self, size: int) -> None:
        """Count a line that is no event towards the stream's limit, so that endless comments end too."""
        self._budget -= 0.05 + size / 4096
        if self._budget < 0:
            self._fail_event(None)

    def _on_data(self, data: bytes) -> None:
        if self._named_error:
            self.fail(Outcome.STREAM_ERROR, body_message(data))
            return
        if data in (b"[DONE]", b""):
            self.done |= bool(data)
            self._spend(0)
            return
        try:
            event, document = _read_event(data)
        except _UNREADABLE:
            broken = f"an event of {len(data):,} bytes is not a completion chunk in JSON"
            self.fail(Outcome.MALFORMED, _NO_STREAM if self._bare else broken)
            return
        if event.choices is None and (document.get("object") == "error" or "detail" in document):
            self.fail(Outcome.STREAM_ERROR, error_message(document))
        elif self._bare and not event.error:
            self.fail(Outcome.MALFORMED, _NO_STREAM)
        else:
            self._on_event(event)

    def end(self) -> None:
        """Decide whether the reply succeeded, now that its body has ended."""
        if self.status != 200:
            self.fail(Outcome.HTTP, body_message(bytes(self._pending)) or f"HTTP {self.status}")
            return
        if self._pending or self._data:
            self._feed_lines(b"\n\n\n")
        if not (self.finished or self.done):
            self.fail(Outcome.TRUNCATED, "the stream ended with neither a finish reason nor [DONE]")

    def chunks(self) -> tuple["array[float]", "array[int]"]:
        """Return when each chunk with tokens came, and how many it held."""
        times, sizes = self.times, self.sizes
        total = self.usage.completion_tokens if self.usage else None
        if total == len(times) and not self.counts and min(sizes, default=0) > 0:
            return times, array("H", [1]) * total
        if self._opens_blank and total and sum(size > 0 for size in sizes) > total:
            sizes[0] = 0  # it was sent to open the stream, and the count has no token for it
        places, tokens = attribute(sizes, self.counts, total, self.hidden_reasoning_tokens)
        return array("d", [times[place] for place in places]), array("H", [min(n, 0xFFFF) for n in tokens])

    @property
    def hidden_reasoning_tokens(self) -> int:
        """The reasoning tokens that the usage counts as output, if no reasoning was streamed."""
        usage = self.usage
        if usage is None or usage.completion_tokens_details is None or self._reasoned:
            return 0
        hidden, total = usage.completion_tokens_details.reasoning_tokens or 0, usage.completion_tokens or 0
        # Some servers stream reasoning as content, and some count it apart from the output.
        return hidden if 0 < hidden < total and 0.9 * sum(size > 0 for size in self.sizes) <= total - hidden else 0

    @property
    def unstreamed_tokens(self) -> int:
        """The output tokens that the usage counts, and that neither the stream nor hidden reasoning accounts for."""
        total = (self.usage and self.usage.completion_tokens) or 0
        if total <= len(self.sizes) or running_steps(self.sizes, self.counts, total):
            return 0
        return unstreamed(self.sizes, total - self.hidden_reasoning_tokens)


class Exchange(Reply):
    """A request and its reply. Times are readings of time.monotonic."""

    __slots__ = ("due_s", "hang_up", "index", "output_tokens", "prompt_tokens", "sent_s", "turn", "urgent", "waited")

    def __init__(self, index: int, due_s: float, prompt_tokens: int, output_tokens: int) -> None:
        super().__init__(output_tokens)
        self.index, self.due_s, self.prompt_tokens, self.output_tokens = index, due_s, prompt_tokens, output_tokens
        self.sent_s = float("nan")
        self.waited = False  # for a connection
        self.turn = 0  # earlier turns of its session
        self.urgent = False  # another request falls due as soon as this one ends
        self.hang_up: Callable[[], None] | None = None


def _tool_text(calls: Any) -> str:
    functions = [call.get("function") for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    return "".join(str(f.get(key) or "") for f in functions if isinstance(f, dict) for key in ("name", "arguments"))


def _read_event(data: bytes) -> tuple[_Event, dict[str, Any]]:
    """Decode an event, even one with half a character. Unless it is an ordinary chunk, return its JSON too."""
    try:
        event = _decode(data)
        if event.choices is not None:
            return event, {}
    except (UnicodeDecodeError, msgspec.DecodeError):
        pass
    document = json.loads(data.decode(errors="replace"))
    return msgspec.convert(document, _Event), document


def body_message(body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        return error_message(json.loads(text))
    except (ValueError, RecursionError):
        return text.strip()


def error_message(document: Any) -> str:
    """Extract an error's message from any of the shapes that servers use, without the inputs that it echoes."""
    for _ in range(4):
        if isinstance(document, list) and document:
            document = document[0]
        if not isinstance(document, dict):
            break
        if "msg" in document:  # pydantic's
            return f"{document['msg']} {document.get('loc', '')}".strip()
        key = next((key for key in ("message", "error", "detail") if document.get(key)), None)
        if key is None:
            break
        document = document[key]
    return str(document)
