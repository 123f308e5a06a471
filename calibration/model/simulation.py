"""Run a schedule through the scheduler in simulated time, giving the same samples as a measured run."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roofcal.calibration.model.arrivals import Arrivals
from roofcal.calibration.model.limits import Limits, limits
from roofcal.calibration.model.memory import held_tokens
from roofcal.calibration.model.network import kv_transfer_s
from roofcal.calibration.model.pool_simulation import decode_limits, decode_timer, run_pools
from roofcal.calibration.model.prefix_cache import PrefixCache, sharing
from roofcal.calibration.model.routing import route
from roofcal.calibration.model.scheduler import Request, Scheduler, Span
from roofcal.calibration.model.speculation import acceptance_length
from roofcal.calibration.model.step import Factors, StepTimer, front_end_s, step_timer
from roofcal.calibration.model.worker import Worker
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.pools import decode_pool, prefill_pool
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import REQUEST, Samples, Schedule

Counts = NDArray[np.int32]
Times = NDArray[np.float64]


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
    `timer` replaces the step time of the workers that decode. With `late_tokens`, a step's tokens leave when the next
    step ends, and that is the whole of the wait that `wait_steps` otherwise puts before a request.

    An excerpt of a larger run gives the `fleet` of replicas that these stand for, and the `pause_share` to which it
    has shortened sessions' pauses. Idle prefixes then get that share of their room, and are evicted as often.
    """
    cached = np.full(len(schedule), -1, np.int32)
    if cached_tokens is not None:
        cached = np.clip(cached_tokens, 0, schedule.prompt_tokens - 1)
    held_up_s = np.array([front_end_s(factors, tokens) for tokens in schedule.prompt_tokens.tolist()])
    if delay_s is not None:
        held_up_s += delay_s
    wait_steps, timer = 0.0 if late_tokens else factors.wait_steps, timer or step_timer(deployment, factors)
    job = _Job(deployment, factors, schedule, cached, held_up_s, timer, wait_steps, fleet, pause_share)
    prefill, decode, scheduled_s = job.run_pools() if deployment.prefill_workers else job.run_replicas()
    for worker in decode if late_tokens else ():
        _send_late(worker)
    samples = _samples(schedule, decode)
    samples.requests["scheduled_s"] = samples.requests["sent_s"] = scheduled_s
    for worker in prefill:
        samples.requests["cached_tokens"][worker.rows] = [request.cached for request in worker.requests]
    workers = prefill + decode if deployment.prefill_workers else decode
    return Simulation(
        samples=samples,
        preemptions=sum(worker.scheduler.preemptions for worker in workers),
        peak_batch=max(worker.peak_batch for worker in decode),
        peak_waiting=max(worker.peak_waiting for worker in workers),
        peak_kv_tokens=max(worker.peak_kv_tokens for worker in decode),
        busy_s=sum(worker.now - worker.idle_s for worker in workers),
        prefill_s=sum(worker.prefill_s for worker in prefill),
    )


