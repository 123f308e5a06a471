"""TLS over memory buffers, so that the client reads the socket itself and gets the kernel's timestamps."""

import ssl
from collections.abc import Iterator

_RECORD_BYTES = 1 << 14


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    def shake_hands(self, received: bytes) -> bool:
        """Advance the handshake, and say whether it is complete."""
        self._incoming.write(received)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes = b"") -> bytes:
        """Return what to write to the socket: anything that the protocol owes the server, then `data`."""
        if data:
            self._session.write(data)
        return self._outgoing.read()

    def decrypt(self, received: bytes) -> Iterator[bytes]:
        """Yield the text of each record that is now whole. An empty one means that the server has closed."""
        self._incoming.write(received)
        while self._incoming.pending:
            try:
                yield (text := self._session.read(_RECORD_BYTES))
            except ssl.SSLWantReadError:
                return
            if not text:
                return
