import subprocess
import sys

import pytest

from roofcal.harness.answer.predict import PredictOptions, run_predict
from tests.harness.answers import ask, refusal, text

H100_8B = "predict --gpu h100 --model llama-3.1-8b"
TEXTBOOK = f"{H100_8B} --first-order"


def worked(value):
    """A figure worked by hand for Llama 3.1 8B on an H100 SXM, good to 0.5%."""
    return pytest.approx(value, rel=0.005)


@pytest.mark.parametrize(
    ("concurrency", "figures"),
    [
        (16, (6.421, 1605, 9.967, 0.212, 0.519)),
        (64, (13.25, 3312, 19.32, 0.437, 0.252)),
        (128, (16.10, 4026, 31.80, 0.531, 0.207)),
    ],
)
def test_first_order_gives_the_worked_curve(cli, concurrency, figures):
    line = f"{TEXTBOOK} --prompt-tokens 1000 --output-tokens 250 --price 3 --concurrency {concurrency}"
    (row,) = ask(cli, line)["rows"]
    assert [row[key] for key in ("req_s", "output_tok_s", "tpot_ms", "prefill_share", "usd_per_mtok")] == worked(
        figures
    )
    assert (row["concurrency"], row["bound"]) == (concurrency, "bandwidth")


def test_first_order_gives_the_other_worked_figures(cli):
    long = ask(cli, f"{TEXTBOOK} --prompt-tokens 2048 --output-tokens 1")
    assert (long["kv_bytes_per_token"], long["max_batch"]) == (131_072, 208)
    assert long["single_stream"]["tok_s"] == worked(143.6)
    usual = ask(cli, f"{TEXTBOOK} --prompt-tokens 1k")["single_stream"]
    assert (usual["prefill_tok_s"], usual["ttft_ms"]) == worked((30_300, 1e6 / 30_300))
    assert ask(cli, f"{TEXTBOOK} --training --mfu 0.4")["training"]["tok_s_per_gpu"] == worked(8211)


def test_the_screen_shows_the_worked_figures(cli):
    shown = text(cli, f"{TEXTBOOK} --prompt-tokens 2048 --output-tokens 1")
    assert all(
        figure in shown for figure in ("131,072 bytes", "143.6 tok/s", "208, limited by the KV cache", "first order")
    )


def test_a_rate_is_solved_for_its_batch(cli):
    light, sustained, too_much = ask(cli, f"{TEXTBOOK} --rate 0.01,13.25,25")["rows"]
    assert (sustained["concurrency"], sustained["tpot_ms"]) == worked((64, 19.32))
    assert sustained["in_flight"] == worked(13.25 * (0.033 + 250 * 0.01932))  # Little's law
    assert (light["req_s"], light["tpot_ms"]) == worked((0.01, 6.91))  # 16.2 GB at 2.345 TB/s
    assert (too_much["saturated"], too_much["bound"], too_much["ttft_ms"]) == (True, "capacity", None)
    assert 16.1 < too_much["req_s"] < 25


def test_clients_beyond_the_largest_batch_queue(cli):
    answer = ask(cli, f"{TEXTBOOK} --prompt-tokens 1923 --output-tokens 250 --concurrency 208,416")
    full, over = answer["rows"]
    assert (over["bound"], over["output_tok_s"]) == ("capacity", full["output_tok_s"])
    assert over["ttft_ms"] == worked(full["ttft_ms"] + 208 / full["req_s"] * 1e3)
    assert answer["regimes"][-1] == {"bound": "capacity", "from_concurrency": 209}


def test_the_ceiling_changes_where_the_two_times_cross(cli):
    # At a context of 20, a sequence adds 32.50 µs of compute and 1.118 µs of reading to 6,849 µs of weights.
    answer = ask(cli, f"{TEXTBOOK} --prompt-tokens 10 --output-tokens 20 --concurrency 218,219")
    assert [row["bound"] for row in answer["rows"]] == ["bandwidth", "compute"]
    assert answer["regimes"][1] == {"bound": "compute", "from_concurrency": 219}


def test_cost_counts_every_gpu_and_the_idle_time(cli):
    line = f"{TEXTBOOK} --tp 2 --replicas 3 --concurrency 48 --price $3 --utilization 25%"
    answer = ask(cli, line)
    # Twice the speed for each replica at twice the price: the cost of one card at a batch of 16, four times over.
    assert (answer["usd_per_hour"], answer["rows"][0]["usd_per_mtok"]) == worked((18, 4 * 0.519))


