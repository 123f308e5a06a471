"""Judge whether the GPUs perform as their model should, from their rates, telemetry and error counters."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from roofcal.calibration.device.cases import label
from roofcal.calibration.device.hardware_errors import device_number, error_checks, name_gpus
from roofcal.calibration.device.multi_gpu import share_of_solo
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.device.side_cases import is_side_case
from roofcal.calibration.device.throttling import SLOWDOWNS, lasting, slowed_cases
from roofcal.results.schema.device import CaseSamples, DeviceReport, Health, HealthCheck, Telemetry, value_of
from roofcal.results.schema.findings import Notice

# What healthy GPUs have been measured at, in bytes/s and FLOP/s. Memory: the median batch-1 GEMM on weights
# of 1 GB or more, in ai-dynamo/aiconfigurator@095f58a. bf16: for Hopper the best shape in stas00/ml-engineering,
# and for the B200 the median large GEMM in aiconfigurator.
REFERENCES = {
    "h100-sxm": (2.98e12, 794.5e12),
    "h200-sxm": (4.10e12, 794.5e12),
    "b200": (6.66e12, 1552e12),
}
_OF_REFERENCE = 0.85
_OF_DATA_SHEET = 0.7  # for the bandwidth of other GPUs. The share of peak FLOP/s that they reach varies too much.
_OF_RATING = 0.95  # for power limits and clocks
_OF_UNREACHED_CLOCK = 0.8  # for the SM clock of other GPUs: a GeForce never boosts to the maximum that it reports
_OF_BURST = 0.65  # for sustained GEMMs. An H200 at its power cap is reported to keep about 85%.
_AMPLE_POWER_W = 400  # GPUs with a lower cap can lose more than that
_OF_SOLO = 0.8  # a full node runs warmer than one GPU, and its GPUs differ
_LATE = 1.25  # times a case's fitted time
_HBM_LIMIT_C = 95.0  # where NVML gives no limit

# The first check that fails gives the verdict. Those not listed give "degraded".
_VERDICTS: dict[str, Literal["mig", "shared", "throttled", "degraded"]] = {
    "whole_card": "mig",
    "alone": "shared",
    "slowdown": "throttled",
    "power_limit": "throttled",
    "sm_clock": "throttled",
    "memory_clock": "throttled",
    "memory_temperature": "throttled",
}


def _alone(setup: DeviceSetup, readings: Sequence[Telemetry]) -> HealthCheck:
    counts = [reading.other_processes for reading in readings if reading.other_processes is not None]
    if setup.device.shared_with:
        return HealthCheck("alone", False, setup.device.shared_with)
    if not counts:
        return HealthCheck("alone", None, "NVML does not list the GPU's processes")
    return HealthCheck("alone", not max(counts), f"other processes on the GPU during the run: {max(counts)}")


def _slowdown(samples: Sequence[CaseSamples], slowed: Sequence[CaseSamples]) -> HealthCheck:
    known = [s.telemetry for s in slowed or samples if s.telemetry and "throttle" not in s.telemetry.unknown]
    if not known:
        return HealthCheck("slowdown", None, "NVML does not give throttle reasons")
    flags = [name for name in SLOWDOWNS if any(lasting(reading, [name]) for reading in known)]
    reasons = " and ".join(flags).replace("_", " ")
    if slowed:
        gpus = sorted({sample.card for sample in slowed if sample.card is not None})
        solo = [label(sample.case) for sample in slowed if sample.card is None]
        what = [*(solo if len(solo) < 2 else [f"{len(solo)} cases"]), *([name_gpus(gpus)] if gpus else [])]
        text = f"{reasons} throttling slowed {' and '.join(what)}"
    else:
        text = f"a {reasons} flag slowed no case" if flags else "no thermal or hardware slowdown"
    hottest = max(reading.temperature_c or 0 for reading in known)
    return HealthCheck("slowdown", not slowed, text + (f", at up to {hottest:.0f} C" if hottest else ""))


def _at_least(name: str, what: str, seen: float | None, expected: float | None, share: float, unit: str) -> HealthCheck:
    if not seen or not expected:
        return HealthCheck(name, None, f"{what}: {'no figure to compare with' if seen else 'not known'}")
    scale = {"W": 1, "MHz": 1e6, "GB/s": 1e9, "TFLOP/s": 1e12}[unit]
    detail = f"{what} {seen / scale:,.0f} {unit}, expected {expected / scale:,.0f}"
    return HealthCheck(name, seen >= share * expected, detail)


def _reference(setup: DeviceSetup) -> tuple[float, float] | None:
    return REFERENCES.get(setup.sheet.id) if setup.sheet and not setup.sheet_declared else None


def _sm_clock(setup: DeviceSetup, readings: Sequence[Telemetry]) -> HealthCheck:
    """Catch a locked clock: one that never nears its maximum, although neither power nor heat holds it down."""
    free = [r for r in readings if lasting(r, ["application_clocks"]) or not lasting(r, ["power_cap", *SLOWDOWNS])]
    if readings and not free:
        return HealthCheck("sm_clock", None, "power or heat limited the SM clock in every case")
    highest = max((reading.sm_clock_hz or 0 for reading in readings), default=0)
    share = _OF_RATING if _reference(setup) else _OF_UNREACHED_CLOCK
    return _at_least("sm_clock", "highest SM clock", highest, device_number(setup, "max_sm_clock_hz"), share, "MHz")


def _memory_temperature(setup: DeviceSetup, samples: Sequence[CaseSamples]) -> HealthCheck:
    known = [(s.telemetry.memory_temperature_c, s) for s in samples if s.telemetry and s.telemetry.memory_temperature_c]
    if not known:
        return HealthCheck("memory_temperature", None, "NVML does not give the memory's temperature")
    hottest, sample = max(known, key=lambda pair: pair[0])
    limit = device_number(setup, "max_memory_temperature_c") or _HBM_LIMIT_C
    where = "" if sample.card is None else f" of GPU {sample.card}"
    detail = f"memory{where} at up to {hottest:.0f} C, limit {limit:.0f}"
    return HealthCheck("memory_temperature", hottest < limit, detail)


def _sustained(setup: DeviceSetup, report: DeviceReport) -> HealthCheck:
    """Compare sustained GEMMs with the same shapes in bursts: the square, and the median of the model's own."""
    bursts = {replace(s.case, suite="ceiling", backend=""): s for s in report.cases if s.case.suite != "drift"}
    ratios: dict[str, list[float]] = defaultdict(list)
    for summary in report.cases:
        burst = bursts.get(replace(summary.case, suite="ceiling", backend="", pace="burst"))
        if burst and summary.case.pace == "sustained" and summary.case.suite != "cards":
            ratios[summary.case.suite].append(summary.flops_per_s / burst.flops_per_s)
    if not ratios:
        return HealthCheck("sustained", None, "no GEMM ran both in bursts and sustained")
    kept = min(map(statistics.median, ratios.values()))
    judged = _reference(setup) or (device_number(setup, "default_power_limit_w") or 0) >= _AMPLE_POWER_W
    text = f"sustained GEMMs ran at {kept:.0%} of their burst rate"
    return HealthCheck("sustained", kept >= _OF_BURST if judged else None, text)


