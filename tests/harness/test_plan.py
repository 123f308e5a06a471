import json
import math
import shlex

import numpy as np
import pytest
from msgspec.structs import replace

from roofcal.calibration.decide.planning import SearchBudget
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model.simulation import simulate
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.resolve import resolve_deployment
from roofcal.harness.workload import read_workload
from roofcal.loadgen.workload.schedules import open_loop
from roofcal.results.metrics.latencies import request_latencies_s
from roofcal.results.schema.requests import Schedule
from tests.harness.answers import ROOFLINE, ask, refusal, store, text

SMALL = "--rate 200 --prompt-tokens 1k --output-tokens 40"
ONE_LAYOUT = "--gpu h100 --dtype bf16 --kv-dtype bf16 --tp 1 --no-pools"


@pytest.fixture
def plan(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    return lambda flags, asker=ask: asker(cli, f"plan --calibration latest {flags}")


def codes(answer):
    return [warning["code"] for warning in answer["warnings"]]


def test_without_objectives_the_fleet_is_sized_by_its_flops(plan):
    # A request is 1,040 tokens of 14.2 GFLOP, so a card at 495 TFLOP/s takes 33.4 a second: 200 need 5.99 cards.
    answer = plan(f"{SMALL} {ONE_LAYOUT} --price 2")
    (best,) = answer["plans"]
    assert (best["deployment"]["replicas"], best["usd_per_hour"], codes(answer)) == (7, 14, ["no_objective"])
    assert best["usd_per_mtok"] == pytest.approx(14 / 3600 / (200 * 40) * 1e6)
    assert plan(f"{SMALL} {ONE_LAYOUT} --max-load 45%")["plans"][0]["gpus"] == 14


def test_the_winner_is_the_smallest_fleet_that_passes_a_whole_simulation(plan):
    replicas = plan(f"{SMALL} {ONE_LAYOUT} --user-tok-s 70")["plans"][0]["deployment"]["replicas"]
    deployment = resolve_deployment(gpu="h100", model="llama-3.1-8b", engine="vllm")
    schedule = open_loop(200, 1000, 40, requests=6000, seed=7)

    def tpot_p99_s(count):
        samples = simulate(replace(deployment, replicas=count), ROOFLINE, schedule).samples
        return np.percentile(request_latencies_s(samples.requests)["tpot"], 99)

    assert tpot_p99_s(replicas) <= 1 / 70 < tpot_p99_s(replicas - 1)


def test_every_layout_is_ranked_or_ruled_out_with_its_cause(plan):
    flags = "--model llama-3.1-70b --rate 4 --prompt-tokens 500 --output-tokens 20 --user-tok-s 45"
    answer = plan(f"{flags} --pp 1 --kv-dtype bf16 --no-pools")
    ranked = [(it["deployment"]["gpu"], it["deployment"]["dtype"], it["deployment"]["tp"]) for it in answer["plans"]]
    causes = {(it["gpu"], it["dtype"], it["tp"]): it["cause"] for it in answer["ruled_out"]}
    assert len({*ranked, *causes}) == len(ranked) + len(answer["ruled_out"]) == 3 * 2 * 4
    assert causes["h100-sxm", "bf16", 1] == "memory"
    assert causes["h100-sxm", "fp8", 1] == "latency"  # 70 GB at 2.3 TB/s is 30 ms
    costs = [it["usd_per_hour"] for it in answer["plans"]]
    assert costs == sorted(costs)
    assert all(it["usd_per_hour"] >= costs[0] for it in answer["ruled_out"] if it["cause"] == "cost")
    assert all(bound["met"] for it in answer["plans"] for bound in it["bounds"])
    assert all(price["sample_of"] for price in answer["prices"].values())


def test_the_users_prices_pick_the_card(plan):
    flags = f"{SMALL} --gpu h100,h200 --dtype bf16 --tp 1 --price"
    assert plan(f"{flags} h200=1,H100=2")["plans"][0]["deployment"]["gpu"] == "h200-sxm"
    answer = plan(f"{flags} 1,2")
    assert answer["plans"][0]["deployment"]["gpu"] == "h100-sxm"
    assert answer["prices"]["h200-sxm"] == {"usd": 2, "sample_of": None}
    assert [bool(it["factors"]["extrapolation"]) for it in answer["plans"]] == [False, True]


def test_whole_nodes_are_paid_for_and_filled(plan):
    (best,) = plan("--rate 100 --output-tokens 20 --gpu h100 --dtype bf16 --tp 2 --node-gpus 8 --price 3")["plans"]
    assert (best["gpus"], best["deployment"]["replicas"], best["usd_per_hour"]) == (8, 4, 24)


def test_break_even_against_an_api(plan):
    flags = f"{SMALL} {ONE_LAYOUT} --price 2 --utilization 50%"
    api = plan(f"{flags} --api-price 0.5 --api-prompt-price 0.05")["api"]
    full_usd_per_hour = 200 * 3600 * (1000 * 0.05 + 40 * 0.5) / 1e6
    assert api["break_even_utilization"] == pytest.approx(14 / full_usd_per_hour)
    assert api["usd_per_hour"] == pytest.approx(full_usd_per_hour / 2)
    assert "the API is cheaper" in plan(f"{flags} --api-price 0.1", text)


def test_the_last_line_is_a_load_test_of_the_same_traffic(plan):
    flags = (
        f"--rate 30 --prompt-tokens p50=500,p99=2k --output-tokens 10..30 --slo ttft=1s --user-tok-s 25 {ONE_LAYOUT}"
    )
    words = shlex.split(plan(flags, text).splitlines()[-1])
    assert words[:2] == ["roofcal", "load"]
    options = LoadOptions.parse(
        **{flag[2:].replace("-", "_"): value for flag, value in zip(words[2::2], words[3::2], strict=True)}
    )
    load = read_workload(options)
    assert (load.rates, str(load.prompt), str(load.output)) == ([30], "p50=500,p99=2000", "uniform:10,30")
    assert [(bound.metric, bound.limit_s) for bound in options.slo] == [("ttft", 1), ("tpot", 0.04)]


def test_a_traces_bursts_size_the_fleet_rather_than_its_mean(plan, tmp_path):
    # Eight prompts of 29 ms arrive at once. Two at a time meet the bound, and three do not.
    rows = [
        {"timestamp": 10 * burst, "prompt_tokens": 1000, "output_tokens": 5} for burst in range(9) for _ in range(8)
    ]
    (tmp_path / "bursts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    answer = plan(f"--trace bursts.jsonl --slo ttft.max=70ms {ONE_LAYOUT}")
    assert (answer["plans"][0]["gpus"], answer["rate"] < 1) == (4, True)
    assert "--trace bursts.jsonl" in answer["verify_command"]


def test_a_long_trace_is_cut_to_its_busiest_stretch():
    gaps_s = np.ones(100_000)
    gaps_s[50_000:70_000] = 0.1
    lengths = np.full(100_000, 10, np.int32)
    schedule = (
        Traffic(1, Schedule(np.cumsum(gaps_s), lengths, lengths), is_trace=True)
        .excerpt(replicas=1, in_flight=10)
        .schedule
    )
    assert len(schedule) < 20_000
    assert np.diff(schedule.arrival_s) == pytest.approx(0.1)


@pytest.mark.slow
def test_an_unreachable_target_is_an_answer(plan):
    answer = plan(f"{SMALL} --user-tok-s 5000 --dtype bf16 --tp 1,2")
    assert (answer["plans"], answer["verify_command"]) == ([], None)
    assert {it["cause"] for it in answer["ruled_out"]} == {"latency"}
    assert "even on an idle server" in plan(f"{SMALL} --user-tok-s 5000", text)


def test_a_search_that_runs_out_of_work_says_so(plan, monkeypatch):
    monkeypatch.setattr("roofcal.harness.answer.plan._BUDGET", SearchBudget(math.ulp(0), 0, 1e7))
    traffic = "--rate 50 --prompt-tokens exponential:1k --output-tokens 9 --slo ttft.p90=100ms"
    answer = plan(f"{traffic} --gpu h100,h200 --price 2 --dtype bf16 --tp 1")
    assert "search_cut_short" in codes(answer)


def test_one_trial_cannot_outlast_the_whole_budget(plan, monkeypatch):
    monkeypatch.setattr("roofcal.harness.answer.plan._BUDGET", SearchBudget(1000, 1000, 1000))
    answer = plan(f"{SMALL} {ONE_LAYOUT}")
    assert (answer["plans"], answer["ruled_out"][0]["cause"]) == ([], "untried")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "--rate"),
        ("--rate 1,2", "one load"),
        ("--rate -1", "--rate"),
        ("--rate 1 --trace a.csv", "its own times"),
        ("--trace a.csv", "cannot read"),
        ("--rate 1 --time-scale 2", "--trace"),
        ("--rate 1 --tp 3", "does not divide"),
        ("--rate 1 --gpu h100,b20", "Did you mean b200"),
        ("--rate 1 --gpu l40s", "no sample price"),
        ("--rate 1 --price 1,2", "which GPU"),
        ("--rate 1 --gpu h100 --price b200=4", "--gpu leaves out"),
        ("--rate 1 --price h100=1,h100-sxm=2", "twice"),
        ("--rate 1 --price h100=0", "--price"),
        ("--rate 1 --user-tok-s nan", "--user-tok-s"),
        ("--rate 1 --user-tok-s 1e-8", "--user-tok-s"),
        ("--rate 1 --output-tokens 1M", "too long"),
        ("--rate 1 --node-gpus 0", "--node-gpus"),
        ("--rate 1 --api-prompt-price 1", "--api-price"),
    ],
)
def test_refusals(plan, flags, said):
    assert said in plan(flags, refusal)
