"""The definition of each latency, and of a request that meets an SLO."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.requests import Outcome, Samples

Rows = NDArray[Any]
Mask = NDArray[np.bool_]


def failed(rows: Rows) -> Mask:
    mask: Mask = (rows["error"] != Outcome.OK) & (rows["error"] != Outcome.CUT_SHORT)
    return mask


def measured(rows: Rows, warmup_s: float) -> Mask:
    """Select the requests that succeeded and were scheduled after the warm-up."""
    mask: Mask = (rows["error"] == Outcome.OK) & (rows["scheduled_s"] >= warmup_s)
    return mask


def ended_s(rows: Rows) -> NDArray[np.float64]:
    ends: NDArray[np.float64] = np.fmax(np.fmax(rows["last_s"], rows["ended_s"]), rows["scheduled_s"])
    return ends


def request_latencies_s(rows: Rows) -> dict[str, NDArray[np.float64]]:
    """Compute each request's latencies, NaN where undefined. All but TPOT start at its scheduled time."""
    later_tokens = rows["output_tokens"] - rows["first_chunk_tokens"]
    return {
        "ttft": rows["first_s"] - rows["scheduled_s"],
        "tpot": (rows["last_s"] - rows["first_s"]) / np.where(later_tokens > 0, later_tokens, np.nan),
        "e2e": rows["last_s"] - rows["scheduled_s"],
        "send_lag": rows["sent_s"] - rows["scheduled_s"],
    }


def token_gaps_s(samples: Samples) -> NDArray[np.float32]:
    """Compute ITL: each gap between chunks, divided by the tokens of the chunk that ended it."""
    gaps: NDArray[np.float32] = np.divide(samples.gap_s, np.maximum(samples.gap_tokens, 1), dtype=np.float32)
    return gaps


def within(samples: Samples, slo: Slo) -> Mask:
    """Select the requests that succeeded within every limit. An ITL limit applies to each of their gaps."""
    rows = samples.requests
    good: Mask = rows["error"] == Outcome.OK
    latencies = request_latencies_s(rows)
    for bound in slo:
        if bound.metric == "itl":
            owners = np.repeat(np.arange(len(rows)), rows["gaps"])
            good[owners[token_gaps_s(samples) > bound.limit_s]] = False
        else:
            good &= ~(latencies[bound.metric] > bound.limit_s)
    return good
