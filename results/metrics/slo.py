"""Service-level objectives, and how many requests it takes to claim one."""

import math
import re
from bisect import bisect_left

from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_seconds
from roofcal.results.schema.runs import Run

METRICS = ("ttft", "tpot", "itl", "e2e")
CONFIDENCE = 0.99  # as in MLPerf's early stopping

_BOUND = re.compile(r"(\w+?)(?:[._](mean|max|median|p\d{1,2}(?:\.\d{1,3})?))?\s*(?:<=|=|<|:)\s*(.+)")


class Bound(Struct, frozen=True):
    """One limit of an SLO. `statistic` is mean, max, or a percentile such as p99."""

    metric: str
    statistic: str
    limit_s: float

    @property
    def percentile(self) -> float | None:
        return float(self.statistic[1:]) if self.statistic[0] == "p" else None

    def __str__(self) -> str:
        return f"{self.metric}.{self.statistic}={self.limit_s * 1e3:.12g}ms"


Slo = tuple[Bound, ...]


def parse_slo(text: str) -> Slo:
    """Parse `ttft.p99=500ms,tpot.p99=30ms`. A bound without a statistic is on p99."""
    bounds = tuple(_parse_bound(part.strip()) for part in text.lower().split(",") if part.strip())
    if not bounds:
        raise InputError("--slo is empty. Give bounds such as ttft.p99=500ms,tpot.p99=30ms.")
    if len({(bound.metric, bound.statistic) for bound in bounds}) < len(bounds):
        raise InputError(f"--slo {text!r} bounds one figure twice. Keep one of the two.")
    return bounds


def _parse_bound(text: str) -> Bound:
    match = _BOUND.fullmatch(text)
    if not match or match[1] not in METRICS:
        raise InputError(
            f"--slo cannot use {text!r}. Write METRIC.STATISTIC=TIME, such as ttft.p99=500ms, with one of "
            f"{', '.join(METRICS)}, and mean, max or a percentile."
        )
    if not match[3].endswith(("s", "m")):
        raise InputError(f"--slo {text!r} has no unit. End the time in ms or s.")
    statistic = "p50" if match[2] == "median" else match[2] or "p99"
    bound = Bound(match[1], statistic, parse_seconds(match[3], "--slo"))
    if bound.percentile == 0:
        raise InputError(f"--slo {text!r} bounds no request. Use a percentile above 0, such as p99.")
    return bound


def slo_text(slo: Slo) -> str:
    return ",".join(map(str, slo))


def meets(run: Run) -> bool:
    """Say whether a run had an SLO and met it."""
    return run.slo is not None and run.slo.met


def allowed_misses(samples: int, percentile: float) -> int:
    return math.floor(samples * (100 - percentile) / 100 + 1e-9)


def samples_needed(percentile: float, misses: int = 0) -> int:
    """Find the fewest samples that prove a percentile despite `misses`, by a one-sided binomial test."""
    miss = 1 - percentile / 100
    counts = range(misses + 1, math.ceil((2 * misses + 20) / miss))
    return counts[bisect_left(counts, True, key=lambda n: _at_most(misses, n, miss) <= 1 - CONFIDENCE)]


def _at_most(misses: int, samples: int, miss: float) -> float:
    """Evaluate the binomial CDF. Terms over ten deviations below `misses` add nothing."""
    if misses >= samples * miss:
        return 1.0  # at least a half, which is all that the test needs to know
    return sum(
        math.exp(
            math.lgamma(samples + 1)
            - math.lgamma(k + 1)
            - math.lgamma(samples - k + 1)
            + k * math.log(miss)
            + (samples - k) * math.log1p(-miss)
        )
        for k in range(max(0, misses - 10 * math.isqrt(misses) - 10), misses + 1)
    )
