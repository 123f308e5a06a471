"""Calibrations of real vLLM, whose forward pass is a sleep of known factors, and of llama.cpp on this CPU."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from roofcal.harness.measure.launch import launched
from roofcal.harness.terminal import silent
from roofcal.loadgen.endpoint import make_endpoint

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

# Low, so that the host's noise is small beside a step.
BANDWIDTH, MFU = 0.3, 0.2
DECLARED = ("--gpu", "h100", "--model", "llama-3.1-8b", "--dtype", "bf16")
LENGTHS = ("--prompt-tokens", "500", "--output-tokens", "125")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def paced_vllm(shared, environment="", flags=""):
    port = free_port()
    command = f"PACED_BW={BANDWIDTH} PACED_MFU={MFU} {environment} {shared}/rigs/paced-vllm/serve {port} {flags}"
    with launched(command, make_endpoint(f"127.0.0.1:{port}"), 900, silent):
        yield port


@contextmanager
def serial_front_end(port, each_s):
    """A proxy that spends `each_s` on every completion, one at a time, as a single tokeniser thread would."""
    loop, turn = asyncio.new_event_loop(), asyncio.Lock()

    async def forward(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if data.startswith(b"POST"):
                    async with turn:
                        await asyncio.sleep(each_s)
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(forward(reader, upstream[1]), forward(upstream[0], writer))

    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0, backlog=1024))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


def calibrate(tmp_path, port, *flags, stutter=False, within=()):
    """With `stutter`, the client is frozen for half of the time from its first validation run on.

    `within` is a command that runs the client.
    """
    command = [sys.executable, "-m", "roofcal.harness", "calibrate", "--quick", "--json", "--url", f"127.0.0.1:{port}"]
    with (tmp_path / "out.json").open("w+") as out:
        client = subprocess.Popen(
            [*within, *command, *flags], cwd=tmp_path, stdout=out, stderr=subprocess.PIPE, text=True
        )
        said = []
        for line in client.stderr:
            said.append(line)
            if stutter and "running:" in line:
                for _ in range(15):
                    for number in (signal.SIGSTOP, signal.SIGCONT):
                        os.kill(client.pid, number)
                        time.sleep(0.3)
        assert client.wait() == 0, said[-1]
        out.seek(0)
        result = json.load(out)
    factors = result["factors"]["engine"]
    print({name: factors[name] for name in ("bandwidth_efficiency", "mfu")}, [w["code"] for w in result["warnings"]])
    for gap in result["gaps"]:
        causes = [(cause["code"], cause["share"]) for cause in gap["causes"]]
        print(f"  {gap['case']} {gap['metric']} {gap['gap']:+.1%}", "conclusive" * gap["conclusive"], *causes)
    return result


def assert_factors(result):
    factors = result["factors"]["engine"]
    assert factors["bandwidth_efficiency"]["value"] == pytest.approx(BANDWIDTH, rel=0.1)
    assert factors["mfu"]["value"] == pytest.approx(MFU, rel=0.1)


def assert_healthy(result):
    assert_factors(result)
    below = [gap for gap in result["gaps"] if gap["metric"] == "tpot_ms" and not gap["case"].startswith("above")]
    assert [abs(gap["gap"]) < 0.1 for gap in below] == [True] * 3
    assert not any(gap["conclusive"] for gap in result["gaps"])


def first_cause(result):
    flagged = [gap for gap in result["gaps"] if gap["flagged"]]
    return max(flagged, key=lambda gap: abs(gap["gap"]))["causes"][0]["code"]


@pytest.fixture(scope="class")
def port(shared):
    with paced_vllm(shared) as port:
        yield port


class TestHealthyVllm:
    @pytest.mark.parametrize("seed", range(5))
    def test_the_factors_come_back_and_nothing_is_conclusive(self, tmp_path, port, seed):
        result = calibrate(tmp_path, port, *DECLARED, "--seed", str(seed))
        assert_healthy(result)

    def test_70_percent_cache_hits_are_predicted_from_probes_without_any(self, tmp_path, port):
        lengths = ("--prompt-tokens", "2000", "--prefix-tokens", "1400", "--output-tokens", "100")
        result = calibrate(tmp_path, port, *DECLARED, *lengths)
        assert_factors(result)
        assert [run["cached_share"] for run in result["runs"]] == pytest.approx([0.7] * 4, abs=0.01)
        bounds = {"tpot_ms": 0.1, "output_tok_s": 0.1, "ttft_ms": 0.2}  # the last run's throughput is the capacity
        assert [abs(gap["gap"]) < bounds[gap["metric"]] for gap in result["gaps"]] == [True] * 12

    def test_cache_hits_that_were_not_expected(self, tmp_path, port):
        workload = ("--rate", "5", "--prompt-tokens", "1000", "--shared-prefix", "0.8")
        assert first_cause(calibrate(tmp_path, port, *DECLARED, *workload, "--cached-share", "0")) == "prefix_cache"

    def test_a_slow_front_end(self, tmp_path, port):
        with serial_front_end(port, 0.08) as slow:
            assert first_cause(calibrate(tmp_path, slow, *DECLARED, *LENGTHS, "--rate", "11")) == "front_end"

    def test_a_lagging_client(self, tmp_path, port):
        result = calibrate(tmp_path, port, *DECLARED, *LENGTHS, "--rate", "6", stutter=True)
        assert first_cause(result) == "client_lag"
        assert not result["valid"]


@pytest.mark.parametrize(
    ("server", "claim", "cause", "warning"),
    [
        pytest.param(
            {"environment": "PACED_KV_BYTES=1e9"}, ("--kv-tokens", "400k"), "preemption", "kv_capacity", id="kv"
        ),
        pytest.param({"flags": "--max-num-seqs 8"}, ("--max-batch", "256"), "batch_cap", "batch_cap", id="cap"),
    ],
)
def test_a_tight_limit_is_named_whether_or_not_it_was_expected(tmp_path, shared, server, claim, cause, warning):
    with paced_vllm(shared, **server) as port:
        assert first_cause(calibrate(tmp_path, port, *DECLARED, *LENGTHS, *claim, "--rate", "8")) == cause
        assert warning in [notice["code"] for notice in calibrate(tmp_path, port, *DECLARED)["warnings"]]


@pytest.mark.parametrize("budget", [128, 1024])
def test_a_token_budget_is_found_where_the_command_line_is_hidden(tmp_path, shared, budget):
    flags = f"--max-num-seqs 128 --max-num-batched-tokens {budget}"
    with paced_vllm(shared, flags=flags) as port, serial_front_end(port, 0) as proxy:
        result = calibrate(tmp_path, proxy, *DECLARED, *LENGTHS, "--rate", "4")
    assert result["conditions"]["server.max_step_tokens"]["value"] == budget
    assert_factors(result)


def test_llama_cpp_on_this_cpu(roofcal, shared):
    port = free_port()
    server = f"{shared}/rigs/llama-cpp/serve {port}"
    flags = ("--url", f"127.0.0.1:{port}", "--gpu", "cpu", "--model", "smollm2-135m", "--dtype", "fp16")
    done = roofcal("calibrate", "--quick", "--json", "--launch", server, *flags, timeout=1200)
    result = json.loads(done.stdout)
    assert result["conditions"]["engine"]["value"] == "llamacpp"
    assert [rung["name"] for rung in result["ladder"]] == ["ceilings", "kernels", "engine", "settings", "mixed load"]
    assert max(probe["batch"] for probe in result["server"]["probes"]) == 4  # its slots
    assert all(run["requests"]["failed"] == 0 for run in result["runs"])
    assert roofcal("results", "verify", "latest").returncode == 0
