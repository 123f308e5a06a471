"""A CPU's cases take turns. The host here is simulated, on a clock that only its work advances."""

import math
import statistics
from collections import Counter
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from roofcal.calibration.device.cases import Matrix, gemm_case, layer_ops_case, parts_of
from roofcal.calibration.device.plan import can_interleave, effort_of, planned_cases
from roofcal.calibration.device.summary import summarise
from roofcal.calibration.specs.models import PRESETS
from roofcal.kernels.after_gemm import PausingClock
from roofcal.kernels.case_runner import CaseRunner
from roofcal.kernels.cpu_linear import CPU_KERNELS
from roofcal.kernels.device_run import DeviceRun
from roofcal.kernels.protocol import Order, Response
from roofcal.kernels.rounds import Rounds
from roofcal.kernels.turns import Interleaver
from roofcal.kernels.workspace import Workspace
from roofcal.results.schema.device import CaseSamples
from tests.kernels.setups import CPU, TINY, h100_setup, tiny_setup

SETUP = tiny_setup(model=PRESETS["smollm2-135m"], layers_run=30, rotation_bytes=2**28, quick=True, interleaved=True)
QKV, DOWN = Matrix("qkv", 320, 192), Matrix("down", 192, 320)


def true_time_s(case):
    """20 µs a kernel, 30 GB/s and 300 GFLOP/s. Only one GEMM kernel reaches that at batch 1, and another above it."""
    if case.suite == "pass":
        chosen = dict(case.kernels)
        return sum(n * true_time_s(replace(k, backend=chosen.get(k.name, ""))) for k, n in parts_of(SETUP, case))
    best = case.op != "gemm" or case.backend == ("transposed" if case.batch == 1 else "onednn")
    return (20e-6 + math.hypot(case.traffic_bytes / 30e9, case.flops / 300e9)) * (1 if best else 2)


def run(setup=SETUP, slowdown=lambda now_s: 1.0, fault=lambda order, now_s: None, samples=None, building_s=0.0):
    """The orders, the samples and the seconds taken."""
    orders, samples, now_s = [], [] if samples is None else samples, [0.0]

    def send(order):
        orders.append(order)
        if kind := fault(order, now_s[0]):
            return Response(CaseSamples(case=order.case, skipped=kind), None if kind == "refused" else kind)
        time_s = true_time_s(order.case) * slowdown(now_s[0])
        now_s[0] += max(time_s, order.seconds or building_s)
        return Response(CaseSamples(case=order.case, times_s=[time_s], calls_per_sample=1))

    DeviceRun(setup, send, lambda: now_s[0]).run(samples.append, lambda stage: None)
    return orders, samples, now_s[0]


def measured(samples):
    return [sample for sample in samples if sample.case.suite not in ("backend", "drift")]


def test_a_host_that_slows_down_shows_as_a_gap_only_without_interleaving():
    def gaps(setup):
        _, samples, _ = run(setup, slowdown=lambda now_s: 1 + now_s / 10)
        return [abs(1 - gap.predicted / gap.measured) for gap in summarise(setup, samples, 0.2).gaps]

    interleaved = gaps(SETUP)
    assert len(interleaved) == 5
    assert max(interleaved) < 0.05
    assert statistics.median(gaps(replace(SETUP, interleaved=False))) > 0.2


def test_every_case_is_stored_once_with_as_many_turns_and_the_budget_is_used():
    orders, samples, spent_s = run()
    assert [replace(s.case, backend="", kernels=()) for s in measured(samples)] == [
        replace(case, backend="") for case in planned_cases(SETUP)
    ]
    (count,) = set(Counter(order.case for order in orders if order.case.suite not in ("backend", "drift")).values())
    assert count >= 10
    assert spent_s == pytest.approx(effort_of(SETUP).budget_s, abs=1.5)
    assert samples[-1].case.suite == "drift"


