"""Where requests go, with which credentials, and in which form."""

import base64
import os
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import read_text
from roofcal.results.store.redact import REDACTED, redact_text, redact_url

Api = Literal["completions", "chat"]

DEFAULT_TIMEOUT_S = 600.0
ROUTES = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
STREAM_HEADERS = {"content-type": "application/json", "accept": "text/event-stream"}

_MESSAGE_CHARS = 300
_HEADER = re.compile(r"\s*([!#$%&'*+.^_`|~0-9A-Za-z-]+)\s*[:=]\s*([\t -~]*?)\s*")
_OWN_HEADERS = ("content-length", "transfer-encoding", "accept-encoding", "connection", "expect", "upgrade")
_OWN_FIELDS = ("model", "prompt", "messages", "stream", "max_tokens", "max_completion_tokens")
_ROUTE_END = re.compile(r"(/v1(/models)?|(/v1)?(/chat)?/completions)?/*$")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A server's address and credentials, from `make_endpoint`. Fields that may hold a secret stay out of its repr."""

    tls: bool
    host: str
    port: int
    prefix: str = ""  # the path before /v1
    query: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    ca_pem: str | None = field(default=None, repr=False)  # the text, as a remote worker lacks the file
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    served_model: str | None = None
    api: Api | None = None
    key_env: str = "ROOFCAL_API_KEY"
    timeout_s: float = DEFAULT_TIMEOUT_S

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    @property
    def url(self) -> str:
        """The base URL without credentials or query, which is safe to show and to store."""
        return self.origin + self.prefix

    def target(self, route: str) -> str:
        return self.prefix + route + (self.query and ("&" if "?" in route else "?") + self.query)

    def request_headers(self) -> dict[str, str]:
        """Return the headers of every request. They refuse compression, which makes proxies buffer a stream."""
        return {"host": self.authority, "user-agent": "roofcal", "accept-encoding": "identity", **self.headers}

    def ssl_context(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cadata=self.ca_pem) if self.tls else None

    def scrub(self, text: str) -> str:
        """Shorten a server's message to one line, without our keys, which servers may echo."""
        for secret in self.secrets:
            whole_word = rf"(?<![\w.]){re.escape(secret)}(?!\w)"
            text = re.sub(whole_word, REDACTED, text) if len(secret) < 8 else text.replace(secret, REDACTED)
        line = " ".join(redact_text(text[: 20 * _MESSAGE_CHARS]).split()).encode(errors="replace").decode()
        return line if len(line) <= _MESSAGE_CHARS else line[: _MESSAGE_CHARS - 3] + "..."


class Dialect(Struct, frozen=True, kw_only=True):
    """The form of a server's requests: the optional fields that it accepts, and how it counts a prompt's tokens."""

    model: str
    api: Api = "completions"
    versioned: bool = True  # its routes start with /v1, after the path in --url
    length_field: str = "max_tokens"
    token_ids: bool = False
    usage: bool = False
    continuous_usage: bool = False
    ignore_eos: bool = False
    min_tokens: bool = False
    cache_salt: bool = False
    added_tokens: float = 0.0  # by a template, or at the start of a sequence
    tokens_per_symbol: float = 1.0  # a symbol is a token id or a word of a synthetic prompt
    turn_added_tokens: float = 0.0  # by a chat template, around a reply and the message after it

    def route(self, path: str | None = None) -> str:
        """Return the route of a completion, or of another path of the API, on this server."""
        path = path or ROUTES[self.api]
        return path if self.versioned else path.removeprefix("/v1")


def make_endpoint(
    url: str,
    *,
    served_model: str | None = None,
    api: str | None = None,
    api_key_env: str = "ROOFCAL_API_KEY",
    headers: Iterable[str] = (),
    ca_file: Path | None = None,
    extra_body: Mapping[str, Any] | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Endpoint:
    """Build an endpoint from the flags of the same names. The key is read from the environment."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise ValueError
    except ValueError:
        raise InputError(f"--url {redact_url(url)!r} is not an HTTP address. Write it as http://host:8000.") from None
    given = _parse_headers(headers)
    if key := _read_key(api_key_env):
        given.setdefault("authorization", f"Bearer {key}")
    password = unquote(parts.password or parts.username or "")
    if password:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        given.setdefault("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    path = parts.path.rstrip("/")
    named = "chat" if path.endswith("/chat/completions") else "completions" if path.endswith("/completions") else None
    return Endpoint(
        tls=parts.scheme == "https",
        host=host,
        port=port or (443 if parts.scheme == "https" else 80),
        prefix=quote(_ROUTE_END.sub("", path, count=1), safe="/%:@+,=~"),
        query=quote(parts.query, safe="/%:@+,=~&"),
        headers=given,
        secrets=_secrets([key, password, *given.values(), *(value for _, value in parse_qsl(parts.query))]),
        ca_pem=_read_ca(ca_file) if ca_file else None,
        extra_body=_check_body(extra_body or {}),
        served_model=served_model,
        api=_parse_api(api or named),
        key_env=api_key_env,
        timeout_s=timeout_s,
    )


def _parse_api(api: str | None) -> Api | None:
    if api is not None and api.lower() not in ROUTES:
        raise InputError(f"--api cannot be {api!r}. Give completions or chat.")
    return cast(Api, api.lower()) if api else None


def _read_key(name: str) -> str:
    # The name is not echoed unless it looks like one, as people paste the key itself here.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and name not in os.environ:
        raise InputError("--api-key-env names no variable. Export the key, and give the name of its variable.")
    key = os.environ.get(name, "").strip()
    if not key and name != Endpoint.key_env:
        raise InputError(f"the variable {name} is not set. Export the key in it, or drop --api-key-env.")
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError(f"the key in {name} holds a character that no header can carry. Set it again.")
    return key


def _parse_headers(lines: Iterable[str]) -> dict[str, str]:
    headers = {}
    for number, line in enumerate(lines, 1):
        match = _HEADER.fullmatch(line)
        if not match:
            raise InputError(f"--header number {number} is not a header. Write 'Name: value', in ASCII, on one line.")
        if match[1].lower() in _OWN_HEADERS:
            raise InputError(f"--header cannot set {match[1]}, which the timing depends on. Leave it out.")
        headers[match[1].lower()] = match[2]
    return headers


def _secrets(values: list[str]) -> tuple[str, ...]:
    """List the strings to redact, longest first: each value, with and without a scheme such as Bearer."""
    found = {part for value in values for part in (value, value.rpartition(" ")[2]) if len(part) > 2}
    return tuple(sorted(found, key=len, reverse=True))


def _read_ca(path: Path) -> str:
    pem = "\n".join(re.findall(r"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----", read_text(path)))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(f"{path} holds no certificate. Give --ca-file the CA's certificate in PEM form.") from None
    return pem


def _check_body(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if taken := [name for name in _OWN_FIELDS if name in fields]:
        raise InputError(f"--extra-body cannot set {taken[0]}, which each request sets itself. Leave it out.")
    if fields.get("n", 1) != 1:
        raise InputError("--extra-body cannot set n, as several replies in one stream have no one TPOT. Leave it out.")
    return fields
