"""Read-only questions to NVML. Each field is asked for on its own, as containers and MIG refuse some of them."""

import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import pynvml
from msgspec import Struct

from roofcal.results.schema.conditions import Condition, Conditions, detected, unknown
from roofcal.results.schema.device import Telemetry

_POLL_S = 0.025
_INSTANT_POWER_FIELD = 186  # plain power usage is a one-second average on Hopper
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

Question = Callable[[Any], Any]


class LocalCard(Struct, frozen=True):
    """`pids` is empty, and the sizes are None, where NVML will not tell."""

    name: str
    uuid: str
    pids: tuple[int, ...]
    used_bytes: int | None
    memory_bytes: int | None

    @property
    def busy(self) -> bool:
        """A container is not shown the processes of another, but it is shown their memory."""
        return bool(self.pids) or (self.used_bytes or 0) > _IDLE_BYTES


@cache
def _start() -> str | None:
    """Why NVML cannot be used, or None."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return f"NVML: {error}"
    return None


def _ask(handle: Any, *questions: Question) -> Condition:
    """The first answer. Later questions are older names of the same thing."""
    reason = ""
    for question in questions:
        try:
            return detected(question(handle))
        except _REFUSALS as error:
            reason = f"NVML: {error}"
    return unknown(reason)


def _answer(handle: Any, *questions: Question) -> Any:
    return _ask(handle, *questions).value


def _pids(handle: Any) -> tuple[int, ...]:
    return tuple(process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))


def local_cards() -> list[LocalCard]:
    """Every card that the driver shows, found without making a CUDA context."""
    count = 0 if _start() else _answer(None, lambda _: pynvml.nvmlDeviceGetCount()) or 0
    cards = []
    for handle in (_answer(index, pynvml.nvmlDeviceGetHandleByIndex) for index in range(count)):
        if handle is None:
            continue
        memory = _answer(
            handle, lambda h: pynvml.nvmlDeviceGetMemoryInfo(h, pynvml.nvmlMemory_v2), pynvml.nvmlDeviceGetMemoryInfo
        )
        name, uuid = (_answer(handle, ask) or "" for ask in (pynvml.nvmlDeviceGetName, pynvml.nvmlDeviceGetUUID))
        cards.append(
            LocalCard(name, uuid, _answer(handle, _pids) or (), memory and memory.used, memory and memory.total)
        )
    return cards


def _find(uuid: str) -> Condition:
    """By UUID, since NVML and CUDA number the cards differently."""
    if reason := _start():
        return unknown(reason)
    as_slice = uuid.replace("GPU-", "MIG-", 1)
    return _ask(None, *(lambda _, name=name: pynvml.nvmlDeviceGetHandleByUUID(name) for name in (uuid, as_slice)))


def _nvlinks(handle: Any) -> str:
    """Active links by what is at their other end, such as `18 to switch`."""
    ends: Counter[str] = Counter()
    pynvml.nvmlDeviceGetNvLinkState(handle, 0)  # a card without NVLink refuses this
    for link in range(_MOST_NVLINKS):
        with suppress(*_REFUSALS):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                kind = _answer(link, lambda link: pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link))
                ends[{0: "GPU", 2: "switch"}.get(kind, "unknown device")] += 1
    return ", ".join(f"{count} to {end}" for end, count in sorted(ends.items())) or "none active"


_FACTS: dict[str, Question] = {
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
    "mig": lambda h: bool(pynvml.nvmlDeviceGetMigMode(h)[0]),
    "persistence": lambda h: bool(pynvml.nvmlDeviceGetPersistenceMode(h)),
    "virtualisation": lambda h: {0: "none", 1: "pass-through", 2: "vGPU"}.get(
        pynvml.nvmlDeviceGetVirtualizationMode(h), "vGPU host"
    ),
    "pcie": lambda h: f"gen {pynvml.nvmlDeviceGetMaxPcieLinkGeneration(h)} x{pynvml.nvmlDeviceGetCurrPcieLinkWidth(h)}",
    "nvlink": _nvlinks,
}


def card_conditions(uuid: str) -> Conditions:
    found = _find(uuid)
    return {f"device.{name}": found if found.value is None else _ask(found.value, ask) for name, ask in _FACTS.items()}


def _instant_power_w(handle: Any) -> float:
    field = pynvml.nvmlDeviceGetFieldValues(handle, [_INSTANT_POWER_FIELD])[0]
    if field.nvmlReturn:
        raise pynvml.NVMLError(field.nvmlReturn)
    return float(field.value.uiVal / 1e3)


_READINGS: dict[str, tuple[Question, ...]] = {
    "sm_clock_hz": (lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM) * 1e6,),
    "memory_clock_hz": (lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_MEM) * 1e6,),
    "power_w": (_instant_power_w, lambda h: pynvml.nvmlDeviceGetPowerUsage(h) / 1e3),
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
    """Polls one card from a thread while this process keeps it busy."""

    def __init__(self, uuid: str) -> None:
        self._found = _find(uuid)
        self._polls: list[Conditions] = []

    def _read(self, *questions: Question) -> Condition:
        return self._found if self._found.value is None else _ask(self._found.value, *questions)

    def sm_clock_hz(self) -> float | None:
        clock = self._read(*_READINGS["sm_clock_hz"]).value
        return None if clock is None else float(clock)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._polls = []
        done = threading.Event()

        def poll() -> None:
            while not self._polls or not done.wait(_POLL_S):
                self._polls.append({name: self._read(*questions) for name, questions in _READINGS.items()})

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def telemetry(self) -> Telemetry:
        """Of the last `watching`."""
        # One of the processes is this one, under a number that a container does not know it by.
        others = self._read(lambda h: max(0, len(set(_pids(h))) - 1))
        answers: dict[str, list[Any]] = {
            name: [poll[name].value for poll in self._polls if poll[name].value is not None] for name in _READINGS
        }
        refused = {name: self._polls[0][name].note for name, values in answers.items() if not values}
        reasons = Counter(name for bits in answers["throttle"] for name, bit in _THROTTLE_BITS.items() if bits & bit)

        def over(name: str, reduce: Callable[[list[float]], float]) -> float | None:
            return reduce(answers[name]) if answers[name] else None

        return Telemetry(
            polls=len(self._polls),
            sm_clock_hz=over("sm_clock_hz", statistics.median),
            memory_clock_hz=over("memory_clock_hz", statistics.median),
            power_w=over("power_w", statistics.fmean),
            temperature_c=over("temperature_c", max),
            throttle={name: count / len(answers["throttle"]) for name, count in reasons.items()},
            other_processes=None if others.value is None else int(others.value),
            unknown=refused | ({"other_processes": others.note} if others.value is None else {}),
        )
