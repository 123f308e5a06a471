"""What the windows say with no model: the traffic, its course over time, and the limits that it ran into."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from roofcal.calibration.watch.windows import MetricsWindow, merged, total, widened
from roofcal.calibration.watch.work import context_tokens
from roofcal.results.schema.watch import ObservedTraffic, WatchPoint

_POINTS = 120
_LEAST_CAPPED_S = 10.0
_AT_PEAK = 0.97
_LEAST_PROMPTS = 10  # a prompt is counted as its prefill ends, so one or two of a stretch belong to its neighbours


def _ratio(top: float, bottom: float, scale: float = 1.0) -> float | None:
    return scale * top / bottom if bottom else None


def observed_traffic(windows: Sequence[MetricsWindow], replicas_per_source: float) -> ObservedTraffic:
    whole = total(windows)
    replica_s = whole.seconds * replicas_per_source
    contexts = [(window.decodes, context) for window in windows if (context := context_tokens(window))]
    return ObservedTraffic(
        requests=round(whole.prompts),
        req_s=whole.prompts / replica_s,
        output_tok_s=(whole.decode_tokens + whole.prompts) / replica_s,
        prompt_tokens=_ratio(whole.prompt_tokens, whole.prompts),
        prompt_cv=math.sqrt(whole.prompt_spread - 1) if whole.length_count else None,
        output_tokens=_ratio(whole.decode_tokens + whole.replies, whole.replies),
        cached_share=_ratio(whole.cached_tokens, whole.prompt_tokens),
        context_tokens=_ratio(sum(count * context for count, context in contexts), sum(count for count, _ in contexts)),
        running=whole.running_s / replica_s,
        waiting=whole.waiting_s / replica_s,
        kv_usage=whole.kv_usage_s / whole.seconds,
        preemptions=round(whole.preemptions),
        ttft_ms=_ratio(whole.ttft_s, whole.ttft_count, 1e3),
        itl_ms=_ratio(whole.itl_s, whole.itl_tokens, 1e3),
    )


def by_source(windows: Iterable[MetricsWindow]) -> dict[int, list[MetricsWindow]]:
    found = defaultdict(list)
    for window in windows:
        found[int(window.source)].append(window)
    return found


def queued_req_s(windows: Sequence[MetricsWindow], replicas_per_source: float) -> float:
    """The rate at which a replica's queue grew. Those requests arrived too, and no counter has them yet."""
    ends = [(own[0], own[-1]) for own in by_source(windows).values()]
    grown = sum(last.waiting_s / last.seconds - first.waiting_s / first.seconds for first, last in ends)
    return max(0.0, grown) / total(windows).seconds / replicas_per_source


def stretches(windows: Sequence[MetricsWindow]) -> list[MetricsWindow]:
    """Merge the windows of all sources into as many stretches as a chart can show."""
    width_s = max(max(window.end_s for window in windows) / _POINTS, max(window.seconds for window in windows[:20]))
    return merged(windows, lambda window: (window.start_s + window.end_s) / 2 // width_s)


def point(stretch: MetricsWindow, replicas_per_source: float) -> WatchPoint:
    traffic = observed_traffic([stretch], replicas_per_source)
    return WatchPoint(
        at_s=(stretch.start_s + stretch.end_s) / 2,
        req_s=traffic.req_s,
        output_tok_s=traffic.output_tok_s,
        running=traffic.running,
        waiting=traffic.waiting,
    )


def cache_room(windows: Iterable[MetricsWindow], replicas_per_source: float) -> float | None:
    """How many of these requests a replica's KV cache holds, by its usage gauge, which counts a shared prefix once."""
    shares = [(w.decodes, w.kv_usage_s / w.running_s) for w in windows if w.running_s and w.kv_usage_s]
    used = sum(count * share for count, share in shares) * replicas_per_source
    return _ratio(sum(count for count, _ in shares), used)


def batch_limit(windows: Iterable[MetricsWindow], replicas_per_source: float) -> int | None:
    """The batch at which requests queued though the KV cache had room, if the batch never grew beyond it."""
    windows = list(windows)
    peak = max(window.peak_running for window in windows)
    at_peak_s = sum(w.capped_s for w in windows if w.capped_running_s >= _AT_PEAK * peak * w.capped_s)
    return round(peak / replicas_per_source) if peak and at_peak_s >= _LEAST_CAPPED_S else None


def token_budget_bounds(windows: Sequence[MetricsWindow], replicas_per_source: float) -> tuple[float, float]:
    """The least and the most that the token budget can be, for an engine whose steps both prefill and decode.

    No stretch of steps holds more. And steps are full while a queue stands that no other limit accounts for.
    """

    def step_tokens(window: MetricsWindow, more_prompts: int) -> float:
        computed = (window.prompt_tokens - window.cached_tokens) * (1 + more_prompts / window.prompts)
        return (computed + window.decodes) / window.steps / replicas_per_source

    # A step that decodes nothing is not counted.
    busy = [w for w in windows if w.steps and not w.idle_readings and w.decodes >= 2 * w.steps * replicas_per_source]
    least = max((step_tokens(w, -3) for w in widened(busy, 30) if w.prompts >= _LEAST_PROMPTS), default=0.0)
    peak = max(window.peak_running for window in windows)
    queued = [
        w
        for w in busy
        if w.waiting_s / w.seconds > w.prompts  # more waited than started, so the queue never emptied
        and w.kv_usage_s < 0.7 * w.seconds
        and w.peak_running < _AT_PEAK * peak
    ]
    is_full = queued and total(queued).prompts >= _LEAST_PROMPTS
    return least / 1.2, 1.2 * step_tokens(total(queued), 3) if is_full else math.inf
