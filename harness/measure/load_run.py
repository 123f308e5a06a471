"""Measure one run into an open record: store its samples and the server's metrics as they come, then summarise."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from roofcal.harness.terminal import Progress, silent
from roofcal.loadgen.client.job import Job
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.run.priming import warm_prefix
from roofcal.loadgen.run.runner import Observer, drive, shard_count
from roofcal.loadgen.run.workers import LocalWorker, WorkerPool
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.server.metrics import scrape_with
from roofcal.loadgen.workload.bodies import OwnPrompt
from roofcal.results.labels import condition_value, offered_label
from roofcal.results.metrics.latencies import failed
from roofcal.results.metrics.summary import LOAD_METHOD
from roofcal.results.schema.requests import Samples, Schedule
from roofcal.results.schema.runs import Run, RunSetup, Stop
from roofcal.results.store.archive import Writer
from roofcal.results.store.samples import SERVER, SETUP, derive_run, encode_line, run_names, store_samples

_SCRAPE_S = 1.0
_MOST_READINGS = 3600  # an hour's worth; a longer run is read ever less often


@dataclass(frozen=True)
class Target:
    """A probed server, and the workers that load it. With no pool, the client runs in this process."""

    endpoint: Endpoint
    server: ServerInfo
    pool: WorkerPool = ()


def measure_run(
    writer: Writer,
    target: Target,
    schedule: Schedule,
    setup: RunSetup,
    progress: Progress = silent,
    *,
    stop_rules: Sequence[Observer] = (),
    own_prompts: Sequence[OwnPrompt] = (),
    deadline_s: float | None = None,
) -> Run:
    """Run a schedule, and append its summary to the record. After Ctrl-C it does that first, and then raises.

    `setup` needs only what the schedule does not say. `run.setup.name` finds the samples with `read_samples`.
    """
    pool = target.pool or [LocalWorker()]
    setup = replace(
        setup,
        name=f"run-{len(run_names(writer.folder)):02d}",
        concurrency=schedule.concurrency,
        scheduled=None if schedule.duration_s else len(schedule),
        workers=shard_count(schedule, len(pool)),
        lockstep=schedule.lockstep,
        cache_intended=schedule.shares_prefixes or bool(own_prompts),
        mean_turns=len(schedule) / schedule.arrivals if schedule.sessions else None,
        fixed_prompts=not own_prompts,
    )
    endpoint, dialect = target.endpoint, target.server.dialect
    job = Job(endpoint=endpoint, dialect=dialect, schedule=schedule, own_prompts=own_prompts, deadline_s=deadline_s)
    if schedule.prefix_tokens and not own_prompts:
        replicas = condition_value(writer.record, "replicas")
        warm_prefix(job, max(replicas if isinstance(replicas, int) else 1, target.server.workers or 1))
    writer.record.methods["load"] = LOAD_METHOD
    writer.append(setup.name + SETUP, encode_line(setup))
    monitor = _Monitor(writer, Session(endpoint), target.server, setup, progress, stop_rules)
    monitor.scrape(0.0)
    stopped = drive(pool, job, monitor)
    monitor.scrape(monitor.at_s)
    if not stopped and deadline_s is not None and monitor.ok + monitor.failed < (setup.scheduled or 0):
        stopped = "deadline"
    writer.append(setup.name + SETUP, encode_line(replace(setup, stopped=stopped)))
    writer.record.runs.append(run := derive_run(writer.folder, setup.name))
    writer.checkpoint()
    if stopped == "interrupted":
        raise KeyboardInterrupt
    return run


@dataclass
class _Monitor:
    """Called at each poll of a run: stores samples, scrapes the server, shows progress and applies the stop rules."""

    writer: Writer
    session: Session
    server: ServerInfo
    setup: RunSetup
    progress: Progress
    rules: Sequence[Observer]
    at_s: float = 0.0
    next_progress_s: float = 0.0
    next_scrape_s: float = 0.0
    ok: int = 0
    failed: int = 0

    def __call__(self, at_s: float, samples: Samples, in_flight: int) -> Stop | None:
        store_samples(self.writer, self.setup.name, samples)
        self.at_s = at_s
        self.ok += int((samples.requests["error"] == 0).sum())
        self.failed += int(failed(samples.requests).sum())
        if at_s >= self.next_scrape_s:
            self.scrape(at_s)
        if at_s >= self.next_progress_s:
            self.next_progress_s = at_s + min(2 + at_s / 10, 30)
            self._show_progress(in_flight)
        return next(filter(None, [rule(at_s, samples, in_flight) for rule in self.rules]), None)

    def scrape(self, at_s: float) -> None:
        """Store one reading of the server's metrics. A server that is slow to answer is asked less often."""
        began_s = time.monotonic()
        if reading := scrape_with(self.session, self.server):
            reading.at_s = round(at_s, 3)
            self.writer.append(self.setup.name + SERVER, encode_line(reading))
        self.next_scrape_s = at_s + max(0.9 * _SCRAPE_S, at_s / _MOST_READINGS, 5 * (time.monotonic() - began_s))

    def _show_progress(self, in_flight: int) -> None:
        setup = self.setup
        whole = f" of {setup.scheduled:,}" if setup.scheduled else ""
        failures = f", {self.failed:,} failed" if self.failed else ""
        label = offered_label(setup.rate, setup.concurrency, setup)
        self.progress(f"{label}: {self.ok:,}{whole} requests done, {in_flight:,} in flight{failures}")
