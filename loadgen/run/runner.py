"""Run a schedule on a pool of workers, and hand on the samples as they come."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from roofcal.loadgen.client.job import Job
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.run.shard import Report
from roofcal.loadgen.run.workers import LoadWorker, LocalWorker, WorkerPool
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.workload.bodies import new_content_seed
from roofcal.results.schema.requests import Samples, Schedule, in_schedule_order, join_samples
from roofcal.results.schema.runs import Stop

POLL_S = 0.5  # each poll holds up a client in this process for a millisecond or two

# Takes the seconds since the start, the new samples and the requests in flight. May give a reason to stop.
Observer = Callable[[float, Samples, int], Stop | None]


def run_schedule(
    endpoint: Endpoint,
    server: ServerInfo,
    schedule: Schedule,
    *,
    content_seed: int | None = None,
    deadline_s: float | None = None,
    observer: Observer | None = None,
) -> Samples:
    """Run a small schedule in this process, and return its samples in order. A failed request is a row too.

    One `content_seed` gives the same prompt for each index. At the deadline, open streams are kept as cut short.
    """
    seed = new_content_seed() if content_seed is None else content_seed
    job = Job(endpoint=endpoint, dialect=server.dialect, schedule=schedule, content_seed=seed, deadline_s=deadline_s)
    parts: list[Samples] = []

    def keep(at_s: float, samples: Samples, in_flight: int) -> Stop | None:
        parts.append(samples)
        return observer(at_s, samples, in_flight) if observer else None

    if drive([LocalWorker()], job, keep) == "interrupted":
        raise KeyboardInterrupt
    return in_schedule_order(join_samples(parts))


def shard_count(schedule: Schedule, workers: int) -> int:
    return 1 if schedule.lockstep else max(1, min(workers, schedule.concurrency or schedule.arrivals))


def drive(pool: WorkerPool, job: Job, observe: Observer) -> Stop | None:
    """Run a job on the pool, and return why it ended early, if it did. Ctrl-C ends it with no sample lost."""
    pool = pool[: shard_count(job.schedule, len(pool))]
    call_all(pool, "file_limit")
    stopped: Stop | None = None
    with _held_interrupts() as interrupts:
        try:
            start_s = _start(pool, job)
            while True:
                # Only the first waits, so all are asked at about the same time.
                reports: list[Report] = call_all(pool[:1], "poll", POLL_S) + call_all(pool[1:], "poll")
                samples = join_samples([report.samples for report in reports])
                reason = observe(time.monotonic() - start_s, samples, sum(report.in_flight for report in reports))
                pool = [worker for worker, report in zip(pool, reports, strict=True) if not report.done]
                if not pool:
                    return "interrupted" if interrupts else stopped
                if not stopped and (stopped := "interrupted" if interrupts else reason):
                    call_all(pool, "stop")
        except BaseException:
            if isinstance(pool[0] if pool else None, LocalWorker):  # others end with their pool
                call_all(pool, "stop")
            raise


def call_all(pool: WorkerPool, method: str, *args: Any) -> list[Any]:
    return [result() for result in [worker.call(method, *args) for worker in pool]]


def _start(pool: WorkerPool, job: Job) -> float:
    """Start every worker at the same instant, converted to its own clock, and return that instant."""
    offsets_s, trips_s = zip(*map(_clock_offset, pool), strict=True)
    for result in [w.call("prepare", replace(job, shard=k, shards=len(pool))) for k, w in enumerate(pool)]:
        result()
    start_s = time.monotonic() + (0.005 if isinstance(pool[0], LocalWorker) else 0.03 + 4 * sum(trips_s))
    for result in [worker.call("start", start_s + offset) for worker, offset in zip(pool, offsets_s, strict=True)]:
        result()
    return float(start_s)


def _clock_offset(worker: LoadWorker) -> tuple[float, float]:
    """Measure the offset of a worker's clock, and the round trip that bounds its error. No latency depends on it."""
    trips = []
    for _ in range(5):
        before, theirs, after = time.monotonic(), worker.call("clock")(), time.monotonic()
        trips.append((after - before, 0.0 if before <= theirs <= after else theirs - (before + after) / 2))
    trip_s, offset_s = min(trips)
    return offset_s, trip_s


@contextmanager
def _held_interrupts() -> Iterator[Sequence[int]]:
    """Note a Ctrl-C instead of raising it, as it could fall between taking samples and storing them."""
    seen: list[int] = []

    def note(number: int, frame: Any) -> None:
        if len(seen) > 1:  # the third does raise: make and shells can deliver one twice
            raise KeyboardInterrupt
        seen.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    ours = threading.current_thread() is threading.main_thread()
    before = {number: handler for number in numbers if ours and callable(handler := signal.getsignal(number))}
    for number in before:
        signal.signal(number, note)
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
