"""A server in simulated time, so that the whole calibration can be tested with a controlled clock."""

from dataclasses import replace

import msgspec
import numpy as np

from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.causes import Surroundings
from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.server.probe_plan import QUICK
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import find_gpu
from roofcal.calibration.specs.models import find_preset
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.measure.server import ServerPlan, calibrate_server
from roofcal.harness.measure.validation import plan_traffic
from roofcal.harness.terminal import silent
from roofcal.results.metrics.summary import summarize
from roofcal.results.schema.record import Record

TRUTH = Factors(
    bandwidth_efficiency=0.62,
    kv_efficiency=0.62,
    mfu=0.43,
    layer_overhead_s=50e-6,
    sequence_overhead_s=8e-6,
    request_overhead_s=0.012,
)


def deployment(**settings):
    base = {"model": find_preset("llama-3.1-8b"), "gpu": find_gpu("h100"), "dtype": "bf16", "kv_dtype": "bf16"}
    return Deployment(**base | {"engine": "vllm", "max_batch": 64, "kv_tokens": 400_000} | settings)


def simulator(factors=TRUTH, **settings):
    return Simulator(deployment(**settings), factors)


class SimulatedBench:
    """`in_runs` changes the simulator for a validation run, and `after_runs` for the repeated probe."""

    def __init__(self, truth, in_runs=None, after_runs=None, noise=0.0, seed=0, edit=None, around=None):
        self.truth, self.in_runs, self.after_runs, self.edit = truth, in_runs, after_runs, edit
        self.noise, self.rng, self.around = noise, np.random.default_rng(seed), around or Surroundings()
        self.runs, self.elapsed_s = [], 0.0

    def _simulate(self, truth, schedule):
        simulation = replace(truth, slowdown=truth.slowdown * np.exp(self.rng.normal(0, self.noise))).run(schedule)
        self.elapsed_s += simulation.samples.requests["last_s"].max()
        return simulation

    def probe(self, name, schedule):
        truth = self.after_runs(self.truth) if self.runs and self.after_runs else self.truth
        return self._simulate(truth, schedule).samples

    def run(self, case, deadline_s):
        simulation = self._simulate(
            self.in_runs(self.truth, case.schedule) if self.in_runs else self.truth, case.schedule
        )
        run = summarize(simulation.samples, rate=case.rate, concurrency=case.schedule.concurrency)
        if self.edit:
            self.edit(run, simulation, case)
        self.runs.append(run)
        return run, simulation.samples, self.around

    def checkpoint(self):
        pass


def calibrate(
    bench,
    believed=None,
    budget=QUICK,
    declared=None,
    context_tokens=131_072,
    speculative=False,
    replicas_known=True,
    stated=None,
    **flags,
):
    plan = ServerPlan(
        deployment=believed or bench.truth.deployment,
        declared_limits=declared or {},
        context_tokens=context_tokens,
        speculative=speculative,
        replicas_known=replicas_known,
        budget=budget,
        stated=stated,
        traffic=plan_traffic(LoadOptions.parse(**flags)).within(context_tokens),
    )
    record = Record(id="test", kind="calibrate", created="", simulated=True)
    calibrate_server(plan, bench, record, silent)
    return msgspec.json.decode(msgspec.json.encode(record), type=Record)  # which no NaN survives
