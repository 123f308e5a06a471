"""Lengths, numbers of turns and think times: fixed, from a distribution, or from production percentiles."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_count, parse_list, parse_seconds

MOST_TOKENS = 10_000_000

_PARAMETERS = {"uniform": "LOW,HIGH", "normal": "MEAN,SD", "lognormal": "MEAN,SD", "exponential": "MEAN"}
_FORMS = "1000, 100..2000, normal:1000,200, lognormal:1000,800, exponential:200 or p50=1k,p99=8k"
_TIME_FORMS = "2s, 500ms..5s, exponential:10s, lognormal:10s,8s or p50=5s,p99=60s"
_PIECE = 1 << 16
_FARTHEST_Z = 3.3  # percentiles are extended to about p99.95, unless they reach farther themselves


@dataclass(frozen=True)
class Lengths:
    """A distribution of whole numbers. `values` are its parameters or, with `percentiles`, the value at each."""

    kind: str
    values: tuple[int, ...]
    percentiles: tuple[float, ...] = ()

    def __str__(self) -> str:
        if self.kind == "percentiles":
            names = ("min" if p == 0 else "max" if p == 100 else f"p{p:g}" for p in self.percentiles)
            return ",".join(f"{name}={value}" for name, value in zip(names, self.values, strict=True))
        return ("" if self.kind == "fixed" else f"{self.kind}:") + ",".join(map(str, self.values))

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.int32]:
        if self.kind == "fixed":
            return np.broadcast_to(np.int32(self.values[0]), (count,))  # takes no memory
        lengths = np.empty(count, np.int32)
        for start in range(0, count, _PIECE):
            piece = lengths[start : start + _PIECE]
            piece[:] = np.rint(self._sample(len(piece), rng)).clip(1, MOST_TOKENS)
        return lengths

    def _sample(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        first, last = self.values[0], self.values[-1]
        if self.kind == "uniform":
            return rng.integers(first, last, count, endpoint=True).astype(np.float64)
        if self.kind == "normal":
            return rng.normal(first, last, count)
        if self.kind == "exponential":
            return rng.exponential(first, count)
        if self.kind == "lognormal":
            variance = math.log1p((last / first) ** 2)
            return rng.lognormal(math.log(first) - variance / 2, math.sqrt(variance), count)
        return self._at_quantiles(rng.standard_normal(count))

    def _at_quantiles(self, z: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map z-scores to values: log-normal between the given percentiles, and extrapolated up to min and max."""
        given = dict(zip(self.percentiles, self.values, strict=True))
        low, high = given.pop(0, 1), given.pop(100, MOST_TOKENS)
        zs, logs = [NormalDist().inv_cdf(p / 100) for p in given], [math.log(value) for value in given.values()]
        reach = max(_FARTHEST_Z, abs(zs[0]) + 0.1, abs(zs[-1]) + 0.1)
        if len(zs) == 1:
            ends = math.log(low), math.log(high)
        else:
            ends = (
                logs[0] - (logs[1] - logs[0]) / (zs[1] - zs[0]) * (reach + zs[0]),
                logs[-1] + (logs[-1] - logs[-2]) / (zs[-1] - zs[-2]) * (reach - zs[-1]),
            )
        drawn: NDArray[np.float64] = np.exp(np.interp(z, [-reach, *zs, reach], [ends[0], *logs, ends[1]]).clip(0, 20))
        return drawn.clip(low, high)


def fixed(tokens: int) -> Lengths:
    return Lengths("fixed", (tokens,))


def _tokens(text: str, flag: str) -> int:
    return parse_count(text, flag, most=MOST_TOKENS)


def _milliseconds(text: str, flag: str) -> int:
    return round(1e3 * parse_seconds(text, flag, most=MOST_TOKENS / 1e3, allow_zero=True))


def parse_lengths(text: str | int, flag: str) -> Lengths:
    return _parse(text, flag, _tokens, _FORMS)


def parse_times_ms(text: str, flag: str) -> Lengths:
    """Parse a time, or a distribution of times, into milliseconds."""
    times = _parse(text, flag, _milliseconds, _TIME_FORMS)
    if times.kind in ("lognormal", "percentiles") and 0 in times.values:
        raise InputError(f"{flag} cannot have 0 in a log-normal distribution. Give 1ms or more.")
    return times


def _parse(text: str | int, flag: str, value_of: Callable[[str, str], int], forms: str) -> Lengths:
    spec = str(text).strip().lower()
    if "=" in spec:
        return _parse_percentiles(spec, flag, value_of)
    if span := re.fullmatch(r"([\d.,]*\d[a-z]*) ?(?:\.\.|-) ?(\d[\w.,]*)", spec):
        return _distribution("uniform", [value_of(end, flag) for end in span.groups()], flag)
    kind, colon, rest = spec.partition(":")
    if not colon and not kind[:1].isalpha():
        return fixed(value_of(spec, flag))
    if kind not in _PARAMETERS or not rest:
        raise InputError(f"{flag} cannot be {spec[:40]!r}. Write it like one of {forms}.")
    return _distribution(kind, parse_list(rest, flag, value_of), flag)


def _distribution(kind: str, values: list[int], flag: str) -> Lengths:
    if len(values) != len(_PARAMETERS[kind].split(",")) or (kind == "uniform" and values[0] > values[1]):
        raise InputError(f"{flag} has the wrong values for {kind}. Write {kind}:{_PARAMETERS[kind]}.")
    return Lengths(kind, tuple(values))


def _parse_percentiles(spec: str, flag: str, value_of: Callable[[str, str], int]) -> Lengths:
    given: dict[float, int] = {}
    for part in re.split(r",\s*(?=[a-z])", spec.rstrip(", ")):
        name, _, value = (word.strip() for word in part.partition("="))
        name = {"min": "p0", "median": "p50", "max": "p100"}.get(name, name)
        if not re.fullmatch(r"p(100|\d{1,2}(\.\d{1,3})?)", name) or float(name[1:]) in given:
            raise InputError(f"{flag} cannot use {part[:40]!r}. Name each once, as in min=10,p50=1k,p99=8k,max=32k.")
        given[float(name[1:])] = value_of(value, flag)
    percentiles, values = zip(*sorted(given.items()), strict=True)
    if list(values) != sorted(values):
        raise InputError(f"{flag} has a higher percentile with a lower value. Check {spec[:80]!r}.")
    if len(given.keys() - {0, 100}) < 2 and len(given) < 3:
        raise InputError(f"{flag} needs two percentiles, or one with min and max. Write it like p50=1k,p99=8k.")
    return Lengths("percentiles", values, percentiles)
