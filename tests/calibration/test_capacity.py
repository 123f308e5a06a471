import numpy as np
import pytest

from roofcal.calibration.model.step import Factors
from roofcal.calibration.server.forecast import Simulator, capacity_req_s
from roofcal.calibration.specs.facts import Facts
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.schema.requests import Schedule


def test_capacity_is_what_an_overloaded_server_serves_and_not_what_waves_of_prefill_would():
    facts = Facts.declared(gpu=GPUS["h100-sxm"], model=PRESETS["llama-3.1-8b"], dtype="bf16", max_batch=16)
    simulator = Simulator(facts.deployment(), Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5))
    schedule = Schedule(np.arange(800) / 120, np.full(800, 256, np.int32), np.full(800, 24, np.int32))
    ends_s = np.sort(simulator.run(schedule).samples.requests["last_s"])
    served_req_s = 640 / (ends_s[720] - ends_s[80])
    assert capacity_req_s(simulator, schedule) == pytest.approx(served_req_s, rel=0.03)
    assert 800 / simulator.run_queued(schedule, 800).samples.requests["last_s"].max() < 0.9 * served_req_s


def test_a_front_end_that_holds_no_gpu_leaves_the_capacity_for_varied_prompts_as_it_is():
    deployment = Facts.declared(gpu=GPUS["h100-sxm"], model=PRESETS["llama-3.1-8b"], max_batch=64).deployment()
    prompts = np.random.default_rng(0).lognormal(7, 1, 400).astype(np.int32) + 1
    schedule = Schedule(np.zeros(400), prompts, np.full(400, 24, np.int32))
    shares = {"bandwidth_efficiency": 0.7, "kv_efficiency": 0.7, "mfu": 0.5}
    instant, tokenising = (
        capacity_req_s(Simulator(deployment, Factors(**shares, prompt_token_overhead_s=token_s)), schedule)
        for token_s in (0.0, 3e-6)
    )
    assert tokenising == pytest.approx(instant, rel=0.01)
