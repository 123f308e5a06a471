"""The traffic that a plan must carry, and the part of it that is enough to simulate.

Requests are dealt to the replicas in turn, so one replica's share stands for a fleet of any size.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Traffic:
    """A trace has `arrival_s`. Without it, the lengths are a sample and requests arrive at random."""

    rate: float
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    arrival_s: NDArray[np.float64] | None = None
    seed: int = 0

    @cached_property
    def mean_prompt(self) -> float:
        return float(self.prompt_tokens.mean())

    @cached_property
    def mean_output(self) -> float:
        return float(self.output_tokens.mean())

    @cached_property
    def longest(self) -> int:
        return int((self.prompt_tokens.astype(np.int64) + self.output_tokens).max())

    def excerpt(self, replicas: int, in_flight: float, prefill_steps: float = 1.0) -> Excerpt:
        """A replica is expected to hold `in_flight` requests, and to take `prefill_steps` over a prompt."""
        affordable = min(_MOST_STEPS * max(1.0, in_flight), _MOST_TOKENS) / self.mean_output
        affordable = min(affordable, _MOST_PREFILL_STEPS / prefill_steps)
        most = int(min(max(affordable, _LEAST_REQUESTS), _MOST_REQUESTS))
        if self.arrival_s is not None:
            return self._of_trace(self.arrival_s, replicas, most)
        warmup = math.ceil(_WARMUP_TURNS * in_flight)
        wanted = warmup + max(_ENOUGH_REQUESTS, math.ceil(_MEASURED_TURNS * in_flight))
        count = min(wanted, most)
        # Every n-th arrival of a Poisson process is a sum of n exponential gaps.
        arrival_s = np.cumsum(np.random.default_rng(self.seed).gamma(replicas, 1 / self.rate, count))
        schedule = Schedule(arrival_s, np.resize(self.prompt_tokens, count), np.resize(self.output_tokens, count))
        return Excerpt(schedule, 1, float(arrival_s[min(warmup, count // 3)]))

    def _of_trace(self, arrival_s: NDArray[np.float64], replicas: int, most: int) -> Excerpt:
        """As many replicas' shares as are affordable, or else the busiest stretch of one."""
        each = math.ceil(len(arrival_s) / replicas)
        shares = min(replicas, len(arrival_s), max(1, most // each))
        picked = np.flatnonzero(np.arange(len(arrival_s)) % replicas < shares)
        if len(picked) > most:
            times_s = arrival_s[picked]
            start = int((times_s[most - 1 :] - times_s[: len(picked) - most + 1]).argmin())
            picked = picked[start : start + most]
        times_s = arrival_s[picked] - arrival_s[picked[0]]
        schedule = Schedule(times_s, self.prompt_tokens[picked], self.output_tokens[picked])
        return Excerpt(schedule, shares, 0.0)
