"""Mean latencies under an arrival rate, beside a decoding batch of a given size.

Each cycle prefills the prompts that arrived during the one before, so a long cycle is followed by long ones. A replica
that gets every n-th request of a Poisson stream sees that stream tick n times for each arrival. The ticks that have
gathered at the start of a cycle are a Markov chain, which is solved here for any cost of a cycle.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roofcal.calibration.model.batch import Replica

Floats = NDArray[np.float64]

_MOST_PROMPTS = 2000  # in a cycle
_SPREAD = 0.25  # puts large counts of ticks one standard deviation apart, which still sums a Poisson law exactly
_ONSET = 6  # states
_LEAST_ARRIVALS = 1e-7  # in a cycle; the chain is singular at 0


class Latencies(NamedTuple):
    """The first three add up to the time from a request's arrival at the engine to its first token."""

    decode_wait_s: float  # for the end of a decode step, if the batch is never empty
    prefill_wait_s: float  # for the end of a prefill cycle
    first_token_s: float
    decode_s: float  # from a request's first token to its last
    step_s: float  # one that a request may sit out: a mean step, or less if even arrivals seldom meet a prefill


def _exact(ticks: int) -> int:
    return 2 * ticks + 4


@cache
def _states(ticks: int) -> tuple[Floats, Floats, Floats]:
    """Each state's prompts and spare ticks, and the part of each move's log probability that no rate changes.

    Small counts of ticks have a state each. A large one stands for its neighbours too.
    """
    exact = _exact(ticks)
    index = np.arange(exact + math.sqrt(_MOST_PROMPTS * ticks / _SPREAD))
    beyond = np.maximum(0.0, index - exact)
    # The spacing starts to grow smoothly, or sums over the states would be off where it does.
    onset = -np.expm1(-((beyond / _ONSET) ** 2))
    counts = index + _SPREAD * beyond**2 * onset
    widths = 1 + 2 * _SPREAD * beyond * (onset + (beyond / _ONSET) ** 2 * (1 - onset))
    spare = np.where(beyond > 0, ticks // 2, counts % ticks)
    log_weights = [
        [
            math.log(width) - math.lgamma(count - left + 1) if count >= left else -math.inf
            for count, width in zip(counts, widths, strict=True)
        ]
        for left in range(ticks)
    ]
    return (counts - spare) / ticks, spare, np.array(log_weights)[spare.astype(int)]


class PrefillQueue:
    """`rate` is the replica's own, and below its capacity. `ticks` is the replicas that share the stream."""

    def __init__(self, replica: Replica, rate: float, ticks: int) -> None:
        prompts, spare, log_weights = _states(ticks)
        # Leave out the states that the chain all but never reaches.
        arrivals = rate * replica.cycle(replica.full.size, 1).duration_s
        most_prompts = 3.1 + (3 * arrivals + 8 / math.sqrt(ticks)) / (1 - rate / replica.full.req_s)
        used = int(np.count_nonzero(prompts < most_prompts))
        self._replica, self._rate, self._ticks = replica, rate, ticks
        self._prompts, self._log_weights = prompts[:used], log_weights[:used, :used]
        self._counts = self._prompts * ticks + spare[:used]
        # The ticks that prompts have waited in all, when a state is reached. A wide state has the mean of its phases.
        self._wide = self._counts > _exact(ticks)
        phase = np.where(self._wide, (ticks**2 - 1) / 6, spare[:used] * (ticks - spare[:used]))
        self._waited = np.where(self._prompts > 0, (self._counts * (self._counts - ticks) + phase) / (2 * ticks), 0.0)
        self._balance = np.eye(used) + 1 / used

    def latencies(self, decoding: float) -> Latencies:
        replica, prompts = self._replica, self._prompts
        listed = prompts.tolist()
        cycles = {count: replica.cycle(decoding, count) for count in set(listed)}
        cycles_s, decodes, first_tokens_s = np.array([cycles[count] for count in listed]).T
        tick_rate = self._ticks * max(self._rate, _LEAST_ARRIVALS / cycles_s[0])
        log_moves = np.log(tick_rate * cycles_s)[:, None] * self._counts + self._log_weights
        moves = np.exp(log_moves - log_moves.max(axis=1, keepdims=True))
        moves /= moves.sum(axis=1, keepdims=True)
        fundamental = np.linalg.inv(self._balance - moves)
        shares = np.maximum(fundamental.sum(axis=0) @ moves, 1e-12)

        own = shares * prompts  # the cycle that prefills a request
        # After a wide state the phase of the stream is lost, and arrivals wait half a cycle.
        waited = np.where(self._wide, (tick_rate * cycles_s) ** 2 / (2 * self._ticks), moves @ self._waited)
        waits_s = shares * waited / (tick_rate * own.sum())
        own /= own.sum()
        decoded = shares * decodes
        token_s = shares @ cycles_s / decoded.sum()
        steps_s = cycles_s / np.maximum(prompts / replica.step_prompts, 1)

        # A request starts to decode just after a prefill, when more prompts wait than usual, or fewer if they come
        # evenly. `excess_s` is all that this adds to the batch's usual time.
        above_s = cycles_s - token_s * decodes
        later_s = moves @ (fundamental @ above_s)
        rest, usual_rest = 1 - first_tokens_s / cycles_s, (1 - 1 / np.maximum(decodes, 1)) / 2
        excess_s = float(own @ (rest * above_s + later_s) - decoded @ (usual_rest * above_s + later_s) / decoded.sum())
        gaps = replica.output - 1
        if excess_s > 0 and replica.caps.mixed_steps:
            # It is paid off step by step, and a short reply ends before all of it is.
            more = np.minimum(1, rest * decodes)
            first_s = float(own @ (more * steps_s + (1 - more) * (moves @ steps_s)) - token_s)
            excess_s *= 1 - min(max(1 - first_s / excess_s, 0.0), 1.0) ** gaps
        stalls_s = max(0.0, gaps * float(token_s - cycles_s[0]))
        if excess_s >= 0 or not gaps:
            stalls_s += min(gaps, 1) * excess_s
        else:
            # Even arrivals leave a short reply undisturbed, and the more even, the sharper the corner.
            stalls_s = _norm(stalls_s, -excess_s, self._ticks) + excess_s
        met = shares * (moves @ prompts)  # the cycle in which a request arrives
        decode_wait_s = float(waits_s[: self._ticks].sum())
        return Latencies(
            decode_wait_s=decode_wait_s,
            prefill_wait_s=float(waits_s.sum()) - decode_wait_s,
            first_token_s=float(own @ first_tokens_s),
            decode_s=float(gaps * cycles_s[0] + stalls_s),
            step_s=float(min(shares @ cycles_s / (shares @ (cycles_s / steps_s)), met @ steps_s / met.sum())),
        )


def _norm(one: float, other: float, order: int) -> float:
    larger = max(one, other)
    return float(larger * (1 + (min(one, other) / larger) ** order) ** (1 / order))
