"""Mean latencies and throughput of a workload, without simulating it.

Everything rests on one picture: a replica with some number of requests in its batch, each replaced as it ends.
A closed loop fixes that number, an offline run fills the batch, and a rate is solved for the number that sustains it.
Requests go to the replicas round-robin, as in the simulation.
"""

import math
from typing import Literal

from msgspec import Struct

from roofcal.calibration.model.batch import Batch, OperatingPoint, Replica
from roofcal.calibration.model.limits import Limits, limits
from roofcal.calibration.model.memory import held_tokens
from roofcal.calibration.model.pools import Pools
from roofcal.calibration.model.speculation import acceptance_length
from roofcal.calibration.model.step import Factors, Steps
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.pools import prefill_pool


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


def _unshared_tokens(deployment: Deployment, caps: Limits, context: float, own_tokens: float) -> float:
    """The KV cache less a common prefix, which each attention rank holds once."""
    return max(1.0, caps.kv_tokens - deployment.attention_dp * (held_tokens(deployment, context) - own_tokens))


def _room(deployment: Deployment, caps: Limits, prompt: float, output: float, prefix: float) -> float:
    """The requests that one replica holds at once when they are at all stages of their replies."""
    own = prompt - prefix * caps.prefix_caching
    mean, whole = (held_tokens(deployment, own + reply) for reply in (output / 2, output))
    room = _unshared_tokens(deployment, caps, prompt + output, whole) / (whole if caps.admission == "whole" else mean)
    if caps.admission == "peak":
        room -= math.sqrt(room) * (1 - mean / whole)  # the peak is above the mean by the scatter of their stages
    return min(caps.max_batch, max(1.0, room))


def batch_cap(deployment: Deployment, prompt_tokens: float, output_tokens: float, prefix_tokens: float = 0) -> int:
    """The most requests of these lengths that one replica runs at once. 0 where not even one fits."""
    caps = limits(deployment)
    if caps.kv_tokens < held_tokens(deployment, prompt_tokens + output_tokens):
        return 0
    return int(_room(deployment, caps, prompt_tokens, output_tokens, prefix_tokens))


def _closed_wait(replica: Replica, batch: Batch, bunched: bool) -> tuple[float, float]:
    """The time from the front end to a request's first step, and how much of that is others' prefill.

    A client sends as a step ends, so its request sits out the next one, or the rest of the one in which the front
    end lets it go. In a bunch, every such step is another's prefill.
    """
    step_s = batch.prefill_step_s if bunched else batch.step_s
    ahead_s = replica.wait_steps * step_s
    # An engine that plans ahead makes it sit out another, unless it clears the front end before the planning.
    late = 1.0 if bunched or replica.front_s + ahead_s >= step_s else (replica.front_s / (step_s - ahead_s)) ** 2
    wait_s = max(step_s - replica.front_s + late * ahead_s, step_s / 2 + ahead_s)
    prefill_s = max(0.0, wait_s * (1 - batch.decode_s / step_s))
    # Each other client prefills once a round. What the request's own step has taken is not waited for as well.
    others_s = max(0.0, batch.service_s - batch.first_token_s - (replica.output - 1) * batch.decode_s)
    return wait_s - max(0.0, prefill_s - others_s), min(prefill_s, others_s)


def _closed(replica: Replica, clients: float, workload: Workload) -> OperatingPoint:
    batch = replica.batch(min(clients, replica.largest))
    wait_s, waited_prefill_s = _closed_wait(replica, batch, workload.equal_lengths) if clients > 1 else (0.0, 0.0)
    first_round = 1 / max(1.0, workload.requests_per_client or math.inf)
    # Where prefill stalls decode, requests that are all alike also end together, so every round is such a burst.
    in_waves = workload.equal_lengths and not replica.caps.mixed_steps
    burst_s = (1.0 if in_waves else first_round) * (batch.size - 1) / 2 * batch.prefill_s
    queue_s = (clients - batch.size) / batch.req_s
    missed_s = max(0.0, waited_prefill_s - queue_s)
    tpot_s = replica.tpot_s(batch, burst_s + missed_s)
    ttft_s = batch.first_token_s + burst_s + max(replica.front_s + wait_s, queue_s * (1 - first_round))
    if replica.output < 2 and workload.requests_per_client is None:  # all of a client's time is then TTFT
        ttft_s = max(ttft_s, clients / batch.req_s)
    req_s = min(batch.req_s, clients / (ttft_s + (replica.output - 1) * tpot_s))
    return OperatingPoint(batch.size, req_s, ttft_s, tpot_s, batch.prefill_s, clients > replica.room)


