"""Calibrations of real SGLang, alone and behind vllm-router, and of Dynamo's front end before its mock engine.

These open helper sockets on every interface, so they run in a network namespace that has only loopback.
"""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.harness.test_calibrate_real_servers import (
    BANDWIDTH,
    DECLARED,
    MFU,
    assert_factors,
    assert_healthy,
    calibrate,
)

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
WORKERS, ROUTER = (8001, 8002), 8000
HOLD = """
import sys
from roofcal.harness.measure.launch import launched
from roofcal.loadgen.endpoint import make_endpoint
with launched(sys.argv[1], make_endpoint(f"127.0.0.1:{sys.argv[2]}"), 900, str):
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def rigs(shared):
    if not all(map(shutil.which, ("nsenter", "unshare", "ip"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, nsenter, ip and the right to make namespaces")
    for rig in ("paced-sglang/serve", "dynamo/router"):  # they install on first use, which needs the network
        subprocess.run([shared / "rigs" / rig, "0", "--help"], capture_output=True)
    return shared / "rigs"


@contextmanager
def serving(command, port, within=ISOLATED):
    """Yields the command that runs another in the server's namespace."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*within, sys.executable, "-c", HOLD, command, str(port)], **pipes) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield ["nsenter", "--target", str(holder.pid), "--user", "--net", "--preserve-credentials"]


def sglang(rigs, port):
    return f"PACED_BW={BANDWIDTH} PACED_MFU={MFU} {rigs}/paced-sglang/serve {port}"


@pytest.fixture(scope="module")
def one_worker(rigs):
    with serving(sglang(rigs, WORKERS[0]), WORKERS[0]) as within:
        yield within


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_sglang(tmp_path, one_worker, seed):
    result = calibrate(tmp_path, WORKERS[0], *DECLARED, "--seed", str(seed), within=one_worker)
    assert [result["conditions"][name]["value"] for name in ("engine", "replicas")] == ["sglang", 1]
    assert_healthy(result)


def test_behind_a_router_the_factors_come_back_or_the_record_says_why_not(tmp_path, rigs, one_worker):
    urls = " ".join(f"http://127.0.0.1:{port}" for port in WORKERS)
    with serving(sglang(rigs, WORKERS[1]), WORKERS[1], one_worker):
        for policy in ("round_robin", "cache_aware"):
            with serving(f"{rigs}/dynamo/router {ROUTER} {urls} --policy {policy}", ROUTER, one_worker):
                result = calibrate(tmp_path, ROUTER, *DECLARED, "--rate", "4", within=one_worker)
            assert [result["conditions"][name]["value"] for name in ("server.front_end", "replicas")] == ["router", 2]
            if policy == "round_robin" or "uneven_routing" not in [warning["code"] for warning in result["warnings"]]:
                assert_factors(result)


def test_dynamo_is_launched_waited_for_and_read(tmp_path, rigs):
    flags = ("--launch", f"{rigs}/dynamo/serve {ROUTER} --num-workers 2", "--rate", "4", "--duration", "5")
    result = calibrate(tmp_path, ROUTER, *DECLARED, *flags, within=ISOLATED)
    told = {name: result["conditions"][f"server.{name}"]["value"] for name in ("front_end", "workers", "max_batch")}
    assert told == {"front_end": "dynamo", "workers": 2, "max_batch": 256}
    assert [(run["requests"]["failed"], run["server"]["running_max"] > 0) for run in result["runs"]] == [(0, True)]
