"""Searches along one number: for where a condition changes, and for a peak."""

import math
from collections.abc import Callable

_PRECISION = 1e-6


def largest(holds: Callable[[float], bool], low: float, high: float, precision: float = _PRECISION) -> float | None:
    """The largest value between two positive ones for which the condition holds, or None if it never does."""
    if holds(high):
        return high
    if not holds(low):
        return None
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def highest(function: Callable[[float], float], low: float, high: float) -> float:
    """Where a smooth function with few peaks is highest, between two positive values: a scan, then finer ones."""
    best, points = low, 24
    while high > low * 1.001:
        ratio = (high / low) ** (1 / points)
        best = max((low * ratio**point for point in range(points + 1)), key=function)
        low, high, points = max(low, best / ratio), min(high, best * ratio), 5
    return best


def fewest(holds: Callable[[int], bool], guess: int, least: int, most: int, slack: float = 0.0) -> int | None:
    """The smallest whole number that holds, or one within the share `slack` of it. A right guess takes two tries."""
    if least > most:
        return None
    failing, passing = least - 1, most + 1
    trial, stride = min(max(guess, least), most), max(1, guess // 16)
    while passing - failing > (max(1, slack * passing) if passing <= most else 1):
        if holds(trial):
            passing = trial
        else:
            failing = trial
        if passing > most:
            trial = min(failing + stride, most)
        elif failing < least:
            trial = max(passing - stride, least)
        else:
            trial = (failing + passing) // 2
        stride *= 2
    return passing if passing <= most else None
