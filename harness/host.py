"""The machine and the software that a run was made with."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from roofcal.kernels.cpu_info import cpu_field, cpu_name, read_or_empty, usable_cores
from roofcal.results.schema.conditions import Condition, Conditions, detected, unknown

_LIBRARIES = ("roofcal", "torch", "triton", "numpy", "scipy", "nvidia-ml-py", "uvloop", "httptools")


def host_conditions() -> Conditions:
    """`host.*` and `software.*`. No library is imported to learn its version."""
    return {
        "host.name": detected(platform.node()),
        "host.os": detected(f"{platform.system()} {platform.release()}"),
        "host.architecture": detected(platform.machine()),
        "host.cpu": detected(cpu_name()),
        "host.cores": detected(usable_cores(), "after affinity and container limits"),
        "host.memory_bytes": detected(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")),
        "host.governor": _from_file("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        "host.virtualisation": _virtualisation(),
        "host.container": _container(),
        "host.load": detected(round(os.getloadavg()[0], 2), "one-minute load average at the start"),
        "software.python": detected(platform.python_version()),
        **{f"software.{name}": _version(name) for name in _LIBRARIES},
        "software.commit": _commit(),
    }


def _from_file(path: str) -> Condition:
    text = read_or_empty(path)
    return detected(text) if text else unknown(f"{path} is not readable")


def _virtualisation() -> Condition:
    flags = cpu_field("flags").split()
    if not flags:
        return unknown("the processor's flags are not readable")
    if "hypervisor" not in flags:
        return detected("none", "no hypervisor flag")
    return detected("virtual machine", read_or_empty("/sys/class/dmi/id/sys_vendor") or "hypervisor flag")


def _container() -> Condition:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return detected("kubernetes", "KUBERNETES_SERVICE_HOST is set")
    for name, marker in (("docker", "/.dockerenv"), ("podman", "/run/.containerenv")):
        if os.path.exists(marker):
            return detected(name, f"{marker} exists")
    return unknown("no sign of one")


def _version(name: str) -> Condition:
    try:
        return detected(metadata.version(name))
    except metadata.PackageNotFoundError:
        return unknown("not installed")


def _commit() -> Condition:
    checkout = Path(__file__).resolve().parent.parent
    if not (checkout / ".git").exists():
        return unknown("not run from a checkout")
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return unknown("git did not answer")
    lines = done.stdout.splitlines()
    edited = any(not line.startswith("#") for line in lines)
    return detected(lines[0].split()[-1][:12] + ("-dirty" if edited else ""))
