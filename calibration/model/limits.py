"""The scheduling limits of one replica: the deployment's own, with its engine's defaults for the rest."""

from msgspec import Struct

from roofcal.calibration.model.memory import kv_capacity_tokens
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of


class Limits(Struct, frozen=True, kw_only=True):
    """Of one replica. Without `preemption`, a request is admitted only when its whole length fits the cache."""

    max_batch: int
    max_step_tokens: int
    kv_tokens: int
    chunked_prefill: bool
    preemption: bool


def limits(deployment: Deployment) -> Limits:
    default = engine_of(deployment.engine).scheduling(deployment.gpu)
    chunked = deployment.chunked_prefill
    return Limits(
        max_batch=deployment.max_batch or default.max_batch,
        max_step_tokens=deployment.max_step_tokens or default.max_step_tokens,
        kv_tokens=kv_capacity_tokens(deployment),
        chunked_prefill=default.chunked_prefill if chunked is None else chunked,
        preemption=default.preemption,
    )
