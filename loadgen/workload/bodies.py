"""Build the bytes of each request. A synthetic prompt is a few unique tokens, then a slice of one random pool."""

import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np

from roofcal.loadgen.endpoint import STREAM_HEADERS, Dialect, Endpoint
from roofcal.results.schema.requests import Schedule

# Ordinary tokens in every vocabulary that we know: above the special ones, and below the smallest size.
LOWEST_ID, HIGHEST_ID = 1000, 9999

# Common words, which tokenizers keep whole. All have four letters, so that they slice as token ids do.
_WORDS = """
able also area away back ball bank base best blue body book both call came card care case city cold come cost dark data
days deep does done door down each easy else even ever eyes face fact fall fast feel feet film find fire five food form
four free from full game gave girl give goes gold good half hand hard have head hear help here high hold home hope hour
idea into just keep kind knew know land last late lead left less life like line list live long look lost love made main
make many mean mind more most move much must name near need news next note once only open over page part past plan play
read real rest road role room said same seen self show side site size some song soon stay step stop such sure take talk
team tell term test text than that them then they this time told took town tree true turn type upon used very view want
week well went were what when wide will with word work year your
"""
_WIDTH = 5  # bytes of `1234,` and of ` word`
_POOL = 1 << 17
_HEAD = 8
_USER = b'{"role":"user","content":"%s"}'
_STRIDE = 2**61 - 1  # a prime, so that no two keys share a head


@dataclass(frozen=True, slots=True)
class FollowUp:
    """A later turn of the user's own conversation. Its request holds the history, and then `messages`."""

    messages: list[dict[str, Any]]
    fields: dict[str, Any]  # over those of the turn before
    given_reply: list[dict[str, Any]]  # the file's reply to the turn before

    def after(self, before: dict[str, Any], reply: str) -> dict[str, Any]:
        """Continue a request with the server's reply to it.

        The file's reply stands in if the server's had no text, or if it called tools, whose results name its calls.
        """
        use_given = self.given_reply and (not reply or any(one.get("tool_calls") for one in self.given_reply))
        replies = self.given_reply if use_given else [{"role": "assistant", "content": reply}]
        kept = {name: value for name, value in before.items() if name not in ("prompt", "max_completion_tokens")}
        history = before.get("messages") or [{"role": "user", "content": before["prompt"]}]
        return kept | self.fields | {"messages": [*history, *replies, *self.messages]}


# The user's own prompt: text, the messages of a chat, or a request's fields with either as "prompt" or "messages".
OwnPrompt = str | list[dict[str, Any]] | dict[str, Any] | FollowUp


def as_fields(prompt: OwnPrompt) -> dict[str, Any]:
    """Convert a prompt of any form to a request's fields."""
    if isinstance(prompt, FollowUp):
        return prompt.fields | {"messages": prompt.messages}
    return prompt if isinstance(prompt, dict) else {"prompt" if isinstance(prompt, str) else "messages": prompt}


def new_content_seed() -> int:
    """Draw a seed for prompts that no server has cached."""
    return secrets.randbits(64)


@cache
def _symbols(token_ids: bool) -> list[bytes]:
    if token_ids:
        return [b"%d," % number for number in range(LOWEST_ID, HIGHEST_ID + 1)]
    return [b" " + word.encode() for word in _WORDS.split()]


class Content:
    """Random tokens. One seed and key always give the same ones, and two keys differ within the first few."""

    def __init__(self, seed: int, token_ids: bool) -> None:
        self._symbols = _symbols(token_ids)
        draws = random.Random(seed)
        picks = np.frombuffer(draws.randbytes(4 * _POOL), "<u4") % len(self._symbols)
        self._pool: bytes = np.array(self._symbols, f"S{_WIDTH}")[picks].tobytes() * 2
        self._offset = draws.getrandbits(128)

    def segment(self, key: int, length: int) -> bytes:
        symbols, head = self._symbols, []
        number = self._offset + key * _STRIDE
        start = number % _POOL * _WIDTH
        for _ in range(min(length, _HEAD)):
            number, digit = divmod(number, len(symbols))
            head.append(symbols[digit])
        turns, rest = divmod(length - len(head), _POOL)
        head += [self._pool[start : start + _POOL * _WIDTH]] * turns if turns else ()
        return b"".join(head) + self._pool[start : start + rest * _WIDTH]


