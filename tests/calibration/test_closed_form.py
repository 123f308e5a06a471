"""The step model against hand-worked figures, and the closed form against the scheduler simulation."""

import math
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.closed_form import agrees, errors_of, grid, simulated_loads, ttft_falls
from roofcal.calibration.factors.builtin import builtin_estimates, extrapolation
from roofcal.calibration.model.closed_form import batch_cap, predict
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.steady_run import simulated_means
from roofcal.calibration.model.step import Factors, central, step_timer
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS

H100 = Deployment(model=PRESETS["llama-3.1-8b"], gpu=GPUS["h100-sxm"], dtype="bf16", kv_dtype="bf16", engine="vllm")
BARE = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)
USUAL = replace(BARE, overlap=0.7, layer_overhead_s=5e-5, sequence_overhead_s=1e-5, request_overhead_s=0.01)


def roofline_s(work):
    """For (cached, new, samples) of each request, with the 8B model's counts written out."""
    table = 128256 * 4096
    moved = 2 * (8.03e9 - table) + 131072 * sum(cached + new for cached, new, _ in work)
    flops = sum(
        2 * (8.03e9 - 2 * table) * new + 2 * table * samples + 4 * 32 * 4096 * new * (cached + new / 2)
        for cached, new, samples in work
    )
    return max(moved / (3.35e12 * 0.7), flops / (989.4e12 * 0.5))


@given(
    st.lists(st.integers(1, 20_000), min_size=1, max_size=300),
    st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 9000), st.booleans()), max_size=3),
)
def test_bare_factors_give_the_roofline(contexts, chunks):
    expected = roofline_s([(context, 1, True) for context in contexts] + chunks)
    assert step_timer(H100, BARE)(len(contexts), sum(contexts), chunks) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "added_s"),
    [
        ({"layer_overhead_s": 50e-6}, 32 * 50e-6),
        ({"sequence_overhead_s": 10e-6}, 8 * 10e-6),
        ({"allreduce_latency_s": 5e-6}, 2 * 32 * 5e-6),
        ({"kv_efficiency": 0.35}, 8008 * 131072 / (2 * 3.35e12 * 0.7)),
        ({"activation_traffic": 1.0}, 8 * 32 * 2 * (8 * 4096 + 3 * 14336 + 2 * 4096) / 3.35e12),
        ({"layer_launch_s": 1.0, "request_overhead_s": 1.0}, 0),
    ],
)
def test_what_each_factor_adds_to_a_decode_step(change, added_s):
    before, after = (step_timer(replace(H100, tp=2), f)(8, 8000, ()) for f in (BARE, replace(BARE, **change)))
    assert after - before == pytest.approx(added_s)


@pytest.mark.parametrize(
    ("engine", "tokens", "floored"), [("trtllm", 16, True), ("vllm", 16, False), ("vllm", 600, True)]
)
def test_a_prefill_without_a_graph_is_paced_by_the_host(engine, tokens, floored):
    step_s = step_timer(replace(H100, engine=engine), replace(BARE, layer_launch_s=0.01))(0, 0, [(0, tokens, True)])
    assert step_s == pytest.approx(0.32 if floored else roofline_s([(0, tokens, True)]), rel=1e-4)


@pytest.mark.parametrize("load", ["closed", "static"])
def test_one_request_alone_is_its_steps_end_to_end(load):
    point = predict(H100, BARE, Workload(prompt_tokens=2048, output_tokens=100, load=load, concurrency=1))
    ttft_s, tpot_s = roofline_s([(0, 2048, True)]), roofline_s([(2098, 1, True)])
    assert (point.ttft_s, point.tpot_s) == pytest.approx((ttft_s, tpot_s), rel=1e-4)
    assert point.output_tok_s == pytest.approx(100 / (ttft_s + 99 * tpot_s), rel=1e-4)


@pytest.mark.parametrize("engine", ["vllm", "trtllm", "sglang"])
@pytest.mark.parametrize(("prompt", "output"), [(128, 128), (1000, 100), (12_000, 100)])
def test_closed_form_agrees_with_the_simulation(engine, prompt, output):
    deployment = replace(H100, engine=engine)
    offline = Workload(prompt_tokens=prompt, output_tokens=output, load="offline")
    capacity = predict(deployment, USUAL, offline).req_s
    for load in ({"rate": 0.2 * capacity}, {"rate": 0.5 * capacity}, {"concurrency": 16}, {"concurrency": 100}):
        workload = replace(offline, load="open" if "rate" in load else "closed", **load)
        point = predict(deployment, USUAL, workload)
        ttft_s, tpot_s, _ = simulated_means(deployment, USUAL, workload, 1500, 250)
        assert point.ttft_s == pytest.approx(ttft_s, rel=0.2), load
        assert point.tpot_s == pytest.approx(tpot_s, rel=0.12), load


