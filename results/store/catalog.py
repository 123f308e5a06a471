"""Listing an archive. Only a record's head is decoded, and a damaged one is listed as such."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import read_bytes
from roofcal.results.schema.conditions import Conditions, Scalar
from roofcal.results.schema.record import FORMAT_VERSION, Record
from roofcal.results.store.manifest import MANIFEST, MAX_MANIFEST_BYTES, read_record

_ID = re.compile(r"\d{8}-\d{6}-[a-z]+-[0-9a-f]{4}")


class Entry(Struct, kw_only=True):
    """One record in a listing. `problem` says why a damaged one cannot be read."""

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


class _Head(Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1, le=FORMAT_VERSION)]
    id: str
    kind: str
    created: str
    status: Literal["complete", "interrupted"]
    valid: bool
    simulated: bool
    conditions: Conditions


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

    return Entry(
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
    )
