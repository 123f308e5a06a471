"""The one reader of CSV, TSV and JSONL tables, however a person or a spreadsheet saved them. Rows are streamed."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from roofcal.results.errors import InputError
from roofcal.results.readers import cells
from roofcal.results.readers.documents import encoding_of, parse_json, read_bytes, read_text, unreadable

MAX_ROWS = 20_000_000
MAX_LINE_CHARS = 8 * 2**20
MAX_TITLE_LINES = 50
MAX_UNSTREAMED_BYTES = 256 * 2**20  # a pipe or a JSON array is held in memory

_DELIMITERS = ",;\t| "
_EMPTY = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"})
_PADDING = " \t\r\n\u00a0\u202f\u200b\ufeff\x1a\0"
_SHEET_ERROR = re.compile(r"#+|#[A-Z/0_]+[!?]|#N/A")
_RULE = re.compile(r"[-=:+| ]{3,}")


def fold(name: str) -> str:
    """A column's name without case or punctuation: `TTFT (ms)` is `ttft_ms`."""
    return re.sub(r"[\W_]", "", name.casefold())


class Row:
    """One row. Columns go by the names given to `Table`; an empty or absent one reads as None."""

    __slots__ = ("cells", "line", "table")

    def __init__(self, table: "Table", line: int, values: list[Any]) -> None:
        self.table, self.line, self.cells = table, line, values

    def value(self, name: str) -> Any:
        """The cell as stored: text in a CSV, any JSON value in a JSONL."""
        place = self.table.places.get(name)
        return None if place is None else self.cells[place]

    def text(self, name: str) -> str | None:
        value = self.value(name)
        text = "" if value is None else str(value).strip(_PADDING)
        if text.startswith('="') and text.endswith('"'):  # how a spreadsheet is told that a cell is text
            text = text[2:-1]
        text = text.removeprefix("'")
        return None if text.casefold() in _EMPTY else text

    def number(self, name: str, whole: bool = False) -> float | None:
        value = self.value(name)
        if type(value) is str and len(value) < 16 and value.isdecimal():
            return float(value)
        text = self.text(name)
        if text is None:
            return None
        try:
            return cells.to_number(text, self.table.decimal_mark if type(value) is str else lambda: ".", whole)
        except ValueError as error:
            raise self.error(f"{self.table.title(name)} {text[:40]!r} {error}.") from None

    def count(self, name: str) -> int | None:
        value = self.number(name, whole=True)
        return None if value is None else int(value)

    def instant(self, name: str) -> tuple[float, bool] | None:
        """A time, and whether it was a date or a clock time (then it is in seconds) or a bare number."""
        text = self.text(name)
        if text is None:
            return None
        if not re.search(r"[:/]|\d-|[A-DF-Za-df-z]|\.\d+\.\d{4}$", text):
            return self.number(name) or 0.0, False
        try:
            return cells.to_instant_s(text, lambda: self.table.day_comes_first(name)), True
        except ValueError as error:
            raise self.error(f"{self.table.title(name)} {text[:40]!r} {error}.") from None

    def error(self, message: str) -> InputError:
        return InputError(f"{self.table.path}, line {self.line}: {message}")


