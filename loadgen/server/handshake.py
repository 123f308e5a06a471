"""Finds out, once, how to ask a server. A few requests of four tokens show what it accepts and what it honours."""

import secrets
from typing import Any

from msgspec.structs import replace

from roofcal.calibration.specs.engines import ENGINES
from roofcal.loadgen.client.reply import Reply, body_message
from roofcal.loadgen.server.discovery import discover
from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.http import Session, as_object
from roofcal.loadgen.server.info import Dialect, ServerInfo
from roofcal.loadgen.workload.bodies import HIGHEST_ID, Bodies
from roofcal.results.errors import InputError, RoofcalError, did_you_mean
from roofcal.results.schema.requests import Outcome, error_kind

_OUTPUT_TOKENS = 4
_SHORT, _LONG = 8, 136  # words in the two prompts that show how text is counted
_TRIES = 3
_FIELDS = {"usage": "stream_options", "continuous_usage": "continuous_usage_stats", "token_ids": "token ids"}


def probe(endpoint: Endpoint, model_hint: str | None = None, *, own_prompts: bool = False) -> ServerInfo:
    """`model_hint` picks among several served models. InputError for a dead address, a wrong key or a wrong name."""
    session = Session(endpoint)
    listing = _choose_model(session, model_hint)
    server = ServerInfo(dialect=Dialect(model=listing["id"], api=endpoint.api or "completions"))
    discover(session, server, listing)
    wanted = ["usage", "continuous_usage", "ignore_eos"]
    if not own_prompts:
        wanted.append("token_ids")
    elif server.engine in ENGINES and ENGINES[server.engine].cache_salt:
        wanted.append("cache_salt")  # the user's prompts repeat from run to run, and must not find each other
    reply = _negotiate(session, server, wanted)
    reply = _secure_length(session, server, reply)
    server.reports_usage = reply.usage is not None
    server.counts_each_chunk = len(reply.counts) == len(reply.times) > 1
    times, tokens = reply.chunks()
    server.idle_ttft_s, server.idle_tpot_s = times[0], (times[-1] - times[0]) / max(sum(tokens[1:]), 1)
    if not own_prompts:
        _measure_prompts(session, server, reply)
    return server


def _choose_model(session: Session, hint: str | None) -> dict[str, Any]:
    endpoint = session.endpoint
    status, body = session.get("/v1/models")
    if not endpoint.served_model:  # a gateway may allow a model, and not the list of them
        _require_access(endpoint, status)
    data = as_object(body).get("data") if status == 200 else None
    entries = [entry for entry in data if isinstance(entry, dict)] if isinstance(data, list) else []
    listed = {entry["id"]: entry for entry in entries if isinstance(entry.get("id"), str) and entry["id"].isprintable()}
    if name := endpoint.served_model:
        if listed and name not in listed:
            raise InputError(f"{endpoint.url} does not serve {name!r}. {endpoint.scrub(did_you_mean(name, listed))}")
        return listed.get(name, {"id": name})
    if not listed:
        if status >= 500:
            said = endpoint.scrub(body_message(body)).rstrip(".")
            raise InputError(f"{endpoint.url} is not ready (HTTP {status}: {said}). Wait until it has loaded.")
        raise InputError(
            f"{endpoint.url}/v1/models lists no model (HTTP {status}). Check the URL, or name one with --served-model."
        )
    for same in (str, lambda name: name.lower().rpartition("/")[2]):
        matches = [name for name in listed if len(listed) == 1 or (hint and same(name) == same(hint))]
        if len(matches) == 1:
            return listed[matches[0]]
    names = endpoint.scrub(", ".join(listed))
    raise InputError(f"{endpoint.url} serves several models ({names}). Pick one with --served-model.")


def _require_access(endpoint: Endpoint, status: int) -> None:
    if status in (401, 403):
        cause = "refused the key" if "authorization" in endpoint.headers else "wants an API key"
        raise InputError(f"{endpoint.url} {cause} (HTTP {status}). Put the right key in {endpoint.key_env}.")
    if 300 <= status < 400:
        raise InputError(f"{endpoint.url} redirects (HTTP {status}). Give --url the address that it redirects to.")


