"""Turn the flags of `load`, `calibrate` and `plan` into a WorkloadSpec, with every check that needs no server."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from roofcal.harness.flags.measure import LoadOptions
from roofcal.loadgen.workload.description import WorkloadSpec
from roofcal.loadgen.workload.lengths import Lengths, fixed
from roofcal.loadgen.workload.own_prompts import TOKENS_PER_BYTE, OwnPrompts, holds_prompts, read_prompts
from roofcal.loadgen.workload.schedules import faster, first_part
from roofcal.loadgen.workload.sessions import Turns
from roofcal.loadgen.workload.traces import Trace, load_trace, read_stored_trace
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import MOST_SECONDS
from roofcal.results.schema.conditions import Conditions, Scalar, declared, detected
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import Ramp
from roofcal.results.store.archive import Stored

TRACE_FILE = "trace.npz"
LOAD_LENGTHS = 512, 128  # prompt and output tokens
DEFAULT_TURN_TOKENS = 100
DEFAULT_RATE, DEFAULT_DURATION_S = 1.0, 30.0
OFFLINE_REQUESTS = 1000
QUERY_SIZE = 8  # MLPerf's samples in a multi-stream query

_ARRIVAL_FLAGS = ("rate", "ramp", "arrivals", "burstiness")


def read_workload(
    options: LoadOptions, earlier: Stored | None = None, lengths: tuple[int, int] = LOAD_LENGTHS
) -> WorkloadSpec:
    """Build the workload, or rebuild that of an `earlier` record. `lengths` are the default prompt and output."""
    scenario = _scenario(options)
    _refuse_conflicts(options, scenario)
    trace, own = _read_files(options, scenario, earlier)
    _refuse_unused_flags(options, trace, own)
    requests, duration_s, warmup_s = options.requests, options.duration, options.warmup
    sized = bool(requests or duration_s)
    if not (sized or trace or options.ramp):
        requests = own.rows.arrivals if own else OFFLINE_REQUESTS if scenario == "offline" else None
    duration_s = duration_s or (None if requests or trace else warmup_s + DEFAULT_DURATION_S)
    ramp = _ramp(*options.ramp, warmup_s, requests, duration_s) if options.ramp else None
    rates, concurrencies = ([(ramp.from_rate + ramp.to_rate) / 2], []) if ramp else _loads(options, scenario, trace)
    workload = WorkloadSpec(
        scenario=scenario,
        rates=rates,
        concurrencies=concurrencies,
        burstiness=_burstiness(options),
        ramp=ramp,
        requests=requests,
        duration_s=duration_s,
        sized=sized,
        warmup_s=warmup_s,
        prompt=options.prompt_tokens or fixed(options.prefix_tokens + lengths[0]),
        output=options.output_tokens or fixed(lengths[1]),
        match_given_replies=bool(own and own.reply_bytes.any() and not options.output_tokens),
        shared_prefix=options.shared_prefix,
        prefix_tokens=options.prefix_tokens,
        turns=None if own else _turns(options),
        think_ms=options.think_time or fixed(0),
        trace=trace,
        time_scale=options.time_scale,
        own=own,
        seed=options.seed,
    )
    _check_length_of_runs(workload)
    return replace(workload, notices=_notices(workload))


def _scenario(options: LoadOptions) -> str:
    return options.scenario or ("closed-loop" if options.concurrency else "offline" if _at_once(options) else "server")


def _at_once(options: LoadOptions) -> bool:
    return options.rate == (math.inf,)


def _refuse_conflicts(options: LoadOptions, scenario: str) -> None:
    """Refuse a flag that another flag would leave without effect."""
    timing = (*_ARRIVAL_FLAGS, "trace", "find_max_rate")
    # A search may start a trace from a --rate, which is the first of the arrival flags.
    set_by_trace = (*(_ARRIVAL_FLAGS[1:] if options.find_max_rate else _ARRIVAL_FLAGS), "prompt_tokens", "turn_tokens")
    unused = {
        "--concurrency": timing if scenario == "closed-loop" else (),
        f"--scenario {scenario}": {
            "server": ("concurrency",),
            "offline": (*(timing[1:] if _at_once(options) else timing), "concurrency", "duration", "warmup"),
            "single-stream": (*timing, "concurrency"),
            "multi-stream": (*timing, "turns"),
        }.get(scenario, ()),
        "--trace": set_by_trace if options.trace else (),
        "--ramp": ("rate", "find_max_rate") if options.ramp else (),
        "--prefix-tokens": ("shared_prefix",) if options.prefix_tokens else (),
        "--requests in a closed loop": ("duration",) if options.requests and scenario != "server" else (),
    }
    for cause, names in unused.items():
        _refuse(options, names, cause)
    if options.turn_tokens and not options.turns:
        raise InputError("--turn-tokens is what each later turn of a session adds. Add --turns, or leave it out.")
    if options.find_max_rate and not options.slo:
        raise InputError("--find-max-rate needs an objective. Add one such as --slo ttft.p99=500ms,tpot.p99=30ms.")


def _refuse(options: LoadOptions, names: tuple[str, ...], cause: str) -> None:
    if flag := options.first_given(names):
        raise InputError(f"{flag} does not go with {cause}. Leave one of them out.")


def _refuse_unused_flags(options: LoadOptions, trace: Trace | None, own: OwnPrompts | None) -> None:
    """Refuse a flag that has no effect on this trace or prompt file."""
    if own:
        cause = "--prompts" if options.prompts else "a trace of text"
        _refuse(options, ("prompt_tokens", "turn_tokens", "shared_prefix", "prefix_tokens", "fit_context"), cause)
    if options.trace and not (own and own.is_timed):
        _refuse(options, ("output_tokens",) if own else ("output_tokens", "turns", "think_time"), "--trace")
    if options.time_unit and not trace:
        raise InputError("--time-unit is the unit of a trace's times. Add --trace, or leave it out.")
    if options.time_scale != 1 and not trace:
        raise InputError("--time-scale sets the speed of a trace. Add --trace, or use --rate.")
    if options.think_time and not (own.rows.sessions if own else options.turns):
        raise InputError("--think-time is the wait between a session's turns. Add --turns, or a file of conversations.")
    if own and not own.rows.sessions and _turns(options):
        raise InputError("--turns limits the turns of a file's conversations, and this file has none. Leave it out.")
    if own and own.rows.sessions and options.scenario == "multi-stream":
        raise InputError("--scenario multi-stream sends single requests, not conversations. Add --concurrency instead.")
    if trace and trace.schedule.prefixes and (flag := options.first_given(["shared_prefix", "prefix_tokens"])):
        raise InputError(f"{options.trace} has shared prefixes of its own. Leave out {flag}.")
    if trace and trace.schedule.sessions and own:
        raise InputError(
            f"{options.trace} has sessions of its own, which --prompts cannot fill. Leave one of them out."
        )


def _read_files(options: LoadOptions, scenario: str, earlier: Stored | None) -> tuple[Trace | None, OwnPrompts | None]:
    """Read the trace and the prompts. Either file may hold both times and text."""
    trace, text_path = None, options.prompts
    digest = earlier and earlier.record.conditions.get("workload.prompts_sha256")
    if options.trace and digest and not text_path:
        text_path = options.trace
    elif options.trace and earlier:
        trace = Trace(read_stored_trace(earlier.folder / TRACE_FILE))
    elif options.trace:
        try:
            trace = _cut(load_trace(options.trace, options.time_unit), options)
        except InputError:
            if text_path or not holds_prompts(options.trace):
                raise
            text_path = options.trace
    if not text_path:
        return trace, None
    is_paced = trace or scenario != "server" or (not options.trace and options.first_given(_ARRIVAL_FLAGS))
    own = _read_prompts(text_path, options, use_times=not is_paced)
    if earlier and not (digest and digest.value == own.digest):
        raise InputError(f"{text_path} has changed since {earlier.record.id}, which holds no prompt. Restore it.")
    if own.is_timed:
        starts_s = own.rows.arrival_s[own.rows.sessions.turn == 0] if own.rows.sessions else own.rows.arrival_s
        no_lengths = np.zeros(len(starts_s), np.int32)
        trace = _cut(Trace(Schedule(starts_s, no_lengths, no_lengths)), options)
    elif options.trace and not trace:
        raise InputError(f"{text_path} has text but no column of times. Add a timestamp, or give it to --prompts.")
    return trace, own


def _read_prompts(path: Path, options: LoadOptions, use_times: bool) -> OwnPrompts:
    if options.turns and options.turns.kind != "fixed":
        raise InputError("with your own conversations, --turns is the most turns to replay. Give one number.")
    most_turns = options.turns.values[0] if options.turns else None
    return read_prompts(path, most_turns=most_turns, use_times=use_times, time_unit=options.time_unit)


def _cut(trace: Trace, options: LoadOptions) -> Trace:
    schedule = first_part(faster(trace.schedule, options.time_scale), options.requests, options.duration)
    return replace(trace, schedule=schedule)


def _turns(options: LoadOptions) -> Turns | None:
    if options.turns is None or options.turns == fixed(1):
        return None
    return Turns(options.turns, options.turn_tokens or fixed(DEFAULT_TURN_TOKENS), options.think_time or fixed(0))


def _ramp(from_rate: float, to_rate: float, warmup_s: float, requests: int | None, duration_s: float | None) -> Ramp:
    """Place the ramp after the warm-up. With no duration, it lasts as long as the requests do."""
    end_s = duration_s or warmup_s + ((requests or 0) - from_rate * warmup_s) / ((from_rate + to_rate) / 2)
    if end_s <= warmup_s:
        raise InputError("--warmup covers the whole ramp. Shorten it, or run for longer.")
    return Ramp(from_rate, to_rate, warmup_s, end_s)


def _loads(options: LoadOptions, scenario: str, trace: Trace | None) -> tuple[list[float], list[int]]:
    if options.concurrency:
        return [], list(options.concurrency)
    if scenario != "server":
        return ([math.inf], []) if scenario == "offline" else ([], [1 if scenario == "single-stream" else QUERY_SIZE])
    if trace and not options.find_max_rate:
        return [], []
    start = trace.schedule.rate if trace else DEFAULT_RATE
    if start is None:
        raise InputError(
            "the trace's requests all arrive at once, so --find-max-rate has no speed to vary. Use --rate."
        )
    rates = list(options.rate) or [float(f"{start:.3g}")]
    if math.inf in rates:
        raise InputError("--rate inf sends every request at once, and is a scenario of its own. Give it alone.")
    if options.find_max_rate and (len(rates) > 2 or rates[0] > rates[-1]):
        raise InputError("with --find-max-rate, --rate is where to start, or START,HIGHEST. Give one or two rates.")
    return rates, []


def _burstiness(options: LoadOptions) -> float:
    if options.arrivals is not None and options.burstiness is not None:
        raise InputError("--burstiness sets the arrivals itself. Leave out --arrivals.")
    return options.burstiness or (math.inf if options.arrivals == "constant" else 1.0)


def _check_length_of_runs(workload: WorkloadSpec) -> None:
    duration_s, trace = workload.duration_s or math.inf, workload.trace
    lengths_s = [min(duration_s, (workload.requests or math.inf) / rate) for rate in workload.rates]
    if trace:
        lengths_s = [float(trace.schedule.arrival_s[-1])]
    if max(lengths_s, default=0) > MOST_SECONDS:
        fix = "Check the unit of its times, or add --duration" if trace else "Raise --rate, or add --duration"
        raise InputError(f"the run would last {max(lengths_s) / 86_400:,.0f} days. {fix}.")
    shortest_s = min(lengths_s, default=duration_s)
    if workload.warmup_s and workload.warmup_s >= shortest_s and not workload.ramp:
        raise InputError(f"--warmup covers the whole run of {shortest_s:.3g} s. Shorten it, or run for longer.")


def _notices(workload: WorkloadSpec) -> list[Notice]:
    """List what was left out of the user's files, or assumed."""
    notices = [notice for source in (workload.trace, workload.own) if source for notice in source.notices]
    if workload.match_given_replies:
        assumed = f"{1 / TOKENS_PER_BYTE:g} bytes per token"
        message = f"Replies are as long as the file's own, at {assumed}, where no length is set."
        notices.append(Notice("lengths_estimated", f"{message} --output-tokens sets one."))
    if prefix := workload.prefix_tokens:
        sample = replace(workload, turns=None).sample(2000)
        if (short := float((sample.prompt_tokens <= prefix).mean())) > 0.5:
            raise InputError(
                f"--prefix-tokens {prefix:,} is counted in the prompt, and {short:.0%} of the prompts are no longer. "
                "Give a shorter prefix, or a longer --prompt-tokens."
            )
        if short:
            message = f"{short:.1%} of the prompts are no longer than --prefix-tokens, and hold only the start of it."
            notices.append(Notice("prefix_cut", message))
    return notices


