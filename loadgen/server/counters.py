"""The counters that `watch` reads, from series of any origin: a live page, a saved one, or a Prometheus server."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import Engine
from roofcal.calibration.watch.windows import Reading
from roofcal.loadgen.server.metrics import RANK_LABELS

SIMULATED_GAUGE = "roofcal_simulated"  # on the page of `roofcal serve`, so that its history is marked too
_STARTED = "process_start_time_seconds"
_NAME = re.compile(r"[^{\s]*")

Labels = Mapping[str, str]


class Sample(NamedTuple):
    name: str
    labels: Labels
    value: float


class Scrape(NamedTuple):
    """One page of one server, at a Unix time. `page` is its text, which also holds the server's settings."""

    at_s: float
    source: str
    samples: list[Sample]
    page: str = ""


WATCHED = [engine for engine in ENGINES.values() if engine.metrics.counters]


@cache
def _selectors(engine_id: str) -> dict[str, list[tuple[str, str, str]]]:
    """For each key of a reading, the series that may hold it: a name, a label, and how that label's value starts."""
    metrics = ENGINES[engine_id].metrics
    gauges = {
        key: names for key, names in metrics.values.items() if key in ("running", "waiting", "kv_usage", "preemptions")
    }
    table = {**gauges, **metrics.counters, "started": (_STARTED,)}
    return {key: [split_selector(text) for text in texts] for key, texts in table.items()}


def split_selector(text: str) -> tuple[str, str, str]:
    """Split `name{label=start}`. A bare name has an empty label."""
    name, _, condition = text.rstrip("}").partition("{")
    label, _, start = condition.partition("=")
    return name, label, start


@cache
def watched_names() -> frozenset[str]:
    return frozenset(name for one in WATCHED for series in _selectors(one.id).values() for name, _, _ in series)


@lru_cache(maxsize=4096)
def _labels(series: str) -> Labels | None:
    """Every scrape repeats the same series, and parsing their labels is most of the cost of reading one."""
    try:
        return next(iter(text_string_to_metric_families(f"{series} 0"))).samples[0].labels
    except (ValueError, IndexError, StopIteration):
        return None


def parse_line(line: str) -> tuple[Sample, float | None] | None:
    """Read one line of a page, with its timestamp. None for a metric that is not watched, or a damaged line."""
    name = _NAME.match(line)[0]  # type: ignore[index]
    if name not in watched_names():
        return None
    line = line.partition(" # {")[0]  # an exemplar
    end = line.rfind("}") + 1 or len(name)
    try:
        value, *stamp = map(float, line[end:].split())
    except ValueError:
        return None
    labels = _labels(line[:end])
    if labels is None or not 0 <= value < 1e18 or not all(map(math.isfinite, stamp)):
        return None
    return Sample(name, labels, value), stamp[0] if stamp else None


def parse_page(page: str) -> list[Sample]:
    return [found[0] for line in page.splitlines() if line[:1] != "#" and (found := parse_line(line))]


def engine_in(samples: Iterable[Sample]) -> Engine | None:
    """The engine whose count of running requests is among the samples."""
    names = {sample.name for sample in samples}
    return next((engine for engine in WATCHED if names.intersection(engine.metrics.values["running"])), None)


def models_in(samples: Iterable[Sample]) -> set[str]:
    return {sample.labels["model_name"] for sample in samples if "model_name" in sample.labels}


def reading(engine: Engine, samples: Iterable[Sample]) -> Reading | None:
    """Sum each counter over the server's ranks. None if the samples are not a page of this engine."""
    by_name: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_name[sample.name].append(sample)
    found: dict[str, float] = {}
    for key, selectors in _selectors(engine.id).items():
        for name, label, start in selectors:
            own = [sample for sample in by_name[name] if sample.labels.get(label, "").startswith(start)]
            if own and key == "prompt_lengths":
                found |= _moments(own)
            elif own:
                values = list(_once_per_scheduler(own, is_total=key in ("running", "waiting")))
                found[key] = sum(values)
                found |= {"ranks": len(values)} if key == "running" else {}
            if own:
                break
    return found if found.get("ranks") else None


def _once_per_scheduler(samples: list[Sample], is_total: bool) -> Iterator[float]:
    """SGLang can repeat a figure for each GPU that shares a batch, and split its gauges by priority beside a total."""
    kept: dict[tuple[tuple[str, str], ...], float] = {}
    for sample in samples:
        if not (is_total and sample.labels.get("priority")):
            scheduler = tuple(sorted(item for item in sample.labels.items() if item[0] not in RANK_LABELS))
            kept[scheduler] = max(kept.get(scheduler, 0.0), sample.value)
    return iter(kept.values())


def _moments(buckets: list[Sample]) -> dict[str, float]:
    """Count a histogram's lengths, and sum them and their squares, each taken at the middle of its bucket."""
    up_to: dict[float, float] = defaultdict(float)
    for bucket in buckets:
        try:
            up_to[float(bucket.labels.get("le", ""))] += bucket.value
        except ValueError:
            return {}
    if math.inf not in up_to:  # the page was cut short
        return {}
    below = lower = lengths = squares = 0.0
    for upper, count in sorted(up_to.items()):
        middle = 1.5 * lower if math.isinf(upper) else math.sqrt(lower * upper) if lower > 0 else upper / 2
        lengths, squares = lengths + (count - below) * middle, squares + (count - below) * middle**2
        below, lower = count, upper
    # Rounded, as a sum that falls by a rounding error would read as a restart.
    return {"length_count": below, "length_sum": round(lengths), "length_squares": round(squares)}
