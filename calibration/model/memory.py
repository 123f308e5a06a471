"""Whether a deployment can run, and where the memory of one replica goes."""

from msgspec import Struct

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Deployment, ModelShape
from roofcal.calibration.specs.dtypes import DTYPES, bytes_per_weight, supports, unquantised
from roofcal.calibration.specs.engines import engine_of
from roofcal.results.errors import InputError

_PROFILED_TOKENS = 8192


class Memory(Struct, frozen=True, kw_only=True):
    """Bytes summed over the cards of one replica. `kv_bytes` is 0 where the model does not fit."""

    total_bytes: float
    weight_bytes: float
    activation_bytes: float
    reserve_bytes: float
    kv_bytes: float


def _activation_bytes(deployment: Deployment) -> float:
    """The peak of the largest step: the MLP's three intermediates, and the residual and its norm on every shard."""
    shape = deployment.model
    width = shape.moe_intermediate * (shape.active_experts + shape.shared_experts) or shape.intermediate
    elements = (deployment.max_step_tokens or _PROFILED_TOKENS) * (3 * width + 2 * shape.hidden * deployment.tp)
    return elements * bytes_per_weight(unquantised(deployment.dtype))


def memory(deployment: Deployment) -> Memory:
    rule = engine_of(deployment.engine).memory
    total = deployment.gpu.memory_bytes * deployment.tp
    weights = counts.stored_weight_bytes(deployment.model, deployment.dtype)
    activations = _activation_bytes(deployment)
    free = max(0.0, total - weights - activations)
    if deployment.kv_tokens is not None:
        kv = deployment.kv_tokens * counts.kv_bytes_per_token(deployment.model, deployment.kv_dtype, deployment.tp)
    elif rule.of == "free":
        kv = rule.share * free
    else:
        kv = max(0.0, free - (1 - rule.share) * total)
    return Memory(
        total_bytes=total,
        weight_bytes=weights,
        activation_bytes=activations,
        reserve_bytes=max(0.0, free - kv),
        kv_bytes=kv,
    )


def kv_capacity_tokens(deployment: Deployment) -> int:
    """Tokens that one replica caches in every layer: the server's own count where it is known."""
    if deployment.kv_tokens is not None:
        return deployment.kv_tokens
    per_token = counts.kv_bytes_per_token(deployment.model, deployment.kv_dtype, deployment.tp)
    return int(memory(deployment).kv_bytes / per_token)


def max_sequences(deployment: Deployment, context: float) -> int:
    """Sequences of this length that one replica's cache holds."""
    return int(kv_capacity_tokens(deployment) / counts.attended_tokens(deployment.model, context))


def splits(shape: ModelShape, tp: int) -> bool:
    """Whether the heads can be shared out. KV heads are divided, or copied once the shards outnumber them."""
    return tp >= 1 and shape.heads % tp == 0 and (shape.kv_heads % tp == 0 or tp % shape.kv_heads == 0)


def check_split(shape: ModelShape, tp: int, flag: str = "--tp") -> None:
    if not splits(shape, tp):
        sizes = ", ".join(str(size) for size in range(1, 65) if splits(shape, size))
        raise InputError(
            f"TP {tp} does not divide the {shape.heads} heads and {shape.kv_heads} KV heads of {shape.name}."
            f" Set {flag} to one of {sizes}."
        )


def check_deployment(deployment: Deployment) -> None:
    """Refuse a layout or a precision that no engine could start with."""
    check_split(deployment.model, deployment.tp)
    gpu = deployment.gpu
    if not supports(gpu, deployment.dtype):
        known = ", ".join(dtype for dtype in DTYPES if supports(gpu, dtype))
        raise InputError(f"{gpu.id} has no {deployment.dtype} peak on its data sheet. Use --dtype with one of {known}.")


def fits(deployment: Deployment, context: float = 1) -> bool:
    """Whether the weights leave room for one sequence of this length."""
    used = memory(deployment)
    return used.weight_bytes < used.total_bytes and max_sequences(deployment, context) >= 1


def require_fit(deployment: Deployment, context: float = 1) -> None:
    if fits(deployment, context):
        return
    used = memory(deployment)
    subject = f"{deployment.model.name} in {deployment.dtype}"
    cards = f"{deployment.tp} x {deployment.gpu.id}"
    if fits(deployment):
        raise InputError(
            f"a sequence of {context:,.0f} tokens does not fit the {kv_capacity_tokens(deployment):,}-token KV cache of"
            f" {subject} on {cards}. Shorten it, raise --tp or use --kv-dtype fp8."
        )
    raise InputError(
        f"{subject} does not fit {cards}: its weights take {used.weight_bytes / 1e9:,.1f} of"
        f" {used.total_bytes / 1e9:,.1f} GB, which leaves no room for the engine and a KV cache."
        " Raise --tp, or use a smaller --dtype or a larger --gpu."
    )
