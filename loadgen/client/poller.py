"""Wait for sockets, or for an exact time. epoll's own timeout counts whole milliseconds."""

import ctypes
import os
import select
import selectors
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_SET_TIMER_SLACK = 29  # PR_SET_TIMERSLACK

Ready = Sequence[tuple[int, int]]  # descriptors, with their events


class LinuxPoller:
    """epoll, woken by a timerfd, which Python has only from 3.13. Create it on the thread that uses it."""

    def __init__(self) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, as these calls never block
        self._set_timer, self._when, self._armed_s = libc.timerfd_settime, (ctypes.c_long * 4)(), 0.0
        self._timer: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        libc.prctl(_SET_TIMER_SLACK, ctypes.c_ulong(1), 0, 0, 0)  # or this thread's sleeps overrun by 50 µs
        self._epoll = select.epoll()
        # Edge-triggered, so that the timer need never be read.
        self._epoll.register(self._timer, select.EPOLLIN | select.EPOLLET)
        self.handlers: dict[int, Callable[[], None]] = {}  # what to call for each descriptor that is ready

    def watch(self, fd: int, handler: Callable[[], None], writing: bool = False) -> None:
        """Report `fd` when it can be read and, if `writing`, when it can be written."""
        change = self._epoll.modify if fd in self.handlers else self._epoll.register
        change(fd, select.EPOLLIN | (select.EPOLLOUT if writing else 0))
        self.handlers[fd] = handler

    def forget(self, fd: int) -> None:
        """Stop watching a descriptor that is about to be closed."""
        if self.handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def ready(self) -> Ready:
        """Return all that is ready now. A backlog then makes one long batch, which shows as lateness."""
        return self._epoll.poll(0, len(self.handlers) + 1)

    def wait(self, until_s: float) -> Ready:
        """Wait until something is ready, or until this reading of time.monotonic. It may return sooner."""
        if until_s <= time.monotonic():
            return self.ready()
        if until_s != self._armed_s:
            self._armed_s = until_s
            self._when[2], self._when[3] = divmod(int(until_s * 1e9) + 1, 1_000_000_000)
            self._set_timer(self._timer, _ABSOLUTE, self._when, None)
        return self._epoll.poll(-1, len(self.handlers) + 1)

    def close(self) -> None:
        self.handlers.clear()
        self._epoll.close()
        os.close(self._timer)


class PortablePoller:
    """The same on any platform's selector. That may round a wait up by 1 ms, so the last 1 ms is a busy wait."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.handlers: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, handler: Callable[[], None], writing: bool = False) -> None:
        change = self._selector.modify if fd in self.handlers else self._selector.register
        change(fd, selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0))
        self.handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self.handlers.pop(fd, None):
            self._selector.unregister(fd)

    def ready(self) -> Ready:
        return self.wait(0.0)

    def wait(self, until_s: float) -> Ready:
        return [(key.fd, events) for key, events in self._selector.select(until_s - time.monotonic() - 0.001)]

    def close(self) -> None:
        self.handlers.clear()
        self._selector.close()


Poller = LinuxPoller | PortablePoller


def new_poller() -> Poller:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return LinuxPoller()
    return PortablePoller()