class Table:
    """A table file, to iterate over. `columns` maps each name that the caller uses to its other spellings.

    `header` holds the file's own column names, and `places` the position of each column that was recognised.
    """

    def __init__(
        self, path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str] = (), max_rows: int = MAX_ROWS
    ) -> None:
        self.path, self._columns, self._max_rows = path, columns, max_rows
        self._held = None if path.is_file() else read_bytes(path, MAX_UNSTREAMED_BYTES)
        self._day_first: dict[str, bool | None] = {}
        with self._open_bytes() as file:
            self._encoding = encoding_of(file.read(2**20), path)
        head = list(islice(self._lines(), MAX_TITLE_LINES))
        first = next((text for line in head if (text := line.strip(_PADDING)) and not text.startswith(("#", "//"))), "")
        if not first:
            raise InputError(f"{path} is empty. It needs a header and at least one row.")
        self.is_json = bool(re.match(r"\{|\[\s*(\{|$)", first))
        self._is_array = self.is_json and first.startswith("[")
        self._delimiter, self._header_line = ",", 0
        self.header = self._json_header() if self.is_json else self._find_header(head)
        self.places = self._match(self.header)
        self._check_header(required)

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[Row]:
        rows = self._json_rows() if self.is_json else self._csv_rows()
        for count, (line, values) in enumerate(rows):
            if count == self._max_rows:
                raise InputError(f"{self.path} has over {self._max_rows:,} rows, which is the limit. Split it.")
            yield Row(self, line, values)

    def title(self, name: str) -> str:
        """The column's name as the file spells it."""
        return self.header[self.places[name]] if name in self.places else name

    def decimal_mark(self) -> str | None:
        return self._decimal_mark

    def day_comes_first(self, name: str) -> bool | None:
        if name not in self._day_first:
            self._day_first[name] = cells.day_comes_first(row.text(name) or "" for row in self)
        return self._day_first[name]

    @cached_property
    def _decimal_mark(self) -> str | None:
        # Versions such as 0.11 are text, and say nothing of how numbers are written.
        names = [name for name in self.places if "version" not in name]
        rows = islice(self, 100_000)
        seen = cells.decimal_mark(cell for row in rows for name in names if isinstance(cell := row.value(name), str))
        return seen or ("." if self._delimiter != ";" else None)

    def _open_bytes(self) -> BinaryIO:
        try:
            return self.path.open("rb") if self._held is None else io.BytesIO(self._held)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _lines(self) -> Iterator[str]:
        file: TextIO
        with io.TextIOWrapper(self._open_bytes(), self._encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    limit = f"{MAX_LINE_CHARS:,} characters"
                    raise InputError(f"{self.path}, line {number}: over the limit of {limit}. Put one row on a line.")
                yield "\n" if line.startswith("```") else line  # pasted from Markdown

    def _match(self, header: Sequence[str]) -> dict[str, int]:
        """Where a file has several spellings of one column, the earliest in `columns` wins."""
        folded = {fold(title): place for place, title in reversed(list(enumerate(header)))}
        places = {}
        for name, spellings in self._columns.items():
            found = [folded[key] for key in map(fold, (name, *spellings)) if key in folded]
            if found:
                places[name] = found[0]
        return places

    def _find_header(self, head: list[str]) -> list[str]:
        """The line and delimiter that show the most known columns. Titles may stand above it."""
        best: list[str] = []
        most = -1
        for number, line in enumerate(head, 1):
            for delimiter in _DELIMITERS if line.strip(_PADDING) else "":
                try:
                    fields = next(csv.reader([line[:65536].rstrip()], delimiter=delimiter, skipinitialspace=True))
                except csv.Error:
                    continue
                titles = [field.strip(_PADDING) for field in fields]
                known = len(self._match(titles))
                if delimiter == " " and known * 2 < len(titles):  # a sentence that mentions some columns
                    continue
                if known > most:
                    best, most, self._delimiter, self._header_line = titles, known, delimiter, number
        return best

    def _check_header(self, required: Sequence[str]) -> None:
        if missing := [name for name in required if name not in self.places]:
            found = ", ".join(title[:30] for title in self.header[:20] if title) or "none"
            raise InputError(
                f"{self.path} has no column named {' or '.join(missing)} (found: {found}). Add or rename it."
            )
        folded = [fold(title) for title in self.header]
        for place in self.places.values():
            if not self.is_json and folded.count(folded[place]) > 1:
                raise InputError(
                    f"{self.path}, line {self._header_line}: two columns are named {self.header[place]}. Remove one."
                )

    def _csv_rows(self) -> Iterator[tuple[int, list[Any]]]:
        csv.field_size_limit(MAX_LINE_CHARS)
        lines = islice(self._lines(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        width, line = len(self.header), self._header_line + 1
        while True:
            try:
                values = next(reader, None)
            except csv.Error as error:
                raise InputError(f"{self.path}, line {line}: {error}. Check the quotes.") from None
            if values is None:
                return
            start, line = line, self._header_line + reader.line_num + 1
            if line - start > 1 and any(
                value.count(self._delimiter) >= width - 1 > 0 and "\n" in value for value in values
            ):
                raise InputError(f"{self.path}, line {start}: a quote is not closed. Close or remove it.")
            if not (len(values) == width and values[0][:1].isdigit()) and self._is_filler(values):
                continue
            if len(values) > width and "".join(values[width:]).strip(_PADDING):
                raise InputError(
                    f"{self.path}, line {start}: {len(values)} cells under {width} columns. "
                    f"Put quotes around any cell that holds a {self._delimiter!r}."
                )
            yield start, values if len(values) == width else (values + [""] * width)[:width]

    def _is_filler(self, values: list[str]) -> bool:
        """A blank row, a comment, a rule, or the header again where two files were joined."""
        joined = "".join(values).strip(_PADDING)
        if not joined or _RULE.fullmatch(joined) or values[0].startswith(("# ", "//")):
            return True
        commented = values[0].startswith("#") and not _SHEET_ERROR.fullmatch(values[0].strip())
        if commented and (len(values) != len(self.header) or 0 in self.places.values()):
            return True
        return [value.strip(_PADDING) for value in values] == self.header

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row of a JSONL with its line. In a JSON array, a row's position stands for its line."""
        if self._is_array:
            text = read_text(self.path, MAX_UNSTREAMED_BYTES) if self._held is None else "".join(self._lines())
            rows: Iterator[tuple[int, Any]] = enumerate(parse_json(text, self.path), 1)
        else:
            lines = ((number, line.strip(_PADDING)) for number, line in enumerate(self._lines(), 1))
            rows = (
                (number, parse_json(line.removesuffix(","), self.path, number))
                for number, line in lines
                if line and not line.startswith(("#", "//"))
            )
        for number, row in rows:
            if not isinstance(row, dict):
                shown = json.dumps(row)[:40]
                raise InputError(f"{self.path}, line {number}: {shown} is not a JSON object. Put one on each line.")
            yield number, row

    def _json_header(self) -> list[str]:
        titles: dict[str, str] = {}
        for _, row in islice(self._objects(), 1000):
            for key in row:
                titles.setdefault(fold(key), key)
        return list(titles.values())

    def _json_rows(self) -> Iterator[tuple[int, list[Any]]]:
        titles = set(self.header)
        for number, row in self._objects():
            if row.keys() <= titles:
                yield number, [row.get(title) for title in self.header]
            else:
                folded = {fold(key): value for key, value in row.items()}
                yield number, [folded.get(fold(title)) for title in self.header]
