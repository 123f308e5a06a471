"""Say why a prediction missed.

Each suspected cause needs its own evidence in the run. Its effect is added to the simulation, one cause after
another, and its share is the part of the gap that this closes. The rest is reported as unexplained.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.simulation import Simulation
from roofcal.calibration.model.speculation import acceptance_length, draft_steps
from roofcal.calibration.model.step import front_end_s, step_timer
from roofcal.calibration.server.draft_steps import in_steps, tokens_per_chunk
from roofcal.calibration.server.forecast import METRICS, Simulator, metrics_of
from roofcal.calibration.server.occupancy import client_delays_s, engine_steps, occupancy, served, step_ratio
from roofcal.calibration.specs.engines import engine_flag
from roofcal.results.metrics.validity import TAIL_SHARE
from roofcal.results.schema.findings import Cause, Gap
from roofcal.results.schema.requests import Samples, Schedule
from roofcal.results.schema.runs import Run
from roofcal.results.text import figure

DRIFT = 0.1  # a repeated probe that moves by more than this has found another server
_SMALLEST_SHARE = 0.05
_WEAK_SHARE = 0.25  # a cause with less ranks behind those that have evidence but no share
_NEAR_CAPACITY = 0.7
_SMALL_ERROR = 0.15
_NOISY_SHARE = 0.5


@dataclass(frozen=True)
class Surroundings:
    """The state of a server's GPU and host during a run. It is known only for a server on this machine."""

    throttled: str | None = None  # the reasons that the GPU gave
    others_cpu_share: float = 0.0  # of the host's cores, used by neither the client nor the server

    @property
    def noisy(self) -> bool:
        return self.others_cpu_share > _NOISY_SHARE

    @property
    def noise(self) -> str:
        return f"while other work took {self.others_cpu_share:.0%} of the host's CPU. Calibrate when it is quiet."

    @property
    def throttling(self) -> str:
        return f"and the GPU throttled ({self.throttled}). Check cooling and power."


@dataclass(frozen=True, kw_only=True)
class ValidationRun:
    """One validation run with its prediction and context. Samples are in schedule order."""

    schedule: Schedule
    simulator: Simulator
    predicted: Simulation
    samples: Samples
    run: Run
    utilization: float  # offered load over predicted capacity
    warmup_s: float = 0.0
    drift: float = 0.0
    around: Surroundings
    speculative: bool = False
    largest_batch: int = 0  # that a probe formed
    true_kv_tokens: int | None = None  # as the server or the probes gave it, whatever was declared

    def warned(self, code: str) -> bool:
        return any(warning.code == code for warning in self.run.warnings)


@dataclass(frozen=True)
class _Finding:
    """A suspected cause. `simulator` includes its effect, or is None if that cannot be computed."""

    code: str
    message: str
    simulator: Simulator | None = None
    metrics: tuple[str, ...] = METRICS


_Suspect = Callable[[ValidationRun, Simulator, Simulation], Iterator[_Finding]]


def explain(gaps: Sequence[Gap], trial: ValidationRun, threshold: float) -> list[Gap]:
    """Return the gaps, with ranked causes on those that are flagged."""
    if not any(gap.flagged for gap in gaps):
        return list(gaps)
    counts = trial.run.requests
    if counts.failed and counts.failed > TAIL_SHARE * counts.scheduled:
        message = (
            f"{counts.failed:,} of {counts.scheduled:,} requests failed, so this is not the load that was predicted."
        )
        causes = [Cause("failed_requests", f"{message} See the server's log.")]
        return [structs.replace(gap, causes=causes, conclusive=False) if gap.flagged else gap for gap in gaps]
    simulator, simulation = trial.simulator, trial.predicted
    steps: list[tuple[_Finding, dict[str, float] | None]] = []
    for suspect in _SUSPECTS:
        for finding in list(suspect(trial, simulator, simulation)):
            if finding.simulator:
                simulator, simulation = finding.simulator, finding.simulator.run(trial.schedule)
            steps.append((finding, metrics_of(simulation.samples, trial.warmup_s) if finding.simulator else None))
    return [_with_causes(gap, _rank(gap, steps), threshold) if gap.flagged else gap for gap in gaps]


def _with_causes(gap: Gap, causes: list[Cause], threshold: float) -> Gap:
    """Attach the causes. A gap that passes the threshold only because of a busy host is inconclusive."""
    noise = sum(cause.share or 0 for cause in causes if cause.code == "noisy_host")
    return structs.replace(gap, causes=causes, conclusive=gap.conclusive and abs(gap.gap) * (1 - noise) > threshold)


