import csv

import pytest

from roofcal.harness.answer.check import run_check
from roofcal.harness.flags.answer import CheckOptions
from tests.harness.answers import ROOFLINE, ask, refusal, store, text

LLAMA_70B = "--model llama-3.1-70b --dtype fp8"
SHORT = "--prompt-tokens 128 --output-tokens 128"


@pytest.mark.parametrize(
    ("gpu", "claims", "ceiling"), [("h100", (115, 135), 48), ("h200", (160, 185), 69), ("b200", (300, 360), 111)]
)
def test_one_stream_cannot_beat_the_bandwidth(cli, gpu, claims, ceiling):
    for claim in claims:
        line = f"check --tok-s {claim} --gpu {gpu} {LLAMA_70B} --concurrency 1"
        answer = ask(cli, line)
        assert (answer["verdict"], answer["missing"]) == ("impossible", ["prompt_tokens", "output_tokens"])
        assert answer["ceiling_tok_s"] == pytest.approx(ceiling, rel=0.01)
        assert answer["implied_mbu"] == pytest.approx(claim / ceiling, rel=0.01)
        assert "speculative decoding" in answer["explanations"][0]
        assert ask(cli, f"{line} {SHORT} --speculative 4")["verdict"] == "plausible"


def test_a_model_that_does_not_fit_is_impossible_at_any_speed(cli):
    line = "check --tok-s 16 --gpu h100 --model llama-3.1-70b --dtype fp16"
    answer = ask(cli, line)
    assert (answer["verdict"], answer["ceiling_tok_s"]) == ("impossible", 0)
    assert "141 GB" in text(cli, line)
    assert ask(cli, f"{line} --tp 2")["verdict"] == "underspecified"
    assert ask(cli, f"check --tok-s 1 --gpu h100 {LLAMA_70B} --prompt-tokens 1M")["verdict"] == "impossible"


@pytest.mark.parametrize(
    ("claim", "verdict"), [(35, "plausible"), (45, "plausible"), (62, "implausible"), (67, "impossible")]
)
def test_405b_on_a_node(cli, claim, verdict):
    # Eight cards read 26.8 TB/s, and a step streams 404 GB: 66.4 steps a second.
    line = f"check --tok-s {claim} --gpu h100 --tp 8 --model llama-3.1-405b --dtype fp8 --concurrency 1 {SHORT}"
    assert ask(cli, line)["verdict"] == verdict
    assert text(cli, line).startswith(verdict.capitalize())


def test_a_bare_figure_is_underspecified_unless_nothing_could_give_it(cli):
    answer = ask(cli, "check --tok-s 800 --gpu h100 --model llama-3.1-70b --price 3")
    assert answer["verdict"] == "underspecified"
    assert answer["missing"] == ["dtype", "concurrency", "prompt_tokens", "output_tokens"]
    assert answer["usd_per_mtok"] == pytest.approx(1.04, rel=0.005)
    # 1,979 TFLOP/s over 139 GFLOP a token is 14,240.
    assert ask(cli, "check --tok-s 15k --gpu h100 --model llama-3.1-70b")["verdict"] == "impossible"
    assert ask(cli, "check --tok-s 15k --gpu h100 --model llama-3.1-70b --replicas 2")["verdict"] == "underspecified"


def test_no_card_means_no_ceiling(cli):
    answer = ask(cli, f"check --tok-s 800 {LLAMA_70B} {SHORT} --concurrency 8")
    assert (answer["verdict"], answer["ceiling_tok_s"], answer["missing"]) == ("underspecified", None, ["gpu"])
    assert "--gpu" in text(cli, "check --tok-s 800")


def test_a_figure_that_counts_prompt_tokens_is_recognised(cli):
    line = f"check --tok-s 9000 --gpu h200 {LLAMA_70B} --concurrency 64 --prompt-tokens 1800 --output-tokens 200"
    answer = ask(cli, line)
    assert (answer["verdict"], answer["ceiling"]["bound"]) == ("impossible", "compute")
    assert any("900 output tok/s" in explanation for explanation in answer["explanations"])


