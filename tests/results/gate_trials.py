"""Pairs of made runs for measuring the gate: equal, or with p99 TTFT doubled."""

import numpy as np

from roofcal.results.compare.verdict import compare
from roofcal.results.metrics.summary import summarize_pieces
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import RunSetup
from roofcal.results.store.archive import Stored
from roofcal.results.store.samples import SAMPLES, encode_block

GATE = {"ttft_p99_ms": 0.1}


def stored_run(folder, name, samples, **setup):
    """A record that exists only as its samples, which is much faster than the archive."""
    (folder / f"{name}{SAMPLES}").write_bytes(encode_block(samples))
    run = summarize_pieces(lambda: [samples], RunSetup(name=name, **setup))
    return Stored(Record(id=name, kind="load", status="complete", created="", runs=[run]), folder)


def with_ttft(samples, ttft_s):
    rows = samples.requests.copy()
    later_s = ttft_s - (rows["first_s"] - rows["scheduled_s"])
    for column in ("first_s", "last_s", "ended_s"):
        rows[column] += later_s
    return type(samples)(rows, samples.gap_s, samples.gap_tokens)


def changed(samples, change, draw):
    """`whole` doubles every TTFT. `tail` doubles the slowest 2%. `stalls` holds 2% of requests for twice the p99."""
    ttft_s = samples.requests["first_s"] - samples.requests["scheduled_s"]
    if change == "whole":
        ttft_s = 2 * ttft_s
    elif change == "tail":
        ttft_s = np.where(ttft_s > np.percentile(ttft_s, 98), 2 * ttft_s, ttft_s)
    elif change == "stalls":
        stalled = draw.choice(len(ttft_s), len(ttft_s) // 50, replace=False)
        ttft_s[stalled] = np.maximum(ttft_s[stalled], 2 * np.percentile(ttft_s, 99))
    return with_ttft(samples, ttft_s)


def fails(baseline, candidate, gate=GATE):
    checks = compare([baseline], [candidate], gate=gate).gate.checks
    return any(check.status == "failed" for check in checks)
