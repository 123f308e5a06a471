import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.errors import InputError
from roofcal.results.importers.mlperf import parse_summary
from tests.harness.answers import ROOFLINE, ask, refusal, store, text

# Made-up results in LoadGen's layout.
SERVER = """================================================
MLPerf Results Summary
================================================
SUT name : llama2-70b-Server
Scenario : Server
Mode     : PerformanceOnly
Completed samples per second    : 60.00
Completed tokens per second: 18000.00
Result is : VALID
  Min duration satisfied : Yes

Scheduled samples per second : 61.00
Completed tokens per second                 : 18000.00
ttft_latency (ns): 2000000000
tpot_latency (ns): 200000000
"""
OFFLINE = SERVER.replace("Server", "Offline").replace("Completed s", "S").replace("Completed t", "T")
NODE = "--gpu h100 --tp 8"


@pytest.fixture
def check(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)

    def run(flags, summary=SERVER, asker=ask):
        (tmp_path / "summary.txt").write_text(summary)
        return asker(cli, f"check --mlperf summary.txt --calibration latest {flags}")

    return run


def test_only_a_server_result_is_held_to_its_bounds():
    server, offline = parse_summary(SERVER, "a"), parse_summary(OFFLINE, "b")
    assert (server.scenario, server.ttft_bound_s, server.tpot_bound_s) == ("server", 2, 0.2)
    assert (offline.scenario, offline.ttft_bound_s, offline.tpot_bound_s) == ("offline", None, None)
    assert (server.req_s, server.output_tok_s) == (offline.req_s, offline.output_tok_s) == (60, 18_000)


@given(st.lists(st.sampled_from(SERVER.splitlines()) | st.text(max_size=9), max_size=20), st.text("0123456789.,e-n"))
def test_a_mangled_summary_is_read_or_refused(lines, number):
    for mangled in ("\n".join(lines), SERVER.replace("60.00", number)):
        with contextlib.suppress(InputError):
            summary = parse_summary(mangled, "file")
            assert 0 < summary.req_s <= summary.output_tok_s < math.inf


def test_the_summary_alone_does_not_say_what_ran(check):
    answer = check("")
    assert (answer["verdict"], answer["missing"], answer["claim"]["tok_s"]) == ("underspecified", ["gpu", "tp"], 18_000)
    assert answer["assumptions"] == ["its prompts average 220 tokens (--mlperf-prompt-tokens)"]
    assert check("--gpu h100 --tp 1")["verdict"] == "impossible"
    assert check(NODE, SERVER.replace("llama2-70b", "Py"))["missing"] == ["model"]
    assert check(f"{NODE} --model qwen3-32b", SERVER.replace("llama2-70b", "Py"))["missing"] == ["mlperf_prompt_tokens"]


def test_its_own_conditions_leave_a_result_as_it_is(check):
    own = "--prompt-tokens 200 --mlperf-prompt-tokens 200 --output-tokens 300 --dtype fp8 --kv-dtype fp8"
    answer = check(f"{NODE} {own} --slo ttft=2s,tpot=200ms --price 2")
    assert (answer["verdict"], answer["mlperf"]["output_tok_s"]) == ("plausible", pytest.approx(18_000))
    assert answer["usd_per_mtok"] == pytest.approx(16 / 3600 / 0.018)


def test_each_discount_is_shown_and_they_multiply(check):
    flags = f"{NODE} --mlperf-prompt-tokens 200 --prompt-tokens 2200 --dtype bf16 --slo tpot=25ms"
    result = check(flags, OFFLINE)["mlperf"]
    factors = {step["change"]: step["factor"] for step in result["discounts"]}
    assert list(factors) == ["lengths", "precision", "latency"]
    assert factors["lengths"] == pytest.approx(500 / 2500, rel=0.25)  # compute-bound: five times the tokens a request
    assert factors["precision"] == pytest.approx(0.5, rel=0.2)  # half the peak
    assert 0 < factors["latency"] < 1
    assert result["output_tok_s"] == pytest.approx(18_000 * math.prod(factors.values()))
    shown = check(flags, OFFLINE, text)
    assert all(f"x {factor:.2f}" in shown for factor in factors.values())
    assert "it ran in fp8" in shown


def test_a_bound_that_nothing_meets_leaves_nothing(check):
    assert check(f"{NODE} --slo tpot=1ms --price 2")["mlperf"]["output_tok_s"] == 0
    assert "No layout" in check(f"{NODE} --slo tpot=1ms", asker=text)


def test_an_invalid_run_is_named(check):
    assert "INVALID" in check(NODE, SERVER.replace(": VALID", ": INVALID"), text)


@pytest.mark.parametrize(
    ("summary", "flags", "said"),
    [
        ("", "", "no 'Scenario'"),
        (SERVER + OFFLINE, "", "more than one result"),
        (SERVER.replace(": Server", ": SingleStream"), "", "SingleStream"),
        (SERVER.replace("tokens", "pixels"), "", "language model"),
        (SERVER.replace("60.00", "0"), "", "samples per second"),
        (SERVER, "--concurrency 8", "does not apply"),
        (SERVER, "--slo ttft=5", "no unit"),
    ],
)
def test_refusals(check, summary, flags, said):
    assert said in check(flags, summary, refusal)


@pytest.mark.parametrize(("scenario", "tok_s"), [("Server", 21605.79), ("Offline", 24524.9)])
def test_published_results(check, shared, scenario, tok_s):
    path = shared / f"data/peer-results/mlperf_v4.1_h100x8_llama2-70b_{scenario}_mlperf_log_summary.txt"
    answer = check(f"{NODE} --prompt-tokens 1k --output-tokens 250", path.read_text())
    assert (answer["verdict"], answer["claim"]["tok_s"], answer["claim"]["output_tokens"]) == ("plausible", tok_s, 290)
    assert 0.2 * tok_s < answer["mlperf"]["output_tok_s"] < 0.5 * tok_s  # 1,250 tokens for 250, against 510 for 290
