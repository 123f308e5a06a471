"""NVIDIA's published kernel times, through the real plan, fit and report."""

from functools import cache

import pytest

from benchmarks.replay import GPU_IDS, PublishedGpu, faults, replays
from roofcal.calibration.device import summary


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPU_IDS)
def test_every_factor_is_physical_and_every_gpu_healthy(shared, monkeypatch, gpu):
    remembered = cache(summary.fit_roofline)  # most suites recur from one preset to the next
    monkeypatch.setattr(summary, "fit_roofline", lambda cases, s, **rates: remembered(tuple(cases), tuple(s), **rates))
    runs = {name: faults(findings) for name, findings in replays(shared / "data", gpu)}
    assert len(runs) > 100
    assert {name: wrong for name, wrong in runs.items() if wrong} == {}


def test_interpolated_times_agree_with_the_published_rows(shared):
    h100 = PublishedGpu(shared / "data", "h100-sxm")
    for dtype, shape in (("bf16", (65536, 4096)), ("fp8", (8192, 8192))):
        for rows, time_s in h100.gemms[dtype][shape]:
            assert h100.gemm_s(dtype, rows, *shape) == pytest.approx(time_s, rel=0.2)
    for context, time_s in h100.attention["decode", "bf16"][32, 8, 16]:
        assert h100.attention_s("decode", "bf16", 32, 8, 16, context) == pytest.approx(time_s)
