"""Decide what is sent next, and when. Nothing here touches a socket. Times are readings of time.monotonic."""

import math
from collections import deque
from time import monotonic
from typing import Protocol

from roofcal.loadgen.client.job import Job
from roofcal.loadgen.client.reply import Exchange
from roofcal.loadgen.workload.bodies import Requests


class Pacer(Protocol):
    """One shard's requests, in the order in which they fall due."""

    due_s: float  # of the next request; infinite while none is waiting for its time
    exhausted: bool  # nothing more will be sent, whatever ends

    def start(self, start_s: float) -> None: ...

    def take(self) -> tuple[Exchange, bytes]:
        """Return the request that is due, with its `due_s` set. Its send waits for this, so do no work here."""

    def advance(self) -> None:
        """Build the next request and update `due_s`. Called after each send."""

    def ended(self, exchange: Exchange) -> None:
        """Note that a reply ended, or failed, at `exchange.now`."""

    def connections_wanted(self, until_s: float) -> int:
        """Count the idle connections to have ready for the requests due by `until_s` after the start."""


class _InOrder:
    """Goes through a shard's indexes, and builds each request before it falls due."""

    def __init__(self, job: Job, requests: Requests) -> None:
        self._job, self._schedule, self._requests = job, job.schedule, requests
        self._indexes = job.indexes()
        self._next: tuple[Exchange, bytes]
        self._start_s = self.due_s = math.inf
        self.exhausted = False
        self._build()

    def _build(self) -> None:
        index = next(self._indexes, None)
        if index is None:
            self.exhausted = True
            return
        self._next = Exchange(index, math.nan, *self._requests.lengths(index)), self._requests.build(index)


class OpenLoop(_InOrder):
    """Sends each request at its arrival time, whatever the server does."""

    def start(self, start_s: float) -> None:
        self._start_s = start_s
        self._set_due()

    def take(self) -> tuple[Exchange, bytes]:
        self._next[0].due_s = self.due_s
        return self._next

    def advance(self) -> None:
        self._build()
        self._set_due()

    def _set_due(self) -> None:
        self.due_s = math.inf if self.exhausted else self._start_s + self._schedule.arrival_s.item(self._next[0].index)

    def ended(self, exchange: Exchange) -> None:
        pass

    def connections_wanted(self, until_s: float) -> int:
        if self.exhausted:
            return 0
        soon = int(self._schedule.arrival_s.searchsorted(until_s, side="right"))
        rows, sessions = slice(self._next[0].index, soon), self._schedule.sessions
        arrivals = int((sessions.turn[rows] == 0).sum()) if sessions else soon - rows.start
        return len(range(0, arrivals, self._job.shards))


class ClosedLoop(_InOrder):
    """Each client sends its next request when its last has ended or, in lockstep, when everyone's has."""

    def __init__(self, job: Job, requests: Requests) -> None:
        super().__init__(job, requests)
        self._free: deque[float] = deque()  # since when each free client has waited
        self._open = 0

    def start(self, start_s: float) -> None:
        self._start_s = start_s
        self._free.extend([start_s] * self._job.clients)
        self._set_due()

    def take(self) -> tuple[Exchange, bytes]:
        exchange, since_s = self._next[0], self._free.popleft()
        # A closed loop has no schedule to be late for: each client's clock starts when it does.
        exchange.due_s = monotonic() if since_s == self._start_s and not self._schedule.lockstep else since_s
        exchange.urgent = True
        self._open += 1
        return self._next

    def advance(self) -> None:
        self._build()
        self._set_due()

    def _set_due(self) -> None:
        if self._free and self._free[0] - self._start_s >= (self._schedule.duration_s or math.inf):
            self.exhausted = True
        self.due_s = self._free[0] if self._free and not self.exhausted else math.inf

    def ended(self, exchange: Exchange) -> None:
        self._open -= 1
        if not self._schedule.lockstep:
            self._free.append(exchange.now)
        elif not (self._open or self._free):
            self._free.extend([exchange.now] * self._job.clients)
        self._set_due()

    def connections_wanted(self, until_s: float) -> int:
        if math.isinf(self._start_s):
            return min(self._job.clients, self._schedule.arrivals)
        return int(not self.exhausted)
