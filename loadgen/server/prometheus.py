"""A server's history from Prometheus, or anything that answers its HTTP API.

The queries are range selectors, which return each scrape at its own time. `query_range` would move the samples onto a
grid, and a window's length is what the fit rests on.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import urlencode

import msgspec

from roofcal.loadgen.server.counters import SIMULATED_GAUGE, WATCHED, WATCHED_NAMES, Scrape
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.metrics import Labels, Sample
from roofcal.results.errors import InputError

_CHUNK_S = 300
_TIMEOUT_S = 60.0


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Data(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""


def decode_reply(body: bytes | str, origin: str) -> list[_Series]:
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        raise InputError(f"{origin} is not a reply of Prometheus's query API.") from None
    if reply.data is None:
        raise InputError(f"{origin} holds an error: {reply.error[:200] or reply.status[:40]}.")
    return reply.data.result


def source_of(labels: Labels) -> str:
    """Name the server that a series came from. Empty if the series does not say."""
    return "/".join(labels[key] for key in ("job", "instance") if key in labels)


def scrapes_of(series: Iterable[_Series]) -> list[Scrape]:
    """Put the samples of each scrape back together, in order of time."""
    pages: dict[tuple[float, str], list[Sample]] = defaultdict(list)
    for one in series:
        labels = {key: value for key, value in one.metric.items() if key != "__name__"}
        name, source = one.metric.get("__name__", ""), source_of(labels)
        for at_s, text in one.values if name in WATCHED_NAMES else ():
            if re.fullmatch(r"\d{1,18}(\.\d+)?(e[+-]?(0?\d|1[0-7]))?", text):  # not NaN, negative or absurd
                pages[at_s, source].append(Sample(name, labels, float(text)))
    return [Scrape(at_s, source, samples) for (at_s, source), samples in sorted(pages.items())]


def page_of(series: Iterable[_Series], source: str) -> str:
    """Write one server's series as the page that it served."""
    lines = []
    for one in series:
        if source_of(one.metric) == source and (last := one.value or next(reversed(one.values), None)):
            labels = (
                f"{key}={msgspec.json.encode(text).decode()}" for key, text in one.metric.items() if key != "__name__"
            )
            lines.append(f"{one.metric.get('__name__')}{{{','.join(labels)}}} {last[1]}\n")
    return "".join(lines)


class Prometheus:
    """Queries a Prometheus server. `selector` holds label matchers that pick the servers, such as `job="vllm"`."""

    def __init__(self, session: Session, selector: str | None) -> None:
        self.session, self.selector = session, (selector or "").strip().removeprefix("{").removesuffix("}")

    def scrapes(self, start_s: float, end_s: float) -> Iterator[Scrape]:
        """Yield the scrapes in order of time, fetching a few minutes at once."""
        names = "|".join(sorted(WATCHED_NAMES))
        while start_s < end_s:
            stop_s = min(start_s + _CHUNK_S, end_s)
            yield from scrapes_of(self._query(names, f"[{max(1, round(1e3 * (stop_s - start_s)))}ms]", stop_s))
            start_s = stop_s

    def page(self, scrape: Scrape) -> str:
        """Fetch the metrics of one scrape that hold the server's settings, leaving out histograms."""
        names = "|".join([SIMULATED_GAUGE, *(f"{engine.metrics.prefix}.*" for engine in WATCHED)])
        return page_of(self._query(names, "", scrape.at_s + 1e-3, 'le=""'), scrape.source)

    def _query(self, names: str, span: str, at_s: float, matcher: str = "") -> list[_Series]:
        matchers = ",".join(filter(None, (f'__name__=~"{names}"', matcher, self.selector)))
        query = urlencode({"query": f"{{{matchers}}}{span}", "time": f"{at_s:.3f}"})
        endpoint = self.session.endpoint
        status, body = self.session.get(f"/api/v1/query?{query}", _TIMEOUT_S)
        if status in (401, 403):
            raise InputError(
                f"{endpoint.url} refused access (HTTP {status}). Give a token with --api-key-env or --header."
            )
        try:
            return decode_reply(body, f"the answer of {endpoint.url} (HTTP {status})")
        except InputError as error:
            fix = "Write --selector like 'job=\"vllm\"'." if status == 400 else "Check --prometheus and --selector."
            raise InputError(f"{endpoint.scrub(str(error))} {fix}") from None
