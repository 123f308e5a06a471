"""Choosing a device, refusing bad requests, and carrying on after failures."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from roofcal.calibration.device.plan import planned_cases
from roofcal.calibration.device.summary import summarise
from roofcal.harness import terminal
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure import device
from roofcal.harness.measure.device import measure_device, plan_device
from roofcal.harness.resolve import declared_facts
from roofcal.harness.views.device import show_device
from roofcal.kernels import device_choice
from roofcal.kernels.device_run import DeviceRun
from roofcal.kernels.nvml import LocalGpu
from roofcal.kernels.protocol import Response, Survey
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.device import SAMPLES_FILE, CaseSamples
from roofcal.results.store.archive import new_record, open_record
from tests.kernels.setups import H100, h100_samples, h100_setup, timed, true_time_s

T4 = replace(H100, name="Tesla T4", lacks=dict.fromkeys(("bf16", "fp8", "nvfp4"), "too old"))


@pytest.fixture
def machine(monkeypatch):
    """Stands in for NVML and torch. Returns the UUIDs that each survey was told to leave alone."""

    def build(*cards, busy=(), torch_sees=True):
        cards = [replace(card, index=index, uuid=f"GPU-{index}") for index, card in enumerate(cards)]
        seen = [LocalGpu(card.name, card.uuid, (77,) * (card.index in busy), 0, card.memory_bytes) for card in cards]
        untouched = []

        def survey(index, uuids):
            untouched.extend(uuids)
            return Survey(cards if torch_sees else [], "torch 2.13.0+cpu was built without CUDA")

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(device_choice.nvml, "local_gpus", lambda: seen)
        monkeypatch.setattr(device_choice.processes, "survey", survey)
        return untouched

    return build


def planned(**options):
    parsed = CalibrateOptions.parse(**options)
    return plan_device(parsed, declared_facts(parsed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "Use cpu, cuda or cuda:N"),
        ({"device": "cuda:3"}, "The last device is cuda:0"),
        ({"model": "lama-3.1-8b"}, "Did you mean llama-3.1-8b"),
        ({"gpu": "h1000"}, "unknown GPU"),
        ({"gpu": "b200"}, "the GPU here is a h100-sxm"),
        ({"gpu": "h100", "device": "cpu"}, "the device here is a CPU"),
        ({"dtype": "fp7"}, "not a supported precision"),
        ({"tp": 3}, "one of 1, 2, 4, 8, 16, 32"),
        ({"tp": 0}, "--tp"),
        ({"cards": 2}, "more than the 1 idle"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_bad_requests(machine, options, message):
    machine(H100)
    with pytest.raises(InputError, match=message):
        planned(**options)


def test_a_model_of_which_no_layer_fits_is_refused(machine):
    machine(replace(H100, memory_bytes=8 * 2**30, free_bytes=7 * 2**30))
    with pytest.raises(InputError, match="not one layer"):
        planned(model="llama-3.1-405b")


def test_a_card_that_torch_cannot_use_is_not_passed_over_in_silence(machine):
    machine(H100, torch_sees=False)
    with pytest.raises(InputError, match=r"built without CUDA.*--device cpu"):
        planned()


def test_without_a_card_the_cpu_runs_a_small_model_in_fp32(machine):
    machine()
    setup = planned().setup
    assert (setup.device.kind, setup.model.name, setup.dtype, setup.sheet) == ("cpu", "smollm2-135m", "fp32", None)


def test_a_busy_card_is_left_alone_unless_the_user_insists(machine):
    untouched = machine(H100, H100, H100, busy=[0])
    with pytest.raises(InputError, match=r"process 77.*--device cuda:1.*--allow-busy"):
        planned()
    assert untouched == ["GPU-0"]
    assert planned(allow_busy=True).setup.device.shared_with
    assert planned(device="cuda:2", cards=2).setup.cards == (2, 1)


def test_memory_in_use_shows_a_process_that_nvml_hides(machine):
    machine(replace(H100, free_bytes=10 * 2**30))
    with pytest.raises(InputError, match="holds about 75 GB"):
        planned()


def test_every_idle_card_of_the_kind_is_loaded_by_default(machine):
    machine(H100, T4, H100, H100, busy=[2])
    assert planned().setup.cards == (0, 3)
    assert planned(cards=1).setup.cards == planned(device="cuda:0").setup.cards == ()


def test_the_data_sheet_is_found_by_exact_name_or_declared(machine, tmp_path):
    machine(replace(H100, name="NVIDIA H100"))  # another board
    assert planned().setup.sheet is None
    sheet = tmp_path / "mine.json"
    sheet.write_text(json.dumps({"tflops": {"bf16": 800}, "bandwidth_gb_s": 2400, "memory_gb": 96}))
    setup = planned(gpu=str(sheet)).setup
    assert (setup.sheet.bandwidth_bytes_per_s, setup.sheet_declared) == (2.4e12, True)
    machine(replace(H100, mig=True))
    assert planned().setup.sheet is None


@pytest.mark.parametrize(
    ("card", "options", "dtypes", "notices"),
    [
        (H100, {}, ("bf16", "bf16"), []),
        (T4, {}, ("fp16", "fp16"), []),
        (T4, {"dtype": "fp8"}, ("fp8", "fp16"), []),  # its cases become recorded skips
        (T4, {"model": "llama-3.1-8b-fp8"}, ("fp16", "fp16"), ["precision_replaced"]),
        (H100, {"model": "llama-3.1-8b-fp8"}, ("fp8", "bf16"), []),
        (H100, {"dtype": "int4"}, ("bf16", "bf16"), ["precision_replaced"]),
        (H100, {"dtype": "fp8", "kv_dtype": "fp8"}, ("fp8", "fp8"), []),
        (T4, {"kv_dtype": "fp8"}, ("fp16", "fp16"), ["kv_precision_replaced"]),
    ],
)
def test_precisions(machine, card, options, dtypes, notices):
    machine(card)
    plan = planned(**options)
    assert (plan.setup.dtype, plan.setup.kv_dtype) == dtypes
    assert [notice.code for notice in plan.notices] == notices


def run_session(
    fault=lambda order: None, slowdown=lambda case: 1.0, overhead=1.2, setup=None, build_s=lambda case: 0.0
):
    """The orders, the samples and the seconds taken, on a card with known times and a clock that only it moves."""
    setup, orders, spent_s = setup or h100_setup(), [], [0.0]

    def send(order):
        orders.append(order)
        spent_s[0] += order.seconds * overhead + order.heat_s + build_s(order.case)
        if kind := fault(order):
            return Response(CaseSamples(case=order.case, skipped=kind), None if kind == "refused" else kind)
        return Response(timed(order.case, true_time_s(setup, order.case) * slowdown(order.case)))

    samples = []
    DeviceRun(setup, send, lambda: spent_s[0]).run(samples.append, terminal.silent)
    return orders, samples, spent_s[0]


def skipped(samples):
    return [sample for sample in samples if sample.skipped and sample.case.dtype != "nvfp4"]


def test_a_default_run_has_time_for_every_case_in_full_and_ends_with_the_first_again():
    orders, samples, _ = run_session()
    assert not skipped(samples)
    assert min(order.seconds for order in orders if order.case.suite != "backend") == 0.5
    assert [order.case for order in orders[-2:]] == [replace(orders[n].case, suite="drift") for n in (0, 2)]
    heated = [index for index, order in enumerate(orders) if order.heat_s]
    assert [orders[index].case.op for index in heated] == ["gemm", "prefill_pass"]
    assert all(order.case.pace != "burst" for order in orders[heated[0] : -1])


def test_a_slow_machine_shortens_the_cases_to_keep_the_budget():
    _, samples, spent_s = run_session(overhead=3)
    assert spent_s < 180
    assert sum(sample.case.suite == "pass" and bool(sample.times_s) for sample in samples) == 8


def test_calls_that_would_take_too_long_are_skipped():
    _, samples, _ = run_session(slowdown=lambda case: 40)
    assert {(sample.case.op, sample.case.context) for sample in skipped(samples)} == {("prefill_pass", 8192)}


def test_the_fastest_backend_of_each_phase_is_used_and_the_next_stands_in():
    def slowdown(case):
        return 0.5 if (case.op, case.backend) in (("decode_attention", "flash"), ("prefill_attention", "cudnn")) else 1

    def fault(order):
        return "refused" if order.case.backend == "cudnn" and order.case.context == 8192 else None

    _, samples, _ = run_session(fault, slowdown)
    passes = [(sample.case.name, sample.case.backend) for sample in samples if sample.case.suite == "pass"]
    assert passes == [("prefill", "cudnn")] * 2 + [("prefill", "flash")] + [("decode", "flash")] * 5


@pytest.mark.parametrize("fault", ["crash", "capture", "refused"])
@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "deepseek-v3"])
def test_triton_kernels_that_fail_cost_a_warning_and_not_the_run(model, fault):
    setup = h100_setup(model, dtype="fp8", tp=4)
    _, samples, _ = run_session(
        lambda order: fault if order.case.backend in ("paged", "triton") and order.case.op != "read" else None,
        setup=setup,
    )
    found = summarise(setup, samples, 0.2)
    assert "kernel_failed" in {warning.code for warning in found.warnings}
    assert not [warning for warning in found.warnings if warning.invalidates]
    assert found.factors.kv_efficiency
    assert len(found.gaps) == (8 if model == "qwen3-30b-a3b" else 0)


def test_attention_that_is_bound_by_arithmetic_at_large_batches_loses_them_to_the_paged_kernel():
    def slowdown(case):
        folded = case.op == "decode_attention" and case.backend != "paged"
        return (1.8 if case.batch >= 32 else 0.99) if folded else 1

    _, samples, _ = run_session(slowdown=slowdown)
    steps = {s.case.batch: s.case.backend for s in samples if s.case.op == "decode_pass"}
    assert steps == {1: "flash", 8: "flash", 32: "paged", 128: "paged"}
    assert summarise(h100_setup(), samples, 0.2).factors.kv_efficiency.value == pytest.approx(3 / 3.35, rel=0.02)


@pytest.mark.parametrize(
    ("model", "dtype"), [("llama-3.1-8b", "bf16"), ("qwen3-30b-a3b", "fp8"), ("deepseek-v3", "fp8")]
)
def test_a_run_keeps_within_three_minutes_when_every_case_and_trial_takes_time_to_build(model, dtype):
    """0.1 s for each, and 0.4 s more for cuDNN to plan or Triton to compile."""

    def build_s(case):
        return 0.1 + 0.4 * (case.suite == "backend" and case.backend in ("cudnn", "cudnn_gqa", "paged", "triton"))

    _, samples, spent_s = run_session(setup=h100_setup(model, dtype=dtype, tp=4), build_s=build_s)
    assert not [sample for sample in skipped(samples) if "latent attention" not in sample.skipped]
    assert spent_s < 165


def test_a_failed_capture_is_repeated_eagerly_and_costs_few_restarts():
    orders, samples, _ = run_session(lambda order: "capture" if order.graph else None)
    assert not skipped(samples)
    assert sum(order.graph for order in orders) == 2


def test_a_crash_in_the_fused_operations_falls_back_to_plain_ones():
    orders, samples, _ = run_session(lambda order: "crash" if order.fused and order.case.op == "layer_ops" else None)
    assert not skipped(samples)
    assert not any(order.fused for order in orders if order.case.suite == "pass")


def test_one_crash_loses_one_case_and_endless_crashes_end_the_run():
    victim = planned_cases(h100_setup())[30]
    _, samples, _ = run_session(lambda order: "crash" if order.case == victim else None)
    assert [sample.case for sample in skipped(samples)] == [victim]
    assert len(run_session(lambda order: "crash")[0]) == 4


def calibrated(tmp_path, monkeypatch, samples, then=None):
    def run_cases(setup, keep, progress):
        for sample in samples:
            keep(sample)
        if then:
            raise then

    monkeypatch.setattr(device, "run_cases", run_cases)
    monkeypatch.setattr("roofcal.results.report.pages.record_report", lambda record: "")
    with new_record(tmp_path, "calibrate") as writer:
        measure_device(planned(), writer, terminal.silent)
    return writer.record


def test_the_record_and_the_screen(machine, tmp_path, monkeypatch, capsys):
    machine(H100)
    samples = h100_samples(h100_setup(), lambda case: 1.5 if case.op == "prefill_pass" else 1)
    record = calibrated(tmp_path, monkeypatch, samples)
    assert (record.conditions["gpu"].value, record.conditions["gpu"].source) == ("h100-sxm", "detected")
    show_device(record)
    screen = capsys.readouterr().out
    for words in ("3,350 GB/s", "989 TFLOP/s", "Health: healthy", "3 of 8 gaps above 20%", "significant", "at batch 1"):
        assert words in screen
    assert len(screen.splitlines()) < 35
    assert max(map(len, screen.splitlines())) <= 130


def test_the_screen_shows_experts_an_fp8_cache_and_fp8_scales(capsys):
    setup = h100_setup("qwen3-30b-a3b", dtype="fp8")
    found = summarise(setup, h100_samples(setup, lambda case: 1.25 if case.op == "block_gemm" else 1), 0.2)
    show_device(
        SimpleNamespace(
            device=found.report, factors=SimpleNamespace(kernel=found.factors), conditions={}, warnings=[], gaps=[]
        )
    )
    screen = capsys.readouterr().out
    assert "by tokens: 1.00x at 1, 1.00x at 32, 1.00x at 512, 1.00x at 8,192." in screen
    assert "Block fp8 GEMM time relative to per-tensor fp8, by tokens: 1.25x at 1," in screen
    for start in ("Grouped GEMMs for experts: ", "Decode attention over an fp8 KV cache: "):
        assert float(screen.split(start)[1].split()[0].replace(",", "")) == pytest.approx(3000, rel=0.03)


def test_ctrl_c_keeps_what_was_measured(machine, tmp_path, monkeypatch):
    machine(H100)
    with pytest.raises(KeyboardInterrupt):
        calibrated(tmp_path, monkeypatch, h100_samples(h100_setup())[:40], then=KeyboardInterrupt)
    stored = open_record("latest", tmp_path)
    assert stored.record.status == "interrupted"
    assert stored.record.device.read_bytes_per_s.value == pytest.approx(3e12, rel=0.01)
    assert len((stored.folder / SAMPLES_FILE).read_text().splitlines()) == 40


def test_a_run_in_which_nothing_ran_fails(machine, tmp_path, monkeypatch):
    machine(H100)
    with pytest.raises(RoofcalError, match=r"no case ran.*no driver"):
        calibrated(tmp_path, monkeypatch, [CaseSamples(case=planned_cases(h100_setup())[0], skipped="no driver")])


@pytest.mark.slow
def test_a_real_quick_calibration_of_the_cpu(roofcal):
    done = roofcal("calibrate", "--device", "cpu", "--quick", "--json")
    output = json.loads(done.stdout)
    assert output["factors"]["kernel"]["mfu"]["value"] > 0
    assert {gap["metric"] for gap in output["gaps"]} == {"step_ms", "prefill_ms"}
    assert "wrong_values" not in {warning["code"] for warning in output["warnings"]}
    assert roofcal("results", "verify", output["record"]).returncode == 0
