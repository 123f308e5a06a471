"""From the flags of `roofcal load` to the runs that they ask for. All that can be checked offline is checked here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import Struct

from roofcal.loadgen.run.max_rate import MOST_RATE
from roofcal.loadgen.workload.lengths import Lengths, fixed, parse_lengths
from roofcal.loadgen.workload.own_prompts import OwnPrompts, read_prompts
from roofcal.loadgen.workload.schedules import MOST_REQUESTS, closed_loop, first_part, open_loop
from roofcal.loadgen.workload.traces import Trace, faster, load_trace
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.metrics.slo import Slo, parse_slo
from roofcal.results.readers.quantities import (
    MOST_SECONDS,
    parse_count,
    parse_list,
    parse_number,
    parse_seconds,
    parse_share,
)
from roofcal.results.schema.conditions import Conditions, Scalar, declared
from roofcal.results.schema.requests import Schedule

SCENARIOS = ("server", "offline", "single-stream", "multi-stream")
DEFAULT_PROMPT_TOKENS, DEFAULT_OUTPUT_TOKENS = 512, 128
DEFAULT_RATE, DEFAULT_DURATION_S = 1.0, 30.0
OFFLINE_REQUESTS = 1000
QUERY_SIZE = 8  # MLPerf's samples in a multi-stream query
MOST_WORKERS = 1024

Number = str | float | None


class LoadOptions(Struct, kw_only=True, omit_defaults=True):
    """The flags of `roofcal load`, under the same names. A number may be given as it is, or as text such as `8k`."""

    url: str
    served_model: str | None = None
    api: str | None = None
    api_key_env: str = "ROOFCAL_API_KEY"
    headers: list[str] = []
    ca_file: str | None = None
    extra_body: str | None = None
    timeout: Number = None
    scenario: str | None = None
    rate: Number = None
    concurrency: Number = None
    arrivals: str | None = None
    burstiness: Number = None
    requests: Number = None
    duration: Number = None
    warmup: Number = None
    prompt_tokens: str | int | None = None
    output_tokens: str | int | None = None
    shared_prefix: Number = None
    trace: str | None = None
    time_scale: float = 1.0
    prompts: str | None = None
    fit_context: bool = False
    allow_eos: bool = False
    seed: int = 0
    slo: str | None = None
    find_max_rate: bool = False
    stop_early: bool = True
    workers: int | None = None
    ray: str | None = None
    gpu: str | None = None
    model: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    tp: int | None = None
    replicas: int | None = None
    price: Number = None
    engine: str | None = None
    max_batch: Number = None
    kv_tokens: Number = None
    chunked_prefill: bool | None = None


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
    _check_numbers(options)
    requests = None if options.requests is None else parse_count(options.requests, "--requests", most=MOST_REQUESTS)
    duration_s = None if options.duration is None else parse_seconds(options.duration, "--duration")
    sized = bool(requests or duration_s)
    own = read_prompts(Path(options.prompts)) if options.prompts else None
    if options.trace:
        trace = trace or _read_trace(options, requests, duration_s)
    elif not sized:
        requests = len(own.prompts) if own else OFFLINE_REQUESTS if scenario == "offline" else None
    warmup_s = parse_seconds(options.warmup or 0, "--warmup", allow_zero=True)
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
        prompt=_lengths(options.prompt_tokens, "--prompt-tokens", DEFAULT_PROMPT_TOKENS),
        output=_lengths(options.output_tokens, "--output-tokens", DEFAULT_OUTPUT_TOKENS),
        shared_prefix=parse_share(options.shared_prefix or 0, "--shared-prefix", allow_zero=True),
        trace=trace,
        own=own,
        seed=options.seed,
        slo=() if options.slo is None else parse_slo(options.slo),
    )
    _check_length_of_runs(plan)
    return plan


def _scenario(options: LoadOptions) -> str:
    if options.scenario is None:
        if options.concurrency is not None:
            return "closed-loop"
        return "offline" if _is_infinite(options.rate) else "server"
    names = {name.replace("-", ""): name for name in SCENARIOS}
    if scenario := names.get(options.scenario.lower().replace("-", "").replace("_", "")):
        return scenario
    raise InputError(f"unknown --scenario {options.scenario!r}. {did_you_mean(options.scenario, SCENARIOS)}")


def _is_infinite(value: Number) -> bool:
    return str(value).strip().lower() == "inf"


def _refuse_conflicts(options: LoadOptions, scenario: str) -> None:
    """A flag that would have no effect is refused, so that no one believes that it had."""
    timing = ("rate", "arrivals", "burstiness", "trace", "find_max_rate")
    unused = {
        "--concurrency": timing if scenario == "closed-loop" else (),
        f"--scenario {scenario}": {
            "server": ("concurrency",),
            "offline": (*timing[_is_infinite(options.rate) :], "concurrency", "duration", "warmup"),
            "single-stream": (*timing, "concurrency"),
            "multi-stream": timing,
        }.get(scenario, ()),
        "--trace": (*timing[:3], "find_max_rate", "prompt_tokens", "output_tokens", "prompts") if options.trace else (),
        "--prompts": ("prompt_tokens", "shared_prefix", "fit_context") if options.prompts else (),
        "--requests in a closed loop": ("duration",) if options.requests and scenario != "server" else (),
    }
    for cause, names in unused.items():
        for name in names:
            value = getattr(options, name)
            if value is not None and value is not False and (name, str(value)) != ("warmup", "0"):
                raise InputError(f"--{name.replace('_', '-')} does not go with {cause}. Leave one of them out.")
    if options.time_scale != 1 and not options.trace:
        raise InputError("--time-scale sets the speed of a trace. Add --trace, or use --rate.")
    if options.find_max_rate and not options.slo:
        raise InputError("--find-max-rate needs an objective. Add one such as --slo ttft.p99=500ms,tpot.p99=30ms.")


def _check_numbers(options: LoadOptions) -> None:
    parse_count(options.seed, "--seed", allow_zero=True, most=2**63)
    parse_number(options.time_scale, "--time-scale")
    if options.workers is not None:
        parse_count(options.workers, "--workers", most=MOST_WORKERS)


def _loads(options: LoadOptions, scenario: str) -> tuple[list[float], list[int]]:
    if options.concurrency is not None:
        return [], parse_list(str(options.concurrency), "--concurrency", lambda n, flag: parse_count(n, flag, most=1e6))
    if scenario != "server":
        return ([math.inf], []) if scenario == "offline" else ([], [1 if scenario == "single-stream" else QUERY_SIZE])
    if options.rate is None:
        return [] if options.trace else [DEFAULT_RATE], []
    rates = parse_list(str(options.rate), "--rate", lambda rate, flag: parse_number(rate, flag, most=MOST_RATE))
    if options.find_max_rate and (len(rates) > 2 or rates[0] > rates[-1]):
        raise InputError("with --find-max-rate, --rate is where to start, or START,HIGHEST. Give one or two rates.")
    return rates, []


def _burstiness(options: LoadOptions) -> float:
    if options.arrivals is not None and options.burstiness is not None:
        raise InputError("--burstiness sets the arrivals itself. Leave out --arrivals.")
    if options.burstiness is None:
        shapes = {"poisson": 1.0, "constant": math.inf}
        if (name := (options.arrivals or "poisson").lower()) not in shapes:
            raise InputError(f"--arrivals cannot be {name!r}. Give poisson or constant, or use --burstiness.")
        return shapes[name]
    shape = math.inf if _is_infinite(options.burstiness) else parse_number(options.burstiness, "--burstiness")
    if shape < 0.001:
        raise InputError(f"--burstiness {shape:g} is one burst. Give 0.001 or more, or use --scenario offline.")
    return shape


def _lengths(text: str | int | None, flag: str, default: int) -> Lengths:
    return fixed(default) if text is None else parse_lengths(text, flag)


def _read_trace(options: LoadOptions, requests: int | None, duration_s: float | None) -> Trace:
    whole = load_trace(Path(options.trace or ""))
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
        "workload.trace": options.trace and Path(options.trace).name,
        "workload.time_scale": options.time_scale if plan.trace else None,
        "workload.prompts_sha256": plan.own.digest if plan.own else None,
        "workload.allow_eos": options.allow_eos or None,
        "workload.fit_context": options.fit_context or None,
    }
    return {key: declared(value) for key, value in facts.items() if value is not None}