def _rank(gap: Gap, steps: list[tuple[_Finding, dict[str, float] | None]]) -> list[Cause]:
    whole, before = gap.measured - gap.predicted, gap.predicted
    causes: dict[str, Cause] = {}
    for finding, metrics in steps:
        after = metrics.get(gap.metric, before) if metrics else before
        share = (abs(gap.measured - before) - abs(gap.measured - after)) / abs(whole)
        overshoots = (after - before) / whole > 1
        before = after
        if share >= _SMALLEST_SHARE:
            earlier = causes.get(finding.code, Cause(finding.code, finding.message))
            causes[finding.code] = structs.replace(earlier, share=round(min(share + (earlier.share or 0), 1), 3))
        elif overshoots or (metrics is None and gap.metric in finding.metrics):
            causes.setdefault(finding.code, Cause(finding.code, finding.message))
    ranked = sorted(causes.values(), key=lambda cause: -(cause.share or _WEAK_SHARE))
    # Findings that pushed the other way can leave the rest with more than the whole between them.
    total = sum(cause.share or 0 for cause in ranked)
    if total > 1:
        ranked = [structs.replace(cause, share=cause.share and round(cause.share / total, 3)) for cause in ranked]
    advice = "Run again to see whether it persists, then profile the server under this load."
    left = Cause("unexplained", f"No measurement accounts for this part. {advice}", round(max(0, 1 - total), 3))
    return [*ranked, left]


