"""Time each read by the kernel's timestamp where there is one, and choose how long reads may gather in a batch."""

import math
import socket
import struct
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from roofcal.results.schema.requests import StreamCounts

SO_TIMESTAMPNS = 35  # Linux's; the socket module has no name for it
TIMESPEC = struct.Struct("@ll")
CONTROL_BYTES = socket.CMSG_SPACE(TIMESPEC.size)

GATHER_S = 0.003
UNSTAMPED_GATHER_S = 0.0004  # without timestamps, all of the gathering is error
GAP_SHARE = 0.25  # of the gap between tokens, so that two seldom share a read

_LEAST_READS = 4  # for each wake-up, or gathering saves nothing
_RECENT_CHUNKS = 8
_STEP_S = 0.00005
_DISTRUST_S = 0.02  # after a step, while bytes stamped before it may still be unread

Control = Sequence[tuple[int, int, bytes]]  # the ancillary data of recvmsg


def ask_for_timestamps(sock: socket.socket) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)


class ArrivalClock:
    """Converts the kernel's timestamps, which are on the wall clock, to readings of time.monotonic.

    NTP slews both clocks alike, so their offset changes only when the wall clock is stepped.
    """

    def __init__(self, counts: StreamCounts) -> None:
        self._counts = counts
        self._offset_s, _ = min((_read_offset() for _ in range(5)), key=lambda reading: reading[1])
        self._trusted_from_s = 0.0

    def check(self) -> None:
        """Look for a step of the wall clock. Call it before each batch of reads."""
        offset_s, error_s = _read_offset()
        if abs(offset_s - self._offset_s) > _STEP_S + error_s:
            self._offset_s, self._trusted_from_s = offset_s, time.monotonic() + _DISTRUST_S
            self._counts.clock_steps += 1

    def arrival_s(self, control: Control, earliest_s: float) -> float:
        """Return when a read's newest bytes arrived, or the present if there is no timestamp or it cannot be true."""
        now = time.monotonic()
        self._counts.reads += 1
        if control and now > self._trusted_from_s:
            seconds, nanoseconds = TIMESPEC.unpack(control[0][2])
            arrival_s: float = seconds - self._offset_s + nanoseconds * 1e-9
            if earliest_s <= arrival_s <= now:
                return arrival_s
        self._counts.unstamped_reads += 1
        return now


def _read_offset() -> tuple[float, float]:
    """Return the wall clock's lead over the monotonic one, and how far off that may be."""
    before, wall, after = time.monotonic(), time.time(), time.monotonic()
    return wall - (before + after) / 2, after - before


def gathering_s(streams: Iterable[Sequence[float]], reads_per_s: float, stamped: bool) -> float:
    """Choose how long reads gather between wake-ups, from the chunk times of some open streams. 0 is to read at once.

    Waking for each token costs more than reading it.
    """
    gap_s = math.inf
    for times in streams:
        if (gaps := min(len(times) - 1, _RECENT_CHUNKS)) > 0:
            gap_s = min(gap_s, (times[-1] - times[-1 - gaps]) / gaps)
    gather_s = min(GAP_SHARE * gap_s, GATHER_S if stamped else UNSTAMPED_GATHER_S)
    return gather_s if math.isfinite(gap_s) and gather_s * reads_per_s >= _LEAST_READS else 0.0
