"""The things that the model reasons about: a GPU, a model's shape, a deployment and a workload."""

from typing import Literal

from msgspec import Struct

from roofcal.calibration.specs.layers import Kind, Part

Routing = Literal["round-robin", "session", "prefix"]
DraftMethod = Literal["mtp", "eagle", "eagle3", "ngram"]


class Gpu(Struct, frozen=True, kw_only=True):
    """A GPU's data sheet. Peaks are dense, never sparse."""

    id: str
    device_names: tuple[str, ...] = ()  # exactly as the driver reports them
    flops_per_s: dict[str, float]  # by arithmetic: bf16, fp16, fp8, fp4 or fp32; absent where the GPU lacks it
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


class Quantization(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a quantised checkpoint says of itself."""

    dtype: str  # of its experts, or of its MLPs where it has none
    kv_dtype: str | None = None  # None for 16 bits
    block: int = 0  # the side of a square of weights that share one scale
    int4_group: int = 0  # int4 weights that share one 16-bit scale, where that is not the usual 128
    exceptions: tuple[tuple[Part, str, float], ...] = ()  # a part, another precision, and the share stored in that


class ModelShape(Struct, frozen=True, kw_only=True):
    """A decoder-only language model.

    The sizes from `heads` to `sliding_layers` describe layers of attention and a gated MLP in full. Any other model
    lists its layers in `kinds`, and those sizes are then only a summary. `models.kinds_of` reads both forms.
    """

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
    kinds: tuple[Kind, ...] = ()
    context_tokens: int = 0  # the longest sequence that it supports; 0 where that is not known
    mtp_layers: int = 0  # for multi-token prediction. They are loaded only to speculate, and are in no other count.
    vision_params: int = 0
    quantization: Quantization | None = None


class Deployment(Struct, frozen=True, kw_only=True):
    """A model on GPUs under an engine. None leaves a setting to the engine's default.

    A replica has `pp` pipeline stages of `tp` GPUs each. Among those, an expert is split `tp / ep` ways, and
    attention `tp / attention_dp` ways.

    With separate pools, a replica is some prefill workers and some decode workers. `tp`, `ep`, `attention_dp`,
    `max_batch` and `kv_tokens` then describe a decode worker, and `pools.py` gives each pool as a deployment.
    """

    model: ModelShape
    gpu: Gpu
    dtype: str  # of the weights
    kv_dtype: str
    tp: int = 1
    replicas: int = 1
    engine: str | None = None
    max_batch: int | None = None
    max_step_tokens: int | None = None
    kv_tokens: int | None = None  # of one replica, each cached in every layer
    chunked_prefill: bool | None = None
    gpu_memory_utilization: float | None = None  # or the engine's own equivalent; see `MemoryRule`
    engine_version: str | None = None  # such as "0.19.0"
    ep: int = 1
    attention_dp: int = 1
    pp: int = 1
    prefix_caching: bool | None = None
    routing: Routing | None = None  # among replicas. None is round-robin.
    draft_method: DraftMethod | None = None  # None where decoding is not speculative
    draft_tokens: int | None = None  # verified for each sequence in a step
    draft_steps: int | None = None  # passes of the draft model. Fewer than its tokens make a tree.
    acceptance_length: float | None = None  # tokens gained in a step. None leaves it to `Factors.acceptance_rate`.
    prefill_workers: int | None = None  # None where every worker does both
    decode_workers: int | None = None
    prefill_tp: int | None = None  # None for a size that is the decode workers' own
    prefill_ep: int | None = None
    prefill_attention_dp: int | None = None

    @property
    def attention_tp(self) -> int:
        """The GPUs of one attention rank."""
        return self.tp // self.attention_dp

    @property
    def replica_gpus(self) -> int:
        """The GPUs that take a decode step together: with separate pools, those of one decode worker."""
        return self.tp * self.pp

    @property
    def decoders(self) -> int:
        """The decode batches behind the endpoint: one for each replica, or for each of its decode workers."""
        return self.replicas * (self.decode_workers or 1)

    @property
    def gpus(self) -> int:
        """All the GPUs behind the endpoint."""
        prefill_gpus = (self.prefill_workers or 0) * (self.prefill_tp or self.tp) * self.pp
        return self.replica_gpus * self.decoders + prefill_gpus * self.replicas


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
    # Of `prompt_tokens`: the share that hits the prefix cache, and a prefix that all requests have in common. The
    # larger of the two needs no prefill. Only the prefix is known to share memory.
    cached_share: float = 0.0
    prefix_tokens: float = 0.0

    @property
    def cached_tokens(self) -> float:
        """The hits of a mean prompt, where prefixes are cached. Its last token is always computed."""
        return max(0.0, min(max(self.cached_share * self.prompt_tokens, self.prefix_tokens), self.prompt_tokens - 1))
