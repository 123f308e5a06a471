"""What a load test ran against: the hardware and model as the user declared them, and as the server told."""

from roofcal.calibration.specs.dtypes import parse_dtype, parse_kv_dtype
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.specs.models import find_preset, shape_conditions
from roofcal.harness.measure.load_plan import LoadOptions
from roofcal.harness.resolve import MOST_REPLICAS, MOST_TP, resolve_gpu, resolve_model
from roofcal.loadgen.server.info import ServerInfo, server_conditions
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_count, parse_number
from roofcal.results.schema.conditions import Conditions, Scalar, declared, detected
from roofcal.results.schema.findings import Notice

ONE_GPU_ASSUMED = Notice(
    "one_gpu_assumed", "The TP size is unknown, so the cost counts one GPU a replica. Give --tp, and --replicas."
)


def declared_conditions(options: LoadOptions) -> Conditions:
    """A load test needs no data sheet and no shape, so a card or model that is not known is kept by its name."""
    facts: dict[str, Scalar | None] = {
        "gpu": options.gpu and _gpu_id(options.gpu),
        "model": options.model,
        "dtype": options.dtype and parse_dtype(options.dtype),
        "kv_dtype": None if options.kv_dtype in (None, "auto") else parse_kv_dtype(str(options.kv_dtype)),
        "tp": None if options.tp is None else parse_count(options.tp, "--tp", most=MOST_TP),
        "replicas": None
        if options.replicas is None
        else parse_count(options.replicas, "--replicas", most=MOST_REPLICAS),
        "engine": options.engine and parse_engine(options.engine),
        "server.max_batch": None if options.max_batch is None else parse_count(options.max_batch, "--max-batch"),
        "server.kv_tokens": None if options.kv_tokens is None else parse_count(options.kv_tokens, "--kv-tokens"),
        "server.chunked_prefill": options.chunked_prefill,
    }
    conditions = {key: declared(value, "--" + key.split(".")[-1].replace("_", "-")) for key, value in facts.items()}
    if options.price is not None:
        conditions["cost.usd_per_gpu_hour"] = declared(parse_number(options.price, "--price", most=1e6))
    if options.model:
        try:
            shape, _ = resolve_model(options.model, download=False)
        except InputError:
            return conditions
        conditions |= {"model": declared(shape.name)} | shape_conditions(shape)
    return conditions


def _gpu_id(text: str) -> str:
    try:
        return resolve_gpu(text).id
    except InputError:
        if text.endswith(".json"):
            raise
        return text


def with_detected(conditions: Conditions, server: ServerInfo) -> tuple[Conditions, list[Notice]]:
    """What the user declared stands. Where the server says otherwise, that is a warning."""
    shape = find_preset(server.root or "") or find_preset(server.served_model)
    told: dict[str, Scalar | None] = {
        "gpu": server.gpu,
        "dtype": _known_dtype(server.dtype),
        "kv_dtype": _known_dtype(server.kv_dtype),
        "tp": server.tp,
        "replicas": server.replicas,
    }
    found = server_conditions(server) | {key: detected(value) for key, value in told.items() if value is not None}
    if conditions["model"].value is None:
        found["model"] = detected(shape.name if shape else server.served_model, "the name that the server lists")
    merged, warnings = dict(conditions), []
    for key, condition in found.items():
        given = conditions.get(key)
        if given is None or given.value is None or given.value == condition.value:
            merged[key] = given if given and condition.value is None else condition
        elif condition.value is not None:
            message = f"{key} was declared as {given.value}, but the server says {condition.value}. Check the flag."
            warnings.append(Notice("declared_differs", message))
    if "cost.usd_per_gpu_hour" in merged and merged["tp"].value is None:
        warnings.append(ONE_GPU_ASSUMED)
    return merged, warnings


def _known_dtype(text: str | None) -> str | None:
    try:
        return text and parse_dtype(text)
    except InputError:
        return text


def usd_per_hour(conditions: Conditions) -> float | None:
    """Cost counts every GPU."""
    if price := conditions.get("cost.usd_per_gpu_hour"):
        return float(price.value or 0) * int(conditions["tp"].value or 1) * int(conditions["replicas"].value or 1)
    return None
