"""Layouts that the model lacks: each is kept as a condition, modelled as tensor parallelism, and warned about."""

from collections.abc import Iterator
from dataclasses import dataclass

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import count
from roofcal.calibration.specs.facts import Facts
from roofcal.loadgen.server.info import PARALLELISM, ServerInfo
from roofcal.results.schema.conditions import Conditions, detected
from roofcal.results.schema.findings import Notice

LIMITS = ("max_batch", "kv_tokens", "max_step_tokens")


@dataclass(frozen=True)
class Layout:
    """`facts` have all the GPUs of a replica in `tp`. `sizes` holds each other kind of parallelism that is in use."""

    facts: Facts
    sizes: dict[str, int]
    conditions: Conditions
    warnings: list[Notice]


def read_layout(facts: Facts, server: ServerInfo | None, command: dict[str, str]) -> Layout:
    """Restates the deployment as the model can take it. What the server says outranks its command line."""
    told = {name: getattr(server, name, None) or count(command.get(name)) or 1 for name in PARALLELISM}
    ranks = _ranks_in_step(facts, server, command)
    told["attention_dp"] *= ranks
    if (spanned := ranks * told["pp"]) > 1:
        tp = facts["tp"] or 1
        limits = {name: ranks * facts[name] for name in LIMITS if name in facts and ranks > 1}
        note = f"one replica spans {spanned} groups of TP {tp}, which are modelled as one"
        replicas = facts["replicas"] // ranks if ranks > 1 else None
        facts |= Facts.detected(note, tp=tp * spanned, replicas=replicas, **limits)
    sizes = {name: size for name, size in told.items() if size > 1}
    conditions = {f"server.{name}": detected(size) for name, size in sizes.items()}
    return Layout(facts, sizes, conditions, list(_warnings(facts, sizes, server, command)))


def _ranks_in_step(facts: Facts, server: ServerInfo | None, command: dict[str, str]) -> int:
    """How many of the engine's data-parallel ranks share the model's experts, and so are no replicas."""
    engine, shape = ENGINES.get(facts["engine"]), facts.shape
    if not (engine and engine.dp_shares_experts and shape and shape.experts):
        return 1
    told = server.replicas // (server.workers or 1) if server and server.replicas else None
    ranks = told or count(command.get("replicas")) or 1
    return ranks if (facts["replicas"] or 1) % ranks == 0 else 1


def _warnings(
    facts: Facts, sizes: dict[str, int], server: ServerInfo | None, command: dict[str, str]
) -> Iterator[Notice]:
    if sizes:
        used = " and ".join(f"{PARALLELISM[name]} of {size}" for name, size in sizes.items())
        message = f"The server uses {used}, which is modelled as TP {facts['tp'] or 1}."
        message += " The factors hold for this layout only."
        yield Notice("expert_parallel", message) if "ep" in sizes else Notice("layout_not_modelled", message)
    if server and server.prefill_workers:
        yield Notice(
            "layout_not_modelled",
            "The server prefills on separate workers, and the model takes each worker to do both. MFU includes the "
            "KV transfer, and capacity and cost leave the prefill workers out.",
        )
    if (server and server.mixed_chunk) or "mixed_chunk" in command:
        yield Notice(
            "layout_not_modelled",
            "The server decodes during prefill steps (--enable-mixed-chunk), and the model follows SGLang's default, "
            "which does not. Expect a lower TPOT under load than predicted.",
        )
