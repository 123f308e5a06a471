"""Whether a card is all that its name promises."""

from collections.abc import Sequence
from typing import Literal

from roofcal.calibration.device.setup import Setup
from roofcal.results.schema.device import DeviceReport, Health, HealthCheck, Telemetry, value_of

# What healthy cards have been measured at, in bytes and FLOPs a second. Memory: the median batch-1 GEMM on weights
# of 1 GB or more, in ai-dynamo/aiconfigurator@095f58a. bf16: for Hopper the best shape in stas00/ml-engineering,
# and for the B200 the median large GEMM in aiconfigurator.
REFERENCES = {
    "h100-sxm": (2.98e12, 794.5e12),
    "h200-sxm": (4.10e12, 794.5e12),
    "b200": (6.66e12, 1552e12),
}
_OF_REFERENCE = 0.85
_OF_DATA_SHEET = 0.7  # for the bandwidth of other cards. What share of its FLOP peak a card reaches varies too much.
_OF_RATING = 0.95  # for power limits and memory clocks
_LASTING_SHARE = 0.25  # of a case's polls: a healthy card raises these flags for an instant now and then
_LASTING_POLLS = 2  # in the whole run: a short case, or a slow NVML, has so few that one instant is a large share
_SLOWDOWNS = ("hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake")

_VERDICTS: dict[str, Literal["mig", "shared", "throttled", "degraded"]] = {
    "whole_card": "mig",
    "alone": "shared",
    "slowdown": "throttled",
    "power_limit": "throttled",
    "memory_clock": "throttled",
    "bandwidth": "degraded",
    "arithmetic": "degraded",
    "memory_errors": "degraded",
}


def _number(setup: Setup, name: str) -> float | None:
    condition = setup.device.conditions.get(f"device.{name}")
    return float(condition.value) if condition and condition.value is not None else None


def _alone(setup: Setup, readings: Sequence[Telemetry]) -> HealthCheck:
    counts = [reading.other_processes for reading in readings if reading.other_processes is not None]
    if setup.device.shared_with:
        return HealthCheck("alone", False, setup.device.shared_with)
    if not counts:
        return HealthCheck("alone", None, "NVML does not list the card's processes")
    return HealthCheck("alone", not max(counts), f"other processes on the card during the run: {max(counts)}")


def _lasted(reason: str, readings: Sequence[Telemetry]) -> bool:
    shares = [(reading.throttle.get(reason, 0), reading.polls) for reading in readings]
    return sum(round(share * polls) for share, polls in shares if share >= _LASTING_SHARE) >= _LASTING_POLLS


def _slowdown(readings: Sequence[Telemetry]) -> HealthCheck:
    """The power cap is not among these: every card meets it under a sustained GEMM."""
    known = [reading for reading in readings if "throttle" not in reading.unknown]
    if not known:
        return HealthCheck("slowdown", None, "NVML does not give throttle reasons")
    seen = [name for name in _SLOWDOWNS if _lasted(name, known)]
    hottest = max((reading.temperature_c or 0 for reading in known), default=0)
    text = ", ".join(seen).replace("_", " ") or "no thermal or hardware slowdown"
    return HealthCheck("slowdown", not seen, text + (f", at up to {hottest:.0f} C" if hottest else ""))


def _at_least(name: str, what: str, seen: float | None, due: float | None, share: float, unit: str) -> HealthCheck:
    if not seen or not due:
        return HealthCheck(name, None, f"{what}: {'no figure to compare with' if seen else 'not known'}")
    scale = {"W": 1, "MHz": 1e6, "GB/s": 1e9, "TFLOP/s": 1e12}[unit]
    return HealthCheck(name, seen >= share * due, f"{what} {seen / scale:,.0f} {unit} against {due / scale:,.0f}")


def _rates(setup: Setup, report: DeviceReport) -> list[HealthCheck]:
    sheet = setup.sheet
    read, burst = report.read_bytes_per_s, report.burst_flops_per_s.get("bf16")
    if sheet and not setup.sheet_declared and sheet.id in REFERENCES:
        (bandwidth, rate), share = REFERENCES[sheet.id], _OF_REFERENCE
        return [
            _at_least("bandwidth", "read ceiling", value_of(read), bandwidth, share, "GB/s"),
            _at_least("arithmetic", "burst bf16", value_of(burst), rate, share, "TFLOP/s"),
        ]
    due = sheet.bandwidth_bytes_per_s if sheet else None
    return [_at_least("bandwidth", "read ceiling", value_of(read), due, _OF_DATA_SHEET, "GB/s")]


def assess(setup: Setup, report: DeviceReport) -> Health:
    """The verdict is that of the first failed check. A card with no figures to meet cannot be called healthy."""
    readings = [case.telemetry for case in report.cases if case.telemetry and case.case.suite != "cards"]
    memory_clock = max((reading.memory_clock_hz or 0 for reading in readings), default=0)
    limit, default_limit = _number(setup, "power_limit_w"), _number(setup, "default_power_limit_w")
    errors = _number(setup, "uncorrected_ecc_errors")
    checks = [
        HealthCheck("whole_card", not setup.device.mig, "a MIG slice" if setup.device.mig else "not a MIG slice"),
        _alone(setup, readings),
        _slowdown(readings),
        _at_least("power_limit", "power limit", limit, default_limit, _OF_RATING, "W"),
        _at_least(
            "memory_clock", "memory clock", memory_clock, _number(setup, "max_memory_clock_hz"), _OF_RATING, "MHz"
        ),
        *_rates(setup, report),
        HealthCheck("memory_errors", None, "NVML does not count memory errors")
        if errors is None
        else HealthCheck(
            "memory_errors", not errors, f"{errors:.0f} uncorrected memory errors since the driver loaded"
        ),
    ]
    if failed := next((check for check in checks if check.passed is False), None):
        return Health(verdict=_VERDICTS[failed.name], checks=checks)
    compared = any(check.name == "bandwidth" and check.passed for check in checks)
    return Health(verdict="healthy" if compared and not setup.device.simulated else "unknown", checks=checks)
