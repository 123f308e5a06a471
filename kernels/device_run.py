"""Run a device's cases within a time budget, so that no failure of one costs the others."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from msgspec.structs import replace

from roofcal.calibration.device import trials
from roofcal.calibration.device.cases import cold_bytes, label
from roofcal.calibration.device.operations import operation
from roofcal.calibration.device.plan import effort_of, planned_cases, rank_cases, why_skip
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels import processes
from roofcal.kernels.protocol import Order, Response
from roofcal.kernels.rounds import Rounds
from roofcal.results.schema.device import Case, CaseSamples

Keep = Callable[[CaseSamples], None]

_STAGES = {
    "ceiling": "ceilings",
    "decode_gemm": "weight streaming",
    "burst_gemm": "prefill GEMMs in bursts",
    "prefill_gemm": "prefill GEMMs",
    "decode_experts": "grouped GEMMs for experts",
    "prefill_experts": "grouped GEMMs for experts",
    "scaled_gemm": "row-wise and block fp8",
    "decode_attention": "decode attention",
    "prefill_attention": "prefill attention",
    "layer_ops": "small operations",
    "moe_ops": "small operations",
    "token_ops": "small operations",
    "drift": "the first case again",
}
_OVERHEAD = 1.35  # a case's wall time over its sampled time: making data, checking values, warming up
_TRIAL_COST_S = 0.4  # mostly compiling or planning, which no pace shortens
_LEAST_PACE = 0.2
_OVERTIME, _PASS_OVERTIME = 1.0, 1.35  # times the budget, after which each kind of kernel is only timed once
_PASS_ALLOWANCE = 5.0
_MOST_CRASHES_IN_A_ROW = 4
_GAVE_UP = "the device's process crashed four times in a row"
_MOST_FAILED_CAPTURES = 2  # each costs a new process
_LONGEST_TRIAL_CALL = 0.1  # of the longest call. A slower case takes the winner of the nearest size that was tried.
# Interleaved runs
_TURN_S, _CEILING_TURN_S = 0.004, 0.03  # the ceilings change library, whose threads take a while to get going
_TRIAL_ROUNDS, _ROUNDS, _DRIFT_ROUNDS = (2, 7), (3, 50), (20, 20)  # the fewest and the most
_TRIAL_SHARE = 0.35  # of the budget
_JOINING_OVERTIME = 2.0  # a late case costs only a few calls, so a slow host gives up rounds before it gives up cases


def _least_time_s(case: Case, timed: Sequence[CaseSamples]) -> float:
    """The time of one call at the best FLOP rate and the best bandwidth seen so far in its precision."""
    medians = [(s.case, statistics.median(s.times_s)) for s in timed if s.times_s and s.case.dtype == case.dtype]
    flops_per_s = max((other.flops / time_s for other, time_s in medians), default=0.0)
    bytes_per_s = max((cold_bytes(other) / time_s for other, time_s in medians), default=0.0)
    return max(flops_per_s and case.flops / flops_per_s, bytes_per_s and cold_bytes(case) / bytes_per_s)


class DeviceRun:
    """Decides how to run each case from what has happened so far. `send` carries out one order."""

    def __init__(
        self, setup: DeviceSetup, send: Callable[[Order], Response], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.setup, self.effort, self.samples = setup, effort_of(setup), list[CaseSamples]()
        self._send, self._clock, self._start = send, clock, clock()
        self._eager_ops: set[str] = set()
        self._fused, self._crashes = True, 0
        self._budget_s, self._restarting = self.effort.budget_s, False
        self._rounds = Rounds()

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._start

    @property
    def _known(self) -> list[CaseSamples]:
        """The cases that have ended, and those that are still taking turns."""
        return self.samples + self._rounds.samples()

    def run(self, keep: Keep, progress: Callable[[str], None]) -> None:
        (self._run_interleaved if self.setup.interleaved else self._run_in_order)(keep, progress)

    def _run_in_order(self, keep: Keep, progress: Callable[[str], None]) -> None:
        cases, stage = planned_cases(self.setup), ""
        for index, case in enumerate(cases):
            if (reason := why_skip(self.setup, case) or self._why_not_now(case)) is not None:
                self._add(CaseSamples(case=case, skipped=reason), keep)
                continue
            if stage != (stage := self._stage(case)):
                progress(f"{stage} (case {index + 1} of {len(cases)})")
            pace = self._pace(cases[index:])
            for trial in self._trials_due(case):
                self._add(self._attempt(trial, self.effort.trial_s * pace), keep)
            self._add(self._measure(case, self._seconds(case) * pace), keep)
        for case in self._drift_cases():
            if not self._gave_up:
                self._add(self._measure(case, self.effort.case_s), keep)

    def _run_interleaved(self, keep: Keep, progress: Callable[[str], None]) -> None:
        """All trials take turns, and then all cases do on their winning kernels, the whole passes among them."""
        cases = planned_cases(self.setup)
        progress("trying each kernel at each size")
        with self._taking_turns(keep) as rounds:
            for case in cases:
                for trial in () if why_skip(self.setup, case) else self._trials_due(case):
                    rounds.add(self._attempt(trial, 0.0))
            for _ in self._take_rounds(_TRIAL_ROUNDS, _TRIAL_SHARE):
                if rounds.done > 1:
                    rounds.drop_hopeless()
        progress("building the cases and checking their values")
        with self._taking_turns(keep) as rounds:
            for case in cases:
                if reason := why_skip(self.setup, case) or self._why_not_now(case):
                    rounds.add(CaseSamples(case=case, skipped=reason))
                else:
                    rounds.add(self._measure(case, 0.0))
            message = f"timing {len(rounds.active)} kernels and whole passes in turn"
            for _ in self._take_rounds(_ROUNDS, 1.0):
                if rounds.done % 10 == 1:
                    progress(f"{message} ({max(self._budget_s - self.elapsed_s, 0):.0f} s left)")
        with self._taking_turns(keep) as rounds:
            for case in () if self._gave_up else self._drift_cases():
                rounds.add(self._attempt(case, 0.0))
            list(self._take_rounds(_DRIFT_ROUNDS, 1.0))

    @contextmanager
    def _taking_turns(self, keep: Keep) -> Iterator[Rounds]:
        """Open a group of interleaved cases. Its samples are kept however it ends, so that Ctrl-C loses none."""
        try:
            yield self._rounds
        finally:
            ended, self._rounds = self._rounds.samples(), Rounds()
            for sample in ended:
                self._add(sample, keep)

    def _take_rounds(self, limits: tuple[int, int], budget_share: float) -> Iterator[None]:
        """Yields after each round, until the next would pass that share of the budget."""
        rounds, round_s = self._rounds, 0.0
        while rounds.done < limits[0] or (
            rounds.done < limits[1] and self.elapsed_s + round_s < budget_share * self._budget_s
        ):
            start_s = self.elapsed_s
            rounds.take_round(self._take_turn)
            round_s = self.elapsed_s - start_s
            yield

    def _take_turn(self, case: Case) -> CaseSamples:
        if self._gave_up:
            return CaseSamples(case=case, skipped=_GAVE_UP)
        seconds = _CEILING_TURN_S if case.suite in ("ceiling", "drift") else _TURN_S
        return replace(self._attempt(case, seconds), ended_s=round(self.elapsed_s, 2))

    @property
    def _gave_up(self) -> bool:
        return self._crashes >= _MOST_CRASHES_IN_A_ROW

    def _trials_due(self, case: Case) -> list[Case]:
        """The trials to run before a case. A slow or late one gets none, once its operation was tried at any size."""
        known = self._known
        tried = any(trial.times_s for trial in trials.trials_like(known, case))
        slow = _least_time_s(case, known) > _LONGEST_TRIAL_CALL * self.effort.longest_call_s
        late = self.elapsed_s > (_TRIAL_SHARE if self.setup.interleaved else _OVERTIME) * self._budget_s
        if self._gave_up or (tried and (slow or late)):
            return []
        return trials.trials_due(self.setup, known, case)

    def _drift_cases(self) -> list[Case]:
        """The first ceiling again and, on a GPU, the first square GEMM, which follows the SM clock."""
        ceilings = [sample.case for sample in self.samples if sample.times_s and sample.case.suite == "ceiling"]
        gemms = [case for case in ceilings if case.op == "gemm" and self.setup.device.kind == "cuda"]
        return [replace(case, suite="drift") for case in dict.fromkeys(ceilings[:1] + gemms[:1])]

    def _add(self, sample: CaseSamples, keep: Keep) -> None:
        self.samples.append(replace(sample, ended_s=sample.ended_s or round(self.elapsed_s, 2)))
        keep(self.samples[-1])

    def _stage(self, case: Case) -> str:
        if case.suite == "ceiling" and case.pace == "sustained":
            return "heating the GPU"
        return _STAGES.get(case.suite) or f"whole {'decode steps' if operation(case).phase == 'decode' else 'prefills'}"

    def _seconds(self, case: Case) -> float:
        return self.effort.pass_s if case.suite == "pass" else self.effort.case_s

    def _pace(self, left: Sequence[Case]) -> float:
        """The share of its usual sampling time that a case gets: below 1 when the run is behind its budget."""
        runnable = [case for case in left if not why_skip(self.setup, case)]
        needed_s = _OVERHEAD * sum(self._seconds(case) for case in runnable)
        trials_s = _TRIAL_COST_S * sum(len(trials.candidates(self.setup, case)) for case in runnable)
        return min(1.0, max(_LEAST_PACE, (self._budget_s - self.elapsed_s - trials_s) / needed_s))

    def _why_not_now(self, case: Case) -> str | None:
        """Why there is no time for a case, or None. Each kernel's first and smallest size always runs."""
        if self._gave_up:
            return _GAVE_UP
        kind = case.suite, case.op, case.name
        alike = [s for s in self._known if s.times_s and (s.case.suite, s.case.op, s.case.name) == kind]
        if not alike or case.suite == "ceiling":
            return None
        overtime = _PASS_OVERTIME if case.suite == "pass" else _OVERTIME
        if self.elapsed_s > (_JOINING_OVERTIME if self.setup.interleaved else overtime) * self._budget_s:
            return "the run was out of time"
        call_s = _least_time_s(case, self._known)
        if call_s > self.effort.longest_call_s * (_PASS_ALLOWANCE if case.suite == "pass" else 1):
            return f"one call would take at least {call_s:.2f} s"
        return None

    def _measure(self, case: Case, seconds: float) -> CaseSamples:
        """Run a case on the kernel that won its trial, or on the runner-up where that fails."""
        attempts = []
        for contender in trials.contenders(self.setup, self.samples, case):
            attempts.append(self._attempt(contender, seconds))
            if attempts[-1].times_s:
                return attempts[-1]
        if attempts:
            return attempts[0]
        return CaseSamples(case=case, skipped=trials.why_no_kernel(self.setup, self.samples, case))

    def _attempt(self, case: Case, seconds: float) -> CaseSamples:
        """Send one order. After a failed capture it is sent again without a graph, and after a Triton crash unfused."""
        hot = any(s.times_s and s.case.pace == "sustained" and s.case.op == case.op for s in self.samples)
        order = Order(
            case,
            seconds,
            heat_s=self.effort.heat_s if case.pace == "sustained" and operation(case).heats and not hot else 0.0,
            graph=case.op not in self._eager_ops and len(self._eager_ops) < _MOST_FAILED_CAPTURES,
            fused=self._fused,
        )
        sent_s = self.elapsed_s
        reply = self._send(order)
        if reply.fault or self._restarting:  # a fault's cost is not taken from the other cases
            self._budget_s += self.elapsed_s - sent_s
        self._restarting = reply.fault is not None
        self._crashes = self._crashes + 1 if reply.fault == "crash" else 0
        if reply.fault == "capture" and order.graph and case.suite != "backend":
            self._eager_ops.add(case.op)
        elif reply.fault == "crash" and order.fused and operation(case).part == "small_ops":
            self._fused = False
        else:
            return reply.samples
        return self._attempt(case, seconds)


