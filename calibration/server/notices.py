"""Warnings about a server's fit: doubtful inputs, factors it cannot separate, and limits that cost throughput."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.gaps import relative_gap
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.memory import held_tokens, kv_capacity_tokens
from roofcal.calibration.model.simulation import Simulation
from roofcal.calibration.model.step import Factors, central, front_end_s
from roofcal.calibration.server.fit import bounds_mfu_only, probe_timer
from roofcal.calibration.server.forecast import Simulator, capacity_req_s
from roofcal.calibration.server.probe_plan import REPLICA_TOLERANCE
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_flag
from roofcal.calibration.specs.facts import flag_of
from roofcal.results.schema.factors import EFFICIENCIES, EngineFactors
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.server import Probe
from roofcal.results.text import counted, figure

_SEPARABLE_SHARE = 0.2  # of a step, which the KV cache must reach for its slope to be trusted
_BEYOND = 1.5  # times the largest probe
_SLOW_FRONT_END = 4  # times the published one
_SUSPECTS = {
    "bandwidth_efficiency": "--model, --dtype, --gpu or --tp is wrong, or speculative decoding is on",
    "kv_efficiency": "--kv-dtype, --model, --gpu or --tp is wrong",
    "mfu": "--model, --dtype, --gpu or --tp is wrong, or prompts were served from a cache",
}


def above_peak(fitted: EngineFactors, data_sheet: bool, measured: Collection[str] = EFFICIENCIES) -> Iterator[Notice]:
    """Warn of an efficiency above 1, which is never clamped. Only beating a data sheet invalidates the run."""
    for name, suspects in _SUSPECTS.items():
        estimate = getattr(fitted, name)
        plain = {"bandwidth_efficiency": fitted.plain_mbu, "mfu": fitted.plain_mfu}.get(name) or 0
        only_by_the_tie = name == "bandwidth_efficiency" and plain <= 1 < fitted.kv_efficiency.value
        if name in measured and estimate.value > 1 and not only_by_the_tie:
            peak = "the data sheet" if data_sheet else "the measured peak"
            message = f"{name} is {figure(estimate.value)}, which is above {peak}. Probably {suspects}."
            yield Notice("factor_above_one", message, data_sheet and max(estimate.low, plain) > 1)


def limit_differs(name: str, stated: int | None, found: int) -> Iterator[Notice]:
    if stated is not None and abs(found / stated - 1) > 0.1:
        message = f"{flag_of(name)} says {stated:,}, but the server has {found:,}. The predictions use yours."
        yield Notice("declared_differs", message)


def blind_spots(deployment: Deployment, fitted: EngineFactors, probes: Sequence[Probe]) -> Iterator[Notice]:
    factors = central(fitted)
    decodes = [probe for probe in probes if probe.kind == "decode"]
    times_s = probe_timer(deployment, decodes)
    without_cache = times_s(replace(factors, kv_efficiency=1e9))
    if (share := float((1 - without_cache / times_s(factors)).max())) < _SEPARABLE_SHARE:
        yield Notice(
            "not_separable",
            f"Bandwidth efficiency and per-step overhead cannot be separated: KV reads were at most {share:.0%} of a "
            "step. The step time is reliable. To separate them, use a larger KV cache or context, or drop --quick.",
        )
    if (share := factors.sequence_overhead_s / min(probe.time_s.value for probe in decodes)) > _SEPARABLE_SHARE:
        yield Notice(
            "not_separable",
            f"Batching gains little: each sequence adds {share:.0%} of a batch-1 step. That hides the time to read the "
            "weights, so use the plain MBU, not the bandwidth efficiency.",
        )
    if bounds_mfu_only(fitted.mfu):
        yield Notice(
            "not_separable",
            f"No step was compute-bound at a token budget of {limits(deployment).max_step_tokens:,}, so the MFU is "
            "only a lower bound. Raise the budget, and calibrate again.",
        )
    elif not any(probe.kind == "mixed" for probe in probes):
        yield Notice(
            "not_separable",
            "MFU and per-prompt-token overhead cannot be separated, as no prompt could be timed joining "
            "a batch. MFU may read low.",
        )
    if deployment.tp > 1:
        yield Notice(
            "not_separable",
            f"All-reduce latency and per-step overhead cannot be separated at one TP size. The latency is set to "
            f"{figure(factors.allreduce_latency_s * 1e6)} µs, and their sum is reliable for TP {deployment.tp}.",
        )


def replica_doubts(replicas: int, known: bool, seen: int | None) -> Iterator[Notice]:
    """Warn where the probes do not confirm the number of replicas that the factors are divided among."""
    if seen is None and not known:
        yield Notice(
            "replicas_unknown",
            f"Neither the server nor the probes show how many replicas are behind this URL. The factors assume "
            f"{replicas}. With more, the bandwidth efficiencies read too high. Give --replicas.",
        )
    elif seen and max(seen / replicas, replicas / seen) > REPLICA_TOLERANCE:
        yield Notice(
            "uneven_routing",
            f"The factors assume an even spread over {counted(replicas, 'replica')}, but a probe's batch ran on "
            f"{seen}, so they do not hold. Check --replicas, route round-robin, or calibrate one replica directly.",
            invalidates=True,
        )


def poor_fit(probes: Sequence[Probe], threshold: float) -> Iterator[Notice]:
    gaps = [(relative_gap(measured=p.time_s.value, predicted=p.fitted_s), p) for p in probes if p.fitted_s]
    missed = [(gap, probe) for gap, probe in gaps if abs(gap) > threshold]
    if not missed:
        return
    gap, worst = max(missed, key=lambda pair: abs(pair[0]))
    what = f"batch {worst.batch:,}" if worst.kind == "decode" else f"a prompt of {worst.prompt_tokens:,} tokens"
    if gap > 0 and worst.kind == "decode" and worst.batch == max(probe.batch for probe in probes) > 16:
        cause = "At that batch the server's CPU is probably the limit, not its GPU."
    else:
        cause = "Either the host is noisy, or a roofline does not describe this server."
    message = f"The fit misses {len(missed)} of its {len(probes)} probes, the worst by {gap:+.0%} ({what}). {cause}"
    yield Notice("poor_fit", message)


def binding_limits(simulator: Simulator, schedule: Schedule, capacity: float, threshold: float) -> Iterator[Notice]:
    """Warn if --max-num-seqs or the KV cache limits capacity. Predictions include both, so no gap would."""
    deployment = simulator.deployment
    caps, free = limits(deployment), replace(deployment, max_batch=None, kv_tokens=None, engine=None)
    context = float((schedule.prompt_tokens + schedule.output_tokens / 2).mean())
    if caps.max_batch * held_tokens(deployment, context) < caps.kv_tokens:
        lifted = replace(deployment, max_batch=max(caps.max_batch, limits(free).max_batch))
        code, limit = "batch_cap", f"{caps.max_batch:,} concurrent requests"
        fix = f"a higher {engine_flag(deployment.engine, 'max_batch')}"
    else:
        lifted = replace(deployment, kv_tokens=max(caps.kv_tokens, kv_capacity_tokens(free)))
        code, limit, fix = "kv_capacity", f"{caps.kv_tokens:,} KV cache tokens", "a KV cache that fills the GPU"
    more = Simulator(lifted, simulator.factors, cached_share=simulator.cached_share)
    gain = capacity_req_s(more, schedule) / capacity
    if gain > 1 + threshold:
        message = f"Capacity is limited by the maximum of {limit}. With {fix}, it is predicted to be {gain:.1f}x."
        yield Notice(code, message)


def slow_front_end(factors: Factors, published: Factors, prompt_tokens: float, prefill_s: float) -> Iterator[Notice]:
    ours_s, usual_s = front_end_s(factors, prompt_tokens), front_end_s(published, prompt_tokens)
    if ours_s > max(_SLOW_FRONT_END * usual_s, prefill_s / 2):
        yield Notice(
            "front_end",
            f"A request spends {figure(ours_s * 1e3)} ms outside the engine, where published runs spend about "
            f"{figure(usual_s * 1e3)} ms. Look at the network, any proxy, and tokenisation.",
        )


def beyond_probes(
    case: str, deployment: Deployment, schedule: Schedule, predicted: Simulation, probes: Sequence[Probe]
) -> Iterator[Notice]:
    held = max(probe.batch * probe.context for probe in probes) / deployment.decoders
    reach = {
        "a batch of": (predicted.peak_batch, max(probe.batch for probe in probes) / deployment.decoders, _BEYOND),
        # The cache's cost is a straight line, which carries further.
        "KV tokens up to": (predicted.peak_kv_tokens, held, 3 * _BEYOND),
        "prompts of": (np.quantile(schedule.prompt_tokens, 0.9), max(probe.prompt_tokens for probe in probes), _BEYOND),
    }
    beyond = [f"{what} {run:,.0f} (probed: {seen:,.0f})" for what, (run, seen, by) in reach.items() if run > by * seen]
    if beyond:
        yield Notice("extrapolated", f"The prediction for {case} goes beyond what was probed: {' and '.join(beyond)}.")
