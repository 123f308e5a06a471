"""Mean latencies and throughput of a workload, without simulating it.

Everything rests on one picture: a replica with some number of requests in its batch, each replaced as it ends.
A closed loop fixes that number, an offline run fills the batch, and a rate is solved for the number that sustains it.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Struct

from roofcal.calibration.model.limits import Limits, limits
from roofcal.calibration.model.memory import held_tokens
from roofcal.calibration.model.step import Factors, Steps, front_end_s
from roofcal.calibration.specs.deployment import Deployment, Workload


class Prediction(Struct, frozen=True, kw_only=True):
    """Means, summed over replicas. `concurrency` is the requests in flight.

    `saturated` means that the server cannot take the whole load. With a rate, the queue then grows without end:
    `req_s` is the capacity and `ttft_s` is infinite.
    """

    concurrency: float
    req_s: float
    output_tok_s: float
    ttft_s: float
    tpot_s: float
    prefill_share: float
    bound: Literal["bandwidth", "compute", "capacity"]
    saturated: bool


class _Batch(NamedTuple):
    """The steady state of a batch of `size` requests."""

    size: float
    decode_s: float  # a step with no prefill
    mixed_s: float  # a step with some
    prompts: float  # in such a step
    mixed_steps: float  # their share of all steps
    mean_s: float
    prefill_s: float  # the GPU time that one prompt adds
    first_token_s: float  # the steps of a request's own prefill
    service_s: float  # from its first step to its last

    @property
    def req_s(self) -> float:
        return self.size / self.service_s


class _Outcome(NamedTuple):
    """Of one replica."""

    batch: float
    req_s: float
    ttft_s: float
    tpot_s: float
    prefill_s: float
    saturated: bool


def _room(deployment: Deployment, caps: Limits, prompt: float, output: float) -> float:
    """An engine that preempts fills its cache with tokens. One that does not sets each whole reply aside."""
    held = prompt + (output if caps.admission == "whole" else output / 2)
    return min(caps.max_batch, caps.kv_tokens / held_tokens(deployment, held))


def batch_cap(deployment: Deployment, prompt_tokens: float, output_tokens: float) -> int:
    """The most requests of these lengths that one replica runs at once. 0 where not even one fits."""
    caps = limits(deployment)
    if caps.kv_tokens < held_tokens(deployment, prompt_tokens + output_tokens):
        return 0
    return int(_room(deployment, caps, prompt_tokens, output_tokens))


def _root(excess: Callable[[float], float], low: float, high: float, at_low: float, at_high: float) -> float:
    """Where a function that is positive at `low` and negative at `high` is zero, by the Illinois method."""
    for _ in range(60):
        middle = (low * at_high - high * at_low) / (at_high - at_low)
        at_middle = excess(middle)
        if abs(at_middle) < 1e-7 * middle or abs(high - low) < 1e-7 * middle:
            break
        if (at_middle > 0) == (at_high > 0):
            at_low /= 2
        else:
            low, at_low = high, at_high
        high, at_high = middle, at_middle
    return middle


class _Replica:
    """One replica under one workload."""

    def __init__(self, predictor: "Predictor", workload: Workload) -> None:
        self.steps, self.factors, self.caps = predictor.steps, predictor.factors, predictor.caps
        self.deployment, self.workload = predictor.deployment, workload
        self.prompt, self.output = workload.prompt_tokens, max(1.0, workload.output_tokens)
        self.context = self.prompt + self.output / 2
        self.front_s = front_end_s(self.factors, self.prompt)
        self.paced = workload.load == "open" and workload.arrivals == "constant"
        self.room = max(1.0, _room(predictor.deployment, self.caps, self.prompt, self.output))
        fitting = self.caps.max_step_tokens / self.prompt
        self.step_prompts = fitting if self.caps.chunked_prefill else max(1.0, fitting)
        self.prefill_steps = max(1.0, 1 / self.step_prompts)
        self.life_steps = self.prefill_steps + self.output - 1
        # Short replies leave the batch as fast as the token budget lets new prompts in.
        self.largest = max(1.0, min(self.room, self.step_prompts * self.life_steps))

    def batch(self, size: float) -> _Batch:
        arrivals = size / self.life_steps  # prompts a step
        any_arrival = min(1.0, arrivals) if self.paced else 1 - (1 - 1 / self.life_steps) ** size
        prompts = min(arrivals / any_arrival, self.step_prompts)  # in a step that has any
        mixed_steps = min(1.0, arrivals / prompts)
        decoding = max(0.0, size - max(prompts, 1.0))
        decode_s = self.steps.mean_s(size, self.context)
        mixed_s = self.steps.mean_s(decoding, self.context, prompts, self.prompt)
        mean_s = decode_s + mixed_steps * (mixed_s - decode_s)
        prefill_s = max(0.0, mixed_s - decode_s * decoding / size) / prompts
        first_token_s, service_s = self.prefill_steps * mixed_s, self.life_steps * mean_s
        return _Batch(size, decode_s, mixed_s, prompts, mixed_steps, mean_s, prefill_s, first_token_s, service_s)

    def tpot_s(self, batch: _Batch, missed_s: float = 0.0) -> float:
        """`missed_s` is others' prefill that passes before the request's first token, and so delays no later one."""
        if self.output < 2:
            return batch.decode_s
        return max(batch.decode_s, (batch.service_s - batch.first_token_s - missed_s) / (self.output - 1))

    def _closed_wait(self, batch: _Batch) -> tuple[float, float]:
        """From the front end to a request's first step, and how much of that is others' prefill.

        A client sends as a step ends, so its request sits out the next one, or the rest of the one in which the front
        end lets it go. In a bunch, every such step is another's prefill.
        """
        step_s = batch.mixed_s if self.workload.equal_lengths else batch.mean_s
        wait_s = max(step_s - self.front_s, step_s / 2) + self.factors.wait_steps * step_s
        prefill_s = max(0.0, wait_s * (1 - batch.decode_s / step_s))
        # Each other client prefills once a round. What the request's own step has taken is not waited for as well.
        others_s = max(0.0, batch.service_s - batch.first_token_s - (self.output - 1) * batch.decode_s)
        return wait_s - max(0.0, prefill_s - others_s), min(prefill_s, others_s)

    def closed(self, clients: float) -> _Outcome:
        batch = self.batch(min(clients, self.largest))
        wait_s, waited_prefill_s = self._closed_wait(batch) if clients > 1 else (0.0, 0.0)
        first_round = 1 / max(1.0, self.workload.requests_per_client or math.inf)
        burst_s = first_round * (batch.size - 1) / 2 * batch.prefill_s
        queue_s = (clients - batch.size) / batch.req_s
        missed_s = max(0.0, waited_prefill_s - queue_s)
        tpot_s = self.tpot_s(batch, burst_s + missed_s)
        ttft_s = batch.first_token_s + burst_s + max(self.front_s + wait_s, queue_s * (1 - first_round))
        req_s = min(batch.req_s, clients / (ttft_s + (self.output - 1) * tpot_s))
        return _Outcome(batch.size, req_s, ttft_s, tpot_s, batch.prefill_s, clients > self.room)

    def offline(self) -> _Outcome:
        """The wait for a place depends on how many were queued, so TTFT counts from admission."""
        batch = self.batch(self.largest)
        ttft_s = self.front_s + batch.first_token_s
        return _Outcome(batch.size, batch.req_s, ttft_s, self.tpot_s(batch), batch.prefill_s, True)

    def static(self, requests: float) -> _Outcome:
        """Prefill the whole batch, then decode it. One that outgrows the cache runs in waves."""
        room = min(self.caps.max_batch, self.caps.kv_tokens / held_tokens(self.deployment, self.prompt + self.output))
        waves = max(1.0, requests / max(1.0, room))
        if self.caps.admission != "prompt":
            waves = math.ceil(waves)
        size = requests / waves
        prefill_steps = max(1.0, size / self.step_prompts)
        prefill_s = prefill_steps * self.steps.mean_s(0, 0, size / prefill_steps, self.prompt)
        tpot_s = self.steps.mean_s(size, self.context)
        wave_s = prefill_s + (self.output - 1) * tpot_s
        ttft_s = self.front_s + prefill_s + (waves - 1) / 2 * wave_s
        return _Outcome(size, requests / (self.front_s + waves * wave_s), ttft_s, tpot_s, prefill_s / size, waves > 1)

    def open(self, rate: float) -> _Outcome:
        full = self.batch(self.largest)
        if rate >= full.req_s:
            return _Outcome(full.size, full.req_s, math.inf, self.tpot_s(full), full.prefill_s, True)
        # Little's law gives the mean batch. A Poisson arrival finds that many and adds itself. An evenly spaced one
        # is already part of the mean, by about a half.
        itself = 0.5 if self.paced else 1.0

        def excess(batch: _Batch) -> float:
            return rate * batch.service_s + itself - batch.size

        alone = self.batch(1)
        if excess(alone) <= 0 or excess(full) >= 0:
            batch = alone if excess(alone) <= 0 else full
        else:
            size = _root(lambda size: excess(self.batch(size)), 1, full.size, excess(alone), excess(full))
            batch = self.batch(size)
        if self.paced:
            ttft_s, tpot_s = self._paced_ttft_s(rate, batch), self.tpot_s(batch)
        else:
            ttft_s, backlog_s = self._prefill_queue(rate, batch)
            ttft_s += self._slot_wait_s(rate, alone, full)
            tpot_s = min(self.tpot_s(batch, -backlog_s), self.tpot_s(full))
        return _Outcome(batch.size, rate, self.front_s + ttft_s, tpot_s, batch.prefill_s, False)

    def _paced_ttft_s(self, rate: float, batch: _Batch) -> float:
        """An evenly spaced arrival meets another's prefill only when most steps have one."""
        found_s = batch.decode_s + (batch.mean_s - batch.decode_s) * batch.mixed_steps
        return batch.first_token_s + min(1.0, rate * batch.service_s) * (0.5 + self.factors.wait_steps) * found_s

    def _prefill_queue(self, rate: float, batch: _Batch) -> tuple[float, float]:
        """A Poisson arrival's time to its first token, and the prefill that has queued behind it by then.

        Each step takes the prompts that came during the last: a gated M/D/1 queue whose vacations are decode steps.
        """
        others = (batch.size - 1) / batch.size
        # What one more prompt adds to a step that has one: nothing while the host paces it.
        one_s, two_s = (self.steps.mean_s(0, 0, prompts, self.prompt) for prompts in (batch.prompts, 2 * batch.prompts))
        prompt_s = (two_s - one_s) / batch.prompts
        work_s = prompt_s + max(0.0, batch.mixed_s - batch.prompts * prompt_s) / self.step_prompts
        load = min(rate * work_s, 1 - 1e-9)
        busy = 1 - math.exp(-rate * batch.service_s)
        prefilling = others * batch.mixed_steps * batch.mixed_s / batch.mean_s
        rest_of_step_s = (prefilling * batch.mixed_s + max(0.0, busy - prefilling) * batch.decode_s) / 2
        rest_of_step_s += load**2 * work_s / (1 - load * load) / 2  # long steps gather the prompts for long steps
        # Earlier prompts always go first. Later ones delay it too, as far as its step has room for them.
        earlier_s = load * rest_of_step_s
        later_s = min(earlier_s, max(0.0, self.step_prompts - 1) / 2 * prompt_s)
        own_s = batch.first_token_s - max(0.0, batch.prompts - 1) * prompt_s
        ttft_s = rest_of_step_s + earlier_s + own_s + later_s + self.factors.wait_steps * busy * batch.mean_s
        return ttft_s, (1 + load) * (earlier_s - later_s) / (1 - load)

    def _slot_wait_s(self, rate: float, alone: _Batch, full: _Batch) -> float:
        """The wait for a place in the batch, by Sakasegawa's approximation to M/M/c.

        A batch runs faster as it empties, which steadies it as more servers would.
        """
        servers = full.size * full.service_s / alone.service_s
        load = rate / full.req_s
        return float(load ** (math.sqrt(2 * (servers + 1)) - 1) / (full.req_s * (1 - load)))


