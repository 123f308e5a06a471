"""Calibrating what hides behind one URL, in simulated time."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.server.probe_times import _read_stalls
from roofcal.harness.measure.server import _Validator
from roofcal.results.schema.requests import Schedule
from tests.harness.simulated_bench import TRUTH, SimulatedBench, calibrate, deployment, simulator


@pytest.fixture(autouse=True)
def probes_only(monkeypatch):
    monkeypatch.setattr("roofcal.calibration.server.fit.DRAWS", 3)
    for step in ("prepare", "run_cases"):
        monkeypatch.setattr(_Validator, step, lambda *_: None)


def codes(record):
    return {warning.code for warning in record.warnings} & {"replicas_unknown", "uneven_routing"}


@pytest.mark.parametrize(("engine", "replicas"), [("vllm", 2), ("sglang", 1), ("sglang", 3)])
def test_replicas_that_nothing_tells_are_counted_and_the_factors_come_back(engine, replicas):
    bench = SimulatedBench(simulator(engine=engine, replicas=replicas))
    record = calibrate(bench, deployment(engine=engine), replicas_known=False)
    assert (record.conditions["replicas"].value, codes(record)) == (replicas, set())
    for name in ("mfu", "bandwidth_efficiency"):
        assert getattr(record.factors.engine, name).value == pytest.approx(getattr(TRUTH, name), rel=0.03)
    assert max(abs(probe.fitted_s / probe.time_s.value - 1) for probe in record.server.probes) < 0.05


@pytest.mark.parametrize(("true", "believed"), [(1, 2), (2, 1)])
def test_a_wrong_count_or_a_router_that_sticks_to_one_worker_makes_the_record_invalid(true, believed):
    record = calibrate(SimulatedBench(simulator(replicas=true)), deployment(replicas=believed))
    assert [w.code for w in record.warnings if w.invalidates and w.code != "factor_above_one"] == ["uneven_routing"]


def test_where_prompts_stall_no_stream_the_count_is_unknown_and_mfu_is_not_taken_from_them():
    class SeparatePrefill(SimulatedBench):
        def probe(self, name, schedule):
            joining = (schedule.output_tokens == 1) & (schedule.arrival_s > 0)
            samples = super().probe(name, replace(schedule, prompt_tokens=np.where(joining, 1, schedule.prompt_tokens)))
            samples.requests["prompt_tokens"] = schedule.prompt_tokens
            return samples

    record = calibrate(SeparatePrefill(simulator()), replicas_known=False)
    assert codes(record) == {"replicas_unknown"}
    assert record.factors.engine.mfu.value == pytest.approx(TRUTH.mfu, rel=0.1)


@pytest.mark.parametrize(
    ("stalled", "replicas"),
    [
        pytest.param(["11111111"] * 4 + ["11110111"], 1, id="one-with-a-stray-stream"),
        pytest.param(["11111000", "00000111", "11111000", "11111111"], 2, id="uneven-with-a-pause"),
        pytest.param(["11000000", "00110000", "00001100", "00000000"], 4, id="one-got-no-prompt"),
    ],
)
def test_replicas_are_the_groups_of_streams_that_stall_together(stalled, replicas):
    stalls_s, count = _read_stalls(np.array([[0.1 * int(mark) for mark in row] for row in stalled]), 0.01)
    assert (set(stalls_s), count) == ({0.1}, replicas)


@pytest.mark.parametrize("late", [False, True])
def test_tokens_that_leave_a_step_late_are_told_from_requests_that_enter_a_step_late(late):
    factors = msgspec.structs.replace(TRUTH, wait_steps=1.0)
    record = calibrate(SimulatedBench(replace(simulator(factors, engine="sglang"), late_tokens=late)))
    assert ("server.late_tokens" in record.conditions) == late


def test_a_stall_of_about_two_steps_is_not_used_to_judge_late_tokens():
    slow = msgspec.structs.replace(TRUTH, bandwidth_efficiency=0.15, kv_efficiency=0.15, mfu=0.14)
    record = calibrate(SimulatedBench(replace(simulator(slow, engine="sglang"), late_tokens=True)))
    short, long = [probe for probe in record.server.probes if probe.kind == "mixed"]
    assert (short.replicas_seen, short.first_token_lag_s) == (1, None)
    assert long.first_token_lag_s > 0


def test_late_tokens_wait_for_the_next_step_unless_there_is_none():
    schedule = Schedule(np.array([0.0, 0.5, 9.0]), np.full(3, 100, np.int32), np.full(3, 1, np.int32))
    factors = msgspec.structs.replace(TRUTH, request_overhead_s=0.0)
    done = simulate(deployment(engine="sglang"), factors, schedule, timer=lambda *_: 1.0, late_tokens=True)
    assert done.samples.requests["first_s"].tolist() == [2, 2, 10]  # the steps end at 1, 2 and 10 s