class Bodies:
    """Builds the JSON of a request, in the server's dialect."""

    def __init__(self, endpoint: Endpoint, dialect: Dialect, seed: int | None = None) -> None:
        self.dialect, seed = dialect, new_content_seed() if seed is None else seed
        self.content = Content(seed, dialect.token_ids)
        fields: dict[str, Any] = {"model": dialect.model, "stream": True}
        if dialect.usage:
            continuous = {"continuous_usage_stats": True} if dialect.continuous_usage else {}
            fields["stream_options"] = {"include_usage": True, **continuous}
        if dialect.ignore_eos:
            fields["ignore_eos"] = True
        if dialect.cache_salt:
            fields["cache_salt"] = f"{seed:032x}"
        self._fields = fields | dict(endpoint.extra_body)
        self._open = msgspec.json.encode(self._fields)[:-1]
        self._limit = b',"%s":' % dialect.length_field.encode()
        self._min_tokens = dialect.min_tokens and "min_tokens" not in endpoint.extra_body

    def symbols(self, tokens: int) -> int:
        """Count the token ids or words in a prompt that the server will count as this many tokens."""
        return max(1, round((tokens - self.dialect.added_tokens) / self.dialect.tokens_per_symbol))

    def synthetic(self, symbols: bytes, output_tokens: int) -> bytes:
        return self.of_transcript(self.opening(symbols), output_tokens)

    def opening(self, symbols: bytes, system: bytes = b"") -> bytes:
        """Start a transcript, which is the inside of the JSON list or string that holds a synthetic prompt."""
        if self.dialect.api != "chat":
            return system + symbols
        return (b'{"role":"system","content":"%s"},' % system if system else b"") + _USER % symbols

    def continued(self, transcript: bytes, reply: str, symbols: bytes) -> bytes:
        """Add a reply and the next turn to a transcript of words."""
        quoted = msgspec.json.encode(reply)
        if self.dialect.api != "chat":
            return transcript + quoted[1:-1] + symbols
        return b'%s,{"role":"assistant","content":%s},%s' % (transcript, quoted, _USER % symbols)

    def of_transcript(self, transcript: bytes, output_tokens: int) -> bytes:
        if self.dialect.token_ids:
            prompt = b'"prompt":[%s]' % transcript[:-1]
        else:
            prompt = (b'"messages":[%s]' if self.dialect.api == "chat" else b'"prompt":"%s"') % transcript
        least = b',"min_tokens":%d' % output_tokens if self._min_tokens else b""
        return b"%s%s%d%s,%s}" % (self._open, self._limit, output_tokens, least, prompt)

    def own(self, prompt: OwnPrompt, output_tokens: int) -> bytes:
        """Build the request for one of the user's prompts. Its own fields override ours and those of --extra-body."""
        given = as_fields(prompt)
        least = {"min_tokens": output_tokens} if self._min_tokens else {}
        body = self._fields | {self.dialect.length_field: output_tokens} | least | given
        if self.dialect.api == "chat" and "messages" not in given:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return msgspec.json.encode(body)