class Predictor:
    """Predicts many workloads for one deployment and one set of factors."""

    def __init__(self, deployment: Deployment, factors: Factors) -> None:
        self.deployment, self.factors = deployment, factors
        self.steps, self.caps = Steps(deployment, factors), limits(deployment)

    def predict(self, workload: Workload) -> Prediction:
        replica = _Replica(self, workload)
        clients = max(1.0, workload.concurrency or 1.0)
        used = float(self.deployment.replicas)
        if workload.load == "open":
            outcome = replica.open((workload.rate or 0.0) / used)
        elif workload.load == "offline":
            outcome = replica.offline()
        else:
            used = min(used, clients)
            outcome = (replica.closed if workload.load == "closed" else replica.static)(clients / used)
        req_s = outcome.req_s * used
        if workload.load == "open" and not outcome.saturated:
            clients = req_s * (outcome.ttft_s + (replica.output - 1) * outcome.tpot_s)
        elif workload.load in ("open", "offline"):
            clients = outcome.batch * used
        prefill_share = min(1.0, outcome.req_s * outcome.prefill_s)
        compute = prefill_share > 0.5 or self.steps.decode_is_compute_bound(outcome.batch, replica.context)
        full = outcome.saturated and (workload.load == "static" or outcome.batch >= replica.room)
        return Prediction(
            concurrency=clients,
            req_s=req_s,
            output_tok_s=req_s * replica.output,
            ttft_s=outcome.ttft_s,
            tpot_s=outcome.tpot_s,
            prefill_share=prefill_share,
            bound="capacity" if full else "compute" if compute else "bandwidth",
            saturated=outcome.saturated,
        )


def predict(deployment: Deployment, factors: Factors, workload: Workload) -> Prediction:
    return Predictor(deployment, factors).predict(workload)