def test_what_if_in_first_order(cli):
    answer = ask(cli, f"{TEXTBOOK} --prompt-tokens 2048 --output-tokens 1")
    changes = {row["change"]: row for row in answer["what_if"]}
    assert changes["kv_dtype"]["max_batch"] == 416
    assert changes["gpu"]["value"] == "h200-sxm"
    assert changes["gpu"]["stream_tok_s"] == worked(143.6 * 4800 / 3350)
    assert changes["dtype"]["stream_tok_s"] == worked(0.7 * 3350 / (8.03 + 0.268))


@pytest.mark.parametrize(
    ("workload", "factor", "bound"),
    [
        ("--prompt-tokens 10 --output-tokens 1k --concurrency 1", "bandwidth_efficiency", "bandwidth"),
        ("--prompt-tokens 4k --output-tokens 30k --concurrency 16", "bandwidth_efficiency", "bandwidth"),
        ("--prompt-tokens 16k --output-tokens 5 --concurrency 8", "mfu", "compute"),
    ],
)
def test_the_factor_that_matters_follows_the_workload(cli, workload, factor, bound):
    answer = ask(cli, f"{H100_8B} {workload}")
    assert (answer["matters_most"], answer["rows"][0]["bound"]) == (factor, bound)


def test_the_default_curve_ends_at_the_largest_batch_and_the_memory_adds_up(cli):
    answer = ask(cli, H100_8B)
    assert (answer["fits"], answer["factors"]["source"]) == (True, "builtin")
    assert [answer["rows"][end]["concurrency"] for end in (0, -1)] == [1, answer["max_batch"]]
    assert not any(row["saturated"] or row["usd_per_mtok"] for row in answer["rows"])
    memory = answer["memory"]
    assert (memory.pop("total_bytes"), memory["weight_bytes"]) == worked((sum(memory.values()), 16.06e9))


def test_a_model_that_does_not_fit_is_an_answer_with_a_way_out(cli):
    line = "predict --gpu h100 --model llama-3.1-70b --dtype fp16"
    answer = ask(cli, line)
    assert (answer["fits"], answer["max_batch"], answer["rows"]) == (False, 0, [])
    assert {"tp": "2"}.items() <= {row["change"]: row["value"] for row in answer["what_if"] if row["max_batch"]}.items()
    assert "131 GiB per GPU, out of 79.6 GiB" in text(cli, line)  # 141 and 85.5 GB
    assert "less than one request" in text(cli, f"{H100_8B} --prompt-tokens 1M")


def test_training_days_and_cost(cli):
    line = f"{H100_8B} --training --mfu 40% --train-tokens 15T --gpus 1,024 --goodput 90% --price 2"
    run = ask(cli, line)["training"]
    assert run["days"] == worked(15e12 / (8211 * 1024 * 0.9) / 86_400)
    assert run["usd"] == worked(run["days"] * 24 * 1024 * 2)
    assert "for 15T tokens" in text(cli, line)


def test_training_counts_attention_and_the_optimiser(cli):
    answer = ask(cli, f"{H100_8B} --training --prompt-tokens 8192")
    assert answer["training"]["token_flops"] == worked(6 * 7.505e9 + 6 * 32 * 8192 * 4096)
    assert (answer["fits"], answer["training"]["min_gpus"]) == (False, 2)  # 16 bytes a parameter is 128 GB


@pytest.mark.parametrize("model", ["Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct"])
def test_names_and_numbers_as_people_type_them(cli, model):
    typed = ask(cli, f"predict --gpu H100 --model {model} --prompt-tokens 8k --concurrency '1, 16' --mfu 50%")
    assert typed == ask(cli, f"{H100_8B} --prompt-tokens 8000 --concurrency 1,16 --mfu 0.5")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu h10", "Did you mean h100"),
        ("--model llama-3.1-9b", "Did you mean llama-3.1-8b"),
        ("--tp 3", "does not divide"),
        ("--tp 0", "--tp"),
        ("--prompt-tokens 0", "--prompt-tokens"),
        ("--output-tokens -5", "--output-tokens"),
        ("--concurrency nan", "--concurrency"),
        ("--concurrency 1e30", "too large"),
        ("--rate 0", "--rate"),
        ("--rate 1 --concurrency 1", "one of them"),
        ("--mfu 50", "Did you mean 50%"),
        ("--bandwidth-efficiency 0", "--bandwidth-efficiency"),
        ("--price inf", "--price"),
        ("--utilization 0.5", "Add --price"),
        ("--max-batch 0", "--max-batch"),
        ("--goodput 0.9", "Add --training"),
        ("--training --rate 1", "about serving"),
        ("--calibration nowhere", "no record"),
        ("--series a", "--calibration"),
    ],
)
def test_refusals(cli, flags, said):
    assert said in refusal(cli, f"{H100_8B} {flags}")


