"""vLLM, as of 0.35."""

from typing import Any

from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.calibration.specs.engines.engine import (
    GIB,
    CommandLine,
    Engine,
    MemoryRule,
    Metrics,
    Pages,
    Scheduling,
    at,
    cache_tokens,
    count,
    release,
)


def _scheduling(gpu: Gpu) -> Scheduling:
    """The API server's defaults: `EngineArgs.get_batch_defaults`."""
    if gpu.memory_bytes >= 160 * GIB:
        max_batch, max_step_tokens = 1024, 16384
    elif gpu.memory_bytes >= 70 * GIB and not gpu.id.startswith("a100"):
        max_batch, max_step_tokens = 1024, 8192
    else:
        max_batch, max_step_tokens = 256, 2048
    return Scheduling(max_batch=max_batch, max_step_tokens=max_step_tokens, admission="prompt")


def _version(deployment: Deployment) -> tuple[int, ...]:
    """An unknown version is taken for 0.21."""
    return release(deployment) or (0, 21)


def _graphed_tokens(deployment: Deployment) -> int:
    """`get_cudagraph_capture_defaults` in `platforms/cuda.py`."""
    blackwell = (deployment.gpu.compute_capability or "").startswith("10.")
    return 8192 if blackwell and _version(deployment) >= (0, 35) else 512


def _memory(deployment: Deployment) -> MemoryRule:
    """`gpu_memory_utilization`, and what counts against it. 0.35 can also fall back on the rule of 0.21."""
    version = _version(deployment)
    return MemoryRule(
        share=1.0 if version >= (0, 35) else 0.92 if version >= (0, 21) else 0.9,
        of="total",
        sampler_bytes=12 if version >= (0, 17) else 36,  # three fp32 copies; earlier, a sort and its indices too
        counts_graphs=version >= (0, 21),
        keeps_margin=version >= (0, 35),
        grouped_blocks=True,
        expert_block=32 if version >= (0, 35) else 0,
    )


def _draft_method(name: str) -> str | None:
    """Each family's MTP had a name of its own, such as deepseek_mtp."""
    return "mtp" if name.endswith("mtp") else name if name in ("eagle", "eagle3", "ngram") else None


def _read_settings(pages: Pages) -> dict[str, Any]:
    cache = pages.labels("vllm:cache_config_info")
    config = pages.document("/server_info?config_format=json").get("vllm_config")  # in dev mode only
    engines = len(pages.values("vllm:num_requests_running"))
    return {
        "version": pages.document("/version").get("version"),
        "kv_tokens": count(cache.get("kv_cache_size_tokens"))
        or (cache_tokens(cache.get("num_gpu_blocks"), cache.get("block_size")) or 0) // (engines or 1),  # their sum
        "kv_tokens_at_context": bool(count(cache.get("kv_cache_size_tokens"))),
        "kv_dtype": cache.get("cache_dtype"),
        "prefix_caching": cache.get("enable_prefix_caching"),
        "speculative": "vllm:spec_decode_" in pages.metrics if engines else None,
        "draft_method": _draft_method(str(at(config, "speculative_config", "method"))),
        "draft_tokens": at(config, "speculative_config", "num_speculative_tokens")
        or len(pages.values("vllm:spec_decode_num_accepted_tokens_per_pos_total")) // (engines or 1),
        "replicas": engines if engines > 1 else None,
        "max_batch": at(config, "scheduler_config", "max_num_seqs"),
        "max_step_tokens": at(config, "scheduler_config", "max_num_batched_tokens"),
        "chunked_prefill": at(config, "scheduler_config", "enable_chunked_prefill"),
        "tp": at(config, "parallel_config", "tensor_parallel_size"),
        "pp": at(config, "parallel_config", "pipeline_parallel_size"),
        "expert_parallel": at(config, "parallel_config", "enable_expert_parallel"),
        "dtype": at(config, "model_config", "quantization") or at(config, "model_config", "dtype"),
        "gpu_memory_utilization": cache.get("gpu_memory_utilization"),
        "kv_limit_bytes": cache.get("kv_cache_memory_bytes"),
        "kv_limit_blocks": cache.get("num_gpu_blocks_override"),
        "eager": at(config, "model_config", "enforce_eager"),
    }


