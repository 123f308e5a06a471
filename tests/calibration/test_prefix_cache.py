"""Hits and times are worked out by hand, from a step of 10 ms plus 1 ms a prefilled token."""

import random
from dataclasses import replace

import numpy as np
import pytest

from roofcal.calibration.model.closed_form import batch_cap, predict
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.prefix_cache import PrefixCache, ideal_hit_tokens, sharing
from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.specs.deployment import Workload
from roofcal.results.schema.requests import Prefixes, Schedule, Sessions
from tests.calibration.test_simulate import FACTORS, deployment, schedule, toy_step


def traced(texts, every_ms=1000, output=1):
    """Prompts of 100 tokens a block."""
    rows = schedule([(every_ms * at, 100 * len(text), output) for at, text in enumerate(texts)])
    blocks = np.array([number for text in texts for number in text])
    return replace(rows, prefixes=Prefixes(blocks, np.cumsum([0, *map(len, texts)]), 100))


def chats(sessions, turns):
    """A first prompt of 100 tokens. Each reply has 10, and each later turn adds 20."""
    turn = np.tile(np.arange(turns, dtype=np.uint16), sessions)
    rows = schedule([(1000 * (at // turns), 100 + 30 * int(number), 10) for at, number in enumerate(turn)])
    zeros = np.zeros(len(turn), np.float32)
    return replace(rows, sessions=Sessions(turn, zeros, zeros, turn > 0))


def hits(rows, **settings):
    return simulate(deployment(**settings), FACTORS, rows, timer=toy_step).samples.requests["cached_tokens"].tolist()


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        pytest.param(traced([[1, 2, 3], [1, 2, 4], [1, 5], [2, 3]]), {}, [0, 200, 100, 0], id="only-a-prefix-hits"),
        pytest.param(traced([[1, 2], [1, 2]]), {}, [0, 199], id="the-last-token-is-computed"),
        pytest.param(traced([[1, 2], [1, 3]], every_ms=0), {}, [0, 100], id="within-one-step"),
        pytest.param(traced([[1, 2], [1, 3]]), {"prefix_caching": False}, [0, 0], id="off"),
        pytest.param(traced([[1, 2], [1, 3]]), {"engine_version": "0.7.3"}, [0, 0], id="off-in-old-vllm"),
        # 300 tokens are cached. The next request takes 200 of the 350, which leaves the first 150.
        pytest.param(traced([[1, 2, 3], [4, 5], [1, 2, 6]]), {"kv_tokens": 350}, [0, 0, 150], id="evicts-from-the-end"),
        pytest.param(
            traced([[1, 7], [2, 8], [1, 9], [3, 4], [1, 5], [2, 6]]),
            {"kv_tokens": 400},
            [0, 0, 100, 0, 100, 0],
            id="evicts-the-least-recently-used",
        ),
        pytest.param(replace(schedule([(0, 100, 1)] * 2), prefix_tokens=60), {}, [60, 60], id="a-fixed-prefix-is-warm"),
        pytest.param(replace(schedule([(0, 100, 1)] * 2), shared_prefix=0.6), {}, [0, 60], id="a-share-is-cold"),
        pytest.param(chats(1, 3), {}, [0, 109, 139], id="history-but-for-the-reply's-last-token"),
        pytest.param(traced([[1, 5], [1, 6], [2, 7], [2, 8]]), {"replicas": 2}, [0] * 4, id="round-robin"),
        pytest.param(
            traced([[1, 5], [1, 6], [2, 7], [2, 8]]), {"replicas": 2, "routing": "prefix"}, [0, 100] * 2, id="by-prefix"
        ),
        pytest.param(chats(2, 2), {"replicas": 2, "routing": "session"}, [0, 109] * 2, id="sticky"),
    ],
)
def test_hits(rows, settings, expected):
    assert hits(rows, **settings) == expected


def test_under_round_robin_a_second_turn_finds_its_history_on_one_replica_in_four():
    assert np.mean(np.array(hits(chats(600, 2), replicas=4)[1::2]) > 0) == pytest.approx(0.25, abs=0.05)


def test_routing_by_prefix_does_not_send_everything_to_one_replica():
    done = simulate(deployment(replicas=4, routing="prefix"), FACTORS, traced([[1, 9 + n] for n in range(80)], 0))
    assert 20 <= done.peak_batch <= 25


def test_a_hit_saves_its_prefill_and_stated_hits_replace_those_found():
    rows = replace(schedule([(0, 100, 1)]), prefix_tokens=60)
    for stated, first_ms in ((None, 50), (np.array([20]), 90)):
        done = simulate(deployment(), FACTORS, rows, timer=toy_step, cached_tokens=stated)
        assert done.samples.requests["first_s"][0] == pytest.approx(first_ms / 1000)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_common_prefix_is_held_once(engine):
    """900 tokens are held once, and each request takes up to 100 more of the other 1,000."""
    rows = replace(schedule([(0, 998, 2)] * 30), prefix_tokens=900)
    small = deployment(engine=engine, kv_tokens=1900)
    assert simulate(small, FACTORS, rows, timer=toy_step).peak_batch == 10
    assert (batch_cap(small, 998, 2, prefix_tokens=900), batch_cap(small, 998, 2)) == (10, 1)


def test_ideal_hits_are_those_of_a_search_over_all_earlier_prompts():
    rng = random.Random(0)
    texts = [[rng.randrange(3) for _ in range(rng.randint(1, 6))] for _ in range(150)]
    longest = [
        max(
            (size for earlier in texts[:at] for size in range(len(text) + 1) if earlier[:size] == text[:size]),
            default=0,
        )
        for at, text in enumerate(texts)
    ]
    expected = [min(100 * size, 100 * len(text) - 1) for size, text in zip(longest, texts, strict=True)]
    rows = traced(texts)
    assert ideal_hit_tokens(rows, *sharing(rows)) == hits(rows) == expected


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("gained", [1.0, 2.4])
def test_the_cache_is_never_overfilled_and_ends_up_free(engine, gained):
    rng = random.Random(1)
    texts = [[rng.randrange(2) for _ in range(rng.randint(1, 5))] for _ in range(120)]
    caps = limits(deployment(engine=engine, kv_tokens=1000, max_step_tokens=250))
    scheduler = Scheduler(caps, PrefixCache(), gained)
    shared = sharing(traced(texts, output=150))[0]
    requests = [Request(100 * len(text), rng.randint(1, 150), 0, own) for text, own in zip(texts, shared, strict=True)]
    for request in requests:
        scheduler.add(request)
    dropped = set()
    while scheduler.busy:
        scheduler.plan()
        assert 0 <= scheduler.used_tokens <= scheduler.held_tokens <= 1000 + gained
        scheduler.finish()
        if rng.random() < 0.02 and (running := [*scheduler.prefilling, *scheduler.decoding]):
            dropped.add(running[0])
            scheduler.cancel(running[0])
    assert (scheduler.held_tokens, scheduler.used_tokens) == (0, 0)
    assert all(one.generated == one.output_tokens for one in requests if one not in dropped)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_closed_form_follows_the_simulation(engine):
    arrival_s = np.cumsum(np.random.default_rng(0).exponential(1 / 8, 1200))
    rows = Schedule(arrival_s, np.full(1200, 4000, np.int32), np.full(1200, 100, np.int32), prefix_tokens=2800)
    done = simulate(deployment(engine=engine), FACTORS, rows).samples.requests[100:-100]
    load = Workload(prompt_tokens=4000, output_tokens=100, load="open", rate=8, cached_share=0.7)
    point = predict(deployment(engine=engine), FACTORS, load)
    assert point.ttft_s == pytest.approx((done["first_s"] - done["scheduled_s"]).mean(), rel=0.1)
    assert point.tpot_s == pytest.approx((done["last_s"] - done["first_s"]).mean() / 99, rel=0.1)
