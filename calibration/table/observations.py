"""Rows of a table of measurements, and the model's view of them at any point of its parameters."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from roofcal.calibration.model import counts
from roofcal.calibration.model.closed_form import Predictor
from roofcal.calibration.model.memory import memory, slot_bytes
from roofcal.calibration.model.step import Factors, Steps
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.dtypes import peak_flops_per_s
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.table.parameters import NAMES, PARAMETERS, factors_at, to_value
from roofcal.results.schema.factors import features

Floats = NDArray[np.float64]

METRICS = ("ttft_s", "tpot_s", "output_tok_s")
# Where the weights fill the GPUs, the engine was given nearly all their memory: half of the usual reserve is cache.
_LEAST_CACHE_SHARE = 0.05
_NO_LIMIT_TOKENS = 10**12
# An overloaded queue has no steady state, so its TTFT is taken at this share of capacity.
_BRINK = 0.99
# A run that serves less than this share of its rate was overloaded. Ramping up and down alone loses under a tenth.
_KEPT_UP = 0.8
_STEP = 1e-3


class Observation(Struct, frozen=True, kw_only=True):
    """One load on one deployment, with the means that were measured under it."""

    deployment: Deployment
    workload: Workload
    ttft_s: float | None = None
    tpot_s: float | None = None
    output_tok_s: float | None = None


def informative(row: Observation) -> tuple[float | None, float | None, float | None]:
    """The measurements that say something of the factors, in the order of METRICS.

    Below capacity, throughput echoes the offered rate. Above it, and offline, TTFT shows how long the test ran.
    """
    load = row.workload
    tpot_s = row.tpot_s if load.output_tokens >= 2 else None
    if load.rate is None:
        return None if load.load == "offline" else row.ttft_s, tpot_s, row.output_tok_s
    if row.output_tok_s and row.output_tok_s < _KEPT_UP * load.rate * load.output_tokens:
        return None, tpot_s, row.output_tok_s
    return row.ttft_s, tpot_s, None


def log_measured(rows: Sequence[Observation]) -> Floats:
    """Rows by METRICS, with NaN where there is nothing to fit."""
    return np.log([[value or math.nan for value in informative(row)] for row in rows]).reshape(-1, len(METRICS))


def assumed_kv_tokens(deployment: Deployment) -> float:
    """Estimate a row's KV cache, which is never empty: the row did run, whatever our memory model says."""
    if deployment.gpu_memory_utilization is None and engine_of(deployment.engine).memory(deployment).of == "static":
        deployment = replace(deployment, max_step_tokens=None)  # whoever raises that also sets the share by hand
    used = memory(deployment)
    if used.weight_bytes >= used.total_bytes:
        return _NO_LIMIT_TOKENS
    return max(used.kv_bytes, _LEAST_CACHE_SHARE * used.total_bytes) / slot_bytes(deployment)


def plain_ratios(row: Observation, factors: Factors) -> tuple[float, float]:
    """Work / time / peak, as people quote it, of one request of the row's lengths alone: decode MBU, prefill MFU."""
    deployment, prompt = row.deployment, row.workload.prompt_tokens
    shape, gpu, gpus, steps = deployment.model, deployment.gpu, deployment.replica_gpus, Steps(deployment, factors)
    context = prompt + row.workload.output_tokens / 2
    moved = counts.streamed_weight_bytes(shape, deployment.dtype) + counts.kv_traffic_bytes(
        shape, deployment.kv_dtype, context, deployment.attention_tp
    )
    flops_per_s = counts.prefill_flops(shape, prompt) / steps.mean_s(0, 0, 1, prompt)
    return (
        moved / steps.mean_s(1, context) / (gpu.bandwidth_bytes_per_s * gpus),
        flops_per_s / (peak_flops_per_s(gpu, deployment.dtype) * gpus),
    )


def relevant(rows: Sequence[Observation]) -> NDArray[np.bool_]:
    """Which of NAMES these rows depend on."""
    loads = {row.workload.load for row in rows}
    deployments = [row.deployment for row in rows]
    present = {
        feature
        for one in deployments
        for feature in features(
            tp=one.tp, experts=one.model.experts, draft=one.draft_method, attention_dp=one.attention_dp
        )
    }
    only_if = {
        "acceptance_rate": any(one.draft_method and not one.acceptance_length for one in deployments),
        "wait_steps": bool(loads & {"open", "closed"}),
        "kv_room": any(row.deployment.kv_tokens is None for row in rows),
        "requests_per_client": any(
            row.workload.load == "closed" and not row.workload.requests_per_client for row in rows
        ),
    }
    return np.array([only_if.get(name, factor.applies(present)) for name, factor in PARAMETERS.items()])


class RowModel:
    """Predicts some rows, given coordinates in the order of NAMES."""

    def __init__(self, rows: Sequence[Observation]) -> None:
        self.rows, self.relevant = rows, relevant(rows)
        self._deployments: list[Deployment] = []
        for row in rows:
            if row.deployment not in self._deployments:
                self._deployments.append(row.deployment)
        self._places = [self._deployments.index(row.deployment) for row in rows]
        self._kv_tokens = [assumed_kv_tokens(deployment) for deployment in self._deployments]

    def predictors(self, x: Floats) -> list[Predictor]:
        """One for each row."""
        point = dict(zip(NAMES, x.tolist(), strict=True))
        factors, room = factors_at(point), to_value("kv_room", point["kv_room"])
        distinct = [
            Predictor(deployment, factors)
            if deployment.kv_tokens
            else Predictor(replace(deployment, kv_tokens=math.ceil(room * tokens)), factors, smooth=True)
            for deployment, tokens in zip(self._deployments, self._kv_tokens, strict=True)
        ]
        return [distinct[place] for place in self._places]

    def log_predicted(self, x: Floats) -> Floats:
        """Rows by METRICS."""
        rounds = to_value("requests_per_client", x[NAMES.index("requests_per_client")])
        values = []
        for row, predictor in zip(self.rows, self.predictors(x), strict=True):
            point = predictor.predict(
                replace(row.workload, requests_per_client=row.workload.requests_per_client or rounds)
            )
            ttft_s = point.ttft_s
            if math.isinf(ttft_s):
                ttft_s = predictor.predict(replace(row.workload, rate=_BRINK * point.req_s)).ttft_s
            values.append((ttft_s, point.tpot_s, point.output_tok_s))
        return np.log(values)

    def slopes(self, x: Floats, at_x: Floats) -> Floats:
        """Rows by METRICS by NAMES: how each log prediction moves with each coordinate."""
        slopes = np.zeros((*at_x.shape, len(NAMES)))
        for column in np.flatnonzero(self.relevant):
            moved = x.copy()
            moved[column] += _STEP
            slopes[..., column] = (self.log_predicted(moved) - at_x) / _STEP
        return slopes
