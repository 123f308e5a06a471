"""A CPU's tuned kernels for x @ weight.T. Each lays the weight out ahead of time, as an engine does when it loads."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# The batch that oneDNN packs for. Given a single row, it keeps the plain layout, which streams at half the rate.
_PACKING_ROWS = 256


def _onednn(weight: Tensor) -> Product:
    """Packed into blocks that are read in one sweep. It raises on a CPU or a precision that oneDNN does not serve."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, None, "none", [], "")


def _transposed(weight: Tensor) -> Product:
    """Stored as [k, n], which BLAS streams faster at batch 1."""
    stored = weight.t().contiguous()
    return lambda x: x @ stored


def _weight_first(weight: Tensor) -> Product:
    """As (weight @ x.T).T. BLAS copies its right operand into a buffer, and at small batches x is the cheap one."""
    return lambda x: (weight @ x.t()).t().contiguous()


CPU_KERNELS: dict[str, Callable[[Tensor], Product]] = {
    "onednn": _onednn,
    "transposed": _transposed,
    "weight_first": _weight_first,
}