@pytest.mark.slow
def test_part_of_the_grid_agrees_with_the_simulation():
    cases = list(islice((case for case in grid(2) if case.batch_cap <= 256), 8))
    runs = [(case, load, means) for case in cases for _, load, means, share in simulated_loads(case) if share < 0.8]
    assert sum(agrees(errors_of(*run)) for run in runs) >= 0.9 * len(runs)


def test_a_short_reply_between_even_prefills_is_never_stalled():
    """A 10,000-token prefill takes under 0.4 s and eight tokens under 0.1 s, so at 2 req/s no two requests meet."""
    scenario = Scenario(replace(H100, engine="sglang"), USUAL, 10_000, 8)
    load = replace(scenario.workload(None, 2.0), arrivals="constant")
    closed = predict(scenario.deployment, USUAL, load)
    assert scenario.refined(closed, load).tpot_s == pytest.approx(1 / scenario.stream_tok_s, rel=0.01)


def test_ttft_never_falls_as_the_rate_rises():
    assert [str(case) for case in islice(grid(2), 15) if ttft_falls(case, points=15)] == []


@pytest.mark.parametrize(("replicas", "wait"), [(1, 0.5), (2, 0.177)])
def test_a_prefill_queue_matches_queueing_theory(replicas, wait):
    # At half load M/D/1 waits half a service. Every second arrival is E2/D/1, which waits as M/D/2 does: 0.177.
    deployment = replace(H100, engine="trtllm", replicas=replicas)
    service_s = roofline_s([(0, 10_000, True)])
    load = Workload(prompt_tokens=10_000, output_tokens=1, load="open", rate=0.5 * replicas / service_s)
    assert predict(deployment, BARE, load).ttft_s == pytest.approx((1 + wait) * service_s, rel=0.015)


def short_requests(prompt, output):
    deployment = replace(H100, model=PRESETS["llama-3.1-70b"], gpu=GPUS["b200"], dtype="fp8", tp=4)
    return Scenario(deployment, central(builtin_estimates(deployment)), prompt, output)


def test_ttft_has_no_pole_where_steps_outgrow_their_graphs():
    scenario = short_requests(256, 64)
    ttfts_s = [scenario.at(rate=rate).ttft_s for rate in range(40, 80)]
    assert all(before < after < 1.1 * before for before, after in pairwise(ttfts_s))
    load = Workload(prompt_tokens=256, output_tokens=64, load="open", rate=60)
    assert ttfts_s[20] == pytest.approx(
        simulated_means(scenario.deployment, scenario.factors, load, 2000, 200).ttft_s, rel=0.15
    )


@pytest.mark.parametrize("clients", [192, 256])
def test_throughput_follows_the_simulation_where_steps_outgrow_their_graphs(clients):
    scenario = short_requests(128, 128)
    load = Workload(prompt_tokens=128, output_tokens=128, load="closed", concurrency=clients)
    simulated = simulated_means(scenario.deployment, scenario.factors, load, 3000, 600)
    assert scenario.at(concurrency=clients).req_s == pytest.approx(simulated.req_s, rel=0.1)


def test_no_load_beats_the_peak():
    long = Scenario(replace(H100, model=PRESETS["qwen3-32b"], kv_tokens=50_000), USUAL, 30_000, 250)
    drawn = (
        Scenario(one, factors, load.prompt_tokens, load.output_tokens) for one, factors, load in islice(grid(3), 20)
    )
    for scenario in (long, short_requests(128, 128), *drawn):
        points = [scenario.at(concurrency=clients) for clients in (1, 2, 3, 50, 150, 200, 400, 1000, 100_000)]
        best = max(point.output_tok_s for point in (*points, scenario.at(rate=math.inf)))
        assert best <= scenario.peak.output_tok_s * (1 + 1e-6)


def test_the_cache_caps_the_batch():
    small = replace(H100, kv_tokens=12_000)
    assert [batch_cap(replace(small, engine=engine), 1000, 1000) for engine in ("vllm", "trtllm")] == [8, 6]
    assert batch_cap(small, 11_000, 1500) == 0
    full, over = (
        predict(small, BARE, Workload(prompt_tokens=1000, output_tokens=1000, load="closed", concurrency=clients))
        for clients in (8, 16)
    )
    assert (full.saturated, over.saturated, over.bound) == (False, True, "capacity")
    assert over.req_s == pytest.approx(full.req_s, rel=0.01)
    assert over.ttft_s == pytest.approx(8 / full.req_s, rel=0.02)


def test_a_static_batch_that_outgrows_the_cache_runs_in_waves():
    small = replace(H100, kv_tokens=16_000, engine="trtllm")
    one, two = (
        predict(small, BARE, Workload(prompt_tokens=1000, output_tokens=1000, load="static", concurrency=size))
        for size in (8, 16)
    )
    assert two.output_tok_s == pytest.approx(one.output_tok_s)


