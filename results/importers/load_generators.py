"""Read other load generators' result files. Fields map by meaning, as the tools use one name for different things."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from roofcal.results.errors import InputError
from roofcal.results.importers import mlperf
from roofcal.results.importers.checks import contradiction
from roofcal.results.importers.fields import MOST_VALUE, Field
from roofcal.results.readers.documents import (
    COMMENT_STARTS,
    parse_json,
    parse_json_lines,
    read_text,
    refuse_repeated_keys,
)
from roofcal.results.readers.tables import listed
from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.runs import Latency

MAX_RESULT_BYTES = 512 * 2**20  # GuideLLM keeps every prompt and reply

_TO_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


@dataclass(kw_only=True)
class ReportedRun:
    """One load as the other tool summarised it. Token counts are totals; None is not in the file."""

    load: str | None
    rate: float | None = None
    concurrency: float | None = None
    arrivals: str | None = None
    ok: float | None
    failed: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    req_s: float | None
    output_tok_s: float | None
    goodput_req_s: float | None = None
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    itl_ms: Latency | None = None
    e2e_ms: Latency | None
    send_lag_ms: Latency | None = None
    warnings: list[Notice] = field(default_factory=list)


@dataclass(kw_only=True)
class ToolResult:
    tool: str
    runs: list[ReportedRun]
    stated: Mapping[str, Scalar | None]  # conditions given in the file


def read_results(path: Path) -> list[ToolResult]:
    """Read every result in a file. Its content shows which tool wrote it."""
    text = read_text(path, MAX_RESULT_BYTES)
    if "MLPerf Results Summary" in text[:10_000] and not text.lstrip().startswith(("{", "[")):
        return [_mlperf(mlperf.parse_summary(text, path), str(path))]
    if text.strip() and not text.lstrip().startswith(("{", "[", "/", *COMMENT_STARTS)):
        raise _unrecognised(path)
    lines = text.split("\n")
    first = [line.rstrip() for line in lines if line.strip() and not line.startswith(COMMENT_STARTS)][:2]
    if len(first) == 2 and all(line[0] == "{" and line[-1] == "}" for line in first):  # vLLM's --append-result
        documents = [document for _, document in parse_json_lines(enumerate(lines, 1), path, check_keys=True)]
    else:
        document = parse_json(text, path)
        refuse_repeated_keys(text, document, path)
        documents = document if isinstance(document, list) and document else [document]
    return [_result(Field(document, str(path))) for document in documents]


def _result(document: Field) -> ToolResult:
    """Read one JSON document. Each reader is listed under keys that only its tool writes."""
    readers: dict[str, Callable[[Field], ToolResult]] = {
        "total_output_tokens_retokenized|server_info|mean_e2e_latency_ms": _sglang,
        "output_throughput": _vllm,
        "output_token_throughput.avg|aiperf_version": _aiperf,
        "benchmarks": _guidellm,
        "load_summary": _inference_perf,
    }
    reader = next((reader for keys, reader in readers.items() if document[keys].value is not None), None)
    if reader is None:
        raise _unrecognised(document.source)
    result = reader(document)
    if not result.runs:
        raise InputError(f"{document.source} holds no benchmark. Give the file of a finished run.")
    for run in result.runs:
        if run.ok is None or (run.ok and run.output_tok_s is None):
            raise InputError(
                f"{document.source} looks like {result.tool}'s, but lacks the number of requests or the output "
                "throughput. Give the file as the tool wrote it."
            )
    result.stated = {**result.stated, "source.unused_fields": listed(document.unread())}
    return result


def _unrecognised(source: object) -> InputError:
    return InputError(
        f"{source} is not a result that roofcal reads. Give the JSON of `vllm bench serve --save-result`, SGLang's "
        "bench_serving, GuideLLM, AIPerf (profile_export_aiperf.json) or inference-perf, or an mlperf_log_summary.txt."
    )


def _client_cap(cap: float | None) -> list[Notice]:
    message = f"The client held at most {cap or 0:g} requests in flight, so the latencies may hide queueing."
    return [Notice("client_cap", message)] if cap else []


def _several_stages(what: str, fix: str, *, invalidates: bool) -> Notice:
    return Notice("several_stages", f"The file averages over {what}, so it describes no one load. {fix}", invalidates)


def _vllm(file: Field) -> ToolResult:
    stated = {"model": file["model_id"].text(), "source.date": file["date"].text()}
    return ToolResult(tool="vllm bench serve", runs=[_bench_serving_run(file)], stated=stated)


def _sglang(file: Field) -> ToolResult:
    server = file["server_info"]
    model = server["model_path"].text()
    stated: dict[str, Scalar | None] = {"model": model, "engine": model and "sglang"}
    stated["engine_version"] = model and server["version"].text()
    if all(server[name].whole() in (None, 1) for name in ("dp_size", "pp_size")):
        stated["tp"] = server["tp_size"].whole()
    return ToolResult(tool="SGLang bench_serving", runs=[_bench_serving_run(file)], stated=stated)


def _bench_serving_run(file: Field) -> ReportedRun:
    """Read the flat form that began as vLLM's benchmark_serving.py, and that SGLang's follows."""

    def latency(name: str) -> Latency | None:
        keys = f"mean_{name}_ms median_{name}_ms|p50_{name}_ms p90_{name}_ms p99_{name}_ms max_{name}_ms"
        return file.latency(keys, 1)

    replayed = file["request_rate"].value == "trace"
    rate, cap = None if replayed else file["request_rate"].number(), file["max_concurrency"].number()
    ok, asked = file["completed"].number(), file["num_prompts"].number()
    ramped = file["ramp_up_strategy"].text() is not None
    unpaced = "closed" if cap else "offline" if file["request_rate"].text() else None
    load = "open" if rate or ramped or replayed else unpaced
    errors = file["errors"].items()  # SGLang's only trace of a failure, and only with --output-details
    counts = [file["failed"].number(), asked and max(asked - (ok or 0), 0)]
    counts += [sum(bool(error.value) for error in errors)] if errors else []
    shape = file["burstiness"]
    arrivals = "poisson" if shape.value is None else {None: "constant", 1.0: "poisson"}.get(shape.number(), "gamma")
    run = ReportedRun(
        load=load,
        rate=None if ramped else rate,
        concurrency=cap if load == "closed" else None,
        arrivals="trace" if replayed else arrivals if load == "open" else None,
        ok=ok,
        failed=max((count for count in counts if count is not None), default=None),
        prompt_tokens=file["total_input_tokens"].number(),
        output_tokens=file["total_output_tokens"].number(),
        req_s=file["request_throughput"].number(),
        output_tok_s=file["output_throughput"].number(),
        goodput_req_s=file["request_goodput"].number(),
        ttft_ms=latency("ttft"),
        tpot_ms=latency("tpot"),
        itl_ms=latency("itl"),
        e2e_ms=latency("e2el") or latency("e2e_latency") or _vllm_e2e(file),
        warnings=_client_cap(cap) if load == "open" else [],
    )
    if ramped:
        run.warnings.append(_several_stages("a ramp", "Run each rate separately.", invalidates=False))
    if asked and (ok or 0) > asked:
        run.warnings.append(contradiction(f"{ok:,.0f} requests completed, of {asked:,.0f} that were sent"))
    if (duration_s := file["duration"].number()) and ok and run.req_s and not 0.9 < ok / duration_s / run.req_s < 1.1:
        run.warnings.append(contradiction(f"{ok:,.0f} requests in {duration_s:.4g} s are not {run.req_s:.4g} req/s"))
    return run


def _vllm_e2e(file: Field) -> Latency | None:
    """Summarise end-to-end latency from the list that --save-detailed writes, since vLLM does so only on request."""
    pairs = zip(file["latencies"].items(), file["errors"].items(), strict=False)
    times_ms = [time_ms for seconds, error in pairs if not error.value and (time_ms := seconds.number(1e3))]
    if not times_ms:
        return None
    p50, p90, p99, most = np.percentile(times_ms, [50, 90, 99, 100]).tolist()
    return Latency(float(np.mean(times_ms)), p50, p90, p99, most)


def _aiperf(file: Field) -> ToolResult:
    def latency(name: str) -> Latency | None:
        unit = file[name]["unit"].text() or "ms"
        if unit not in _TO_MS:
            raise InputError(f"{file.source}: {name} is in {unit[:20]!r}, which is not a unit of time. Correct it.")
        return file[name].latency("avg p50 p90 p99 max", _TO_MS[unit])

    config = file["input_config"]
    phases = [phase for phase in config["phases"].items() if phase["kind"].text() != "warmup"]
    phase = phases[-1] if phases else config["loadgen"]
    rate, cap = phase["rate|request_rate"].number(), phase["concurrency"].number()
    ok, errors = file["request_count.avg"].number() or 0, file["error_summary"]
    is_aiperf = file["aiperf_version|error_summary"].value is not None  # else its forerunner, which counts no errors
    failed = None if errors.value is None else sum(error["count"].number() or 0 for error in errors.items())
    run = ReportedRun(
        load="open" if rate else "closed" if cap else None,
        rate=rate,
        concurrency=None if rate else cap,
        arrivals=phase["type|request_rate_mode"].text() if rate else None,
        ok=ok,
        failed=failed or file["error_request_count.avg"].number() or failed,
        prompt_tokens=file["total_isl.avg"].number() or file["input_sequence_length.avg"].number(ok),
        output_tokens=file["total_osl.avg"].number() or file["output_sequence_length.avg"].number(ok),
        req_s=file["request_throughput.avg"].number(),
        output_tok_s=file["output_token_throughput.avg"].number(),
        goodput_req_s=file["goodput.avg"].number(),
        ttft_ms=latency("time_to_first_token"),
        tpot_ms=latency("inter_token_latency"),  # a request's mean, despite its name
        itl_ms=latency("inter_chunk_latency"),
        e2e_ms=latency("request_latency"),
        send_lag_ms=latency("credit_to_start_latency"),
        warnings=_client_cap(cap) if rate else [],
    )
    if len({(phase["rate|request_rate"].number(), phase["concurrency"].number()) for phase in phases}) > 1:
        run.warnings.append(_several_stages(f"{len(phases)} phases", "Run each phase separately.", invalidates=True))
    if file["was_cancelled"].value is True or file["is_complete"].value is False:
        run.warnings.append(Notice("cancelled", "The run was cancelled before its end. Run it again.", True))
    stated: dict[str, Scalar | None] = {
        "model": config["models.items"].first()["name"].text() or config["endpoint.model_names"].first().text(),
        "seed": file["run_info.random_seed"].whole(),
        "source.version": file["aiperf_version"].text(),
        "source.date": file["start_time"].text(),
    }
    return ToolResult(tool="AIPerf" if is_aiperf else "GenAI-Perf", runs=[run], stated=stated)


def _guidellm(file: Field) -> ToolResult:
    benchmarks = file["benchmarks"]
    stated: dict[str, Scalar | None] = {
        "model": benchmarks.first()["config.backend.model|worker.backend_model"].text(),
        "seed": file["config.spec.seed.value|args.random_seed"].whole(),
        "source.version": file["metadata.guidellm_version"].text(),
    }
    return ToolResult(tool="GuideLLM", runs=[_guidellm_run(item) for item in benchmarks.items()], stated=stated)


def _guidellm_run(benchmark: Field) -> ReportedRun:
    metrics, strategy = benchmark["metrics"], benchmark["config.strategy|args.strategy"]

    def latency(name: str, least: float = 0.0) -> Latency | None:
        keys = "mean percentiles.p50|median percentiles.p90 percentiles.p99 max"
        return metrics[name]["successful"].latency(keys, 1.0 if name.endswith("_ms") else 1e3, least)

    kind, rate = strategy["type_"].text(), strategy["rate"].number()
    concurrency = 1.0 if kind == "synchronous" else strategy["streams"].number()
    totals = benchmark["metrics.request_totals|request_totals"]
    ok = totals["successful"].number()
    return ReportedRun(
        load="open" if rate else "closed" if concurrency else "offline" if kind == "throughput" else None,
        rate=rate,
        concurrency=concurrency,
        arrivals=kind if rate else None,
        ok=ok,
        failed=totals["errored"].number(),  # `incomplete` were only still running when the time was up
        prompt_tokens=metrics["prompt_token_count.successful.mean"].number(ok or 0),
        output_tokens=metrics["output_token_count.successful.mean"].number(ok or 0),
        req_s=metrics["requests_per_second.successful.mean"].number(),
        output_tok_s=metrics["output_tokens_per_second.successful.mean"].number(),
        ttft_ms=latency("time_to_first_token_ms"),
        tpot_ms=latency("inter_token_latency_ms"),  # its time_per_output_token_ms includes the first token
        e2e_ms=latency("request_latency"),
        send_lag_ms=latency("request_dispatch_delay", -MOST_VALUE),
    )


def _inference_perf(file: Field) -> ToolResult:
    keys, done, load = "mean median p90 p99 max", file["successes"], file["load_summary"]
    ok, rate, concurrency = done["count"].number(), load["requested_rate"].number(), load["concurrency"].number()
    run = ReportedRun(
        load="closed" if concurrency else "open" if rate else None,
        rate=None if concurrency else rate,
        concurrency=concurrency,
        ok=ok,
        failed=file["failures.count"].number(),
        prompt_tokens=done["prompt_tokens.mean|prompt_len.mean"].number(ok or 0),
        output_tokens=done["output_tokens.mean|output_len.mean"].number(ok or 0),
        req_s=done["throughput.requests_per_sec"].number(),
        output_tok_s=done["throughput.output_tokens_per_sec"].number(),
        ttft_ms=done["latency.time_to_first_token"].latency(keys, 1e3),
        tpot_ms=done["latency.time_per_output_token"].latency(keys, 1e3),
        itl_ms=done["latency.inter_token_latency"].latency(keys, 1e3),
        e2e_ms=done["latency.request_latency"].latency(keys, 1e3),
        send_lag_ms=load["schedule_delay"].latency(keys, 1e3, -MOST_VALUE),
    )
    if run.load is None and load["send_duration"].value is None:
        fix = "Import the stage_N_lifecycle_metrics.json files."
        run.warnings.append(_several_stages("all stages", fix, invalidates=True))
    if (sent := load["count"].number()) and (ok or 0) + (run.failed or 0) > sent:
        run.warnings.append(contradiction(f"more requests ended than the {sent:,.0f} that were sent"))
    return ToolResult(tool="inference-perf", runs=[run], stated={})


def _mlperf(summary: mlperf.Summary, source: str) -> ToolResult:
    file = Field({name.replace(".", "_").replace(" ", "_"): text for name, text in summary.fields.items()}, source)

    def latency(name: str) -> Latency | None:
        kinds = ("mean", "50_00_percentile", "90_00_percentile", "99_00_percentile", "max")
        return file.latency(" ".join(f"{kind}_{name}_(ns)" for kind in kinds), 1e-6)

    server = summary.scenario == "server"
    # A Server summary has no count of requests. The run lasted at least this long at the scheduled rate.
    least_s = file["min_duration_(ms)"].number(1e-3) or 0
    ok = (file["scheduled_samples_per_second"].number(least_s) if server else file["samples_per_query"].number()) or 1
    run = ReportedRun(
        load="open" if server else "offline",
        rate=file["target_qps"].number() if server else None,
        arrivals="poisson" if server else None,
        ok=ok,
        failed=0,  # LoadGen waits for every query, and an error makes the run INVALID
        output_tokens=ok * summary.output_tok_s / summary.req_s,
        req_s=summary.req_s,
        output_tok_s=summary.output_tok_s,
        ttft_ms=latency("first_token_latency"),
        tpot_ms=latency("time_to_output_token"),
        e2e_ms=latency("latency"),
    )
    if server:
        message = "The summary counts no requests or tokens. The totals are its rates times its minimum duration."
        run.warnings.append(Notice("estimated_counts", message))
    if not summary.valid:
        run.warnings.append(Notice("mlperf_invalid", "LoadGen judged the run INVALID. Its summary says why.", True))
    stated = {"scenario": summary.scenario, "source.sut": summary.sut}
    return ToolResult(tool="MLPerf LoadGen", runs=[run], stated=stated)
