"""`roofcal check`: a quoted figure against the hardware's limits."""

from dataclasses import replace

from roofcal.calibration.decide.claims import above_prediction, claim_of, judge, setting_of
from roofcal.calibration.decide.verdict import CheckOutput, LowEnd
from roofcal.calibration.factors.builtin import builtin_estimates, builtins
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.model.ceiling import Setting
from roofcal.calibration.model.memory import context_warnings
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.speculation import DRAFT_FIELDS, check_draft, draft_steps
from roofcal.calibration.model.step import central
from roofcal.calibration.specs.facts import Facts, flag_of
from roofcal.calibration.specs.gpus import GPUS
from roofcal.harness.answer.hits import cached_share, check_prefix
from roofcal.harness.answer.mlperf import check_mlperf
from roofcal.harness.answer.question import ignored, read_question, unused_flags
from roofcal.harness.flags.answer import CheckOptions
from roofcal.results.errors import InputError
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.schema.findings import Notice

_CONDITIONS = ("gpu", "model", "dtype", "concurrency", "prompt_tokens", "output_tokens")
_ONLY_FOR_PREDICTION = (
    *("engine", "engine_version", "max_batch", "max_step_tokens", "gpu_memory_utilization", "kv_tokens"),
    *("chunked_prefill", "routing", "series", "bandwidth_efficiency", "mfu", "first_order"),
)


def run_check(options: CheckOptions) -> CheckOutput:
    """Judge a quoted figure or an MLPerf result. Only bad input raises InputError, whatever the verdict."""
    if bool(options.tok_s) == bool(options.mlperf):
        raise InputError("check takes one figure. Give it with --tok-s, or give an MLPerf summary with --mlperf.")
    leaderboard = options.first_given(["mlperf_benchmark", "mlperf_scenario", "mlperf_slo", "mlperf_output_tokens"])
    if leaderboard and (options.mlperf or not options.mlperf_benchmark):
        raise InputError(
            f"{leaderboard} is for a leaderboard figure: --tok-s with --mlperf-benchmark, and no --mlperf."
        )
    price, utilization = options.price, options.utilization or 1.0
    asked, source = read_question(options)
    if options.draft_method and options.speculative:
        asked |= Facts.declared(acceptance_length=options.speculative)
    if options.mlperf or leaderboard:
        if flag := options.first_given(["cached_share", "prefix_tokens", "prefill_workers", *DRAFT_FIELDS]):
            raise InputError(f"{flag} does not apply to --mlperf. Leave it out, or use roofcal predict.")
        answer = check_mlperf(options, asked, source)
    else:
        answer = _check_claim(options, options.tok_s[-1], asked, source)
        if options.tok_s[0] < options.tok_s[-1]:
            low = _check_claim(options, options.tok_s[0], asked, source)
            answer.low_end = LowEnd(low.claim.tok_s, low.verdict, low.reason)
    answer.utilization = utilization
    tok_s = answer.mlperf.output_tok_s if answer.mlperf else answer.claim.tok_s
    if price and tok_s:
        answer.usd_per_mtok = usd_per_mtok(price * answer.claim.gpus, tok_s, utilization)
    answer.warnings += source.warnings(answer.factors) if answer.factors else []
    answer.warnings += _unused_flags(options, answer)
    return answer


def _unused_flags(options: CheckOptions, answer: CheckOutput) -> list[Notice]:
    """Name the flags that changed nothing. The ceiling holds for any engine, so only a prediction uses its settings."""
    if answer.factors:
        uncapped = ["max_batch"] if answer.mlperf else []
        return unused_flags(options) + ignored(options, "The translation finds the best batch, and ignores", uncapped)
    names = list(_ONLY_FOR_PREDICTION)
    if not (options.cached_share or options.prefix_tokens):
        names.append("prefix_caching")
    if answer.claim.gpu is None or answer.claim.gpu in GPUS:  # any other GPU may be the record's
        names.append("calibration")
    missing = ", ".join(map(flag_of, answer.missing))
    cause = f"There is no prediction without {missing}" if missing else "No prediction could be made"
    return ignored(options, f"{cause}, and the ceiling ignores", names)


