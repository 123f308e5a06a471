"""The counters that `watch` reads, from series of any origin: a live page, a saved one, or a Prometheus server."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import ITLS_UP_TO, Engine
from roofcal.calibration.watch.windows import Reading
from roofcal.loadgen.server.metrics import Sample, by_name, parse_samples, per_scheduler

SIMULATED_GAUGE = "roofcal_simulated"  # on the page of `roofcal serve`, so that its history is marked too
_GAUGES = ("running", "waiting", "kv_usage", "preemptions")


class Scrape(NamedTuple):
    """One page of one server, at a Unix time. `page` is its text, which also holds the server's settings."""

    at_s: float
    source: str
    samples: list[Sample]
    page: str = ""


def split_selector(text: str) -> tuple[str, str, str]:
    """Split `name{label=start}`. A bare name has an empty label."""
    name, _, condition = text.rstrip("}").partition("{")
    label, _, start = condition.partition("=")
    return name, label, start


def _selectors(engine: Engine) -> dict[str, list[tuple[str, str, str]]]:
    """Map each key of a reading to the series that may hold it."""
    gauges = {key: names for key, names in engine.metrics.values.items() if key in _GAUGES}
    table = {**gauges, **engine.metrics.counters, "started": ("process_start_time_seconds",)}
    return {key: [split_selector(text) for text in texts] for key, texts in table.items()}


WATCHED = [engine for engine in ENGINES.values() if engine.metrics.counters]
_SELECTORS = {engine.id: _selectors(engine) for engine in WATCHED}
WATCHED_NAMES = {name for table in _SELECTORS.values() for series in table.values() for name, _, _ in series}


def parse_page(page: str) -> list[Sample]:
    return parse_samples(page, WATCHED_NAMES)


def engine_in(samples: Iterable[Sample]) -> Engine | None:
    """Find the engine whose count of running requests is among the samples."""
    names = {sample.name for sample in samples}
    return next((engine for engine in WATCHED if names.intersection(engine.metrics.values["running"])), None)


def models_in(samples: Iterable[Sample]) -> set[str]:
    return {sample.labels["model_name"] for sample in samples if "model_name" in sample.labels}


def reading(engine: Engine, samples: Iterable[Sample]) -> Reading | None:
    """Sum each counter over the server's ranks. None if the samples are not a page of this engine."""
    named = by_name(samples)
    found: dict[str, float] = {}
    for key, selectors in _SELECTORS[engine.id].items():
        for name, label, start in selectors:
            if not (picked := [sample for sample in named[name] if sample.labels.get(label, "").startswith(start)]):
                continue
            if key == "prompt_lengths":
                found |= _moments(_up_to(picked))
            elif key == "itls":
                found |= {f"{ITLS_UP_TO}{bound}": count for bound, count in _up_to(picked).items()}
            else:
                values = per_scheduler(picked, key)
                found[key] = sum(values)
                found |= {"ranks": len(values)} if key == "running" else {}
            break
    return found if found.get("ranks") else None


def _up_to(buckets: list[Sample]) -> dict[float, float]:
    """A histogram's counts by their upper bounds. Empty if it is damaged or was cut short."""
    up_to: dict[float, float] = defaultdict(float)
    for bucket in buckets:
        try:
            up_to[float(bucket.labels.get("le", ""))] += bucket.value
        except ValueError:
            return {}
    return up_to if math.inf in up_to else {}


def _moments(up_to: dict[float, float]) -> dict[str, float]:
    """Count a histogram's lengths, and sum them and their squares, each taken at the middle of its bucket."""
    if not up_to:
        return {}
    below = lower = lengths = squares = 0.0
    for upper, count in sorted(up_to.items()):
        middle = 1.5 * lower if math.isinf(upper) else math.sqrt(lower * upper) if lower > 0 else upper / 2
        lengths, squares = lengths + (count - below) * middle, squares + (count - below) * middle**2
        below, lower = count, upper
    # Rounded, as a sum that falls by a rounding error would read as a restart.
    return {"length_count": below, "length_sum": round(lengths), "length_squares": round(squares)}
