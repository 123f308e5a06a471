"""Expert parallelism, DP attention and pipeline stages, against figures worked by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.model import memory
from roofcal.calibration.model.ceiling import Setting, ceiling
from roofcal.calibration.model.closed_form import predict
from roofcal.calibration.model.network import traffic
from roofcal.calibration.model.step import Factors, Steps
from roofcal.calibration.specs.deployment import Deployment, Workload
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.errors import InputError

BARE = Factors(bandwidth_efficiency=1, kv_efficiency=1, mfu=1)
DEEPSEEK = Deployment(model=PRESETS["deepseek-v3"], gpu=GPUS["h200-sxm"], dtype="fp8", kv_dtype="bf16", tp=8)
LLAMA = Deployment(model=PRESETS["llama-3.1-70b"], gpu=GPUS["h200-sxm"], dtype="fp8", kv_dtype="bf16")
NVLINK, NETWORK = 450e9 * 0.54, 45e9
TOKEN_BYTES = 7168 * 2


def test_dp_attention_copies_the_attention_weights_and_stops_copying_the_latent_cache():
    plain, ranks = (memory.memory(replace(DEEPSEEK, attention_dp=size)) for size in (1, 8))
    # Of a layer: the queries' and the latents' up projections and the output. Then the shared experts, and two tables.
    split = 61 * (1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * 7168) + 58 * 3 * 7168 * 2048 + 2 * 129280 * 7168 * 2
    assert ranks.weight_bytes - plain.weight_bytes == pytest.approx(7 * split, rel=1e-3)
    token_bytes = 61 * 576 * 2
    assert memory.kv_capacity_tokens(DEEPSEEK) == int(plain.kv_bytes / (8 * token_bytes))
    assert memory.kv_capacity_tokens(replace(DEEPSEEK, attention_dp=8)) == int(ranks.kv_bytes / token_bytes)


def test_a_sequence_must_fit_within_one_rank():
    deployment = replace(DEEPSEEK, attention_dp=8, kv_tokens=80_000)
    assert (memory.max_sequences(deployment, 6000), memory.fits(deployment, 10_001)) == (8, False)


def test_a_stage_holds_its_layers_and_one_vocabulary_table():
    layer, table = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 128256 * 8192 * 2
    assert memory.memory(replace(LLAMA, pp=3)).weight_bytes / 3 == pytest.approx(27 * layer + table, rel=1e-3)


def test_expert_parallelism_keeps_fp8_blocks_whole():
    qwen = replace(DEEPSEEK, model=PRESETS["qwen3-235b-a22b"])
    assert "192 columns" in memory.block_misfit(qwen)
    assert memory.block_misfit(replace(qwen, ep=2)) is None


def test_a_pipeline_adds_throughput_and_no_speed_for_one_user():
    one, two = Steps(LLAMA, BARE), Steps(replace(LLAMA, pp=2), BARE)
    assert two.mean_s(1, 1000) == pytest.approx(one.mean_s(1, 1000), rel=1e-3)
    assert two.mean_s(64, 1000) == pytest.approx(one.mean_s(32, 1000), rel=1e-3)
    assert two.mean_s(0, 0, 1, 4000) == pytest.approx(one.mean_s(0, 0, 1, 4000), rel=0.01)


def test_a_lone_prompt_has_one_ranks_arithmetic():
    plain, ranks = Steps(DEEPSEEK, BARE), Steps(replace(DEEPSEEK, attention_dp=8, ep=8), BARE)
    assert ranks.mean_s(0, 0, 1, 8000) > 2 * plain.mean_s(0, 0, 1, 8000)
    assert ranks.mean_s(0, 0, 8, 8000) < plain.mean_s(0, 0, 8, 8000)


def test_only_a_busy_engine_balances_prompts():
    deployment = replace(DEEPSEEK, attention_dp=8, ep=8)
    eager, patient = (Steps(deployment, replace(BARE, prefill_balance=share)) for share in (0, 0.9))
    assert patient.mean_s(0, 0, 1, 8000) == eager.mean_s(0, 0, 1, 8000)
    assert patient.mean_s(256, 8000, 1, 8000) < 0.5 * eager.mean_s(256, 8000, 1, 8000)


@pytest.mark.parametrize(
    ("layout", "collectives", "crossings", "token_s"),
    [
        pytest.param({}, 122, 0, 122 * 2 * 7 / 8 / NVLINK, id="ring"),
        pytest.param({"ep": 8}, 122, 0, 122 * 2 * 7 / 8 / NVLINK, id="experts-under-tp-attention"),
        pytest.param({"tp": 16}, 122, 122, 122 * 2 * (7 / 8 / NVLINK + 1 / 2 / 8 / NETWORK), id="two-nodes"),
        # Eight experts miss a given one of 8 GPUs with a chance of (7/8)^8 = 0.3436. Three layers are dense.
        pytest.param({"ep": 8, "attention_dp": 8}, 122, 0, (58 * 0.6564 + 3) * 2 * 7 / 8 / NVLINK, id="all-to-all"),
        pytest.param({"pp": 2}, 123, 1, 122 * 2 * 7 / 8 / NVLINK + 2 / 8 / NETWORK, id="a-stage-on-each-node"),
    ],
)
def test_traffic(layout, collectives, crossings, token_s):
    sent = traffic(replace(DEEPSEEK, **layout), 5e-6)
    assert sent.fixed_s == pytest.approx(collectives * 5e-6 + crossings * 20e-6)
    assert sent.rank_token_s + sent.decode_token_s == pytest.approx(token_s * TOKEN_BYTES, rel=1e-3)


def test_an_nvl72_rack_needs_no_network():
    wide = replace(DEEPSEEK, tp=32, ep=32, attention_dp=32)
    nodes, rack = (traffic(replace(wide, gpu=GPUS[gpu]), 0) for gpu in ("b200", "gb200"))
    assert rack.fixed_s == 0
    assert rack.decode_token_s < nodes.prefill_token_s < nodes.decode_token_s


@pytest.mark.parametrize(
    ("deployment", "cause"),
    [
        (replace(DEEPSEEK, ep=3), "--ep 3 does not divide --tp 8"),
        (replace(DEEPSEEK, attention_dp=16), "--attention-dp 16 does not divide --tp 8"),
        (replace(LLAMA, tp=2, ep=2), "llama-3.1-70b has none"),
        (replace(DEEPSEEK, model=PRESETS["mixtral-8x7b"], tp=16, ep=16), "has 8"),
        (replace(LLAMA, pp=81), "more stages than the 80 layers"),
        (replace(DEEPSEEK, tp=6, attention_dp=2), "Set --tp / --attention-dp to one of"),
    ],
)
def test_an_impossible_layout_is_refused_by_name(deployment, cause):
    with pytest.raises(InputError, match=cause):
        memory.check_deployment(deployment)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*[st.sampled_from([1, 2, 4, 8, 16])] * 2, st.integers(1, 4), st.integers(1, 3000), st.integers(10, 20_000))
def test_no_layout_beats_its_ceiling(ep, ranks, pp, clients, prompt):
    load = {"concurrency": clients, "prompt_tokens": prompt, "output_tokens": 500}
    layout = {"tp": 16, "attention_dp": ranks, "pp": pp}
    point = predict(replace(DEEPSEEK, ep=ep, **layout), BARE, Workload(load="closed", **load))
    setting = Setting(gpu=DEEPSEEK.gpu, model=DEEPSEEK.model, dtype="fp8", kv_dtype="bf16", **layout, **load)
    assert 0 < point.output_tok_s <= ceiling(setting).tok_s
