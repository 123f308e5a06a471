"""Run a schedule through the scheduler in simulated time, giving the same samples as a measured run."""

import heapq
import math
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roofcal.calibration.model.arrivals import Arrivals
from roofcal.calibration.model.limits import Limits, limits
from roofcal.calibration.model.memory import held_tokens
from roofcal.calibration.model.prefix_cache import PrefixCache, sharing
from roofcal.calibration.model.routing import route
from roofcal.calibration.model.scheduler import Request, Scheduler, Span
from roofcal.calibration.model.speculation import acceptance_length
from roofcal.calibration.model.step import Factors, StepTimer, front_end_s, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import REQUEST, Samples, Schedule

_LEAST_COAST = 6  # fewer steps are quicker to take one by one


@dataclass(frozen=True)
class Simulation:
    """Peaks are those of the fullest replica. Times are summed over replicas."""

    samples: Samples
    preemptions: int
    peak_batch: int
    peak_waiting: int
    peak_kv_tokens: int
    busy_s: float
    prefill_s: float  # in steps that held a prefill


@dataclass
class _Replica:
    """What one replica did."""

    rows: NDArray[np.intp]  # of the schedule
    requests: list[Request]
    arrivals: Arrivals
    step_ends_s: list[float] = field(default_factory=list)
    gains: dict[int, int] = field(default_factory=dict)  # the tokens by which a step advanced the batch, unless 1
    restarts: list[int] = field(default_factory=list)  # steps before which it was idle
    preemptions: int = 0
    peak_batch: int = 0
    peak_waiting: int = 0
    peak_kv_tokens: int = 0
    busy_s: float = 0.0
    prefill_s: float = 0.0


def simulate(
    deployment: Deployment,
    factors: Factors,
    schedule: Schedule,
    *,
    cached_tokens: NDArray[np.int32] | None = None,
    delay_s: NDArray[np.float64] | None = None,
    timer: StepTimer | None = None,
    late_tokens: bool = False,
    fleet: int = 0,
    pause_share: float = 1.0,
) -> Simulation:
    """Requests go to the replicas by the deployment's routing, and a closed loop's clients are dealt out evenly.

    For each request, `cached_tokens` of its prompt hit the prefix cache; by default, hits follow from what the
    schedule's prompts share. `delay_s` holds it up before the engine.
    `timer` replaces the model's step time. With `late_tokens`, a step's tokens leave when the next step ends, and
    that is the whole of the wait that `wait_steps` otherwise puts before a request.

    An excerpt of a larger run gives the `fleet` of replicas that these stand for, and the `pause_share` to which it
    has shortened sessions' pauses. Idle prefixes then get that share of their room, and are evicted as often.
    """
    caps = _limits_for(deployment, schedule)
    count = len(schedule)
    longest = int((schedule.prompt_tokens.astype(np.int64) + schedule.output_tokens).max(initial=0))
    if longest > caps.kv_tokens:
        raise InputError(
            f"a request of {longest:,} tokens does not fit a KV cache of {caps.kv_tokens:,}. "
            "Use shorter requests, more GPUs (--tp) or a smaller precision."
        )
    cached = np.full(count, -1) if cached_tokens is None else np.clip(cached_tokens, 0, schedule.prompt_tokens - 1)
    held_up_s = np.array([front_end_s(factors, tokens) for tokens in schedule.prompt_tokens.tolist()])
    if delay_s is not None:
        held_up_s += delay_s
    timer = timer or step_timer(deployment, factors)
    used = max(1, min(deployment.replicas, schedule.arrivals, schedule.concurrency or count))
    shared, warm = sharing(schedule)
    (owners, shared), replicas = route(schedule, shared, deployment.routing, used, fleet), []
    for number in np.unique(owners).tolist() or [0]:
        mine = np.flatnonzero(owners == number)
        lengths = (schedule.prompt_tokens[mine], schedule.output_tokens[mine], cached[mine], mine)
        rows = zip(*(column.tolist() for column in lengths), strict=True)
        requests = [Request(prompt, output, max(hits, 0), shared[row], hits) for prompt, output, hits, row in rows]
        clients = len(range(number, schedule.concurrency, used)) if schedule.concurrency else None
        replica = _Replica(mine, requests, Arrivals(schedule.take(mine), requests, held_up_s[mine].tolist(), clients))
        cache = PrefixCache(warm, pause_share) if schedule.shares_prefixes else None
        scheduler = Scheduler(caps, cache, acceptance_length(deployment, factors))
        _run(replica, scheduler, timer, 0.0 if late_tokens else factors.wait_steps)
        if late_tokens:
            _send_late(replica)
        replicas.append(replica)
    return Simulation(
        samples=_samples(schedule, replicas),
        preemptions=sum(replica.preemptions for replica in replicas),
        peak_batch=max(replica.peak_batch for replica in replicas),
        peak_waiting=max(replica.peak_waiting for replica in replicas),
        peak_kv_tokens=max(replica.peak_kv_tokens for replica in replicas),
        busy_s=sum(replica.busy_s for replica in replicas),
        prefill_s=sum(replica.prefill_s for replica in replicas),
    )


