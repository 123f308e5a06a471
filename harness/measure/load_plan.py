"""From the flags of `roofcal load` to the runs that they ask for. All that can be checked offline is checked here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from roofcal.harness.flags.measure import LoadOptions
from roofcal.loadgen.workload.lengths import Lengths, fixed
from roofcal.loadgen.workload.own_prompts import OwnPrompts, read_prompts
from roofcal.loadgen.workload.schedules import closed_loop, first_part, open_loop
from roofcal.loadgen.workload.traces import Trace, faster, load_trace
from roofcal.results.errors import InputError
from roofcal.results.metrics.slo import Slo
from roofcal.results.readers.quantities import (
    MOST_SECONDS,
)
from roofcal.results.schema.conditions import Conditions, Scalar, declared
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule

DEFAULT_PROMPT_TOKENS, DEFAULT_OUTPUT_TOKENS = 512, 128
DEFAULT_RATE, DEFAULT_DURATION_S = 1.0, 30.0
OFFLINE_REQUESTS = 1000
QUERY_SIZE = 8  # MLPerf's samples in a multi-stream query


@dataclass(frozen=True, kw_only=True)
class Plan:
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
    slo: Slo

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


def plan_load(options: LoadOptions, trace: Trace | None = None) -> Plan:
    """`trace` stands in for the file that the options name."""
    scenario = _scenario(options)
    _refuse_conflicts(options, scenario)
    requests, duration_s, warmup_s = options.requests, options.duration, options.warmup
    sized = bool(requests or duration_s)
    own = read_prompts(options.prompts) if options.prompts else None
    if options.trace:
        trace = trace or _read_trace(options, requests, duration_s)
    elif not sized:
        requests = len(own.prompts) if own else OFFLINE_REQUESTS if scenario == "offline" else None
    rates, concurrencies = _loads(options, scenario)
    plan = Plan(
        scenario=scenario,
        rates=rates,
        concurrencies=concurrencies,
        burstiness=_burstiness(options),
        requests=requests,
        duration_s=duration_s or (None if requests or trace else warmup_s + DEFAULT_DURATION_S),
        sized=sized,
        warmup_s=warmup_s,
        prompt=options.prompt_tokens or fixed(DEFAULT_PROMPT_TOKENS),
        output=options.output_tokens or fixed(DEFAULT_OUTPUT_TOKENS),
        shared_prefix=options.shared_prefix,
        trace=trace,
        own=own,
        seed=options.seed,
        slo=options.slo,
    )
    _check_length_of_runs(plan)
    return plan


def _scenario(options: LoadOptions) -> str:
    return options.scenario or ("closed-loop" if options.concurrency else "offline" if _at_once(options) else "server")


def _at_once(options: LoadOptions) -> bool:
    return options.rate == (math.inf,)


def _refuse_conflicts(options: LoadOptions, scenario: str) -> None:
    """A flag that would have no effect is refused, so that no one believes that it had."""
    timing = ("rate", "arrivals", "burstiness", "trace", "find_max_rate")
    unused = {
        "--concurrency": timing if scenario == "closed-loop" else (),
        f"--scenario {scenario}": {
            "server": ("concurrency",),
            "offline": (*timing[_at_once(options) :], "concurrency", "duration", "warmup"),
            "single-stream": (*timing, "concurrency"),
            "multi-stream": timing,
        }.get(scenario, ()),
        "--trace": (*timing[:3], "find_max_rate", "prompt_tokens", "output_tokens", "prompts") if options.trace else (),
        "--prompts": ("prompt_tokens", "shared_prefix", "fit_context") if options.prompts else (),
        "--requests in a closed loop": ("duration",) if options.requests and scenario != "server" else (),
    }
    for cause, names in unused.items():
        if flag := options.first_given(names):
            raise InputError(f"{flag} does not go with {cause}. Leave one of them out.")
    if options.time_unit and not options.trace:
        raise InputError("--time-unit is the unit of a trace's times. Add --trace, or leave it out.")
    if options.time_scale != 1 and not options.trace:
        raise InputError("--time-scale sets the speed of a trace. Add --trace, or use --rate.")
    if options.find_max_rate and not options.slo:
        raise InputError("--find-max-rate needs an objective. Add one such as --slo ttft.p99=500ms,tpot.p99=30ms.")


def _loads(options: LoadOptions, scenario: str) -> tuple[list[float], list[int]]:
    if options.concurrency:
        return [], list(options.concurrency)
    if scenario != "server":
        return ([math.inf], []) if scenario == "offline" else ([], [1 if scenario == "single-stream" else QUERY_SIZE])
    if not options.rate:
        return [] if options.trace else [DEFAULT_RATE], []
    rates = list(options.rate)
    if math.inf in rates:
        raise InputError("--rate inf sends every request at once, and is a scenario of its own. Give it alone.")
    if options.find_max_rate and (len(rates) > 2 or rates[0] > rates[-1]):
        raise InputError("with --find-max-rate, --rate is where to start, or START,HIGHEST. Give one or two rates.")
    return rates, []


def _burstiness(options: LoadOptions) -> float:
    if options.arrivals is not None and options.burstiness is not None:
        raise InputError("--burstiness sets the arrivals itself. Leave out --arrivals.")
    return options.burstiness or (math.inf if options.arrivals == "constant" else 1.0)


def _read_trace(options: LoadOptions, requests: int | None, duration_s: float | None) -> Trace:
    whole = load_trace(Path(options.trace or ""), options.time_unit)
    if whole.schedule.prefixes and options.shared_prefix:
        raise InputError(f"{options.trace} has shared prefixes of its own. Leave out --shared-prefix.")
    return replace(whole, schedule=first_part(faster(whole.schedule, options.time_scale), requests, duration_s))


def _check_length_of_runs(plan: Plan) -> None:
    lengths_s = [min(plan.duration_s or math.inf, (plan.requests or math.inf) / rate) for rate in plan.rates]
    if plan.trace:
        lengths_s = [float(plan.trace.schedule.arrival_s[-1])]
    if max(lengths_s, default=0) > MOST_SECONDS:
        fix = "Check the unit of its times, or add --duration" if plan.trace else "Raise --rate, or add --duration"
        raise InputError(f"the run would last {max(lengths_s) / 86_400:,.0f} days. {fix}.")
    shortest_s = min(lengths_s, default=plan.duration_s or math.inf)
    if plan.warmup_s and plan.warmup_s >= shortest_s:
        raise InputError(f"--warmup covers the whole run of {shortest_s:.3g} s. Shorten it, or run for longer.")


def workload_conditions(plan: Plan, options: LoadOptions) -> Conditions:
    """What decides whether two records did the same work."""
    lengths: list[Scalar] = [one.values[0] if one.kind == "fixed" else str(one) for one in (plan.prompt, plan.output)]
    if plan.trace:
        lengths = ["trace", "trace"]
    elif plan.own:
        lengths = ["own prompts", "own prompts" if any(plan.own.output_tokens) else lengths[1]]
    facts: dict[str, Scalar | None] = {
        "scenario": plan.scenario,
        "load": plan.load,
        "prompt_tokens": lengths[0],
        "output_tokens": lengths[1],
        "seed": plan.seed,
        "workload.arrivals": plan.arrivals,
        "workload.burstiness": plan.burstiness if plan.arrivals == "gamma" else None,
        "workload.shared_prefix": plan.shared_prefix or None,
        "workload.trace": options.trace.name if options.trace else None,
        "workload.time_scale": options.time_scale if plan.trace else None,
        "workload.prompts_sha256": plan.own.digest if plan.own else None,
        "workload.allow_eos": options.allow_eos or None,
        "workload.fit_context": options.fit_context or None,
    }
    return {key: declared(value) for key, value in facts.items() if value is not None}
