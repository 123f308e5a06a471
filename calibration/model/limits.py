"""The scheduling limits of one replica: the deployment's own, with its engine's defaults for the rest."""

from msgspec import Struct

from roofcal.calibration.model.memory import kv_capacity_tokens, step_limits
from roofcal.calibration.model.speculation import draft_tokens
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.engines.engine import Admission


class Limits(Struct, frozen=True, kw_only=True):
    """Of one replica. `Scheduling` says what each means."""

    max_batch: int
    max_step_tokens: int
    kv_tokens: int
    chunked_prefill: bool
    mixed_steps: bool
    admission: Admission
    prefix_caching: bool = True
    draft_tokens: int = 0  # that each decoding sequence adds to a step


def caches_prefixes(deployment: Deployment) -> bool:
    stated = deployment.prefix_caching
    return engine_of(deployment.engine).caches_prefixes(deployment) if stated is None else stated


def limits(deployment: Deployment) -> Limits:
    default = engine_of(deployment.engine).scheduling(deployment.gpu)
    chunked = deployment.chunked_prefill
    max_batch, max_step_tokens = step_limits(deployment)
    return Limits(
        max_batch=max_batch,
        max_step_tokens=max_step_tokens * deployment.pp,  # each micro-batch in the pipeline has the whole budget
        kv_tokens=kv_capacity_tokens(deployment),
        chunked_prefill=default.chunked_prefill if chunked is None else chunked,
        mixed_steps=default.mixed_steps,
        admission=default.admission,
        prefix_caching=caches_prefixes(deployment),
        draft_tokens=draft_tokens(deployment),
    )


def fits_a_step(deployment: Deployment, prompt_tokens: float) -> bool:
    """Without chunked prefill, a prompt must fit the token budget of one rank's step."""
    caps = limits(deployment)
    return caps.chunked_prefill or prompt_tokens * deployment.attention_dp * deployment.pp <= caps.max_step_tokens
