"""The closed form under an arrival rate below capacity: the batch that sustains it, and the waits on the way in."""

import math
from collections.abc import Callable
from functools import cache

from roofcal.calibration.model.batch import OperatingPoint, Replica
from roofcal.calibration.model.prefill_queue import PrefillQueue
from roofcal.calibration.model.queueing import MOST_TICKS, queue_wait_s

_PRECISION = 1e-6


def open_loop(replica: Replica, rate: float, ticks: float) -> OperatingPoint:
    """`rate` is the replica's own: every `ticks`-th request of a Poisson stream."""
    ticks, gaps, full = int(min(ticks, MOST_TICKS)), replica.output - 1, replica.full
    latencies = cache(PrefillQueue(replica, rate, ticks).latencies)

    def demand(size: float) -> float:
        """Little's law. A Poisson arrival finds the mean batch and adds itself; an even one is half of it already."""
        found = latencies(size)
        return (1 + 1 / ticks) / 2 + rate * (found.prefill_wait_s + found.first_token_s + found.decode_s)

    starting = max(0.0, full.prompts - 1) if replica.caps.mixed_steps else 0.0  # hold places, but do not decode yet
    size = _least_fixed_point(demand, 1.0, max(1.0, full.size - starting))
    found = latencies(size)
    # The chance that the request before is still running, with a Weibull law for the gap between the two.
    busy = -math.expm1(-(min(rate * (found.first_token_s + found.decode_s), 20) ** math.sqrt(ticks)))
    ttft_s = found.prefill_wait_s + found.first_token_s + _slot_wait_s(replica, rate, ticks)
    ttft_s += busy * (found.decode_wait_s + replica.wait_steps * found.step_s)
    tpot_s = found.decode_s / gaps if gaps else found.step_s
    if replica.caps.mixed_steps or not gaps:
        tpot_s = min(tpot_s, replica.tpot_s(full))
    else:
        # No request stalls for more prompts than the batch has other places.
        others = replica.room - 1
        tpot_s = min(tpot_s, full.decode_s + others * min(replica.cycle(0, 1).duration_s, 1 / rate) / gaps)
        if size == replica.room and demand(size) > size:
            # Prefill goes first and starves decode until the batch is full. The batch then decodes to its end, in a
            # wave, while a queue forms. The further the demand is above the room, the more of the time is spent so.
            waves = (1 - size / demand(size)) * others / size
            queue_s = rate * (gaps * full.decode_s) ** 2 / (2 * size * (1 - rate * full.prefill_s))
            stall_s = max(others / rate / 2 - queue_s, others * full.prefill_s / 2)
            ttft_s += waves * queue_s
            tpot_s += waves * (full.decode_s + stall_s / gaps - tpot_s)
    return OperatingPoint(size, rate, replica.front_s + ttft_s, tpot_s, replica.batch(size).prefill_s, False)


def _slot_wait_s(replica: Replica, rate: float, ticks: int) -> float:
    """The wait for a place in the batch. A batch runs faster as it empties, which steadies it as more servers would."""
    full = replica.full
    return queue_wait_s(rate, full.req_s, replica.room * full.service_s / replica.batch(1).service_s, ticks)


def _least_fixed_point(function: Callable[[float], float], low: float, high: float) -> float:
    """The first value from `low` on that a rising function does not exceed, or else `high`.

    There can be several, where steps cost more above some size. Secants from below find the one that a load reaches.
    """
    value, excess = low, function(low) - low
    guess, above = value + excess, math.inf
    for _ in range(60):
        if abs(excess) < _PRECISION * value or value == (high if excess > 0 else low):
            break
        low, above = (value, above) if excess > 0 else (low, value)
        last_value, last_excess = value, excess
        value = min(guess, high) if low < guess < above else (low + above) / 2
        excess = function(value) - value
        if value == last_value:
            break
        slope = (excess - last_excess) / (value - last_value)
        guess = min(value - excess / slope if slope < 0 else 1.25 * value + excess, 2 * value + abs(excess))
    return value
