"""The time of one engine step: a roofline over its bytes and FLOPs, plus fixed costs and all-reduce."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, peak_flops_per_s, unquantised
from roofcal.calibration.specs.engines import engine_of
from roofcal.results.schema.factors import FACTORS, EngineFactors
from roofcal.results.schema.factors import Factors as Factors
from roofcal.results.schema.findings import exact

# GPUs without NVLink talk over PCIe 4.0 x16.
_PCIE_BYTES_PER_S = 31.5e9
# The median share of the link's rate in NVIDIA's all-reduce timings of 4 to 128 MiB (aiconfigurator-core 0.12.0).
_LINK_EFFICIENCY = 0.54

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


class Steps:
    """The cost of each kind of work on one replica, worked out once so that a step takes microseconds to time."""

    def __init__(self, deployment: Deployment, factors: Factors) -> None:
        shape, gpu, dtype, tp = deployment.model, deployment.gpu, deployment.dtype, deployment.tp
        self._shape, self._skew, self._exposed = shape, factors.routing_skew, 1 - factors.overlap

        weight_byte_s = 1 / (gpu.bandwidth_bytes_per_s * tp * factors.bandwidth_efficiency)
        kv_byte_s = 1 / (gpu.bandwidth_bytes_per_s * tp * factors.kv_efficiency)
        self._weights_s = counts.streamed_weight_bytes(shape, dtype, 0, tp) * weight_byte_s
        self._experts_s = counts.expert_bytes(shape, dtype) * weight_byte_s
        self._state_s = 2 * counts.state_bytes(shape) * kv_byte_s

        def flop_s(precision: str) -> float:
            return 1 / (peak_flops_per_s(gpu, precision) * tp * factors.mfu)

        wide = unquantised(dtype)
        self._head_s = 2 * counts.vocab_params(shape) * flop_s(wide)
        self._layers_token_s = counts.state_flops(shape) * flop_s(wide)
        for part, precision, params, _ in counts.layer_weights(shape, dtype, tp):
            used = shape.active_experts / shape.experts if part == "experts" else 1
            self._layers_token_s += 2 * params * used * flop_s(precision)

        prefill_scale = factors.mfu / (factors.attention_mfu or factors.mfu)
        self._caches = []
        for group in counts.cache_groups(shape, deployment.kv_dtype, tp):
            pair_s = flop_s("fp8" if group.indexer else wide)
            decode_s, prefill_s = group.decode_flops * pair_s, group.prefill_flops * pair_s * prefill_scale
            self._caches.append(
                _CacheCost(group.window, group.reach, group.bytes_per_token * kv_byte_s, decode_s, prefill_s)
            )

        latency_s, wire_token_s = _allreduce_costs(deployment, factors)
        activation_bytes = factors.activation_traffic * counts.activation_bytes_per_token(shape, dtype, tp)
        self._fixed_s = shape.layers * factors.layer_overhead_s + latency_s
        self._token_s = activation_bytes / gpu.bandwidth_bytes_per_s + wire_token_s
        self._sequence_s = factors.sequence_overhead_s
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
        memory_s, compute_s = self._roofline(sequences, context_tokens, new_tokens, memory_s, compute_s)
        eager = bool(chunks) and sequences + new_tokens > self._graphed_tokens
        return self._total_s(memory_s, compute_s, sequences + len(chunks), sequences + new_tokens, eager)

    def mean_s(self, sequences: float, context: float, prompts: float = 0, prompt_tokens: float = 0) -> float:
        """A step of sequences at one context and of prompts of one length. A part of a prompt is a mean chunk."""
        new_tokens = prompts * prompt_tokens
        memory_s, compute_s = self._chunk(0, prompt_tokens) if prompts else (0.0, 0.0)
        memory_s, compute_s = self._roofline(
            sequences, sequences * context, new_tokens, prompts * memory_s, prompts * (compute_s + self._head_s)
        )
        # The batch varies about its mean, so near the largest graph only some of the steps outgrow it.
        beyond = sequences + new_tokens - self._graphed_tokens - 0.5
        eager = 0.5 + beyond / (1 + 3 * math.sqrt(sequences)) if prompts else 0.0
        return self._total_s(memory_s, compute_s, sequences + prompts, sequences + new_tokens, eager)

    def decode_is_compute_bound(self, sequences: float, context: float) -> bool:
        memory_s, compute_s = self._roofline(sequences, sequences * context, 0, 0, 0)
        return compute_s > memory_s

    def _chunk(self, cached: float, new: float) -> tuple[float, float]:
        """The memory time and compute time of a prefill chunk's attention.

        Its queries choose different tokens, so even sparse attention reads all that the layer keeps.
        """
        memory_s, compute_s = self._state_s, 0.0
        for window, reach, token_s, _, pair_s in self._caches:
            memory_s += token_s * ((cached if cached < window else window) + new)
            compute_s += pair_s * counts.attended_pairs(cached, new, reach)
        return memory_s, compute_s

    def _roofline(
        self, sequences: float, context_tokens: float, new_tokens: float, memory_s: float, compute_s: float
    ) -> tuple[float, float]:
        """Add the weights and the decoding sequences to the memory time and compute time of the prompts' attention."""
        tokens = sequences + new_tokens
        memory_s += self._weights_s + self._state_s * sequences
        compute_s += self._layers_token_s * tokens + self._head_s * sequences
        if self._experts_s:
            memory_s += self._experts_s * counts.experts_touched(self._shape, tokens, self._skew)
        if sequences:
            context = context_tokens / sequences + 1
            for _, reach, token_s, pair_s, _ in self._caches:
                read = sequences * (context if context < reach else reach)
                memory_s += token_s * read
                compute_s += pair_s * (read - sequences / 2)
        return memory_s, compute_s

    def _total_s(self, memory_s: float, compute_s: float, sequences: float, tokens: float, eager: float) -> float:
        """`eager` is the share of such steps that replay no CUDA graph."""
        longer_s, shorter_s = (memory_s, compute_s) if memory_s > compute_s else (compute_s, memory_s)
        total_s = longer_s + self._exposed * shorter_s + self._fixed_s
        total_s += self._sequence_s * sequences + self._token_s * tokens
        if eager > 0 and self._launch_s:
            # Without a graph the host launches each kernel, and the slower of the two sets the pace. That is the
            # host for some kernels and the GPU for others, so the corner is rounded: a 4-norm.
            eager_s = math.sqrt(math.hypot(total_s * total_s, self._launch_s * self._launch_s))
            return eager_s if eager >= 1 else total_s + eager * (eager_s - total_s)
        return total_s


def _allreduce_costs(deployment: Deployment, factors: Factors) -> tuple[float, float]:
    """The all-reduce time per step and per token. Each attention or MLP block reduces its output around a ring."""
    shape, tp = deployment.model, deployment.tp
    if tp == 1:
        return 0.0, 0.0
    sent_bytes = 2 * (tp - 1) / tp * shape.hidden * bytes_per_weight(unquantised(deployment.dtype))
    link_bytes_per_s = (deployment.gpu.link_bytes_per_s or _PCIE_BYTES_PER_S) * _LINK_EFFICIENCY
    blocks = counts.blocks(shape)
    return blocks * factors.allreduce_latency_s, blocks * sent_bytes / link_bytes_per_s


def step_timer(deployment: Deployment, factors: Factors) -> StepTimer:
    return Steps(deployment, factors).step_s
