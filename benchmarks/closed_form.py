"""Hold the closed form against the scheduler simulation, under Poisson traffic and in a closed loop.

usage: python -m benchmarks.closed_form

Both use the built-in factors, so this tests the queueing alone. Nothing here is measured.
"""

from itertools import product

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.factors.builtin import builtin_factors
from roofcal.calibration.model.closed_form import predict
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import Factors, central
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.harness import terminal
from roofcal.harness.resolve import resolve_deployment
from roofcal.results.schema.requests import Schedule

DEPLOYMENTS = (
    {"model": "llama-3.1-8b", "engine": "vllm"},
    {"model": "llama-3.1-70b", "engine": "trtllm", "dtype": "fp8", "tp": 2},
    {"model": "qwen3-30b-a3b", "engine": "vllm", "max_batch": 32},
)
LENGTHS = ((128, 128), (1000, 250), (8000, 100), (20_000, 500), (500, 1000))
SHARES, CLIENTS = (0.2, 0.5, 0.8, 0.93), (16, 128)


def simulated_means(deployment: Deployment, factors: Factors, load: Workload, count: int) -> tuple[float, float]:
    """TTFT and TPOT, away from the run's ends. A closed loop's replies vary in length, so its clients drift apart."""
    rng, output = np.random.default_rng(0), int(load.output_tokens)
    arrival_s = np.cumsum(rng.exponential(1 / load.rate, count)) if load.rate else np.zeros(count)
    outputs = np.full(count, output) if load.rate else rng.integers(output // 2, output * 3 // 2 + 1, count)
    prompts = np.full(count, load.prompt_tokens, np.int32)
    schedule = Schedule(arrival_s, prompts, outputs.astype(np.int32), load.concurrency and int(load.concurrency))
    rows = simulate(deployment, factors, schedule).samples.requests[count // 4 : -count // 4]
    decode_s = (rows["last_s"] - rows["first_s"]).sum()
    return (rows["first_s"] - rows["scheduled_s"]).mean(), decode_s / (rows["output_tokens"] - 1).sum()


def main() -> None:
    errors: dict[str, list[list[float]]] = {}
    for flags, (prompt, output) in product(DEPLOYMENTS, LENGTHS):
        deployment = resolve_deployment(gpu="h100", **flags)
        factors = central(builtin_factors(deployment.gpu, deployment.engine, deployment.dtype, deployment.model)[0])
        offline = Workload(prompt_tokens=prompt, output_tokens=output, load="offline")
        capacity = predict(deployment, factors, offline).req_s
        loads = {f"{share:.0%} of capacity": replace(offline, load="open", rate=share * capacity) for share in SHARES}
        loads |= {f"{clients} clients": replace(offline, load="closed", concurrency=clients) for clients in CLIENTS}
        for name, load in loads.items():
            point, (ttft_s, tpot_s) = (
                predict(deployment, factors, load),
                simulated_means(deployment, factors, load, 4000),
            )
            errors.setdefault(name, []).append([abs(point.ttft_s / ttft_s - 1), abs(point.tpot_s / tpot_s - 1)])
    rows = [
        (name, *(f"{np.median(metric):.0%} / {max(metric):.0%}" for metric in np.transpose(cases)))
        for name, cases in errors.items()
    ]
    terminal.table(("load", "TTFT, median / worst", "TPOT, median / worst"), rows)


if __name__ == "__main__":
    main()
