"""Reduce the samples of a probe to the one time that it measures."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t as student

from roofcal.results.metrics.latencies import Rows
from roofcal.results.metrics.streaming import Streaming
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.requests import Outcome, Samples
from roofcal.results.schema.server import Probe, ProbeKind

# A window of fewer steps says more about its edges than about a step.
FEWEST_STEPS = 6
_BLOCKS = 8
# Streams of one batch advance together. One that falls behind by more than this was preempted or paused.
_IN_STEP = 0.85

# A prompt must stall a stream for this many steps before we can tell which streams it left alone.
_CLEAR_STALL_STEPS = 2

_Floats = NDArray[np.float64]


class _Found(NamedTuple):
    batch: int
    context: float
    prompt_tokens: int
    times_s: _Floats
    replicas: int | None = None
    lag_s: float | None = None


def mean_estimate(values: _Floats) -> Estimate:
    """Estimate the mean of independent values, with Student's interval."""
    mean = float(values.mean())
    if len(values) < 2:
        return Estimate(mean, mean, mean)
    half = float(student.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values)))
    return Estimate(mean, mean - half, mean + half)


def _typical(times_s: _Floats) -> Estimate:
    """Estimate the mean, leaving out outliers from pauses of the host."""
    median = np.median(times_s)
    off = abs(times_s - median)
    estimate = mean_estimate(times_s[off <= max(5 * np.median(off), 0.05 * median)])
    return Estimate(estimate.value, max(estimate.low, 0.0), estimate.high)


def progress(samples: Samples) -> list[tuple[_Floats, _Floats]]:
    """List each request's chunk times and running token count, scaled to the server's own count."""
    curves = []
    for (times_s, tokens), total in zip(samples.streams(), samples.requests["output_tokens"], strict=True):
        counts = np.cumsum(tokens, dtype=np.float64)
        curves.append((times_s, counts * total / counts[-1] if len(counts) and counts[-1] else counts))
    return curves


def read_probe(kind: ProbeKind, name: str, samples: Samples, asked_batch: int) -> Probe | None:
    """Time a probe, or return None if the server never reached its state. Rows are in schedule order."""
    if not len(samples.requests) or (samples.requests["error"] != Outcome.OK).any():
        return None
    waits_s = samples.requests["first_s"] - samples.requests["sent_s"]
    found: _Found | None
    if kind == "prefill":
        found = _Found(0, 0.0, _computed_tokens(samples.requests), waits_s)
    else:
        found = _decode_steps(samples) if kind == "decode" else _mixed_steps(samples, asked_batch)
    if found is None:
        return None
    batch, context, prompt_tokens, times_s, replicas, lag_s = found
    return Probe(
        kind=kind,
        name=name,
        asked_batch=asked_batch,
        batch=batch,
        context=context,
        prompt_tokens=prompt_tokens,
        time_s=_typical(times_s),
        samples=len(times_s),
        first_token_s=_typical(waits_s[asked_batch:]).value if kind == "mixed" else None,
        replicas_seen=replicas,
        first_token_lag_s=lag_s,
    )


def why_untimed(samples: Samples, *, speculates: bool) -> str | None:
    """Say why the streams cannot time an engine's steps, if they cannot. A step's drafted tokens come in a burst."""
    streaming = Streaming(warmup_s=0.0)
    streaming.add(samples)
    if ("tpot" if speculates else "itl") not in streaming.withheld():
        return None
    return next(streaming.notices(in_slo=False, client_late_share=0.0)).message


def client_paused(samples: Samples) -> bool:
    """Whether the client paused for about as long as the stream ever went quiet, and so bunched the tokens itself."""
    quiet_s = samples.gap_s.max(initial=np.nanmax(samples.requests["first_s"] - samples.requests["sent_s"]))
    return bool(4 * samples.stalls["late_s"].max(initial=0.0) > quiet_s)


def _decode_steps(samples: Samples) -> _Found | None:
    """Time the window from the last stream's start to the first one's end. Streams that start later were queued."""
    rows, curves = samples.requests, progress(samples)
    end_s = rows["last_s"].min()
    formed = np.flatnonzero(rows["first_s"] < end_s)
    if not len(formed):
        return None
    # An engine that schedules ahead is still finishing prefill for a step after the last first token.
    newest_s = curves[formed[rows["first_s"][formed].argmax()]][0]
    start_s = newest_s[min(2, len(newest_s) - 1)]
    edges_s = np.linspace(start_s, end_s, _BLOCKS + 1)
    tokens = np.array([np.interp(edges_s, *curves[index]) for index in formed])  # [stream, edge]
    steps = tokens[:, -1] - tokens[:, 0]
    # Where some never started, a short window means that the replies ended too soon, not that the batch is capped.
    needed = FEWEST_STEPS if len(formed) == len(rows) else max(FEWEST_STEPS, rows["output_tokens"].min() / 3)
    if np.median(steps) < needed or np.quantile(steps, 0.1) < _IN_STEP * np.median(steps) - 2:
        return None
    context = rows["prompt_tokens"][formed].mean() + (tokens[:, 0] + tokens[:, -1]).mean() / 2 - 0.5
    return _Found(len(formed), float(context), 0, np.diff(edges_s) / np.diff(tokens.mean(axis=0)))


