"""Faults planted in the samples of a healthy H100: each must be noticed, and void only what it spoiled."""

import pytest
from msgspec.structs import replace

from roofcal.calibration.device.summary import summarise
from roofcal.results.schema.conditions import detected
from roofcal.results.schema.findings import is_valid
from tests.kernels.setups import CALM, H100, h100_samples, h100_setup, rank_samples

SOLO, NODE = h100_setup(quick=True), h100_setup(quick=True, cards=tuple(range(8)))
CAPPED = replace(CALM, sm_clock_hz=1470e6, throttle={"power_cap": 1.0})
BRAKED = {"hardware_thermal": 1.0, "power_brake": 1.0}
CLEAN = dict.fromkeys(("uncorrected_ecc_errors", "remapped_rows", "row_remap_pending", "row_remap_failed"), 0)
CLEAN |= {"pcie_replays": 500, "nvlink_errors": 40}  # from before the run


def everywhere(sample):
    return True


def sustained(sample):
    return sample.case.pace == "sustained"


def together(sample):
    return sample.card is not None


def square(dtype, pace):
    return lambda sample: (sample.case.suite, sample.case.dtype, sample.case.pace) == ("ceiling", dtype, pace)


def judged(setup, samples):
    found = summarise(setup, samples, 0.2)
    failed = {check.name for check in found.report.health.checks if check.passed is False}
    assert {f"health_{name}" for name in failed} <= {warning.code for warning in found.warnings}
    return found.report.health.verdict, failed, is_valid(found.warnings)


def healthy_samples(setup):
    samples = [*h100_samples(setup), *(rank_samples(setup) if setup.cards else [])]
    return [
        replace(sample, telemetry=CAPPED) if sample.telemetry and sustained(sample) else sample for sample in samples
    ]


def planted(where, slower=1.0, setup=SOLO, **readings):
    def spoil(sample):
        times_s = [slower * time_s for time_s in sample.times_s]
        return replace(sample, times_s=times_s, telemetry=replace(sample.telemetry, **readings))

    return judged(setup, [spoil(s) if s.times_s and where(s) else s for s in healthy_samples(setup)])


@pytest.mark.parametrize("setup", [SOLO, NODE, replace(NODE, dtype="fp8")])
def test_reaching_the_power_cap_is_healthy(setup):
    assert judged(setup, healthy_samples(setup)) == ("healthy", set(), True)


@pytest.mark.parametrize(
    ("where", "throttle"),
    [
        (square("bf16", "burst"), {"software_thermal": 0.25}),  # 125 ms of a case
        (square("bf16", "sustained"), {"software_thermal": 0.25, "power_cap": 1.0}),
        (everywhere, {"software_thermal": 0.05, "power_cap": 0.5}),
        (lambda sample: not sustained(sample), {"hardware_slowdown": 1.0}),
    ],
)
def test_a_flag_that_slows_nothing_voids_nothing(where, throttle):
    assert planted(where, throttle=throttle) == ("healthy", set(), True)


@pytest.mark.parametrize(
    ("where", "fault", "valid"),
    [
        (sustained, {"slower": 1.2, "sm_clock_hz": 1200e6, "throttle": {"software_thermal": 0.6}}, False),
        (everywhere, {"slower": 2, "sm_clock_hz": 990e6, "throttle": BRAKED | {"power_cap": 1.0}}, False),
        (everywhere, {"slower": 2, "sm_clock_hz": 1980e6, "throttle": BRAKED}, False),  # the clock does not show it
        (lambda s: s.case.name == "down" and s.case.batch == 8, {"slower": 2, "throttle": BRAKED}, False),
        (everywhere, {"sm_clock_hz": None, "throttle": BRAKED}, False),
        (square("fp8", "burst"), {"slower": 2, "sm_clock_hz": 990e6, "throttle": BRAKED}, True),
        (together, {"setup": NODE, "slower": 2, "sm_clock_hz": 990e6, "throttle": BRAKED}, True),
        (together, {"setup": NODE, "slower": 2, "throttle": BRAKED}, True),
        (lambda s: s.card == 5, {"setup": NODE, "sm_clock_hz": 1200e6, "throttle": {"software_thermal": 1.0}}, True),
    ],
)
def test_a_real_slowdown_voids_the_run_if_its_figures_rest_on_that_case(where, fault, valid):
    verdict, failed, is_still_valid = planted(where, **fault)
    assert (verdict, "slowdown" in failed, is_still_valid) == ("throttled", True, valid)


