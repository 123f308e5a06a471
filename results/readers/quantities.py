"""Numbers as people type them: `8k`, `1,000`, `30ms`, `70%`, `$2.50`.

Every parser names the flag in its refusal, and takes a plain number too, so that the Python API shares the checks.
"""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TypeVar

from roofcal.results.errors import InputError

Item = TypeVar("Item")

MOST_COUNT = 10**9
MOST_NUMBER = 1e12
MOST_SECONDS = 30 * 86_400.0
MOST_ITEMS = 256
# Anything smaller is a typo, and would overflow whatever divides by it.
_LEAST = Decimal("1e-9")

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?|\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)"
    r" ?(?P<unit>[a-z%]*)",
    re.ASCII,
)
# k is 1,000 in every flag. Ki is there for those who mean 1,024.
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20}
_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-6": ("us",),
        "1e-3": ("ms",),
        "1": ("", "s", "sec", "secs", "second", "seconds"),
        "60": ("m", "min", "mins", "minute", "minutes"),
        "3600": ("h", "hr", "hour", "hours"),
        "86400": ("d", "day", "days"),
    }.items()
    for name in names
}
_SHARES = {"": Decimal(1), "%": Decimal("0.01")}


def parse_count(text: str | float, flag: str, *, allow_zero: bool = False, most: float = MOST_COUNT) -> int:
    """Parse a whole number: `1000`, `1,000`, `8k` (8,000), `8Ki` (8,192), `1e6`, `15T`."""
    example = "a whole number, such as 1000 or 8k"
    value = _read(text, flag, _MULTIPLES, example, allow_zero)
    if value != value.to_integral_value():
        raise InputError(f"{flag} cannot be {_quoted(text)}. Give {example}.")
    _limit(value, text, flag, most, f"{most:,.0f}")
    return int(value)


def parse_number(text: str | float, flag: str, *, allow_zero: bool = False, most: float = MOST_NUMBER) -> float:
    """Parse a rate, a price or the like: `2.5`, `$2.50`, `21,605`, `1.2k`."""
    bare = text.strip().removeprefix("$") if isinstance(text, str) else text
    value = _read(bare, flag, _MULTIPLES, "a number, such as 2.5", allow_zero)
    _limit(value, text, flag, most, f"{most:,.12g}")
    return float(value)


def parse_seconds(text: str | float, flag: str, *, allow_zero: bool = False, most: float = MOST_SECONDS) -> float:
    """Parse a time: `30ms`, `54us`, `2m`, `1h`. A bare number is seconds."""
    value = _read(text, flag, _SECONDS, "a time, such as 30ms, 10s or 2m", allow_zero)
    _limit(value, text, flag, most, f"{most:,.12g} s")
    return float(value)


def parse_share(text: str | float, flag: str, *, allow_zero: bool = False, most: float = 1.0) -> float:
    """Parse a fraction: `0.7` or `70%`."""
    value = _read(text, flag, _SHARES, "a share, such as 0.7 or 70%", allow_zero)
    if float(value) > most >= value / 100 and "%" not in str(text):
        raise InputError(f"{flag} cannot be {_quoted(text)}: it is a share. Did you mean {value:f}%?")
    _limit(value, text, flag, most, f"{most:.0%}")
    return float(value)


def parse_list(text: str, flag: str, parse: Callable[[str, str], Item]) -> list[Item]:
    """Parse comma-separated values. `1,128` is two values, but `1,024` is one, as no value is written 024."""
    items: list[str] = []
    for part in text.strip().removesuffix(",").split(","):
        if items and re.fullmatch(r"0\d\d", part) and re.fullmatch(r"\s*[1-9]\d{0,2}(,\d{3})*", items[-1]):
            items[-1] += f",{part}"
        else:
            items.append(part)
    if len(items) > MOST_ITEMS:
        raise InputError(f"{flag} lists {len(items):,} values. Give at most {MOST_ITEMS}.")
    if not all(item.strip() for item in items):
        raise InputError(f"{flag} has an empty value in {_quoted(text)}. Separate the values with single commas.")
    return [parse(item.strip(), flag) for item in items]


def _read(text: str | float, flag: str, units: Mapping[str, int | Decimal], example: str, allow_zero: bool) -> Decimal:
    """Parse a number and its unit. Decimal arithmetic keeps `1.1k` whole, and makes `30ms` the same float as 0.03."""
    # Both the micro sign and the Greek letter are typed for microseconds.
    cleaned = str(text).strip().lower().replace("µ", "u").replace("\u03bc", "u")
    match = _QUANTITY.fullmatch(cleaned) if len(cleaned) <= 64 else None
    if match is None or match["unit"] not in units:
        raise InputError(f"{flag} cannot be {_quoted(text)}. Give {example}.")
    value = Decimal(match["number"].replace(",", "")) * units[match["unit"]]
    if value < 0 or (value == 0 and not allow_zero):
        raise InputError(f"{flag} cannot be {_quoted(text)}. Give {'0 or more' if allow_zero else 'a value above 0'}.")
    if 0 < value < _LEAST:
        raise InputError(f"{flag} {_quoted(text)} is too small to mean anything. Give {example}.")
    return abs(value)


def _limit(value: Decimal, text: str | float, flag: str, most: float, most_text: str) -> None:
    if float(value) > most:
        raise InputError(f"{flag} {_quoted(text)} is too large. Give at most {most_text}.")


def _quoted(text: str | float) -> str:
    shown = str(text)
    return repr(shown if len(shown) <= 40 else f"{shown[:37]}...")
