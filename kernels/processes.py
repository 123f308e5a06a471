"""Start and stop the processes that touch the device. The caller never imports torch, and holds no CUDA context."""

import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec
import psutil

from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels.protocol import RANKS_JOB, Order, Response, Survey
from roofcal.results.schema.device import CaseSamples

_SURVEY_TIMEOUT_S = 180.0  # a first import of torch from a network disk is slow
_CASE_TIMEOUT_S = 180.0
_RANKS_TIMEOUT_S = 240.0
_MALLOC = "hugetlb=1", f"mmap_threshold={2**25}", f"trim_threshold={2**30}"


@contextmanager
def _child(arguments: list[str], env: dict[str, str]) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
    """Run a module, and yield its process and its log. It has its own process group, so Ctrl-C reaches only us."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env | dict(os.environ),
            process_group=0,
        )
        try:
            yield process, log
        finally:
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            for member in (*parent.children(recursive=True), parent):
                with suppress(psutil.Error):
                    member.kill()
    with suppress(subprocess.TimeoutExpired, OSError, ValueError):  # a process stuck in the driver cannot be killed
        process.communicate(timeout=20)


def _exit_reason(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> str:
    """Why a process ended without an answer: its first exception, or else its last line or its signal."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    if process.returncode is not None and process.returncode < 0:
        return f"its process was ended by {signal.Signals(-process.returncode).name}"
    log.seek(0)
    text = log.read().decode(errors="replace").strip()
    error = re.search(r"^(?:\[rank\d+\]: )?([\w.]*Error: .*)", text, re.MULTILINE)
    return f"its process failed: {(error[1] if error else text.rpartition(chr(10))[2])[:200]}"


def survey(index: int, untouched: list[str]) -> Survey:
    with _child(["roofcal.kernels.survey", str(index), *untouched], {}) as (process, log):
        try:
            output, _ = process.communicate(timeout=_SURVEY_TIMEOUT_S)
            return msgspec.json.decode(output.strip().rpartition(b"\n")[2], type=Survey)
        except subprocess.TimeoutExpired:
            return Survey([], f"torch did not answer in {_SURVEY_TIMEOUT_S:.0f} s")
        except msgspec.DecodeError:
            return Survey([], _exit_reason(process, log))


def _tuning(setup: DeviceSetup) -> dict[str, str]:
    """Environment variables that tune a CPU worker. The user's own take precedence."""
    if setup.device.kind == "cuda":
        return {}
    return {
        "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch, as NumPy has them
        # The same for small tensors. And malloc keeps freed memory, or every activation would fault its pages in anew.
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC),
        "OPENBLAS_NUM_THREADS": str(setup.device.threads),
        "OPENBLAS_THREAD_TIMEOUT": "20",  # an idle OpenBLAS thread would spin through torch's next case
    }


class DeviceProcess:
    """Runs orders in a process of its own, and starts a new one after any crash, hang or CUDA error."""

    def __init__(self, setup: DeviceSetup, timeout_s: float = _CASE_TIMEOUT_S) -> None:
        self._setup, self._timeout_s = setup, timeout_s
        self._stack = ExitStack()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def run(self, order: Order) -> Response:
        messages: list[object] = [order]
        if self._running is None:
            self._running = self._stack.enter_context(_child(["roofcal.kernels.worker"], _tuning(self._setup)))
            messages.insert(0, self._setup)
        answer = self._exchange(*self._running, msgspec.json.Encoder().encode_lines(messages))
        reply = Response(CaseSamples(case=order.case, skipped=answer), "crash") if isinstance(answer, str) else answer
        if reply.fault:
            self.close()
        return reply

    def _exchange(self, process: "subprocess.Popen[bytes]", log: IO[bytes], message: bytes) -> Response | str:
        if process.stdin is None or process.stdout is None:
            raise ValueError("the worker has no pipes")
        with suppress(BrokenPipeError):
            process.stdin.write(message)
            process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(self._timeout_s):
                return f"no answer in {self._timeout_s:.0f} s"
        try:
            return msgspec.json.decode(process.stdout.readline(), type=Response)
        except msgspec.DecodeError:
            return _exit_reason(process, log)

    def close(self) -> None:
        """On return the device's memory is free."""
        self._running = None
        self._stack.close()


def run_ranks(setup: DeviceSetup, orders: list[Order], keep: Callable[[CaseSamples], None]) -> str | None:
    """Run the orders on all of the setup's GPUs through torchrun. Returns why the job failed, if it did."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = _tuning(setup) | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory(prefix="roofcal-") as folder:
        Path(folder, RANKS_JOB).write_bytes(msgspec.json.encode((setup, orders)))
        launch = ["torch.distributed.run", "--nnodes=1", f"--nproc-per-node={len(setup.cards)}"]
        meet = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        try:
            with _child([*launch, *meet, "-m", "roofcal.kernels.ranks", folder], env) as (process, log):
                process.communicate(timeout=_RANKS_TIMEOUT_S)
                return _exit_reason(process, log) if process.returncode else None
        except subprocess.TimeoutExpired:
            return f"the ranks did not finish in {_RANKS_TIMEOUT_S:.0f} s"
        finally:
            for path in sorted(Path(folder).glob("*.jsonl")):
                for line in path.read_bytes().split(b"\n")[:-1]:
                    keep(msgspec.json.decode(line, type=CaseSamples))
