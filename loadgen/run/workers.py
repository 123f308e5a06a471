"""Where shards run: in this process, or in child processes. Run as a module, this is such a child."""

import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

from roofcal.loadgen.run.shard import Shard
from roofcal.results.errors import RoofcalError


class LoadWorker(Protocol):
    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        """Begin a call of a Shard's method. It returns a function that waits for the result, so calls overlap."""


WorkerPool = Sequence[LoadWorker]


class LocalWorker:
    def __init__(self) -> None:
        self._shard = Shard()

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        result = getattr(self._shard, method)(*args)
        return lambda: result


class ChildWorker:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        # -P keeps the working directory off the child's import path.
        command = [sys.executable, "-P", "-m", "roofcal.loadgen.run.workers", str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._died() from None
        return self._result

    def _result(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None

    def _died(self) -> RoofcalError:
        return RoofcalError(
            f"a load worker ended with status {self._process.wait()}. If it ran out of memory, lower the load."
        )

    def close(self) -> None:
        self._pipe.close()
        self._process.kill()  # its samples are all here by now
        self._process.wait()


@contextmanager
def local_pool(workers: int) -> Iterator[WorkerPool]:
    """Open a pool on this machine. One worker runs in this process, and several in child processes."""
    if workers == 1:
        yield [LocalWorker()]
        return
    with ExitStack() as stack:
        yield [stack.enter_context(closing(ChildWorker())) for _ in range(workers)]


def _serve(pipe: Connection) -> None:
    """Answer calls until the pipe closes. Only the parent handles Ctrl-C, and then asks for the last samples."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    shard = Shard()
    while True:
        try:
            method, args = pipe.recv()
            pipe.send(getattr(shard, method)(*args))
        except (EOFError, ConnectionError):
            return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
