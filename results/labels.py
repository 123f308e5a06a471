"""The names of metrics, factors, loads and verdicts, shared by the terminal and the report."""

import re
from collections.abc import Mapping

from roofcal.results.schema.comparison import Check
from roofcal.results.schema.conditions import Scalar, layout_sizes, total_gpus
from roofcal.results.schema.factors import FACTORS, Factor
from roofcal.results.schema.findings import Gap
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import BoundResult, RequestCounts, Run, RunSetup, SloResult
from roofcal.results.text import counted

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "E2E", "query": "query", "send_lag": "send lag"}

_METRICS = {
    "output_tok_s": ("Output throughput", "tok/s"),
    "req_s": ("Request throughput", "req/s"),
    "tok_s": ("Throughput", "tok/s"),
    "step_ms": ("Step time", "ms"),
    "prefill_ms": ("Prefill time", "ms"),
    "time_ms": ("Time", "ms"),
    "goodput_req_s": ("Goodput", "req/s"),
    "max_rate": ("Highest rate within the SLO", "req/s"),
    "usd_per_mtok": ("Cost", "$/M output tokens"),
    **{f"{name}_ms": (f"Mean {label}", "ms") for name, label in LATENCIES.items()},
}
_PERCENTILE = re.compile(rf"({'|'.join(LATENCIES)})_(p[\d.]+)_ms")
# What is shown beside the serving model's factors: those of kernels, and derived ones.
_OTHER_FACTORS = {
    "attention_mfu": Factor("prefill attention MFU"),
    "decode_launch_s": Factor("decode GEMM overhead", "µs"),
    "prefill_launch_s": Factor("prefill GEMM overhead", "µs"),
    "kv_share_of_ceiling": Factor("decode attention rate / read ceiling"),
    "step_overhead_s": Factor("per-step overhead", "ms"),
    "plain_mbu": Factor("plain MBU (bytes / time / peak)"),
    "plain_mfu": Factor("plain MFU (FLOPs / time / peak)"),
}


def factor_of(name: str) -> Factor:
    """Look up the label and unit of an engine's or a kernel's factor."""
    return FACTORS.get(name) or _OTHER_FACTORS.get(name) or Factor(name.replace("_", " "))


def sentence(text: str) -> str:
    """Raise the first letter, and leave acronyms as they are."""
    return text[:1].upper() + text[1:]


def latency_metric(latency: str, statistic: str) -> str:
    return f"{latency}_ms" if statistic == "mean" else f"{latency}_{statistic}_ms"


def metric_label(metric: str) -> str:
    if metric in _METRICS:
        return _METRICS[metric][0]
    if match := _PERCENTILE.fullmatch(metric):
        return f"{match[2]} {LATENCIES[match[1]]}"
    return sentence(factor_of(metric if metric in FACTORS else metric.removesuffix("_ms").removesuffix("_s")).label)


def metric_unit(metric: str) -> str:
    if metric in _METRICS:
        return _METRICS[metric][1]
    return "ms" if metric.endswith("_ms") else "s" if metric.endswith("_s") else ""


def metric_title(metric: str) -> str:
    """Name a metric with its unit: `Mean TTFT, ms`."""
    return ", ".join(filter(None, (metric_label(metric), metric_unit(metric))))


def rate_unit(setup: RunSetup | None) -> str:
    return "sessions/s" if setup and setup.mean_turns else "req/s"


def offered_label(rate: float | None, concurrency: int | None, setup: RunSetup | None) -> str:
    if setup and setup.lockstep:
        return f"queries of {concurrency}"
    if concurrency is not None:
        return f"{concurrency} client{'s' * (concurrency != 1)}"
    if setup and setup.ramp:
        return f"{setup.ramp.from_rate:,.5g} to {setup.ramp.to_rate:,.5g} {rate_unit(setup)}"
    return "all at once" if rate is None else f"{rate:,.5g} {rate_unit(setup)}"


def counts_label(counts: RequestCounts) -> str:
    if not counts.failures_known:
        return f"{counts.ok:,} requests ok, failures unknown"
    return f"{counts.ok:,} of {counts.scheduled:,} requests ok, {counts.failed:,} failed"


def load_label(run: Run) -> str:
    return offered_label(run.rate, run.concurrency, run.setup)


def run_status(run: Run) -> list[str]:
    slo = [f"SLO {'met' if run.slo.met else 'missed'}"] if run.slo else []
    return slo + ["saturated"] * run.saturated + ["invalid"] * (not run.valid)


def bound_label(bound: BoundResult) -> str:
    return f"{bound.statistic} {LATENCIES.get(bound.metric, bound.metric)}"


def slo_label(slo: SloResult) -> str:
    return " and ".join(f"{bound_label(bound)} within {bound.limit_ms:,g} ms" for bound in slo.bounds)


def gap_label(gap: Gap) -> str:
    """Name a gap's metric. A server's throughput is compared with ramp-up and drain, which a run's own leaves out."""
    return "Whole-run throughput" if (gap.stage, gap.metric) == ("engine", "output_tok_s") else metric_label(gap.metric)


