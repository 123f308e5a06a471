"""From the flags of `roofcal plan` to the traffic and the objectives, and back to a load test of them."""

import math
import shlex

from roofcal.calibration.decide.planning import Fleet, Goal
from roofcal.calibration.decide.traffic import Traffic
from roofcal.harness.answer.question import DEFAULT_OUTPUT_TOKENS, DEFAULT_PROMPT_TOKENS
from roofcal.harness.flags.answer import PlanOptions
from roofcal.harness.flags.groups import WorkloadFlags
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload
from roofcal.results.errors import InputError
from roofcal.results.metrics.slo import Bound, Slo, slo_text
from roofcal.results.schema.findings import Notice

_MOST_MEAN_OUTPUT = 300_000
_LENGTHS_DRAWN = 12_000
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
    """A speed for each user is a bound on TPOT, at the 99th percentile as in --slo."""
    slo, speed = options.slo, options.user_tok_s
    if speed is None:
        return slo
    same = [bound for bound in slo if (bound.metric, bound.statistic) == ("tpot", "p99")]
    limit_s = min([float(f"{1 / speed:.4g}"), *(bound.limit_s for bound in same)])
    return (*(bound for bound in slo if bound not in same), Bound("tpot", "p99", limit_s))


def _traffic(options: PlanOptions) -> tuple[Traffic, list[Notice]]:
    """Read the workload as `load` would, and draw the requests to simulate."""
    if options.trace and (flag := options.first_given(["rate", "prompt_tokens", "output_tokens"])):
        raise InputError(f"a trace has its own times and lengths. Leave out {flag}; --time-scale changes its speed.")
    if not options.trace and len(options.rate) != 1:
        raise InputError("a plan is for one load. Give the peak requests per second with --rate, or a --trace.")
    given = {key: text for key, text in options.typed.items() if key in (*WorkloadFlags.flags, "rate")}
    workload = read_workload(LoadOptions.parse(**given), lengths=(DEFAULT_PROMPT_TOKENS, DEFAULT_OUTPUT_TOKENS))
    sample, notices = workload.sample(_LENGTHS_DRAWN), workload.notices
    if not workload.trace:
        return Traffic(workload.rates[0], sample.prompt_tokens, sample.output_tokens, seed=workload.seed), notices
    if (span_s := float(sample.arrival_s[-1])) <= 0:
        raise InputError(f"the requests of {options.trace} all arrive at once, so it has no rate. Use --rate.")
    if sample.prefixes:
        message = "The trace shares prefixes, but the plan assumes no cache hits. A prefix cache will need fewer GPUs."
        notices.append(Notice("prefixes_ignored", message))
    return Traffic((len(sample) - 1) / span_s, sample.prompt_tokens, sample.output_tokens, sample.arrival_s), notices


def verify_command(fleet: Fleet, gpu: str, model: str, goal: Goal, options: PlanOptions) -> str:
    """The plan's own traffic and objectives, with the winner's conditions for the record."""
    deployment = fleet.layout.replica.deployment
    flags: dict[str, object] = {"url": "http://localhost:8000"}
    if options.trace:
        flags |= {"trace": options.trace, "time-scale": options.time_scale != 1 and f"{options.time_scale:g}"}
        flags["time-unit"] = options.time_unit
    else:
        e2e = fleet.trial and fleet.trial.run.e2e_ms
        warmup_s = math.ceil(2 * ((e2e and e2e.mean) or 0) / 1e3)
        measured_s = max(60, 3 * warmup_s, min(_VERIFY_REQUESTS / goal.traffic.rate, _VERIFY_MOST_S))
        prompt, output = options.prompt_tokens or DEFAULT_PROMPT_TOKENS, options.output_tokens or DEFAULT_OUTPUT_TOKENS
        flags |= {"rate": f"{goal.traffic.rate:.10g}", "prompt-tokens": prompt, "output-tokens": output}
        flags |= {"duration": math.ceil((warmup_s + measured_s) / 10) * 10, "warmup": warmup_s}
    flags |= {"slo": slo_text(goal.slo), "gpu": gpu, "model": model, "dtype": deployment.dtype}
    flags |= {"kv-dtype": options.kv_dtype and deployment.kv_dtype, "tp": deployment.tp, "replicas": fleet.replicas}
    flags |= {"price": f"{fleet.usd_per_hour / (deployment.tp * fleet.replicas):.6g}"}
    return shlex.join(
        ["roofcal", "load", *(part for name, value in flags.items() if value for part in (f"--{name}", str(value)))]
    )
