"""A timer that fires on time. uvloop's own counts whole milliseconds, and fires up to one early."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_COARSE_S = 0.002

BATCH_S = 0.0004
_BUSY_SHARE = 0.25
_WAKING_S = 0.0001  # that a sleep may overrun


class Timer(Protocol):
    def arm(self, when_s: float, exact: bool) -> None:
        """Call back once, at this reading of time.monotonic. Where that costs CPU, only if `exact` is it to the dot."""

    def close(self) -> None: ...


class KernelTimer:
    """Linux's timerfd. Python has it only from 3.13."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, as these calls never block
        self._loop, self._set, self._when = loop, libc.timerfd_settime, (ctypes.c_long * 4)()
        self._fd: int = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        # The descriptor is never read: arming it again clears it, and every callback does that.
        loop.add_reader(self._fd, callback)

    def arm(self, when_s: float, exact: bool) -> None:
        self._when[2], self._when[3] = divmod(int(when_s * 1e9) + 1, 1_000_000_000)
        self._set(self._fd, _ABSOLUTE, self._when, None)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)


class PortableTimer:
    """Sleeps until shortly before, then looks at the clock on each turn of the loop, which goes on reading."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop, self._callback = loop, callback
        self._handle: asyncio.Handle | None = None

    def arm(self, when_s: float, exact: bool) -> None:
        self.close()
        wait_s = when_s - time.monotonic()
        if exact:
            self._handle = self._loop.call_later(max(wait_s - _COARSE_S, 0), self._approach, when_s)
        else:
            self._handle = self._loop.call_later(max(wait_s - _COARSE_S / 2, 0), self._callback)

    def _approach(self, when_s: float) -> None:
        if time.monotonic() < when_s:
            self._handle = self._loop.call_soon(self._approach, when_s)
        else:
            self._callback()

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()


class Batcher:
    """Lets reads gather for up to 0.4 ms while the client is busy. Waking for each costs more than reading it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._busy = self._turning = False
        self._since_s = self._since_cpu_s = self._turn_s = self._until_s = 0.0

    def watch(self, now: float, cpu_s: float, until_s: float) -> None:
        """Called at each tick of the timer, with the time of the next, which no sleep delays."""
        if now - self._since_s > 0.05:
            self._busy = cpu_s - self._since_cpu_s > _BUSY_SHARE * (now - self._since_s)
            self._since_s, self._since_cpu_s = now, cpu_s
        self._until_s = until_s - _WAKING_S
        if self._busy and not self._turning:
            self._turning, self._turn_s = True, now
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        now = time.monotonic()
        self._turning = now + _WAKING_S / 2 < self._until_s
        if self._turning:
            if (rest_s := min(self._turn_s + BATCH_S - _WAKING_S / 2, self._until_s) - now) > 0:
                time.sleep(rest_s)
            self._turn_s = time.monotonic()
            self._loop.call_soon(self._turn)


def new_timer(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> Timer:
    if sys.platform == "linux":
        try:
            return KernelTimer(loop, callback)
        except (OSError, AttributeError):
            pass
    return PortableTimer(loop, callback)
