"""Replies recorded from real servers, read again."""

import json
import re

import pytest

from roofcal.loadgen.client.reply import Reply
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.server.handshake import probe
from roofcal.loadgen.server.metrics import parse_reading
from roofcal.results.schema.requests import Outcome
from tests.fake_server import fake_server


@pytest.fixture
def captures(shared):
    """By name: the status and the body."""
    found = {}
    for path in (shared / "data" / "captures").glob("*.txt"):
        head, _, body = path.read_bytes().partition(b"\n\n")
        found[path.stem] = int(re.search(rb"^HTTP (\d+)", head, re.MULTILINE)[1]), body
    return found


def replay(status, body, step=None):
    """Each event arrives at the time that is its place in the stream."""
    reply = Reply(10_000)
    reply.begin(status)
    for reply.now, piece in enumerate(re.split(rb"(?<=\n\n)", body)):
        for start in range(0, len(piece), step or len(piece) or 1):
            reply.feed(piece[start : start + (step or len(piece))])
    reply.end()
    return reply


def test_every_recorded_stream_has_the_tokens_that_its_server_counted(captures):
    streams = {name: body for name, (_, body) in captures.items() if body.startswith(b"data: ")}
    assert len(streams) > 40
    for name, body in streams.items():
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
        counts = [event["usage"]["completion_tokens"] for event in events if event.get("usage")]
        whole, split = replay(200, body), replay(200, body, step=7)
        assert whole.error == split.error == (Outcome.STREAM_ERROR if "error" in events[0] else Outcome.OK), name
        assert whole.chunks() == split.chunks(), name
        if counts:
            assert sum(whole.chunks()[1]) == counts[-1], name


@pytest.mark.parametrize(
    ("name", "chunks"),
    [
        ("vllm035paced-stream-interval", [(0, 1), (1, 5), (2, 5), (3, 1)]),
        ("vllm035paced-chat-continuous", [(1, 1), (2, 1), (3, 1), (4, 1)]),
        ("vllm016cpu-ignore-eos", [(k, 1) for k in range(6)]),
        ("vllm016cpu-multibyte", [(k, 1) for k in range(8)]),
        ("llamacpp-multibyte", [(0, 4), (1, 4)]),
        ("llamacpp-chat-usage", [(1, 1), (2, 1), (3, 1), (4, 1)]),
        ("llamacpp-completions-usage", [(0, 1), (1, 1), (2, 1), (3, 1)]),
        ("transformers-chat-usage", [(1, 1), (2, 1), (3, 1), (4, 1)]),
    ],
)
def test_tokens_fall_on_the_right_events(captures, name, chunks):
    assert list(zip(*replay(*captures[name]).chunks(), strict=True)) == chunks


def test_recorded_errors_give_their_words_and_not_their_json(captures):
    errors = {name: replay(*capture) for name, capture in captures.items() if capture[0] >= 400}
    assert len(errors) > 20
    for name, reply in errors.items():
        assert reply.error == Outcome.HTTP, name
        assert reply.message, name
        assert not reply.message.startswith("{"), name
    assert errors["vllm035paced-err-bad-key"].message == "Unauthorized"
    assert "out of vocabulary" in replay(*captures["vllm035paced-err-token-out-of-vocab"]).message


@pytest.mark.parametrize(("server", "cached"), [("vllm035paced", 288), ("vllm016cpu", 288), ("llamacpp", 299)])
def test_cached_tokens_are_read(captures, server, cached):
    assert replay(*captures[f"{server}-token-ids-repeat-cached"]).cached_tokens == cached


def test_metrics_are_read(captures):
    vllm = parse_reading(captures["vllm035paced-metrics"][1].decode())
    assert (vllm.running, vllm.waiting, vllm.cache_hits, vllm.cache_queries, vllm.preemptions) == (0, 0, 432, 889, 0)
    llama = parse_reading(captures["llamacpp-metrics"][1].decode())
    assert (llama.running, llama.waiting, llama.kv_usage) == (0, 0, None)


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("vllm035paced", {"engine": "vllm", "version": "0.35.0", "kv_tokens": 426_480, "context_tokens": 8192}),
        ("vllm016cpu", {"engine": "vllm", "kv_tokens": 728 * 32, "prefix_caching": True, "speculative": False}),
        ("llamacpp", {"engine": "llamacpp", "version": "b1-3c585b3", "max_batch": 4, "context_tokens": 2048}),
        ("transformers", {"engine": None, "version": None, "metrics_route": None, "served_model": "./smol"}),
    ],
)
def test_each_server_is_recognised_by_its_recorded_pages(captures, name, facts):
    routes = {"models": "/v1/models", "version": "/version", "metrics": "/metrics", "props": "/props"}
    recorded = {route: captures.get(f"{name}-{page}", (404, b"")) for page, route in routes.items()}
    with fake_server(
        pages={route: body.decode() for route, (status, body) in recorded.items() if status == 200}
    ) as fake:
        server = probe(make_endpoint(fake.url))
    assert {fact: getattr(server, fact) for fact in facts} == facts
