"""Matrix products in each precision, and the storage formats that they take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.kernels.cpu_linear import CPU_KERNELS

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP8_MAX = 448.0
FP8_GAIN = 16.0  # fp8 holds 16 x the value, in units of its standard deviation: a static per-tensor scale
FP4_BLOCK = 16
FP4_MAX = 6.0
FP4_SMALLEST_SCALE = 2.0**-9
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_CHUNK_ELEMENTS = 2**24


class Operand(NamedTuple):
    """Rows of k values. fp8 has one scale, or one for each row or block.

    nvfp4 has two values per byte, a tiled fp8 scale for every 16, and a global scale that keeps those in fp8's range.
    """

    data: Tensor
    scale: Tensor | None = None
    global_scale: float = 1.0

    def expert(self, index: int | slice) -> "Operand":
        """One or several of a stack of matrices."""
        return Operand(self.data[index], None if self.scale is None else self.scale[index])


def _tiled(scales: Tensor) -> Tensor:
    """cuBLAS reads block scales in tiles of 128 rows by 4 columns, each stored as 32 x 4 x 4."""
    scales = F.pad(scales, (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def _untiled(tiles: Tensor, rows: int, blocks: int) -> Tensor:
    across = -(-blocks // 4)
    return tiles.view(-1, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(-1, 4 * across)[:rows, :blocks]


def to_nvfp4(values: Tensor) -> Operand:
    blocks = values.float().reshape(len(values), -1, FP4_BLOCK)
    scales = (blocks.abs().amax(2) / FP4_MAX).clamp(FP4_SMALLEST_SCALE, FP8_MAX).to(torch.float8_e4m3fn).float()
    sizes = (blocks.abs() / scales[:, :, None]).flatten(1)
    codes = (values < 0).to(torch.uint8) * 8
    for midpoint in _FP4_MIDPOINTS:
        codes += sizes > midpoint
    return Operand(codes[:, 0::2] + 16 * codes[:, 1::2], _tiled(scales).to(torch.float8_e4m3fn))


def to_fp8(values: Tensor) -> Tensor:
    """Quantise to fp8. Values are clamped first, as torch 2.11 casts an overflow to NaN."""
    return (values * FP8_GAIN).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def fp8_scale(device: torch.device, std: float = 1.0) -> Tensor:
    return torch.full((), std / FP8_GAIN, dtype=torch.float32, device=device)


def random_operand(rows: int, k: int, dtype: str, device: torch.device, std: float = 1.0) -> Operand:
    """Normal random values: zeros or constants draw less power, and so run faster than real weights would."""
    if dtype in FLOATS:
        return Operand(torch.empty(rows, k, dtype=FLOATS[dtype], device=device).normal_(std=std))
    step = max(1, _CHUNK_ELEMENTS // k // 128) * 128  # whole tiles of scales, and little memory at a time
    chunks = (torch.randn(min(step, rows - start), k, device=device) for start in range(0, rows, step))
    if dtype == "fp8":
        data = torch.cat([to_fp8(chunk).view(torch.uint8) for chunk in chunks])
        return Operand(data.view(torch.float8_e4m3fn), fp8_scale(device, std))
    parts = [to_nvfp4(chunk) for chunk in chunks]
    scales = torch.cat([part.scale.view(torch.uint8) for part in parts if part.scale is not None])
    return Operand(torch.cat([part.data for part in parts]), scales.view(torch.float8_e4m3fn), std)


def repeated(operand: Operand, copies: int) -> list[Operand]:
    """The same values at so many different addresses."""

    def spread(tensor: Tensor | None) -> list[Tensor | None]:
        if tensor is None or copies == 1 or not tensor.dim():
            return [tensor] * copies
        return list(tensor.view(torch.uint8).expand(copies, *[-1] * tensor.dim()).contiguous().view(tensor.dtype))

    pairs = zip(spread(operand.data), spread(operand.scale), strict=True)
    return [Operand(data, scale, operand.global_scale) for data, scale in pairs if data is not None]


def rolled(operand: Operand, shift: int) -> Operand:
    """Another random matrix, at the cost of a copy. Drawing every layer anew would take a CPU seconds."""
    data, scale, global_scale = operand
    shifted = data.view(torch.uint8).roll(shift, 0).view(data.dtype)
    return Operand(shifted, None if scale is None else scale.clone(), global_scale)


def linear(x: Operand, weight: Operand) -> Tensor:
    """x @ weight.T, in bf16 where they are quantised.

    The weight's global scale is left for the next operation to apply, which saves torch a launch.
    """
    if x.scale is None or weight.scale is None:
        return F.linear(x.data, weight.data)
    fp8 = x.data.dtype == torch.float8_e4m3fn
    left, right = (data if fp8 else data.view(torch.float4_e2m1fn_x2) for data in (x.data, weight.data))
    fast = fp8 and weight.scale.shape[1:] in ((), (1,))  # block scales rule it out
    return torch._scaled_mm(left, right.t(), x.scale, weight.scale.t(), out_dtype=torch.bfloat16, use_fast_accum=fast)


Projection = Callable[[Operand], Tensor]


def projection(weight: Operand, kernel: str) -> Projection:
    """x -> x @ weight.T on the named kernel, with the weight laid out for it. With no name, plain torch."""
    if kernel in ("", "torch"):
        return lambda x: linear(x, weight)
    multiply = CPU_KERNELS[kernel](weight.data)
    return lambda x: multiply(x.data)


def widened(operand: Operand, rows: slice = slice(0, None)) -> Tensor:
    """The exact values of these rows, in float64. They start at a multiple of 128."""
    data, scale = operand.data[rows], operand.scale
    if scale is None:
        return data.double()
    if data.dtype == torch.float8_e4m3fn:
        if not scale.dim():
            return data.float().double() * scale
        height = len(operand.data) // len(scale)
        scales = scale[torch.arange(rows.start, rows.start + len(data), device=data.device) // height]
        return (data.float().double().view(*scales.shape, -1) * scales[:, :, None]).flatten(1)
    codes = torch.stack([data % 16, data // 16], dim=2).flatten(1).long()
    table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], dtype=torch.float64, device=data.device)
    blocks = codes.shape[1] // FP4_BLOCK
    tiles = scale.view(-1, 128 * (blocks + -blocks % 4))[rows.start // 128 :][: -(-len(data) // 128)]
    scales = _untiled(tiles.float(), len(data), blocks) * operand.global_scale
    return table[codes] * scales.repeat_interleave(FP4_BLOCK, dim=1)


def relative_error(result: Tensor, reference: Tensor) -> float:
    """NaN where either holds one, which then passes no tolerance."""
    reference = reference.double()
    return float(((result.to(reference.device).double() - reference).square().sum() / reference.square().sum()).sqrt())