def test_python_callers_pass_plain_numbers():
    options = PredictOptions(gpu="h100", model="llama-3.1-8b", concurrency=[16, 64], price=3.0, first_order=True)
    assert [row.usd_per_mtok for row in run_predict(options).rows] == worked([0.519, 0.252])


def test_predict_and_check_load_nothing_heavy():
    script = (
        "import sys; from roofcal.harness.cli import app\n"
        "for line in ('predict', 'check --tok-s 9 --dtype bf16 --concurrency 1 --prompt-tokens 9 --output-tokens 9'):\n"
        "    app([*line.split(), '--gpu', 'h100', '--model', 'llama-3.1-8b'], standalone_mode=False)\n"
        "sys.exit(' '.join({'torch', 'scipy', 'pandas', 'matplotlib', 'httpx'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_uncalibrated_answer_has_the_models_own_error_and_so_has_its_cost(cli):
    light, heavy = ask(cli, f"{H100_8B} --rate 1,20 --price 2")["rows"]
    for name in ("tpot_ms", "ttft_ms"):
        assert (
            light["intervals"][name]["low"] < 0.9 * light[name] < 1.2 * light[name] < light["intervals"][name]["high"]
        )
    # A light load is served whatever the error, and so has a known cost. A heavy one may not be.
    assert list(light["intervals"]["usd_per_mtok"].values()) == pytest.approx([light["usd_per_mtok"]] * 2)
    assert heavy["intervals"]["ttft_ms"]["high"] is None
    assert heavy["intervals"]["usd_per_mtok"]["high"] > heavy["usd_per_mtok"]


def test_predict_and_plan_route_alike(cli):
    line = "--gpu h100 --model llama-3.1-8b --dtype fp8 --tp 1 --prompt-tokens 4k --output-tokens 250 --rate 100"
    line += " --kv-dtype bf16"
    best = ask(cli, f"plan {line} --slo ttft.p99=150ms")["plans"][0]
    fleet = f"predict {line} --replicas {best['deployment']['replicas']}"
    assert ask(cli, fleet)["rows"][0]["ttft_ms"] == pytest.approx(best["ttft_ms"]["mean"], rel=0.1)
    assert "round-robin" in text(cli, fleet)


@pytest.mark.parametrize(("engine", "flag"), [("sglang", "--max-running-requests"), ("trtllm", "--max_batch_size")])
def test_a_batch_limit_is_named_by_the_engines_own_flag(cli, engine, flag):
    shown = cli("predict", "--gpu", "h100", "--model", "llama-3.1-8b", "--engine", engine, "--max-batch", 8).stdout
    assert flag in shown
    assert "--max-num-seqs" not in shown


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [("--engine trtllm", True), ("--engine trtllm --chunked-prefill", False), ("--engine sglang", False)],
)
def test_a_prompt_that_the_engine_would_refuse_is_named(cli, flags, is_refused):
    answer = ask(cli, f"predict --gpu h100 --model llama-3.1-8b --prompt-tokens 30k --concurrency 1 {flags}")
    assert ("beyond_token_budget" in [warning["code"] for warning in answer["warnings"]]) == is_refused


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_replies_of_one_token_obey_littles_law(cli, engine):
    lengths = "--prompt-tokens 7000 --output-tokens 1 --concurrency 16,64"
    for row in ask(cli, f"predict --gpu h100 --model llama-3.1-8b --engine {engine} {lengths}")["rows"]:
        assert row["ttft_ms"] / 1e3 * row["req_s"] == pytest.approx(row["concurrency"], rel=0.02)
