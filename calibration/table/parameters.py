"""What a fit of a table solves for, and the coordinates that it solves in.

A coordinate is the logarithm of a parameter, or the log-odds of `overlap`, so every point is a possible engine.
"""

import math
from collections.abc import Mapping

from roofcal.calibration.model.step import FACTOR_NAMES, Factors

Point = Mapping[str, float]

# Beside the engine's factors, two facts of a benchmark that tables leave out: the size of the KV cache against our
# estimate of it, and the requests that each client of a closed loop sent.
NAMES = (*FACTOR_NAMES, "kv_room", "requests_per_client")


def to_coordinate(name: str, value: float) -> float:
    return math.log(value / (1 - value) if name == "overlap" else value)


def to_value(name: str, coordinate: float) -> float:
    value = math.exp(max(-60.0, min(coordinate, 60.0)))
    return value / (1 + value) if name == "overlap" else value


def factors_at(point: Point) -> Factors:
    return Factors(**{name: to_value(name, point[name]) for name in FACTOR_NAMES})
