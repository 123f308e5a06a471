"""Hold the closed form against the scheduler simulation, on a seeded grid of deployments, lengths and loads.

usage: python -m benchmarks.closed_form [--cases N] [--seed N] [--misses]

Both use the built-in factors, so this tests the queueing alone. Nothing here is measured. For short replies, `predict`
runs a brief simulation of its own, which is held against a longer one with other arrivals.
"""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model import memory
from roofcal.calibration.model.closed_form import Predictor, batch_cap
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.steady_run import Means, simulated_means
from roofcal.calibration.model.step import Factors, central
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.dtypes import supports
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.harness import terminal

CHOICES = {
    "gpu": [GPUS[name] for name in ("h100-sxm", "h200-sxm", "b200", "a100-sxm-80", "l40s")],
    "model": [
        PRESETS[name]
        for name in [
            "llama-3.1-8b",
            "llama-3.1-70b",
            "qwen3-32b",
            "gemma-3-27b",
            "qwen3-30b-a3b",
            "gpt-oss-20b",
            "mixtral-8x7b",
            "deepseek-v3",
        ]
    ],
    "dtype": ["bf16", "fp8"],
    "tp": [1, 2, 4, 8],
    "replicas": [1, 1, 1, 2, 8],
    "engine": ["vllm", "trtllm", "sglang"],
    "max_batch": [None, None, 32, 256],
}
PROMPTS = (32, 64, 128, 256, 512, 1000, 2000, 4000, 10_000, 30_000)
OUTPUTS = (8, 16, 32, 64, 128, 250, 500, 1000)
SHARES = (0.2, 0.4, 0.6, 0.79, 0.92)  # of the simulated capacity
CLIENT_SHARES = (0.02, 0.1, 0.3, 0.7, 1.5)  # of the largest batch
TTFT_TOLERANCE, TPOT_TOLERANCE = 0.25, 0.1


class Case(NamedTuple):
    deployment: Deployment
    factors: Factors
    offline: Workload

    def __str__(self) -> str:
        one, load = self.deployment, self.offline
        return (
            f"{one.engine} {one.model.name} {one.dtype} {one.replicas} x {one.tp} x {one.gpu.id},"
            f" batch <= {self.batch_cap}, {load.prompt_tokens} in, {load.output_tokens} out"
        )

    @property
    def batch_cap(self) -> int:
        return batch_cap(self.deployment, self.offline.prompt_tokens, self.offline.output_tokens)


def grid(seed: int) -> Iterator[Case]:
    """Deployments that can run, without end."""
    rng = random.Random(seed)
    while True:
        one = Deployment(kv_dtype="bf16", **{name: rng.choice(values) for name, values in CHOICES.items()})
        prompt, output = rng.choice(PROMPTS), rng.choice(OUTPUTS)
        if supports(one.gpu, one.dtype) and memory.splits(one.model, one.tp) and memory.fits(one, prompt + 2 * output):
            factors = central(builtin_estimates(one))
            yield Case(one, factors, Workload(prompt_tokens=prompt, output_tokens=output, load="offline"))


def simulated_loads(case: Case, effort: float = 1.0) -> Iterator[tuple[str, Workload, Means, float]]:
    """Each load's name, its simulated means, and its share of the simulated capacity."""
    replicas, prompt, output = case.deployment.replicas, case.offline.prompt_tokens, case.offline.output_tokens
    largest = min(case.batch_cap, math.ceil(output * max(1, 16384 / prompt)))  # no step starts more prompts than that

    def run(load: Workload, batch: float) -> Means:
        # Queueing for prefill is the slowest to average out, and it matters most to short replies.
        requests = effort * (min(12_000, 1000 + 250_000 / output) if load.rate else 800)
        margin = math.ceil(max(2 * batch, requests / 20))
        return simulated_means(
            case.deployment, case.factors, load, round(max(requests, 4 * batch)) + 2 * margin, margin, int(prompt)
        )

    counts = sorted({max(2, math.ceil(share * largest)) for share in CLIENT_SHARES})
    closed = [replace(case.offline, load="closed", concurrency=count * replicas) for count in counts]
    means = [run(load, count) for load, count in zip(closed, counts, strict=True)]
    capacity = means[-1].req_s
    for load, found in zip(closed, means, strict=True):
        yield "closed loop", load, found, found.req_s / capacity
    for share in SHARES:
        load = replace(case.offline, load="open", rate=share * capacity)
        yield f"Poisson, {share:.0%}", load, run(load, share * largest), share
    load = replace(case.offline, load="open", rate=0.6 * capacity, arrivals="constant")
    yield "constant, 60%", load, run(load, 0.6 * largest), 0.6


def ttft_falls(case: Case, points: int = 100) -> bool:
    """Whether the closed form's TTFT falls anywhere as the rate rises to capacity."""
    predictor = Predictor(case.deployment, case.factors)
    capacity = predictor.predict(case.offline).req_s
    loads = (replace(case.offline, load="open", rate=capacity * point / points) for point in range(1, points))
    return any(
        after < before * (1 - 1e-6) for before, after in pairwise(predictor.predict(load).ttft_s for load in loads)
    )


def errors_of(case: Case, load: Workload, simulated: Means) -> Means:
    scenario = Scenario(case.deployment, case.factors, load.prompt_tokens, load.output_tokens)
    point = scenario.refined(Predictor(case.deployment, case.factors).predict(load), load)
    return Means(*(getattr(point, name) / getattr(simulated, name) - 1 for name in Means._fields))


def agrees(errors: Means) -> bool:
    return abs(errors.ttft_s) <= TTFT_TOLERANCE and abs(errors.tpot_s) <= TPOT_TOLERANCE


def report(runs: list[tuple[Case, list[tuple[str, Workload, Means, float]]]], misses: bool) -> None:
    groups: dict[str, list[Means]] = defaultdict(list)
    for case, loads in runs:
        for name, load, simulated, share in loads:
            errors = errors_of(case, load, simulated)
            below = ["All below 80%", f"{case.deployment.engine} below 80%"] if share < 0.8 else []
            for group in (name, *below):
                groups[group].append(errors)
            if misses and below and not agrees(errors):
                clients = f" of {load.concurrency:g}" if load.concurrency else ""
                print(f"TTFT {errors.ttft_s:+.0%}, TPOT {errors.tpot_s:+.0%}: {name}{clients}, {case}")
    rows = []
    for name, found in sorted(groups.items()):
        ttft, tpot, req_s = np.abs(np.transpose(found))
        limits = ((ttft, TTFT_TOLERANCE), (tpot, TPOT_TOLERANCE), (req_s, TPOT_TOLERANCE))
        cells = (f"{np.median(error):.1%} / {np.mean(error <= limit):.1%}" for error, limit in limits)
        rows.append((name, str(len(found)), *cells, f"{np.mean([agrees(errors) for errors in found]):.1%}"))
    print("Median error / share within tolerance")
    terminal.table(("load", "runs", "TTFT, 25%", "TPOT, 10%", "throughput, 10%", "TTFT and TPOT"), rows)
    print(f"TTFT falls as the rate rises in {sum(ttft_falls(case) for case, _ in runs)} of {len(runs)} cases")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--misses", action="store_true", help="list the runs below 80%% that are out of tolerance")
    options = parser.parse_args()
    report([(case, list(simulated_loads(case))) for case in islice(grid(options.seed), options.cases)], options.misses)


if __name__ == "__main__":
    main()
