"""Find out which request fields a server accepts and honours, with a few requests of four tokens."""

import time
from typing import Any

from msgspec.structs import replace

from roofcal.loadgen.client.reply import Reply, body_message
from roofcal.loadgen.endpoint import Dialect, Endpoint
from roofcal.loadgen.server.discovery import discover
from roofcal.loadgen.server.http import Session, as_object, failure_text
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.workload.bodies import HIGHEST_ID, Bodies
from roofcal.results.errors import InputError, RoofcalError, did_you_mean
from roofcal.results.schema.requests import Outcome

_OUTPUT_TOKENS = 4
_SHORT, _LONG = 8, 136  # words in the two prompts that show how text is counted
_SHORT_ANSWER, _LONG_REPLY_TOKENS = "Answer in one word, then stop. What is two plus two?", 48
_TRIES = 3
_BACKOFF_S = (1, 2, 4, 8, 16, 32)  # after a 429: a minute in all, which is the usual window
_LONGEST_PAUSE_S = 60
_FIELDS = {"usage": "stream_options", "continuous_usage": "continuous_usage_stats", "token_ids": "token ids"}


def probe(
    endpoint: Endpoint, model_hint: str | None = None, *, own_prompts: bool = False, history: bool = False
) -> ServerInfo:
    """Run the handshake. `model_hint` picks among several served models.

    With `history`, prompts will take in replies, so they must be text.
    Raises InputError for a dead address, a wrong key or a wrong name.
    """
    session = Session(endpoint)
    listing, versioned = _choose_model(session, model_hint)
    server = ServerInfo(dialect=Dialect(model=listing["id"], api=endpoint.api or "completions", versioned=versioned))
    discover(session, server, listing)
    engine, wanted = server.known_engine, ["usage", "continuous_usage", "ignore_eos"]
    if not (own_prompts or history):
        wanted.append("token_ids")
    elif own_prompts and engine and engine.cache_salt:
        wanted.append("cache_salt")  # the user's prompts repeat from run to run, and must not hit the prefix cache
    reply = _negotiate(session, server, wanted)
    reply = _force_output_length(session, server, reply)
    if engine and engine.metrics.after_first_request:
        discover(session, server, listing)
    server.reports_usage = reply.usage is not None
    server.counts_each_chunk = len(reply.counts) == len(reply.times) > 1
    times, tokens = reply.chunks()
    server.idle_ttft_s, server.idle_tpot_s = times[0], (times[-1] - times[0]) / max(sum(tokens[1:]), 1)
    if not own_prompts:
        _measure_prompts(session, server, reply)
    if history and server.dialect.api == "chat":
        _measure_turn(session, server)
    server.requests_sent = session.completions
    return server


def pause_before_load_s(server: ServerInfo, rate: float | None) -> float:
    """Return how long to wait, so that the handshake's requests and the load's together do not exceed `rate`.

    A gateway may limit the rate. An engine that is reached directly, as its metrics show, does not.
    """
    if server.metrics_route or not rate:
        return 0.0
    return min(server.requests_sent / rate, _LONGEST_PAUSE_S)


def _choose_model(session: Session, hint: str | None) -> tuple[dict[str, Any], bool]:
    """Find the model's entry in the server's list, and whether the API's routes start with /v1."""
    status, body = session.get("/v1/models")
    versioned = True
    if status == 404 and session.endpoint.prefix:  # the path may be the API's whole root, as /v1beta/openai is
        other = session.get("/models")
        if other[0] != 404:
            (status, body), versioned = other, False
    listed = listed_models(body) if status == 200 else {}
    entry = _pick(session.endpoint, status, body, listed, hint)
    # A LoRA adapter has the limits of the model that it adapts.
    parent = listed.get(str(entry.get("parent")), {})
    return entry | {key: value for key, value in parent.items() if key == "root" or entry.get(key) is None}, versioned


def listed_models(body: str | bytes) -> dict[str, dict[str, Any]]:
    data = as_object(body).get("data")
    entries = [entry for entry in data if isinstance(entry, dict)] if isinstance(data, list) else []
    return {entry["id"]: entry for entry in entries if isinstance(entry.get("id"), str) and entry["id"].isprintable()}


def _pick(
    endpoint: Endpoint, status: int, body: bytes, listed: dict[str, dict[str, Any]], hint: str | None
) -> dict[str, Any]:
    if name := endpoint.served_model:  # a gateway may allow a model, and not the list of them
        if listed and name not in listed:
            raise InputError(f"{endpoint.url} does not serve {name!r}. {endpoint.scrub(did_you_mean(name, listed))}")
        return listed.get(name, {"id": name})
    _require_access(endpoint, status)
    if not listed:
        if status >= 500:
            said = endpoint.scrub(body_message(body)).rstrip(".")
            raise InputError(f"{endpoint.url} is not ready (HTTP {status}: {said}). Wait until it has loaded.")
        if as_object(body).get("data") == []:
            raise InputError(f"{endpoint.url} lists no model yet. Wait until its workers have loaded.")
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
    """Send one short request. A transient error is retried, so that it is not taken for a refusal."""
    for _ in range(_TRIES):
        bodies = Bodies(session.endpoint, dialect)
        highest = b"%d," % HIGHEST_ID if dialect.token_ids else b" word"
        body = bodies.synthetic(bodies.content.segment(0, symbols - 1) + highest, _OUTPUT_TOKENS)
        reply = _complete_with_backoff(session, dialect, body, _OUTPUT_TOKENS)
        if not reply.error and not reply.chunks()[0]:
            reply.fail(Outcome.NO_TOKENS, "the reply held no token")
        _require_access(session.endpoint, reply.status)
        if reply.error in (Outcome.TIMEOUT, Outcome.TOO_LARGE):
            raise _unusable(session.endpoint, reply)
        if not reply.error or _refused(reply):
            break
    return reply


