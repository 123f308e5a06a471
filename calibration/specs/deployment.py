"""The things that the model reasons about: a card, a model's shape, a deployment and a workload."""

from typing import Literal

from msgspec import Struct


class Gpu(Struct, frozen=True, kw_only=True):
    """One card's data sheet. Peaks are dense, never sparse."""

    id: str
    device_names: tuple[str, ...] = ()  # exactly as the driver reports them
    flops_per_s: dict[str, float]  # by arithmetic: bf16, fp16, fp8, fp4 or fp32; absent where the card lacks it
    bandwidth_bytes_per_s: float
    memory_label_gb: float
    memory_bytes: int  # real bytes: an "80 GB" H100 has 85.5e9
    link_bytes_per_s: float | None = None  # NVLink, one direction
    power_w: float | None = None
    compute_capability: str | None = None  # such as "9.0"
    l2_bytes: int | None = None
    bus_bits: int | None = None
    memory_clock_hz: float | None = None
    unverified: tuple[str, ...] = ()  # figures of the data sheet that are unconfirmed or in dispute
    source: str = ""


class ModelShape(Struct, frozen=True, kw_only=True):
    """A decoder-only transformer."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int  # of a gated MLP, which has three matrices
    vocab: int
    tied_embeddings: bool = False
    experts: int = 0
    active_experts: int = 0
    shared_experts: int = 0
    moe_intermediate: int = 0
    dense_layers: int = 0  # layers of a mixture of experts that have none
    q_lora_rank: int = 0
    kv_lora_rank: int = 0  # above 0 for latent attention
    qk_rope_head_dim: int = 0
    sliding_window: int = 0
    sliding_layers: int = 0


class Deployment(Struct, frozen=True, kw_only=True):
    """A model on cards under an engine. None leaves a limit to the engine's default."""

    model: ModelShape
    gpu: Gpu
    dtype: str  # of the weights
    kv_dtype: str
    tp: int = 1
    replicas: int = 1
    engine: str | None = None
    max_batch: int | None = None
    max_step_tokens: int | None = None
    kv_tokens: int | None = None  # of one replica
    chunked_prefill: bool | None = None
    gpu_memory_utilization: float | None = None  # the share of a GPU's memory that the engine may use
    engine_version: str | None = None  # such as "0.19.0"; None is a current release


class Workload(Struct, frozen=True, kw_only=True):
    """Mean lengths and a load, summed over replicas. `open` has a rate; `closed` and `static` have a concurrency."""

    prompt_tokens: float
    output_tokens: float
    load: Literal["open", "closed", "static", "offline"]
    concurrency: float | None = None
    rate: float | None = None
    arrivals: Literal["poisson", "constant"] = "poisson"
    # Of a closed loop. Clients whose requests are all alike stay bunched together. All of them start at once, and in
    # a short test that first burst weighs on the means; None is the steady state.
    equal_lengths: bool = False
    requests_per_client: float | None = None
