"""Start the user's server, wait for it, and stop it whatever happens."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from roofcal.harness.measure import supervisor
from roofcal.harness.terminal import Progress
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.server.command import split_command
from roofcal.loadgen.server.http import Session, as_object
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.store.redact import REDACTED, withheld

_SHORTEST_SECRET = 7  # redacting shorter words would leave an error unreadable
_ASSIGNMENT = re.compile(r"\w+=")
_DETACHED = re.compile(r"\b(docker|podman|nerdctl)\s[^;&|\n]*?\s(-[it]*d[it]*|--detach)(\s|$)")
_ERROR_LINE = re.compile(r"error|exception|fatal|not found", re.IGNORECASE)


def words_of(command: str) -> list[str]:
    try:
        return split_command(command)
    except ValueError as error:
        raise InputError(f"--launch is not a whole shell command: {str(error).lower()}. Check its quotes.") from None


def check_launch(command: str, endpoint: Endpoint) -> None:
    """Refuse a command that is bound to fail, before any time is spent on the kernels."""
    program = next((word for word in words_of(command) if not _ASSIGNMENT.match(word)), "")
    sets_path = any(word.startswith("PATH=") for word in words_of(command))
    if not sets_path and not re.search(r"[$`({]", program):
        found = subprocess.run(["sh", "-c", 'command -v "$0"', os.path.expanduser(program)], capture_output=True)
        if found.returncode:
            raise InputError(f"--launch: {program!r} is not a command here. Give its full path, or put it on PATH.")
    if _DETACHED.search(command.replace("\\\n", " ")):
        raise InputError(
            "--launch could not stop a detached container. Leave out -d, or start it yourself and give --url."
        )
    with suppress(OSError), socket.create_connection((endpoint.host, endpoint.port), timeout=2):
        raise InputError(
            f"something already answers at {endpoint.origin}. Stop it, use another port, or drop --launch."
        )


@contextmanager
def launched(command: str, endpoint: Endpoint, timeout_s: float, progress: Progress) -> Iterator[None]:
    """Run the server for the length of the block. Its log may hold secrets, so it is saved only on a failure."""
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            _wait_until_ready(server, endpoint, timeout_s, progress)
            yield
        except RoofcalError as error:
            said = _last_error_line(log, command, endpoint) if server.poll() is not None else ""
            raise type(error)(str(error), f"{said}The server's log is {_save(log)}.") from None
        finally:
            _stop(server, progress)


def _wait_until_ready(
    server: subprocess.Popen[bytes], endpoint: Endpoint, timeout_s: float, progress: Progress
) -> None:
    start_s = tell_at_s = time.monotonic()
    session = Session(endpoint)
    while server.poll() is None:
        if not (state := _not_ready(session)):
            return
        if time.monotonic() - start_s > timeout_s:
            raise RoofcalError(
                f"after {timeout_s:g} s the launched server at {endpoint.url} {state}. "
                "Check --url, or raise --launch-timeout."
            )
        if time.monotonic() >= tell_at_s:
            tell_at_s += 15
            progress(f"waiting for the server at {endpoint.url}: it {state}")
        time.sleep(0.25)
    advice = "" if server.returncode else " It must stay in the foreground."
    raise RoofcalError(f"the launched server exited with status {server.returncode} as it started.{advice}")


def _not_ready(session: Session) -> str | None:
    """Say why the server is not ready, or None if it is. The handshake reports other faults, such as a wrong key."""
    try:
        status, body = session.get("/v1/models", 5)
        if status >= 500 or session.get("/health", 5)[0] >= 500:
            return "is still loading"
    except InputError:
        return "does not answer"
    # Dynamo and the routers answer before any worker has loaded.
    return "lists no model" if status == 200 and as_object(body).get("data") == [] else None


def _last_error_line(log: IO[bytes], command: str, endpoint: Endpoint) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 16_384))
    lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    if not lines:
        return ""
    line = next((line for line in reversed(lines) if _ERROR_LINE.search(line)), lines[-1])
    for secret in sorted(withheld(command), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            line = line.replace(secret, REDACTED)
    return f'It said: "{endpoint.scrub(line)}". '


def _save(log: IO[bytes]) -> str:
    with tempfile.NamedTemporaryFile(prefix="roofcal-server-", suffix=".log", delete=False) as copy:
        log.seek(0)
        shutil.copyfileobj(log, copy)
    return copy.name


def _stop(server: subprocess.Popen[bytes], progress: Progress) -> None:
    try:
        with suppress(OSError):  # the terminal may have hung up
            progress("stopping the server")
        server.communicate()  # closes the supervisor's input
    finally:  # a second Ctrl-C cuts the grace short
        server.terminate()
        server.wait()
