"""What `plan` searches beyond TP, the command that it prints, and its price for a day."""

import pytest

from tests.harness.answers import ROOFLINE, ask, refusal, store, text

SMALL = "--rate 200 --prompt-tokens 1k --output-tokens 10 --gpu h100 --dtype bf16 --kv-dtype bf16 --tp 1 --price 2"
ONE_POOL = f"{SMALL} --no-pools"


@pytest.fixture
def plan(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    return lambda flags, asker=ask: asker(cli, f"plan --calibration latest {flags}")


def test_a_model_too_large_for_a_node_gets_a_plan_and_its_command(plan):
    answer = plan("--model deepseek-v3 --gpu h100 --kv-dtype bf16 --rate 1 --output-tokens 5 --pp 1 --no-pools")
    (best,) = answer["plans"]
    assert (best["gpus"], best["quantized"]) == (16, [])
    assert answer["serve_command"].startswith("vllm serve deepseek-ai/DeepSeek-V3 ")
    assert "--max-model-len 1024 --nnodes 2" in answer["serve_command"]
    assert {it["tp"] for it in answer["ruled_out"] if it["cause"] == "memory"} >= {1, 2, 4, 8}


def test_what_a_flag_fixes_is_not_searched(plan):
    answer = plan(
        "--model qwen3-30b-a3b --gpu h200 --dtype bf16 --kv-dtype bf16 --rate 1 --output-tokens 5 --ep 4 --no-pools"
    )
    tried = [*answer["ruled_out"], *(it["deployment"] for it in answer["plans"])]
    assert {(it["tp"], it["ep"], it["kv_dtype"]) for it in tried} == {(4, 4, "bf16"), (8, 4, "bf16")}


def test_a_narrow_kv_cache_is_ranked_only_where_it_saves_and_is_marked(plan):
    flags = "--gpu h100 --dtype bf16 --tp 1 --no-pools"
    assert [it["deployment"]["kv_dtype"] for it in plan(f"{flags} --rate 1 --output-tokens 5")["plans"]] == ["bf16"]
    answer = plan(f"{flags} --rate 4 --prompt-tokens 8k --output-tokens 1k")
    assert [it["quantized"] for it in answer["plans"]] == [["kv_cache"], []]
    assert "--kv-cache-dtype fp8" in answer["serve_command"]


def test_pools_pay_where_a_prefill_would_break_the_itl(plan):
    # A prompt of 1,000 tokens stalls a batch for 29 ms. A GPU prefills 35 a second, so 100 need four at 90%.
    flags = f"{SMALL} --rate 100 --slo itl.p99=15ms"
    answer = plan(flags)
    pooled = answer["pools"]["plan"]
    assert (pooled["deployment"]["prefill_workers"], pooled["deployment"]["decode_workers"]) == (4, 1)
    assert answer["pools"]["pays"]
    assert pooled["usd_per_hour"] == 10 < answer["plans"][0]["usd_per_hour"]
    only = plan(f"{flags} --pools")
    assert only["plans"][0]["deployment"] == pooled["deployment"]
    assert "kv_producer" in only["prefill_serve_command"]
    assert "kv_consumer" in only["serve_command"]
    assert "--prefill-workers 4 --decode-workers 1" in only["verify_command"]


def test_pools_do_not_pay_where_one_gpu_is_enough(plan):
    assert plan(f"{SMALL} --rate 1")["pools"] == {"pays": False, "plan": None, "from_usd_per_hour": 4}


def test_a_fixed_ratio_is_replicated(plan):
    (best,) = plan(f"{SMALL} --prefill-workers 2 --decode-workers 1")["plans"]
    assert (best["deployment"]["replicas"], best["gpus"]) == (4, 12)  # 200 / (90% of 2 x 35) is 3.2


def test_an_engine_that_would_refuse_the_prompts_gets_chunked_prefill(plan):
    answer = plan(f"{ONE_POOL} --engine trtllm --rate 0.1 --prompt-tokens 9k --dtype fp8 --kv-dtype fp8")
    flags = "--tp_size 1 --kv_cache_dtype fp8 --max_seq_len 16384 --enable_chunked_prefill"
    assert answer["serve_command"] == f"trtllm-serve /path/to/llama-3.1-8b-fp8 {flags}"


def test_a_day_is_priced_for_a_fixed_fleet_and_an_autoscaled_one(plan, tmp_path):
    # At 90% of 34.4 req/s a GPU, 200, 100 and 20 req/s need 7, 4 and 1 GPUs.
    answer = plan(f"{ONE_POOL} --daily-profile 0,10%,100%,50%")
    day = answer["daily"]
    assert [(it["start_hour"], it["rate"], it["gpus"]) for it in day["periods"]] == [
        (0, 0, 1),
        (6, 20, 1),
        (12, 200, 7),
        (18, 100, 4),
    ]
    assert (day["fixed"]["usd_per_day"], day["autoscaled"]["usd_per_day"]) == (7 * 24 * 2, 13 * 6 * 2)
    assert day["autoscaled"]["usd_per_mtok"] == pytest.approx(156 / (320 * 6 * 3600 * 10 / 1e6))
    assert answer["utilization"] == pytest.approx(0.4)
    (tmp_path / "day.csv").write_text("Hour;RPS\n6 pm;20\n09:30;200\n")
    said = plan(f"{ONE_POOL.removeprefix('--rate 200')} --daily-profile day.csv", text)
    assert "7 from 09:30, 1 from 18:00" in said
    assert f"{2 * (7 * 8.5 + 15.5):.2f}" in said


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--rate 1 --prefill-workers 2", "both, or neither"),
        ("--rate 1 --no-pools --prefill-tp 2", "--no-pools"),
        ("--rate 1 --prefill-tp 3", "--prefill-tp"),
        ("--rate 1 --ep 2", "has none"),
        ("--rate 1 --pools --engine llamacpp", "no separate pools"),
        ("--daily-profile 10%,50%", "--rate"),
        ("--rate 1 --daily-profile 10%,50", "mixes"),
        ("--rate 1 --daily-profile 0,0", "traffic in some"),
        ("--rate 1 --daily-profile 1,-2", "--daily-profile"),
        ("--rate 1 --daily-profile 1,2 --utilization 50%", "Leave one out"),
        ("--rate 1 --daily-profile none.csv", "cannot read"),
    ],
)
def test_refusals(plan, flags, said):
    assert said in plan(flags, refusal)


@pytest.mark.parametrize(
    ("rows", "said"),
    [("hour,rate\n1,5\n1,6", "twice"), ("hour,rate\n25,5\n1,6", "time of day"), ("when,rate\n1,5\n2,6", "named hour")],
)
def test_a_doubtful_day_is_refused(plan, tmp_path, rows, said):
    (tmp_path / "day.csv").write_text(rows)
    assert said in plan("--daily-profile day.csv", refusal)
