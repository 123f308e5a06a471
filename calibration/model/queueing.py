"""The wait in a queue before servers whose work takes a fixed time."""

import math

MOST_TICKS = 16  # arrivals that are any more even are as good as constant


def queue_wait_s(rate: float, capacity: float, servers: float, ticks: float) -> float:
    """The mean wait below capacity, by Sakasegawa's approximation to G/D/c.

    The queue gets every `ticks`-th request of a Poisson stream. Even arrivals steady it as more servers would.
    """
    load = rate / capacity
    return float(load ** (math.sqrt(2 * (servers * ticks + 1)) - 1) / (2 * ticks * capacity * (1 - load)))
