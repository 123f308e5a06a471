"""Samplers: CUDA events around graph replays, or the wall clock on a CPU."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice, pairwise
from pathlib import Path

import torch

from roofcal.kernels.stop_rule import Sampler

Call = Callable[[], object]

_SHORTEST_GRAPH_S = 0.002  # so that the gap between two replays does not count
_MOST_ROUNDS = 64
_SPIN_CYCLES = 400_000  # about 0.2 ms
_REST = 4.0  # times a burst's length: too little duty to reach the power cap
_LONGEST_REST_S = 0.06


class CaptureError(RuntimeError):
    """The process cannot go on: its stream, allocator and random generator may all still think they are capturing."""


def wall_sampler(calls: Sequence[Call], clock: Callable[[], float] = time.perf_counter) -> Sampler:
    """A unit is one call. The rotation goes on from sample to sample."""
    turn = cycle(calls)

    def sample(repeats: int, count: int) -> list[float]:
        marks = [clock()]
        for _ in range(count):
            for call in islice(turn, repeats):
                call()
            marks.append(clock())
        return [end - start for start, end in pairwise(marks)]

    return sample


def core_waits_s() -> dict[str, float]:
    """How long each thread of this process has been ready to run with no core to run on, where Linux reports it."""
    waits_s = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError, ValueError):
            waits_s[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits_s


def hold_stream(cycles: int = _SPIN_CYCLES) -> None:
    """Spin on the device, so that what follows is queued before it is due and the launch is not timed."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def time_on_stream(unit: Call, repeats: int, count: int, ahead: Call) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]  # type: ignore[no-untyped-call]
    ahead()
    events[0].record()
    for event in events[1:]:
        for _ in range(repeats):
            unit()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def cuda_unit(calls: Sequence[Call], *, graph: bool) -> tuple[Call, int]:
    """A whole number of rotations as one unit of work, and the calls in it."""

    def rotate() -> None:
        for call in calls:
            call()

    # The first rotation compiles, plans and allocates workspaces, none of which a capture allows.
    rotation_s = time_on_stream(rotate, 1, 1, ahead=rotate)[0]
    if not graph:
        return rotate, len(calls)
    rounds = min(math.ceil(_SHORTEST_GRAPH_S / max(rotation_s, 1e-6)), _MOST_ROUNDS)
    captured = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(captured, stream=torch.cuda.current_stream()):
            for _ in range(rounds):
                rotate()
    except torch.OutOfMemoryError:  # the capture has ended cleanly, and eager launches would be the wrong cure
        raise
    except RuntimeError as error:
        raise CaptureError(str(error)) from error
    captured.replay()  # the first replay uploads the graph
    return captured.replay, rounds * len(calls)


def steady_sampler(unit: Call) -> Sampler:
    return lambda repeats, count: time_on_stream(unit, repeats, count, ahead=unit)


def burst_sampler(unit: Call, unit_s: float) -> Sampler:
    def sample(repeats: int, count: int) -> list[float]:
        times_s = []
        for _ in range(count):
            time.sleep(min(_REST * repeats * unit_s, _LONGEST_REST_S))
            times_s += time_on_stream(unit, repeats, 1, ahead=hold_stream)
        return times_s

    return sample
