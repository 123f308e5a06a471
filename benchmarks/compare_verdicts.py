"""How often `results compare` calls two runs of one thing different, and how often it finds a 10% regression.

usage: python -m benchmarks.compare_verdicts simulated [PAIRS]   the scheduler simulation, with noisy steps
       python -m benchmarks.compare_verdicts served [REPEATS]    `roofcal load` against `roofcal serve`, in real time
       python -m benchmarks.compare_verdicts cpu [REPEATS]       `roofcal calibrate --quick` on this machine's CPU
       python -m benchmarks.compare_verdicts gate [PAIRS]        --gate ttft.p99=10% on 1,000 simulated requests
A folder as the last argument keeps the records of `served` and `cpu`, and records already in it are used again.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import msgspec
import numpy as np

from roofcal.calibration.device.summary import rederive
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import Factors, step_timer
from roofcal.harness.api import serve
from roofcal.harness.archive.select import read_selected
from roofcal.harness.flags.archive import Filters
from roofcal.harness.resolve import resolve_deployment
from roofcal.results.compare.measures import had_busy_host
from roofcal.results.compare.verdict import compare
from roofcal.results.schema.device import SAMPLES_FILE, SETUP_FILE, CaseSamples
from roofcal.results.schema.requests import Schedule
from roofcal.results.store.archive import Stored
from tests.results.gate_trials import changed, fails, stored_run

SLOWER = 1.1
VERDICTS = ("same", "inconclusive", "slower", "faster", "not comparable")
ROOFCAL = [sys.executable, "-m", "roofcal.harness"]

DEPLOYMENT = resolve_deployment(gpu="h100", model="llama-3.1-8b", engine="vllm", max_batch=64)
FACTORS = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)
REQUESTS = 600
# Name, rate and clients. The server takes about 50 of these requests per second.
LOADS = (
    ("25% of capacity", 12.5, None),
    ("60% of capacity", 30.0, None),
    ("90% of capacity", 45.0, None),
    ("32 clients", None, 32),
    ("offline", None, None),
)


def report(title, unchanged, regressed):
    for name, verdicts in (("no change", unchanged), ("10% slower", regressed)):
        counts = Counter(verdicts)
        print(
            f"{title:<32}{name:<12}" + "".join(f"{counts[verdict]:>{len(verdict) + 2}}" for verdict in VERDICTS),
            flush=True,
        )


def noisy_timer(rng, slowdown):
    """Steps jitter by 5%, wander by 2% over some hundreds of steps, and the whole run is off by 1%."""
    exact, offset, wander = step_timer(DEPLOYMENT, FACTORS), slowdown * (1 + 0.01 * rng.normal()), 0.02 * rng.normal()

    def timer(*step):
        nonlocal wander
        wander = 0.995 * wander + 0.002 * rng.normal()
        return exact(*step) * offset * (1 + wander + 0.05 * rng.normal())

    return timer


def simulated_samples(load, seed, noise, slowdown=1.0, requests=REQUESTS):
    (_, rate, clients), draw = load, np.random.default_rng(seed)
    arrivals = np.cumsum(draw.exponential(1 / rate, requests)) if rate else np.zeros(requests)
    prompts, outputs = (draw.integers(mean // 2, 3 * mean // 2, requests, np.int32) for mean in (512, 64))
    schedule = Schedule(arrivals, prompts, outputs, clients)
    return simulate(DEPLOYMENT, FACTORS, schedule, timer=noisy_timer(noise, slowdown)).samples


def simulated_record(folder, name, load, seed, noise, slowdown=1.0):
    return stored_run(folder, name, simulated_samples(load, seed, noise, slowdown), rate=load[1], concurrency=load[2])


def gate(folder, pairs=40):
    """Count the gates that fail. The candidate is a run of its own, in which the regression is planted."""
    noise, changes = np.random.default_rng(1), ("none", "whole", "tail", "stalls")
    four = {"ttft_p99_ms": 0.1, "tpot_ms": 0.05, "tpot_p99_ms": 0.1, "itl_p99_ms": 0.1}
    print(f"failed, of {pairs}".ljust(32) + "".join(f"{name:>16}" for name in (*changes, "none, 4 figures")))
    for load in LOADS[:4]:
        failed, setup = Counter(), {"rate": load[1], "concurrency": load[2]}
        for pair in range(pairs):
            runs = [simulated_samples(load, 2 * pair + other, noise, requests=1000) for other in (0, 0, 1)]
            baseline = stored_run(folder, "baseline", runs[0], **setup)
            for seeds, change in product((1, 2), changes):
                candidate = stored_run(folder, "candidate", changed(runs[seeds], change, noise), **setup)
                failed[seeds, change] += fails(baseline, candidate)
                failed[seeds, "four"] += change == "none" and fails(baseline, candidate, four)
        for seeds, name in ((1, "one seed"), (2, "two seeds")):
            counts = "".join(f"{failed[seeds, change]:>16}" for change in (*changes, "four"))
            print(f"{load[0]}, {name}".ljust(32) + counts, flush=True)


def simulated(folder, pairs=40):
    noise = np.random.default_rng(0)
    for load in LOADS:
        found = {key: [] for key in product((0, 1), (1.0, SLOWER))}
        for pair in range(pairs):
            baseline = simulated_record(folder, "baseline", load, 2 * pair, noise)
            for (other_seed, slowdown), verdicts in found.items():
                candidate = simulated_record(folder, "candidate", load, 2 * pair + other_seed, noise, slowdown)
                verdicts.append(compare([baseline], [candidate]).verdict)
        for other_seed, name in enumerate(("one seed", "two seeds")):
            report(f"{load[0]}, {name}", found[other_seed, 1.0], found[other_seed, SLOWER])


def server(slowdown):
    return serve(port=0, bandwidth_efficiency=0.35 / slowdown, mfu=0.25 / slowdown)


def stored_in(archive):
    return read_selected(Filters(archive=archive))[0]


def run(archive, *arguments):
    subprocess.run([*ROOFCAL, *arguments, "--archive", archive], check=True, capture_output=True)


def served(folder, repeats=5):
    load = ["--rate", "8", "--duration", "10", "--prompt-tokens", "512", "--output-tokens", "32"]
    with server(1.0) as usual, server(SLOWER) as slow:
        for _ in range(repeats - len(stored_in(folder / "slow"))):
            run(folder / "usual", "load", "--url", usual, *load)
            run(folder / "slow", "load", "--url", slow, *load)
    old, new = stored_in(folder / "usual"), stored_in(folder / "slow")
    unchanged = [compare([a], [b]).verdict for side in (old, new) for a, b in combinations(side, 2)]
    report("roofcal serve, 8 req/s", unchanged, [compare([a], [b]).verdict for a, b in product(old, new)])
    print(f"invalid runs: {sum(not stored.record.valid for stored in old + new)} of {len(old + new)}")


def slowed(stored):
    """A real run with a regression planted in it: every sample takes 10% longer."""
    cases = msgspec.json.Decoder(CaseSamples).decode_lines((stored.folder / SAMPLES_FILE).read_bytes())
    longer = [msgspec.structs.replace(case, times_s=[SLOWER * time for time in case.times_s]) for case in cases]
    found = rederive((stored.folder / SETUP_FILE).read_bytes(), msgspec.json.Encoder().encode_lines(longer), 0.2)
    return Stored(msgspec.structs.replace(stored.record, device=found.report), stored.folder)


def cpu(folder, repeats=10):
    for _ in range(repeats - len(stored_in(folder))):
        run(folder, "calibrate", "--quick", "--device", "cpu")
    usual = stored_in(folder)
    print(f"runs that shared the CPU with other work: {sum(had_busy_host(s.record) for s in usual)} of {len(usual)}")
    slow, draw = [slowed(stored) for stored in usual], np.random.default_rng(0)
    for size in (1, 3, 5):
        if 2 * size > len(usual):
            break
        splits = [draw.permutation(len(usual))[: 2 * size].reshape(2, size) for _ in range(100)]
        unchanged, regressed = (
            [compare([usual[i] for i in old], [side[i] for i in new]).verdict for old, new in splits]
            for side in (usual, slow)
        )
        report(f"CPU calibration, {size} per side", unchanged, regressed)


if __name__ == "__main__":
    experiments = {"simulated": simulated, "served": served, "cpu": cpu, "gate": gate}
    if len(sys.argv) < 2 or sys.argv[1] not in experiments:
        sys.exit(__doc__)
    if sys.argv[1] != "gate":
        print(" " * 44 + "".join(f"  {verdict}" for verdict in VERDICTS))
    with tempfile.TemporaryDirectory() as scratch:
        experiments[sys.argv[1]](Path(sys.argv[3] if len(sys.argv) > 3 else scratch), *map(int, sys.argv[2:3]))
