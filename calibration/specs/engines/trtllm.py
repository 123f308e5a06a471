"""TensorRT-LLM's `trtllm-serve`. Read in its source, and not run."""

from typing import Any

from roofcal.calibration.specs.engines.engine import (
    CommandLine,
    Engine,
    MemoryRule,
    Metrics,
    Pages,
    Scheduling,
    cache_tokens,
    count,
    gauge,
)
from roofcal.calibration.specs.gpus import gpu_by_device_name


def _read_settings(pages: Pages) -> dict[str, Any]:
    model, cache = pages.labels("trtllm_model_config_info"), pages.labels("trtllm_kv_cache_config_info")
    parallel = pages.labels("trtllm_parallel_config_info")
    quantization, gpu = model.get("quantization", "none"), gpu_by_device_name(model.get("gpu_type", ""))
    return {
        "version": pages.document("/version").get("version"),
        "max_batch": gauge(pages, "trtllm_max_batch_size_runtime") or gauge(pages, "trtllm_max_num_active_requests"),
        "max_step_tokens": gauge(pages, "trtllm_max_num_tokens_runtime"),
        "kv_tokens": cache_tokens(
            gauge(pages, "trtllm_kv_cache_max_blocks"), gauge(pages, "trtllm_kv_cache_tokens_per_block")
        ),
        "kv_dtype": cache.get("cache_dtype"),
        "prefix_caching": cache.get("enable_block_reuse"),
        "context_tokens": model.get("max_model_len"),
        "gpu": gpu and gpu.id,
        "dtype": model.get("dtype") if quantization.lower() == "none" else quantization,
        "tp": parallel.get("tensor_parallel_size"),
        "pp": parallel.get("pipeline_parallel_size"),
        "ep": parallel.get("expert_parallel_size"),
        "speculative": pages.labels("trtllm_speculative_config_info").get("spec_enabled"),
    }


def _layout(settings: dict[str, Any]) -> dict[str, Any]:
    """Under attention DP, each GPU of the TP group runs a batch of its own."""
    if not settings.pop("dp_attention", None):
        return settings
    ranks = count(settings.get("tp")) or 1
    limits = {name: ranks * each for name in ("max_batch", "max_step_tokens") if (each := count(settings.get(name)))}
    return settings | limits | {"attention_dp": ranks}


TRTLLM = Engine(
    id="trtllm",
    title="TensorRT-LLM",
    aliases=("tensorrtllm",),
    owned_by="tensorrt_llm",
    scheduling=lambda gpu: Scheduling(max_batch=2048, max_step_tokens=8192, chunked_prefill=False),
    memory=lambda deployment: MemoryRule(share=0.9, of="free"),  # free_gpu_memory_fraction
    modelopt_checkpoints=True,
    command=CommandLine(
        programs=("trtllm-serve", "trtllm-serve serve"),
        flags_win=False,  # which of the two wins has changed between releases
        port=8000,
        flags={
            "kv_dtype": ("--kv_cache_dtype", "--kv_cache_config.dtype"),
            "tp": ("--tp_size", "--tensor_parallel_size"),
            "ep": ("--ep_size", "--moe_expert_parallel_size"),
            "gpu_memory_utilization": (
                "--kv_cache_free_gpu_memory_fraction",
                "--free_gpu_memory_fraction",
                "--kv_cache_config.free_gpu_memory_fraction",
            ),
            "pp": ("--pp_size", "--pipeline_parallel_size"),
            "max_batch": ("--max_batch_size",),
            "max_step_tokens": ("--max_num_tokens",),
            "config": ("--config", "--extra_llm_api_options"),
        },
        switches={
            "--enable_chunked_prefill": {"chunked_prefill": "yes"},
            "--enable_attention_dp": {"dp_attention": "yes"},
        },
    ),
    metrics=Metrics(
        route="/prometheus/metrics",  # its /metrics is JSON, and reading that consumes it
        prefix="trtllm_",
        needs="return_perf_metrics and enable_iter_perf_stats",
        after_first_request=True,
        values={
            # Nothing counts the queue: trtllm_num_requests_waiting is an inbox that each iteration empties.
            "running": ("trtllm_num_scheduled_requests", "trtllm_num_requests_running"),
            "kv_usage": ("trtllm_kv_cache_utilization",),
            "cache_hits": ("trtllm_prompt_cached_tokens_total",),
            "cache_queries": ("trtllm_prompt_tokens_total",),
            "draft_tokens": ("trtllm_spec_decode_num_draft_tokens_total",),
        },
        counters={  # nothing counts its iterations
            "itl_s": ("trtllm_request_decode_time_seconds_sum",),
            "output_tokens": ("trtllm_generation_tokens_total",),
            "prompts": ("trtllm_time_to_first_token_seconds_count",),
            "prompt_tokens": ("trtllm_prompt_tokens_total",),
            "cached_tokens": ("trtllm_prompt_cached_tokens_total",),
            "ttft_s": ("trtllm_time_to_first_token_seconds_sum",),
            "ttft_count": ("trtllm_time_to_first_token_seconds_count",),
        },
        histograms={
            "ttft": "trtllm_time_to_first_token_seconds",
            "queue": "trtllm_request_queue_time_seconds",
            "prefill": "trtllm_request_prefill_time_seconds",
        },
    ),
    read_settings=_read_settings,
    layout=_layout,
    tells_prompt_limit=False,
)
