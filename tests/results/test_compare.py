import math
from itertools import combinations, cycle
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from roofcal.results.compare.measures import Measure
from roofcal.results.compare.ratios import ratio
from roofcal.results.compare.verdict import compare
from roofcal.results.schema.findings import Notice, exact
from roofcal.results.store.archive import Stored
from roofcal.results.store.manifest import read_record
from tests.results.made import load_record, samples_of, steady


@pytest.fixture
def made(tmp_path, monkeypatch):
    monkeypatch.setattr("roofcal.results.report.pages.record_report", lambda _: "")
    return lambda *args, **more: load_record(tmp_path, *args, **more)


def changes(comparison):
    return {figure.metric: figure.change for figure in comparison.figures if figure.change}


@pytest.mark.parametrize(
    ("slowdown", "verdict"), [(1.0, "same"), (1.02, "same"), (1.1, "slower"), (1 / 1.1, "faster"), (3, "slower")]
)
def test_verdicts(made, slowdown, verdict):
    comparison = compare([made(steady())], [made(steady(slowdown, noise=1), {"gpu": "b200"})])
    assert comparison.verdict == verdict
    latencies = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms", "itl_p99_ms")  # throughput only echoes the rate
    assert changes(comparison) == dict.fromkeys(latencies, verdict)
    assert [(d.key, d.baseline, d.candidate, d.blocks) for d in comparison.differences] == [
        ("gpu", "h100-sxm", "b200", False)
    ]
    tpot = next(figure for figure in comparison.figures if figure.metric == "tpot_ms")
    assert tpot.low < slowdown < tpot.high
    assert tpot.ratio == pytest.approx(slowdown, rel=0.01)


def test_the_tolerance_is_the_users(made):
    assert compare([made(steady())], [made(steady(1.1, noise=1))], tolerance=0.2).verdict == "same"


def test_one_slower_figure_outweighs_a_faster_one(made):
    due = np.arange(200) / 10
    assert compare([made(samples_of(due, 0.05, 0.01))], [made(samples_of(due, 0.02, 0.012))]).verdict == "slower"


def test_throughput_decides_in_a_closed_loop(made):
    old, new = (made(steady(slow, rate=10 / slow), rate=None, concurrency=1) for slow in (1, 1.2))
    assert changes(compare([old], [new]))["output_tok_s"] == "slower"


def queue(seed, count=1500):
    """An M/M/1 queue at 85% load, by Lindley's recursion."""
    draw = np.random.default_rng(seed)
    between, service = draw.exponential(0.1, count), draw.exponential(0.085, count)
    waits = np.zeros(count)
    for index in range(1, count):
        waits[index] = max(0, waits[index - 1] + service[index - 1] - between[index])
    return samples_of(np.cumsum(between), waits + service, 0.01)


def test_runs_of_one_queue_are_not_called_different_where_a_t_test_would(made):
    queues = [queue(seed) for seed in range(10)]
    ttfts = [one.requests["first_s"] - one.requests["scheduled_s"] for one in queues]
    assert sum(stats.ttest_ind(a, b).pvalue < 0.05 for a, b in combinations(ttfts, 2)) > 30
    verdicts = [compare([a], [b]).verdict for a, b in combinations([made(one) for one in queues], 2)]
    assert set(verdicts) <= {"same", "inconclusive"}


def test_repeats_give_students_interval():
    old, new = [10.0, 10.6, 9.7], [11.9, 11.2, 12.1, 11.0]
    found = ratio(*([Measure(case="", metric="", value=value) for value in side] for side in (old, new)))
    expected = stats.ttest_ind(np.log(new), np.log(old)).confidence_interval(0.95)
    assert found.interval(0.05) == pytest.approx((math.exp(expected.low), math.exp(expected.high)))


def test_repeats_that_scatter_hide_what_one_pair_would_call_a_change(made):
    old, new = ([made(steady(slow)) for slow in side] for side in ((1.0, 1.25, 0.9), (1.2, 0.95, 1.15)))
    assert compare(old[:1], new[:1]).verdict == "slower"
    assert compare(old, new).verdict == "inconclusive"


