import csv
import json

import pytest

from tests.schemas import checked

VLLM = {
    "model_id": "meta-llama/Llama-3.1-8B-Instruct",
    "num_prompts": 400,
    "request_rate": "inf",
    "max_concurrency": 8,
    "completed": 400,
    "total_input_tokens": 400_000,
    "total_output_tokens": 80_000,
    "request_throughput": 4.5,
    "output_throughput": 900.0,
    "mean_ttft_ms": 90.0,
    "median_ttft_ms": 88.0,
    "p99_ttft_ms": 99.0,
    "mean_tpot_ms": 8.5,
    "median_tpot_ms": 8.5,
    "p99_tpot_ms": 8.8,
    "generated_texts": ["private words"],
}
NO_LIMIT, TPOT = {"max_concurrency": None}, ("mean", "median", "p99")
CARD = ("--gpu", "h100", "--tp", "1", "--dtype", "bf16", "--engine", "vllm")


@pytest.fixture
def imported(cli, tmp_path):
    def run(content, *flags):
        path = tmp_path / "result.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return cli("results", "import", path, "--json", *flags)

    return run


def latest(cli):
    return checked("record", cli("results", "show", "--json"))


def test_conditions_come_from_the_file_and_the_flags(cli, imported, tmp_path):
    (entry,) = checked("results-import", imported(VLLM, *CARD, "--replicas", "2", "--price", "1.62"))["records"]
    record = latest(cli)
    sources = {key: (c["value"], c["source"]) for key, c in record["conditions"].items()}
    assert sources["gpu"] == ("h100-sxm", "declared")
    assert sources["model"] == ("llama-3.1-8b", "detected")
    assert sources["prompt_tokens"] == (1000, "detected")
    assert sources["kv_dtype"] == (None, "unknown")
    assert (entry["output_tok_s"], record["runs"][0]["concurrency"]) == (900, 8)
    assert record["runs"][0]["usd_per_mtok"] == pytest.approx(1)  # 3.24 dollars for 3.24 million tokens an hour
    assert not any(b"private words" in path.read_bytes() for path in (tmp_path / entry["path"]).iterdir())


@pytest.mark.parametrize(
    ("change", "load", "warnings"),
    [
        ({"max_concurrency": None}, ("offline", None, None), []),
        ({"request_rate": 5, "max_concurrency": None}, ("open", 5, None), []),
        ({"request_rate": 5}, ("open", 5, None), [("client_cap", False)]),
        ({"completed": 300}, ("closed", None, 8), [("failed_requests", True)]),
        ({"output_throughput": 9e6}, ("closed", None, 8), [("above_ceiling", True)]),
    ],
)
def test_the_load_and_its_judgement(cli, imported, change, load, warnings):
    imported(VLLM | change, *CARD)
    record = latest(cli)
    run = record["runs"][0]
    assert (record["conditions"]["load"]["value"], run["rate"], run["concurrency"]) == load
    assert [(warning["code"], warning["invalidates"]) for warning in run["warnings"]] == warnings
    assert record["valid"] == (not any(invalidates for _, invalidates in warnings))


