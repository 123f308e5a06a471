"""The table of front ends: routers and serving stacks that stand before an engine, or before several."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from roofcal.calibration.specs.engines.engine import CommandLine, Metrics, Pages, at, cache_tokens, gauge


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    id: str
    title: str
    command: CommandLine
    metrics: Metrics | None = None  # of all its workers together
    read_settings: Callable[[Pages], dict[str, Any] | None]  # as an engine's, or None if this is not that front end


def _entries(document: Any, key: str) -> list[dict[str, Any]]:
    found = at(document, key)
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def _read_dynamo(pages: Pages) -> dict[str, Any] | None:
    if "dynamo_frontend_" not in pages.metrics:
        return None
    instances = _entries(pages.document("/health"), "instances")
    pools = Counter(str(one.get("component")) for one in instances if one.get("endpoint") == "generate")
    prefill = sum(count for name, count in pools.items() if "prefill" in name)
    if len(_entries(pages.document("/v1/models"), "data")) > 1:  # nothing says which worker serves which model
        return {}
    return {
        "workers": pools.total() - prefill,
        "prefill_workers": prefill,
        "max_batch": gauge(pages, "dynamo_frontend_model_max_num_seqs"),
        "max_step_tokens": gauge(pages, "dynamo_frontend_model_max_num_batched_tokens"),
        "kv_tokens": cache_tokens(
            gauge(pages, "dynamo_frontend_model_total_kv_blocks"),
            gauge(pages, "dynamo_frontend_model_kv_cache_block_size"),
        ),
    }


def _read_router(pages: Pages) -> dict[str, Any] | None:
    """vllm-router and SGLang's router. They pass every other page on to one worker."""
    workers = [one for one in _entries(pages.document("/workers"), "workers") if "url" in one]
    if not workers:
        return None
    if len({str(one.get("model_id")) for one in workers}) > 1:
        workers = [one for one in workers if one.get("model_id") == pages.model]
    # A router that knows of data-parallel ranks lists each as URL@RANK.
    kinds = {str(one["url"]).partition("@")[0]: str(one.get("worker_type")) for one in workers if one.get("is_healthy")}
    prefill = sum("prefill" in kind.lower() for kind in kinds.values())
    return {"workers": len(kinds) - prefill, "prefill_workers": prefill}


def _read_nim(pages: Pages) -> dict[str, Any] | None:
    if pages.metrics_route != "/v1/metrics":
        return None
    return {"max_batch": gauge(pages, "num_request_max")}


DYNAMO = FrontEnd(
    id="dynamo",
    title="Dynamo",
    command=CommandLine(programs=("dynamo.frontend",), port=8000, flags={"port": ("--http-port",)}),
    metrics=Metrics(
        prefix="dynamo_frontend_",
        # A request counts as queued until its first token, and as in flight all along.
        values={"running": ("dynamo_frontend_inflight_requests",), "waiting": ("dynamo_frontend_queued_requests",)},
        histograms={"ttft": "dynamo_frontend_time_to_first_token_seconds"},
        running_includes_waiting=True,
    ),
    read_settings=_read_dynamo,
)
ROUTER = FrontEnd(
    id="router",
    title="a router",
    command=CommandLine(programs=("vllm-router", "sglang_router.launch_router"), port=30000),
    read_settings=_read_router,
)
# From NVIDIA's documentation, and not run. NIM 1 drops the engine's prefix from the names of its metrics.
NIM = FrontEnd(
    id="nim",
    title="NIM",
    command=CommandLine(images=("nvcr.io/nim/",), port=8000),
    metrics=Metrics(
        route="/v1/metrics",
        prefix="num_requests_",
        values={
            "running": ("num_requests_running",),
            "waiting": ("num_requests_waiting",),
            "kv_usage": ("gpu_cache_usage_perc",),
        },
        histograms={"ttft": "time_to_first_token_seconds"},
    ),
    read_settings=_read_nim,
)
FRONT_ENDS = {front_end.id: front_end for front_end in (DYNAMO, ROUTER, NIM)}