def _run_ranks(setup: DeviceSetup, keep: Keep, elapsed_s: float) -> None:
    """Load all GPUs at once. Each runs for the same long time, so that all are busy while each is sampled."""
    cases, effort = rank_cases(setup), effort_of(setup)
    seconds = effort.heat_s or effort.case_s
    done: set[str] = set()

    def note(sample: CaseSamples) -> None:
        done.add(label(sample.case))
        keep(replace(sample, ended_s=round(elapsed_s, 2)))

    failure = processes.run_ranks(replace(setup, interleaved=False), [Order(case, seconds) for case in cases], note)
    for case in cases:
        if label(case) not in done:
            note(CaseSamples(case=case, skipped=failure or "no rank reported it"))


def run_cases(setup: DeviceSetup, keep: Keep, progress: Callable[[str], None]) -> None:
    """Measure every planned case, and pass each to `keep`. On return no process holds the device's memory."""
    progress(f"starting torch on the {setup.device.name}")
    if reason := setup.device.lacks.get(setup.dtype):
        progress(f"GEMMs and whole passes will be skipped: {reason}")
    with closing(processes.DeviceProcess(setup)) as worker:
        run = DeviceRun(setup, worker.run)
        run.run(keep, progress)
    if setup.cards:
        progress(f"{len(setup.cards)} {'GPUs' if setup.device.kind == 'cuda' else 'ranks'} at once, and all-reduce")
        _run_ranks(setup, keep, run.elapsed_s)
