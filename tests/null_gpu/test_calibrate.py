"""The complete default `roofcal calibrate` over the stand-in driver. No figure here is a measurement."""

import json
import shutil

import pytest

from roofcal.results.store.archive import open_record

pytestmark = pytest.mark.null_gpu

SHEETS = {"h100": "h100-sxm", "h200": "h200-sxm", "b200": "b200", "t4": "t4"}
LACKS = {"h100": {"nvfp4"}, "h200": {"nvfp4"}, "b200": set(), "t4": {"bf16", "fp8", "nvfp4"}}


@pytest.fixture
def calibrate(null_gpu, tmp_path):
    def run(*args, **env):
        done = null_gpu("-m", "roofcal.harness", "calibrate", "--json", *args, **env)
        assert done.returncode == 0, done.stderr
        return open_record(tmp_path / json.loads(done.stdout)["record"], tmp_path / "records").record

    return run


def codes(record):
    return {warning.code for warning in record.warnings}


def reasons(record):
    """Of the skips that the stand-in does not explain: it has no cuDNN, and a T4 no flash attention."""
    return {
        skip.reason
        for skip in record.device.skips
        if not skip.case.endswith(("cudnn", "cudnn_gqa", "flash"))
        and "it ran at" not in skip.reason  # the stand-in's timer beats physics
        and "needs compute capability" not in skip.reason
    } - {"the run was out of time"}  # on a slow host


def both_phases_ran(record):
    return {gap.metric for gap in record.gaps} == {"step_ms", "prefill_ms"}


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8", "nvfp4"])
@pytest.mark.parametrize("card", SHEETS)
def test_each_card_in_each_precision(calibrate, card, dtype):
    record = calibrate("--dtype", dtype, card=card)
    report = record.device
    assert (record.status, record.simulated, record.valid, report.gpu) == ("complete", True, False, SHEETS[card])
    assert "above_physical_limit" in codes(record)
    assert not codes(record) & {"fallback", "kernel_failed", "eager_timing", "pin_rate_mismatch", "no_report"}
    impossible = {
        skip.case.split()[3].rstrip(",")
        for skip in report.skips
        if skip.case.startswith("square") and "it ran at" in skip.reason
    }
    assert set(report.burst_flops_per_s) | impossible == {"bf16", "fp16", "fp8", "nvfp4"} - LACKS[card]
    assert set(report.attention_backends.values()) == {"efficient" if card == "t4" else "flash"}
    assert report.cases[0].case.backend == "triton"
    assert report.cases[0].telemetry.throttle == {"power_cap": 1.0}
    assert all(card == "t4" and "GB of memory" in reason for reason in reasons(record)), reasons(record)
    if dtype in LACKS[card]:
        assert "precision_skipped" in codes(record)
        assert record.factors.kernel is None
    else:
        assert record.factors.kernel is not None
        assert len(record.gaps) == len(report.passes) >= (6 if card == "t4" else 8)
        assert (report.layers_run < 32) == ("partial_model" in codes(record)) == (card == "t4")
        assert report.passes[0].joules_per_token > 0


def test_the_screen_says_simulated_and_the_record_verifies(null_gpu):
    done = null_gpu("-m", "roofcal.harness", "calibrate", "--quick", "--strict", card="t4")
    assert done.returncode == 3
    assert "SIMULATED: Tesla T4" in done.stdout
    assert "llama-3.1-8b in fp16" in done.stdout
    assert null_gpu("-m", "roofcal.harness", "results", "verify", "latest").returncode == 0


@pytest.mark.parametrize(
    ("args", "passes"),
    [
        (["--model", "llama-3.1-70b", "--dtype", "fp8", "--tp", "2"], True),
        (["--model", "gemma-2-9b"], True),
        (["--model", "qwen3-30b-a3b", "--dtype", "fp8", "--kv-dtype", "fp8"], True),
        (["--model", "deepseek-v3", "--tp", "8"], False),
        (["--model", "smollm2-135m", "--dtype", "fp32"], True),
    ],
)
def test_other_models(calibrate, args, passes):
    record = calibrate("--quick", *args)
    assert record.factors.kernel is not None
    assert both_phases_ran(record) == passes
    assert ("no_whole_pass" in codes(record)) == (not passes)
    assert not codes(record) & {"fallback", "kernel_failed"}


