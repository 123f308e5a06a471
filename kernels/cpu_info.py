"""The processor's name, cores, cache and memory limit, as Linux reports them."""

import math
import os
import platform
from pathlib import Path


def cpu_name() -> str:
    return cpu_field("model name") or platform.machine()


def usable_cores() -> int:
    """Logical cores that this process may use. A container's quota is often far below what it can see."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = read_or_empty("/sys/fs/cgroup/cpu.max").split() or [
        read_or_empty(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    if len(quota) == 2 and all(number.isdigit() for number in quota):
        return max(1, min(cores, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def memory_limit_bytes() -> int | None:
    """A container's memory limit, which the kernel's own figures do not show."""
    limit = read_or_empty("/sys/fs/cgroup/memory.max") or read_or_empty("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return int(limit) if limit.isdigit() else None


def last_level_cache_bytes() -> int | None:
    sizes = [read_or_empty(str(path)) for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K") and size[:-1].isdigit()), default=None)


def read_or_empty(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def cpu_field(name: str) -> str:
    for line in read_or_empty("/proc/cpuinfo").partition("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""
