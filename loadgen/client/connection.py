"""An HTTP/1.1 connection, which carries one request at a time."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

import httptools

from roofcal.loadgen.client.reply import Exchange, Reply
from roofcal.loadgen.client.wire import Wire
from roofcal.results.schema.requests import Outcome

MAX_HEADER_BYTES = 256 << 10
# By the length of a read, how it opens if it is one chunk of one event.
_OPENINGS = {len(b"%x" % size) + size + 4: b"%x\r\ndata: " % size for size in range(16, 2048)}


Opened = Callable[["Connection | OSError"], None]


class Owner(Protocol):
    finish: Callable[[Exchange], None]

    def put(self, connection: "Connection") -> None: ...

    def note_closed(self, connection: "Connection") -> None: ...


class _Listener:
    """The parser's callbacks. It looks them up once, so a body goes straight to its reply."""

    def __init__(self, connection: "Connection", reply: Reply) -> None:
        self.on_headers_complete = connection.on_headers
        self.on_chunk_header = connection.on_chunk_header
        self.on_chunk_complete = connection.on_chunk_complete
        self.on_body = reply.feed
        self.on_message_complete = connection.on_end


# A parser refers back to its connection, so it is dropped as soon as it is done: no cycle is left to collect.
_NO_PARSER = cast(httptools.HttpResponseParser, None)


class Connection:
    """Parses the replies that its wire reads. `opened` is called with it once connected, or else with the error."""

    def __init__(self, pool: Owner, wire: Wire, opened: Opened) -> None:
        self._pool, self._wire = pool, wire
        self._opened: Opened | None = opened
        self.exchange: Exchange | None = None
        self.idle_since_s = 0.0
        self.used = self.closed = False
        self._parser = _NO_PARSER
        self._head_bytes = 0
        self._ended = self._reusable = self._between_chunks = False

    def connected(self) -> None:
        opened, self._opened, self.idle_since_s = self._opened, None, monotonic()
        if opened:
            opened(self)

    def send(self, exchange: Exchange, request: bytes) -> None:
        exchange.sent_s = monotonic()
        self._wire.write(request)
        self.exchange, exchange.hang_up = exchange, self.close
        self._parser = httptools.HttpResponseParser(_Listener(self, exchange))
        self._head_bytes, self._ended, self._between_chunks = 0, False, False

    def received(self, data: bytes, at_s: float) -> None:
        exchange = self.exchange
        if exchange is None:
            self.close()
            return
        exchange.now = at_s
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
        if self._ended and self._reusable and not self._wire.is_writing:
            self.exchange, self.used = None, True
            self._parser = _NO_PARSER
            self._pool.put(self)
        else:
            self.close()
        if exchange.urgent:  # its client is free only now that it has read the end
            exchange.now = monotonic()
        self._pool.finish(exchange)

    def lost(self, error: OSError | None) -> None:
        exchange, opened = self.exchange, self._opened
        self.close()
        if opened:
            opened(error or ConnectionResetError("the server closed the connection at once"))
            return
        if exchange is None or (self.used and not self._head_bytes and not exchange.status):
            self._pool.note_closed(self)
        if exchange is None:
            return
        exchange.now = monotonic()
        # A body may end with its connection, so what came decides whether it was whole.
        if exchange.status and (exchange.status != 200 or exchange.done or (exchange.finished and not error)):
            exchange.end()
        else:
            when = "in the middle of the reply" if exchange.status else "before it answered"
            exchange.fail(Outcome.DISCONNECT, f"the server closed the connection {when}")
        self._pool.finish(exchange)

    def close(self) -> None:
        self.exchange = self._opened = None
        self._parser = _NO_PARSER
        if not self.closed:
            self.closed = True
            self._wire.close()
