"""The client over real sockets. Times are asserted only from below, where a slow host cannot break them."""

import asyncio
import re
import resource
import socket
import ssl
import sys
import time
from dataclasses import replace
from math import inf
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from roofcal.loadgen.client import poller, pool, wire
from roofcal.loadgen.client.connection import Connection
from roofcal.loadgen.client.reply import Exchange
from roofcal.loadgen.client.sender import Client
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.run.runner import run_schedule
from roofcal.loadgen.server.handshake import probe
from roofcal.loadgen.workload.schedules import closed_loop, open_loop
from roofcal.results.errors import InputError
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.requests import Outcome, Prefixes
from tests.fake_server import DONE, event, fake_server, text, usage

GOOD = (text("a"), text("b", "length"), usage(2), DONE)


def run(fake, schedule=None, flags=None, **options):
    server = probe(make_endpoint(fake.url, **{k: v for k, v in (flags or {}).items() if k != "timeout_s"}))
    return run_schedule(make_endpoint(fake.url, **(flags or {})), server, schedule or steady(3), **options)


def steady(requests, rate=200, prompt=16, output=2):
    return open_loop(rate, prompt, output, requests=requests, burstiness=inf)


def prompts(fake):
    return [request.prompt for request in sorted(fake.scheduled, key=lambda request: request.index)]


def common(one, other):
    return next((k for k, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))


def test_a_request_is_never_early_and_its_chunks_are_timed():
    with fake_server(lambda request: request.complete(0.03, 0.01)) as fake:
        samples = run(fake, steady(6, output=3))
    rows = samples.requests
    assert rows["scheduled_s"] == pytest.approx(np.arange(6) * 0.005)
    assert (rows["sent_s"] >= rows["scheduled_s"]).all()
    assert (rows["first_s"] - rows["sent_s"] >= 0.029).all()
    assert (rows["last_s"] - rows["sent_s"] >= 0.049).all()
    assert rows[["error", "prompt_tokens", "output_tokens", "gaps"]].tolist() == [(0, 16, 3, 2)] * 6
    assert [times[-1] for times, _ in samples.streams()] == pytest.approx(rows["last_s"], abs=1e-6)


def test_nothing_caps_the_open_streams():
    everyone = asyncio.Barrier(150)

    async def answer(request):
        await everyone.wait()
        await request.complete()

    with fake_server(answer) as fake:
        assert not run(fake, steady(150, rate=2000), {"timeout_s": 30}).requests["error"].any()
    assert fake.peak == 150


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_closed_loop_keeps_its_clients_and_no_more(lockstep):
    with fake_server(lambda request: request.complete(0.03 * (request.index % 3))) as fake:
        rows = run(fake, replace(closed_loop(3, 8, 1, requests=9), lockstep=lockstep)).requests
    assert (len(rows), rows["error"].any()) == (9, False)
    assert max(((rows["scheduled_s"] <= due) & (due < rows["ended_s"])).sum() for due in rows["scheduled_s"]) == 3
    assert (rows["scheduled_s"][3] == rows["ended_s"][:3].max()) == lockstep


def test_a_closed_loop_goes_on_for_its_duration():
    with fake_server(lambda request: request.complete(0.01)) as fake:
        rows = run(fake, closed_loop(2, 8, 1, duration_s=0.2)).requests
    assert rows["scheduled_s"].max() < 0.2 <= rows["ended_s"].max()


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_prompts_have_their_length_and_no_two_open_alike_even_across_runs(api):
    with fake_server() as fake:
        counted = [run(fake, steady(20, 2000, prompt=50), {"api": api}).requests["prompt_tokens"] for _ in range(2)]
    assert set(np.concatenate(counted)) == {50}
    assert len({tuple(prompt[:8]) for prompt in prompts(fake)}) == 40
    if api == "completions":
        assert all(1000 <= token <= 9999 for prompt in prompts(fake) for token in prompt)


def test_a_content_seed_repeats_the_prompts():
    with fake_server() as fake:
        for _ in range(2):
            run(fake, steady(2), content_seed=7)
    first, again, second, _ = prompts(fake)
    assert first == again != second


def test_a_shared_prefix_is_the_share_asked_for():
    with fake_server() as fake:
        run(fake, replace(steady(3, prompt=200), shared_prefix=0.25))
    one, two, three = prompts(fake)
    assert (common(one, two), common(two, three), len(one)) == (50, 50, 200)


