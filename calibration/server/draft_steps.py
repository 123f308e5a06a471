"""Read the samples of a speculating server by the step. It sends each step's tokens as one chunk."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from roofcal.calibration.model.speculation import acceptance_rate
from roofcal.calibration.server.occupancy import served
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.requests import Samples


def tokens_per_chunk(samples: Samples) -> float:
    """The mean tokens in the chunks after a reply's first, which is the acceptance length."""
    rows = served(samples)
    return max(1.0, float((rows["output_tokens"] - 1).sum() / max(1, rows["gaps"].sum())))


def in_steps(samples: Samples) -> Samples:
    """Count each chunk as one token. Half of the tokens that this hides go to the prompt, to keep the mean context."""
    rows = samples.requests.copy()
    steps = np.minimum(rows["output_tokens"], rows["gaps"] + 1)
    rows["prompt_tokens"] += (rows["output_tokens"] - steps) // 2
    rows["output_tokens"], rows["first_chunk_tokens"] = steps, 1
    return replace(samples, requests=rows, gap_tokens=np.ones_like(samples.gap_tokens))


def with_acceptance(fitted: EngineFactors, deployment: Deployment, gains: Sequence[float]) -> EngineFactors:
    """Add the acceptance rate that the probes' tokens per step imply. Its interval spans the probes."""
    if not gains:
        return fitted
    rates = [acceptance_rate(deployment, gained) for gained in gains]
    drawn = np.resize(rates, max(map(len, fitted.draws.values()), default=0)).tolist()
    estimate = Estimate(float(np.median(rates)), min(rates), max(rates))
    return structs.replace(fitted, acceptance_rate=estimate, draws=fitted.draws | {"acceptance_rate": drawn})
