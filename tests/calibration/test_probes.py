"""Probes read from streams that are written out by hand."""

import numpy as np
import pytest

from roofcal.calibration.server.probe_times import read_probe
from roofcal.results.schema.requests import REQUEST, Samples


def streams(*requests):
    """Each is (sent, prompt tokens, the time of each chunk[, the tokens in each chunk]), in milliseconds."""
    rows, gaps, gap_tokens = np.zeros(len(requests), REQUEST), [], []
    for index, (sent, prompt, times, *sizes) in enumerate(requests):
        times, tokens = np.array(times) / 1000, sizes[0] if sizes else [1] * len(times)
        fields = [
            "index",
            "sent_s",
            "first_s",
            "last_s",
            "prompt_tokens",
            "output_tokens",
            "first_chunk_tokens",
            "gaps",
        ]
        rows[fields][index] = (index, sent / 1000, times[0], times[-1], prompt, sum(tokens), tokens[0], len(times) - 1)
        gaps += np.diff(times).tolist()
        gap_tokens += tokens[1:]
    return Samples(rows, np.array(gaps, np.float32), np.array(gap_tokens, np.uint16))


def every(step, first, count):
    return [first + step * number for number in range(count)]


def test_decode_is_timed_only_once_the_last_prefill_is_over():
    stalled_by_the_second = [100, 300, 500, *every(10, 510, 30)]
    probe = read_probe("decode", "p", streams((0, 100, stalled_by_the_second), (0, 100, every(10, 500, 33))), 2)
    assert (probe.batch, probe.time_s.value) == (2, pytest.approx(0.010))
    # From 520 to 800 ms, the first stream goes from 5 to 33 tokens and the second from 3 to 31.
    assert probe.context == pytest.approx(100 + 18 - 0.5, abs=0.01)


def test_merged_chunks_are_counted_by_their_tokens():
    probe = read_probe("decode", "p", streams((0, 10, every(40, 0, 12), [1] + [4] * 11)), 1)
    assert probe.time_s.value == pytest.approx(0.010)


def test_streams_that_wait_for_a_slot_are_not_in_the_batch():
    first, second = (0, 10, every(10, 20, 30)), (0, 10, every(10, 330, 30))
    assert read_probe("decode", "p", streams(first, first, second, second), 4).batch == 2


def test_replies_that_end_before_the_last_starts_show_no_batch():
    assert read_probe("decode", "p", streams(*((0, 10, every(10, 70 * i, 30)) for i in range(10))), 10) is None


def test_a_preempted_stream_spoils_the_probe():
    paused = [*every(10, 20, 10), *every(10, 400, 30)]
    assert read_probe("decode", "p", streams((0, 10, every(10, 20, 40)), (0, 10, paused)), 2) is None


def test_a_pause_of_the_host_is_left_out_of_a_prefill():
    waits = [50, 51, 49, 300, 50]
    probe = read_probe(
        "prefill", "p", streams(*((1000 * i, 512, [1000 * i + wait]) for i, wait in enumerate(waits))), 0
    )
    assert (probe.prompt_tokens, probe.time_s.value) == (512, pytest.approx(0.050))
    assert probe.time_s.high == pytest.approx(0.050 + 3.182 * np.sqrt(2 / 3) / 2 / 1000, rel=1e-3)  # t for 3 degrees


def test_a_mixed_step_is_the_gap_in_which_the_prompt_was_served():
    decoding = [*every(10, 10, 10), *every(10, 160, 10), *every(10, 310, 10)]  # gaps of 60 ms end at 160 and 310
    probe = read_probe("mixed", "p", streams((0, 32, decoding), (93, 500, [160]), (245, 500, [310])), 1)
    assert (probe.time_s.value, probe.first_token_s) == pytest.approx((0.060, 0.066))


def test_a_failed_request_spoils_the_probe():
    samples = streams((0, 10, every(10, 0, 30)))
    samples.requests["error"] = 3
    assert read_probe("decode", "p", samples, 1) is None
