"""The serving engines, and the scheduling limits that each has by default."""

from msgspec import Struct

from roofcal.calibration.model.memory import kv_capacity_tokens
from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.results.errors import InputError, did_you_mean

ENGINES = ("vllm", "trtllm", "sglang", "llamacpp")
_ALIASES = {"tensorrtllm": "trtllm"}
_GIB = 2**30


class Limits(Struct, frozen=True, kw_only=True):
    """Of one replica. Without `preemption`, a request is admitted only when its whole length fits the cache."""

    max_batch: int
    max_step_tokens: int
    kv_tokens: int
    chunked_prefill: bool
    preemption: bool


def parse_engine(text: str, flag: str = "--engine") -> str:
    key = "".join(filter(str.isalnum, text.lower()))
    engine = _ALIASES.get(key, key)
    if engine not in ENGINES:
        raise InputError(f"{flag} {text[:40]!r} is not a known engine. {did_you_mean(key, ENGINES)}")
    return engine


def _default_sizes(engine: str | None, gpu: Gpu) -> tuple[int, int]:
    """Most sequences and most tokens a step. An unknown engine is taken for vLLM."""
    if engine == "trtllm":
        return 2048, 8192  # trtllm-serve: max_batch_size, max_num_tokens
    if engine == "llamacpp":
        return 4, 2048  # llama-server: --parallel, --batch-size
    # vLLM 0.35's EngineArgs.get_batch_defaults for its API server. SGLang sizes its chunks by the same tiers.
    if gpu.memory_bytes >= 160 * _GIB:
        return 1024, 16384
    if gpu.memory_bytes >= 70 * _GIB and not gpu.id.startswith("a100"):
        return 1024, 8192
    return 256, 2048


def graphed_tokens(engine: str | None) -> int:
    """The largest step with a prefill in it that replays CUDA graphs. Only vLLM captures such steps by default."""
    return 512 if engine in ("vllm", None) else 0  # max_cudagraph_capture_size


def limits(deployment: Deployment) -> Limits:
    """The deployment's own limits, with the engine's defaults where it gives none."""
    max_batch, max_step_tokens = _default_sizes(deployment.engine, deployment.gpu)
    chunked = deployment.chunked_prefill
    return Limits(
        max_batch=deployment.max_batch or max_batch,
        max_step_tokens=deployment.max_step_tokens or max_step_tokens,
        kv_tokens=kv_capacity_tokens(deployment),
        chunked_prefill=deployment.engine != "trtllm" if chunked is None else chunked,
        preemption=deployment.engine not in ("trtllm", "llamacpp"),
    )
