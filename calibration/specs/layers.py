"""The kinds of layer that a model is built from. Each says what weights it has and what it keeps of a sequence.

Sizes are of one layer. Norms, biases and short convolutions' filters are left out.
"""

import math
from typing import Literal, NamedTuple

from msgspec import Struct

# The groups of weights that a checkpoint may store in different precisions.
Part = Literal["qkv", "attention_out", "recurrent", "mlp", "router", "shared_experts", "experts"]


class Weights(NamedTuple):
    part: Part
    params: int
    shards: float = math.inf  # the most GPUs that can divide them. Further GPUs hold copies.


class Cache(NamedTuple):
    """Something that a layer keeps for each token, and that later tokens attend to."""

    elements: float  # that a token adds
    decode_flops: float  # of a query against one cached token
    prefill_flops: float
    shards: float = 1  # the most GPUs that can divide it. Further GPUs hold copies.
    window: float = math.inf  # tokens kept
    reach: float = math.inf  # tokens that one query reads
    indexer: bool = False  # a sparse attention's index: fp8 whatever the KV cache is, and scored whole on every GPU


class _Kind(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="kind"):
    layers: int

    def weights(self, hidden: int) -> list[Weights]:
        raise NotImplementedError

    def caches(self) -> list[Cache]:
        return []

    @property
    def kernels(self) -> int:
        """About how many kernels it launches in a step, with its norm. Each has a fixed cost."""
        raise NotImplementedError


class _Attention(_Kind, frozen=True, kw_only=True):
    """Sparse attention scores every token with a small indexer, and attends to the `top_k` best."""

    heads: int
    head_dim: int  # of a query
    window: int = 0
    top_k: int = 0
    index_heads: int = 0  # 0 where a sparse layer reuses an earlier layer's choice
    index_dim: int = 0

    @property
    def _spans(self) -> tuple[float, float]:
        """A cache's window and reach."""
        window = self.window or math.inf
        return window, min(window, self.top_k or math.inf)

    @property
    def _index_kernels(self) -> int:
        return 8 * bool(self.index_heads)  # three projections, norm, RoPE, cache write, scores, top-k

    def _indexer(self, hidden: int, query_width: int) -> Weights:
        queries = query_width * self.index_heads * self.index_dim
        return Weights("qkv", queries + hidden * (self.index_dim + self.index_heads) if queries else 0, shards=1)

    def _index(self, ratio: int = 1) -> list[Cache]:
        flops = 2 * self.index_heads * self.index_dim / ratio
        return [Cache(self.index_dim / ratio, flops, flops, indexer=True)] if flops else []


class Attention(_Attention, frozen=True, kw_only=True, tag="attention"):
    """Multi-head or grouped-query attention."""

    kv_heads: int
    value_dim: int = 0  # where it is not `head_dim`
    output_gate: bool = False
    keys_as_values: bool = False  # one projection makes both. Both are still cached.

    @property
    def kernels(self) -> int:
        return 6 + self._index_kernels  # norm, QKV, RoPE, cache write, attention, output

    def weights(self, hidden: int) -> list[Weights]:
        value_dim = self.value_dim or self.head_dim
        return [
            Weights("qkv", hidden * self.heads * (self.head_dim + self.output_gate * value_dim)),
            Weights(
                "qkv", hidden * self.kv_heads * (self.head_dim + (not self.keys_as_values) * value_dim), self.kv_heads
            ),
            Weights("attention_out", self.heads * value_dim * hidden),
            self._indexer(hidden, hidden),
        ]

    def caches(self) -> list[Cache]:
        width = self.head_dim + (self.value_dim or self.head_dim)
        flops = 2 * self.heads * width
        return [Cache(self.kv_heads * width, flops, flops, self.kv_heads, *self._spans), *self._index()]


class LatentAttention(_Attention, frozen=True, kw_only=True, tag="latent_attention"):
    """Multi-head latent attention (MLA), which caches one low-rank vector per token."""

    kv_rank: int
    rope_dim: int
    value_dim: int
    q_rank: int = 0
    output_gate: bool = False

    @property
    def kernels(self) -> int:
        return 10 + self._index_kernels  # also the latents' norm, the queries' up projection and two absorbed products

    def weights(self, hidden: int) -> list[Weights]:
        queries, values = self.heads * self.head_dim, self.heads * self.value_dim
        keys = self.heads * (self.head_dim - self.rope_dim)
        return [
            Weights("qkv", hidden * (self.q_rank + self.kv_rank + self.rope_dim), shards=1),
            Weights("qkv", (self.q_rank or hidden) * queries + self.kv_rank * (keys + values)),
            Weights("qkv", self.output_gate * hidden * values),
            Weights("attention_out", values * hidden),
            self._indexer(hidden, self.q_rank or hidden),
        ]

    def caches(self) -> list[Cache]:
        """Decode attends to the latent itself, and so does a sparse prefill. A dense prefill expands it first."""
        absorbed = 2 * self.heads * (2 * self.kv_rank + self.rope_dim)
        prefill = absorbed if self.top_k else 2 * self.heads * (self.head_dim + self.value_dim)
        return [Cache(self.kv_rank + self.rope_dim, absorbed, prefill, 1, *self._spans), *self._index()]


