"""One non-blocking TCP socket, with or without TLS: connecting, writing, and reading with arrival times."""

import errno
import os
import resource
import socket
from time import monotonic
from typing import Any, Protocol

from roofcal.loadgen.client.clock import CONTROL_BYTES, ArrivalClock, ask_for_timestamps
from roofcal.loadgen.client.poller import Poller
from roofcal.loadgen.client.tls import Tls

_READ_BYTES = 1 << 16
_RESERVED_FILES = 16  # so that a run that is out of descriptors can still write its record

Address = tuple[socket.AddressFamily, Any]


class Receiver(Protocol):
    def connected(self) -> None: ...

    def received(self, data: bytes, at_s: float) -> None: ...

    def lost(self, error: OSError | None) -> None:
        """The socket failed, or with None the server closed it. This may come in place of `connected`."""


class Wire:
    """A socket. `writing` is shared by all wires, and holds those with bytes that the kernel has not yet taken."""

    __slots__ = ("_at_s", "_clock", "_poller", "_receiver", "_socket", "_tls", "_unsent", "_writing")

    def __init__(self, poller: Poller, clock: ArrivalClock, writing: set["Wire"], tls: Tls | None) -> None:
        self._poller, self._clock, self._writing, self._tls = poller, clock, writing, tls
        self._unsent = memoryview(b"")
        self._at_s = 0.0  # no byte can have arrived before this
        self._socket: socket.socket
        self._receiver: Receiver

    def connect(self, address: Address, receiver: Receiver) -> None:
        """Begin to connect. Raises OSError if that fails at once."""
        sock = socket.socket(address[0], socket.SOCK_STREAM)
        try:
            # Descriptors are handed out lowest first, so a high one means that few are left.
            if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= sock.fileno() + _RESERVED_FILES:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ask_for_timestamps(sock)
            if (code := sock.connect_ex(address[1])) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            self._poller.watch(sock.fileno(), self._on_connect, writing=True)
        except OSError:
            sock.close()
            raise
        self._socket, self._receiver = sock, receiver

    def _on_connect(self) -> None:
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._receiver.lost(OSError(code, os.strerror(code)))
            return
        try:
            self._socket.getpeername()
        except OSError:  # the event was for a closed socket that had this descriptor
            return
        self._poller.watch(self._socket.fileno(), self._on_handshake if self._tls else self._on_readable)
        if self._tls:
            self._on_handshake()
        else:
            self._receiver.connected()

    def _on_handshake(self) -> None:
        assert self._tls
        try:
            try:
                if not (data := self._socket.recv(_READ_BYTES)):
                    raise ConnectionResetError("the server closed the connection during the TLS handshake")
            except BlockingIOError:
                data = b""
            done = self._tls.shake_hands(data)
            self._socket.sendall(self._tls.encrypt())  # a few hundred bytes, into an empty buffer
        except OSError as error:
            self._receiver.lost(error)
            return
        if done:
            self._poller.watch(self._socket.fileno(), self._on_readable)
            self._receiver.connected()

    @property
    def is_writing(self) -> bool:
        return bool(self._unsent)

    def write(self, data: bytes) -> None:
        self._at_s = monotonic()
        self._unsent = memoryview(self._tls.encrypt(data) if self._tls else data)
        self._flush()
        if self._unsent:
            self._writing.add(self)
            self._poller.watch(self._socket.fileno(), self._on_writable, writing=True)

    def _flush(self) -> None:
        try:
            sent = self._socket.send(self._unsent)
        except BlockingIOError:
            return
        except OSError:  # reading tells what happened, and may yet find the server's refusal
            sent = len(self._unsent)
        self._unsent = self._unsent[sent:] or memoryview(b"")

    def _on_writable(self) -> None:
        self._flush()
        if not self._unsent:
            self._writing.discard(self)
            self._poller.watch(self._socket.fileno(), self._on_readable)
        self._on_readable()

    def _on_readable(self) -> None:
        try:
            data, control, _, _ = self._socket.recvmsg(_READ_BYTES, CONTROL_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._receiver.lost(error)
            return
        if not data:
            self._receiver.lost(None)
        elif self._tls is None:
            self._at_s = at_s = self._clock.arrival_s(control, self._at_s)
            self._receiver.received(data, at_s)
        else:
            self._decrypt(self._tls, data, control)

    def _decrypt(self, tls: Tls, data: bytes, control: list[tuple[int, int, bytes]]) -> None:
        try:
            texts = list(tls.decrypt(data))
        except OSError as error:
            self._receiver.lost(error)
            return
        if texts:  # and not just a session ticket
            self._at_s = self._clock.arrival_s(control, self._at_s)
        for text in texts:
            if self._socket.fileno() < 0:
                return
            if text:
                self._receiver.received(text, self._at_s)
            else:
                self._receiver.lost(None)

    def close(self) -> None:
        self._writing.discard(self)
        self._poller.forget(self._socket.fileno())
        self._socket.close()
        del self._receiver  # which refers back to this wire
