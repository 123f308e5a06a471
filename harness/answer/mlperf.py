"""An MLPerf result: its verdict, and what it means at the user's lengths, precision and latency bounds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from roofcal.calibration.decide.claims import claim_of, judge, setting_of
from roofcal.calibration.decide.translate import Benchmark, best_throughput, discounts
from roofcal.calibration.decide.verdict import CheckOutput, Claim, Translation
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.model.ceiling import Setting
from roofcal.calibration.model.memory import check_deployment
from roofcal.calibration.model.step import Factors
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import default_kv_dtype, supports
from roofcal.calibration.specs.facts import Facts
from roofcal.calibration.specs.models import PRESETS
from roofcal.harness.flags.answer import CheckOptions
from roofcal.results.errors import InputError
from roofcal.results.importers.mlperf import Summary, read_summary
from roofcal.results.metrics.slo import Bound, Slo, slo_text
from roofcal.results.schema.findings import Notice

# MLPerf's names for its models, the preset of each, and a rough mean prompt for its data set. The summary lacks the
# last. These are estimates, checked against no MLCommons source, so each is shown as an assumption where it is used.
_BENCHMARKS = {
    r"llama-?2[-_]70b": ("llama-2-70b", 220),
    r"llama-?3[._]?1[-_]8b": ("llama-3.1-8b", 780),
    r"llama-?3[._]?1[-_]405b": ("llama-3.1-405b", 9400),
    r"deepseek[-_]r1": ("deepseek-v3", 800),
    r"mixtral[-_]8x7b": ("mixtral-8x7b", None),
    r"gpt[-_]oss[-_]120b": ("gpt-oss-120b", None),
}


def check_mlperf(options: CheckOptions, path: Path, asked: Facts, source: FactorSource) -> CheckOutput:
    """`--gpu`, `--tp` and `--replicas` are the system that ran. The other conditions are the user's."""
    if options.concurrency or options.first_order:
        flag = "--first-order" if options.first_order else "--concurrency"
        raise InputError(f"{flag} does not apply to --mlperf, which finds the highest load within --slo. Leave it out.")
    summary = read_summary(path)
    gpu, model = asked.gpu, _benchmark_model(summary, path) or asked.shape
    dtype = options.mlperf_dtype or (_usual_dtype(gpu) if gpu else None)
    ran = asked.without("dtype", "kv_dtype") | Facts.declared(model=model, dtype=dtype)
    claim = claim_of(
        summary.output_tok_s,
        ran,
        concurrency=None,
        prompt_tokens=options.mlperf_prompt_tokens or dict(_BENCHMARKS.values()).get(model.name if model else ""),
        output_tokens=round(summary.output_tok_s / summary.req_s),
        speculative=options.speculative,
    )
    known = {"gpu": gpu, "tp": options.tp or options.replicas, "model": model}
    if gpu and model and known["tp"]:
        answer = _judge_result(claim, setting_of(claim, gpu, model, any_concurrency=True), options)
    else:
        reason = "the summary does not say what it ran on. For eight H100s, add --gpu h100 --tp 8."
        answer = CheckOutput(
            verdict="underspecified",
            missing=[name for name, value in known.items() if value is None],
            reason=reason if model else "the summary names neither its model nor its GPUs.",
            claim=claim,
            assumptions=_assumptions(claim, options),
        )
    slo = _bounds(summary)
    result = Translation(scenario=summary.scenario, valid=summary.valid, req_s=summary.req_s, slo=slo_text(slo) or None)
    answer.mlperf = result
    if gpu and model and answer.verdict in ("plausible", "implausible"):
        published = _published(claim, ran, slo)
        _translate(answer, result, published, list(_changes(published, asked.shape or model, options)), source)
    if not summary.valid:
        answer.warnings.append(Notice("mlperf_invalid", "LoadGen marked this run INVALID, so it is no MLPerf result."))
    return answer


def _benchmark_model(summary: Summary, path: Path) -> ModelShape | None:
    """Submitters name the model in the SUT's name, and MLPerf's layout does in the path."""
    for text in (summary.sut, *reversed(path.parts)):
        for pattern, (preset, _) in _BENCHMARKS.items():
            if re.search(pattern, text, re.IGNORECASE):
                return PRESETS[preset]
    return None


