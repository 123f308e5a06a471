"""Where an answer's factors come from: the built-in ones, the user's flags, or a record."""

import random
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, structs

from roofcal.calibration.factors.builtin import Z_95, ModelError, builtin_estimates, builtins, extrapolation
from roofcal.calibration.factors.recorded import Calibrated, as_calibrated, closest, differences, record_notices
from roofcal.calibration.model import first_order
from roofcal.calibration.model.memory import check_deployment
from roofcal.calibration.model.step import FACTOR_NAMES, Factors, central, draws
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.facts import Facts
from roofcal.results.schema.device import KernelFactors
from roofcal.results.schema.factors import EFFICIENCIES, FACTORS, EngineFactors
from roofcal.results.schema.findings import Estimate, Notice, exact
from roofcal.results.schema.record import Record

_MOST_DRAWS = 64
_SHARES = (*EFFICIENCIES, "attention_mfu")


class FactorsUsed(Struct, frozen=True, kw_only=True):
    """`kernel` is a record's kernel slopes with the built-in fixed costs. `given` names those that flags replaced."""

    source: Literal["builtin", "engine", "kernel", "fit", "default"]
    first_order: bool = False
    record: str | None = None
    series: str | None = None
    simulated: bool = False
    extrapolation: str | None = None
    error: ModelError | None = None  # of the built-in factors
    given: list[str] = []
    values: dict[str, float]


@dataclass(frozen=True)
class Choice:
    factors: Factors
    draws: list[Factors]  # empty without a calibration
    used: FactorsUsed


@dataclass(frozen=True)
class FactorSource:
    overrides: dict[str, float]
    first_order: bool = False
    record: Record | None = None
    calibrated: tuple[Calibrated, ...] = ()

    def warnings(self, used: FactorsUsed) -> list[Notice]:
        notices = record_notices(self.record) if self.record else []
        if (share := max(used.values.get(name, 0) for name in _SHARES)) > 1:
            message = f"A factor of {share:.3g} is above the peak. Check the record's GPU, model and precision."
            notices.append(Notice("factor_above_peak", message))
        return notices

    def deployment(self, asked: Facts) -> Deployment:
        """Build the deployment, filled in from the record. An engine could start it, though it may not fit."""
        deployment = (as_calibrated(asked, self.record, self.calibrated) if self.record else asked).deployment()
        check_deployment(deployment)
        return deployment

    def choose(self, deployment: Deployment) -> Choice:
        if self.record:
            return self._from_record(deployment, self.record)
        if self.first_order:
            return self._choice(first_order.DEFAULTS, [], FactorsUsed(source="default", values={}))
        used = FactorsUsed(source="builtin", extrapolation=extrapolation(deployment), error=builtins().error, values={})
        return self._choice(central(builtin_estimates(deployment)), [], used)

    def knows_acceptance(self, deployment: Deployment) -> bool:
        """Whether the record measured or fitted how well this deployment's drafts are accepted."""
        on = closest(self.calibrated, Facts.of(deployment)).on if self.record else Facts()
        stated = bool(on["acceptance_length"])  # and so no rate was fitted, for another draft to use
        return on["draft_method"] == deployment.draft_method and (not stated or bool(deployment.acceptance_length))

    def _from_record(self, deployment: Deployment, record: Record) -> Choice:
        asked = Facts.of(deployment)
        match = closest(self.calibrated, asked)
        used = FactorsUsed(
            source=match.source,
            record=record.id,
            series=match.series,
            simulated=record.simulated,
            extrapolation=differences(match, asked),
            values={},
        )
        if self.first_order:
            factors, spread = _plain_ratios(match.factors), list[Factors]()
        elif isinstance(match.factors, KernelFactors):
            factors, spread = _over_builtin(match.factors, deployment)
        else:
            factors, spread = central(match.factors), draws(match.factors) or _independent_draws(match.factors)
            if deployment.draft_method and not match.on["draft_method"]:
                factors, spread = _with_builtin_draft(factors, spread, deployment)
        if match.on["gpu"] != deployment.gpu.id:
            factors, *spread = map(_within_peaks, [factors, *spread])
        return self._choice(factors, spread[:_MOST_DRAWS], used)

    def _choice(self, factors: Factors, spread: list[Factors], used: FactorsUsed) -> Choice:
        changes = dict(self.overrides)
        if "bandwidth_efficiency" in changes:
            changes |= {"kv_efficiency": changes["bandwidth_efficiency"], "expert_efficiency": 1.0}
        if "mfu" in changes:
            changes |= {"attention_mfu": 0.0, "expert_mfu": 1.0}
        factors = structs.replace(factors, **changes)
        names = ("bandwidth_efficiency", "mfu") if self.first_order else FACTOR_NAMES
        values = {name: getattr(factors, name) for name in names}
        values |= {"attention_mfu": factors.attention_mfu} if factors.attention_mfu else {}
        used = structs.replace(used, first_order=self.first_order, given=list(self.overrides), values=values)
        return Choice(factors, [structs.replace(draw, **changes) for draw in spread], used)


