"""Load records of known timing, written through the real archive."""

import numpy as np

from roofcal.results.schema.conditions import declared
from roofcal.results.schema.requests import REQUEST, Samples
from roofcal.results.schema.runs import RunSetup
from roofcal.results.store.archive import Stored, new_record
from roofcal.results.store.samples import SETUP, derive_run, encode_line, store_samples

CONDITIONS = {"gpu": "h100-sxm", "model": "llama-3.1-8b", "dtype": "bf16", "engine": "vllm", "tp": 1}


def samples_of(scheduled_s, ttft_s, tpot_s, prompt_tokens=100):
    """Replies of three tokens."""
    rows = np.zeros(len(scheduled_s), REQUEST)
    rows["index"] = np.arange(len(rows))
    rows["scheduled_s"] = rows["sent_s"] = scheduled_s
    rows["first_s"] = rows["scheduled_s"] + ttft_s
    rows["last_s"] = rows["first_s"] + 2 * tpot_s
    rows["prompt_tokens"] = rows["asked_prompt_tokens"] = prompt_tokens
    rows["output_tokens"] = rows["asked_output_tokens"] = 3
    rows["first_chunk_tokens"], rows["gaps"], rows["cached_tokens"] = 1, 2, -1
    gap_s = np.repeat(np.broadcast_to(tpot_s, len(rows)), 2).astype(np.float32)
    return Samples(rows, gap_s, np.ones(len(gap_s), np.uint16))


def steady(slowdown=1.0, noise=0, rate=10.0, count=200, prompt_tokens=100):
    """TTFT 50 ms and TPOT 10 ms, each with 2% of noise."""
    jitter = slowdown * (1 + 0.02 * np.random.default_rng(noise).normal(size=(2, count)))
    return samples_of(np.arange(count) / rate, 0.05 * jitter[0], 0.01 * jitter[1], prompt_tokens)


def add_run(writer, samples, summarise=True, **setup):
    name = f"run-{len(writer.record.runs):02}"
    line = encode_line(RunSetup(name=name, **({"rate": 10.0} | setup)))
    writer.append(name + SETUP, line * (2 if summarise else 1))
    store_samples(writer, name, samples)
    if summarise:
        writer.record.runs.append(derive_run(writer.folder, name))


def load_record(archive, samples=None, conditions=None, **setup):
    facts = {key: declared(value) for key, value in (CONDITIONS | (conditions or {})).items()}
    with new_record(archive, "load", conditions=facts) as writer:
        add_run(writer, samples or steady(), **setup)
    return Stored(writer.record, writer.folder)
