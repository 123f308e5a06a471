"""The time of one engine step: a roofline over its bytes and FLOPs, plus fixed costs and communication."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from roofcal.calibration.model import counts, speculation
from roofcal.calibration.model.memory import step_limits
from roofcal.calibration.model.network import traffic
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import peak_flops_per_s, unquantised
from roofcal.calibration.specs.engines import engine_of
from roofcal.results.schema.factors import FACTORS, EngineFactors
from roofcal.results.schema.factors import Factors as Factors
from roofcal.results.schema.findings import exact

# A piece of a prompt: tokens already cached, new tokens, and whether it ends the prompt and so samples a token.
Chunk = tuple[float, float, bool]
StepTimer = Callable[[float, float, Sequence[Chunk]], float]


FACTOR_NAMES = tuple(FACTORS)


def central(fitted: EngineFactors) -> Factors:
    return Factors(**{name: getattr(fitted, name).value for name in FACTOR_NAMES})


def draws(fitted: EngineFactors) -> list[Factors]:
    """The fit's parameter sets. A parameter that has no draws keeps its central value; a fit with none gives []."""
    columns = {name: values for name, values in fitted.draws.items() if name in FACTOR_NAMES}
    base = {name: getattr(fitted, name).value for name in FACTOR_NAMES}
    return [Factors(**base | dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=False)]


def stated(factors: Factors) -> EngineFactors:
    """Factors that were given rather than fitted, and so have no interval."""
    return EngineFactors(**{name: exact(getattr(factors, name)) for name in FACTOR_NAMES})  # type: ignore[arg-type]


def front_end_s(factors: Factors, prompt_tokens: float) -> float:
    """The time that parsing and tokenising add to a request. It holds no GPU."""
    return factors.request_overhead_s + factors.prompt_token_overhead_s * prompt_tokens


class _CacheCost(NamedTuple):
    """A `counts.CacheGroup` in seconds: to read a token, and to compute a query-key pair."""

    window: float
    reach: float
    token_s: float
    decode_pair_s: float
    prefill_pair_s: float


def _busiest(sequences: float, groups: int) -> float:
    """The most sequences in one of so many groups, which the engine keeps even."""
    return max(min(sequences, 1.0), sequences / groups)


class _Prefill(NamedTuple):
    """The prompts of a step, with the memory time and compute time of their attention."""

    prompts: float
    tokens: float
    memory_s: float
    compute_s: float

    def busiest(self, groups: int, budget_tokens: float, *, divisible: bool, balance: float = 0.0) -> "_Prefill":
        """The part that falls to the busiest of so many groups: an even share and one prompt more, within its budget.

        Only where prompts are `divisible` do the chunks of one go to several groups. `balance` is the share of that
        unevenness that the engine avoids.
        """
        if not self.tokens:
            return self
        one = 1 / max(1.0, self.prompts)
        within_budget = max(budget_tokens / self.tokens, 1 / groups, 0.0 if divisible else one)
        share = min(1 / groups + (1 - 1 / groups) * one * (1 - balance), within_budget)
        return _Prefill(*(share * value for value in self))


_NO_PREFILL = _Prefill(0.0, 0.0, 0.0, 0.0)


