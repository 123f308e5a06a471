"""Advice on real vLLM, whose forward pass is a sleep: it is applied, and the server is overloaded before and after."""

import pytest

import roofcal
from tests.harness.test_calibrate_real_servers import DECLARED, calibrate, paced_vllm

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

SHORT = {"prompt_tokens": "500", "output_tokens": "p50=50,p99=100"}
LONG = {"prompt_tokens": "2000", "output_tokens": "p50=20,p99=40"}
# The flags that are planted, the workload that they hurt, and the setting to be named.
PLANTED = {
    "batch_cap": ("--max-num-seqs 4", SHORT, "--max-num-seqs"),
    "token_budget": ("--max-num-seqs 128 --max-num-batched-tokens 128", LONG, "--max-num-batched-tokens"),
    "kv_cache": ("--num-gpu-blocks-override 256", SHORT, "--num-gpu-blocks-override"),
    "prefix_caching": ("--no-enable-prefix-caching", LONG | {"prefix_tokens": "1600"}, "--enable-prefix-caching"),
}


def advised(tmp_path, port, lengths):
    flags = [word for name, value in lengths.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = calibrate(tmp_path, port, *DECLARED, *flags, "--rate", "inf", "--requests", "16")
    print(*result["advice"], *result["advice_notes"], sep="\n")
    return result


def overloaded_req_s(tmp_path, port, lengths, expected_req_s):
    count = round(25 * expected_req_s)
    record = roofcal.load(url=f"127.0.0.1:{port}", rate="inf", requests=count, archive=tmp_path / "loads", **lengths)
    (run,) = record.runs
    assert run.requests.ok == count
    return run.req_s


@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_setting_is_named_first_and_its_gain_comes_true(shared, tmp_path, case):
    planted, lengths, setting = PLANTED[case]
    with paced_vllm(shared, flags=planted) as port:
        result = advised(tmp_path, port, lengths)
        first, capacity = result["advice"][0], result["server"]["capacity_req_s"]
        assert first["setting"] == setting
        before = overloaded_req_s(tmp_path, port, lengths, capacity)
    with paced_vllm(shared, flags="" if first["proposed"] == "unset" else f"{planted} {first['flags']}") as port:
        after = overloaded_req_s(tmp_path, port, lengths, capacity * (1 + first["gain"]["value"]))
    print(f"{before:.2f} req/s before, {after:.2f} after")
    assert after / before - 1 == pytest.approx(first["gain"]["value"], rel=0.2)


def test_a_well_set_server_gets_no_advice_without_a_caveat(shared, tmp_path):
    with paced_vllm(shared) as port:
        result = advised(tmp_path, port, LONG)
    assert all(advice["caveat"] for advice in result["advice"])
    assert any("--enforce-eager" in note for note in result["advice_notes"])
