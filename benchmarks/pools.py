"""Hold the closed form of separate pools against their simulation, on seeded deployments."""

import random
from collections.abc import Iterator
from statistics import median

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.model.closed_form import Predictor
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.specs.deployment import Workload
from roofcal.harness.resolve import resolve_deployment
from roofcal.loadgen.workload.schedules import open_loop
from roofcal.results.metrics.latencies import request_latencies_s
from roofcal.results.schema.requests import Schedule

_WORKERS = (
    {"model": "llama-3.1-8b"},
    {"model": "llama-3.1-70b", "prefill_tp": 2, "decode_tp": 4, "dtype": "fp8"},
    {"model": "qwen3-30b-a3b", "tp": 2, "ep": 2},
    {"model": "deepseek-v3", "tp": 16, "ep": 16, "attention_dp": 16},
)
_LOADS = {"Poisson, 30%": 0.3, "Poisson, 60%": 0.6, "Poisson, 80%": 0.8, "Closed loop": 0.7}


def errors(seed: int) -> Iterator[tuple[str, float, float]]:
    """For each load on one deployment, the closed form's relative error in mean TTFT and TPOT."""
    rng = random.Random(seed)
    pools = {"prefill_workers": rng.randint(1, 3), "decode_workers": rng.randint(1, 3)}
    engine = rng.choice(["vllm", "sglang", "trtllm"])
    deployment = resolve_deployment(gpu="h200", engine=engine, max_batch=128, **rng.choice(_WORKERS), **pools)
    factors = FactorSource({}).choose(deployment).factors
    prompt, output = rng.choice([256, 1000, 4000, 8000]), rng.choice([50, 200, 600])
    predictor, shape = (
        Predictor(deployment, factors),
        Workload(prompt_tokens=prompt, output_tokens=output, load="offline"),
    )
    capacity = predictor.predict(shape).req_s
    for name, load in _LOADS.items():
        point = predictor.predict(replace(shape, load="open", rate=load * capacity))
        schedule = open_loop(load * capacity, prompt, output, requests=3000, seed=seed)
        if name == "Closed loop":
            clients = max(1, round(point.concurrency))
            point = predictor.predict(replace(shape, load="closed", concurrency=clients))
            outputs = np.random.default_rng(seed).integers(
                output // 2, output + output // 2 + 1, len(schedule), np.int32
            )
            schedule = Schedule(schedule.arrival_s, schedule.prompt_tokens, outputs, concurrency=clients)
        found = request_latencies_s(simulate(deployment, factors, schedule).samples.requests[800:-500])
        yield name, point.ttft_s / found["ttft"].mean() - 1, point.tpot_s / found["tpot"].mean() - 1


def main() -> None:
    rows = [row for seed in range(24) for row in errors(seed)]
    print("Load: median error / share within 25% for TTFT, and within 10% for TPOT")
    for name in _LOADS:
        ttft, tpot = ([abs(row[place]) for row in rows if row[0] == name] for place in (1, 2))
        shares = np.mean(np.array(ttft) <= 0.25), np.mean(np.array(tpot) <= 0.1)
        print(f"{name}: TTFT {median(ttft):.1%} / {shares[0]:.0%}, TPOT {median(tpot):.1%} / {shares[1]:.0%}")


if __name__ == "__main__":
    main()
