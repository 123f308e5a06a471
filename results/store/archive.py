"""The archive: a folder for each run, written once. No run ever writes outside its own folder."""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.conditions import IDENTITY, Condition, unknown
from roofcal.results.schema.findings import Notice, is_valid
from roofcal.results.schema.record import Kind, Record
from roofcal.results.store.catalog import Entry, list_records, record_folders
from roofcal.results.store.manifest import MANIFEST, REPORT, encode, file_checksum, read_record
from roofcal.results.store.redact import redact_command, redact_text


@dataclass(frozen=True)
class Stored:
    record: Record
    folder: Path


@dataclass
class Writer:
    """An open record. Set `interrupted` to end it as such without raising."""

    record: Record
    folder: Path
    interrupted: bool = False

    def append(self, name: str, data: bytes) -> None:
        """Add raw samples to a file of the record. They outlive a kill of this process."""
        try:
            with (self.folder / name).open("ab") as file:
                file.write(data)
        except OSError as error:
            raise self._cannot_write(error) from None

    def checkpoint(self) -> None:
        """Save the record as it stands, so that a kill from here on loses none of it."""
        record = self.record
        identity = {key: record.conditions.get(key, unknown("not recorded")) for key in IDENTITY}
        rest = {key: condition for key, condition in record.conditions.items() if key not in identity}
        record.conditions = {key: _on_one_line(condition) for key, condition in (identity | rest).items()}
        runs_count = record.kind != "calibrate"  # a calibration judges its runs in its own warnings
        record.valid = is_valid(record.warnings) and not (runs_count and any(not run.valid for run in record.runs))
        try:
            write_atomically(self.folder / MANIFEST, encode(record))
        except OSError as error:
            raise self._cannot_write(error) from None

    def _cannot_write(self, error: OSError) -> RoofcalError:
        cause = (error.strerror or str(error)).lower()
        return RoofcalError(f"cannot write to {self.folder}: {cause}. Free some space, or use another --archive.")


def _on_one_line(condition: Condition) -> Condition:
    """Join the lines of a value, so that a name from a server cannot pose as a line of our output."""
    if isinstance(condition.value, str) and "\n" in condition.value:
        return Condition(" ".join(condition.value.splitlines()), condition.source, condition.note)
    return condition


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader sees the old one or the new one, even after a crash."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user named, which may be a pipe or /dev/stdout, or lie in a new folder."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), data)


@contextmanager
def new_record(
    archive: Path,
    kind: Kind,
    *,
    command: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    conditions: Mapping[str, Condition] | None = None,
) -> Iterator[Writer]:
    """Open a record, and seal it on the way out. A run that fails before it has measured anything leaves none."""
    now = datetime.now(UTC)
    folder = _claim_folder(archive, kind, now)
    record = Record(
        id=folder.name,
        kind=kind,
        created=now.isoformat(timespec="microseconds").replace("+00:00", "Z"),
        label=(options or {}).get("label"),
        command=redact_command(command),
        options=dict(options or {}),
        conditions=dict(conditions or {}),
    )
    writer = Writer(record, folder)
    try:
        writer.checkpoint()
    except RoofcalError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise InputError(str(error)) from None
    try:
        yield writer
    except BaseException as error:
        _abandon(writer, error)
        raise
    writer.record.status = "interrupted" if writer.interrupted else "complete"
    _seal(writer)


def _claim_folder(archive: Path, kind: Kind, now: datetime) -> Path:
    """Create a record's folder. mkdir is atomic, so two runs at once never share one."""
    try:
        archive.mkdir(parents=True, exist_ok=True)
        while True:
            folder = archive / f"{now:%Y%m%d-%H%M%S}-{kind}-{secrets.token_hex(2)}"
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else (error.strerror or str(error)).lower()
        raise InputError(f"cannot write to the archive {archive}: {cause}. Name another with --archive.") from None


def _abandon(writer: Writer, error: BaseException) -> None:
    record = writer.record
    if isinstance(error, Exception):
        has_samples = any(path.stat().st_size for path in sample_files(writer.folder))
        if not (has_samples or record.runs or record.device or record.server or record.fits):
            shutil.rmtree(writer.folder, ignore_errors=True)
            return
        cause = redact_text(str(error.args[0])) if isinstance(error, RoofcalError) else type(error).__name__
        record.warnings.append(Notice("run_failed", f"The run stopped early: {cause}", invalidates=True))
    with suppress(RoofcalError):  # the first error is the one to show, and the last checkpoint stands
        _seal(writer)


def sample_files(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path for path in files if path.name not in (MANIFEST, REPORT))


def _seal(writer: Writer) -> None:
    record, folder = writer.record, writer.folder
    record.checksums = {path.relative_to(folder).as_posix(): file_checksum(path) for path in sample_files(folder)}
    writer.checkpoint()
    try:
        from roofcal.results.report.pages import record_report  # late, to keep jinja2 off the start-up path

        write_atomically(folder / REPORT, record_report(record).encode(errors="replace"))
    except Exception as error:  # the measurement matters more than its picture
        message = f"The report could not be written ({type(error).__name__}). Try `roofcal results report {record.id}`."
        record.warnings.append(Notice("no_report", message))
        with suppress(RoofcalError):
            writer.checkpoint()


def find_folder(name: str, archive: Path, factors: Collection[str] = ()) -> Path:
    """Find a record's folder by its id, a unique prefix or ending of it, a label, a path, `latest` or `latest~N`.

    A label names the latest record that has it. With `factors`, only records with one of those count as latest.
    """
    if match := re.fullmatch(r"latest(?:~(\d{1,9}))?", name):
        return _latest(archive, int(match[1] or 0), factors)
    path = Path(os.path.expanduser(name))
    if path.name in (MANIFEST, REPORT):
        path = path.parent
    if name and os.path.isfile(path / MANIFEST):
        return path
    folders = record_folders(archive) if name else []
    found = (
        [folder for folder in folders if name == folder.name or folder == path]
        or [folder for folder in folders if folder.name.endswith(f"-{name}")]
        or [Path(entry.path) for entry in _readable(archive, factors) if entry.label == name][-1:]
        or [folder for folder in folders if folder.name.startswith(name)]
    )
    if len(found) == 1:
        return found[0]
    if found:
        examples = ", ".join(folder.name for folder in found[-3:])
        raise InputError(f"{name!r} matches {len(found)} records, such as {examples}. Give more of the id.")
    if name and os.path.isfile(path):
        raise InputError(f"{name} is not a record. If another tool wrote it, run `roofcal results import` on it.")
    raise InputError(f"no record {name!r} in {archive}. See `roofcal results list`, or give --archive.")


def _readable(archive: Path, factors: Collection[str]) -> list[Entry]:
    return [e for e in list_records(archive) if e.created and (not factors or set(factors) & set(e.factors))]


def _latest(archive: Path, back: int, factors: Collection[str]) -> Path:
    entries = _readable(archive, factors)
    if back >= len(entries):
        held = f"only {len(entries)}" if entries else "no"
        which = f" with {' or '.join(factors)} factors" if factors else ""
        raise InputError(f"{archive} holds {held} records{which}. Run `roofcal calibrate` first, or give --archive.")
    return Path(entries[-1 - back].path)


def open_record(name: str | Path, archive: Path, factors: Collection[str] = ()) -> Stored:
    folder = find_folder(str(name), archive, factors)
    return Stored(read_record(folder), folder)
