"""One deployment's figures, from the model alone."""

import math
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from roofcal.calibration.decide import training, what_if
from roofcal.calibration.decide.speculation_gain import Basis, speculation_gain, without_speculation
from roofcal.calibration.factors.builtin import ModelError
from roofcal.calibration.factors.choice import Choice, FactorSource
from roofcal.calibration.model import counts, memory
from roofcal.calibration.model.closed_form import Prediction
from roofcal.calibration.model.limits import caches_prefixes, limits
from roofcal.calibration.model.notices import draft_notices, hardware_notices, prompt_notices
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.facts import SETTINGS
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.harness.answer.hits import cached_share, check_prefix, hit_notices
from roofcal.harness.answer.predict_output import (
    Interval,
    Parameters,
    PredictedRow,
    PredictOutput,
    SingleStream,
    WhatIf,
)
from roofcal.harness.answer.question import (
    DEFAULT_OUTPUT_TOKENS,
    DEFAULT_PROMPT_TOKENS,
    read_question,
    setup_of,
    unused_flags,
)
from roofcal.harness.flags.answer import PredictOptions
from roofcal.results.errors import InputError
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.schema.findings import Notice

Load = tuple[int | None, float | None]  # a concurrency or a rate


def run_predict(options: PredictOptions) -> PredictOutput:
    """Predict serving or training. A model that does not fit gives `fits` false; only bad input raises InputError."""
    _refuse_unused(options)
    asked, source = read_question(options)
    deployment = source.deployment(asked)
    answer = _training(options, source, deployment) if options.training else _serving(options, source, deployment)
    answer.warnings += unused_flags(options)
    shape = deployment.model
    answer.parameters = Parameters(counts.params(shape) + shape.vision_params, counts.active_params(shape))
    return answer


def _refuse_unused(options: PredictOptions) -> None:
    if options.training:
        serving = ["concurrency", "rate", "output_tokens", *SETTINGS, "kv_dtype", "engine", "engine_version"]
        serving += ["cached_share", "prefix_tokens", "utilization", "bandwidth_efficiency", "report"]
        if flag := options.first_given(serving):
            raise InputError(f"{flag} is about serving, and does nothing with --training. Leave one of them out.")
    elif flag := options.first_given(["train_tokens", "goodput", "gpus"]):
        raise InputError(f"{flag} is about training. Add --training, or count serving GPUs with --tp and --replicas.")
    if options.concurrency and options.rate:
        raise InputError("--concurrency and --rate are two kinds of load. Give one of them.")
    if math.inf in options.rate:
        raise InputError("--rate cannot be inf here. Leave it out to see the peak throughput.")


def _serving(options: PredictOptions, source: FactorSource, deployment: Deployment) -> PredictOutput:
    prefix, share = options.prefix_tokens, cached_share(options.cached_share, options.archive)
    prompt = options.prompt_tokens or prefix + DEFAULT_PROMPT_TOKENS
    output = options.output_tokens or DEFAULT_OUTPUT_TOKENS
    check_prefix(prefix, prompt)
    loads: list[Load] = [(clients, None) for clients in options.concurrency]
    loads += [(None, rate) for rate in options.rate]
    choice = source.choose(deployment)
    scenario = Scenario(deployment, choice.factors, prompt, output, options.first_order, share or 0.0, prefix)
    answer = PredictOutput(
        fits=scenario.max_batch > 0,
        max_batch=scenario.max_batch,
        deployment=setup_of(deployment),
        factors=choice.used,
        prompt_tokens=prompt,
        output_tokens=output,
        cached_share=min(max(share or 0.0, prefix / prompt), 1 - 1 / prompt) * caches_prefixes(deployment),
        prefix_tokens=prefix,
        memory=scenario.memory,
        prefill_misfit=bool(deployment.prefill_workers) and not memory.fits(prefill_pool(deployment), prompt + output),
        kv_bytes_per_token=scenario.kv_bytes_per_token,
        kv_tokens=_kv_tokens(scenario),
        usd_per_hour=options.price and options.price * deployment.gpus,
        utilization=options.utilization or 1.0,
    )
    if answer.fits:
        answer.rows = [_row(scenario, choice, load, answer) for load in loads or _default_loads(scenario)]
        _add_figures(answer, scenario)
        if deployment.draft_method and not options.first_order:
            basis: Basis = "calibration" if source.knows_acceptance(deployment) else "typical"
            answer.speculation = speculation_gain(scenario, "given" if options.acceptance_length else basis)
    answer.what_if += _upgrades(scenario, source, answer.focus_concurrency)
    answer.warnings = [*source.warnings(choice.used), *_notices(scenario, source, answer.rows)]
    answer.warnings += hit_notices(deployment, share is not None or prefix > 0, source.record)
    return answer


