"""`roofcal calibrate` with an endpoint, as a user runs it."""

import asyncio
import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from aiohttp.test_utils import TestServer

from roofcal.calibration.model.step import step_timer
from roofcal.harness.measure import server_job
from roofcal.harness.simserver.server import SimulatedServer
from roofcal.kernels.nvml import LocalGpu
from roofcal.loadgen.server.process import LocalServer
from roofcal.results.errors import RoofcalError
from tests.fake_server import fake_server
from tests.harness.simulated_bench import TRUTH, deployment
from tests.schemas import checked

DECLARED = ("--gpu", "h100", "--model", "llama-3.1-8b", "--dtype", "bf16")
ROOFCAL = [sys.executable, "-m", "roofcal.harness"]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve_command(port, *flags):
    return shlex.join([*ROOFCAL, "serve", "--port", str(port), *flags])


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def one_error(done):
    assert (done.returncode, done.stdout) == (2, "")
    [line] = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    return line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gpu", "h101"), "Did you mean"),
        (("--model", "lama-3.1-8b"), "llama-3.1-8b"),
        (("--rate", "5"), "--rate is for calibrating a server"),
        (("--threshold", "0"), "--threshold"),
        (("--url", "127.0.0.1:{port}", *DECLARED), "cannot reach"),
        (("--url", "127.0.0.1:{port}", "--rate", "-1"), "--rate"),
        (("--url", "127.0.0.1:{port}", "--concurrency", "4", "--duration", "9"), "--requests"),
        (("--url", "127.0.0.1:{port}", "--kernels", "latest"), "holds no records"),
        (("--url", "127.0.0.1:{port}", "--archive", "/dev/null/records"), "cannot write"),
        (("--launch", "no-such-server --port {port}"), "not a command here"),
        (("--launch", "sleep 9"), "Add --url"),
        (("--launch", "vllm serve 'm"), "quotes"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_record(cli, tmp_path, port, flags, message):
    assert message in one_error(cli("calibrate", *(flag.format(port=port) for flag in flags)))
    assert not list(tmp_path.glob("records/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "nothing shows the server's GPU, model and precision"),
        (("--gpu", "h100", "--model", "llama-3.1-70b", "--dtype", "bf16"), "does not fit"),
        ((*DECLARED, "--tp", "3"), "does not divide"),
    ],
)
def test_a_server_that_cannot_be_what_was_declared_is_not_loaded(cli, flags, message):
    with fake_server() as server:
        assert message in one_error(cli("calibrate", "--url", server.url, *flags))
        assert "already answers" in one_error(cli("calibrate", "--url", server.url, "--launch", "sleep 9"))


def test_a_wrong_key_is_named_and_the_launched_server_is_stopped(roofcal, port):
    keys = {"RIGHT": "the-right-key", "ROOFCAL_API_KEY": "the-wrong-key"}
    done = roofcal("calibrate", *DECLARED, "--launch", serve_command(port, "--api-key-env", "RIGHT"), env=keys)
    assert "ROOFCAL_API_KEY" in one_error(done)
    assert "the-wrong-key" not in done.stderr
    assert not listens(port)


def test_a_server_that_dies_as_it_starts_is_quoted_without_its_secrets(cli, port):
    command = """sh -c 'echo "Error: cannot use $2"; exit 7' sh --api-key swordfish1234"""
    done = cli("calibrate", *DECLARED, "--url", f"127.0.0.1:{port}", "--launch", command)
    assert done.returncode == 1
    assert 'status 7 as it started. It said: "Error: cannot use REDACTED"' in done.stderr


def test_a_server_that_never_answers_is_given_up_with_its_children(cli, port, tmp_path):
    command = "sleep 60 & echo $! > child.pid; wait"
    done = cli("calibrate", *DECLARED, "--url", f"127.0.0.1:{port}", "--launch", command, "--launch-timeout", "1")
    assert (done.returncode, "--launch-timeout" in done.stderr) == (1, True)
    pid = int((tmp_path / "child.pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_ended_run_keeps_its_probes_and_stops_its_server(cli, tmp_path, port, number):
    command = [
        *ROOFCAL,
        "calibrate",
        *DECLARED,
        "--quick",
        "--launch",
        f"HF_TOKEN=hunter2hunter2 {serve_command(port)}",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as run:
        assert any("prefill, 512" in line for line in run.stderr)
        run.send_signal(number)
        assert run.wait() == (130 if number == signal.SIGINT else -number)
    for _ in range(600):
        if not listens(port):
            break
        time.sleep(0.05)
    assert not listens(port)
    [folder] = tmp_path.glob("records/*")
    record = json.loads((folder / "record.json").read_text())
    assert (record["status"], record["simulated"]) == ("interrupted", True)
    assert [probe["prompt_tokens"] for probe in record["server"]["probes"]][:2] == [32, 128]
    assert not any(b"hunter2" in file.read_bytes() for file in folder.iterdir())
    assert "SIMULATED" in cli("results", "show", "latest").stdout


@pytest.mark.parametrize(
    ("server_pids", "flags", "measured"),
    [
        pytest.param({41}, (), False, id="the-server-holds-the-card"),
        pytest.param({41}, ("--allow-busy",), True, id="the-user-insists"),
        pytest.param({7}, ("--gpu", "h100", "--allow-busy"), False, id="a-tunnel-to-another-h100"),
    ],
)
def test_the_local_card_is_measured_only_if_it_is_the_servers_and_may_be_loaded(
    cli, monkeypatch, server_pids, flags, measured
):
    plans, ends = [], []

    def stop(plan, *_):
        ends.append(plan.deployment.gpu.id)
        raise RoofcalError("enough")

    monkeypatch.setattr(
        server_job, "local_gpus", lambda: [LocalGpu("NVIDIA H100 80GB HBM3", "GPU-1", (41,), 7 * 10**10, None)]
    )
    monkeypatch.setattr(server_job, "local_server", lambda _: LocalServer(frozenset(server_pids)))
    monkeypatch.setattr(server_job, "plan_device", lambda *asked: plans.append(asked))
    monkeypatch.setattr(server_job, "measure_device", lambda *_: None)
    monkeypatch.setattr(server_job, "calibrate_server", stop)
    with fake_server() as server:
        cli("calibrate", "--url", server.url, *DECLARED[2:], *flags)
    assert (ends, len(plans)) == (["h100-sxm"], int(measured))


@pytest.mark.slow
def test_the_simulated_servers_factors_come_back_in_real_time(roofcal, port):
    serve = serve_command(port, "--bandwidth-efficiency", "0.3", "--mfu", "0.2", "--max-batch", "64")
    result = checked("calibrate", roofcal("calibrate", "--gpu", "h100", "--quick", "--json", "--launch", serve))
    factors = result["factors"]["engine"]
    assert result["simulated"]
    assert factors["bandwidth_efficiency"]["value"] == pytest.approx(0.3, rel=0.05)
    assert factors["mfu"]["value"] == pytest.approx(0.2, rel=0.05)
    # The one thing that a test cannot rule out is that its host pauses, and the run must then say so.
    paused = any(warning["code"] in ("host_pause", "client_lag") for warning in result["warnings"])
    assert paused or not any(gap["flagged"] for gap in result["gaps"])
    assert roofcal("results", "verify", "latest").returncode == 0
    assert "SIMULATED" in roofcal("predict", "--calibration", "latest").stdout.upper()


@pytest.mark.slow
def test_a_live_server_that_slows_only_in_the_mixed_run_is_flagged(tmp_path):
    served, slowdown = deployment(max_batch=64), 1.0
    modelled = step_timer(served, TRUTH)

    async def calibrate():
        nonlocal slowdown
        simulated = SimulatedServer(served, TRUTH, timer=lambda *step: slowdown * modelled(*step))
        stepping = asyncio.create_task(simulated.engine.run())
        async with TestServer(simulated.app()) as server:
            flags = ("--url", str(server.make_url("")), "--quick", "--rate", "2", "--duration", "15", "--json")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = await asyncio.create_subprocess_exec(*ROOFCAL, "calibrate", *flags, cwd=tmp_path, **pipes)
            output = asyncio.create_task(process.stdout.read())
            async for line in process.stderr:
                if b"running:" in line or b"probing:" in line:
                    slowdown = 2.0 if b"running:" in line else 1.0
            await process.wait()
        stepping.cancel()
        return subprocess.CompletedProcess(flags, process.returncode, await output)

    result = checked("calibrate", asyncio.run(calibrate()))
    [gap] = [gap for gap in result["gaps"] if gap["metric"] == "tpot_ms"]
    assert gap["flagged"]
    assert gap["measured"] > 1.5 * gap["predicted"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_kept_kernels_and_a_launch_are_repeated_from_the_record_alone(roofcal, tmp_path, port):
    card = tmp_path / "card.json"
    card.write_text(json.dumps({"tflops": {"fp32": 2}, "bandwidth_gb_s": 200, "memory_gb": 8}))
    subject = ("--gpu", str(card), "--model", "smollm2-135m", "--dtype", "fp32")
    device = checked("calibrate", roofcal("calibrate", "--quick", "--json", "--device", "cpu", *subject))
    serve = serve_command(port, *subject, "--bandwidth-efficiency", "0.3", "--max-batch", "16")
    flags = ("--quick", "--json", "--rate", "4", "--duration", "5", "--kernels", "latest", "--launch", serve)
    first = checked("calibrate", roofcal("calibrate", *subject, *flags))
    assert first["factors"]["kernel"] == device["factors"]["kernel"]
    assert [rung["name"] for rung in first["ladder"]] == ["data sheet", "kernels", "engine", "settings", "mixed load"]

    shutil.rmtree(tmp_path / device["record"])
    refused = roofcal("rerun", "latest")
    assert (refused.returncode, serve in refused.stdout + refused.stderr, listens(port)) == (2, True, False)
    again = checked("rerun", roofcal("rerun", "latest", "--launch", "--json"))
    assert again["comparison"]["verdict"] != "not comparable"
    assert roofcal("results", "verify").returncode == 0