def _usual_dtype(gpu: Gpu) -> str:
    """Submitters quantise as far as the GPU has units for."""
    return next((dtype for dtype in ("nvfp4", "fp8", "bf16") if supports(gpu, dtype)), "fp16")


def _bounds(summary: Summary) -> Slo:
    limits_s = {"ttft": summary.ttft_bound_s, "tpot": summary.tpot_bound_s}
    return tuple(Bound(metric, "p99", limit_s) for metric, limit_s in limits_s.items() if limit_s)


def _assumptions(claim: Claim, options: CheckOptions) -> list[str]:
    assumed = [f"it ran in {claim.dtype} (--mlperf-dtype)"] if claim.dtype and not options.mlperf_dtype else []
    if claim.prompt_tokens and options.mlperf_prompt_tokens is None:
        assumed.append(f"its prompts average {claim.prompt_tokens:,} tokens (--mlperf-prompt-tokens)")
    return assumed


def _judge_result(claim: Claim, setting: Setting, options: CheckOptions) -> CheckOutput:
    answer = judge(claim, setting)
    answer.missing = [f"mlperf_{name}" for name in answer.missing]
    answer.assumptions = _assumptions(claim, options)
    if answer.verdict == "impossible":
        answer.explanations = ["--tp x --replicas must count every GPU of the system that ran, such as 8."]
    return answer


def _published(claim: Claim, ran: Facts, slo: Slo) -> Benchmark:
    # A tuned system quantises its KV cache with its weights.
    deployment = ran.deployment(kv_dtype="fp8" if claim.dtype in ("fp8", "nvfp4") else None)
    return Benchmark(deployment, claim.prompt_tokens or 1, claim.output_tokens or 1, slo)


def _changes(now: Benchmark, model: ModelShape, options: CheckOptions) -> Iterator[tuple[str, str, Benchmark]]:
    """The conditions in which the user differs from the result, each on top of those before it."""
    if model != now.deployment.model:
        now = replace(now, deployment=structs.replace(now.deployment, model=model))
        yield "model", model.name, now
    prompt = options.prompt_tokens or now.prompt_tokens
    output = options.output_tokens or now.output_tokens
    if (prompt, output) != (now.prompt_tokens, now.output_tokens):
        now = replace(now, prompt_tokens=prompt, output_tokens=output)
        yield "lengths", f"{prompt:,} in, {output:,} out", now
    dtype, kv_dtype = now.deployment.dtype, now.deployment.kv_dtype
    if options.dtype is not None:
        dtype = options.dtype
        kv_dtype = default_kv_dtype(dtype, options.engine, now.deployment.model)
    kv_dtype = options.kv_dtype or kv_dtype
    if (dtype, kv_dtype) != (now.deployment.dtype, now.deployment.kv_dtype):
        now = replace(now, deployment=structs.replace(now.deployment, dtype=dtype, kv_dtype=kv_dtype))
        check_deployment(structs.replace(now.deployment, tp=1, ep=1, attention_dp=1))
        yield "precision", f"{dtype} weights, {kv_dtype} KV cache", now
    if options.slo:
        now = replace(now, slo=options.slo)
        yield "latency", slo_text(now.slo), now


def _translate(
    answer: CheckOutput,
    result: Translation,
    published: Benchmark,
    changes: list[tuple[str, str, Benchmark]],
    source: FactorSource,
) -> None:
    def factors_for(deployment: Deployment) -> Factors:
        return source.choose(deployment).factors

    result.discounts = discounts(answer.claim.tok_s, published, changes, factors_for)
    if changes and not result.discounts:
        message = "The model finds no way to meet this result's own conditions, and so cannot translate it."
        answer.warnings.append(Notice("mlperf_untranslated", f"{message} Check --gpu, --tp and --mlperf-dtype."))
        return
    result.output_tok_s = result.discounts[-1].output_tok_s if changes else answer.claim.tok_s
    final = changes[-1][2] if changes else published
    tok_s, tp = best_throughput(final, factors_for)
    answer.expected_tok_s = tok_s or None
    answer.factors = source.choose(structs.replace(final.deployment, tp=tp or 1)).used