def _check_claim(options: CheckOptions, tok_s: float, asked: Facts, source: FactorSource) -> CheckOutput:
    if flag := options.first_given(["slo", "mlperf_dtype", "mlperf_prompt_tokens"]):
        raise InputError(f"{flag} is for translating an MLPerf result. Leave it out, or use --mlperf.")
    if len(options.concurrency) > 1:
        raise InputError("a figure has one --concurrency. Check each figure on its own.")
    gpu, model = asked.gpu, asked.shape
    share, prefix = cached_share(options.cached_share, options.archive) or 0.0, options.prefix_tokens
    if prefix and not options.prompt_tokens:
        raise InputError("--prefix-tokens is a part of the prompt. Give the whole with --prompt-tokens.")
    check_prefix(prefix, options.prompt_tokens or 1)
    claim = claim_of(
        asked,
        tok_s=tok_s,
        concurrency=next(iter(options.concurrency), None),
        prompt_tokens=options.prompt_tokens,
        output_tokens=options.output_tokens,
        speculative=_tokens_per_step(options, asked),
        cached_share=max(share, prefix / (options.prompt_tokens or 1)) * (options.prefix_caching is not False),
    )
    if gpu is None or model is None:
        missing = [name for name in _CONDITIONS if getattr(claim, name) is None]
        reason = "there is no ceiling without a GPU and a model."
        return CheckOutput(verdict="underspecified", missing=missing, reason=reason, claim=claim)
    setting = setting_of(claim, gpu, model)
    scenario = _scenario(setting, asked, source, prefix)
    answer = judge(claim, setting, _typical_tok_s(scenario, setting) if scenario else 0.0)
    answer.warnings += context_warnings(model, (setting.prompt_tokens or 0) + (setting.output_tokens or 0))
    if scenario:
        answer.expected_tok_s = scenario.at(concurrency=setting.concurrency).output_tok_s
        answer.expected_speculates = bool(scenario.deployment.draft_method)
        answer.factors = source.choose(scenario.deployment).used
        if error := answer.factors.error:
            expected = error.output_tok_s.about(answer.expected_tok_s)
            ceiling_tok_s = max(expected.value, answer.ceiling_tok_s or 0)
            answer.expected_range_tok_s = expected.low, min(expected.high, ceiling_tok_s)
        if answer.verdict == "plausible":
            answer.explanations += above_prediction(claim, scenario, answer.expected_tok_s)
    return answer


def _tokens_per_step(options: CheckOptions, asked: Facts) -> float | None:
    """The stated tokens per step, or else the most that the draft could gain."""
    if options.speculative and options.acceptance_length:
        raise InputError("--speculative and --acceptance-length both give the tokens per step. Leave one out.")
    if not (asked.gpu and asked.shape and options.first_given(DRAFT_FIELDS)):
        return options.speculative or options.acceptance_length
    deployment = asked.deployment(dtype="bf16")
    check_draft(deployment, flag_of)
    return options.speculative or options.acceptance_length or draft_steps(deployment) + 1


def _typical_tok_s(scenario: Scenario, setting: Setting) -> float:
    """Predict with the built-in factors, since the user's own must not change a verdict.

    For a mixture of experts it is the top of that prediction's interval, since routing can be uneven.
    """
    one = scenario.deployment
    factors = central(builtin_estimates(one))
    typical = replace(scenario, factors=factors, first_order=False)
    tok_s = typical.at(concurrency=setting.concurrency).output_tok_s if typical.max_batch else 0.0
    return builtins().error.output_tok_s.about(tok_s).high if one.model.experts else tok_s


def _scenario(setting: Setting, asked: Facts, source: FactorSource, prefix_tokens: int) -> Scenario | None:
    """The claim's conditions under a usual engine, where they are all known and it has room for them."""
    if not (setting.dtype and setting.concurrency and setting.prompt_tokens and setting.output_tokens):
        return None
    deployment = (Facts.declared(max_batch=int(setting.concurrency)) | asked).deployment()
    factors = source.choose(deployment).factors
    lengths = setting.prompt_tokens, setting.output_tokens
    scenario = Scenario(deployment, factors, *lengths, source.first_order, setting.cached_share, prefix_tokens)
    return scenario if scenario.max_batch else None
