"""The endpoints that this user has named, so that `rerun` may send to them without --url.

Nothing in a record can show that it is the user's own, as anyone can write any host name into one.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from roofcal.loadgen.endpoint import Endpoint

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def remember(endpoint: Endpoint) -> None:
    """Note that the user chose this endpoint. Without a writable home, `rerun` asks for --url instead."""
    with suppress(OSError):
        for marker in _markers(endpoint):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def is_trusted(endpoint: Endpoint) -> bool:
    """Whether the user has named this URL before, and has sent it the key of the same variable if there is one."""
    return all(map(os.path.exists, _markers(endpoint)))


def _markers(endpoint: Endpoint) -> list[Path]:
    if endpoint.host in _LOOPBACK and not endpoint.headers:  # nothing leaves the machine, and nothing is secret
        return []
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "roofcal", "endpoints")
    names = [endpoint.url] + [f"{endpoint.url} {endpoint.key_env}"] * ("authorization" in endpoint.headers)
    return [folder / hashlib.sha256(name.encode()).hexdigest() for name in names]