class Steps:
    """The cost of each kind of work on one replica, worked out once so that a step takes microseconds to time.

    A step computes `queries` tokens of each decoding sequence: by default one, and any drafts that it verifies.
    Attention ranks take it together, so the busiest one sets the pace.
    In a pipeline, it is one turn of the micro-batches, and lasts as long as the largest takes to pass every stage.
    """

    def __init__(self, deployment: Deployment, factors: Factors, queries: float | None = None) -> None:
        shape, gpu, dtype, tp = deployment.model, deployment.gpu, deployment.dtype, deployment.tp
        ranks, rank_gpus = deployment.attention_dp, deployment.attention_tp
        self._shape, self._skew, self._exposed = shape, factors.routing_skew, 1 - factors.overlap
        self._ranks, self._stages, self._balance = ranks, deployment.pp, factors.prefill_balance
        self._queries = queries or 1 + speculation.draft_tokens(deployment)
        self._draft = _Draft(deployment, factors) if deployment.draft_method else None
        self._rank_tokens = step_limits(deployment)[1] / ranks

        weight_byte_s = 1 / (gpu.bandwidth_bytes_per_s * tp * factors.bandwidth_efficiency)
        kv_byte_s = 1 / (gpu.bandwidth_bytes_per_s * rank_gpus * factors.kv_efficiency)
        self._weights_s = counts.streamed_weight_bytes(shape, dtype, 0, tp, ranks) * weight_byte_s
        self._experts_s = counts.expert_bytes(shape, dtype) * weight_byte_s / factors.expert_efficiency
        self._state_s = counts.state_bytes(shape) * kv_byte_s

        def flop_s(precision: str, gpus: int) -> float:
            return 1 / (peak_flops_per_s(gpu, precision) * gpus * factors.mfu)

        wide = unquantised(dtype)
        self._head_s = 2 * counts.vocab_params(shape) * flop_s(wide, rank_gpus)
        self._rank_compute_s, self._split_compute_s = counts.state_flops(shape) * flop_s(wide, rank_gpus), 0.0
        for part, precision, params, _ in counts.layer_weights(shape, dtype, tp, ranks):
            token_s = 2 * params * flop_s(precision, tp)
            if part == "experts":
                token_s *= shape.active_experts / shape.experts / factors.expert_mfu
            if part in counts.SPLIT_PARTS:
                self._split_compute_s += token_s
            else:
                self._rank_compute_s += token_s

        prefill_scale = factors.mfu / (factors.attention_mfu or factors.mfu)
        self._caches = []
        for group in counts.cache_groups(shape, deployment.kv_dtype, rank_gpus):
            pair_s = flop_s("fp8" if group.indexer else wide, rank_gpus)
            decode_s, prefill_s = group.decode_flops * pair_s, group.prefill_flops * pair_s * prefill_scale
            self._caches.append(
                _CacheCost(group.window, group.reach, group.bytes_per_token * kv_byte_s, decode_s, prefill_s)
            )

        sent = traffic(deployment, factors.allreduce_latency_s)
        activation_bytes = counts.activation_bytes_per_token(shape, dtype, tp, deployment.ep, ranks)
        activation_s = factors.activation_traffic * activation_bytes / gpu.bandwidth_bytes_per_s
        self._fixed_s = shape.layers * factors.layer_overhead_s + sent.fixed_s
        self._rank_token_s = ranks * activation_s + sent.rank_token_s
        self._decode_token_s, self._prefill_token_s = sent.decode_token_s, sent.prefill_token_s
        self._sequence_s, self._prefill_step_s = factors.sequence_overhead_s, factors.prefill_step_overhead_s
        self._launch_s = shape.layers * factors.layer_launch_s
        self._graphed_tokens = engine_of(deployment.engine).graphed_tokens(deployment)

    def step_s(self, sequences: float, context_tokens: float, chunks: Sequence[Chunk] = ()) -> float:
        """One step, given its decoding sequences, the sum of their cached tokens, and its prefill chunks."""
        new_tokens = memory_s = compute_s = 0.0
        for cached, new, samples in chunks:
            chunk_memory_s, chunk_compute_s = self._chunk(cached, new)
            new_tokens += new
            memory_s += chunk_memory_s
            compute_s += chunk_compute_s + self._head_s * samples
        context = context_tokens / sequences if sequences else 0.0
        step_s = self._step_s(sequences, context, _Prefill(len(chunks), new_tokens, memory_s, compute_s), 0.0)
        return step_s + self._draft.step_s(sequences, context_tokens, chunks) if self._draft else step_s

    def mean_s(
        self, sequences: float, context: float, prompts: float = 0, prompt_tokens: float = 0, cached: float = 0
    ) -> float:
        """A step of sequences at one context, and of prompts that each compute `prompt_tokens` after `cached` ones.

        A part of a prompt is a mean chunk.
        """
        draft_s = self._draft.mean_s(sequences, context, prompts, prompt_tokens, cached) if self._draft else 0.0
        if not prompts:
            return draft_s + self._step_s(sequences, context, _NO_PREFILL, 0.0)
        memory_s, compute_s = self._chunk(cached, prompt_tokens)
        prefill = _Prefill(prompts, prompts * prompt_tokens, prompts * memory_s, prompts * (compute_s + self._head_s))
        return draft_s + self._step_s(sequences, context, prefill, 3 * math.sqrt(sequences))

    def decode_is_compute_bound(self, sequences: float, context: float) -> bool:
        batch = _busiest(sequences, self._stages)
        memory_s, compute_s = self._roofline(batch * self._queries, _busiest(batch, self._ranks), context, _NO_PREFILL)
        return compute_s > memory_s

    def _chunk(self, cached: float, new: float) -> tuple[float, float]:
        """The memory time and compute time of a prefill chunk's attention.

        Its queries choose different tokens, so even sparse attention reads all that the layer keeps.
        """
        memory_s, compute_s = 2 * self._state_s, 0.0
        for window, reach, token_s, _, pair_s in self._caches:
            memory_s += token_s * ((cached if cached < window else window) + new)
            compute_s += pair_s * counts.attended_pairs(cached, new, reach)
        return memory_s, compute_s

    def _step_s(self, sequences: float, context: float, prefill: _Prefill, scatter: float) -> float:
        """`scatter` is the range of the batch about `sequences`, where that is a mean."""
        if self._stages > 1:
            sequences = _busiest(sequences, self._stages)
            prefill = prefill.busiest(self._stages, self._ranks * self._rank_tokens, divisible=True)
        rank_sequences, rank_prefill = sequences, prefill
        if self._ranks > 1:
            rank_sequences = _busiest(sequences, self._ranks)
            # A busy engine can hold a prompt back until other ranks have one too. An idle one has none to wait for.
            balance = self._balance * sequences / (sequences + self._ranks)
            rank_prefill = prefill.busiest(self._ranks, self._rank_tokens, divisible=False, balance=balance)
        decoded, rank_tokens = sequences * self._queries, rank_sequences * self._queries + rank_prefill.tokens

        memory_s, compute_s = self._roofline(decoded + prefill.tokens, rank_sequences, context, rank_prefill)
        longer_s, shorter_s = (memory_s, compute_s) if memory_s > compute_s else (compute_s, memory_s)
        total_s = longer_s + self._exposed * shorter_s + self._fixed_s
        total_s += self._sequence_s * (rank_sequences + rank_prefill.prompts) + self._rank_token_s * rank_tokens
        total_s += self._decode_token_s * decoded + self._prefill_token_s * prefill.tokens
        total_s += self._prefill_step_s if prefill.prompts else 0.0
        # The share of such steps that outgrow the largest CUDA graph.
        eager = 0.5 + (rank_tokens - self._graphed_tokens - 0.5) / (1 + scatter)
        if prefill.prompts and eager > 0 and self._launch_s:
            # Without a graph the host launches each kernel, and the slower of the two sets the pace. That is the
            # host for some kernels and the GPU for others, so the corner is rounded: a 4-norm.
            eager_s = math.sqrt(math.hypot(total_s * total_s, self._launch_s * self._launch_s))
            return eager_s if eager >= 1 else total_s + eager * (eager_s - total_s)
        return total_s

    def _roofline(self, tokens: float, sequences: float, context: float, prefill: _Prefill) -> tuple[float, float]:
        """The memory time and the compute time. `tokens` are those of all ranks, and the rest the busiest rank's."""
        queries = sequences * self._queries
        # A recurrent state is read once, and written after each query.
        memory_s = prefill.memory_s + self._weights_s + self._state_s * (sequences + queries)
        compute_s = prefill.compute_s + self._split_compute_s * tokens + self._head_s * queries
        compute_s += self._rank_compute_s * (queries + prefill.tokens)
        if self._experts_s:
            memory_s += self._experts_s * counts.experts_touched(self._shape, tokens, self._skew)
        if sequences:
            for _, reach, token_s, pair_s, _ in self._caches:
                read = sequences * (context + 1 if context + 1 < reach else reach)
                memory_s += token_s * read
                compute_s += pair_s * (read - sequences / 2) * self._queries
        return memory_s, compute_s


