"""Carry roofcal's dependencies to an offline GPU machine. Uses only the standard library and pip.

`gather` downloads wheels for that machine. There, `unpack` installs just the ones that its Python lacks, into a folder
of their own. Both take the list from pyproject.toml. torch is never carried.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USUALLY_INSTALLED = "numpy scipy pandas pyarrow"  # and most of the download
NEWEST_GLIBC = 28  # 2.28 is the oldest that torch's own wheels run on


def package_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def requirements(without: list[str]) -> list[str]:
    """What roofcal and its tests require, less torch and the packages named."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    left_out = {"torch", *map(package_name, without)}
    wanted = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    return [requirement for requirement in wanted if package_name(requirement) not in left_out]


def gather(wheels: Path, python_version: str, machine: str, have: list[str]) -> None:
    """Download wheels for another machine. pip is among them, as an environment made by uv has none."""
    tags = [*(f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 4, -1)), "manylinux2014"]
    target = [f"--python-version={python_version}", *(f"--platform={tag}_{machine}" for tag in tags)]
    with tempfile.TemporaryDirectory() as draft:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", draft]
        if subprocess.run([*download, *target, "pip", *requirements(have)]).returncode:
            sys.exit("error: pip could not download the wheels, for the reason above.")
        wheels.mkdir(parents=True, exist_ok=True)
        for fresh in Path(draft).glob("*.whl"):
            for stale in wheels.glob(f"{fresh.name.split('-')[0]}-*.whl"):
                stale.unlink()
            shutil.move(fresh, wheels)
    sizes = [wheel.stat().st_size for wheel in wheels.glob("*.whl")]
    print(f"{wheels} holds {len(sizes)} wheels for Python {python_version} on {machine}: {sum(sizes) >> 20} MiB.")
    print(f"Copy it along with the checkout. That machine must have {', '.join(['torch', *have])}.")


def unpack(wheels: Path, site: Path, wanted: list[str]) -> None:
    """Install into `site` whatever this Python lacks, or has in a version that will not do. Nothing is fetched."""
    carried_pip = next((str(wheel / "pip") for wheel in wheels.glob("pip-*.whl")), None)
    pip = [sys.executable, *([carried_pip] if carried_pip else ["-m", "pip"]), "--isolated", "install", "--quiet"]
    pip += ["--no-index", "--no-cache-dir", "--disable-pip-version-check", "--root-user-action=ignore"]
    links = ["--find-links", str(wheels)] if wheels.is_dir() else []
    plan = subprocess.run([*pip, *links, "--dry-run", "--report", "-", *wanted], stdout=subprocess.PIPE)
    if plan.returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"error: {sys.executable} lacks a package, named above, and {wheels} has no wheel of it. On a machine with"
            f" a network, run `make gpu-wheels GPU_PYTHON={version}` (add HAVE= for {USUALLY_INSTALLED} too)."
        )
    if lacking := json.loads(plan.stdout)["install"]:
        print(f"From {wheels}: {', '.join(sorted(item['metadata']['name'] for item in lacking))}", file=sys.stderr)
        files = [item["download_info"]["url"] for item in lacking]
        if subprocess.run([*pip, "--no-deps", "--no-compile", "--target", str(site), *files]).returncode:
            sys.exit(f"error: pip could not unpack the wheels in {wheels}, for the reason above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    gathering, unpacking = actions.add_parser("gather"), actions.add_parser("unpack")
    for action in (gathering, unpacking):
        action.add_argument("wheels", type=Path)
    gathering.add_argument("--python", default="3.12", help="the GPU machine's Python version")
    gathering.add_argument("--machine", default="x86_64", help="its processor: x86_64, or aarch64 for Grace")
    gathering.add_argument("--have", default=USUALLY_INSTALLED, help="packages that it has, separated by spaces")
    unpacking.add_argument("site", type=Path)
    args = parser.parse_args()
    if args.action == "gather":
        gather(args.wheels, args.python, args.machine, args.have.replace(",", " ").split())
    else:
        unpack(args.wheels, args.site, requirements([]))


if __name__ == "__main__":
    main()
