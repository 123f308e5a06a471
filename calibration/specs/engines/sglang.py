"""SGLang, as of 1.0."""

from collections.abc import Mapping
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
    count,
    gauge,
    release,
)
from roofcal.calibration.specs.layers import CompressedAttention


def _scheduling(gpu: Gpu) -> Scheduling:
    """The defaults of `arg_groups/memory_hook.py`, and the admission of requests that set `ignore_eos`.

    The batch limit is 2,048, or up to twice that where the KV cache holds over four full contexts.
    """
    chunk = next(
        (tokens for gib, tokens in ((20, 2048), (60, 4096), (160, 8192)) if gpu.memory_bytes < gib * GIB), 16384
    )
    return Scheduling(max_batch=2048, max_step_tokens=chunk, mixed_steps=False, admission="peak")


def _graphed_tokens(deployment: Deployment) -> int:
    """Prefill has had graphs by default since 0.5.10. A nightly build, which has no number, is taken to lack them."""
    if deployment.engine_version and (release(deployment) or (0,)) < (0, 5, 10):
        return 0
    return deployment.max_step_tokens or _scheduling(deployment.gpu).max_step_tokens


def _memory(deployment: Deployment) -> MemoryRule:
    """The default `mem_fraction_static`, from the reserve that `arg_groups/memory_hook.py` works out in MiB."""
    shape, tp, gpu_mib = deployment.model, deployment.tp, deployment.gpu.memory_bytes / 2**20
    chunk = max(2048, deployment.max_step_tokens or _scheduling(deployment.gpu).max_step_tokens)
    tiers = ((20, 8), (60, 128 if tp < 4 else 160), (160, 256 if tp < 4 else 512))
    graphed_batch = deployment.max_batch or next((batch for gib, batch in tiers if gpu_mib < gib * 1024), 512)
    prefill_graphs_mib = 1536 if shape.kv_lora_rank else 8 * 58  # 8 for each size that is captured
    reserve_mib = 512 + 1.5 * chunk + 128 * tp + 2 * graphed_batch + prefill_graphs_mib
    share = 1 - max(reserve_mib, 10 * 1024 * (gpu_mib > 60 * 1024)) / gpu_mib
    compressed = any(isinstance(kind, CompressedAttention) for kind in shape.kinds)  # these size their own pools
    return MemoryRule(
        share=share * (0.95 if shape.vision_params else 1),
        of="static",
        window_pool=0.0 if compressed else 0.8,  # swa_full_tokens_ratio
        state_pool=0.9,  # mamba_full_memory_ratio
    )


def _draft_method(info: Mapping[str, Any]) -> str | None:
    """MTP runs as EAGLE, with a draft from the model's own checkpoint."""
    algorithm = str(info.get("speculative_algorithm"))
    if algorithm == "EAGLE" and info.get("speculative_draft_model_path") in (None, info.get("model_path")):
        return "mtp"
    return {"NEXTN": "mtp", "EAGLE": "eagle", "EAGLE3": "eagle3", "NGRAM": "ngram"}.get(algorithm)


def _read_settings(pages: Pages) -> dict[str, Any]:
    info = pages.document("/server_info") or pages.document("/get_server_info")
    chunk = info.get("chunked_prefill_size")
    states = info.get("internal_states")
    per_rank = at(states[0], "effective_max_running_requests_per_dp") if isinstance(states, list) and states else None
    return {
        "version": info.get("version"),
        "root": info.get("model_path"),
        "kv_tokens": info.get("max_total_num_tokens") or gauge(pages, "sglang:max_total_num_tokens"),
        "kv_dtype": info.get("kv_cache_dtype"),
        "dtype": info.get("quantization") or info.get("dtype"),
        "tp": info.get("tp_size"),
        "replicas": info.get("dp_size"),
        "pp": info.get("pp_size"),
        "ep": info.get("ep_size"),
        "attention_dp": info.get("attn_dp_size"),
        "dp_attention": info.get("enable_dp_attention"),
        "context_tokens": info.get("max_req_input_len"),  # below max_model_len, and far below with a small KV cache
        "max_batch": info.get("max_running_requests"),
        "rank_max_batch": per_rank,
        "mixed_chunk": info.get("enable_mixed_chunk"),
        "gpu_memory_utilization": info.get("mem_fraction_static"),
        "kv_limit_tokens": info.get("max_total_tokens"),
        "eager": info.get("disable_decode_cuda_graph") or info.get("disable_cuda_graph"),
        "no_overlap": info.get("disable_overlap_schedule"),
        "max_step_tokens": chunk,
        "chunked_prefill": chunk > 0 if isinstance(chunk, int) else None,
        "prefix_caching": not info["disable_radix_cache"] if "disable_radix_cache" in info else None,
        "speculative": bool(info["speculative_algorithm"]) if "speculative_algorithm" in info else None,
        "draft_method": _draft_method(info),
        "draft_tokens": (count(info.get("speculative_num_draft_tokens")) or 1) - 1,  # its count includes the root
        "draft_steps": None if info.get("speculative_algorithm") == "NGRAM" else info.get("speculative_num_steps"),
    }


