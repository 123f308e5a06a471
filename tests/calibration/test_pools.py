"""Separate pools, against figures worked out by hand on the bare roofline and against their own simulation."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from roofcal.calibration.model.closed_form import predict
from roofcal.calibration.model.network import kv_transfer_s
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.step import Factors
from roofcal.calibration.specs.deployment import Workload
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.harness.resolve import resolve_deployment
from roofcal.loadgen.workload.schedules import open_loop
from roofcal.results.errors import InputError
from roofcal.results.metrics.latencies import request_latencies_s
from roofcal.results.schema.requests import Schedule

FACTORS = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)
# Llama 3.1 8B on an H100: 4,000 tokens of 15.0 GFLOP at 494.5 TFLOP/s, and 15.0 + 0.53 GB at 2.345 TB/s.
PREFILL_S, STEP_S = 0.1214, 0.00663


def pools(prefill=1, decode=1, **flags):
    return resolve_deployment(
        **{"gpu": "h100", "model": "llama-3.1-8b"} | flags, prefill_workers=prefill, decode_workers=decode
    )


def point(deployment, load, prompt=4000, output=100, **more):
    return predict(deployment, FACTORS, Workload(prompt_tokens=prompt, output_tokens=output, load=load, **more))


def simulated(deployment, schedule, rows=slice(None)):
    found = request_latencies_s(simulate(deployment, FACTORS, schedule).samples.requests[rows])
    return found["ttft"].mean(), found["tpot"].mean()


@pytest.mark.parametrize(
    ("flags", "sizes", "gpus"),
    [
        ({"tp": 2}, (2, 2), 10),
        ({"tp": 2, "decode_tp": 4}, (2, 4), 16),
        ({"tp": 2, "prefill_tp": 1, "pp": 2, "replicas": 5}, (1, 2), 80),
        ({"decode_tp": 4}, (1, 4), 14),
    ],
)
def test_tp_holds_for_a_pool_without_its_own(flags, sizes, gpus):
    deployment = pools(2, 3, **flags)
    assert ((prefill_pool(deployment).tp, deployment.tp), deployment.gpus) == (sizes, gpus)


def test_a_refusal_names_the_pools_flag():
    with pytest.raises(InputError, match="Set --prefill-tp"):
        pools(prefill_tp=3)
    with pytest.raises(InputError, match="Add --decode-workers"):
        pools(1, None)


@pytest.mark.parametrize(
    ("flags", "expected_s"),
    [
        pytest.param({}, 4000 * 131_072 / (0.54 * 450e9), id="nvlink"),
        pytest.param({"prefill_tp": 2, "decode_tp": 8}, 4000 * 131_072 / (2 * 45e9), id="two-adapters-send"),
        pytest.param({"model": "deepseek-v3", "tp": 16}, 4000 * 61 * 576 * 2 / 45e9, id="each-gpu-gets-the-latent"),
    ],
)
def test_kv_transfer(flags, expected_s):
    assert kv_transfer_s(pools(**flags), 4000) == pytest.approx(expected_s, rel=0.01)


def test_a_lone_request_is_prefilled_sent_and_then_decoded():
    expected = PREFILL_S + 0.00216 + STEP_S, STEP_S
    alone = point(pools(), "closed", concurrency=1)
    assert (alone.ttft_s, alone.tpot_s) == pytest.approx(expected, rel=0.01)
    assert simulated(pools(), open_loop(1, 4000, 100, requests=1, seed=0)) == pytest.approx(expected, rel=0.01)


def test_the_slower_pool_sets_the_capacity():
    assert point(pools(2, 3), "open", rate=math.inf).req_s == pytest.approx(2 / PREFILL_S, rel=0.01)
    assert point(pools(50, 2, max_batch=1), "offline").req_s == pytest.approx(2 / (100 * STEP_S), rel=0.01)
    queued = point(pools(), "closed", concurrency=200)
    assert queued.ttft_s == pytest.approx(200 * PREFILL_S - 99 * queued.tpot_s, rel=0.01)


def test_no_prefill_stalls_a_decode_step():
    schedule, together = (
        open_loop(8, 4000, 100, requests=100, seed=0),
        resolve_deployment(gpu="h100", model="llama-3.1-8b", replicas=3),
    )
    assert simulate(pools(2, 1), FACTORS, schedule).samples.gap_s.max() < 2 * STEP_S
    assert simulate(together, FACTORS, schedule).samples.gap_s.max() > PREFILL_S


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_closed_form_follows_the_simulation(engine):
    deployment, schedule = pools(2, 1, engine=engine), open_loop(10, 4000, 40, requests=600, seed=1)
    ttft_s, tpot_s = simulated(deployment, schedule, slice(50, -50))
    found = point(deployment, "open", output=40, rate=10)
    assert (found.ttft_s, found.tpot_s) == (pytest.approx(ttft_s, rel=0.2), pytest.approx(tpot_s, rel=0.05))


def test_a_client_sends_again_when_its_reply_has_been_decoded():
    lengths = np.random.default_rng(0).integers(5, 60, (2, 120), np.int32)
    rows = simulate(pools(2, 3), FACTORS, Schedule(np.zeros(120), 50 * lengths[0], lengths[1], 7)).samples.requests
    assert rows["scheduled_s"][7:] == pytest.approx(np.sort(rows["last_s"])[:-7], abs=2 * STEP_S)
    # Sent at the same times in an open loop, whose workers run one after another, they end at the same times.
    order = np.argsort(rows["scheduled_s"], kind="stable")
    assert np.median(abs(order - np.arange(120))) == 0
    replayed = simulate(pools(2, 3), FACTORS, Schedule(rows["scheduled_s"], 50 * lengths[0], lengths[1])).samples
    assert replayed.requests["last_s"] == pytest.approx(rows["last_s"])


def test_hits_save_prefill_and_drafts_save_decode():
    plain = point(pools(), "closed", concurrency=1)
    assert point(pools(), "closed", concurrency=1, cached_share=0.75).ttft_s < 0.4 * plain.ttft_s
    drafting = replace(pools(), draft_method="ngram", draft_tokens=3, acceptance_length=2.0)
    assert point(drafting, "closed", concurrency=1).tpot_s == pytest.approx(STEP_S / 2, rel=0.03)
    assert simulated(drafting, open_loop(1, 4000, 100, requests=1, seed=0))[1] == pytest.approx(STEP_S / 2, rel=0.03)
