"""Requests off the timed path. Like the load, they connect directly, whatever proxy the environment names.

The standard library's client is enough here, and importing httpx would take a tenth of a second from every start.
"""

import json
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any

from roofcal.loadgen.client.reply import Reply
from roofcal.loadgen.server.endpoint import ROUTES, STREAM_HEADERS, Endpoint
from roofcal.loadgen.server.info import Dialect
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Outcome

MAX_PAGE_BYTES = 16 << 20

_CONNECT_TIMEOUT_S = 10.0
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "https_proxy", "http_proxy", "all_proxy")
_BROKEN = (OSError, HTTPException, ValueError)


class Session:
    """Each request has a connection of its own, so none meets one that the server has closed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self._ssl = endpoint, endpoint.ssl_context()

    def get(self, route: str, timeout_s: float = 10.0) -> tuple[int, bytes]:
        """The status and body. InputError if there is none, or if it is too slow or too large."""
        body = bytearray()
        try:
            with self._request(route, None, timeout_s) as (status, pieces):
                for piece in pieces:
                    body += piece
                    if len(body) > MAX_PAGE_BYTES:
                        raise HTTPException(f"its reply passed the limit of {MAX_PAGE_BYTES >> 20} MiB")
        except _BROKEN as error:
            raise _unreachable(self.endpoint, error) from None
        return status, bytes(body)

    def text(self, route: str, timeout_s: float = 5.0) -> str | None:
        """A page that the server may well lack."""
        try:
            status, body = self.get(route, timeout_s)
        except InputError:
            return None
        return body.decode(errors="replace") if status == 200 else None

    def document(self, route: str) -> dict[str, Any]:
        return as_object(self.text(route) or "")

    def complete(self, dialect: Dialect, body: bytes, output_tokens: int) -> Reply:
        """One streamed request, read as the load reads it. Its times count from its start."""
        reply, limit_s, start_s = Reply(output_tokens), self.endpoint.timeout_s, time.monotonic()
        try:
            with self._request(ROUTES[dialect.api], body, limit_s) as (status, pieces):
                reply.begin(status)
                for piece in pieces:
                    reply.now = time.monotonic() - start_s
                    reply.feed(piece)
                    if reply.error or reply.done:
                        break
            reply.end()
        except TimeoutError:
            reply.fail(Outcome.TIMEOUT, f"no whole reply within the --timeout of {limit_s:g} s")
        except _BROKEN as error:
            reply.fail(Outcome.DISCONNECT, f"the connection broke: {error}")
        return reply

    @contextmanager
    def _request(self, route: str, body: bytes | None, timeout_s: float) -> Iterator[tuple[int, Iterator[bytes]]]:
        endpoint, deadline_s = self.endpoint, time.monotonic() + timeout_s
        headers = (STREAM_HEADERS if body else {}) | endpoint.request_headers()
        with closing(self._connect(min(timeout_s, _CONNECT_TIMEOUT_S))) as connection:
            connection.sock.settimeout(timeout_s)
            connection.request("POST" if body else "GET", endpoint.target(route), body, headers)
            with connection.getresponse() as response:
                if response.status == 200 and response.getheader("content-encoding", "identity").lower() != "identity":
                    raise InputError(
                        f"{endpoint.url} compresses its replies though asked not to, which delays tokens. "
                        "Turn that off in the proxy, or go round it."
                    )
                yield response.status, _pieces(response, deadline_s)

    def _connect(self, timeout_s: float) -> HTTPConnection:
        address = self.endpoint.host, self.endpoint.port
        if self._ssl:
            connection: HTTPConnection = HTTPSConnection(*address, timeout=timeout_s, context=self._ssl)
        else:
            connection = HTTPConnection(*address, timeout=timeout_s)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise _unreachable(self.endpoint, error) from None
        return connection


def _pieces(response: HTTPResponse, deadline_s: float) -> Iterator[bytes]:
    while piece := response.read1(1 << 16):
        if time.monotonic() > deadline_s:
            raise TimeoutError("timed out")
        yield piece


def as_object(text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _unreachable(endpoint: Endpoint, error: Exception) -> InputError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return InputError(
            f"the certificate of {endpoint.url} is not trusted: {error.verify_message.rstrip('.')}. "
            "Give its CA with --ca-file, and use the name that it was issued for."
        )
    if isinstance(error, ssl.SSLError):
        said, fix = f"TLS failed ({error.reason})", "If it speaks plain HTTP, use http://."
    else:
        said = endpoint.scrub(getattr(error, "strerror", None) or str(error)).rstrip(".")
        fix = "Check the address and its scheme, and that the server is up."
    if proxy := next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None):
        fix += f" {proxy} is set, but roofcal connects directly, as a proxy would be in every latency."
    return InputError(f"cannot reach {endpoint.url}: {said}. {fix}")
