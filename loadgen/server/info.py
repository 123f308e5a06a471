"""What a probe learns of a server."""

from msgspec import Struct

from roofcal.loadgen.server.endpoint import Api
from roofcal.results.schema.conditions import Conditions, detected, unknown


class Dialect(Struct, frozen=True, kw_only=True):
    """How to ask this server: the optional fields that it accepts, and how it counts a prompt."""

    model: str
    api: Api = "completions"
    length_field: str = "max_tokens"
    token_ids: bool = False
    usage: bool = False
    continuous_usage: bool = False
    ignore_eos: bool = False
    min_tokens: bool = False
    cache_salt: bool = False
    added_tokens: float = 0.0  # by a template, or at the start of a sequence
    tokens_a_symbol: float = 1.0


class ServerInfo(Struct, kw_only=True):
    """None is what the server does not tell."""

    dialect: Dialect
    engine: str | None = None
    version: str | None = None
    root: str | None = None  # where the served model came from
    simulated: bool = False
    context_tokens: int | None = None
    kv_tokens: int | None = None
    max_batch: int | None = None
    max_step_tokens: int | None = None
    chunked_prefill: bool | None = None
    prefix_caching: bool | None = None
    speculative: bool | None = None
    gpu: str | None = None
    dtype: str | None = None  # in the server's own spelling, as is kv_dtype
    kv_dtype: str | None = None
    tp: int | None = None
    replicas: int | None = None
    parameters: int | None = None
    metrics_route: str | None = None
    rejected: list[str] = []  # optional fields that are left out
    reports_usage: bool = False
    counts_each_chunk: bool = False
    honours_length: bool = True  # the probe's reply was as long as asked
    idle_ttft_s: float = 0.0  # of the probe's short prompt: rough, and only for sizing runs
    idle_tpot_s: float = 0.0

    @property
    def served_model(self) -> str:
        return self.dialect.model


_TOLD = (
    "root",
    "context_tokens",
    "kv_tokens",
    "max_batch",
    "max_step_tokens",
    "chunked_prefill",
    "prefix_caching",
    "speculative",
)


def server_conditions(server: ServerInfo) -> Conditions:
    """The engine, its version and `server.*`."""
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
    } | {f"server.{name}": getattr(server, name) for name in _TOLD}
    return {key: unknown("the server does not tell") if fact is None else detected(fact) for key, fact in facts.items()}
