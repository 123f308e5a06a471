"""Figures by turn and by stage, and the steady window of sessions, from samples with known times."""

import numpy as np
import pytest

from roofcal.results.metrics.summary import summarize_pieces
from roofcal.results.schema.requests import REQUEST, Samples
from roofcal.results.schema.runs import Ramp, RunSetup


def samples(due_s, ttft_s, turn=0):
    """Requests of 100 prompt tokens, whose two output tokens come 10 ms apart."""
    rows = np.zeros(len(due_s), REQUEST)
    rows["index"], rows["turn"], rows["cached_tokens"] = np.arange(len(rows)), turn, -1
    rows["scheduled_s"] = rows["sent_s"] = due_s
    rows["first_s"] = rows["scheduled_s"] + ttft_s
    rows["last_s"] = rows["ended_s"] = rows["first_s"] + 0.01
    rows["prompt_tokens"] = rows["asked_prompt_tokens"] = 100
    rows["output_tokens"] = rows["asked_output_tokens"] = 2
    rows["first_chunk_tokens"] = rows["gaps"] = 1
    return Samples(rows, np.full(len(rows), 0.01, np.float32), np.ones(len(rows), np.uint16))


def test_throughput_is_taken_while_sessions_of_every_age_are_open():
    turn = np.tile(np.arange(4), 600)
    made = samples(np.repeat(np.arange(600) / 10, 4) + 5 * turn, 0.02 * (1 + turn), turn)
    run = summarize_pieces(lambda: [made], RunSetup(rate=10, mean_turns=4))
    assert (run.window.start_s, run.window.end_s) == pytest.approx((15, 59.9), abs=0.1)
    assert (run.req_s, run.input_tok_s, run.offered_req_s, run.sessions) == pytest.approx((40, 4000, 40, 600), rel=0.01)
    assert [one.ttft_ms.p50 for one in run.turns] == pytest.approx([20, 40, 60, 80], rel=1e-4)
    assert (run.cached_share, run.turns[0].cached_share, run.stages) == (None, None, [])


def test_late_turns_are_grouped_in_ranges():
    made = samples(np.arange(25.0), 0.1, np.arange(25))
    turns = summarize_pieces(lambda: [made], RunSetup(rate=1, mean_turns=25)).turns
    assert [(one.turn, one.last_turn, one.ok) for one in turns[9:]] == [(10, 10, 1), (11, 20, 10), (21, 25, 5)]


def test_a_ramp_shows_the_stage_at_which_the_slo_breaks():
    due_s = np.sqrt(np.arange(2500) + 0.5)  # 2t requests a second, for 50 s
    made = samples(due_s, np.where(due_s < 30, 0.01, 0.2))
    setup = RunSetup(rate=50, ramp=Ramp(0, 100, 0, 50), slo="ttft.p99=100ms")
    stages = summarize_pieces(lambda: [made], setup).stages
    assert [(one.rate, one.requests, one.slo_share) for one in stages] == [
        (10, 100, 1),
        (30, 300, 1),
        (50, 500, 1),
        (70, 700, 0),
        (90, 900, 0),
    ]
    assert [one.output_tok_s for one in stages] == pytest.approx([20, 60, 100, 140, 180], rel=0.03)
