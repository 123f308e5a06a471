"""Advice on real vLLM and SGLang with a paced forward pass: it is applied, and they are overloaded before and after."""

import json
import subprocess
import sys

import pytest

from tests.harness.test_calibrate_front_ends import rigs, serving  # noqa: F401
from tests.harness.test_calibrate_real_servers import BANDWIDTH, DECLARED, MFU, calibrate

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

PORT = 8000
SHORT = ("--prompt-tokens", "500", "--output-tokens", "p50=50,p99=100")
LONG = ("--prompt-tokens", "2000", "--output-tokens", "p50=20,p99=40")
SHARED = (*LONG, "--prefix-tokens", "1600")
# The flags that are planted, the workload that they hurt, and the setting to be named.
PLANTED = {
    "vllm-budget": ("--max-num-seqs 128 --max-num-batched-tokens 128", LONG, "--max-num-batched-tokens"),
    "vllm-batch": ("--max-num-seqs 4", SHORT, "--max-num-seqs"),
    "vllm-kv": ("--num-gpu-blocks-override 256", SHORT, "--num-gpu-blocks-override"),
    "vllm-prefix": ("--no-enable-prefix-caching", SHARED, "--enable-prefix-caching"),
    "sglang-budget": ("--chunked-prefill-size 128", LONG, "--chunked-prefill-size"),
    "sglang-batch": ("--max-running-requests 4", SHORT, "--max-running-requests"),
    "sglang-kv": ("--max-total-tokens 4096", SHORT, "--max-total-tokens"),
    "sglang-prefix": ("--disable-radix-cache", SHARED, "--disable-radix-cache"),
}
EAGER = {"vllm": "--enforce-eager", "sglang": "--disable-decode-cuda-graph"}


def paced(rigs, engine, flags=""):  # noqa: F811
    return serving(f"PACED_BW={BANDWIDTH} PACED_MFU={MFU} {rigs}/paced-{engine}/serve {PORT} {flags}", PORT)


def advised(tmp_path, within, lengths):
    result = calibrate(tmp_path, PORT, *DECLARED, *lengths, "--rate", "inf", "--requests", "16", within=within)
    print(*result["advice"], *result["advice_notes"], sep="\n")
    return result


def overloaded_req_s(tmp_path, within, lengths, expected_req_s):
    count = round(25 * expected_req_s)
    load = ("load", "--url", f"127.0.0.1:{PORT}", "--rate", "inf", "--requests", str(count), *lengths, "--json")
    printed = subprocess.check_output([*within, sys.executable, "-m", "roofcal.harness", *load], cwd=tmp_path)
    (run,) = json.loads(printed)["runs"]
    assert run["requests"]["ok"] == count
    return run["req_s"]


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_setting_is_named_first_and_its_gain_comes_true(rigs, tmp_path, case):  # noqa: F811
    engine, (planted, lengths, setting) = case.partition("-")[0], PLANTED[case]
    with paced(rigs, engine, planted) as within:
        result = advised(tmp_path, within, lengths)
        first, capacity = result["advice"][0], result["server"]["capacity_req_s"]
        assert first["setting"] == setting
        before = overloaded_req_s(tmp_path, within, lengths, capacity)
    flags = "" if first["flags"].startswith("remove") else f"{planted} {first['flags']}"
    with paced(rigs, engine, flags) as within:
        after = overloaded_req_s(tmp_path, within, lengths, capacity * (1 + first["gain"]["value"]))
    print(f"{before:.2f} req/s before, {after:.2f} after: {after / before - 1:+.0%} for {first['gain']['value']:+.0%}")
    assert after / before - 1 == pytest.approx(first["gain"]["value"], rel=0.2)


@pytest.mark.parametrize("engine", EAGER)
def test_a_well_set_server_gets_no_advice_without_a_caveat(rigs, tmp_path, engine):  # noqa: F811
    with paced(rigs, engine) as within:
        result = advised(tmp_path, within, LONG)
    assert all(advice["caveat"] for advice in result["advice"])
    assert any(EAGER[engine] in note for note in result["advice_notes"])
