"""Advice on settings, against servers in simulated time: it is applied, and the server is loaded again."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

import roofcal
from roofcal.calibration.decide.settings_advice import review_settings
from roofcal.calibration.decide.tuning import Tuner
from roofcal.calibration.specs.gpus import find_gpu
from roofcal.calibration.specs.models import find_preset
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.measure.validation import plan_traffic
from roofcal.loadgen.server.command import command_facts
from roofcal.results.metrics.slo import parse_slo
from roofcal.results.schema.requests import Schedule
from tests.harness import watched
from tests.harness.simulated_bench import TRUTH, SimulatedBench, calibrate, simulator

KNOWN = {"engine": "any"}  # the command line was read
# What is planted; the prompt, output and prefix that it hurts; and the flags of vLLM and SGLang.
PLANTED = {
    "batch cap": ({"max_batch": 8}, (1000, 100, 0), "--max-num-seqs", "--max-running-requests"),
    "token budget": ({"max_step_tokens": 256}, (3000, 30, 0), "--max-num-batched-tokens", "--chunked-prefill-size"),
    "kv cache": ({"kv_tokens": 12_000}, (1000, 100, 0), "--gpu-memory-utilization", "--mem-fraction-static"),
    "prefix": ({"prefix_caching": False}, (3000, 30, 2500), "--enable-prefix-caching", "--disable-radix-cache"),
}
FIELDS = {
    "--max-num-seqs": "max_batch",
    "--max-running-requests": "max_batch",
    "--max-num-batched-tokens": "max_step_tokens",
    "--chunked-prefill-size": "max_step_tokens",
    "--gpu-memory-utilization": "gpu_memory_utilization",
    "--mem-fraction-static": "gpu_memory_utilization",
    "--enable-prefix-caching": "prefix_caching",
    "--kv-cache-dtype": "kv_dtype",
    "--quantization": "dtype",
}


def requests(prompt, output, prefix=0, count=1500, rate=None):
    """Poisson arrivals, or else an overload. Replies vary by half about their mean."""
    rng = np.random.default_rng(7)
    arrivals_s = rng.exponential(1 / rate, count).cumsum() if rate else np.zeros(count)
    outputs = rng.integers(output // 2, output * 3 // 2 + 1, count, dtype=np.int32)
    return Schedule(arrivals_s, np.full(count, prompt, np.int32), outputs, prefix_tokens=prefix)


def flags_of(lengths):
    prompt, output, prefix = lengths
    flags = {"prompt_tokens": str(prompt), "output_tokens": f"p50={output},p99={2 * output}"}
    return flags | ({"prefix_tokens": str(prefix)} if prefix else {})


def overloaded_req_s(server, lengths):
    workload = plan_traffic(LoadOptions.parse(rate="inf", requests=1000, seed=5, **flags_of(lengths))).workload
    return 1000 / server.run(workload.schedule(float("inf"), None)).samples.requests["last_s"].max()


def applied(server, advice):
    if advice.setting == "--disable-radix-cache":
        fields = {"prefix_caching": not advice.proposed}
    else:
        fields = {FIELDS[advice.setting]: "fp8" if advice.caveat == "accuracy" else advice.proposed}
    if "gpu_memory_utilization" in fields or advice.caveat:
        fields["kv_tokens"] = None
    return replace(server, deployment=structs.replace(server.deployment, **fields))


def advised(server, lengths, believed=None):
    bench = SimulatedBench(server, noise=0.01)
    return calibrate(bench, believed, stated=KNOWN, rate="inf", requests=12, **flags_of(lengths))


def reviewed(server, lengths=(1000, 100), stated=KNOWN, slo=()):
    return review_settings(Tuner(server, [], requests(*lengths, count=300), slo), stated)


@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [case if case == "batch cap" else pytest.param(case, marks=pytest.mark.slow) for case in PLANTED]
)
def test_a_planted_setting_is_named_first_and_its_gain_comes_true(case, engine):
    planted, lengths, *flags = PLANTED[case]
    # A budget that still fills a step with work hurts by the overhead of its many steps.
    truth = structs.replace(TRUTH, layer_overhead_s=150e-6) if case == "token budget" else TRUTH
    server = simulator(truth, engine=engine, **planted)
    # The batch cap is left for the probes to find.
    record = advised(
        server, lengths, structs.replace(server.deployment, max_batch=None) if case == "batch cap" else None
    )
    first = record.advice[0]
    assert (first.setting, first.caveat, first.metric) == (flags[engine == "sglang"], None, "capacity_req_s")
    gained = overloaded_req_s(applied(server, first), lengths) / overloaded_req_s(server, lengths) - 1
    assert gained == pytest.approx(first.gain.value, rel=0.2)
    assert gained > 0.15
    assert first.gain.low <= gained <= first.gain.high
    levels = {rung.name: rung.output_tok_s for rung in record.ladder}
    assert levels["data sheet"] > levels["engine"] > 1.15 * levels["settings"]


@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=pytest.mark.slow)])
def test_a_well_set_server_gets_no_advice_that_fails(engine):
    server, lengths = simulator(engine=engine, max_batch=None, kv_tokens=None), (3000, 100, 0)
    record = advised(server, lengths)
    assert {advice.caveat for advice in record.advice} == {"accuracy"}
    assert record.advice_notes[0].startswith("Nothing else to gain")
    for advice in record.advice:
        gained = overloaded_req_s(applied(server, advice), lengths) / overloaded_req_s(server, lengths) - 1
        assert gained == pytest.approx(advice.gain.value, rel=0.2)


@pytest.mark.slow
def test_a_budget_that_hides_the_mfu_is_named_with_an_interval_that_allows_for_it():
    server, lengths = simulator(max_step_tokens=64), (1500, 10, 0)
    record = advised(server, lengths)
    first = record.advice[0]
    assert first.setting == "--max-num-batched-tokens"
    gained = overloaded_req_s(applied(server, first), lengths) / overloaded_req_s(server, lengths) - 1
    assert first.gain.low < gained < first.gain.high
    assert any("assume an MFU" in note for note in record.advice_notes)
    assert any("only a lower bound" in warning.message for warning in record.warnings)


@pytest.mark.slow
def test_a_budget_that_is_not_reported_is_named_with_the_mfu_from_a_long_prompt():
    server, lengths = simulator(max_step_tokens=128), (2000, 20, 0)
    record = advised(server, lengths, structs.replace(server.deployment, max_step_tokens=None))
    first = record.advice[0]
    assert (first.setting, first.current) == ("--max-num-batched-tokens", 128)
    assert record.conditions["server.max_step_tokens"].source == "detected"
    assert record.factors.engine.mfu.value == pytest.approx(TRUTH.mfu, rel=0.05)
    gained = overloaded_req_s(applied(server, first), lengths) / overloaded_req_s(server, lengths) - 1
    assert gained == pytest.approx(first.gain.value, rel=0.2)


def test_a_larger_gain_that_costs_accuracy_comes_after_a_plain_one():
    first, *others = reviewed(simulator(max_batch=32), (1000, 60)).advice
    assert (first.setting, first.current) == ("--max-num-seqs", 32)
    weights = next(advice for advice in others if advice.setting == "--quantization")
    assert weights.gain.value > first.gain.value
    assert (weights.current, weights.caveat) == ("bf16", "accuracy")


def test_there_is_nothing_to_gain():
    review = reviewed(simulator(dtype="fp8", kv_dtype="fp8", max_batch=128), (4000, 4))
    assert review == ([], ["Nothing to gain: no setting is predicted to raise capacity by 10% for this workload."])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "setting", "current", "flags"),
    [
        (
            "vllm serve m --gpu-memory-utilization 0.25",
            "--gpu-memory-utilization",
            0.25,
            "--gpu-memory-utilization 0.92",
        ),
        ("vllm serve m --num-gpu-blocks-override 750", "--num-gpu-blocks-override", 750, "remove --num-gpu-blocks-"),
        ("vllm serve m --kv-cache-memory-bytes 1500M", "--kv-cache-memory-bytes", 1500 * 2**20, "remove --kv-cache-"),
        ("sglang serve --max-total-tokens 12000", "--max-total-tokens", 12_000, "--max-total-tokens 4"),
        ("sglang serve --max-total-tokens 900000", "--mem-fraction-static", None, "--mem-fraction-static 0.8"),
        ("trtllm-serve m", "--kv_cache_free_gpu_memory_fraction", None, "--kv_cache_free_gpu_memory_fraction 0.9"),
    ],
)
def test_a_small_cache_is_put_down_to_the_flag_that_sized_it(command, setting, current, flags):
    stated = command_facts(command.split())
    first = reviewed(simulator(engine=stated["engine"], kv_tokens=12_000), stated=stated).advice[0]
    assert (first.setting, first.current) == (setting, current)
    assert first.flags.startswith(flags)


def test_a_small_cache_at_a_high_share_is_not_put_down_to_the_share():
    review = reviewed(simulator(kv_tokens=12_000), stated=KNOWN | {"gpu_memory_utilization": "0.92"})
    assert "--gpu-memory-utilization" not in [advice.setting for advice in review.advice]
    assert "another process" in review.notes[0]


def test_one_limit_that_hides_another_is_named_with_it():
    review = reviewed(simulator(max_batch=8, kv_tokens=9000), (1000, 100))
    assert not {"--max-num-seqs", "--gpu-memory-utilization"} & {advice.setting for advice in review.advice}
    assert "--max-num-seqs 1024 and --gpu-memory-utilization 0.92 together" in review.notes[0]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("vllm serve m --enforce-eager --no-async-scheduling", ["--enforce-eager", "--no-async-scheduling"]),
        ("vllm serve m --enforce-eager --no-enforce-eager", []),
        ("sglang serve --disable-overlap-schedule", ["--disable-overlap-schedule"]),
    ],
)
def test_what_cannot_be_sized_is_named(command, named):
    stated = command_facts(command.split())
    notes = reviewed(simulator(engine=stated["engine"]), (2000, 4), stated).notes
    assert [note.split("(")[1].split(")")[0] for note in notes if "cannot be sized" in note] == named


def test_what_was_assumed_is_said():
    notes = " ".join(reviewed(simulator(engine=None, prefix_caching=False), (2000, 4), stated={}).notes)
    assert all(flag in notes for flag in ("--engine", "--max-step-tokens", "--cached-share", "--enable-prefix-caching"))


def test_other_layouts_keep_the_gpus_and_rest_on_an_assumption():
    server = simulator(tp=4, max_batch=16, kv_tokens=None, gpu=find_gpu("l40s"))
    layout = next(advice for advice in reviewed(server).advice if advice.setting == "--tensor-parallel-size")
    assert (layout.current, layout.proposed, layout.caveat) == (4, 1, "assumption")
    assert "4 replicas" in layout.note


def test_a_model_with_its_own_draft_layer_is_advised_to_use_it():
    model = structs.replace(find_preset("llama-3.1-8b"), mtp_layers=1)
    advice = reviewed(simulator(model=model, max_batch=4), (100, 100)).advice
    draft = next(one for one in advice if one.setting == "--speculative-config")
    assert advice[0].setting == "--max-num-seqs"
    assert '"mtp"' in draft.flags
    assert (draft.current, draft.caveat) == (False, "assumption")
    assert draft.gain.low < 0.75 * draft.gain.value


@pytest.mark.slow
def test_an_slo_on_token_gaps_asks_for_a_smaller_budget_and_the_rate_holds():
    server, lengths = simulator(), (4000, 20)
    first = reviewed(server, lengths, slo=parse_slo("itl.p99=60ms")).advice[0]
    assert (first.setting, first.metric) == ("--max-num-batched-tokens", "slo_req_s")
    assert first.proposed < first.current
    after_req_s = float(first.note.split()[3])

    def p99_s(one, rate):
        return np.quantile(one.run(requests(*lengths, rate=rate)).samples.gap_s, 0.99)

    assert p99_s(applied(server, first), 0.8 * after_req_s) < 0.06 < p99_s(server, 0.8 * after_req_s)


@pytest.mark.slow
def test_an_slo_that_no_rate_meets_names_what_would():
    review = reviewed(simulator(max_step_tokens=96), (3000, 4), slo=parse_slo("ttft.p50=200ms"))
    assert "at no rate" in review.notes[0]
    assert "With --max-num-batched-tokens" in review.notes[1]
    assert review.advice[0].metric == "capacity_req_s"


@pytest.mark.slow
def test_a_watch_finds_a_batch_cap_and_prints_its_flag(tmp_path, cli):
    sent, capped = watched.arrivals(), structs.replace(watched.deployment_of("vllm"), max_batch=12)
    scrapes = watched.save(tmp_path / "server.txt", watched.pages(sent, capped))
    declared = {name: value for name, value in watched.DECLARED.items() if name != "max_batch"}
    record = roofcal.watch(scrapes=[scrapes], archive=tmp_path / "records", **declared)
    first = record.advice[0]
    assert (first.setting, first.current) == ("--max-num-seqs", 12)
    raised = structs.replace(capped, max_batch=first.proposed)
    served = sent[: record.watch.traffic.requests]  # the rest were still queued when the watch ended
    gained = watched.overloaded_req_s(served, raised) / watched.overloaded_req_s(served, capped) - 1
    assert gained == pytest.approx(first.gain.value, rel=0.2)
    shown = cli("results", "show", tmp_path / "records" / record.id).stdout
    assert "What to change" in shown
    assert first.flags in shown
