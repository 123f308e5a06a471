"""The description of a workload, from which `load`, `calibrate` and `plan` all draw their schedules."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from roofcal.loadgen.workload.lengths import MOST_TOKENS, Lengths
from roofcal.loadgen.workload.own_prompts import TOKENS_PER_BYTE, OwnPrompts
from roofcal.loadgen.workload.schedules import CYCLE, at_rate, closed_loop, faster, limit_requests, open_loop, ramped
from roofcal.loadgen.workload.sessions import Turns, think_times_s, whole_prompts, with_turns
from roofcal.loadgen.workload.traces import Trace
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import Ramp


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec:
    """One run for each of `rates` or of `concurrencies`, or one of the trace. An infinite rate is all at once.

    With sessions, rates and `requests` count sessions.
    """

    scenario: str
    rates: list[float]  # a ramp has its mean here
    concurrencies: list[int]
    burstiness: float
    ramp: Ramp | None
    requests: int | None
    duration_s: float | None
    sized: bool  # by the user
    warmup_s: float
    prompt: Lengths
    output: Lengths
    match_given_replies: bool  # where `own` has a reply to a request, its length replaces `output`
    shared_prefix: float
    prefix_tokens: int
    turns: Turns | None
    think_ms: Lengths  # in the sessions of `own`
    trace: Trace | None  # with `own`, it gives the times, and any output lengths that are not 0
    time_scale: float  # already applied to the trace
    own: OwnPrompts | None
    seed: int
    notices: list[Notice] = field(default_factory=list)  # what reading it left out or assumed

    @property
    def arrivals(self) -> str | None:
        if self.concurrencies or self.scenario == "offline":
            return None
        return "trace" if self.trace else {1: "poisson", math.inf: "constant"}.get(self.burstiness, "gamma")

    @property
    def load(self) -> str:
        """The kind of load, as the `load` column of a fitted table names it."""
        named = {"offline": "offline", "multi-stream": "static"}
        return named.get(self.scenario, "closed" if self.concurrencies else "open")

    @property
    def has_history(self) -> bool:
        """Whether synthetic prompts take in the server's replies, and so must be text rather than token ids."""
        return bool(self.turns or (self.trace and self.trace.schedule.has_history))

    @property
    def mean_turns(self) -> float:
        sample = self.sample(2000)
        return len(sample) / sample.arrivals

    def loads(self) -> list[tuple[float | None, int | None]]:
        return [(rate, None) for rate in self.rates] or [(None, n) for n in self.concurrencies] or [(None, None)]

    def sample(self, arrivals: int) -> Schedule:
        """Return requests with the lengths of the runs: the trace, or this many arrivals at 1 request/s."""
        return replace(self, requests=arrivals, duration_s=None, ramp=None).schedule(None if self.trace else 1.0, None)

    def schedule(self, rate: float | None, concurrency: int | None) -> Schedule:
        """Build one run's schedule. Given a rate, a trace is sped up or slowed down to it."""
        schedule = self._arrivals(rate, concurrency)
        if self.own:
            schedule = self._with_own_prompts(schedule, self.own)
        elif self.turns:
            schedule = with_turns(schedule, self.turns, self.output, self.seed)
        if self.trace and rate and schedule.rate:
            schedule = faster(schedule, rate / schedule.rate)
        prefix_tokens = int(self.own.common_bytes * self.own.tokens_per_byte) if self.own else self.prefix_tokens
        lockstep = self.scenario == "multi-stream"
        return replace(schedule, shared_prefix=self.shared_prefix, prefix_tokens=prefix_tokens, lockstep=lockstep)

    def _arrivals(self, rate: float | None, concurrency: int | None) -> Schedule:
        lengths, requests, duration_s, seed = (self.prompt, self.output), self.requests, self.duration_s, self.seed
        if self.trace:
            return self.trace.schedule
        if concurrency and requests:
            return closed_loop(concurrency, *lengths, requests=requests, seed=seed)
        if concurrency:  # it goes round its schedule, which must hold the user's prompts a whole number of times
            lap = self.own.rows.arrivals if self.own else 1
            count = lap * math.ceil(max(CYCLE / self.mean_turns, concurrency) / lap)
            return replace(closed_loop(concurrency, *lengths, requests=count, seed=seed), duration_s=duration_s)
        shape, ramp = self.burstiness, self.ramp
        if not ramp:
            return open_loop(rate or 0, *lengths, requests=requests, duration_s=duration_s, burstiness=shape, seed=seed)
        expected = ramp.arrivals
        even = open_loop(
            1, *lengths, requests=requests, duration_s=duration_s and expected, burstiness=shape, seed=seed
        )
        return ramped(even if duration_s else at_rate(even, 1), ramp)

    def _with_own_prompts(self, arrivals: Schedule, own: OwnPrompts) -> Schedule:
        """Start one of the file's sessions at each arrival. Prompt lengths are estimated from the text."""
        limit_requests(len(arrivals) * len(own.rows) / own.rows.arrivals, "Give fewer --requests.")
        rows = faster(own.rows, self.time_scale).repeated(arrivals.arrival_s)
        count, outputs = len(rows), rows.output_tokens
        fallbacks = [  # for a request whose output length is still 0, in order
            arrivals.output_tokens if self.trace and count == len(arrivals) else 0,
            np.ceil(np.resize(own.reply_bytes, count) * TOKENS_PER_BYTE) if self.match_given_replies else 0,
            self.output.draw(count, np.random.default_rng([self.seed, 2])),
        ]
        for fallback in fallbacks:
            outputs = np.where(outputs, outputs, fallback).astype(np.int32)
        prompts = np.rint(rows.prompt_tokens * own.tokens_per_byte + own.template_tokens).clip(1, MOST_TOKENS)
        prompts = prompts.astype(np.int32)
        if sessions := rows.sessions:
            prompts = whole_prompts(prompts, outputs, sessions.carries_history)
            drawn_s = think_times_s(self.think_ms, count, self.seed)
            sessions = replace(sessions, think_s=np.where(np.isnan(sessions.think_s), drawn_s, sessions.think_s))
        return replace(
            arrivals, arrival_s=rows.arrival_s, prompt_tokens=prompts, output_tokens=outputs, sessions=sessions
        )
