"""SGLang, as of 1.0."""

from typing import Any

from roofcal.calibration.specs.deployment import Gpu
from roofcal.calibration.specs.engines.engine import (
    GIB,
    CommandLine,
    Engine,
    MemoryRule,
    Metrics,
    Pages,
    Scheduling,
    gauge,
)


def _scheduling(gpu: Gpu) -> Scheduling:
    """The defaults of `arg_groups/memory_hook.py`, and the admission of requests that set `ignore_eos`.

    The batch limit is 2,048, or up to twice that where the KV cache holds over four full contexts.
    """
    chunk = next(
        (tokens for gib, tokens in ((20, 2048), (60, 4096), (160, 8192)) if gpu.memory_bytes < gib * GIB), 16384
    )
    return Scheduling(max_batch=2048, max_step_tokens=chunk, mixed_steps=False, admission="peak", graphed_tokens=chunk)


def _read_settings(pages: Pages) -> dict[str, Any]:
    info = pages.document("/server_info") or pages.document("/get_server_info")
    chunk = info.get("chunked_prefill_size")
    return {
        "version": info.get("version"),
        "root": info.get("model_path"),
        "kv_tokens": info.get("max_total_num_tokens") or gauge(pages, "sglang:max_total_num_tokens"),
        "kv_dtype": info.get("kv_cache_dtype"),
        "dtype": info.get("quantization") or info.get("dtype"),
        "tp": info.get("tp_size"),
        "max_batch": info.get("max_running_requests"),
        "max_step_tokens": chunk,
        "chunked_prefill": chunk > 0 if isinstance(chunk, int) else None,
        "prefix_caching": not info["disable_radix_cache"] if "disable_radix_cache" in info else None,
        "speculative": bool(info["speculative_algorithm"]) if "speculative_algorithm" in info else None,
    }


SGLANG = Engine(
    id="sglang",
    title="SGLang",
    owned_by="sglang",
    scheduling=_scheduling,
    memory=MemoryRule(share=0.9, of="total"),
    command=CommandLine(
        programs=("sglang", "sglang.launch_server"),
        port=30000,
        flags={
            "model": ("--model-path", "--model"),
            "dtype": ("--dtype",),
            "quantization": ("--quantization",),
            "kv_dtype": ("--kv-cache-dtype",),
            "tp": ("--tp-size", "--tensor-parallel-size", "--tp"),
            "pipeline": ("--pp-size", "--pipeline-parallel-size"),
            "replicas": ("--dp-size", "--data-parallel-size"),
            "max_batch": ("--max-running-requests",),
            "max_step_tokens": ("--chunked-prefill-size",),
            "config": ("--config",),
        },
    ),
    metrics=Metrics(
        prefix="sglang:",
        values={
            "running": ("sglang:num_running_reqs",),
            "waiting": ("sglang:num_queue_reqs",),
            "kv_usage": ("sglang:kv_cache_usage_perc", "sglang:token_usage"),
            "preemptions": ("sglang:num_retracted_requests_total",),
            "cache_hits": ("sglang:cached_tokens_total",),
            "cache_queries": ("sglang:prompt_tokens_total",),
        },
        histograms={"ttft": "sglang:time_to_first_token_seconds", "queue": "sglang:queue_time_seconds"},
    ),
    read_settings=_read_settings,
    cache_salt=True,
)
