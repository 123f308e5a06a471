"""Build the bytes of each request. A synthetic prompt is a few unique tokens, then a slice of one random pool."""

import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

from roofcal.loadgen.server.endpoint import STREAM_HEADERS, Endpoint
from roofcal.loadgen.server.info import Dialect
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
_STRIDE = 2**61 - 1  # a prime, so that no two keys share a head

# The user's own prompt: text, the messages of a chat, or a request's fields with either as "prompt" or "messages".
OwnPrompt = str | list[dict[str, Any]] | dict[str, Any]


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

    def __init__(self, endpoint: Endpoint, dialect: Dialect, seed: int) -> None:
        self.dialect = dialect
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
        self._least = dialect.min_tokens and "min_tokens" not in endpoint.extra_body

    def symbols(self, tokens: int) -> int:
        """How many ids or words make a prompt that the server counts as this many tokens."""
        return max(1, round((tokens - self.dialect.added_tokens) / self.dialect.tokens_a_symbol))

    def synthetic(self, symbols: bytes, output_tokens: int) -> bytes:
        if self.dialect.token_ids:
            return self._body(b'"prompt":[%s]' % symbols[:-1], output_tokens)
        if self.dialect.api == "chat":
            return self._body(b'"messages":[{"role":"user","content":"%s"}]' % symbols, output_tokens)
        return self._body(b'"prompt":"%s"' % symbols, output_tokens)

    def own(self, prompt: OwnPrompt, output_tokens: int) -> bytes:
        """Build the request for one of the user's prompts. Its own fields override ours and those of --extra-body."""
        given = prompt if isinstance(prompt, dict) else {"prompt" if isinstance(prompt, str) else "messages": prompt}
        least = {"min_tokens": output_tokens} if self._least else {}
        body = self._fields | {self.dialect.length_field: output_tokens} | least | given
        if self.dialect.api == "chat" and "messages" not in given:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return msgspec.json.encode(body)

    def _body(self, prompt: bytes, output_tokens: int) -> bytes:
        least = b',"min_tokens":%d' % output_tokens if self._least else b""
        return b"%s%s%d%s,%s}" % (self._open, self._limit, output_tokens, least, prompt)


class Requests:
    """Builds the whole HTTP request for each index of a schedule."""

    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, schedule: Schedule, seed: int, own: Sequence[OwnPrompt] = ()
    ) -> None:
        self._bodies, self._schedule, self._own = Bodies(endpoint, dialect, seed), schedule, own
        headers = STREAM_HEADERS | endpoint.request_headers()
        lines = [f"POST {endpoint.target(dialect.route())} HTTP/1.1", *map(": ".join, headers.items())]
        self._head = "\r\n".join(lines).encode()
        # The id finds a request in the server's log.
        self._id = None if "x-request-id" in headers else b"\r\nx-request-id: roofcal-%08x-" % (seed & 0xFFFFFFFF)

    def build(self, index: int, prompt_tokens: int, output_tokens: int) -> bytes:
        if self._own:
            body = self._bodies.own(self._own[index % len(self._own)], output_tokens)
        else:
            body = self._bodies.synthetic(self._prompt(index, prompt_tokens), output_tokens)
        name = b"%s%d" % (self._id, index) if self._id else b""
        return b"%s%s\r\ncontent-length: %d\r\n\r\n%s" % (self._head, name, len(body), body)

    def _prompt(self, index: int, tokens: int) -> bytes:
        """Assemble a prompt: shared blocks (odd keys of `Content`), then the request's own tokens (even keys)."""
        schedule, segment = self._schedule, self._bodies.content.segment
        left = self._bodies.symbols(tokens)
        parts = []
        if schedule.prefixes is not None:
            place, prefixes = index % len(schedule), schedule.prefixes
            size = max(1, round(prefixes.block_tokens / self._bodies.dialect.tokens_a_symbol))
            for block in prefixes.blocks[prefixes.starts[place] : prefixes.starts[place + 1]].tolist():
                parts.append(segment(2 * block + 1, min(size, left)))
                left -= min(size, left)
        elif schedule.shared_prefix:
            parts.append(segment(1, shared := round(schedule.shared_prefix * left)))
            left -= shared
        return b"".join(parts) + segment(2 * index, left)

    def without_prompt(self, index: int, message: str) -> str:
        """Cut from a server's error message whatever it quotes of the user's own prompt."""
        if not self._own:
            return message
        prompt, kept = " ".join(str(self._own[index % len(self._own)]).split()), list(message)
        width = min(12, max(len(prompt), 4))
        for start in range(len(message) - width + 1):
            if message[start : start + width] in prompt:
                kept[start : start + width] = "\0" * width
        return "...".join(part for part in "".join(kept).split("\0") if part)
