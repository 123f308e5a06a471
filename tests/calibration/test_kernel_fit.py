import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from roofcal.calibration.device.cases import Matrix, all_reduce_case, gemm_case
from roofcal.calibration.device.fit import fit_roofline, median_estimate

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
CASES = [
    gemm_case("decode_gemm", Matrix("", *shape), 2**power, "bf16") for shape in SHAPES for power in range(0, 13, 2)
]
TRUE_S = np.array([3.5e-6 + ((case.traffic_bytes / 2.9e12) ** 4 + (case.flops / 7e14) ** 4) ** 0.25 for case in CASES])


def test_known_parameters_come_back():
    fit = fit_roofline(CASES, TRUE_S)
    assert fit.launch_s.value == pytest.approx(3.5e-6, rel=0.1)
    assert fit.bytes_per_s.value == pytest.approx(2.9e12, rel=0.01)
    assert fit.flops_per_s.value == pytest.approx(7e14, rel=0.01)


def test_a_hard_roofline_comes_back_too():
    fit = fit_roofline(CASES, [3.5e-6 + max(case.traffic_bytes / 2.9e12, case.flops / 7e14) for case in CASES])
    assert (fit.bytes_per_s.value, fit.flops_per_s.value) == pytest.approx((2.9e12, 7e14), rel=0.02)


def test_one_shape_with_a_bad_kernel_does_not_drag_the_fit():
    times_s = TRUE_S.copy()
    times_s[[14, 29]] *= 3
    assert fit_roofline(CASES, times_s).bytes_per_s.value == pytest.approx(2.9e12, rel=0.03)


def test_intervals_hold_the_truth_about_95_times_in_100_and_are_no_wider_than_they_need_be():
    random = np.random.default_rng(1)
    fits = [fit_roofline(CASES, TRUE_S * random.lognormal(0, 0.03, len(CASES))) for _ in range(60)]
    for name, truth in (("bytes_per_s", 2.9e12), ("flops_per_s", 7e14)):
        estimates = [getattr(fit, name) for fit in fits]
        assert sum(estimate.low <= truth <= estimate.high for estimate in estimates) >= 50
        assert np.median([estimate.high / estimate.low for estimate in estimates]) < 1.07


def test_all_reduce_gives_its_latency_and_bandwidth():
    cases = [all_reduce_case(8, 4096 << shift, "bf16") for shift in range(17)]
    fit = fit_roofline(cases, [19e-6 + case.traffic_bytes / 250e9 for case in cases])
    assert (fit.launch_s.value, fit.bytes_per_s.value) == pytest.approx((19e-6, 250e9), rel=0.01)


@settings(max_examples=10)
@given(st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=6))
def test_any_few_times_give_a_finite_fit(times_s):
    total = fit_roofline(CASES[: len(times_s)], times_s).total_s(CASES[:2], [3, 1])
    assert 0 < total.low <= total.value <= total.high < np.inf


@pytest.mark.parametrize("count", [1, 2, 3, 6, 10, 11, 50, 200])
def test_the_interval_of_a_median_follows_the_binomial(count):
    rank = max(int(binom.ppf(0.025, count, 0.5)) - 1, 0)
    estimate = median_estimate(range(count))
    assert (estimate.low, estimate.value, estimate.high) == (rank, (count - 1) / 2, count - 1 - rank)
