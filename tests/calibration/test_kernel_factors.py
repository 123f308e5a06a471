"""How kernel factors reach a prediction and a server's fit."""

import pytest
from msgspec.structs import replace

from roofcal.calibration.model.step import Factors, step_timer
from roofcal.calibration.server.fit import fit_probes, probe_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.schema.device import KernelFactors
from roofcal.results.schema.findings import Estimate, exact
from roofcal.results.schema.server import Probe

H100_8B = Deployment(model=PRESETS["llama-3.1-8b"], gpu=GPUS["h100-sxm"], dtype="bf16", kv_dtype="bf16")
TRUTH = Factors(bandwidth_efficiency=0.85, kv_efficiency=0.85, mfu=0.7, layer_overhead_s=60e-6)


def test_attention_mfu_prices_a_prefills_attention_and_nothing_else():
    plain, slower = (step_timer(H100_8B, factors) for factors in (TRUTH, replace(TRUTH, attention_mfu=0.5)))
    prompt = [(0, 32768, True)]
    flops = 32 * 4 * 32 * 128 * 32768**2 / 2  # layers x 4 x heads x head size x causal pairs
    added_s = flops / 989.4e12 * (1 / 0.5 - 1 / 0.7)
    assert slower(0, 0, prompt) - plain(0, 0, prompt) == pytest.approx(added_s, rel=0.002)
    assert slower(512, 512 * 100, []) == plain(512, 512 * 100, [])


def test_a_slow_attention_kernel_does_not_inflate_a_servers_weight_efficiency(monkeypatch):
    monkeypatch.setattr("roofcal.calibration.server.fit.DRAWS", 2)
    sizes = [("decode", batch, context, 0) for batch in (1, 8, 32) for context in (256, 4096)]
    sizes += [("prefill", 0, 0, tokens) for tokens in (64, 1024, 4096)]
    probes = [
        Probe(name="", kind=kind, batch=b, asked_batch=b, context=c, prompt_tokens=p, time_s=exact(1), samples=9)
        for kind, b, c, p in sizes
    ]
    times_s = probe_timer(H100_8B, probes)(TRUTH).tolist()
    probes = [replace(p, time_s=Estimate(s, 0.99 * s, 1.01 * s)) for p, s in zip(probes, times_s, strict=True)]
    kernels = KernelFactors(bandwidth_efficiency=exact(0.87), mfu=exact(0.7), kv_efficiency=exact(0.6))

    def weights(share):
        known = replace(kernels, kv_share_of_ceiling=share)
        return fit_probes(H100_8B, probes, TRUTH, known).bandwidth_efficiency.value

    assert weights(0.65) == pytest.approx(0.85, rel=0.03)
    assert weights(0.85) > 1.1  # tied to the kernels' ratio
