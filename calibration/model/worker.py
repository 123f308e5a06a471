"""One engine's steps in simulated time: a replica, or a worker of a pool."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.model.step import StepTimer

_LEAST_COAST = 6  # fewer steps are quicker to take one by one


@dataclass
class Worker:
    """A scheduler with its requests, and what it has done. `due` is a heap of arrival times and their indexes."""

    rows: NDArray[np.intp]  # of the schedule
    requests: list[Request]
    scheduler: Scheduler
    timer: StepTimer
    wait_steps: float
    due: list[tuple[float, int]] = field(default_factory=list)
    step_ends_s: list[float] = field(default_factory=list)
    gains: dict[int, int] = field(default_factory=dict)  # the tokens by which a step advanced the batch, unless 1
    restarts: list[int] = field(default_factory=list)  # steps before which it was idle
    peak_batch: int = 0
    peak_waiting: int = 0
    peak_kv_tokens: int = 0
    idle_s: float = 0.0
    prefill_s: float = 0.0
    now: float = 0.0
    planned_s: float = 0.0  # when the next step was planned

    @property
    def next_s(self) -> float:
        """When its next step starts, as far as it knows."""
        return self.now if self.scheduler.busy else max(self.now, self.due[0][0]) if self.due else math.inf

    def run(self, ended: Callable[[Request, float], None], until_s: float | None = None) -> None:
        """Take steps while there is work, and report each request that ends.

        Where other workers send it requests, it stops at `until_s`, or as soon as a request ends.
        """
        scheduler, timer, arriving, wait_steps = self.scheduler, self.timer, self.due, self.wait_steps
        now, planned_s, horizon_s = self.now, self.planned_s, math.inf if until_s is None else until_s
        while arriving or scheduler.busy:
            if not scheduler.busy:
                if arriving[0][0] > now:
                    self.restarts.append(len(self.step_ends_s))
                self.idle_s += max(0.0, arriving[0][0] - now)
                now = planned_s = max(now, arriving[0][0])
            while arriving and arriving[0][0] <= planned_s:
                scheduler.add(self.requests[heapq.heappop(arriving)[1]])
            decoding, context_sum, chunks = scheduler.plan()
            step_s = timer(decoding, context_sum, chunks)
            now += step_s
            planned_s = now - wait_steps * step_s  # an engine may plan the next step while this one runs
            self.step_ends_s.append(now)
            if scheduler.gained != 1:
                self.gains[scheduler.steps] = scheduler.gained
            if chunks:
                self.prefill_s += step_s
                self.peak_batch = max(self.peak_batch, scheduler.running)
            if scheduler.waiting:
                self.peak_waiting = max(self.peak_waiting, len(scheduler.waiting))
            if scheduler.held_tokens > self.peak_kv_tokens:
                self.peak_kv_tokens = scheduler.held_tokens
            for request in (done := scheduler.finish()):
                ended(request, now)
            if until_s is not None and (done or now >= until_s):
                break
            due_s = arriving[0][0] if arriving and arriving[0][0] < horizon_s else horizon_s
            if not chunks and due_s - now > _LEAST_COAST * step_s and len(scheduler.decoding) == decoding:
                ends_s = _coast(scheduler, timer, context_sum + decoding, now, due_s, step_s)
                if ends_s:
                    self.step_ends_s += ends_s
                    now, planned_s = ends_s[-1], ends_s[-1] - wait_steps * (ends_s[-1] - ends_s[-2])
                    self.peak_kv_tokens = max(self.peak_kv_tokens, scheduler.held_tokens)
        self.now, self.planned_s = now, planned_s


def _coast(
    scheduler: Scheduler, timer: StepTimer, context_sum: int, now: float, due_s: float, last_s: float
) -> list[float]:
    """The ends of the quiet steps before the next arrival, which a light load spends nearly all its time in.

    Each is longer than the last by the same amount. Where the timer shows otherwise, none is skipped.
    """
    steps, batch = int(min(scheduler.quiet_steps(), (due_s - now) / last_s)), len(scheduler.decoding)
    if steps < _LEAST_COAST:
        return []
    first_s, final_s = timer(batch, context_sum, ()), timer(batch, context_sum + (steps - 1) * batch, ())
    growth_s = (final_s - first_s) / (steps - 1)
    if abs(first_s - last_s - growth_s) > 1e-9 * last_s:
        return []
    ends_s = list(accumulate([first_s + growth_s * step for step in range(steps)], initial=now))[1:]
    del ends_s[bisect_left(ends_s, due_s) :]
    if len(ends_s) < 2:
        return []
    scheduler.coast(len(ends_s))
    return ends_s
