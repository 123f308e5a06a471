import numpy as np
import pytest
from msgspec.structs import replace

from roofcal.calibration.decide.speculation_gain import speculation_gain, without_speculation
from roofcal.calibration.model import memory
from roofcal.calibration.model.closed_form import predict
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.simulation import simulate
from roofcal.calibration.model.speculation import acceptance_length, draft_weight_bytes
from roofcal.calibration.model.step import Steps
from roofcal.calibration.specs.deployment import Workload
from roofcal.results.schema.requests import Schedule
from tests.calibration.test_simulate import FACTORS, deployment, schedule, toy_step

BYTES_PER_S, FLOPS_PER_S = 3.35e12 * 0.7, 989.4e12 * 0.5
EAGLE = {"draft_method": "eagle3", "draft_tokens": 3, "acceptance_length": 2.5}


def test_an_unstated_acceptance_length_is_a_geometric_sum():
    factors = replace(FACTORS, acceptance_rate=0.5)
    assert acceptance_length(deployment(draft_method="mtp", draft_tokens=3), factors) == 1 + 0.5 + 0.25 + 0.125
    assert acceptance_length(deployment(draft_method="eagle", draft_tokens=15, draft_steps=1), factors) == 1.5
    assert acceptance_length(deployment(), factors) == 1


def test_drafts_weigh_what_their_checkpoints_do():
    """DeepSeek gives 11.5e9 parameters for V3's MTP layer. The EAGLE-3 head of Llama 3.1 8B is a file of 850 MB."""
    assert draft_weight_bytes(deployment("deepseek-v3", draft_method="mtp")) == pytest.approx(2 * 11.5e9, rel=0.02)
    assert draft_weight_bytes(deployment(**EAGLE)) == pytest.approx(850e6, rel=0.07)


def test_a_draft_takes_cache_by_its_weights_and_by_one_more_layer():
    plain, drafted = deployment(), deployment(**EAGLE)
    left = memory.memory(plain).kv_bytes - draft_weight_bytes(drafted)
    assert memory.kv_capacity_tokens(drafted) == pytest.approx(left / (33 * 4096), abs=1)


def test_verifying_is_free_at_batch_1_and_costs_a_token_each_when_compute_bound():
    plain, verifying = (Steps(one, FACTORS) for one in (deployment(), deployment(draft_method="ngram", draft_tokens=3)))
    assert verifying.mean_s(1, 1000) == plain.mean_s(1, 1000)
    assert verifying.mean_s(500, 0) == pytest.approx(500 * 4 * 15.01e9 / FLOPS_PER_S, rel=0.01)


def test_each_draft_pass_reads_the_draft_and_pays_its_overhead():
    steps = Steps(deployment(**EAGLE), replace(FACTORS, draft_overhead_s=1e-3))
    expected_s = (15.01e9 + 3 * draft_weight_bytes(deployment(**EAGLE))) / BYTES_PER_S + 3e-3
    assert steps.mean_s(1, 0) == steps.step_s(1, 0) == pytest.approx(expected_s, rel=0.002)


def test_a_step_sends_its_tokens_as_one_chunk():
    """After the first token, steps gain 3, 2, 3 and 2 tokens, of which the last is not needed."""
    done = simulate(deployment(**EAGLE), FACTORS, schedule([(0, 10, 10), (1000, 10, 1)]), timer=toy_step).samples
    assert done.gap_tokens.tolist() == [3, 2, 3, 1]
    assert done.gap_s == pytest.approx([0.01] * 4)
    assert done.requests["gaps"].tolist() == [4, 0]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_closed_form_follows_the_simulation(engine):
    arrival_s = np.cumsum(np.random.default_rng(0).exponential(1 / 12, 1200))
    rows = Schedule(arrival_s, np.full(1200, 1000, np.int32), np.full(1200, 200, np.int32))
    done = simulate(deployment(engine=engine, **EAGLE), FACTORS, rows).samples.requests[100:-100]
    load = Workload(prompt_tokens=1000, output_tokens=200, load="open", rate=12)
    point = predict(deployment(engine=engine, **EAGLE), FACTORS, load)
    assert point.ttft_s == pytest.approx((done["first_s"] - done["scheduled_s"]).mean(), rel=0.1)
    assert point.tpot_s == pytest.approx((done["last_s"] - done["first_s"]).mean() / 199, rel=0.07)
    assert point.output_tok_s == 12 * 200


def test_the_break_even_load_is_where_the_two_curves_cross():
    scenario = Scenario(deployment(**EAGLE), FACTORS, 100, 500)
    clients, plain = speculation_gain(scenario, "given").pays_up_to, without_speculation(scenario)
    gains = [scenario.at(concurrency=n).req_s / plain.at(concurrency=n).req_s for n in (clients, clients + 1)]
    assert gains[0] > 1 > gains[1]
    # Verifying turns compute-bound at 210 / 4 sequences, and costs 2.5 plain steps at about 2.5 times that.
    assert 100 < clients < 200


def test_a_draft_that_is_never_accepted_pays_at_no_load():
    gain = speculation_gain(Scenario(deployment(**EAGLE | {"acceptance_length": 1}), FACTORS, 100, 500), "given")
    assert gain.pays_up_to == 0
    assert gain.stream_speedup == pytest.approx(1 / gain.break_even_acceptance)
