"""The load test: probe the server, run each load or search for the highest, and keep it all in one record."""

import dataclasses
import json
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from msgspec.structs import replace

from roofcal.harness.flags.measure import LoadOptions, RerunOptions
from roofcal.harness.host import host_conditions
from roofcal.harness.measure.load_run import Target, measure_run
from roofcal.harness.measure.load_subject import declared_conditions, served_conditions, usd_per_hour
from roofcal.harness.resolve import declared_facts
from roofcal.harness.terminal import Progress, heartbeat, silent
from roofcal.harness.workload import TRACE_FILE, read_workload, workload_conditions
from roofcal.kernels.cpu_info import usable_cores
from roofcal.loadgen.endpoint import Endpoint, make_endpoint
from roofcal.loadgen.run.liveness import is_alive
from roofcal.loadgen.run.max_rate import MOST_RATE, find_max_rate
from roofcal.loadgen.run.runner import Observer, call_all, shard_count
from roofcal.loadgen.run.stopping import LostCause, Runaway, Silence
from roofcal.loadgen.run.workers import WorkerPool, local_pool
from roofcal.loadgen.server.handshake import hidden_prompt_limit, pause_before_load_s, probe
from roofcal.loadgen.server.trust import remember
from roofcal.loadgen.workload.description import WorkloadSpec
from roofcal.loadgen.workload.schedules import at_rate, fit_context, longest_request
from roofcal.loadgen.workload.sessions import request_s, session_s
from roofcal.loadgen.workload.traces import encode_trace
from roofcal.results.errors import InputError
from roofcal.results.metrics.slo import slo_text
from roofcal.results.schema.conditions import declared, detected
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import MaxRate, Run, RunSetup
from roofcal.results.store.archive import Stored, Writer, new_record
from roofcal.results.store.redact import REDACTED, redact_body, redact_header, redact_url

Repeated = TypeVar("Repeated", bound=LoadOptions)

_SPARE_FILES = 32
_MOST_LOCAL_WORKERS_PER_CORE = 4


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the record of what was measured before it."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record = record


def run_load(
    options: LoadOptions, progress: Progress = silent, command: Sequence[str] = (), *, earlier: Stored | None = None
) -> Record:
    """Run the load test that the options describe. In a rerun, the trace is that of the `earlier` record."""
    if options.url is None:
        raise InputError("no endpoint was named. Add --url, such as --url http://localhost:8000.")
    workload = read_workload(options, earlier)
    endpoint = endpoint_for(options, options.url, workload)
    # A load test needs no data sheet and no shape.
    facts = declared_facts(options, names_suffice=True)
    conditions = declared_conditions(facts, options.price) | workload_conditions(workload, options)
    stored = without_secrets(options, endpoint, workload)
    for notice in workload.notices:  # while there is still time to stop the run
        progress(f"warning: {notice.message}")
    writer = None
    try:
        with (
            new_record(options.archive, "load", command=command, options=stored, conditions=conditions) as writer,
            worker_pool(options) as pool,
        ):
            with heartbeat(progress, f"probing {endpoint.url}", endpoint.timeout_s), ThreadPoolExecutor() as threads:
                host = threads.submit(host_conditions)  # while the probe waits for its replies
                server = probe(endpoint, options.model, own_prompts=bool(workload.own), history=workload.has_history)
            served, writer.record.warnings = served_conditions(facts, options.price, server)
            writer.record.conditions |= served | host.result()
            if options.allow_eos:
                server.dialect = replace(server.dialect, ignore_eos=False, min_tokens=False)
            _LoadTest(options, workload, Target(endpoint, server, pool), writer, writer.record, progress).run()
    except KeyboardInterrupt:
        if writer is None:
            raise
        raise Interrupted(writer.record) from None
    return writer.record


def rerun_load(stored: Stored, given: RerunOptions, progress: Progress = silent, command: Sequence[str] = ()) -> Record:
    """Repeat a record's load test. A record is untrusted, so it does not pick the Ray cluster."""
    record = stored.record
    options = repeated_options(LoadOptions, record, given, ray=given.ray)
    if record.options.get("ray") and not given.ray:
        options = options.changed(workers=min(options.workers or 1, usable_cores()))
    return run_load(options, progress, command, earlier=stored)


def repeated_options(kind: type[Repeated], record: Record, given: RerunOptions, **changes: object) -> Repeated:
    """Rebuild a record's options, with its secrets from `given`. A record is untrusted, so it never picks the key."""
    changes |= {"url": given.url or record.options.get("url"), "archive": given.archive}
    try:
        options = kind.from_record(record.options, **changes)
    except InputError as error:
        raise InputError(f"{record.id} does not say how it was run: {error} Run roofcal {record.kind} anew.") from None
    if options.headers and not given.headers:
        names = ", ".join(header.partition(":")[0] for header in options.headers)
        raise InputError(f"{record.id} was run with headers ({names}), whose values are not stored. Add --header.")
    body = (options.extra_body or {}) | (given.extra_body or {})
    if given.extra_body:  # a field whose name was redacted cannot be given again by that name
        body.pop(REDACTED, None)
    if withheld := [name for name, value in body.items() if REDACTED in f"{name}{value}"]:
        fields = ", ".join(withheld)
        raise InputError(
            f"{record.id} does not store these fields of --extra-body: {fields}. Give them with that flag."
        )
    extra_body = json.dumps(body) if body else None
    return options.changed(headers=given.headers, api_key_env=given.typed.get("api_key_env"), extra_body=extra_body)


