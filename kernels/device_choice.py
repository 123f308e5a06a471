"""Choose the device to measure. A GPU is never passed over for the CPU in silence, nor taken from another process."""

import ctypes
import os

import psutil
from msgspec.structs import replace

from roofcal.calibration.device.setup import DeviceInfo
from roofcal.kernels import cpu_info, nvml, processes
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import detected

_USUAL_CACHE_BYTES = 32 * 2**20  # where the system does not report it
_OWN_BYTES = 3 * 2**30  # the most that the driver's reserve and our own context take of an idle GPU


def choose_device(wanted: str, count: int | None, *, allow_busy: bool) -> tuple[DeviceInfo, tuple[int, ...]]:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`, and the GPUs to load at once, where there are several."""
    gpus = [] if wanted == "cpu" else nvml.local_gpus()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    if wanted == "cpu" or (wanted == "auto" and (hidden or not (gpus or _has_cuda_driver()))):
        return _cpu(count)
    busy = {gpu.uuid: _describe_use(gpu) for gpu in gpus if gpu.busy}
    index = int(wanted.partition(":")[2] or 0)
    survey = processes.survey(index, [] if allow_busy else list(busy))
    if not survey.gpus and wanted == "auto" and not gpus:
        return _cpu(count)
    if not survey.gpus:
        found = f"the driver shows a {gpus[0].name}, but" if gpus else "there is no CUDA device:"
        raise InputError(f"{found} {survey.reason}. Install a torch that matches the driver, or use --device cpu.")
    if index >= len(survey.gpus):
        raise InputError(f"there is no cuda:{index}. The last device is cuda:{len(survey.gpus) - 1}.")
    device = survey.gpus[index]
    idle = [gpu.index for gpu in survey.gpus if gpu.uuid not in busy and gpu.index != index]
    if use := busy.get(device.uuid) or _unlisted_use(device):
        if not allow_busy:
            other = f"Use --device cuda:{idle[0]}" if idle else "Stop it"
            raise InputError(
                f"the {device.name} (cuda:{index}) is in use: {use}. Measuring would skew the figures and could take"
                f" a server down. {other}, or insist with --allow-busy."
            )
        device = replace(device, shared_with=use)
    return device, _group(survey.gpus, device, idle, 1 if count is None and ":" in wanted else count)


def _has_cuda_driver() -> bool:
    """A container may be given CUDA without NVML."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _describe_use(gpu: nvml.LocalGpu) -> str:
    holder = f"process {', '.join(map(str, gpu.pids[:3]))}" if gpu.pids else "another process"
    return holder + (f" holds {gpu.used_bytes / 1e9:.1f} GB" if gpu.used_bytes else " is running on it")


def _unlisted_use(device: DeviceInfo) -> str | None:
    """Detect another process from the memory in use, for where NVML lists none."""
    used = device.memory_bytes - device.free_bytes
    return f"another process holds about {used / 1e9:.0f} GB" if used > _OWN_BYTES else None


def _group(gpus: list[DeviceInfo], device: DeviceInfo, idle: list[int], count: int | None) -> tuple[int, ...]:
    """The GPUs to load at once: idle ones of the same model. MIG slices cannot reach each other."""
    group = [device.index, *(index for index in idle if gpus[index].name == device.name and not device.mig)]
    if count is not None and count > len(group):
        raise InputError(f"--cards {count} is more than the {len(group)} idle {device.name} here. Ask for fewer.")
    return tuple(group[:count]) if len(group[:count]) > 1 else ()


def _threads() -> int:
    """One thread for each physical core, as BLAS prefers, unless OMP_NUM_THREADS is set."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return min(cpu_info.usable_cores(), psutil.cpu_count(logical=False) or cpu_info.usable_cores())


def _cpu(count: int | None) -> tuple[DeviceInfo, tuple[int, ...]]:
    """Describe the CPU. `count` processes stand in for GPUs."""
    memory, threads = psutil.virtual_memory(), _threads()
    if count is not None and count > max(2, cpu_info.usable_cores()):
        raise InputError(f"--cards {count} is more than this CPU has cores. Ask for fewer.")
    limit = min(cpu_info.memory_limit_bytes() or memory.total, memory.total)
    device = DeviceInfo(
        kind="cpu",
        name=cpu_info.cpu_name(),
        memory_bytes=limit,
        free_bytes=round(0.8 * min(memory.available, limit)),  # running out here kills a process, maybe not ours
        cache_bytes=cpu_info.last_level_cache_bytes() or _USUAL_CACHE_BYTES,
        threads=threads,
        lacks={dtype: f"a CPU has no {dtype} arithmetic" for dtype in ("fp8", "nvfp4")},
        conditions={"device.threads": detected(threads)},
    )
    return device, tuple(range(count)) if count and count > 1 else ()
