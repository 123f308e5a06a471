"""From the samples of a card with known kernel times to factors, gaps, health and validity."""

import msgspec
import pytest
from msgspec.structs import replace

from roofcal.calibration.device.cases import cold_bytes
from roofcal.calibration.device.notices import factor_notices
from roofcal.calibration.device.plan import copies, planned_cases, why_skip
from roofcal.calibration.device.summary import rederive, summarise
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.errors import InputError
from roofcal.results.schema.findings import Estimate, exact, is_valid
from tests.kernels.setups import H100, h100_samples, h100_setup, rank_samples, timed, true_time_s

SETUP = h100_setup()


def findings(setup=SETUP, slowdown=lambda case: 1.0, extra=(), **fields):
    return summarise(setup, [*h100_samples(setup, slowdown, **fields), *extra], 0.2)


def codes(found):
    return {warning.code for warning in found.warnings}


def test_a_healthy_card_gives_back_its_factors_with_nothing_flagged():
    found = findings()
    assert found.factors.bandwidth_efficiency.value == pytest.approx(3 / 3.35, rel=0.01)
    assert found.factors.mfu.value == pytest.approx(680 / 989.4, rel=0.01)  # sustained, not burst
    assert found.factors.kv_efficiency.value == pytest.approx(3 / 3.35, rel=0.02)
    assert found.factors.decode_launch_s.value == pytest.approx(4e-6, rel=0.1)
    assert found.report.burst_flops_per_s["bf16"].value == pytest.approx(800e12, rel=0.01)
    assert found.report.compute_bound_batch == pytest.approx(800 / 3, rel=0.03)
    assert len(found.gaps) == 8
    assert max(abs(gap.gap) for gap in found.gaps) < 0.02
    assert (found.report.health.verdict, found.warnings) == ("healthy", [])
    assert len({case.label for case in found.report.cases}) == len(found.report.cases)


def test_mbu_tokens_and_joules_of_a_step():
    step = findings().report.passes[0]
    time_s = step.measured_s.value
    assert (step.batch, step.context, step.tok_s_basis) == (1, 1024, "measured")
    # 7,504,658,432 weights without the input embedding, and 131,072 bytes of cache a token.
    assert step.plain_mbu == pytest.approx((2 * 7_504_658_432 + 1024 * 131_072) / time_s / 3.35e12)
    assert (step.tok_s, step.joules_per_token) == pytest.approx((1 / time_s, 500 * time_s))


def test_the_prediction_never_sees_the_passes():
    slow = findings(slowdown=lambda case: 1.5 if case.op == "decode_pass" else 1)
    assert [gap.predicted for gap in slow.gaps] == [gap.predicted for gap in findings().gaps]
    flagged = [gap for gap in slow.gaps if gap.flagged]
    assert len(flagged) == 5
    for gap in flagged:
        assert gap.conclusive
        assert gap.gap == pytest.approx(1 / 3, abs=0.01)
        assert (gap.causes[0].code, gap.causes[0].share) == ("between_kernels", pytest.approx(1, abs=0.03))


def test_a_gap_is_traced_to_the_gemms_of_that_batch():
    def slowdown(case):
        return {"gemm": 2.0, "decode_pass": 1.75}.get(case.op, 1) if case.batch == 8 else 1

    (gap,) = (gap for gap in findings(slowdown=slowdown).gaps if gap.flagged)
    assert (gap.case, gap.causes[0].code) == ("decode step, batch 8, context 4096", "gemm_off_roofline")


def test_a_gap_that_a_noisy_host_could_explain_is_not_conclusive():
    found = findings(slowdown=lambda case: 1.5 if case.op == "decode_pass" else 1, waited_share=0.3)
    assert [(gap.conclusive, gap.causes[0].code) for gap in found.gaps if gap.flagged] == [(False, "noisy_host")] * 5
    assert "noisy_host" in codes(found)


def test_a_model_too_large_runs_some_layers_and_is_extrapolated():
    setup = h100_setup("llama-3.1-70b")
    assert 30 < setup.layers_run < 48  # 1.71 GB a layer
    found = findings(setup)
    whole = replace(setup, layers_run=80)
    case = next(case for case in planned_cases(whole) if case.op == "decode_pass")
    assert found.report.passes[0].tok_s == pytest.approx(1 / true_time_s(whole, case), rel=0.005)
    assert found.report.passes[0].tok_s_basis == "extrapolated"
    assert "partial_model" in codes(found)


