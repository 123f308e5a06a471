"""The parsers that flags carry. Those of lower layers are imported on use, so that `--help` stays fast."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roofcal.harness.flags.options import Parser
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers import quantities

if TYPE_CHECKING:
    from roofcal.loadgen.workload.lengths import Lengths
    from roofcal.results.metrics.slo import Slo


@dataclass(frozen=True)
class Numeric:
    """A number within limits. A table reads such a flag's column as numbers, whatever its decimal mark."""

    read: Any
    most: float
    least: float | None = None  # where it is not simply above 0

    def __call__(self, text: str, name: str) -> Any:
        value = self.read(text, name, most=self.most, allow_zero=self.least == 0)
        if value < (self.least or 0):
            raise InputError(f"{name} {value:g} is below {self.least:g}. Give that or more.")
        return value


def count(most: float = quantities.MOST_COUNT, least: float | None = None) -> Numeric:
    return Numeric(quantities.parse_count, most, least)


def number(most: float = quantities.MOST_NUMBER, least: float | None = None) -> Numeric:
    return Numeric(quantities.parse_number, most, least)


def seconds(most: float = quantities.MOST_SECONDS, least: float | None = None) -> Numeric:
    return Numeric(quantities.parse_seconds, most, least)


def share(least: float | None = None) -> Numeric:
    return Numeric(quantities.parse_share, 1.0, least)


def share_or_record(text: str, name: str) -> float | str:
    """A share, or else the name of a record that measured one."""
    is_number = re.fullmatch(r"\s*[+-]?(\d{0,3}([.,]\d*)?([eE]-\d+)?\s*%?|nan|inf)\s*", text)
    return share(least=0)(text, name) if is_number else text


def or_infinite(parse: Parser) -> Parser:
    return lambda text, name: math.inf if text.strip().lower() == "inf" else parse(text, name)


def listed(parse: Parser = lambda text, name: text) -> Parser:
    """Comma-separated values."""
    return lambda text, name: tuple(quantities.parse_list(text, name, parse))


def one_of(*choices: str) -> Parser:
    """One of some words, in any case, with or without hyphens."""

    def parse(text: str, name: str) -> str:
        bare = text.strip().lower().replace("-", "").replace("_", "")
        if found := [choice for choice in choices if choice.replace("-", "") == bare]:
            return found[0]
        raise InputError(f"{name} cannot be {text[:40]!r}. {did_you_mean(text[:40], choices)}")

    return parse


def path(text: str, name: str) -> Path:
    return Path(text)


def device(text: str, name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", wanted := text.strip().lower()):
        raise InputError(f"{name} {wanted[:40]!r} is not a device. Use cpu, cuda or cuda:N.")
    return wanted


def dtype(text: str, name: str) -> str:
    from roofcal.calibration.specs.dtypes import parse_dtype

    return parse_dtype(text, name)


def kv_dtype(text: str, name: str) -> str | None:
    """None leaves it to the engine, which vLLM's users write as auto."""
    from roofcal.calibration.specs.dtypes import parse_kv_dtype

    return None if text.strip().lower() == "auto" else parse_kv_dtype(text, name)


def engine(text: str, name: str) -> str:
    from roofcal.calibration.specs.engines import parse_engine

    return parse_engine(text, name)


def lengths(text: str, name: str) -> "Lengths":
    from roofcal.loadgen.workload.lengths import parse_lengths

    return parse_lengths(text, name)


def times_ms(text: str, name: str) -> "Lengths":
    from roofcal.loadgen.workload.lengths import parse_times_ms

    return parse_times_ms(text, name)


def ramp(text: str, name: str) -> tuple[float, float]:
    ends = text.split("..") if ".." in text else text.split(",")  # a pair from Python comes with a comma
    rates = [number(1e6, least=0)(end.strip(), name) for end in ends] if len(ends) == 2 else []
    if not any(rates):
        raise InputError(f"{name} cannot be {text[:40]!r}. Give the first and the last rate, such as 1..20.")
    return rates[0], rates[1]


def slo(text: str, name: str) -> "Slo":
    from roofcal.results.metrics.slo import parse_slo

    return parse_slo(text)


def gate(text: str, name: str) -> dict[str, float]:
    from roofcal.results.compare.names import parse_gate

    return parse_gate(text, name)


def metric(text: str, name: str) -> str:
    from roofcal.results.compare.names import parse_metric

    return parse_metric(text, name)


def json_object(text: str, name: str) -> dict[str, Any]:
    from roofcal.results.readers.documents import parse_json, refuse_repeated_keys

    if not isinstance(value := parse_json(text, name), dict):
        raise InputError(f"{name} is not a JSON object. Write it like '{{\"temperature\": 0}}'.")
    refuse_repeated_keys(text, value, name)
    return value
