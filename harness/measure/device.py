"""Calibrate the local device: check the request, run the cases, and put what they show into a record."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from roofcal.calibration.device.cases import why_no_pass
from roofcal.calibration.device.plan import can_interleave, layers_that_fit, rotation_bytes
from roofcal.calibration.device.setup import MEASURED_DTYPES, DeviceInfo, DeviceSetup
from roofcal.calibration.device.summary import summarise
from roofcal.calibration.model.memory import check_split
from roofcal.calibration.specs.deployment import Gpu, ModelShape
from roofcal.calibration.specs.facts import CHECKPOINT, UNKNOWN, Facts
from roofcal.calibration.specs.gpus import GPUS, gpu_by_device_name
from roofcal.calibration.specs.models import shape_conditions
from roofcal.harness.flags.measure import CalibrateOptions
from roofcal.harness.host import host_conditions
from roofcal.harness.resolve import model_facts
from roofcal.harness.terminal import Progress
from roofcal.kernels.device_choice import choose_device
from roofcal.kernels.device_run import run_cases
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.conditions import Condition, Conditions, declared, detected
from roofcal.results.schema.device import DEVICE_METHODS, SAMPLES_FILE, SETUP_FILE, CaseSamples
from roofcal.results.schema.findings import Notice
from roofcal.results.store.archive import Writer

DEFAULT_MODELS = {"cuda": "llama-3.1-8b", "cpu": "smollm2-135m"}


@dataclass(frozen=True)
class DevicePlan:
    asked: Facts
    threshold: float
    setup: DeviceSetup
    notices: list[Notice]


def plan_device(options: CalibrateOptions, asked: Facts, device_name: str = "auto") -> DevicePlan:
    """Choose the device and what to run on it, or raise InputError. --device overrides `device_name`."""
    device, gpus = choose_device(options.device or device_name, options.cards, allow_busy=options.allow_busy)
    facts = asked if asked.shape else asked | model_facts(DEFAULT_MODELS[device.kind])
    model, tp, stored = facts["model"], facts["tp"] or 1, facts[CHECKPOINT] or "bf16"
    _check_model(model, tp)
    weights, cache, notices = _precisions(
        device, facts["dtype"], None if stored == UNKNOWN else stored, facts["kv_dtype"]
    )
    sheet, sheet_declared = _data_sheet(device, facts.gpu)
    setup = DeviceSetup(
        device=device,
        sheet=sheet,
        sheet_declared=sheet_declared,
        model=model,
        dtype=weights,
        kv_dtype=cache,
        tp=tp,
        rotation_bytes=rotation_bytes(device),
        cards=gpus,
        quick=options.quick,
        seed=options.seed,
    )
    setup = replace(setup, layers_run=_layers_to_run(setup))
    return DevicePlan(asked, options.threshold, replace(setup, interleaved=can_interleave(setup)), notices)


def why_not_timed(model: ModelShape) -> str | None:
    """Why this model's kernels cannot be timed, or None where they can."""
    if not model.kinds:
        return None
    return (
        f"the layers of {model.name} cannot be timed on a device: roofcal has kernels only for dense attention of one"
        " size followed by a gated MLP or experts"
    )


def _check_model(model: ModelShape, tp: int) -> None:
    if reason := why_not_timed(model):
        raise InputError(f"{reason}. Calibrate its server with --url, or time the device with another --model.")
    check_split(model, tp)
    if model.head_dim % 2:
        raise InputError(f"{model.name} has an odd head size, which rotary embeddings cannot have. Correct its config.")