def test_several_cards_name_the_slow_one_and_add_the_all_reduce():
    setup = h100_setup("llama-3.1-70b", tp=4, cards=(0, 1, 2, 5))
    alone, together = findings(setup), findings(setup, extra=rank_samples(setup, slow_card=5))
    assert [card.card for card in together.report.cards if card.slow] == [5]
    assert together.report.all_reduce.bus_bytes_per_s == pytest.approx(375e9, rel=0.01)
    added_s = 1 / together.report.passes[0].tok_s - 1 / alone.report.passes[0].tok_s
    assert added_s == pytest.approx(2 * 80 * 20e-6, rel=0.02)
    step = together.report.passes[0]
    assert step.tok_s_without_allreduce_latency == pytest.approx(alone.report.passes[0].tok_s, rel=0.005)
    assert alone.report.passes[0].tok_s_without_allreduce_latency is None
    assert ("no_all_reduce" in codes(alone), codes(together) - {"cases_skipped"}) == (True, {"slow_card"})


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"slowdown": lambda case: 0.85 if case.op == "read" else 1}, "above_physical_limit"),
        ({"slowdown": lambda case: 0.5 if case.pace == "burst" else 1}, "above_physical_limit"),
        ({"setup": h100_setup(sheet=None), "slowdown": lambda case: 0.8}, "above_physical_limit"),
        ({"values_ok": False}, "wrong_values"),
        ({"extra": [timed(replace(planned_cases(SETUP)[0], suite="drift"), 1.6e-3)]}, "drift"),
        ({"setup": h100_setup(dtype="nvfp4")}, "no_kernel_factors"),
    ],
)
def test_what_makes_a_run_invalid(arguments, code):
    assert [warning.code for warning in findings(**arguments).warnings if warning.invalidates] == [code]


@pytest.mark.parametrize(("ratio", "invalidates"), [(1.03, []), (1.07, [False]), (1.3, [True]), (0.85, [True])])
def test_drift_in_the_gemm_is_noticed_when_memory_shows_none(ratio, invalidates):
    read, _, square = planned_cases(SETUP)[:3]
    again = [timed(replace(c, suite="drift"), true_time_s(SETUP, c) * r) for c, r in ((read, 1), (square, ratio))]
    found = findings(extra=again)
    assert (found.report.drift, found.report.gemm_drift) == pytest.approx((0, ratio - 1))
    assert [warning.invalidates for warning in found.warnings] == invalidates


@pytest.mark.parametrize("wrong", [{"values_ok": False}, {"times_s": [1e-4] * 5}])
@pytest.mark.parametrize(("dtype", "valid"), [("bf16", True), ("fp8", False)])
def test_a_wrong_fp8_ceiling_voids_only_an_fp8_run(wrong, dtype, valid):
    setup = h100_setup(dtype=dtype)
    fp8_ceiling = ("ceiling", "fp8")
    samples = [replace(s, **wrong) if (s.case.suite, s.case.dtype) == fp8_ceiling else s for s in h100_samples(setup)]
    found = summarise(setup, samples, 0.2)
    assert is_valid(found.warnings) == valid
    if valid:
        assert (codes(found), "fp8" in found.report.burst_flops_per_s) == ({"cases_skipped"}, False)


SMALL_SHARDS = [("qwen3-235b-a22b", 8), ("qwen3-30b-a3b", 1), ("llama-3.1-8b", 8), ("qwen3-32b", 8)]


@pytest.mark.parametrize(("model", "tp"), SMALL_SHARDS)
def test_small_fp8_shards_get_a_physical_bandwidth_from_the_anchor_or_else_an_invalid_run(model, tp):
    def overlapped(sample):
        """The fixed cost hides half of a small matrix's read, so time rises too slowly with size."""
        case = sample.case
        if (case.suite, case.dtype) != ("decode_gemm", "fp8") or case.name == "anchor":
            return sample
        return timed(case, max(6e-6 + case.traffic_bytes / 6.5e12, case.traffic_bytes / 3e12, case.flops / 1.4e15))

    setup = h100_setup(model, dtype="fp8", tp=tp)
    samples = [overlapped(sample) for sample in h100_samples(setup)]
    found = summarise(setup, samples, 0.2)
    assert found.factors.bandwidth_efficiency.value == pytest.approx(3 / 3.35, rel=0.05)
    assert is_valid(found.warnings)
    unanchored = summarise(setup, [sample for sample in samples if sample.case.name != "anchor"], 0.2)
    assert [warning.code for warning in unanchored.warnings if warning.invalidates] == ["factor_above_peak"]


def test_a_loosely_known_factor_is_named():
    found = findings()
    (notice,) = factor_notices(found.report, replace(found.factors, mfu=Estimate(0.6, 0.4, 0.9)))
    assert (notice.code, "mfu (0.40 to 0.90)" in notice.message) == ("factor_uncertain", True)


@pytest.mark.parametrize(
    ("name", "share", "basis", "invalidates"),
    [
        ("bandwidth_efficiency", 1.93, "published", True),
        ("kv_efficiency", 1.11, "declared", True),
        ("mfu", 1.05, "published", False),  # a boost clock allows that
        ("attention_mfu", 1.4, "published", True),
        ("bandwidth_efficiency", 1.2, "measured", False),
    ],
)
def test_a_factor_above_the_peak_is_named(name, share, basis, invalidates):
    found = findings()
    (notice,) = factor_notices(replace(found.report, peaks_basis=basis), replace(found.factors, **{name: exact(share)}))
    assert (notice.code, notice.invalidates, name in notice.message) == ("factor_above_peak", invalidates, True)