def _limits_for(deployment: Deployment, schedule: Schedule) -> Limits:
    """The limits, with the cache scaled by what these requests hold: less with windows, more with a state."""
    caps = limits(deployment)
    if not len(schedule) or not (deployment.model.sliding_layers or deployment.model.kinds):
        return caps
    contexts = (schedule.prompt_tokens + schedule.output_tokens / 2).tolist()
    held = sum(held_tokens(deployment, context) for context in contexts)
    return replace(caps, kv_tokens=int(caps.kv_tokens * sum(contexts) / held))


def _run(replica: _Replica, scheduler: Scheduler, timer: StepTimer, wait_steps: float) -> None:
    requests, arriving = replica.requests, replica.arrivals.due
    now = planned_s = idle_s = 0.0
    while arriving or scheduler.busy:
        if not scheduler.busy:
            if arriving[0][0] > now:
                replica.restarts.append(len(replica.step_ends_s))
            idle_s += max(0.0, arriving[0][0] - now)
            now = planned_s = max(now, arriving[0][0])
        while arriving and arriving[0][0] <= planned_s:
            scheduler.add(requests[heapq.heappop(arriving)[1]])
        decoding, context_sum, chunks = scheduler.plan()
        step_s = timer(decoding, context_sum, chunks)
        now += step_s
        planned_s = now - wait_steps * step_s  # an engine may plan the next step while this one runs
        replica.step_ends_s.append(now)
        if scheduler.gained != 1:
            replica.gains[scheduler.steps] = scheduler.gained
        if chunks:
            replica.prefill_s += step_s
            replica.peak_batch = max(replica.peak_batch, scheduler.running)
        if scheduler.waiting:
            replica.peak_waiting = max(replica.peak_waiting, len(scheduler.waiting))
        if scheduler.held_tokens > replica.peak_kv_tokens:
            replica.peak_kv_tokens = scheduler.held_tokens
        for request in scheduler.finish():
            replica.arrivals.ended(request, now)
        due_s = arriving[0][0] if arriving else math.inf
        if not chunks and due_s - now > _LEAST_COAST * step_s and len(scheduler.decoding) == decoding:
            ends_s = _coast(scheduler, timer, context_sum + decoding, now, due_s, step_s)
            if ends_s:
                replica.step_ends_s += ends_s
                now, planned_s = ends_s[-1], ends_s[-1] - wait_steps * (ends_s[-1] - ends_s[-2])
                replica.peak_kv_tokens = max(replica.peak_kv_tokens, scheduler.held_tokens)
    replica.preemptions = scheduler.preemptions
    replica.busy_s = now - idle_s


def _send_late(replica: _Replica) -> None:
    """Move each step's tokens to the end of the next step, unless the replica went idle in between."""
    ends_s = replica.step_ends_s
    last = {step - 1 for step in (*replica.restarts, len(ends_s))}
    replica.step_ends_s = [ends_s[step + (step not in last)] for step in range(len(ends_s))]


