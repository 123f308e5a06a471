"""Untimed requests before a run: warm a fixed prefix, and learn how the server counts the user's text."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from msgspec import structs

from roofcal.loadgen.client.job import Job
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.server.http import Session, failure_text
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.workload.bodies import Bodies, FollowUp, Requests, as_fields
from roofcal.loadgen.workload.own_prompts import OwnPrompts
from roofcal.results.errors import RoofcalError

_MOST_AT_ONCE = 64
_COUNTED_PROMPTS = 16


def warm_prefix(job: Job, replicas: int) -> None:
    """Send the schedule's fixed prefix once for each replica, together, so that a balancer gives one to each."""
    body = Requests(job.endpoint, job.dialect, job.schedule, job.content_seed).prefix_alone()
    with ThreadPoolExecutor(min(replicas, _MOST_AT_ONCE)) as threads:
        replies = list(threads.map(lambda _: Session(job.endpoint).complete(job.dialect, body, 1), range(replicas)))
    if all(reply.error for reply in replies):
        said, is_chat = failure_text(job.endpoint, replies[0]), job.dialect.api == "chat"
        fix = "If its template has no system role, use --api completions" if is_chat else "See its log"
        raise RoofcalError(f"the server did not take the prefix of --prefix-tokens ({said}). {fix}.")


def salted(server: ServerInfo) -> ServerInfo:
    """Turn on `cache_salt` where the engine has it, so that prompts that repeat from run to run get no cache hits."""
    salts = bool(server.known_engine and server.known_engine.cache_salt)
    return structs.replace(server, dialect=structs.replace(server.dialect, cache_salt=salts))


def counted_by_server(own: OwnPrompts, endpoint: Endpoint, server: ServerInfo) -> OwnPrompts:
    """Fit the server's token counts to the bytes of a few prompts, and of a word alone, which shows the template."""
    dialect = salted(server).dialect
    session, bodies = Session(endpoint), Bodies(endpoint, dialect)

    def count(fields: dict[str, object]) -> int:
        shortest = {name: 1 for name in ("max_completion_tokens", "min_tokens") if name in fields}
        usage = session.complete(dialect, bodies.own(fields | shortest, 1), 1).usage
        return (usage and usage.prompt_tokens) or 0

    whole = [place for place, prompt in enumerate(own.prompts) if not isinstance(prompt, FollowUp)]
    picked = np.random.default_rng(0).permutation(whole)[:_COUNTED_PROMPTS].tolist()
    template = max(count({"prompt": "Hi"}) - 1, 0)
    counts = {place: tokens for place in picked if (tokens := count(as_fields(own.prompts[place])))}
    if not (size := int(own.rows.prompt_tokens[list(counts)].sum())):
        return own
    tokens_per_byte = max(sum(counts.values()) - template * len(counts), 1) / size
    return replace(own, tokens_per_byte=tokens_per_byte, template_tokens=template)
