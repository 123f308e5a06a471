"""What the answers of `predict`, `plan` and `check` share."""

from collections.abc import Iterator

from msgspec import Struct, convert

from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.calibration.specs.facts import Facts
from roofcal.results.schema.findings import Notice

NODE_GPUS = 8
HOURS_A_MONTH = 730
DEFAULT_PROMPT_TOKENS = 1000
DEFAULT_OUTPUT_TOKENS = 250


class Setup(Struct, frozen=True, kw_only=True):
    """A deployment by name, as the JSON shows it."""

    gpu: str
    model: str
    dtype: str
    kv_dtype: str
    tp: int
    replicas: int
    engine: str | None


def setup_of(deployment: Deployment) -> Setup:
    facts = Facts.of(deployment)
    return convert({name: facts.shown(name) for name in Setup.__struct_fields__}, Setup)


def hardware_notices(gpu: Gpu, tp: int) -> Iterator[Notice]:
    if doubtful := [name for name in gpu.unverified if name.startswith(("tflops", "bandwidth", "memory_gb"))]:
        yield Notice("unverified_sheet", f"The data sheet of {gpu.id} is unconfirmed in {', '.join(doubtful)}.")
    if tp > NODE_GPUS and not gpu.id.startswith("gb"):
        message = f"TP {tp} spans nodes of {NODE_GPUS} GPUs, but is modelled as one node. The network will be slower."
        yield Notice("tp_spans_nodes", message)
