"""Two Ray nodes, in a network namespace that has only loopback. Run as a script, this is what happens inside."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from roofcal.results.store.samples import read_samples
from tests.fake_server import fake_server

pytestmark = pytest.mark.ray

ROOT = Path(__file__).resolve().parents[2]
# The first process of a PID namespace takes all the others with it, so no node can be left running.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ADDRESS = "127.0.0.1:6379"


def test_two_nodes_run_one_schedule_into_one_record(tmp_path):
    pytest.importorskip("ray")
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make namespaces")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
    }
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        command = [*ISOLATED, sys.executable, "-P", __file__, scratch]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["interfaces"] == ["lo"]
    assert (seen["prompts"], seen["turns"]) == (80, [40, 40])
    assert "has 2 CPUs" in seen["too_many"]
    local, remote = (read_samples(tmp_path / result["record"], "run-00").requests for result in seen["results"])
    assert remote["scheduled_s"] == pytest.approx(local["scheduled_s"], abs=1e-6)
    assert remote[["index", "error", "output_tokens"]].tolist() == [(index, 0, 4) for index in range(40)]
    conditions = json.loads((tmp_path / seen["results"][1]["record"] / "record.json").read_text())["conditions"]
    assert (conditions["client.workers"]["value"], conditions["client.nodes"]["value"]) == (2, 2)


def inside(scratch):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    node = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", "--node-ip-address=127.0.0.1"]
    node += ["--disable-usage-stats", "--object-store-memory=100000000"]
    subprocess.run([*node, "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={scratch}"], check=True)
    subprocess.run([*node, f"--address={ADDRESS}"], check=True)
    with fake_server() as fake:
        load = [sys.executable, "-m", "roofcal.harness", "load", "--url", fake.url, "--json"]
        load += ["--rate", "40", "--requests", "40", "--output-tokens", "4"]
        results = [json.loads(subprocess.check_output([*load, *more])) for more in ([], ["--ray", ADDRESS])]
        prompts = len({tuple(request.prompt[:8]) for request in fake.scheduled})
        sessions = json.loads(subprocess.check_output([*load, "--ray", ADDRESS, "--turns", "2"]))
        too_many = subprocess.run([*load, "--ray", ADDRESS, "--workers", "3"], capture_output=True, text=True)
    seen = {
        "interfaces": [link["ifname"] for link in links],
        "results": results,
        "prompts": prompts,
        "turns": [turn["ok"] for turn in sessions["runs"][0]["turns"]],
        "too_many": too_many.stderr,
    }
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    inside(sys.argv[1])