def test_only_the_cases_that_both_sides_ran_count():
    old = Measure(case="", metric="", value=1, parts={"a": 1.0, "b": 4.0, "c": 1000.0})
    new = Measure(case="", metric="", value=1, parts={"a": 2.0, "b": 8.0})
    assert ratio([old], [new]).value == pytest.approx(2)
    assert ratio([old], [Measure(case="", metric="", value=1, parts={"d": 1.0})]) is None


@pytest.mark.parametrize(
    ("key", "value"), [("model", "llama-3.1-70b"), ("workload.shared_prefix", 0.5), ("prompt_tokens", 400)]
)
def test_other_work_is_not_comparable_unless_the_user_says_so(made, key, value):
    old, new = made(), made(steady(2, prompt_tokens=400 if key == "prompt_tokens" else 100), {key: value})
    comparison = compare([old], [new])
    assert (comparison.verdict, changes(comparison)) == ("not comparable", {})
    assert [d.key for d in comparison.differences if d.blocks] == [key]
    assert compare([old], [new], ignore=[key]).verdict == "slower"


def test_other_loads_methods_and_simulations_are_not_comparable(made):
    assert "share no load" in compare([made()], [made(rate=20.0)]).reason
    old, new = made(), made()
    old.record.methods["load"], new.record.methods["load"], new.record.simulated = 1, 2, True
    assert {d.key for d in compare([old], [new]).differences if d.blocks} == {"method.load", "simulated"}


def test_repeats_must_be_of_one_thing(made):
    comparison = compare([made(), made(conditions={"gpu": "b200"})], [made(), made()])
    assert comparison.verdict == "not comparable"
    assert "differ in gpu" in comparison.reason


def test_an_invalid_run_decides_nothing(made):
    failing = steady(2)
    failing.requests["error"][::4] = 3
    comparison = compare([made()], [made(failing)])
    assert (comparison.verdict, comparison.valid, changes(comparison)) == ("inconclusive", False, {})


def calibration(slowdown=1.0, scatter=0.0, warnings=()):
    """The stored CPU calibration, calmed, with each case's time scaled."""
    folder = Path(__file__).resolve().parent.parent / "fixtures" / "records" / "v1" / "calibrate-device"
    record, offsets = read_record(folder), cycle((scatter, -scatter))

    def scale():
        return slowdown * math.exp(next(offsets))

    cases = [replace(case, spread=0.0, time_s=exact(case.time_s.value * scale())) for case in record.device.cases]
    passes = [replace(done, tok_s=done.tok_s / scale()) for done in record.device.passes]
    device = replace(record.device, cases=cases, passes=passes, drift=0.0)
    return Stored(replace(record, id=f"{slowdown}", device=device, warnings=list(warnings), valid=True), folder)


def test_a_cpu_is_called_slower_only_when_its_cases_agree_and_it_had_the_host_to_itself():
    def verdict(*args, **more):
        return compare([calibration()], [calibration(*args, **more)]).verdict

    assert verdict(1.0) == "same"
    assert verdict(1.25) == "slower"
    assert verdict(1.25, scatter=0.3) == "inconclusive"
    assert verdict(3, warnings=[Notice("noisy_host", "")]) == "inconclusive"


def test_repeats_find_a_tenth_on_a_cpu():
    old, new = ([calibration(slow * offset) for offset in (0.99, 1, 1.01)] for slow in (1, 1.1))
    assert compare(old[1:2], new[1:2]).verdict == "inconclusive"
    assert compare(old, new).verdict == "slower"


def test_a_traces_prefix_blocks_count_where_both_records_have_their_digest(made):
    key = "workload.trace_blocks_sha256"
    earlier, plain, shared = made(), made(steady(), {key: "none"}), made(steady(), {key: "0f3a"})
    assert compare([plain], [shared]).verdict == "not comparable"
    assert not any(difference.blocks for difference in compare([earlier], [shared]).differences)