def test_the_fastest_kernel_of_each_size_runs_alone_and_in_the_pass_and_hopeless_ones_leave_early():
    _, samples, _ = run()
    streams = [sample.case for sample in samples if sample.case.suite == "decode_gemm"]
    assert {(case.batch == 1, case.backend) for case in streams} == {(True, "transposed"), (False, "onednn")}
    steps = {s.case.batch: dict(s.case.kernels) for s in samples if s.case.op == "decode_pass"}
    assert (steps[1]["down"], steps[16]["down"]) == ("transposed", "onednn")
    assert {len(s.times_s) for s in samples if (s.case.suite, s.case.backend) == ("backend", "torch")} == {2}


def test_the_fit_never_sees_a_pass():
    _, samples, _ = run()
    slowed = [replace(s, times_s=[3 * t for t in s.times_s]) if s.case.suite == "pass" else s for s in samples]
    before, after = (summarise(SETUP, them, 0.2) for them in (samples, slowed))
    assert before.report.fits == after.report.fits
    assert [gap.predicted for gap in before.gaps] == [gap.predicted for gap in after.gaps]
    assert all(gap.flagged and gap.conclusive for gap in after.gaps)


def test_without_onednn_every_case_still_runs():
    _, samples, _ = run(fault=lambda order, now_s: "refused" if order.case.backend == "onednn" else None)
    assert all(sample.times_s for sample in measured(samples))
    assert sum(sample.case.backend == "onednn" for sample in samples) == 2


def test_a_crash_in_a_later_round_costs_one_case():
    def fault(order, now_s):
        return "crash" if now_s > 15 and (order.case.op, order.case.batch) == ("token_ops", 4) else None

    _, samples, _ = run(fault=fault)
    assert [(s.case.op, s.case.batch, s.skipped) for s in samples if not s.times_s] == [("token_ops", 4, "crash")]


def test_endless_crashes_end_the_run():
    orders, samples, _ = run(fault=lambda order, now_s: "crash")
    assert len(orders) == 4
    assert not any(sample.times_s for sample in samples)


def test_ctrl_c_keeps_the_rounds_so_far():
    def fault(order, now_s):
        if now_s > 12:
            raise KeyboardInterrupt

    samples = []
    with pytest.raises(KeyboardInterrupt):
        run(fault=fault, samples=samples)
    assert len(summarise(SETUP, samples, 0.2).gaps) == 5


def test_a_slow_host_gets_fewer_rounds_and_no_fewer_than_three():
    _, samples, _ = run(slowdown=lambda now_s: 40)
    assert {len(sample.times_s) for sample in measured(samples) if sample.times_s} == {3}


def test_a_host_that_is_slow_to_build_cuts_its_trials_short_and_keeps_every_case():
    _, samples, _ = run(building_s=0.5)
    assert all(sample.times_s for sample in measured(samples))
    assert sum(sample.case.suite == "backend" for sample in samples) == 20  # five sizes, by 35% of the 25 s


def test_one_flush_serves_every_matrix_of_a_size():
    orders, _, _ = run()
    names = [order.case.name for order in orders if order.seconds and order.case.suite == "decode_gemm"]
    assert names[:10] == ["qkv", "out", "gate_up", "down", "head"] * 2


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        pytest.param(SETUP, True, id="8-GiB"),
        pytest.param(replace(SETUP, device=replace(CPU, free_bytes=2**31)), False, id="2-GiB"),
        pytest.param(h100_setup(), False, id="GPU"),
    ],
)
def test_only_a_cpu_with_memory_for_every_case_interleaves(setup, expected):
    assert can_interleave(setup) is expected


def test_a_turn_reads_no_weights_twice_and_flushes_before_it_meets_any_again():
    log = []
    turns = Interleaver(partial(log.append, "flush"), clock=lambda: float(len(log)))
    small, large, other = (gemm_case("decode_gemm", m, rows, "fp32") for m, rows in ((QKV, 1), (QKV, 4), (DOWN, 1)))
    for case in (small, large, other):
        turns.add(case, [partial(log.append, f"{case.name}{copy}") for copy in range(3)])
    log.clear()
    assert [turns.take(case, 100.0) for case in (small, other, large)] == [(1.0, 2)] * 3
    assert " ".join(log) == "flush qkv0 qkv1 qkv2 down0 down1 down2 flush qkv0 qkv1 qkv2"


