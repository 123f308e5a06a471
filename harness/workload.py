"""Turn the flags of `load`, `calibrate` and `plan` into a Workload, with every check that needs no server."""

import math
from dataclasses import replace
from pathlib import Path

from roofcal.harness.flags.measure import LoadOptions
from roofcal.loadgen.workload.description import Workload
from roofcal.loadgen.workload.lengths import fixed
from roofcal.loadgen.workload.own_prompts import read_prompts
from roofcal.loadgen.workload.schedules import first_part
from roofcal.loadgen.workload.traces import Trace, faster, load_trace
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import (
    MOST_SECONDS,
)
from roofcal.results.schema.conditions import Conditions, Scalar, declared

LOAD_LENGTHS = 512, 128  # prompt and output tokens
DEFAULT_RATE, DEFAULT_DURATION_S = 1.0, 30.0
OFFLINE_REQUESTS = 1000
QUERY_SIZE = 8  # MLPerf's samples in a multi-stream query


def read_workload(
    options: LoadOptions, trace: Trace | None = None, lengths: tuple[int, int] = LOAD_LENGTHS
) -> Workload:
    """Build the workload. `trace` stands in for the file that the options name, and `lengths` for flags left out."""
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
    workload = Workload(
        scenario=scenario,
        rates=rates,
        concurrencies=concurrencies,
        burstiness=_burstiness(options),
        requests=requests,
        duration_s=duration_s or (None if requests or trace else warmup_s + DEFAULT_DURATION_S),
        sized=sized,
        warmup_s=warmup_s,
        prompt=options.prompt_tokens or fixed(lengths[0]),
        output=options.output_tokens or fixed(lengths[1]),
        shared_prefix=options.shared_prefix,
        trace=trace,
        own=own,
        seed=options.seed,
    )
    _check_length_of_runs(workload)
    return workload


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


def _check_length_of_runs(workload: Workload) -> None:
    lengths_s = [
        min(workload.duration_s or math.inf, (workload.requests or math.inf) / rate) for rate in workload.rates
    ]
    if workload.trace:
        lengths_s = [float(workload.trace.schedule.arrival_s[-1])]
    if max(lengths_s, default=0) > MOST_SECONDS:
        fix = "Check the unit of its times, or add --duration" if workload.trace else "Raise --rate, or add --duration"
        raise InputError(f"the run would last {max(lengths_s) / 86_400:,.0f} days. {fix}.")
    shortest_s = min(lengths_s, default=workload.duration_s or math.inf)
    if workload.warmup_s and workload.warmup_s >= shortest_s:
        raise InputError(f"--warmup covers the whole run of {shortest_s:.3g} s. Shorten it, or run for longer.")


def workload_conditions(workload: Workload, options: LoadOptions) -> Conditions:
    """What decides whether two records did the same work."""
    lengths: list[Scalar] = [
        one.values[0] if one.kind == "fixed" else str(one) for one in (workload.prompt, workload.output)
    ]
    if workload.trace:
        lengths = ["trace", "trace"]
    elif workload.own:
        lengths = ["own prompts", "own prompts" if any(workload.own.output_tokens) else lengths[1]]
    facts: dict[str, Scalar | None] = {
        "scenario": workload.scenario,
        "load": workload.load,
        "prompt_tokens": lengths[0],
        "output_tokens": lengths[1],
        "seed": workload.seed,
        "workload.arrivals": workload.arrivals,
        "workload.burstiness": workload.burstiness if workload.arrivals == "gamma" else None,
        "workload.shared_prefix": workload.shared_prefix or None,
        "workload.trace": options.trace.name if options.trace else None,
        "workload.time_scale": options.time_scale if workload.trace else None,
        "workload.prompts_sha256": workload.own.digest if workload.own else None,
        "workload.allow_eos": options.allow_eos or None,
        "workload.fit_context": options.fit_context or None,
    }
    return {key: declared(value) for key, value in facts.items() if value is not None}
