"""Routing, grouped GEMMs, scaled fp8 and the mixture's whole pass, on torch's own kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.calibration.device import cases
from roofcal.kernels import experts
from roofcal.kernels.decoder import Decoder, Pass
from roofcal.kernels.linear import relative_error
from roofcal.kernels.small_ops import PlainOps
from roofcal.kernels.workspace import Workspace
from tests.kernels.references import naive_logits
from tests.kernels.setups import TINY_MOE, tiny_setup

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 8), st.integers(8, 64))
def test_routing_reaches_the_planned_experts_and_tiles_every_row_once(tokens, active, count):
    shape = replace(TINY_MOE, experts=count, active_experts=active)
    routing = experts.routing_of(shape, tokens, CPU)
    assert len(routing.experts.unique()) == len(routing.groups.spans) == cases.experts_reached(shape, tokens)
    assert all(len(set(chosen)) == active for chosen in routing.experts.tolist())
    expert_of_row = torch.tensor([e for e, first, end in routing.groups.tiles.tolist() for _ in range(first, end)])
    assert len(expert_of_row) == tokens * active
    assert torch.equal(expert_of_row[routing.rows], routing.experts)
    assert torch.equal(routing.tokens[routing.rows], torch.arange(tokens)[:, None].expand(-1, active))


@pytest.mark.parametrize(
    ("dtype", "kernel", "tolerance"), [("fp32", "loop", 1e-4), ("bf16", "torch", 0.04), ("fp8", "loop", 0.2)]
)
def test_a_mixtures_prefill_matches_the_reference(dtype, kernel, tolerance):
    decoder, tokens = Decoder(TINY_MOE, dtype, tiny_setup(dtype).kv_dtype, CPU), torch.randint(256, (1, 9))
    assert [layer.router is None for layer in decoder.layers] == [True, False, False]
    kernels = {"attention": "flash", "expert_gate_up": kernel, "expert_down": kernel}
    forward = Pass(
        decoder, PlainOps(CPU), kernels, tokens, decoder.new_caches(1, 9, decoder.activation_dtype, paged=False), 0
    )
    wanted = naive_logits(decoder, tokens[0], forward.routing.experts.tolist())
    assert relative_error(forward.logits()[0], wanted) < tolerance


def test_a_grouped_gemm_rotates_through_distinct_experts(monkeypatch):
    case, read = cases.matrix_case("decode", TINY_MOE, cases.layer_matrices(TINY_MOE)[-1], 2, "fp32"), []

    def note(x, weights, groups, kernel):
        assert len(weights.data) == TINY_MOE.experts
        read.extend(weights.data[expert] for expert, _, _ in groups.spans)

    monkeypatch.setattr(experts, "grouped_linear", note)
    calls = Workspace(tiny_setup(model=TINY_MOE), CPU).build(case).calls
    for call in calls:
        call()
    assert len({weight.data_ptr() for weight in read}) == len(read)
    assert sum(weight.nbytes for weight in read) == len(calls) * cases.cold_bytes(case) >= 2**20


def test_row_wise_fp8_passes_its_check_on_torch():
    case = replace(cases.gemm_case("scaled_gemm", cases.Matrix("up", 512, 1024), 5, "fp8"), op="rowwise_gemm")
    assert Workspace(tiny_setup("fp8"), CPU).build(case).error() < 0.005
