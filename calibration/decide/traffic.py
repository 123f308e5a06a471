"""The traffic that a plan must carry, and the part of it that is enough to simulate.

Requests, or whole sessions, are dealt to the replicas in turn, so one replica's share stands for a fleet of any size.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from roofcal.calibration.model.prefix_cache import Block, Sharing, ideal_hit_tokens, sharing
from roofcal.calibration.model.routing import route
from roofcal.calibration.specs.deployment import Routing
from roofcal.results.schema.requests import Schedule

# A trial's size: enough requests for a p99 and a settled queue, within what a search can afford.
_ENOUGH_REQUESTS = 3000
_MOST_REQUESTS = 12_000
_LEAST_REQUESTS = 20
_MOST_STEPS = 1_500_000
_MOST_PREFILL_STEPS = 60_000
_MOST_TOKENS = 15_000_000
_WARMUP_TURNS, _MEASURED_TURNS = 2, 6  # in lifetimes of a request


@dataclass(frozen=True)
class Excerpt:
    schedule: Schedule
    replicas: int
    warmup_s: float
    pause_share: float = 1.0  # to which the pauses in sessions were shortened


@dataclass(frozen=True)
class Traffic:
    """Unless `requests` are a trace, they are a sample, and they or their sessions arrive at random."""

    rate: float  # requests per second, counting every turn
    requests: Schedule
    is_trace: bool = False
    seed: int = 0
    cached_share: float | None = None  # as stated. Otherwise hits follow from what the requests share.

    @property
    def prompt_tokens(self) -> NDArray[np.int32]:
        return self.requests.prompt_tokens

    @property
    def output_tokens(self) -> NDArray[np.int32]:
        return self.requests.output_tokens

    @cached_property
    def mean_turns(self) -> float:
        return len(self.requests) / self.requests.arrivals

    @cached_property
    def thinking_s(self) -> float:
        """The mean time that a session spends between its turns."""
        sessions = self.requests.sessions
        return float(sessions.think_s[sessions.turn > 0].sum()) / self.requests.arrivals if sessions else 0.0

    @cached_property
    def mean_prompt(self) -> float:
        return float(self.prompt_tokens.mean())

    @cached_property
    def mean_output(self) -> float:
        return float(self.output_tokens.mean())

    @cached_property
    def longest(self) -> int:
        return int((self.prompt_tokens.astype(np.int64) + self.output_tokens).max())

    @cached_property
    def _sharing(self) -> tuple[list[Sharing], tuple[Block, ...]]:
        return sharing(self.requests)

    @cached_property
    def best_cached_share(self) -> float:
        """The hit rate if nothing is evicted or sent to the wrong replica, unless one is stated."""
        if self.cached_share is not None or not self.requests.shares_prefixes:
            return self.cached_share or 0.0
        return sum(ideal_hit_tokens(self.requests, *self._sharing)) / len(self.requests) / self.mean_prompt

    @cached_property
    def common_tokens(self) -> float:
        """The mean length of the prefix that all requests have in common."""
        requests = self.requests
        fixed = np.minimum(requests.prefix_tokens, self.prompt_tokens - 1).mean()
        return float(fixed or requests.shared_prefix * (self.mean_prompt - 1) * (not requests.has_history))

    def excerpt(
        self, replicas: int, in_flight: float, prefill_steps: float = 1.0, routing: Routing | None = None
    ) -> Excerpt:
        """A replica is expected to hold `in_flight` requests, and to take `prefill_steps` over a prompt."""
        affordable = min(_MOST_STEPS * max(1.0, in_flight), _MOST_TOKENS) / self.mean_output
        affordable = min(affordable, _MOST_PREFILL_STEPS / prefill_steps)
        most = int(max(min(affordable, _MOST_REQUESTS) / self.mean_turns, _LEAST_REQUESTS))  # arrivals, from here on
        if self.is_trace:
            return self._of_trace(replicas, most, routing)
        rate = self.rate / self.mean_turns
        thinking = rate / replicas * self.thinking_s
        # Sessions that outlast the trial would never reach their full load. Shorter pauses offer the same load.
        shortened = min(1.0, most / (_WARMUP_TURNS + _MEASURED_TURNS) / thinking) if thinking else 1.0
        open_sessions = in_flight + shortened * thinking
        warmup = math.ceil(_WARMUP_TURNS * open_sessions)
        count = min(warmup + math.ceil(max(_ENOUGH_REQUESTS / self.mean_turns, _MEASURED_TURNS * open_sessions)), most)
        # Every n-th arrival of a Poisson process is a sum of n exponential gaps.
        arrival_s = np.cumsum(np.random.default_rng(self.seed).gamma(replicas, 1 / rate, count))
        schedule = self.requests.repeated(arrival_s)
        if sessions := schedule.sessions:
            schedule = replace(schedule, sessions=replace(sessions, think_s=sessions.think_s * np.float32(shortened)))
        return Excerpt(schedule, 1, float(arrival_s[min(warmup, count // 3)]), shortened)

    def _of_trace(self, replicas: int, most: int, routing: Routing | None) -> Excerpt:
        """Take as many replicas' shares as are affordable, or else the busiest stretch of one."""
        trace, numbers = self.requests, self.requests.session_numbers()
        shares = min(replicas, trace.arrivals, max(1, most // math.ceil(trace.arrivals / replicas)))
        owners = route(trace, self._sharing[0], routing, replicas)[0] if routing == "prefix" else numbers % replicas
        picked = np.flatnonzero(owners < shares)
        if len(picked) > (rows := int(most * self.mean_turns)):
            times_s = trace.arrival_s[picked]
            start = int((times_s[rows - 1 :] - times_s[: len(picked) - rows + 1]).argmin())
            first, last = numbers[picked[[start, start + rows - 1]]]
            picked = picked[(first <= numbers[picked]) & (numbers[picked] <= last)]
        schedule = trace.take(picked)
        return Excerpt(replace(schedule, arrival_s=schedule.arrival_s - schedule.arrival_s[0]), shares, 0.0)
