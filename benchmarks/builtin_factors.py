"""Fit the built-in factors to published measurements, and write calibration/factors/builtin.json.

usage: python -m benchmarks.builtin_factors [TABLE.csv ...]

The effects come from one robust fit to every series. Their spread comes from how far each series, fitted alone, lies
from the sum of its effects. The error is that of each model family under effects fitted without it.
"""

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from roofcal.calibration.factors import builtin
from roofcal.calibration.factors.builtin import Builtins, ModelError, Ratios
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.table.fit import SCATTER, Belief, Problem, independent_belief, robust_weights, table_effects
from roofcal.calibration.table.observations import Floats, Observation, RowModel, log_measured
from roofcal.calibration.table.parameters import NAMES, USUAL_PRIORS
from roofcal.harness.answer.fit_table import read_measurements
from roofcal.results.readers.tables import Table

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
PUBLISHED = (SHARED / "data/serving.csv", SHARED / "data/today/serving.csv")

START = independent_belief(USUAL_PRIORS)
# These were chosen by the scores on left-out families. A row lies this far from factors that its series did not fit.
POOLED_SCATTER, POOLED_FREEDOM = np.array([0.25, 0.06, 0.08]), 2.0
COMMON_VARIANCE, EFFECT_VARIANCE = 2.0, 0.5  # of the priors of the common effect and of the others, against START's
START_SERIES = 10  # the weight of START's spread, in series
ROUNDS = 4
BURSTS = ("gpustack",)  # sources whose offline runs count their ramp and tail, and so are no steady state
OPEN_ROWS = 5  # that are fitted of a series of open loops, which are slow to predict
# The best published reads reach this share of the pin rate. A wall keeps the fit from trading it for a fixed cost.
READ_CEILING, WALL = 0.95, 0.005
BANDWIDTHS = np.isin(NAMES, ("bandwidth_efficiency", "kv_efficiency"))

# The factors that each effect can move. Those not named here, such as an engine's, can move any.
_KERNELS = ("bandwidth_efficiency", "mfu", "overlap", "activation_traffic", "layer_overhead_s")
_EXPERTS = ("layer_overhead_s", "expert_efficiency", "expert_mfu", "routing_skew")
_GENERATIONS = {builtin.generation(gpu) for gpu in GPUS.values()}
MOVES = {
    **dict.fromkeys(GPUS, ("bandwidth_efficiency", "kv_efficiency", "mfu")),
    **dict.fromkeys(_GENERATIONS, (*_KERNELS, "kv_efficiency", "expert_mfu", "allreduce_latency_s")),
    **{f"{name} experts": _EXPERTS for name in (*_GENERATIONS, "age")},
    **dict.fromkeys(("4-bit", "8-bit", "16-bit"), (*_KERNELS, "expert_efficiency", "expert_mfu")),
    "experts": (*_KERNELS, "kv_efficiency", "layer_launch_s"),
    "attention_dp": ("layer_overhead_s", "wait_steps", "request_overhead_s"),
    "pools": ("request_overhead_s", "prompt_token_overhead_s", "wait_steps", "requests_per_client"),
    "mtp": ("acceptance_rate", "draft_overhead_s"),
}


