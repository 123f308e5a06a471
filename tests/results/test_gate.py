import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.harness.archive.gate import enforce_objectives
from roofcal.results.compare.names import parse_gate
from roofcal.results.compare.verdict import compare
from roofcal.results.errors import GateError, InputError
from roofcal.results.schema.factors import EngineFactors, SeriesFit
from roofcal.results.schema.findings import exact
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import MaxRate
from roofcal.results.store.archive import Stored
from tests.results.gate_trials import GATE, changed, fails, stored_run
from tests.results.made import load_record, samples_of, steady
from tests.schemas import checked


def queue(seed, noise, count=1000):
    """One server at 30% load, by Lindley's recursion. The seed draws the work, and `noise` jitters it by 5%."""
    draw = np.random.default_rng(seed)
    between, work = draw.exponential(0.1, count), draw.uniform(0.015, 0.045, count)
    work *= (1 + 0.05 * noise.normal(size=count)) * (1 + 0.01 * noise.normal())
    ahead = np.cumsum(np.append(0, work[:-1] - between[:-1]))
    return samples_of(np.append(0, np.cumsum(between[:-1])), ahead - np.minimum.accumulate(ahead) + work, 0.01)


@pytest.fixture
def run(tmp_path):
    return lambda name, samples: stored_run(tmp_path, name, samples, rate=10.0)


