"""Where the memory of one replica goes, and whether a deployment can start.

The fixed sizes here were read from vLLM's start-up logs on H100s. docs/model.md gives their source and the error.
"""

import math
from collections.abc import Callable, Iterator

from msgspec import Struct

from roofcal.calibration.model import counts, speculation
from roofcal.calibration.specs.deployment import Deployment, ModelShape
from roofcal.calibration.specs.dtypes import DTYPES, bytes_per_weight, supports, unquantised
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.engines.engine import GIB, MemoryRule
from roofcal.calibration.specs.facts import flag_of
from roofcal.calibration.specs.layers import AnyAttention, Attention, Experts, Mlp, Recurrent
from roofcal.calibration.specs.models import kinds_of
from roofcal.calibration.specs.pools import SIZES, pools
from roofcal.results.errors import InputError
from roofcal.results.schema.findings import Notice

# Of one GPU.
_DRIVER_BYTES = 0.46 * GIB  # CUDA sees 79.19 GiB of an H100's 79.65
_CONTEXT_BYTES = 0.5 * GIB  # the CUDA context, which exists before an engine starts counting
_LIBRARY_BYTES = 0.25 * GIB  # loaded kernels and cuBLAS
_NCCL_BYTES = 1.85 * GIB
_WORKSPACE_BYTES = 0.12 * GIB
_GRAPH_BYTES_PER_LAYER = 0.025 * GIB
# MXFP4 kernels pad an expert's input width, and each GPU's share of its intermediate width, to whole tiles.
_MXFP4_TILE = 256, 128


class Memory(Struct, frozen=True, kw_only=True):
    """Bytes summed over the GPUs of one replica. `kv_bytes` is 0 where the model does not fit.

    `reserve_bytes` is the rest: the driver, NCCL, CUDA graphs, and what the engine leaves unused.
    """

    total_bytes: float
    weight_bytes: float
    activation_bytes: float
    reserve_bytes: float
    kv_bytes: float


def _rule(deployment: Deployment) -> MemoryRule:
    return engine_of(deployment.engine).memory(deployment)


def _stage_share(deployment: Deployment) -> float:
    """The share of the layers that the largest pipeline stage has."""
    return math.ceil(deployment.model.layers / deployment.pp) / deployment.model.layers


def step_limits(deployment: Deployment) -> tuple[int, int]:
    """The most sequences and tokens in a step of all attention ranks. An engine's defaults are those of one rank."""
    default, ranks = engine_of(deployment.engine).scheduling(deployment.gpu), deployment.attention_dp
    return (
        deployment.max_batch or ranks * default.max_batch,
        deployment.max_step_tokens or ranks * default.max_step_tokens,
    )


