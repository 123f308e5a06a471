"""Requests that never got their whole reply, and servers that stop answering."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.latencies import Rows, measured
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Outcome, Samples
from roofcal.results.schema.runs import RunSetup
from roofcal.results.text import figure

SILENCE_S = 1.0
SILENCE_FACTOR = 10.0  # times the usual wait for a token
SILENT_SHARE = 0.01  # of a closed loop's run, which would move its p99 had requests kept arriving
STUCK_SHARE = 0.1  # of a closed loop's client time

_BINS = 1 << 14


def unanswered(samples: Samples, warmup_s: float) -> Rows:
    """Select the requests after the warm-up that timed out, or were still open when the run was stopped."""
    rows = samples.requests
    if samples.counts is None:  # the release that stored these left such requests out
        return rows[:0]
    return rows[np.isin(rows["error"], (Outcome.TIMEOUT, Outcome.CUT_SHORT)) & (rows["scheduled_s"] >= warmup_s)]


def least_latencies_s(rows: Rows) -> dict[str, NDArray[np.float64]]:
    """Compute the least that each latency of unanswered requests could have come to. NaN where nothing is known."""
    to_come = rows["asked_output_tokens"] - rows["first_chunk_tokens"]
    return {
        "ttft": np.fmin(rows["first_s"], rows["ended_s"]) - rows["scheduled_s"],
        "tpot": (rows["ended_s"] - rows["first_s"]) / np.where(to_come > 0, to_come, np.nan),
        "itl": rows["ended_s"] - rows["last_s"],
        "e2e": rows["ended_s"] - rows["scheduled_s"],
    }


class Waits:
    """Finds when requests were open and no token came on any stream, one piece of the samples after another."""

    def __init__(self, setup: RunSetup, end_s: float) -> None:
        self._setup, self._end_s, self._bin_s = setup, end_s, max(end_s, 1e-6) / _BINS
        self._has_token = np.zeros(_BINS + 1, bool)
        self._opened = np.zeros(_BINS + 1, np.int64)  # less those that ended
        self._unanswered = self._served = self._longest_prompt = self._prompt_tokens = 0
        self._longest_s = self._stuck_s = self._open_s = 0.0

    def add(self, samples: Samples) -> None:
        if not samples.cpu_s or samples.counts is None:  # simulated, or stored by a release that did not look
            return
        rows = samples.requests
        self._has_token[self._bins(rows["first_s"][~np.isnan(rows["first_s"])])] = True
        self._has_token[self._bins(samples.chunk_times_s())] = True
        sent = rows[~np.isnan(rows["sent_s"])]
        self._opened += np.bincount(self._bins(sent["sent_s"]), minlength=_BINS + 1)
        self._opened -= np.bincount(self._bins(np.fmax(sent["ended_s"], sent["last_s"])), minlength=_BINS + 1)
        served = rows[measured(rows, self._setup.warmup_s)]
        self._served += len(served)
        self._prompt_tokens += int(served["asked_prompt_tokens"].sum(dtype=np.int64))
        self._longest_prompt = int(rows["asked_prompt_tokens"].max(initial=self._longest_prompt))
        waits_s = least_latencies_s(unanswered(samples, self._setup.warmup_s))["e2e"]
        self._unanswered += len(waits_s)
        self._longest_s = float(waits_s.max(initial=self._longest_s))
        self._stuck_s += float(waits_s.sum())
        self._open_s += float(waits_s.sum() + (served["last_s"] - served["scheduled_s"]).sum())

    def _bins(self, times_s: NDArray[np.float64]) -> NDArray[np.int64]:
        return (times_s / self._bin_s).astype(np.int64).clip(0, _BINS)

    def stall(self, ttft_s: float, chunk_gap_s: float, client_pause_s: float) -> Notice | None:
        """Report a silence that is far longer than the answered requests' mean TTFT and gap can explain."""
        if not self._served:
            return None
        longest_prefill_s = ttft_s * self._longest_prompt / max(self._prompt_tokens / self._served, 1)
        least_s = max(SILENCE_S, SILENCE_FACTOR * max(longest_prefill_s, chunk_gap_s), 2 * client_pause_s)
        silent = (np.cumsum(self._opened) > 0) & ~self._has_token
        silent[: int(self._setup.warmup_s / self._bin_s)] = False
        edges_s = np.flatnonzero(np.diff(silent, prepend=False, append=False)).reshape(-1, 2) * self._bin_s
        stalls = [(start_s, end_s - start_s) for start_s, end_s in edges_s.tolist() if end_s - start_s > least_s]
        if not stalls:
            return None
        last_token_s = int(np.flatnonzero(self._has_token)[-1]) * self._bin_s
        never_recovered = stalls[-1][0] > last_token_s
        start_s, length_s = stalls[-1] if never_recovered else max(stalls, key=lambda stall: stall[1])
        silent_share = sum(length_s for _, length_s in stalls) / (self._end_s - self._setup.warmup_s)
        hidden = self._setup.concurrency is not None and silent_share > SILENT_SHARE
        if never_recovered:
            effect = "It did not recover. See its log."
        elif hidden:
            effect = "A closed loop sends nothing meanwhile, so its percentiles hide the stall. Use --rate."
        else:
            effect = "It recovered, and the stall is in the latencies."
        return Notice(
            "stopped_answering",
            f"The server stopped answering {figure(start_s)} s into the run: requests were open, and no token came "
            f"for {figure(length_s)} s. {effect}",
            never_recovered or hidden,
        )

    def notices(self) -> Iterator[Notice]:
        if not self._unanswered or not self._served:
            return
        # A stuck client sends nothing more, so the share of failed requests stays small however long it waits.
        stuck = self._setup.concurrency is not None and not self._setup.stopped
        stuck = stuck and self._stuck_s > STUCK_SHARE * self._open_s
        effect = f" They took {self._stuck_s / self._open_s:.0%} of the clients' time, which lowered the load." * stuck
        yield Notice(
            "unanswered_requests",
            f"{self._unanswered:,} requests were unanswered or unfinished after up to {figure(self._longest_s)} s. "
            f"The slow ones count at the time that they had waited, so the latencies are lower bounds.{effect}",
            stuck,
        )
