"""The timed client: sends its share of a schedule, reads the replies, and watches its own lateness."""

import errno
import math
from array import array
from collections import deque
from copy import copy
from functools import partial
from itertools import islice
from time import monotonic, process_time, sleep
from typing import Any

import numpy as np

from roofcal.loadgen.client.clock import ArrivalClock, gathering_s
from roofcal.loadgen.client.connection import Connection
from roofcal.loadgen.client.job import Job
from roofcal.loadgen.client.poller import Poller, Ready
from roofcal.loadgen.client.pool import Pool
from roofcal.loadgen.client.reply import Exchange
from roofcal.loadgen.client.session_pacing import new_pacer
from roofcal.loadgen.workload.bodies import Requests
from roofcal.results.schema.requests import REQUEST, STALL, Outcome, Samples, StreamCounts, error_kind

HEARTBEAT_S = 0.004
STALL_S = 0.002  # a tick this late is recorded

_BEHIND_S = 0.01
_WATCHED = 32  # of the oldest streams and of the newest, whose gaps limit the gathering
_HOUSEKEEPING_S = 0.05
_AHEAD_S = 0.1  # connections are kept open for the requests due within this time
_BURST = 32  # requests sent before reading again
_LINGER_S = 0.5  # after [DONE], for a server that does not end its reply


