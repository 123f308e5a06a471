"""A decoder of Llama's structure, dense or a mixture of experts, with random weights and an engine's fusions."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.calibration.device.cases import Matrix, dense_layers, layer_matrices
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.attention import attend
from roofcal.kernels.checks import CheckedOps, attention_error, grouped_error, product_error
from roofcal.kernels.experts import grouped_linear, random_experts, routing_of
from roofcal.kernels.kv_cache import KvCache, random_caches
from roofcal.kernels.linear import Operand, Projection, projection, random_operand, rolled
from roofcal.kernels.small_ops import PlainOps, rotary_angles


class Layer(NamedTuple):
    weights: dict[str, Operand]  # by the names of `layer_matrices`
    attention_norm: Tensor
    mlp_norm: Tensor
    router: Tensor | None  # None in a dense layer


class Decoder:
    """The weights. They have a variance of 1 / k, so that no depth overflows. The head is also the embedding table."""

    def __init__(self, shape: ModelShape, dtype: str, activation_dtype: str, device: torch.device) -> None:
        self.shape, self.dtype, self.activation_dtype, self.device = shape, dtype, activation_dtype, device
        self.head = random_operand(shape.vocab, shape.hidden, activation_dtype, device, shape.hidden**-0.5)
        self.last_norm = self._norm_weight()
        first: dict[str, Operand] = {}
        self.layers = [self._layer(index, first) for index in range(shape.layers)]
        self._laid_out: dict[tuple[int, str], Projection] = {}

    def _norm_weight(self) -> Tensor:
        return self.head.data.new_empty(self.shape.hidden).uniform_(0.8, 1.2)

    def _random(self, matrix: Matrix) -> Operand:
        if matrix.routed:
            return random_experts(self.shape.experts, matrix.n, matrix.k, self.dtype, self.device)
        return random_operand(matrix.n, matrix.k, self.dtype, self.device, matrix.k**-0.5)

    def _layer(self, index: int, first: dict[str, Operand]) -> Layer:
        """`first` holds each matrix as it was first drawn. Later layers have shifted copies."""
        shape, weights = self.shape, {}
        kind = "dense" if index < dense_layers(shape) else "moe"
        for matrix in (matrix for matrix in layer_matrices(shape) if matrix.layers in ("all", kind)):
            name = matrix.name
            weights[name] = rolled(first[name], index) if name in first else self._random(matrix)
            first.setdefault(name, weights[name])
        router = self.head.data.new_empty(shape.experts, shape.hidden).normal_(std=shape.hidden**-0.5)
        return Layer(weights, self._norm_weight(), self._norm_weight(), router if kind == "moe" else None)

    def projection(self, weight: Operand, kernel: str) -> Projection:
        """One of these weights on a kernel. It is laid out for that kernel on first use."""
        key = id(weight), kernel
        if key not in self._laid_out:
            self._laid_out[key] = projection(weight, kernel)
        return self._laid_out[key]

    def new_caches(self, batch: int, capacity: int, dtype: str, *, paged: bool) -> list[KvCache]:
        """One for each layer, full of random values, as if every sequence had run this far."""
        return random_caches(self.shape, batch, capacity, dtype, len(self.layers), self.device, paged=paged)


class Pass:
    """One forward pass: whole prompts from position 0, or one token for each sequence at `start`.

    `kernels` names the kernel of "attention", and of each matrix that is not on plain torch.
    """

    def __init__(
        self,
        decoder: Decoder,
        ops: PlainOps,
        kernels: Mapping[str, str],
        tokens: Tensor,
        caches: list[KvCache],
        start: int,
    ) -> None:
        self.decoder, self.ops, self.kernels = decoder, ops, kernels
        self.tokens, self.caches, self.start, self.context = tokens, caches, start, start + tokens.shape[1]
        self.angles = rotary_angles(self.context, decoder.shape.head_dim, decoder.head.data)
        self.routing = routing_of(decoder.shape, tokens.numel(), decoder.device) if decoder.shape.experts else None

    def logits(self, checked: CheckedOps | None = None) -> Tensor:
        """[batch, vocab]. `checked` gathers the error of every kernel in the first and last layers, and of the head."""
        decoder, (batch, count) = self.decoder, self.tokens.shape
        update, scale = F.embedding(self.tokens.flatten(), decoder.head.data), 1.0
        residual, ops = torch.zeros_like(update), self.ops
        for index, (layer, kv) in enumerate(zip(decoder.layers, self.caches, strict=True)):
            ops = checked if checked and index in (0, len(decoder.layers) - 1) else self.ops
            residual, normed = ops.add_norm(update, residual, layer.attention_norm, decoder.dtype, scale)
            update, scale = self._attention(ops, layer, kv, normed)
            dtype = decoder.dtype if layer.router is None else decoder.activation_dtype  # a router is not quantised
            residual, normed = ops.add_norm(update, residual, layer.mlp_norm, dtype, scale)
            update, scale = self._mlp(ops, layer, "", normed) if layer.router is None else self._moe(ops, layer, normed)
        update, residual = (rows.view(batch, count, -1)[:, -1].contiguous() for rows in (update, residual))
        _, normed = ops.add_norm(update, residual, decoder.last_norm, decoder.activation_dtype, scale)
        return self._project(ops, {"head": decoder.head}, "head", normed)[0]

    def _project(self, ops: PlainOps, weights: dict[str, Operand], name: str, x: Operand) -> tuple[Tensor, float]:
        """The product, and the scale that the next operation must apply to it."""
        weight, kernel = weights[name], self.kernels.get(name, "")
        groups = self.routing.groups if self.routing and weight.data.dim() == 3 else None
        result = grouped_linear(x, weight, groups, kernel) if groups else self.decoder.projection(weight, kernel)(x)
        if isinstance(ops, CheckedOps):
            ops.errors.append(grouped_error(result, x, weight, groups) if groups else product_error(result, x, weight))
        return result, weight.global_scale

    def _attention(self, ops: PlainOps, layer: Layer, kv: KvCache, x: Operand) -> tuple[Tensor, float]:
        qkv, scale = self._project(ops, layer.weights, "qkv", x)
        queries = ops.rotate_and_cache(qkv, self.angles, kv, self.start, scale)
        mixed = attend(queries, kv, self.context, self.kernels["attention"])
        if isinstance(ops, CheckedOps):
            ops.errors.append(attention_error(mixed, queries, kv, self.context))
        return self._project(ops, layer.weights, "out", ops.operand(mixed, self.decoder.dtype))

    def _mlp(self, ops: PlainOps, layer: Layer, prefix: str, x: Operand) -> tuple[Tensor, float]:
        gate_up, scale = self._project(ops, layer.weights, f"{prefix}gate_up", x)
        return self._project(ops, layer.weights, f"{prefix}down", ops.silu_gate(gate_up, self.decoder.dtype, scale))

    def _moe(self, ops: PlainOps, layer: Layer, x: Operand) -> tuple[Tensor, float]:
        if self.routing is None or layer.router is None:
            raise ValueError("this layer has no experts")
        dtype = self.decoder.dtype
        outputs, scale = self._mlp(ops, layer, "expert_", ops.dispatch(x.data, self.routing, dtype))
        update = ops.combine(outputs, F.linear(x.data, layer.router), self.routing)
        if "shared_down" in layer.weights:
            update += self._mlp(ops, layer, "shared_", ops.operand(x.data, dtype))[0]
        return update, scale