def endpoint_for(options: LoadOptions, url: str, workload: WorkloadSpec) -> Endpoint:
    """Describe the endpoint. Sessions go to the chat API by default, as they do in production."""
    chat = workload.own and workload.own.need_chat
    endpoint = make_endpoint(
        url,
        served_model=options.served_model,
        api=options.api or ("chat" if chat or workload.has_history else None),
        api_key_env=options.api_key_env,
        headers=options.headers,
        ca_file=options.ca_file,
        extra_body=options.extra_body,
        timeout_s=options.timeout,
    )
    if chat and endpoint.api != "chat":
        raise InputError(f"{options.prompts or options.trace} holds messages, which only chat takes. Leave out --api.")
    remember(endpoint)
    return endpoint


def without_secrets(options: LoadOptions, endpoint: Endpoint, workload: WorkloadSpec) -> dict[str, Any]:
    """Return the options as a record stores them, with secrets redacted."""
    stored = options.stored()
    cleaned = {
        "url": endpoint.url,
        "api": endpoint.api,
        "headers": [redact_header(header) for header in options.headers],
        "extra_body": "extra_body" in stored and redact_body(stored["extra_body"]),
        "ray": options.ray and redact_url(options.ray),
        "prompts": options.prompts and str(options.prompts.absolute()),
        "trace": options.trace and workload.own and str(options.trace.absolute()),
        "ca_file": options.ca_file and str(options.ca_file.absolute()),
    }
    return stored | {key: value for key, value in cleaned.items() if value}


def worker_pool(options: LoadOptions) -> AbstractContextManager[WorkerPool]:
    if options.ray:
        from roofcal.loadgen.run.ray_workers import ray_pool

        return ray_pool(options.ray, options.workers)
    workers, cores = options.workers or 1, usable_cores()
    if workers > _MOST_LOCAL_WORKERS_PER_CORE * cores:
        raise InputError(f"--workers {workers} is too many for {cores} cores. Give fewer, or use --ray.")
    return local_pool(workers)


