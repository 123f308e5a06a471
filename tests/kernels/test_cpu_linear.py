"""The CPU's tuned GEMM kernels, alone and in a whole pass."""

import pytest
import torch
from msgspec.structs import replace

from roofcal.calibration.device.cases import Matrix, gemm_case, pass_case
from roofcal.calibration.device.trials import candidates
from roofcal.calibration.specs.models import PRESETS
from roofcal.kernels.cpu_linear import CPU_KERNELS
from roofcal.kernels.workspace import Workspace
from tests.kernels.setups import CPU, TINY, tiny_setup

GEMM = gemm_case("decode_gemm", Matrix("qkv", 192, 128), 4, "fp32")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kernel", CPU_KERNELS)
@pytest.mark.parametrize(("rows", "n", "k"), [(1, 192, 128), (3, 70, 33), (130, 64, 320)])
def test_each_kernel_matches_numpy_in_float64(kernel, rows, n, k):
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    x, weight = torch.randn(rows + n, k, generator=torch.Generator().manual_seed(0)).split([rows, n])
    result = CPU_KERNELS[kernel](weight)(x)
    assert result.is_contiguous()
    assert result.numpy() == pytest.approx(x.double().numpy() @ weight.double().numpy().T, abs=1e-3)


def test_every_kernel_is_a_candidate_after_plain_torch():
    assert candidates(tiny_setup(), GEMM) == ("torch", *CPU_KERNELS)


def test_kernels_that_copy_the_weights_are_left_out_where_the_copies_do_not_fit():
    # The head takes 2.1 GB and a layer 0.9 GB, so three layouts of two layers take 11.5 GB.
    setup = tiny_setup(model=PRESETS["llama-3.1-8b"], layers_run=2, device=replace(CPU, free_bytes=8 * 10**9))
    assert candidates(setup, GEMM) == ("torch", "weight_first")
    assert "onednn" in candidates(replace(setup, device=replace(CPU, free_bytes=16 * 10**9)), GEMM)


def test_a_pass_runs_each_matrix_on_its_own_kernel_and_lays_it_out_once(monkeypatch):
    laid_out, multiplied = [], []

    def spy(weight):
        laid_out.append(tuple(weight.shape))
        return lambda x: multiplied.append(tuple(weight.shape)) or x @ weight.T

    monkeypatch.setitem(CPU_KERNELS, "transposed", spy)
    kernels = ("qkv", "weight_first"), ("down", "transposed"), ("head", "transposed"), ("attention", "flash")
    case = replace(pass_case("decode", TINY, 2, 16, "fp32", "fp32"), backend="flash", kernels=kernels)
    (call,) = Workspace(tiny_setup(), torch.device("cpu")).build(case).calls
    call()
    multiplied.clear()
    call()
    assert multiplied == laid_out == [(192, 320)] * 3 + [(256, 192)]