def _layout(settings: dict[str, Any]) -> dict[str, Any]:
    """Expert parallelism spans all of TP x DP."""
    if not settings.pop("expert_parallel", None):
        return settings
    return settings | {"ep": (count(settings.get("tp")) or 1) * (count(settings.get("replicas")) or 1)}


VLLM = Engine(
    id="vllm",
    title="vLLM",
    owned_by="vllm",
    scheduling=_scheduling,
    graphed_tokens=_graphed_tokens,
    caches_prefixes=lambda deployment: _version(deployment) >= (0, 8),  # since V1 became the default engine
    memory=_memory,
    command=CommandLine(
        programs=("vllm serve", "vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main serve"),
        images=("/vllm-openai",),
        abbreviations=True,
        port=8000,
        flags={
            "model": ("--model",),
            "dtype": ("--dtype",),
            "quantization": ("--quantization", "-q"),
            "kv_dtype": ("--kv-cache-dtype",),
            "tp": ("--tensor-parallel-size", "-tp"),
            "pp": ("--pipeline-parallel-size", "-pp"),
            "replicas": ("--data-parallel-size", "-dp"),
            "max_batch": ("--max-num-seqs",),
            "max_step_tokens": ("--max-num-batched-tokens",),
            "gpu_memory_utilization": ("--gpu-memory-utilization",),
            "kv_limit_bytes": ("--kv-cache-memory-bytes",),
            "kv_limit_blocks": ("--num-gpu-blocks-override",),
            "config": ("--config",),
        },
        switches={
            "--enable-chunked-prefill": {"chunked_prefill": "yes"},
            "--no-enable-chunked-prefill": {"chunked_prefill": "no"},
            "--enable-expert-parallel": {"expert_parallel": "yes"},
            "-ep": {"expert_parallel": "yes"},
            "--enforce-eager": {"eager": "yes"},
            "--no-enforce-eager": {"eager": "no"},
            "--no-async-scheduling": {"no_overlap": "yes"},
        },
    ),
    metrics=Metrics(
        prefix="vllm:",
        values={
            "running": ("vllm:num_requests_running",),
            "waiting": ("vllm:num_requests_waiting",),
            "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
            "preemptions": ("vllm:num_preemptions_total",),
            "cache_hits": ("vllm:prefix_cache_hits_total",),
            "cache_queries": ("vllm:prefix_cache_queries_total",),
            "draft_tokens": ("vllm:spec_decode_num_draft_tokens_total",),
            "verifications": ("vllm:spec_decode_num_drafts_total",),
            "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens_total",),
        },
        counters={
            "steps": ("vllm:iteration_tokens_total_count",),  # those that sampled a token
            # The next two are observed once for each request in a step, however many tokens that gives it.
            "decodes": ("vllm:inter_token_latency_seconds_count", "vllm:time_per_output_token_seconds_count"),
            "itl_s": ("vllm:inter_token_latency_seconds_sum", "vllm:time_per_output_token_seconds_sum"),
            "itls": ("vllm:inter_token_latency_seconds_bucket", "vllm:time_per_output_token_seconds_bucket"),
            "output_tokens": ("vllm:generation_tokens_total",),
            # A prompt is counted with its first token.
            "prompts": ("vllm:time_to_first_token_seconds_count",),
            "prompt_tokens": ("vllm:prompt_tokens_total",),
            "cached_tokens": ("vllm:prompt_tokens_cached_total", "vllm:prefix_cache_hits_total"),
            "ttft_s": ("vllm:time_to_first_token_seconds_sum",),
            "ttft_count": ("vllm:time_to_first_token_seconds_count",),
            "finished": ("vllm:request_prompt_tokens_count",),
            "finished_prompt_tokens": ("vllm:request_prompt_tokens_sum",),
            "finished_output_tokens": ("vllm:request_generation_tokens_sum",),
            "prompt_lengths": ("vllm:request_prompt_tokens_bucket",),
        },
        histograms={
            "ttft": "vllm:time_to_first_token_seconds",
            "queue": "vllm:request_queue_time_seconds",
            "prefill": "vllm:request_prefill_time_seconds",
        },
    ),
    read_settings=_read_settings,
    layout=_layout,
    dp_shares_experts=True,
    cache_salt=True,
)
