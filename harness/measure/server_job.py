"""A calibration with an endpoint: which device is the server's, when it is measured, and the server's lifetime."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from roofcal.calibration.model.memory import check_deployment, require_fit
from roofcal.calibration.server.probe_plan import FULL, QUICK
from roofcal.calibration.specs.deployment import Gpu
from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.facts import Facts
from roofcal.harness.answer.hits import cached_share
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.device import measure_device, plan_device, why_not_timed
from roofcal.harness.measure.kept_kernels import check_kernels, copy_kernels, open_kernels
from roofcal.harness.measure.launch import check_launch, launched, words_of
from roofcal.harness.measure.live_bench import LiveBench
from roofcal.harness.measure.load import endpoint_for, without_secrets, worker_pool
from roofcal.harness.measure.load_run import Target
from roofcal.harness.measure.server import ServerPlan, calibrate_server
from roofcal.harness.measure.server_subject import CPU, Subject, identify
from roofcal.harness.measure.validation import plan_traffic
from roofcal.harness.terminal import Progress, heartbeat
from roofcal.harness.workload import TRACE_FILE
from roofcal.kernels.nvml import LocalGpu, local_gpus
from roofcal.loadgen.server.command import command_facts
from roofcal.loadgen.server.handshake import check_long_replies, hidden_prompt_limit, probe
from roofcal.loadgen.server.info import ServerInfo, server_conditions
from roofcal.loadgen.server.metrics import scrape
from roofcal.loadgen.server.process import is_this_machine, local_server
from roofcal.loadgen.workload.traces import encode_trace
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.conditions import declared, detected, unknown
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored, Writer
from roofcal.results.store.redact import redact_line


class ServerJob:
    """One calibration of a server. The constructor checks all the input that it can without the server."""

    def __init__(self, options: CalibrateOptions, given: Facts, earlier: Stored | None) -> None:
        self.options, self.given = options, given
        self.command = command_facts(words_of(options.launch or ""))
        url = _launch_url(self.command) if options.url is None else options.url
        capacity = earlier.record.server.capacity_req_s if earlier and earlier.record.server else None
        self.traffic = dataclasses.replace(plan_traffic(options, earlier), earlier_capacity_req_s=capacity)
        self.endpoint = endpoint_for(options, url, self.traffic.workload)
        self.kernels = open_kernels(options.kernels, options.archive, earlier) if options.kernels else None
        self.cached_share = cached_share(options.cached_share, options.archive)
        self.is_local = is_this_machine(self.endpoint)
        if options.launch is not None:
            check_launch(options.launch, self.endpoint)

    def stored_options(self) -> dict[str, Any]:
        launch = self.options.launch
        stored = without_secrets(self.options, self.endpoint, self.traffic.workload)
        if isinstance(self.options.cached_share, str):  # `latest` would be another record in a rerun
            stored["cached_share"] = str(self.cached_share)
        return stored | ({"launch": redact_line(launch)} if launch else {})

    def run(self, writer: Writer, progress: Progress) -> None:
        record, launch = writer.record, self.options.launch
        gpus = local_gpus() if self.is_local else []
        with ExitStack() as stack:
            pool = stack.enter_context(worker_pool(self.options))
            if launch is not None:
                record.conditions["server.launch"] = declared(redact_line(launch))
                if gpus or self.options.device or self.kernels or self.given["gpu"] == CPU:
                    subject = identify(self.given, None, self.command, [gpu.name for gpu in gpus])
                    self._check(subject)
                    self._device(subject, _of_kind(gpus, subject.facts.gpu), writer, progress)
                stack.enter_context(launched(launch, self.endpoint, self.options.launch_timeout, progress))
            with heartbeat(progress, f"probing {self.endpoint.url}", self.endpoint.timeout_s):
                server = self._handshake()
            process = local_server(self.endpoint)
            own = [gpu for gpu in (local_gpus() if gpus else []) if process.pids & set(gpu.pids)]
            names = [gpu.name for gpu in own or (gpus if launch is not None else [])]
            subject = identify(self.given, server, self.command | process.facts, names, len(own))
            self._describe(record, server, subject)
            self._check(subject)
            traffic = self.traffic.counted(self.endpoint, server)
            traffic = traffic.within(min(filter(None, (server.context_tokens, server.kv_tokens)), default=None))
            if launch is None:
                self._device(subject, own, writer, progress)
            if record.device is None:
                record.conditions.setdefault(
                    "device.name", unknown("no device of this machine is known to be the server's")
                )
            if traffic.workload.trace:
                writer.append(TRACE_FILE, encode_trace(traffic.workload.trace.schedule))
            record.warnings += traffic.workload.notices
            for notice in traffic.workload.notices:
                progress(f"warning: {notice.message}")
            is_engine = "engine" in process.facts
            counted = bool(self.options.replicas or self.options.decode_workers or server.workers or server.simulated)
            plan = ServerPlan(
                deployment=subject.facts.deployment(gpu=subject.facts.gpu or _ceilings(record.device)),
                declared_limits=subject.declared_limits,
                context_tokens=server.context_tokens,
                speculative=bool(server.speculative),
                cached_share=self.cached_share,
                data_sheet=subject.facts.gpu is not None,
                budget=QUICK if self.options.quick else FULL,
                traffic=traffic,
                # An engine tells its own ranks, but not whether a load balancer stands before more of its kind.
                replicas_known=counted or is_engine,
                seed=self.options.seed,
                stated=self.command | process.facts | server.tuning,
            )
            target, uuid = Target(self.endpoint, server, pool), own[0].uuid if own else None
            # A listener that is not an engine may be a proxy, whose engine would count as other work.
            pids = process.pids if is_engine or launch is not None else frozenset()
            bench = LiveBench(target, writer, progress, uuid, pids)
            calibrate_server(plan, bench, record, progress)

    def _handshake(self) -> ServerInfo:
        server = probe(self.endpoint, self.options.model, history=self.traffic.workload.has_history)
        if server.honours_length and (server.engine not in ENGINES or server.front_end):
            check_long_replies(self.endpoint, server)
        if self.options.fit_context:
            longest = int(self.traffic.sample().prompt_tokens.max())
            if limit := hidden_prompt_limit(self.endpoint, server, longest):
                server.context_tokens = limit
        return server

    def _check(self, subject: Subject) -> None:
        if self.kernels:
            check_kernels(self.kernels.record, subject.facts)
        if subject.facts.gpu:
            deployment = subject.facts.deployment()
            check_deployment(deployment)
            require_fit(deployment)
        elif not (self.is_local or self.kernels or self.options.device):
            raise InputError(
                f"--gpu cpu needs the server's CPU measured, and {self.endpoint.host} is not this machine. "
                "Run roofcal calibrate there, and pass its record with --kernels."
            )

    def _describe(self, record: Record, server: ServerInfo, subject: Subject) -> None:
        record.conditions |= server_conditions(server) | subject.conditions | self.traffic.conditions()
        record.conditions["server.url"] = declared(self.endpoint.url)
        record.conditions["server.simulated"] = detected(server.simulated)
        record.simulated |= server.simulated
        record.warnings += subject.warnings
        if not server.honours_length:
            raise InputError(
                f"{self.endpoint.url} ends its replies early, as it honours neither ignore_eos nor min_tokens, "
                "so no batch can be held to be timed. Use roofcal load --allow-eos."
            )
        if server.speculative and not subject.facts["draft_method"]:
            message = (
                "The server speculates by a method that it does not name, so its factors are per token, not per step."
            )
            record.warnings.append(Notice("speculative_decoding", f"{message} Add --draft-method and --draft-tokens."))
        if others := self._other_requests(server):
            message = (
                f"The server was running {others:,.0f} other requests, which lowers every factor. Use an idle one."
            )
            record.warnings.append(Notice("other_traffic", message))

    def _other_requests(self, server: ServerInfo) -> float:
        """Count the requests that the server is running. It is asked twice, as a gauge may still count our probe."""
        reading = scrape(self.endpoint, server)
        if reading and reading.running:
            time.sleep(1.5)
            reading = scrape(self.endpoint, server)
        return (reading and reading.running) or 0

    def _device(self, subject: Subject, gpus: Sequence[LocalGpu], writer: Writer, progress: Progress) -> None:
        """Measure the kernels if the server's device is here and may be loaded. `gpus` are those that it runs on."""
        options, record = self.options, writer.record
        record.conditions |= subject.conditions
        if self.kernels:
            copy_kernels(self.kernels, subject.facts, writer)
            return
        if subject.facts.gpu and not options.device:
            if not gpus:
                return
            if reason := subject.facts.shape and why_not_timed(subject.facts.shape):
                record.conditions["device.name"] = unknown(reason)
                return
            if options.launch is None and not options.allow_busy:
                reason = "the server holds the GPU. Use --launch, or --kernels with an earlier record"
                record.conditions["device.name"] = unknown(reason)
                return
        # A CPU's ceilings are those of fp32, into which engines widen their weights.
        facts, kind = (
            (subject.facts, "cuda") if subject.facts.gpu else (subject.facts.without("dtype", "kv_dtype"), CPU)
        )
        measure_device(plan_device(options, facts, kind), writer, progress)
        record.conditions |= subject.conditions


