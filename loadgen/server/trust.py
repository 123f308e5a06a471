"""The endpoints that this user has named, so that `rerun` may go back to them unasked.

Nothing in a record can show that it is the user's own, as anyone can write any host name into one.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from roofcal.loadgen.server.endpoint import Endpoint

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def remember(endpoint: Endpoint) -> None:
    """Notes that the user chose this endpoint. Without a writable home, `rerun` asks for --url instead."""
    with suppress(OSError):
        if not is_trusted(endpoint):
            _marker(endpoint).parent.mkdir(parents=True, exist_ok=True)
            _marker(endpoint).touch()


def is_trusted(endpoint: Endpoint) -> bool:
    """Whether the user has sent these kinds of credentials there before. Loopback needs no trust without any."""
    return (endpoint.host in _LOOPBACK and not endpoint.headers) or os.path.exists(_marker(endpoint))


def _marker(endpoint: Endpoint) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    names = "\n".join([endpoint.url, endpoint.key_env, *sorted(endpoint.headers)])  # and never a key
    return state / "roofcal" / "endpoints" / hashlib.sha256(names.encode()).hexdigest()
