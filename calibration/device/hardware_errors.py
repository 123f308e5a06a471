"""Health checks on NVML's error counters, for every GPU that was measured."""

from collections import defaultdict
from collections.abc import Sequence

from roofcal.calibration.device.setup import DeviceSetup
from roofcal.results.schema.device import CaseSamples, HealthCheck

# NVIDIA DCGM's limits: 8 PCIe replays per minute, and no NVLink replay or recovery.
_PCIE_REPLAYS_PER_S = 8 / 60
_SHORTEST_RUN_S = 60.0

Readings = dict[int, list[int]]  # of one counter: by GPU, in order of time


def device_number(setup: DeviceSetup, name: str) -> float | None:
    """The condition `device.NAME`, where it is known."""
    condition = setup.device.conditions.get(f"device.{name}")
    return float(condition.value) if condition and condition.value is not None else None


def name_gpus(indices: Sequence[int]) -> str:
    return f"GPU{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def _readings(setup: DeviceSetup, samples: Sequence[CaseSamples]) -> dict[str, Readings]:
    counters: dict[str, Readings] = defaultdict(lambda: defaultdict(list))
    if (at_start := device_number(setup, "uncorrected_ecc_errors")) is not None:
        counters["uncorrected_ecc_errors"][setup.device.index].append(int(at_start))
    for sample in samples:
        for gpu, counts in sample.error_counts.items():
            for name, count in counts.items():
                counters[name][gpu].append(count)
    return counters


def _none_at_all(name: str, readings: Readings, problem: str, fine: str) -> HealthCheck:
    if not readings:
        return HealthCheck(name, None, "NVML does not report this")
    bad = sorted(gpu for gpu, counts in readings.items() if any(counts))
    return HealthCheck(name, not bad, f"{name_gpus(bad)}: {problem}" if bad else fine)


def _remapped_rows(counters: dict[str, Readings]) -> HealthCheck:
    """Check for faulty memory rows. A remapped one is repaired; one that awaits a reset or has no spare is not."""
    if any(map(any, counters["row_remap_failed"].values())):
        problem = "a faulty memory row could not be remapped, which calls for replacing the GPU"
        return _none_at_all("remapped_rows", counters["row_remap_failed"], problem, "")
    repaired = sum(counts[-1] for counts in counters["remapped_rows"].values())
    problem = "a faulty memory row stays in use until the GPU is reset"
    fine = f"{repaired} memory rows remapped, none pending or failed"
    return _none_at_all("remapped_rows", counters["row_remap_pending"], problem, fine)


def _growth(name: str, what: str, readings: Readings, allowed: float) -> HealthCheck:
    """Check a link's errors during the run. Earlier ones do not count, as links log some while they train at boot."""
    grown = {gpu: counts[-1] - counts[0] for gpu, counts in readings.items() if len(counts) > 1}
    if not grown:
        return HealthCheck(name, None, "read only once" if readings else f"NVML does not count {what}")
    if bad := sorted(gpu for gpu, count in grown.items() if count > allowed):
        return HealthCheck(name, False, f"{name_gpus(bad)}: up to {max(grown.values()):,} {what} during the run")
    earlier = sum(counts[0] for counts in readings.values())
    return HealthCheck(name, True, f"{sum(grown.values()):,} {what} during the run, {earlier:,} before it")


def error_checks(setup: DeviceSetup, samples: Sequence[CaseSamples]) -> list[HealthCheck]:
    counters = _readings(setup, samples)
    run_s = max([_SHORTEST_RUN_S, *(sample.ended_s for sample in samples)])
    ecc = "uncorrected ECC errors since the driver loaded"
    return [
        _none_at_all("memory_errors", counters["uncorrected_ecc_errors"], ecc, f"no {ecc}"),
        _remapped_rows(counters),
        _growth("pcie", "PCIe replays", counters["pcie_replays"], _PCIE_REPLAYS_PER_S * run_s),
        _growth("nvlink", "NVLink errors", counters["nvlink_errors"], 0),
    ]
