"""Carry a tuned benchmark result to other conditions, one change at a time.

Each discount is a ratio of two predictions, so the model's error largely cancels and the result sets the level.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct, structs

from roofcal.calibration.decide.layouts import TP_SIZES
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.model.memory import splits
from roofcal.calibration.model.objectives import highest_rate
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.metrics.slo import Slo

_UNCAPPED_BATCH = 100_000


@dataclass(frozen=True)
class Benchmark:
    """The deployment's TP size and replicas only count its GPUs: whoever tunes a benchmark picks the best split."""

    deployment: Deployment
    prompt_tokens: float
    output_tokens: float
    slo: Slo


class Discount(Struct, frozen=True, kw_only=True):
    """`factor` is 0, and `tp` null, where no split of the GPUs fits the model and meets the bounds."""

    change: str
    to: str
    factor: float
    output_tok_s: float
    tp: int | None


def best_throughput(benchmark: Benchmark, source: FactorSource) -> tuple[float, int | None]:
    """Find the highest output tok/s within the SLO, and the TP size that gives it."""
    given = benchmark.deployment
    gpus = given.gpus
    best: tuple[float, int | None] = (0.0, None)
    for tp in sorted({*TP_SIZES, given.tp}):
        if tp > gpus or not splits(given.model, tp):
            continue
        deployment = structs.replace(
            given, tp=tp, ep=1, attention_dp=1, pp=1, replicas=gpus // tp, max_batch=_UNCAPPED_BATCH
        )
        factors = source.choose(deployment).factors
        scenario = Scenario(deployment, factors, benchmark.prompt_tokens, benchmark.output_tokens)
        rate = highest_rate(scenario, benchmark.slo) if scenario.max_batch else None
        if rate and rate * benchmark.output_tokens > best[0]:
            best = (rate * benchmark.output_tokens, tp)
    return best


def discounts(
    tok_s: float, published: Benchmark, changes: Iterable[tuple[str, str, Benchmark]], source: FactorSource
) -> list[Discount]:
    """Each change is a name, a description and the benchmark after it. The list ends where nothing is left."""
    before, _ = best_throughput(published, source)
    steps = []
    for change, to, benchmark in changes:
        if not before:
            break
        after, tp = best_throughput(benchmark, source)
        tok_s *= after / before
        steps.append(Discount(change=change, to=to, factor=after / before, output_tok_s=tok_s, tp=tp))
        before = after
    return steps
