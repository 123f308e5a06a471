"""The closed form of separate pools: a request is prefilled by one worker, sent over, and decoded by another.

Each worker is a `Replica` that does one kind of work. No prefill stalls a decode step, and the slower pool sets the
capacity. The client's first token comes from the decode worker, so TTFT holds the transfer and both pools' queues.
"""

import math

from roofcal.calibration.model.batch import OperatingPoint, Replica
from roofcal.calibration.model.bisection import largest
from roofcal.calibration.model.network import kv_transfer_s
from roofcal.calibration.model.queueing import MOST_TICKS, queue_wait_s
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.pools import prefill_pool

_LEAST_BATCH = 1e-12
_PRECISION = 1e-9  # a short TTFT is what a long reply leaves of a client's round


class _PrefillPool:
    """Workers that each prefill all the prompts that wait, up to the token budget of a step."""

    def __init__(self, worker: Replica, workers: int) -> None:
        self.workers, self._most = workers, max(1.0, worker.step_prompts)
        self._one_s, full_s = (worker.cycle(0, prompts).duration_s for prompts in (1, self._most))
        self._each_s = max(0.0, full_s - self._one_s) / (self._most - 1) if self._most > 1 else 0.0
        self.capacity = workers * max(self._most / full_s, 1 / self._one_s)

    def time_s(self, rate: float, ticks: float) -> float:
        """From a prompt's arrival to the end of its prefill. `rate` is the pool's, and below its capacity."""
        rate, capacity = rate / self.workers, self.capacity / self.workers
        # A step holds the prompts that came during the one before.
        prompts = rate * (self._one_s - self._each_s) / max(1 - rate * self._each_s, 1e-9)
        prompts = min(max(1.0, prompts), self._most)
        step_s = self._one_s + (prompts - 1) * self._each_s
        # Prompts that share a step are served as by several servers, but only once the step under way has ended.
        servers, busy = capacity * self._one_s, math.pow(min(1.0, rate * step_s / prompts), math.sqrt(ticks))
        return step_s + (1 - 1 / servers) * busy * step_s / 2 + queue_wait_s(rate, capacity, servers, ticks)


class Pools:
    """Both pools under requests of one shape. Rates are summed over all workers, and a batch is one decode worker's."""

    def __init__(self, deployment: Deployment, prefill: Replica, decode: Replica, workload: Workload) -> None:
        prefillers = prefill_pool(deployment)
        self._prefill, self._decode = _PrefillPool(prefill, prefillers.replicas), decode
        self._decoders, self._workload = deployment.decoders, workload
        self._prefill_gpu_share = prefillers.gpus / deployment.gpus
        self._outside_s = prefill.front_s + kv_transfer_s(deployment, workload.prompt_tokens) + decode.front_s
        self.prefill_req_s, self.decode_req_s = self._prefill.capacity, self._rate(decode.room)

    def outcome(self) -> OperatingPoint:
        """What falls to one decode worker."""
        load = self._workload
        if load.load in ("closed", "static"):
            rounds = 1.0 if load.load == "static" else load.requests_per_client or math.inf
            return self._closed(max(1.0, load.concurrency or 1.0), 1 / max(1.0, rounds))
        capacity = min(self.prefill_req_s, self.decode_req_s)
        if load.load == "open" and (load.rate or 0.0) < capacity:
            return self._open(load.rate or 0.0)
        batch = self._batch_at(capacity, 0.0)
        ttft_s = math.inf if load.load == "open" else self._ttft_s(0.0, 1.0, self._step_s(batch), 0.0)
        return self._outcome(batch, capacity, ttft_s, saturated=True)

    def _step_s(self, batch: float) -> float:
        return self._decode.cycle(min(max(1.0, batch), self._decode.room), 0).duration_s

    def _rate(self, batch: float, own: float = 0.0) -> float:
        """The rate that keeps this mean batch, by Little's law. A request finds the batch, and adds `own` to it."""
        return self._decoders * batch / (self._decode.output * self._step_s(batch + own))

    def _batch_at(self, rate: float, own: float) -> float:
        found = largest(lambda batch: self._rate(batch, own) <= rate, _LEAST_BATCH, self._decode.room, _PRECISION)
        return found or _LEAST_BATCH

    def _ttft_s(self, rate: float, ticks: float, step_s: float, busy: float) -> float:
        """TTFT where the decode worker has room: the step under way, if it is `busy`, and then the request's own."""
        steps = 1 + min(1.0, busy) * (0.5 + self._decode.wait_steps)
        return self._outside_s + self._prefill.time_s(rate, ticks) + steps * step_s

    def _ticks(self, workers: int) -> float:
        load = self._workload
        even = load.arrivals == "constant" if load.load == "open" else load.equal_lengths
        return MOST_TICKS if even else min(workers, MOST_TICKS)

    def _open(self, rate: float) -> OperatingPoint:
        decode, ticks = self._decode, self._ticks(self._decoders)
        own = (1 + 1 / ticks) / 2
        batch = self._batch_at(rate, own)
        ttft_s = self._ttft_s(rate, self._ticks(self._prefill.workers), self._step_s(batch + own), batch)
        servers = decode.room * self._step_s(decode.room) / self._step_s(1)  # a batch runs faster as it empties
        ttft_s += queue_wait_s(rate / self._decoders, self.decode_req_s / self._decoders, servers, ticks)
        return self._outcome(batch + own, rate, ttft_s, saturated=False)

    def _closed(self, clients: float, first_round: float) -> OperatingPoint:
        """The batch at which every client is either decoding or waiting for its first token."""
        ticks, others = self._ticks(self._prefill.workers), 1 - 1 / clients
        # All clients start at once, so in the first round a prompt waits for half of the others.
        first_s = (
            self._ttft_s(0.0, ticks, 0.0, 0.0) + max(0.0, clients - self._prefill.workers) / 2 / self.prefill_req_s
        )
        steps = self._decode.output

        def enough_clients(batch: float) -> bool:
            step_s = self._step_s(batch)
            if (rate := self._decoders * batch / (steps * step_s)) >= self.prefill_req_s:
                return False
            steady_s = self._ttft_s(others * rate, ticks, step_s, others * batch)
            return rate * (steady_s + first_round * (first_s + step_s - steady_s) + (steps - 1) * step_s) <= clients

        batch = largest(enough_clients, _LEAST_BATCH, self._decode.room, _PRECISION) or _LEAST_BATCH
        rate = self._rate(batch)
        ttft_s = clients / rate - (self._decode.output - 1) * self._step_s(batch)
        return self._outcome(
            batch, rate, ttft_s, saturated=batch >= self._decode.room and clients > self._decoders * batch
        )

    def _outcome(self, batch: float, rate: float, ttft_s: float, *, saturated: bool) -> OperatingPoint:
        prefill_s = self._prefill_gpu_share * self._decoders / self.prefill_req_s
        return OperatingPoint(batch, rate / self._decoders, ttft_s, self._step_s(batch), prefill_s, saturated)