def _with_builtin_draft(
    factors: Factors, spread: list[Factors], deployment: Deployment
) -> tuple[Factors, list[Factors]]:
    """Fill in the factors of speculation, which a calibration without it cannot show, with their uncertainty."""
    builtin = builtin_estimates(deployment)
    names = [name for name, factor in FACTORS.items() if factor.needs == "draft"]
    pairs = zip([factors, *spread], [central(builtin), *_independent_draws(builtin)], strict=False)
    factors, *spread = (structs.replace(own, **{name: getattr(it, name) for name in names}) for own, it in pairs)
    return factors, spread


def _within_peaks(factors: Factors) -> Factors:
    """Cap the efficiencies at 1. More says that the measured device's peak was too low, not another GPU's."""
    return structs.replace(factors, **{name: min(1.0, getattr(factors, name)) for name in _SHARES})


def _plain_ratios(fitted: EngineFactors | KernelFactors) -> Factors:
    """Take the plain MBU and MFU, which include the overheads that the first-order model lacks."""
    efficiency = fitted.plain_mbu or fitted.bandwidth_efficiency.value
    return Factors(bandwidth_efficiency=efficiency, kv_efficiency=efficiency, mfu=fitted.plain_mfu or fitted.mfu.value)


def _over_builtin(kernel: KernelFactors, deployment: Deployment) -> tuple[Factors, list[Factors]]:
    """Put measured kernel efficiencies over the built-in factors, whose overheads keep their uncertainty."""
    kv_efficiency = None if kernel.attention_is_slow else kernel.kv_efficiency  # an engine has a better kernel
    fitted = structs.replace(
        builtin_estimates(deployment),
        expert_efficiency=exact(1.0),  # the kernels that were timed include the experts'
        expert_mfu=exact(1.0),
        bandwidth_efficiency=kernel.bandwidth_efficiency,
        kv_efficiency=kv_efficiency or kernel.bandwidth_efficiency,
        mfu=kernel.mfu,
    )
    attention, rng = kernel.attention_mfu or exact(0.0), random.Random(1)
    spread = [structs.replace(draw, attention_mfu=_draw(attention, rng)) for draw in _independent_draws(fitted)]
    return structs.replace(central(fitted), attention_mfu=attention.value), spread


def _draw(estimate: Estimate, rng: random.Random) -> float:
    """Draw from an interval: each side of its value is normal, and ends at its bound."""
    share = max(-1.0, min(1.0, rng.gauss(0, 1 / Z_95)))
    drawn = estimate.value + abs(share) * ((estimate.high if share > 0 else estimate.low) - estimate.value)
    return float(drawn if drawn > 0 else estimate.value)


def _independent_draws(fitted: EngineFactors) -> list[Factors]:
    """Draw parameter sets from intervals that came without draws."""
    estimates = {name: getattr(fitted, name) for name in FACTOR_NAMES}
    if all(estimate.low == estimate.high for estimate in estimates.values()):
        return []
    rng = random.Random(0)
    return [Factors(**{name: _draw(it, rng) for name, it in estimates.items()}) for _ in range(_MOST_DRAWS)]
