"""Time a CPU's small operations as a pass meets them: each just after a GEMM, which is not timed.

A GEMM leaves its result spread over the caches of all cores, and their own code evicted. In a loop by themselves,
the small operations take about half the time.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from roofcal.kernels.cpu_linear import CPU_KERNELS
from roofcal.kernels.kv_cache import KvCache
from roofcal.kernels.linear import Operand
from roofcal.kernels.small_ops import PlainOps

_MOST_WEIGHTS = 2**21  # enough to sweep a core's own caches. A deeper GEMM would only cost time.


class PausingClock:
    """A clock that stands still during some calls."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._paused_s = clock, 0.0

    def __call__(self) -> float:
        return self._clock() - self._paused_s

    def untimed(self, call: Callable[[], Tensor]) -> Tensor:
        start = self._clock()
        result = call()
        self._paused_s += self._clock() - start
        return result


def _gemm_that_makes(like: Tensor, hidden: int) -> Callable[[], Tensor]:
    """A GEMM whose result is normal, random and of this shape: on oneDNN, the usual winner, where that runs."""
    rows, width = like.shape
    depth = min(hidden, max(1, _MOST_WEIGHTS // width))
    x, weight = like.new_empty(rows, depth).normal_(), like.new_empty(width, depth).normal_(std=depth**-0.5)
    try:
        gemm = partial(CPU_KERNELS["onednn"](weight), x)
        gemm()
    except (RuntimeError, AttributeError):
        return partial(torch.nn.functional.linear, x, weight)
    return gemm


class AfterGemmOps(PlainOps):
    """The plain operations. An argument that a GEMM would have made is replaced by a real GEMM's fresh result."""

    def __init__(self, device: torch.device, hidden: int, clock: PausingClock) -> None:
        super().__init__(device)
        self._hidden, self._clock = hidden, clock
        self._gemms: dict[torch.Size, Callable[[], Tensor]] = {}

    def _fresh(self, like: Tensor) -> Tensor:
        def run() -> Tensor:
            if like.shape not in self._gemms:
                self._gemms[like.shape] = _gemm_that_makes(like, self._hidden)
            return self._gemms[like.shape]()

        return self._clock.untimed(run)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, dtype: str, scale: float = 1.0
    ) -> tuple[Tensor, Operand]:
        return super().add_norm(self._fresh(update), residual, weight, dtype, scale)

    def silu_gate(self, gate_up: Tensor, dtype: str, scale: float = 1.0) -> Operand:
        return super().silu_gate(self._fresh(gate_up), dtype, scale)

    def rotate_and_cache(self, qkv: Tensor, angles: Tensor, kv: KvCache, start: int, scale: float = 1.0) -> Tensor:
        return super().rotate_and_cache(self._fresh(qkv), angles, kv, start, scale)
