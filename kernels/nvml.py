"""Read-only NVML queries. Each field is queried on its own, as containers and MIG refuse some of them."""

import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from typing import Any

import pynvml
from msgspec import Struct

from roofcal.results.schema.conditions import Condition, Conditions, detected, unknown
from roofcal.results.schema.device import Telemetry

_POLL_S = 0.025
_INSTANT_POWER_FIELD = 186  # plain power usage is a one-second average on Hopper
_MEMORY_TEMPERATURE_FIELD = 82
# Per link. Up to Hopper: replays and recoveries. From Blackwell: link integrity errors and recovery events.
_NVLINK_ERROR_FIELDS = (161, 162, 211, 215)
_FIELD_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # in the order of nvmlValueType_t
_MOST_NVLINKS = 18
_IDLE_BYTES = 2 * 2**30  # a driver's reserve and a desktop stay below this
_THROTTLE_BITS = {
    "application_clocks": 0x2,
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
# An old nvidia-ml-py lacks the newer functions altogether.
_REFUSALS = (pynvml.NVMLError, AttributeError)

Query = Callable[[Any], Any]


class LocalGpu(Struct, frozen=True):
    """A GPU of this machine. `pids` is empty, and the sizes are None, where NVML does not report them."""

    name: str
    uuid: str
    pids: tuple[int, ...]
    used_bytes: int | None
    memory_bytes: int | None

    @property
    def busy(self) -> bool:
        """Whether it is in use. A container sees another container's memory, but not its processes."""
        return bool(self.pids) or (self.used_bytes or 0) > _IDLE_BYTES


@cache
def _start() -> str | None:
    """Start NVML once. Returns why it cannot be used, or None."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return f"NVML: {error}"
    return None


def _condition(handle: Any, *queries: Query) -> Condition:
    """Return the first result that NVML gives, or why it refused. Later queries are older names for the first."""
    reason = ""
    for query in queries:
        try:
            return detected(query(handle))
        except _REFUSALS as error:
            reason = f"NVML: {error}"
    return unknown(reason)


def _value(handle: Any, *queries: Query) -> Any:
    return _condition(handle, *queries).value


def _pids(handle: Any) -> tuple[int, ...]:
    return tuple(process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))


def local_gpus() -> list[LocalGpu]:
    """List every GPU that the driver shows, without making a CUDA context."""
    count = 0 if _start() else _value(None, lambda _: pynvml.nvmlDeviceGetCount()) or 0
    gpus = []
    for handle in (_value(index, pynvml.nvmlDeviceGetHandleByIndex) for index in range(count)):
        if handle is None:
            continue
        memory = _value(
            handle, lambda h: pynvml.nvmlDeviceGetMemoryInfo(h, pynvml.nvmlMemory_v2), pynvml.nvmlDeviceGetMemoryInfo
        )
        name, uuid = (_value(handle, query) or "" for query in (pynvml.nvmlDeviceGetName, pynvml.nvmlDeviceGetUUID))
        gpus.append(LocalGpu(name, uuid, _value(handle, _pids) or (), memory and memory.used, memory and memory.total))
    return gpus


def _find(uuid: str) -> Condition:
    """Get a GPU's handle by UUID, since NVML and CUDA number GPUs differently."""
    if reason := _start():
        return unknown(reason)
    as_slice = uuid.replace("GPU-", "MIG-", 1)
    return _condition(None, *(lambda _, name=name: pynvml.nvmlDeviceGetHandleByUUID(name) for name in (uuid, as_slice)))


def _read(found: Condition, *queries: Query) -> Condition:
    """Query the GPU that `_find` returned, or pass on why it was not found."""
    return found if found.value is None else _condition(found.value, *queries)


def _nvlinks(handle: Any) -> str:
    """Active links by what is at their other end, such as `18 to switch`."""
    ends: Counter[str] = Counter()
    pynvml.nvmlDeviceGetNvLinkState(handle, 0)  # a GPU without NVLink refuses this
    for link in range(_MOST_NVLINKS):
        with suppress(*_REFUSALS):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                kind = _value(link, lambda link: pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link))
                ends[{0: "GPU", 2: "switch"}.get(kind, "unknown device")] += 1
    return ", ".join(f"{count} to {end}" for end, count in sorted(ends.items())) or "none active"


_FACTS: dict[str, Query] = {
    "driver": lambda _: pynvml.nvmlSystemGetDriverVersion(),
    "vbios": lambda h: pynvml.nvmlDeviceGetVbiosVersion(h),
    "max_sm_clock_hz": lambda h: pynvml.nvmlDeviceGetMaxClockInfo(h, pynvml.NVML_CLOCK_SM) * 1e6,
    "max_memory_clock_hz": lambda h: pynvml.nvmlDeviceGetMaxClockInfo(h, pynvml.NVML_CLOCK_MEM) * 1e6,
    "power_limit_w": lambda h: pynvml.nvmlDeviceGetEnforcedPowerLimit(h) / 1e3,
    "default_power_limit_w": lambda h: pynvml.nvmlDeviceGetPowerManagementDefaultLimit(h) / 1e3,
    "ecc": lambda h: bool(pynvml.nvmlDeviceGetEccMode(h)[0]),
    "uncorrected_ecc_errors": lambda h: pynvml.nvmlDeviceGetTotalEccErrors(
        h, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    ),
    "max_memory_temperature_c": lambda h: pynvml.nvmlDeviceGetTemperatureThreshold(
        h, pynvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX
    ),
    "mig": lambda h: bool(pynvml.nvmlDeviceGetMigMode(h)[0]),
    "persistence": lambda h: bool(pynvml.nvmlDeviceGetPersistenceMode(h)),
    "virtualisation": lambda h: {0: "none", 1: "pass-through", 2: "vGPU"}.get(
        pynvml.nvmlDeviceGetVirtualizationMode(h), "vGPU host"
    ),
    "pcie": lambda h: f"gen {pynvml.nvmlDeviceGetMaxPcieLinkGeneration(h)} x{pynvml.nvmlDeviceGetCurrPcieLinkWidth(h)}",
    "nvlink": _nvlinks,
}