def _rates(setup: DeviceSetup, report: DeviceReport) -> list[HealthCheck]:
    read, burst = value_of(report.read_bytes_per_s), value_of(report.burst_flops_per_s.get("bf16"))
    if reference := _reference(setup):
        return [
            _at_least("bandwidth", "read ceiling", read, reference[0], _OF_REFERENCE, "GB/s"),
            _at_least("arithmetic", "burst bf16", burst, reference[1], _OF_REFERENCE, "TFLOP/s"),
        ]
    expected = setup.sheet.bandwidth_bytes_per_s if setup.sheet else None
    return [_at_least("bandwidth", "read ceiling", read, expected, _OF_DATA_SHEET, "GB/s")]


def _all_gpus(report: DeviceReport) -> list[HealthCheck]:
    """Compare each GPU with the solo run, since GPUs that all slow down together agree with each other."""
    shares = {gpu.card: gpu.share_of_solo for gpu in report.cards if gpu.share_of_solo}
    if not shares:
        return []
    slow = [gpu for gpu, share in shares.items() if share < _OF_SOLO]
    who = f"{name_gpus(slow)} fell to" if slow else "the slowest kept"
    text = f"with {len(shares)} GPUs loaded at once, {who} {min(shares.values()):.0%} of one GPU's solo speed"
    return [HealthCheck("all_gpus", not slow, text)]


def _late_cases(report: DeviceReport, samples: Sequence[CaseSamples], rates: Sequence[HealthCheck]) -> set[str]:
    """The labels of the cases that took much longer than expected."""
    late = {s.label for s in report.cases if s.fitted_s and s.time_s.value > _LATE * s.fitted_s}
    if any(check.passed is False for check in rates):
        late |= {summary.label for summary in report.cases if summary.case.suite == "ceiling"}
    together = (sample for sample in samples if sample.card is not None)
    return late | {label(s.case, s.card) for s in together if (share_of_solo(report, s) or 1) < _OF_SOLO}


def assess(setup: DeviceSetup, report: DeviceReport, samples: Sequence[CaseSamples]) -> tuple[Health, list[Notice]]:
    """Return the verdict, and a warning for each failed check. Without figures to meet, no GPU is called healthy."""
    solo = [sample.telemetry for sample in samples if sample.telemetry and sample.card is None]
    memory_clock = max((reading.memory_clock_hz or 0 for reading in solo), default=0)
    max_memory_clock = device_number(setup, "max_memory_clock_hz")
    power_limit, default_limit = device_number(setup, "power_limit_w"), device_number(setup, "default_power_limit_w")
    rates = [*_rates(setup, report), _sustained(setup, report)]
    slowed = slowed_cases(samples, _late_cases(report, samples, rates), device_number(setup, "max_sm_clock_hz"))
    checks = [
        HealthCheck("whole_card", not setup.device.mig, "a MIG slice" if setup.device.mig else "not a MIG slice"),
        _alone(setup, solo),
        _slowdown(samples, slowed),
        _at_least("power_limit", "power limit", power_limit, default_limit, _OF_RATING, "W"),
        _sm_clock(setup, solo),
        _at_least("memory_clock", "memory clock", memory_clock, max_memory_clock, _OF_RATING, "MHz"),
        _memory_temperature(setup, samples),
        *rates,
        *_all_gpus(report),
        *error_checks(setup, samples),
    ]
    failed = [check for check in checks if check.passed is False]
    # A slowdown voids the run only if it hit a case that the factors or the forward passes rest on.
    voiding = {"alone": True, "slowdown": any(s.card is None and not is_side_case(setup, s.case) for s in slowed)}
    notices = [
        Notice(
            f"health_{check.name}",
            f"A health check failed ({check.detail}). A healthy GPU of this type may give other figures.",
            invalidates=voiding.get(check.name, False),
        )
        for check in failed
    ]
    if failed:
        return Health(verdict=_VERDICTS.get(failed[0].name, "degraded"), checks=checks), notices
    compared = any(check.name == "bandwidth" and check.passed for check in checks)
    return Health(verdict="healthy" if compared and not setup.device.simulated else "unknown", checks=checks), notices
