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


CLAIM = {"tok_s": 500, "gpu": "h100", "model": "llama-3.1-8b", "prompt_tokens": 100, "output_tokens": 100}
LEADERBOARD = {"tok_s": 18000, "gpu": "h100", "tp": 8, "mlperf_benchmark": "llama2-70b", "mlperf_scenario": "offline"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            CLAIM | {"concurrency": 8, "max_batch": 4, "kv_tokens": 9000, "mfu": 0.4},
            ["There is no prediction without --dtype, and the ceiling ignores --max-batch, --kv-tokens, --mfu."],
        ),
        (
            CLAIM | {"dtype": "bf16", "engine": "sglang"},
            ["There is no prediction without --concurrency, and the ceiling ignores --engine."],
        ),
        (CLAIM | {"concurrency": 8, "dtype": "bf16", "max_batch": 4, "mfu": 0.4}, []),
        (CLAIM | {"cached_share": 0.5, "prefix_caching": False}, []),
        (LEADERBOARD | {"max_batch": 4}, ["The translation finds the best batch, and ignores --max-batch."]),
    ],
)
def test_check_names_the_flags_that_change_nothing(flags, said):
    warnings = roofcal.check(**flags).warnings
    assert [warning.message for warning in warnings if warning.code == "flag_ignored"] == said
