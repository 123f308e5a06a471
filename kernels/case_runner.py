"""Measure one case after another on one device."""

import gc
import math
import time
import warnings
from contextlib import nullcontext
from itertools import pairwise
from typing import Literal

import torch

from roofcal.calibration.device.cases import layer_ops_case, moe_ops_case
from roofcal.calibration.device.operations import operation
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.calibration.device.trials import WRONG_VALUES
from roofcal.kernels import stop_rule, timing, work
from roofcal.kernels.nvml import Watcher, error_counts
from roofcal.kernels.protocol import Order, Response, first_line
from roofcal.kernels.small_ops import PlainOps
from roofcal.kernels.turns import Interleaver
from roofcal.kernels.workspace import Work, Workspace
from roofcal.results.schema.device import Case, CaseSamples

_WARM_SHARE = {"steady": 0.1, "burst": 0.0, "sustained": 0.5}  # of a case's seconds
_OPENMP_SPIN_S = 0.03  # torch's idle threads spin for less than this, on the cores that NumPy's need


class CaseRunner:
    def __init__(self, setup: DeviceSetup) -> None:
        self.setup, self.cuda = setup, setup.device.kind == "cuda"
        self.device = torch.device("cuda", setup.device.index) if self.cuda else torch.device("cpu")
        self.watcher = Watcher(setup.device.uuid) if self.cuda else None
        self._ops: tuple[PlainOps, str | None] | None = None
        torch.set_grad_enabled(False)
        torch.manual_seed(setup.seed)
        if self.cuda:
            torch.cuda.set_device(self.device)
            torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on, which beats the fp32 peak
            # A capture needs a stream other than the default, and must be warmed up on it. So everything runs on one.
            torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        else:
            torch.set_num_threads(setup.device.threads)
        self.space = Workspace(setup, self.device)
        self._turns = Interleaver(self._flush_cache, self.space.clock)

    def run(self, order: Order) -> Response:
        """Measure one case. Any error becomes the reason why it was skipped."""
        fault: Literal["capture", "crash"] | None = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return Response(self._take_turn(order) if self.setup.interleaved else self._measure(order))
            except timing.CaptureError as error:
                reason, fault = first_line(error), "capture"
            except (torch.OutOfMemoryError, MemoryError):
                reason = "out of memory"
            except Exception as error:  # torch, Triton and its compiler each raise their own kinds
                reason = _why_no_backend(caught, order.case.backend) or first_line(error)
        if fault is None and not self._recover():
            fault = "crash"
        return Response(CaseSamples(case=order.case, skipped=reason), fault)

    def _recover(self) -> bool:
        try:
            self.space.clear()
            gc.collect()  # a traceback's frames hold the case's tensors and its graph
            if self.cuda:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True

    def small_ops(self, fused: bool = True) -> tuple[PlainOps, str | None]:
        """The fused operations if they compile and give the right values here. Otherwise the plain ones, and why."""
        if not (self.cuda and fused):
            return PlainOps(self.device), "small operations are unfused: Triton's crashed" if self.cuda else None
        if self._ops is None:
            try:
                self._ops = self._fused_ops(), None
            except Exception as error:  # no Triton, no C compiler, or a GPU that it does not know
                self._ops = PlainOps(self.device), f"small operations are unfused: {first_line(error)}"
        return self._ops

    def _fused_ops(self) -> PlainOps:
        from roofcal.kernels.fused_ops import FusedOps

        ops, make = FusedOps(self.device), moe_ops_case if self.setup.model.experts else layer_ops_case
        case = make(self.setup.shard, 130, self.setup.dtype)
        error, right = self._check(Workspace(self.setup, self.device, ops).build(case))
        if right is False:
            raise ValueError(f"Triton's values are wrong (relative error {error})")
        return ops

    def _check(self, built: Work) -> tuple[float | None, bool | None]:
        error = built.error()
        if self.setup.device.simulated:  # a stand-in driver computes nothing
            return None, None
        return error if math.isfinite(error) else None, error <= built.tolerance

    def build(self, case: Case, fused: bool = True) -> tuple[Work, str | None]:
        """The work, and the reason for any fallback in it."""
        fallback = None
        if case.suite == "pass" or operation(case).part == "small_ops":
            self.space.ops, fallback = self.small_ops(fused)
        return self.space.build(case), fallback

    def _measure(self, order: Order) -> CaseSamples:
        case = order.case
        built, fallback = self.build(case, order.fused)
        if self.cuda:
            unit, calls = timing.cuda_unit(built.calls, graph=order.graph)
            sample = timing.steady_sampler(unit)
        else:
            sample, calls = timing.wall_sampler(built.calls), 1
        if order.heat_s and self.watcher:
            stop_rule.heat(sample, order.heat_s, self.watcher.sm_clock_hz)
        unit_s = stop_rule.warm_up(sample, _WARM_SHARE[case.pace] * order.seconds)
        repeats, count = stop_rule.sample_sizes(unit_s, order.seconds, burst=case.pace == "burst")
        if case.pace == "burst":
            sample = timing.burst_sampler(unit, unit_s)
        before_s = {} if self.cuda else timing.core_waits_s()
        with self.watcher.watching() if self.watcher else nullcontext():
            times_s = sample(repeats, count)
        waited_share = _waited_share(before_s, sum(times_s))
        value_error, values_ok = self._check(built)  # after timing, so that a fault that takes heat or a replay shows
        if values_ok is False and case.suite == "backend":  # no figure rests on a trial, so it need not void the run
            return CaseSamples(case=case, skipped=WRONG_VALUES, value_error=value_error)
        device, counted = self.setup.device, self.cuda and case.suite in ("ceiling", "drift", "cards")
        return CaseSamples(
            case=case,
            times_s=[max(time_s, 1e-9) / (repeats * calls) for time_s in times_s],
            timing="wall" if not self.cuda else "graph" if order.graph else "eager",
            calls_per_sample=repeats * calls,
            fallback=fallback,
            value_error=value_error,
            values_ok=values_ok,
            waited_share=waited_share,
            telemetry=self.watcher.telemetry() if self.watcher else None,
            error_counts={device.index: error_counts(device.uuid)} if counted else {},
        )

    def _flush_cache(self) -> None:
        work.floats_to_read(self.space, self.setup.rotation_bytes).sum()

    def _take_turn(self, order: Order) -> CaseSamples:
        """One sample of an interleaved case. Its first order builds it, checks its values and times a single call."""
        case = order.case
        if case in self._turns:
            if case.backend == "numpy":
                time.sleep(_OPENMP_SPIN_S)
            before_s, start_s = timing.core_waits_s(), time.perf_counter()
            time_s, calls = self._turns.take(case, order.seconds)
            waited_share = _waited_share(before_s, time.perf_counter() - start_s)
            return CaseSamples(case=case, times_s=[time_s], calls_per_sample=calls, waited_share=waited_share)
        built, _ = self.build(case)
        value_error, values_ok = self._check(built)
        if values_ok is False and case.suite == "backend":
            return CaseSamples(case=case, skipped=WRONG_VALUES, value_error=value_error)
        time_s = self._turns.add(case, built.calls)
        return CaseSamples(
            case=case, times_s=[time_s], timing="wall", calls_per_sample=1, value_error=value_error, values_ok=values_ok
        )


def _waited_share(before_s: dict[str, float], spent_s: float) -> float | None:
    """The longest that any thread has waited for a core since `before_s` was read, as a share of the time spent."""
    waits_s = [wait_s - before_s[thread] for thread, wait_s in timing.core_waits_s().items() if thread in before_s]
    return min(max(waits_s) / spent_s, 1.0) if waits_s else None


def _why_no_backend(caught: list[warnings.WarningMessage], backend: str) -> str | None:
    """Find why torch raised "No available kernel": in the warning after the one that names the backend."""
    texts = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
    for heading, reason in pairwise(texts):
        if backend and backend.removesuffix("_gqa") in heading.lower() and "not used because" in heading:
            return reason[:200]
    return None
