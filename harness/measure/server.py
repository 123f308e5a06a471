"""Calibrate a server: probe it, fit, then predict each validation run, make it, and explain its gaps."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.decide.setting_changes import well_set
from roofcal.calibration.decide.settings_advice import UNKNOWN_DRAFT, Review, Stated, review_settings, without_search
from roofcal.calibration.decide.tuning import Tuner
from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.step import Factors, central, draws, step_timer
from roofcal.calibration.server import notices as engine_checks
from roofcal.calibration.server.breakdown import breakdown, curve
from roofcal.calibration.server.causes import DRIFT, Surroundings, ValidationRun, explain
from roofcal.calibration.server.draft_steps import with_acceptance
from roofcal.calibration.server.fit import described, fit_probes, sends_tokens_late
from roofcal.calibration.server.forecast import Simulator, capacity_req_s, forecast, take_gaps
from roofcal.calibration.server.occupancy import client_delays_s
from roofcal.calibration.server.probe_plan import Budget, Prober
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import peak_flops_per_s
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.harness.measure.load_subject import usd_per_hour
from roofcal.harness.measure.server_layout import LIMITS
from roofcal.harness.measure.validation import Validation, ValidationLoad
from roofcal.harness.terminal import Progress
from roofcal.results.errors import RoofcalError
from roofcal.results.schema.conditions import declared, detected
from roofcal.results.schema.findings import Notice, is_valid
from roofcal.results.schema.record import Record
from roofcal.results.schema.requests import Samples, Schedule
from roofcal.results.schema.runs import Run
from roofcal.results.schema.server import SERVER_METHOD, SERVER_METHOD_OF, Probe, ServerReport

_LEAST_SCATTER = 0.02
_LAG_WARNINGS, _HARMLESS_LAG = ("client_lag", "host_pause"), 0.05
# What the calibration says better itself, or does on purpose.
_EXPECTED_WARNINGS = ("short_run", "saturated", "unsteady", "preemptions")


class Bench(Protocol):
    """The server, and the record that keeps what it answers."""

    def probe(self, name: str, schedule: Schedule) -> Samples: ...

    def run(self, case: ValidationLoad, deadline_s: float) -> tuple[Run, Samples, Surroundings]:
        """Adds the run to the record."""
        ...

    def checkpoint(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    deployment: Deployment  # with the limits that the server reports, or else the user
    declared_limits: dict[str, int]  # the user's, which the predictions use even where the server differs
    context_tokens: int | None
    speculative: bool = False
    cached_share: float | None = None  # to predict with, in place of the hits that follow from the workload
    data_sheet: bool = True
    budget: Budget
    traffic: Validation
    replicas_known: bool = True  # if not, the probes count them
    seed: int = 0
    stated: Stated | None = None  # the server's settings, for the advice. None asks for no advice.


def calibrate_server(plan: ServerPlan, bench: Bench, record: Record, progress: Progress) -> None:
    """Fills the record as it goes, so that whatever ends it early leaves all that was measured."""
    deployment = plan.deployment
    published = central(builtin_estimates(deployment))
    if record.device and record.device.all_reduce and record.device.all_reduce.ranks == deployment.tp:
        published = replace(published, allreduce_latency_s=record.device.all_reduce.latency_s.value)

    def run_probe(name: str, what: str, schedule: Schedule) -> Samples:
        bench.checkpoint()
        progress(f"probing: {what}")
        return bench.probe(name, schedule)

    prober = Prober(deployment, published, plan.budget, plan.context_tokens, run_probe)
    record.methods["server"] = SERVER_METHOD_OF.get(deployment.engine or "", SERVER_METHOD)
    report = record.server = ServerReport(
        peak_bytes_per_s=deployment.gpu.bandwidth_bytes_per_s * deployment.replica_gpus,
        peak_flops_per_s=peak_flops_per_s(deployment.gpu, deployment.dtype) * prefill_pool(deployment).replica_gpus,
        probes=prober.probes,
    )
    prober.probe_all(*plan.traffic.mean_lengths(), plan.replicas_known)
    progress("fitting the engine's factors")
    simulator = _fit(plan, prober, published, record)
    validation = _Validator(plan, bench, record, report, prober, simulator, progress)
    validation.prepare(published)
    try:
        validation.run_cases()
        validation.measure_drift()
    finally:
        validation.conclude()
    if plan.stated is not None:
        progress("searching the engine's settings")
        record.advice, record.advice_notes = validation.review(plan.stated)


def _fit(plan: ServerPlan, prober: Prober, published: Factors, record: Record) -> Simulator:
    found = prober.deployment
    fitted = fit_probes(found, prober.probes, published, record.factors.kernel, plan.seed)
    fitted = record.factors.engine = with_acceptance(fitted, found, prober.gains)
    factors = central(fitted)
    prober.probes[:] = described(found, factors, prober.probes)
    for name in ("max_batch", "kv_tokens"):
        value, stated = getattr(found, name), plan.declared_limits.get(name)
        if value != getattr(plan.deployment, name):
            record.conditions[f"server.{name}"] = detected(value, "a probe's batch did not form beyond it")
        if stated is not None:
            record.conditions[f"server.{name}"] = declared(stated)
        record.warnings += engine_checks.limit_differs(name, stated, value)
    if found.max_step_tokens and not plan.deployment.max_step_tokens:
        evidence = "from the steps that prompts took to join a batch"
        record.conditions["server.max_step_tokens"] = detected(found.max_step_tokens, evidence)
    reported = record.conditions.get("replicas")
    if found.replicas != plan.deployment.replicas or (
        prober.replicas_seen == found.replicas and not (reported and reported.value)
    ):
        record.conditions["replicas"] = detected(found.replicas, "from which streams of a batch each prompt stalled")
    record.warnings += engine_checks.replica_doubts(found.replicas, plan.replicas_known, prober.replicas_seen)
    record.warnings += engine_checks.above_peak(fitted, plan.data_sheet)
    record.warnings += engine_checks.blind_spots(found, fitted, prober.probes)
    record.warnings += engine_checks.poor_fit(prober.probes, record.threshold)
    if prober.lost:
        message = f"Left out of the fit, as requests failed or the batch did not hold: {'; '.join(prober.lost)}."
        record.warnings.append(Notice("probe_lost", message))
    if late := sends_tokens_late(found, prober.probes):
        record.conditions["server.late_tokens"] = detected(True, "a step's tokens left after the next step")
    return Simulator(replace(found, **plan.declared_limits), factors, late_tokens=late, cached_share=plan.cached_share)


class _Validator:
    def __init__(
        self,
        plan: ServerPlan,
        bench: Bench,
        record: Record,
        report: ServerReport,
        prober: Prober,
        simulator: Simulator,
        progress: Progress,
    ) -> None:
        self.plan, self.bench, self.record, self.report = plan, bench, record, report
        self.prober, self.simulator, self.progress = prober, simulator, progress
        self.cases: list[ValidationLoad] = []
        self.trials: dict[str, ValidationRun] = {}

    def prepare(self, published: Factors) -> None:
        plan, simulator, record = self.plan, self.simulator, self.record
        smallest_cache = min(
            limits(deployment).kv_tokens for deployment in (simulator.deployment, self.prober.deployment)
        )
        traffic = plan.traffic.within(
            min(filter(None, (plan.context_tokens, smallest_cache, self.prober.refused_above)))
        )
        traffic = traffic.paced(simulator, plan.budget)
        sample = self.sample = traffic.sample()
        capacity = self.report.capacity_req_s = capacity_req_s(simulator, sample)
        self.report.capacity_tok_s = capacity * float(sample.output_tokens.mean())
        if plan.data_sheet:  # the built-in factors say nothing of a CPU or an unlisted GPU
            typical = dataclasses.replace(simulator, factors=published)
            self.report.typical_share = capacity / capacity_req_s(typical, sample)
        self.cases = traffic.cases(capacity, plan.budget)
        record.conditions |= traffic.conditions()
        record.curve = curve(simulator, sample, capacity, usd_per_hour(record.conditions))
        record.warnings += engine_checks.binding_limits(simulator, sample, capacity, record.threshold)
        prompt = float(sample.prompt_tokens.mean())
        prefill_s = step_timer(simulator.deployment, simulator.factors)(0, 0, [(0, prompt, True)])
        record.warnings += engine_checks.slow_front_end(simulator.factors, published, prompt, prefill_s)

    def run_cases(self) -> None:
        for case in self.cases:
            self._run(case)

    def _run(self, case: ValidationLoad) -> None:
        record, simulator, probes = self.record, self.simulator, self.prober.probes
        self.progress(f"predicting: {case.name}")
        drawn = draws(record.factors.engine) if record.factors.engine else []
        batch = simulator.run(case.schedule).peak_batch * simulator.deployment.decoders
        predicted = forecast(simulator, drawn, _scatter(probes, batch), case.schedule, case.warmup_s)
        simulation = predicted.simulation
        record.warnings += engine_checks.beyond_probes(
            case.name, simulator.deployment, case.schedule, simulation, probes
        )
        expected_s = float(simulation.samples.requests["last_s"].max())
        self.progress(f"running: {case.name}, {len(case.schedule):,} requests, about {expected_s:.0f} s")
        self.report.cases.append(case.name)
        run, samples, around = self.bench.run(case, deadline_s=30 + 8 * expected_s)
        if not run.requests.ok:
            said = next((f" ({error.kind}: {error.message.rstrip('.')})" for error in run.errors), "")
            raise RoofcalError(f"no request of the run at {case.name} succeeded{said}. See the server's log.")
        self._pass_on(case, run, _lag_share(samples, simulation.samples))
        if around.noisy and all(warning.code != "noisy_host" for warning in record.warnings):
            seen = f"Other work took {around.others_cpu_share:.0%} of the CPU of the server's host"
            record.warnings.append(Notice("noisy_host", f"{seen}, which slows an engine. Calibrate when it is quiet."))
        gaps = take_gaps(case.name, predicted, samples, record.threshold, case.warmup_s)
        record.gaps += [gap for gap in gaps if gap.metric.removesuffix("_ms") not in run.withheld]
        self.trials[case.name] = ValidationRun(
            schedule=case.schedule,
            simulator=simulator,
            predicted=simulation,
            samples=samples,
            run=run,
            utilization=case.req_s / (self.report.capacity_req_s or np.inf),
            warmup_s=case.warmup_s,
            around=around,
            speculative=self.plan.speculative,
            largest_batch=max(probe.batch for probe in probes),
            true_kv_tokens=self.prober.deployment.kv_tokens,
        )
        self.bench.checkpoint()

    def _pass_on(self, case: ValidationLoad, run: Run, lag_share: float) -> None:
        """A run's warnings, each kind once. A lag that spoils a run's p99 may still leave the means that we use."""
        for warning in run.warnings:
            message, invalidates = f"{case.name}: {warning.message}", warning.invalidates
            if warning.code in _LAG_WARNINGS and lag_share < _HARMLESS_LAG:
                message = f"{case.name}: the client lagged at times. Means are reliable; percentiles are not."
                invalidates = False
            known = (*_EXPECTED_WARNINGS, *(earlier.code for earlier in self.record.warnings))
            if invalidates or warning.code not in known:
                self.record.warnings.append(Notice(warning.code, message, invalidates))

    def measure_drift(self) -> None:
        if not (pair := self.prober.repeat()):
            return
        first, again = described(self.prober.deployment, self.simulator.factors, pair)
        self.prober.probes[-1] = again
        drift = self.report.drift = _over_fitted(again) / _over_fitted(first) - 1
        if abs(drift) > DRIFT:
            message = f"A probe repeated at the end was {abs(drift):.0%} {'slower' if drift > 0 else 'faster'}"
            advice = "so the server or its host changed during the run. Calibrate again when it is steady."
            self.record.warnings.append(Notice("drift", f"{message}, {advice}"))

    @property
    def _searchable(self) -> bool:
        return self.plan.data_sheet and not self.simulator.deployment.prefill_workers

    def review(self, stated: Stated) -> Review:
        """Advise on the limits that the server has, whatever the user declared."""
        found, fitted = self.prober.deployment, self.record.factors.engine
        simulator = self.simulator.with_settings(**{name: getattr(found, name) for name in LIMITS})
        if not self.plan.data_sheet:
            return without_search(simulator.deployment, stated, "the model knows the settings of a GPU's engine only")
        if not (fitted and is_valid(self.record.warnings)):
            return without_search(simulator.deployment, stated, "the calibration is invalid")
        if self.plan.speculative and not simulator.deployment.draft_method:
            return without_search(simulator.deployment, stated, UNKNOWN_DRAFT)
        return review_settings(Tuner(simulator, draws(fitted), self.sample, self.plan.traffic.options.slo), stated)

    def conclude(self) -> None:
        record, trials, deployment = self.record, self.trials, self.simulator.deployment
        gaps = [gap for gap in record.gaps if gap.stage != "engine"]
        for name, trial in trials.items():
            own = [gap for gap in record.gaps if gap.stage == "engine" and gap.case == name]
            gaps += explain(own, dataclasses.replace(trial, drift=self.report.drift or 0.0), record.threshold)
        record.gaps = gaps
        if trials:
            top = max(trials.values(), key=lambda trial: trial.run.output_tok_s or 0)
            record.ladder = breakdown(
                self.simulator,
                record.factors.kernel,
                top.schedule,
                top.run,
                well_set=well_set(deployment) if self.plan.stated is not None and self._searchable else deployment,
                echoes_rate=0 < top.utilization < 1,
                data_sheet=self.plan.data_sheet,
                simulated=record.simulated,
            )


def _lag_share(samples: Samples, predicted: Samples) -> float:
    """The client's own delay, as a share of the time to the first token."""
    rows, twins = samples.requests, predicted.requests[samples.requests["index"]]
    total_s = float(np.nansum(rows["first_s"] - rows["scheduled_s"]))
    return float(client_delays_s(samples, twins["first_s"] - twins["scheduled_s"]).sum()) / total_s if total_s else 1.0


def _over_fitted(probe: Probe) -> float:
    return probe.time_s.value / (probe.fitted_s or probe.time_s.value)


def _scatter(probes: list[Probe], batch: int) -> float:
    """How far, in log, the probes stray from the model: on the whole, or where the batch is most like this one."""
    strays = [abs(math.log(_over_fitted(probe))) for probe in probes]
    distances = [abs(math.log(probe.batch / batch)) if probe.kind == "decode" else math.inf for probe in probes]
    nearest = min(stray for stray, distance in zip(strays, distances, strict=True) if distance == min(distances))
    return max(_LEAST_SCATTER, 1.48 * float(np.median(strays)), nearest / 2)
