"""How many times faster than real time the scheduler simulation runs ten minutes at 20 requests/s."""

import time

from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import central
from roofcal.harness.resolve import resolve_deployment
from roofcal.loadgen.workload.lengths import parse_lengths
from roofcal.loadgen.workload.schedules import open_loop

CASES = [
    {"gpu": "h100", "model": "llama-3.1-8b", "engine": "vllm"},
    {"gpu": "h100", "model": "llama-3.1-8b", "engine": "trtllm"},
    {"gpu": "h100", "model": "llama-3.1-8b", "engine": "vllm", "kv_tokens": "60k"},
    {"gpu": "h100", "model": "llama-3.1-70b", "engine": "vllm", "tp": 4, "replicas": 4},
    {"gpu": "b200", "model": "qwen3-0.6b", "engine": "vllm"},
]


def main() -> None:
    prompt, output = parse_lengths("lognormal:1000,800", "prompt"), parse_lengths("lognormal:250,200", "output")
    schedule = open_loop(20, prompt, output, duration_s=600)
    for case in CASES:
        deployment = resolve_deployment(**case)
        factors = central(builtin_estimates(deployment))
        start = time.perf_counter()
        done = simulate(deployment, factors, schedule)
        took_s = time.perf_counter() - start
        print(f"{took_s:5.2f} s, {600 / took_s:5.0f} x real time, {done.preemptions:5} preemptions: {case}")


if __name__ == "__main__":
    main()
