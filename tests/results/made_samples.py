"""Samples with times that a test chooses."""

import numpy as np

from roofcal.results.schema.requests import REQUEST, Samples


def made(due_s, ttft_s=0.05, *, gaps_s=None, tokens=11, chunk=1, **columns):
    """By default each request has 100 prompt tokens, and 11 output tokens 10 ms apart."""
    gaps_s = np.full(tokens - 1, 0.01) if gaps_s is None else np.array(gaps_s)
    rows = np.zeros(len(due_s), REQUEST)
    rows["index"], rows["scheduled_s"], rows["sent_s"] = np.arange(len(rows)), due_s, due_s
    rows["first_s"] = rows["scheduled_s"] + ttft_s
    rows["last_s"] = rows["first_s"] + gaps_s.sum()
    rows["prompt_tokens"] = rows["asked_prompt_tokens"] = 100
    rows["output_tokens"] = rows["asked_output_tokens"] = chunk * (len(gaps_s) + 1)
    rows["first_chunk_tokens"], rows["gaps"], rows["cached_tokens"] = chunk, len(gaps_s), -1
    for name, values in columns.items():
        rows[name] = values
    gaps = np.tile(gaps_s, len(rows)).astype(np.float32)
    return Samples(rows, gaps, np.full(len(gaps), chunk, np.uint16))


def queued(due_s, capacity):
    """Each request's wait and service at one server that takes `capacity` a second, in order."""
    free_s, waits_s = 0.0, []
    for due in due_s:
        free_s = max(free_s, due) + 1 / capacity
        waits_s.append(free_s - due)
    return np.array(waits_s)