@pytest.mark.parametrize(("cases", "verdict"), [(1, "healthy"), (2, "throttled")])
def test_a_slowdown_in_one_poll_of_a_run_is_only_an_instant(cases, verdict):
    blip, samples = replace(CALM, polls=1, sm_clock_hz=990e6, throttle=BRAKED), healthy_samples(SOLO)
    samples[:cases] = [replace(sample, telemetry=blip) for sample in samples[:cases]]
    assert judged(SOLO, samples)[0] == verdict


@pytest.mark.parametrize(
    ("where", "fault", "verdict", "failed"),
    [
        (everywhere, {"sm_clock_hz": 1410e6}, "throttled", {"sm_clock"}),
        (everywhere, {"sm_clock_hz": 1755e6, "throttle": {"application_clocks": 1.0}}, "throttled", {"sm_clock"}),
        (everywhere, {"memory_clock_hz": 1593e6}, "throttled", {"memory_clock"}),
        (sustained, {"memory_temperature_c": 82.0}, "healthy", set()),
        (lambda s: s.card == 3, {"setup": NODE, "memory_temperature_c": 96.0}, "throttled", {"memory_temperature"}),
        (everywhere, {"slower": 1.3}, "degraded", {"bandwidth", "arithmetic"}),
        (lambda s: s.case.flops, {"slower": 1.3}, "degraded", {"arithmetic"}),
        (sustained, {"slower": 2}, "degraded", {"sustained"}),
        (square("bf16", "sustained"), {"slower": 2}, "degraded", {"sustained"}),
        (lambda s: s.case.suite == "prefill_gemm", {"slower": 2}, "degraded", {"sustained"}),
        (together, {"setup": NODE, "slower": 1.1}, "healthy", set()),
        (together, {"setup": NODE, "slower": 2}, "degraded", {"all_gpus"}),
        (together, {"setup": replace(NODE, dtype="fp8"), "slower": 1.5}, "degraded", {"all_gpus"}),
    ],
)
def test_a_gpu_that_is_slow_without_a_flag_is_named_and_its_figures_stand(where, fault, verdict, failed):
    assert planted(where, **fault) == (verdict, failed, True)


def test_another_process_voids_the_run():
    assert planted(sustained, other_processes=1) == ("shared", {"alone"}, False)


def with_conditions(**values):
    conditions = H100.conditions | {f"device.{name}": detected(value) for name, value in values.items()}
    return replace(SOLO, device=replace(H100, conditions=conditions))


@pytest.mark.parametrize(
    ("setup", "verdict"),
    [
        (with_conditions(power_limit_w=400), "throttled"),
        (with_conditions(uncorrected_ecc_errors=2), "degraded"),
        (replace(SOLO, device=replace(H100, mig=True), sheet=None), "mig"),
        (replace(SOLO, sheet=None), "unknown"),
    ],
)
def test_what_the_gpu_reports_at_the_start(setup, verdict):
    assert judged(setup, healthy_samples(setup))[::2] == (verdict, True)


@pytest.mark.parametrize(
    ("at_end", "failed"),
    [
        ({}, set()),
        ({"remapped_rows": 3}, set()),  # and so repaired
        ({"remapped_rows": 3, "row_remap_pending": 1}, {"remapped_rows"}),
        ({"row_remap_failed": 1}, {"remapped_rows"}),
        ({"uncorrected_ecc_errors": 1}, {"memory_errors"}),
        ({"pcie_replays": 505}, set()),
        ({"pcie_replays": 600}, {"pcie"}),
        ({"nvlink_errors": 41}, {"nvlink"}),
    ],
)
def test_error_counters_of_any_gpu(at_end, failed):
    samples, at_start = healthy_samples(NODE), dict.fromkeys(NODE.cards, CLEAN)
    samples[0] = replace(samples[0], error_counts=at_start)
    samples[-1] = replace(samples[-1], error_counts=at_start | {6: CLEAN | at_end})
    assert judged(NODE, samples) == ("degraded" if failed else "healthy", failed, True)
    assert all("GPU 6" in warning.message for warning in summarise(NODE, samples, 0.2).warnings)
