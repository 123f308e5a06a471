"""Arrival times from the kernel, and the gathering of reads that they allow."""

import asyncio
import ssl
import sys
import time
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from roofcal.loadgen.client import clock, sender, wire
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.run.runner import run_schedule
from roofcal.loadgen.server.handshake import probe
from roofcal.loadgen.workload.schedules import closed_loop, open_loop
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.requests import StreamCounts
from tests.fake_server import DONE, fake_server, text, usage

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP reads")


@pytest.fixture
def host(monkeypatch):
    """A host whose two clocks the test sets."""
    host = SimpleNamespace(now=100.0, lead_s=1.8e9, counts=StreamCounts())
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: host.now, time=lambda: host.now + host.lead_s))
    host.clock = clock.ArrivalClock(host.counts)

    def stamp(at_s):
        return [(1, clock.SO_TIMESTAMPNS, clock.TIMESPEC.pack(*divmod(round((at_s + host.lead_s) * 1e9), 10**9)))]

    host.stamp = stamp
    return host


def test_a_read_has_the_time_of_its_arrival_or_else_of_the_read(host):
    assert host.clock.arrival_s(host.stamp(99.998), 99.99) == pytest.approx(99.998, abs=1e-6)
    assert host.counts.clock == "kernel"
    assert (host.clock.arrival_s([], 99.99), host.counts.clock) == (100, "mixed")


@pytest.mark.parametrize("step_s", [-3600, -0.003, 0.001, 3600])
def test_a_step_of_the_wall_clock_moves_no_time_beyond_its_read(host, step_s):
    before = host.stamp(99.998)
    host.lead_s += step_s
    host.clock.check()
    assert [host.clock.arrival_s(stamp, 99.99) for stamp in (before, host.stamp(99.999))] == [100, 100]
    host.now = 101.0
    host.clock.check()
    assert host.clock.arrival_s(host.stamp(100.998), 100) == pytest.approx(100.998, abs=1e-6)
    assert (host.counts.clock_steps, host.counts.unstamped_reads) == (1, 2)


@pytest.mark.parametrize("step_s", [-1, 1])
def test_a_step_in_the_middle_of_a_batch_of_reads_is_not_believed(host, step_s):
    host.lead_s += step_s
    assert host.clock.arrival_s(host.stamp(99.998), 99.99) == 100


@pytest.mark.parametrize(
    ("gaps_s", "reads_per_s", "stamped", "gather_s"),
    [
        pytest.param([0.05], 25_000, True, 0.003, id="at-most-3-ms"),
        pytest.param([0.05, 0.004], 25_000, True, 0.001, id="a-quarter-of-the-fastest-gap"),
        pytest.param([0.05], 25_000, False, 0.0004, id="no-timestamps"),
        pytest.param([0.05], 500, True, 0, id="nearly-idle"),
        pytest.param([0.0], 25_000, True, 0, id="bursts"),
        pytest.param([], 25_000, True, 0, id="no-gap-known"),
    ],
)
def test_how_long_reads_gather(gaps_s, reads_per_s, stamped, gather_s):
    streams = [[], [1.0], *(np.arange(20) * gap_s for gap_s in gaps_s)]
    assert clock.gathering_s(streams, reads_per_s, stamped) == pytest.approx(gather_s)


def run(fake, schedule, **flags):
    endpoint = make_endpoint(fake.url, **flags)
    return run_schedule(endpoint, probe(endpoint), schedule)


@linux
@pytest.mark.parametrize("tls", [False, True])
def test_a_token_that_is_read_late_keeps_its_time(tls, tmp_path, monkeypatch):
    authority, context, written_s = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    read, starts_s = sender.Client._read, []

    async def answer(request):
        await asyncio.sleep(0.05)  # the kernel takes a moment to turn its timestamps on
        written_s.append(time.monotonic())
        await request.stream(text("a"), text("b", "length"), usage(2), DONE)
        written_s.append(time.monotonic())

    def late(client, ready):
        if written_s and not starts_s:
            starts_s.append(client.start_s)
            time.sleep(0.1)
        if starts_s:
            read(client, ready)

    monkeypatch.setattr(sender.Client, "_read", late)
    with fake_server(answer, tls=context if tls else None) as fake:
        samples = run(fake, open_loop(1000, 8, 2, requests=1), ca_file=tmp_path / "ca.pem" if tls else None)
    assert written_s[0] <= starts_s[0] + samples.requests["first_s"][0] <= written_s[1]
    client = summarize(samples, rate=1, concurrency=None).client
    assert (client.clock, client.shared_chunks, client.longest_pause_ms > 90) == ("kernel", 1, True)


def test_without_timestamps_the_process_clock_is_used_and_named(monkeypatch):
    monkeypatch.setattr(wire, "ask_for_timestamps", lambda sock: None)
    with fake_server(lambda request: request.complete(0.02)) as fake:
        summary = summarize(run(fake, open_loop(100, 8, 1, requests=3)), rate=100, concurrency=None)
    assert (summary.client.clock, summary.ttft_ms.mean > 19) == ("process", True)


@pytest.mark.parametrize("closed", [False, True])
def test_reads_gather_unless_a_request_waits_for_them(closed, monkeypatch):
    rested = []  # once the run had begun
    monkeypatch.setattr(sender, "gathering_s", lambda *_: 0.002)
    monkeypatch.setattr(sender, "sleep", lambda rest_s: rested.append(bool(fake.scheduled)) or time.sleep(rest_s))
    schedule = closed_loop(2, 8, 3, requests=8) if closed else open_loop(100, 8, 3, requests=8, burstiness=inf)
    with fake_server(lambda request: request.complete(0.01, 0.01)) as fake:
        assert not run(fake, schedule).requests["error"].any()
    assert any(rested) != closed