def test_experts_that_a_batch_shares_are_possible_but_not_plausible(cli):
    # 16 streams over 13.4 TB/s: 8,400 tok/s if a step reads two experts (25.5 GB), 2,320 if nearly all (92.2 GB).
    line = f"check --gpu h100 --tp 4 --model mixtral-8x7b --dtype fp16 --concurrency 16 {SHORT} --tok-s"
    verdicts = [ask(cli, f"{line} {claim}")["verdict"] for claim in (2000, 2400, 8500)]
    assert verdicts == ["plausible", "implausible", "impossible"]
    assert "same experts" in text(cli, f"{line} 2400")


def test_a_calibration_changes_the_prediction_and_not_the_verdict(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    line = "check --tok-s 190 --gpu h100 --model llama-3.1-8b --calibration latest"
    answer = ask(cli, f"{line} --dtype bf16 --concurrency 1 --prompt-tokens 2 --output-tokens 100")
    assert (answer["verdict"], answer["factors"]["source"]) == ("plausible", "engine")
    assert answer["expected_tok_s"] == pytest.approx(0.7 * 3350 / 15.01, rel=0.005)
    assert "dtype" in ask(cli, line)["missing"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "--tok-s"),
        ("--tok-s 0", "--tok-s"),
        ("--tok-s nan", "--tok-s"),
        ("--tok-s 9 --mlperf a.txt", "one figure"),
        ("--tok-s 9 --tp 3", "does not divide"),
        ("--tok-s 9 --replicas -1", "--replicas"),
        ("--tok-s 9 --concurrency 1,2", "one --concurrency"),
        ("--tok-s 9 --speculative 0.5", "--speculative"),
        ("--tok-s 9 --slo ttft=1s", "--mlperf"),
        ("--tok-s 9 --dtype fp9", "Did you mean"),
        ("--mlperf a.txt", "cannot read"),
    ],
)
def test_refusals(cli, flags, said):
    assert said in refusal(cli, f"check --gpu h100 --model llama-3.1-8b {flags}")


def test_no_published_measurement_is_called_impossible(shared):
    verdicts = []
    with (shared / "data/serving.csv").open() as table:
        for row in csv.DictReader(table):
            prompt, output = (round(float(row[name])) for name in ("prompt_tokens", "output_tokens"))
            tok_s = row["output_tok_s"]
            if not tok_s and row["concurrency"] and row["tpot_ms"]:
                life_ms = float(row["ttft_ms"] or 0) + float(row["tpot_ms"]) * (output - 1)
                tok_s = float(row["concurrency"]) * output / life_ms * 1e3
            if tok_s:
                told = {name: row[name] or None for name in ("gpu", "model", "kv_dtype", "concurrency")}
                lengths = {"prompt_tokens": prompt, "output_tokens": output}
                options = CheckOptions.parse(
                    tok_s=tok_s, tp=int(row["tp"]), dtype=row["weight_dtype"], **told, **lengths
                )
                verdicts.append(run_check(options).verdict)
    assert len(verdicts) > 1500
    assert "impossible" not in verdicts


@pytest.mark.parametrize("model", ["gpt-oss-20b", "qwen3-30b-a3b", "mixtral-8x7b", "llama-3.1-70b"])
def test_our_own_prediction_is_plausible(cli, model):
    line = f"--gpu h200 --model {model} --dtype fp8 --prompt-tokens 128 --output-tokens 128 --concurrency"
    for row in ask(cli, f"predict {line} 1,16,128")["rows"]:
        answer = ask(cli, f"check {line} {row['concurrency']:g} --tok-s {row['output_tok_s']:.0f}")
        assert (answer["verdict"], answer["explanations"]) == ("plausible", [])


def test_uneven_routing_makes_a_figure_above_the_even_ceiling_plausible(cli):
    line = "--gpu h100 --model gpt-oss-20b --dtype bf16 --prompt-tokens 128 --output-tokens 128 --concurrency 16"
    assert ask(cli, f"check {line} --tok-s 1672")["verdict"] == "plausible"


def test_a_plausible_claim_far_above_the_prediction_says_how_far(cli):
    line = "--gpu h100 --model llama-3.1-70b --dtype fp8 --concurrency 32 --prompt-tokens 500 --output-tokens 250"
    answer = ask(cli, f"check {line} --tok-s 800")
    assert answer["verdict"] == "plausible"
    assert f"{800 / answer['expected_tok_s']:.1f} times" in answer["explanations"][0]
    assert "of the 32 requests" in answer["explanations"][1]