def test_blocks_with_one_number_have_one_text():
    blocks = Prefixes(np.array([0, 1, 2, 0, 1, 3, 4]), np.array([0, 3, 6, 7]), 16)
    with fake_server() as fake:
        run(fake, replace(steady(3, prompt=40), prefixes=blocks))
    one, two, three = prompts(fake)
    assert (common(one, two), common(one, three), len(two), len(three)) == (32, 0, 40, 40)


async def refuse(request):
    request.respond(503, {"error": {"message": "queue is full"}})


async def hang_up(request):
    request.writer.close()


async def break_off(request):
    request.begin()
    await request.send(text("a"))
    request.writer.close()


async def babble(request):
    request.writer.write(b"SSH-2.0-nonsense\r\n\r\n")


async def endless_line(request):
    request.begin()
    await request.send(b"data: ")
    while True:
        await request.send(b"x" * 2**18)


async def endless_headers(request):
    request.writer.write(b"HTTP/1.1 200 OK\r\n")
    while True:
        request.writer.write(b"x-more: " + b"y" * 2**14 + b"\r\n")
        await request.writer.drain()


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (refuse, "http_503"),
        (hang_up, "disconnect"),
        (break_off, "disconnect"),
        (babble, "malformed"),
        (endless_line, "too_large"),
        (endless_headers, "too_large"),
        (lambda request: request.stream(DONE), "no_tokens"),
        (lambda request: request.stream(text("a")), "truncated"),
        (lambda request: request.stream(event({"error": {"message": "lost"}}), DONE), "stream_error"),
    ],
)
def test_a_failure_is_counted_once_never_retried_and_spoils_no_other(answer, kind):
    with fake_server(lambda request: answer(request) if request.index == 1 else request.complete()) as fake:
        summary = summarize(run(fake, closed_loop(1, 8, 2, requests=4)), rate=None, concurrency=1)
    assert sorted(request.index for request in fake.scheduled) == [0, 1, 2, 3]
    assert [(error.kind, error.count) for error in summary.errors] == [(kind, 1)]
    assert (summary.requests.ok, summary.measured_requests, summary.valid) == (3, 3, False)
    assert summary.errors[0].message


def test_a_silent_server_times_out_and_a_deadline_cuts_short():
    async def answer(request):
        request.begin()
        await request.send(text("a"))
        await asyncio.sleep(60)

    with fake_server(answer) as fake:
        assert set(run(fake, flags={"timeout_s": 0.1}).requests["error"]) == {Outcome.TIMEOUT}
        assert set(run(fake, deadline_s=0.1).requests["error"]) == {Outcome.CUT_SHORT}


def test_a_server_that_goes_away_fails_to_connect():
    async def answer(request):
        fake.stop_listening()
        request.writer.close()

    with fake_server(answer) as fake:
        assert run(fake, closed_loop(1, 8, 2, requests=8), {"timeout_s": 5}).requests["error"][-1] == Outcome.CONNECT


async def until_close(request):
    request.writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(GOOD))
    request.writer.close()


async def with_length(request):
    request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    request.respond(200, b"".join(GOOD).decode())


async def announced_close(request):
    request.begin("connection: close\r\n")
    await request.send(*GOOD, b"")
    await asyncio.sleep(60)


async def never_ended(request):
    request.begin()
    await request.send(*GOOD)
    await asyncio.sleep(60)


@pytest.mark.parametrize("answer", [until_close, with_length, announced_close, never_ended])
def test_every_way_to_frame_a_reply_succeeds(answer):
    with fake_server(answer) as fake:
        rows = run(fake, steady(3, rate=50), {"timeout_s": 20}).requests
    assert rows[["error", "output_tokens"]].tolist() == [(0, 2)] * 3


class Surroundings:
    """A connection's pool and wire, with no socket."""

    is_writing = False
    write = put = finish = close = lambda *_: None


