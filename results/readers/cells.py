"""Numbers and dates as spreadsheets spell them. A cell with two readings is settled by its neighbours, or refused."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

_SPACING = re.compile("(?<=\\d)[ '_\u00a0\u202f\u2009\u2019](?=\\d{3}(?!\\d))")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


def _marks(text: str) -> list[str]:
    """The decimal marks under which the text is a number."""
    return [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that has only one reading."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(marks := _marks(_SPACING.sub("", cell.strip()))) == 1:
            return marks[0]
    return None


def to_number(text: str, mark: Callable[[], str | None], whole: bool = False) -> float:
    """A finite number. `mark` gives the file's decimal mark, and is asked only about the likes of 1,024 and 1.024."""
    if _PLAIN.fullmatch(text) and not _TWO_READINGS.fullmatch(text):
        value = float(text)
    else:
        value = _spelled(_SPACING.sub("", text).replace("\u2212", "-"), mark, whole)
    if not math.isfinite(value):
        raise ValueError("is too large. Correct it")
    if whole and not value.is_integer():
        raise ValueError("is not a whole number. Correct it")
    return value


def _spelled(text: str, mark: Callable[[], str | None], whole: bool) -> float:
    marks = _marks(text)
    if match := _TWO_READINGS.fullmatch(text):
        chosen = mark()
        if chosen is None and whole and not text.endswith("000"):
            return float(text.replace(match[1], ""))
        if chosen is None:
            raise ValueError(
                f"could be {text.replace(match[1], '')} or {float(text.replace(',', '.')):g}. "
                "Save the file with commas between columns and no thousands separators"
            )
        marks = [chosen]
    try:
        return float(text.replace("," if marks[0] == "." else ".", "").replace(",", "."))
    except (IndexError, ValueError):
        raise ValueError("is not a number. Write the figure alone, such as 12.5") from None


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """Whether dates such as 01/02/2024 lead with the day. None where it matters and no cell tells."""
    dates = set()
    for cell in cells:
        if match := _DAY_AND_MONTH.search(cell) if not cell.strip()[:4].isdigit() else None:
            if int(match[1]) > 12 or int(match[3]) > 12:
                return int(match[1]) > 12
            if match[2] == ".":
                return True
            dates.add(match[0])
    return False if len(dates) <= 1 else None  # within one date, both readings give the same differences


def to_instant_s(text: str, day_first: Callable[[], bool | None]) -> float:
    """A date and time as seconds since 1970, in UTC unless it names a zone; a bare h:mm:ss as seconds."""
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _spelled_date(text, day_first)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _spelled_date(text: str, day_first: Callable[[], bool | None]) -> datetime:
    from dateutil import parser

    order = day_first() if _DAY_AND_MONTH.search(text) and not text[:4].isdigit() else False
    if order is None:
        raise ValueError("could lead with the day or the month. Write dates as 2024-02-01 13:05:00")
    try:
        # dateutil fills what is missing from a default, so two defaults show whether the date was all there.
        first, second = (
            parser.parse(text.replace("\u202f", " "), default=default, dayfirst=order, tzinfos=_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        if first != second and (first.date(), second.day, second.month) != (datetime(2000, 1, 1).date(), 3, 3):
            raise ValueError
        if first != second and not re.search(r"\d:\d\d:\d\d", text):
            raise ValueError
    except (ValueError, OverflowError):
        raise ValueError("is not a time. Write seconds, or a date such as 2024-02-01 13:05:00") from None
    return first


def _zone(name: str | None, offset_s: int | None) -> int:
    """A zone known only by its letters counts as UTC, which leaves differences as they are."""
    return offset_s or 0
