"""Latency objectives against the closed form, which knows only means. A percentile is held as if it were one."""

import math

from roofcal.calibration.model.bisection import largest
from roofcal.calibration.model.closed_form import Prediction
from roofcal.calibration.model.scenario import Scenario
from roofcal.results.metrics.slo import Bound, Slo

_IDLE_SHARE = 1e-6


def mean_s(scenario: Scenario, point: Prediction, metric: str) -> float:
    if metric == "e2e":
        return point.ttft_s + point.tpot_s * (scenario.output_tokens - 1)
    if metric == "ttft":
        return point.ttft_s
    return point.tpot_s if scenario.output_tokens > 1 else 0.0


def missed(scenario: Scenario, point: Prediction, slo: Slo) -> Bound | None:
    return next((bound for bound in slo if mean_s(scenario, point, bound.metric) > bound.limit_s), None)


def idle(scenario: Scenario) -> Prediction:
    """The prediction at so low a rate that no request meets another."""
    return scenario.at(rate=capacity_req_s(scenario) * _IDLE_SHARE)


def lone_req_s(scenario: Scenario) -> float:
    """The request rate at batch 1."""
    return scenario.at(concurrency=1).req_s


def capacity_req_s(scenario: Scenario) -> float:
    """The rate that a saturated server sustains."""
    return scenario.at(rate=math.inf).req_s


def highest_rate(scenario: Scenario, slo: Slo, precision: float = 1e-6) -> float | None:
    """The highest request rate that meets the SLO, or None where even an idle server misses it."""
    capacity = capacity_req_s(scenario)
    if not slo:
        return capacity

    def meets(rate: float) -> bool:
        point = scenario.at(rate=rate)
        return not point.saturated and missed(scenario, point, slo) is None

    return largest(meets, capacity * _IDLE_SHARE, capacity, precision)
