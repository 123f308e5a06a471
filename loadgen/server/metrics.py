"""A server's Prometheus metrics, under names common to all engines."""

import math
from collections import defaultdict
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from roofcal.calibration.specs.engines import ENGINES
from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.schema.runs import ServerSample

_TIMEOUT_S = 2.0


def _names_by_field() -> dict[str, list[str]]:
    """Every engine's names for each field of `ServerSample`."""
    names: dict[str, list[str]] = defaultdict(list)
    for engine in ENGINES.values():
        for field, own in engine.metrics.values.items():
            names[field] += own
        for field, histogram in engine.metrics.histograms.items():
            names[f"{field}_sum_s"].append(f"{histogram}_sum")
            names[f"{field}_count"].append(f"{histogram}_count")
    return names


_NAMES = _names_by_field()


def read_metrics(text: str, names: Iterable[str]) -> dict[str, list[Sample]]:
    """Only the lines of these names are parsed: a whole page would take milliseconds from a running client."""
    found: dict[str, list[Sample]] = {}
    wanted = set(names)
    for line in text.splitlines():
        if (name := line.partition("{")[0].partition(" ")[0]) not in wanted:
            continue
        try:
            samples = [sample for family in text_string_to_metric_families(line) for sample in family.samples]
        except (ValueError, IndexError):
            continue
        for sample in samples:
            # SGLang can repeat a replica's figure for each of its ranks.
            if math.isfinite(sample.value) and sample.labels.get("tp_rank", "0") == "0":
                found.setdefault(name, []).append(sample)
    return found


def parse_reading(text: str) -> ServerSample | None:
    """Replicas are summed, but KV use is that of the fullest."""
    found = read_metrics(text, (name for names in _NAMES.values() for name in names))
    values = {}
    for field, names in _NAMES.items():
        if samples := next((found[name] for name in names if name in found), None):
            numbers = [float(sample.value) for sample in samples]
            values[field] = max(numbers) if field == "kv_usage" else sum(numbers)
    return ServerSample(**values) if values else None


def scrape_with(session: Session, server: ServerInfo) -> ServerSample | None:
    text = session.text(server.metrics_route, _TIMEOUT_S) if server.metrics_route else None
    return parse_reading(text) if text else None


def scrape(endpoint: Endpoint, server: ServerInfo) -> ServerSample | None:
    """None where the server offers no metrics, or did not answer."""
    return scrape_with(Session(endpoint), server)
