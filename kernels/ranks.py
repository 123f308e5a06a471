"""One rank of a torchrun job: load every GPU at once, then time all-reduces. usage: ranks FOLDER

FOLDER holds the job. Each rank appends its samples to a file of its own there.
"""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace

from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels import timing
from roofcal.kernels.case_runner import CaseRunner
from roofcal.kernels.linear import FLOATS, relative_error
from roofcal.kernels.nvml import error_counts
from roofcal.kernels.protocol import RANKS_JOB, Order
from roofcal.results.schema.device import Case, CaseSamples

_SAMPLES = 10
_CALLS = 20  # each multiplies the values by the ranks, so the buffer is refilled before every sample
_FEW_CALLS, _FEW_FROM_BYTES = 3, 2**25
_QUEUEING_CYCLES = 10_000_000  # about 5 ms, in which the host queues a sample's calls


def all_reduce_samples(case: Case, group: dist.ProcessGroup, device: torch.device) -> CaseSamples:
    """Time one all-reduce size. Every rank makes the same number of calls, and each sample is the slowest rank's."""
    cuda, dtype = device.type == "cuda", FLOATS[case.dtype]
    pattern = torch.arange(case.traffic_bytes // dtype.itemsize, dtype=torch.int32, device=device) % 7 + 1
    start = (pattern * (dist.get_rank() + 1)).to(dtype)
    buffer = start.clone()
    call = partial(dist.all_reduce, buffer, group=group)
    call()
    error = relative_error(buffer[-4096:], pattern[-4096:] * (case.batch * (case.batch + 1) // 2))
    calls = _CALLS if cuda and case.traffic_bytes < _FEW_FROM_BYTES else _FEW_CALLS

    def line_up() -> None:
        if cuda:
            timing.hold_stream(_QUEUEING_CYCLES)
        call()  # the ranks leave this one together

    def sample() -> float:
        buffer.copy_(start)
        if cuda:
            return timing.time_on_stream(call, calls, 1, ahead=line_up)[0]
        line_up()
        return timing.wall_sampler([call])(calls, 1)[0]

    times_s = torch.tensor([sample() / calls for _ in range(1 + _SAMPLES)][1:], dtype=torch.float64)
    dist.all_reduce(times_s, dist.ReduceOp.MAX, group)
    return CaseSamples(
        case=replace(case, backend="nccl" if cuda else "gloo"),
        times_s=times_s.tolist(),
        timing="eager" if cuda else "wall",
        calls_per_sample=calls,
        value_error=error,
        values_ok=error < 0.02,
    )


def _uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def run_rank(setup: DeviceSetup, orders: list[Order], keep: Callable[[CaseSamples], None]) -> None:
    rank, cuda = int(os.environ["RANK"]), setup.device.kind == "cuda"
    gpu = setup.cards[rank]
    if cuda:
        device = replace(setup.device, index=gpu, uuid=_uuid(gpu))
    else:
        device = replace(setup.device, threads=max(1, setup.device.threads // len(setup.cards)))
    runner = CaseRunner(replace(setup, device=device))
    # The ranks meet over gloo, so that the GPUs are measured even where NCCL does not start.
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    reductions = [order.case for order in orders if order.case.op == "all_reduce"]
    for order in orders[: len(orders) - len(reductions)]:
        dist.barrier()
        keep(replace(runner.run(order).samples, card=gpu))
    members = list(range(reductions[0].batch))
    group = dist.new_group(members, timedelta(seconds=60), "cpu:gloo,cuda:nccl" if cuda else "gloo")
    for case in reductions if rank in members else ():
        samples = all_reduce_samples(case, group, runner.device)
        if rank == 0 and cuda and case is reductions[-1]:  # the links have now carried all of their traffic
            samples = replace(samples, error_counts={index: error_counts(_uuid(index)) for index in setup.cards})
        if rank == 0:
            keep(samples)
    dist.barrier()


def main() -> None:
    folder = Path(sys.argv[1])
    setup, orders = msgspec.json.decode((folder / RANKS_JOB).read_bytes(), type=tuple[DeviceSetup, list[Order]])
    with (folder / f"{int(os.environ['RANK']):03}.jsonl").open("ab", buffering=0) as file:

        def keep(samples: CaseSamples) -> None:
            file.write(msgspec.json.encode(samples) + b"\n")

        run_rank(setup, orders, keep)
    os._exit(0)  # NCCL's teardown can hang, and everything is on disk


if __name__ == "__main__":
    main()
