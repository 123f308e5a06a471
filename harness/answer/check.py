"""A quoted number against physics."""

from msgspec import structs

from roofcal.calibration.model.ceiling import Setting
from roofcal.calibration.model.scenario import Scenario, usd_per_mtok
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import default_kv_dtype, parse_dtype
from roofcal.calibration.specs.engines import parse_engine
from roofcal.harness.answer.check_output import CheckOptions, CheckOutput
from roofcal.harness.answer.claim import claim_of, judge, setting_of
from roofcal.harness.answer.factor_source import FactorSource, factor_source
from roofcal.harness.answer.question import given, listed, parse_clients, parse_tokens
from roofcal.harness.resolve import resolve_gpu, resolve_model
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_number

_CONDITIONS = ("gpu", "model", "dtype", "concurrency", "prompt_tokens", "output_tokens")


def run_check(options: CheckOptions) -> CheckOutput:
    """Every verdict is an answer. Only unusable input raises InputError."""
    if (options.tok_s is None) == (options.mlperf is None):
        raise InputError("check takes one figure. Give it with --tok-s, or give an MLPerf summary with --mlperf.")
    price, utilization = options.cost_terms()
    options = structs.replace(options, engine=options.engine and parse_engine(options.engine))
    source = factor_source(options, first_order=options.first_order)
    if options.mlperf:
        from roofcal.harness.answer.mlperf import check_mlperf

        answer = check_mlperf(options, options.mlperf, source)
    else:
        answer = _check_claim(options, source)
    answer.utilization = utilization
    tok_s = answer.mlperf.output_tok_s if answer.mlperf else answer.claim.tok_s
    if price and tok_s:
        answer.usd_per_mtok = usd_per_mtok(price * answer.claim.tp * answer.claim.replicas, tok_s, utilization)
    answer.warnings += source.warnings(answer.factors) if answer.factors else []
    return answer


def _check_claim(options: CheckOptions, source: FactorSource) -> CheckOutput:
    if flag := options.first_given(["slo", "mlperf_dtype", "mlperf_prompt_tokens"]):
        raise InputError(f"{flag} is for translating an MLPerf result. Leave it out, or use --mlperf.")
    clients = listed(options.concurrency, "--concurrency", parse_clients)
    if len(clients) > 1:
        raise InputError("a figure has one --concurrency. Check each figure on its own.")
    gpu = None if options.gpu is None else resolve_gpu(options.gpu)
    model = None if options.model is None else resolve_model(options.model)[0]
    claim = claim_of(
        options,
        parse_number(str(options.tok_s), "--tok-s"),
        gpu,
        model,
        dtype=None if options.dtype is None else parse_dtype(options.dtype),
        concurrency=clients[0] if clients else None,
        prompt_tokens=given(options.prompt_tokens, "--prompt-tokens", parse_tokens),
        output_tokens=given(options.output_tokens, "--output-tokens", parse_tokens),
    )
    if gpu is None or model is None:
        missing = [name for name in _CONDITIONS if getattr(claim, name) is None]
        reason = "there is no ceiling without a card and a model."
        return CheckOutput(verdict="underspecified", missing=missing, reason=reason, claim=claim)
    setting = setting_of(claim, gpu, model)
    answer = judge(claim, setting)
    if scenario := _scenario(setting, options, source):
        answer.expected_tok_s = scenario.at(concurrency=setting.concurrency).output_tok_s
        answer.factors = source.choose(scenario.deployment).used
    return answer


def _scenario(setting: Setting, options: CheckOptions, source: FactorSource) -> Scenario | None:
    """The claim's conditions under a usual engine, where they are all known and it has room for them."""
    if not (setting.dtype and setting.concurrency and setting.prompt_tokens and setting.output_tokens):
        return None
    deployment = Deployment(
        model=setting.model,
        gpu=setting.gpu,
        dtype=setting.dtype,
        kv_dtype=setting.kv_dtype or default_kv_dtype(setting.dtype, options.engine),
        tp=setting.tp,
        replicas=setting.replicas,
        engine=options.engine,
        max_batch=int(setting.concurrency),
    )
    factors = source.choose(deployment).factors
    scenario = Scenario(deployment, factors, setting.prompt_tokens, setting.output_tokens, options.first_order)
    return scenario if scenario.max_batch else None
