"""A run by the turn of a session and by the stage of a ramp."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.latencies import Mask, Rows, failed, request_latencies_s, within
from roofcal.results.metrics.quantiles import latency_of
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.requests import Outcome, Samples
from roofcal.results.schema.runs import Latency, Ramp, Stage, TurnGroup

# Turns are listed singly up to the tenth, and then in ranges that double.
_FIRST_TURNS = np.array([*range(1, 11), *(10 * 2**power + 1 for power in range(14))])
_STAGE_S, _FEWEST_STAGES, _MOST_STAGES = 60.0, 5, 20
_LATENCIES = ("ttft", "tpot", "e2e")


class SessionAges:
    """Finds how long after the start the sessions' later turns arrive at their full rate."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._due_s: defaultdict[int, float] = defaultdict(float)

    def add(self, rows: Rows) -> None:
        counts, due_s = np.bincount(rows["turn"]), np.bincount(rows["turn"], rows["scheduled_s"])
        for turn in np.flatnonzero(counts).tolist():
            self._counts[turn] += int(counts[turn])
            self._due_s[turn] += float(due_s[turn])

    @property
    def sessions(self) -> int:
        return self._counts[0]

    @property
    def has_later_turns(self) -> bool:
        return max(self._counts, default=0) > 0

    def filled_s(self) -> float:
        """The mean age of a session at the turn by which nine tenths of the requests have come."""
        if not (self.sessions and self.has_later_turns):
            return 0.0
        turns = sorted(self._counts)
        reached = np.cumsum([self._counts[turn] for turn in turns])
        turn = turns[int(reached.searchsorted(0.9 * reached[-1]))]
        return max(0.0, self._due_s[turn] / self._counts[turn] - self._due_s[0] / self.sessions)


class _Group:
    """The counts and latencies of some of a run's requests."""

    def __init__(self) -> None:
        self.requests = self.ok = self.failed = self.good = self.prompt_tokens = self.cached_tokens = 0
        self.last_turn = 0
        self.latencies: dict[str, Latency | None] = {}

    def add(self, rows: Rows, good: Mask) -> None:
        ok = rows[rows["error"] == Outcome.OK]
        self.requests += len(rows)
        self.ok += len(ok)
        self.failed += int(failed(rows).sum())
        self.good += int(good.sum())
        self.prompt_tokens += int(ok["prompt_tokens"].sum(dtype=np.int64))
        self.cached_tokens += int(ok["cached_tokens"].clip(0).sum(dtype=np.int64))
        self.last_turn = max(self.last_turn, int(rows["turn"].max()) + 1)