def _launch_url(command: dict[str, str]) -> str:
    if "port" not in command:
        raise InputError(
            "--launch leaves in doubt where the server will answer. Add --url, such as http://127.0.0.1:8000."
        )
    host = command.get("host", "127.0.0.1")
    return f"http://{f'[{host}]' if ':' in host else host}:{command['port']}"


def _of_kind(gpus: Sequence[LocalGpu], sheet: Gpu | None) -> list[LocalGpu]:
    """Keep the GPUs that a data sheet describes. A user's own sheet that names no device describes them all."""
    return [gpu for gpu in gpus if sheet and (gpu.name in sheet.device_names or not sheet.device_names)]


def _ceilings(device: DeviceReport | None) -> Gpu:
    if not (device and device.peak_bytes_per_s and device.peak_flops_per_s):
        raise RoofcalError(
            "the CPU's ceilings could not be measured, and it has no data sheet. See the record's skips."
        )
    return Gpu(
        id=CPU,
        flops_per_s=dict.fromkeys(("fp32", "bf16", "fp16"), device.peak_flops_per_s),
        bandwidth_bytes_per_s=device.peak_bytes_per_s,
        memory_label_gb=device.memory_bytes / 1e9,
        memory_bytes=device.memory_bytes,
        source="measured",
    )
