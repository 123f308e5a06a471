"""Runs a shell command, and stops every process that it started once this program's standard input closes.

`launch` runs this file as a script, in a session of its own. The input closes however roofcal ends, kill -9 included.
"""

import ctypes
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_S = 20
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: str) -> int:
    """Returns the command's exit status. SIGTERM kills its processes at once, with no grace."""
    if sys.platform == "linux":
        # Orphans then become our children, so neither `timeout`, `setsid` nor a daemon's double fork hides one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    shell = subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL)
    family: set[psutil.Process] = set()
    try:
        while shell.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
        _signal(family, signal.SIGTERM, GRACE_S)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _signal(family, signal.SIGKILL, 5)
    status = shell.wait()
    return status if status >= 0 else 128 - status


def _signal(family: set[psutil.Process], number: signal.Signals, wait_s: float) -> None:
    """Signals each descendant once, new ones included, until none is left or the time is up."""
    signalled: set[psutil.Process] = set()
    deadline_s = time.monotonic() + wait_s
    while time.monotonic() < deadline_s:
        family.update(psutil.Process().children(recursive=True))
        if not (alive := set(filter(_is_alive, family))):
            return
        for process in alive - signalled:
            with suppress(psutil.Error):
                process.send_signal(number)
        signalled |= alive
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1]))