def _client(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    rows, twins = trial.samples.requests, simulation.samples.requests
    late_s = client_delays_s(trial.samples, (twins["first_s"] - twins["scheduled_s"])[rows["index"]])
    if not (trial.warned("client_lag") or trial.warned("host_pause") or late_s.mean() > 0.005):
        return
    delay_s = np.zeros(len(trial.schedule))
    delay_s[rows["index"]] = late_s
    seen = f"requests were sent or read {figure(late_s.mean() * 1e3)} ms late on average"
    if trial.warned("host_pause") and not trial.warned("client_lag"):
        code, message = "noisy_host", f"The client's host paused, and {seen}. Run it on a quieter one."
    else:
        code, message = "client_lag", f"The client lagged: {seen}. Give it idle cores, or more --workers."
    yield _Finding(code, message, replace(simulator, delay_s=delay_s))


def _prefix_cache(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    rows, schedule, load = trial.samples.requests, trial.schedule, trial.run.server
    cached = np.zeros(len(schedule), np.int32)
    if (rows["cached_tokens"] >= 0).any():
        cached[rows["index"]] = rows["cached_tokens"].clip(0)
    elif load and load.cache_hit_share is not None and not load.preemptions:  # a resumed request counts as a hit
        cached[:] = load.cache_hit_share * schedule.prompt_tokens
    else:
        if schedule.shares_prefixes:
            message = "The prompts share prefixes, and the server does not report its cache hits to confirm ours."
            yield _Finding("prefix_cache", f"{message} If its cache is off, add --no-prefix-caching.")
        return
    sent = rows["index"]
    share, predicted = (
        hits[sent].sum() / schedule.prompt_tokens[sent].sum()
        for hits in (cached, simulation.samples.requests["cached_tokens"])
    )
    if abs(share - predicted) > 0.02:
        message = (
            f"{share:.0%} of prompt tokens came from the prefix cache, and the prediction had {predicted:.0%}. "
            f"Predict with the measured hits by adding --cached-share {share:.2f}."
        )
        caching = simulator.with_settings(prefix_caching=True)
        yield _Finding("prefix_cache", message, replace(caching, cached_tokens=cached))


def _acceptance(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    """Check whether drafts were accepted as often as predicted, which depends on the text."""
    deployment, load = simulator.deployment, trial.run.server
    if not deployment.draft_method:
        return
    predicted = acceptance_length(deployment, simulator.factors, float(trial.schedule.output_tokens.mean()))
    found = min((load and load.acceptance_length) or tokens_per_chunk(trial.samples), draft_steps(deployment) + 1)
    if abs(found / predicted - 1) > 0.03:
        message = (
            f"A step gained {found:.2f} tokens, and the prediction had {predicted:.2f}. "
            f"Predict for this text by adding --acceptance-length {found:.2f}."
        )
        yield _Finding("speculative_decoding", message, simulator.with_settings(acceptance_length=found))


def _limits(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    """Check whether --max-num-seqs or the KV cache size differs from what the prediction assumed."""
    load, deployment = trial.run.server, simulator.deployment
    held, caps = occupancy(served(trial.samples)), limits(deployment)
    batch, tokens = -(-held.batch // deployment.decoders), held.tokens // deployment.decoders
    preemptions = int((load and load.preemptions) or 0)
    queued = held.waiting_when_full > 0.6 and not (load and load.waiting_max is not None and load.waiting_max < 1)
    if load and load.kv_usage_max is not None:
        cache_full = preemptions > 0 or (queued and load.kv_usage_max > 0.85)
    else:
        cache_full = preemptions > 0 or (queued and trial.largest_batch > 1.1 * held.batch and _waited(trial))
    # SGLang and TensorRT-LLM hold room for replies that are still to come, so their gauges read low when full.
    true_tokens = trial.true_kv_tokens or 0
    reserved = batch * float((trial.schedule.prompt_tokens + trial.schedule.output_tokens).mean())
    full_ahead = (
        caps.admission != "prompt" and 0 < true_tokens < min(1.15 * reserved, caps.kv_tokens) and _waited(trial)
    )
    if cache_full or full_ahead:
        longest = int((trial.schedule.prompt_tokens + trial.schedule.output_tokens).max())
        size = max(true_tokens, longest)
        if not (full_ahead or tokens <= size < min(1.5 * tokens, caps.kv_tokens)):
            size = max(int(1.03 * tokens), longest)
        seen = f", and {preemptions:,} requests were preempted" if preemptions else ", and requests queued for it"
        message = (
            f"The KV cache was full at about {size:,} tokens{seen}. "
            f"Raise {engine_flag(deployment.engine, 'gpu_memory_utilization')}, use an fp8 KV cache, "
            "or declare its size with --kv-tokens."
        )
        code = "preemption" if preemptions else "kv_capacity"
        if size < 0.9 * simulation.peak_kv_tokens:
            yield _Finding(code, message, simulator.with_settings(kv_tokens=size))
        elif preemptions > 2 * simulation.preemptions:
            yield _Finding(code, message)
    elif batch > 1.1 * caps.max_batch:
        message = f"{batch:,} requests ran at once, but the prediction allowed {caps.max_batch:,}. Check --max-batch."
        yield _Finding("batch_cap", message, simulator.with_settings(max_batch=batch))
    elif tokens > 1.2 * caps.kv_tokens and not deployment.model.sliding_layers:
        message = f"The server held {tokens:,} tokens, but the prediction allowed {caps.kv_tokens:,}. Set --kv-tokens."
        yield _Finding("kv_capacity", message, simulator.with_settings(kv_tokens=max(true_tokens, 2 * tokens)))
    elif queued and batch < min(caps.max_batch, simulation.peak_batch) and _waited(trial):
        message = (
            f"No more than {batch:,} requests ran at once while others waited. "
            f"Raise the server's {engine_flag(deployment.engine, 'max_batch')}, or declare it with --max-batch."
        )
        yield _Finding("batch_cap", message, simulator.with_settings(max_batch=batch))


def _waited(trial: ValidationRun) -> bool:
    """Say whether TTFT was clearly above the prediction, not counting the client's send lag."""
    rows, twins = served(trial.samples), trial.predicted.samples.requests
    return bool((rows["first_s"] - rows["sent_s"]).mean() > 1.25 * (twins["first_s"] - twins["sent_s"]).mean())


def _drift(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    """Check whether this run already shows the change in speed that the repeated probe found."""
    ratio = _step_ratio(trial, simulator)
    if abs(trial.drift) <= DRIFT or ratio is None or (ratio - 1) * trial.drift <= 0:
        return
    slowdown = min(ratio, 1 + trial.drift) if trial.drift > 0 else max(ratio, 1 + trial.drift)
    seen = f"A probe repeated at the end was {abs(trial.drift):.0%} {'slower' if trial.drift > 0 else 'faster'}"
    if trial.around.throttled and trial.drift > 0:
        code, message = "throttling", f"{seen}, {trial.around.throttling}"
    elif trial.around.noisy:
        code, message = "noisy_host", f"{seen}, {trial.around.noise}"
    else:
        code, message = "drift", f"{seen}, so the server's speed changed. Look for other traffic or throttling."
    yield _Finding(code, message, replace(simulator, slowdown=slowdown))


def _steps(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    ratio = _step_ratio(trial, simulator)
    if ratio is None or abs(ratio / simulator.slowdown - 1) < 0.01:
        return
    error = ratio / simulator.slowdown - 1
    seen = f"Steps were {abs(error):.0%} {'slower' if error > 0 else 'faster'} than predicted for the same batches"
    if trial.around.throttled and error > 0:
        code, message = "throttling", f"{seen}, {trial.around.throttling}"
    elif trial.around.noisy and error > 0:
        code, message = "noisy_host", f"{seen}, {trial.around.noise}"
    elif trial.utilization >= _NEAR_CAPACITY and abs(error) < _SMALL_ERROR:
        code = "saturation"
        message = f"{seen}, and at {trial.utilization:.0%} of capacity queueing magnifies that. Keep more headroom."
    elif _speculates(trial):
        code, message = "speculative_decoding", f"{seen}. {_SPECULATION}"
    elif error > 0:
        code = "scheduler_gaps"
        message = f"{seen}. Mixed load adds overhead: profile the engine's CPU use, and check its CUDA graph sizes."
    else:
        code = "faster_steps"
        message = f"{seen}. The probes may have been disturbed, or not have reached this load: calibrate again."
    yield _Finding(code, message, replace(simulator, slowdown=ratio))


def _step_ratio(trial: ValidationRun, simulator: Simulator) -> float | None:
    """Return measured over predicted step time. Both are read from samples, so the reading's bias cancels."""
    timer, replicas = step_timer(simulator.deployment, simulator.factors), simulator.deployment.decoders
    runs = [trial.samples, trial.predicted.samples]
    runs = [in_steps(samples) for samples in runs] if simulator.deployment.draft_method else runs
    measured, modelled = (step_ratio(samples, timer, replicas) for samples in runs)
    return measured / modelled if measured and modelled else None


def _front_end(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    """Check for TTFT that the engine's queue and prefill do not account for."""
    rows, load = served(trial.samples), trial.run.server
    twins = simulation.samples.requests[rows["index"]]
    waits_s, expected_s = rows["first_s"] - rows["scheduled_s"], twins["first_s"] - twins["scheduled_s"]
    earlier_s = np.zeros(len(trial.schedule)) if simulator.delay_s is None else simulator.delay_s
    if waits_s.mean() < 1.05 * expected_s.mean():
        return
    advice = "Look at tokenisation, the HTTP server's CPU and any proxy; vLLM has --api-server-count."
    if load and load.queue_ms is not None and load.prefill_ms is not None:
        # vLLM's queue time starts only when the step under way has ended.
        start_s, end_s, _ = engine_steps(trial.samples)
        rest_of_step_s = ((end_s - start_s) ** 2).sum() / 2 / (rows["last_s"].max() - rows["sent_s"].min())
        known_s = front_end_s(simulator.factors, rows["prompt_tokens"].mean()) + earlier_s.mean() + rest_of_step_s
        outside_s = waits_s.mean() - (load.queue_ms + load.prefill_ms) / 1e3 - known_s
    elif load and load.waiting_mean is not None:
        queue_s = load.waiting_mean * (rows["last_s"].max() - rows["sent_s"].min()) / len(rows)  # Little's law
        outside_s = waits_s.mean() - queue_s - expected_s.mean()
    else:
        message = f"Step times do not explain the high TTFT, and the server exposes no metrics. {advice}"
        yield _Finding("front_end", message, metrics=("ttft_ms",))
        return
    if outside_s > 0.05 * waits_s.mean():
        excess_s = (waits_s - expected_s).clip(0)
        delay_s = earlier_s.copy()
        delay_s[rows["index"]] += excess_s * outside_s / excess_s.mean()
        seen = f"Requests spent {figure(outside_s * 1e3)} ms longer outside the engine than in the probes"
        around = trial.around
        code, message = (
            ("noisy_host", f"{seen}, {around.noise}") if around.noisy else ("front_end", f"{seen}. {advice}")
        )
        yield _Finding(code, message, replace(simulator, delay_s=delay_s))


_SPECULATION = "Speculative decoding varies the tokens per step. Name its --draft-method, so that it is modelled."


def _speculates(trial: ValidationRun) -> bool:
    """Whether the server speculates, and the prediction does not."""
    seen = trial.speculative or bool(trial.run.server and trial.run.server.draft_tokens)
    return seen and not trial.simulator.deployment.draft_method


def _signs(trial: ValidationRun, simulator: Simulator, simulation: Simulation) -> Iterator[_Finding]:
    if _speculates(trial):
        yield _Finding("speculative_decoding", _SPECULATION, metrics=("output_tok_s", "tpot_ms"))
    if trial.warned("saturated") and trial.utilization < 1 and simulation is trial.predicted:
        message = f"The queue kept growing at {trial.utilization:.0%} of the predicted capacity. Lower the rate."
        yield _Finding("saturation", message)


# Direct observations come first, so that inferences work only on what those leave.
_SUSPECTS: tuple[_Suspect, ...] = (_client, _prefix_cache, _acceptance, _limits, _drift, _steps, _front_end, _signs)
