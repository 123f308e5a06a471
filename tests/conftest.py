import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Test workers share the cores, and OpenBLAS's own threads would spin against them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path_factory):
    """Keeps the tests' endpoints out of the user's own list."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(scope="session")
def shared():
    """Third-party data and rigs, which lie beside the checkout and are not part of it."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the reference data in {folder}")
    return folder


@pytest.fixture
def roofcal(tmp_path):
    """Runs the real command in a new process, in a scratch folder."""

    def run(*args, env=None, timeout=240):
        command = [sys.executable, "-m", "roofcal.harness", *map(str, args)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def served_url():
    """The URL of a `roofcal serve` of the test's own. Its small batch keeps a calibration short."""
    from roofcal.harness.api import serve

    with serve(port=0, max_batch=64) as url:
        yield url


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The same as `roofcal`, in this process, which is much faster."""
    from roofcal.harness.cli import main

    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["roofcal", *map(str, args)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(args, ended.value.code or 0, *capsys.readouterr())

    return run
