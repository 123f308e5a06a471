"""Replay NVIDIA's published kernel times through the real plan, fit and report, as if a healthy GPU had run them.

Each planned case takes its time from the nearest published shapes, so the figures are interpolated, not measured.
No factor may exceed the physical limit, and every GPU must be called healthy.
usage: python -m benchmarks.replay [FOLDER with gemm.csv, attention.csv and allreduce.csv]
"""

import math
import statistics
import sys
from collections import Counter, defaultdict
from functools import cache
from itertools import product

import numpy as np
from msgspec.structs import replace

from benchmarks.kernel_fits import data_folder, rows
from roofcal.calibration.device.cases import pass_parts, why_no_pass
from roofcal.calibration.device.plan import layers_that_fit, planned_cases, rank_cases, rotation_bytes, why_skip
from roofcal.calibration.device.setup import DeviceInfo, DeviceSetup
from roofcal.calibration.device.summary import summarise
from roofcal.calibration.model.memory import splits
from roofcal.calibration.specs.gpus import GPUS
from roofcal.calibration.specs.models import PRESETS
from roofcal.results.schema.device import CaseSamples
from roofcal.results.schema.findings import DEFAULT_THRESHOLD

GPU_IDS, DTYPES, TP_SIZES = ("h100-sxm", "h200-sxm", "b200"), ("bf16", "fp8"), (1, 2, 4, 8)
FACTORS = ("bandwidth_efficiency", "mfu", "kv_efficiency", "attention_mfu")
LAUNCH_S = 3.5e-6  # about where the published GEMM times meet zero bytes
UNPUBLISHED = "no published times"


def interpolate(points, x):
    """Interpolate (x, seconds) points on log scales. Past the last, time grows in proportion to x."""
    xs, times_s = np.log(sorted(points)).T
    return math.exp(np.interp(math.log(x), xs, times_s) + max(0, math.log(x) - xs[-1]))


def rescale(time_s, work_ratio, floor_s):
    """Scale the part of a time that is above a fixed cost."""
    floor_s = min(floor_s, time_s)
    return floor_s + (time_s - floor_s) * work_ratio


class PublishedGpu:
    """One GPU's published times, interpolated to any case."""

    def __init__(self, folder, gpu):
        def table(name, key, x):
            curves = defaultdict(lambda: defaultdict(list))
            for row in rows(folder / f"{name}.csv"):
                if row["gpu"] == gpu:
                    group, shape = key(row)
                    curves[group][shape].append((x(row), float(row["latency_us"]) * 1e-6))
            return curves

        self.gemms = table("gemm", lambda r: (r["dtype"], (int(r["n"]), int(r["k"]))), lambda r: int(r["m"]))
        self.attention = table(
            "attention",
            lambda r: ((r["phase"], r["kv_dtype"]), (int(r["heads"]), int(r["kv_heads"]), int(r["batch"]))),
            lambda r: int(r["context"]),
        )
        self.all_reduce = table("allreduce", lambda r: (int(r["num_gpus"]), None), lambda r: 2 * int(r["elements"]))
        # The fastest that this GPU streamed a weight matrix stands in for its read ceiling.
        self.bytes_per_s = max(2 * n * k / min(curve)[1] for (n, k), curve in self.gemms["bf16"].items())
        self.gemm_s, self.attention_s = cache(self.gemm_s), cache(self.attention_s)

    def gemm_s(self, dtype, m, n, k):
        """The median of the three nearest shapes, each scaled to this one's size."""
        curves = self.gemms[dtype]
        nearest = sorted(curves, key=lambda shape: math.dist(np.log(shape), np.log((n, k))))[:3]
        return statistics.median(
            rescale(interpolate(curves[shape], m), n * k / math.prod(shape), LAUNCH_S) for shape in nearest
        )

    def attention_s(self, phase, dtype, heads, kv_heads, batch, context):
        """From the shape with the nearest amount of work. Decode scales with KV heads, prefill with all."""

        def work_ratio(shape):
            return batch / shape[2] * (kv_heads / shape[1] if phase == "decode" else heads / shape[0])

        curves = self.attention[phase, dtype]
        timed = [shape for shape, curve in curves.items() if max(curve)[0] >= context]
        shape = min(timed, key=lambda shape: (abs(math.log(work_ratio(shape))), abs(shape[0] - heads)))
        shortest_s = min(time_s for curve in curves.values() for _, time_s in curve)
        return rescale(interpolate(curves[shape], context), work_ratio(shape), shortest_s)

    def time_s(self, setup, case):
        """None for an operation that the tables say nothing about. A whole pass is the sum of its kernels."""
        shape = setup.shard
        if case.suite == "pass":
            parts = pass_parts(case.name, shape, case.batch, case.context, setup.dtype, setup.kv_dtype)
            times_s = [self.time_s(setup, kernel) for kernel, _ in parts]
            return None if None in times_s else float(np.dot(times_s, [calls for _, calls in parts]))
        if case.op == "grouped_gemm":  # as one GEMM on the experts' stacked weights, with one expert's rows
            return self.gemm_s(case.dtype, math.ceil(case.batch / case.experts), case.experts * case.n, case.k)
        if case.op in ("gemm", "rowwise_gemm", "block_gemm"):
            published = {"fp16": "bf16"}.get(case.dtype, case.dtype)
            return self.gemm_s(published, case.batch, case.n, case.k) if published in self.gemms else None
        if case.op in ("decode_attention", "prefill_attention"):
            phase = case.op.removesuffix("_attention")
            return self.attention_s(phase, case.dtype, shape.heads, shape.kv_heads, case.batch, case.context)
        if case.op == "all_reduce":
            return interpolate(self.all_reduce[case.batch][None], case.traffic_bytes)
        if case.op in ("read", "copy", "layer_ops", "moe_ops", "token_ops"):
            return LAUNCH_S + case.traffic_bytes / self.bytes_per_s
        return None


