"""Look up the fields of another tool's JSON, and keep track of which were read."""

import math
from dataclasses import dataclass, field
from typing import Any

from roofcal.results.errors import InputError
from roofcal.results.schema.runs import Latency

MOST_VALUE = 1e18


@dataclass(frozen=True)
class Field:
    """A place in a JSON document. What is absent reads as None, and what is malformed is named."""

    value: Any
    source: str
    where: str = ""
    _read: set[str] = field(default_factory=set)

    def __getitem__(self, keys: str) -> "Field":
        """Follow the first of several dotted paths, separated by |, that holds something."""
        self._read.update(path.partition(".")[0] for path in keys.split("|"))
        for path in keys.split("|"):
            value = self.value
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                break
        return Field(value, self.source, f"{self.where}.{path}".lstrip("."))

    def unread(self) -> list[str]:
        """Name the keys of this object that hold something and were never looked up."""
        fields = self.value if isinstance(self.value, dict) else {}
        return [key for key, value in fields.items() if value is not None and key not in self._read]

    def items(self) -> list["Field"]:
        values = self.value if isinstance(self.value, list) else []
        return [Field(value, self.source, f"{self.where}[{index}]") for index, value in enumerate(values)]

    def first(self) -> "Field":
        return next(iter(self.items()), Field(None, self.source, self.where))

    def text(self) -> str | None:
        return str(self.value)[:200] if isinstance(self.value, str | int | float) and self.value != "" else None

    def number(self, scale: float = 1.0, least: float = 0.0) -> float | None:
        """Read a number. The tools write an infinite rate, and NaN for a mean of nothing: both read as None."""
        try:
            number = math.nan if self.value is None else float(self.value)
        except (TypeError, ValueError, OverflowError):
            number = -math.inf
        if math.isnan(number) or number == math.inf:
            return None
        if isinstance(self.value, bool) or not least <= number <= MOST_VALUE:
            raise InputError(f"{self.source}: {self.where} cannot be {str(self.value)[:40]!r}. Correct the file.")
        return number * scale

    def whole(self) -> int | None:
        return None if (number := self.number(least=-MOST_VALUE)) is None else int(number)

    def latency(self, keys: str, to_ms: float, least: float = 0.0) -> Latency | None:
        """Read a latency. `keys` names its mean, p50, p90, p99 and max."""
        values = [self[key].number(to_ms, least) for key in keys.split()]
        return Latency(*values) if any(values) else None