def test_running_out_of_memory_loses_only_the_cases_that_do(calibrate):
    record = calibrate(NULL_GPU_FAULT="memory")
    assert reasons(record) == {"out of memory"}
    assert [(summary.batch, summary.context) for summary in record.device.passes][:2] == [(1, 1024), (1, 16384)]
    assert record.device.drift is not None  # the run went on to its end


def test_a_failed_capture_falls_back_to_eager_launches(calibrate, tmp_path):
    # One layer: the stand-in's timer asks for hundreds of passes, and without a graph Python launches each kernel.
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 14336, "vocab_size": 32000}
    (tmp_path / "one.json").write_text(json.dumps(sizes | {"model_type": "llama", "num_hidden_layers": 1}))
    record = calibrate("--quick", "--model", "one.json", NULL_GPU_FAULT="capture")
    assert "eager_timing" in codes(record)
    assert (reasons(record), both_phases_ran(record)) == (set(), True)


def test_a_crash_in_triton_leaves_the_copy_and_the_plain_operations(calibrate):
    record = calibrate("--quick", NULL_GPU_FAULT="crash")
    assert all("its process was ended by SIGABRT" in reason for reason in reasons(record))
    assert (record.device.cases[0].case.op, both_phases_ran(record)) == ("copy", True)
    assert {"fallback", "kernel_failed"} <= codes(record)


@pytest.mark.parametrize(("card", "dtype"), [("h100", "fp8"), ("b200", "nvfp4")])
def test_without_a_c_compiler_triton_is_left_out(calibrate, tmp_path, card, dtype):
    record = calibrate("--quick", "--dtype", dtype, card=card, CC=shutil.which("false"), TRITON_CACHE_DIR=str(tmp_path))
    assert {"fallback", "kernel_failed"} <= codes(record)
    assert (record.device.cases[0].case.op, both_phases_ran(record)) == ("copy", True)


def test_what_nvml_refuses_is_unknown_with_the_reason(calibrate):
    record = calibrate("--quick", NULL_GPU_RESTRICTED="1")
    telemetry = record.device.cases[0].telemetry
    assert (telemetry.power_w, telemetry.temperature_c) == (None, 61)
    assert telemetry.unknown == {"power_w": "NVML: Not Supported", "other_processes": "NVML: Insufficient Permissions"}
    assert record.device.passes[0].joules_per_token is None
    assert record.conditions["device.nvlink"].note == "NVML: Function Not Found"
    assert record.conditions["device.power_limit_w"].value == 700


def test_a_shared_card_is_refused_unless_the_user_insists(null_gpu, calibrate, tmp_path):
    done = null_gpu("-m", "roofcal.harness", "calibrate", NULL_GPU_FAULT="shared")
    assert (done.returncode, "process 4242" in done.stderr, (tmp_path / "records").exists()) == (2, True, False)
    record = calibrate("--quick", "--allow-busy", NULL_GPU_FAULT="shared")
    assert (record.device.health.verdict, record.device.cases[0].telemetry.other_processes) == ("shared", 1)


def test_a_hot_gpu_is_called_throttled(calibrate):
    assert calibrate("--quick", NULL_GPU_FAULT="thermal").device.health.verdict == "throttled"


def test_a_worn_gpu_is_called_degraded(calibrate):
    health = calibrate("--quick", NULL_GPU_FAULT="worn").device.health
    passed = {check.name: check.passed for check in health.checks}
    assert [passed[name] for name in ("remapped_rows", "pcie", "nvlink", "memory_temperature")] == [False] * 3 + [True]
    assert health.verdict == "degraded"
