"""Where a watch gets its scrapes: live servers, a Prometheus server, or saved files. None sends a completion."""

import dataclasses
import heapq
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace

from roofcal.calibration.specs.engines.engine import Engine
from roofcal.calibration.specs.engines.front_ends import NIM
from roofcal.harness.flags.watch import WatchOptions
from roofcal.loadgen.endpoint import Dialect, Endpoint, make_endpoint
from roofcal.loadgen.server.counters import SIMULATED_GAUGE, WATCHED, Scrape, engine_in, parse_page
from roofcal.loadgen.server.discovery import discover
from roofcal.loadgen.server.handshake import listed_models
from roofcal.loadgen.server.http import Session
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.server.process import local_server
from roofcal.loadgen.server.prometheus import Prometheus
from roofcal.loadgen.server.saved_scrapes import SavedScrapes, time_in
from roofcal.results.errors import InputError
from roofcal.results.schema.findings import Notice
from roofcal.results.text import counted

LIVE_S, HISTORY_S = 300.0, 3600.0
_SCRAPE_TIMEOUT_S = 5.0


class Source(Protocol):
    def scrapes(self) -> Iterator[Scrape]:
        """Yield them in order of time. One that failed has no samples."""
        ...

    def describe(self, first: Scrape, engine: Engine, model: str) -> tuple[ServerInfo, dict[str, str]]:
        """What the server of a scrape tells of itself, and the settings in its command line."""
        ...

    def notices(self) -> Iterator[Notice]: ...


def open_source(options: WatchOptions) -> Source:
    if options.url:
        sessions = [
            Session(endpoint_of(options, url.removesuffix("/").removesuffix("/metrics"))) for url in options.url
        ]
        return Live(sessions, options.duration or LIVE_S, options.interval)
    if options.prometheus:
        end_s = time.time() if options.end is None else time_in(options.end)
        if end_s is None:
            raise InputError(f"--end cannot be {str(options.end)[:40]!r}. Write 2026-03-01T14:00:00Z, or a Unix time.")
        server = Prometheus(Session(endpoint_of(options, options.prometheus)), options.selector)
        return History(server, end_s - (options.duration or HISTORY_S), end_s)
    return Saved([SavedScrapes(path) for path in options.scrapes], options.duration or math.inf)


def endpoint_of(options: WatchOptions, url: str) -> Endpoint:
    endpoint = make_endpoint(url, api_key_env=options.api_key_env, headers=options.headers, ca_file=options.ca_file)
    if options.prometheus and "api_key_env" not in options.typed:  # the default variable holds the LLM server's key
        bearer = f"Bearer {os.environ.get(options.api_key_env, '').strip()}"
        return dataclasses.replace(endpoint, headers={k: v for k, v in endpoint.headers.items() if v != bearer})
    return endpoint


