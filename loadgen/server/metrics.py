"""A server's Prometheus metrics, under names common to all engines."""

import math
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import Metrics
from roofcal.calibration.specs.engines.front_ends import FRONT_ENDS
from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.schema.runs import ServerSample

_TIMEOUT_S = 2.0
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


def _names_by_field(metrics: Metrics) -> dict[str, tuple[str, ...]]:
    """One server's names for each field of `ServerSample`."""
    names = dict(metrics.values)
    for field, histogram in metrics.histograms.items():
        names |= {f"{field}_sum_s": (f"{histogram}_sum",), f"{field}_count": (f"{histogram}_count",)}
    return names


_METRICS = [one.metrics for one in ENGINES.values()] + [one.metrics for one in FRONT_ENDS.values() if one.metrics]
_NAMES = [_names_by_field(metrics) for metrics in _METRICS]


def read_metrics(text: str, names: Iterable[str]) -> dict[str, list[Sample]]:
    """Parses only the lines of these names, as a whole page would take milliseconds from a running client."""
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
            if math.isfinite(sample.value):
                found.setdefault(name, []).append(sample)
    return {name: _once_per_scheduler(samples) for name, samples in found.items()}


def _once_per_scheduler(samples: list[Sample]) -> list[Sample]:
    """SGLang can repeat a figure for each GPU that shares a batch. Under DP attention, rank 0 has only its own."""
    kept: dict[frozenset[tuple[str, str]], Sample] = {}
    for sample in samples:
        if sample.labels.get("priority"):  # a part of the total, whose label is empty
            continue
        scheduler = frozenset(item for item in sample.labels.items() if item[0] not in RANK_LABELS)
        kept[scheduler] = max(kept.get(scheduler, sample), sample, key=lambda one: one.value)
    return list(kept.values())


def parse_reading(text: str) -> ServerSample | None:
    """Reads a page of metrics. Replicas are summed, but KV cache usage is that of the fullest."""
    found = read_metrics(text, (name for own in _NAMES for names in own.values() for name in names))
    for metrics, own in zip(_METRICS, _NAMES, strict=True):
        values = {}
        for field, names in own.items():
            if samples := next((found[name] for name in names if name in found), None):
                numbers = [float(sample.value) for sample in samples]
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
    """Reads the metrics once. None where the server offers no metrics, or did not answer."""
    return scrape_with(Session(endpoint), server)