def _coast(
    scheduler: Scheduler, timer: StepTimer, context_sum: int, now: float, due_s: float, last_s: float
) -> list[float]:
    """The ends of the quiet steps before the next arrival, which a light load spends nearly all its time in.

    Each is longer than the last by the same amount. Where the timer shows otherwise, none is skipped.
    """
    steps, batch = int(min(scheduler.quiet_steps(), (due_s - now) / last_s)), len(scheduler.decoding)
    if steps < _LEAST_COAST:
        return []
    first_s, final_s = timer(batch, context_sum, ()), timer(batch, context_sum + (steps - 1) * batch, ())
    growth_s = (final_s - first_s) / (steps - 1)
    if abs(first_s - last_s - growth_s) > 1e-9 * last_s:
        return []
    ends_s = list(accumulate([first_s + growth_s * step for step in range(steps)], initial=now))[1:]
    del ends_s[bisect_left(ends_s, due_s) :]
    if len(ends_s) < 2:
        return []
    scheduler.coast(len(ends_s))
    return ends_s


def _samples(schedule: Schedule, replicas: list[_Replica]) -> Samples:
    rows = np.zeros(len(schedule), REQUEST)
    gaps: list[NDArray[np.float64]] = [np.empty(0)] * len(schedule)
    for replica in replicas:
        mine, tokens = replica.rows, _TokenTimes(replica)
        spans = [request.spans for request in replica.requests]
        rows["scheduled_s"][mine] = replica.arrivals.scheduled_s
        rows["first_s"][mine] = tokens.step_ends_s[[stays[0].step for stays in spans]]
        rows["last_s"][mine] = [tokens.last_s(stays[-1]) for stays in spans]
        rows["cached_tokens"][mine] = [request.cached for request in replica.requests]
        for row, stays in zip(mine.tolist(), spans, strict=True):
            gaps[row] = tokens.gaps_s(stays)
    rows["index"] = np.arange(len(schedule))
    rows["sent_s"] = rows["scheduled_s"]
    rows["prompt_tokens"] = rows["asked_prompt_tokens"] = schedule.prompt_tokens
    rows["output_tokens"] = rows["asked_output_tokens"] = schedule.output_tokens
    rows["first_chunk_tokens"] = 1
    rows["turn"] = schedule.sessions.turn if schedule.sessions else 0
    rows["gaps"] = schedule.output_tokens - 1
    gap_s = np.concatenate([np.empty(0), *gaps], dtype=np.float32)
    samples = Samples(rows, gap_s, np.ones(len(gap_s), np.uint16))
    return _in_chunks(samples) if any(gain > 1 for one in replicas for gain in one.gains.values()) else samples


def _in_chunks(samples: Samples) -> Samples:
    """Join the tokens that one step gave a request into one chunk, as a server sends them."""
    rows, starts = samples.requests, np.flatnonzero(samples.gap_s)
    rows["gaps"] = np.diff(np.searchsorted(starts, np.cumsum(rows["gaps"])), prepend=0)
    return Samples(rows, samples.gap_s[starts], np.diff(starts, append=len(samples.gap_s)).astype(np.uint16))


class _TokenTimes:
    """When one replica's requests got their tokens."""

    def __init__(self, replica: _Replica) -> None:
        self.step_ends_s = np.array(replica.step_ends_s)
        gains = np.ones(len(self.step_ends_s), np.intp)
        gains[list(replica.gains)] = list(replica.gains.values())
        self._decode_ends_s = np.repeat(self.step_ends_s, gains)
        self._steps_s = None if replica.gains else np.diff(self.step_ends_s)

    def last_s(self, span: Span) -> float:
        step, first, stop = span
        return float(self._decode_ends_s[stop - 1] if stop > first else self.step_ends_s[step])

    def gaps_s(self, spans: list[Span]) -> NDArray[np.float64]:
        if self._steps_s is not None and len(spans) == 1:  # consecutive steps, which need no copy
            return self._steps_s[spans[0].step : spans[0].stop_decode - 1]
        pieces = ((self.step_ends_s[step : step + 1], self._decode_ends_s[first:stop]) for step, first, stop in spans)
        times_s = np.concatenate([piece for pair in pieces for piece in pair])
        return np.diff(times_s)
