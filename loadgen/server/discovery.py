"""Find out a server's engine and settings. Only named fields are kept, as its pages also list secrets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import fields

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import at, count
from roofcal.calibration.specs.engines.front_ends import FRONT_ENDS, NIM
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import PARALLELISM, ServerInfo
from roofcal.loadgen.server.metrics import parse_reading, parse_samples, per_scheduler

_TUNING = ("gpu_memory_utilization", "kv_limit_tokens", "kv_limit_bytes", "kv_limit_blocks", "eager", "no_overlap")
_TYPES = {field.name: field.type for field in fields(ServerInfo)}
# What the simulated server adds to its entry in /v1/models.
_SIMULATED = {"gpu", "dtype", "kv_dtype", "engine", "tp", "replicas", "max_batch", "max_step_tokens", "kv_tokens"}
_SIMULATED |= {"chunked_prefill", "prefix_caching", "draft_method", "draft_tokens", "draft_steps", *PARALLELISM}
_SIMULATED |= {"workers", "prefill_workers", "prefill_tp", "prefill_ep", "prefill_attention_dp"}


@dataclass(frozen=True)
class _Pages:
    """A running server's pages, as an engine's `read_settings` asks for them."""

    session: Session
    model: str
    metrics_route: str
    metrics: str

    def document(self, route: str) -> Mapping[str, Any]:
        return self.session.document(route)

    def labels(self, metric: str) -> Mapping[str, str]:
        samples = parse_samples(self.metrics, [metric])
        return samples[0].labels if samples else {}

    def values(self, metric: str) -> list[float]:
        return per_scheduler(parse_samples(self.metrics, [metric]))


def discover(session: Session, server: ServerInfo, listing: Mapping[str, Any]) -> None:
    """Fill in `server`, from its entry in /v1/models and from its engine's own pages."""
    owner = str(listing.get("owned_by"))
    engine = next((one for one in ENGINES.values() if one.owned_by == owner), None)
    route = engine.metrics.route if engine else "/metrics"
    metrics = session.text(route) or ""
    if not metrics and NIM.metrics and parse_reading(page := session.text(NIM.metrics.route) or ""):
        route, metrics = NIM.metrics.route, page
    engine = engine or next((one for one in ENGINES.values() if f"\n{one.metrics.prefix}" in f"\n{metrics}"), None)
    server.simulated = owner == "roofcal"
    pages = _Pages(session, server.served_model, route, metrics)
    if engine:
        settings = engine.layout(engine.read_settings(pages))
    else:
        settings = {"version": pages.document("/version").get("version")}
    server.tuning = {name: text for name in _TUNING if (text := _flag_value(settings.pop(name, None)))}
    front = _front_end(pages)
    common = {
        "engine": engine and engine.id,
        "root": listing.get("root"),
        "context_tokens": listing.get("max_model_len") or listing.get("context_window") or at(listing, "meta", "n_ctx"),
        "parameters": at(listing, "meta", "n_params"),
    }
    from_listing = {name: listing.get(name) for name in _SIMULATED} if server.simulated else {}
    for facts in (common, settings, front, from_listing):
        for name, fact in facts.items():
            if (value := _checked(name, fact)) is not None:
                setattr(server, name, session.endpoint.scrub(value) if isinstance(value, str) else value)
    if server.draft_method:
        server.speculative = True
    if server.workers:
        server.replicas = server.workers * (count(settings.get("replicas")) or 1)
    # A router passes on the page of one worker, whose figures must not be taken for those of several.
    is_alone = (server.workers or 1) + (server.prefill_workers or 0) == 1
    if (front and FRONT_ENDS[front["front_end"]].metrics) or (is_alone and parse_reading(metrics)):
        server.metrics_route = route


def _front_end(pages: _Pages) -> dict[str, Any]:
    for front_end in FRONT_ENDS.values():
        if (settings := front_end.read_settings(pages)) is not None:
            return settings | {"front_end": front_end.id}
    return {}


def _flag_value(fact: Any) -> str | None:
    """Spell a setting as a command line would: yes or no, or a number. None for anything else."""
    if isinstance(fact, bool):
        return "yes" if fact else "no"
    return str(fact) if re.fullmatch(r"\d{1,15}(\.\d{1,20})?", str(fact)) else None


def _checked(name: str, fact: Any) -> str | int | bool | None:
    """Convert a reported value to the type of its ServerInfo field. None if it does not fit."""
    text = str(fact).removeprefix("torch.")
    if not isinstance(fact, str | int | float) or text in ("", "None", "auto"):
        return None
    if _TYPES.get(name) == str | None:
        return text
    if _TYPES.get(name) in (bool, bool | None):
        return {"true": True, "false": False}.get(text.lower())
    return count(fact)
