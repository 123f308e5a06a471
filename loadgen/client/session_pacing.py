"""Pace sessions: each later turn waits for the reply before it and a think time, and carries that reply."""

import heapq
import math

from roofcal.loadgen.client.job import Job
from roofcal.loadgen.client.pacing import ClosedLoop, OpenLoop, Pacer
from roofcal.loadgen.client.reply import Exchange
from roofcal.loadgen.workload.bodies import Requests
from roofcal.results.schema.requests import Sessions

_URGENT_S = 0.005  # a reply whose next turn is due this soon is read at once


def new_pacer(job: Job, requests: Requests) -> Pacer:
    first_turns = OpenLoop(job, requests) if job.schedule.concurrency is None else ClosedLoop(job, requests)
    sessions = job.schedule.sessions
    return SessionPacer(job, sessions, requests, first_turns) if sessions else first_turns


class SessionPacer:
    """Paces later turns. `first_turns` starts each session, and its `ended` is called after the last turn."""

    def __init__(self, job: Job, sessions: Sessions, requests: Requests, first_turns: Pacer) -> None:
        self._schedule, self._sessions = job.schedule, sessions
        self._requests, self._first_turns = requests, first_turns
        self._thinking: list[tuple[float, int, bytes]] = []  # a heap of later turns: when due, index and request
        self._began_s: dict[int, float] = {}  # of each open session, by its first index
        self._start_s = self.due_s = math.inf
        self._just_opened = self.exhausted = False

    def start(self, start_s: float) -> None:
        self._start_s = start_s
        self._first_turns.start(start_s)
        self._set_due()

    def take(self) -> tuple[Exchange, bytes]:
        self._just_opened = self.due_s == self._first_turns.due_s
        if self._just_opened:
            exchange, request = self._first_turns.take()
            self._began_s[exchange.index] = exchange.due_s
        else:
            due_s, index, request = heapq.heappop(self._thinking)
            exchange = Exchange(index, due_s, *self._requests.lengths(index))
            exchange.turn = self._sessions.turn.item(index % len(self._schedule))
        following = (exchange.index + 1) % len(self._schedule)
        if self._sessions.turn.item(following):
            exchange.urgent = self._sessions.think_s.item(following) < _URGENT_S
            exchange.text = [] if self._sessions.carries_history.item(following) else None
        else:
            exchange.urgent = self._schedule.concurrency is not None
        return exchange, request

    def advance(self) -> None:
        if self._just_opened:
            self._first_turns.advance()
        self._set_due()

    def ended(self, exchange: Exchange) -> None:
        """Queue the next turn. A failure ends a session whose next turn needs the reply."""
        sessions, index, first = self._sessions, exchange.index + 1, exchange.index - exchange.turn
        place = index % len(self._schedule)
        if not sessions.turn.item(place) or (exchange.error and exchange.text is not None):
            del self._began_s[first]
            self._first_turns.ended(exchange)
        else:
            due_s = exchange.now + sessions.think_s.item(place)
            due_s = max(due_s, self._began_s[first] + sessions.not_before_s.item(place))
            if due_s - self._start_s < (self._schedule.duration_s or math.inf):
                request = self._requests.build(index, "".join(exchange.text or ()))
                heapq.heappush(self._thinking, (due_s, index, request))
            else:  # a closed loop's time is up, so this client is done
                del self._began_s[first]
        self._requests.forget(exchange.index)
        self._set_due()

    def _set_due(self) -> None:
        self.due_s = min(self._first_turns.due_s, self._thinking[0][0] if self._thinking else math.inf)
        self.exhausted = math.isinf(self.due_s) and not self._began_s

    def connections_wanted(self, until_s: float) -> int:
        soon, places = 0, [0]
        for place in places:  # walk the heap only as deep as its turns are due
            if place < len(self._thinking) and self._thinking[place][0] <= self._start_s + until_s:
                soon += 1
                places += [2 * place + 1, 2 * place + 2]
        return soon + self._first_turns.connections_wanted(until_s)
