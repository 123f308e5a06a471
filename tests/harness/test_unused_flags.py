"""A flag that a command inherits either counts, or is refused, or is named as unused."""

import pytest

import roofcal

MOE = {"gpu": "h100", "model": "qwen3-30b-a3b", "tp": 2, "concurrency": 4}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            {"first_order": True, "ep": 2, "max_step_tokens": 512},
            ["The first-order model ignores --ep, --max-step-tokens."],
        ),
        ({"kv_tokens": 50_000, "gpu_memory_utilization": 0.6}, ["--kv-tokens overrides --gpu-memory-utilization."]),
        ({"first_order": True, "max_batch": 8}, []),
        ({"ep": 2, "gpu_memory_utilization": 0.6}, []),
    ],
)
def test_predict_names_the_flags_that_change_nothing(flags, said):
    warnings = roofcal.predict(**MOE | flags).warnings
    assert [warning.message for warning in warnings if warning.code == "flag_ignored"] == said
