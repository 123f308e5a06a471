"""Which GPU, model and precision a server runs: as declared, else as the evidence shows. They are never guessed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from roofcal.calibration.model import counts
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import bytes_per_weight, default_kv_dtype, parse_dtype, parse_kv_dtype
from roofcal.calibration.specs.engines import ENGINES, parse_engine
from roofcal.calibration.specs.gpus import GPUS, gpu_by_device_name
from roofcal.calibration.specs.models import find_preset, shape_conditions, shape_from_conditions
from roofcal.harness.measure.calibrate_options import CalibrateOptions
from roofcal.harness.resolve import MOST_REPLICAS, MOST_TP, resolve_gpu, resolve_model
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_count
from roofcal.results.schema.conditions import Condition, Conditions, Scalar, declared, detected, unknown
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record

CPU = "cpu"
CARD = "card"  # in a record's options: the data sheet of a card that the user declared
_LIMITS = ("max_batch", "kv_tokens", "max_step_tokens")
_EXAMPLES = {"gpu": "--gpu h100 (or cpu)", "model": "--model llama-3.1-8b", "dtype": "--dtype bf16"}
_NOUNS = {"gpu": "GPU", "model": "model", "dtype": "precision"}
_SERVER, _COMMAND = "the server says so", "from the server's command line"


@dataclass(frozen=True)
class Declared:
    """The user's flags, resolved. `gpu` is None for the CPU, too."""

    gpu: Gpu | None
    shape: ModelShape | None
    facts: dict[str, Scalar]
    from_record: bool = False

    @property
    def own_card(self) -> bool:
        return self.gpu is not None and GPUS.get(self.gpu.id) != self.gpu


@dataclass(frozen=True)
class Subject:
    gpu: Gpu | None  # None is this machine's CPU
    shape: ModelShape
    dtype: str
    kv_dtype: str
    tp: int
    replicas: int
    engine: str | None
    chunked_prefill: bool | None
    limits: dict[str, int]  # the evidence's, or else the user's
    declared_limits: dict[str, int]
    conditions: Conditions
    warnings: list[Notice]


def read_declared(options: CalibrateOptions, earlier: Record | None = None) -> Declared:
    """The `earlier` record stands in for the files that the options name."""
    shape = shape_from_conditions(earlier.conditions) if earlier and options.model else None
    try:
        gpu = msgspec.convert(earlier.options[CARD], Gpu) if earlier and CARD in earlier.options else None
    except msgspec.ValidationError as error:
        raise InputError(f"the record's card is damaged: {error}. Run roofcal calibrate anew.") from None
    on_cpu = (options.gpu or "").strip().lower() == CPU
    gpu = gpu or (resolve_gpu(options.gpu) if options.gpu and not on_cpu else None)
    shape = shape or (resolve_model(options.model)[0] if options.model else None)
    ceilings = {"tp": MOST_TP, "replicas": MOST_REPLICAS, "max_batch": 10**6, "kv_tokens": 10**12}
    facts: dict[str, Scalar | None] = {
        "gpu": gpu.id if gpu else CPU if on_cpu else None,
        "model": shape.name if shape else None,
        "dtype": options.dtype and parse_dtype(options.dtype),
        "kv_dtype": None if options.kv_dtype in (None, "auto") else parse_kv_dtype(str(options.kv_dtype)),
        "engine": options.engine and parse_engine(options.engine),
        "chunked_prefill": options.chunked_prefill,
    }
    for name, most in ceilings.items():
        if (text := getattr(options, name)) is not None:
            facts[name] = parse_count(text, "--" + name.replace("_", "-"), most=most)
    return Declared(gpu, shape, {name: value for name, value in facts.items() if value is not None}, bool(earlier))


