"""A server's layout in the model's terms, and warnings about what the model lacks."""

from collections.abc import Iterator

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import count
from roofcal.calibration.specs.facts import Facts
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.schema.findings import Notice

LIMITS = ("max_batch", "kv_tokens", "max_step_tokens")


def ranks_in_step(facts: Facts, server: ServerInfo | None, command: dict[str, str]) -> int:
    """How many of the engine's data-parallel ranks share the model's experts, and so are no replicas."""
    engine, shape = ENGINES.get(facts["engine"]), facts.shape
    if not (engine and engine.dp_shares_experts and shape and shape.experts):
        return 1
    reported = server.replicas // (server.workers or 1) if server and server.replicas else None
    ranks = reported or count(command.get("replicas")) or 1
    return ranks if (facts["replicas"] or 1) % ranks == 0 else 1


def pooled_limits(facts: Facts, ranks: int) -> Facts:
    """Turn the limits of one such rank into those of all."""
    limits = {name: ranks * facts[name] for name in LIMITS if name in facts and ranks > 1}
    return facts | Facts.detected(f"the sum over {ranks} data-parallel ranks", **limits)


def pooled(facts: Facts, ranks: int) -> Facts:
    """Restate such ranks as the DP attention of one replica."""
    if ranks == 1:
        return facts
    tp, replicas = facts["tp"] or 1, facts["replicas"] // ranks
    note = f"{ranks} data-parallel ranks of TP {tp} share the experts"
    return pooled_limits(facts, ranks) | Facts.detected(note, tp=ranks * tp, attention_dp=ranks, replicas=replicas)


def layout_warnings(facts: Facts, server: ServerInfo | None, command: dict[str, str]) -> Iterator[Notice]:
    if (facts["ep"] or 1) > 1:
        yield Notice(
            "expert_parallel",
            f"The server uses expert parallelism of {facts['ep']}, and the model takes its GPUs to be evenly loaded. "
            "Real prompts may load them otherwise than the probes' random tokens did.",
        )
    if facts["prefill_workers"] and not facts["prefill_tp"]:
        yield Notice(
            "layout_not_modelled",
            "The server prefills on separate workers, which are taken to have as many GPUs as those that decode. "
            "If they do not, MFU and cost are wrong: give --prefill-workers, --decode-workers and --prefill-tp.",
        )
    if (server and server.mixed_chunk) or "mixed_chunk" in command:
        yield Notice(
            "layout_not_modelled",
            "The server decodes during prefill steps (--enable-mixed-chunk), and the model follows SGLang's default, "
            "which does not. Expect a lower TPOT under load than predicted.",
        )
