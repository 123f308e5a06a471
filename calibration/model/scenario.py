"""A deployment serving requests of one shape, under either model: what `predict`, `plan` and `check` question."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from msgspec import structs

from roofcal.calibration.model import closed_form, counts, first_order, memory, speculation
from roofcal.calibration.model.bisection import highest
from roofcal.calibration.model.closed_form import Prediction
from roofcal.calibration.model.step import Factors, step_timer
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.pools import prefill_pool

Bound = Literal["bandwidth", "compute", "capacity"]

IMPROVEMENT = 0.1
_SHORT_REPLY = 128  # tokens; see steady_run.py
_QUEUED = 4  # so many clients for each place keep the batch full


@dataclass(frozen=True)
class Scenario:
    """Loads are summed over replicas. Ask for them only where `max_batch` is above 0."""

    deployment: Deployment
    factors: Factors
    prompt_tokens: float
    output_tokens: float
    first_order: bool = False
    cached_share: float = 0.0
    prefix_tokens: float = 0.0

    @cached_property
    def max_batch(self) -> int:
        """Of one replica. 0 where the weights and one request do not fit."""
        if self.first_order:
            return first_order.batch_cap(self.deployment, self.prompt_tokens, self.output_tokens)
        if not memory.fits(self.deployment, self.prompt_tokens + self.output_tokens):
            return 0
        return closed_form.batch_cap(self.deployment, self.prompt_tokens, self.output_tokens, self.prefix_tokens)

    @property
    def max_concurrency(self) -> int:
        return self.max_batch * self.deployment.decoders

    @property
    def context(self) -> float:
        return first_order.mean_context(self.prompt_tokens, self.output_tokens)

    @property
    def memory(self) -> memory.Memory:
        if self.first_order:
            return first_order.memory(self.deployment)
        return memory.memory(memory.misfit_pool(self.deployment, self.prompt_tokens + self.output_tokens))

    @property
    def kv_bytes_per_token(self) -> float:
        if self.first_order:
            return first_order.kv_bytes_per_token(self.deployment)
        return counts.kv_bytes_per_token(self.deployment.model, self.deployment.kv_dtype, self.deployment.attention_tp)

    @property
    def acceptance_length(self) -> float:
        return speculation.acceptance_length(self.deployment, self.factors, self.output_tokens)

    @property
    def stream_tok_s(self) -> float:
        """Decode speed with the server to oneself."""
        if self.first_order:
            return 1 / max(first_order.step_times(self.deployment, self.factors, 1, self.context))
        return self.acceptance_length / step_timer(self.deployment, self.factors)(1, self.context, ())

    @property
    def prefill_tok_s(self) -> float:
        """Of one prompt on one replica."""
        if self.first_order:
            return self.prompt_tokens / first_order.prefill_s(self.deployment, self.factors, self.prompt_tokens)
        return self.prompt_tokens / step_timer(prefill_pool(self.deployment), self.factors)(
            0, 0, [(0, self.prompt_tokens, True)]
        )

    @cached_property
    def peak(self) -> Prediction:
        """The closed loop with the most throughput, which can be below a full batch: large steps have no graph."""
        if self.first_order:
            return self.at(concurrency=self.max_concurrency)
        queued = _QUEUED * self.max_concurrency
        return self.at(concurrency=highest(lambda clients: self.at(concurrency=clients).req_s, 1, queued))

    def at(self, *, concurrency: float | None = None, rate: float | None = None) -> Prediction:
        """A closed loop of clients, or Poisson arrivals that go to the replicas round-robin."""
        workload = self.workload(concurrency, rate)
        if self.first_order:
            return first_order.predict(self.deployment, self.factors, workload)
        return self._predictor.predict(workload)

    def refined(self, point: Prediction, load: Workload) -> Prediction:
        """The closed form's `point` for a load, with the TPOT of short replies taken from a simulation."""
        alone = load.concurrency is not None and load.concurrency < 2 * self.deployment.replicas
        unsound = 2 <= self.output_tokens <= _SHORT_REPLY and not (self.first_order or point.saturated or alone)
        if not unsound or self.deployment.prefill_workers:
            return point
        from roofcal.calibration.model.steady_run import with_simulated_tpot  # numpy is slow to import

        return with_simulated_tpot(point, self.deployment, self.factors, load)

    @property
    def pool_req_s(self) -> tuple[float, float] | None:
        """The capacities of the prefill pool and of the decode pool, where they are separate."""
        pools = self._predictor.pools(self.workload(None, None))
        return (pools.prefill_req_s, pools.decode_req_s) if pools else None

    def workload(self, concurrency: float | None, rate: float | None) -> Workload:
        return Workload(
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            load="closed" if rate is None else "open",
            concurrency=concurrency,
            rate=rate,
            cached_share=self.cached_share,
            prefix_tokens=self.prefix_tokens,
        )

    def bound(self, point: Prediction) -> Bound:
        """The first order names the longer side of its decode step.

        In the full model, prefill and decode share their steps, so the ceiling is the one that it pays more to raise.
        """
        if self.first_order or point.bound == "capacity":
            return point.bound
        clients = min(max(1.0, point.concurrency), self.max_concurrency)
        memory_tok_s, compute_tok_s = (
            faster.at(concurrency=clients).output_tok_s for faster in (self.more_bandwidth, self.more_compute)
        )
        return "bandwidth" if memory_tok_s >= compute_tok_s else "compute"

    def scaled(self, names: tuple[str, ...], scale: float) -> "Scenario":
        values = {name: getattr(self.factors, name) * scale for name in names}
        return replace(self, factors=structs.replace(self.factors, **values))

    @cached_property
    def more_bandwidth(self) -> "Scenario":
        return self.scaled(("bandwidth_efficiency", "kv_efficiency"), 1 + IMPROVEMENT)

    @cached_property
    def more_compute(self) -> "Scenario":
        return self.scaled(("mfu",), 1 + IMPROVEMENT)

    @cached_property
    def _predictor(self) -> closed_form.Predictor:
        return closed_form.Predictor(self.deployment, self.factors)
