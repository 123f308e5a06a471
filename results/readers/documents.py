"""Text and JSON files as editors, shells and people save them, read within stated limits."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from roofcal.results.errors import InputError

MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_DEPTH = 64

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = (
    ((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"), "is a workbook or a zip file. Save the sheet as CSV."),
    ((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"), "is compressed. Unpack it first."),
    ((b"PAR1",), "is a Parquet file. Convert it to CSV."),
    ((b"version https://git-lfs",), "is a Git LFS pointer. Fetch the file with `git lfs pull`."),
)
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """The whole file, which may be a pipe."""
    try:
        with path.open("rb") as file:
            # Asking for the limit at once would set that much memory aside for every small file.
            size = os.fstat(file.fileno()).st_size if path.is_file() else max_bytes
            data = file.read(min(size or max_bytes, max_bytes) + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes // 2**20} MiB. Check that it is the right file.")
    return data


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {(error.strerror or str(error)).lower()}. Check the path.")


def encoding_of(head: bytes, path: Path) -> str:
    """The encoding that a file's first bytes point to."""
    for starts, cause in _NOT_TEXT:
        if head.startswith(starts):
            raise InputError(f"{path} {cause}")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:2] and head[:2] != b"\0\0" and head[:64].count(0) >= len(head[:64]) // 3:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    if b"\0" in head[:1024].rstrip(b"\0"):
        raise InputError(f"{path} is not a text file. Check that it is the right file.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"  # what Excel on Windows writes as plain "CSV"
    return "utf-8-sig"


def read_text(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    """The file's text, with plain newlines and no byte-order mark."""
    data = read_bytes(path, max_bytes)
    text = data.decode(encoding_of(data, path), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a\0")
    return _FENCE.sub("", text) if text.lstrip().startswith("```") else text  # pasted from Markdown


def parse_json(text: str, source: object, first_line: int = 1) -> Any:
    """JSON, with the comments and trailing commas that people add. `source` names the file in messages."""
    if not text.strip():
        raise InputError(f"{source} is empty. Check that it was saved in full.")
    try:
        try:
            value = _DECODER.decode(text)
        except json.JSONDecodeError:
            value = _DECODER.decode(_LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{source}, {where}: not valid JSON ({cause}). Correct the file there.") from None
    except RecursionError:
        raise _too_deep(source) from None
    except ValueError as error:
        raise InputError(f"{source}: {str(error).split(':')[0]}. Correct the file.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise _too_deep(source)
    return value


def read_document(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """A file that holds one JSON object."""
    value = parse_json(read_text(path, max_bytes), path)
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Check that it is the right file.")
    return value


def _blank(match: re.Match[str]) -> str:
    """Keeps a string and blanks anything else, so that lines and columns stay where they were."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"the key {key[:40]!r} appears twice with different values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_conflicts)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _too_deep(source: object) -> InputError:
    return InputError(f"{source} nests deeper than the limit of {MAX_DEPTH} levels. Check that it is the right file.")
