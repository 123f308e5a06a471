"""fp8 GEMMs with a scale for each row, or for each block of 128, as most fp8 checkpoints have."""

from functools import partial

import torch

from roofcal.calibration.device.cases import FP8_BLOCK, cold_bytes
from roofcal.calibration.device.plan import copies
from roofcal.kernels.checks import TOLERANCES, product_error
from roofcal.kernels.linear import FP8_GAIN, Operand, linear, random_operand, repeated
from roofcal.kernels.routing import group_rows
from roofcal.kernels.workspace import Work, Workspace, checked_work
from roofcal.results.schema.device import Case


def random_scaled(rows: int, k: int, block: tuple[int, int], device: torch.device, std: float = 1.0) -> Operand:
    """Draw an fp8 matrix with a scale for each block. The scales differ, which catches a kernel that mixes them up."""
    scales = torch.empty(rows // block[0], k // block[1], device=device).uniform_(0.5, 1.5) * (std / FP8_GAIN)
    return Operand(random_operand(rows, k, "fp8", device).data, scales)


def _scaled_work(space: Workspace, case: Case, x: Operand, block: tuple[int, int]) -> Work:
    """Run a scaled fp8 GEMM. Quantising the input is not timed: engines fuse it into the operation before."""

    def make() -> list[Operand]:
        weight = random_scaled(case.n, case.k, block, space.device, case.k**-0.5)
        return repeated(weight, copies(space.setup, cold_bytes(case)))

    weights = space.keep((case.op, case.n, case.k), make)
    if case.backend == "triton":
        from roofcal.kernels.triton_gemm import multiply

        groups = group_rows([case.batch], space.device)
        calls = [partial(multiply, x, weight, groups) for weight in weights]
    else:
        calls = [partial(linear, x, weight) for weight in weights]
    return checked_work(calls, lambda result: product_error(result, x, weights[-1]), TOLERANCES[case.dtype])


def rowwise_work(space: Workspace, case: Case) -> Work:
    """A scale for each token and each output channel."""
    return _scaled_work(space, case, random_scaled(case.batch, case.k, (1, case.k), space.device), (1, case.k))


def block_work(space: Workspace, case: Case) -> Work:
    """DeepSeek's format: a scale for 1 x 128 inputs, stored column by column, and for 128 x 128 weights."""
    data, scales, _ = random_scaled(case.batch, case.k, (1, FP8_BLOCK), space.device)
    x = Operand(data, None if scales is None else scales.t().contiguous().t())
    return _scaled_work(space, case, x, (FP8_BLOCK, FP8_BLOCK))
