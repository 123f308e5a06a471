"""HTTP/1.1 connections: one that carries a request at a time, and a pool that opens them ahead and caps nothing."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

import httptools

from roofcal.loadgen.client.reply import Exchange, Reply
from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.results.schema.requests import Outcome, StreamCounts

MAX_HEADER_BYTES = 256 << 10
# Servers close an idle connection after 5 s, and a request that crosses that is lost.
MAX_IDLE_S = 2.0
_RETRY_S = 0.25
# By the length of a read, how it opens if it is one chunk of one event.
_OPENINGS = {len(b"%x" % size) + size + 4: b"%x\r\ndata: " % size for size in range(16, 2048)}


class Owner(Protocol):
    due_s: float
    counts: StreamCounts

    def send_due(self, now: float) -> None: ...

    def finish(self, exchange: Exchange) -> None: ...


class _Listener:
    """What the parser calls. It takes the methods once, so a body goes to its reply with no step between."""

    def __init__(self, connection: "Connection", reply: Reply) -> None:
        self.on_headers_complete = connection.on_headers
        self.on_chunk_header = connection.on_chunk_header
        self.on_chunk_complete = connection.on_chunk_complete
        self.on_body = reply.feed
        self.on_message_complete = connection.on_end


# A parser refers back to its connection, so it is dropped as soon as it is done: no cycle is left to collect.
_NO_PARSER = cast(httptools.HttpResponseParser, None)


class Connection(asyncio.Protocol):
    def __init__(self, pool: "Pool") -> None:
        self.pool, self.owner = pool, pool.owner
        self.exchange: Exchange | None = None
        self.idle_since_s = 0.0
        self.used = self.closed = False
        self._transport: asyncio.Transport
        self._parser = _NO_PARSER
        self._head_bytes = 0
        self._ended = self._reusable = self._between_chunks = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def send(self, exchange: Exchange, request: bytes) -> None:
        exchange.sent_s = monotonic()
        self._transport.write(request)
        self.exchange, exchange.hang_up = exchange, self.close
        self._parser = httptools.HttpResponseParser(_Listener(self, exchange))
        self._head_bytes, self._ended, self._between_chunks = 0, False, False

    def data_received(self, data: bytes) -> None:
        now = monotonic()  # before any parsing
        exchange = self.exchange
        if exchange is None:
            self.close()
            return
        exchange.now = now
        self.owner.counts.reads += 1
        # Nearly every read is one HTTP chunk of one event. The parser, being between chunks, need not see it.
        opening = _OPENINGS.get(len(data))
        if not (
            self._between_chunks
            and opening
            and data.startswith(opening)
            and data.endswith(b"}\n\n\r\n")
            and exchange.take_event(data[len(opening) :])
        ):
            self._parse(exchange, data)
        if self._ended or exchange.error:
            self._release(exchange)
        # A long batch of reads must not hold up the schedule.
        if now >= self.owner.due_s:
            self.owner.send_due(now)

    def _parse(self, exchange: Exchange, data: bytes) -> None:
        self._between_chunks = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            if not self._ended:
                exchange.fail(Outcome.MALFORMED, f"the reply is not valid HTTP: {error}")
        if not exchange.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEADER_BYTES:
                exchange.fail(Outcome.TOO_LARGE, f"the headers passed the limit of {MAX_HEADER_BYTES >> 10} KiB")
        self._between_chunks &= data.endswith(b"\r\n")

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_headers(self) -> None:
        if self.exchange and (status := self._parser.get_status_code()) >= 200:
            self.exchange.begin(status)

    def on_end(self) -> None:
        if self.exchange and self.exchange.status:
            self._ended, self._reusable = True, self._parser.should_keep_alive()
            self.exchange.end()

    def _release(self, exchange: Exchange) -> None:
        if self._ended and self._reusable and not self._transport.get_write_buffer_size():
            self.exchange, self.used = None, True
            self._parser = _NO_PARSER
            self.pool.put(self)
        else:
            self.close()
        self.owner.finish(exchange)

    def connection_lost(self, error: Exception | None) -> None:
        exchange, ours = self.exchange, self.closed
        self.close()
        if not ours and (exchange is None or (self.used and not self._head_bytes and not exchange.status)):
            self.pool.note_closed(self)
        if exchange is None:
            return
        exchange.now = monotonic()
        # A body may end with its connection, so what came decides whether it was whole.
        if exchange.status and (exchange.status != 200 or exchange.done or (exchange.finished and not error)):
            exchange.end()
        else:
            when = "in the middle of the reply" if exchange.status else "before it answered"
            exchange.fail(Outcome.DISCONNECT, f"the server closed the connection {when}")
        self.owner.finish(exchange)

    def close(self) -> None:
        self.exchange = None
        self._parser = _NO_PARSER
        if not self.closed:
            self.closed = True
            self._transport.abort()


class Pool:
    def __init__(self, endpoint: Endpoint, owner: Owner) -> None:
        self.owner = owner
        self._endpoint, self._ssl = endpoint, endpoint.ssl_context()
        self._address = endpoint.host
        self._idle: deque[Connection] = deque()  # oldest first, which gives a server's close time to arrive
        self._tasks: set[asyncio.Task[None]] = set()
        self._opening = 0
        self._max_idle_s = {False: MAX_IDLE_S, True: MAX_IDLE_S}  # of a new connection, and of a used one
        self._retry_at_s = 0.0

    async def fill(self, count: int) -> None:
        """Open connections before the run, a listen queue's worth at a time."""
        # The first must still be fresh when the run starts.
        deadline_s = monotonic() + MAX_IDLE_S / 2
        while len(self._idle) < count and not self._retry_at_s and monotonic() < deadline_s:
            self.top_up(count, 64)
            await asyncio.wait(self._tasks, timeout=MAX_IDLE_S / 2)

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
        """This server closes idle connections sooner than we do, so from now on we are sooner still."""
        idle_s = monotonic() - connection.idle_since_s
        if connection.used:
            self._max_idle_s[True] = min(self._max_idle_s[True], idle_s / 2) if idle_s > 0.02 else -1.0
        elif idle_s > 0.02:
            self._max_idle_s[False] = min(self._max_idle_s[False], idle_s / 2)
        else:
            self._retry_at_s = monotonic() + _RETRY_S

    def top_up(self, count: int, most: int) -> None:
        missing = min(count - len(self._idle) - self._opening, most)
        if missing > 0 and monotonic() >= self._retry_at_s:
            for _ in range(missing):
                self._opening += 1
                self.open(self._on_spare)

    def _on_spare(self, result: Connection | Exception) -> None:
        self._opening -= 1
        if isinstance(result, Connection):
            self.put(result)
        else:
            self._retry_at_s = monotonic() + _RETRY_S

    def open(self, then: Callable[[Connection | Exception], None]) -> None:
        task = asyncio.get_running_loop().create_task(self._connect(then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, then: Callable[[Connection | Exception], None]) -> None:
        endpoint = self._endpoint
        try:
            transport, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self),
                self._address,
                endpoint.port,
                ssl=self._ssl,
                server_hostname=endpoint.host if self._ssl else None,
            )
        except OSError as error:
            then(error)
        else:
            # A look-up for each connection would be in the latencies, so the address that answered is kept.
            if "%" not in self._address and (peer := transport.get_extra_info("peername")):
                self._address = peer[0]
            connection.idle_since_s = monotonic()
            then(ConnectionResetError("the server closed the connection at once") if connection.closed else connection)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        while self._idle:
            self._idle.pop().close()
        await asyncio.sleep(0)  # lets the transports go
