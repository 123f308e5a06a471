"""What the GPUs of a replica send each other in a step: over NVLink within a node, and over the network beyond it."""

import math
from typing import NamedTuple

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.calibration.specs.dtypes import bytes_per_weight, unquantised
from roofcal.calibration.specs.pools import prefill_pool

# GPUs without NVLink talk over PCIe 4.0 x16.
_PCIE_BYTES_PER_S = 31.5e9
# The median share of the link's rate in NVIDIA's all-reduce timings of 4 to 128 MiB (aiconfigurator-core 0.12.0).
_LINK_EFFICIENCY = 0.54
# Each GPU is taken to have a 400 Gb/s adapter of its own, as in a DGX H100, and to reach 90% of that rate.
NETWORK_BYTES_PER_S = 0.9 * 50e9
_NETWORK_LATENCY_S = 20e-6  # that crossing nodes adds to a collective; a round figure


class CommunicationTime(NamedTuple):
    """The time that communication adds to a step."""

    fixed_s: float
    rank_token_s: float  # for each token of the busiest attention rank
    decode_token_s: float  # for each token of any rank
    prefill_token_s: float


def nvlink_gpus(gpu: Gpu) -> int:
    """How many GPUs reach each other without the network: a node's, or an NVL72 rack's."""
    return 72 if gpu.id.startswith("gb") else 8


def traffic(deployment: Deployment, latency_s: float) -> CommunicationTime:
    """Add up a step's collectives. `latency_s` is that of one within a node.

    Each block ends in an all-reduce among the GPUs that split it. Under DP attention, an MLP or a mixture instead
    gathers the tokens of all ranks and sends the results back.
    """
    shape, gpu, tp = deployment.model, deployment.gpu, deployment.tp
    token_bytes = shape.hidden * bytes_per_weight(unquantised(deployment.dtype))
    mixtures, mlps = counts.mlp_blocks(shape) if deployment.attention_dp > 1 else (0, 0)
    reduced = counts.blocks(shape) - mixtures - mlps
    fixed_s = reduced * _latency_s(gpu, deployment.attention_tp, latency_s)
    fixed_s += 2 * (mixtures + mlps) * _latency_s(gpu, tp, latency_s)
    rank_token_s = reduced * _round_trip_s(gpu, deployment.attention_tp, token_bytes)

    nodes = _nodes(gpu, tp)
    gpus_reached, nodes_reached = (_reached(shape.active_experts, min(deployment.ep, count)) for count in (tp, nodes))
    gathered_s = mlps * _round_trip_s(gpu, tp, token_bytes)
    # Prefill kernels send a token to each node once, and spread it by NVLink. Decode kernels skip that hop.
    direct = gpus_reached * tp / nodes if deployment.ep > 1 else nodes_reached
    decode_s, prefill_s = (
        gathered_s + mixtures * _round_trip_s(gpu, tp, token_bytes, gpus_reached, copies)
        for copies in (direct, nodes_reached)
    )

    hops, crossings = deployment.pp - 1, min(deployment.pp - 1, _nodes(gpu, deployment.replica_gpus) - 1)
    fixed_s += hops * latency_s + crossings * _NETWORK_LATENCY_S
    # A stage passes on the hidden state and the residual, and each of its GPUs sends a part.
    hop_s = 2 * token_bytes / tp * ((hops - crossings) / _link_bytes_per_s(gpu) + crossings / NETWORK_BYTES_PER_S)
    return CommunicationTime(fixed_s, rank_token_s, decode_s + hop_s, prefill_s + hop_s)


def kv_transfer_s(deployment: Deployment, prompt_tokens: float) -> float:
    """The time to send a prompt's KV cache from a prefill worker's attention rank to a decode worker's.

    Each receiving GPU gets its own part, copies included, and the side with fewer GPUs sets the pace. Pools that
    fit one node together use its NVLink.
    """
    size_bytes = counts.kv_bytes(deployment.model, deployment.kv_dtype, prompt_tokens, deployment.attention_tp)
    links = min(prefill_pool(deployment).attention_tp, deployment.attention_tp)
    near = _nodes(deployment.gpu, deployment.gpus // deployment.replicas) == 1
    return size_bytes / links / (_link_bytes_per_s(deployment.gpu) if near else NETWORK_BYTES_PER_S)


def _nodes(gpu: Gpu, gpus: int) -> int:
    return math.ceil(gpus / nvlink_gpus(gpu))


def _link_bytes_per_s(gpu: Gpu) -> float:
    return (gpu.link_bytes_per_s or _PCIE_BYTES_PER_S) * _LINK_EFFICIENCY


def _latency_s(gpu: Gpu, gpus: int, latency_s: float) -> float:
    return (gpus > 1) * latency_s + (_nodes(gpu, gpus) > 1) * _NETWORK_LATENCY_S


def _reached(active_experts: int, groups: int) -> float:
    """The share of so many groups of experts that hold one of a token's experts."""
    return float(1 - (1 - 1 / groups) ** active_experts)


def _round_trip_s(gpu: Gpu, gpus: int, size_bytes: float, reached: float = 1.0, node_copies: float = 1.0) -> float:
    """The time to send bytes to a share `reached` of the GPUs, and to sum their answers. With all, it is an all-reduce.

    Each other node gets `node_copies` copies, which its adapters share.
    """
    nodes = _nodes(gpu, gpus)
    local = gpus / nodes
    link_s = reached * (local - 1) / local / _link_bytes_per_s(gpu)
    network_s = node_copies * (nodes - 1) / nodes / local / NETWORK_BYTES_PER_S
    return 2 * size_bytes * (link_s + network_s)