def _kv_tokens(scenario: Scenario) -> int:
    if not scenario.first_order:
        tokens = scenario.prompt_tokens + scenario.output_tokens
        return memory.kv_capacity_tokens(memory.misfit_pool(scenario.deployment, tokens))
    return scenario.deployment.kv_tokens or int(scenario.memory.kv_bytes / scenario.kv_bytes_per_token)


def _default_loads(scenario: Scenario) -> list[Load]:
    """Powers of two up to the largest batch, thinned to fit a screen."""
    *batches, most = what_if.doubling_batches(scenario.max_batch)
    batches = [batch for batch in batches if len(batches) < 7 or batch not in (2, 8, 32)]
    return [(batch * scenario.deployment.decoders, None) for batch in (*batches, most)]


def _figures(point: Prediction, answer: PredictOutput) -> dict[str, float]:
    """List the figures that get an interval."""
    figures = {
        "req_s": point.req_s,
        "output_tok_s": point.output_tok_s,
        "ttft_ms": point.ttft_s * 1e3,
        "tpot_ms": point.tpot_s * 1e3,
    }
    if answer.usd_per_hour:
        figures["usd_per_mtok"] = usd_per_mtok(answer.usd_per_hour, point.output_tok_s, answer.utilization)
    return figures


def _row(scenario: Scenario, choice: Choice, load: Load, answer: PredictOutput) -> PredictedRow:
    clients, rate = load
    closed = scenario.at(concurrency=clients, rate=rate)
    point = scenario.refined(closed, scenario.workload(clients, rate))
    figures, unrefined = _figures(point, answer), _figures(closed, answer)
    drawn = [
        _figures(replace(scenario, factors=draw).at(concurrency=clients, rate=rate), answer) for draw in choice.draws
    ]
    intervals = {
        name: _interval(value, [draw[name] * value / unrefined[name] for draw in drawn])
        for name, value in figures.items()
        if drawn and 0 < value < math.inf
    }
    if choice.used.error:
        intervals = _error_intervals(choice.used.error, figures, rate, scenario)
    speculates = scenario.deployment.draft_method and not scenario.first_order
    plain = without_speculation(scenario) if speculates else None
    steady = math.isfinite(point.ttft_s)
    # The first order's concurrency is the decoding batch, which leaves out the requests in prefill.
    in_flight = point.concurrency + (point.prefill_share * scenario.deployment.replicas if scenario.first_order else 0)
    return PredictedRow(
        rate=rate,
        concurrency=clients or point.concurrency,
        req_s=point.req_s,
        output_tok_s=point.output_tok_s,
        user_tok_s=1 / point.tpot_s if point.tpot_s else scenario.stream_tok_s,
        ttft_ms=figures["ttft_ms"] if steady else None,
        tpot_ms=figures["tpot_ms"],
        prefill_share=point.prefill_share,
        in_flight=clients or (in_flight if steady else None),
        usd_per_mtok=figures.get("usd_per_mtok"),
        bound=scenario.bound(point),
        saturated=point.saturated,
        speculation_speedup=plain.at(concurrency=clients, rate=rate).tpot_s / closed.tpot_s if plain else None,
        intervals=intervals,
    )


def _error_intervals(
    error: ModelError, figures: dict[str, float], rate: float | None, scenario: Scenario
) -> dict[str, Interval]:
    """The figures' range under the model's own error."""
    req_s, may_saturate = error.output_tok_s.about(figures["req_s"]), False
    if rate:
        req_s = error.at_rate(figures["req_s"], rate, scenario.peak.req_s)
        may_saturate = req_s.low < req_s.value
    low, high = req_s.low / req_s.value, req_s.high / req_s.value
    ratios = {"req_s": (low, high), "output_tok_s": (low, high), "usd_per_mtok": (1 / high, 1 / low)}
    ratios |= {"ttft_ms": (error.ttft.low, error.ttft.high), "tpot_ms": (error.tpot.low, error.tpot.high)}
    return {
        name: Interval(value * ratios[name][0], None if may_saturate and name == "ttft_ms" else value * ratios[name][1])
        for name, value in figures.items()
        if math.isfinite(value)
    }


def _interval(value: float, drawn: list[float]) -> Interval:
    ordered, tail = sorted(drawn), int(0.025 * len(drawn))
    high = max(value, ordered[-1 - tail])
    return Interval(min(value, ordered[tail]), high if math.isfinite(high) else None)


