"""What `predict`, `plan` and `check` are all asked with. Values are the text of a flag, or plain numbers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from roofcal.calibration.specs.deployment import Deployment, Gpu
from roofcal.calibration.specs.dtypes import parse_kv_dtype
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_count, parse_list, parse_number, parse_share
from roofcal.results.schema.findings import Notice

Item = TypeVar("Item")
Number = str | float

NODE_GPUS = 8
HOURS_A_MONTH = 730
DEFAULT_PROMPT_TOKENS = 1000
DEFAULT_OUTPUT_TOKENS = 250


class Question(Struct, kw_only=True):
    model: str | None = None
    kv_dtype: str | None = None
    engine: str | None = None
    prompt_tokens: Number | None = None
    output_tokens: Number | None = None
    bandwidth_efficiency: Number | None = None
    mfu: Number | None = None
    calibration: str | Path | None = None
    series: str | None = None
    archive: Path = Path("records")

    def cache_dtype(self) -> str | None:
        """None leaves it to the engine, which vLLM's users write as auto."""
        return None if self.kv_dtype is None or self.kv_dtype == "auto" else parse_kv_dtype(self.kv_dtype)

    def first_given(self, names: Sequence[str]) -> str | None:
        """The flag of the first of these options that has a value."""
        return next((f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None), None)


class DeploymentQuestion(Question, kw_only=True):
    """About one deployment."""

    gpu: str | None = None
    dtype: str | None = None
    tp: int | None = None
    replicas: int | None = None
    price: Number | None = None
    utilization: Number | None = None
    first_order: bool = False

    def cost_terms(self) -> tuple[float | None, float]:
        """The price of a GPU-hour, and the share of the time that the GPUs are busy."""
        price = given(self.price, "--price", parse_price)
        if price is None and self.utilization is not None:
            raise InputError("--utilization changes only the cost. Add --price, in USD a GPU-hour.")
        return price, given(self.utilization, "--utilization", parse_share) or 1.0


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
    return Setup(
        gpu=deployment.gpu.id,
        model=deployment.model.name,
        dtype=deployment.dtype,
        kv_dtype=deployment.kv_dtype,
        tp=deployment.tp,
        replicas=deployment.replicas,
        engine=deployment.engine,
    )


def hardware_notices(gpu: Gpu, tp: int) -> Iterator[Notice]:
    if doubtful := [name for name in gpu.unverified if name.startswith(("tflops", "bandwidth", "memory_gb"))]:
        yield Notice("unverified_sheet", f"The data sheet of {gpu.id} is unconfirmed in {', '.join(doubtful)}.")
    if tp > NODE_GPUS and not gpu.id.startswith("gb"):
        message = f"TP {tp} spans nodes of {NODE_GPUS} cards, but is modelled as one node. The network will be slower."
        yield Notice("tp_spans_nodes", message)


def given(value: Number | None, flag: str, parse: Callable[[Number, str], Item]) -> Item | None:
    return None if value is None else parse(value, flag)


def listed(values: Number | Sequence[Number] | None, flag: str, parse: Callable[[str, str], Item]) -> list[Item]:
    """A comma-separated flag, or a sequence from the Python API."""
    if values is None:
        return []
    if isinstance(values, str | int | float):
        return parse_list(str(values), flag, parse)
    return [parse(str(value), flag) for value in values]


def parse_tokens(text: Number, flag: str) -> int:
    return parse_count(text, flag, most=10**7)


def parse_clients(text: Number, flag: str) -> int:
    return parse_count(text, flag, most=10**7)


def parse_rate(text: Number, flag: str) -> float:
    return parse_number(text, flag, most=1e6)


def parse_price(text: Number, flag: str) -> float:
    return parse_number(text, flag, most=1000)
