"""The table of operations, and the choice of a kernel by trial."""

import pkgutil
from typing import get_args

import pytest
import torch
from msgspec.structs import replace

from roofcal.calibration.device import trials
from roofcal.calibration.device.cases import attention_case, label, pass_case
from roofcal.calibration.device.fit import fit_roofline
from roofcal.calibration.device.operations import OPERATIONS
from roofcal.kernels.workspace import Workspace
from roofcal.results.schema.device import CaseSamples, Op
from tests.kernels.setups import h100_setup, timed, tiny_setup

SETUP = h100_setup()


def attention(batch, context=1024):
    return attention_case("decode", SETUP.shard, batch, context, "bf16")


def tried(samples, case, **outcomes):
    """Adds the trials that are due. An outcome is a time or the reason for a skip, and 1 s by default."""
    for trial in trials.trials_due(SETUP, samples, case):
        outcome = outcomes.get(trial.backend, 1.0)
        samples.append(CaseSamples(case=trial, skipped=outcome) if isinstance(outcome, str) else timed(trial, outcome))
    return samples


def test_every_operation_of_the_record_format_is_declared_with_a_builder_that_exists():
    assert set(OPERATIONS) == set(get_args(Op))
    for name in filter(None, (operation.builder for operation in OPERATIONS.values())):
        assert callable(pkgutil.resolve_name(f"roofcal.kernels.{name}"))


@pytest.mark.parametrize(
    "use", [label, Workspace(tiny_setup(), torch.device("cpu")).build, lambda case: fit_roofline([case], [1.0])]
)
def test_an_unknown_operation_is_an_error(use):
    with pytest.raises(ValueError, match="unknown kernel operation 'convolution'"):
        use(replace(attention(1), op="convolution"))


def test_each_size_has_its_own_winner_and_a_pass_uses_that_of_its_size():
    samples = tried(tried([], attention(1), cudnn=0.5, flash=0.7), attention(128), flash=0.5)
    assert [case.backend for case in trials.contenders(SETUP, samples, attention(1))] == ["cudnn", "flash"]
    assert trials.trials_due(SETUP, samples, attention(1)) == []
    for batch, winner in ((1, "cudnn"), (2, "cudnn"), (128, "flash")):
        step = trials.contenders(SETUP, samples, pass_case("decode", SETUP.shard, batch, 1024, "bf16", "bf16"))[0]
        assert (step.backend, dict(step.kernels)["attention"]) == (winner, winner)


def test_wrong_values_bar_a_kernel_from_the_sizes_that_it_won():
    samples = tried(tried([], attention(1), cudnn=0.5), attention(8), cudnn=trials.WRONG_VALUES)
    assert "cudnn" not in trials.ranked(SETUP, samples, attention(1))
    assert "cudnn" not in {trial.backend for trial in trials.trials_due(SETUP, samples, attention(32))}


def test_a_kernel_that_only_fails_is_tried_twice():
    samples = []
    for batch in (1, 8, 32, 128):
        tried(samples, attention(batch), cudnn="refused")
    assert sum(sample.case.backend == "cudnn" for sample in samples) == 2


def test_a_case_that_no_kernel_can_run_says_why():
    samples = tried([], attention(1), **dict.fromkeys(trials.candidates(SETUP, attention(1)), "refused"))
    assert trials.contenders(SETUP, samples, attention(1)) == []
    assert "refused" in trials.why_no_kernel(SETUP, samples, attention(1))
