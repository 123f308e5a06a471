"""When each request reaches a simulated replica: at its time, when a client is free, or after the turn before it."""

import heapq

import numpy as np

from roofcal.calibration.model.scheduler import Request
from roofcal.results.schema.requests import Schedule


class Arrivals:
    """One replica's schedule, with `clients` of a closed loop. `held_up_s` is each request's delay before the engine.

    `due` is a heap of when requests reach the engine, and their indexes. `scheduled_s` is when each was sent.
    """

    def __init__(
        self, schedule: Schedule, requests: list[Request], held_up_s: list[float], clients: int | None
    ) -> None:
        self._sessions, self._held_up_s = schedule.sessions, held_up_s
        self._indexes = {request: index for index, request in enumerate(requests)} if self._sessions else {}
        firsts = np.flatnonzero(self._sessions.turn == 0).tolist() if self._sessions else list(range(len(requests)))
        self._unsent = iter(firsts[clients:] if clients else ())
        self.scheduled_s: list[float] = [0.0] * len(requests) if clients else schedule.arrival_s.tolist()
        self.due = sorted((self.scheduled_s[index] + held_up_s[index], index) for index in firsts[:clients])

    def ended(self, request: Request, now: float) -> None:
        """Send what was waiting for this reply: its session's next turn, or else its client's next request."""
        if sessions := self._sessions:
            index = self._indexes[request] + 1
            if index < len(self.scheduled_s) and (turn := sessions.turn.item(index)):
                earliest_s = self.scheduled_s[index - turn] + sessions.not_before_s.item(index)
                self._send(index, max(now + sessions.think_s.item(index), earliest_s))
                return
        if (first := next(self._unsent, None)) is not None:
            self._send(first, now)

    def _send(self, index: int, at_s: float) -> None:
        self.scheduled_s[index] = at_s
        heapq.heappush(self.due, (at_s + self._held_up_s[index], index))
