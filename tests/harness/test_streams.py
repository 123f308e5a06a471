"""A run survives whatever its standard streams are, or ends in one line."""

import json
import shlex
import subprocess
import sys

import pytest

from roofcal.harness import __main__ as entry
from roofcal.harness import api
from tests.fake_server import fake_server

ROOFCAL = shlex.join([sys.executable, "-m", "roofcal.harness"])


def shell(line, folder):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("redirection", ["<&- >&-", "2>&1 | head -1", "2>/dev/full"])
def test_a_load_completes_without_its_streams(redirection, tmp_path):
    with fake_server() as server:
        done = shell(
            f"{ROOFCAL} load --url {server.url} --rate 50 --requests 3 --output-tokens 3 {redirection}", tmp_path
        )
    assert done.returncode == 0, done.stderr
    record = api.read_record(archive=tmp_path / "records")
    assert (record.status, record.runs[0].requests.ok) == ("complete", 3)


def test_a_result_that_cannot_be_written_fails_in_one_line(tmp_path):
    done = shell(f"{ROOFCAL} gpus >/dev/full", tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: cannot write to standard output: no space left on device.\n")


def test_json_is_utf_8_in_an_ascii_locale(tmp_path):
    (tmp_path / "gpu-µ.json").write_text('{"tflops": {"bf16": 989}, "bandwidth_gb_s": 3350, "memory_gb": 80}')
    line = f"PYTHONIOENCODING=ascii {ROOFCAL} check --gpu gpu-µ.json --tok-s 1 --json"
    assert json.loads(shell(line, tmp_path).stdout)["claim"]["gpu"] == "gpu-µ"


def test_ctrl_c_before_a_command_starts_is_no_traceback(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(entry, "_prepare_streams", interrupted)
    with pytest.raises(SystemExit, match="130"):
        entry.main()
