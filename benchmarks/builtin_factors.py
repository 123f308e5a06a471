"""Fit the built-in factors to published measurements, and write calibration/factors/builtin.json.

usage: python -m benchmarks.builtin_factors [TABLE.csv]

The effects come from one robust fit to every row. The spread comes from how far each series, fitted alone, lies
from the sum of its effects.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from roofcal.calibration.factors.builtin import Builtins
from roofcal.calibration.table.fit import SCATTER, Problem, independent_belief, robust_weights, table_effects
from roofcal.calibration.table.observations import Floats, Observation
from roofcal.calibration.table.parameters import NAMES, USUAL_PRIORS
from roofcal.harness.answer.fit_table import read_measurements
from roofcal.results.readers.tables import Table

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT.parent / "shared/data/serving.csv"

START = independent_belief(USUAL_PRIORS)
# These were chosen by the scores on left-out studies. A row lies this far from factors that its series did not fit.
POOLED_SCATTER, POOLED_FREEDOM = np.array([0.2, 0.08, 0.08]), 2.0
COMMON_VARIANCE, EFFECT_VARIANCE = 2.0, 0.5  # of the priors of the common effect and of the others, against START's
START_SERIES = 10  # the weight of START's spread, in series
ROUNDS = 8
# The best published reads reach this share of the pin rate. A wall keeps the fit from trading it for a fixed cost.
READ_CEILING, WALL = 0.95, 0.005
BANDWIDTHS = np.isin(NAMES, ("bandwidth_efficiency", "kv_efficiency"))


@dataclass
class Series:
    name: str
    source: str
    rows: list[Observation]
    is_test: list[bool]

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.rows)

    @property
    def study(self) -> str:
        first = self.rows[0].deployment
        return f"{self.source} {first.model.name} {first.engine}"

    @property
    def effects(self) -> tuple[str, ...]:
        """A prediction takes an unnamed engine for vLLM, but its rows are no evidence about vLLM."""
        named = self.rows[0].deployment.engine is not None
        return tuple(effect for effect in table_effects(self.rows) if named or effect != "vllm")

    @cached_property
    def alone(self) -> tuple[Floats, Floats, Floats]:
        """Its own best point, with the likelihood's curvature and gradient there. No other series has a part in it."""
        _, x = self.problem.best(START)
        return x, *self.problem.information(x)


def read_series(path: Path) -> list[Series]:
    labels = Table(path, {"source": [], "role": []}, required=["source"])
    sources = {row.line: row.text("source") or "" for row in labels}
    tests = {row.line for row in labels if row.text("role") == "test"}
    return [
        Series(name, sources[group[0].line], [e.observation for e in group], [e.line in tests for e in group])
        for name, group in read_measurements(path).by_series().items()
    ]


def fit_effects(data: Sequence[Series], design: Floats) -> Floats:
    """Effects by NAMES, as departures from START, by Gauss-Newton steps. `design` marks each series' effects.

    The rows of one study share their faults, so each study counts as one row.
    """
    sizes: Counter[str] = Counter()
    for series in data:
        sizes[series.study] += len(series.rows)
    variances = np.array([COMMON_VARIANCE] + [EFFECT_VARIANCE] * (design.shape[1] - 1))
    shrinkage = np.kron(np.diag(1 / variances), np.linalg.inv(START.covariance))
    effects = np.zeros((design.shape[1], len(NAMES)))
    for _ in range(ROUNDS):
        curvature, gradient = shrinkage.copy(), shrinkage @ effects.ravel()
        for series, marks in zip(data, design, strict=True):
            x, problem = START.centre + marks @ effects, series.problem
            rescale = (SCATTER / POOLED_SCATTER)[problem.metrics]
            errors, slopes = problem.errors(x) * rescale, problem.slopes(x) * rescale[:, None]
            weighted = slopes.T * robust_weights(errors, POOLED_FREEDOM) / sizes[series.study]
            excess = x - np.log(READ_CEILING)
            wall = (BANDWIDTHS & (excess > 0)) / WALL**2
            curvature += np.kron(np.outer(marks, marks), weighted @ slopes + np.diag(wall))
            gradient += np.kron(marks, weighted @ errors + wall * excess)
        effects -= np.linalg.solve(curvature, gradient).reshape(effects.shape)
    return effects


def fit_spread(data: Sequence[Series], centres: Floats) -> Floats:
    """By expectation-maximisation over each series' linearised likelihood."""
    variance = start = np.diag(START.covariance)
    for _ in range(ROUNDS):
        total = START_SERIES * start
        for series, centre in zip(data, centres, strict=True):
            x, curvature, gradient = series.alone
            covariance = np.linalg.inv(curvature + np.diag(1 / variance))
            total = total + (covariance @ (curvature @ (x - centre) - gradient)) ** 2 + np.diag(covariance)
        variance = total / (len(data) + START_SERIES)
    return np.sqrt(variance)


def fit_builtins(data: Sequence[Series]) -> Builtins:
    combinations = [series.effects for series in data]
    labels = ["all", *sorted({effect for effects in combinations for effect in effects} - {"all"})]
    design = np.array([[label in effects for label in labels] for effects in combinations], float)
    effects = fit_effects(data, design)
    spread = fit_spread(data, START.centre + design @ effects)
    effects[0] += START.centre

    def named(values: Floats) -> dict[str, float]:
        return dict(zip(NAMES, values.round(3).tolist(), strict=True))

    return Builtins(
        sources=sorted({series.source for series in data}),
        effects={label: named(values) for label, values in zip(labels, effects, strict=True)},
        spread=named(spread),
        seen=sorted({tuple(effect for effect in effects if effect != "static") for effects in combinations}),
        largest_tp=max(series.rows[0].deployment.tp for series in data),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, default=PUBLISHED)
    parser.add_argument("--out", type=Path, default=ROOT / "calibration/factors/builtin.json")
    arguments = parser.parse_args()
    data = read_series(arguments.table)
    arguments.out.write_bytes(msgspec.json.format(msgspec.json.encode(fit_builtins(data))) + b"\n")
    print(f"Fitted {sum(len(series.rows) for series in data):,} rows of {len(data)} series: {arguments.out}")


if __name__ == "__main__":
    main()
