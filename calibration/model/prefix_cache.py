"""A replica's prefix cache, and the blocks that a schedule's prompts have in common."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from operator import eq
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from roofcal.results.schema.requests import Schedule

BLOCK_TOKENS = 16  # vLLM's block size
_MOST_BLOCKS = 64  # that a common text of varying length is cut into


class Block(NamedTuple):
    """A stretch of a prompt. Its key stands for its text and for all the text before it."""

    key: Hashable
    tokens: int


@dataclass(slots=True)
class _Entry:
    tokens: int  # that are still cached, from the block's start
    users: int = 0


class PrefixCache:
    """Running requests share the blocks that they have in common.

    What they release stays in the free part of the KV cache until that is needed. The least recently used block is
    evicted first, from its end.
    """

    def __init__(self, warm: Sequence[Block] = (), room_share: float = 1.0) -> None:
        """`warm` are blocks that were computed before. Released blocks get only `room_share` of the free tokens."""
        self._room_share = room_share
        self._used: dict[Hashable, _Entry] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()  # tokens, oldest first
        self.idle_tokens = 0
        for key, tokens in reversed(warm):
            self._keep(key, tokens)

    def hit_tokens(self, blocks: Sequence[Block]) -> int:
        """The length of the longest cached prefix."""
        hits = 0
        for key, tokens in blocks:
            found = self._used[key].tokens if key in self._used else self._idle.get(key, 0)
            hits += min(found, tokens)
            if found < tokens:
                break
        return hits

    def shared_tokens(self, blocks: Sequence[Block]) -> int:
        """The tokens of these blocks that running requests hold."""
        shared = 0
        for key, tokens in blocks:
            if key not in self._used:
                break
            shared += tokens
        return shared

    def acquire(self, blocks: Sequence[Block]) -> None:
        """Hold these blocks. Engines offer a block to later requests as soon as it is scheduled."""
        for key, tokens in blocks:
            self.idle_tokens -= self._idle.pop(key, 0)
            entry = self._used.setdefault(key, _Entry(tokens))
            entry.users += 1

    def release(self, blocks: Sequence[Block], later: Sequence[Block], computed: int) -> None:
        """Free a request's `computed` tokens, last first: what is in no block, `later` blocks, and those it held."""
        start = sum(tokens for _, tokens in (*blocks, *later))
        self._keep(object(), computed - start)
        for key, tokens in reversed(later):
            start -= tokens
            self._keep(key, min(tokens, computed - start))
        for key, tokens in reversed(blocks):
            start -= tokens
            entry = self._used[key]
            entry.users -= 1
            if not entry.users:
                del self._used[key]
                self._keep(key, min(tokens, computed - start))

    def evict_to(self, free_tokens: int) -> None:
        """Evict until the released blocks fit in the free part of the KV cache."""
        while self._idle and (excess := self.idle_tokens - int(self._room_share * free_tokens)) > 0:
            key, tokens = next(iter(self._idle.items()))
            self.idle_tokens -= min(tokens, excess)
            if tokens > excess:
                self._idle[key] = tokens - excess
            else:
                del self._idle[key]

    def _keep(self, key: Hashable, tokens: int) -> None:
        if tokens > 0 and key not in self._used:
            self.idle_tokens += tokens - self._idle.pop(key, 0)
            self._idle[key] = tokens


def chained(pieces: Iterable[tuple[Hashable, int]]) -> tuple[Block, ...]:
    """Make blocks of a prompt's pieces, each given as its content and its length."""
    blocks, key = [], 0
    for content, tokens in pieces:
        key = hash((key, content, tokens))
        blocks.append(Block(key, tokens))
    return tuple(blocks)


class Sharing(NamedTuple):
    """What one request has in common with others."""

    blocks: tuple[Block, ...] = ()  # that its prompt opens with
    later: tuple[Block, ...] = ()  # that follow, to the end of its reply. Others can hit them once it has ended.


def _forks(texts: list[list[int]]) -> list[list[int]]:
    """For each text, the lengths at which another parts from it, as in a radix tree. Between them it is one block.

    In sorted order, what two texts have in common is the least that any neighbours between them have.
    """
    order = sorted(range(len(texts)), key=texts.__getitem__)
    common = [sum(takewhile(bool, map(eq, texts[one], texts[other]))) for one, other in pairwise(order)]
    forks: list[set[int]] = [set() for _ in texts]
    for rows, lengths in ((order[1:], common), (order[-2::-1], common[::-1])):
        depths: list[int] = []
        for row, length in zip(rows, lengths, strict=True):
            depths[bisect_left(depths, length) :] = [length]
            forks[row].update(depths)
    return [sorted(found - {0}) for found in forks]


def _openings(schedule: "Schedule") -> Iterator[tuple[Block, ...]]:
    """The blocks that each prompt opens with, unless it carries a history."""
    prompts = schedule.prompt_tokens.tolist()
    if prefixes := schedule.prefixes:
        numbers, starts, size = prefixes.blocks.tolist(), prefixes.starts.tolist(), prefixes.block_tokens
        spans = zip(starts, starts[1:], prompts, strict=False)
        texts = [numbers[start : min(stop, start - (-prompt // size))] for start, stop, prompt in spans]
        for text, prompt, ends in zip(texts, prompts, _forks(texts), strict=True):
            runs = pairwise([0, *ends])
            yield chained((tuple(text[start:stop]), min(stop * size, prompt) - start * size) for start, stop in runs)
        return
    lengths = [min(schedule.prefix_tokens or int(schedule.shared_prefix * prompt), prompt - 1) for prompt in prompts]
    longest = max(lengths, default=0)
    alike = longest == min(lengths, default=0)
    size = max(1, longest) if alike else max(BLOCK_TOKENS, longest // _MOST_BLOCKS)
    text = chained(("common", size) for _ in range(longest // size))
    yield from (text[: length // size] for length in lengths)


def sharing(schedule: "Schedule") -> tuple[list[Sharing], tuple[Block, ...]]:
    """Return what each request shares, and the blocks that every replica has cached before the run."""
    if not schedule.shares_prefixes:
        return [Sharing()] * len(schedule), ()
    ends = (schedule.prompt_tokens + schedule.output_tokens).tolist()
    carries = schedule.sessions.carries_history.tolist() if schedule.sessions else [False] * len(schedule)
    found: list[Sharing] = []
    warm: tuple[Block, ...] = ()
    for row, blocks in enumerate(_openings(schedule)):
        if carries[row] and ends[row - 1] <= schedule.prompt_tokens[row]:  # or else the history was cut to fit
            blocks = found[-1].blocks + found[-1].later
        elif schedule.prefix_tokens and not schedule.prefixes:
            warm = max(warm, blocks, key=len)
        rest = Block(("row", row), ends[row] - sum(tokens for _, tokens in blocks))
        found.append(Sharing(blocks, (rest,)))
    return found, warm


def ideal_hit_tokens(schedule: "Schedule", shared: list[Sharing], warm: Sequence[Block]) -> list[int]:
    """Each request's hits in one cache that evicts nothing."""
    seen, hits = {key for key, _ in warm}, []
    for (blocks, later), prompt in zip(shared, schedule.prompt_tokens.tolist(), strict=True):
        hits.append(min(sum(tokens for key, tokens in blocks if key in seen), prompt - 1))
        seen.update(key for key, _ in blocks + later)
    return hits
