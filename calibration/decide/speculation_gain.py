"""What speculative decoding gains over the same deployment without it, and the load at which it stops paying."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct, structs

from roofcal.calibration.model.bisection import largest
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.speculation import DRAFT_FIELDS, draft_steps, draft_tokens
from roofcal.calibration.model.step import Steps

Basis = Literal["given", "calibration", "typical"]

_SCAN_RATIO = 1.25


class Speculation(Struct, frozen=True, kw_only=True):
    """Speed-ups are ratios of output tok/s to those without speculation.

    `pays_up_to` is the highest concurrency at which it is faster: 0 if at none, and null if even at a full batch.
    `break_even_acceptance` is the acceptance length that batch 1 needs to gain anything.
    """

    method: str
    draft_tokens: int
    draft_steps: int
    acceptance_length: float
    acceptance_source: Basis
    break_even_acceptance: float
    stream_speedup: float
    peak_speedup: float
    pays_up_to: int | None


def without_speculation(scenario: Scenario) -> Scenario:
    return replace(scenario, deployment=structs.replace(scenario.deployment, **dict.fromkeys(DRAFT_FIELDS)))


def _pays_up_to(scenario: Scenario, plain: Scenario) -> int | None:
    """Scan down from a full batch, since a mixture of experts can gain at a high load what it loses at a low one."""

    def pays(clients: float) -> bool:
        return scenario.at(concurrency=clients).req_s > plain.at(concurrency=clients).req_s

    losing = float(plain.max_concurrency)
    if pays(losing):
        return None
    while losing > 1:
        lower = max(1.0, losing / _SCAN_RATIO)
        if clients := largest(pays, lower, losing):
            return int(clients)
        losing = lower
    return 0


def speculation_gain(scenario: Scenario, source: Basis) -> Speculation:
    deployment, plain = scenario.deployment, without_speculation(scenario)
    step_s, plain_s = (Steps(one.deployment, one.factors).mean_s(1, one.context) for one in (scenario, plain))
    return Speculation(
        method=str(deployment.draft_method),
        draft_tokens=draft_tokens(deployment),
        draft_steps=draft_steps(deployment),
        acceptance_length=scenario.acceptance_length,
        acceptance_source=source,
        break_even_acceptance=step_s / plain_s,
        stream_speedup=scenario.stream_tok_s / plain.stream_tok_s,
        peak_speedup=scenario.peak.output_tok_s / plain.peak.output_tok_s,
        pays_up_to=_pays_up_to(scenario, plain),
    )
