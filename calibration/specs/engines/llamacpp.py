"""llama.cpp's `llama-server`, as of b9222."""

from typing import Any

from roofcal.calibration.specs.engines.engine import CommandLine, Engine, MemoryRule, Metrics, Pages, Scheduling, at


def _read_settings(pages: Pages) -> dict[str, Any]:
    props = pages.document("/props")
    settings = props.get("default_generation_settings")
    drafts = at(settings, "params", "speculative.types")
    return {
        "version": props.get("build_info"),
        "root": props.get("model_path"),
        "max_batch": props.get("total_slots"),
        "context_tokens": at(settings, "n_ctx"),
        "speculative": None if drafts is None else drafts != "none",
    }


LLAMACPP = Engine(
    id="llamacpp",
    title="llama.cpp",
    owned_by="llamacpp",
    scheduling=lambda gpu: Scheduling(max_batch=4, max_step_tokens=2048),
    memory=lambda deployment: MemoryRule(share=0.9, of="total"),
    command=CommandLine(
        programs=("llama-server",),
        images=("/llama.cpp:server",),
        port=8080,
        flags={
            "model": ("--model", "-m"),
            "max_batch": ("--parallel", "-np"),
            "max_step_tokens": ("--batch-size", "-b"),
        },
    ),
    metrics=Metrics(
        prefix="llamacpp:",
        needs="--metrics",
        values={"running": ("llamacpp:requests_processing",), "waiting": ("llamacpp:requests_deferred",)},
    ),
    read_settings=_read_settings,
)
