"""Start the user's server, wait for it, and stop it whatever happens."""

import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from roofcal.harness.terminal import Progress
from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.http import Session
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.store.redact import redact_command

GRACE_S = 20

# Our end of its input closes however we die, kill -9 included. It then ends the server's process group.
_WATCHDOG = f'read _; kill -TERM -"$0" && sleep {GRACE_S} && kill -KILL -"$0"'
_ASSIGNMENT = re.compile(r"\w+=")
_ERROR_LINE = re.compile(r"error|exception|fatal|not found", re.IGNORECASE)


def words_of(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise InputError(f"--launch is not a whole shell command: {str(error).lower()}. Check its quotes.") from None


def check_launch(command: str, endpoint: Endpoint) -> None:
    """What can be known to fail before the kernels are measured."""
    program = next((word for word in words_of(command) if not _ASSIGNMENT.match(word)), "")
    sets_path = any(word.startswith("PATH=") for word in words_of(command))
    if not sets_path and not re.search(r"[$`({]", program):
        found = subprocess.run(["sh", "-c", 'command -v "$0"', os.path.expanduser(program)], capture_output=True)
        if found.returncode:
            raise InputError(f"--launch: {program!r} is not a command here. Give its full path, or put it on PATH.")
    with suppress(OSError), socket.create_connection((endpoint.host, endpoint.port), timeout=2):
        raise InputError(
            f"something already answers at {endpoint.origin}. Stop it, use another port, or drop --launch."
        )


@contextmanager
def launched(command: str, endpoint: Endpoint, timeout_s: float, progress: Progress) -> Iterator[None]:
    """The server's log may hold secrets, so it stays out of the record. It is kept only if the server fails."""
    with tempfile.NamedTemporaryFile(prefix="roofcal-server-", suffix=".log", delete=False) as log:
        server = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(server.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        keep_log = False
        try:
            _wait_until_ready(server, endpoint, timeout_s, progress)
            yield
        except RoofcalError as error:
            keep_log = True
            said = _last_words(log, command, endpoint) if server.poll() is not None else ""
            raise type(error)(f"{error}{said} The server's log is {log.name}.") from None
        finally:
            progress("stopping the server")
            _stop(server)
            watchdog.kill()
            watchdog.communicate()
            if not keep_log:
                os.unlink(log.name)


def _wait_until_ready(
    server: subprocess.Popen[bytes], endpoint: Endpoint, timeout_s: float, progress: Progress
) -> None:
    start = time.monotonic()
    session = Session(endpoint)
    for attempt in range(10**9):
        if server.poll() is not None:
            advice = "" if server.returncode else " It must stay in the foreground."
            raise RoofcalError(f"the launched server exited with status {server.returncode} as it started.{advice}")
        # A server that is loading answers 503 or not at all. Any other answer is for the probe to judge.
        with suppress(InputError):
            if all(session.get(route, 5)[0] < 500 for route in ("/health", "/v1/models")):
                return
        if time.monotonic() - start > timeout_s:
            raise RoofcalError(
                f"the launched server did not answer at {endpoint.url} within {timeout_s:g} s. "
                "Check --url, or raise --launch-timeout."
            )
        if attempt % 60 == 0:
            progress(f"waiting for the server at {endpoint.url}")
        time.sleep(0.25)


def _last_words(log: IO[bytes], command: str, endpoint: Endpoint) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 16_384))
    lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    if not lines:
        return ""
    line = next((line for line in reversed(lines) if _ERROR_LINE.search(line)), lines[-1])
    words = words_of(command)
    for word, shown in zip(words, redact_command(words), strict=True):
        if word != shown and (secret := word.partition("=")[2] or word):
            line = line.replace(secret, "REDACTED")
    return f' It said: "{endpoint.scrub(line)}".'


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Its process group, and any descendant that has left the group, as engines' workers do."""
    family: list[psutil.Process] = []
    if server.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(server.pid).children(recursive=True)
    try:
        _signal_group(server, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline and (server.poll() is None or any(map(_in_group, family))):
            time.sleep(0.05)
    finally:  # a second Ctrl-C cuts the grace short
        _signal_group(server, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        server.wait()


def _in_group(process: psutil.Process) -> bool:
    """Whether it is alive and got our signal. One that leads a group of its own did not."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) != process.pid
    except (psutil.Error, OSError):
        return False


def _signal_group(server: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, number)
