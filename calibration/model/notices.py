"""Warnings that a question lies outside what the model knows."""

from collections.abc import Iterator

from roofcal.calibration.specs.deployment import Gpu
from roofcal.results.schema.findings import Notice

NODE_GPUS = 8


def hardware_notices(gpu: Gpu, tp: int) -> Iterator[Notice]:
    if doubtful := [name for name in gpu.unverified if name.startswith(("tflops", "bandwidth", "memory_gb"))]:
        yield Notice("unverified_sheet", f"The data sheet of {gpu.id} is unconfirmed in {', '.join(doubtful)}.")
    if tp > NODE_GPUS and not gpu.id.startswith("gb"):
        message = f"TP {tp} spans nodes of {NODE_GPUS} GPUs, but is modelled as one node. The network will be slower."
        yield Notice("tp_spans_nodes", message)
