"""Install roofcal into a virtual environment. Uses the standard library alone, as it runs before anything else.

A GPU box usually has a torch that matches its driver, so that one is reused. It may sit in another virtual
environment, which `--system-site-packages` would miss; a .pth file that names this interpreter's packages covers both.
"""

import argparse
import ctypes
import os
import shlex
import site
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = (2, 11)
TRY_TORCH = "import torch; torch.ones(2).sum().item(); print(torch.__version__, torch.version.cuda or '')"
# From PyTorch's RELEASE.md. pip's default build has been for CUDA 13 since torch 2.11. Only the CUDA 12.6 builds run
# GPUs older than Turing, and they do not run Blackwell. 2.11 is the last release that has both CUDA 12 builds.
DEFAULT_CUDA, TURING, CUDA_12_TORCH = 13, (7, 5), "2.11.0"


class Driver(NamedTuple):
    cuda: int  # the newest major version of CUDA that it runs
    capability: "tuple[int, int]"  # of the first GPU

    def runs(self, cuda: int) -> bool:
        return cuda <= self.cuda and (cuda < DEFAULT_CUDA or self.capability >= TURING)


def ask_driver() -> "Driver | None":
    """Query the NVIDIA driver, without making a CUDA context. None if there is no driver or no visible GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if library.cuInit(0) or library.cuDriverGetVersion(ctypes.byref(version)):
        return None
    for value, attribute in ((major, 75), (minor, 76)):  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
        library.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    return Driver(version.value // 1000, (major.value, minor.value))


def output_of(python: "str | Path", code: str) -> str:
    """What the code prints, or nothing if it fails. Run from the root so that no folder here shadows a package."""
    done = subprocess.run([str(python), "-c", code], capture_output=True, text=True, cwd="/")
    return done.stdout.strip() if done.returncode == 0 else ""


def is_supported(torch_version: str) -> bool:
    return bool(torch_version) and tuple(map(int, torch_version.split(".")[:2])) >= OLDEST_TORCH


def create(venv: Path) -> Path:
    python = venv / "bin" / "python"
    # Until python3-venv is installed, Debian's Python fails here and leaves an environment with no pip.
    ready = (venv / "bin" / "pip").exists()
    if not ready and subprocess.run([sys.executable, "-m", "venv", str(venv)]).returncode:
        sys.exit(f"error: cannot create {venv}. On Debian and Ubuntu, install python3-venv.")
    return python


def share_packages(python: Path) -> None:
    """Let the environment see this interpreter's packages, behind its own."""
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    folders += site.getsitepackages()
    target = Path(output_of(python, "import sysconfig; print(sysconfig.get_path('purelib'))"))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders if os.path.isdir(folder)]
    (target / "machine-packages.pth").write_text("".join(lines))


def why_not_reuse(version: str, cuda: str, driver: "Driver | None") -> "str | None":
    """Why the machine's torch, built for this version of CUDA or for none, will not do."""
    if not version:
        return "This machine has no working torch"
    if not is_supported(version):
        return f"This machine's torch {version} is too old"
    if driver and not (cuda and driver.runs(int(cuda.split(".")[0]))):
        return f"This machine's torch {version} cannot use its GPU"
    return None


def older_build_advice(python: Path, driver: Driver) -> str:
    """The error for a GPU that pip's default torch cannot use, with the commands that install one that can."""
    without = "To install without GPU support, put CUDA_VISIBLE_DEVICES= before the make command."
    if driver.cuda < 12:
        return f"error: the NVIDIA driver stops at CUDA {driver.cuda}, and torch needs 12 (driver 525).\n{without}"
    old_gpu = driver.capability < TURING
    why = "has dropped this GPU" if old_gpu else "needs NVIDIA driver 580 or newer"
    run, build = shlex.quote(str(python)), "cu126" if old_gpu else "cu128"
    return (
        f"error: pip would install torch for CUDA {DEFAULT_CUDA}, which {why}. Run this, then make again:\n"
        f"  {run} -m pip install uv && {run} -m uv pip install torch=={CUDA_12_TORCH} --torch-backend={build}\n"
        f"{without}"
    )


def torch_requirement(python: Path, tested: str) -> "list[str]":
    """What to ask pip for: nothing when the environment has a usable torch, or can borrow the machine's."""
    if is_supported(output_of(python, TRY_TORCH)):
        return []
    driver = ask_driver()
    version, _, cuda = output_of(sys.executable, TRY_TORCH).partition(" ")
    problem = why_not_reuse(version, cuda, driver)
    if problem is None:
        print(f"Reusing this machine's torch {version}.", file=sys.stderr)
        share_packages(python)
        return []
    if driver and not driver.runs(DEFAULT_CUDA):
        sys.exit(f"{problem}.\n{older_build_advice(python, driver)}")
    print(f"{problem}: installing {tested}.", file=sys.stderr)
    return [f"torch=={tested}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("--torch", required=True, help="the release to install when the machine has none")
    parser.add_argument("--extra", help="an optional dependency group")
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        found = sys.version.split()[0]
        sys.exit(f"error: roofcal needs Python 3.11 or newer, not {found}. Try make PYTHON=python3.11.")
    python = create(args.venv.resolve())
    torch = torch_requirement(python, args.torch)
    project = f"{ROOT}[{args.extra}]" if args.extra else str(ROOT)
    print(f"Installing roofcal{f'[{args.extra}]' if args.extra else ''} into {args.venv} ...", file=sys.stderr)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip, *torch, "--editable", project], stdout=sys.stderr).returncode:
        sys.exit("error: pip failed, for the reason above. Nothing was measured; run make again once it is fixed.")
    # Containers often set PYTHONDONTWRITEBYTECODE, and an editable install would then be compiled by every command.
    folders = [str(path.parent) for path in ROOT.glob("*/py.typed")]
    subprocess.run([str(python), "-m", "compileall", "-q", *folders], check=False)


if __name__ == "__main__":
    main()