def gap_status(gap: Gap) -> str:
    """Say whether a gap above the threshold is beyond noise. A gap within the threshold has no status."""
    return "" if not gap.flagged else "significant" if gap.conclusive else "inconclusive"


def check_text(check: Check) -> str:
    """Describe one figure against its limit in a gate."""
    moved = f"{abs(check.worse_by):.1%} {'worse' if check.worse_by > 0 else 'better'}"
    text = f"{metric_label(check.metric)} is {moved} ({check.case}), with a limit of {check.limit * 100:g}%."
    if check.status != "inconclusive":
        return text
    runs = counted(check.needed_runs or 3, "run")
    if check.needed_requests:
        enough = f"about {check.needed_requests:,} each for baseline and candidate ({runs} like these)"
        return f"{text} {check.requests:,} requests are too few to tell: it would take {enough}."
    enough = f"{'about' if check.needed_runs else 'at least'} {runs} each for baseline and candidate"
    return f"{text} It is too noisy to tell: give {enough}."


def lengths_label(record: Record) -> str:
    """Describe the requests: `256 input / 24 output tokens`, a trace's name, or nothing if that is unknown."""
    if condition_value(record, "workload.trace") or condition_value(record, "workload.prompts_sha256"):
        return str(condition_value(record, "workload.trace") or "your own prompts")
    prompt, output = condition_value(record, "prompt_tokens"), condition_value(record, "output_tokens")
    lengths = "the trace's lengths" if prompt == "trace" else token_lengths(prompt, output) if prompt else ""
    turns = condition_value(record, "workload.turns")
    return f"{lengths}, {turns} turns" if turns else lengths


def token_lengths(prompt: object, output: object) -> str:
    prompt, output = (f"{it:,.0f}" if isinstance(it, int | float) else it or "unknown" for it in (prompt, output))
    return f"{prompt} input / {output} output tokens"


def run_labels(record: Record) -> list[str]:
    """Name each run by its load or, in a calibration, by its validation case."""
    cases = record.server.cases if record.server else []
    return [cases[place] if place < len(cases) else load_label(run) for place, run in enumerate(record.runs)]


def condition_text(value: Scalar | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def condition_value(record: Record, key: str) -> Scalar | None:
    """Return a condition's value, or None if it is unknown."""
    return record.conditions[key].value if key in record.conditions else None


def worker_layout(sizes: Mapping[str, int], pool: str = "") -> str:
    """Say how one worker is split, such as `TP 8, EP 8`. It is empty for one GPU. `pool` prefixes that pool's sizes."""
    forms = {"tp": "TP {}", "ep": "EP {}", "attention_dp": "attention DP {}", "pp": "PP {}"}
    own = {form: sizes.get(pool + name, sizes.get(name, 1)) for name, form in forms.items()}
    return ", ".join(form.format(size) for form, size in own.items() if size > 1)


def hardware_label(gpu: str, sizes: Mapping[str, int]) -> str:
    """Count the GPUs and say how they are split, from the sizes under the names of their flags."""
    parts, replicas = [worker_layout(sizes)], sizes.get("replicas", 1)
    if sizes.get("prefill_workers"):
        pools = [
            (f"{sizes.get(f'{it}_workers', 1):,} {it}", worker_layout(sizes, f"{it}_")) for it in ("prefill", "decode")
        ]
        parts = [" + ".join(f"{workers} at {split}" if split else workers for workers, split in pools)]
    text = ", ".join(filter(None, [*parts, f"{replicas:,} replicas" * (replicas > 1)]))
    return f"{total_gpus(sizes):,} x {gpu}" + (f" ({text})" if text else "")


def subject(record: Record) -> str:
    """Say what was measured, as far as it is known: `llama-3.1-70b fp8 on 2 x h100-sxm (TP 2) with vllm 0.11`."""
    return _deployment(record) + " (simulated)" * record.simulated


def title(record: Record) -> str:
    """Give the subject as a heading in the terminal, where a simulation is marked first."""
    return "SIMULATED: " * record.simulated + _deployment(record)


def _deployment(record: Record) -> str:
    if len(record.fits) > 1 and not condition_value(record, "model"):
        return f"{len(record.fits):,} series of measurements"
    gpu = condition_value(record, "gpu")
    if record.device and record.device.kind == "cpu" and gpu == "cpu":
        gpu = record.device.name
    sizes = layout_sizes(record.conditions)
    words: list[Scalar | None] = [condition_value(record, "model") or "Unknown model", condition_value(record, "dtype")]
    words.append(gpu and f"on {hardware_label(str(gpu), sizes) if total_gpus(sizes) > 1 else gpu}")
    if not record.simulated and (engine := condition_value(record, "engine")):
        words += [f"with {engine}", condition_value(record, "engine_version")]
    return " ".join(str(word) for word in words if word)