@pytest.mark.parametrize("other_seed", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_false_alarms_are_rare_and_a_doubled_p99_is_found(run, other_seed):
    noise, failed = np.random.default_rng(0), dict.fromkeys(("none", "whole", "stalls"), 0)
    for pair in range(20):
        baseline, samples = run("a", queue(2 * pair, noise)), queue(2 * pair + other_seed, noise)
        for change in failed if pair < 10 else ["none"]:
            failed[change] += fails(baseline, run("b", changed(samples, change, noise)))
    assert failed["none"] <= 1
    assert min(failed["whole"], failed["stalls"]) >= 9


def with_slow(where, ttft_s, count=1000):
    ttfts = 0.05 * (1 + 0.02 * np.random.default_rng(1).normal(size=count))
    ttfts[where] = ttft_s
    return samples_of(np.arange(count) / 10, ttfts, 0.01)


def test_one_stall_is_no_regression_but_neither_is_it_the_same(run):
    found = compare([run("a", steady(count=1000))], [run("b", with_slow(slice(490, 505), 0.27))], gate=GATE)
    assert (found.verdict, found.gate.status) == ("inconclusive", "inconclusive")
    assert found.gate.checks[0].needed_requests > 1000
    assert "p99 TTFT is 5.2 times as high" in found.reason  # 270 ms over 50 x (1 + 2.33 x 2%)


def test_a_burst_that_both_runs_met_is_compared(run):
    assert fails(run("a", with_slow(slice(32), 0.3)), run("b", with_slow(slice(32), 0.6)))


def test_a_worse_tail_is_slower_without_a_gate_even_where_the_means_are_better(run):
    ttfts = np.where(np.arange(1000) % 40, 0.04, 0.27)
    found = compare([run("a", steady(count=1000))], [run("b", samples_of(np.arange(1000) / 10, ttfts, 0.008))])
    assert (found.verdict, found.reason[:8]) == ("slower", "p99 TTFT")


def test_itl_and_any_percentile_can_be_gated(run):
    samples = steady(count=1000)
    samples.gap_s[::13] *= 3
    found = compare([run("a", steady(count=1000))], [run("b", samples)], gate=parse_gate("itl.p95=1%,ttft.p50=5%", ""))
    assert {check.metric: check.status for check in found.gate.checks} == {
        "itl_p95_ms": "failed",
        "ttft_p50_ms": "passed",
    }
    itl = next(row for row in found.figures if row.metric == "itl_p95_ms")
    assert itl.candidate == pytest.approx(1e3 * np.percentile(samples.gap_s, 95), rel=1e-5)


def test_a_short_run_cannot_pass_on_p99(run):
    (check,) = compare([run("a", steady(count=100))], [run("b", steady(count=100))], gate=GATE).gate.checks
    assert (check.status, check.needed_requests, check.needed_runs) == ("inconclusive", 460, 5)  # 0.99^459 < 1%


@given(st.sampled_from(["ttft", "tpot", "itl", "e2e"]), st.integers(1, 99), st.integers(0, 500))
def test_limits_are_read_as_written(latency, percentile, limit):
    text = f" {latency.upper()}.p{percentile} = {limit}% , throughput:0.05,"
    assert parse_gate(text, "--gate") == pytest.approx(
        {f"{latency}_p{percentile}_ms": limit / 100, "output_tok_s": 0.05}
    )


@pytest.mark.parametrize(
    "text", ["", "ttft.p99", "ttft=10", "ttft=500ms", "ttf=1%", "ttft.max=1%", "ttft=1%,ttft.p99=2%"]
)
def test_bad_limits_are_refused(text):
    with pytest.raises(InputError, match="--gate"):
        parse_gate(text, "--gate")


def test_exit_statuses_and_reports(cli, tmp_path):
    hostile = "x | @team <img src=a> `y`"
    load_record(
        tmp_path / "records", conditions={"server.launch": "vllm serve m --max-num-seqs 256 --tp=2", "host.load": 1}
    )
    changes = {"server.launch": "vllm serve m --tp 2 --max_num_seqs 64 --enforce-eager", "host.load": 2}
    load_record(tmp_path / "records", steady(1.3), changes | {"server.root": hostile})

    def gated(limits, *flags):
        return cli("results", "compare", "latest~1", "latest", "--gate", limits, *flags)

    assert [gated(limits).returncode for limits in ("tpot.mean=50%", "tpot.mean=5%", "mfu=5%")] == [0, 3, 2]
    found = checked("results-compare", gated("tpot.mean=50%", "--json", "--out", "page.html"))
    assert "Gate passed" in (tmp_path / "page.html").read_text()
    assert {d["key"]: (d["baseline"], d["candidate"]) for d in found["differences"]} == {
        "server.launch --max-num-seqs": ("256", "64"),
        "server.launch --enforce-eager": ("not set", "set"),
        "server.root": (None, hostile),
    }
    comment = gated("tpot.mean=5%", "--format", "markdown")
    assert (comment.returncode, comment.stdout.splitlines()[0]) == (3, "### roofcal: gate failed")
    assert "| `server.root` | `unknown` | `x \\| @team <img src=a> 'y'` |" in comment.stdout
    assert json.loads(gated("tpot.mean=5%", "--json", "--out", "comment.md").stdout)["gate"]["status"] == "failed"
    assert (tmp_path / "comment.md").read_text() == comment.stdout


def test_an_invalid_candidate_fails(run):
    failing = steady()
    failing.requests["error"][::4] = 3
    candidate = run("b", failing)
    candidate.record.valid = False
    assert compare([run("a", steady())], [candidate], gate=GATE).gate.status == "failed"


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [("acceptance_rate", 0.8, 0.5), ("overlap", 0.9, 0.5), ("mfu", 0.6, 0.4), ("wait_steps", 0.5, 0.9)],
)
def test_a_factor_fails_the_gate_when_it_gets_worse(tmp_path, name, better, worse):
    def fitted(value):
        values = {"bandwidth_efficiency": 0.8, "kv_efficiency": 0.8, "mfu": 0.5, name: value}
        factors = EngineFactors(**{key: exact(number) for key, number in values.items()})
        names = dict.fromkeys(("series", "gpu", "model", "dtype", "kv_dtype", "engine"), "x")
        fit = SeriesFit(**names, tp=1, measured_rows=9, factors=factors)
        return [Stored(Record(id=str(value), kind="fit", status="complete", created="", fits=[fit]), tmp_path)]

    assert compare(fitted(better), fitted(worse), gate={name: 0.1}).gate.status == "failed"
    assert compare(fitted(worse), fitted(better), gate={name: 0.1}).gate.status == "passed"


@pytest.mark.parametrize(
    ("limited_by", "cause"),
    [("server", "no rate met the SLO"), ("client", "the client limited"), ("unmeasurable", "could not be measured")],
)
def test_a_search_that_found_no_rate_fails_the_gate_with_its_cause(limited_by, cause):
    found = MaxRate(rate=None, failing_rate=1, proven=False, limited_by=limited_by)
    with pytest.raises(GateError, match=cause):
        enforce_objectives(Record(id="search", kind="load", created="", max_rate=found))
