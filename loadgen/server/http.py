"""Requests off the timed path, through httpx. Like the load, they use no proxy and follow no redirect."""

import json
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx

from roofcal.loadgen.client.reply import Reply
from roofcal.loadgen.endpoint import STREAM_HEADERS, Dialect, Endpoint
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Outcome, error_kind

MAX_PAGE_BYTES = 16 << 20

_CONNECT_TIMEOUT_S = 10.0
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "https_proxy", "http_proxy", "all_proxy")
_PLAIN = ("", "identity")


class Session:
    """An HTTP client for one endpoint. Each request opens a new connection, so none finds a stale one."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.completions = endpoint, 0
        # A bare transport, as a Client would keep cookies and log each URL with its query, which may hold a key.
        self._transport = httpx.HTTPTransport(
            verify=endpoint.ssl_context() or False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def get(self, route: str, timeout_s: float = 10.0) -> tuple[int, bytes]:
        """Fetch a page's status and body. Raises InputError if there is no reply, or it is too slow or large."""
        body = bytearray()
        try:
            with self._request(route, None, timeout_s) as (status, pieces):
                for piece in pieces:
                    body += piece
                    if len(body) > MAX_PAGE_BYTES:
                        raise httpx.ReadError(f"its reply passed the limit of {MAX_PAGE_BYTES >> 20} MiB")
        except httpx.TransportError as error:
            raise _unreachable(self.endpoint, error) from None
        return status, bytes(body)

    def text(self, route: str, timeout_s: float = 5.0) -> str | None:
        """Fetch an optional page, or return None where the server lacks it."""
        try:
            status, body = self.get(route, timeout_s)
        except InputError:
            return None
        return body.decode(errors="replace") if status == 200 else None

    def document(self, route: str) -> dict[str, Any]:
        return as_object(self.text(route) or "")

    def complete(self, dialect: Dialect, body: bytes, output_tokens: int) -> Reply:
        """Send one streamed request and read it as the load does. Its times count from its start."""
        self.completions += 1
        reply, limit_s, start_s = Reply(output_tokens), self.endpoint.timeout_s, time.monotonic()
        try:
            with self._request(dialect.route(), body, limit_s) as (status, pieces):
                reply.begin(status)
                for piece in pieces:
                    reply.now = time.monotonic() - start_s
                    reply.feed(piece)
                    if reply.error or reply.done:
                        break
            reply.end()
        except httpx.TimeoutException:
            reply.fail(Outcome.TIMEOUT, f"no whole reply within the --timeout of {limit_s:g} s")
        except httpx.TransportError as error:
            reply.fail(Outcome.DISCONNECT, f"the connection broke: {error}")
        return reply

    @contextmanager
    def _request(self, route: str, body: bytes | None, timeout_s: float) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yield the status and the body's pieces. `timeout_s` bounds the whole exchange, not each read."""
        endpoint, deadline_s = self.endpoint, time.monotonic() + timeout_s
        method, url = "POST" if body else "GET", endpoint.origin + endpoint.target(route)
        headers = (STREAM_HEADERS if body else {}) | endpoint.request_headers()
        limits = {"timeout": httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)).as_dict()}
        try:
            request = httpx.Request(method, url, headers=headers, content=body, extensions=limits)
            response = self._transport.handle_request(request)
        except (httpx.InvalidURL, httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _unreachable(endpoint, error) from None
        with closing(response):
            if response.status_code == 200 and response.headers.get("content-encoding", "").lower() not in _PLAIN:
                raise InputError(
                    f"{endpoint.url} compresses its replies though asked not to, which delays tokens. "
                    "Turn compression off in the proxy, or bypass the proxy."
                )
            yield response.status_code, _until(deadline_s, response.iter_raw())


def _until(deadline_s: float, pieces: Iterator[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        if time.monotonic() > deadline_s:
            raise httpx.ReadTimeout("timed out")
        yield piece


def failure_text(endpoint: Endpoint, reply: Reply) -> str:
    """Describe a failed reply for a message, as `http_400: what the server said`."""
    return f"{error_kind(reply.error, reply.status)}: {endpoint.scrub(reply.message).rstrip('.')}"


def as_object(text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _unreachable(endpoint: Endpoint, error: BaseException) -> InputError:
    while error.__context__ and not isinstance(error, OSError):  # httpx wraps the socket's own error
        error = error.__context__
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