def identify(
    given: Declared, server: ServerInfo | None, command: dict[str, str], card_names: Sequence[str], held: int = 0
) -> Subject:
    """`command` holds the facts of the server's command line, and `card_names` the local cards that it may run on.

    `held` is how many of them its processes were seen to hold.
    """
    if command.get("pipeline", "1") != "1":
        raise InputError("the server uses pipeline parallelism, which the model does not cover. Use roofcal load.")
    models = list(_models(server, command, download=given.shape is None))
    agreed = models[0] if models and all(_same_shape(models[0][0], shape) for shape, _, _ in models) else None
    shape = given.shape or (agreed and agreed[0])
    evidence = dict(_from_command(command, shape)) | dict(_from_cards(card_names)) | dict(_from_server(server))
    if agreed:
        same = shape is not None and _same_shape(shape, agreed[0])
        evidence["model"] = detected(shape.name if shape and same else agreed[0].name, agreed[2])
    known, warnings = _merge(given.facts, evidence)
    if (missing := [name for name in _EXAMPLES if name not in known]) or shape is None:
        raise _ask(missing, [shape.name for shape, _, _ in models])
    if server and server.parameters and abs(counts.params(shape) / server.parameters - 1) > 0.1:
        sizes = f"{counts.params(shape) / 1e9:.3g}e9 parameters, but the server says {server.parameters / 1e9:.3g}e9"
        warnings.append(Notice("declared_differs", f"{shape.name} has {sizes}. Check --model."))
    if "expert_parallel" in command:
        message = "The server splits its experts between cards, which is modelled as tensor parallelism."
        warnings.append(Notice("expert_parallel", f"{message} Its factors hold for this layout only."))
    if held > 1 and "tp" not in known:
        replicas = int(known["replicas"].value or 1) if "replicas" in known else 1
        known["tp"] = detected(max(1, held // replicas), f"the server holds {held} cards")
    values = {name: condition.value for name, condition in known.items()}
    dtype, engine = str(values["dtype"]), str(values["engine"]) if "engine" in values else None
    assumed: dict[str, Scalar] = {"tp": 1, "replicas": 1, "kv_dtype": default_kv_dtype(dtype, engine)}
    for name, value in assumed.items():
        known.setdefault(name, unknown(f"taken as {value}; declare it with --{name.replace('_', '-')}"))
        values.setdefault(name, value)
    limits = given.facts | {name: condition.value or 0 for name, condition in evidence.items()}
    on_server = (*_LIMITS, "chunked_prefill")
    return Subject(
        gpu=given.gpu or GPUS.get(str(values["gpu"])),
        shape=shape,
        dtype=dtype,
        kv_dtype=str(values["kv_dtype"]),
        tp=int(values["tp"] or 1),
        replicas=int(values["replicas"] or 1),
        engine=engine,
        chunked_prefill=bool(values["chunked_prefill"]) if "chunked_prefill" in values else None,
        limits={name: int(limits[name]) for name in _LIMITS if name in limits},
        declared_limits={name: int(given.facts[name]) for name in _LIMITS if name in given.facts},
        conditions={f"server.{name}" if name in on_server else name: fact for name, fact in known.items()}
        | shape_conditions(shape, "declared" if given.shape else "detected"),
        warnings=warnings,
    )


def _merge(given: dict[str, Scalar], evidence: Conditions) -> tuple[Conditions, list[Notice]]:
    """What the user declared stands. The limits are held against the probes later."""
    known, warnings = dict(evidence), []
    for name, value in given.items():
        seen = evidence.get(name)
        if seen is None or seen.value != value:
            known[name] = declared(value)
        if seen and seen.value != value and name not in _LIMITS:
            message = f"--{name.replace('_', '-')} says {value}, but the evidence says {seen.value} ({seen.note})."
            warnings.append(Notice("declared_differs", f"{message} The figures take yours."))
    return known, warnings


def _ask(missing: list[str], candidates: list[str]) -> InputError:
    nouns = " and ".join(", ".join(_NOUNS[name] for name in missing).rsplit(", ", 1))
    torn = f" (its names point to both {' and '.join(candidates[:2])})" if "model" in missing and candidates else ""
    flags = " ".join(_EXAMPLES[name] for name in missing)
    return InputError(f"nothing shows the server's {nouns}{torn}, and every factor depends on that. Add, say, {flags}.")


def _same_shape(one: ModelShape, other: ModelShape) -> bool:
    return replace(one, name="") == replace(other, name="")


def _resolved(text: str, download: bool) -> tuple[ModelShape, str | None] | None:
    try:
        return resolve_model(text, download=download)
    except InputError:
        return None


def _models(
    server: ServerInfo | None, command: dict[str, str], download: bool
) -> Iterator[tuple[ModelShape, str | None, str]]:
    """Each shape that a name points to, with its checkpoint's precision and the evidence."""
    if "model" in command and (found := _resolved(command["model"], download)):
        yield *found, _COMMAND
    elif server and server.root:
        # A path that the server names is on its machine, not ours.
        name = os.path.basename(server.root.rstrip("/"))
        is_hub_id = server.root.count("/") == 1 and not server.root.startswith(("/", ".", "~"))
        if shape := find_preset(server.root) or find_preset(name):
            yield shape, None, f"the server loaded {name}"
        elif is_hub_id and not os.path.exists(server.root) and (found := _resolved(server.root, download)):
            yield found[0], None, f"the server loaded {server.root}"
    if server and (shape := find_preset(server.served_model)):
        yield shape, None, "the name that the server lists"


def _precision(text: str | None, kv: bool = False) -> str | None:
    try:
        return text and (parse_kv_dtype(text) if kv else parse_dtype(text))
    except InputError:
        return None


def _facts(values: dict[str, Scalar | None], note: str) -> Iterator[tuple[str, Condition]]:
    return ((name, detected(value, note)) for name, value in values.items() if value is not None and value != "")


def _from_command(command: dict[str, str], shape: ModelShape | None) -> Iterator[tuple[str, Condition]]:
    numbers = {name: int(command[name]) for name in ("tp", "replicas", *_LIMITS) if command.get(name, "").isdecimal()}
    dtype = _precision(command.get("quantization"))
    # With no flag and no file of settings, an engine runs the checkpoint as it is.
    if not command.keys() & {"quantization", "config"} and shape and "model" in command:
        loaded, stored = _resolved(command["model"], download=False) or (None, None)
        if loaded and stored and _same_shape(loaded, shape):
            dtype = (_precision(command.get("dtype")) or stored) if bytes_per_weight(stored) >= 2 else stored
    kv_dtype = _precision(command.get("kv_dtype"), kv=True)
    told = {"engine": command.get("engine"), "dtype": None if dtype == "fp32" else dtype, "kv_dtype": kv_dtype}
    chunked = {"chunked_prefill": {"yes": True, "no": False}.get(command.get("chunked_prefill", ""))}
    return _facts({**told, **chunked, **{name: number for name, number in numbers.items() if number}}, _COMMAND)


def _from_cards(names: Sequence[str]) -> Iterator[tuple[str, Condition]]:
    card = gpu_by_device_name(names[0]) if len(set(names)) == 1 else None
    return _facts({"gpu": card.id if card else None}, "the card of this machine that the server runs on")


def _from_server(server: ServerInfo | None) -> Iterator[tuple[str, Condition]]:
    if server is None:
        return iter(())
    told: dict[str, Scalar | None] = {
        "gpu": server.gpu if server.gpu in GPUS else None,
        "dtype": _precision(server.dtype),
        "kv_dtype": _precision(server.kv_dtype, kv=True),
        "engine": server.engine if server.engine in ENGINES else None,
    }
    return _facts(
        told | {name: getattr(server, name) for name in ("tp", "replicas", "chunked_prefill", *_LIMITS)}, _SERVER
    )
