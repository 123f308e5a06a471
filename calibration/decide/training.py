"""Training throughput: a forward and a backward pass cost three forward passes."""

import math

from msgspec import Struct

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Deployment, ModelShape
from roofcal.calibration.specs.dtypes import peak_flops_per_s

# Llama 3's pre-training reached 38 to 43% (Grattafiori et al., 2024).
DEFAULT_MFU = 0.4
# Mixed-precision Adam: 16-bit weights and gradients, and a 32-bit copy with two moments (Rajbhandari et al., ZeRO).
_STATE_BYTES_PER_PARAM = 16


class Training(Struct, frozen=True, kw_only=True):
    """`tok_s` is of all GPUs, after goodput. `min_gpus` hold the optimiser's state, with no room for activations."""

    gpus: int
    min_gpus: int
    state_bytes: int
    token_flops: float
    mfu: float
    goodput: float
    tok_s_per_gpu: float
    tok_s: float
    tokens: int | None
    days: float | None
    gpu_hours: float | None
    usd: float | None


def _token_flops(shape: ModelShape, sequence_tokens: int | None) -> float:
    """6N, or with a sequence length the layers, the output head and causal attention."""
    if sequence_tokens is None:
        return 6 * counts.active_params(shape)
    attention = counts.prefill_attention_flops(shape, sequence_tokens)
    return 6 * (counts.active_layer_params(shape) + counts.vocab_params(shape)) + 3 * attention / sequence_tokens


def train(
    deployment: Deployment,
    *,
    mfu: float,
    gpus: int,
    goodput: float,
    sequence_tokens: int | None,
    tokens: int | None,
    price: float | None,
) -> Training:
    flops = _token_flops(deployment.model, sequence_tokens)
    per_gpu = peak_flops_per_s(deployment.gpu, deployment.dtype) * mfu / flops
    gpu_hours = None if tokens is None else tokens / (per_gpu * goodput) / 3600
    state_bytes = _STATE_BYTES_PER_PARAM * counts.params(deployment.model)
    return Training(
        gpus=gpus,
        min_gpus=math.ceil(state_bytes / deployment.gpu.memory_bytes),
        state_bytes=state_bytes,
        token_flops=flops,
        mfu=mfu,
        goodput=goodput,
        tok_s_per_gpu=per_gpu,
        tok_s=per_gpu * gpus * goodput,
        tokens=tokens,
        days=gpu_hours and gpu_hours / gpus / 24,
        gpu_hours=gpu_hours,
        usd=gpu_hours and price and gpu_hours * price,
    )
