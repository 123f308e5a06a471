"""The steps of examples/server-upgrade.yml, against two simulated servers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import roofcal

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_workflow_stops_a_slower_upgrade(tmp_path):
    # The same benchmark, cut down to a few seconds, and with an SLO that a busy host meets.
    config = (EXAMPLES / "chat.toml").read_text()
    quick = {"rate": 10, "requests": 50, "warmup": 0, "prompt-tokens": 256, "output-tokens": 16, "slo": '"ttft=5s"'}
    for key, value in quick.items():
        config, count = re.subn(rf"(?m)^{key} = .*", f"{key} = {value}", config)
        assert count == 1
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/chat.toml").write_text(config)
    (tmp_path / "roofcal").write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m roofcal.harness "$@"\n')
    (tmp_path / "roofcal").chmod(0o755)
    steps = yaml.safe_load((EXAMPLES / "server-upgrade.yml").read_text())["jobs"]["gate"]["steps"]
    with (
        roofcal.serve(port=0, step_overhead="10ms") as current,
        roofcal.serve(port=0, step_overhead="40ms", max_batch=64) as upgraded,
    ):
        env = os.environ | {"CURRENT_URL": current, "UPGRADED_URL": upgraded, "GITHUB_STEP_SUMMARY": "summary.md"}
        env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
        done = [
            subprocess.run(["bash", "-e", "-c", step["run"]], cwd=tmp_path, env=env, capture_output=True, text=True)
            for step in steps
            if "run" in step and step["name"] != "Install roofcal"
        ]
    old, new = roofcal.read_records(archive=tmp_path / "records")
    # A host too busy to send on time makes a run invalid, which fails the gate as well.
    assert [step.returncode for step in done] == [0, 0 if new.valid else 3, 3], [step.stderr for step in done]
    summary = (tmp_path / "summary.md").read_text()
    assert summary.startswith("### roofcal: gate failed (simulated)")
    assert "| `server.max_batch` | `256` | `64` |" in summary
    assert ("**slower, gate failed**" if old.valid and new.valid else "invalid") in summary
    assert (tmp_path / "comparison.html").is_file()

    artifact = shutil.make_archive(tmp_path / "records", "zip", tmp_path, "records")
    roofcal.import_results([artifact], archive=tmp_path / "history")
    assert [point.label for point in roofcal.trend(archive=tmp_path / "history").points] == ["current", "upgraded"]
