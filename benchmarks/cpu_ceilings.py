"""roofcal's CPU ceilings beside a plain C read loop and NumPy's BLAS, on the same threads.

The three take turns for several rounds, and the ratio is the median of the rounds', so that drift cancels.
usage: python benchmarks/cpu_ceilings.py      (needs gcc with OpenMP)
"""

import statistics
import subprocess
import sys
import tempfile
import timeit
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from roofcal.calibration.device.plan import effort_of, planned_cases
from roofcal.calibration.device.summary import summarise
from roofcal.calibration.device.trials import candidates
from roofcal.calibration.specs.facts import Facts
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.device import plan_device
from roofcal.kernels.processes import DeviceProcess
from roofcal.kernels.protocol import Order

ROUNDS = 5
TARGET = 0.95


def ours(setup, worker):
    """A calibration's ceilings, on every kernel that competes for them."""
    planned = [case for case in planned_cases(setup) if case.suite == "ceiling"]
    cases = [replace(case, backend=kernel) for case in planned for kernel in candidates(setup, case)]
    samples = [worker.run(Order(case, effort_of(setup).case_s)).samples for case in cases]
    report = summarise(setup, samples, 0.2).report
    return report.read_bytes_per_s.value, report.burst_flops_per_s["fp32"].value


def c_read_bytes_per_s(program, setup):
    command = [program, str(setup.rotation_bytes), str(setup.device.threads)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[0])


def numpy_flops_per_s(setup):
    size = effort_of(setup).square
    left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    with threadpool_limits(setup.device.threads):
        return 2 * size**3 / statistics.median(timeit.repeat(lambda: left @ right, number=1, repeat=35)[5:])


def main():
    setup = replace(plan_device(CalibrateOptions(device="cpu"), Facts()).setup, interleaved=False)
    reads, gemms = [], []
    with tempfile.TemporaryDirectory() as folder, closing(DeviceProcess(setup)) as worker:
        program, source = Path(folder, "read_loop"), Path(__file__).with_name("read_loop.c")
        subprocess.run(["gcc", "-O3", "-march=native", "-fopenmp", "-o", program, source], check=True)
        for _ in range(ROUNDS):
            c_read = c_read_bytes_per_s(program, setup)
            read, gemm = ours(setup, worker)
            reads.append((read, c_read))
            gemms.append((gemm, numpy_flops_per_s(setup)))
    print(f"{setup.device.name}, {setup.device.threads} threads, {ROUNDS} rounds")
    missed = False
    for name, unit, peer, pairs in (("read", "GB/s", "C loop", reads), ("GEMM", "GFLOP/s", "NumPy", gemms)):
        own, theirs = np.median(pairs, axis=0) / 1e9
        ratios = [first / second for first, second in pairs]
        ratio = statistics.median(ratios)
        missed |= ratio < TARGET
        print(
            f"{name}: roofcal {own:.1f} {unit}, {peer} {theirs:.1f}; ratio {ratio:.2f} ({min(ratios):.2f} to"
            f" {max(ratios):.2f}), target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}"
        )
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