def _mixed_steps(samples: Samples, batch: int) -> _Found | None:
    """Time the steps in which a prompt joins a decoding batch. The first `batch` rows are that batch."""
    rows, curves = samples.requests, progress(samples)[:batch]
    start_s, end_s = rows["first_s"][:batch].max(), rows["last_s"][:batch].min()
    gaps_s = np.concatenate([np.diff(times)[times[:-1] > start_s] for times, _ in curves])
    gap_tokens = np.concatenate([np.diff(tokens)[times[:-1] > start_s] for times, tokens in curves])
    if not gap_tokens.any():
        return None
    step_s = float(np.median(gaps_s[gap_tokens > 0] / gap_tokens[gap_tokens > 0]))
    prompts = rows[batch:]
    stalls_s, contexts, lags_s = [], [], []
    for row in prompts:
        since_s, until_s = row["sent_s"], row["first_s"] + step_s / 2
        others = prompts[prompts["index"] != row["index"]]
        crowded = ((others["sent_s"] < until_s + step_s) & (others["first_s"] > since_s - step_s)).any()
        if crowded or since_s <= start_s or until_s >= end_s:
            continue
        spans = np.array([_span(*curve, since_s, until_s) for curve in curves])  # [stream, (seconds, tokens, at)]
        stalls_s.append(spans[:, 0] - spans[:, 1] * step_s)
        lags_s.append(row["first_s"] - _end_of_stall_s(curves[stalls_s[-1].argmax()][0], since_s, until_s))
        contexts.append(rows["prompt_tokens"][:batch].mean() + spans[:, 2].mean())
    if len(stalls_s) < 2:
        return None
    typical_s, replicas = _read_stalls(np.array(stalls_s), step_s)
    if typical_s.min() <= -step_s:
        return None
    # A shorter stall could be confused with the gap of two steps around a first token that comes late.
    lag_s = float(np.median(lags_s)) if np.median(typical_s) > 3 * step_s else None
    return _Found(batch, float(np.mean(contexts)), _computed_tokens(prompts), typical_s + step_s, replicas, lag_s)


def _end_of_stall_s(times_s: _Floats, since_s: float, until_s: float) -> float:
    """Find when a stream's longest gap in an interval ended."""
    around_s = times_s[np.searchsorted(times_s, since_s) - 1 : np.searchsorted(times_s, until_s) + 1]
    return float(around_s[np.diff(around_s).argmax() + 1])


def _read_stalls(stalls_s: _Floats, step_s: float) -> tuple[_Floats, int | None]:
    """From the delay of each [prompt, stream], find each prompt's stall and, if it shows, the number of replicas.

    A prompt stalls the streams of its own replica, and no others.
    """
    full_s = np.sort(stalls_s.max(axis=1))[-2]  # the longest may be a pause of the host
    if full_s < _CLEAR_STALL_STEPS * step_s:
        return np.median(stalls_s, axis=1), None
    stalled = stalls_s > full_s / 2
    partial = stalled.any(axis=1) & ~stalled.all(axis=1)
    if partial.sum() <= stalled.all(axis=1).sum():
        return np.median(stalls_s, axis=1), 1
    groups: list[NDArray[np.bool_]] = []
    for streams in stalled[partial]:
        if not any((streams & group).sum() > min(streams.sum(), group.sum()) / 2 for group in groups):
            groups.append(streams)
    # Replicas that got no prompt are taken to hold as many streams as those that did.
    replicas = max(2, round(len(groups) / float(np.any(groups, axis=0).mean())))
    return np.array(
        [np.median(row[hit]) for row, hit in zip(stalls_s[partial], stalled[partial], strict=True)]
    ), replicas


def _computed_tokens(rows: Rows) -> int:
    return max(1, round(float((rows["prompt_tokens"] - rows["cached_tokens"].clip(0)).mean())))


def _span(times_s: _Floats, tokens: _Floats, since_s: float, until_s: float) -> tuple[float, float, float]:
    """Return the seconds and tokens between the chunks around an interval, and the tokens before it."""
    before, after = np.searchsorted(times_s, since_s) - 1, np.searchsorted(times_s, until_s)
    return times_s[after] - times_s[before], tokens[after] - tokens[before], tokens[before]
