"""The known GPUs and models in the terminal."""

from roofcal.harness.answer.specs import KnownGpus, KnownModels
from roofcal.harness.terminal import say, table

_ARITHMETICS = ("bf16", "fp8", "fp4")


def show_gpus(known: KnownGpus) -> None:
    rows = (
        [
            gpu.id,
            f"{gpu.memory_bytes / 2**30:.1f}",
            f"{gpu.bandwidth_bytes_per_s / 1e9:,.0f}",
            *(f"{gpu.flops_per_s[name] / 1e12:,.0f}" if name in gpu.flops_per_s else "-" for name in _ARITHMETICS),
            ", ".join(gpu.unverified),
        ]
        for gpu in known.gpus
    )
    table(["GPU", "GiB", "GB/s", *(f"{name} TFLOP/s" for name in _ARITHMETICS), "unconfirmed"], rows, "lrrrrrl")
    say("\nPublished data-sheet peaks, without sparsity. For another GPU, give --gpu a JSON file of its data sheet.")


def show_models(known: KnownModels) -> None:
    rows = (
        [
            model.name,
            f"{model.parameters / 1e9:,.1f}B",
            f"{model.active_parameters / 1e9:,.1f}B",
            str(model.layers),
            str(model.dtype),
            f"{model.kv_bytes_per_token / 2**10:,.1f}",
        ]
        for model in known.models
    )
    table(["model", "parameters", "active", "layers", "checkpoint", "16-bit KV, KiB/token"], rows)
    say("\n--model also takes a config.json, its folder, or a Hugging Face id.")
