"""What the handshake learns about a server."""

from msgspec import Struct

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import Engine
from roofcal.loadgen.endpoint import Dialect
from roofcal.results.schema.conditions import Conditions, detected, unknown


class ServerInfo(Struct, kw_only=True):
    """A server's engine, settings and behaviour. A field is None where the server does not report it."""

    dialect: Dialect
    engine: str | None = None
    version: str | None = None
    root: str | None = None  # where the served model came from
    simulated: bool = False
    context_tokens: int | None = None
    kv_tokens: int | None = None
    kv_tokens_at_context: bool = False  # the count already allows for sliding windows, at the full context length
    max_batch: int | None = None
    max_step_tokens: int | None = None
    chunked_prefill: bool | None = None
    prefix_caching: bool | None = None
    speculative: bool | None = None
    draft_method: str | None = None
    draft_tokens: int | None = None
    draft_steps: int | None = None
    gpu: str | None = None
    dtype: str | None = None  # in the server's own spelling, as is kv_dtype
    kv_dtype: str | None = None
    tp: int | None = None  # the GPUs of one pipeline stage of one replica
    replicas: int | None = None
    pp: int | None = None
    ep: int | None = None
    attention_dp: int | None = None
    mixed_chunk: bool | None = None
    tuning: dict[str, str] = {}  # settings that only the advice reads, named and spelled as from a command line
    front_end: str | None = None
    workers: int | None = None  # behind the front end; where prefill has its own, those that decode
    prefill_workers: int | None = None
    prefill_tp: int | None = None
    prefill_ep: int | None = None
    prefill_attention_dp: int | None = None
    parameters: int | None = None
    metrics_route: str | None = None
    rejected: list[str] = []  # optional fields that are left out
    reports_usage: bool = False
    counts_each_chunk: bool = False
    honours_length: bool = True  # the probe's reply was as long as asked
    idle_ttft_s: float = 0.0  # of the probe's short prompt: rough, and only for sizing runs
    idle_tpot_s: float = 0.0
    requests_sent: int = 0  # by the handshake: they count against a rate limit

    @property
    def served_model(self) -> str:
        return self.dialect.model

    @property
    def known_engine(self) -> Engine | None:
        return ENGINES.get(self.engine or "")


_LIMITS = ("context_tokens", "kv_tokens", "max_batch", "max_step_tokens")
_FEATURES = ("chunked_prefill", "prefix_caching", "speculative")
PARALLELISM = {"ep": "expert parallelism", "attention_dp": "DP attention", "pp": "pipeline parallelism"}
_ROUTING = ("front_end", "workers", "prefill_workers")
_DRAFT = ("draft_method", "draft_tokens", "draft_steps")


def server_conditions(server: ServerInfo) -> Conditions:
    """List the record's conditions for the engine, its version and `server.*`."""
    dialect = server.dialect
    facts = {
        "engine": server.engine,
        "engine_version": server.version,
        "server.served_model": dialect.model,
        "server.api": dialect.api,
        "server.token_ids": dialect.token_ids,
        "server.ignore_eos": dialect.ignore_eos,
        "server.reports_usage": server.reports_usage,
        "server.counts_each_chunk": server.counts_each_chunk,
        "server.rejected_fields": ", ".join(server.rejected) or "none",
    } | {f"server.{name}": getattr(server, name) for name in ("root", *_LIMITS, *_FEATURES)}
    optional = _ROUTING + (_DRAFT if server.draft_method else ())
    facts |= {f"server.{name}": fact for name in optional if (fact := getattr(server, name))}
    facts |= {f"server.{name}": size for name in PARALLELISM if (size := getattr(server, name) or 1) > 1}
    found = {
        key: unknown("the server does not tell") if fact is None else detected(fact) for key, fact in facts.items()
    }
    return found if server.metrics_route else found | {"server.metrics": unknown(_why_no_metrics(server))}


def _why_no_metrics(server: ServerInfo) -> str:
    if (server.workers or 1) > 1:
        return "the router shows those of one worker only"
    needs = server.known_engine and server.known_engine.metrics.needs
    return f"the server has none unless started with {needs}" if needs else "the server offers none"
