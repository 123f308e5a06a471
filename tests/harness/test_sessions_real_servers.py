"""Sessions against real vLLM's prefix cache. Expected hits are worked out from the lengths alone."""

import pytest

from roofcal.harness import api
from tests.harness.test_calibrate_real_servers import paced_vllm

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1500)]

SESSIONS = {"turns": 4, "prompt_tokens": 1000, "turn_tokens": 200, "output_tokens": 50, "think_time": "500ms"}
# The prompts are 1,000, 1,250, 1,500 and 1,750 tokens, and each later one has all but its last 200 cached.
PROMPT_TOKENS, HISTORY_TOKENS = 5500, 1050 + 1300 + 1550


@pytest.mark.parametrize("flags", ["", "--no-enable-prompt-tokens-details"], ids=["usage", "metrics"])
def test_cache_hits_come_within_3_points_of_what_the_lengths_give(shared, tmp_path, flags):
    cases = [
        (SESSIONS, HISTORY_TOKENS / PROMPT_TOKENS),
        (SESSIONS | {"api": "completions"}, HISTORY_TOKENS / PROMPT_TOKENS),
        (SESSIONS | {"prefix_tokens": 600}, (HISTORY_TOKENS + 600) / PROMPT_TOKENS),
        ({"prefix_tokens": 700, "prompt_tokens": 1000, "output_tokens": 50}, 0.7),
    ]
    with paced_vllm(shared, flags=flags) as port:
        for workload, expected in cases:
            (run,) = api.load(f"127.0.0.1:{port}", **workload, rate=2, requests=10, archive=tmp_path).runs
            assert (run.requests.failed, run.cached_tokens is not None) == (0, not flags)
            assert run.cached_share == pytest.approx(expected, abs=0.03), workload
