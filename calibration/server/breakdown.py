"""The throughput breakdown, from the data sheet's peak down to served load, and the predicted load curve."""

from dataclasses import replace

import numpy as np

from roofcal.calibration.model import closed_form
from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.forecast import Simulator, capacity_req_s
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.schema.device import KernelFactors, value_of
from roofcal.results.schema.factors import ROOFLINE
from roofcal.results.schema.record import CurvePoint, Rung
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import Run

_CURVE_POINTS = 24


def breakdown(
    simulator: Simulator,
    kernels: KernelFactors | None,
    schedule: Schedule,
    served: Run,
    *,
    well_set: Deployment,
    echoes_rate: bool,
    data_sheet: bool,
    simulated: bool,
) -> list[Rung]:
    """Break down throughput by level. Each predicted level is a capacity.

    The levels above the server's own settings use those of `well_set`, if they give more.
    """

    def capacity_tok_s(deployment: Deployment, factors: Factors) -> float:
        req_s = capacity_req_s(replace(simulator, deployment=deployment, factors=factors), schedule)
        return req_s * float(schedule.output_tokens.mean())

    def level(name: str, factors: Factors, note: str) -> Rung:
        return Rung(name=name, output_tok_s=capacity_tok_s(best, factors), basis="predicted", note=note)

    own_tok_s = capacity_tok_s(simulator.deployment, simulator.factors)
    lifted_tok_s = own_tok_s if well_set == simulator.deployment else capacity_tok_s(well_set, simulator.factors)
    best = well_set if lifted_tok_s > own_tok_s else simulator.deployment
    levels = [level("data sheet" if data_sheet else "ceilings", ROOFLINE, "peak bandwidth and FLOP/s, no overheads")]
    if kernels:
        efficiency, mfu = kernels.bandwidth_efficiency, kernels.mfu.value
        kv = (kernels.kv_efficiency or efficiency).value
        attention = value_of(kernels.attention_mfu) or 0.0
        factors = Factors(bandwidth_efficiency=efficiency.value, kv_efficiency=kv, mfu=mfu, attention_mfu=attention)
        levels.append(level("kernels", factors, "measured kernel efficiencies, no overheads"))
    note = "the engine's efficiencies and overheads, with no limit below its default"
    levels.append(Rung(name="engine", output_tok_s=max(lifted_tok_s, own_tok_s), basis="predicted", note=note))
    note = "this server's batch cap, token budget, KV cache and prefix caching"
    levels.append(Rung(name="settings", output_tok_s=own_tok_s, basis="predicted", note=note))
    if tok_s := served.output_tok_s:
        note = f"the same {len(schedule):,} requests, as they arrived in the busiest run"
        note += "" if served.window and served.window.steady else ", with its ramp-up and drain"
        note += ", which was below capacity, so this is only the offered load" if echoes_rate else ""
        levels.append(
            Rung(name="mixed load", output_tok_s=tok_s, basis="simulated" if simulated else "measured", note=note)
        )
    return levels


def curve(
    simulator: Simulator, schedule: Schedule, highest_req_s: float, usd_per_hour: float | None
) -> list[CurvePoint]:
    """Predict latency and throughput under Poisson load at the schedule's mean lengths, up to capacity."""
    prompt, output = float(schedule.prompt_tokens.mean()), float(schedule.output_tokens.mean())
    share, prefix = float(simulator.hit_tokens(schedule).mean()) / prompt, min(schedule.prefix_tokens, prompt - 1)
    points = []
    for rate in np.linspace(0, highest_req_s, _CURVE_POINTS + 2)[1:-1].tolist():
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
