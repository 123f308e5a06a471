import tomllib

from tests.conftest import ROOT

FOLDERS = ("harness", "kernels", "loadgen", "calibration", "results")


def test_a_wheel_holds_every_folder_of_source():
    """An editable install finds a sub-package that is not listed, so no other quick test would miss it."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    assert set(listed) == {"roofcal", *(".".join(("roofcal", *folder.parts)) for folder in folders)}
