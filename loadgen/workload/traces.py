"""Schedules from traces: Azure's, Mooncake's, BurstGPT's, or any table of times and lengths."""

import io
import json
import zipfile
from array import array
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roofcal.loadgen.workload.lengths import MOST_TOKENS
from roofcal.results.errors import InputError
from roofcal.results.readers.tables import Row, Table, fold
from roofcal.results.schema.requests import Prefixes, Schedule

MOONCAKE_BLOCK_TOKENS = 512

_TIMES = ("timestamp", "time", "arrival", "arrival_time", "arrived_at", "start", "start_time", "offset", "ts", "t")
_MOONCAKE = ("timestamp", "inputlength")
_UNITS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400.0}
_SERIAL_DAYS = (42_005, 54_789)  # the years 2015 to 2049, as spreadsheets count
PROMPT_NAMES = ("context_tokens", "input_length", "request_tokens", "input_tokens", "prompt_length", "prompt_len")
OUTPUT_NAMES = ("generated_tokens", "output_length", "response_tokens", "completion_tokens", "output_len", "max_tokens")
_COLUMNS = {
    "timestamp": [*(f"{name}_{unit}" for name in _TIMES for unit in _UNITS), *_TIMES, "datetime", "date", "created_at"],
    "prompt_tokens": [*PROMPT_NAMES, "input_len", "num_prefill_tokens", "isl", "input", "prompt"],
    "output_tokens": [*OUTPUT_NAMES, "num_decode_tokens", "osl", "output"],
    "hash_ids": [],
}


@dataclass(frozen=True)
class Trace:
    schedule: Schedule
    skipped: int = 0  # rows with a length of 0, which is how logs show a failed request


def read_trace(path: Path, time_scale: float = 1.0) -> Schedule:
    """In order of time, from 0. A `time_scale` of 2 is twice as fast."""
    return faster(load_trace(path).schedule, time_scale)


def faster(schedule: Schedule, time_scale: float) -> Schedule:
    return schedule if time_scale == 1 else replace(schedule, arrival_s=schedule.arrival_s / time_scale)


def load_trace(path: Path) -> Trace:
    table = Table(path, _COLUMNS, required=["timestamp", "prompt_tokens", "output_tokens"])
    times, prompts, outputs, blocks = array("d"), array("i"), array("i"), _Blocks()
    dated, skipped = None, 0
    for row in table:
        time, is_date = _time(row)
        if dated not in (None, is_date):
            raise row.error(f"{table.title('timestamp')} mixes dates with bare numbers. Use one or the other.")
        dated, prompt, output = is_date, tokens_in(row, "prompt_tokens"), tokens_in(row, "output_tokens")
        if not (prompt and output):
            skipped += 1
            continue
        times.append(time)
        prompts.append(prompt)
        outputs.append(output)
        if "hash_ids" in table:
            blocks.add(row)
    if not times:
        raise InputError(f"{path} holds no request with a prompt and an output. Add a row for each request.")
    # Ties go by their lengths, so that the order of the rows does not matter.
    order = np.lexsort((outputs, prompts, times))
    moments = np.asarray(times)[order]
    arrival_s = ((moments - moments[0]) * (1.0 if dated else _unit_s(table, moments))).round(6)
    lengths = (np.asarray(values, np.int32)[order] for values in (prompts, outputs))
    return Trace(Schedule(arrival_s, next(lengths), next(lengths), prefixes=blocks.prefixes(order, prompts)), skipped)


def _time(row: Row) -> tuple[float, bool]:
    found = row.instant("timestamp")
    if found is None:
        raise row.error(f"{row.table.title('timestamp')} is empty. Give each request a time.")
    return found


def tokens_in(row: Row, name: str) -> int:
    tokens = row.count(name)
    if tokens is None or not 0 <= tokens <= MOST_TOKENS:
        shown = "empty" if tokens is None else f"{tokens:.12g}"
        raise row.error(f"{row.table.title(name)} is {shown}. Give a number of tokens, up to {MOST_TOKENS:,}.")
    return tokens


def _unit_s(table: Table, moments: NDArray[np.float64]) -> float:
    """From the column's name; else from the size of a Unix time; else milliseconds for Mooncake; else seconds."""
    title, first = fold(table.title("timestamp")), moments[0]
    for unit, seconds in _UNITS.items():
        if any(title == fold(name + unit) for name in _TIMES) and title != "ts":
            return seconds
    for least, seconds in ((1e18, 1e-9), (1e15, 1e-6), (1e12, 1e-3), (1e9, 1.0)):
        if first >= least:
            return seconds
    whole = bool((moments % 1 == 0).all())
    if not whole and _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and moments[-1] - first < 100:
        raise InputError(
            f"{table.path}: {table.title('timestamp')} {first:.6f} may be seconds, or a spreadsheet's date in days. "
            "Name the column time_s or time_days."
        )
    like_mooncake = not table.is_csv and whole and (title, fold(table.title("prompt_tokens"))) == _MOONCAKE
    return 1e-3 if "hash_ids" in table or like_mooncake else 1.0


class _Blocks:
    """Mooncake's hash_ids: one for each block of a prompt, and equal where prompts open alike."""

    def __init__(self) -> None:
        self._numbers: dict[float | str, int] = {}
        self._blocks, self._counts = array("q"), array("q")

    def add(self, row: Row) -> None:
        ids = row.value("hash_ids")
        if not isinstance(ids, list):
            try:
                ids = json.loads(row.text("hash_ids") or "[]")
            except (ValueError, RecursionError):
                ids = None
        if not isinstance(ids, list) or not all(type(one) in (int, float, str) for one in ids):
            raise row.error("hash_ids is not a list of block ids. Write it like [0, 1, 7].")
        self._blocks.extend(self._numbers.setdefault(one, len(self._numbers)) for one in ids)
        self._counts.append(len(ids))

    def prefixes(self, order: NDArray[np.intp], prompts: "array[int]") -> Prefixes | None:
        if not self._blocks:
            return None
        counts = np.asarray(self._counts)
        starts = np.concatenate(([0], np.cumsum(counts[order])))
        sources = np.repeat((np.cumsum(counts) - counts)[order] - starts[:-1], counts[order]) + np.arange(starts[-1])
        # Other traces in this form have smaller blocks, which shows in how many a prompt has.
        tokens = np.asarray(prompts)
        sizes = (size for size in (512, 256, 128, 64, 32, 16) if (abs(counts - tokens / size) < 1).mean() > 0.9)
        return Prefixes(np.asarray(self._blocks)[sources], starts, next(sizes, MOONCAKE_BLOCK_TOKENS))


def encode_trace(schedule: Schedule) -> bytes:
    """As NumPy's .npz, for a record, which then needs no trace file to be run again."""
    arrays = {name: getattr(schedule, name) for name in ("arrival_s", "prompt_tokens", "output_tokens")}
    if prefixes := schedule.prefixes:
        arrays |= {"blocks": prefixes.blocks, "starts": prefixes.starts, "block_tokens": prefixes.block_tokens}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_stored_trace(path: Path) -> Schedule:
    try:
        with np.load(path) as stored:
            blocks = "blocks" in stored and Prefixes(stored["blocks"], stored["starts"], int(stored["block_tokens"]))
            columns = stored["arrival_s"], stored["prompt_tokens"], stored["output_tokens"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is missing or damaged. Restore it, or run roofcal load with the trace.") from None
    return Schedule(*columns, prefixes=blocks or None)
