"""`roofcal watch` against a simulated server with known factors, in simulated time."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace

import roofcal
from roofcal.calibration.watch import windows
from roofcal.harness.flags.watch import WatchOptions
from roofcal.harness.measure.load import Interrupted
from roofcal.harness.measure.watch import run_watch
from roofcal.harness.measure.watch_sources import Live
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.server.http import Session
from tests.harness.watched import (
    DECLARED,
    START_S,
    TRUTH,
    VARIED,
    arrivals,
    deployment_of,
    overloaded_req_s,
    pages,
    save,
)
from tests.schemas import checked

FLAGS = [word for name, value in DECLARED.items() for word in (f"--{name.replace('_', '-')}", value)]
REQUESTS = arrivals()
ALIKE = [(number / 3, 1000, 200) for number in range(360)]


@pytest.fixture(scope="module")
def varied():
    return list(pages(REQUESTS))


@pytest.fixture(scope="module")
def watched(varied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    record = watch(folder, varied, price=2, tp=1, slo="tpot.mean=60ms")
    return record, folder / "records" / record.id


def watch(folder, *servers, **flags):
    paths = [save(folder / f"server{number}.txt", scrapes) for number, scrapes in enumerate(servers)]
    return roofcal.watch(scrapes=paths, archive=folder / "records", **DECLARED | flags)


def codes(record):
    return [warning.code for warning in record.warnings]


def assert_finds_the_truth(report):
    for name, truth in (("bandwidth_efficiency", 0.3), ("kv_efficiency", 0.3), ("mfu", 0.2)):
        estimate = report.measured[name]
        assert estimate.value == pytest.approx(truth, rel=0.1)
        assert estimate.low <= truth <= estimate.high


def test_it_finds_the_factors_the_traffic_and_the_capacity(watched):
    record, _ = watched
    report, traffic = record.watch, record.watch.traffic
    assert_finds_the_truth(report)
    assert record.simulated
    assert record.valid
    assert codes(record) == []
    assert len(record.gaps) == 6
    assert max(abs(gap.gap) for gap in record.gaps) < 0.1
    assert traffic.req_s == pytest.approx(len(REQUESTS) / 300, rel=0.01)
    assert traffic.prompt_tokens == pytest.approx(sum(prompt for _, prompt, _ in REQUESTS) / len(REQUESTS), rel=0.01)
    assert traffic.output_tokens == pytest.approx(sum(output for _, _, output in REQUESTS) / len(REQUESTS), rel=0.03)
    assert traffic.cached_share == pytest.approx(0.4, abs=0.001)
    # 16.06 GB less the embedding, at 0.3 of 3.35 TB/s, and 2 ms
    assert report.reference_steps_s["decode, batch 1 at 512 tokens"].value == pytest.approx(0.017, rel=0.03)
    capacity = overloaded_req_s(REQUESTS)
    assert report.capacity_req_s.value == pytest.approx(capacity, rel=0.07)
    assert report.load_share == pytest.approx(len(REQUESTS) / 300 / capacity, rel=0.07)
    assert 0.2 < report.roofline_share < 0.3 < report.typical_share < 0.6
    assert report.usd_per_mtok == pytest.approx(2 / 12 / sum(output for *_, output in REQUESTS) * 1e6, rel=0.05)


def test_advice_starts_from_the_rate_that_the_watch_reports(watched):
    record, _ = watched
    starts = [float(re.match(r"From (\S+) to", one.note)[1]) for one in record.advice]
    assert starts
    assert starts == pytest.approx([record.watch.slo_req_s] * len(starts), rel=0.005)


@pytest.mark.slow
def test_the_server_meets_the_slo_below_the_rate_given_and_not_above(watched):
    rate = watched[0].watch.slo_req_s
    for pace, meets in ((0.85, True), (1.15, False)):
        lengths = [REQUESTS[number * 389 % len(REQUESTS)][1:] for number in range(len(REQUESTS))]
        times = [at_s for at_s, *_ in arrivals([(rate * pace, (1, 1), (1, 1))], 150)]
        *_, (_, page) = pages(
            [(at_s, *pair) for at_s, pair in zip(times, lengths, strict=False)], until_s=150, every_s=150
        )
        total_s, count = (
            float(re.search(rf"inter_token_latency_seconds_{part} (\S+)", page)[1]) for part in ("sum", "count")
        )
        assert (total_s / count < 0.06) == meets


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "minutes"), [("sglang", 5), ("trtllm", 30)])
def test_other_engines(tmp_path, engine, minutes):
    deployment, requests = deployment_of(engine), arrivals(phase_s=10 * minutes)
    record = watch(tmp_path, pages(requests, deployment, until_s=60 * minutes, every_s=minutes / 2.5))
    assert record.conditions["engine"].value == engine
    assert "server_slowed" not in codes(record)
    assert record.watch.measured["mfu"].value == pytest.approx(0.2, rel=0.1)
    assert record.watch.capacity_req_s.value == pytest.approx(overloaded_req_s(requests, deployment), rel=0.1)
    if engine == "sglang":
        assert_finds_the_truth(record.watch)


def test_an_idle_server_gives_no_figure(tmp_path, cli):
    done = cli(
        "watch", "--scrapes", save(tmp_path / "idle", pages([], until_s=60)), *FLAGS, "--price", 2, "--tp", 1, "--json"
    )
    output = checked("watch", done)
    assert done.returncode == 0
    assert (output["factors"], output["capacity_req_s"], output["load_share"]) == ({"engine": None}, None, None)
    assert [warning["code"] for warning in output["warnings"]] == ["too_little_traffic"]
    assert output["advice"] == []
    assert "no fitted factors" in cli("predict", "--calibration", output["record"]).stderr


def test_traffic_that_is_all_alike_measures_no_efficiency_and_its_record_says_so(tmp_path, cli):
    record = watch(tmp_path, pages(ALIKE, until_s=120), max_step_tokens=8192)
    assert record.factors.engine is None
    assert record.watch.capacity_req_s is None
    assert not record.watch.measured.keys() & {"bandwidth_efficiency", "kv_efficiency", "mfu", "layer_overhead_s"}
    assert codes(record) == ["factor_not_measured"] * 3
    assert "long prompts" in record.warnings[1].message
    assert re.search(r"MFU +not measured", cli("results", "show", "latest").stdout)
    assert "mfu" not in cli("results", "export", "--table", "factors").stdout
    warnings = checked("predict", cli("predict", "--calibration", "latest", "--json"))["warnings"]
    named = next(warning["message"] for warning in warnings if warning["code"] == "built_in_factors")
    assert "MFU" in named
    assert "bandwidth efficiency" in named


def test_a_server_that_slows_is_noticed(tmp_path, cli, watched):
    scrapes = pages(arrivals(VARIED * 2, 25), slowdown=lambda at_s: 1.4 if at_s > 200 else 1)
    done = cli("watch", "--scrapes", save(tmp_path / "slow", scrapes), *FLAGS, "--json", "--strict")
    output = checked("watch", done)
    change = output["watch"]["change"]
    assert done.returncode == 3
    assert [warning["code"] for warning in output["warnings"]] == ["server_slowed"]
    assert change["slowdown"]["value"] == pytest.approx(0.4, abs=0.05)
    assert change["start_s"] == pytest.approx(200, abs=10)
    assert change["end_s"] is None
    assert output["factors"]["engine"]["mfu"]["value"] == pytest.approx(0.2, rel=0.1)
    assert output["capacity_req_s"]["value"] == pytest.approx(
        overloaded_req_s(arrivals(VARIED * 2, 25)) / 1.4, rel=0.07
    )
    steps_s = output["watch"]["reference_steps_s"]  # which `compare` decides on
    assert steps_s["decode, batch 1 at 512 tokens"]["value"] == pytest.approx(1.4 * 0.017, rel=0.05)
    flagged = [gap for gap in output["gaps"] if gap["conclusive"]]
    assert flagged
    assert all(gap["case"] >= "3:1" for gap in flagged)
    assert flagged[-1]["causes"][0]["code"] == "drift"


@pytest.mark.slow
def test_replicas_add_up_and_a_slow_one_is_named(tmp_path, varied, watched):
    record = watch(tmp_path, varied, pages(arrivals(seed=1), slowdown=lambda at_s: 1.25))
    report, alone = record.watch, watched[0].watch
    assert report.replicas == record.conditions["replicas"].value == 2
    assert report.change.source.endswith("server1.txt")
    assert "server_slowed" in codes(record)
    assert report.capacity_req_s.value == pytest.approx(alone.capacity_req_s.value * (1 + 1 / 1.25), rel=0.06)


@pytest.mark.slow
def test_data_parallel_ranks_on_one_page_are_replicas(tmp_path, varied, watched):
    def ranked(page, rank):
        return re.sub(r"(?m)^(vllm:\w+)(?:\{(.*)\})? ", rf'\1{{engine="{rank}",\2}} ', page)

    report = watch(tmp_path, [(at_s, ranked(page, 0) + ranked(page, 1)) for at_s, page in varied]).watch
    assert report.replicas == 2
    assert report.capacity_req_s.value == pytest.approx(2 * watched[0].watch.capacity_req_s.value, rel=0.01)


def test_a_batch_limit_that_requests_queue_behind_is_found(tmp_path):
    record = watch(tmp_path, pages(ALIKE, deployment_of(max_batch=8), until_s=90), max_batch=None)
    assert record.conditions["server.max_batch"].value == 8
    assert record.watch.load_share == pytest.approx(3 / overloaded_req_s(ALIKE, deployment_of(max_batch=8)), rel=0.05)


@pytest.mark.parametrize("budget", [128, pytest.param(512, marks=pytest.mark.slow), 1024])
def test_a_token_budget_that_is_not_reported_is_inferred(tmp_path, budget):
    requests, deployment = arrivals(seed=3), deployment_of(max_step_tokens=budget)
    record = watch(tmp_path, pages(requests, deployment))
    assert record.conditions["server.max_step_tokens"].value == budget
    assert "token_budget_inferred" in codes(record)
    assert record.watch.capacity_req_s.value == pytest.approx(overloaded_req_s(requests, deployment), rel=0.1)
    assert record.watch.measured["bandwidth_efficiency"].value == pytest.approx(0.3, rel=0.1)
    assert ("mfu" in record.watch.measured) == (budget > 128)  # no step of 128 tokens is compute-bound


def test_where_several_budgets_fit_the_intervals_allow_for_each_and_none_is_advised(tmp_path):
    fast = replace(TRUTH, bandwidth_efficiency=0.8, kv_efficiency=0.8, mfu=0.6)
    requests, deployment = arrivals(seed=4), deployment_of(max_step_tokens=1024)
    record = watch(tmp_path, pages(requests, deployment, fast))
    assert "any from 1,024 to 2,048" in record.warnings[0].message
    capacity, mfu = record.watch.capacity_req_s, record.watch.measured["mfu"]
    assert capacity.low < overloaded_req_s(requests, deployment, fast) < capacity.high
    assert mfu.low < 0.6 < mfu.high
    assert "--max-num-batched-tokens" not in [one.setting for one in record.advice]
    assert any("depends on the present budget" in note for note in record.advice_notes)


@pytest.mark.parametrize("model", [pytest.param("mixtral-8x7b", marks=pytest.mark.slow), "qwen3-30b-a3b"])
def test_a_mixture_of_experts_gets_its_capacity_and_no_factor_or_slowdown_that_is_not_there(tmp_path, model):
    flags = {"model": model, "tp": 2 if model.startswith("mixtral") else 1, "max_step_tokens": 8192}
    deployment, truth = deployment_of(kv_tokens=150_000, **flags), replace(TRUTH, routing_skew=1)
    record = watch(tmp_path, pages(REQUESTS, deployment, truth), **flags)
    report = record.watch
    assert report.capacity_req_s.low < overloaded_req_s(REQUESTS, deployment, truth) < report.capacity_req_s.high
    assert report.change is None
    assert "bandwidth_efficiency" not in report.measured
    assert "mixture of experts" in record.warnings[0].message
    if model.startswith("mixtral"):  # as in `calibrate`, the MFU includes the experts'
        assert report.measured["mfu"].value == pytest.approx(0.2, rel=0.1)
        assert "expert_mfu" not in report.built_in


@pytest.mark.slow
def test_a_factor_that_was_not_measured_is_not_held_against_the_data_sheet(tmp_path):
    flags = {"model": "deepseek-v3", "dtype": "fp8", "gpu": "h200", "tp": 8}
    fast = replace(TRUTH, bandwidth_efficiency=0.9, kv_efficiency=0.9, mfu=0.45, routing_skew=1)
    record = watch(tmp_path, pages(REQUESTS, deployment_of(**flags), fast), **flags)
    assert record.valid
    assert "factor_above_one" not in codes(record)


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.slow), "sglang"])
def test_speculation_is_modelled_if_its_draft_is_given_and_otherwise_named(tmp_path, engine):
    draft = {"draft_method": "eagle", "draft_tokens": 3}
    deployment = deployment_of(engine, acceptance_length=2.5, **draft)
    scrapes = list(pages(REQUESTS, deployment))
    declared, undeclared = watch(tmp_path, scrapes, **draft), watch(tmp_path, scrapes, slo="ttft.p99=2s")
    assert_finds_the_truth(declared.watch)
    assert declared.watch.capacity_req_s.value == pytest.approx(overloaded_req_s(REQUESTS, deployment), rel=0.1)
    assert (codes(declared), codes(undeclared)) == ([], ["speculative_decoding"])
    assert (undeclared.advice, undeclared.watch.slo_req_s) == ([], None)


def test_counters_of_several_servers_behind_one_address_are_refused(tmp_path, varied):
    other = list(pages(arrivals(pace=0.3), until_s=100))
    record = watch(tmp_path, [pair[number % 2] for number, pair in enumerate(zip(varied, other, strict=False))])
    assert not record.valid
    assert codes(record) == ["mixed_counters"]
    assert not record.watch.measured


@pytest.mark.slow
def test_a_wrong_model_is_invalid(tmp_path, varied):
    record = watch(tmp_path, varied, model="llama-3.1-70b", dtype="fp8", kv_tokens=10_000)
    assert not record.valid
    assert "factor_above_one" in codes(record)


def test_the_record_serves_predictions_comparisons_exports_and_the_report(tmp_path, cli, watched):
    record, folder = watched
    predicted = roofcal.predict(calibration=folder, prompt_tokens=512, output_tokens=2, concurrency=1)
    assert predicted.rows[0].tpot_ms == pytest.approx(17, rel=0.03)
    slower = watch(tmp_path, pages(arrivals(seed=1, pace=0.8), factors=replace(TRUTH, mfu=0.14)))
    assert json.loads(cli("results", "compare", folder, slower.id, "--json").stdout)["verdict"] == "slower"
    factors = record.to_frame("factors").set_index("factor")["value"]
    assert dict(factors) == {name: estimate.value for name, estimate in record.watch.measured.items()}
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("Capacity", "of the roofline", "Mean step time", "SLO holds up to"))
    assert "did not send" in cli("rerun", folder).stderr


def test_verify_derives_the_traffic_again(tmp_path, varied, cli):
    record = watch(tmp_path, varied[:10])
    assert cli("results", "verify", "latest").returncode == 0
    path = tmp_path / "records" / record.id / "windows.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert "watch.traffic.req" in cli("results", "verify", "latest").stdout


class Playback(Session):
    """A live server on a controlled clock. `page_at` gives its metrics, or None while it does not answer."""

    def __init__(self, page_at):
        super().__init__(make_endpoint("127.0.0.1:1"))
        self.page_at, self.time, self.routes = page_at, SimpleNamespace(now_s=0.0), set()

    def get(self, route, timeout_s=0):
        self.routes.add(route)
        page = self.page_at(self.time.now_s) if route == "/metrics" else None
        return (503, b"") if page is None else (200, page.encode())

    def watch(self, folder, duration_s, **hooks):
        def sleep(seconds):
            self.time.now_s += seconds

        options = WatchOptions.parse(url="127.0.0.1:1", archive=folder, **DECLARED)
        return run_watch(options, source=Live([self], duration_s, 2, lambda: self.time.now_s, sleep), **hooks)


@pytest.mark.slow
def test_a_live_watch_survives_a_restart_missed_scrapes_and_strange_pages(tmp_path, varied):
    restarted = dict(pages([(at_s - 160, *lengths) for at_s, *lengths in REQUESTS if at_s > 160], until_s=140))
    strange = 'vllm:new_metric{a="b"} 3\nvllm:generation_tokens_total{ 5\nvllm:num_preemptions_total NaN\n<html>\n'

    def page_at(now_s):
        if 60 < now_s < 70 or 150 < now_s < 160:
            return None
        page = dict(varied)[START_S + now_s] if now_s < 160 else restarted[START_S + now_s - 160]
        return page[: page.index("vllm:prompt_tokens_total")] if now_s == 100 else page + strange

    server, lines, updates = Playback(page_at), [], []
    record = server.watch(tmp_path, 300, progress=lines.append, on_refit=lambda so_far: updates.append(so_far.watch))
    assert (record.watch.restarts, record.watch.missed_scrapes) == (1, 9)
    assert codes(record) == ["server_restarted", "scrapes_skipped"]
    assert record.valid
    assert_finds_the_truth(record.watch)
    assert sum("req/s" in line for line in lines) > 25
    assert updates[2].capacity_req_s
    assert not any("completions" in route for route in server.routes)


def test_ctrl_c_keeps_what_was_watched(tmp_path, varied):
    def page_at(now_s):
        if now_s > 20:
            raise KeyboardInterrupt
        return dict(varied)[START_S + now_s]

    with pytest.raises(Interrupted) as stopped:
        Playback(page_at).watch(tmp_path, 300)
    assert stopped.value.record.status == "interrupted"
    assert stopped.value.record.watch.duration_s == 20


def test_memory_is_bounded_and_loses_no_count(monkeypatch):
    monkeypatch.setattr(windows, "MOST_WINDOWS", 50)
    kept = windows.Windows()
    for number in range(1000):
        kept.add(windows.MetricsWindow(number % 2, 4 * (number // 2), 4 * (number // 2) + 4, seconds=4, prompts=number))
    assert len(list(kept)) <= 50
    assert windows.total(kept).prompts == 999 * 500


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "one source"),
        (("--url", "a:1", "--scrapes", "x"), "one source"),
        (("--url", "a:1", "--selector", 'job="x"'), "--selector is for --prometheus"),
        (("--scrapes", "x", "--interval", 5), "--interval is for --url"),
        (("--url", "127.0.0.1:1", "--url", "http://127.0.0.1:1/metrics"), "twice"),
        (("--prometheus", "127.0.0.1:1", "--end", "noon"), "--end cannot be"),
        (("--scrapes", "absent"), "absent"),
    ],
)
def test_bad_input_is_named_and_leaves_no_record(cli, tmp_path, flags, said):
    done = cli("watch", *flags, *FLAGS)
    assert done.returncode == 2
    assert said in done.stderr
    assert not list(tmp_path.glob("records/*"))


@pytest.mark.slow
def test_over_http_it_counts_what_another_client_sent_and_sends_nothing(served_url, tmp_path, cli):
    def send_once(line):
        if line.startswith("watching"):
            body = {"prompt": list(range(100)), "max_tokens": 5}
            assert httpx.post(f"{served_url}/v1/completions", json=body, trust_env=False).status_code == 200

    record = roofcal.watch(url=served_url, duration=0.6, interval=0.2, archive=tmp_path, progress=send_once)
    traffic = record.watch.traffic
    assert (traffic.requests, traffic.prompt_tokens, traffic.output_tokens) == (1, 100, 5)
    assert record.simulated
    assert record.conditions["gpu"].value == "h100-sxm"
    assert "vllm:time_to_first_token_seconds_count 1.0\n" in httpx.get(f"{served_url}/metrics", trust_env=False).text
    assert "shows no metrics" in cli("watch", "--url", f"{served_url}/elsewhere").stderr
