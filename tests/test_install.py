"""Which torch `make install` chooses, given the machine's own and its NVIDIA driver."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import install
from scripts.install import Driver

PYTHON = Path("/my project/.venv/bin/python")
H100_580, H100_535, V100_580 = Driver(13, (9, 0)), Driver(12, (9, 0)), Driver(13, (7, 0))


@pytest.fixture
def choose(monkeypatch):
    def run(driver, machine_torch, own_torch=""):
        monkeypatch.setattr(install, "ask_driver", lambda: driver)
        monkeypatch.setattr(install, "output_of", lambda python, _: own_torch if python == PYTHON else machine_torch)
        monkeypatch.setattr(install, "share_packages", lambda _: None)
        return install.torch_requirement(PYTHON, "2.13.0")

    return run


@pytest.mark.parametrize(
    ("driver", "machine_torch", "installs"),
    [
        (None, "", True),
        (None, "2.13.0+cpu", False),
        (H100_580, "2.6.0+cu124 12.4", True),
        (H100_580, "2.13.0+cpu", True),
        (H100_580, "2.11.0+cu130 13.0", False),
        (H100_535, "2.11.0+cu128 12.8", False),
        (V100_580, "2.13.0+cu126 12.6", False),
    ],
)
def test_a_torch_that_can_use_the_gpu_is_reused(choose, driver, machine_torch, installs):
    assert choose(driver, machine_torch) == ["torch==2.13.0"] * installs


@pytest.mark.parametrize(
    ("driver", "machine_torch", "advice"),
    [
        (H100_535, "", r"driver 580(?s:.*)'/my project/.venv/bin/python' -m uv pip install torch==2.11.0 .*=cu128"),
        (H100_535, "2.13.0+cu130 13.0", "cannot use its GPU(?s:.*)cu128"),
        (V100_580, "", "dropped this GPU(?s:.*)cu126"),
        (Driver(11, (8, 0)), "", "driver 525"),
    ],
)
def test_a_build_that_the_driver_cannot_run_is_never_installed(choose, driver, machine_torch, advice):
    with pytest.raises(SystemExit, match=advice):
        choose(driver, machine_torch)
    assert choose(driver, machine_torch, own_torch="2.11.0+cu128 12.8") == []  # once the advice is followed


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="builds a stand-in driver with gcc")
@pytest.mark.parametrize(("init_status", "answer"), [(0, "Driver(cuda=12, capability=(8, 6))"), (100, "None")])
def test_the_driver_is_asked(tmp_path, init_status, answer):
    source = f"""
        int cuInit(unsigned flags) {{ return {init_status}; }}
        int cuDriverGetVersion(int *out) {{ *out = 12040; return 0; }}
        int cuDeviceGetAttribute(int *out, int which, int device) {{ *out = which == 75 ? 8 : 6; return 0; }}
    """
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    ask = [sys.executable, "-S", "-c", "import install; print(install.ask_driver())"]
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output(ask, cwd=Path(install.__file__).parent, env=env, text=True).strip() == answer
