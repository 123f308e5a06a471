"""`roofcal watch`: follow servers' metrics, refit now and then, and keep it all in one record."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from roofcal.calibration.decide.settings_advice import without_search
from roofcal.calibration.factors.recorded import CARD
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.memory import check_deployment, require_fit
from roofcal.calibration.server.notices import limit_differs
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines.engine import Engine
from roofcal.calibration.specs.facts import Facts
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.watch import incidents, notices, observed
from roofcal.calibration.watch.findings import Analysis
from roofcal.calibration.watch.review import review_watch
from roofcal.calibration.watch.windows import MetricsWindow, Tracker, Windows, header, row, total
from roofcal.harness.answer.hits import cached_share
from roofcal.harness.flags.watch import WatchOptions
from roofcal.harness.host import host_conditions
from roofcal.harness.measure.load import Interrupted
from roofcal.harness.measure.load_subject import ONE_GPU_ASSUMED, PRICE
from roofcal.harness.measure.server_subject import identify
from roofcal.harness.measure.watch_sources import Source, endpoint_of, open_source
from roofcal.harness.resolve import declared_facts
from roofcal.harness.terminal import Progress, silent
from roofcal.loadgen.server.counters import Scrape, engine_in, models_in, reading
from roofcal.loadgen.server.info import server_conditions
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.metrics.slo import slo_text
from roofcal.results.schema.conditions import declared, detected
from roofcal.results.schema.factors import EFFICIENCIES
from roofcal.results.schema.findings import Notice, is_valid
from roofcal.results.schema.record import Record
from roofcal.results.schema.watch import WATCH_METHOD, WINDOWS_FILE, WatchReport
from roofcal.results.store.archive import Writer, new_record
from roofcal.results.store.redact import redact_header
from roofcal.results.text import clock, figure

MOST_SOURCES = 1024
_STATUS_S = 10.0
_FIRST_REFIT_S, _LONGEST_REFIT_S = 60.0, 300.0
# What only a completion request can tell.
_HANDSHAKE = ("api", "token_ids", "ignore_eos", "reports_usage", "counts_each_chunk", "rejected_fields")


def run_watch(
    options: WatchOptions,
    progress: Progress = silent,
    command: Sequence[str] = (),
    on_refit: Callable[[Record], None] = lambda record: None,
    source: Source | None = None,
) -> Record:
    """`on_refit` is given the record each time that a live watch has brought it up to date."""
    given, source = declared_facts(options), source or open_source(options)
    stored = _without_secrets(options)
    if given.gpu and GPUS.get(given.gpu.id) != given.gpu:
        stored[CARD] = msgspec.to_builtins(given.gpu)
    conditions = host_conditions() | ({PRICE: declared(options.price)} if options.price else {})
    with new_record(options.archive, "watch", command=command, options=stored, conditions=conditions) as writer:
        writer.record.threshold, writer.record.methods["watch"] = options.threshold, WATCH_METHOD
        watcher = _Watcher(options, given, source, writer)
        try:
            watcher.follow(progress, on_refit)
        except KeyboardInterrupt:
            writer.interrupted = True
        progress("fitting the engine's factors")
        watcher.finish()
    if writer.interrupted:
        raise Interrupted(writer.record)
    return writer.record


def _without_secrets(options: WatchOptions) -> dict[str, Any]:
    cleaned = {
        "url": [endpoint_of(options, url).url for url in options.url],
        "prometheus": options.prometheus and endpoint_of(options, options.prometheus).url,
        "headers": [redact_header(line) for line in options.headers],
    }
    return options.stored() | {key: value for key, value in cleaned.items() if value}


class _Watcher:
    # Known from the first scrape on:
    engine: Engine
    deployment: Deployment  # of one source
    start_s: float
    stated: dict[str, str]  # the settings in its command line and on its pages

    def __init__(self, options: WatchOptions, given: Facts, source: Source, writer: Writer) -> None:
        self.options, self.given, self.source, self.writer = options, given, source, writer
        self.trackers: dict[str, Tracker] = {}
        self.windows, self.missed, self.model = Windows(), 0, options.served_model
        self.other_models: set[str] = set()
        self.setup_warnings: list[Notice] = []
        self.differing_limits: list[Notice] = []
        self.cached_share = cached_share(options.cached_share, options.archive)

    def follow(self, progress: Progress, on_refit: Callable[[Record], None]) -> None:
        is_live, status_s, refit_s = bool(self.options.url), 0.0, _FIRST_REFIT_S
        recent: list[MetricsWindow] = []
        for scrape in self.source.scrapes():
            window = self._take(scrape)
            if not self.trackers:
                continue
            elapsed_s = scrape.at_s - self.start_s
            recent += [window] if window else []
            if elapsed_s >= status_s:
                progress(self._status(elapsed_s, recent) if is_live else f"read {clock(elapsed_s)} of history")
                status_s, recent = elapsed_s + (_STATUS_S if is_live else 3600), []
            if is_live and elapsed_s >= refit_s and self.windows.count:
                refit_s = elapsed_s + min(max(elapsed_s / 4, _FIRST_REFIT_S), _LONGEST_REFIT_S)
                self._analyse()
                self.writer.checkpoint()
                on_refit(self.writer.record)

    def finish(self) -> None:
        for tracker in self.trackers.values():
            self._keep(tracker.close())
        if self.windows.count:
            self._review(self._analyse())
        elif self.other_models and not self.trackers:
            raise InputError(
                f"the metrics have no model {self.model!r}. They have {', '.join(sorted(self.other_models))}."
            )
        elif not self.writer.interrupted:
            error = RoofcalError if self.options.url else InputError
            raise error("there were no two scrapes of a server with no restart between them, so nothing was measured.")

    def _take(self, scrape: Scrape) -> MetricsWindow | None:
        models = models_in(scrape.samples)
        self.model = self.model or min(models, default=None)
        self.other_models |= models - {self.model}
        if self.other_models and not self.options.served_model:
            names = ", ".join(sorted({str(self.model), *self.other_models}))
            raise InputError(f"the metrics are of several models ({names[:300]}). Pick one with --served-model.")
        if models and self.model not in models:
            return None
        samples = [sample for sample in scrape.samples if sample.labels.get("model_name", self.model) == self.model]
        engine = engine_in(samples)
        if not (engine and (found := reading(engine, samples))):
            self.missed += 1
            return None
        if not self.trackers:
            self._identify(scrape, engine, round(found["ranks"]))
        if engine is not self.engine:
            raise InputError(f"{scrape.source} runs {engine.title}, and others {self.engine.title}. Watch them apart.")
        if scrape.source not in self.trackers:
            if len(self.trackers) == MOST_SOURCES:
                raise InputError(f"the metrics are of over {MOST_SOURCES:,} servers. Watch fewer, or for less long.")
            kv_tokens = limits(self.deployment).kv_tokens * self.deployment.replicas / found["ranks"]
            self.trackers[scrape.source] = Tracker(len(self.trackers), kv_tokens)
        return self._keep(self.trackers[scrape.source].add(scrape.at_s - self.start_s, found))

    def _keep(self, window: MetricsWindow | None) -> MetricsWindow | None:
        if window:
            self.writer.append(WINDOWS_FILE, (header() * (not self.windows.count) + row(window)).encode())
            self.windows.add(window)
        return window

    def _identify(self, first: Scrape, engine: Engine, ranks: int) -> None:
        """Take the deployment from the flags and from the first server. The others are taken to be like it."""
        record = self.writer.record
        server, command = self.source.describe(first, engine, self.model or "")
        if self.other_models or not server.replicas:  # the page's own count takes in every model
            server.replicas = max(1, ranks // (server.attention_dp or self.given["attention_dp"] or 1))
        subject = identify(self.given.without("replicas"), server, command, [])
        self.engine, self.start_s, self.stated = engine, first.at_s, command | server.tuning
        self.reported, self.declared_limits = subject.facts.deployment(), subject.declared_limits
        self.deployment = replace(self.reported, **subject.declared_limits)
        check_deployment(self.deployment)
        require_fit(self.deployment)
        reported = server_conditions(server)
        record.conditions |= {key: reported[key] for key in reported if key.removeprefix("server.") not in _HANDSHAKE}
        record.conditions |= subject.conditions | {"server.url": declared(first.source)}
        record.simulated = server.simulated
        self.setup_warnings = subject.warnings + [ONE_GPU_ASSUMED] * bool(
            self.options.price and record.conditions["tp"].source == "unknown"
        )
        self.reports_speculation = bool(server.speculative)

    def _status(self, elapsed_s: float, recent: Sequence[MetricsWindow]) -> str:
        if not recent:
            return f"watching {self.engine.title} at {', '.join(self.trackers)}" if not elapsed_s else "no answer"
        traffic = observed.observed_traffic(recent, 1 / len({window.source for window in recent}))
        return (
            f"{figure(traffic.req_s)} req/s, {figure(traffic.output_tok_s)} output tok/s, "
            f"{traffic.running:.0f} running, {traffic.waiting:.0f} waiting, "
            f"KV cache {traffic.kv_usage:.0%} full, ITL {figure(traffic.itl_ms)} ms"
        )

    def _analyse(self) -> Analysis:
        """Bring the record up to date."""
        record, options, windows = self.writer.record, self.options, list(self.windows)
        report = self._report(windows)
        deployment = replace(self.deployment, replicas=report.replicas)
        limit = observed.batch_limit(windows, report.replicas_per_source)
        self.differing_limits = list(self._differing_limits(limit, total(windows).peak_running))
        if limit and deployment.max_batch is None:
            deployment = replace(deployment, max_batch=limit)
            record.conditions["server.max_batch"] = detected(
                limit, "requests queued behind so many, with KV cache free"
            )
        knows_budget = deployment.max_step_tokens is not None or "engine" in self.stated  # from its command line
        analysis = Analysis(
            deployment, windows, report, options.threshold, options.slo, knows_budget, self.reports_speculation
        )
        trackers = list(self.trackers.values())
        mixed_up = list(incidents.mixed_up(trackers, report.sources))
        if not mixed_up:
            analysis.run()
        if not knows_budget:
            record.conditions.pop("server.max_step_tokens", None)  # that of an earlier refit
            if budget := analysis.deployment.max_step_tokens:
                record.conditions["server.max_step_tokens"] = detected(budget, "the best fit to the timing")
        if options.price and (tok_s := report.traffic.output_tok_s * report.replicas):
            report.usd_per_mtok = usd_per_mtok(options.price * deployment.gpus, tok_s)
            if capacity := report.capacity_req_s:
                served_share = report.traffic.req_s * report.replicas / capacity.value
                report.capacity_usd_per_mtok = report.usd_per_mtok * served_share
        record.watch, record.gaps = report, analysis.gaps
        record.factors.engine = report.model if report.measured.keys() >= set(EFFICIENCIES) else None
        found = mixed_up or [*notices.of_analysis(analysis), *incidents.incidents(report, windows)]
        differing = [*self._replica_notices(report), *self.differing_limits]
        record.warnings = [*self.setup_warnings, *self.source.notices(), *differing, *found]
        record.conditions["replicas"] = (
            declared(report.replicas)
            if "replicas" in self.given
            else detected(report.replicas, "those that were watched")
        )
        for name in ("prompt_tokens", "output_tokens"):
            if mean := getattr(report.traffic, name):
                record.conditions[name] = detected(round(mean), "the mean of the traffic")
        return analysis

    def _review(self, analysis: Analysis) -> None:
        record = self.writer.record
        if self.differing_limits:
            reason = "a limit that was given is not the server's"
            record.advice, record.advice_notes = without_search(analysis.deployment, self.stated, reason)
        elif is_valid(record.warnings):
            record.advice, record.advice_notes = review_watch(analysis, self.stated, self.cached_share)

    def _report(self, windows: Sequence[MetricsWindow]) -> WatchReport:
        per_source = self.deployment.replicas
        return WatchReport(
            started=datetime.fromtimestamp(self.start_s, UTC).isoformat(timespec="seconds").replace("+00:00", "Z"),
            duration_s=max(window.end_s for window in windows),
            sources=list(self.trackers),
            replicas_per_source=per_source,
            replicas=self.given["replicas"] or self._watched_replicas(windows),
            windows=self.windows.count,
            restarts=sum(tracker.restarts for tracker in self.trackers.values()),
            missed_scrapes=self.missed + sum(tracker.damaged for tracker in self.trackers.values()),
            traffic=observed.observed_traffic(windows, per_source),
            timeline=[observed.point(stretch, per_source) for stretch in observed.stretches(windows)],
            slo=slo_text(self.options.slo) or None,
        )

    def _watched_replicas(self, windows: Sequence[MetricsWindow]) -> int:
        """Count those that ran at the same time, on average. In a history, pods come and go under new names."""
        whole = total(windows)
        return max(1, math.floor(whole.seconds / (whole.end_s - whole.start_s) + 0.6)) * self.deployment.replicas

    def _differing_limits(self, batch_limit: int | None, peak_running: float) -> Iterator[Notice]:
        """Hold the user's limits against those that the server reports, and the batch that it was seen to run."""
        for name, stated in self.declared_limits.items():
            found = getattr(self.reported, name)
            if name == "max_batch" and found == stated:
                found = batch_limit or max(stated, round(peak_running / self.deployment.replicas))
            yield from limit_differs(name, stated, found)

    def _replica_notices(self, report: WatchReport) -> Iterator[Notice]:
        if "replicas" in self.given and report.replicas != (watched := self._watched_replicas(list(self.windows))):
            yield Notice(
                "declared_differs",
                f"--replicas says {report.replicas:,}, and {watched:,} were watched. Rates and capacity are scaled to "
                f"{report.replicas:,}, as if each got the same traffic.",
            )
