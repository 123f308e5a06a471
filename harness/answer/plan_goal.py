"""From the flags of `roofcal plan` to the traffic and the objectives, and back to a load test of them."""

import math
import shlex

from roofcal.calibration.decide.fleet import Fleet, Goal
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.specs.facts import flag_of
from roofcal.calibration.specs.pools import PREFILL_SIZES, WORKERS
from roofcal.harness.answer.hits import cached_share
from roofcal.harness.answer.question import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS
from roofcal.harness.flags.answer import PlanOptions
from roofcal.harness.flags.groups import WorkloadFlags
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload
from roofcal.results.errors import InputError
from roofcal.results.metrics.slo import Bound, Slo, slo_text
from roofcal.results.schema.findings import Notice

_MOST_MEAN_OUTPUT = 300_000
_DEFAULT_LENGTHS = DEFAULT_PROMPT_TOKENS, DEFAULT_OUTPUT_TOKENS
_REQUESTS_DRAWN = 12_000
_VERIFY_REQUESTS = 1000  # ten of them above a p99
_VERIFY_MOST_S = 3600


def read_goal(options: PlanOptions) -> tuple[Goal, list[Notice]]:
    slo = _objectives(options)
    traffic, notices = _traffic(options)
    if traffic.mean_output > _MOST_MEAN_OUTPUT:
        raise InputError(f"replies of {traffic.mean_output:,.0f} tokens are too long to simulate. Use roofcal predict.")
    if not slo:
        message = "No latency objective was given, so these fleets only keep up. Add --slo or --user-tok-s."
        notices.append(Notice("no_objective", message))
    return Goal(traffic, slo, options.max_load, options.node_gpus), notices


def _objectives(options: PlanOptions) -> Slo:
    """Add --user-tok-s to --slo, as a bound on p99 TPOT."""
    slo, speed = options.slo, options.user_tok_s
    if speed is None:
        return slo
    same = [bound for bound in slo if (bound.metric, bound.statistic) == ("tpot", "p99")]
    limit_s = min([float(f"{1 / speed:.4g}"), *(bound.limit_s for bound in same)])
    return (*(bound for bound in slo if bound not in same), Bound("tpot", "p99", limit_s))


def _traffic(options: PlanOptions) -> tuple[Traffic, list[Notice]]:
    """Read the workload as `load` would, and draw the requests to simulate."""
    if options.trace and (flag := options.first_given(["rate", "prompt_tokens"])):
        raise InputError(f"a trace has its own times and lengths. Leave out {flag}; --time-scale changes its speed.")
    workload = read_workload(LoadOptions.parse(**_load_flags(options)), lengths=_DEFAULT_LENGTHS)
    if not (workload.trace or workload.ramp) and len(options.rate) != 1:
        raise InputError("a plan is for one load. Give the peak requests per second with --rate, or a --trace.")
    sample = workload.sample(math.ceil(_REQUESTS_DRAWN / workload.mean_turns))
    rate = sample.rate if workload.trace else max(options.ramp or options.rate)
    if rate is None:
        raise InputError(f"the requests of {options.trace} all arrive at once, so it has no rate. Use --rate.")
    stated = cached_share(options.cached_share, options.archive)
    traffic = Traffic(rate * len(sample) / sample.arrivals, sample, bool(workload.trace), workload.seed, stated)
    notices = list(workload.notices)
    if workload.own:
        estimate = f"Prompt lengths were estimated at {1 / workload.own.tokens_per_byte:g} bytes per token"
        message = f"{estimate}, which suits English. roofcal load gives the server's own counts."
        notices.append(Notice("lengths_estimated", message))
    return traffic, notices


def _load_flags(options: PlanOptions) -> dict[str, str]:
    return {key: text for key, text in options.typed.items() if key in (*WorkloadFlags.flags, "rate")}


def verify_command(fleet: Fleet, gpu: str, model: str, goal: Goal, options: PlanOptions) -> str:
    """Write a load test of the plan's traffic and objectives, with the winner's conditions for its record."""
    deployment = fleet.deployment
    flags: dict[str, object] = {"url": "http://localhost:8000"}
    flags |= {key: text for key, text in _load_flags(options).items() if key != "ramp"}
    if not (traffic := goal.traffic).is_trace:
        e2e = fleet.run and fleet.run.e2e_ms
        warmup_s = math.ceil(2 * (traffic.mean_turns * ((e2e and e2e.mean) or 0) / 1e3 + traffic.thinking_s))
        measured_s = max(60, 3 * warmup_s, min(_VERIFY_REQUESTS / traffic.rate, _VERIFY_MOST_S))
        flags["rate"] = f"{traffic.rate / traffic.mean_turns:.10g}"
        if not options.prompts:
            flags["prompt_tokens"] = options.prompt_tokens or options.prefix_tokens + DEFAULT_PROMPT_TOKENS
            flags["output_tokens"] = options.output_tokens or DEFAULT_OUTPUT_TOKENS
        if traffic.cached_share and not traffic.requests.shares_prefixes:
            flags["shared_prefix"] = f"{traffic.cached_share:.3g}"
        flags |= {"duration": math.ceil((warmup_s + measured_s) / 10) * 10, "warmup": warmup_s}
    flags |= {"slo": slo_text(goal.slo), "gpu": gpu, "model": model, "dtype": deployment.dtype}
    flags |= {name: getattr(deployment, name) for name in ("kv_dtype", "tp", "replicas")}
    flags |= {name: size for name in ("ep", "attention_dp", "pp") if (size := getattr(deployment, name)) > 1}
    flags |= {name: getattr(deployment, name) for name in (*WORKERS, *PREFILL_SIZES)}
    flags["price"] = f"{fleet.usd_per_hour / deployment.gpus:.6g}"
    words = (word for name, value in flags.items() if value for word in (flag_of(name), str(value)))
    return shlex.join(["roofcal", "load", *words])
