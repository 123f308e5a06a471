"""Grouped GEMMs: each expert's rows times its own weights, for all experts in one call."""

from functools import partial

import torch
from torch import Tensor

from roofcal.calibration.device.cases import cold_bytes, experts_reached
from roofcal.calibration.device.plan import copies, expert_pool
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.checks import TOLERANCES, grouped_error
from roofcal.kernels.linear import Operand, linear, random_operand
from roofcal.kernels.routing import Groups, Routing, draw_routing
from roofcal.kernels.scaled_fp8 import random_scaled
from roofcal.kernels.workspace import Work, Workspace, checked_work
from roofcal.results.schema.device import Case


def routing_of(shape: ModelShape, tokens: int, device: torch.device) -> Routing:
    return draw_routing(tokens, shape.active_experts, experts_reached(shape, tokens), shape.experts, device)


def random_experts(experts: int, n: int, k: int, dtype: str, device: torch.device) -> Operand:
    """[experts, n, k], in fp8 with a scale for each row. Each expert starts one row further into one random matrix."""
    rows, std = n + experts - 1, k**-0.5
    base = (
        random_scaled(rows, k, (1, k), device, std) if dtype == "fp8" else random_operand(rows, k, dtype, device, std)
    )

    def windows(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).unfold(0, n, 1).transpose(1, 2).contiguous().view(tensor.dtype)

    return Operand(windows(base.data), None if base.scale is None else windows(base.scale))


def grouped_linear(x: Operand, weights: Operand, groups: Groups, kernel: str) -> Tensor:
    """Multiply on Triton, on torch's grouped GEMM, or with a loop of one GEMM for each expert."""
    if kernel == "triton":
        from roofcal.kernels.triton_gemm import multiply

        return multiply(x, weights, groups)
    if x.scale is not None:  # torch takes row-wise scales only on both sides
        x = Operand(x.data, x.scale.expand(len(x.data), 1).contiguous())
    if kernel == "torch":
        return _torch_grouped(x, weights, groups)
    products = [
        linear(Operand(x.data[first:end], None if x.scale is None else x.scale[: end - first]), weights.expert(expert))
        for expert, first, end in groups.spans
    ]
    return torch.cat(products)


def _torch_grouped(x: Operand, weights: Operand, groups: Groups) -> Tensor:
    fused = x.data.dtype in (torch.bfloat16, torch.float8_e4m3fn)
    if x.data.is_cuda and not (fused and torch.cuda.get_device_capability(x.data.device)[0] in (9, 10)):
        # It would loop over the experts and wait for the device, which breaks a graph capture.
        raise NotImplementedError("torch has a grouped GEMM only in bf16 and fp8, on compute capability 9 and 10")
    right = weights.data.transpose(1, 2)
    if x.scale is None or weights.scale is None:
        return torch._grouped_mm(x.data, right, groups.ends)
    scales = x.scale.flatten(), weights.scale.flatten(1)
    return torch._scaled_grouped_mm(x.data, right, *scales, groups.ends, out_dtype=torch.bfloat16, use_fast_accum=True)


def grouped_work(space: Workspace, case: Case) -> Work:
    """Run a grouped GEMM. Each call's experts are a window on a pool, which moves past those that were just read."""
    shape, device = space.setup.shard, space.device
    make = partial(random_experts, expert_pool(space.setup, case), case.n, case.k, case.dtype, device)
    pool = space.keep(("experts", case.n, case.k, case.dtype), make)
    starts = range(0, copies(space.setup, cold_bytes(case)) * case.experts, case.experts)
    layers = [pool.expert(slice(start, start + shape.experts)) for start in starts]
    groups = routing_of(shape, case.batch // shape.active_experts, device).groups
    x = random_operand(case.batch, case.k, case.dtype, device)
    calls = [partial(grouped_linear, x, weights, groups, case.backend) for weights in layers]
    return checked_work(calls, lambda result: grouped_error(result, x, layers[-1], groups), TOLERANCES[case.dtype])
