"""A dense decoder of Llama's structure with random weights, built as a tuned engine builds it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.calibration.device.cases import layer_matrices
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.attention import attend
from roofcal.kernels.linear import FLOATS, Operand, linear, random_operand, rolled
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

    def logits(self, tokens: Tensor, cache: Cache, start: int, backend: str) -> Tensor:
        """[batch, vocab] after `tokens`: whole prompts from position 0, or one token a sequence at `start`."""
        ops, dtype = self.ops, self.dtype
        batch, count = tokens.shape
        update = F.embedding(tokens.flatten(), self.head.data)
        residual = torch.zeros_like(update)
        for layer, keys, values in zip(self.layers, cache.keys, cache.values, strict=True):
            residual, normed = ops.add_norm(update, residual, layer.attention_norm, dtype)
            queries = ops.rotate_and_cache(linear(normed, layer.qkv), cache.angles, keys, values, start)
            mixed = attend(queries, keys[:, :, : start + count], values[:, :, : start + count], backend)
            update = linear(ops.operand(mixed, dtype), layer.out)
            residual, normed = ops.add_norm(update, residual, layer.mlp_norm, dtype)
            update = linear(ops.silu_gate(linear(normed, layer.gate_up), dtype), layer.down)
        update, residual = (rows.view(batch, count, -1)[:, -1].contiguous() for rows in (update, residual))
        return linear(ops.add_norm(update, residual, self.last_norm, self.activation_dtype)[1], self.head)