class Live:
    def __init__(
        self,
        sessions: Sequence[Session],
        duration_s: float,
        interval_s: float,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.sessions = {session.endpoint.url: session for session in sessions}
        if len(self.sessions) < len(sessions):
            raise InputError("--url names one server twice, which would count its traffic twice. Leave one out.")
        if duration_s < interval_s:
            raise InputError(f"--duration is under one --interval of {interval_s:g} s. Watch for longer.")
        self.duration_s, self.interval_s, self.clock, self.sleep = duration_s, interval_s, clock, sleep

    def scrapes(self) -> Iterator[Scrape]:
        routes = {url: _metrics_route(session) for url, session in self.sessions.items()}
        start_s, start_unix_s = self.clock(), time.time()
        tick, last_tick = 0, math.floor(self.duration_s / self.interval_s + 1e-6)
        while tick <= last_tick:
            self.sleep(max(0.0, start_s + tick * self.interval_s - self.clock()))
            for url, session in self.sessions.items():
                asked_s = self.clock()
                page = session.text(routes[url], _SCRAPE_TIMEOUT_S) or ""
                yield Scrape(start_unix_s + (asked_s + self.clock()) / 2 - start_s, url, parse_page(page), page)
            # Scrapes that came due during a fit or a slow answer are skipped, but never the last.
            tick = max(tick + 1, min(math.floor((self.clock() - start_s) / self.interval_s), last_tick))

    def describe(self, first: Scrape, engine: Engine, model: str) -> tuple[ServerInfo, dict[str, str]]:
        session = self.sessions[first.source]
        listed = listed_models(session.text("/v1/models") or "")  # a key may guard it, though the metrics are open
        listing = next((entry for name, entry in listed.items() if model in ("", name)), {})
        server = ServerInfo(dialect=Dialect(model=session.endpoint.scrub(model or str(listing.get("id", "")))))
        discover(session, server, {"owned_by": engine.owned_by} | listing)
        if (server.workers or 1) + (server.prefill_workers or 0) > 1:
            raise InputError(f"{first.source} is a router, and shows one worker's metrics. Give --url for each worker.")
        return server, local_server(session.endpoint).facts

    def notices(self) -> Iterator[Notice]:
        return iter(())


def _metrics_route(session: Session) -> str:
    """Find the page that holds an engine's metrics. TensorRT-LLM's goes first: reading its /metrics empties that."""
    routes = {engine.metrics.route for engine in WATCHED} | ({NIM.metrics.route} if NIM.metrics else set())
    refused = False
    for route in sorted(routes, key=len, reverse=True):
        status, body = session.get(route)
        refused |= route == "/metrics" and status in (401, 403)
        if status == 200 and engine_in(parse_page(body.decode(errors="replace"))):
            return route
    endpoint = session.endpoint
    if refused:
        raise InputError(f"{endpoint.url} refused access to its metrics. Put the right key in {endpoint.key_env}.")
    needs = "; ".join(f"{engine.title} needs {engine.metrics.needs}" for engine in WATCHED if engine.metrics.needs)
    raise InputError(f"{endpoint.url} shows no metrics of {_titles()}. Give the engine's own address ({needs}).")


def _titles() -> str:
    return " or ".join(", ".join(engine.title for engine in WATCHED).rsplit(", ", 1))


class _PastSession(Session):
    """A server of which only a page of metrics is left."""

    def __init__(self, route: str, page: str) -> None:
        super().__init__(Endpoint(tls=False, host="", port=0))
        self._pages = {route: page}

    def get(self, route: str, timeout_s: float = 0.0) -> tuple[int, bytes]:
        return (200, self._pages[route].encode()) if route in self._pages else (404, b"")


def _described_by(page: str, engine: Engine, model: str) -> tuple[ServerInfo, dict[str, str]]:
    server = ServerInfo(dialect=Dialect(model=model))
    discover(_PastSession(engine.metrics.route, page), server, {"owned_by": engine.owned_by, "root": model})
    return replace(server, simulated=f"\n{SIMULATED_GAUGE}" in f"\n{page}"), {}


class History:
    def __init__(self, server: Prometheus, start_s: float, end_s: float) -> None:
        self.server, self.start_s, self.end_s = server, start_s, end_s

    def scrapes(self) -> Iterator[Scrape]:
        found = False
        for scrape in self.server.scrapes(self.start_s, self.end_s):
            if engine_in(scrape.samples):  # Prometheus watches other programs too
                found = True
                yield scrape
        if not found:
            raise InputError(
                f"{self.server.session.endpoint.url} holds no metrics of {_titles()} for that time. "
                "Check --selector, --end and --duration."
            )

    def describe(self, first: Scrape, engine: Engine, model: str) -> tuple[ServerInfo, dict[str, str]]:
        return _described_by(self.server.page(first), engine, model)

    def notices(self) -> Iterator[Notice]:
        return iter(())


class Saved:
    def __init__(self, paths: Sequence[SavedScrapes], duration_s: float) -> None:
        self.paths, self.duration_s = paths, duration_s

    def scrapes(self) -> Iterator[Scrape]:
        end_s = math.inf
        for scrape in heapq.merge(*self.paths, key=lambda scrape: scrape.at_s):
            if (end_s := min(end_s, scrape.at_s + self.duration_s)) < scrape.at_s:
                return
            yield scrape
        if empty := next((saved.path for saved in self.paths if not saved.found), None):
            raise InputError(f"{empty} holds no metrics of {_titles()}. Save pages of /metrics, as curl prints them.")

    def describe(self, first: Scrape, engine: Engine, model: str) -> tuple[ServerInfo, dict[str, str]]:
        return _described_by(first.page, engine, model)

    def notices(self) -> Iterator[Notice]:
        if skipped := [name for saved in self.paths for name in saved.skipped]:
            message = f"Left out {counted(len(skipped), 'file')} with no metrics of an engine, such as {skipped[0]}."
            yield Notice("scrapes_skipped", message)
        if failed := sum(saved.failed for saved in self.paths):
            yield Notice("scrapes_skipped", f"{counted(failed, 'scrape')} failed: a time has no metrics after it.")
        if untimed := sum(saved.untimed for saved in self.paths):
            yield Notice("scrapes_skipped", f"Left out {counted(untimed, 'page')} with no later time than the last.")
        if count := sum(saved.timed_by_file for saved in self.paths):
            yield Notice(
                "scrape_times_assumed",
                f"{counted(count, 'page')} had no time in its name or text, so its file's modification time was used. "
                "Copying a file can change that.",
            )
