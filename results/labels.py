"""Names of loads, metrics and conditions as people read them, the same in the terminal and in the report."""

from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run

_METRICS = {
    "output_tok_s": ("Throughput", "tok/s"),
    "req_s": ("Requests", "req/s"),
    "tok_s": ("Speed", "tok/s"),
    "step_ms": ("Time", "ms"),
    "prefill_ms": ("Time", "ms"),
    "time_ms": ("Time", "ms"),
    "ttft_ms": ("Mean TTFT", "ms"),
    "tpot_ms": ("Mean TPOT", "ms"),
    "e2e_ms": ("Mean request time", "ms"),
    "ttft_p99_ms": ("p99 TTFT", "ms"),
    "tpot_p99_ms": ("p99 TPOT", "ms"),
    "bandwidth_efficiency": ("Bandwidth efficiency", ""),
    "mfu": ("MFU", ""),
}


def metric_label(metric: str) -> str:
    if metric in _METRICS:
        return _METRICS[metric][0]
    return metric.removesuffix("_ms").removesuffix("_s").replace("_", " ").capitalize()


def metric_unit(metric: str) -> str:
    if metric in _METRICS:
        return _METRICS[metric][1]
    return "ms" if metric.endswith("_ms") else "s" if metric.endswith("_s") else ""


def load_label(run: Run) -> str:
    if run.setup and run.setup.lockstep:
        return f"queries of {run.concurrency}"
    if run.concurrency is not None:
        return f"{run.concurrency} client{'s' * (run.concurrency != 1)}"
    return "all at once" if run.rate is None else f"{run.rate:,.5g} req/s"


def run_labels(record: Record) -> list[str]:
    """A calibration's runs go by the names of their cases."""
    cases = record.server.cases if record.server else []
    return [cases[place] if place < len(cases) else load_label(run) for place, run in enumerate(record.runs)]


def condition_text(value: Scalar | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def told(record: Record, key: str) -> Scalar | None:
    """A condition's value, or None where it is unknown."""
    return record.conditions[key].value if key in record.conditions else None


def subject(record: Record) -> str:
    """`llama-3.1-70b fp8 on 2 x h100-sxm with vllm 0.11`, as far as it is known."""
    gpu, tp, replicas = (told(record, key) for key in ("gpu", "tp", "replicas"))
    if record.device and record.device.kind == "cpu" and gpu == "cpu":
        gpu = record.device.name
    cards = (tp if isinstance(tp, int) else 1) * (replicas if isinstance(replicas, int) else 1)
    if len(record.fits) > 1 and not told(record, "model"):
        return f"{len(record.fits):,} series of measurements"
    words: list[Scalar | None] = [told(record, "model") or "Unknown model"]
    words += [told(record, "dtype"), gpu and (f"on {cards} x {gpu}" if cards > 1 else f"on {gpu}")]
    if record.simulated:
        words.append("(simulated)")
    elif engine := told(record, "engine"):
        words += [f"with {engine}", told(record, "engine_version")]
    return " ".join(str(word) for word in words if word)
