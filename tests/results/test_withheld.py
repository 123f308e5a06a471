"""A figure that the samples cannot support is withheld, with the cause."""

from dataclasses import replace

import numpy as np
import pytest

from roofcal.results.metrics.summary import summarize_pieces
from roofcal.results.schema.requests import STALL, Outcome, StreamCounts, join_samples
from roofcal.results.schema.runs import RunSetup
from tests.results.made_samples import made

DUE_S = np.arange(200) / 10


def summary(*parts, counts=None, **setup):
    samples = replace(join_samples(list(parts)), cpu_s=1.0, counts=counts or StreamCounts())
    return summarize_pieces(lambda: [samples], RunSetup(**setup))


def codes(run):
    return {warning.code: warning.invalidates for warning in run.warnings if warning.code != "too_few_requests"}


def silent(due_s, ended_s, error=Outcome.CUT_SHORT):
    nothing = {"first_s": np.nan, "last_s": np.nan, "first_chunk_tokens": 0, "output_tokens": 0}
    return made(np.array(due_s), tokens=1, error=error, ended_s=ended_s, asked_output_tokens=11, **nothing)


def test_requests_that_a_frozen_server_never_answered_have_waited_at_least_that_long():
    waiting_s = np.arange(650, 1150) / 50
    run = summary(made(np.arange(650) / 50), silent(waiting_s, 23.0), slo="ttft.p99=500ms", stopped="overload")
    (bound,) = run.slo.bounds
    # The 474 sent before 22.48 s, and perhaps the next, have waited over 500 ms. The 12th longest wait is 9.78 s.
    assert (bound.met, bound.misses) == (False, pytest.approx(475, abs=1))
    assert bound.value_ms == run.ttft_ms.p99 == pytest.approx(9770, abs=15)
    assert (run.valid, run.measured_requests, codes(run)["stopped_answering"]) == (False, 650, True)
    assert not run.saturated
    assert "stopped answering 13.1 s into the run" in run.warnings[0].message


def test_streams_that_freeze_halfway_miss_tpot_and_itl():
    frozen = made(np.full(8, 20.0), tokens=3, error=Outcome.CUT_SHORT, ended_s=30.05, asked_output_tokens=11)
    run = summary(made(DUE_S), frozen, slo="tpot.p99=50ms,itl.max=1s", stopped="deadline")
    assert [(b.met, b.value_ms) for b in run.slo.bounds] == [(False, pytest.approx(1000)), (False, pytest.approx(9980))]
    assert not run.valid


def test_young_requests_of_a_stopped_run_change_no_latency():
    run = summary(made(DUE_S), silent([19.99], 20.0), slo="ttft.p99=500ms", stopped="deadline")
    assert (run.ttft_ms.mean, run.slo.met, run.valid) == (pytest.approx(50), True, True)


def test_a_timeout_counts_once_and_at_its_wait():
    run = summary(made(DUE_S), silent([1.0], 6.0, Outcome.TIMEOUT), slo="ttft.p99=500ms")
    assert (run.ttft_ms.max, run.slo.bounds[0].samples, run.slo.bounds[0].misses) == (5000, 201, 1)
    assert codes(run) == {"unanswered_requests": False, "failed_requests": False}


LOOP_S = np.arange(400) * 0.15  # one client, back to back
STALLED = made(LOOP_S + 8 * (LOOP_S > 30.1), np.where(np.arange(400) == 200, 8.05, 0.05))


def test_a_stall_that_a_closed_loop_hides_from_its_percentiles_makes_the_run_invalid():
    run = summary(STALLED, concurrency=1, slo="ttft.p99=500ms")
    assert (run.slo.met, run.slo.bounds[0].value_ms, codes(run)["stopped_answering"]) == (False, None, True)


def test_a_stall_that_an_open_loop_measured_is_only_named():
    due_s = np.arange(600) / 10
    run = summary(made(due_s, 0.05 + np.where((due_s > 30) & (due_s < 33), 33 - due_s, 0)))
    assert codes(run) == {"stopped_answering": False}


def test_a_closed_loop_with_a_stuck_client_is_invalid():
    run = summary(made(LOOP_S), silent([0.0], 60.0, Outcome.TIMEOUT), concurrency=2)
    assert (codes(run)["failed_requests"], codes(run)["unanswered_requests"]) == (False, True)


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(made(np.arange(20) * 30.0), id="idle-between-requests"),
        pytest.param(made(np.arange(20) * 9.0, 8.0), id="always-slow"),
        pytest.param(replace(STALLED, stalls=np.array([(38, 8, 0)], STALL)), id="the-client-paused"),
        pytest.param(
            join_samples([made(LOOP_S), made([60.0], 8.0, prompt_tokens=30_000, asked_prompt_tokens=30_000)]),
            id="one-long-prefill",
        ),
    ],
)
def test_a_silence_with_another_cause_is_no_stall(samples):
    assert "stopped_answering" not in codes(summary(samples, concurrency=1))