def _ask(session: Session, dialect: Dialect, symbols: int = _SHORT) -> Reply:
    """A fault that may pass is not taken for a refusal until it has come several times."""
    for _ in range(_TRIES):
        bodies = Bodies(session.endpoint, dialect, secrets.randbits(64))
        highest = b"%d," % HIGHEST_ID if dialect.token_ids else b" word"
        body = bodies.synthetic(bodies.content.segment(0, symbols - 1) + highest, _OUTPUT_TOKENS)
        reply = session.complete(dialect, body, _OUTPUT_TOKENS)
        if not reply.error and not reply.chunks()[0]:
            reply.fail(Outcome.NO_TOKENS, "the reply held no token")
        _require_access(session.endpoint, reply.status)
        if reply.error in (Outcome.TIMEOUT, Outcome.TOO_LARGE):
            raise _unusable(session.endpoint, reply)
        if not reply.error or _refused(reply):
            break
    return reply


def _refused(reply: Reply) -> bool:
    return 400 <= reply.status < 500 and reply.status not in (408, 429)


def _negotiate(session: Session, server: ServerInfo, wanted: list[str]) -> Reply:
    """Most servers take every field. For the rest, start from none and add them one at a time."""
    reply = _ask(session, everything := _with(server.dialect, wanted))
    if not reply.error:
        server.dialect = everything
        return reply
    best = _plainest(session, server)
    for name in wanted:
        richer = _with(server.dialect, [name])
        if richer == server.dialect or (name == "continuous_usage" and not richer.usage):
            continue
        reply = _ask(session, richer)
        if reply.error:
            server.rejected.append(_FIELDS.get(name, name))
        else:
            server.dialect, best = richer, reply
    return best


def _with(dialect: Dialect, names: list[str]) -> Dialect:
    return replace(dialect, **{name: True for name in names if name != "token_ids" or dialect.api == "completions"})


def _plainest(session: Session, server: ServerInfo) -> Reply:
    """The request that every server should take, on whichever route this one has."""
    first = reply = _ask(session, server.dialect)
    if (_refused(reply) or reply.status == 501) and session.endpoint.api is None:
        server.dialect = replace(server.dialect, api="chat")
        reply = _ask(session, server.dialect)
    if _refused(reply) and "max_completion_tokens" in reply.message:
        server.dialect = replace(server.dialect, length_field="max_completion_tokens")
        reply = _ask(session, server.dialect)
    if reply.error:
        raise _unusable(session.endpoint, reply if first.status in (404, 405) else first)
    return reply


def _unusable(endpoint: Endpoint, reply: Reply) -> RoofcalError:
    said = f"{error_kind(reply.error, reply.status)}: {endpoint.scrub(reply.message).rstrip('.')}"
    if not _refused(reply):
        return RoofcalError(f"no request to {endpoint.url} succeeded ({said}). See the server's log.")
    suspect = "--extra-body" if endpoint.extra_body else "the URL, --api and --served-model"
    return InputError(f"{endpoint.url} refuses the plainest request ({said}). Check {suspect}.")


def _secure_length(session: Session, server: ServerInfo, reply: Reply) -> Reply:
    """min_tokens is the second choice, as it adds to the server's sampling work."""
    tokens = sum(reply.chunks()[1])
    if not server.dialect.ignore_eos or (reply.usage and tokens < _OUTPUT_TOKENS):
        other = _ask(session, firmer := replace(server.dialect, min_tokens=True))
        if other.error:
            server.rejected.append("min_tokens")
        else:
            server.dialect, reply, tokens = firmer, other, sum(other.chunks()[1])
    server.honours_length = tokens == _OUTPUT_TOKENS or reply.usage is None
    return reply


def _measure_prompts(session: Session, server: ServerInfo, reply: Reply) -> None:
    """Two lengths give the tokens that a word makes, and those that the server adds."""
    short = reply.usage and reply.usage.prompt_tokens
    if not short:
        return
    if server.dialect.token_ids:
        if 0 < short - _SHORT <= 2:
            server.dialect = replace(server.dialect, added_tokens=short - _SHORT)
        return
    usage = _ask(session, server.dialect, _LONG).usage
    slope = (((usage and usage.prompt_tokens) or 0) - short) / (_LONG - _SHORT)
    if 0.2 < slope < 10:
        server.dialect = replace(server.dialect, tokens_a_symbol=slope, added_tokens=short - slope * _SHORT)
