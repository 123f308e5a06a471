"""The search and the stop rules, against servers that are only arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from roofcal.loadgen.run.max_rate import find_max_rate
from roofcal.loadgen.run.stopping import LostCause, Runaway, Silence
from roofcal.results.metrics.slo import parse_slo
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Outcome, StreamCounts
from tests.results.made_samples import made, queued

SLO = parse_slo("ttft.p99=200ms")


def search(capacity, requests=None, lagging=np.inf, **options):
    tried = []

    def trial(rate, count):
        tried.append((rate, count))
        due_s = np.arange(count or requests) / rate
        run = summarize(made(due_s, queued(due_s, capacity)), rate=rate, concurrency=None, slo=SLO)
        if rate > lagging:
            run.valid, run.warnings = False, [Notice("client_lag", "", True)]
        return run

    return find_max_rate(trial, SLO, fixed_size=bool(requests), **{"start": 1} | options), tried


@pytest.mark.parametrize("start", [1, 300])
def test_the_search_finds_the_capacity_and_proves_it(start):
    found, tried = search(37, start=start)
    assert 37 / 1.05 <= found.rate <= 37.1
    assert (found.proven, found.limited_by) == (True, "server")
    assert (found.rate, 1307) in tried


def test_too_few_requests_prove_nothing():
    found, _ = search(37, requests=100)
    assert (found.rate is not None, found.proven) == (True, False)


def test_an_objective_that_an_idle_server_misses_ends_the_search_soon():
    found, tried = search(4)
    assert found.rate is None
    assert len(tried) <= 3


def test_the_search_says_when_the_client_or_the_range_was_the_limit():
    found, _ = search(1000, lagging=20)
    assert (found.rate <= 20, found.limited_by) == (True, "client")
    found, _ = search(1000, most=12)
    assert (found.rate, found.failing_rate, found.limited_by) == (12, None, "range")


def test_a_client_that_lags_when_nearly_idle_ends_the_search_at_once():
    found, tried = search(1000, lagging=0)
    assert (found.rate, found.limited_by, tried) == (None, "client", [(1, 10), (1, 10)])


@pytest.mark.parametrize(("alive", "found"), [(False, (None, "server_died")), (True, (4, "server"))])
def test_the_search_stops_when_the_server_dies(alive, found):
    tried = []

    def trial(rate, count):
        tried.append(rate)
        samples = made(np.arange(count) / rate, error=Outcome.CONNECT * (rate > 4))
        return summarize(samples, rate=rate, concurrency=None, slo=SLO)

    result = find_max_rate(trial, SLO, start=1, is_alive=lambda: alive)
    assert ((result.rate, result.limited_by), tried == [1, 2, 4, 8]) == (found, not alive)


def test_the_search_stops_when_its_slo_cannot_be_checked():
    slo = parse_slo("tpot.p99=30ms")
    buffered = replace(made(np.arange(100) / 10, 3.0, gaps_s=[0] * 10), cpu_s=1.0)
    found = find_max_rate(lambda rate, _: summarize(buffered, rate=rate, concurrency=None, slo=slo), slo, start=10)
    assert (found.rate, found.failing_rate, found.limited_by) == (None, 10, "unmeasurable")


@pytest.mark.parametrize(
    ("rule", "ttft_s", "reads", "stop_s"),
    [
        (Silence(), [0.1], 0, 31),
        (Silence(), [9], 0, 91),
        (Silence(), [0.1], 1, None),
        (Silence(), [], 0, None),
        (Silence([summarize(made([0.0]), rate=1, concurrency=None)]), [], 0, 31),
    ],
    ids=["frozen", "slow", "streaming", "nothing-known", "expected"],
)
def test_a_silent_server_is_not_waited_for(rule, ttft_s, reads, stop_s):
    rule(0, made(np.zeros(len(ttft_s)), np.array(ttft_s)), 4)
    nothing = replace(made([]), counts=StreamCounts(reads=reads))
    assert next((at_s for at_s in range(1, 200) if rule(at_s, nothing, 4)), None) == stop_s


def watch(rule, due_s, ttft_s, error=Outcome.OK):
    """Polls four times a second, and gives the first reason to stop with its time."""
    ends_s = due_s + ttft_s
    for at_s in np.arange(0.25, due_s[-1], 0.25):
        new = (at_s - 0.25 < ends_s) & (ends_s <= at_s)
        samples = made(due_s[new], ttft_s[new], tokens=1, error=error)
        if reason := rule(at_s, samples, int(((due_s <= at_s) & (at_s < ends_s)).sum())):
            return reason, at_s
    return None, None


DUE_S = np.cumsum(np.random.default_rng(0).exponential(1 / 50, 2000))


def test_overload_is_stopped_soon():
    reason, at_s = watch(Runaway(), DUE_S, queued(DUE_S, 30))
    assert (reason, at_s < 12) == ("overload", True)


@pytest.mark.parametrize(
    "ttft_s",
    [queued(DUE_S, 52), np.full(2000, 25.0), 0.05 + np.where((DUE_S > 15) & (DUE_S < 18), 18 - DUE_S, 0)],
    ids=["near-capacity", "slow-but-steady", "one-stall"],
)
def test_a_server_that_keeps_up_is_not_stopped(ttft_s):
    assert watch(Runaway(), DUE_S, ttft_s) == (None, None)


def test_a_server_that_hangs_is_not_sent_ever_more():
    reason, at_s = watch(Runaway(), DUE_S, np.where(DUE_S < 5, 0.05, 600))
    assert (reason, 15 < at_s < 16) == ("overload", True)


def test_a_dead_server_is_left_alone():
    assert watch(Runaway(), DUE_S, np.zeros(2000), Outcome.CONNECT) == ("failures", 10)


def test_a_trial_ends_at_the_first_miss_too_many():
    due_s = np.arange(300) / 10
    ttft_s = np.where(np.isin(np.arange(300), [10, 20, 30, 200]), 0.3, 0.1)
    assert watch(LostCause(SLO, 300, 0), due_s, ttft_s) == ("objective", 20.5)
    assert watch(LostCause(SLO, 400, 0), due_s, ttft_s) == (None, None)
