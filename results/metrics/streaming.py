"""Whether a run's streams show when their tokens were generated. Where they do not, TPOT or ITL is withheld."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from roofcal.results.metrics.latencies import measured
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Samples

BURST_S = 0.0002  # per token. That is 5,000 tok/s/user, so such tokens were generated earlier and held.
INSTANT_S = 0.01  # a whole reply this quick was not held anywhere
TPOT_TOLERANCE = 0.05  # the share of tokens without a time of their own, which is about TPOT's error
BURST_SHARE = 0.25  # of tokens, before ITL describes a buffer more than the server


class Streaming:
    """Counts the tokens after each reply's first by how they arrived, one piece of the samples after another."""

    def __init__(self, warmup_s: float) -> None:
        self._warmup_s = warmup_s
        self._later = self._held = self._in_bursts = 0
        self._output = self._unstreamed = self._reasoning = 0  # warm-up included

    def add(self, samples: Samples) -> None:
        if not samples.cpu_s or samples.counts is None:  # simulated, or stored by a release that withheld nothing
            return
        self._output += int(samples.requests["output_tokens"].sum(dtype=np.int64))
        self._unstreamed += samples.counts.unstreamed_tokens
        self._reasoning += samples.counts.hidden_reasoning_tokens
        rows, kept = samples.requests, measured(samples.requests, self._warmup_s)
        self._later += int((rows["output_tokens"] - np.where(rows["gaps"], rows["first_chunk_tokens"], 1))[kept].sum())
        kept &= rows["last_s"] - rows["sent_s"] > INSTANT_S
        in_one_chunk = int((rows["output_tokens"][kept & (rows["gaps"] == 0)] - 1).sum(dtype=np.int64))
        tokens = samples.gap_tokens * np.repeat(kept, rows["gaps"])
        in_bursts = int(tokens[samples.gap_s < BURST_S * tokens].sum(dtype=np.int64))
        self._in_bursts += in_bursts
        self._held += in_one_chunk + (int(_opening_bursts(samples)[kept].sum()) if in_bursts else 0)

    def withheld(self) -> list[str]:
        """Name the latencies that these streams cannot support."""
        if self._is_buffered or self._is_undercounted:
            return ["tpot", "itl"]
        return ["itl"] if self._is_bursty else []

    @property
    def _is_buffered(self) -> bool:
        return self._held > TPOT_TOLERANCE * self._later

    @property
    def _is_bursty(self) -> bool:
        return self._in_bursts > BURST_SHARE * self._later

    @property
    def _is_undercounted(self) -> bool:
        return self._unstreamed > TPOT_TOLERANCE * self._output

    def notices(self, in_slo: bool, client_late_share: float) -> Iterator[Notice]:
        """Say why figures were withheld. `in_slo` is whether the SLO bounds one of them."""
        slo = " The SLO cannot be checked." * in_slo
        client = ""
        if client_late_share > TPOT_TOLERANCE:
            client = f" Or it may be the client, which ran late for {client_late_share:.0%} of the run."
        if self._is_buffered:
            yield Notice(
                "buffered_stream",
                f"The stream was buffered: {self._held / self._later:.0%} of output tokens arrived together with their "
                f"reply's first. TPOT and ITL are withheld, and TTFT includes the time in the buffer.{slo} "
                f"Turn off response buffering in the proxy or gateway, or test the server directly.{client}",
                in_slo,
            )
        elif self._is_bursty:
            yield Notice(
                "buffered_stream",
                f"The stream was partly buffered: {self._in_bursts / self._later:.0%} of output tokens arrived in "
                f"bursts, so ITL is withheld; the chunk gaps are what a user sees.{slo} A proxy's buffer or "
                f"speculative decoding does this.{client}",
                in_slo,
            )
        if self._is_undercounted:
            yield Notice(
                "unstreamed_tokens",
                f"The server counted more output tokens than its streams can hold: about "
                f"{self._unstreamed / self._output:.0%} were not streamed, as with hidden reasoning. "
                f"TPOT and ITL are withheld, and TTFT is to the first visible token.{slo}",
                in_slo,
            )
        elif self._reasoning:
            yield Notice(
                "unstreamed_tokens",
                f"{self._reasoning / self._output:.0%} of output tokens were hidden reasoning. TTFT is to the first "
                "visible token, so it includes the reasoning. TPOT and ITL cover the visible tokens.",
            )


def _opening_bursts(samples: Samples) -> NDArray[np.int64]:
    """Count, for each request, the tokens that followed its first chunk faster than they can have been generated."""
    gaps = samples.requests["gaps"]
    reached = np.concatenate(([0], np.cumsum(samples.gap_tokens, dtype=np.int64)))
    since_first = reached[1:] - np.repeat(reached[np.cumsum(gaps) - gaps], gaps)
    elapsed_s = samples.chunk_times_s() - np.repeat(samples.requests["first_s"], gaps)
    too_fast = elapsed_s < BURST_S * since_first
    bursts = np.zeros(len(gaps), np.int64)
    np.maximum.at(bursts, np.repeat(np.arange(len(gaps)), gaps)[too_fast], since_first[too_fast])
    return bursts