@dataclass(frozen=True)
class _Job:
    """The arguments of `simulate`. A run returns the workers that prefilled, those that decoded, and the send times."""

    deployment: Deployment
    factors: Factors
    schedule: Schedule
    cached: Counts
    held_up_s: Times
    timer: StepTimer
    wait_steps: float
    fleet: int
    pause_share: float

    def run_replicas(self) -> tuple[list[Worker], list[Worker], Times]:
        schedule, clients = self.schedule, self.schedule.concurrency
        used = replace(self.deployment, replicas=min(self.deployment.replicas, clients or self.deployment.replicas))
        workers = self._workers(used, _limits_for(used, schedule), schedule.output_tokens, self.cached, self.timer)
        scheduled_s = np.zeros(len(schedule))
        for number, worker in enumerate(workers):
            own = len(range(number, clients, len(workers))) if clients else None
            arrivals = Arrivals(schedule.take(worker.rows), worker.requests, self.held_up_s[worker.rows].tolist(), own)
            worker.due = arrivals.due
            worker.run(arrivals.ended)
            scheduled_s[worker.rows] = arrivals.scheduled_s
        return workers, workers, scheduled_s

    def run_pools(self) -> tuple[list[Worker], list[Worker], Times]:
        """A prefill worker gets each request with a reply of one token, which is thrown away."""
        deployment, factors, schedule = self.deployment, self.factors, self.schedule
        first, second, ones = prefill_pool(deployment), decode_pool(deployment), np.ones_like(schedule.output_tokens)
        caps = _limits_for(first, dataclasses.replace(schedule, output_tokens=ones))
        prefill = self._workers(first, caps, ones, self.cached, step_timer(first, factors))
        caps, sent = decode_limits(_limits_for(second, schedule)), schedule.prompt_tokens - 1
        decode = self._workers(second, caps, schedule.output_tokens, sent, decode_timer(self.timer))
        by_row = dict(pair for worker in decode for pair in zip(worker.rows.tolist(), worker.requests, strict=True))
        requests, lengths = [by_row[row] for row in range(len(schedule))], schedule.prompt_tokens.tolist()
        arrivals = Arrivals(schedule, requests, self.held_up_s.tolist(), schedule.concurrency)
        handover_s = {size: kv_transfer_s(deployment, size) + front_end_s(factors, size) for size in set(lengths)}
        run_pools(prefill, decode, arrivals, [handover_s[size] for size in lengths])
        return prefill, decode, np.array(arrivals.scheduled_s)

    def _workers(
        self, pool: Deployment, caps: Limits, outputs: Counts, cached: Counts, timer: StepTimer
    ) -> list[Worker]:
        """Deal the requests to a pool's workers. Those that get none are left out."""
        schedule, (shared, warm), workers = self.schedule, sharing(self.schedule), []
        used, fleet = max(1, min(pool.replicas, schedule.arrivals)), self.fleet
        if self.deployment.prefill_workers:
            fleet *= pool.replicas // self.deployment.replicas
        owners, shared = route(schedule, shared, pool.routing, used, fleet)
        gained = acceptance_length(pool, self.factors, float(outputs.sum()) / max(1, len(outputs)))
        caches = schedule.shares_prefixes and limits(pool).prefix_caching
        for number in np.unique(owners).tolist() or [0]:
            mine = np.flatnonzero(owners == number)
            columns = (schedule.prompt_tokens[mine], outputs[mine], cached[mine], mine)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            requests = [Request(prompt, output, max(hits, 0), shared[row], hits) for prompt, output, hits, row in rows]
            cache = PrefixCache(warm, self.pause_share) if caches else None
            scheduler = Scheduler(caps, cache, gained)
            workers.append(Worker(mine, requests, scheduler, timer, self.wait_steps))
        return workers


def stated_hits(schedule: Schedule, cached_share: float | None) -> Counts | None:
    """Each request's cache hits at a stated hit rate, which is never below its fixed prefix."""
    if cached_share is None:
        return None
    return np.array(np.maximum(cached_share * schedule.prompt_tokens, schedule.prefix_tokens), np.int32)


def _limits_for(deployment: Deployment, schedule: Schedule) -> Limits:
    """The limits, with the cache scaled by what these requests hold: less with windows, more with a state."""
    caps = limits(deployment)
    if len(schedule) and (deployment.model.sliding_layers or deployment.model.kinds):
        contexts = (schedule.prompt_tokens + schedule.output_tokens / 2).tolist()
        held = sum(held_tokens(deployment, context) for context in contexts)
        caps = replace(caps, kv_tokens=int(caps.kv_tokens * sum(contexts) / held))
    longest = int((schedule.prompt_tokens.astype(np.int64) + schedule.output_tokens).max(initial=0))
    if longest > caps.kv_tokens:
        raise InputError(
            f"a request of {longest:,} tokens does not fit a KV cache of {caps.kv_tokens:,}. "
            "Use shorter requests, more GPUs (--tp) or a smaller precision."
        )
    return caps


def _send_late(replica: Worker) -> None:
    """Move each step's tokens to the end of the next step, unless the replica went idle in between."""
    ends_s = replica.step_ends_s
    last = {step - 1 for step in (*replica.restarts, len(ends_s))}
    replica.step_ends_s = [ends_s[step + (step not in last)] for step in range(len(ends_s))]


def _samples(schedule: Schedule, replicas: list[Worker]) -> Samples:
    rows = np.zeros(len(schedule), REQUEST)
    gaps: list[NDArray[np.float64]] = [np.empty(0)] * len(schedule)
    for replica in replicas:
        mine, tokens = replica.rows, _TokenTimes(replica)
        spans = [request.spans for request in replica.requests]
        rows["first_s"][mine] = tokens.step_ends_s[[stays[0].step for stays in spans]]
        rows["last_s"][mine] = [tokens.last_s(stays[-1]) for stays in spans]
        for row, stays in zip(mine.tolist(), spans, strict=True):
            gaps[row] = tokens.gaps_s(stays)
    rows["index"] = np.arange(len(schedule))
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

    def __init__(self, replica: Worker) -> None:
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
