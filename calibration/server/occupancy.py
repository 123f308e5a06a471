"""What the engine did during a run, as far as the client's samples show it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roofcal.calibration.model.step import Chunk, StepTimer
from roofcal.results.metrics.latencies import Rows
from roofcal.results.schema.requests import Outcome, Samples

_CATCH_UP_S = 0.01  # in which a client reads what came while it stalled
_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Occupancy:
    """The engine's peak batch and KV tokens, and the share of all queueing that happened near that peak."""

    batch: int
    tokens: int
    waiting_when_full: float


def served(samples: Samples) -> Rows:
    rows: Rows = samples.requests[samples.requests["error"] == Outcome.OK]
    return rows


def _open_sum(starts_s: _Floats, ends_s: _Floats, values: _Floats, at_s: _Floats) -> _Floats:
    """Sum, at each instant, the values whose half-open interval holds it."""

    def passed(edges_s: _Floats) -> _Floats:
        order = np.argsort(edges_s)
        sums: _Floats = np.concatenate([[0.0], np.cumsum(values[order])])
        return sums[np.searchsorted(edges_s[order], at_s, side="right")]

    return passed(starts_s) - passed(ends_s)


def decoding(rows: Rows, at_s: _Floats) -> tuple[_Floats, _Floats]:
    """Count the decoding sequences at each instant, and their tokens if each grew evenly."""
    first_s, last_s = rows["first_s"], rows["last_s"]
    growth = (rows["output_tokens"] - 1) / np.maximum(last_s - first_s, 1e-3)
    ones, bases, slopes = (
        _open_sum(first_s, last_s, values, at_s)
        for values in (np.ones(len(rows)), rows["prompt_tokens"] - growth * first_s, growth)
    )
    return ones.round(), np.maximum(bases + slopes * at_s, 0)


def occupancy(rows: Rows) -> Occupancy:
    # Taken as requests start, since a preempted one looks open, and nothing starts while one waits.
    batches, tokens = decoding(rows, rows["first_s"])
    at_s = np.linspace(rows["sent_s"].min(), rows["first_s"].max(), 2000)
    batch_then, tokens_then = decoding(rows, at_s)
    full = (batch_then >= 0.8 * batches.max()) | (tokens_then >= 0.8 * tokens.max())
    waiting = _open_sum(rows["sent_s"], rows["first_s"], np.ones(len(rows)), at_s)
    return Occupancy(int(batches.max()), int(tokens.max()), float(waiting[full].sum() / max(waiting.sum(), 1)))


def engine_steps(samples: Samples) -> tuple[_Floats, _Floats, _Floats]:
    """Infer each step's start, end and tokens from the oldest open stream, which is preempted last."""
    streams = samples.streams()
    parts, until_s = [np.empty((3, 0))], -np.inf
    for index in np.argsort(samples.requests["first_s"]):
        times_s, tokens = streams[index]
        if len(times_s) > 1 and times_s[-1] > until_s:
            # Two streams get the same step's tokens a moment apart.
            new = (times_s[:-1] + times_s[1:]) / 2 > until_s
            parts.append(np.array([times_s[:-1], times_s[1:], tokens[1:]])[:, new])
            until_s = times_s[-1]
    start_s, end_s, steps = np.concatenate(parts, axis=1)
    return start_s, end_s, steps


def step_ratio(samples: Samples, timer: StepTimer, replicas: int = 1) -> float | None:
    """Return the time that the engine's steps took, over the predicted time for the same batches."""
    rows = served(samples)
    start_s, end_s, steps = engine_steps(samples)
    if not len(steps) or not len(rows):
        return None
    batches, tokens = (values / replicas for values in decoding(rows, (start_s + end_s) / 2))
    # A first token belongs to the step whose end is nearest, unless it came while nothing was decoding.
    after = np.searchsorted(end_s, rows["first_s"]).clip(0, len(end_s) - 1)
    before = (after - 1).clip(0)
    nearest = np.where(abs(end_s[before] - rows["first_s"]) < abs(end_s[after] - rows["first_s"]), before, after)
    inside = rows["first_s"] > (start_s[nearest] + end_s[nearest]) / 2
    chunks: dict[int, list[Chunk]] = {}
    for step, row in zip(nearest[inside].tolist(), rows[inside], strict=True):
        cached = max(0, int(row["cached_tokens"]))
        chunks.setdefault(step, []).append((cached, int(row["prompt_tokens"]) - cached, True))
    modelled_s = 0.0
    for step, (batch, held, count) in enumerate(zip(batches.tolist(), tokens.tolist(), steps.tolist(), strict=True)):
        alone_s = timer(max(batch, 1), held, ())
        modelled_s += count * alone_s
        if step in chunks:
            modelled_s += (timer(max(batch, 1), held, chunks[step]) - alone_s) / replicas
    return float((end_s - start_s).sum() / modelled_s) if modelled_s else None


def client_delays_s(samples: Samples, expected_ttft_s: _Floats) -> _Floats:
    """Estimate each request's client delay: its send lag, and how long its first token lay unread."""
    rows = samples.requests
    delays_s: _Floats = np.nan_to_num(rows["sent_s"] - rows["scheduled_s"]).clip(0)
    for end_s, late_s, _ in samples.stalls.tolist():
        read_after = abs(rows["first_s"] - end_s) <= min(_CATCH_UP_S, late_s)
        unread_s = rows["first_s"] - np.maximum(rows["sent_s"] + expected_ttft_s, end_s - late_s)
        delays_s += np.where(read_after, unread_s.clip(0), 0)
    return delays_s
