"""`make gpu-check` runs on a machine without our install, so it has to know every package that it needs."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IMPORTS = "import sys, roofcal.harness.cli, roofcal.harness.measure.calibrate, roofcal.harness.views.calibrate"


def test_the_script_looks_for_each_dependency_that_a_calibration_imports():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", dependency)[0] for dependency in dependencies}
    ours = {m for m, owners in packages_distributions().items() if owners[0].lower().replace("_", "-") in names}
    loaded = subprocess.check_output([sys.executable, "-P", "-c", f"{IMPORTS}; print(*sys.modules)"], text=True)
    needed = ours & set(loaded.split()) - {"markupsafe"}  # which comes with jinja2
    assert "msgspec" in needed
    assert needed <= set((ROOT / "benchmarks" / "gpu_check.sh").read_text().split())
