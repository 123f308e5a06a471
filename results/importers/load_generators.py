"""The result files of other load generators. One name means different things in each, so fields map by meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from roofcal.results.errors import InputError
from roofcal.results.importers import mlperf
from roofcal.results.readers.documents import REMARKS, parse_json, read_text
from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.runs import Latency

MAX_RESULT_BYTES = 512 * 2**20  # GuideLLM keeps every prompt and reply

_TO_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_MOST = 1e18


@dataclass(kw_only=True)
class PeerRun:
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
    latencies: dict[str, Latency | None]  # by Run's field names
    warnings: list[Notice] = field(default_factory=list)


@dataclass(kw_only=True)
class PeerResult:
    tool: str
    runs: list[PeerRun]
    told: dict[str, Scalar | None]  # conditions that the file states


@dataclass(frozen=True)
class _Node:
    """A place in a JSON document. What is absent reads as None, and what is malformed is named."""

    value: Any
    source: str
    where: str = ""

    def __getitem__(self, keys: str) -> "_Node":
        """The first of several dotted paths, separated by |, that holds something."""
        for path in keys.split("|"):
            value = self.value
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                break
        return _Node(value, self.source, f"{self.where}.{path}".lstrip("."))

    def items(self) -> list["_Node"]:
        values = self.value if isinstance(self.value, list) else []
        return [_Node(value, self.source, f"{self.where}[{index}]") for index, value in enumerate(values)]

    def first(self) -> "_Node":
        return next(iter(self.items()), _Node(None, self.source, self.where))

    def text(self) -> str | None:
        return str(self.value)[:200] if isinstance(self.value, str | int | float) and self.value != "" else None

    def number(self, scale: float = 1.0, least: float = 0.0) -> float | None:
        """None too for the infinite rate and the NaN mean of nothing that the tools write."""
        try:
            number = math.nan if self.value is None else float(self.value)
        except (TypeError, ValueError, OverflowError):
            number = -math.inf
        if math.isnan(number) or number == math.inf:
            return None
        if isinstance(self.value, bool) or not least <= number <= _MOST:
            raise InputError(f"{self.source}: {self.where} cannot be {str(self.value)[:40]!r}. Correct the file.")
        return number * scale

    def whole(self) -> int | None:
        return None if (number := self.number(least=-_MOST)) is None else int(number)

    def latency(self, keys: str, to_ms: float, least: float = 0.0) -> Latency | None:
        """`keys` names the mean, p50, p90, p99 and max."""
        values = [self[key].number(to_ms, least) for key in keys.split()]
        return Latency(*values) if any(values) else None


def read_results(path: Path) -> list[PeerResult]:
    """Every result in a file, whose tool is told by its content."""
    text = read_text(path, MAX_RESULT_BYTES)
    if "MLPerf Results Summary" in text[:10_000] and not text.lstrip().startswith(("{", "[")):
        return [_mlperf(mlperf.parse_summary(text, path), str(path))]
    if text.strip() and not text.lstrip().startswith(("{", "[", "/", *REMARKS)):
        raise _unrecognised(path)
    lines = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.startswith(REMARKS)
    ]
    if len(lines) > 1 and all(line[0] == "{" and line.rstrip()[-1] == "}" for _, line in lines[:2]):
        documents = [parse_json(line, path, number) for number, line in lines]  # vLLM's --append-result
    else:
        document = parse_json(text, path)
        documents = document if isinstance(document, list) and document else [document]
    return [_result(_Node(document, str(path))) for document in documents]


def _result(document: _Node) -> PeerResult:
    readers: dict[str, Callable[[_Node], PeerResult]] = {
        "output_throughput": _vllm,
        "output_token_throughput.avg|aiperf_version": _aiperf,
        "benchmarks": _guidellm,
        "load_summary": _inference_perf,
    }
    reader = next((reader for mark, reader in readers.items() if document[mark].value is not None), None)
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
    return result


def _unrecognised(source: object) -> InputError:
    return InputError(
        f"{source} is not a result that roofcal reads. Give the JSON of `vllm bench serve --save-result`, GuideLLM, "
        "AIPerf (profile_export_aiperf.json) or inference-perf, or an mlperf_log_summary.txt."
    )


def _capped(cap: float | None) -> list[Notice]:
    message = f"The client held at most {cap or 0:g} requests in flight, so the latencies may hide queueing."
    return [Notice("client_cap", message)] if cap else []


def _vllm(file: _Node) -> PeerResult:
    def latency(name: str) -> Latency | None:
        return file.latency(
            f"mean_{name}_ms median_{name}_ms|p50_{name}_ms p90_{name}_ms p99_{name}_ms max_{name}_ms", 1
        )

    rate, cap = file["request_rate"].number(), file["max_concurrency"].number()
    ok, asked = file["completed"].number(), file["num_prompts"].number()
    ramped = file["ramp_up_strategy"].text() is not None
    load = "open" if rate or ramped else "closed" if cap else "offline" if file["request_rate"].text() else None
    shape = file["burstiness"]
    arrivals = "poisson" if shape.value is None else {None: "constant", 1.0: "poisson"}.get(shape.number(), "gamma")
    run = PeerRun(
        load=load,
        rate=None if ramped else rate,
        concurrency=cap if load == "closed" else None,
        arrivals=arrivals if load == "open" else None,
        ok=ok,
        failed=file["failed"].number() or max((asked or 0) - (ok or 0), 0),
        prompt_tokens=file["total_input_tokens"].number(),
        output_tokens=file["total_output_tokens"].number(),
        req_s=file["request_throughput"].number(),
        output_tok_s=file["output_throughput"].number(),
        goodput_req_s=file["request_goodput"].number(),
        latencies={
            "ttft_ms": latency("ttft"),
            "tpot_ms": latency("tpot"),
            "itl_ms": latency("itl"),
            "e2e_ms": latency("e2el") or latency("e2e_latency") or _vllm_e2e(file),
        },
        warnings=_capped(cap) if load == "open" else [],
    )
    told: dict[str, Scalar | None] = {"model": file["model_id"].text(), "source.date": file["date"].text()}
    return PeerResult(tool="vllm bench serve", runs=[run], told=told)


def _vllm_e2e(file: _Node) -> Latency | None:
    """Whole-request times are summarised only when asked for, but --save-detailed lists them."""
    pairs = zip(file["latencies"].items(), file["errors"].items(), strict=False)
    times_ms = [time_ms for seconds, error in pairs if not error.value and (time_ms := seconds.number(1e3))]
    if not times_ms:
        return None
    p50, p90, p99, most = np.percentile(times_ms, [50, 90, 99, 100]).tolist()
    return Latency(float(np.mean(times_ms)), p50, p90, p99, most)


def _aiperf(file: _Node) -> PeerResult:
    def latency(name: str) -> Latency | None:
        unit = file[name]["unit"].text() or "ms"
        if unit not in _TO_MS:
            raise InputError(f"{file.source}: {name} is in {unit[:20]!r}, which is not a unit of time. Correct it.")
        return file[name].latency("avg p50 p90 p99 max", _TO_MS[unit])

    config = file["input_config"]
    phases = [phase for phase in config["phases"].items() if phase["kind"].text() != "warmup"]
    phase = phases[-1] if phases else config["loadgen"]
    rate, cap = phase["rate|request_rate"].number(), phase["concurrency"].number()
    ok = file["request_count.avg"].number() or 0
    run = PeerRun(
        load="open" if rate else "closed" if cap else None,
        rate=rate,
        concurrency=None if rate else cap,
        arrivals=phase["type|request_rate_mode"].text() if rate else None,
        ok=ok,
        failed=sum(error["count"].number() or 0 for error in file["error_summary"].items()),
        prompt_tokens=file["total_isl.avg"].number() or file["input_sequence_length.avg"].number(ok),
        output_tokens=file["total_osl.avg"].number() or file["output_sequence_length.avg"].number(ok),
        req_s=file["request_throughput.avg"].number(),
        output_tok_s=file["output_token_throughput.avg"].number(),
        goodput_req_s=file["goodput.avg"].number(),
        latencies={
            "ttft_ms": latency("time_to_first_token"),
            "tpot_ms": latency("inter_token_latency"),  # a request's mean, despite its name
            "itl_ms": latency("inter_chunk_latency"),
            "e2e_ms": latency("request_latency"),
            "send_lag_ms": latency("credit_to_start_latency"),
        },
        warnings=_capped(cap) if rate else [],
    )
    if file["was_cancelled"].value is True:
        run.warnings.append(Notice("cancelled", "The run was cancelled before its end. Run it again.", True))
    told: dict[str, Scalar | None] = {
        "model": config["models.items"].first()["name"].text() or config["endpoint.model_names"].first().text(),
        "seed": file["run_info.random_seed"].whole(),
        "source.version": file["aiperf_version"].text(),
        "source.date": file["start_time"].text(),
    }
    return PeerResult(tool="AIPerf", runs=[run], told=told)


def _guidellm(file: _Node) -> PeerResult:
    benchmarks = file["benchmarks"]
    told: dict[str, Scalar | None] = {
        "model": benchmarks.first()["config.backend.model|worker.backend_model"].text(),
        "seed": file["config.spec.seed.value|args.random_seed"].whole(),
        "source.version": file["metadata.guidellm_version"].text(),
    }
    return PeerResult(tool="GuideLLM", runs=[_guidellm_run(item) for item in benchmarks.items()], told=told)


def _guidellm_run(benchmark: _Node) -> PeerRun:
    metrics, strategy = benchmark["metrics"], benchmark["config.strategy|args.strategy"]

    def latency(name: str, least: float = 0.0) -> Latency | None:
        keys = "mean percentiles.p50|median percentiles.p90 percentiles.p99 max"
        return metrics[name]["successful"].latency(keys, 1.0 if name.endswith("_ms") else 1e3, least)

    kind, rate = strategy["type_"].text(), strategy["rate"].number()
    concurrency = 1.0 if kind == "synchronous" else strategy["streams"].number()
    totals = benchmark["metrics.request_totals|request_totals"]
    ok = totals["successful"].number()
    return PeerRun(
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
        latencies={
            "ttft_ms": latency("time_to_first_token_ms"),
            "tpot_ms": latency("inter_token_latency_ms"),  # its time_per_output_token_ms includes the first token
            "e2e_ms": latency("request_latency"),
            "send_lag_ms": latency("request_dispatch_delay", -_MOST),
        },
    )


def _inference_perf(file: _Node) -> PeerResult:
    keys, done, load = "mean median p90 p99 max", file["successes"], file["load_summary"]
    ok, rate, concurrency = done["count"].number(), load["requested_rate"].number(), load["concurrency"].number()
    run = PeerRun(
        load="closed" if concurrency else "open" if rate else None,
        rate=None if concurrency else rate,
        concurrency=concurrency,
        ok=ok,
        failed=file["failures.count"].number(),
        prompt_tokens=done["prompt_tokens.mean|prompt_len.mean"].number(ok or 0),
        output_tokens=done["output_tokens.mean|output_len.mean"].number(ok or 0),
        req_s=done["throughput.requests_per_sec"].number(),
        output_tok_s=done["throughput.output_tokens_per_sec"].number(),
        latencies={
            "ttft_ms": done["latency.time_to_first_token"].latency(keys, 1e3),
            "tpot_ms": done["latency.time_per_output_token"].latency(keys, 1e3),
            "itl_ms": done["latency.inter_token_latency"].latency(keys, 1e3),
            "e2e_ms": done["latency.request_latency"].latency(keys, 1e3),
            "send_lag_ms": load["schedule_delay"].latency(keys, 1e3, -_MOST),
        },
    )
    return PeerResult(tool="inference-perf", runs=[run], told={})


def _mlperf(summary: mlperf.Summary, source: str) -> PeerResult:
    file = _Node({name.replace(".", "_").replace(" ", "_"): text for name, text in summary.fields.items()}, source)

    def latency(name: str) -> Latency | None:
        kinds = ("mean", "50_00_percentile", "90_00_percentile", "99_00_percentile", "max")
        return file.latency(" ".join(f"{kind}_{name}_(ns)" for kind in kinds), 1e-6)

    server = summary.scenario == "server"
    # A Server summary has no count of requests. The run lasted at least this long at the scheduled rate.
    least_s = file["min_duration_(ms)"].number(1e-3) or 0
    ok = (file["scheduled_samples_per_second"].number(least_s) if server else file["samples_per_query"].number()) or 1
    run = PeerRun(
        load="open" if server else "offline",
        rate=file["target_qps"].number() if server else None,
        arrivals="poisson" if server else None,
        ok=ok,
        output_tokens=ok * summary.output_tok_s / summary.req_s,
        req_s=summary.req_s,
        output_tok_s=summary.output_tok_s,
        latencies={
            "ttft_ms": latency("first_token_latency"),
            "tpot_ms": latency("time_to_output_token"),
            "e2e_ms": latency("latency"),
        },
    )
    if server:
        message = "The summary counts no requests or tokens. The totals are its rates times its minimum duration."
        run.warnings.append(Notice("estimated_counts", message))
    if not summary.valid:
        run.warnings.append(Notice("mlperf_invalid", "LoadGen judged the run INVALID. Its summary says why.", True))
    return PeerResult(tool="MLPerf LoadGen", runs=[run], told={"scenario": summary.scenario, "source.sut": summary.sut})
