"""The small operations at one launch each, and the streaming read. Importing this needs Triton."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from roofcal.kernels import triton_kernels
from roofcal.kernels.kv_cache import KvCache
from roofcal.kernels.linear import FLOATS, FP4_BLOCK, FP8_GAIN, Operand
from roofcal.kernels.routing import Routing
from roofcal.kernels.small_ops import EPSILON, PlainOps

# Sixteen 128-bit loads in flight for each thread, and a short program, so that no multiprocessor idles at the end.
READ_BLOCK, READ_STEPS, READ_WARPS = 4096, 4, 8
_BLOCK = 1024


def read_sums(source: Tensor) -> Tensor:
    """The sums of a float32 tensor's consecutive runs of READ_BLOCK x READ_STEPS values."""
    sums = source.new_empty(source.numel() // (READ_BLOCK * READ_STEPS))
    triton_kernels.read_sum[(len(sums),)](source, sums, READ_BLOCK, READ_STEPS, num_warps=READ_WARPS)
    return sums


class FusedOps(PlainOps):
    """fp8 is written by the kernel that computes it. nvfp4 takes one more launch."""

    def _output(self, like: Tensor, width: int, dtype: str) -> tuple[Tensor, float]:
        fp8 = dtype == "fp8"
        return like.new_empty(len(like), width, dtype=torch.float8_e4m3fn if fp8 else None), FP8_GAIN if fp8 else 0

    def _finish(self, out: Tensor, dtype: str) -> Operand:
        return Operand(out, self.fp8_scale) if dtype == "fp8" else self.operand(out, dtype)

    def operand(self, values: Tensor, dtype: str) -> Operand:
        if dtype in FLOATS:
            return Operand(values)
        values = values.contiguous()
        rows, width = values.shape
        if dtype == "fp8":
            out, gain = self._output(values, width, dtype)
            triton_kernels.to_fp8[rows, cdiv(width, _BLOCK)](values, out, width, _BLOCK, gain)
            return Operand(out, self.fp8_scale)
        tiled_rows, tiled_blocks = cdiv(rows, 128) * 128, cdiv(width, 4 * FP4_BLOCK) * 4
        packed = values.new_empty(rows, width // 2, dtype=torch.uint8)
        scales = values.new_empty(tiled_rows * tiled_blocks, dtype=torch.float8_e4m3fn)
        triton_kernels.to_nvfp4[tiled_rows, cdiv(tiled_blocks, 128)](values, packed, scales, rows, width, 128)
        return Operand(packed, scales)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, dtype: str, scale: float = 1.0
    ) -> tuple[Tensor, Operand]:
        rows, width = residual.shape
        block = next_power_of_2(width)
        summed, (normed, gain) = torch.empty_like(residual), self._output(residual, width, dtype)
        triton_kernels.add_norm[(rows,)](
            update,
            residual,
            weight,
            summed,
            normed,
            width,
            block,
            EPSILON,
            gain,
            scale,
            num_warps=min(max(block // 512, 1), 16),
        )
        return summed, self._finish(normed, dtype)

    def silu_gate(self, gate_up: Tensor, dtype: str, scale: float = 1.0) -> Operand:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out, gain = self._output(gate_up, width, dtype)
        triton_kernels.silu_gate[rows, cdiv(width, _BLOCK)](gate_up, out, width, _BLOCK, gain, scale)
        return self._finish(out, dtype)

    def rotate_and_cache(self, qkv: Tensor, angles: Tensor, kv: KvCache, start: int, scale: float = 1.0) -> Tensor:
        (batch, table_width), (_, kv_heads, page, head_dim) = kv.table.shape, kv.keys.shape
        tokens, heads = len(qkv) // batch, qkv.shape[1] // head_dim - 2 * kv_heads
        sizes = kv_heads, heads // kv_heads, head_dim // 2
        queries = qkv.new_empty(batch, tokens, heads, head_dim)
        triton_kernels.rotate_and_cache[len(qkv), kv_heads](
            qkv,
            angles,
            queries,
            kv.keys,
            kv.values,
            kv.table,
            start,
            tokens,
            page,
            table_width,
            *sizes,
            *map(next_power_of_2, sizes[1:]),
            0 if kv.unit == 1 else FP8_GAIN,
            scale,
            num_warps=1,
        )
        return queries

    def combine(self, outputs: Tensor, logits: Tensor, routing: Routing) -> Tensor:
        (tokens, active), width = routing.rows.shape, outputs.shape[1]
        out, sizes = outputs.new_empty(tokens, width), (width, logits.shape[1], active, next_power_of_2(active), _BLOCK)
        triton_kernels.combine[tokens, cdiv(width, _BLOCK)](outputs, logits, routing.experts, routing.rows, out, *sizes)
        return out