class CompressedAttention(_Attention, frozen=True, kw_only=True, tag="compressed_attention"):
    """DeepSeek V4's attention: a window of tokens, and one summary for every `ratio` tokens of the whole context.

    All heads share one vector, which is both key and value. `top_k` counts summaries.
    """

    q_rank: int
    out_rank: int
    out_groups: int
    ratio: int = 0  # 0 where the layer has only its window

    @property
    def kernels(self) -> int:
        return 10 + 4 * bool(self.ratio) + self._index_kernels  # as latent attention, and a compressor

    def weights(self, hidden: int) -> list[Weights]:
        queries = self.heads * self.head_dim
        # A compressor has a projection and a gate. A sparse layer's summaries overlap, which doubles both.
        compressed = 4 * (self.head_dim + self.index_dim) if self.top_k else 2 * self.head_dim * bool(self.ratio)
        return [
            Weights("qkv", hidden * (self.q_rank + self.head_dim + compressed), shards=1),
            Weights("qkv", self.q_rank * queries),
            Weights("attention_out", self.out_rank * (queries + self.out_groups * hidden), self.out_groups),
            self._indexer(hidden, self.q_rank),
        ]

    def caches(self) -> list[Cache]:
        flops, ratio = 4 * self.heads * self.head_dim, self.ratio
        recent = Cache(self.head_dim, flops, flops, window=self.window, reach=self.window)
        if not ratio:
            return [recent]
        summaries = Cache(self.head_dim / ratio, flops / ratio, flops / ratio, reach=self.top_k * ratio or math.inf)
        return [recent, summaries, *self._index(ratio)]


class Recurrent(_Kind, frozen=True, kw_only=True, tag="recurrent"):
    """Linear attention (Gated DeltaNet, KDA) or Mamba-2: a state of fixed size for each sequence, and no KV cache.

    Mamba-2's groups are `key_heads`, and its state size is `key_dim`.
    """

    heads: int
    value_dim: int
    key_heads: int
    key_dim: int
    conv: int = 4  # the width of the convolution over tokens
    gate_rank: int = 0  # 0 for a full-rank output gate
    decay_rank: int = 0  # KDA's decay for each channel
    state_bytes: int = 4  # an element

    @property
    def kernels(self) -> int:
        return 8  # norm, two projections, convolution, decay, recurrence, gated norm, output

    @property
    def _channels(self) -> int:
        """Queries, keys and values, which the convolution spans."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def state_elements(self) -> int:
        return self.heads * self.value_dim * self.key_dim

    @property
    def sequence_bytes(self) -> int:
        """The state, and the convolution's last inputs in 16 bits."""
        return self.state_elements * self.state_bytes + 2 * self._channels * max(self.conv - 1, 0)

    def weights(self, hidden: int) -> list[Weights]:
        values = self.heads * self.value_dim
        gate = self.gate_rank * (hidden + values) or hidden * values
        inputs = hidden * (self._channels + self.heads) + gate + self.decay_rank * (hidden + values)
        return [Weights("recurrent", inputs + values * hidden)]


class Mlp(_Kind, frozen=True, kw_only=True, tag="mlp"):
    width: int
    gated: bool = True  # three matrices, not two

    @property
    def kernels(self) -> int:
        return 4  # norm, two GEMMs and the activation

    def weights(self, hidden: int) -> list[Weights]:
        return [Weights("mlp", (2 + self.gated) * hidden * self.width)]


class Experts(_Kind, frozen=True, kw_only=True, tag="experts"):
    """A mixture of experts, of which each token is routed to `active`."""

    experts: int
    active: int
    width: int
    shared_width: int = 0  # of all shared experts together
    latent: int = 0  # the routed experts' input width, where the hidden state is projected down for them
    gated: bool = True

    @property
    def kernels(self) -> int:
        return 7 + 3 * bool(self.shared_width)  # as an MLP, with the router, top-k and the sum; and the shared experts

    def weights(self, hidden: int) -> list[Weights]:
        return [
            Weights("experts", self.experts * (2 + self.gated) * (self.latent or hidden) * self.width),
            Weights("shared_experts", (2 + self.gated) * hidden * self.shared_width),
            Weights("router", hidden * (self.experts + 2 * self.latent), shards=1),
        ]


AnyAttention = Attention | LatentAttention | CompressedAttention
Kind = AnyAttention | Recurrent | Mlp | Experts
