"""Schedules from a rate or a number of clients. One seed gives one schedule, and the same lengths at any rate."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.lengths import Lengths, fixed
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Prefixes, Schedule

MOST_REQUESTS = 100_000_000

_CYCLE = 100_000  # lengths that a closed loop of unknown count goes round


def open_loop(
    rate: float,
    prompt: Lengths | int,
    output: Lengths | int,
    *,
    requests: int | None = None,
    duration_s: float | None = None,
    burstiness: float = 1.0,
    seed: int = 0,
) -> Schedule:
    """Gaps are gamma with shape `burstiness`: 1 is Poisson, less is burstier, infinity is constant.

    The first request is due at 0, and at an infinite rate all are. The run ends at whichever limit comes first.
    """
    expected = min(requests or math.inf, rate * (duration_s or math.inf))
    if expected > MOST_REQUESTS:
        raise InputError(f"the run would hold over {MOST_REQUESTS:,} requests. Give a lower --requests or --duration.")
    count = int(min(requests or math.inf, expected + 10 * math.sqrt(expected / burstiness) + 10 / burstiness + 2))
    arrival_s = _arrivals(rate, min(count, MOST_REQUESTS), burstiness, seed)
    if duration_s is not None:
        arrival_s = arrival_s[: max(1, arrival_s.searchsorted(duration_s - 1e-9))]
    return Schedule(arrival_s, *_lengths(prompt, output, len(arrival_s), seed))


def at_rate(schedule: Schedule, rate: float) -> Schedule:
    """The same bursts, stretched so that their mean rate is exact. A few hundred random gaps can be a tenth off."""
    span_s = float(schedule.arrival_s[-1])
    return replace(schedule, arrival_s=schedule.arrival_s / span_s * (len(schedule) - 1) / rate) if span_s else schedule


def closed_loop(
    concurrency: int,
    prompt: Lengths | int,
    output: Lengths | int,
    *,
    requests: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
) -> Schedule:
    """Give either `requests` or `duration_s`."""
    count = requests or max(_CYCLE, concurrency)
    zeros = np.broadcast_to(np.float64(0), (count,))
    return Schedule(zeros, *_lengths(prompt, output, count, seed), concurrency, None if requests else duration_s)


def _arrivals(rate: float, count: int, burstiness: float, seed: int) -> NDArray[np.float64]:
    if math.isinf(burstiness):
        times = np.arange(count, dtype=np.float64)
    else:
        times = np.random.default_rng([seed, 0]).gamma(burstiness, 1 / burstiness, count)
        times[0] = 0.0
        np.cumsum(times, out=times)
    times /= rate
    return times


def _lengths(
    prompt: Lengths | int, output: Lengths | int, count: int, seed: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    prompts, outputs = (
        (lengths if isinstance(lengths, Lengths) else fixed(lengths)).draw(count, np.random.default_rng([seed, stream]))
        for stream, lengths in enumerate((prompt, output), 1)
    )
    return prompts, outputs


def first_part(schedule: Schedule, requests: int | None, duration_s: float | None) -> Schedule:
    """The schedule up to whichever limit comes first."""
    due = int(schedule.arrival_s.searchsorted(duration_s)) if duration_s else len(schedule)
    count = min(requests or due, due)
    prefixes = schedule.prefixes
    return replace(
        schedule,
        arrival_s=schedule.arrival_s[:count],
        prompt_tokens=schedule.prompt_tokens[:count],
        output_tokens=schedule.output_tokens[:count],
        prefixes=prefixes
        and Prefixes(prefixes.blocks[: prefixes.starts[count]], prefixes.starts[: count + 1], prefixes.block_tokens),
    )


def longest_request(schedule: Schedule) -> int:
    """Prompt and output together, taken in pieces so that fixed lengths stay unexpanded."""
    pieces = (slice(start, start + _CYCLE) for start in range(0, len(schedule), _CYCLE))
    return max(int((schedule.prompt_tokens[piece] + schedule.output_tokens[piece]).max()) for piece in pieces)


def fit_context(schedule: Schedule, context_tokens: int) -> Schedule:
    """A request that is too long loses from its prompt first, but keeps at least half the context for that."""
    room = context_tokens - np.minimum(schedule.prompt_tokens, context_tokens // 2)
    outputs = np.minimum(schedule.output_tokens, room)
    return replace(
        schedule, prompt_tokens=np.minimum(schedule.prompt_tokens, context_tokens - outputs), output_tokens=outputs
    )
