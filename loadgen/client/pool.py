"""A pool of connections that opens them ahead of need, with no limit on their number."""

import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from roofcal.loadgen.client.clock import ArrivalClock
from roofcal.loadgen.client.connection import Connection, Opened
from roofcal.loadgen.client.poller import Poller
from roofcal.loadgen.client.reply import Exchange
from roofcal.loadgen.client.tls import Tls
from roofcal.loadgen.client.wire import Address, Wire
from roofcal.loadgen.endpoint import Endpoint

# Servers close an idle connection after 5 s, and a request that crosses that is lost.
MAX_IDLE_S = 2.0
_RETRY_S = 0.25


class Pool:
    """The connections to one endpoint. `finish` is called with each exchange whose reply has ended."""

    def __init__(
        self, endpoint: Endpoint, poller: Poller, clock: ArrivalClock, finish: Callable[[Exchange], None]
    ) -> None:
        self.finish = finish
        self.writing: set[Wire] = set()
        self._endpoint, self._ssl, self._poller, self._clock = endpoint, endpoint.ssl_context(), poller, clock
        self._addresses: list[Address] = []
        self._idle: deque[Connection] = deque()  # oldest first, which gives a server's close time to arrive
        self._connecting: set[Connection] = set()
        self._failures: deque[Callable[[], None]] = deque()
        self._spares_opening = 0
        self._max_idle_s = {False: MAX_IDLE_S, True: MAX_IDLE_S}  # of a new connection, and of a used one
        self._retry_at_s = 0.0

    def fill(self, count: int) -> None:
        """Open connections before the run, a listen queue's worth at a time."""
        # The first must still be fresh when the run starts.
        deadline_s = monotonic() + MAX_IDLE_S / 2
        while len(self._idle) < count and not self._retry_at_s and monotonic() < deadline_s:
            self.top_up(count, 64 - self._spares_opening)
            for fd, _ in self._poller.wait(deadline_s if self._connecting else 0.0):
                if handler := self._poller.handlers.get(fd):
                    handler()

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def take(self, now: float) -> Connection | None:
        while self._idle:
            connection = self._idle.popleft()
            if self._is_fresh(connection, now):
                return connection
            connection.close()
        return None

    def put(self, connection: Connection) -> None:
        connection.idle_since_s = monotonic()
        self._idle.append(connection)

    def expire(self, now: float) -> None:
        while self._idle and not self._is_fresh(self._idle[0], now):
            self._idle.popleft().close()

    def _is_fresh(self, connection: Connection, now: float) -> bool:
        return not connection.closed and now - connection.idle_since_s < self._max_idle_s[connection.used]

    def note_closed(self, connection: Connection) -> None:
        """Note that the server closed an idle connection, and from now on close ours in half that time."""
        idle_s = monotonic() - connection.idle_since_s
        if connection.used:
            self._max_idle_s[True] = min(self._max_idle_s[True], idle_s / 2) if idle_s > 0.02 else -1.0
        elif idle_s > 0.02:
            self._max_idle_s[False] = min(self._max_idle_s[False], idle_s / 2)
        else:
            self._retry_at_s = monotonic() + _RETRY_S

    def top_up(self, count: int, most: int) -> None:
        """Report the connections that failed at once, and open up to `most` more towards `count` idle ones."""
        for _ in range(len(self._failures)):
            self._failures.popleft()()
        missing = min(count - len(self._idle) - self._spares_opening, most)
        if missing > 0 and monotonic() >= self._retry_at_s:
            for _ in range(missing):
                self._spares_opening += 1
                self.open(self._on_spare)

    def _on_spare(self, result: Connection | OSError) -> None:
        self._spares_opening -= 1
        if isinstance(result, Connection):
            self.put(result)
        else:
            self._retry_at_s = monotonic() + _RETRY_S

    def open(self, then: Opened) -> None:
        """Open a connection. `then` is called later, never from here."""
        try:
            # A look-up for each connection would be in the latencies, so there is only one.
            self._addresses = self._addresses or _look_up(self._endpoint)
        except OSError as error:
            self._failures.append(partial(then, error))
        else:
            self._connect(self._addresses, then)

    def _connect(self, addresses: list[Address], then: Opened) -> None:
        """Try each address in turn. The first that answers is used from then on."""

        def opened(result: Connection | OSError) -> None:
            self._connecting.discard(connection)
            if isinstance(result, Connection):
                self._addresses = addresses[:1]
            elif addresses[1:]:
                self._connect(addresses[1:], then)
                return
            then(result)

        tls = Tls(self._ssl, self._endpoint.host) if self._ssl else None
        wire = Wire(self._poller, self._clock, self.writing, tls)
        connection = Connection(self, wire, opened)
        try:
            wire.connect(addresses[0], connection)
        except OSError as error:
            self._failures.append(partial(opened, error))
        else:
            self._connecting.add(connection)

    def close(self) -> None:
        for connection in (*self._connecting, *self._idle):
            connection.close()


def _look_up(endpoint: Endpoint) -> list[Address]:
    found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
    return [(family, address) for family, _, _, _, address in found]
