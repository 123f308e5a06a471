"""Devices and models for tests, and a card whose kernels take exactly known times."""

import pytest
from msgspec.structs import replace

from roofcal.calibration.device.cases import pass_parts, why_no_pass
from roofcal.calibration.device.plan import layers_that_fit, planned_cases, rank_cases, why_skip
from roofcal.calibration.device.setup import DeviceInfo, DeviceSetup
from roofcal.calibration.specs.deployment import ModelShape
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.schema.conditions import detected
from roofcal.results.schema.device import CaseSamples, Telemetry

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY = ModelShape(name="tiny", layers=3, hidden=192, heads=6, kv_heads=2, head_dim=32, intermediate=320, vocab=256)
TINY_MOE = replace(TINY, experts=8, active_experts=2, shared_experts=1, moe_intermediate=64, dense_layers=1)
TINY_LATENT = replace(TINY, head_dim=48, kv_lora_rank=64, qk_rope_head_dim=16)

CPU = DeviceInfo(kind="cpu", name="a CPU", memory_bytes=2**34, free_bytes=2**33, cache_bytes=2**20)
H100 = DeviceInfo(
    kind="cuda",
    name="NVIDIA H100 80GB HBM3",
    uuid="GPU-0",
    capability=(9, 0),
    memory_bytes=81559 << 20,
    free_bytes=80500 << 20,
    cache_bytes=50 << 20,
    pin_rate_bytes_per_s=3352e9,
    lacks={"nvfp4": "no nvfp4 here"},
    conditions={
        "device.power_limit_w": detected(700.0),
        "device.default_power_limit_w": detected(700.0),
        "device.max_sm_clock_hz": detected(1980e6),
        "device.max_memory_clock_hz": detected(2619e6),
        "device.uncorrected_ecc_errors": detected(0),
    },
)
CALM = Telemetry(
    polls=20, sm_clock_hz=1980e6, memory_clock_hz=2619e6, power_w=500.0, temperature_c=60.0, other_processes=0
)


def tiny_setup(dtype="fp32", **changes):
    kv_dtype = dtype if dtype in ("fp32", "fp16") else "bf16"
    setup = DeviceSetup(device=CPU, model=TINY, dtype=dtype, kv_dtype=kv_dtype, layers_run=3, rotation_bytes=2**20)
    return replace(setup, **changes)


def h100_setup(model="llama-3.1-8b", **changes):
    setup = DeviceSetup(
        device=H100, sheet=GPUS["h100-sxm"], model=PRESETS[model], dtype="bf16", kv_dtype="bf16", rotation_bytes=2**30
    )
    setup = replace(setup, **changes)
    return replace(setup, layers_run=0 if why_no_pass(setup) else layers_that_fit(setup))


def true_time_s(setup, case):
    """4 µs a kernel, 3 TB/s, and 800 TFLOP/s in bursts or 680 sustained. A pass is the sum of its kernels."""
    if case.suite == "pass":
        parts = pass_parts(case.name, setup.shard, case.batch, case.context, setup.dtype, setup.kv_dtype)
        return sum(calls * true_time_s(setup, replace(kernel, pace=case.pace)) for kernel, calls in parts)
    rate = (680e12 if case.pace == "sustained" else 800e12) * (2 if case.dtype == "fp8" else 1)
    return 4e-6 + ((case.traffic_bytes / 3e12) ** 4 + (case.flops / rate) ** 4) ** 0.25


def timed(case, time_s, **fields):
    fields = {"timing": "graph", "telemetry": CALM} | fields
    return CaseSamples(case=case, times_s=[time_s * (1 + step / 1000) for step in range(-5, 6)], **fields)


def h100_samples(setup, slowdown=lambda case: 1.0, **fields):
    return [
        CaseSamples(case=case, skipped=reason)
        if (reason := why_skip(setup, case))
        else timed(case, true_time_s(setup, case) * slowdown(case), **fields)
        for case in planned_cases(setup)
    ]


def rank_samples(setup, slow_card=None):
    """Several GPUs at once, and an all-reduce of 20 µs and 250 GB/s."""
    cases = rank_cases(setup)
    cards = [
        timed(case, true_time_s(setup, case) * (1.2 if card == slow_card else 1), card=card)
        for case in cases[:2]
        for card in setup.cards
    ]
    return cards + [timed(case, 20e-6 + case.traffic_bytes / 250e9) for case in cases[2:]]
