# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""One Triton GEMM for grouped experts and for row-wise and block fp8. Importing this needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from roofcal.calibration.device.cases import FP8_BLOCK
from roofcal.kernels.linear import Operand
from roofcal.kernels.routing import Groups

# By the rows of a tile: its columns, the bytes of k in one step, warps, and pipeline stages.
TILINGS = {16: (64, 256, 4, 4), 64: (128, 128, 4, 4), 128: (128, 128, 8, 3)}
_BAND = 8  # tiles of rows that run together, so that they share weights through L2


@triton.jit(do_not_specialize=["tile_count", "x_scale_stride"])
def grouped_gemm(
    x,
    weights,
    out,
    x_scales,
    weight_scales,
    tiles,
    tile_count,
    x_scale_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    """Each of `tiles` names a group's weights, and its first and end rows of x.

    SCALING is "none"; "row", with a scale for each row of x and of the weights; or "block", where each DEPTH values
    of a row of x have a scale, and so has each square of DEPTH x DEPTH weights.
    """
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    band, place = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(tile_count - band * BAND, BAND)
    tile = tiles + 3 * (band * BAND + place % height)
    rows = tl.load(tile + 1).to(tl.int64) + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = rows < tl.load(tile + 2), columns < N
    weight_rows, depths = tl.load(tile).to(tl.int64) * N + columns, tl.arange(0, DEPTH)

    left = x + rows[:, None] * K + depths[None, :]
    right = weights + weight_rows[None, :] * K + depths[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        inside = depths < K - step * DEPTH
        a = tl.load(left + step * DEPTH, mask=real_rows[:, None] & inside[None, :], other=0.0)
        b = tl.load(right + step * DEPTH, mask=inside[:, None] & real_columns[None, :], other=0.0)
        if SCALING == "block":
            of_x = tl.load(x_scales + step * x_scale_stride + rows, mask=real_rows, other=0.0)
            of_weights = tl.load(weight_scales + weight_rows // DEPTH * (K // DEPTH) + step, real_columns, other=0.0)
            total += tl.dot(a, b) * of_x[:, None] * of_weights[None, :]
        else:
            total = tl.dot(a, b, total)
    if SCALING == "row":
        total *= tl.load(x_scales + rows * x_scale_stride, mask=real_rows, other=0.0)[:, None]
        total *= tl.load(weight_scales + weight_rows, mask=real_columns, other=0.0)[None, :]
    mask = real_rows[:, None] & real_columns[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), mask=mask)


def constants(n: int, k: int, scaling: str, tile_rows: int, itemsize: int) -> dict[str, int | str]:
    """The compile-time arguments of `grouped_gemm`, and its launch options."""
    columns, depth_bytes, warps, stages = TILINGS[tile_rows]
    depth = FP8_BLOCK if scaling == "block" else depth_bytes // itemsize
    sizes = {"N": n, "K": k, "ROWS": tile_rows, "COLUMNS": columns, "DEPTH": depth, "BAND": _BAND}
    return {**sizes, "SCALING": scaling, "num_warps": warps, "num_stages": stages}


def multiply(x: Operand, weights: Operand, groups: Groups) -> Tensor:
    """Each group of x's rows times its own weights. Those are [groups, n, k], or [n, k] for a single group."""
    n, k = weights.data.shape[-2:]
    scaling, stride = "none", 0
    if x.scale is not None and weights.scale is not None:
        scaling = "row" if weights.scale.shape[-2] == n else "block"
        stride = x.scale.stride(0 if scaling == "row" else 1) if x.scale.dim() else 0
    out = x.data.new_empty(len(x.data), n, dtype=None if scaling == "none" else torch.bfloat16)
    fixed, count = constants(n, k, scaling, groups.tile_rows, x.data.itemsize), len(groups.tiles)
    grid = (count * cdiv(n, fixed["COLUMNS"]),)
    grouped_gemm[grid](x.data, weights.data, out, x.scale, weights.scale, groups.tiles, count, stride, **fixed)
    return out
