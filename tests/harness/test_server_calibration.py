"""The whole loop against a server in simulated time, whose factors and faults the test sets."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.causes import Surroundings
from roofcal.calibration.server.fit import fit_probes, fit_roughly
from roofcal.calibration.server.probe_plan import FULL, QUICK, Prober
from roofcal.calibration.server.token_budget import joining
from roofcal.calibration.specs.models import find_preset
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Outcome, Schedule
from roofcal.results.schema.runs import ServerLoad
from tests.harness.simulated_bench import TRUTH, SimulatedBench, calibrate, deployment, simulator

change = msgspec.structs.replace


def remembered(fit):
    fits = {}

    def again(*args):
        key = msgspec.json.encode(args)
        return fits.get(key) or fits.setdefault(key, fit(*args))

    return again


FITS = {
    "calibration.server.probe_plan.fit_roughly": remembered(fit_roughly),
    "harness.measure.server.fit_probes": remembered(fit_probes),
}


@pytest.fixture(autouse=True)
def quick_fits(monkeypatch, request):
    """Most tests probe the same server, so its fits are made once, and with few draws."""
    if "slow" not in request.keywords:
        monkeypatch.setattr("roofcal.calibration.server.fit.DRAWS", 8)
        for name, fit in FITS.items():
            monkeypatch.setattr(f"roofcal.{name}", fit)


def codes(record):
    return [warning.code for warning in record.warnings]


def first_causes(record):
    return {gap.causes[0].code for gap in record.gaps if gap.flagged}


def limited(**limits):
    return lambda truth, schedule: replace(truth, deployment=change(truth.deployment, **limits))


def with_metrics(**fields):
    def edit(run, simulation, case):
        values = {name: value(simulation) if callable(value) else value for name, value in fields.items()}
        run.server = ServerLoad(**dict.fromkeys(ServerLoad.__struct_fields__) | values)

    return edit


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="vllm"),
        pytest.param({"engine": "trtllm"}, id="trtllm"),
        pytest.param({"replicas": 2}, id="two-replicas"),
        pytest.param({"model": find_preset("llama-3.1-70b"), "dtype": "fp8", "tp": 2}, id="70b-tp2"),
    ],
)
def test_a_healthy_server_gives_back_its_factors_and_no_flag(settings):
    record = calibrate(SimulatedBench(simulator(**settings)))
    factors = record.factors.engine
    assert factors.bandwidth_efficiency.value == pytest.approx(0.62, rel=0.03)
    assert factors.mfu.value == pytest.approx(0.43, rel=0.05)
    assert factors.request_overhead_s.value == pytest.approx(0.012, abs=0.002)
    assert factors.plain_mbu < factors.bandwidth_efficiency.value
    assert len(record.gaps) == 12
    assert max(abs(gap.gap) for gap in record.gaps if gap.metric != "ttft_ms") < 0.05
    assert not any(gap.flagged for gap in record.gaps)


def test_the_default_runs_span_light_load_to_overload_and_the_ladder_descends():
    bench = SimulatedBench(simulator())
    record = calibrate(bench)
    shares = [run.rate / record.server.capacity_req_s for run in bench.runs]
    assert shares == pytest.approx([0.25, 0.5, 0.8, 3], rel=0.05)
    assert [rung.name for rung in record.ladder] == ["data sheet", "engine", "settings", "mixed load"]
    sheet, _, engine, mixed = (rung.output_tok_s for rung in record.ladder)
    assert sheet > engine / 0.62
    # The overload is too short for a steady window, so it is held to its own prediction, ramp-up and drain included.
    whole_run = max(gap.predicted for gap in record.gaps if gap.metric == "output_tok_s")
    assert engine > mixed == pytest.approx(whole_run, rel=0.05)
    assert engine == pytest.approx(record.server.capacity_tok_s, rel=0.05)
    assert record.ladder[-1].basis == "simulated"
    assert 0.5 < record.server.typical_share < 1.2
    assert bench.elapsed_s < 100


def test_the_full_calibration_of_an_8b_model_on_an_h100_keeps_to_its_budget():
    bench = SimulatedBench(simulator(max_batch=1024))
    calibrate(bench, budget=FULL)
    assert 240 < bench.elapsed_s < 540


def test_an_engine_that_plans_ahead_is_found_out():
    record = calibrate(SimulatedBench(simulator(change(TRUTH, wait_steps=1))), rate="4")
    assert record.factors.engine.wait_steps.value > 0.8


def test_a_server_that_slows_only_in_the_mixed_run_is_flagged():
    record = calibrate(SimulatedBench(simulator(), in_runs=lambda truth, _: replace(truth, slowdown=1.5)), rate="4")
    [gap] = [gap for gap in record.gaps if gap.metric == "tpot_ms"]
    assert gap.conclusive
    assert gap.gap == pytest.approx(1 - gap.predicted / gap.measured)
    assert [cause.code for cause in gap.causes] == ["scheduler_gaps", "unexplained"]
    assert gap.causes[0].share > 0.85
    assert abs(record.server.drift) < 0.01


@pytest.mark.parametrize(
    ("around", "code"),
    [(None, "drift"), (Surroundings("hardware_thermal"), "throttling"), (Surroundings(None, 0.8), "noisy_host")],
)
def test_a_server_that_stays_slow_has_drifted(around, code):
    def slower(truth, schedule=None):
        return replace(truth, slowdown=1.4)

    record = calibrate(SimulatedBench(simulator(), in_runs=slower, after_runs=slower, around=around), rate="4")
    assert record.server.drift == pytest.approx(0.4, abs=0.01)
    assert "drift" in codes(record)
    assert first_causes(record) == {code}
    assert any(gap.conclusive for gap in record.gaps) == (code != "noisy_host")


def late(seconds):
    return lambda truth, schedule: replace(truth, delay_s=np.full(len(schedule), seconds))


def sent_late(run, simulation, case):
    simulation.samples.requests["sent_s"] += 0.2


def host_paused(run, simulation, case):
    sent_late(run, simulation, case)
    run.warnings.append(Notice("host_pause", "paused", True))


@pytest.mark.parametrize(
    ("code", "in_runs", "edit"),
    [
        ("batch_cap", limited(max_batch=8), with_metrics(waiting_max=9, kv_usage_max=0.03)),
        ("preemption", limited(kv_tokens=9000), with_metrics(preemptions=lambda s: s.preemptions, kv_usage_max=1.0)),
        ("kv_capacity", limited(kv_tokens=9000, engine="trtllm"), with_metrics(waiting_max=9, kv_usage_max=0.97)),
        ("prefix_cache", lambda truth, schedule: replace(truth, cached_tokens=schedule.prompt_tokens * 3 // 4), None),
        ("front_end", late(0.2), with_metrics(queue_ms=1.0, prefill_ms=40.0, waiting_max=0)),
        ("front_end", late(0.2), with_metrics(waiting_mean=0.0, waiting_max=0)),
        ("client_lag", late(0.2), sent_late),
        ("noisy_host", late(0.2), host_paused),
    ],
)
def test_a_planted_cause_is_named_first_with_most_of_the_gap(code, in_runs, edit):
    record = calibrate(SimulatedBench(simulator(), in_runs=in_runs, edit=edit), rate="6")
    assert first_causes(record) == {code}
    worst = max(record.gaps, key=lambda gap: abs(gap.gap))
    assert worst.causes[0].share > 0.7
    assert worst.causes[-1].code == "unexplained"
    assert sum(cause.share or 0 for cause in worst.causes) == pytest.approx(1, abs=0.01)


def test_without_metrics_a_late_first_token_is_a_suspicion_and_stays_unexplained():
    record = calibrate(SimulatedBench(simulator(), in_runs=late(0.2)), rate="6")
    [gap] = [gap for gap in record.gaps if gap.flagged]
    assert [(cause.code, cause.share) for cause in gap.causes] == [("front_end", None), ("unexplained", 1)]


def test_a_small_error_near_capacity_is_saturation():
    bench = SimulatedBench(simulator(max_batch=16), in_runs=lambda truth, _: replace(truth, slowdown=1.12))
    assert first_causes(calibrate(bench, rate="5", requests=300)) == {"saturation"}


def test_faster_tokens_from_a_speculating_server_are_put_down_to_that():
    bench = SimulatedBench(simulator(), in_runs=lambda truth, _: replace(truth, slowdown=0.6))
    assert first_causes(calibrate(bench, speculative=True, rate="4")) == {"speculative_decoding"}


@pytest.mark.parametrize(
    ("limit", "value", "code"), [("max_batch", 6, "batch_cap"), ("kv_tokens", 20_000, "kv_capacity")]
)
def test_an_untold_limit_is_found_predicted_and_named(limit, value, code):
    record = calibrate(SimulatedBench(simulator(**{limit: value})), believed=deployment(max_batch=None, kv_tokens=None))
    found = record.conditions[f"server.{limit}"]
    assert (found.source, found.value) == ("detected", pytest.approx(value, rel=0.1))
    assert code in codes(record)
    assert not any(gap.conclusive for gap in record.gaps)


def probed(bench, believed=None, context_tokens=None):
    def run(name, what, schedule):
        return bench.probe(name, schedule)

    prober = Prober(believed or bench.truth.deployment, TRUTH, QUICK, context_tokens, run)
    prober.probe_all(1000, 250)
    return prober


@pytest.mark.parametrize(
    ("budget", "factors", "found"),
    [
        pytest.param(128, TRUTH, 128, id="memory-bound-chunks"),
        pytest.param(512, change(TRUTH, wait_steps=1), 512, id="planned-ahead", marks=pytest.mark.slow),
        pytest.param(1024, TRUTH, 1024, id="two-chunks", marks=pytest.mark.slow),
        pytest.param(190, TRUTH, pytest.approx(190, rel=0.1), id="no-power-of-two", marks=pytest.mark.slow),
        pytest.param(None, change(TRUTH, prompt_token_overhead_s=40e-6), None, id="slow-tokeniser"),
    ],
)
def test_a_token_budget_that_is_not_reported_is_found_from_joining_prompts(budget, factors, found):
    bench = SimulatedBench(simulator(factors, max_step_tokens=budget, max_batch=16))
    prober = probed(bench, deployment(max_batch=16), 8192)
    assert (prober.deployment.max_step_tokens, prober.deployment.kv_tokens) == (found, 400_000)


def test_prompts_that_ran_on_other_gpus_show_no_token_budget():
    """They too leave the batch undisturbed, and take longer the longer they are. But they end between its steps."""
    server, lengths = simulator(max_step_tokens=128), np.array([32] * 4 + [1000] * 5, np.int32)
    outputs = np.where(lengths == 32, 250, 1).astype(np.int32)
    samples = server.run(Schedule(np.array([0] * 4 + [0.3, 0.6, 0.9, 1.2, 1.5]), lengths, outputs)).samples
    assert 10 <= joining(samples, 4).steps <= 12  # 9 chunks of 124, 12 ms in the front end, and the step under way
    samples.requests["first_s"][4:] += np.median(samples.gap_s) * np.linspace(0.1, 0.9, 5)
    assert joining(samples, 4) is None


def test_the_overhead_of_a_prefill_step_is_separated_from_that_of_a_request():
    server = simulator(change(TRUTH, prefill_step_overhead_s=0.006), engine="sglang")
    factors = calibrate(SimulatedBench(server), rate="8").factors.engine
    assert factors.prefill_step_overhead_s.value == pytest.approx(0.006, abs=0.001)
    assert factors.request_overhead_s.value == pytest.approx(0.012, abs=0.002)
    assert factors.mfu.value == pytest.approx(0.43, rel=0.03)


def test_a_run_whose_tpot_is_withheld_has_no_tpot_gap():
    def buffered(run, simulation, case):
        run.withheld = ["tpot", "itl"]

    record = calibrate(SimulatedBench(simulator(), edit=buffered), rate="4")
    assert [gap.metric for gap in record.gaps] == ["output_tok_s", "ttft_ms"]


def test_a_wrongly_declared_limit_is_used_contradicted_and_blamed():
    bench = SimulatedBench(simulator(max_batch=6))
    record = calibrate(bench, believed=deployment(), declared={"max_batch": 64}, rate="6")
    assert "declared_differs" in codes(record)
    assert first_causes(record) == {"batch_cap"}


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_a_cache_that_is_reserved_for_whole_replies_is_blamed_though_its_gauge_reads_low(engine):
    bench = SimulatedBench(simulator(engine=engine, kv_tokens=3000), edit=with_metrics(kv_usage_max=0.69))
    record = calibrate(bench, declared={"kv_tokens": 400_000}, rate="4", prompt_tokens="100", output_tokens="400")
    assert first_causes(record) == {"kv_capacity"}


def test_a_wrongly_declared_precision_shows_as_an_unclamped_factor():
    truth = simulator(change(TRUTH, bandwidth_efficiency=0.9, kv_efficiency=0.9, layer_overhead_s=0), dtype="fp8")
    record = calibrate(SimulatedBench(truth), believed=deployment(), rate="4")
    # 15.0e9 bytes were declared, and 8.03e9 are read.
    assert record.factors.engine.bandwidth_efficiency.value == pytest.approx(0.9 * 15.0 / 8.03, rel=0.03)
    warning = next(warning for warning in record.warnings if warning.code == "factor_above_one")
    assert warning.invalidates
    assert "--dtype" in warning.message


def test_a_cache_too_small_to_show_its_slope_is_a_blind_spot():
    record = calibrate(SimulatedBench(simulator(kv_tokens=6000)), context_tokens=4096, rate="1")
    assert any(w.code == "not_separable" and w.message.startswith("Bandwidth") for w in record.warnings)


def test_a_server_that_gains_nothing_by_batching_is_still_predicted():
    truth = change(TRUTH, sequence_overhead_s=0.04, kv_efficiency=0.05)
    record = calibrate(SimulatedBench(simulator(truth, max_batch=4)), rate="0.2")
    assert any(warning.message.startswith("Batching gains little") for warning in record.warnings)
    assert max(abs(gap.gap) for gap in record.gaps if gap.metric == "tpot_ms") < 0.05


def test_prompts_beyond_the_probes_are_an_extrapolation():
    record = calibrate(SimulatedBench(simulator()), prompt_tokens="60k", output_tokens="20", rate="0.1")
    assert "extrapolated" in codes(record)


def test_default_lengths_shrink_to_the_context_and_the_users_do_not():
    record = calibrate(SimulatedBench(simulator()), context_tokens=700, rate="2")
    assert (record.conditions["prompt_tokens"].value, record.conditions["output_tokens"].value) == (500, 125)
    with pytest.raises(InputError, match="--fit-context"):
        calibrate(SimulatedBench(simulator()), context_tokens=700, prompt_tokens="800")


def test_the_users_own_clients_lengths_and_trace_are_predicted(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt_tokens,output_tokens\n" + "".join(f"{i / 4},{100 + 90 * i},40\n" for i in range(20)))
    for flags, cases in [
        ({"concurrency": "1,8", "prompt_tokens": "lognormal:800,600"}, ["1 client", "8 clients"]),
        ({"trace": str(trace)}, ["trace"]),
    ]:
        record = calibrate(SimulatedBench(simulator()), **flags)
        assert record.server.cases == cases
        assert max(abs(gap.gap) for gap in record.gaps if gap.metric != "ttft_ms") < 0.02
        assert not any(gap.flagged for gap in record.gaps)


def test_a_server_that_fails_every_request_stops_the_calibration():
    class Failing(SimulatedBench):
        def probe(self, name, schedule):
            samples = super().probe(name, schedule)
            samples.requests["error"] = Outcome.HTTP
            samples.messages["http_500"] = "out of memory"
            return samples

    with pytest.raises(RoofcalError, match="http_500: out of memory"):
        calibrate(Failing(simulator()))


class Refusing(SimulatedBench):
    """Answers 400 to a request over `most` tokens, which it counts as one more than was meant."""

    most = 4096

    def probe(self, name, schedule):
        samples = super().probe(name, schedule)
        samples.requests["error"][schedule.prompt_tokens + schedule.output_tokens + 1 > self.most] = Outcome.HTTP
        return samples


@pytest.mark.parametrize("told", [4096, None])
def test_a_context_limit_does_not_end_the_calibration_whether_or_not_it_is_told(told):
    record = calibrate(Refusing(simulator()), budget=FULL, context_tokens=told, rate="4", requests=20)
    assert record.factors.engine.bandwidth_efficiency.value == pytest.approx(0.62, rel=0.03)
    assert codes(record) == ["batch_cap"]  # of 64, and nothing else


def test_an_engine_that_does_not_split_prompts_gets_none_longer_than_a_step():
    assert (
        max(
            p.prompt_tokens + p.context
            for p in probed(SimulatedBench(simulator(engine="trtllm", max_step_tokens=2048))).probes
        )
        < 2200
    )


@pytest.mark.parametrize("interval", [10, 20])
def test_a_server_that_sends_several_tokens_a_chunk_is_timed_by_its_tokens(interval):
    class Merging(SimulatedBench):
        def probe(self, name, schedule):
            samples = super().probe(name, schedule)
            kept = [np.unique([*range(0, len(times), interval), len(times) - 1]) for times, _ in samples.streams()]
            gap_s = np.concatenate([np.diff(times[at]) for (times, _), at in zip(samples.streams(), kept, strict=True)])
            samples.requests["gaps"] = [len(at) - 1 for at in kept]
            return replace(samples, gap_s=gap_s, gap_tokens=np.concatenate([np.diff(at) for at in kept]))

    record = calibrate(Merging(simulator()), rate="4")
    assert record.factors.engine.bandwidth_efficiency.value == pytest.approx(0.62, rel=0.03)
    assert codes(record) == ["batch_cap"]  # of 64, and nothing else


@pytest.mark.parametrize("skew", [0, 1, 8])
def test_the_routing_of_experts_is_fitted_and_not_taken_for_bandwidth(skew):
    record = calibrate(
        SimulatedBench(simulator(change(TRUTH, routing_skew=skew), model=find_preset("mixtral-8x7b"), tp=2)), rate="4"
    )
    assert record.factors.engine.bandwidth_efficiency.value == pytest.approx(0.62, rel=0.05)
    assert record.factors.engine.routing_skew.value == pytest.approx(skew, rel=0.2, abs=0.1)


@pytest.mark.parametrize("every", [3, 1])
def test_failed_requests_are_the_cause_and_a_dead_server_the_end(every):
    def fail(run, simulation, case):
        errors = simulation.samples.requests["error"]
        errors[::every] = Outcome.DISCONNECT
        run.requests = change(run.requests, ok=int((errors == 0).sum()), failed=int((errors > 0).sum()))

    bench = SimulatedBench(simulator(), edit=fail)
    if every == 1:
        with pytest.raises(RoofcalError, match="no request of the run at light"):
            calibrate(bench)
        return
    record = calibrate(bench, rate="4")
    assert first_causes(record) == {"failed_requests"}
    assert not any(gap.conclusive for gap in record.gaps)


def test_one_wild_probe_does_not_move_the_factors():
    probes = probed(SimulatedBench(simulator(max_batch=256))).probes
    at = max(range(len(probes)), key=lambda index: probes[index].batch)
    time_s = probes[at].time_s
    probes[at] = change(probes[at], time_s=type(time_s)(1.6 * time_s.value, 1.4 * time_s.value, 1.8 * time_s.value))
    factors = fit_probes(deployment(), probes, TRUTH)
    assert factors.bandwidth_efficiency.value == pytest.approx(0.62, rel=0.02)
    assert factors.mfu.value == pytest.approx(0.43, rel=0.02)


def test_a_cache_that_reads_slowly_leaves_the_weights_an_interval():
    slow_cache = change(TRUTH, kv_efficiency=0.2)
    weights = fit_probes(
        deployment(), probed(SimulatedBench(simulator(slow_cache), noise=0.01)).probes, TRUTH
    ).bandwidth_efficiency
    assert weights.value == pytest.approx(0.51, abs=0.01)  # the plain MBU: 4.48 ms at the peak, in a step of 8.85
    assert weights.high > 1.05 * weights.low


@pytest.mark.slow
def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng, names = np.random.default_rng(0), ("bandwidth_efficiency", "kv_efficiency", "mfu", "request_overhead_s")
    covered, widths = [], []
    for seed in range(40):
        kv = rng.uniform(0.4, 0.85)
        truth = Factors(
            kv_efficiency=kv,
            bandwidth_efficiency=kv * np.exp(rng.normal(0, 0.1)),
            mfu=rng.uniform(0.3, 0.7),
            overlap=rng.uniform(0.5, 1),
            layer_overhead_s=rng.uniform(10e-6, 80e-6),
            sequence_overhead_s=rng.uniform(2e-6, 20e-6),
            request_overhead_s=rng.uniform(0.003, 0.03),
        )
        bench = SimulatedBench(simulator(truth, max_batch=256), noise=rng.uniform(0.005, 0.04), seed=seed)
        record = calibrate(bench, rate="5")
        estimates = [getattr(record.factors.engine, name) for name in names]
        covered += [e.low <= getattr(truth, name) <= e.high for e, name in zip(estimates, names, strict=True)]
        covered += [g.predicted_low <= g.measured <= g.predicted_high for g in record.gaps if g.metric == "tpot_ms"]
        widths.append(estimates[2].high / estimates[2].low)
    print("coverage", dict(zip((*names, "tpot_ms"), np.reshape(covered, (40, -1)).mean(axis=0), strict=True)))
    assert 0.88 <= np.mean(covered) < 1
    assert np.median(widths) < 1.12


@pytest.mark.parametrize(("engine", "method"), [("vllm", 1), ("sglang", 2)])
def test_only_an_engine_that_is_now_fitted_differently_has_a_new_method(engine, method):
    record = calibrate(SimulatedBench(simulator(engine=engine)), concurrency=2, requests=4)
    assert record.methods["server"] == method
