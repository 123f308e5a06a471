"""The simulated server's engine: the scheduler, with a sleep of the modelled length for each step."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.prefix_cache import PrefixCache
from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.model.step import StepTimer
from roofcal.harness.simserver.counters import Counters

# The loop's own sleep rounds to a millisecond, so the last stretch is slept by the operating system.
_COARSE_S = 0.0015
# A step that ends late is made up for by the next. Beyond this, the host paused, and the time stays lost.
_MOST_CATCH_UP_S = 0.05


async def sleep_until(deadline_s: float) -> None:
    await asyncio.sleep(max(0.0, deadline_s - time.monotonic() - _COARSE_S))
    time.sleep(max(0.0, deadline_s - time.monotonic()))


@dataclass
class _Stream:
    on_tokens: Callable[[int], None]
    done: asyncio.Event


class PacedEngine:
    """Steps the scheduler in real time. `run` is the engine's loop, and `generate` submits a request to it."""

    def __init__(
        self,
        limits: Limits,
        timer: StepTimer,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = sleep_until,
        acceptance_length: float = 1.0,
    ) -> None:
        self.scheduler = Scheduler(limits, PrefixCache(), acceptance_length)
        self.counters = Counters(self.scheduler)
        self._timer, self._clock, self._sleep_until = timer, clock, sleep
        self._streams: dict[Request, _Stream] = {}
        self._abandoned: list[Request] = []
        self._work = asyncio.Event()

    async def generate(self, request: Request, on_tokens: Callable[[int], None]) -> None:
        """Run a request, and report its tokens so far after each step. Cancelling takes it out of the batch."""
        stream = self._streams[request] = _Stream(on_tokens, asyncio.Event())
        self.scheduler.add(request)
        self.counters.arrive(request, self._clock())
        self._work.set()
        try:
            await stream.done.wait()
        finally:
            if self._streams.pop(request, None):
                self._abandoned.append(request)

    async def run(self) -> None:
        due_s = self._clock()
        while True:
            while self._abandoned:
                self.scheduler.cancel(self._abandoned[-1])
                self.counters.drop(self._abandoned.pop())
            if not self.scheduler.busy:
                self._work.clear()
                await self._work.wait()
                due_s = self._clock()
                continue
            due_s = max(due_s, self._clock() - _MOST_CATCH_UP_S) + self._timer(*self.scheduler.plan())
            await self._sleep_until(due_s)
            done = self.scheduler.finish()
            self.counters.step(done, due_s)
            self._deliver(done)

    def _deliver(self, done: list[Request]) -> None:
        for request in self.scheduler.sampled(done):
            if stream := self._streams.get(request):
                stream.on_tokens(self.scheduler.generated(request))
        for request in done:
            if stream := self._streams.pop(request, None):
                stream.done.set()
