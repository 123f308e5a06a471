from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.errors import InputError
from roofcal.results.metrics.quantiles import Distribution
from roofcal.results.metrics.slo import parse_slo, samples_needed, slo_text
from roofcal.results.metrics.summary import summarize, summarize_pieces
from roofcal.results.schema.requests import STALL, Outcome, in_schedule_order, join_samples
from roofcal.results.schema.runs import RunSetup, ServerSample
from roofcal.results.store.samples import derive_run, encode_block, encode_line, read_samples, run_names
from tests.results.made_samples import made, queued

DUE_S = np.arange(200) / 10


def summary(samples, readings=(), **setup):
    return summarize_pieces(lambda: [samples], RunSetup(**setup), readings)


def codes(run):
    return {warning.code: warning.invalidates for warning in run.warnings}


def test_latencies_count_from_the_scheduled_instant_and_itl_leaves_ttft_out():
    run = summary(made([0.0], 1.0, sent_s=0.004))
    figures = run.ttft_ms.mean, run.tpot_ms.mean, run.itl_ms.max, run.e2e_ms.mean, run.send_lag_ms.mean
    assert figures == pytest.approx((1000, 10, 10, 1100, 4))


def test_four_tokens_every_40_ms_are_10_ms_a_token():
    run = summary(made([0.0], gaps_s=[0.04] * 5, chunk=4))
    assert (run.tpot_ms.p50, run.itl_ms.p50, run.chunk_gap_ms.p50) == pytest.approx((10, 10, 40))


def test_a_stall_shows_as_the_largest_gap():
    run = summary(made([0.0], gaps_s=[0.01] * 20 + [1.0]))
    assert (run.itl_ms.p50, run.itl_ms.max) == pytest.approx((10, 1000))


def test_one_token_has_no_tpot():
    run = summary(made(DUE_S, tokens=1), slo="tpot.p50=1ms")
    assert (run.tpot_ms, run.itl_ms, run.slo.met) == (None, None, True)


def test_throughput_leaves_out_the_ramp_and_the_drain():
    # Requests of 5 s over 20 s. Taken whole, the run would read 8 a second.
    run = summary(made(DUE_S, gaps_s=[0.5] * 10), usd_per_hour=3.96)
    assert (run.req_s, run.output_tok_s, run.usd_per_mtok) == pytest.approx((10, 110, 10), rel=0.01)
    assert (run.in_flight.mean, run.in_flight.littles_law, run.in_flight.max) == pytest.approx(
        (50.5, 50.5, 51), rel=0.01
    )
    assert sum(moment.output_tok_s for moment in run.timeline) * 24.95 / 60 == pytest.approx(2200, rel=1e-3)
    assert codes(run) == {}


def test_a_closed_loop_in_waves_reads_its_true_rate():
    run = summary(made(np.repeat(np.arange(4) * 0.15, 30)), concurrency=30)
    assert (run.req_s, run.in_flight.littles_law) == pytest.approx((200, 30), rel=1e-3)
    assert codes(run) == {"closed_loop": False}


def test_a_run_too_short_to_settle_is_taken_whole_and_says_so():
    run = summary(made([0.0, 0.05]))
    assert (run.req_s, run.window.steady, codes(run)) == (pytest.approx(10), False, {"short_run": False})


def test_the_warm_up_is_not_measured():
    run = summary(made(DUE_S, np.where(DUE_S < 5, 0.9, 0.05)), warmup_s=5)
    assert (run.ttft_ms.max, run.requests.ok, run.prompt_tokens, run.output_tokens) == (50, 200, 15_000, 1650)


def test_a_query_lasts_until_its_slowest_request_ends():
    run = summary(made([0, 0, 1, 1], np.array([0.1, 0.9, 0.2, 0.3])), concurrency=2, lockstep=True)
    assert (run.query_ms.mean, run.query_ms.max) == pytest.approx((700, 1000))


def test_goodput_counts_requests_within_every_limit():
    samples = made(DUE_S, np.tile([0.05, 0.3], 100))
    run = summarize(samples, rate=10, concurrency=None, slo=parse_slo("ttft.p50=200ms,ttft.p90=200ms,itl.max=11ms"))
    assert run.goodput_req_s == pytest.approx(5, rel=0.02)
    assert [bound.met for bound in run.slo.bounds] == [True, False, True]
    assert summary(samples, slo="itl.p99=9ms").goodput_req_s == 0


def test_a_failed_request_misses_the_objective():
    assert summary(made(DUE_S, error=np.arange(200) < 2), slo="ttft.p99=1s").slo.met
    assert not summary(made(DUE_S, error=np.arange(200) < 3), slo="ttft.p99=1s").slo.met


def test_a_percentile_is_claimed_only_with_enough_requests():
    # MLPerf's early stopping, worked out from its binomial rule.
    assert [samples_needed(p, misses) for p in (99, 95) for misses in (0, 1, 5)] == [459, 662, 1307, 90, 130, 259]
    few, enough = (summary(made(np.arange(count) / 10), slo="ttft=1s") for count in (458, 459))
    assert (few.slo.proven, codes(few), enough.slo.proven) == (False, {"too_few_requests": False}, True)


def test_objectives_as_people_write_them():
    slo = parse_slo("TTFT.p99.9<=0.5s, tpot=30ms,e2e.median=2 s,")
    assert slo_text(slo) == "ttft.p99.9=500ms,tpot.p99=30ms,e2e.p50=2000ms"


@pytest.mark.parametrize(
    "text", ["", "ttft.p99=500", "speed=1s", "ttft.p100=1s", "ttft.p0=1s", "ttft=-1s", "itl=1s,itl=2s"]
)
def test_bad_objectives(text):
    with pytest.raises(InputError, match="--slo"):
        parse_slo(text)


