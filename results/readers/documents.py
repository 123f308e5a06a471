"""Read a user's text and JSON files, plain or gzipped, within stated limits."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyjson5

from roofcal.results.errors import InputError

MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_DEPTH = 64
COMMENT_STARTS = ("#", "//", "```")  # comments, and the fence around text pasted from Markdown
PADDING = " \t\r\n\u00a0\u202f\u200b\ufeff\x1a\0"  # blanks, a byte-order mark, and DOS's end of file

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_COMMENT_LINE = re.compile(r"^[ \t]*(#|```).*", re.MULTILINE)
_FIELD = re.compile(r'(?:#|//).*|/\*[\s\S]*?\*/|"(\w+)"\s*:(?=\s*([^,}\n]{0,40}))|"(?:[^"\\]|\\.)*"', re.ASCII)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open a file for reading, and turn any failure to read it into an `InputError`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot read {path}: {cause.lower()}. Check the path and the file.") from None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a whole file, which may be a pipe."""
    with opened(path) as file:
        data = b"".join(islice(iter(lambda: file.read(2**16), b""), (max_bytes >> 16) + 1))
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB. Check that it is the right file.")
    return data


def encoding_of(data: bytes, path: Path) -> str:
    import charset_normalizer

    if (match := charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()) is None:
        raise InputError(f"{path} is not a text file. Save it as CSV or JSON, in UTF-8.")
    return match.encoding


def read_text(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    """Read a whole file as text, with plain newlines and no byte-order mark."""
    data = read_bytes(path, max_bytes)
    return io.TextIOWrapper(io.BytesIO(data), encoding_of(data, path)).read().lstrip("\ufeff").rstrip("\x1a\0")


def parse_json(text: str, source: object, first_line: int = 1) -> Any:
    """Parse JSON5, which allows comments and trailing commas. `source` names the file in messages."""
    text = _COMMENT_LINE.sub("", text) if "\n" in text else text
    try:
        return pyjson5.decode(text, maxdepth=MAX_DEPTH)
    except pyjson5.Json5NestingTooDeep:
        raise InputError(f"{source} nests deeper than the limit of {MAX_DEPTH} levels. Check the file.") from None
    except pyjson5.Json5DecoderException as error:
        if not text.strip():
            raise InputError(f"{source} is empty. Check that it was saved in full.") from None
        near = re.search(r"near (\d+)", error.message or "")
        is_cut = isinstance(error, pyjson5.Json5EOF) and not re.search("Numeric|string", error.message or "")
        at = int(near[1]) - 1 if near and not is_cut else len(text.rstrip())
        lines = text[:at].split("\n")
        where = f"line {first_line + len(lines) - 1}, column {len(lines[-1]) + 1}"
        problem = "a quote is not closed " if "Unclosed b'string" in (error.message or "") else ""
        cause = "it ends too soon" if is_cut else f"{problem}at {text[at : at + 20]!r}"
        raise InputError(f"{source}, {where}: not valid JSON ({cause}). Correct the file there.") from None


def parse_json_lines(lines: Iterable[tuple[int, str]], source: object, check_keys: bool) -> Iterator[tuple[int, Any]]:
    """Parse numbered lines of JSONL, skipping blanks and comments. With `check_keys`, refuse a repeated key."""
    for number, line in lines:
        if (line := line.strip(PADDING)) and not line.startswith(COMMENT_STARTS):
            value = parse_json(line := line.removesuffix(","), source, number)
            # A line with one `":` for each key repeats none, which spares a trace a second parse.
            if check_keys and isinstance(value, dict) and line.count('":') != len(value):
                refuse_repeated_keys(line, value, f"{source}, line {number}")
            yield number, value


def read_document(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as a config."""
    value = parse_json(text := read_text(path, max_bytes), path)
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Check that it is the right file.")
    refuse_repeated_keys(text, value, path)
    return value


def refuse_repeated_keys(text: str, value: Any, source: object) -> None:
    """Refuse a key that has two values in the text of `value`, since the parser keeps the last in silence."""
    repeated: list[str] = []

    def check(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(kept := dict(pairs)) < len(pairs):
            repeated.extend(key for key, one in pairs if repr(one) != repr(kept[key]))
        return kept

    try:
        json.loads(text, object_pairs_hook=check)
    except ValueError:  # JSON5, whose parser has no such hook
        written = {(key, start.strip()) for key, start in _FIELD.findall(text)}
        kept = _FIELD.findall(json.dumps(value))
        repeated += Counter(key for key, _ in written if key) - Counter(key for key, _ in kept)
    if repeated:
        raise InputError(f"{source}: the key {repeated[0][:40]!r} appears twice with different values. Remove one.")
