"""Which GPU, model and precision a server runs: as declared, else as the evidence shows. They are never guessed."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from roofcal.calibration.factors.recorded import CARD
from roofcal.calibration.model import counts
from roofcal.calibration.model.speculation import DRAFT_FIELDS
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.dtypes import (
    DTYPES,
    KV_DTYPES,
    bytes_per_weight,
)
from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import count
from roofcal.calibration.specs.facts import Facts
from roofcal.calibration.specs.gpus import GPUS, gpu_by_device_name
from roofcal.calibration.specs.models import find_preset, same_architecture, shape_from_conditions
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.measure.server_cache import cache_facts
from roofcal.harness.measure.server_layout import LIMITS, layout_warnings, pooled, pooled_limits, ranks_in_step
from roofcal.harness.resolve import declared_facts, resolve_model
from roofcal.loadgen.server.facts import known_precision, server_facts
from roofcal.loadgen.server.info import PARALLELISM, ServerInfo
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record

CPU = "cpu"
_EXAMPLES = {"gpu": "--gpu h100 (or cpu)", "model": "--model llama-3.1-8b", "dtype": "--dtype bf16"}
_NOUNS = {"gpu": "GPU", "model": "model", "dtype": "precision"}
_CHECKPOINT_FORMATS = ("compressed-tensors", "modelopt", "quark")  # these leave the precision to the checkpoint
_COMMAND = "from the server's command line"


@dataclass(frozen=True)
class Subject:
    """`facts` are complete, and their GPU is CPU where it has no data sheet.

    A declared limit is held against the probes later, so `facts` has the evidence's and `declared_limits` the user's.
    """

    facts: Facts
    declared_limits: dict[str, int]
    conditions: Conditions
    warnings: list[Notice]


def read_declared(options: CalibrateOptions, earlier: Record | None = None) -> Facts:
    """The `earlier` record stands in for the files that the options name."""
    shape = shape_from_conditions(earlier.conditions) if earlier and options.model else None
    try:
        gpu = msgspec.convert(earlier.options[CARD], Gpu) if earlier and CARD in earlier.options else None
    except msgspec.ValidationError as error:
        raise InputError(f"the record's data sheet is damaged: {error}. Run roofcal calibrate anew.") from None
    on_cpu = (options.gpu or "").strip().lower() == CPU
    return declared_facts(options, Facts.declared(gpu=CPU if on_cpu else gpu, model=shape))


def identify(
    given: Facts, server: ServerInfo | None, command: dict[str, str], gpu_names: Sequence[str], held: int = 0
) -> Subject:
    """`command` holds the settings in the server's command line, and `gpu_names` the local GPUs that it may run on.

    `held` is how many of them its processes were seen to hold.
    """
    models = list(_models(server, command, download=given.shape is None))
    agreed = models[0] if models and all(same_architecture(models[0][0], shape) for shape, _, _ in models) else None
    shape = given.shape or (agreed and agreed[0])
    if given.shape and agreed and agreed[0].quantization and same_architecture(given.shape, agreed[0]):
        shape = replace(given.shape, quantization=given.shape.quantization or agreed[0].quantization)
        given |= Facts.declared(model=shape)  # a preset says nothing of the checkpoint that the server loaded
    evidence = _from_command(command, shape) | _from_gpus(gpu_names) | _from_server(server)
    if agreed:
        evidence |= Facts.detected(
            agreed[2], model=shape if shape and same_architecture(shape, agreed[0]) else agreed[0]
        )
    if shape and not shape.experts:  # an engine ignores the switch for a dense model
        evidence = evidence.without("ep")
    # A user who gives --attention-dp counts GPUs as the model does. Any other is taken to copy the engine's flags.
    restated = 1
    if "attention_dp" in given:
        restated = ranks_in_step(evidence | given.only("model", "engine"), server, command)
        evidence = pooled(evidence, restated)
    if "draft_method" not in evidence | given:  # without its method, a draft cannot be modelled
        evidence = evidence.without(*DRAFT_FIELDS)
    known, warnings = given.against(evidence, unchecked=LIMITS)
    if (missing := [name for name in _EXAMPLES if name not in known]) or shape is None:
        raise _ask(missing, [shape.name for shape, _, _ in models])
    if server and server.parameters and abs(counts.params(shape) / server.parameters - 1) > 0.1:
        sizes = f"{counts.params(shape) / 1e9:.3g}e9 parameters, but the server says {server.parameters / 1e9:.3g}e9"
        warnings.append(Notice("declared_differs", f"{shape.name} has {sizes}. Check --model."))
    if held > 1:
        groups = (known["replicas"] or 1) * (known["pp"] or 1)
        known = Facts.detected(f"the server holds {held} GPUs", tp=max(1, held // groups)) | known
    cache = pooled_limits(cache_facts(known, server), restated)
    known |= cache.without(*given.known)
    ranks = 1 if "attention_dp" in given else ranks_in_step(known, server, command)
    reported = pooled_limits((evidence | cache).only(*LIMITS), ranks)
    known = pooled(known, ranks).with_defaults()
    declared_limits = {name: known[name] for name in LIMITS if name in given}
    warnings += layout_warnings(known, server, command)
    return Subject(known | reported, declared_limits, known.conditions(), warnings)


def _ask(missing: list[str], candidates: list[str]) -> InputError:
    nouns = " and ".join(", ".join(_NOUNS[name] for name in missing).rsplit(", ", 1))
    torn = f" (its names point to both {' and '.join(candidates[:2])})" if "model" in missing and candidates else ""
    flags = " ".join(_EXAMPLES[name] for name in missing)
    return InputError(f"nothing shows the server's {nouns}{torn}, and every factor depends on that. Add, say, {flags}.")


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


def _from_command(command: dict[str, str], shape: ModelShape | None) -> Facts:
    numbers = {name: count(command.get(name)) for name in ("tp", "replicas", *PARALLELISM, *LIMITS)}
    share = command.get("gpu_memory_utilization", "")
    dtype = known_precision(command.get("quantization"))
    # With no flag and no unread file of settings, an engine runs the checkpoint as it is.
    method = command.get("quantization")
    if method in (None, *_CHECKPOINT_FORMATS) and "config" not in command and shape and "model" in command:
        loaded, stored = _resolved(command["model"], download=False) or (None, None)
        as_stored = stored in DTYPES and (method is None or bytes_per_weight(stored or "") < 2)
        if loaded and stored and as_stored and same_architecture(loaded, shape):
            dtype = (known_precision(command.get("dtype")) or stored) if bytes_per_weight(stored) >= 2 else stored
    found = Facts.detected(
        _COMMAND,
        engine=command.get("engine"),
        dtype=None if dtype == "fp32" else dtype,
        kv_dtype=known_precision(command.get("kv_dtype")),
        chunked_prefill={"yes": True, "no": False}.get(command.get("chunked_prefill", "")),
        gpu_memory_utilization=float(share) or None if re.fullmatch(r"0?\.\d+|1(\.0*)?", share) else None,
        **numbers,
    )
    return _modelled(found)


def _from_gpus(names: Sequence[str]) -> Facts:
    gpu = gpu_by_device_name(names[0]) if len(set(names)) == 1 else None
    return Facts.detected("the GPU of this machine that the server runs on", gpu=gpu)


def _from_server(server: ServerInfo | None) -> Facts:
    return _modelled(server_facts(server)) if server else Facts()


def _modelled(facts: Facts) -> Facts:
    """Without the names that the model does not know."""
    known: dict[str, Collection[str]] = {"gpu": GPUS, "dtype": DTYPES, "kv_dtype": KV_DTYPES, "engine": ENGINES}
    return facts.without(*(name for name, names in known.items() if facts.shown(name) not in names))
