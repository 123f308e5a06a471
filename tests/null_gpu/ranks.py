"""Run the several-card job with the one card twice, and print its samples and its failure."""

import msgspec
from msgspec.structs import replace

from roofcal.calibration.device.plan import rank_cases
from roofcal.calibration.specs.facts import Facts
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.device import plan_device
from roofcal.kernels.processes import run_ranks
from roofcal.kernels.protocol import Order

setup, samples = replace(plan_device(CalibrateOptions(quick=True), Facts()).setup, cards=(0, 0)), []
failure = run_ranks(setup, [Order(case, 0.1) for case in rank_cases(setup)], samples.append)
print(msgspec.json.encode({"samples": samples, "failure": failure}).decode())
