"""Listing an archive. Only a record's head is decoded, and a damaged one is listed as such."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.labels import offered_label
from roofcal.results.readers.documents import read_bytes
from roofcal.results.schema.conditions import Conditions, Scalar
from roofcal.results.schema.record import FORMAT_VERSION, Record
from roofcal.results.schema.runs import Latency, MaxRate, Run, RunSetup
from roofcal.results.store.manifest import MANIFEST, MAX_MANIFEST_BYTES, read_record

_ID = re.compile(r"\d{8}-\d{6}-[a-z]+-[0-9a-f]{4}")


class Entry(Struct, kw_only=True):
    """One record in a listing. `problem` says why a damaged one cannot be read.

    Of a record with several runs, `load` and the figures are those of the fastest that was valid and met its SLO.
    """

    id: str
    kind: str
    status: Literal["complete", "interrupted", "damaged"]
    path: str
    created: str | None = None
    valid: bool = False
    simulated: bool = False
    gpu: str | None = None
    model: str | None = None
    dtype: str | None = None
    engine: str | None = None
    problem: str | None = None
    label: str | None = None
    engine_version: str | None = None
    factors: list[str] = []  # those that it fitted: kernel, engine, or both
    runs: int = 0
    load: str | None = None
    output_tok_s: float | None = None
    ttft_p99_ms: float | None = None
    tpot_p99_ms: float | None = None
    slo_met: bool | None = None


class _Present(Struct):
    """An object whose fields are skipped."""


class _Watch(Struct):
    model: _Present | None = None


class _Factors(Struct):
    kernel: _Present | None = None
    engine: _Present | None = None


class _Slo(Struct):
    met: bool


class _RunHead(Struct):
    rate: float | None
    concurrency: int | None
    valid: bool
    output_tok_s: float | None
    ttft_ms: Latency | None
    tpot_ms: Latency | None
    slo: _Slo | None = None
    setup: RunSetup | None = None


class _Head(Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1, le=FORMAT_VERSION)]
    id: str
    kind: str
    created: str
    status: Literal["complete", "interrupted"]
    valid: bool
    simulated: bool
    conditions: Conditions
    label: str | None = None
    watch: _Watch | None = None
    factors: _Factors = msgspec.field(default_factory=_Factors)
    fits: list[_Present] = []
    runs: list[_RunHead] = []
    max_rate: MaxRate | None = None


def record_folders(archive: Path) -> list[Path]:
    """List the archive's record folders, damaged ones included."""
    try:
        entries = [entry for entry in os.scandir(archive) if entry.is_dir() and not entry.name.startswith(".")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(
            f"cannot read the archive {archive}: {str(error.strerror).lower()}. Check --archive."
        ) from None
    names = (e.name for e in entries if _ID.fullmatch(e.name) or os.path.exists(os.path.join(e.path, MANIFEST)))
    return [archive / name for name in sorted(names)]


def list_records(archive: Path) -> list[Entry]:
    """List the archive's records, oldest first."""
    return sorted(map(read_entry, record_folders(archive)), key=lambda entry: (entry.created or "", entry.id))


def _read_head(folder: Path) -> _Head | Record:
    try:
        return msgspec.json.decode(read_bytes(folder / MANIFEST, MAX_MANIFEST_BYTES), type=_Head)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return read_record(folder)  # which says what is wrong


def read_entry(folder: Path) -> Entry:
    try:
        head = _read_head(folder)
    except InputError as error:
        problem = str(error)
        kind = next((part for part in folder.name.split("-") if part.isalpha()), "unknown")
        return Entry(id=folder.name, kind=kind, status="damaged", path=str(folder), problem=problem)

    def text(key: str) -> str | None:
        value: Scalar | None = head.conditions[key].value if key in head.conditions else None
        return None if value is None else str(value)

    watched = head.watch and head.watch.model
    fitted = {"kernel": head.factors.kernel, "engine": head.factors.engine or head.fits or watched}
    entry = Entry(
        id=head.id,
        kind=head.kind,
        status=head.status,
        path=str(folder),
        created=head.created,
        valid=head.valid,
        simulated=head.simulated,
        gpu=text("gpu"),
        model=text("model"),
        dtype=text("dtype"),
        engine=text("engine"),
        engine_version=text("engine_version"),
        label=head.label,
        factors=[name for name, found in fitted.items() if found],
        runs=len(head.runs),
    )
    if head.runs:
        _add_headline(entry, head.runs, head.max_rate)
    return entry


def _add_headline(entry: Entry, runs: Sequence[_RunHead | Run], search: MaxRate | None) -> None:
    # A rate above a search's result may have passed its short trial, and failed the long one.
    runs = [run for run in runs if search and run.rate == search.rate][-1:] or runs
    run = max(runs, key=lambda run: (run.valid, not run.slo or run.slo.met, run.output_tok_s or 0))
    entry.load, entry.output_tok_s = offered_label(run.rate, run.concurrency, run.setup), run.output_tok_s
    entry.ttft_p99_ms, entry.tpot_p99_ms = (latency.p99 if latency else None for latency in (run.ttft_ms, run.tpot_ms))
    entry.slo_met = run.slo.met if run.slo else None