def _layout(settings: dict[str, Any]) -> dict[str, Any]:
    """DP attention splits the TP group. Before 1.0, its size was --dp-size, under --enable-dp-attention."""
    ranks = count(settings.get("attention_dp")) or 1
    if settings.pop("dp_attention", None) and ranks == 1:
        ranks = count(settings.get("replicas")) or 1
        settings |= {"attention_dp": ranks, "replicas": 1}
    if each := count(settings.pop("rank_max_batch", None)):
        settings["max_batch"] = ranks * each
    if each := count(settings.get("kv_tokens")):
        settings["kv_tokens"] = ranks * each
    return settings


SGLANG = Engine(
    id="sglang",
    title="SGLang",
    owned_by="sglang",
    scheduling=_scheduling,
    graphed_tokens=_graphed_tokens,
    memory=_memory,
    command=CommandLine(
        programs=("sglang serve", "sglang.launch_server"),
        abbreviations=True,
        port=30000,
        flags={
            "model": ("--model-path", "--model"),
            "dtype": ("--dtype",),
            "quantization": ("--quantization",),
            "kv_dtype": ("--kv-cache-dtype",),
            "tp": ("--tp-size", "--tensor-parallel-size", "--tp"),
            "pp": ("--pp-size", "--pipeline-parallel-size"),
            "replicas": ("--dp-size", "--data-parallel-size", "--dp"),
            "ep": ("--ep-size", "--expert-parallel-size", "--ep"),
            "attention_dp": ("--attn-dp-size", "--attention-data-parallel-size"),
            "gpu_memory_utilization": ("--mem-fraction-static",),
            "max_batch": ("--max-running-requests",),
            "max_step_tokens": ("--chunked-prefill-size",),
            "kv_limit_tokens": ("--max-total-tokens",),
            "config": ("--config",),
        },
        switches={
            "--enable-dp-attention": {"dp_attention": "yes"},
            "--enable-mixed-chunk": {"mixed_chunk": "yes"},
            "--disable-decode-cuda-graph": {"eager": "yes"},
            "--disable-cuda-graph": {"eager": "yes"},
            "--disable-overlap-schedule": {"no_overlap": "yes"},
        },
    ),
    metrics=Metrics(
        prefix="sglang:",
        needs="--enable-metrics",
        absent_at_zero=("preemptions", "cache_hits"),
        values={
            "running": ("sglang:num_running_reqs",),
            "waiting": ("sglang:num_queue_reqs",),
            "kv_usage": ("sglang:kv_cache_usage_perc", "sglang:token_usage"),
            "preemptions": ("sglang:num_retracted_requests_total",),
            "cache_hits": ("sglang:cached_tokens_total",),
            "cache_queries": ("sglang:prompt_tokens_total",),
            "verifications": ("sglang:spec_verify_calls_total",),  # these two grow as a request ends
            "generated_tokens": ("sglang:generation_tokens_total",),
        },
        counters={
            # The scheduler counts these at each step. Older releases have only the second names, counted at the end.
            "steps": ("sglang:cuda_graph_passes_total{mode=decode}",),
            "decodes": ("sglang:realtime_spec_verify_calls_total",),
            "decode_tokens": ("sglang:realtime_tokens_total{mode=decode}",),
            "computed_tokens": ("sglang:realtime_tokens_total{mode=prefill_compute}",),
            "cached_tokens": ("sglang:realtime_tokens_total{mode=prefill_cache}", "sglang:cached_tokens_total"),
            "prompts": ("sglang:queue_time_seconds_count", "sglang:num_requests_total"),
            "prefilled": ("sglang:per_stage_req_latency_seconds_count{stage=prefill_forward}",),
            "prompt_tokens": ("sglang:prompt_tokens_total",),
            "output_tokens": ("sglang:generation_tokens_total",),
            "itl_s": ("sglang:inter_token_latency_seconds_sum",),
            "itl_tokens": ("sglang:inter_token_latency_seconds_count",),
            # A reply that is not streamed has its first output only after many tokens.
            "ttft_s": ("sglang:time_to_first_token_seconds_sum{is_streaming=true}",),
            "ttft_count": ("sglang:time_to_first_token_seconds_count{is_streaming=true}",),
            "prompt_lengths": ("sglang:prompt_tokens_histogram_bucket",),
            "context_tokens": ("sglang:decode_sum_seq_lens",),  # a gauge, set every 40 decode steps
            "kv_usage": ("sglang:full_token_usage", "sglang:token_usage"),  # the second is rounded to 1%
        },
        histograms={"ttft": "sglang:time_to_first_token_seconds", "queue": "sglang:queue_time_seconds"},
    ),
    read_settings=_read_settings,
    layout=_layout,
    cache_salt=True,
)