class Breakdown:
    """Sorts the requests after the warm-up by turn, if `by_turn`, and by the stage in which they fell due."""

    def __init__(self, warmup_s: float, slo: Slo, ramp: Ramp | None, by_turn: bool) -> None:
        self._warmup_s, self._slo, self._ramp, self._by_turn = warmup_s, slo, ramp, by_turn
        self._turns: defaultdict[int, _Group] = defaultdict(_Group)
        self._stages: defaultdict[int, _Group] = defaultdict(_Group)
        self._reports_cache = False
        self._edges_s = _stage_edges_s(ramp) if ramp else np.zeros(1)
        self._ended, self._tokens = np.zeros((2, len(self._edges_s) - 1))

    def add(self, samples: Samples) -> None:
        if not (self._by_turn or self._ramp):
            return
        rows, good = samples.requests, within(samples, self._slo)
        self._reports_cache |= bool((rows["cached_tokens"] >= 0).any())
        for group, members in self._groups(rows):
            group.add(rows[members], good[members])
        if self._ramp:
            self._add_throughput(samples)

    def add_latencies(self, pieces: Callable[[], Iterable[Samples]]) -> None:
        """Read the samples again for each latency, so that only 4 bytes per request are held at a time."""
        for name in _LATENCIES if self._turns or self._stages else ():
            found: defaultdict[_Group, list[NDArray[np.float32]]] = defaultdict(list)
            for piece in pieces():
                values_s = request_latencies_s(piece.requests)[name].astype(np.float32)
                known = (piece.requests["error"] == Outcome.OK) & ~np.isnan(values_s)
                for group, members in self._groups(piece.requests):
                    found[group].append(values_s[members & known])
            for group, parts in found.items():
                group.latencies[name] = latency_of(np.concatenate(parts))

    def _groups(self, rows: Rows) -> Iterator[tuple[_Group, Mask]]:
        """Yield each turn and each stage that these requests fall in, and which of them do."""
        due_s = rows["scheduled_s"]
        turn = _FIRST_TURNS.searchsorted(rows["turn"] + 1.0, "right") - 1
        stage = self._edges_s[:-1].searchsorted(due_s, "right") - 1
        for groups, keys, kept in (
            (self._turns, turn, (due_s >= self._warmup_s) & self._by_turn),
            (self._stages, stage, (stage >= 0) & (due_s <= self._edges_s[-1] + 1e-6)),  # sessions outlast a ramp
        ):
            for key in np.unique(keys[kept]).tolist():
                yield groups[key], kept & (keys == key)

    def _add_throughput(self, samples: Samples) -> None:
        """Count replies and tokens in the stage in which they came."""
        rows, edges_s = samples.requests, self._edges_s
        served = ~failed(rows) & ~np.isnan(rows["first_s"])
        later_tokens = samples.gap_tokens * np.repeat(served, rows["gaps"]).astype(np.float64)
        first_tokens = rows["first_chunk_tokens"][served].astype(np.float64)
        self._ended += np.histogram(rows["last_s"][rows["error"] == Outcome.OK], edges_s)[0]
        self._tokens += np.histogram(rows["first_s"][served], edges_s, weights=first_tokens)[0]
        self._tokens += np.histogram(samples.chunk_times_s(), edges_s, weights=later_tokens)[0]

    def turns(self, withheld: Collection[str]) -> list[TurnGroup]:
        return [
            TurnGroup(turn=int(_FIRST_TURNS[key]), last_turn=group.last_turn, **self._figures(group, withheld))
            for key, group in sorted(self._turns.items())
        ]

    def stages(self, withheld: Collection[str], stopped_s: float) -> Iterator[Stage]:
        """Yield the stages in which a request fell due. A run that stopped early cuts its last one short."""
        for key, group in sorted(self._stages.items()):
            start_s, end_s = float(self._edges_s[key]), min(float(self._edges_s[key + 1]), stopped_s)
            if self._ramp and end_s > start_s:
                yield Stage(
                    start_s=start_s,
                    end_s=end_s,
                    rate=round(self._ramp.rate_at((start_s + end_s) / 2), 9),
                    req_s=float(self._ended[key]) / (end_s - start_s),
                    output_tok_s=float(self._tokens[key]) / (end_s - start_s),
                    **self._figures(group, withheld),
                )

    def _figures(self, group: _Group, withheld: Collection[str]) -> dict[str, Any]:
        judged = self._slo and not any(bound.metric in withheld for bound in self._slo)
        has_cache = self._reports_cache and group.prompt_tokens
        return {
            "requests": group.requests,
            "ok": group.ok,
            "failed": group.failed,
            "mean_prompt_tokens": group.prompt_tokens / group.ok if group.ok else None,
            "cached_share": group.cached_tokens / group.prompt_tokens if has_cache else None,
            "slo_share": group.good / group.requests if judged else None,
        } | {f"{name}_ms": None if name in withheld else group.latencies.get(name) for name in _LATENCIES}


def _stage_edges_s(ramp: Ramp) -> NDArray[np.float64]:
    stages = min(max(int((ramp.end_s - ramp.start_s) / _STAGE_S), _FEWEST_STAGES), _MOST_STAGES)
    return np.linspace(ramp.start_s, ramp.end_s, stages + 1)
