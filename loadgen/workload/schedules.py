"""Build schedules from a rate or a number of clients. One seed gives one schedule, and the same lengths at any rate."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.lengths import Lengths, fixed
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import Ramp

MOST_REQUESTS = 100_000_000
CYCLE = 100_000  # lengths that a closed loop of unknown count goes round


def limit_requests(count: float, fix: str) -> None:
    if count > MOST_REQUESTS:
        raise InputError(f"the run would hold over {MOST_REQUESTS:,} requests. {fix}")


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
    """Schedule arrivals with gamma gaps of shape `burstiness`: 1 is Poisson, less is burstier, infinity is constant.

    The first request is due at 0, and at an infinite rate all are. The run ends at whichever limit comes first.
    """
    expected = min(requests or math.inf, rate * (duration_s or math.inf))
    limit_requests(expected, "Give a lower --requests or --duration.")
    count = int(min(requests or math.inf, expected + 10 * math.sqrt(expected / burstiness) + 10 / burstiness + 2))
    arrival_s = _arrivals(rate, min(count, MOST_REQUESTS), burstiness, seed)
    if duration_s is not None:
        arrival_s = arrival_s[: max(1, arrival_s.searchsorted(duration_s - 1e-9))]
    return Schedule(arrival_s, *_lengths(prompt, output, len(arrival_s), seed))


def at_rate(schedule: Schedule, rate: float) -> Schedule:
    """Stretch the arrivals so that their mean rate is exact. A few hundred random gaps can be a tenth off."""
    drawn = schedule.rate
    return replace(schedule, arrival_s=schedule.arrival_s * (drawn / rate)) if drawn else schedule


def faster(schedule: Schedule, time_scale: float) -> Schedule:
    """Speed up a trace, the waits within its sessions included. A `time_scale` of 2 is twice as fast."""
    if time_scale == 1:
        return schedule
    if sessions := schedule.sessions:
        sessions = replace(
            sessions, think_s=sessions.think_s / time_scale, not_before_s=sessions.not_before_s / time_scale
        )
    return replace(schedule, arrival_s=schedule.arrival_s / time_scale, sessions=sessions)


def ramped(schedule: Schedule, ramp: Ramp) -> Schedule:
    """Move arrivals that come at one a second to the times at which the ramp expects as many."""
    held = np.minimum(schedule.arrival_s, ramp.from_rate * ramp.start_s)
    rest, slope = schedule.arrival_s - held, (ramp.to_rate - ramp.from_rate) / (ramp.end_s - ramp.start_s)
    # With a linear rate, the arrivals so far are the time so far x the mean of the rates then and now.
    mean_rate = (ramp.from_rate + np.sqrt(np.maximum(ramp.from_rate**2 + 2 * slope * rest, 0))) / 2
    ramped_s = np.divide(rest, mean_rate, out=np.zeros_like(rest), where=rest > 0)
    return replace(schedule, arrival_s=ramped_s + (held / ramp.from_rate if ramp.from_rate else ramp.start_s))


def closed_loop(
    concurrency: int,
    prompt: Lengths | int,
    output: Lengths | int,
    *,
    requests: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
) -> Schedule:
    """Schedule requests for a number of clients. Give either `requests` or `duration_s`."""
    count = requests or max(CYCLE, concurrency)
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
    """Cut a schedule at whichever limit comes first. Both count arrivals, so a session stays whole."""
    count = int(schedule.arrival_s.searchsorted(duration_s)) if duration_s else len(schedule)
    if requests:
        count = min(count, int(schedule.session_numbers().searchsorted(requests)))
    return schedule if count == len(schedule) else schedule.take(np.arange(count))


def longest_request(schedule: Schedule) -> int:
    """Find the most tokens in a request, prompt and output. It goes in pieces so that fixed lengths stay unexpanded."""
    pieces = (slice(start, start + CYCLE) for start in range(0, len(schedule), CYCLE))
    return max(int((schedule.prompt_tokens[piece] + schedule.output_tokens[piece]).max()) for piece in pieces)


def fit_context(schedule: Schedule, context_tokens: int) -> Schedule:
    """Shorten requests that are too long, and end a session before the turn whose history no longer fits.

    A request loses from its prompt first, but keeps at least half the context for that.
    """
    if sessions := schedule.sessions:
        overflows = np.cumsum(
            sessions.carries_history & (schedule.prompt_tokens + schedule.output_tokens > context_tokens)
        )
        schedule = schedule.take(np.flatnonzero(overflows == overflows[np.arange(len(schedule)) - sessions.turn]))
    room = context_tokens - np.minimum(schedule.prompt_tokens, context_tokens // 2)
    outputs = np.minimum(schedule.output_tokens, room)
    return replace(
        schedule, prompt_tokens=np.minimum(schedule.prompt_tokens, context_tokens - outputs), output_tokens=outputs
    )