def _precisions(
    device: DeviceInfo, asked: str | None, hint: str | None, asked_kv: str | None
) -> tuple[str, str, list[Notice]]:
    """Choose the precisions of the weights and the KV cache. A --dtype that the GPU lacks stays, and is skipped."""
    native = "fp32" if device.kind == "cpu" else "fp16" if "bf16" in device.lacks else "bf16"
    wanted = asked or (hint if device.kind == "cuda" and hint not in ("bf16", "fp32") else native)
    dtype = wanted if wanted in MEASURED_DTYPES and (asked or wanted not in device.lacks) else native
    kv_dtype = dtype if dtype in ("fp32", "bf16", "fp16") and dtype not in device.lacks else native
    if asked_kv == "fp8" and "fp8" not in device.lacks and dtype != "fp32":
        kv_dtype = "fp8"
    notices = []
    if dtype != wanted:
        why = device.lacks.get(wanted or "", f"torch has no kernels for {wanted or 'its kind of'} weights")
        notices.append(Notice("precision_replaced", f"The model was measured in {dtype}: {why}."))
    if asked_kv not in (None, kv_dtype):
        message = (
            f"Attention was measured on a {kv_dtype} cache: no kernel here reads {asked_kv} beside {dtype} weights."
        )
        notices.append(Notice("kv_precision_replaced", message))
    return dtype, kv_dtype, notices


def _data_sheet(device: DeviceInfo, given: Gpu | None) -> tuple[Gpu | None, bool]:
    """Return the data sheet, and whether the user declared it. A MIG slice cannot reach its peaks, and has none."""
    known = gpu_by_device_name(device.name)
    if given and GPUS.get(given.id) == given and given != known and (known or device.kind == "cpu"):
        here = f"the GPU here is a {known.id}" if known else "the device here is a CPU"
        raise InputError(
            f"--gpu names {given.id}, but {here}. Leave --gpu out to measure this one,"
            f" or use `roofcal predict --gpu {given.id}` for that one."
        )
    if given and given != known:
        return given, True
    return None if device.mig else known, False


def _layers_to_run(setup: DeviceSetup) -> int:
    if why_no_pass(setup) or setup.dtype in setup.device.lacks:
        return 0
    if layers := layers_that_fit(setup):
        return layers
    raise InputError(
        f"not one layer of {setup.model.name} in {setup.dtype} fits beside its output head in the"
        f" {setup.device.free_bytes / 1e9:.1f} GB free on the {setup.device.name}. Raise --tp or use a smaller model."
    )


def _conditions(plan: DevicePlan) -> Conditions:
    setup, device = plan.setup, plan.setup.device

    def chosen(value: str, name: str) -> Condition:
        return declared(value) if name in plan.asked else detected(value, "the default that was measured")

    gpu = setup.sheet.id if setup.sheet else "cpu" if device.kind == "cpu" else device.name
    return {
        "gpu": declared(gpu) if setup.sheet_declared else detected(gpu, device.name),
        "tp": declared(setup.tp),
        "model": chosen(setup.model.name, "model"),
        "dtype": chosen(setup.dtype, "dtype"),
        "kv_dtype": chosen(setup.kv_dtype, "kv_dtype"),
        "scenario": detected("device, quick" if setup.quick else "device"),
        "seed": declared(setup.seed),
        **host_conditions(),
        **shape_conditions(setup.model),
        "device.name": detected(device.name),
        "device.memory_bytes": detected(device.memory_bytes),
        "device.cache_bytes": detected(device.cache_bytes),
        "device.cards": detected(len(setup.cards) or 1, "measured in this run"),
    }


def measure_device(plan: DevicePlan, writer: Writer, progress: Progress) -> None:
    """Run the cases into a record. Samples are written as they come, and summarised however the run ends."""
    record, setup = writer.record, plan.setup
    known = {key: condition for key, condition in record.conditions.items() if condition.value is not None}
    record.conditions = record.conditions | _conditions(plan) | known | setup.device.conditions
    record.methods |= DEVICE_METHODS
    record.simulated |= setup.device.simulated
    record.warnings += plan.notices
    writer.checkpoint()
    samples: list[CaseSamples] = []

    def keep(sample: CaseSamples) -> None:
        if not samples:
            writer.append(SETUP_FILE, msgspec.json.encode(setup) + b"\n")
        writer.append(SAMPLES_FILE, msgspec.json.encode(sample) + b"\n")
        samples.append(sample)

    try:
        run_cases(setup, keep, progress)
    finally:
        if samples:
            summarise(setup, samples, plan.threshold).add_to(record)
            writer.checkpoint()
    if not any(sample.times_s for sample in samples):
        raise RoofcalError(f"no case ran on the {setup.device.name}: {samples[0].skipped}. Check the torch install.")