def test_every_request_failing_at_once_is_a_report():
    nothing = {"first_s": np.nan, "last_s": np.nan, "first_chunk_tokens": 0}
    samples = made(np.zeros(5), tokens=1, error=Outcome.HTTP, status=503, **nothing)
    run = summary(replace(samples, messages={"http_503": "full"}), usd_per_hour=1, slo="ttft=1s")
    assert (run.ttft_ms, run.output_tok_s, run.usd_per_mtok, run.slo.met) == (None, None, None, False)
    assert codes(run) == {"failed_requests": True}
    assert "5 of 5 requests failed (5 http_503). The first http_503: full." in run.warnings[0].message


def stalled(late_s, cpu_s, count=1):
    return replace(made(DUE_S), stalls=np.array([(3, late_s, cpu_s)] * count, STALL), cpu_s=1.0)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (made(DUE_S, error=np.arange(200) < 1), {"failed_requests": False}),
        (made(DUE_S, error=np.arange(200) < 3), {"failed_requests": True}),
        (made(DUE_S, sent_s=DUE_S + 0.02 * (DUE_S < 1)), {"client_lag": True}),
        (made(DUE_S, 3.0, sent_s=DUE_S + 0.02), {}),
        (stalled(0.2, 0.001), {"host_pause": True}),
        (stalled(0.05, 0.001), {"host_pause": False}),
        (stalled(0.2, 0.19), {"client_lag": True}),
        (stalled(0.005, 0), {}),
        (stalled(0.005, 0, count=500), {"client_jitter": False}),
        (made(DUE_S, asked_output_tokens=64), {"output_length": True}),
        (made(DUE_S, asked_prompt_tokens=4000), {"prompt_length": True}),
        (made(DUE_S, asked_prompt_tokens=70), {"prompt_length": False}),
        (made(DUE_S, counted=True), {"no_usage": False}),
        (made(DUE_S, asked_output_tokens=64, counted=True), {"no_usage": True}),
        (made(DUE_S, cached_tokens=96), {"cache_hits": False}),
        (made(DUE_S, cached_tokens=32), {}),
        (made(DUE_S, queued(DUE_S, 8)), {"saturated": False}),
        (made(DUE_S, queued(DUE_S, 11)), {}),
    ],
)
def test_the_judgement(samples, expected):
    run = summary(samples)
    assert codes(run) == expected
    assert run.valid == (True not in expected.values())


def test_a_saturated_run_reads_the_capacity():
    run = summary(made(DUE_S, queued(DUE_S, 8)))
    assert (run.saturated, run.req_s) == (True, pytest.approx(8, rel=0.01))


def test_server_counters_are_differences_and_survive_a_restart():
    readings = [
        ServerSample(at_s=at_s, waiting=waiting, preemptions=count, cache_hits=10 * count, cache_queries=20 * count)
        for at_s, waiting, count in [(0, 0, 100), (5, 8, 103), (10, 2, 1), (21, 0, 2)]
    ]
    run = summary(made(DUE_S), readings)
    server = run.server
    assert (server.waiting_mean, server.waiting_max, server.preemptions, server.cache_hit_share) == (5, 8, 5, 0.5)
    assert codes(run) == {"cache_hits": False, "preemptions": False}


@given(st.lists(st.tuples(st.floats(0, 1e4, width=32), st.integers(1, 5)), min_size=1), st.floats(1, 99.9))
def test_percentiles_in_pieces_are_numpys(pairs, percentile):
    values, weights = map(np.array, zip(*pairs, strict=True))
    series = Distribution([percentile])
    for step in (series.add, series.refine):
        for piece in zip(np.array_split(values, 3), np.array_split(weights, 3), strict=True):
            step(*piece)
    assert series.percentile(percentile) == pytest.approx(np.percentile(np.repeat(values, weights), percentile))


@pytest.fixture
def stored(tmp_path):
    """A run whose second half ended first."""
    blocks = [made(DUE_S[100:], gaps_s=[0.02], index=np.arange(100, 200)), made(DUE_S[:100])]
    (tmp_path / "run-00.samples").write_bytes(b"".join(map(encode_block, blocks)))
    (tmp_path / "run-00.setup.jsonl").write_bytes(encode_line(RunSetup(name="run-00", scheduled=200)) * 2)
    return in_schedule_order(join_samples(blocks))


def test_stored_samples_give_the_same_summary_in_any_pieces(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("roofcal.results.store.samples._PIECE_BYTES", 1)
    run, whole = derive_run(tmp_path, "run-00"), summary(stored)
    assert (run.itl_ms, run.ttft_ms, run.timeline, run.valid) == (whole.itl_ms, whole.ttft_ms, whole.timeline, True)
    assert read_samples(tmp_path, "run-00").gap_s.tolist() == pytest.approx([0.01] * 1000 + [0.02] * 100)


def test_a_killed_run_keeps_its_whole_blocks(stored, tmp_path):
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    (run,) = [derive_run(tmp_path, name) for name in run_names(tmp_path)]
    assert (run.requests.ok, run.requests.scheduled, codes(run)) == (100, 200, {"stopped_early": True})


def test_damaged_samples_are_named(stored, tmp_path):
    (tmp_path / "run-00.samples").write_bytes(b"\x04\0\0\0junk")
    with pytest.raises(InputError, match=r"run-00\.samples is damaged"):
        derive_run(tmp_path, "run-00")


def test_a_window_that_falls_between_two_requests_gives_way_to_the_whole_run():
    run = summarize(made([0.0, 1.85]), rate=1, concurrency=None)
    assert (run.window.steady, run.output_tok_s, run.req_s) == (False, pytest.approx(11), pytest.approx(1))
