"""The throughput breakdown, from the data sheet's peak down to served load, and the predicted load curve."""

from dataclasses import replace

import numpy as np

from roofcal.calibration.model import closed_form
from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.forecast import Simulator, metrics_of
from roofcal.calibration.specs.deployment import Workload
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.schema.device import KernelFactors, value_of
from roofcal.results.schema.record import CurvePoint, Rung
from roofcal.results.schema.requests import Samples, Schedule

_CURVE_POINTS = 24


def ladder(
    simulator: Simulator,
    kernels: KernelFactors | None,
    schedule: Schedule,
    samples: Samples,
    *,
    echoes_rate: bool,
    data_sheet: bool,
    simulated: bool,
) -> list[Rung]:
    """Break down throughput by level. The predicted levels queue all requests at once, so each is a capacity."""

    def rung(name: str, factors: Factors, note: str) -> Rung:
        tok_s = metrics_of(replace(simulator, factors=factors).run_queued(schedule, len(schedule)).samples)[
            "output_tok_s"
        ]
        return Rung(name=name, output_tok_s=tok_s, basis="predicted", note=note)

    ideal = Factors(bandwidth_efficiency=1, kv_efficiency=1, mfu=1)
    rungs = [rung("data sheet" if data_sheet else "ceilings", ideal, "peak bandwidth and FLOP/s, no overheads")]
    if kernels:
        efficiency, mfu = kernels.bandwidth_efficiency, kernels.mfu.value
        kv = (kernels.kv_efficiency or efficiency).value
        attention = value_of(kernels.attention_mfu) or 0.0
        factors = Factors(bandwidth_efficiency=efficiency.value, kv_efficiency=kv, mfu=mfu, attention_mfu=attention)
        rungs.append(rung("kernels", factors, "measured kernel efficiencies, no overheads"))
    rungs.append(
        rung("engine", simulator.factors, "the engine's efficiencies and overheads, all requests queued at once")
    )
    if tok_s := metrics_of(samples).get("output_tok_s"):
        note = f"the same {len(schedule):,} requests, as they arrived in the busiest run"
        note += ", which was below capacity, so this is only the offered load" if echoes_rate else ""
        rungs.append(
            Rung(name="mixed load", output_tok_s=tok_s, basis="simulated" if simulated else "measured", note=note)
        )
    return rungs


def curve(
    simulator: Simulator, schedule: Schedule, capacity_req_s: float, usd_per_hour: float | None
) -> list[CurvePoint]:
    """Predict latency and throughput under Poisson load at the schedule's mean lengths, up to capacity."""
    prompt, output = float(schedule.prompt_tokens.mean()), float(schedule.output_tokens.mean())
    share, prefix = float(simulator.hit_tokens(schedule).mean()) / prompt, min(schedule.prefix_tokens, prompt - 1)
    points = []
    for rate in np.linspace(0, capacity_req_s, _CURVE_POINTS + 2)[1:-1].tolist():
        workload = Workload(
            prompt_tokens=prompt, output_tokens=output, load="open", rate=rate, cached_share=share, prefix_tokens=prefix
        )
        point = closed_form.predict(simulator.deployment, simulator.factors, workload)
        if point.saturated:
            break
        cost = usd_per_mtok(usd_per_hour, point.output_tok_s) if usd_per_hour else None
        ttft_ms, tpot_ms = point.ttft_s * 1e3, point.tpot_s * 1e3
        points.append(
            CurvePoint(req_s=rate, output_tok_s=point.output_tok_s, ttft_ms=ttft_ms, tpot_ms=tpot_ms, usd_per_mtok=cost)
        )
    return points