def workload_conditions(workload: WorkloadSpec, options: LoadOptions) -> Conditions:
    """List the conditions that show whether two records ran the same workload."""
    trace, own, turns, ramp = workload.trace, workload.own, workload.turns, workload.ramp
    prompt, output = _stated(workload.prompt), _stated(workload.output)
    if own:
        prompt = "own prompts"
        output = prompt if workload.match_given_replies or own.rows.output_tokens.any() else output
    elif trace:
        prompt = output = "trace"
    facts: dict[str, Scalar | None] = {
        "scenario": workload.scenario,
        "load": workload.load,
        "prompt_tokens": prompt,
        "output_tokens": output,
        "seed": workload.seed,
        "workload.arrivals": workload.arrivals,
        "workload.burstiness": workload.burstiness if workload.arrivals == "gamma" else None,
        "workload.ramp": f"{ramp.from_rate:g}..{ramp.to_rate:g}" if ramp else None,
        "workload.shared_prefix": workload.shared_prefix or None,
        "workload.prefix_tokens": workload.prefix_tokens or None,
        "workload.turns": _stated(options.turns) if options.turns else None,
        "workload.turn_tokens": _stated(turns.added_tokens) if turns else None,
        "workload.think_time_ms": _stated(workload.think_ms) if any(workload.think_ms.values) else None,
        "workload.trace": options.trace.name if options.trace else None,
        "workload.time_scale": options.time_scale if trace else None,
        "workload.prompts_sha256": own.digest if own else None,
        "workload.allow_eos": options.allow_eos or None,
        "workload.fit_context": options.fit_context or None,
    }
    conditions = {key: declared(value) for key, value in facts.items() if value is not None}
    return conditions | (_trace_digests(trace.schedule) if trace else {})


def _stated(lengths: Lengths) -> Scalar:
    return lengths.values[0] if lengths.kind == "fixed" else str(lengths)


def _trace_digests(schedule: Schedule) -> Conditions:
    """The prefix blocks have a digest of their own, as stored records have one without them."""
    sessions, prefixes = vars(schedule.sessions).values() if schedule.sessions else (), schedule.prefixes
    timing = _digest(schedule.arrival_s, schedule.prompt_tokens, schedule.output_tokens, *sessions)
    blocks = _digest(prefixes.blocks, prefixes.starts, prefixes.block_tokens) if prefixes else "none"
    return {"workload.trace_sha256": detected(timing), "workload.trace_blocks_sha256": detected(blocks)}


def _digest(*columns: ArrayLike) -> str:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()[:16]
