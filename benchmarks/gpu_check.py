"""Run the GPU tests and three calibrations, and compare them with the targets for an H100 or H200.

Any warning, skipped case or skipped test that the GPU's model does not explain fails the check.
usage: gpu_check.py FOLDER for the records and test results     (run it with `make gpu-check`)
"""

import re
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import msgspec

from roofcal.calibration.device.notices import largest_decode_attention
from roofcal.calibration.specs.gpus import GPUS
from roofcal.harness import terminal
from roofcal.harness.views.device import show_device
from roofcal.results.store.archive import open_record

ROOT = Path(__file__).resolve().parent.parent
MBU_TARGETS = {"h100-sxm": 0.65, "h200-sxm": 0.58}
BUDGET_S = 480
# Expected only of a GPU without targets. The B200's published times, too, leave some factors loose.
OTHER_GPU_WARNINGS = {"unknown_card", "factor_uncertain"}
SMALL_GPU_WARNINGS = {"partial_model", "cases_skipped"}
USUAL_TEST_SKIP = r"has no (bf16|fp8|nvfp4)"


def unexpected(record):
    """List what went wrong in a run, beyond what is usual for its GPU.

    Every skip raises a warning, but for a precision that the GPU lacks and a trial that torch declines or crashes in.
    """
    codes = dict.fromkeys(warning.code for warning in record.warnings)
    usual = set()
    if record.device.gpu not in MBU_TARGETS:
        usual = OTHER_GPU_WARNINGS | (SMALL_GPU_WARNINGS if "partial_model" in codes else set())
    crashed = any(skip.reason.startswith(("its process", "no answer")) for skip in record.device.skips)
    return [code for code in codes if code not in usual] + ["a kernel crashed"] * crashed


def show_run(record):
    show_device(record)
    terminal.show_warnings(record.warnings)
    by_reason = defaultdict(list)
    for skip in record.device.skips:
        by_reason[skip.reason].append(skip.case)
    for reason, cases in by_reason.items():
        terminal.say(f"skipped ({reason}): {'; '.join(cases)}")


def calibrate(name, folder, *flags):
    """Run one calibration and print it. Returns its record, or None where it failed, and a row for the table."""
    terminal.heading(name)
    command = [sys.executable, "-P", "-m", "roofcal.harness", "calibrate", "--device", "cuda:0", "--json", *flags]
    done = subprocess.run([*command, "--archive", folder / "records"], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        return None, clean(name, [f"exit status {done.returncode}"])
    record = open_record(msgspec.json.decode(done.stdout)["record"], folder / "records").record
    show_run(record)
    return record, clean(name, unexpected(record))


def junit_problems(path, has_targets):
    """List the failures and unexplained skips in pytest's report. A run in which nothing passed is a problem too."""
    tests = list(ElementTree.parse(path).iter("testcase")) if path.exists() else []
    usual = USUAL_TEST_SKIP if has_targets else rf"{USUAL_TEST_SKIP}|needs \d+ GB"
    failed = sum(test.find("failure") is not None or test.find("error") is not None for test in tests)
    skips = [skip.get("message", "") for test in tests for skip in test.iter("skipped")]
    odd = sum(not re.search(usual, reason) for reason in skips)
    found = {f"{failed} failed": failed, f"{odd} skipped": odd, "none passed": len(tests) == failed + len(skips)}
    return [text for text, happened in found.items() if happened]


def run_tests(folder, has_targets):
    terminal.heading("GPU tests")
    report = folder / "tests.xml"
    flags = ["-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", f"--junitxml={report}"]
    status = subprocess.run([sys.executable, "-P", "-m", "pytest", *flags, "tests/kernels"], cwd=ROOT).returncode
    return clean("GPU tests", junit_problems(report, has_targets) or ([f"exit status {status}"] if status else []))


def clean(name, problems):
    return [name, ", ".join(problems) or "clean", "clean", "MISSED" if problems else "met"]


def largest_difference(first, second):
    """The largest relative difference between two runs' ceilings, factors and whole passes."""

    def figures(record):
        report, factors = record.device, record.factors.kernel
        rates = [report.read_bytes_per_s, report.sustained_flops_per_s]
        estimates = [*rates, factors and factors.bandwidth_efficiency, factors and factors.mfu]
        named = dict(enumerate(estimates)) | {summary.case: summary.measured_s for summary in report.passes}
        return {name: estimate.value for name, estimate in named.items() if estimate}

    ones, others = figures(first), figures(second)
    return max((abs(ones[name] / others[name] - 1) for name in ones.keys() & others.keys()), default=None)


def target_rows(first, second):
    """List (name, value, bound, whether that is a floor, format). A bound is None if the GPU has no such target."""
    report, factors = first.device, first.factors.kernel
    hopper = report.gpu in MBU_TARGETS
    pin_rate = first.conditions["device.pin_rate_bytes_per_s"].value
    pin_rate = pin_rate or (report.gpu in GPUS and GPUS[report.gpu].bandwidth_bytes_per_s)
    read, burst = report.read_bytes_per_s, report.burst_flops_per_s.get("bf16")
    worst_gap = max((abs(gap.gap) for gap in first.gaps), default=None)
    attention = largest_decode_attention(report)
    kv_share = attention and read and attention.bytes_per_s / read.value
    difference = second and largest_difference(first, second)
    return [
        ("read ceiling, of the pin rate", read and pin_rate and read.value / pin_rate, hopper and 0.9, True, ".1%"),
        ("burst bf16, TFLOP/s", burst and burst.value / 1e12, hopper and 750, True, ".0f"),
        ("decode attention, of the read ceiling", kv_share, hopper and 0.85, True, ".1%"),
        ("whole-step MBU at batch 1", factors and factors.plain_mbu, MBU_TARGETS.get(report.gpu), True, ".1%"),
        ("worst whole-pass gap", worst_gap, hopper and 0.1, False, ".1%"),
        ("difference between two runs", difference, hopper and 0.02, False, ".1%"),
    ]


def judged(name, value, bound, is_floor, form):
    shown = "-" if value is None else format(value, form)
    if not bound:
        return [name, shown, "-", "no target for this GPU"]
    met = value is not None and (value >= bound if is_floor else value <= bound)
    return [name, shown, f"at {'least' if is_floor else 'most'} {bound:{form}}", "met" if met else "MISSED"]


def main():
    start, folder = time.monotonic(), Path(sys.argv[1]).resolve()
    first, first_row = calibrate("default run", folder)  # before the tests, as it says in one line if the GPU is busy
    if first is None:
        sys.exit(2)
    steps = [first_row, run_tests(folder, first.device.gpu in MBU_TARGETS)]
    if not any(skip.reason.startswith("fp8 needs compute capability") for skip in first.device.skips):
        steps.append(calibrate("quick fp8 run", folder, "--quick", "--dtype", "fp8")[1])
    second, second_row = calibrate("default run again", folder)
    rows = [judged(*row) for row in target_rows(first, second)]
    if not first.valid:  # its figures meet nothing
        rows = [[*row[:-1], "run invalid"] for row in rows]
    rows += [judged("seconds in all", time.monotonic() - start, BUDGET_S, False, ".0f"), *steps, second_row]
    terminal.heading(f"{'SIMULATED ' * first.simulated}{first.device.name}")
    terminal.table(["target", "value", "wanted", ""], rows, "llll")
    sys.exit(int(any(row[-1] == "MISSED" for row in rows)))


if __name__ == "__main__":
    main()
