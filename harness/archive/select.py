"""Choosing records, to list, read or verify them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from roofcal.harness.archive.verify import Verification, read_stored, verify
from roofcal.harness.flags.archive import Filters, VerifyOptions
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.frames import Tabular
from roofcal.results.readers.quantities import parse_seconds
from roofcal.results.schema.record import Kind
from roofcal.results.store.archive import Stored, find_folder, write_output
from roofcal.results.store.catalog import Entry, list_records, read_entry, record_folders
from roofcal.results.store.manifest import MANIFEST


class ResultsListOutput(Tabular):
    _ROWS = "records"

    records: list[Entry]


class ResultsVerifyOutput(Tabular):
    _ROWS = "records"

    ok: bool
    records: list[Verification]


def run_verify(options: VerifyOptions) -> ResultsVerifyOutput:
    archive = options.archive
    folders = [find_folder(name, archive) for name in options.records] or record_folders(archive)
    if not folders:
        raise InputError(f"no records in {archive}. Name a record, or give --archive.")
    checked = [verify(folder) for folder in folders]
    return ResultsVerifyOutput(all(result.ok for result in checked), checked)


def select(filters: Filters) -> list[Entry]:
    """List the records that pass the filters, oldest first. A damaged record passes no filter on conditions."""
    tests = _tests(filters)
    return [entry for entry in list_records(filters.archive) if all(test(entry) for test in tests)]


def read_selected(filters: Filters, names: Sequence[str] = ()) -> tuple[list[Stored], list[str]]:
    """Read the named records, or else the archive, through the filters. Also return why any could not be read."""
    if names:
        tests = _tests(filters)
        return [s for s in read_named(names, filters.archive) if all(test(read_entry(s.folder)) for test in tests)], []
    records, problems = [], []
    for entry in select(filters):
        try:
            records.append(read_stored(Path(entry.path).absolute(), filters.archive))
        except InputError as error:
            problems.append(str(error))
    return records, problems


def read_named(names: Sequence[str], archive: Path) -> list[Stored]:
    """Read records by name, each once. A name may be a list with commas, or a folder that holds records."""
    found: list[Stored] = []
    for text in names:
        for name in [text] if Path(text).exists() or "," not in text else filter(None, text.split(",")):
            folder = Path(name)
            inside = sorted(folder.glob(f"*/{MANIFEST}")) if name and not (folder / MANIFEST).exists() else []
            found += [read_stored(one, archive) for one in [str(path) for path in inside] or [name.strip()]]
    if not found:
        raise InputError("no record was named. See `roofcal results list`.")
    return list({stored.record.id: stored for stored in found}.values())


def save(path: Path, data: bytes) -> None:
    """Write a file that the user asked for, but never over a part of a record."""
    if path.suffix != ".html" and path.exists() and (path.parent / MANIFEST).exists():
        raise InputError(f"{path} lies in a record, which is written once. Give --out another path.")
    try:
        write_output(path, data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {str(error.strerror).lower()}. Give --out another path.") from None


def _tests(filters: Filters) -> list[Callable[[Entry], bool]]:
    tests: list[Callable[[Entry], bool]] = []
    for key in ("gpu", "model", "engine"):
        if (text := getattr(filters, key)) is not None:
            tests.append(_name_test(key, text))
    if filters.label is not None:
        pattern = filters.label.strip().replace("[", "[[]")
        tests.append(lambda entry: entry.label is not None and fnmatchcase(entry.label, pattern))
    if filters.kind is not None:
        kind = filters.kind.lower()
        if kind not in get_args(Kind):
            raise InputError(f"there is no kind {kind[:40]!r}. {did_you_mean(kind, get_args(Kind))}")
        tests.append(lambda entry: entry.kind == kind)
    if filters.since is not None:
        since = _moment(filters.since, "--since", end=False)
        tests.append(lambda entry: entry.created is not None and entry.created >= since)
    if filters.until is not None:
        until = _moment(filters.until, "--until", end=True)
        tests.append(lambda entry: entry.created is not None and entry.created < until)
    return tests


def _name_test(key: str, text: str) -> Callable[[Entry], bool]:
    """Build a filter on a name. A known name means what it does in other commands: `h100` is the SXM GPU alone."""
    from roofcal.calibration.specs.engines import parse_engine
    from roofcal.calibration.specs.gpus import find_gpu
    from roofcal.calibration.specs.models import find_preset

    wanted = text.strip().casefold()
    if key == "gpu":
        with suppress(InputError):
            gpu_id = find_gpu(text).id
            return lambda entry: entry.gpu == gpu_id
    elif key == "engine":
        with suppress(InputError):
            wanted = parse_engine(text)
    elif shape := find_preset(text):
        wanted = shape.name
    return lambda entry: wanted in (getattr(entry, key) or "").casefold()


def _moment(text: str, flag: str, end: bool) -> str:
    """Parse a date or an age into the form of a record's `created`. A bare date at the `end` includes its day."""
    text = text.strip().replace("/", "-")
    try:
        if re.fullmatch(r"[\d.]+ ?[a-z]+", text):
            moment = datetime.now(UTC) - timedelta(seconds=parse_seconds(text, flag, most=1e10))
        else:
            moment = datetime.fromisoformat(text) + timedelta(days=end and len(text) <= 10)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError, InputError):
        raise InputError(
            f"{flag} cannot be {text[:40]!r}. Give a date, such as 2026-03-01, or an age, such as 7d."
        ) from None
    return moment.replace(tzinfo=None).isoformat(timespec="microseconds")
