"""`roofcal watch` on real vLLM and SGLang with known factors, while another process sends the traffic."""

import json
import random
import subprocess
import sys

import pandas as pd
import pytest

import roofcal
from tests.harness.test_calibrate_front_ends import rigs, serving  # noqa: F401
from tests.harness.watched import arrivals

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

# Low, so that the engine's own work on a shared host is small beside a step.
BANDWIDTH, MFU = 0.15, 0.1
PORT, MAX_BATCH = 8000, 48
ROOFCAL = [sys.executable, "-m", "roofcal.harness"]
LIMIT_FLAGS = {"vllm": "--max-num-seqs", "sglang": "--max-running-requests"}


def start(within, folder, *words):
    command = [*within, *ROOFCAL, *map(str, words), "--url", f"127.0.0.1:{PORT}", "--archive", str(folder), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def send(within, folder, requests):
    trace = folder / "trace.csv"
    pd.DataFrame(requests, columns=["timestamp", "input_length", "output_length"]).to_csv(trace, index=False)
    flags = ("--trace", trace, "--time-unit", "s", "--shared-prefix", 0.4, "--no-stop-early")
    return json.loads(start(within, folder, "load", *flags).communicate()[0])


def save_scrapes(within, path):
    """Saved scrapes, like a remote server, come with no command line that tells the token budget."""
    loop = f"for _ in $(seq 148); do date +%s.%N; curl -s 127.0.0.1:{PORT}/metrics; sleep 2; done"
    with path.open("w") as saved:
        return subprocess.Popen([*within, "sh", "-c", loop], stdout=saved)


@pytest.mark.parametrize(
    ("engine", "is_live", "budget"),
    [("vllm", True, None), ("sglang", True, None), ("vllm", False, None), ("vllm", False, 1024)],
)
def test_five_minutes_of_traffic_give_the_factors_and_the_capacity(rigs, tmp_path, engine, is_live, budget):  # noqa: F811
    requests = arrivals(pace=0.55, seed=1)
    server = (
        f"PACED_BW={BANDWIDTH} PACED_MFU={MFU} {rigs}/paced-{engine}/serve {PORT} {LIMIT_FLAGS[engine]} {MAX_BATCH}"
    )
    flags = ("--gpu", "h100", "--model", "llama-3.1-8b", "--dtype", "bf16", "--max-num-seqs", str(MAX_BATCH))
    with serving(server + (f" --max-num-batched-tokens {budget}" if budget else ""), PORT) as within:
        if is_live:
            watching = start(within, tmp_path, "watch", *flags, "--duration", "5m")
        else:
            watching = save_scrapes(within, tmp_path / "scrapes")
        send(within, tmp_path, requests)
        output = watching.communicate()[0]
        alone = send(within, tmp_path, [(4 * number, 512, 64) for number in range(3)])["runs"][0]
        shuffled = random.Random(0).sample(requests, len(requests))
        overload = send(within, tmp_path, [(number / 8, *lengths) for number, (_, *lengths) in enumerate(shuffled)])

    if not is_live:
        history = ("--scrapes", tmp_path / "scrapes", "--archive", tmp_path)
        output = subprocess.check_output([*ROOFCAL, "watch", *history, *flags, "--json"])
    found = json.loads(output)
    # The server's capacity: the rate of first tokens from when the batch is full until the queue is empty.
    rows = roofcal.read_record(overload["record"]).to_frame("requests")
    firsts_s = (rows["scheduled_s"] + rows["ttft_ms"] / 1e3).sort_values().to_numpy()[2 * MAX_BATCH :]
    factors = found["factors"]["engine"]
    step_s = found["watch"]["reference_steps_s"]["decode, batch 1 at 512 tokens"]
    pairs = {
        "mfu": (factors["mfu"], MFU, 0.1),
        "bandwidth": (factors["bandwidth_efficiency"], BANDWIDTH, 0.15),
        "step": (step_s, alone["tpot_ms"]["mean"] / 1e3, 0.1),
        "capacity": (found["capacity_req_s"], (len(firsts_s) - 1) / (firsts_s[-1] - firsts_s[0]), 0.1),
    }
    print(engine, pairs, [warning["code"] for warning in found["warnings"]])
    assert found["valid"]
    assert found["watch"]["traffic"]["cached_share"] == pytest.approx(0.4, abs=0.03)
    assert [name for name, (got, truth, within) in pairs.items() if abs(got["value"] / truth - 1) > within] == []
