"""Interleave cases: each takes one sample a round, so that a host whose speed wanders slows all of them alike."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from msgspec.structs import replace

from roofcal.results.schema.device import Case, CaseSamples

_HOPELESS = 1.5  # times the best candidate's time, at which one leaves its trial early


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


def _joined(first: CaseSamples, turns: list[CaseSamples]) -> CaseSamples:
    """The first call ran on warm data and outside the rounds, so it counts only where a run ended before any turn."""
    if not turns:
        return first
    if not turns[-1].times_s:
        return turns[-1]
    waits = [turn.waited_share for turn in turns if turn.waited_share is not None]
    return replace(
        first,
        times_s=[time_s for turn in turns for time_s in turn.times_s],
        calls_per_sample=statistics.median_low(turn.calls_per_sample for turn in turns),
        waited_share=statistics.median(waits) if waits else None,  # as a few slow turns do not move the median time
        ended_s=turns[-1].ended_s,
    )
