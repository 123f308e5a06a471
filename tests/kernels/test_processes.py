"""Real worker processes, and real ranks over gloo. Values are asserted, never times."""

from contextlib import closing

import psutil
import pytest

from roofcal.calibration.device.cases import Matrix, all_reduce_case, gemm_case
from roofcal.calibration.device.summary import summarise
from roofcal.kernels.processes import DeviceProcess, run_ranks
from roofcal.kernels.protocol import Order
from tests.kernels.setups import tiny_setup

GEMM = Order(gemm_case("cards", Matrix("square", 64, 64), 64, "fp32"), 0.01)


def workers():
    return [child for child in psutil.Process().children() if "roofcal.kernels.worker" in child.cmdline()]


@pytest.mark.slow
def test_a_killed_worker_costs_one_case_and_is_replaced():
    with closing(DeviceProcess(tiny_setup())) as worker:
        assert worker.run(GEMM).samples.values_ok
        (process,) = workers()
        process.kill()
        reply = worker.run(GEMM)
        assert (reply.fault, reply.samples.skipped) == ("crash", "its process was ended by SIGKILL")
        assert worker.run(GEMM).samples.values_ok
    assert not workers()


def test_a_worker_that_does_not_answer_is_ended():
    reply = DeviceProcess(tiny_setup(), timeout_s=0).run(GEMM)
    assert (reply.fault, reply.samples.skipped) == ("crash", "no answer in 0 s")
    assert not workers()


def test_a_broken_torch_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert "ImportError: libcudart.so is missing" in DeviceProcess(tiny_setup()).run(GEMM).samples.skipped


@pytest.mark.slow
def test_two_gloo_ranks_are_measured_at_once_and_sum_correctly():
    setup, samples = tiny_setup(cards=(0, 1)), []
    reductions = [Order(all_reduce_case(2, elements, "fp32"), 0) for elements in (2**11, 2**15)]
    assert run_ranks(setup, [GEMM, *reductions], samples.append) is None
    assert [sample.value_error for sample in samples if sample.case.op == "all_reduce"] == [0, 0]
    report = summarise(setup, samples, 0.2).report
    assert [card.card for card in report.cards] == [0, 1]
    assert report.all_reduce.bus_bytes_per_s == pytest.approx(report.all_reduce.bytes_per_s.value)  # 2 (n - 1) / n = 1
