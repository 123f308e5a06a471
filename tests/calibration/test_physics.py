"""What must hold of any deployment, under both models."""

from dataclasses import replace

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec import structs

from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model.bisection import fewest, largest
from roofcal.calibration.model.ceiling import Setting, ceiling
from roofcal.calibration.model.memory import splits
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.model.step import Factors, central
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import DTYPES, supports
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS

ROUNDING = 1 + 1e-6
PERFECT = Factors(bandwidth_efficiency=1, kv_efficiency=1, mfu=1)

thorough = settings(max_examples=80)
sizes = st.floats(0, 14).map(lambda power: round(2**power))
more = st.floats(1.01, 4)


@st.composite
def scenarios(draw):
    gpu, model = GPUS[draw(st.sampled_from(sorted(GPUS)))], PRESETS[draw(st.sampled_from(sorted(PRESETS)))]
    deployment = Deployment(
        model=model,
        gpu=gpu,
        dtype=draw(st.sampled_from([dtype for dtype in DTYPES if supports(gpu, dtype)])),
        kv_dtype=draw(st.sampled_from(["bf16", "fp8"])),
        tp=draw(st.sampled_from([tp for tp in (8, 4, 2, 1) if splits(model, tp)])),
        replicas=draw(st.integers(1, 3)),
        engine=draw(st.sampled_from([None, "vllm", "trtllm", "sglang"])),
    )
    usual = central(builtin_estimates(deployment))
    scenario = Scenario(
        deployment, draw(st.sampled_from([PERFECT, usual])), draw(sizes), draw(sizes), draw(st.booleans())
    )
    assume(scenario.max_batch)
    return scenario


def on(scenario, **card):
    gpu = structs.replace(scenario.deployment.gpu, **card)
    return replace(scenario, deployment=structs.replace(scenario.deployment, gpu=gpu))


def setting(scenario, clients):
    names = ("gpu", "model", "tp", "replicas", "dtype", "kv_dtype")
    lengths = {"prompt_tokens": scenario.prompt_tokens, "output_tokens": scenario.output_tokens}
    return Setting(**{name: getattr(scenario.deployment, name) for name in names}, **lengths, concurrency=clients)


@thorough
@given(scenarios(), sizes, more)
def test_a_faster_card_is_never_slower(scenario, clients, scale):
    gpu, before = scenario.deployment.gpu, scenario.at(concurrency=clients)
    flops = {name: peak * scale for name, peak in gpu.flops_per_s.items()}
    for faster in (
        on(scenario, bandwidth_bytes_per_s=gpu.bandwidth_bytes_per_s * scale),
        on(scenario, flops_per_s=flops),
    ):
        assert faster.at(concurrency=clients).output_tok_s * ROUNDING >= before.output_tok_s
        assert faster.stream_tok_s * ROUNDING >= scenario.stream_tok_s
        assert faster.prefill_tok_s * ROUNDING >= scenario.prefill_tok_s


@thorough
@given(scenarios(), sizes)
def test_a_longer_context_never_fits_more(scenario, extra):
    assert replace(scenario, prompt_tokens=scenario.prompt_tokens + extra).max_batch <= scenario.max_batch
    assert replace(scenario, output_tokens=scenario.output_tokens + extra).max_batch <= scenario.max_batch


@thorough
@given(scenarios(), sizes)
def test_nothing_beats_the_ceiling(scenario, clients):
    assume(
        not (scenario.first_order and scenario.deployment.model.kinds)
    )  # the textbook model has no state, and says so
    assert scenario.at(concurrency=clients).output_tok_s <= ceiling(setting(scenario, clients)).tok_s * ROUNDING
    assert scenario.at(rate=clients).output_tok_s <= ceiling(setting(scenario, None)).tok_s * ROUNDING


@thorough
@given(scenarios(), sizes, st.sampled_from(["dtype", "concurrency", "prompt_tokens", "output_tokens"]))
def test_leaving_a_condition_out_never_lowers_the_ceiling(scenario, clients, name):
    told = setting(scenario, clients)
    assert ceiling(told).tok_s <= ceiling(structs.replace(told, **{name: None})).tok_s * ROUNDING


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 20), st.integers(20, 250))
def test_fewest_finds_the_threshold_from_any_guess(threshold, guess, least, most):
    found = fewest(lambda count: count >= threshold, guess, least, most)
    assert found == (max(threshold, least) if threshold <= most else None)


@given(st.floats(1e-3, 1e6))
def test_largest_finds_the_threshold(threshold):
    found = largest(lambda value: value <= threshold, 1, 1000)
    assert found is None if threshold < 1 else min(threshold, 1000) / ROUNDING <= found <= threshold