def test_appended_results_feed_compare_and_fit(cli, imported, tmp_path):
    slower = {key: value * 1.2 if key.endswith("_ms") else value for key, value in VLLM.items()}
    assert len(json.loads(imported("\n".join(map(json.dumps, (VLLM, VLLM, slower))), *CARD).stdout)["records"]) == 3
    verdicts = [
        json.loads(cli("results", "compare", "latest~2", name, "--json").stdout)["verdict"]
        for name in ("latest~1", "latest")
    ]
    assert verdicts == ["same", "slower"]
    cli("results", "export", "latest~1", "--out", "runs.csv")
    done = cli("fit", "runs.csv", "--out", "fitted.csv", "--json")
    checked("fit", done)
    (row,) = csv.DictReader((tmp_path / "fitted.csv").read_text().splitlines())
    assert float(row["predicted_tpot_ms"]) == pytest.approx(8.5, rel=0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("gpu,model\n", "is not a result"),
        ({"format_version": 1}, "is not a result"),
        ([7], "is not a result"),
        ({"benchmarks": []}, "holds no benchmark"),
        ({"benchmarks": [3]}, "lacks the number of requests"),
        (json.dumps(VLLM)[:90], "line 1, column"),
        (VLLM | {"mean_ttft_ms": -1}, "mean_ttft_ms cannot be '-1'"),
        (VLLM | {"completed": [1]}, "completed cannot be"),
        ({"aiperf_version": "1", "request_latency": {"unit": "kg"}}, "not a unit of time"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_stored(imported, tmp_path, content, message):
    (tmp_path / "good.json").write_text(json.dumps(VLLM))
    done = imported(content, "good.json")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
    assert not (tmp_path / "records").exists()


# As the files state them: rate or clients, output tokens a second, median TTFT and TPOT in ms. 0 is none.
@pytest.mark.parametrize(
    ("name", "load", "tok_s", "ttft_ms", "tpot_ms"),
    [
        ("vllm_0.35.0_local.json", 5, 384.1, 57.2, 10.00),
        ("aiperf_0.13.0_local.json", 5, 376.6, 53.3, 10.00),
        ("guidellm_0.8.1_local.json", 5, 490.7, 55.3, 10.01),
        ("inference-perf_0.7.0_local.json", 5, 348.2, 51.8, 10.00),
        ("vllm_1p3d_conc32_in2048_out128_20250923_033843.json", 32, 2810.1, 211.5, 7.834),
        ("mlperf_v4.1_h100x8_llama2-70b_Server_mlperf_log_summary.txt", 75, 21605.79, 273.0, 156.4),
        ("mlperf_v4.1_h100x8_llama2-70b_Offline_mlperf_log_summary.txt", 0, 24524.9, 0, 0),
    ],
)
def test_the_tools_own_files(cli, shared, name, load, tok_s, ttft_ms, tpot_ms):
    assert cli("results", "import", shared / "data" / "peer-results" / name).returncode == 0
    record = latest(cli)
    (run,) = record["runs"]
    medians = [run[metric]["p50"] if run[metric] else 0 for metric in ("ttft_ms", "tpot_ms")]
    assert [run["rate"] or run["concurrency"] or 0, run["output_tok_s"], *medians] == pytest.approx(
        [load, tok_s, ttft_ms, tpot_ms], rel=1e-3
    )
    assert (record["valid"], [warning["code"] for warning in record["warnings"]]) == (True, ["unknown_conditions"])


def test_a_cost_on_an_unknown_number_of_gpus_says_so(cli, imported):
    imported(VLLM, "--gpu", "h100", "--dtype", "bf16", "--price", "2")
    record = latest(cli)
    assert [warning["code"] for warning in record["warnings"]] == ["unknown_conditions", "one_gpu_assumed"]
    assert record["warnings"][0]["message"].endswith("Import it with --tp.")
    assert record["conditions"]["cost.usd_per_gpu_hour"]["value"] == 2


SGLANG = {key: value for key, value in VLLM.items() if key not in ("model_id", "num_prompts")} | {
    "request_rate": float("inf"),
    "mean_e2e_latency_ms": 90 + 199 * 8.5,
    "server_info": {"model_path": "meta-llama/Llama-3.1-8B", "tp_size": 2, "api_key": "hush"},
    "accept_length": 2.5,
}
# 600 replies of 101 tokens, each 50 ms + 100 x 10 ms long.
STAGE = {
    "load_summary": {"count": 600, "requested_rate": 10, "send_duration": 60, "schedule_delay": {"mean": 0.001}},
    "successes": {
        "count": 600,
        "latency": {
            "request_latency": {"mean": 1.05},
            "time_to_first_token": {"mean": 0.05},
            "time_per_output_token": {"mean": 0.01, "median": 0.01, "p99": 0.011},
        },
        "throughput": {"requests_per_sec": 9.8, "output_tokens_per_sec": 990},
        "output_len": {"mean": 101},
    },
    "failures": {"count": 0},
}


def stage(load=None, **successes):
    return STAGE | {"load_summary": load or STAGE["load_summary"], "successes": STAGE["successes"] | successes}


@pytest.mark.parametrize(
    ("content", "codes", "valid"),
    [
        (STAGE, [], True),
        (stage(throughput={"requests_per_sec": 6, "output_tokens_per_sec": 606}), ["saturated"], True),
        (stage(STAGE["load_summary"] | {"schedule_delay": {"mean": 3}}), ["client_lag"], False),
        (stage({"count": 600}), ["several_stages"], False),
        (stage(count=700), ["contradicts_itself"], False),
        (VLLM | {"request_rate": 4, "max_concurrency": None, "ramp_up_strategy": "linear"}, ["several_stages"], True),
        (VLLM | {"output_throughput": 2000}, ["contradicts_itself"], False),
        (VLLM | {"duration": 200}, ["contradicts_itself"], False),
        (VLLM | {"num_prompts": 300}, ["contradicts_itself"], False),
        (VLLM | {"p99_ttft_ms": 50}, ["contradicts_itself"], False),
        (VLLM | {"mean_e2el_ms": 80}, ["contradicts_itself"], False),
        (VLLM | {"mean_e2el_ms": 1780, "max_concurrency": 2}, ["contradicts_itself"], False),
        (VLLM | {"max_concurrency": 2}, ["contradicts_itself"], False),
        (VLLM | NO_LIMIT | {f"{name}_tpot_ms": 1000 for name in TPOT}, ["contradicts_itself"], False),
        (VLLM | NO_LIMIT | {"request_rate": 0.5}, ["contradicts_itself"], False),
        (VLLM | {f"{name}_tpot_ms": 0.002 for name in TPOT}, ["buffered_stream"], True),
        (SGLANG | {"errors": [""] * 400}, [], True),
        (SGLANG | {"errors": [""] * 400 + ["Bad Request"] * 9}, ["failed_requests"], False),
        (SGLANG | {"request_rate": "trace", "max_concurrency": None}, ["failures_unknown"], True),
    ],
)
def test_a_file_is_checked_against_itself(cli, imported, content, codes, valid):
    assert imported(content).returncode == 0
    record = latest(cli)
    assert ([warning["code"] for warning in record["runs"][0]["warnings"]], record["valid"]) == (codes, valid)
    assert record["runs"][0]["saturated"] == ("saturated" in codes)


def test_a_tpot_that_the_latencies_rule_out_is_withheld(cli, imported):
    imported(stage(output_len={"mean": 51}))
    (run,) = latest(cli)["runs"]
    assert (run["tpot_ms"], run["valid"]) == (None, False)
    assert "TPOT of 10.0 ms, but its latencies and lengths give 20.0 ms" in run["warnings"][0]["message"]


def test_sglangs_file_is_its_own_and_counts_no_failures(cli, imported):
    imported(SGLANG)
    record = latest(cli)
    told = [record["conditions"][key]["value"] for key in ("source.tool", "engine", "tp", "source.unused_fields")]
    assert told == ["SGLang bench_serving", "sglang", 2, "generated_texts, accept_length"]
    assert (record["runs"][0]["requests"]["failed"], "hush" in json.dumps(record)) == (0, False)
    assert "400 requests ok, failures unknown" in cli("results", "show").stdout
    assert cli("results", "report").returncode == 0


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("stage2", {"contradicts_itself"}),
        ("stage5_overloaded", {"contradicts_itself", "client_lag", "saturated"}),
        ("summary", {"several_stages", "contradicts_itself", "client_lag"}),
    ],
)
def test_published_files_that_are_not_sound_say_so(cli, shared, name, codes):
    cli("results", "import", shared / "data/today/peer-results" / f"{name}.json")
    record = latest(cli)
    assert ({warning["code"] for warning in record["runs"][0]["warnings"]}, record["valid"]) == (codes, False)


