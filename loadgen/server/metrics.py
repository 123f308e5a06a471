"""A server's Prometheus metrics, under names common to all engines."""

import math
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.schema.runs import ServerSample

_TIMEOUT_S = 2.0

# The first name that a server has is the one used.
_NAMES = {
    "running": (
        "vllm:num_requests_running",
        "trtllm_num_requests_running",
        "sglang:num_running_reqs",
        "llamacpp:requests_processing",
    ),
    "waiting": (
        "vllm:num_requests_waiting",
        "trtllm_num_requests_waiting",
        "sglang:num_queue_reqs",
        "llamacpp:requests_deferred",
    ),
    "kv_usage": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "trtllm_kv_cache_utilization",
        "sglang:kv_cache_usage_perc",
        "sglang:token_usage",
    ),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "cache_hits": ("vllm:prefix_cache_hits_total", "trtllm_prompt_cached_tokens_total", "sglang:cached_tokens_total"),
    "cache_queries": ("vllm:prefix_cache_queries_total", "trtllm_prompt_tokens_total", "sglang:prompt_tokens_total"),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens_total", "trtllm_spec_decode_num_draft_tokens_total"),
}
_HISTOGRAMS = {
    "ttft": (
        "vllm:time_to_first_token_seconds",
        "trtllm_time_to_first_token_seconds",
        "sglang:time_to_first_token_seconds",
    ),
    "queue": ("vllm:request_queue_time_seconds", "trtllm_request_queue_time_seconds", "sglang:queue_time_seconds"),
    "prefill": ("vllm:request_prefill_time_seconds", "trtllm_request_prefill_time_seconds"),
}
for _field, _names in _HISTOGRAMS.items():
    _NAMES[f"{_field}_sum_s"] = tuple(f"{name}_sum" for name in _names)
    _NAMES[f"{_field}_count"] = tuple(f"{name}_count" for name in _names)


def read_metrics(text: str, names: Iterable[str]) -> dict[str, list[Sample]]:
    """Only the lines of these names are parsed: a whole page would take milliseconds from a running client."""
    found: dict[str, list[Sample]] = {}
    wanted = set(names)
    for line in text.splitlines():
        if (name := line.partition("{")[0].partition(" ")[0]) not in wanted:
            continue
        try:
            samples = [sample for family in text_string_to_metric_families(line) for sample in family.samples]
        except (ValueError, IndexError):
            continue
        for sample in samples:
            # SGLang can repeat a replica's figure for each of its ranks.
            if math.isfinite(sample.value) and sample.labels.get("tp_rank", "0") == "0":
                found.setdefault(name, []).append(sample)
    return found


def parse_reading(text: str) -> ServerSample | None:
    """Replicas are summed, but KV use is that of the fullest."""
    found = read_metrics(text, (name for names in _NAMES.values() for name in names))
    values = {}
    for field, names in _NAMES.items():
        if samples := next((found[name] for name in names if name in found), None):
            numbers = [float(sample.value) for sample in samples]
            values[field] = max(numbers) if field == "kv_usage" else sum(numbers)
    return ServerSample(**values) if values else None


def scrape_with(session: Session, server: ServerInfo) -> ServerSample | None:
    text = session.text(server.metrics_route, _TIMEOUT_S) if server.metrics_route else None
    return parse_reading(text) if text else None


def scrape(endpoint: Endpoint, server: ServerInfo) -> ServerSample | None:
    """None where the server offers no metrics, or did not answer."""
    return scrape_with(Session(endpoint), server)
