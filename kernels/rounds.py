"""Interleave cases: each takes one sample a round, so that a host whose speed wanders slows all of them alike."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

from msgspec.structs import replace

from roofcal.results.schema.device import Case, CaseSamples

_HOPELESS = 1.5  # times the best candidate's time, at which one leaves its trial early
_SAMPLE_S, _FEWEST_SAMPLES = 0.02, 5  # about a decode step


def data_of(case: Case) -> Hashable:
    """Cases that may read the same weights have the same key. The cache is flushed between their turns."""
    return case.op, case.n, case.k


def _in_sweeps(cases: Iterable[Case]) -> list[Case]:
    """Every matrix at its first size, then every one at its second, and so on: one flush then serves a whole sweep."""
    seen, sweep = Counter[Hashable](), {}
    for case in cases:
        sweep[case] = seen[data_of(case)]
        seen[data_of(case)] += 1
    return sorted(sweep, key=sweep.__getitem__)


class Rounds:
    """A group of cases and their samples so far."""

    def __init__(self) -> None:
        self.done = 0
        self._first: dict[Case, CaseSamples] = {}
        self._turns: dict[Case, list[CaseSamples]] = {}
        self._left: set[Case] = set()

    def add(self, first: CaseSamples) -> None:
        """A case joins with its first answer, which has the value check and the time of a single call."""
        self._first[first.case], self._turns[first.case] = first, []
        if not first.times_s:
            self._left.add(first.case)

    @property
    def active(self) -> list[Case]:
        return _in_sweeps(case for case in self._first if case not in self._left)

    def take_round(self, take_turn: Callable[[Case], CaseSamples]) -> None:
        """A case that fails takes no more turns, and becomes a skip."""
        for case in self.active:
            turn = take_turn(case)
            self._turns[case].append(turn)
            if not turn.times_s:
                self._left.add(case)
        self.done += 1

    def drop_hopeless(self) -> None:
        """End the trial of each kernel that is far behind the best at its size."""
        best_s = {case: min(min(turn.times_s) for turn in self._turns[case]) for case in self.active}
        for case, time_s in best_s.items():
            size = replace(case, backend="")
            if any(replace(rival, backend="") == size for rival, s in best_s.items() if time_s > _HOPELESS * s):
                self._left.add(case)

    def samples(self) -> list[CaseSamples]:
        """One entry a case, in the order that they joined."""
        return [_joined(first, self._turns[case]) for case, first in self._first.items()]


def _pooled(turns: list[CaseSamples]) -> list[tuple[float, int]]:
    """Pool short turns from consecutive rounds into samples: the time of one call, and the calls behind it.

    Every pass meets some of a host's brief stalls, and most short turns meet none. A median of single turns would
    leave the stalls out of the prediction and in the pass.
    """
    calls = [turn.calls_per_sample for turn in turns]
    spent_s = [turn.times_s[0] * turn.calls_per_sample for turn in turns]
    size = math.ceil(_SAMPLE_S / statistics.median(spent_s))
    count = min(len(turns), max(len(turns) // size, _FEWEST_SAMPLES))
    pools = [slice(*ends) for ends in pairwise(index * len(turns) // count for index in range(count + 1))]
    return [(sum(spent_s[pool]) / sum(calls[pool]), sum(calls[pool])) for pool in pools]


def _joined(first: CaseSamples, turns: list[CaseSamples]) -> CaseSamples:
    """Join a case's turns. Its first call ran on warm data, so that counts only if the run ended before any turn."""
    if not turns:
        return first
    if not turns[-1].times_s:
        return turns[-1]
    waits = [turn.waited_share for turn in turns if turn.waited_share is not None]
    # A trial asks which kernel is fastest undisturbed, so its turns stay apart.
    apart = [(turn.times_s[0], turn.calls_per_sample) for turn in turns]
    times_s, calls = zip(*(apart if first.case.suite == "backend" else _pooled(turns)), strict=True)
    return replace(
        first,
        times_s=list(times_s),
        calls_per_sample=statistics.median_low(calls),
        waited_share=statistics.median(waits) if waits else None,  # as a few slow turns do not move the median time
        ended_s=turns[-1].ended_s,
    )
