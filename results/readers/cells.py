"""Parse numbers and dates as spreadsheets write them. An ambiguous cell is settled by other cells, or refused."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

_SPACING = re.compile("(?<=\\d)[ '_\u00a0\u202f\u2009\u2019](?=\\d{3}(?!\\d))")
_ONE_READING = re.compile(r"(?![1-9]\d{0,2}\.\d{3}$)\d{1,20}\.\d+")  # most cells, which take a short cut
_TWO_READINGS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_WHOLE_TIME = re.compile(r"\d:\d\d:\d\d|\d[/.-]\w+[/.-]\d|\d\W+[A-Za-z]+\W+\d{4}|[a-z]\W+\d+\W+\d{4}")


def _marks(text: str) -> list[str]:
    """List the decimal marks under which the text is a number."""
    return [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Find the decimal mark of the first cell that has only one reading."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(marks := _marks(_SPACING.sub("", cell.strip()))) == 1:
            return marks[0]
    return None


def column_mark(cells: Iterable[str], is_count: bool) -> str | None:
    """Find one column's decimal mark. None for the likes of 500 and 1.000, where the dot may mark thousands.

    Whatever writes decimals with bare whole numbers among them also drops trailing zeros.
    """
    has_whole, is_padded = False, is_count
    for cell in cells:
        if mark := "." if cell.isdecimal() and len(cell) > 3 and not is_count else decimal_mark([cell]):
            return mark
        has_whole |= cell.isdecimal()
        is_padded |= "." in cell and cell.endswith("0")
    return None if has_whole and is_padded else "."


def to_number(text: str, mark: Callable[[], str | None], whole: bool = False) -> float:
    """Parse a finite number. `mark` gives the file's decimal mark, and is asked only about the likes of 1,024."""
    if _ONE_READING.fullmatch(text) and not whole:
        return float(text)
    text = _SPACING.sub("", text).replace("\u2212", "-")
    chosen = next(iter(_marks(text)), None)
    if (match := _TWO_READINGS.fullmatch(text)) and not (chosen := mark()):
        if not whole or text.endswith("000"):
            large, small = text.replace(match[1], ""), float(text.replace(",", "."))
            raise ValueError(f"could be {large} or {small:g}. Remove the thousands separators, or else write {text}0")
        chosen = "," if match[1] == "." else "."  # only one reading is whole
    if not chosen or not any(map(str.isdigit, text.lower().partition("e")[0])):
        raise ValueError("is not a number. Write the figure alone, such as 12.5")
    if not math.isfinite(value := float(text.replace("," if chosen == "." else ".", "").replace(",", "."))):
        raise ValueError("is too large. Correct it")
    if whole and not value.is_integer():
        raise ValueError("is not a whole number. Correct it")
    return value


def day_comes_first(cells: Iterable[str]) -> bool | None:
    """Say whether dates such as 01/02/2024 lead with the day. None if it matters and no cell shows it."""
    dates = set()
    for cell in cells:
        if match := _DAY_AND_MONTH.search(cell) if not cell.strip()[:4].isdigit() else None:
            if int(match[1]) > 12 or int(match[3]) > 12 or match[2] == ".":
                return int(match[3]) <= 12
            dates.add(match[0])
    return False if len(dates) <= 1 else None  # within one date, both readings give the same differences


def to_instant_s(text: str, day_first: Callable[[], bool | None], zones: set[str]) -> float:
    """Parse a date into seconds since 1970, in UTC unless it has an offset, or a bare h:mm:ss into seconds.

    A name such as CST has no one offset, so `zones` collects a column's names, which must all be the same.
    """
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    try:
        moment = datetime.fromisoformat(text)  # 100 times as fast as dateutil
    except ValueError:
        from dateutil.parser import parse

        if (order := day_first() if not text[:4].isdigit() and _DAY_AND_MONTH.search(text) else False) is None:
            raise ValueError("could lead with the day or the month. Write dates as 2024-02-01 13:05:00") from None

        def zone(name: str | None, offset_s: int | None) -> int:
            if name or offset_s:
                zones.add(name if name and offset_s is None else "UTC")
            return offset_s or 0

        try:
            # dateutil would take GMT-0700 for seven hours ahead, as POSIX does.
            whole = re.sub(r"\u202f|(GMT|UTC)(?=[+-])", " ", text) if _WHOLE_TIME.search(text) else ""
            moment = parse(whole, default=datetime(2000, 1, 1), dayfirst=order, tzinfos=zone)
        except (ValueError, OverflowError):
            raise ValueError("is not a time. Write seconds, or a date such as 2024-02-01 13:05:00") from None
        if len(zones) > 1:
            names = " and ".join(sorted(zones))
            raise ValueError(f"mixes the time zones {names}. Write each as an offset, such as -08:00") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