class Requests:
    """Builds the whole HTTP request for each index of a schedule. In sessions, it holds each until `forget`."""

    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, schedule: Schedule, seed: int, own: Sequence[OwnPrompt] = ()
    ) -> None:
        self._bodies, self._schedule, self._own = Bodies(endpoint, dialect, seed), schedule, own
        self._transcripts: dict[int, bytes] = {}
        self._own_requests: dict[int, dict[str, Any]] = {}
        headers = STREAM_HEADERS | endpoint.request_headers()
        lines = [f"POST {endpoint.target(dialect.route())} HTTP/1.1", *map(": ".join, headers.items())]
        self._head = "\r\n".join(lines).encode()
        # The id finds a request in the server's log.
        self._id = None if "x-request-id" in headers else b"\r\nx-request-id: roofcal-%08x-" % (seed & 0xFFFFFFFF)

    def lengths(self, index: int) -> tuple[int, int]:
        """Look up a request's prompt and output tokens. A closed loop goes round its schedule."""
        place = index % len(self._schedule)
        return self._schedule.prompt_tokens.item(place), self._schedule.output_tokens.item(place)

    def build(self, index: int, reply: str = "") -> bytes:
        """Build a request. `reply` is the server's to the one before, if this one carries it."""
        output_tokens = self.lengths(index)[1]
        # A server that streams half a character at a time leaves surrogates, which UTF-8 cannot hold.
        reply = reply and reply.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if self._own:
            body = self._bodies.own(self._own_fields(index, reply), output_tokens)
        else:
            body = self._bodies.of_transcript(self._transcript(index, reply), output_tokens)
        name = b"%s%d" % (self._id, index) if self._id else b""
        return b"%s%s\r\ncontent-length: %d\r\n\r\n%s" % (self._head, name, len(body), body)

    def forget(self, index: int) -> None:
        self._transcripts.pop(index, None)
        self._own_requests.pop(index, None)

    def prefix_alone(self) -> bytes:
        """Build the body of a request that puts the schedule's fixed prefix into the server's cache."""
        bodies = self._bodies
        prefix = bodies.content.segment(1, self._prefix_symbols())
        return bodies.of_transcript(bodies.opening(bodies.content.segment(3, 1), prefix), 1)

    def _own_fields(self, index: int, reply: str) -> dict[str, Any]:
        prompt = self._own[index % len(self._own)]
        fields = (
            prompt.after(self._own_requests[index - 1], reply) if isinstance(prompt, FollowUp) else as_fields(prompt)
        )
        if self._schedule.sessions:
            self._own_requests[index] = fields
        return fields

    def _transcript(self, index: int, reply: str) -> bytes:
        bodies, sessions, tokens = self._bodies, self._schedule.sessions, self.lengths(index)[0]
        if sessions and sessions.carries_history.item(index % len(self._schedule)):
            added = tokens - sum(self.lengths(index - 1)) - bodies.dialect.turn_added_tokens
            symbols = bodies.content.segment(2 * index, max(1, round(added / bodies.dialect.tokens_per_symbol)))
            transcript = bodies.continued(self._transcripts[index - 1], reply, symbols)
        else:
            transcript = self._opening(index, tokens)
        if sessions:
            self._transcripts[index] = transcript
        return transcript

    def _prefix_symbols(self) -> int:
        return round(self._schedule.prefix_tokens / self._bodies.dialect.tokens_per_symbol)

    def _opening(self, index: int, tokens: int) -> bytes:
        """Assemble a prompt: what it shares (odd keys of `Content`), then its own tokens (even keys)."""
        schedule, segment = self._schedule, self._bodies.content.segment
        left = self._bodies.symbols(tokens)
        parts, system = [], b""
        if schedule.prefixes is not None:
            place, prefixes = index % len(schedule), schedule.prefixes
            size = max(1, round(prefixes.block_tokens / self._bodies.dialect.tokens_per_symbol))
            for block in prefixes.blocks[prefixes.starts[place] : prefixes.starts[place + 1]].tolist():
                parts.append(segment(2 * block + 1, min(size, left)))
                left -= min(size, left)
        elif schedule.prefix_tokens:
            system = segment(1, shared := min(self._prefix_symbols(), left - 1))
            left -= shared
        elif schedule.shared_prefix:
            parts.append(segment(1, shared := round(schedule.shared_prefix * left)))
            left -= shared
        return self._bodies.opening(b"".join(parts) + segment(2 * index, left), system)

    def without_prompt(self, index: int, message: str) -> str:
        """Cut from a server's error message whatever it quotes of the user's own prompt."""
        if not self._own:
            return message
        sent = self._own_requests.get(index) or self._own[index % len(self._own)]
        prompt, kept = " ".join(str(sent).split()), list(message)
        width = min(12, max(len(prompt), 4))
        for start in range(len(message) - width + 1):
            if message[start : start + width] in prompt:
                kept[start : start + width] = "\0" * width
        return "...".join(part for part in "".join(kept).split("\0") if part)
