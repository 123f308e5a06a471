"""A dense decoder of Llama's structure with random weights, built as a tuned engine builds it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.calibration.device.cases import layer_matrices
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.attention import attend
from roofcal.kernels.linear import FLOATS, Operand, Projection, projection, random_operand, rolled
from roofcal.kernels.small_ops import PlainOps, rotary_angles


class Layer(NamedTuple):
    qkv: Operand
    out: Operand
    gate_up: Operand
    down: Operand
    attention_norm: Tensor
    mlp_norm: Tensor


class Cache(NamedTuple):
    """Each layer's keys and values are [batch, KV heads, capacity, head_dim]."""

    keys: list[Tensor]
    values: list[Tensor]
    angles: Tensor


class Decoder:
    """Weights have a variance of 1 / k, so that no depth overflows. The head doubles as the embedding table."""

    def __init__(
        self, shape: ModelShape, dtype: str, activation_dtype: str, ops: PlainOps, device: torch.device
    ) -> None:
        self.shape, self.dtype, self.activation_dtype, self.ops = shape, dtype, activation_dtype, ops
        self.head = random_operand(shape.vocab, shape.hidden, activation_dtype, device, shape.hidden**-0.5)
        self.last_norm = self._norm_weight()
        first = [random_operand(n, k, dtype, device, k**-0.5) for _, n, k, _ in layer_matrices(shape)]
        self.layers = [
            self._layer([rolled(w, index) for w in first] if index else first) for index in range(shape.layers)
        ]
        self._laid_out: dict[tuple[str, str], list[Projection]] = {}

    def _projections(self, name: str, kernels: Mapping[str, str]) -> list[Projection]:
        """The named matrix of every layer, or the head. Weights are laid out for a kernel on its first use."""
        key = name, kernels.get(name, "")
        if key not in self._laid_out:
            weights = [self.head] if name == "head" else [getattr(layer, name) for layer in self.layers]
            self._laid_out[key] = [projection(weight, key[1]) for weight in weights]
        return self._laid_out[key]

    def _norm_weight(self) -> Tensor:
        return self.head.data.new_empty(self.shape.hidden).uniform_(0.8, 1.2)

    def _layer(self, matrices: list[Operand]) -> Layer:
        qkv, out, gate_up, down = matrices
        return Layer(qkv, out, gate_up, down, self._norm_weight(), self._norm_weight())

    def new_cache(self, batch: int, capacity: int) -> Cache:
        """Full of random values, as if every sequence had run this far."""
        size = batch, self.shape.kv_heads, capacity, self.shape.head_dim
        first = torch.randn(size, dtype=FLOATS[self.activation_dtype], device=self.head.data.device)
        keys, values = ([first.clone() for _ in self.layers] for _ in range(2))
        return Cache(keys, values, rotary_angles(capacity, self.shape.head_dim, first))

    def logits(self, tokens: Tensor, cache: Cache, start: int, backend: str, kernels: Mapping[str, str] = {}) -> Tensor:
        """[batch, vocab] after `tokens`: whole prompts from position 0, or one token a sequence at `start`.

        `backend` is the attention kernel, and `kernels` has that of each matrix which is not on plain torch.
        """
        ops, dtype = self.ops, self.dtype
        batch, count = tokens.shape
        update = F.embedding(tokens.flatten(), self.head.data)
        residual = torch.zeros_like(update)
        matrices = (self._projections(name, kernels) for name in ("qkv", "out", "gate_up", "down"))
        per_layer = zip(self.layers, cache.keys, cache.values, *matrices, strict=True)
        for layer, keys, values, qkv, out, gate_up, down in per_layer:
            residual, normed = ops.add_norm(update, residual, layer.attention_norm, dtype)
            queries = ops.rotate_and_cache(qkv(normed), cache.angles, keys, values, start)
            mixed = attend(queries, keys[:, :, : start + count], values[:, :, : start + count], backend)
            update = out(ops.operand(mixed, dtype))
            residual, normed = ops.add_norm(update, residual, layer.mlp_norm, dtype)
            update = down(ops.silu_gate(gate_up(normed), dtype))
        update, residual = (rows.view(batch, count, -1)[:, -1].contiguous() for rows in (update, residual))
        (head,) = self._projections("head", kernels)
        return head(ops.add_norm(update, residual, self.last_norm, self.activation_dtype)[1])
