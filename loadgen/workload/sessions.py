"""Build sessions: requests that follow one another's replies, and whose prompts grow by the history."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roofcal.loadgen.workload.lengths import MOST_TOKENS, Lengths
from roofcal.loadgen.workload.schedules import limit_requests
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Schedule, Sessions

MOST_TURNS = 65_535  # what a sample's `turn` holds

_PIECE = 4096  # sessions


@dataclass(frozen=True)
class Turns:
    """The shape of a synthetic session."""

    count: Lengths
    added_tokens: Lengths  # by each later turn, after the reply before it
    think_ms: Lengths


def with_turns(first: Schedule, turns: Turns, output: Lengths, seed: int) -> Schedule:
    """Make each request the first turn of a session. One seed gives the same sessions at any rate."""
    counts = turns.count.draw(len(first), np.random.default_rng([seed, 3]))
    total = int(counts.sum(dtype=np.int64))
    limit_requests(total, "Give fewer --turns or --requests.")
    outputs = output.draw(total, np.random.default_rng([seed, 2]))
    prompts, turn, added_draws = np.empty(total, np.int32), np.empty(total, np.uint16), np.random.default_rng([seed, 4])
    rows = slice(0, 0)
    for start in range(0, len(first), _PIECE):  # so that a long run needs no more memory than it keeps
        piece = slice(start, start + _PIECE)
        rows = slice(rows.stop, rows.stop + int(counts[piece].sum()))
        turn[rows] = numbered_turns(counts[piece])
        added = turns.added_tokens.draw(rows.stop - rows.start, added_draws).copy()
        added[turn[rows] == 0] = first.prompt_tokens[piece]
        prompts[rows] = whole_prompts(added, outputs[rows], turn[rows] > 0)
    at_once = np.broadcast_to(np.float32(0), (total,))
    sessions = Sessions(turn, think_times_s(turns.think_ms, total, seed), at_once, turn > 0)
    arrival_s = np.repeat(first.arrival_s, counts)
    return replace(first, arrival_s=arrival_s, prompt_tokens=prompts, output_tokens=outputs, sessions=sessions)


def think_times_s(think_ms: Lengths, count: int, seed: int) -> NDArray[np.float32]:
    if think_ms.kind == "fixed":
        return np.broadcast_to(np.float32(think_ms.values[0] / 1e3), (count,))  # takes no memory
    return np.divide(think_ms.draw(count, np.random.default_rng([seed, 5])), 1e3, dtype=np.float32)


def numbered_turns(counts: ArrayLike) -> NDArray[np.uint16]:
    """Number the turns of sessions with these many each: [2, 3] gives 0, 1, 0, 1, 2."""
    counts = np.asarray(counts)
    if counts.max() > MOST_TURNS:
        raise InputError(f"a session has {counts.max():,} turns, and the limit is {MOST_TURNS:,}. Split it.")
    steps = np.ones(counts.sum(), np.int32)
    steps[0], steps[np.cumsum(counts)[:-1]] = 0, 1 - counts[:-1]
    return np.cumsum(steps, out=steps).astype(np.uint16)


def whole_prompts(
    added: NDArray[np.int32], outputs: NDArray[np.int32], carries_history: NDArray[np.bool_]
) -> NDArray[np.int32]:
    """Add to each request's new tokens the prompt and the reply before it, where it carries them."""
    reached = np.cumsum(added + np.roll(outputs, 1) * carries_history, dtype=np.int64)
    before = reached - added
    before[carries_history] = 0
    reached -= np.maximum.accumulate(before, out=before)
    if reached.max() > MOST_TOKENS:
        raise InputError(f"a session grows to {reached.max():,} tokens, over the limit of {MOST_TOKENS:,}. Shorten it.")
    return reached.astype(np.int32)


def request_s(schedule: Schedule, ttft_s: float, tpot_s: float) -> float:
    """Estimate how long a request lasts on average, on a server with these latencies."""
    return ttft_s + tpot_s * float(schedule.output_tokens[:10_000].mean())


def session_s(schedule: Schedule, ttft_s: float, tpot_s: float) -> float:
    """Estimate how long a session lasts on average, think times included, on a server with these latencies."""
    busy_s = request_s(schedule, ttft_s, tpot_s) * len(schedule) / schedule.arrivals
    if not (sessions := schedule.sessions):
        return busy_s
    thinking_s = float(sessions.think_s[sessions.turn > 0].sum()) / schedule.arrivals
    return max(busy_s + thinking_s, float(sessions.not_before_s[np.roll(sessions.turn, -1) == 0].mean()))