def gpu_conditions(uuid: str) -> Conditions:
    found = _find(uuid)
    return {f"device.{name}": _read(found, query) for name, query in _FACTS.items()}


def _field_sum(handle: Any, fields: Sequence[int | tuple[int, int]]) -> float:
    """Sum those of the fields that the GPU supports, in one call. Each is an id, or an id and a link."""
    values = pynvml.nvmlDeviceGetFieldValues(handle, fields)
    if all(field.nvmlReturn for field in values):
        raise pynvml.NVMLError(values[0].nvmlReturn)
    return float(sum(getattr(field.value, _FIELD_TYPES[field.valueType]) for field in values if not field.nvmlReturn))


_ERROR_COUNTERS: dict[str, Query] = {
    "uncorrected_ecc_errors": _FACTS["uncorrected_ecc_errors"],
    "remapped_rows": lambda h: sum(pynvml.nvmlDeviceGetRemappedRows(h)[:2]),  # for correctable errors, and the others
    "row_remap_pending": lambda h: pynvml.nvmlDeviceGetRemappedRows(h)[2],
    "row_remap_failed": lambda h: pynvml.nvmlDeviceGetRemappedRows(h)[3],
    "pcie_replays": lambda h: pynvml.nvmlDeviceGetPcieReplayCounter(h),
    "nvlink_errors": lambda h: _field_sum(h, list(product(_NVLINK_ERROR_FIELDS, range(_MOST_NVLINKS)))),
}


def error_counts(uuid: str) -> dict[str, int]:
    """Read a GPU's error counters. Those that NVML refuses are left out."""
    found = _find(uuid)
    counts = {name: _read(found, query).value for name, query in _ERROR_COUNTERS.items()}
    return {name: int(count) for name, count in counts.items() if count is not None}


_READINGS: dict[str, tuple[Query, ...]] = {
    "sm_clock_hz": (lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM) * 1e6,),
    "memory_clock_hz": (lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_MEM) * 1e6,),
    "power_w": (
        lambda h: _field_sum(h, [_INSTANT_POWER_FIELD]) / 1e3,
        lambda h: pynvml.nvmlDeviceGetPowerUsage(h) / 1e3,
    ),
    "temperature_c": (
        lambda h: float(pynvml.nvmlDeviceGetTemperatureV(h, pynvml.NVML_TEMPERATURE_GPU)),
        lambda h: float(pynvml.nvmlDeviceGetTemperature(h, pynvml.NVML_TEMPERATURE_GPU)),
    ),
    "throttle": (
        lambda h: pynvml.nvmlDeviceGetCurrentClocksEventReasons(h),
        lambda h: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(h),
    ),
}


class Watcher:
    """Polls one GPU from a thread while this process keeps it busy."""

    def __init__(self, uuid: str) -> None:
        self._found = _find(uuid)
        self._polls: list[Conditions] = []

    def sm_clock_hz(self) -> float | None:
        clock = _read(self._found, *_READINGS["sm_clock_hz"]).value
        return None if clock is None else float(clock)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._polls = []
        done = threading.Event()

        def poll() -> None:
            while not self._polls or not done.wait(_POLL_S):
                self._polls.append({name: _read(self._found, *queries) for name, queries in _READINGS.items()})

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def telemetry(self) -> Telemetry:
        """Summarise the polls of the last `watching`."""
        # One of the processes is this one, under a number that a container does not know it by.
        others = _read(self._found, lambda h: max(0, len(set(_pids(h))) - 1))
        memory = _read(self._found, lambda h: _field_sum(h, [_MEMORY_TEMPERATURE_FIELD]))  # too slow-moving to poll
        answers: dict[str, list[Any]] = {
            name: [poll[name].value for poll in self._polls if poll[name].value is not None] for name in _READINGS
        }
        refused = {name: self._polls[0][name].note for name, values in answers.items() if not values}
        once = {"other_processes": others, "memory_temperature_c": memory}
        refused |= {name: answer.note for name, answer in once.items() if answer.value is None}
        reasons = Counter(name for bits in answers["throttle"] for name, bit in _THROTTLE_BITS.items() if bits & bit)

        def over(name: str, reduce: Callable[[list[float]], float]) -> float | None:
            return reduce(answers[name]) if answers[name] else None

        return Telemetry(
            polls=len(self._polls),
            sm_clock_hz=over("sm_clock_hz", statistics.median),
            memory_clock_hz=over("memory_clock_hz", statistics.median),
            power_w=over("power_w", statistics.fmean),
            temperature_c=over("temperature_c", max),
            memory_temperature_c=float(memory.value) if memory.value else None,  # GDDR has no sensor, and gives 0
            throttle={name: count / len(answers["throttle"]) for name, count in reasons.items()},
            other_processes=None if others.value is None else int(others.value),
            unknown=refused,
        )