class _Draft:
    """The time that drafting adds to a step.

    The draft model's first pass takes in all the tokens of the step, prompts too. Each later one adds a level.
    """

    def __init__(self, deployment: Deployment, factors: Factors) -> None:
        tokens, depth = speculation.draft_tokens(deployment), speculation.draft_steps(deployment)
        model = speculation.draft_deployment(deployment)
        self._passes = model and (Steps(model, factors, depth + 1), Steps(model, factors, tokens / depth))
        self._later, self._overhead_s = depth - 1, factors.draft_overhead_s * (depth if model else 1)

    def step_s(self, sequences: float, context_tokens: float, chunks: Sequence[Chunk]) -> float:
        if not self._passes:
            return self._overhead_s
        first, later = self._passes
        later_s = later.step_s(sequences, context_tokens) if self._later and sequences else 0.0
        return self._overhead_s + first.step_s(sequences, context_tokens, chunks) + self._later * later_s

    def mean_s(self, sequences: float, context: float, *prompts: float) -> float:
        if not self._passes:
            return self._overhead_s
        first, later = self._passes
        later_s = later.mean_s(sequences, context) if self._later and sequences else 0.0
        return self._overhead_s + first.mean_s(sequences, context, *prompts) + self._later * later_s


def step_timer(deployment: Deployment, factors: Factors) -> StepTimer:
    return Steps(deployment, factors).step_s