def test_a_response_split_at_any_byte_reads_the_same():
    body = [b": ping\n\n", *GOOD, b""]
    pieces = [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", *(b"%x\r\n%s\r\n" % (len(p), p) for p in body)]
    for place, piece in enumerate(pieces):
        for cut in range(len(piece)):
            client, exchange = Connection(Surroundings(), Surroundings(), None), Exchange(0, 0, 1, 2)
            client.send(exchange, b"")
            for data in filter(None, [*pieces[:place], piece[:cut], piece[cut:], *pieces[place + 1 :]]):
                client.received(data, 0.0)
            assert (exchange.error, list(exchange.chunks()[1]), client.exchange) == (0, [1, 1], None)


def test_connections_are_reused_but_not_once_they_have_idled(monkeypatch):
    with fake_server() as fake:
        run(fake, closed_loop(1, 8, 1, requests=20))
    assert len({request.connection for request in fake.scheduled}) <= 3
    monkeypatch.setattr(pool, "MAX_IDLE_S", 0.02)
    with fake_server() as fake:
        assert not run(fake, steady(2, rate=2)).requests["error"].any()
    assert len({request.connection for request in fake.scheduled}) == 2


def test_a_connection_that_the_server_closed_while_idle_is_not_used():
    async def answer(request):
        await request.complete()
        request.writer.close()

    with fake_server(answer) as fake:
        assert not run(fake, steady(3, rate=4)).requests["error"].any()


def test_tls_with_a_private_ca_a_prefix_headers_and_body_fields(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    flags = {"ca_file": tmp_path / "ca.pem", "headers": ["X-Team: a"], "extra_body": {"temperature": 0}}
    with fake_server(tls=context, prefix="/llm") as fake:
        assert not run(fake, flags=flags).requests["error"].any()
        with pytest.raises(InputError, match=r"not trusted.*--ca-file"):
            run(fake)
    sent = fake.scheduled[0]
    assert (sent.path, sent.headers["x-team"], sent.body["temperature"]) == ("/llm/v1/completions", "a", 0)
    assert sent.headers["accept-encoding"] == "identity"


def test_a_blocked_loop_is_found_and_its_delay_is_in_the_latency(monkeypatch):
    finish = Client.finish

    def blocking(client, exchange):
        time.sleep(0.2 * (exchange.index == 0))
        finish(client, exchange)

    monkeypatch.setattr(Client, "finish", blocking)
    with fake_server() as fake:
        summary = summarize(run(fake, steady(60, rate=100)), rate=100, concurrency=None)
    assert summary.client.longest_pause_ms > 150
    assert summary.ttft_ms.max > summary.send_lag_ms.max > 150
    assert {"host_pause", "client_lag"} <= {warning.code for warning in summary.warnings if warning.invalidates}


@pytest.mark.parametrize("make", [poller.new_poller, poller.PortablePoller])
def test_each_poller_sends_nothing_early_and_writes_a_prompt_larger_than_the_socket_takes(make, monkeypatch):
    monkeypatch.setattr("roofcal.loadgen.run.shard.new_poller", make)
    with fake_server() as fake:
        rows = run(fake, steady(20, rate=900)).requests
        large = run(fake, steady(1, prompt=1_000_000)).requests
    assert (rows["error"].any(), (rows["sent_s"] >= rows["scheduled_s"]).all()) == (False, True)
    assert large[["error", "prompt_tokens"]].tolist() == [(0, 1_000_000)]


def test_a_client_that_is_behind_reads_on_before_it_opens_more_connections(monkeypatch):
    read, opened = Client._read, []

    def counting(client, ready):
        before = len(client._pool._connecting)
        read(client, [(-1, 0)] * 100)
        opened.append(len(client._pool._connecting) - before)
        client.stopping = True

    monkeypatch.setattr(Client, "_read", counting)
    monkeypatch.setattr(pool.Pool, "fill", lambda *_: None)
    with fake_server() as fake:
        run(fake, replace(steady(200), arrival_s=np.full(200, -1.0)))
    assert opened == [0]


def test_the_last_descriptors_are_left_for_the_record(monkeypatch):
    monkeypatch.setattr(wire, "resource", SimpleNamespace(RLIMIT_NOFILE=0, getrlimit=lambda _: (16, 16)))
    with fake_server() as fake:
        samples = run(fake)
    assert "ran out of file descriptors" in samples.messages["connect"]


def test_the_next_address_is_tried_when_one_refuses(monkeypatch):
    with fake_server() as fake, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        look_up = pool._look_up
        monkeypatch.setattr(pool, "_look_up", lambda to: [(socket.AF_INET, refusing.getsockname()), *look_up(to)])
        assert not run(fake).requests["error"].any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_table_is_grown_before_a_run_and_not_during_it():
    with fake_server() as fake:
        run(fake, steady(1, rate=50))
    slots = int(re.search(r"FDSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert slots >= min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 10_000)
