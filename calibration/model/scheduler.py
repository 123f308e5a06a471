"""Continuous batching for one replica. The simulator and the simulated server both drive it.

Engines differ in two rules, both in `Limits`: whether a step that prefills also decodes, and how much KV cache must be
free to admit a request. Planning a step costs the same whatever the batch: decoding requests are counted, not visited.
So under speculation all of them gain the same tokens in a step, which over the steps average the acceptance length.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.prefix_cache import PrefixCache, Sharing
from roofcal.calibration.model.step import Chunk

_NOTHING = Sharing()


class Span(NamedTuple):
    """One stay in the batch: a token from the step that ended the prefill, then one from each of a range of decodes."""

    step: int
    first_decode: int
    stop_decode: int


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    output_tokens: int
    computed: int = 0  # tokens in the KV cache while it prefills; a prefix-cache hit starts above 0
    sharing: Sharing = _NOTHING
    cached: int = -1  # its prefix-cache hits. Unless they are stated, as `computed` too, they are found at admission.
    generated: int = 0  # as of the last time that it joined or left the decoding batch
    joined_step: int = -1
    first_decode: int = -1
    spans: list[Span] = field(default_factory=list)
    freed_until: int = 0  # after a preemption: the allocation count at which its last freed block is reused


class Scheduler:
    """Call `plan` and then `finish` for each step, while `busy`.

    `steps` counts all steps, and `decodes` the tokens by which the batch advanced. They differ without mixed steps,
    and under speculation. Requests that share no blocks need no `cache`.
    """

    def __init__(self, limits: Limits, cache: PrefixCache | None = None, acceptance_length: float = 1.0) -> None:
        self.limits, self.acceptance_length = limits, acceptance_length
        self.cache = cache if limits.prefix_caching else None
        self.waiting: deque[Request] = deque()
        self.prefilling: list[Request] = []
        self.decoding: dict[Request, None] = {}  # oldest first
        self.held_tokens = 0
        self.preemptions = 0
        self.steps = self.decodes = 0
        self.gained = 1  # by each decoding request, in the step last planned
        self._decode_steps = self._shared_tokens = 0
        self._reserves = limits.admission == "whole"
        self._full = False  # nobody can be admitted until somebody leaves
        self._context_sum = 0
        self._allocated = 0
        self._joined: list[Request] = []
        self._ending: defaultdict[int, list[Request]] = defaultdict(list)  # by the count of decodes at their end

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self.prefilling or self.waiting)

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self.prefilling)

    @property
    def used_tokens(self) -> int:
        """The KV cache in use, which is less than `held_tokens` where whole replies are set aside."""
        computed = self._context_sum - len(self.decoding) + sum(request.computed for request in self.prefilling)
        return max(0, computed - self._shared_tokens)

    def add(self, request: Request) -> None:
        """Queue a request. The caller makes sure that it alone fits the KV cache."""
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Drop a request between steps, wherever it is."""
        self._full = False
        if request in self.decoding:
            self._ending[self._last_decode(request)].remove(request)
            self._leave(request)
        elif request in self.prefilling:
            self.prefilling.remove(request)
            self._release(request, self._holding(request))
        elif request in self.waiting:
            self.waiting.remove(request)

    def plan(self) -> tuple[int, int, list[Chunk]]:
        """Plan the next step: its decoding sequences, the sum of their cached tokens, and its prefill chunks."""
        self.gained = int((self._decode_steps + 1) * self.acceptance_length) - self.decodes
        if self.limits.mixed_steps:
            preempted = self._grow()
            budget = self.limits.max_step_tokens - len(self.decoding) * (1 + self.limits.draft_tokens)
            chunks = self._prefill(budget, admit=not preempted) if self.prefilling or self.waiting else []
        else:
            chunks = self._prefill(self.limits.max_step_tokens, admit=True)
            if chunks:
                self.gained = 0
                return 0, 0, chunks
            self._grow()
        return len(self.decoding), self._context_sum - len(self.decoding), chunks

    def finish(self) -> list[Request]:
        """End the planned step, and return the requests that it completed."""
        done: list[Request] = []
        for surplus in range(self.gained - 1, -1, -1):
            self._context_sum += len(self.decoding)
            self.decodes += 1
            if self.decodes in self._ending:
                done += self._end(surplus)
        self._decode_steps += bool(self.gained)
        if self.prefilling:
            self._start_decoding()
            done += self._end(0)
        self.steps += 1
        return done

    def sampled(self, done: list[Request]) -> Iterable[Request]:
        """The requests that got a token in the step just finished, given what `finish` returned."""
        return (*self.decoding, *done) if self.gained else self._joined

    def generated(self, request: Request) -> int:
        """The tokens that a request has been given so far."""
        return request.generated + (self.decodes - request.first_decode if request in self.decoding else 0)

    def quiet_steps(self) -> int:
        """The steps ahead in which the batch only decodes, and nobody ends or is preempted."""
        if (self.waiting and not self._full) or self.prefilling or not self.decoding or self.acceptance_length > 1:
            return 0
        steps = min(self._ending) - self.decodes - 1
        return steps if self._reserves else min(steps, (self.limits.kv_tokens - self.held_tokens) // len(self.decoding))

    def coast(self, steps: int) -> None:
        """Plan and finish this many quiet steps at once."""
        tokens = steps * len(self.decoding)
        self._context_sum += tokens
        self.steps += steps
        self.decodes += steps
        self._decode_steps += steps
        if not self._reserves:
            self.held_tokens += tokens
            self._allocated += tokens

    def _holding(self, request: Request) -> int:
        return request.prompt_tokens + (request.output_tokens if self._reserves else request.generated)

    def _end(self, surplus: int) -> list[Request]:
        """Remove the requests whose replies are now whole. The step gains `surplus` tokens more than they need."""
        done = self._ending.pop(self.decodes, [])
        for request in done:
            self.held_tokens -= 0 if self._reserves else surplus
            self._leave(request)
        return done

    def _new_tokens(self, request: Request) -> int:
        """The KV cache that admitting a request takes."""
        return self._holding(request) - (self.cache.shared_tokens(request.sharing.blocks) if self.cache else 0)

    def _hits(self, request: Request) -> int:
        """The tokens of a waiting request that are in the KV cache. The last of a prompt is always computed."""
        if not self.limits.prefix_caching:
            return 0
        hits = request.computed
        if request.freed_until:  # it was preempted, and gets back those of its blocks that nobody has reused
            hits = max(0, min(hits, request.freed_until - self._allocated))
        if self.cache and (request.cached < 0 or request.freed_until):
            self.cache.evict_to(self.limits.kv_tokens - self.held_tokens)
            hits = max(hits, min(self.cache.hit_tokens(request.sharing.blocks), request.prompt_tokens - 1))
        return hits

    def _admit(self, hits: int) -> None:
        request = self.waiting.popleft()
        self.prefilling.append(request)
        request.computed = hits
        if not request.freed_until:  # a decode worker is sent the whole prompt, of which only the stated part had hit
            request.cached = hits if request.cached < 0 else min(request.cached, hits)
        new = self._new_tokens(request)
        self.held_tokens += new
        self._allocated += new
        if self.cache:
            self._shared_tokens += self._holding(request) - new
            self.cache.acquire(request.sharing.blocks)

    def _release(self, request: Request, holding: int) -> None:
        if self.cache:
            blocks, later = request.sharing
            self.cache.evict_to(self.limits.kv_tokens - self.held_tokens)
            self.cache.release(blocks, later, request.computed)
            shared = self.cache.shared_tokens(blocks)
            self._shared_tokens -= shared
            holding -= shared
        self.held_tokens -= holding

    def _grow(self) -> bool:
        """Give every decoding request room for the step's tokens. True if that took a preemption."""
        if self._reserves:
            return False
        before = self.preemptions
        while self.held_tokens + self.gained * len(self.decoding) > self.limits.kv_tokens and self.running > 1:
            self._preempt()
        self.held_tokens += self.gained * len(self.decoding)
        self._allocated += self.gained * len(self.decoding)
        return self.preemptions > before

    def _preempt(self) -> None:
        victim = self.prefilling[-1] if self.prefilling else next(reversed(self.decoding))
        self.cancel(victim)
        victim.freed_until = self._allocated + self.limits.kv_tokens - self.held_tokens
        self.waiting.appendleft(victim)
        self.preemptions += 1

    def _prefill(self, budget: float, admit: bool) -> list[Chunk]:
        chunks = []
        for request in self.prefilling:
            chunks.append(self._chunk(request, budget))
            budget -= chunks[-1][1]
        while admit and budget > 0 and self.waiting and not self._full:
            request = self.waiting[0]
            if not self._has_room(request):
                self._full = True
                break
            hits = self._hits(request)
            # An unsplit prompt waits for a step with room. One that no step has room for goes first in its step.
            if not self.limits.chunked_prefill and chunks and request.prompt_tokens + request.generated - hits > budget:
                break
            self._admit(hits)
            chunks.append(self._chunk(request, budget))
            budget -= chunks[-1][1]
        return chunks

    def _has_room(self, request: Request) -> bool:
        limits, held = self.limits, self.held_tokens + self._new_tokens(request)
        if self.running >= limits.max_batch or held > limits.kv_tokens:
            return False
        return limits.admission != "peak" or not self.running or self._peak_fits(request, held)

    def _peak_fits(self, candidate: Request, held: int) -> bool:
        """Whether the KV cache lasts until every reply has ended. It is fullest just before one of them does."""
        starting = (*self.prefilling, candidate)
        longest = max(max(self._ending, default=0) - self.decodes, *(one.output_tokens for one in starting))
        growing = self.running + 1
        if held + growing * longest <= self.limits.kv_tokens:
            return True
        ends = [(one.output_tokens - one.generated - 1, [one]) for one in starting]
        ends += [(last - self.decodes, group) for last, group in self._ending.items()]
        grown = 0
        for left, group in sorted(ends, key=lambda end: end[0]):
            held += growing * (left - grown)
            if held > self.limits.kv_tokens:
                return False
            grown, growing = left, growing - len(group)
            held -= sum(one.prompt_tokens + one.output_tokens - 1 - self._common_tokens(one) for one in group)
        return True

    def _common_tokens(self, request: Request) -> int:
        """The most of a request's KV cache that may outlast it, because others hold it too."""
        return min(self._shared_tokens, max(0, request.cached))

    def _chunk(self, request: Request, budget: float) -> Chunk:
        left = _to_compute(request)
        new = min(left, max(int(budget), 1)) if self.limits.chunked_prefill else left
        request.computed += new
        return request.computed - new, new, new == left

    def _start_decoding(self) -> None:
        self._joined = [request for request in self.prefilling if not _to_compute(request)]
        self.prefilling = [request for request in self.prefilling if _to_compute(request)]
        for request in self._joined:
            request.joined_step, request.first_decode = self.steps, self.decodes
            request.generated += 1
            self.decoding[request] = None
            self._context_sum += request.prompt_tokens + request.generated
            self._ending[self._last_decode(request)].append(request)

    def _last_decode(self, request: Request) -> int:
        return request.first_decode + request.output_tokens - request.generated

    def _leave(self, request: Request) -> None:
        del self.decoding[request]
        self._full = False
        request.spans.append(Span(request.joined_step, request.first_decode, self.decodes))
        request.generated += self.decodes - request.first_decode
        context = request.prompt_tokens + request.generated
        request.computed = context - 1  # its newest token has no KV entry yet
        self._context_sum -= context
        self._release(request, self._holding(request) if self._reserves else request.computed)


def _to_compute(request: Request) -> int:
    return request.prompt_tokens + request.generated - request.computed
