"""What a server's count of KV tokens is taken to mean."""

import pytest

from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.server_subject import identify, read_declared
from roofcal.loadgen.endpoint import Dialect
from roofcal.loadgen.server.info import ServerInfo


def subject(model, dtype, **told):
    given = read_declared(CalibrateOptions.parse(gpu="h100", model=model, dtype=dtype))
    return identify(given, ServerInfo(dialect=Dialect(model="default"), **told), {}, ())


@pytest.mark.parametrize(
    ("told", "tokens"),
    [
        ({"kv_tokens_at_context": True}, 56_299),  # half the layers hold 131,072 tokens, and half 128 + 2 x 8,192
        ({}, 50_000),  # a block is of half the layers
        ({"simulated": True}, 100_000),
    ],
)
def test_the_saving_of_sliding_windows_counts_once(told, tokens):
    found = subject("gpt-oss-20b", "mxfp4", engine="vllm", kv_tokens=100_000, context_tokens=131_072, **told)
    assert found.facts["kv_tokens"] == found.conditions["server.kv_tokens"].value == tokens


@pytest.mark.parametrize(
    ("told", "kv_dtype", "source"),
    [  # 76 GB are free of weights: 583,000 tokens in 16 bits
        ({"kv_tokens": 500_000}, "bf16", "unknown"),
        ({"kv_tokens": 1_000_000}, "fp8", "detected"),
        ({"kv_tokens": 500_000, "kv_dtype": "fp8"}, "fp8", "detected"),
    ],
)
def test_fp8_weights_do_not_make_a_servers_cache_fp8(told, kv_dtype, source):
    found = subject("llama-3.1-8b", "fp8", engine="trtllm", **told)
    assert (found.facts["kv_dtype"], found.conditions["kv_dtype"].source) == (kv_dtype, source)
