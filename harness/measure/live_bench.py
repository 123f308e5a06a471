"""A real server as the calibration's bench: every sample goes into the record as it comes."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import psutil

from roofcal.calibration.server.causes import Surroundings
from roofcal.harness.measure.load_run import Target, measure_run
from roofcal.harness.measure.load_subject import usd_per_hour
from roofcal.harness.measure.validation import ValidationLoad
from roofcal.harness.terminal import Progress
from roofcal.loadgen.endpoint import DEFAULT_TIMEOUT_S
from roofcal.loadgen.run.priming import salted
from roofcal.loadgen.run.runner import run_schedule
from roofcal.results.schema.requests import Outcome, Samples, Schedule
from roofcal.results.schema.runs import Run, RunSetup, Stop
from roofcal.results.store.archive import Writer
from roofcal.results.store.samples import read_samples, store_samples

# A power cap is how a GPU normally runs under load. These are not.
_FAULTS = ("hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake")
_THROTTLED_SHARE = 0.05
_PROBE_DEADLINE_S = 300  # ten times a probe's budget, as an engine may compile a kernel on meeting a new shape
_TELL_EVERY_S = 10


@dataclass(frozen=True)
class LiveBench:
    """The server's first GPU and its processes are known where they are this machine's."""

    target: Target
    writer: Writer
    progress: Progress
    gpu_uuid: str | None = None
    server_pids: frozenset[int] = frozenset()

    def probe(self, name: str, schedule: Schedule) -> Samples:
        endpoint, tell_at_s = self.target.endpoint, _TELL_EVERY_S
        limit_s = _PROBE_DEADLINE_S if endpoint.timeout_s == DEFAULT_TIMEOUT_S else endpoint.timeout_s

        def watch(at_s: float, ended: Samples, in_flight: int) -> Stop | None:
            nonlocal tell_at_s
            if at_s >= tell_at_s:
                tell_at_s += _TELL_EVERY_S
                self.progress(f"still probing after {at_s:.0f} s, {in_flight:,} in flight (--timeout: {limit_s:g} s)")
            return "failures" if (ended.requests["error"] == Outcome.TIMEOUT).any() else None

        deadline_s = max(limit_s, _PROBE_DEADLINE_S)
        samples = run_schedule(endpoint, self.target.server, schedule, deadline_s=deadline_s, observer=watch)
        store_samples(self.writer, name, samples)
        return samples

    def run(self, case: ValidationLoad, deadline_s: float) -> tuple[Run, Samples, Surroundings]:
        cost = usd_per_hour(self.writer.record.conditions)
        setup = RunSetup(
            rate=case.rate, arrivals=case.arrivals, warmup_s=case.warmup_s, usd_per_hour=cost, ramp=case.ramp
        )
        before = _cpu_s(self.server_pids)
        with ExitStack() as stack:
            watcher = None
            if self.gpu_uuid:
                from roofcal.kernels.nvml import Watcher

                watcher = Watcher(self.gpu_uuid)
                stack.enter_context(watcher.watching())
            target = replace(self.target, server=salted(self.target.server)) if case.own_prompts else self.target
            run = measure_run(
                self.writer,
                target,
                case.schedule,
                setup,
                self.progress,
                own_prompts=case.own_prompts,
                deadline_s=deadline_s,
            )
        shares = watcher.telemetry().throttle if watcher else {}
        throttled = ", ".join(reason for reason in _FAULTS if shares.get(reason, 0) > _THROTTLED_SHARE)
        whole_s, others_s = (now - then for now, then in zip(_cpu_s(self.server_pids), before, strict=True))
        around = Surroundings(throttled or None, others_s / whole_s if self.server_pids and whole_s else 0.0)
        return run, read_samples(self.writer.folder, (run.setup or setup).name), around

    def checkpoint(self) -> None:
        self.writer.checkpoint()


def _cpu_s(server_pids: frozenset[int]) -> tuple[float, float]:
    """The time of all the host's cores so far, and the part that went to neither us nor the server."""
    host = psutil.cpu_times()
    others_s = sum(host) - host.idle - getattr(host, "iowait", 0.0)
    us = psutil.Process()
    for pid in {us.pid, *(child.pid for child in us.children(recursive=True)), *server_pids}:
        with suppress(psutil.Error):
            others_s -= sum(psutil.Process(pid).cpu_times()[:2])
    return sum(host), others_s