def _gpu_weight_bytes(deployment: Deployment) -> float:
    """The weights that the fullest GPU loads. Each is taken to hold the whole vision tower."""
    shape, dtype, tp, ranks = deployment.model, deployment.dtype, deployment.tp, deployment.attention_dp
    loaded = counts.stored_weight_bytes(shape, dtype, tp, ranks)
    if shape.experts:
        sides = [(shape.experts, deployment.ep)]
        if dtype == "mxfp4":
            sides += zip((shape.hidden, shape.moe_intermediate * deployment.ep // tp), _MXFP4_TILE, strict=True)
        growth = math.prod(math.ceil(side / tile) * tile / side for side, tile in sides if side)
        loaded += (growth - 1) * counts.expert_bytes(shape, dtype)
    if deployment.pp > 1:  # the first stage has the embedding, and the last the output head
        table = ranks * counts.table_bytes(shape, dtype)
        loaded = (loaded - (2 - shape.tied_embeddings) * table) * _stage_share(deployment) + table
    loaded += speculation.draft_weight_bytes(deployment)
    return loaded / tp + shape.vision_params * bytes_per_weight(unquantised(dtype))


def _gpu_activation_bytes(deployment: Deployment, rule: MemoryRule) -> float:
    """One GPU's peak in the largest step: the larger of the forward pass and sampling, which is not sharded."""
    shape, tp, ranks = deployment.model, deployment.attention_tp, deployment.attention_dp
    sequences, tokens = (limit / ranks for limit in step_limits(deployment))  # of this GPU's rank
    sequences = min(sequences, tokens)
    element_bytes = bytes_per_weight(unquantised(deployment.dtype))
    mlp = experts = 0.0  # elements a token. The experts' workspace is kept, so it adds to either peak.
    for kind in kinds_of(shape):
        if isinstance(kind, Mlp):
            mlp = max(mlp, (2 + kind.gated) * kind.width / tp)
        elif isinstance(kind, Experts):
            experts = kind.active * ((1 + kind.gated) * kind.width / tp + (kind.latent or shape.hidden))
    forward = tokens * (mlp + 5 * shape.hidden) * element_bytes
    sampling = sequences * shape.vocab * (element_bytes + rule.sampler_bytes) + tokens * shape.hidden * element_bytes
    return max(forward, sampling) + tokens * experts * element_bytes + _WORKSPACE_BYTES


def _gpu_kv_bytes(deployment: Deployment, rule: MemoryRule, weights: float, activations: float) -> float:
    """The KV cache that the engine allocates on one GPU."""
    share = deployment.gpu_memory_utilization or rule.share
    visible = deployment.gpu.memory_bytes - _DRIVER_BYTES
    runtime = _LIBRARY_BYTES + _NCCL_BYTES * (deployment.replica_gpus > 1)
    graphs = _GRAPH_BYTES_PER_LAYER * deployment.model.layers * _stage_share(deployment)
    free = visible - _CONTEXT_BYTES - runtime - weights - activations - graphs
    if rule.of == "total":
        budget = share * visible - runtime - weights - activations - graphs * rule.counts_graphs
    elif rule.of == "static":
        budget = share * (visible - _CONTEXT_BYTES - runtime) - weights
    else:
        budget = share * free
    margin = max(GIB, 0.75 * activations) if rule.keeps_margin else 0.0
    return max(0.0, min(budget, free - margin))


def memory(deployment: Deployment) -> Memory:
    rule, gpus = _rule(deployment), deployment.replica_gpus
    weights, activations = _gpu_weight_bytes(deployment), _gpu_activation_bytes(deployment, rule)
    if deployment.kv_tokens is None:
        # The largest stage fills first, and the others' room goes unused.
        kv = _gpu_kv_bytes(deployment, rule, weights, activations) / (deployment.pp * _stage_share(deployment))
    else:
        kv = deployment.kv_tokens * slot_bytes(deployment) / gpus
    return Memory(
        total_bytes=deployment.gpu.memory_bytes * gpus,
        weight_bytes=weights * gpus,
        activation_bytes=activations * gpus,
        reserve_bytes=max(0.0, deployment.gpu.memory_bytes - weights - activations - kv) * gpus,
        kv_bytes=kv * gpus,
    )


def _token_bytes(deployment: Deployment) -> float:
    return counts.kv_bytes_per_token(deployment.model, deployment.kv_dtype, deployment.attention_tp)


def slot_bytes(deployment: Deployment) -> float:
    """The bytes that one token of `kv_capacity_tokens` takes, in the model's layers and in a draft's."""
    return _token_bytes(deployment) + speculation.draft_kv_bytes_per_token(deployment)


def kv_capacity_tokens(deployment: Deployment) -> int:
    """The size of one replica's KV cache, in tokens cached in every layer. A size that was given stands."""
    if deployment.kv_tokens is not None:
        return deployment.kv_tokens
    return int(memory(deployment).kv_bytes / slot_bytes(deployment))


def _pools(deployment: Deployment, rule: MemoryRule) -> tuple[float, float]:
    """The bytes a token in layers that keep the whole context, and the size of the other layers' pool against theirs.

    The second is 0 where the engine has one pool for both.
    """
    groups = counts.cache_groups(deployment.model, deployment.kv_dtype, deployment.attention_tp)
    growing = sum(group.bytes_per_token for group in groups if group.window == math.inf)
    if counts.state_bytes(deployment.model):
        return growing, rule.state_pool
    return growing, growing and rule.window_pool * (_token_bytes(deployment) / growing - 1)


def held_tokens(deployment: Deployment, context: float) -> float:
    """How much of `kv_capacity_tokens` one sequence takes: less than its length with windows, more with a state."""
    shape = deployment.model
    if not (shape.sliding_layers or shape.kinds):
        return context
    held = counts.kv_bytes(shape, deployment.kv_dtype, context, deployment.attention_tp)
    growing, other_pool = _pools(deployment, _rule(deployment))
    if other_pool:  # whichever pool fills first is the limit
        held = (1 + other_pool) * max(growing * context, (held - growing * context) / other_pool)
    held += speculation.draft_tokens(deployment) * counts.state_bytes(shape)  # to go back to, if a draft is rejected
    return held / _token_bytes(deployment)


def reported_kv_tokens(deployment: Deployment, tokens: int, context: int | None = None) -> int:
    """Convert a server's own count of KV tokens to tokens cached in every layer. They differ only where layers do.

    `context` is the sequence length at which the count already allows for windows and states, if it does.
    """
    shape, rule, token_bytes = deployment.model, _rule(deployment), _token_bytes(deployment)
    groups = counts.cache_groups(shape, deployment.kv_dtype, deployment.attention_tp)
    growing, other_pool = _pools(deployment, rule)
    if context:
        # A window also holds the tokens of the two steps that may be in flight.
        step = step_limits(deployment)[1] / deployment.attention_dp
        held = sum(group.bytes_per_token * min(context, group.window + 2 * step) for group in groups)
        counted_bytes = (held + counts.state_bytes(shape)) / context
    elif other_pool:
        counted_bytes = growing * (1 + other_pool)
    elif rule.grouped_blocks and 0 < growing < token_bytes:
        counted_bytes = min(growing, token_bytes - growing)
    else:
        return tokens
    return max(1, round(tokens * counted_bytes / token_bytes))


def max_sequences(deployment: Deployment, context: float) -> int:
    """How many sequences of this length one replica's cache holds. Each lies within one attention rank."""
    ranks = deployment.attention_dp
    return ranks * int(kv_capacity_tokens(deployment) / ranks / held_tokens(deployment, context))


def splits(shape: ModelShape, tp: int) -> bool:
    """Whether `tp` GPUs can divide the heads. KV heads are divided, or copied once the GPUs outnumber them."""
    return tp >= 1 and all(heads % tp == 0 or (copied and tp % heads == 0) for heads, _, copied in _heads(shape))


def _heads(shape: ModelShape) -> Iterator[tuple[int, str, bool]]:
    """Each number of heads that TP has to divide, its name, and whether they can be copied instead."""
    for kind in kinds_of(shape):
        if isinstance(kind, AnyAttention):
            yield kind.heads, "heads", False
        if isinstance(kind, Attention):
            yield kind.kv_heads, "KV heads", True
        if isinstance(kind, Recurrent):
            yield kind.heads, "recurrent heads", False
            yield kind.key_heads, "recurrent key heads", True


def check_split(shape: ModelShape, tp: int, flag: str = "--tp") -> None:
    if not splits(shape, tp):
        heads = " and ".join(dict.fromkeys(f"{count} {name}" for count, name, _ in _heads(shape)))
        sizes = ", ".join(str(size) for size in range(1, 65) if splits(shape, size))
        raise InputError(f"TP {tp} does not divide the {heads} of {shape.name}. Set {flag} to one of {sizes}.")


def check_layout(deployment: Deployment, name: Callable[[str], str] = flag_of) -> None:
    """Refuse a split among GPUs, or a draft, that cannot be made. `name` gives a field's flag or column."""
    speculation.check_draft(deployment, name)
    for prefix, pool in pools(deployment).items():
        _check_worker(pool, {size: name(prefix + size) for size in SIZES} | {"pp": name("pp")})


def _check_worker(deployment: Deployment, names: dict[str, str]) -> None:
    shape, tp, ep, ranks = deployment.model, deployment.tp, deployment.ep, deployment.attention_dp
    name = names.__getitem__
    for field, size in (("ep", ep), ("attention_dp", ranks)):
        if tp % size:
            raise InputError(
                f"{name(field)} {size} does not divide {name('tp')} {tp}, which counts all the GPUs that it spans."
                f" Set {name('tp')} to a multiple of {size}."
            )
    if ep > max(1, shape.experts):
        remedy = f"Lower {name('ep')}." if shape.experts else f"Leave {name('ep')} out."
        raise InputError(
            f"{name('ep')} {ep} needs {ep} experts, and {shape.name} has {shape.experts or 'none'}. {remedy}"
        )
    if deployment.pp > shape.layers:
        raise InputError(f"{name('pp')} {deployment.pp} is more stages than the {shape.layers} layers of {shape.name}.")
    check_split(shape, deployment.attention_tp, name("tp") + f" / {name('attention_dp')}" * (ranks > 1))


def block_misfit(deployment: Deployment) -> str | None:
    """Why a block-fp8 checkpoint would fail to load at this TP size, or None. A block's scale cannot be split."""
    scheme, tp = deployment.model.quantization, deployment.tp
    if tp == 1 or not scheme or not scheme.block or scheme.dtype != deployment.dtype:
        return None
    for kind in kinds_of(deployment.model):
        if isinstance(kind, Mlp | Experts):
            routed = isinstance(kind, Experts)
            block = min(scheme.block, _rule(deployment).expert_block or scheme.block) if routed else scheme.block
            ways = tp // deployment.ep if routed else deployment.attention_tp
            if kind.width % (block * ways):
                return (
                    f"each GPU would get {kind.width / ways:g} columns of {'an expert' if routed else 'an MLP'},"
                    f" and block fp8 needs a multiple of {block}"
                )
    return None


def check_deployment(deployment: Deployment) -> None:
    """Refuse a layout or a precision that no engine could start with."""
    check_layout(deployment)
    gpu = deployment.gpu
    if not supports(gpu, deployment.dtype):
        known = ", ".join(dtype for dtype in DTYPES if supports(gpu, dtype))
        raise InputError(f"{gpu.id} has no {deployment.dtype} peak on its data sheet. Use --dtype with one of {known}.")


def context_warnings(shape: ModelShape, tokens: float) -> list[Notice]:
    """Warn where a request of so many tokens, prompt and output, is longer than the model supports."""
    if not shape.context_tokens or tokens <= shape.context_tokens:
        return []
    message = f"A request of {tokens:,.0f} tokens exceeds the {shape.context_tokens:,}-token context of {shape.name}."
    return [Notice("beyond_context", f"{message} A server refuses it, unless RoPE scaling extends the context.")]


def split_warnings(deployment: Deployment) -> list[Notice]:
    """Warn where the checkpoint's quantisation blocks cannot be split among the GPUs."""
    if reason := block_misfit(deployment):
        remedy = "Lower --tp, or use expert parallelism with --ep."
        return [
            Notice(
                "block_split", f"{deployment.model.name} may fail to start at TP {deployment.tp}: {reason}. {remedy}"
            )
        ]
    return []


def fits(deployment: Deployment, context: float = 1) -> bool:
    """Whether the weights leave room for one sequence of this length."""
    if deployment.prefill_workers:
        return all(fits(pool, context) for pool in pools(deployment).values())
    used = memory(deployment)
    return used.weight_bytes < used.total_bytes and max_sequences(deployment, context) >= 1


def misfit_pool(deployment: Deployment, context: float = 1) -> Deployment:
    """The pool that has no room for a sequence of this length, or else the deployment itself."""
    return next((pool for pool in pools(deployment).values() if not fits(pool, context)), deployment)


def require_fit(deployment: Deployment, context: float = 1) -> None:
    if fits(deployment, context):
        return
    deployment = misfit_pool(deployment, context)
    used, gpus = memory(deployment), deployment.replica_gpus
    subject = f"{deployment.model.name} in {deployment.dtype}"
    hardware = f"{gpus} x {deployment.gpu.id}"
    if fits(deployment):
        ranks = deployment.attention_dp
        cache = f"{kv_capacity_tokens(deployment) // ranks:,}-token KV cache" + " of each attention rank" * (ranks > 1)
        raise InputError(
            f"a sequence of {context:,.0f} tokens does not fit the {cache} of"
            f" {subject} on {hardware}. Shorten it, raise --tp or use --kv-dtype fp8."
        )
    raise InputError(
        f"{subject} does not fit {hardware}: its weights take {used.weight_bytes / gpus / GIB:,.1f} of"
        f" {used.total_bytes / gpus / GIB:,.1f} GiB per GPU, which leaves no room for the engine and a KV cache."
        " Raise --tp or --gpu-memory-utilization, or use a smaller --dtype or a larger --gpu."
    )