@dataclass
class Series:
    name: str
    table: Path
    source: str
    rows: list[Observation]
    is_test: list[bool]

    @property
    def first(self) -> Deployment:
        return self.rows[0].deployment

    @property
    def family(self) -> str:
        name = re.split(r"[-\d]", self.first.model.name.lower())[0]
        return "mistral" if name == "mixtral" else name

    @property
    def is_open(self) -> bool:
        return any(row.workload.load == "open" for row in self.rows)

    @cached_property
    def steady(self) -> list[Observation]:
        return [row for row in self.rows if not (self.source in BURSTS and row.workload.load == "offline")]

    @cached_property
    def sample(self) -> list[Observation]:
        return self.steady[:: math.ceil(len(self.steady) / OPEN_ROWS) if self.is_open else 1]

    @cached_property
    def problem(self) -> Problem:
        return Problem(self.sample)

    @cached_property
    def effects(self) -> dict[str, float]:
        """A prediction takes an unnamed engine for vLLM, but its rows are no evidence about vLLM."""
        return {name: it for name, it in table_effects(self.rows).items() if self.first.engine or name != "vllm"}

    @cached_property
    def start(self) -> Floats:
        offsets = builtin.kernel_offsets(self.first.model)
        return START.centre + np.array([offsets.get(name, 0.0) for name in NAMES])

    @cached_property
    def alone(self) -> tuple[Floats, Floats, Floats]:
        """Its own best point, with the likelihood's curvature and gradient there. No other series has a part in it."""
        prior = Belief(self.start, 2 * START.covariance, SCATTER)
        _, x = self.problem.solve(prior, self.problem.solve(prior, prior.centre, freedom=1000, steps=5)[1], steps=10)
        return x, *self.problem.information(x)


class Tangent(NamedTuple):
    """A series' errors near one point, in units of POOLED_SCATTER."""

    series: Series
    x: Floats
    errors: Floats
    slopes: Floats


def read_series(paths: Sequence[Path] = PUBLISHED) -> list[Series]:
    """Read every series. Rows marked `saturated` were no steady state, and are left out."""
    found = []
    for path in map(Path.resolve, paths):
        table = Table(path, {"source": [], "role": [], "saturated": []}, required=["source"])
        labels = {
            row.line: (row.text("source") or "", row.text("role")) for row in table if row.text("saturated") != "1"
        }
        with contextlib.chdir(path.parent):  # a table names configs beside it
            groups = read_measurements(path).by_series()
        for name, group in groups.items():
            if kept := [entry for entry in group if entry.line in labels]:
                tests = [labels[entry.line][1] == "test" for entry in kept]
                found.append(Series(name, path, labels[kept[0].line][0], [one.observation for one in kept], tests))
    return found


def _tangent(series: Series, x: Floats) -> Tangent:
    problem = series.problem
    rescale = (SCATTER / POOLED_SCATTER)[problem.metrics]
    return Tangent(series, x, problem.errors(x) * rescale, problem.slopes(x) * rescale[:, None])


class Effects:
    """The effects as departures from START, by Gauss-Newton steps on the series' tangents."""

    def __init__(self, data: Sequence[Series]) -> None:
        self.labels = ["all", *sorted({name for series in data for name in series.effects} - {"all"})]
        self.values = np.zeros((len(self.labels), len(NAMES)))
        self._free = np.array([np.isin(NAMES, MOVES.get(label, NAMES)) for label in self.labels]).ravel()

    def _weights(self, series: Series) -> Floats:
        return np.array([series.effects.get(label, 0.0) for label in self.labels])

    def centre(self, series: Series) -> Floats:
        return series.start + self._weights(series) @ self.values

    def improve(self, tangents: Sequence[Tangent], steps: int) -> None:
        """The rows of one series share their faults, as do its neighbours, so it counts as half a row."""
        variances = [COMMON_VARIANCE] + [EFFECT_VARIANCE] * (len(self.labels) - 1)
        shrinkage = 1 / np.outer(variances, np.diag(START.covariance)).ravel()
        design = np.array([self._weights(tangent.series) for tangent in tangents])
        for _ in range(steps):
            curvatures, gradients = [], []
            for series, near, errors, slopes in tangents:
                x = self.centre(series)
                moved = errors + slopes @ (x - near)
                weighted = slopes.T * robust_weights(moved, POOLED_FREEDOM) / len(series.sample) / 2
                excess = x - np.log(READ_CEILING)
                wall = (BANDWIDTHS & (excess > 0)) / WALL**2
                curvatures.append(weighted @ slopes + np.diag(wall))
                gradients.append(weighted @ moved + wall * excess)
            curvature = np.einsum("sa,sb,sij->aibj", design, design, np.array(curvatures), optimize=True)
            curvature = curvature.reshape(len(shrinkage), -1) + np.diag(shrinkage)
            gradient = (design.T @ np.array(gradients)).ravel() + shrinkage * self.values.ravel()
            step = np.zeros_like(gradient)
            step[self._free] = np.linalg.solve(curvature[np.ix_(self._free, self._free)], gradient[self._free])
            self.values -= step.reshape(self.values.shape)


