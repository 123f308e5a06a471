"""`record.json` as bytes: encoding, decoding, the version check and the checksums."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json, read_bytes
from roofcal.results.schema.record import FORMAT_VERSION, Record

MANIFEST = "record.json"
REPORT = "report.html"
MAX_MANIFEST_BYTES = 128 * 2**20


class _Version(msgspec.Struct):
    format_version: int


def to_plain(value: Any) -> Any:
    """Convert paths and numpy values for msgspec."""
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise NotImplementedError(f"cannot store a {type(value).__name__}")


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_checksum(data: bytes) -> str:
    """Hash the manifest's values, so that reformatting the file does not change its checksum."""
    fields = json.loads(data)
    fields.get("checksums", {}).pop(MANIFEST, None)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def encode(record: Record) -> bytes:
    """Encode a record as JSON, and set its own checksum."""
    record.checksums[MANIFEST] = manifest_checksum(_dump(record))
    return msgspec.json.format(_dump(record), indent=1) + b"\n"


def _dump(record: Record) -> bytes:
    try:
        return msgspec.json.encode(record, enc_hook=to_plain)
    except UnicodeEncodeError:  # a file name or an argument that was not UTF-8
        text = json.dumps(msgspec.to_builtins(record, enc_hook=to_plain), ensure_ascii=False)
        return msgspec.json.encode(json.loads(text.encode(errors="replace")))


def read_manifest(folder: Path) -> bytes:
    """Read the manifest's bytes, and check that this release knows its format version."""
    path = folder / MANIFEST
    data = read_bytes(path, MAX_MANIFEST_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(data, type=_Version).format_version
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise damaged(path, error) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this roofcal reads up to {FORMAT_VERSION}. Upgrade roofcal."
        )
    if version < 1:
        raise damaged(path, f"format version {version} never existed")
    return data


def read_record(folder: Path) -> Record:
    data = read_manifest(folder)
    try:
        try:
            return msgspec.json.decode(data, type=Record)
        except msgspec.ValidationError:
            fields = parse_json(data.decode(), folder / MANIFEST)
            return msgspec.convert(_with_nans(fields, inspect.type_info(Record)), Record, strict=False)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise damaged(folder / MANIFEST, error) from None


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged or not a roofcal record ({cause}). Restore it from a copy.")


def _with_nans(value: Any, kind: inspect.Type) -> Any:
    """Restore NaN where JSON wrote null for a float, so that one such figure does not lose the record."""
    if value is None:
        return math.nan if isinstance(kind, inspect.FloatType) else None
    if isinstance(kind, inspect.UnionType):
        return _with_nans(value, kind.types[0])
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        return value | {f.name: _with_nans(value[f.name], f.type) for f in kind.fields if f.name in value}
    if isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return [_with_nans(item, kind.item_type) for item in value]
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {key: _with_nans(item, kind.value_type) for key, item in value.items()}
    return value
