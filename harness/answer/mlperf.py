"""An MLPerf result: its verdict, and what it means at the user's lengths, precision and latency bounds."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from roofcal.calibration.decide.claims import claim_of, judge, setting_of
from roofcal.calibration.decide.translate import Benchmark, best_throughput, discounts
from roofcal.calibration.decide.verdict import CheckOutput, Claim, Translation
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.model.ceiling import Setting
from roofcal.calibration.model.memory import check_deployment
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import default_kv_dtype, supports
from roofcal.calibration.specs.facts import Facts
from roofcal.calibration.specs.models import PRESETS
from roofcal.harness.answer.mlperf_tasks import TASKS, Task, task_named_in
from roofcal.harness.flags.answer import CheckOptions
from roofcal.results.errors import InputError
from roofcal.results.importers.mlperf import Summary, read_summary
from roofcal.results.metrics.slo import Bound, Slo, parse_slo, slo_text
from roofcal.results.schema.findings import Notice


def check_mlperf(options: CheckOptions, asked: Facts, source: FactorSource) -> CheckOutput:
    """Judge a result that ran on `--gpu`, `--tp` and `--replicas`, and translate it to the other flags."""
    if options.concurrency or options.first_order:
        flag = "--first-order" if options.first_order else "--concurrency"
        raise InputError(f"{flag} does not apply to --mlperf, which finds the highest load within --slo. Leave it out.")
    assumed: list[str] = []
    if options.mlperf:
        summary = read_summary(options.mlperf)
        # Submitters name the model in the SUT's name, and MLPerf's layout does in the path.
        task = task_named_in(summary.sut, *reversed(options.mlperf.parts))
    else:
        summary, task, assumed = _leaderboard(options)
    gpu, model = asked.gpu, PRESETS[task.preset] if task else asked.shape
    usual_prompt = next((it.prompt_tokens for it in TASKS if model and it.preset == model.name), None)
    dtype = options.mlperf_dtype or (_usual_dtype(gpu) if gpu else None)
    ran = asked.without("dtype", "kv_dtype") | Facts.declared(model=model, dtype=dtype)
    claim = claim_of(
        ran,
        tok_s=summary.output_tok_s,
        concurrency=None,
        prompt_tokens=options.mlperf_prompt_tokens or usual_prompt,
        output_tokens=round(summary.output_tok_s / summary.req_s),
        speculative=options.speculative,
    )
    known = {"gpu": gpu, "tp": options.tp or options.replicas, "model": model}
    if gpu and model and known["tp"]:
        answer = _judge_result(claim, setting_of(claim, gpu, model, any_concurrency=True), options)
    else:
        reason = "the result does not say what it ran on. For eight H100s, add --gpu h100 --tp 8."
        answer = CheckOutput(
            verdict="underspecified",
            missing=[name for name, value in known.items() if value is None],
            reason=reason if model else "the summary names neither its model nor its GPUs.",
            claim=claim,
            assumptions=_assumptions(claim, options),
        )
    answer.assumptions += assumed
    slo = _bounds(summary)
    result = Translation(scenario=summary.scenario, valid=summary.valid, req_s=summary.req_s, slo=slo_text(slo) or None)
    answer.mlperf = result
    if gpu and model and answer.verdict in ("plausible", "implausible"):
        published = _published(claim, ran, slo)
        _translate(answer, result, published, list(_changes(published, asked.shape or model, options)), source)
    if not summary.valid:
        answer.warnings.append(Notice("mlperf_invalid", "LoadGen marked this run INVALID, so it is no MLPerf result."))
    return answer


def _leaderboard(options: CheckOptions) -> tuple[Summary, Task, list[str]]:
    """Build the summary that a leaderboard figure stands for, and list what that assumes."""
    name = options.mlperf_benchmark or ""
    if (task := task_named_in(name)) is None:
        known = "llama2-70b, llama3.1-8b, llama3.1-405b, deepseek-r1, mixtral-8x7b or gpt-oss-120b"
        raise InputError(f"--mlperf-benchmark cannot be {name[:40]!r}. Give {known}.")
    if len(options.tok_s) > 1:
        raise InputError("a leaderboard figure is one number. Give --tok-s without a range.")
    if options.mlperf_scenario is None:
        raise InputError("a leaderboard figure needs its column. Add --mlperf-scenario server or offline.")
    if (output_tokens := options.mlperf_output_tokens or task.output_tokens) is None:
        raise InputError(f"there is no estimate of the output length of {task.preset}. Add --mlperf-output-tokens.")
    served = options.mlperf_scenario == "server"
    bounds = options.mlperf_slo or (task.server_slo if served and "interactive" not in name.lower() else None)
    if served != bool(bounds):
        advice = "Give this benchmark's with" if served else "Leave out"
        raise InputError(f"a Server result has latency bounds, and an Offline one has none. {advice} --mlperf-slo.")
    slo = parse_slo(bounds) if bounds else ()
    limits_s = {bound.metric: bound.limit_s for bound in slo if bound.statistic == "p99"}
    if len(limits_s.keys() & {"ttft", "tpot"}) < len(slo):
        raise InputError("MLPerf bounds only ttft.p99 and tpot.p99. Give --mlperf-slo as ttft.p99=2s,tpot.p99=200ms.")
    summary = Summary(
        sut="",
        scenario="server" if served else "offline",
        valid=True,
        req_s=options.tok_s[0] / output_tokens,
        output_tok_s=options.tok_s[0],
        ttft_bound_s=limits_s.get("ttft"),
        tpot_bound_s=limits_s.get("tpot"),
        fields={},
    )
    assumed = [f"its replies average {output_tokens:,} tokens (--mlperf-output-tokens)"]
    assumed *= options.mlperf_output_tokens is None
    return summary, task, assumed + ["it met the SLO above (--mlperf-slo)"] * (served and not options.mlperf_slo)


def _usual_dtype(gpu: Gpu) -> str:
    """Pick the GPU's lowest precision, as submitters do."""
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
    result.discounts = discounts(answer.claim.tok_s, published, changes, source)
    if changes and not result.discounts:
        message = "The model finds no way to meet this result's own conditions, and so cannot translate it."
        answer.warnings.append(Notice("mlperf_untranslated", f"{message} Check --gpu, --tp and --mlperf-dtype."))
        return
    result.output_tok_s = result.discounts[-1].output_tok_s if changes else answer.claim.tok_s
    final = changes[-1][2] if changes else published
    tok_s, tp = best_throughput(final, source)
    answer.expected_tok_s = tok_s or None
    answer.factors = source.choose(structs.replace(final.deployment, tp=tp or 1)).used
