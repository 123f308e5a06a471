"""A launched server is waited for, and none of its processes outlives roofcal."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from roofcal.harness.measure.launch import check_launch, launched
from roofcal.harness.terminal import silent
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.store.archive import new_record
from tests.fake_server import fake_server

SERVER = "sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 60'"
OWNER = """
import sys, time
from roofcal.harness.measure.launch import launched
from roofcal.loadgen.endpoint import make_endpoint
with launched(sys.argv[1], make_endpoint(sys.argv[2]), 60, str):
    time.sleep(60)
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="needs timeout and setsid")
@pytest.mark.parametrize(
    ("command", "number"),
    [
        pytest.param(f"timeout 100 {SERVER} | tee log", signal.SIGKILL, id="own-group-kill"),
        pytest.param(f"(setsid {SERVER} &); sleep 60", signal.SIGHUP, id="daemon-hang-up"),
    ],
)
def test_the_server_is_stopped_however_it_hides_and_however_we_end(tmp_path, command, number):
    with fake_server() as fake, subprocess.Popen([sys.executable, "-c", OWNER, command, fake.url], cwd=tmp_path) as us:
        assert eventually((tmp_path / "pid").exists)
        server = psutil.Process(int((tmp_path / "pid").read_text()))
        us.send_signal(number)
        time.sleep(0.1)
        us.kill()  # under nohup, a hang-up is ignored
    assert eventually(lambda: is_gone(server))


@pytest.mark.parametrize("command", ["env docker run -itd image", "env podman compose up \\\n --detach"])
def test_a_container_that_would_outlive_us_is_refused(command):
    with fake_server() as fake:
        with pytest.raises(InputError, match="detached"):
            check_launch(command, make_endpoint(fake.url))
        with pytest.raises(InputError, match="already answers"):
            check_launch("env docker run image m -dp 2", make_endpoint(fake.url))


def test_a_front_end_that_lists_no_model_yet_is_waited_for():
    listings = [[{"id": "m"}], [], []]
    pages = {"/v1/models": lambda request: request.respond(200, {"data": listings.pop()})}
    with fake_server(pages=pages) as fake, launched("sleep 60", make_endpoint(fake.url), 30, silent):
        assert listings == []


def test_the_servers_log_is_quoted_to_the_user_and_not_in_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        fake_server(pages={"/v1/models": {"data": []}}) as fake,
        pytest.raises(RoofcalError, match=r'status 3 .* It said: "error: private".*log is'),
        new_record(tmp_path / "records", "calibrate") as writer,
    ):
        _fail_after_a_sample(writer, make_endpoint(fake.url))
    assert "status 3" in writer.record.warnings[0].message
    assert "private" not in writer.record.warnings[0].message
    assert [path.read_text() for path in tmp_path.glob("*.log")] == ["error: private\n"]


def _fail_after_a_sample(writer, endpoint):
    writer.append("notes.txt", b"measured")
    with launched("echo error: private; exit 3", endpoint, 30, silent):
        pass
