import msgspec
import pytest

from roofcal.calibration.model.step import stated
from roofcal.calibration.specs.models import PRESETS, shape_conditions
from roofcal.results.schema.device import DeviceReport, KernelFactors
from roofcal.results.schema.factors import SeriesFit
from roofcal.results.schema.findings import Estimate, Notice
from roofcal.results.schema.server import Probe, ServerReport
from tests.harness.answers import ROOFLINE, ask, refusal, store, text

replace = msgspec.structs.replace

# The 8B model streams 15.01 GB of weights a step, and next to no cache at these lengths.
ALONE = "--prompt-tokens 2 --output-tokens 2 --concurrency 1"
KERNELS = KernelFactors(bandwidth_efficiency=Estimate(0.9, 0.88, 0.92), mfu=Estimate(0.7, 0.65, 0.75), plain_mbu=0.6)


def stream_tok_s(efficiency, bandwidth_gb_s=3350):
    return pytest.approx(efficiency * bandwidth_gb_s / 15.01, rel=0.005)


def codes(answer):
    return [warning["code"] for warning in answer["warnings"]]


def test_a_record_supplies_the_deployment_and_its_factors(cli, tmp_path):
    record = store(tmp_path, engine=ROOFLINE, conditions={"server.max_batch": 48})
    answer = ask(cli, f"predict --calibration {record} {ALONE}")
    assert answer["single_stream"]["tok_s"] == stream_tok_s(0.7)
    assert (answer["max_batch"], answer["max_batch_by"], answer["deployment"]["engine"]) == (48, "engine", "vllm")
    assert [answer["factors"][key] for key in ("source", "record", "extrapolation")] == ["engine", record, None]
    assert record in text(cli, "predict --calibration latest")


def test_factors_carried_elsewhere_are_an_extrapolation_and_leave_the_limits_behind(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE, conditions={"server.max_batch": 48, "tp": None})
    moved = ask(cli, f"predict --calibration latest --gpu h200 {ALONE}")
    assert moved["single_stream"]["tok_s"] == stream_tok_s(0.7, 4800)
    assert moved["factors"]["extrapolation"] == "calibrated on h100-sxm and extrapolated to h200-sxm"
    assert moved["max_batch"] > 48
    assert "An extrapolation: calibrated on TP 1 and extrapolated to TP 2" in text(
        cli, "predict --calibration latest --tp 2"
    )


def test_draws_become_intervals(cli, tmp_path):
    efficiencies = [0.6 + 0.2 * step / 20 for step in range(21)]
    store(tmp_path, engine=replace(stated(ROOFLINE), draws={"bandwidth_efficiency": efficiencies}))
    interval = ask(cli, f"predict --calibration latest {ALONE}")["rows"][0]["intervals"]["tpot_ms"]
    assert (1e3 / interval["high"], 1e3 / interval["low"]) == (stream_tok_s(0.6), stream_tok_s(0.8))
    assert "±17%" in text(cli, f"predict --calibration latest {ALONE}")  # 0.7 / 0.6