def _offline(replica: Replica) -> OperatingPoint:
    """The wait for a place depends on how many were queued, so TTFT counts from admission."""
    full = replica.full
    ttft_s = replica.front_s + full.first_token_s
    return OperatingPoint(full.size, full.req_s, ttft_s, replica.tpot_s(full), full.prefill_s, True)


def _static(replica: Replica, deployment: Deployment, prefix: float, requests: float) -> OperatingPoint:
    """Prefill the whole batch, then decode it. One that outgrows the cache runs in waves."""
    caps, steps = replica.caps, replica.steps
    whole = held_tokens(deployment, replica.final_context - prefix * caps.prefix_caching)
    room = min(caps.max_batch, _unshared_tokens(deployment, caps, replica.final_context, whole) / whole)
    waves = max(1.0, requests / max(1.0, room))
    if caps.admission != "prompt":
        waves = math.ceil(waves)
    size = requests / waves
    prefill_s = replica.cycle(0, size).duration_s
    tpot_s = steps.mean_s(size, replica.context)
    wave_s = prefill_s + (replica.output - 1) * tpot_s
    ttft_s = replica.front_s + prefill_s + (waves - 1) / 2 * wave_s
    return OperatingPoint(
        size, requests / (replica.front_s + waves * wave_s), ttft_s, tpot_s, prefill_s / size, waves > 1
    )


def _open(replica: Replica, rate: float, ticks: float) -> OperatingPoint:
    if rate >= replica.full.req_s:
        return _offline(replica)._replace(ttft_s=math.inf)
    from roofcal.calibration.model.open_loop import open_loop  # it needs numpy, which closed loops can do without

    return open_loop(replica, rate, ticks)


class Predictor:
    """Predicts many workloads for one deployment and one set of factors.

    A fit that estimates the size of the KV cache sets `smooth`, which lets the cache hold a part of a request.
    """

    def __init__(self, deployment: Deployment, factors: Factors, *, smooth: bool = False) -> None:
        self.deployment, self.factors, self._smooth = deployment, factors, smooth
        self.steps, self.caps = Steps(deployment, factors), limits(deployment)
        self._prefill = Predictor(prefill_pool(deployment), factors) if deployment.prefill_workers else None

    def replica(self, workload: Workload) -> Replica:
        prompt, output = workload.prompt_tokens, max(1.0, workload.output_tokens)
        room = _room(self.deployment, self.caps, prompt, output, workload.prefix_tokens)
        room = room if self._smooth else math.floor(room)
        cached, gained = (
            workload.cached_tokens * self.caps.prefix_caching,
            acceptance_length(self.deployment, self.factors, output),
        )
        return Replica(self.steps, self.factors, self.caps, room, prompt, output, cached, gained)

    def pools(self, workload: Workload) -> Pools | None:
        """None where every worker both prefills and decodes."""
        if self._prefill is None:
            return None
        return Pools(self.deployment, self._prefill.replica(workload), self.replica(workload), workload)

    def predict(self, workload: Workload) -> Prediction:
        replica = self.replica(workload)
        clients = max(1.0, workload.concurrency or 1.0)
        used = float(self.deployment.decoders)
        if pools := self.pools(workload):
            outcome = pools.outcome()
        elif workload.load == "open":
            ticks = math.inf if workload.arrivals == "constant" else used
            outcome = _open(replica, (workload.rate or 0.0) / used, ticks)
        elif workload.load == "offline":
            outcome = _offline(replica)
        elif workload.load == "closed":
            used = min(used, clients)
            outcome = _closed(replica, clients / used, workload)
        else:
            used = min(used, clients)
            outcome = _static(replica, self.deployment, workload.prefix_tokens, clients / used)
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
            output_tok_s=req_s * max(1.0, workload.output_tokens),
            ttft_s=outcome.ttft_s,
            tpot_s=outcome.tpot_s / replica.step_tokens,
            prefill_share=prefill_share,
            bound="capacity" if full else "compute" if compute else "bandwidth",
            saturated=outcome.saturated,
        )


def predict(deployment: Deployment, factors: Factors, workload: Workload) -> Prediction:
    return Predictor(deployment, factors).predict(workload)
