"""Read a user's table a row at a time: CSV and its kin, JSONL or a JSON array (all plain or gzipped), or Parquet."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from roofcal.results.errors import InputError
from roofcal.results.readers import cells, documents
from roofcal.results.readers.documents import COMMENT_STARTS, PADDING
from roofcal.results.schema.findings import Notice

MAX_ROWS = 20_000_000
MAX_LINE_CHARS = 8 * 2**20
MAX_COLUMNS = 1_000
MAX_TITLE_LINES = 50
MAX_UNSTREAMED_BYTES = 256 * 2**20  # a pipe or a JSON array is held in memory
MAX_TEXT_ARRAY_BYTES = 2**30  # data sets of conversations, such as ShareGPT, come as one large array

_CHUNK_ROWS = 10_000
_SAMPLE_ROWS = 100_000
_INT64 = range(-(2**63), 2**63)
_SPARE_COLUMNS = 8  # read past the header's last, where a row may have empty cells but no others
_EMPTY = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"})
_FILLER = re.compile(r"|[-=:+| ]{3,}|(# |//|```).*", re.DOTALL)
_SHEET_ERROR = re.compile(r"#+|#[A-Z/0_]+[!?]|#N/A")
_NOT_A_NUMBER = re.compile(r"[:/]|\d-|[A-DF-Za-df-z]|\.\d+\.\d{4}$")
_OPEN_QUOTE = "a quote is not closed. Close or remove it."
_STRAY_QUOTE = (
    'a quote is not closed at the end of its cell. Quote the whole cell and double the quotes in it ("""Hamlet"" is"), '
    "or save the file as JSONL."
)
_QUOTE_IT = "Put quotes around any cell that holds the delimiter."


def fold(name: str) -> str:
    """Strip case and punctuation from a column's name, so that `TTFT (ms)` matches `ttft_ms`."""
    return re.sub(r"[\W_]", "", name.casefold())


def listed(names: Collection[str]) -> str:
    """List column names for a message, cut short where they are long or many."""
    more = f" and {len(names) - 100:,} more" if len(names) > 100 else ""
    return ", ".join(name[:40] for name in islice(names, 100)) + more


@dataclass(slots=True)
class Row:
    """One row. Columns go by the names given to `Table`; an empty or absent one reads as None."""

    table: "Table"
    line: int
    cells: list[Any]

    def value(self, name: str) -> Any:
        """Return the cell as stored: text in a CSV, any value in JSON or Parquet."""
        place = self.table.places.get(name)
        return None if place is None else self.cells[place]

    def text(self, name: str) -> str | None:
        value = self.value(name)
        # An apostrophe, or ="...", marks a cell as text for a spreadsheet.
        text = "" if value is None else str(value).strip(PADDING).removeprefix("'").replace(";'", ";")
        text = text[2:-1] if text.startswith('="') and text.endswith('"') else text
        return None if text.casefold() in _EMPTY else text

    def number(self, name: str, whole: bool = False) -> float | None:
        value = self.value(name)
        if (type(value) is str and len(value) < 16 and value.isdecimal()) or (type(value) is int and value in _INT64):
            return float(value)
        if type(value) is float and not whole and math.isfinite(value):
            return value
        if (text := self.text(name)) is None:
            return None
        try:
            return cells.to_number(
                text, lambda: self.table.decimal_mark(name, text, whole) if type(value) is str else ".", whole
            )
        except ValueError as error:
            raise self.error(f"{self.table.title(name)} {text[:40]!r} {error}.") from None

    def count(self, name: str) -> int | None:
        value = self.number(name, whole=True)
        return None if value is None else int(value)

    def instant(self, name: str) -> tuple[float, bool] | None:
        """Parse a time. Returns seconds and True for a date or a clock time, or else the bare number and False."""
        if type(value := self.value(name)) in (int, float) and abs(value) < math.inf:  # as JSON and Parquet hold it
            return self.number(name) or 0.0, False
        if (text := self.text(name)) is None:
            return None
        if text.isdecimal() or not _NOT_A_NUMBER.search(text):
            return self.number(name) or 0.0, False
        try:
            return cells.to_instant_s(text, lambda: self.table.day_comes_first(name), self.table.zones), True
        except ValueError as error:
            raise self.error(f"{self.table.title(name)} {text[:40]!r} {error}.") from None

    def error(self, message: str) -> InputError:
        return self.table.error(self.line, message)


