"""Parse a server's page of Prometheus metrics, and read its load under names common to all engines."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import Metrics
from roofcal.calibration.specs.engines.front_ends import FRONT_ENDS
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.schema.runs import ServerSample

_TIMEOUT_S = 2.0
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
_NAME = re.compile(r"[^{\s]*")

Labels = Mapping[str, str]


class Sample(NamedTuple):
    name: str
    labels: Labels
    value: float


def _names_by_field(metrics: Metrics) -> dict[str, tuple[str, ...]]:
    """Map each field of `ServerSample` to an engine's names for it."""
    names = dict(metrics.values)
    for field, histogram in metrics.histograms.items():
        names |= {f"{field}_sum_s": (f"{histogram}_sum",), f"{field}_count": (f"{histogram}_count",)}
    return names


_METRICS = [one.metrics for one in ENGINES.values()] + [one.metrics for one in FRONT_ENDS.values() if one.metrics]
_NAMES = [_names_by_field(metrics) for metrics in _METRICS]
_ALL_NAMES = {name for by_field in _NAMES for names in by_field.values() for name in names}


@lru_cache(maxsize=4096)
def _labels(series: str) -> Labels | None:
    """Parse a series' labels. Every scrape repeats the same series, and this is most of the cost of reading one."""
    try:
        return next(iter(text_string_to_metric_families(f"{series} 0"))).samples[0].labels
    except (ValueError, IndexError, StopIteration):
        return None


def parse_line(line: str, names: Container[str]) -> tuple[Sample, float | None] | None:
    """Parse one line of a page, with its timestamp. None for a metric that is not in `names`, or a damaged line."""
    name = _NAME.match(line)[0]  # type: ignore[index]
    if name not in names:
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


def parse_samples(page: str, names: Container[str]) -> list[Sample]:
    """Parse only the lines of these metrics, as a whole page would take milliseconds from a running client."""
    return [found[0] for line in page.splitlines() if (found := parse_line(line, names))]


def by_name(samples: Iterable[Sample]) -> defaultdict[str, list[Sample]]:
    grouped = defaultdict(list)
    for sample in samples:
        grouped[sample.name].append(sample)
    return grouped


def per_scheduler(samples: Iterable[Sample], field: str = "") -> list[float]:
    """List one metric's value for each scheduler. SGLang can repeat it for every GPU that shares a batch."""
    kept: dict[frozenset[tuple[str, str]], float] = {}
    for sample in samples:
        # SGLang splits these two gauges by priority, beside a total whose label is empty. Its counters have no total.
        if not (field in ("running", "waiting") and sample.labels.get("priority")):
            scheduler = frozenset(item for item in sample.labels.items() if item[0] not in _RANK_LABELS)
            kept[scheduler] = max(kept.get(scheduler, 0.0), sample.value)
    return list(kept.values())


def parse_reading(page: str) -> ServerSample | None:
    """Read a page of metrics. Replicas are summed, but KV cache usage is that of the fullest."""
    found = by_name(parse_samples(page, _ALL_NAMES))
    for metrics, by_field in zip(_METRICS, _NAMES, strict=True):
        values = {}
        for field, names in by_field.items():
            if numbers := per_scheduler(next((found[name] for name in names if name in found), ()), field):
                values[field] = max(numbers) if field == "kv_usage" else sum(numbers)
        if metrics.running_includes_waiting and "running" in values:
            values["running"] = max(values["running"] - values.get("waiting", 0), 0)
        if values:
            return ServerSample(**dict.fromkeys(metrics.absent_at_zero, 0.0) | values)
    return None


def scrape_with(session: Session, server: ServerInfo) -> ServerSample | None:
    text = session.text(server.metrics_route, _TIMEOUT_S) if server.metrics_route else None
    return parse_reading(text) if text else None


def scrape(endpoint: Endpoint, server: ServerInfo) -> ServerSample | None:
    """Read the metrics once. None where the server offers no metrics, or did not answer."""
    return scrape_with(Session(endpoint), server)