def _complete_with_backoff(session: Session, dialect: Dialect, body: bytes, output_tokens: int) -> Reply:
    """Send a request, and retry with backoff while the server answers 429."""
    for pause_s in (0, *_BACKOFF_S):
        time.sleep(pause_s)
        if (reply := session.complete(dialect, body, output_tokens)).status != 429:
            return reply
    raise _unusable(session.endpoint, reply)


def _refused(reply: Reply) -> bool:
    return 400 <= reply.status < 500 and reply.status not in (408, 429)


def _negotiate(session: Session, server: ServerInfo, wanted: list[str]) -> Reply:
    """Find the optional fields that the server accepts. If it refuses them together, add them one at a time."""
    reply = _ask(session, everything := _with(server.dialect, wanted))
    if not reply.error:
        server.dialect = everything
        return reply
    best = _minimal_request(session, server)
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


def _minimal_request(session: Session, server: ServerInfo) -> Reply:
    """Send a request with no optional field, on whichever route this server has."""
    first = reply = _ask(session, server.dialect)
    if (_refused(reply) or reply.status == 501) and session.endpoint.api is None:
        server.dialect = replace(server.dialect, api="chat")
        reply = _ask(session, server.dialect)
    if reply.status == 404 and server.dialect.versioned and session.endpoint.prefix:  # a root that lists no models
        server.dialect = replace(server.dialect, api=session.endpoint.api or "completions", versioned=False)
        return _minimal_request(session, server)
    if _refused(reply) and "max_completion_tokens" in reply.message:
        server.dialect = replace(server.dialect, length_field="max_completion_tokens")
        reply = _ask(session, server.dialect)
    if reply.error:
        raise _unusable(session.endpoint, reply if first.status in (404, 405) else first)
    return reply


def _unusable(endpoint: Endpoint, reply: Reply) -> RoofcalError:
    said = failure_text(endpoint, reply)
    if not _refused(reply):
        return RoofcalError(f"no request to {endpoint.url} succeeded ({said}). See the server's log.")
    suspect = "--extra-body" if endpoint.extra_body else "the URL, --api and --served-model"
    return InputError(f"{endpoint.url} refuses even a minimal request ({said}). Check {suspect}.")


def _force_output_length(session: Session, server: ServerInfo, reply: Reply) -> Reply:
    """Fall back to min_tokens if ignore_eos does not hold. It is the second choice, as it adds sampling work."""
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
    """Measure how many tokens a word makes, and how many the server adds to a prompt."""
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
        server.dialect = replace(server.dialect, tokens_per_symbol=slope, added_tokens=short - slope * _SHORT)


def _measure_turn(session: Session, server: ServerInfo) -> None:
    """Measure how many tokens the chat template adds for each later turn."""
    dialect = server.dialect
    bodies = Bodies(session.endpoint, dialect)
    first, reply, second = (bodies.content.segment(key, _SHORT) for key in range(3))
    body = bodies.of_transcript(bodies.continued(bodies.opening(first), reply.decode(), second), _OUTPUT_TOKENS)
    if (usage := _complete_with_backoff(session, dialect, body, _OUTPUT_TOKENS).usage) and usage.prompt_tokens:
        added = usage.prompt_tokens - dialect.added_tokens - 3 * _SHORT * dialect.tokens_per_symbol
        server.dialect = replace(dialect, turn_added_tokens=max(added, 0.0))


def check_long_replies(endpoint: Endpoint, server: ServerInfo) -> None:
    """Test ignore_eos on a prompt that invites a one-word answer, and update `server`.

    Some front ends, such as Triton's, accept the field and drop it, which a reply of four tokens seldom shows.
    """
    session = Session(endpoint)
    for dialect in (server.dialect, replace(server.dialect, min_tokens=True)):
        body = Bodies(endpoint, dialect, 0).own(_SHORT_ANSWER, _LONG_REPLY_TOKENS)
        reply = _complete_with_backoff(session, dialect, body, _LONG_REPLY_TOKENS)
        if reply.error or reply.usage is None:  # which shows nothing either way
            return
        server.honours_length = sum(reply.chunks()[1]) >= _LONG_REPLY_TOKENS
        if server.honours_length:
            server.dialect = dialect
            return


def hidden_prompt_limit(endpoint: Endpoint, server: ServerInfo, tokens: int) -> int | None:
    """Find, to within 1%, the longest prompt that the server accepts, if it refuses one of `tokens`.

    Its limit may be lower than it reports: without chunked prefill, TensorRT-LLM takes only what fits one step.
    """
    engine = server.known_engine
    if server.context_tokens and (server.chunked_prefill or (engine and engine.tells_prompt_limit)):
        return None
    tokens = min(tokens, int(0.98 * server.context_tokens)) if server.context_tokens else tokens
    session, accepted, refused, trial = Session(endpoint), 0, tokens + 1, tokens
    while refused - accepted > max(1, accepted // 100):
        bodies = Bodies(endpoint, server.dialect)
        body = bodies.synthetic(bodies.content.segment(0, bodies.symbols(trial)), 1)
        reply = _complete_with_backoff(session, server.dialect, body, 1)
        if _refused(reply) or reply.error == Outcome.STREAM_ERROR:
            refused = trial
        else:
            accepted = trial
        trial = (accepted + refused) // 2
    server.requests_sent += session.completions
    return accepted if 0 < accepted < tokens else None