def test_uncounted_failures_are_an_integer_in_json_and_unknown_to_a_reader(cli, imported):
    imported(SGLANG)
    assert "failures unknown" in cli("results", "show").stdout
    assert latest(cli)["runs"][0]["requests"] == {"scheduled": 400, "ok": 400, "failed": 0, "failures_known": False}
    header, row = (line.split(",") for line in cli("results", "export").stdout.splitlines()[:2])
    assert dict(zip(header, row, strict=False)).get("requests_failed", "") == ""


@pytest.mark.parametrize(
    ("flags", "valid"),
    [
        # 141 GB of weights fit on two H100s and not on one.
        ("--gpu h100 --tp 1", False),
        ("--gpu h100 --tp 1 --pp 4", True),
        # 900 tok/s at 139 GFLOP a token are 125 TFLOP/s, and a GPU of this sheet has 100.
        ("--gpu slow.json --tp 1", False),
        ("--gpu slow.json --tp 1 --prefill-workers 1 --decode-workers 2", True),
    ],
)
def test_the_ceiling_counts_pipeline_stages_and_decode_workers(cli, imported, tmp_path, flags, valid):
    (tmp_path / "slow.json").write_text('{"tflops": {"bf16": 100}, "bandwidth_gb_s": 8000, "memory_gb": 288}')
    assert imported(VLLM, "--model", "llama-3.1-70b", "--dtype", "bf16", *flags.split()).returncode == 0
    assert latest(cli)["valid"] == valid
