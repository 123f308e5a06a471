"""Several GPUs under load at once: each against the others and against the solo run, and their all-reduce."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from roofcal.calibration.device.passes import Fits
from roofcal.results.schema.device import AllReduce, CardSummary, Case, CaseSamples, CaseSummary, DeviceReport

_SLOW_GPU = 0.93  # of the other GPUs' median. Healthy ones differ by a few percent under the power cap.


def _rate(case: Case, time_s: float) -> float:
    return (case.flops or case.traffic_bytes) / time_s


def _solo_rate(report: DeviceReport, case: Case) -> float | None:
    """What one GPU reached alone. Only the run's own precision was sustained, so another slows by the same ratio."""
    if not case.flops:
        same = (s for s in report.cases if (s.case.suite, s.case.op) == ("ceiling", case.op))
        return max((summary.bytes_per_s for summary in same), default=None)
    burst, own_burst = (report.burst_flops_per_s.get(dtype) for dtype in (case.dtype, report.dtype))
    if not (burst and own_burst and report.sustained_flops_per_s):
        return None
    return burst.value * report.sustained_flops_per_s.value / own_burst.value


def share_of_solo(report: DeviceReport, sample: CaseSamples) -> float | None:
    """Divide a GPU's rate beside the others by the solo rate. None on a CPU, whose ranks share its cores."""
    solo = _solo_rate(report, sample.case) if report.kind == "cuda" and sample.times_s else None
    return solo and _rate(sample.case, statistics.median(sample.times_s)) / solo


def gpu_summaries(report: DeviceReport, samples: Sequence[CaseSamples]) -> list[CardSummary]:
    rates: dict[int, dict[str, float]] = defaultdict(dict)
    shares: dict[int, list[float]] = defaultdict(list)
    for sample in samples:
        if sample.card is not None and sample.times_s:
            rates[sample.card][sample.case.op] = _rate(sample.case, statistics.median(sample.times_s))
            shares[sample.card] += filter(None, [share_of_solo(report, sample)])

    def lags(gpu: int, op: str) -> bool:
        others = [theirs[op] for other, theirs in rates.items() if other != gpu and op in theirs]
        return bool(others) and rates[gpu][op] < _SLOW_GPU * statistics.median(others)

    return [
        CardSummary(
            card=gpu,
            read_bytes_per_s=own.get("copy"),
            sustained_flops_per_s=own.get("gemm"),
            slow=any(lags(gpu, op) for op in own),
            share_of_solo=min(shares[gpu], default=None),
        )
        for gpu, own in sorted(rates.items())
    ]


def all_reduce_summary(fits: Fits, timed: Sequence[CaseSummary]) -> AllReduce | None:
    case = next((summary.case for summary in timed if summary.case.op == "all_reduce"), None)
    if case is None:
        return None
    fit, ranks = fits[case.suite, case.dtype], case.batch
    bus_rate = fit.bytes_per_s.value * 2 * (ranks - 1) / ranks
    return AllReduce(ranks=ranks, latency_s=fit.launch_s, bytes_per_s=fit.bytes_per_s, bus_bytes_per_s=bus_rate)
