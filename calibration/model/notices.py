"""Warnings that a question lies outside what the model knows."""

from collections.abc import Iterator

from roofcal.calibration.model.limits import fits_a_step
from roofcal.calibration.model.network import nvlink_gpus
from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.results.schema.findings import Notice


def hardware_notices(gpu: Gpu, replica_gpus: int) -> Iterator[Notice]:
    if doubtful := [name for name in gpu.unverified if name.startswith(("tflops", "bandwidth", "memory_gb"))]:
        yield Notice("unverified_sheet", f"The data sheet of {gpu.id} is unconfirmed in {', '.join(doubtful)}.")
    if replica_gpus > nvlink_gpus(gpu):
        message = f"A replica of {replica_gpus} GPUs spans nodes of {nvlink_gpus(gpu)}."
        message += " The model assumes a 400 Gb/s RDMA adapter for each GPU; with less, steps will be slower."
        yield Notice("tp_spans_nodes", message)


def draft_notices(deployment: Deployment) -> Iterator[Notice]:
    if deployment.draft_method == "mtp" and not deployment.model.mtp_layers:
        message = f"{deployment.model.name} has no MTP layer in its config, and is predicted as if it had one."
        yield Notice("no_mtp_layers", f"{message} For a separate draft head, use --draft-method eagle3.")


def prompt_notices(deployment: Deployment, prompt_tokens: float) -> Iterator[Notice]:
    # SGLang gives a prompt that outgrows the budget a step of its own.
    if deployment.engine != "sglang" and not fits_a_step(prefill_pool(deployment), prompt_tokens):
        message = f"Chunked prefill is off, and a prompt of {prompt_tokens:,.0f} tokens exceeds the token budget."
        message += " The server would refuse it. Add --chunked-prefill, or raise --max-step-tokens."
        yield Notice("beyond_token_budget", message)