@pytest.mark.parametrize(("seconds", "expected"), [(14.0, (2.0, 2)), (10.0, (10.0, 1))])
def test_the_first_call_of_a_turn_counts_only_where_it_is_the_only_one(seconds, expected):
    costs, spent = iter([1.0, 10.0, 2.0, 2.0, 2.0]), []
    turns, case = Interleaver(list, clock=lambda: sum(spent)), layer_ops_case(TINY, 1, "fp32")
    turns.add(case, [lambda: spent.append(next(costs))])
    assert turns.take(case, seconds) == expected


def test_a_worker_builds_each_case_once_and_then_gives_one_sample_an_order(monkeypatch):
    runner, built = CaseRunner(tiny_setup(interleaved=True)), Counter()
    build = runner.space.build
    monkeypatch.setattr(runner.space, "build", lambda case: built.update([case]) or build(case))
    cases = [replace(gemm_case("decode_gemm", matrix, 2, "fp32"), backend="transposed") for matrix in (QKV, DOWN)]
    replies = [runner.run(Order(case, 0.001)).samples for case in cases * 3]
    assert [reply.values_ok for reply in replies] == [True, True, None, None, None, None]
    assert {len(reply.times_s) for reply in replies} == set(built.values()) == {1}


@pytest.mark.parametrize("onednn", [True, False])
def test_small_operations_each_follow_a_gemm_that_is_not_timed(monkeypatch, onednn):
    log = []

    def gemm(x, weight):
        log.append(len(weight))
        return x @ weight.T

    def missing(weight):
        raise RuntimeError("no oneDNN")

    monkeypatch.setitem(CPU_KERNELS, "onednn", (lambda weight: partial(gemm, weight=weight)) if onednn else missing)
    monkeypatch.setattr("torch.nn.functional.linear", gemm)
    space = Workspace(tiny_setup(interleaved=True), torch.device("cpu"))
    space.clock = PausingClock(lambda: float(len(log)))
    (call,) = space.build(layer_ops_case(TINY, 4, "fp32")).calls
    call()
    call()
    assert log[-4:] == [192, 320, 192, 640]  # the widths of down, qkv, out and gate_up
    assert space.clock() == 0


@pytest.mark.parametrize(("waits", "expected"), [((0.0, 0.9, 0.0), 0.0), ((0.5, 0.9, 0.0), 0.5)])
def test_a_case_counts_as_disturbed_when_its_median_turn_was(waits, expected):
    rounds, case = Rounds(), layer_ops_case(TINY, 1, "fp32")
    rounds.add(CaseSamples(case=case, times_s=[9.0], values_ok=True))
    for wait in waits:
        rounds.take_round(
            lambda case, wait=wait: CaseSamples(case=case, times_s=[1.0], calls_per_sample=1, waited_share=wait)
        )
    (joined,) = rounds.samples()
    assert (joined.times_s, joined.values_ok, joined.waited_share) == ([1.0] * 3, True, expected)


def test_short_turns_are_pooled_so_that_their_median_has_the_stalls_that_a_pass_meets():
    # Four calls of 1 ms a turn. In every fifth round a stall of 4 ms ends the turn after one call.
    rounds, case = Rounds(), layer_ops_case(TINY, 1, "fp32")
    rounds.add(CaseSamples(case=case, times_s=[1.0]))
    for time_s, calls in ([(0.001, 4)] * 4 + [(0.005, 1)]) * 6:
        rounds.take_round(lambda case, t=time_s, n=calls: CaseSamples(case=case, times_s=[t], calls_per_sample=n))
    (joined,) = rounds.samples()
    assert joined.times_s == pytest.approx([0.021 / 17] * 6)
    assert joined.calls_per_sample == 17
