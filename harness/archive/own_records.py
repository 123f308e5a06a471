"""Import records that roofcal made elsewhere: from a folder, a record.json, or a zip or tar file."""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

from roofcal.harness.archive.verify import verify
from roofcal.results.errors import InputError
from roofcal.results.report.pages import record_report
from roofcal.results.store.archive import Stored, sample_files
from roofcal.results.store.manifest import MANIFEST, REPORT, read_record

MAX_BYTES = 16 * 2**30  # unpacked
MAX_FILES = 100_000

_PACKED = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_FOLDER_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def holds_records(path: Path) -> bool:
    """Say whether a path holds roofcal's records, and not another tool's result."""
    return path.is_dir() or path.name in (MANIFEST, REPORT) or path.name.lower().endswith(_PACKED)


def import_records(paths: Sequence[Path], archive: Path) -> list[tuple[Stored, bool]]:
    """Copy records into the archive under their own ids, and say of each whether it is new there.

    All are verified before any is added. One that the archive already has is left as it is.
    """
    with _staging(archive) as staging:
        staged: dict[str, Stored] = {}
        for number, path in enumerate(paths):
            for folder, origin in _stage(path, staging / str(number)):
                stored = _verified(folder, origin)
                for twin in (staged.setdefault(stored.record.id, stored).folder, archive / stored.record.id):
                    if twin.exists() and read_record(twin).checksums != stored.record.checksums:
                        raise InputError(f"{origin} and another record differ, but share the id {stored.record.id}.")
        imported = []
        for name, stored in staged.items():
            if is_new := not (archive / name).exists():
                # No checksum covers the report, so it is rendered again here.
                (stored.folder / REPORT).write_bytes(record_report(stored.record).encode(errors="replace"))
                stored.folder.rename(archive / name)
            imported.append((Stored(stored.record, archive / name), is_new))
        return imported


@contextmanager
def _staging(archive: Path) -> Iterator[Path]:
    """Open a hidden folder in the archive, from which a record moves into place in one step."""
    try:
        archive.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".import-", dir=archive) as folder:
            yield Path(folder)
    except OSError as error:
        cause = str(error.strerror or error).lower()
        raise InputError(f"cannot import {error.filename or 'the records'}: {cause}. Check the path.") from None


def _verified(folder: Path, origin: str) -> Stored:
    if not (found := verify(folder)).ok:
        problem = found.problems[0].replace(str(folder), origin).rstrip(".")
        raise InputError(
            f"{origin} cannot be imported: {problem}. Import the record's whole folder, as it was written."
        )
    record = read_record(folder)
    if not _FOLDER_NAME.fullmatch(record.id):
        raise InputError(f"{origin} has the id {record.id[:60]!r}, which roofcal never gives.")
    return Stored(record, folder)


def _stage(path: Path, staging: Path) -> list[tuple[Path, str]]:
    """Copy each record under `path` to a numbered folder, so that no name from outside becomes a path here."""
    folders: dict[str, Path] = {}
    total = 0
    try:
        for count, (origin, name, size, source) in enumerate(_files(path), 1):
            if (total := total + size) > MAX_BYTES or count > MAX_FILES:
                limit = f"{MAX_BYTES >> 30} GiB or {MAX_FILES:,} files"
                raise InputError(f"{path} is over the limit of {limit}. Import it in parts.")
            folder = folders.setdefault(origin, staging / str(len(folders)))
            folder.mkdir(parents=True, exist_ok=True)
            with source, (folder / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"cannot unpack {path}: {' '.join(str(error).split())[:120]}. Download it again.") from None
    found = [(folder, origin) for origin, folder in folders.items() if (folder / MANIFEST).is_file()]
    if not found:
        raise InputError(f"{path} holds no {MANIFEST}. For another tool's results, name the files themselves.")
    return found


def _files(path: Path) -> Iterator[tuple[str, str, int, IO[bytes]]]:
    """Yield each plain file's folder, name, size and contents. Links and hidden files are no part of a record."""
    if path.is_dir() or not path.name.lower().endswith(_PACKED):
        manifests = sorted(path.rglob(MANIFEST)) if path.is_dir() else [path.with_name(MANIFEST)]
        for manifest in manifests:
            for file in (manifest, *sample_files(manifest.parent)):
                if file.parent == manifest.parent and not file.is_symlink():
                    yield str(file.parent), file.name, file.stat().st_size, file.open("rb")
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for item in zipped.infolist():
                if not item.is_dir() and (place := _place(path, item.filename)):
                    yield *place, item.file_size, zipped.open(item)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and (place := _place(path, member.name)) and (source := tar.extractfile(member)):
                    yield *place, member.size, source


def _place(packed: Path, member: str) -> tuple[str, str] | None:
    inside = PurePosixPath(member.replace("\\", "/"))
    return (f"{packed}:{inside.parent}", inside.name) if inside.name and not inside.name.startswith(".") else None