def test_a_rate_above_capacity_has_no_steady_state():
    point = predict(H100, BARE, Workload(prompt_tokens=1000, output_tokens=250, load="open", rate=1000))
    offline = predict(H100, BARE, Workload(prompt_tokens=1000, output_tokens=250, load="offline"))
    assert (point.saturated, point.ttft_s, point.req_s) == (True, math.inf, offline.req_s)


def test_replicas_share_the_load():
    load = Workload(prompt_tokens=1000, output_tokens=250, load="open", rate=5, arrivals="constant")
    one, three = predict(H100, USUAL, load), predict(replace(H100, replicas=3), USUAL, replace(load, rate=15))
    assert (three.ttft_s, three.tpot_s, three.concurrency) == pytest.approx(
        (one.ttft_s, one.tpot_s, 3 * one.concurrency)
    )


def test_round_robin_evens_out_the_arrivals():
    fleet, load = replace(H100, replicas=16), Workload(prompt_tokens=4000, output_tokens=250, load="open", rate=60)
    ttft_s = predict(fleet, USUAL, load).ttft_s
    assert ttft_s == pytest.approx(simulated_means(fleet, USUAL, load, 1000, 100).ttft_s, rel=0.05)
    assert ttft_s < 0.75 * predict(H100, USUAL, replace(load, rate=60 / 16)).ttft_s  # what random routing would give


@st.composite
def cases(draw):
    model = PRESETS[draw(st.sampled_from(["llama-3.1-8b", "qwen3-30b-a3b", "gemma-3-12b", "gpt-oss-20b"]))]
    engine, tp = draw(st.sampled_from(["vllm", "trtllm", "sglang"])), draw(st.sampled_from([1, 4]))
    load = draw(st.sampled_from(["open", "closed", "static", "offline"]))
    workload = Workload(
        prompt_tokens=draw(st.integers(1, 30_000)),
        output_tokens=draw(st.integers(4, 4000)),
        load=load,
        concurrency=draw(st.integers(1, 2000)) if load in ("closed", "static") else None,
        rate=10 ** draw(st.floats(-2, 2)) if load == "open" else None,
    )
    deployment = replace(H100, model=model, engine=engine, tp=tp)
    return deployment, central(builtin_estimates(deployment)), workload


@given(cases(), st.floats(1.01, 3))
def test_more_bandwidth_is_never_slower(case, gain):
    deployment, factors, workload = case
    faster = replace(deployment.gpu, bandwidth_bytes_per_s=gain * deployment.gpu.bandwidth_bytes_per_s)
    before, after = (predict(one, factors, workload) for one in (deployment, replace(deployment, gpu=faster)))
    assert after.output_tok_s >= before.output_tok_s * (1 - 1e-6)
    assert 0 < after.tpot_s <= before.tpot_s * (1 + 1e-6)
    assert 0 < after.ttft_s <= before.ttft_s * (1 + 1e-6)


@given(cases())
def test_more_load_is_never_quicker(case):
    deployment, factors, workload = case
    more = replace(
        workload,
        rate=workload.rate and workload.rate * 1.5,
        concurrency=workload.concurrency and workload.concurrency * 2,
    )
    before, after = (predict(deployment, factors, one) for one in (workload, more))
    assert after.ttft_s >= before.ttft_s * (1 - 1e-6)
    assert 0 <= after.prefill_share <= 1


@pytest.mark.parametrize(
    ("gpu", "engine", "dtype", "model", "lack"),
    [
        ("h100-sxm", "vllm", "bf16", "llama-3.1-8b", None),
        ("h100-sxm", None, "fp8", "qwen3-32b", None),
        ("l40s", "vllm", "bf16", "llama-3.1-8b", "no l40s"),
        ("h100-sxm", "sglang", "bf16", "llama-3.1-8b", "no 16-bit dense model under sglang"),
        ("h100-sxm", "llamacpp", "bf16", "llama-3.1-8b", "no llamacpp"),
        ("b200", "vllm", "bf16", "llama-3.1-8b", "no 16-bit dense model under vllm on b200"),
        ("h100-sxm", "vllm", "int4", "llama-3.1-8b", "no 4-bit dense model"),
        ("b200", "trtllm", "fp8", "deepseek-v4-pro", "compressed attention"),
    ],
)
def test_builtin_factors_say_what_the_data_lacks(gpu, engine, dtype, model, lack):
    deployment = replace(H100, gpu=GPUS[gpu], engine=engine, dtype=dtype, model=PRESETS[model])
    factors, why = builtin_estimates(deployment), extrapolation(deployment)
    assert why is None if lack is None else lack in why
    assert 0 < factors.mfu.low < 0.5 < factors.mfu.value < factors.mfu.high <= 1
    assert max(factors.bandwidth_efficiency.value, factors.kv_efficiency.value) < 0.97
