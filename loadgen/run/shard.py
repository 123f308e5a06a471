"""A client on a thread of its own, driven by plain calls. Those may come from this process, a parent, or Ray."""

import fcntl
import gc
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from roofcal.loadgen.client.job import Job
from roofcal.loadgen.client.poller import new_poller
from roofcal.loadgen.client.sender import Client
from roofcal.results.schema.requests import Samples

_MOST_FILES = 1 << 20
_TABLE_FILES = 1 << 16  # more than there are ports


@dataclass(frozen=True)
class Report:
    samples: Samples
    in_flight: int
    done: bool


class Shard:
    """One worker's part of a run. Call `prepare`, `start`, then `poll` until the report says done."""

    def __init__(self) -> None:
        self._client: Client
        self._start: Future[float] = Future()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def clock(self) -> float:
        return time.monotonic()

    def file_limit(self) -> int:
        """Raise the limit on open files as far as it goes, and return it."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return _MOST_FILES
        # macOS says that there is no hard limit, and refuses all above its real one.
        for wanted in (hard, _MOST_FILES, 122_880, 61_440, 24_576, 10_240):
            if wanted > soft:
                with suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, _MOST_FILES), hard))
                    return min(wanted, _MOST_FILES)
        return soft

    def prepare(self, job: Job) -> None:
        """Start the client's thread, and wait until its first connections are open."""
        _grow_file_table()
        ready = threading.Event()
        self._client, self._start, self._error = Client(job), Future(), None
        self._thread = threading.Thread(target=self._run, args=(ready,), name="roofcal-client", daemon=True)
        self._thread.start()
        ready.wait()

    def start(self, at_s: float) -> None:
        self._start.set_result(at_s)

    def poll(self, wait_s: float = 0.0) -> Report:
        """Return what has ended since the last poll, after `wait_s` or at the end of the run."""
        if self._thread:
            self._thread.join(wait_s)
        done = not (self._thread and self._thread.is_alive())
        if self._error:
            raise self._error
        return Report(self._client.drain(), len(self._client.open), done)

    def stop(self) -> None:
        """End the run. Open streams are closed, and recorded as cut short."""
        if self._thread:
            self._client.stopping = True
            if not self._start.done():
                self.start(time.monotonic() + 3600)

    def _run(self, ready: threading.Event) -> None:
        try:
            with _low_latency(), closing(new_poller()) as poller:
                self._client.prepare(poller)
                ready.set()
                self._client.run(self._start.result())
        except BaseException as error:
            self._error = error
        finally:
            ready.set()


def _grow_file_table() -> None:
    """Grow the descriptor table before the run. Linux stalls a threaded process for 10 to 20 ms at each doubling."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError), open(os.devnull) as any_file:
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD_CLOEXEC, min(soft, _TABLE_FILES) - 1))


@contextmanager
def _low_latency() -> Iterator[None]:
    """Keep existing objects out of garbage collection, and let another thread hold the GIL for 0.1 ms, not 5."""
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval_s)
