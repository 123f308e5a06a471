"""Every expected time is worked out by hand from a step of 10 ms plus 1 ms a prefilled token."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import Factors
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import find_gpu
from roofcal.calibration.specs.models import find_preset
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Schedule

FACTORS = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)


def toy_step(sequences, cached, chunks):
    return 0.010 + 0.001 * sum(new for _, new, _ in chunks)


def deployment(model="llama-3.1-8b", **settings):
    return Deployment(model=find_preset(model), gpu=find_gpu("h100"), dtype="bf16", kv_dtype="bf16", **settings)


def schedule(rows, concurrency=None):
    arrival_ms, prompts, outputs = zip(*rows, strict=True)
    return Schedule(np.array(arrival_ms) / 1000, np.array(prompts, np.int32), np.array(outputs, np.int32), concurrency)


def times_ms(rows, concurrency=None, extra=None, **settings):
    done = simulate(deployment(**settings), FACTORS, schedule(rows, concurrency), timer=toy_step, **(extra or {}))
    return [(round(row["first_s"] * 1000), round(row["last_s"] * 1000)) for row in done.samples.requests]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        pytest.param([(5, 100, 3)], {}, [(115, 135)], id="alone"),
        pytest.param([(0, 100, 1)], {}, [(110, 110)], id="one-token"),
        pytest.param([(0, 100, 3), (0, 50, 2)], {}, [(160, 180), (160, 170)], id="together"),
        pytest.param([(0, 100, 4), (115, 50, 2)], {}, [(110, 190), (180, 190)], id="a-prefill-stalls-decode"),
        pytest.param([(0, 100, 2), (0, 100, 2)], {"max_batch": 1}, [(110, 120), (230, 240)], id="batch-cap"),
        pytest.param([(0, 100, 2)], {"max_step_tokens": 40}, [(130, 140)], id="three-chunks"),
        pytest.param(
            [(0, 30, 3), (0, 30, 1)], {"max_step_tokens": 40}, [(50, 90), (80, 80)], id="chunks-fill-the-budget"
        ),
        pytest.param(
            [(0, 30, 3), (0, 30, 1)],
            {"max_step_tokens": 40, "engine": "trtllm"},
            [(40, 90), (80, 80)],
            id="trtllm-does-not-split",
        ),
        pytest.param([(0, 100, 2)], {"max_step_tokens": 40, "engine": "trtllm"}, [(110, 120)], id="oversize-prompt"),
        pytest.param(
            [(0, 10, 6), (0, 10, 6)],
            {"kv_tokens": 25, "engine": "trtllm"},
            [(20, 70), (90, 140)],
            id="trtllm-reserves-the-reply",
        ),
        pytest.param(
            [(0, 100, 4), (115, 50, 2)], {"engine": "sglang"}, [(110, 200), (180, 190)], id="sglang-does-not-mix"
        ),
        pytest.param(
            [(0, 10, 3), (15, 80, 1)],
            {"engine": "sglang", "max_step_tokens": 40},
            [(20, 140), (120, 120)],
            id="sglang-decodes-after-the-last-chunk",
        ),
        pytest.param(
            [(0, 10, 6), (0, 10, 6)],
            {"kv_tokens": 25, "engine": "sglang"},
            [(20, 70), (90, 140)],
            id="sglang-waits-until-the-reply-will-fit",
        ),
        # They would end on 11 and 19 tokens, but the first is gone by then: the peak is 11 + 11.
        pytest.param(
            [(0, 10, 2), (0, 10, 10)],
            {"kv_tokens": 25, "engine": "sglang"},
            [(30, 40), (30, 120)],
            id="sglang-counts-what-will-be-freed",
        ),
        pytest.param([(0, 100, 2), (0, 100, 2)], {"replicas": 2}, [(110, 120), (110, 120)], id="two-replicas"),
    ],
)
def test_first_and_last_token_times(rows, settings, expected):
    assert times_ms(rows, **settings) == expected


def test_the_newest_request_is_preempted_and_recomputes_only_what_was_overwritten():
    # Both hold 12 of 25 tokens at 50 ms. The first then takes 3 more: 1 that was free and 2 of the second's.
    # So at 80 ms the second recomputes those 2 and its newest token, and then decodes twice more.
    done = simulate(deployment(kv_tokens=25), FACTORS, schedule([(0, 10, 6), (0, 10, 6)]), timer=toy_step)
    assert done.preemptions == 1
    assert (done.samples.gap_s * 1000).round().tolist() == [10] * 5 + [10, 10, 43, 10, 10]


def test_a_closed_loop_client_sends_when_its_last_request_ends():
    done = simulate(deployment(), FACTORS, schedule([(0, 10, 2)] * 3, concurrency=1), timer=toy_step)
    assert done.samples.requests["scheduled_s"] == pytest.approx([0, 0.03, 0.06])


def test_cached_tokens_skip_prefill_and_delays_come_first():
    extra = {"cached_tokens": np.array([80]), "delay_s": np.array([0.007])}
    assert times_ms([(0, 100, 2)], extra=extra) == [(37, 47)]


def test_a_lone_request_takes_the_roofline_time():
    done = simulate(deployment(), FACTORS, schedule([(0, 2048, 2)]))
    table = 128256 * 4096
    flops = 2 * (8.03e9 - 2 * table) * 2048 + 2 * table + 4 * 32 * 4096 * 2048 * 1024
    moved = 2 * (8.03e9 - table) + 131072 * 2049
    assert done.samples.requests["first_s"][0] == pytest.approx(flops / (989.4e12 * 0.5), rel=1e-3)
    assert done.samples.gap_s[0] == pytest.approx(moved / (3.35e12 * 0.7), rel=1e-3)


def test_queueing_matches_the_pollaczek_khinchine_formula():
    # One request at a time, 100 ms each, at half load: an M/D/1 queue waits rho / (2 (1 - rho)) services.
    arrivals_ms = np.random.default_rng(1).exponential(200, 20_000).cumsum()
    rows = schedule([(arrival, 90, 1) for arrival in arrivals_ms])
    requests = simulate(deployment(max_batch=1), FACTORS, rows, timer=toy_step).samples.requests
    assert (requests["first_s"] - requests["scheduled_s"]).mean() == pytest.approx(0.150, rel=0.03)


def test_a_sliding_window_lets_more_requests_share_the_cache():
    rows = schedule([(0, 16_000, 50)] * 4)  # each holds only Mistral's window of 4,096
    assert simulate(deployment("mistral-7b", kv_tokens=17_000), FACTORS, rows, timer=toy_step).peak_batch == 4


def test_a_request_larger_than_the_cache_is_refused():
    with pytest.raises(InputError, match="110 tokens does not fit"):
        simulate(deployment(kv_tokens=100), FACTORS, schedule([(0, 100, 10)]))


@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=20),
    limits=st.builds(
        Limits,
        max_batch=st.integers(1, 12),
        max_step_tokens=st.integers(12, 64),
        kv_tokens=st.integers(60, 200),
        chunked_prefill=st.booleans(),
        mixed_steps=st.booleans(),
        admission=st.sampled_from(["prompt", "peak", "whole"]),
    ),
    cancelled=st.dictionaries(st.integers(0, 30), st.integers(0, 19), max_size=4),
)
def test_the_scheduler_keeps_its_limits_and_loses_no_token(lengths, limits, cancelled):
    scheduler = Scheduler(limits)
    tokens = {Request(*pair): 0 for pair in lengths}
    requests = list(tokens)
    for request in requests:
        scheduler.add(request)
    while scheduler.busy:
        sequences, cached, chunks = scheduler.plan()
        decoding = scheduler.decoding if limits.mixed_steps or not chunks else ()
        assert cached == sum(request.prompt_tokens + tokens[request] - 1 for request in decoding)
        assert 0 < scheduler.running <= limits.max_batch
        assert scheduler.held_tokens <= limits.kv_tokens
        if limits.chunked_prefill:
            assert sequences + sum(new for _, new, _ in chunks) <= limits.max_step_tokens
        for request in scheduler.sampled(scheduler.finish()):
            tokens[request] += 1
        if scheduler.steps in cancelled:
            request = requests[cancelled[scheduler.steps] % len(requests)]
            scheduler.cancel(request)
            request.output_tokens = tokens[request]
    assert all(count == request.output_tokens for request, count in tokens.items())
    assert scheduler.held_tokens == 0
    if limits.admission == "whole" or (limits.admission == "peak" and not limits.mixed_steps):
        assert not scheduler.preemptions


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_tokens": 3000}, {"engine": "trtllm"}, {"engine": "sglang", "kv_tokens": 3000}, {"model": "gpt-oss-20b"}],
    ids=str,
)
@pytest.mark.parametrize("concurrency", [None, 3])
def test_skipping_quiet_steps_changes_no_time(monkeypatch, settings, concurrency):
    rng = np.random.default_rng(2)
    rows = zip(rng.exponential(400, 30).cumsum(), rng.integers(20, 1200, 30), rng.integers(1, 400, 30), strict=True)
    run = (deployment(**settings), replace(FACTORS, wait_steps=0.5), schedule(list(rows), concurrency))
    quick = simulate(*run)
    monkeypatch.setattr("roofcal.calibration.model.worker._LEAST_COAST", np.inf)
    slow = simulate(*run)
    assert quick.samples.requests["last_s"] == pytest.approx(slow.samples.requests["last_s"], abs=1e-5)
    assert (quick.preemptions, quick.peak_kv_tokens) == (slow.preemptions, slow.peak_kv_tokens)


def test_an_engine_that_plans_ahead_admits_a_request_one_step_later():
    rows = schedule([(0, 100, 5), (115, 50, 1)])
    done = simulate(deployment(), replace(FACTORS, wait_steps=1), rows, timer=toy_step)
    assert done.samples.requests["first_s"][1] == pytest.approx(0.190)  # 130 ms, then a step of 60
