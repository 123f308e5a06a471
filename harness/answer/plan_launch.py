"""The commands that start a plan's winner, and what its user still has to do."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from roofcal.calibration.decide.launching import DRAFT_MODEL, HEAD_NODE, Launch, engine_flags, serve_command
from roofcal.calibration.model.memory import fits
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.models import preset_hub_id
from roofcal.calibration.specs.pools import decode_pool, prefill_pool
from roofcal.harness.answer.plan_output import PlanOutput

_SPARE_TOKENS = 16  # engines keep a few tokens of the context for themselves
_OTHER_NODES = {
    "vllm": f"run it on each, with its own --node-rank, and --headless on all but the first, which is {HEAD_NODE}",
    "sglang": f"run it on each, with its own --node-rank. The first is {HEAD_NODE}",
    "trtllm": "start one MPI task for each GPU, with trtllm-llmapi-launch before the command",
}


def add_commands(answer: PlanOutput, deployment: Deployment, checkpoint_dtype: str, model: str, longest: int) -> None:
    """`model` is as the user typed it, and `longest` is the longest request of the traffic."""
    launch = Launch(deployment, checkpoint_dtype, _context_tokens(deployment, longest))
    launches = [launch]
    if deployment.prefill_workers:
        launches = [
            replace(launch, deployment=decode_pool(deployment), role="decode"),
            replace(launch, deployment=prefill_pool(deployment), role="prefill"),
        ]
    if missing := dict.fromkeys(what for one in launches for what in engine_flags(one)[1]):
        answer.serve_notes = [f"{engine_of(deployment.engine).title} has no flag for {' or '.join(missing)}."]
        return
    checkpoint, note = _checkpoint(launch, model)
    answer.serve_command, *others = (serve_command(one, checkpoint) for one in launches)
    answer.prefill_serve_command = next(iter(others), None)
    answer.serve_notes = [*filter(None, [note]), *_notes(deployment, launches)]


def _context_tokens(deployment: Deployment, longest: int) -> int:
    """A round limit above the longest request, or else as little as holds it. The model's own may not fit the cache."""
    most = deployment.model.context_tokens or 2**62
    limits = (min(size, most) for size in (2 ** (longest + _SPARE_TOKENS).bit_length(), longest + _SPARE_TOKENS))
    return next((size for size in limits if fits(deployment, size)), min(longest, most))


def _checkpoint(launch: Launch, model: str) -> tuple[str, str | None]:
    """What the engine should load, and a note where that is not what the user named."""
    name, dtype, path = launch.deployment.model.name, launch.deployment.dtype, Path(os.path.expanduser(model.strip()))
    if launch.needs_checkpoint:
        return f"/path/to/{name.rpartition('/')[2]}-{dtype}", f"Fill in the path of a checkpoint in {dtype}."
    if os.path.isfile(path) or os.path.isfile(path / "config.json"):
        return str(path.parent if path.is_file() else path), None
    if "/" not in model and (hub_id := preset_hub_id(model)):
        if model.strip().lower().endswith("-fp8"):
            return f"/path/to/{name}-fp8", "Fill in the path of a checkpoint in fp8."
        return hub_id, "Put in your own checkpoint, such as the instruction-tuned one."
    return model.strip(), None


def _notes(deployment: Deployment, launches: list[Launch]) -> Iterator[str]:
    if deployment.prefill_workers:
        prefill, decode = prefill_pool(deployment).replicas, deployment.decoders
        yield f"Start {prefill:,} prefill and {decode:,} decode workers, behind a router for separate pools."
    elif deployment.replicas > 1:
        yield f"Start {deployment.replicas:,} of these behind a load balancer, each with its own GPUs and address."
    if (nodes := max(one.nodes for one in launches)) > 1:
        yield f"A worker spans {nodes} nodes: {_OTHER_NODES[engine_of(deployment.engine).id]}."
    if (deployment.draft_method or "").startswith("eagle"):
        yield f"Replace {DRAFT_MODEL} with an EAGLE head that was trained for this model."
    yield f"It refuses requests of over {launches[0].context_tokens:,} tokens, which this traffic does not have."
