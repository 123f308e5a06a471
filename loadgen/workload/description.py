"""The description of a workload, from which `load`, `calibrate` and `plan` all draw their schedules."""

import math
from dataclasses import dataclass, replace

import numpy as np

from roofcal.loadgen.workload.lengths import Lengths
from roofcal.loadgen.workload.own_prompts import OwnPrompts
from roofcal.loadgen.workload.schedules import closed_loop, open_loop
from roofcal.loadgen.workload.traces import Trace
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One run for each of `rates` or of `concurrencies`, or one of the trace. An infinite rate is all at once."""

    scenario: str
    rates: list[float]
    concurrencies: list[int]
    burstiness: float
    requests: int | None
    duration_s: float | None
    sized: bool  # by the user
    warmup_s: float
    prompt: Lengths
    output: Lengths
    shared_prefix: float
    trace: Trace | None
    own: OwnPrompts | None
    seed: int

    @property
    def arrivals(self) -> str | None:
        if self.concurrencies or self.scenario == "offline":
            return None
        return "trace" if self.trace else {1: "poisson", math.inf: "constant"}.get(self.burstiness, "gamma")

    @property
    def load(self) -> str:
        """As the `load` column of a fitted table has it."""
        named = {"offline": "offline", "multi-stream": "static"}
        return named.get(self.scenario, "closed" if self.concurrencies else "open")

    @property
    def notices(self) -> list[Notice]:
        """What reading the user's trace or prompts left out or assumed."""
        return [notice for source in (self.trace, self.own) if source for notice in source.notices]

    def loads(self) -> list[tuple[float | None, int | None]]:
        return [(rate, None) for rate in self.rates] or [(None, n) for n in self.concurrencies] or [(None, None)]

    def sample(self, requests: int) -> Schedule:
        """Return requests with the lengths of the runs: the trace, or this many drawn at one a second."""
        return replace(self, requests=requests, duration_s=None).schedule(1.0, None)

    def schedule(self, rate: float | None, concurrency: int | None) -> Schedule:
        lengths, requests, duration_s = (self.prompt, self.output), self.requests, self.duration_s
        if self.trace:
            schedule = self.trace.schedule
        elif concurrency:
            schedule = closed_loop(concurrency, *lengths, requests=requests, duration_s=duration_s, seed=self.seed)
        else:
            shape, seed = self.burstiness, self.seed
            schedule = open_loop(
                rate or 0, *lengths, requests=requests, duration_s=duration_s, burstiness=shape, seed=seed
            )
        if self.own:
            given = np.resize(np.array(self.own.output_tokens, np.int32), len(schedule))
            outputs = np.where(given, given, schedule.output_tokens)
            schedule = replace(schedule, prompt_tokens=np.zeros(len(schedule), np.int32), output_tokens=outputs)
        return replace(schedule, shared_prefix=self.shared_prefix, lockstep=self.scenario == "multi-stream")