@pytest.mark.parametrize(("slowdown", "slow"), [(1.1, False), (1.4, True)])
def test_a_slow_decode_attention_kernel_is_named(slowdown, slow):
    found = findings(slowdown=lambda case: slowdown if case.op == "decode_attention" else 1)
    assert found.factors.kv_share_of_ceiling == pytest.approx(1 / slowdown, rel=0.01)
    assert (found.factors.attention_is_slow, "slow_attention" in codes(found)) == (slow, slow)


def test_an_unknown_card_is_held_against_its_own_ceilings():
    found = findings(h100_setup(sheet=None))
    # The read ceiling includes a launch, so a slope is a little above it.
    assert (found.report.peaks_basis, codes(found)) == ("measured", {"unknown_card", "factor_above_peak"})
    assert is_valid(found.warnings)
    assert found.factors.mfu.value == pytest.approx(680 / 800, rel=0.01)


def test_a_measured_ceiling_is_not_beaten_when_the_square_alone_ran_slow():
    found = findings(h100_setup(sheet=None), lambda case: 2.0 if case.name == "square" else 1)
    assert found.report.peak_flops_per_s == pytest.approx(800e12, rel=0.02)
    assert found.factors.mfu.value == pytest.approx(680 / 800, rel=0.03)
    assert found.factors.attention_mfu.value == pytest.approx(680 / 800, rel=0.03)


def test_a_bus_that_does_not_match_the_data_sheet_is_pointed_out():
    assert "pin_rate_mismatch" in codes(findings(h100_setup(device=replace(H100, pin_rate_bytes_per_s=2400e9))))


@pytest.mark.parametrize(("model", "dtype"), [("mixtral-8x7b", "bf16"), ("qwen3-30b-a3b", "fp8")])
def test_a_mixture_of_experts_has_factors_and_gaps(model, dtype):
    found = findings(h100_setup(model, dtype=dtype, tp=2))
    assert found.factors.bandwidth_efficiency.value == pytest.approx(3 / 3.35, rel=0.02)
    assert len(found.gaps) == 8
    assert max(abs(gap.gap) for gap in found.gaps) < 0.03
    assert len({case.label for case in found.report.cases}) == len(found.report.cases)


def test_latent_attention_has_factors_and_says_that_it_has_no_pass():
    found = findings(h100_setup("deepseek-v3", tp=8))
    assert found.factors.kv_efficiency.value == pytest.approx(3 / 3.35, rel=0.02)
    assert found.factors.attention_mfu.value == pytest.approx(680 / 989.4, rel=0.03)
    assert (found.gaps, "no_whole_pass" in codes(found)) == ([], True)


def test_the_factors_of_an_fp8_cache_come_from_its_own_cases():
    def slowdown(case):
        return 1.1 if (case.op, case.dtype) == ("decode_attention", "fp8") else 1

    own, beside = (findings(h100_setup(kv_dtype=dtype), slowdown) for dtype in ("fp8", "bf16"))
    assert own.factors.kv_efficiency.value == pytest.approx(3 / 3.35 / 1.1, rel=0.02)
    assert beside.factors.kv_efficiency.value == pytest.approx(3 / 3.35, rel=0.02)
    assert own.factors.attention_mfu == beside.factors.attention_mfu
    assert len(own.gaps) == 8


@pytest.mark.parametrize("model", PRESETS)
def test_on_a_small_card_a_case_is_skipped_rather_than_shrunk(model):
    setup = h100_setup(model, device=replace(H100, free_bytes=6 * 2**30))
    for case in planned_cases(setup):
        if why_skip(setup, case) is None and (cold := cold_bytes(case)) and case.suite != "pass":
            assert 2**30 <= copies(setup, cold) * cold < 6 * 2**30


@pytest.mark.parametrize("count", [1, 2, 7, 25, 80, 104, 120])
def test_any_beginning_of_a_run_can_be_summarised(count):
    report = summarise(SETUP, h100_samples(SETUP)[:count], 0.2).report
    assert len(report.cases) + len(report.skips) == count


def test_stored_samples_give_the_same_findings_and_damage_is_an_input_error():
    setup, lines = msgspec.json.encode(SETUP), msgspec.json.Encoder().encode_lines(h100_samples(SETUP))
    assert rederive(setup, lines + b'{"case": {"su', 0.2) == findings()
    for damaged in (b"[]\n", lines.replace(b'"times_s":[', b'"times_s":[0,0,0,0,0,0,0,0,0,0,0,0,')):
        with pytest.raises(InputError, match="damaged"):
            rederive(setup, damaged, 0.2)
