"""The GPU tests, then two calibrations, against the targets for an H100 or H200. Run it with `make gpu-check`.

usage: gpu_check.py [ARCHIVE]
"""

import subprocess
import sys
import time
from pathlib import Path

import msgspec

from roofcal.calibration.specs.gpus import GPUS
from roofcal.harness import terminal
from roofcal.harness.views.calibrate import show_calibration
from roofcal.results.store.archive import open_record

ROOT = Path(__file__).resolve().parent.parent
MBU_TARGETS = {"h100-sxm": 0.65, "h200-sxm": 0.58}
BUDGET_S = 480


def calibrate(archive):
    command = [sys.executable, "-P", "-m", "roofcal.harness", "calibrate", "--device", "cuda:0", "--json"]
    done = subprocess.run([*command, "--archive", archive], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return open_record(msgspec.json.decode(done.stdout)["record"], Path(archive)).record


def largest_difference(first, second):
    """Between the two runs' ceilings, factors and whole passes."""

    def figures(record):
        report, factors = record.device, record.factors.kernel
        rates = [report.read_bytes_per_s, report.sustained_flops_per_s]
        estimates = [*rates, factors and factors.bandwidth_efficiency, factors and factors.mfu]
        named = dict(enumerate(estimates)) | {summary.case: summary.measured_s for summary in report.passes}
        return {name: estimate.value for name, estimate in named.items() if estimate}

    ones, others = figures(first), figures(second)
    return max((abs(ones[name] / others[name] - 1) for name in ones.keys() & others.keys()), default=None)


def target_rows(first, second):
    """(name, value, bound, whether that is a floor, format). A bound is None where the card has no such target."""
    report, factors = first.device, first.factors.kernel
    hopper = report.gpu in MBU_TARGETS
    pin_rate = first.conditions["device.pin_rate_bytes_per_s"].value
    pin_rate = pin_rate or (report.gpu in GPUS and GPUS[report.gpu].bandwidth_bytes_per_s)
    read, burst = report.read_bytes_per_s, report.burst_flops_per_s.get("bf16")
    worst_gap = max((abs(gap.gap) for gap in first.gaps), default=None)
    return [
        ("read ceiling, of the pin rate", read and pin_rate and read.value / pin_rate, hopper and 0.9, True, ".1%"),
        ("burst bf16, TFLOP/s", burst and burst.value / 1e12, hopper and 750, True, ".0f"),
        ("whole-step MBU at batch 1", factors and factors.plain_mbu, MBU_TARGETS.get(report.gpu), True, ".1%"),
        ("worst whole-pass gap", worst_gap, hopper and 0.1, False, ".1%"),
        ("difference between two runs", largest_difference(first, second), hopper and 0.02, False, ".1%"),
    ]


def judged(name, value, bound, is_floor, form):
    shown = "-" if value is None else format(value, form)
    if not bound:
        return [name, shown, "-", "no target for this card"]
    met = value is not None and (value >= bound if is_floor else value <= bound)
    return [name, shown, f"at {'least' if is_floor else 'most'} {bound:{form}}", "met" if met else "MISSED"]


def main():
    start, archive = time.monotonic(), sys.argv[1] if sys.argv[1:] else "records"
    first = calibrate(archive)  # first, as it says in one line if there is no idle card
    pytest = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", "tests/kernels"]
    tests = subprocess.run(pytest, cwd=ROOT, check=False)
    second = calibrate(archive)
    show_calibration(first)
    rows = [judged(*row) for row in target_rows(first, second)]
    if not first.valid:  # its figures meet nothing
        rows = [[*row[:-1], "run invalid"] for row in rows]
    rows.append(judged("seconds in all", time.monotonic() - start, BUDGET_S, False, ".0f"))
    for name, good in (
        ("GPU tests pass", tests.returncode == 0),
        ("both runs are valid", first.valid and second.valid),
    ):
        rows.append([name, "yes" if good else "no", "yes", "met" if good else "MISSED"])
    terminal.heading(f"{'SIMULATED ' * first.simulated}{first.device.name}: records {first.id} and {second.id}")
    terminal.table(["target", "value", "wanted", ""], rows, "lrll")
    sys.exit(int(any(row[-1] == "MISSED" for row in rows)))


if __name__ == "__main__":
    main()