@dataclasses.dataclass
class _LoadTest:
    """The runs of one record: one for each load, or the trials of a search."""

    options: LoadOptions
    workload: WorkloadSpec
    target: Target
    writer: Writer
    record: Record
    progress: Progress
    prompt_limit: int | None = None  # one that the server enforces and does not report

    def run(self) -> None:
        workload, loads = self.workload, self.workload.loads()
        self._describe()
        self._prepare(*loads[0])
        if self.options.find_max_rate:
            self._search()
            return
        heaviest = max(loads, key=lambda load: load[0] or load[1] or 0)
        if heaviest != loads[0]:  # a sweep must not fail on its input halfway
            self._schedule(workload, *heaviest)
        overloaded = math.inf
        for rate, concurrency in loads:
            if (rate or 0) > overloaded:
                self._warn("rate_skipped", f"The rate {rate:g} was skipped, as {overloaded:g} overloaded the server.")
                continue
            setup = self._measure(workload, rate, concurrency).setup
            if rate and setup and setup.stopped == "overload":
                overloaded = rate

    def _prepare(self, rate: float | None, concurrency: int | None) -> None:
        """Find a limit on prompts that the server does not report, and pause so that probing trips no rate limit."""
        endpoint, server = self.target.endpoint, self.target.server
        if self.options.fit_context and not self.workload.own:
            longest = int(self.workload.schedule(rate, concurrency).prompt_tokens.max())
            self.prompt_limit = hidden_prompt_limit(endpoint, server, longest)
        if (pause_s := pause_before_load_s(server, rate)) > 1:
            self.progress(f"waiting {pause_s:.0f} s, so that the probe does not add to the request rate")
        time.sleep(pause_s)

    def _describe(self) -> None:
        record, target, trace = self.record, self.target, self.workload.trace
        record.simulated = target.server.simulated
        record.conditions["server.url"] = declared(target.endpoint.url)
        record.conditions["client.workers"] = detected(len(target.pool))
        if self.options.ray:
            record.conditions["client.nodes"] = detected(len(set(call_all(target.pool, "node"))))
        if self.options.extra_body:
            record.conditions["workload.extra_body"] = declared(record.options["extra_body"])
        if trace:
            self.progress(
                f"the trace has {trace.schedule.arrivals:,} arrivals over {trace.schedule.arrival_s[-1]:,.1f} s"
            )
            self.writer.append(TRACE_FILE, encode_trace(trace.schedule))
        record.warnings += self.workload.notices
        if target.server.rejected:
            self._warn("fields_rejected", f"The server rejects {', '.join(target.server.rejected)}, so none were sent.")
        self.writer.checkpoint()

    def _warn(self, code: str, message: str) -> None:
        if all(warning.message != message for warning in self.record.warnings):
            self.record.warnings.append(Notice(code, message))

    def _measure(self, workload: WorkloadSpec, rate: float | None, concurrency: int | None) -> Run:
        options, schedule = self.options, self._schedule(workload, rate, concurrency)
        if options.find_max_rate and rate:  # all trials share one seed, so its sampling error would bias the result
            schedule = at_rate(schedule, rate)
        elif workload.trace:
            rate = schedule.rate
        setup = RunSetup(
            rate=None if rate == math.inf else rate,
            arrivals=workload.arrivals,
            ramp=workload.ramp,
            warmup_s=workload.warmup_s,
            slo=slo_text(options.slo) or None,
            usd_per_hour=usd_per_hour(self.record.conditions),
            fixed_outputs=not options.allow_eos and self.target.endpoint.extra_body.get("ignore_eos") is not False,
        )
        rules: list[Observer] = []
        if options.stop_early:
            # A trace's burst may pass, and only steady arrivals show that a queue will not.
            rules.append(Runaway(options.slo, watch_queue=workload.arrivals not in (None, "trace")))
            rules.append(Silence(self.record.runs))
            if options.find_max_rate:
                rules.append(LostCause(options.slo, len(schedule), workload.warmup_s))
        own = workload.own.prompts if workload.own else ()
        return measure_run(self.writer, self.target, schedule, setup, self.progress, stop_rules=rules, own_prompts=own)

    def _search(self) -> None:
        workload = self.workload
        trace_rate = workload.trace and workload.trace.schedule.rate

        def trial(rate: float, requests: int | None) -> Run:
            if trace_rate:  # all of it, as a part would lack its bursts
                warmup_s = workload.warmup_s * trace_rate / rate
                return self._measure(dataclasses.replace(workload, warmup_s=warmup_s), rate, None)
            if requests is None:
                count = min(workload.requests or math.inf, rate * (workload.duration_s or math.inf))
            else:
                count = requests + 1.2 * rate * workload.warmup_s
            return self._measure(dataclasses.replace(workload, requests=math.ceil(count), duration_s=None), rate, None)

        def keep(found: MaxRate) -> None:
            time_scale = found.rate / trace_rate * workload.time_scale if trace_rate and found.rate else None
            self.record.max_rate = replace(found, time_scale=time_scale)
            if found.limited_by == "server_died":
                died = f"The server died during the trial at {found.failing_rate:g} req/s, so the search stopped."
                self.record.warnings.append(Notice("server_died", f"{died} See its log.", True))
            self.writer.checkpoint()

        server = self.target.server
        find_max_rate(
            trial,
            self.options.slo,
            start=workload.rates[0],
            most=workload.rates[1] if len(workload.rates) > 1 else MOST_RATE,
            request_s=session_s(workload.sample(2000), server.idle_ttft_s, server.idle_tpot_s),
            fixed_size=workload.sized or bool(trace_rate),
            is_alive=lambda: is_alive(self.target.endpoint, server),
            so_far=keep,
        )

    def _schedule(self, workload: WorkloadSpec, rate: float | None, concurrency: int | None) -> Schedule:
        schedule, server = workload.schedule(rate, concurrency), self.target.server
        if self.prompt_limit:
            schedule = fit_context(schedule, self.prompt_limit) if schedule.has_history else schedule
            schedule = dataclasses.replace(schedule, prompt_tokens=schedule.prompt_tokens.clip(max=self.prompt_limit))
            self._warn(
                "lengths_cut", f"Prompts were shortened to {self.prompt_limit:,} tokens: the server refuses longer."
            )
        limit = None if workload.own else server.context_tokens  # the lengths of text are only estimates
        if limit and (longest := longest_request(schedule)) > limit:
            if not self.options.fit_context:
                raise InputError(
                    f"the longest request has {longest:,} tokens, and the server's context holds {limit:,}. "
                    "Ask for less, or add --fit-context to shorten such requests."
                )
            # llama.cpp ends a reply one token before its context is full, and text is counted only roughly.
            room = limit - 1 if server.dialect.token_ids else int(0.98 * limit)
            ended = ", and sessions end before a turn that would not fit" * schedule.has_history
            schedule = fit_context(schedule, room)
            self._warn(
                "lengths_cut", f"Requests over {room:,} tokens were shortened to fit the server's context{ended}."
            )
        _require_files(self.target, schedule)
        return schedule


def _require_files(target: Target, schedule: Schedule) -> None:
    """Raise the limit on open files, and refuse a load with more streams than it allows."""
    server, span_s = target.server, float(schedule.arrival_s[-1])
    share = min(request_s(schedule, server.idle_ttft_s, server.idle_tpot_s) / span_s, 1.0) if span_s else 1.0
    streams = schedule.concurrency or math.ceil(len(schedule) * share)
    needed = math.ceil(streams / shard_count(schedule, len(target.pool))) + _SPARE_FILES
    if needed > (limit := min(call_all(target.pool, "file_limit"))):
        raise InputError(
            f"about {streams:,} streams would be open at once, and a process here may open {limit:,} files. "
            f"Raise the hard limit (ulimit -Hn) to {needed:,} or more, or add --workers."
        )
