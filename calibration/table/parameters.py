"""The parameters that a fit of a table solves for: the factors, and two facts that benchmark tables leave out."""

from collections.abc import Mapping

from roofcal.results.schema.factors import FACTORS, Factor, Factors

Point = Mapping[str, float]  # a coordinate for each parameter

FITTED_FACTORS = {name: factor for name, factor in FACTORS.items() if factor.usual}
PARAMETERS = FITTED_FACTORS | {
    "kv_room": Factor("KV cache size over our estimate of it", usual=(1, 0.15), wide=(1, 1)),
    "requests_per_client": Factor("requests sent by each closed-loop client", usual=(10, 0.5), wide=(20, 2)),
}
NAMES = tuple(PARAMETERS)
USUAL_PRIORS = {name: factor.usual for name, factor in PARAMETERS.items() if factor.usual}
WIDE_PRIORS = {name: factor.wide or USUAL_PRIORS[name] for name, factor in PARAMETERS.items()}


def to_value(name: str, coordinate: float) -> float:
    return PARAMETERS[name].value(coordinate)


def factors_at(point: Point) -> Factors:
    return Factors(**{name: factor.value(point[name]) for name, factor in FITTED_FACTORS.items()})
