"""Continuous batching for one replica. The simulator and the simulated server both drive it.

With preemption it works as vLLM does: admit a request when its prompt fits, and evict the newest when the cache
runs out. Without, as TensorRT-LLM does by default: admit a request only when its whole reply will fit.
A step costs the same whatever the batch, as decoding requests are counted rather than visited.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.step import Chunk


@dataclass(slots=True, eq=False)
class Request:
    prompt_tokens: int
    output_tokens: int
    computed: int = 0  # tokens in the KV cache while it prefills; a prefix-cache hit starts above 0
    generated: int = 0  # as of the last time that it joined or left the decoding batch
    joined: int = -1  # the step at whose end it last joined
    spans: list[tuple[int, int]] = field(default_factory=list)  # half-open ranges of steps that gave it a token
    freed_until: int = 0  # after a preemption: the allocation count at which its last freed block is reused


class Scheduler:
    """Call `plan` and then `finish` for each step, while `busy`."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: deque[Request] = deque()
        self.prefilling: list[Request] = []
        self.decoding: dict[Request, None] = {}  # oldest first
        self.held_tokens = 0
        self.preemptions = 0
        self.steps = 0
        self._context_sum = 0
        self._allocated = 0
        self._ending: defaultdict[int, list[Request]] = defaultdict(list)

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self.prefilling or self.waiting)

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self.prefilling)

    def add(self, request: Request) -> None:
        """The caller makes sure that the request alone fits the KV cache."""
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Drop a request between steps, wherever it is."""
        if request in self.decoding:
            self._leave_early(request)
        elif request in self.prefilling:
            self.prefilling.remove(request)
            self.held_tokens -= self._holding(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def plan(self) -> tuple[int, int, list[Chunk]]:
        """The next step: decoding sequences, the sum of their cached tokens, and prefill chunks."""
        preempted = self.limits.preemption and self._grow()
        chunks = self._prefill(admit=not preempted) if self.prefilling or self.waiting else []
        return len(self.decoding), self._context_sum - len(self.decoding), chunks

    def finish(self) -> list[Request]:
        """End the planned step. Every request in `decoding` got a token in it, and so did those returned: the done."""
        self._context_sum += len(self.decoding)
        if self.prefilling:
            self._start_decoding()
        done = self._ending.pop(self.steps, [])
        self.steps += 1
        for request in done:
            self._leave(request)
        return done

    def quiet_steps(self) -> int:
        """The steps ahead in which the batch only decodes, and nobody ends or is preempted."""
        if self.waiting or self.prefilling or not self.decoding:
            return 0
        steps = min(self._ending) - self.steps
        room = (self.limits.kv_tokens - self.held_tokens) // len(self.decoding)
        return min(steps, room) if self.limits.preemption else steps

    def coast(self, steps: int) -> None:
        """Plan and finish this many quiet steps at once."""
        tokens = steps * len(self.decoding)
        self._context_sum += tokens
        self.steps += steps
        if self.limits.preemption:
            self.held_tokens += tokens
            self._allocated += tokens

    def _holding(self, request: Request) -> int:
        if self.limits.preemption:
            return request.prompt_tokens + request.generated
        return request.prompt_tokens + request.output_tokens

    def _grow(self) -> bool:
        """Give every decoding request room for one more token. True if that took a preemption."""
        before = self.preemptions
        while self.held_tokens + len(self.decoding) > self.limits.kv_tokens and self.running > 1:
            self._preempt()
        self.held_tokens += len(self.decoding)
        self._allocated += len(self.decoding)
        return self.preemptions > before

    def _preempt(self) -> None:
        victim = self.prefilling[-1] if self.prefilling else next(reversed(self.decoding))
        self.cancel(victim)
        victim.freed_until = self._allocated + self.limits.kv_tokens - self.held_tokens
        self.waiting.appendleft(victim)
        self.preemptions += 1

    def _prefill(self, admit: bool) -> list[Chunk]:
        budget: float = self.limits.max_step_tokens - len(self.decoding)
        chunks = []
        for request in self.prefilling:
            chunks.append(self._chunk(request, budget))
            budget -= chunks[-1][1]
        while admit and budget > 0 and self.waiting and self.running < self.limits.max_batch:
            request = self.waiting[0]
            need = self._holding(request)
            if self.held_tokens + need > self.limits.kv_tokens:
                break
            if request.freed_until:
                # The prefix cache gives back those of its blocks that nobody has reused.
                request.computed = max(0, min(request.computed, request.freed_until - self._allocated))
            # An unsplit prompt waits for a step with room. One that no step has room for goes first in its step.
            if not self.limits.chunked_prefill and chunks and _to_compute(request) > budget:
                break
            self.prefilling.append(self.waiting.popleft())
            self.held_tokens += need
            self._allocated += need
            chunks.append(self._chunk(request, budget))
            budget -= chunks[-1][1]
        return chunks

    def _chunk(self, request: Request, budget: float) -> Chunk:
        left = _to_compute(request)
        new = min(left, max(int(budget), 1)) if self.limits.chunked_prefill else left
        request.computed += new
        return request.computed - new, new, new == left

    def _start_decoding(self) -> None:
        ready = [request for request in self.prefilling if not _to_compute(request)]
        self.prefilling = [request for request in self.prefilling if _to_compute(request)]
        for request in ready:
            request.joined = self.steps
            self.decoding[request] = None
            self._context_sum += request.prompt_tokens + request.generated + 1
            self._ending[self._last_step(request)].append(request)

    def _last_step(self, request: Request) -> int:
        return request.joined + request.output_tokens - request.generated - 1

    def _leave_early(self, request: Request) -> None:
        self._ending[self._last_step(request)].remove(request)
        self._leave(request)

    def _leave(self, request: Request) -> None:
        del self.decoding[request]
        request.spans.append((request.joined, self.steps))
        request.generated += self.steps - request.joined
        context = request.prompt_tokens + request.generated
        request.computed = context - 1  # its newest token has no KV entry yet
        self._context_sum -= context
        self.held_tokens -= request.computed if self.limits.preemption else self._holding(request)


def _to_compute(request: Request) -> int:
    return request.prompt_tokens + request.generated - request.computed