def fit_covariance(data: Sequence[Series], effects: Effects) -> Floats:
    """Of one series about the sum of its effects, by expectation-maximisation over each one's linearised likelihood."""
    covariance, data = START.covariance, [series for series in data if not series.is_open]
    for _ in range(12):
        total = START_SERIES * START.covariance
        for series in data:
            x, curvature, gradient = series.alone
            doubt = np.linalg.inv(curvature + np.linalg.inv(covariance))
            departure = doubt @ (curvature @ (x - effects.centre(series)) - gradient)
            total = total + np.outer(departure, departure) + doubt
        covariance = total / (len(data) + START_SERIES)
    return covariance


class Pool:
    """The effects of all the data, from which any group of series can be left out."""

    def __init__(self, data: Sequence[Series]) -> None:
        self.data = data = [series for series in data if series.steady]
        self.effects = Effects(data)
        for _ in range(ROUNDS):
            self.tangents = [_tangent(series, self.effects.centre(series)) for series in data]
            self.effects.improve(self.tangents, steps=3)

    def without(self, group: Callable[[Series], str]) -> dict[str, Effects]:
        """For each group, effects fitted afresh to the tangents of the other series."""
        found = {}
        for name in sorted(set(map(group, self.data))):
            kept = [tangent for tangent in self.tangents if group(tangent.series) != name]
            found[name] = Effects([tangent.series for tangent in kept])
            found[name].improve(kept, steps=12)
        return found

    @cached_property
    def error(self) -> ModelError:
        others = self.without(lambda series: series.family)
        logs = [
            log_measured(series.steady) - RowModel(series.steady).log_predicted(others[series.family].centre(series))
            for series in self.data
        ]
        ranges = np.exp(np.nanquantile(np.concatenate(logs), [0.025, 0.975], axis=0)).round(2).T.tolist()
        ttft, tpot, throughput = (Ratios(*ends) for ends in ranges)
        return ModelError(ttft=ttft, tpot=tpot, output_tok_s=throughput)

    def builtins(self, effects: Effects, data: Sequence[Series]) -> Builtins:
        """The table of some effects, and of the series that they were fitted to."""
        covariance = fit_covariance(data, effects)
        spread = np.sqrt(np.diag(covariance))
        correlations = np.triu(covariance / np.outer(spread, spread), 1)
        values = effects.values + np.outer(np.array(effects.labels) == "all", START.centre)
        deployments = [row.deployment for series in data for row in series.rows]

        def named(row: Floats) -> dict[str, float]:
            return {name: value for name, value in zip(NAMES, row.round(3).tolist(), strict=True) if value}

        return Builtins(
            sources=sorted({series.source for series in data}),
            effects={label: named(row) for label, row in zip(effects.labels, values, strict=True)},
            spread=named(spread),
            correlations={name: named(row) for name, row in zip(NAMES, correlations, strict=True)},
            error=self.error,
            seen=sorted({builtin.combination(one) for one in deployments if one.engine}),
            layer_kinds=sorted({kind for series in data for kind in builtin.layer_kinds(series.first.model)}),
            largest_tp=max(one.tp for one in deployments),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", type=Path, default=PUBLISHED)
    parser.add_argument("--out", type=Path, default=ROOT / "calibration/factors/builtin.json")
    arguments = parser.parse_args()
    pool = Pool(read_series(arguments.tables))
    table = pool.builtins(pool.effects, pool.data)
    arguments.out.write_bytes(msgspec.json.format(msgspec.json.encode(table)) + b"\n")
    print(
        f"Fitted {sum(len(series.steady) for series in pool.data):,} rows of {len(pool.data)} series: {arguments.out}"
    )


if __name__ == "__main__":
    main()
