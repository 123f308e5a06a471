"""Physical limits, and the cases whose failure need not void a run because no factor or forward pass rests on them."""

import statistics

from msgspec.structs import replace

from roofcal.calibration.device.cases import cold_bytes
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.device.trials import WRONG_VALUES
from roofcal.calibration.specs.dtypes import peak_flops_per_s, supports
from roofcal.results.schema.device import Case, CaseSamples

BANDWIDTH_MARGIN = 1.01  # data sheets round
BOOST_MARGIN = 1.25  # peak FLOP/s is stated at a clock that GPUs exceed: an H100 by 8%, and a GeForce by more


def beaten_limit(setup: DeviceSetup, case: Case, time_s: float) -> tuple[float, str] | None:
    """The physical limit that a case beats, if any, and by what ratio."""
    sheet = setup.sheet
    bandwidth = max(sheet.bandwidth_bytes_per_s if sheet else 0, setup.device.pin_rate_bytes_per_s or 0)
    if bandwidth and (ratio := cold_bytes(case) / time_s / bandwidth) > BANDWIDTH_MARGIN:
        return ratio, "memory bandwidth"
    peak = peak_flops_per_s(sheet, case.dtype) if sheet and case.flops and supports(sheet, case.dtype) else 0
    if peak and (ratio := case.flops / time_s / peak) > BOOST_MARGIN:
        return ratio, "peak FLOP/s"
    return None


def is_side_case(setup: DeviceSetup, case: Case) -> bool:
    """A candidate kernel's trial, or a kernel in a precision or with scales that the model does not use."""
    unused_ceiling = case.suite in ("ceiling", "drift") and case.flops > 0
    unused_ceiling &= case.dtype not in (setup.dtype, setup.activation_dtype)
    unused_cache = case.suite == "decode_attention" and case.dtype != setup.kv_dtype
    return unused_ceiling or unused_cache or case.suite in ("backend", "scaled_gemm")


def skip_if_wrong_side_case(setup: DeviceSetup, sample: CaseSamples) -> CaseSamples:
    """Turn a side case into a skip if its values are wrong or its rate is impossible."""
    if sample.case.suite == "backend" or not (sample.times_s and is_side_case(setup, sample.case)):
        return sample
    if sample.values_ok is False:
        return replace(sample, times_s=[], values_ok=None, skipped=WRONG_VALUES)
    if beaten := beaten_limit(setup, sample.case, statistics.median(sample.times_s)):
        return replace(sample, times_s=[], skipped="it ran at {:,.2f} times the {}".format(*beaten))
    return sample
