"""A run over time: its steady window, throughput, requests in flight, and the server's own metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.latencies import ended_s, failed, within
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.requests import Outcome, Samples
from roofcal.results.schema.runs import InFlight, Moment, ServerLoad, ServerSample, Window

SLICES = 60
_INSTANTS = SLICES * 256  # at which open requests are counted
_EDGE_S = 1e-6  # a chunk on an edge of the window stays on its side, whatever the rounding of its gaps


def choose_window(*, warmup_s: float, filled_s: float, last_due_s: float, end_s: float) -> Window:
    """Choose the steady window, from ramp-up to the last arrival, or the whole run if that is too short."""
    start_s = max(warmup_s, filled_s)
    if last_due_s > start_s and last_due_s - start_s >= (last_due_s - warmup_s) / 3:
        return Window(start_s, last_due_s, True)
    return Window(min(warmup_s, end_s), end_s, False)


class Flow:
    """Accumulates tokens and requests over time, one piece of the samples after another."""

    def __init__(self, window: Window, end_s: float, slo: Slo) -> None:
        self.window, self.end_s, self.slo = window, max(end_s, _EDGE_S), slo
        self.tokens = self.prompt_tokens = self.requests = self.good = 0.0
        self._arrivals, self._arrivals_stay_s = 0, 0.0
        self._changes = np.zeros(_INSTANTS + 1)
        self._slice_tokens, self._slice_ttft_s, self._slice_firsts = np.zeros((3, SLICES))

    def add(self, samples: Samples) -> None:
        rows = samples.requests
        self._add_tokens(samples)
        ends = ended_s(rows)
        arrived = self._inside(rows["scheduled_s"]) & self.window.steady
        self._arrivals += int(arrived.sum())
        self._arrivals_stay_s += float((ends - rows["scheduled_s"])[arrived].sum())
        for times, sign in ((rows["scheduled_s"], 1), (ends, -1)):
            instants = np.ceil(times * (_INSTANTS / self.end_s)).astype(np.int64).clip(0, _INSTANTS)
            self._changes += sign * np.bincount(instants, minlength=_INSTANTS + 1)
        answered = rows[~np.isnan(rows["first_s"])]
        self._slice_ttft_s += self._by_slice(answered["scheduled_s"], answered["first_s"] - answered["scheduled_s"])
        self._slice_firsts += self._by_slice(answered["scheduled_s"], None)

    def _add_tokens(self, samples: Samples) -> None:
        """Count tokens in the window. A request counts by its share of them, so that waves do not alias."""
        rows, times = samples.requests, samples.chunk_times_s()
        first_s = np.nan_to_num(rows["first_s"])
        first_tokens = np.where(failed(rows), 0, rows["first_chunk_tokens"])
        later_tokens = samples.gap_tokens * np.repeat(~failed(rows), rows["gaps"])
        self._slice_tokens += self._by_slice(first_s, first_tokens) + self._by_slice(times, later_tokens)
        reached = np.concatenate(([0], np.cumsum(later_tokens * self._inside(times), dtype=np.int64)))
        ends = np.cumsum(rows["gaps"])
        tokens = reached[ends] - reached[ends - rows["gaps"]] + first_tokens * self._inside(first_s)
        whole = np.where(rows["error"] == Outcome.CUT_SHORT, rows["asked_output_tokens"], rows["output_tokens"])
        shares = tokens / np.maximum(whole, 1)
        self.tokens += float(tokens.sum())
        self.requests += float(shares.sum())
        self.prompt_tokens += float((shares * rows["prompt_tokens"]).sum())
        if self.slo:
            self.good += float(shares[within(samples, self.slo)].sum())

    def _inside(self, times: NDArray[Any]) -> NDArray[np.bool_]:
        start_s = self.window.start_s + (_EDGE_S if self.window.steady else -_EDGE_S)
        return (times > start_s) & (times <= self.window.end_s + _EDGE_S)

    def _by_slice(self, times: NDArray[np.float64], weights: NDArray[Any] | None) -> NDArray[Any]:
        return np.bincount((times * (SLICES / self.end_s)).astype(np.int64).clip(0, SLICES - 1), weights, SLICES)

    def per_second(self, amount: float) -> float | None:
        length_s = self.window.end_s - self.window.start_s
        return amount / length_s if length_s > 0 else None

    def in_flight(self, closed: bool) -> InFlight:
        """Count requests in flight, beside Little's law (req/s x mean latency), which holds in a steady state."""
        counts = np.cumsum(self._changes)[:-1]
        inside = counts[self._inside(np.arange(_INSTANTS) * (self.end_s / _INSTANTS))]
        # A closed loop arrives in waves, which a window cuts unevenly, so there the rate is that of service.
        requests = self.requests if closed else self._arrivals
        law = self.per_second(requests * self._arrivals_stay_s / self._arrivals) if self._arrivals else None
        return InFlight(float(inside.mean()) if len(inside) else 0.0, int(counts.max()), law)

    def moments(self, readings: Sequence[ServerSample]) -> list[Moment]:
        width_s = self.end_s / SLICES
        in_flight = np.cumsum(self._changes)[:-1].reshape(SLICES, -1).mean(axis=1)
        seen: list[list[ServerSample]] = [[] for _ in range(SLICES)]
        for reading in readings:
            seen[min(max(int(reading.at_s / width_s), 0), SLICES - 1)].append(reading)
        return [
            Moment(
                at_s=round((k + 0.5) * width_s, 6),
                in_flight=round(float(in_flight[k]), 3),
                output_tok_s=round(float(self._slice_tokens[k] / width_s), 3),
                ttft_ms=round(float(1e3 * self._slice_ttft_s[k] / firsts), 3) if firsts else None,
                running=_mean(_values(seen[k], "running")),
                waiting=_mean(_values(seen[k], "waiting")),
                kv_usage=_mean(_values(seen[k], "kv_usage")),
            )
            for k, firsts in enumerate(self._slice_firsts)
        ]