def test_a_flag_replaces_one_factor(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    answer = ask(cli, f"predict --calibration latest --bandwidth-efficiency 35% {ALONE}")
    assert answer["single_stream"]["tok_s"] == stream_tok_s(0.35)
    assert (answer["factors"]["given"], answer["factors"]["values"]["mfu"]) == (["bandwidth_efficiency"], 0.5)


def test_kernel_factors_take_the_builtin_fixed_costs(cli, tmp_path):
    store(tmp_path, kernel=KERNELS)
    answer = ask(cli, f"predict --calibration latest {ALONE}")
    assert (answer["factors"]["source"], answer["factors"]["values"]["bandwidth_efficiency"]) == ("kernel", 0.9)
    row = answer["rows"][0]
    assert row["tpot_ms"] > 15.01 / 3.35 / 0.9
    assert row["intervals"]["tpot_ms"]["low"] < row["tpot_ms"] < row["intervals"]["tpot_ms"]["high"]
    plain = ask(cli, "predict --calibration latest --first-order")["factors"]["values"]
    assert plain == {"bandwidth_efficiency": 0.6, "mfu": 0.7}


def test_a_long_prefill_takes_the_kernels_attention_mfu(cli, tmp_path):
    def predicted(kernel, flags=""):
        lengths = "--prompt-tokens 32768 --output-tokens 2 --concurrency 1"
        return ask(cli, f"predict --calibration {store(tmp_path, kernel=kernel)} {lengths} {flags}")

    kernels = replace(KERNELS, attention_mfu=Estimate(0.5, 0.45, 0.55))
    plain, slower = predicted(KERNELS), predicted(kernels)
    # 281 TFLOP of causal attention, at 0.5 of 989 TFLOP/s instead of 0.7.
    assert slower["rows"][0]["ttft_ms"] - plain["rows"][0]["ttft_ms"] == pytest.approx(162.6, rel=0.02)
    assert slower["factors"]["values"]["attention_mfu"] == 0.5
    assert "attention_mfu" not in predicted(kernels, "--mfu 0.6")["factors"]["values"]


@pytest.mark.parametrize(("share", "used"), [(0.85, 0.6), (0.65, 0.9)])
def test_a_slow_attention_kernel_is_not_taken_for_the_engines(cli, tmp_path, share, used):
    store(tmp_path, kernel=replace(KERNELS, kv_efficiency=Estimate(0.6, 0.6, 0.6), kv_share_of_ceiling=share))
    assert ask(cli, f"predict --calibration latest {ALONE}")["factors"]["values"]["kv_efficiency"] == used


def test_a_record_without_a_data_sheet_stands_on_its_own(cli, tmp_path):
    shape = replace(PRESETS["llama-3.1-8b"], name="ours")
    ran = {"model": "ours", "dtype": "bf16", "kv_dtype": "bf16", "tp": 1}
    device = DeviceReport(
        **ran
        | {"name": "A CPU", "kind": "cpu", "gpu": None, "memory_bytes": 64 * 10**9, "layers": 32, "layers_run": 2},
        peaks_basis="measured",
        peak_bytes_per_s=100e9,
        peak_flops_per_s=2e12,
    )
    told = ran | {"gpu": "cpu"} | {name: condition.value for name, condition in shape_conditions(shape).items()}
    store(tmp_path, engine=ROOFLINE, conditions=told, device=device)
    for flag in ("", "--gpu cpu"):
        assert ask(cli, f"predict --calibration latest {ALONE} {flag}")["single_stream"]["tok_s"] == stream_tok_s(
            0.7, 100
        )


def test_the_closest_series_of_a_fit_is_used_and_named(cli, tmp_path):
    def fit(series, gpu, efficiency, rows=4, tp=1):
        names = {"model": "llama-3.1-8b", "dtype": "bf16", "kv_dtype": "bf16", "tp": tp, "engine": "vllm"}
        factors = stated(replace(ROOFLINE, bandwidth_efficiency=efficiency))
        return SeriesFit(series=series, gpu=gpu, measured_rows=rows, factors=factors, **names)

    fits = [
        fit("old", "h100-sxm", 0.4),
        fit("new", "h100-sxm", 0.5, 9),
        fit("split", "h100-sxm", 0.9, 20, tp=2),
        fit("big", "h200-sxm", 0.6),
        fit("no", "b200", 1, 0),
    ]
    store(tmp_path, "fit", fits=fits)
    for flags, series, tok_s in [
        ("--gpu h100", "new", stream_tok_s(0.5)),
        ("--gpu h200", "big", stream_tok_s(0.6, 4800)),
        ("--series old", "old", stream_tok_s(0.4)),
        ("--gpu b200", "new", stream_tok_s(0.5, 7700)),  # a series without measurements is no calibration
    ]:
        answer = ask(cli, f"predict --calibration latest {ALONE} {flags}")
        assert (answer["factors"]["series"], answer["single_stream"]["tok_s"]) == (series, tok_s)
    assert "Choose with --gpu or --series" in refusal(cli, "predict --calibration latest")
    assert "Did you mean old" in refusal(cli, "predict --calibration latest --series olde")


def test_doubts_about_a_record_travel_with_its_factors(cli, tmp_path):
    probe = Probe(
        name="decode",
        kind="decode",
        batch=8,
        context=512,
        prompt_tokens=0,
        time_s=Estimate(1, 1, 1),
        samples=9,
        asked_batch=8,
    )
    server = ServerReport(peak_bytes_per_s=1, peak_flops_per_s=1, probes=[probe])
    store(
        tmp_path,
        engine=ROOFLINE,
        warnings=[Notice("client_lag", "The client lagged.", True)],
        server=server,
        simulated=True,
    )
    assert codes(ask(cli, f"predict --calibration latest {ALONE}")) == ["invalid_calibration"]
    assert "outside_measured_range" in codes(ask(cli, "predict --calibration latest --concurrency 64"))
    assert "(simulated)" in text(cli, "predict --calibration latest")


def test_a_share_above_the_peak_is_named_and_never_carried_to_another_card(cli, tmp_path):
    store(tmp_path, engine=replace(ROOFLINE, bandwidth_efficiency=1.2))
    assert codes(ask(cli, "predict --calibration latest")) == ["factor_above_peak"]
    moved = ask(cli, f"predict --calibration latest --gpu h200 {ALONE}")
    assert moved["single_stream"]["tok_s"] == stream_tok_s(1, 4800)


def test_records_that_cannot_be_used(cli, tmp_path):
    assert "no fitted factors" in refusal(cli, f"predict --calibration {store(tmp_path, 'load')}")
    absurd = store(tmp_path, engine=replace(ROOFLINE, mfu=40.0), warnings=[Notice("above_peak", "Too fast.", True)])
    assert "40 times the peak" in refusal(cli, f"predict --calibration {absurd}")