class Table:
    """A table file, to iterate over. `columns` maps each name that the caller uses to its other spellings.

    `header` holds the file's own column names, and `places` the position of each column that was recognised.
    With `free_text`, cells may hold anything, so that no row of a CSV is taken for a comment or for an open quote.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Sequence[str]],
        required: Sequence[str] = (),
        max_rows: int = MAX_ROWS,
        *,
        free_text: bool = False,
    ) -> None:
        self.path, self._columns, self._max_rows, self._free_text = path, columns, max_rows, free_text
        self._piped = None if path.is_file() else documents.read_bytes(path, MAX_UNSTREAMED_BYTES)
        self.day_comes_first = cache(lambda name: cells.day_comes_first(row.text(name) or "" for row in self))
        self._column_mark = cache(
            lambda name, whole: cells.column_mark((row.text(name) or "" for row in islice(self, _SAMPLE_ROWS)), whole)
        )
        self.zones: set[str] = set()  # of the dates read so far
        self._commented: dict[str, None] = {}
        self._form, self._delimiter, self._header_line = "csv", ",", 0
        self._form = "parquet" if path.suffix.lower() in (".parquet", ".pq") else self._text_form()
        self.is_csv = self._form == "csv"
        self.header = self._csv_header() if self.is_csv else self._keys()
        self.places = self._match(self.header)
        if missing := [name for name in required if name not in self.places]:
            found = listed([title for title in self.header if title]) or "none"
            fix = "Add or rename it" if self.places else "Save the sheet as CSV, with a header row"
            raise InputError(f"{path} has no column named {' or '.join(missing)} (found: {found}). {fix}.")
        for title in map(self.title, self.places):
            if [fold(other) for other in self.header].count(fold(title)) > 1:
                raise self.error(self._header_line, f"two columns are named {title}. Remove one.")

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[Row]:
        return self._limited(self._csv_rows() if self.is_csv else self._object_rows())

    def title(self, name: str) -> str:
        """Return the column's name as the file spells it."""
        return self.header[self.places[name]] if name in self.places else name

    def unused(self, *ignored: str) -> list[str]:
        """Name the columns that were not recognised, and those in `ignored`. Empty unnamed ones do not count."""
        used = {place for name, place in self.places.items() if name not in ignored}
        return [
            title or f"column {place + 1}"
            for place, title in enumerate(self.header)
            if place not in used and (title or any(row.cells[place] for row in islice(self, 100)))
        ]

    def commented_rows(self) -> Iterator[Notice]:
        """Name the comments read so far that hold figures, since they may be rows with a label such as #1."""
        if self._commented:
            message = f"Rows of {self.path.name} that start with # were left out (lines {listed(self._commented)})."
            yield Notice("trace_rows_skipped", f"{message} Remove the # to use them.")

    def check_quotes(self) -> None:
        """Refuse text after a closing quote, where pandas would drop the quotes and join the rows between them."""
        padding = re.compile(rf'"\s+(?={re.escape(self._delimiter)}|$)')
        lines = (padding.sub('"', line) for _, line in islice(self._lines(), self._header_line, None))
        csv.field_size_limit(MAX_TEXT_ARRAY_BYTES)
        reader, done = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True), 0
        try:
            for _ in reader:
                done = reader.line_num
        except csv.Error:
            raise self.error(self._header_line + done + 1, _STRAY_QUOTE) from None

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, {'row' if self._form in ('array', 'parquet') else 'line'} {line}: {message}")

    def decimal_mark(self, name: str, text: str, whole: bool) -> str | None:
        """Find the decimal mark for a cell such as 1,024 or 1.024. None where nothing in the file settles it."""
        is_count = whole or name.endswith("_tokens")
        is_usual = (self._delimiter == "," and not whole) or (is_count and "," in text and self._delimiter != ";")
        mark = self._seen_mark or ("." if is_usual else None)
        return self._column_mark(name, is_count) if mark == "." and "." in text else mark

    @cached_property
    def _seen_mark(self) -> str | None:
        # Versions such as 0.11 are text, and say nothing of how numbers are written.
        names = [name for name in self.places if "version" not in name]
        rows = islice(self, _SAMPLE_ROWS)
        return cells.decimal_mark(cell for row in rows for name in names if isinstance(cell := row.value(name), str))

    def _limited(self, rows: Iterator[Any]) -> Iterator[Any]:
        yield from islice(rows, self._max_rows)
        if next(rows, None):
            raise InputError(f"{self.path} has over {self._max_rows:,} rows, which is the limit. Split it.")

    def _match(self, header: Sequence[str]) -> dict[str, int]:
        """Find the known columns. Where a file has several spellings of one, the earliest in `columns` wins."""
        folded = {fold(title): place for place, title in reversed(list(enumerate(header)))}
        found = {
            name: [key for key in map(fold, (name, *more)) if key in folded] for name, more in self._columns.items()
        }
        return {name: folded[keys[0]] for name, keys in found.items() if keys}

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        with documents.opened(self.path) if self._piped is None else nullcontext(io.BytesIO(self._piped)) as file:
            # The sample ends with a whole line and at an even length, so that it cuts no character in two.
            sample, line_end = file.read(2**20), file.readline(MAX_LINE_CHARS)
            encoding = documents.encoding_of(sample + line_end + b" " * (len(line_end) % 2), self.path)
            file.seek(0)
            try:
                yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
            except UnicodeDecodeError as error:  # UTF-16, past the sample
                raise InputError(f"{self.path} is damaged ({error.reason}). Save it again, in UTF-8.") from None

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._text() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARS:
                    raise self.error(number, f"over the limit of {MAX_LINE_CHARS:,} characters. Put one row on a line.")
                yield number, line

    def _text_form(self) -> str:
        self._head = [line.strip(PADDING.replace("\t", "")) for _, line in islice(self._lines(), MAX_TITLE_LINES)]
        if not (first := "".join(line.strip()[:80] for line in self._head if not line.startswith(COMMENT_STARTS))):
            raise InputError(f"{self.path} is empty. It needs a header and at least one row.")
        return "jsonl" if first[0] == "{" else "array" if re.match(r"\[\s*(\{|$)", first) else "csv"

    def _csv_header(self) -> list[str]:
        """Choose the line and the delimiter that show the most known columns, since titles may stand above."""
        best: list[str] = []
        for number, line in enumerate(self._head, 1):
            for delimiter in ",;\t| " if line else "":
                fields = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True))
                known = len(self._match(titles := [field.strip(PADDING) for field in fields]))
                is_sentence = delimiter == " " and (self._free_text or known * 2 < len(titles))
                if not best or (known > len(self._match(best)) and not is_sentence):
                    best, self._delimiter, self._header_line = titles, delimiter, number
        return best

    def _csv_records(self) -> Iterator[list[str]]:
        import pandas as pd

        with self._text() as file:
            for _ in range(self._header_line):
                file.readline()
            try:
                for chunk in pd.read_csv(
                    file,
                    sep=self._delimiter,
                    names=range(len(self.header) + _SPARE_COLUMNS),
                    dtype=object,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    encoding_errors="surrogateescape",
                    chunksize=_CHUNK_ROWS,
                ):
                    yield from chunk.to_numpy().tolist()
            except pd.errors.ParserError as error:
                at = re.search(r"(row|line) (\d+)", str(error))
                line = self._header_line + (int(at[2]) + (at[1] == "row") if at else 1)
                raise self.error(line, _OPEN_QUOTE if "EOF" in str(error) else f"too many cells. {_QUOTE_IT}") from None

    def _csv_rows(self) -> Iterator[Row]:
        width, next_line = len(self.header), self._header_line + 1
        for record in self._csv_records():
            values, joined = record[:width], "".join(record)
            line, next_line = next_line, next_line + 1 + joined.count("\n")
            if (
                "\n" in joined
                and not self._free_text
                and any("\n" in cell and cell.count(self._delimiter) >= width - 1 > 0 for cell in values)
            ):
                raise self.error(line, _OPEN_QUOTE)
            if not joined[:1].isdigit() and self._is_filler(values, joined):
                if joined.lstrip().startswith("#") and any(cell[:1].isdigit() for cell in values[1:]):
                    self._commented[str(line)] = None
                continue
            if "".join(record[width:]).strip(PADDING):
                count = max(place for place, cell in enumerate(record, 1) if cell)
                raise self.error(line, f"{count} cells under {width} columns. {_QUOTE_IT}")
            yield Row(self, line, values)

    def _is_filler(self, values: list[str], joined: str) -> bool:
        """Recognise a blank row, a rule, a comment, or the header again where two files were joined."""
        if self._free_text:
            return joined.strip(PADDING) in ("", "```") or values == self.header
        is_comment = values[0].startswith("#") and not _SHEET_ERROR.fullmatch(values[0].strip())
        return (
            bool(_FILLER.fullmatch(joined.strip(PADDING)))
            or (is_comment and (0 in self.places.values() or not values[-1]))
            or [value.strip(PADDING) for value in values] == self.header
        )

    def _objects(self, *, check_keys: bool = False) -> Iterator[tuple[int, Any]]:
        """Yield each row of JSON or Parquet, with its line or else its position."""
        if self._form == "parquet":
            import pyarrow.parquet

            try:
                batches = pyarrow.parquet.ParquetFile(self.path).iter_batches(_CHUNK_ROWS)
                yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
            except (OSError, pyarrow.ArrowException) as error:
                raise InputError(f"cannot read {self.path} as Parquet: {error}") from None
        elif self._form == "array":
            most = MAX_TEXT_ARRAY_BYTES if self._free_text else MAX_UNSTREAMED_BYTES
            with self._text() as file:
                text = file.read(most + 1)
            if len(text) > most:
                raise InputError(
                    f"{self.path} is over the limit of {most >> 20} MiB for a JSON array. Save it as JSONL."
                )
            rows = documents.parse_json(text := text.strip("\ufeff\x1a\0"), self.path)
            if check_keys:
                documents.refuse_repeated_keys(text, rows, self.path)
            yield from enumerate(rows, 1)
        else:
            yield from documents.parse_json_lines(self._lines(), self.path, check_keys)

    def _keys(self) -> list[str]:
        """List the keys of all rows, so that one that appears late in the file is not missed."""
        keys: dict[str, Any] = {}
        for number, row in self._limited(self._objects(check_keys=True)):
            if not isinstance(row, dict):
                raise self.error(number, f"{str(row)[:40]} is not a JSON object. Put one on each line.")
            keys |= row
            if len(keys) > MAX_COLUMNS:
                raise self.error(number, f"the rows have over {MAX_COLUMNS:,} keys between them, which is the limit.")
        first = {fold(key): key for key in reversed(keys)}
        return [key for key in keys if first[fold(key)] == key]

    def _object_rows(self) -> Iterator[Row]:
        titles = set(self.header)
        for number, row in self._objects():
            if not row.keys() <= titles:
                folded = {fold(key): value for key, value in row.items()}
                row = {title: folded.get(fold(title)) for title in titles}
            yield Row(self, number, list(map(row.get, self.header)))