def server_load(readings: Sequence[ServerSample], window: Window) -> ServerLoad | None:
    if not readings:
        return None
    steady = [reading for reading in readings if window.start_s <= reading.at_s <= window.end_s]
    hits, queries = _growth(readings, "cache_hits"), _growth(readings, "cache_queries")
    return ServerLoad(
        running_mean=_mean(_values(steady, "running")),
        running_max=max(_values(readings, "running"), default=None),
        waiting_mean=_mean(_values(steady, "waiting")),
        waiting_max=max(_values(readings, "waiting"), default=None),
        kv_usage_max=max(_values(readings, "kv_usage"), default=None),
        preemptions=_growth(readings, "preemptions"),
        cache_hit_share=hits / queries if hits is not None and queries else None,
        draft_tokens=_growth(readings, "draft_tokens"),
        ttft_ms=_mean_ms(readings, "ttft"),
        queue_ms=_mean_ms(readings, "queue"),
        prefill_ms=_mean_ms(readings, "prefill"),
        acceptance_length=_acceptance_length(readings),
    )


def _acceptance_length(readings: Sequence[ServerSample]) -> float | None:
    if not (steps := _growth(readings, "verifications")):
        return None
    if (accepted := _growth(readings, "accepted_tokens")) is not None:
        return 1 + accepted / steps
    generated = _growth(readings, "generated_tokens")  # of which each request's first came from its prefill
    return max(1.0, (generated - (_growth(readings, "ttft_count") or 0)) / steps) if generated else None


def _mean_ms(readings: Sequence[ServerSample], histogram: str) -> float | None:
    total_s, count = _growth(readings, f"{histogram}_sum_s"), _growth(readings, f"{histogram}_count")
    return 1e3 * total_s / count if total_s is not None and count else None


def _values(readings: Sequence[ServerSample], name: str) -> list[float]:
    return [value for reading in readings if (value := getattr(reading, name)) is not None]


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _growth(readings: Sequence[ServerSample], name: str) -> float | None:
    """Return a counter's increase. One that falls has been reset, and has grown from zero since."""
    values = np.array(_values(readings, name))
    steps = np.diff(values)
    return float(np.where(steps < 0, values[1:], steps).sum()) if len(steps) else None
