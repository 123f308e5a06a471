"""`roofcal watch` on histories with faults in them: of the server, of the saving, and of the flags."""

import re

import pytest

import roofcal
from roofcal.results.health import health
from tests.harness.test_watch import codes, watch
from tests.harness.watched import DECLARED, arrivals, deployment_of, pages, save

REQUESTS = [(number / 2, 1000, 100) for number in range(120)]


@pytest.fixture(scope="module")
def steady():
    return list(pages(REQUESTS, until_s=60))


def watched(folder, *servers, **flags):
    return watch(folder, *servers, max_step_tokens=8192, **flags)


def said(record, code):
    return " ".join(warning.message for warning in record.warnings if warning.code == code)


def test_another_model_on_the_page_is_no_replica(tmp_path, steady):
    def named(page, model):
        plain = re.sub(r"(?m)^(vllm:\w+) ", rf'\1{{model_name="{model}"}} ', page)
        return re.sub(r"(?m)^(vllm:\w+)\{(?!model_name)", rf'\1{{model_name="{model}",', plain)

    both = [(at_s, named(page, "a") + named(page, "b")) for at_s, page in steady]
    report = watched(tmp_path, both, served_model="b").watch
    assert (report.replicas, report.traffic.req_s) == (1, pytest.approx(2, rel=0.02))


def test_two_replicas_saved_as_one_are_refused_and_a_repeated_page_counts_once(tmp_path, steady):
    other = list(pages(REQUESTS[::2], until_s=60))
    (tmp_path / "both").mkdir()
    save(tmp_path / "both" / "a.log", steady)
    save(tmp_path / "both" / "b.log", other)
    joined = [(at_s, page + second) for (at_s, page), (_, second) in zip(steady, other, strict=True)]
    for path in (tmp_path / "both", save(tmp_path / "joined", joined)):
        with pytest.raises(roofcal.InputError, match="each replica a --scrapes"):
            roofcal.watch(scrapes=[path], archive=tmp_path / "records", **DECLARED)
    repeated = watched(tmp_path, steady[:10] + steady[9:]).watch
    assert (repeated.restarts, repeated.traffic) == (0, watched(tmp_path, steady).watch.traffic)


def test_a_page_that_is_cut_off_mid_line_costs_no_request(tmp_path, steady):
    cut = [(at_s, page[: len(page) // 2].rstrip() if at == 10 else page) for at, (at_s, page) in enumerate(steady)]
    record = watched(tmp_path, cut)
    assert record.watch.traffic.requests == len(REQUESTS)
    assert "Left out 1 page" in said(record, "scrapes_skipped")


def test_a_counter_that_the_first_page_lacks_does_not_count_from_zero(tmp_path, steady):
    (at_s, first), *rest = steady[15:]
    damaged = re.sub(r"(?m)^(vllm:prompt_tokens_total) .*", r"\1 NaN", first)
    assert watched(tmp_path, [(at_s, damaged), *rest]).watch.traffic.prompt_tokens == pytest.approx(1000)


def test_a_hung_engine_is_named(tmp_path, steady):
    record = watched(tmp_path, [(at_s, page if at < 10 else steady[10][1]) for at, (at_s, page) in enumerate(steady)])
    assert re.match(r"From 0:20 to 1:00, .* made no token", said(record, "server_slowed"))


def test_failed_scrapes_a_hole_and_a_server_that_goes_are_named(tmp_path, steady):
    failing = [(at_s, page if at < 25 else "curl: (7) Failed to connect\n") for at, (at_s, page) in enumerate(steady)]
    jumping = [(at_s + 3600 * (at > 10), page) for at, (at_s, page) in enumerate(steady)]
    assert "6 scrapes failed" in said(watched(tmp_path, failing), "scrapes_skipped")
    assert "no scrape from 0:20 to 1:00:22" in said(watched(tmp_path, jumping), "scrapes_skipped")
    assert "server1.txt after 0:20" in said(watched(tmp_path, steady, steady[:11]), "scrapes_skipped")
    assert "scrapes_skipped" not in codes(watched(tmp_path, steady, steady))


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ({"max_batch": 1}, "has 2."),
        ({"max_batch": 128}, "has 2."),
        ({"max_batch": 2, "kv_tokens": 5000}, "has 400,000"),
    ],
)
def test_a_limit_that_the_metrics_contradict_is_named_and_no_advice_rests_on_it(tmp_path, flags, found):
    record = watched(tmp_path, pages(REQUESTS, deployment_of(max_batch=2), until_s=40), **flags)
    assert found in said(record, "declared_differs")
    assert record.advice == []


@pytest.mark.slow
def test_the_load_of_an_overloaded_server_counts_what_queues(tmp_path):
    requests = arrivals(pace=5)
    record = watched(tmp_path, pages(requests), slo="ttft.p99=2s")
    assert record.watch.load_share * record.watch.capacity_req_s.value == pytest.approx(len(requests) / 300, rel=0.03)
    assert "the load is beyond the SLO" in str(health(record))