HELD, STEP = 2e-5, 0.02


@pytest.mark.parametrize(
    ("parts", "withheld"),
    [
        pytest.param([made(DUE_S, gaps_s=[HELD] * 63)], ["tpot", "itl"], id="whole-reply"),
        pytest.param([made(DUE_S, gaps_s=[HELD, 0.003] + [HELD] * 61)], ["tpot", "itl"], id="with-a-hiccup"),
        pytest.param([made(DUE_S, tokens=1, chunk=64)], ["tpot", "itl"], id="one-chunk"),
        pytest.param([made(DUE_S, gaps_s=[HELD] * 31 + [STEP] * 32)], ["tpot", "itl"], id="first-half"),
        pytest.param([made(DUE_S, gaps_s=([HELD] * 15 + [16 * STEP]) * 4)], ["tpot", "itl"], id="in-blocks"),
        pytest.param([made(DUE_S), made(DUE_S[::4], gaps_s=[HELD] * 10)], ["tpot", "itl"], id="one-replica"),
        pytest.param([made(DUE_S, gaps_s=[40 * STEP] + [HELD] * 39)], ["itl"], id="all-but-the-first"),
        pytest.param([made(DUE_S, gaps_s=[3 * STEP, HELD, HELD] * 20)], ["itl"], id="speculative"),
    ],
)
def test_a_buffered_stream_gives_no_figure_that_describes_the_buffer(parts, withheld):
    run = summary(*parts)
    assert (run.withheld, run.itl_ms, codes(run)["buffered_stream"]) == (withheld, None, False)
    assert run.tpot_ms is None if "tpot" in withheld else run.tpot_ms.mean == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize("gaps_s", [[0.0005] * 63, [HELD] + [STEP] * 62, [STEP] * 50 + [10 * STEP] + [HELD] * 9])
def test_a_fast_or_briefly_uneven_stream_keeps_its_figures(gaps_s):
    assert summary(made(DUE_S, gaps_s=gaps_s)).withheld == []


def test_an_slo_on_a_withheld_latency_is_not_met():
    run = summary(made(DUE_S, gaps_s=[HELD] * 63), slo="tpot.p50=30ms,ttft.p50=1s")
    assert [(bound.met, bound.value_ms) for bound in run.slo.bounds] == [(False, None), (True, 50)]
    assert (run.slo.met, run.goodput_req_s, run.valid) == (False, None, False)


def test_tokens_that_were_counted_and_not_streamed():
    unplaced = summary(made(DUE_S, chunk=5), counts=StreamCounts(unstreamed_tokens=200 * 44))
    assert (unplaced.tpot_ms, codes(unplaced)) == (None, {"unstreamed_tokens": False})
    assert "80% were not streamed" in unplaced.warnings[0].message
    samples = made(DUE_S, first_chunk_tokens=45, output_tokens=55, asked_output_tokens=55)
    reasoning = summary(samples, counts=StreamCounts(hidden_reasoning_tokens=200 * 44))
    assert (reasoning.tpot_ms.mean, codes(reasoning)) == (pytest.approx(10), {"unstreamed_tokens": False})


@pytest.mark.parametrize(
    ("unstamped", "second_gap_s", "concurrency", "lagged"),
    [(0, STEP, None, False), (1000, STEP, None, True), (0, 0.0, None, True), (0, STEP, 2, True)],
    ids=["every-chunk-stamped", "no-timestamps", "shared-reads", "closed-loop"],
)
def test_a_client_that_reads_late_says_so_unless_that_cost_nothing(unstamped, second_gap_s, concurrency, lagged):
    samples = replace(made(DUE_S, gaps_s=[STEP, second_gap_s] + [STEP] * 8), stalls=np.array([(3, 0.2, 0.19)], STALL))
    run = summary(samples, counts=StreamCounts(reads=1000, unstamped_reads=unstamped), concurrency=concurrency)
    assert ("client_lag" in codes(run), run.client.shared_chunks) == (lagged, 0 if second_gap_s else 200)


def test_samples_of_an_earlier_release_give_the_summary_that_it_stored():
    samples = replace(join_samples([made(DUE_S, gaps_s=[HELD] * 10), silent([20.0], 30.0)]), cpu_s=1.0, counts=None)
    run = summarize_pieces(lambda: [samples], RunSetup())
    assert (run.tpot_ms.mean, run.ttft_ms.max) == pytest.approx((0.02, 50))
