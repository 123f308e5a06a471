"""fp8 GEMMs with a scale for each row, or for each block of 128, as most fp8 checkpoints have."""

from functools import partial

import torch
from torch import Tensor

from roofcal.calibration.device.cases import FP8_BLOCK, cold_bytes
from roofcal.calibration.device.plan import copies
from roofcal.kernels.checks import TOLERANCES, product_error
from roofcal.kernels.linear import FP8_GAIN, Operand, linear, random_operand, repeated
from roofcal.kernels.routing import Groups, group_rows
from roofcal.kernels.workspace import Recorded, Work, Workspace
from roofcal.results.schema.device import Case


def random_scaled(rows: int, k: int, block: tuple[int, int], device: torch.device, std: float = 1.0) -> Operand:
    """With one scale for each block of this size. They differ, so that a kernel which takes the wrong one is caught."""
    scales = torch.empty(rows // block[0], k // block[1], device=device).uniform_(0.5, 1.5) * (std / FP8_GAIN)
    return Operand(random_operand(rows, k, "fp8", device).data, scales)


def _on_triton(x: Operand, weight: Operand, groups: Groups) -> Tensor:
    from roofcal.kernels.triton_gemm import multiply

    return multiply(x, weight, groups)


def _scaled_work(space: Workspace, case: Case, x: Operand, block: tuple[int, int]) -> Work:
    """Quantising the input is not timed: engines fuse it into the operation before."""

    def make() -> list[Operand]:
        weight = random_scaled(case.n, case.k, block, space.device, case.k**-0.5)
        return repeated(weight, copies(space.setup, cold_bytes(case)))

    weights = space.keep((case.op, case.n, case.k), make)
    multiply = (
        partial(_on_triton, groups=group_rows([case.batch], space.device)) if case.backend == "triton" else linear
    )
    *calls, last = (partial(multiply, x, weight) for weight in weights)
    recorded = Recorded(last)
    return Work([*calls, recorded], lambda: product_error(recorded.take(), x, weights[-1]), TOLERANCES[case.dtype])


def rowwise_work(space: Workspace, case: Case) -> Work:
    """A scale for each token and each output channel."""
    return _scaled_work(space, case, random_scaled(case.batch, case.k, (1, case.k), space.device), (1, case.k))


def block_work(space: Workspace, case: Case) -> Work:
    """DeepSeek's format: a scale for 1 x 128 inputs, stored column by column, and for 128 x 128 weights."""
    data, scales, _ = random_scaled(case.batch, case.k, (1, FP8_BLOCK), space.device)
    x = Operand(data, None if scales is None else scales.t().contiguous().t())
    return _scaled_work(space, case, x, (FP8_BLOCK, FP8_BLOCK))