def _add_figures(answer: PredictOutput, scenario: Scenario) -> None:
    """Add the figures beside the rows. What-ifs are compared at the highest load that does not saturate the server."""
    taken = [row.concurrency for row in answer.rows if not row.saturated] or [scenario.max_concurrency]
    focus = min(max(1, round(max(taken))), scenario.max_concurrency)
    capped = scenario.deployment.max_batch if scenario.first_order else limits(scenario.deployment).max_batch
    answer.max_batch_by = "engine" if scenario.max_batch == capped else "memory"
    answer.single_stream = SingleStream(
        tok_s=scenario.stream_tok_s,
        ttft_ms=scenario.at(concurrency=1).ttft_s * 1e3,
        prefill_tok_s=scenario.prefill_tok_s,
    )
    answer.peak_tok_s = scenario.peak.output_tok_s
    answer.pool_req_s = scenario.pool_req_s if scenario.deployment.prefill_workers else None
    answer.regimes = what_if.regimes(scenario)
    answer.focus_concurrency, answer.focus_tok_s = focus, scenario.at(concurrency=focus).output_tok_s
    answer.what_if = [_what_if(name, None, better, focus) for name, better in what_if.better_factors(scenario)]
    answer.matters_most = max(answer.what_if, key=lambda change: change.output_tok_s or 0).change


def _upgrades(scenario: Scenario, source: FactorSource, focus: int | None) -> Iterator[WhatIf]:
    for name, deployment in what_if.upgrades(scenario):
        choice = source.choose(deployment)
        changed = replace(scenario, deployment=deployment, factors=choice.factors)
        row = _what_if(name, str(getattr(setup_of(deployment), name)), changed, focus)
        yield structs.replace(row, extrapolation=choice.used.extrapolation)


def _what_if(name: str, value: str | None, scenario: Scenario, focus: int | None) -> WhatIf:
    if not scenario.max_batch:
        return WhatIf(change=name, value=value, max_batch=0)
    return WhatIf(
        change=name,
        value=value,
        max_batch=scenario.max_batch,
        stream_tok_s=scenario.stream_tok_s,
        ttft_ms=scenario.at(concurrency=1).ttft_s * 1e3,
        output_tok_s=focus and scenario.at(concurrency=focus).output_tok_s,
        peak_tok_s=scenario.peak.output_tok_s,
    )


def _notices(scenario: Scenario, source: FactorSource, rows: list[PredictedRow]) -> Iterator[Notice]:
    deployment, shape, used = scenario.deployment, scenario.deployment.model, scenario.memory
    if scenario.first_order and (shape.kinds or shape.kv_lora_rank or shape.sliding_layers):
        kind = "kinds of layer" if shape.kinds else "latent attention" if shape.kv_lora_rank else "sliding windows"
        message = f"The first-order model ignores the {kind} of {shape.name}, so its KV cache size is wrong."
        yield Notice("first_order_cache", f"{message} Leave out --first-order.")
    if rows and used.weight_bytes + used.kv_bytes > used.total_bytes:
        message = f"A cache of {deployment.kv_tokens:,} tokens and the weights need more memory than the GPUs have."
        yield Notice("kv_tokens_too_many", f"{message} Check --kv-tokens.")
    yield from memory.context_warnings(shape, scenario.prompt_tokens + scenario.output_tokens)
    yield from prompt_notices(deployment, scenario.prompt_tokens)
    yield from memory.split_warnings(deployment)
    yield from draft_notices(deployment)
    yield from hardware_notices(deployment.gpu, deployment.replica_gpus)
    probes = source.record.server.probes if source.record and source.record.server else []
    if probes and rows:
        batch = min(max(row.concurrency for row in rows) / deployment.decoders, scenario.max_batch)
        most_batch = max(probe.batch for probe in probes)
        most_context = max(max(probe.context, probe.prompt_tokens) for probe in probes)
        if batch > 2 * most_batch or scenario.context > 2 * most_context:
            message = f"The calibration went up to a batch of {most_batch:,} and a context of {most_context:,.0f}."
            yield Notice("outside_measured_range", f"{message} Figures far beyond that are extrapolated.")


def _training(options: PredictOptions, source: FactorSource, deployment: Deployment) -> PredictOutput:
    """Predict training. It has its own default MFU, since the built-in factors are those of serving engines."""
    used = source.choose(deployment).used
    mfu = used.values["mfu"]
    if "mfu" in used.given or used.source == "builtin":
        mfu = mfu if used.given else training.DEFAULT_MFU
        used = structs.replace(
            used, source="default", record=None, series=None, simulated=False, extrapolation=None, error=None
        )
    elif used.record:
        used = structs.replace(used, extrapolation="prefill's MFU, with no backward pass, optimiser or communication")
    sequence_tokens = None if options.first_order else options.prompt_tokens
    figures = training.train(
        deployment,
        mfu=mfu,
        gpus=options.gpus or deployment.gpus,
        goodput=options.goodput or 1.0,
        sequence_tokens=sequence_tokens,
        tokens=options.train_tokens,
        price=options.price,
    )
    return PredictOutput(
        fits=figures.gpus >= figures.min_gpus,
        deployment=setup_of(deployment),
        factors=structs.replace(used, values={"mfu": mfu}),
        prompt_tokens=sequence_tokens,
        training=figures,
        warnings=source.warnings(used) if used.record else [],
    )
