"""A decoder's operations other than GEMMs and attention, in plain torch: a CPU's path, and a GPU's fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.kernels.kv_cache import KvCache
from roofcal.kernels.linear import FLOATS, Operand, fp8_scale, to_fp8, to_nvfp4
from roofcal.kernels.routing import Routing

EPSILON = 1e-5
_ROPE_BASE = 500_000.0


def rotary_angles(positions: int, head_dim: int, like: Tensor) -> Tensor:
    """[positions, head_dim]: the cosines, then the sines."""
    rates = _ROPE_BASE ** -(torch.arange(0, head_dim, 2, device=like.device) / head_dim)
    angles = torch.outer(torch.arange(positions, device=like.device).float(), rates)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(like.dtype)


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


class PlainOps:
    """Where a result feeds a GEMM, it comes back as an operand of that GEMM's `dtype`.

    `scale` is the global scale of the GEMM that made the first argument, which is still to be applied.
    """

    def __init__(self, device: torch.device) -> None:
        self.fp8_scale = fp8_scale(device)

    def operand(self, values: Tensor, dtype: str) -> Operand:
        if dtype in FLOATS:
            return Operand(values)
        return Operand(to_fp8(values), self.fp8_scale) if dtype == "fp8" else to_nvfp4(values)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, dtype: str, scale: float = 1.0
    ) -> tuple[Tensor, Operand]:
        """The new residual, and its RMS norm."""
        summed = torch.add(residual, update, alpha=scale)
        return summed, self.operand(F.rms_norm(summed, weight.shape, weight, EPSILON), dtype)

    def silu_gate(self, gate_up: Tensor, dtype: str, scale: float = 1.0) -> Operand:
        gate, up = _scaled(gate_up, scale).chunk(2, dim=1)
        return self.operand(F.silu(gate).mul_(up), dtype)

    def rotate_and_cache(self, qkv: Tensor, angles: Tensor, kv: KvCache, start: int, scale: float = 1.0) -> Tensor:
        """Apply the rotary embedding, and write the new tokens into the cache from position `start`.

        Returns their queries as [batch, tokens, heads, head_dim].
        """
        batch, (_, kv_heads, _, head_dim) = len(kv.table), kv.keys.shape
        heads = _scaled(qkv, scale).view(batch, len(qkv) // batch, -1, head_dim)
        new = slice(start, start + heads.shape[1])
        cos, sin = angles[new, None].chunk(2, dim=2)
        first, second = heads[:, :, :-kv_heads].chunk(2, dim=3)
        halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
        rotated = torch.cat(halves, dim=3)
        kv.write(rotated[:, :, -kv_heads:], heads[:, :, -kv_heads:], start)
        return rotated[:, :, :-kv_heads].contiguous()

    def dispatch(self, values: Tensor, routing: Routing, dtype: str) -> Operand:
        """Copy each token to the rows of its experts."""
        return self.operand(values.index_select(0, routing.tokens), dtype)

    def combine(self, outputs: Tensor, logits: Tensor, routing: Routing) -> Tensor:
        """Sum each token's rows, weighted by the softmax of its experts' router logits."""
        weights = logits.gather(1, routing.experts).softmax(1)
        return (outputs[routing.rows] * weights[:, :, None]).sum(1)
