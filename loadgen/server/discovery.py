"""Which engine answers, and what it tells of its settings. Only named fields are kept: its pages also list secrets."""

from collections.abc import Mapping
from typing import Any

from roofcal.calibration.specs.gpus import gpu_by_device_name
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.server.metrics import parse_reading, read_metrics

_OWNERS = {"vllm": "vllm", "tensorrt_llm": "trtllm", "sglang": "sglang", "llamacpp": "llamacpp"}
_PREFIXES = {"vllm:": "vllm", "trtllm_": "trtllm", "sglang:": "sglang", "llamacpp:": "llamacpp"}
_TEXTS = ("engine", "version", "root", "gpu", "dtype", "kv_dtype")
_FLAGS = ("chunked_prefill", "prefix_caching", "speculative")
_SIMULATED = ("gpu", "dtype", "kv_dtype", "tp", "replicas", "max_batch", "max_step_tokens", "kv_tokens", "engine")

Facts = dict[str, Any]


def discover(session: Session, server: ServerInfo, listing: Mapping[str, Any]) -> None:
    """Fills in `server`, from its entry in /v1/models and from its engine's own pages."""
    owner = str(listing.get("owned_by"))
    engine = _OWNERS.get(owner)
    # TensorRT-LLM's /metrics is JSON, and reading it consumes it.
    route = "/prometheus/metrics" if engine == "trtllm" else "/metrics"
    metrics = session.text(route) or ""
    engine = engine or next((name for prefix, name in _PREFIXES.items() if f"\n{prefix}" in f"\n{metrics}"), None)
    server.metrics_route = route if parse_reading(metrics) else None
    server.simulated = owner == "roofcal"
    read = {"vllm": _vllm, "trtllm": _trtllm, "sglang": _sglang, "llamacpp": _llamacpp}.get(engine or "", _other)
    common = {
        "engine": engine,
        "root": listing.get("root"),
        "context_tokens": listing.get("max_model_len") or _at(listing, "meta", "n_ctx"),
        "parameters": _at(listing, "meta", "n_params"),
    }
    told = {name: listing.get(name) for name in (*_SIMULATED, "chunked_prefill")} if server.simulated else {}
    for facts in (common, read(session, metrics), told):
        for name, fact in facts.items():
            if (value := _checked(name, fact)) is not None:
                setattr(server, name, session.endpoint.scrub(value) if isinstance(value, str) else value)


def _checked(name: str, fact: Any) -> str | int | bool | None:
    """A fact in its field's type, or None if it makes no sense."""
    text = str(fact).removeprefix("torch.")
    if not isinstance(fact, str | int | float) or text in ("", "None", "auto"):
        return None
    if name in _TEXTS:
        return text
    if name in _FLAGS:
        return {"true": True, "false": False}.get(text.lower())
    whole = text.removesuffix(".0")
    return int(whole) or None if whole.isdecimal() and len(whole) < 16 else None


def _at(document: Any, *path: str) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def _product(*factors: Any) -> int | None:
    product = 1
    for factor in factors:
        number = _checked("count", factor)
        if not isinstance(number, int):
            return None
        product *= number
    return product


def _labels(metrics: str, name: str) -> Mapping[str, str]:
    samples = read_metrics(metrics, [name]).get(name)
    return samples[0].labels if samples else {}


def _gauge(metrics: str, name: str) -> float | None:
    samples = read_metrics(metrics, [name]).get(name)
    return samples[0].value if samples else None


def _other(session: Session, metrics: str) -> Facts:
    return {"version": session.document("/version").get("version")}


def _vllm(session: Session, metrics: str) -> Facts:
    cache = _labels(metrics, "vllm:cache_config_info")
    config = session.document("/server_info?config_format=json").get("vllm_config")  # in dev mode only
    engines = read_metrics(metrics, ["vllm:num_requests_running"]).get("vllm:num_requests_running", [])
    return _other(session, metrics) | {
        "kv_tokens": _product(cache.get("kv_cache_size_tokens"))
        or _product(cache.get("num_gpu_blocks"), cache.get("block_size")),
        "kv_dtype": cache.get("cache_dtype"),
        "prefix_caching": cache.get("enable_prefix_caching"),
        "speculative": "vllm:spec_decode_" in metrics if engines else None,
        "replicas": len(engines) if len(engines) > 1 else None,
        "max_batch": _at(config, "scheduler_config", "max_num_seqs"),
        "max_step_tokens": _at(config, "scheduler_config", "max_num_batched_tokens"),
        "chunked_prefill": _at(config, "scheduler_config", "enable_chunked_prefill"),
        "tp": _at(config, "parallel_config", "tensor_parallel_size"),
        "dtype": _at(config, "model_config", "quantization") or _at(config, "model_config", "dtype"),
    }


def _trtllm(session: Session, metrics: str) -> Facts:
    model, cache = _labels(metrics, "trtllm_model_config_info"), _labels(metrics, "trtllm_kv_cache_config_info")
    quantization, card = model.get("quantization", "none"), gpu_by_device_name(model.get("gpu_type", ""))
    return _other(session, metrics) | {
        "max_batch": _gauge(metrics, "trtllm_max_batch_size_runtime"),
        "max_step_tokens": _gauge(metrics, "trtllm_max_num_tokens_runtime"),
        "kv_tokens": _product(
            _gauge(metrics, "trtllm_kv_cache_max_blocks"), _gauge(metrics, "trtllm_kv_cache_tokens_per_block")
        ),
        "kv_dtype": cache.get("cache_dtype"),
        "prefix_caching": cache.get("enable_block_reuse"),
        "context_tokens": model.get("max_model_len"),
        "gpu": card and card.id,
        "dtype": model.get("dtype") if quantization.lower() == "none" else quantization,
        "tp": _labels(metrics, "trtllm_parallel_config_info").get("tensor_parallel_size"),
        "speculative": _labels(metrics, "trtllm_speculative_config_info").get("spec_enabled"),
    }


def _sglang(session: Session, metrics: str) -> Facts:
    info = session.document("/server_info") or session.document("/get_server_info")
    chunk = info.get("chunked_prefill_size")
    return {
        "version": info.get("version"),
        "root": info.get("model_path"),
        "kv_tokens": info.get("max_total_num_tokens") or _gauge(metrics, "sglang:max_total_num_tokens"),
        "kv_dtype": info.get("kv_cache_dtype"),
        "dtype": info.get("quantization") or info.get("dtype"),
        "tp": info.get("tp_size"),
        "max_batch": info.get("max_running_requests"),
        "max_step_tokens": chunk,
        "chunked_prefill": chunk > 0 if isinstance(chunk, int) else None,
        "prefix_caching": not info["disable_radix_cache"] if "disable_radix_cache" in info else None,
        "speculative": bool(info["speculative_algorithm"]) if "speculative_algorithm" in info else None,
    }


def _llamacpp(session: Session, metrics: str) -> Facts:
    props = session.document("/props")
    settings = props.get("default_generation_settings")
    drafts = _at(settings, "params", "speculative.types")
    return {
        "version": props.get("build_info"),
        "root": props.get("model_path"),
        "max_batch": props.get("total_slots"),
        "context_tokens": _at(settings, "n_ctx"),
        "speculative": None if drafts is None else drafts != "none",
    }