def covered_presets():
    """The presets whose attention is in the tables: heads of 128, and no latent cache. One name for each shape."""
    fits = [model for model in PRESETS.values() if model.head_dim == 128 and not model.kv_lora_rank]
    sizes = ("hidden", "heads", "kv_heads", "intermediate", "vocab", "layers", "experts", "moe_intermediate")
    return sorted({tuple(getattr(model, size) for size in sizes): model.name for model in reversed(fits)}.values())


def replay_setup(gpu, model, dtype, tp):
    sheet = GPUS[gpu]
    memory_bytes = round(sheet.memory_bytes)
    device = DeviceInfo(
        kind="cuda",
        name=gpu,
        capability=(10, 0) if gpu == "b200" else (9, 0),
        memory_bytes=memory_bytes,
        free_bytes=memory_bytes - 2**30,
        cache_bytes=50 << 20,
        lacks={} if gpu == "b200" else {"nvfp4": "Hopper has no nvfp4"},
    )
    setup = DeviceSetup(
        device=device,
        sheet=sheet,
        model=PRESETS[model],
        dtype=dtype,
        kv_dtype="bf16",
        tp=tp,
        rotation_bytes=rotation_bytes(device),
        cards=tuple(range(tp)) if tp > 1 else (),
    )
    return replace(setup, layers_run=0 if why_no_pass(setup) else layers_that_fit(setup))


def replay_samples(published, setup):
    def sample(case, card=None):
        reason = why_skip(setup, case)
        if reason or (time_s := published.time_s(setup, case)) is None:
            return CaseSamples(case=case, card=card, skipped=reason or UNPUBLISHED)
        return CaseSamples(case=case, card=card, timing="graph", times_s=[0.999 * time_s, time_s, 1.001 * time_s])

    together = rank_cases(setup) if setup.cards else []
    return [
        *map(sample, planned_cases(setup)),
        *(sample(case, card) for case in together for card in (setup.cards if case.suite == "cards" else [None])),
    ]


def replays(folder, gpu):
    """Yield a name and the findings for each covered preset, precision and TP size."""
    published = PublishedGpu(folder, gpu)
    for model, dtype, tp in product(covered_presets(), DTYPES, TP_SIZES):
        if splits(PRESETS[model], tp):
            setup = replay_setup(gpu, model, dtype, tp)
            yield (
                f"{gpu} {model} {dtype} TP {tp}",
                summarise(setup, replay_samples(published, setup), DEFAULT_THRESHOLD),
            )


def faults(findings):
    """What a replay got wrong about a healthy GPU."""
    factors = {name: getattr(findings.factors, name, None) for name in FACTORS}
    unknown = {skip.case for skip in findings.report.skips if skip.reason == UNPUBLISHED}
    return [
        *([f"PublishedGpu.time_s cannot time the {min(unknown)}"] if unknown else []),
        *(f"no {name}" for name, share in factors.items() if share is None),
        *(f"{name} is {share.value:.2f}" for name, share in factors.items() if share and share.value > 1),
        *(f"{check.name}: {check.detail}" for check in findings.report.health.checks if check.passed is False),
        *([] if findings.report.health.verdict == "healthy" else [f"called {findings.report.health.verdict}"]),
        *(warning.message for warning in findings.warnings if warning.invalidates),
    ]


def main():
    folder, failed = data_folder(), False
    for gpu in GPU_IDS:
        runs = dict(replays(folder, gpu))
        print(f"{gpu}: {len(runs)} runs")
        for name in FACTORS:
            values = [share.value for found in runs.values() if (share := getattr(found.factors, name, None))]
            print(f"  {name:21} {min(values):.2f} to {max(values):.2f}")
        gaps = np.abs([gap.gap for found in runs.values() for gap in found.gaps])
        print(f"  whole-pass gaps       median {np.median(gaps):.1%}, {np.mean(gaps <= 0.2):.0%} within 20%")
        codes = Counter(warning.code for found in runs.values() for warning in found.warnings)
        print(f"  warnings              {', '.join(f'{code} {count}' for code, count in codes.most_common())}")
        for name, found in runs.items():
            if wrong := faults(found):
                failed = True
                print(f"  FAILED {name}: {'; '.join(wrong)}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