class Client:
    """Sends one shard's requests, on one thread. Another may call `drain`, read `open` and set `stopping`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.open: dict[int, Exchange] = {}  # oldest first
        self.stopping = False
        self.start_s = self.due_s = math.inf
        self._requests = Requests(job.endpoint, job.dialect, job.schedule, job.content_seed, job.own_prompts)
        self._pacer = new_pacer(job, self._requests)
        self._ended: deque[tuple[tuple[Any, ...], array[float], array[int]]] = deque()
        self._stalls: deque[tuple[float, float, float]] = deque()
        self._messages: dict[str, str] = {}
        self._counts, self._housekept_counts, self._drained_counts = StreamCounts(), StreamCounts(), StreamCounts()
        self._clock = ArrivalClock(self._counts)
        self._tick_s = self._housekept_s = self._tick_cpu_s = self._drained_cpu_s = self._gather_s = 0.0
        self._spares = 0
        self._urgent: set[int] = set()  # the open requests that cannot wait for reads to gather

    def prepare(self, poller: Poller) -> None:
        self._poller, self._pool = poller, Pool(self.job.endpoint, poller, self._clock, self.finish)
        self._pool.fill(self._wanted_spares(0.0))

    def run(self, start_s: float) -> None:
        self.start_s, end_s = start_s, start_s + (self.job.deadline_s or math.inf)
        self._pacer.start(start_s)
        self.due_s = self._pacer.due_s
        self._tick_s, self._tick_cpu_s = monotonic(), process_time()
        self._drained_cpu_s = self._tick_cpu_s
        try:
            while not (self.stopping or (self._pacer.exhausted and not self.open) or monotonic() >= end_s):
                self._turn()
            self._note_lateness(monotonic())
        finally:
            for exchange in list(self.open.values()):
                self._abort(exchange, Outcome.CUT_SHORT, "")
            self._pool.close()

    def _turn(self) -> None:
        """Wait, send what is due, and read what has come. While reads gather, the wait ignores the sockets."""
        wake_s = min(self._tick_s, self.due_s)
        gathering = self._gather_s and not (self._urgent or self._pool.writing)
        ready: Ready = ()
        if not gathering:
            ready = self._poller.wait(wake_s)
        elif (rest_s := wake_s - monotonic()) > 0:
            sleep(rest_s)
        now = monotonic()
        self._send_due(now)
        if gathering or now >= self._tick_s:
            self._tick(now)
        self._read(self._poller.ready() if gathering else ready)

    def _read(self, ready: Ready) -> None:
        self._clock.check()
        handler_of = self._poller.handlers.get
        for fd, _ in ready:
            if handler := handler_of(fd):
                handler()
            # A long batch of reads must not hold up the schedule. But a client that is behind reads on, which frees
            # connections: opening more would only put it further behind.
            if (now := monotonic()) >= self.due_s and (now < self.due_s + _BEHIND_S or self._pool.has_idle):
                self._send_due(now, 1)

    def _send_due(self, now: float, most: int = _BURST) -> None:
        pacer = self._pacer
        for _ in range(most):
            if now < self.due_s:
                return
            exchange, request = pacer.take()
            if connection := self._pool.take(now):
                connection.send(exchange, request)
            else:
                exchange.waited = True
                self._pool.open(partial(self._send_late, exchange, request))
            self.open[exchange.index] = exchange
            if exchange.urgent or exchange.waited:
                self._urgent.add(exchange.index)
            pacer.advance()
            self.due_s = pacer.due_s

    def _send_late(self, exchange: Exchange, request: bytes, result: Connection | OSError) -> None:
        if self.open.get(exchange.index) is not exchange:  # it timed out meanwhile
            if isinstance(result, Connection):
                self._pool.put(result)
        elif isinstance(result, Connection):
            result.send(exchange, request)
            if not exchange.urgent:
                self._urgent.discard(exchange.index)
        elif result.errno in (errno.EMFILE, errno.ENFILE):
            self._abort(
                exchange, Outcome.CONNECT, "the client ran out of file descriptors: raise ulimit -n or --workers"
            )
        else:
            self._abort(exchange, Outcome.CONNECT, str(result) or type(result).__name__)

    def _tick(self, now: float) -> None:
        self._note_lateness(now)
        if now >= self._housekept_s + _HOUSEKEEPING_S:
            self._choose_gathering(now - self._housekept_s)
            self._housekeep(now)
        self._tick_s = now + (self._gather_s or HEARTBEAT_S)
        self._pool.top_up(self._spares, 2 + self._spares // 16)

    def _note_lateness(self, now: float) -> None:
        """Record a late tick. Tokens that came meanwhile may share a read, and so a timestamp."""
        before_s, self._tick_cpu_s = self._tick_cpu_s, process_time()
        if now - self._tick_s > STALL_S and now > self.start_s:
            self._stalls.append((now - self.start_s, now - self._tick_s, self._tick_cpu_s - before_s))

    def _choose_gathering(self, elapsed_s: float) -> None:
        before, self._housekept_counts = self._housekept_counts, copy(self._counts)
        recent, streams = self._counts - before, self.open.values()
        watched = (exchange.times for end in (streams, reversed(streams)) for exchange in islice(end, _WATCHED))
        self._gather_s = gathering_s(watched, recent.reads / elapsed_s, recent.clock == "kernel")

    def _housekeep(self, now: float) -> None:
        self._housekept_s = now
        self._pool.expire(now)
        self._spares = self._wanted_spares(now - self.start_s)
        limit_s, overdue = self.job.endpoint.timeout_s, []
        for place, exchange in enumerate(self.open.values()):
            timed_out = now - exchange.due_s > limit_s
            if timed_out or (exchange.done and now - exchange.now > _LINGER_S):
                overdue.append(exchange)
            elif place >= 64:
                break
        for exchange in overdue:
            self._abort(exchange, Outcome.TIMEOUT, f"no whole reply within the --timeout of {limit_s:g} s")

    def _wanted_spares(self, elapsed_s: float) -> int:
        return self._pacer.connections_wanted(max(elapsed_s, 0) + _AHEAD_S + _HOUSEKEEPING_S)

    def _abort(self, exchange: Exchange, error: Outcome, message: str) -> None:
        if exchange.done:
            exchange.end()
        else:
            exchange.now = monotonic()
            exchange.fail(error, message)
        if exchange.hang_up:
            exchange.hang_up()
        self.finish(exchange)

    def finish(self, exchange: Exchange) -> None:
        del self.open[exchange.index]
        self._urgent.discard(exchange.index)
        times, tokens = exchange.chunks()
        if not times:
            exchange.fail(Outcome.NO_TOKENS, "the reply held no token")
        if not exchange.error:
            self._counts.hidden_reasoning_tokens += exchange.hidden_reasoning_tokens
            self._counts.unstreamed_tokens += exchange.unstreamed_tokens
        elif exchange.message:
            self._keep_message(exchange)
        self._ended.append((_row(exchange, times, tokens, self.start_s), times, tokens))
        self._pacer.ended(exchange)
        self.due_s = self._pacer.due_s

    def _keep_message(self, exchange: Exchange) -> None:
        kind = error_kind(exchange.error, exchange.status)
        if kind not in self._messages:
            message = self._requests.without_prompt(exchange.index, self.job.endpoint.scrub(exchange.message))
            self._messages = self._messages | {kind: message}

    def drain(self) -> Samples:
        """Return what has ended since the last call."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        rows = np.array([row for row, _, _ in ended], REQUEST)
        times = np.frombuffer(b"".join([times for _, times, _ in ended]), np.float64)
        tokens = np.frombuffer(b"".join([tokens for _, _, tokens in ended]), np.uint16)
        chunks = (rows["gaps"] + 1)[~np.isnan(rows["first_s"])]
        later = np.ones(len(times), bool)
        later[np.cumsum(chunks) - chunks] = False
        stalls = np.array([self._stalls.popleft() for _ in range(len(self._stalls))], STALL)
        before_s, self._drained_cpu_s = self._drained_cpu_s, process_time()
        gap_s = np.diff(times, prepend=0.0)[later].astype(np.float32)
        # The totals only grow, so that the client's thread needs no lock.
        before, self._drained_counts = self._drained_counts, copy(self._counts)
        counts = self._drained_counts - before
        return Samples(rows, gap_s, tokens[later], stalls, self._messages, self._drained_cpu_s - before_s, counts)


def _row(exchange: Exchange, times: "array[float]", tokens: "array[int]", start_s: float) -> tuple[Any, ...]:
    """Return a request's sample, in the order of REQUEST."""
    usage = exchange.usage
    counted = not (usage and usage.completion_tokens)
    return (
        exchange.index,
        exchange.due_s - start_s,
        exchange.sent_s - start_s,
        times[0] - start_s if times else math.nan,
        times[-1] - start_s if times else math.nan,
        (usage and usage.prompt_tokens) or exchange.prompt_tokens,
        (usage and usage.completion_tokens) or len(tokens),
        exchange.prompt_tokens,
        exchange.output_tokens,
        tokens[0] if tokens else 0,
        exchange.cached_tokens,
        max(len(times) - 1, 0),
        exchange.error,
        exchange.now - start_s,
        exchange.status,
        exchange.waited,
        counted,
        exchange.turn,
    )
