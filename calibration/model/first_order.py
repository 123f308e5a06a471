"""The textbook roofline, exactly as anyone can work it by hand. It has two factors and no fixed costs."""

import math

from roofcal.calibration.model import counts
from roofcal.calibration.model.bisection import largest
from roofcal.calibration.model.ceiling import nominal_bytes
from roofcal.calibration.model.closed_form import Prediction
from roofcal.calibration.model.memory import Memory
from roofcal.calibration.model.step import Factors
from roofcal.calibration.specs.deployment import Deployment, ModelShape, Workload
from roofcal.calibration.specs.dtypes import peak_flops_per_s

DEFAULTS = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)
_USABLE_SHARE = 0.9


def kv_bytes_per_token(deployment: Deployment) -> float:
    shape = deployment.model
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * nominal_bytes(deployment.kv_dtype)


def weight_bytes(deployment: Deployment) -> float:
    return counts.params(deployment.model) * nominal_bytes(deployment.dtype)


def token_flops(shape: ModelShape, context: float) -> float:
    return 2 * counts.active_params(shape) + 4 * shape.layers * context * shape.heads * shape.head_dim


def mean_context(prompt_tokens: float, output_tokens: float) -> float:
    return prompt_tokens + output_tokens // 2


def memory(deployment: Deployment) -> Memory:
    total = deployment.gpu.memory_label_gb * 1e9 * deployment.replica_gpus
    weights = weight_bytes(deployment)
    kv = max(0.0, _USABLE_SHARE * total - weights)
    if deployment.kv_tokens is not None and weights < total:
        kv = deployment.kv_tokens * kv_bytes_per_token(deployment)
    reserve = max(0.0, total - weights - kv)
    return Memory(total_bytes=total, weight_bytes=weights, activation_bytes=0.0, reserve_bytes=reserve, kv_bytes=kv)


def batch_cap(deployment: Deployment, prompt_tokens: float, output_tokens: float) -> int:
    """Of one replica. Only a limit that the user gives counts beside memory."""
    sequence_bytes = mean_context(prompt_tokens, output_tokens) * kv_bytes_per_token(deployment)
    held = int(memory(deployment).kv_bytes / sequence_bytes)
    return min(held, deployment.max_batch or held)


def _flops_per_s(deployment: Deployment, factors: Factors) -> float:
    return peak_flops_per_s(deployment.gpu, deployment.dtype) * deployment.replica_gpus * factors.mfu


def step_times(deployment: Deployment, factors: Factors, batch: float, context: float) -> tuple[float, float]:
    """The memory time and the compute time of a decode step, which takes the larger."""
    # Each micro-batch of a pipeline reads the weights, and with too few of them some stages idle.
    idle = deployment.pp / min(deployment.pp, max(1.0, batch))
    moved_bytes = deployment.pp * weight_bytes(deployment) + idle * batch * context * kv_bytes_per_token(deployment)
    bytes_per_s = deployment.gpu.bandwidth_bytes_per_s * deployment.replica_gpus * factors.bandwidth_efficiency
    return moved_bytes / bytes_per_s, idle * batch * token_flops(deployment.model, context) / _flops_per_s(
        deployment, factors
    )


def prefill_s(deployment: Deployment, factors: Factors, prompt_tokens: float) -> float:
    return prompt_tokens * token_flops(deployment.model, prompt_tokens / 2) / _flops_per_s(deployment, factors)


def predict(deployment: Deployment, factors: Factors, workload: Workload) -> Prediction:
    """`concurrency` is the clients, or the batch that sustains a rate. Clients beyond the largest batch wait."""
    prompt, output, replicas = workload.prompt_tokens, workload.output_tokens, deployment.replicas
    context = mean_context(prompt, output)
    cap = max(1, batch_cap(deployment, prompt, output))
    first_s = prefill_s(deployment, factors, prompt)

    def step(batch: float) -> tuple[float, float]:
        return step_times(deployment, factors, max(batch, 1), context)  # below 1, the GPU idles between requests

    def sustained(batch: float) -> float:
        return 1 / (first_s + output * max(step(batch)) / batch)

    if workload.rate is None:
        asked = cap * replicas if workload.concurrency is None else workload.concurrency
        replicas = min(replicas, math.ceil(asked))
        clients = asked / replicas
        saturated = clients > cap
    else:
        rate = workload.rate / replicas
        saturated = rate > sustained(cap)
        clients = largest(lambda batch: sustained(batch) <= rate, 1e-18, cap) or 1e-18
    batch = min(clients, cap)
    req_s = sustained(batch)
    share = req_s * first_s
    memory_s, compute_s = step(batch)
    return Prediction(
        concurrency=clients * replicas,
        req_s=req_s * replicas,
        output_tok_s=req_s * replicas * output,
        ttft_s=math.inf if saturated and workload.rate else first_s + (clients - batch) / req_s,
        tpot_s=max(memory_s, compute_s) / (1 - share),
        prefill_share=share,
        bound="capacity" if saturated else "bandwidth" if memory_s >= compute_s else "compute",
        saturated=saturated,
    )
