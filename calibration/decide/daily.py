"""A day's traffic, and the fleet that each part of it needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from roofcal.calibration.decide.fleet import Fleet, Goal, OutOfWork, Trials
from roofcal.calibration.decide.planning import SLACK
from roofcal.calibration.model.bisection import fewest

HOURS_A_DAY = 24


@dataclass(frozen=True)
class DemandPeriod:
    start_hour: float
    hours: float
    share: float  # of the peak rate


def mean_share(day: list[DemandPeriod]) -> float:
    return sum(period.hours * period.share for period in day) / HOURS_A_DAY


def autoscale(peak: Fleet, goal: Goal, shares: set[float], most_work: float) -> tuple[dict[float, Fleet], bool]:
    """The smallest fleet of the peak's layout that meets the SLO at each share of its rate, and is never empty.

    Half the traffic can need more than half the fleet, as fewer replicas get burstier arrivals. So shares are
    simulated, the middle one first. Once the work is spent, a share gets its part of the next larger fleet.
    The second value tells whether that happened.
    """
    top = max(peak.pool_sizes)

    def sized(size: int) -> Fleet:
        return peak.sized(*(math.ceil(at_peak * size / top) for at_peak in peak.pool_sizes))

    sizes, estimated = {0.0: 1, 1.0: top}, False
    pending = [[0.0, *sorted(shares - set(sizes)), 1.0]]
    for span in pending:  # which grows
        if len(span) > 2:
            middle, most = len(span) // 2, sizes[span[-1]]
            share = span[middle]
            guess = max(sizes[span[0]], math.ceil(round(most * share / span[-1], 9)))
            trials = Trials(replace(goal, traffic=replace(goal.traffic, rate=share * goal.traffic.rate)), most_work)
            sizes[share] = guess
            try:
                sizes[share] = _fewest(sized, trials, guess, sizes[span[0]], most)
                most_work -= trials.spent
            except OutOfWork:
                most_work, estimated = 0.0, True
            pending += [span[: middle + 1], span[middle:]]
    return {share: sized(sizes[share]) for share in shares}, estimated


def _fewest(sized: Callable[[int], Fleet], trials: Trials, guess: int, least: int, enough: int) -> int:
    return fewest(lambda size: size == enough or trials.passes(sized(size)), guess, least, enough, SLACK) or enough
