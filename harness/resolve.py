"""From the deployment flags to Facts: looking up the GPU and the model, in the tables, in files or on the hub."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from roofcal.calibration.model.memory import check_deployment
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.facts import CHECKPOINT, UNKNOWN, Facts, flag_of
from roofcal.calibration.specs.gpus import DataSheet, find_gpu, gpu_from_sheet
from roofcal.calibration.specs.hf_config import dtype_from_config, shape_from_config, with_modelopt
from roofcal.calibration.specs.models import PRESETS, find_preset, preset_dtype
from roofcal.calibration.specs.pools import merge_sizes
from roofcal.harness.flags.groups import DeploymentFlags
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers.documents import read_document

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_TIMEOUT_S = 5
# NVIDIA's ModelOpt checkpoints state their precision here, beside a config.json that says bf16.
_QUANT_CONFIG = "hf_quant_config.json"


def _as_path(text: str) -> Path | None:
    """The file or folder that the text names, or clearly means to name."""
    path = os.path.expanduser(text)
    meant = text.lower().endswith(".json") or text.startswith(("/", "./", "../", "~"))
    return Path(path) if "\0" not in text and (meant or os.path.exists(path)) else None


def resolve_gpu(text: str) -> Gpu:
    """A GPU of the table, or the user's own from a JSON file of its data sheet."""
    try:
        return find_gpu(text)
    except InputError:
        path = _as_path(text)
        if path is None:
            raise
    try:
        return gpu_from_sheet(msgspec.convert(read_document(path), DataSheet, strict=False), path.stem)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not a GPU's data sheet: {str(error)[:200]}. It needs at least"
            ' {"tflops": {"bf16": 989}, "bandwidth_gb_s": 3350, "memory_gb": 80}.'
        ) from None


def _read_model(config_path: Path, name: str, quant_path: Path | None) -> tuple[ModelShape, str | None]:
    config = read_document(config_path)
    if quant_path and quant_path.is_file():
        config = with_modelopt(config, read_document(quant_path))
    return shape_from_config(config, name), dtype_from_config(config)


def _local_model(path: Path) -> tuple[ModelShape, str | None]:
    config_path = path / "config.json" if os.path.isdir(path) else path
    prefix, named_config, _ = config_path.name.rpartition("config.json")  # X_config.json has X_hf_quant_config.json
    name = config_path.absolute().parent.name if config_path.name == "config.json" else config_path.stem
    return _read_model(config_path, name, config_path.with_name(prefix + _QUANT_CONFIG) if named_config else None)


def _hub_model(hub_id: str) -> tuple[ModelShape, str | None]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

    def fetch(filename: str) -> Path:
        return Path(hf_hub_download(hub_id, filename, etag_timeout=_HUB_TIMEOUT_S))

    try:
        config_path = fetch("config.json")
        try:
            quant_path = fetch(_QUANT_CONFIG)
        except EntryNotFoundError:
            quant_path = None
    except GatedRepoError:
        raise InputError(f"{hub_id} is gated on Hugging Face. Set HF_TOKEN, or pass its config.json.") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ from release to release
        cause = "has no such public model" if isinstance(error, RepositoryNotFoundError) else "did not give its config"
        hint = did_you_mean(hub_id.partition("/")[2], PRESETS)
        raise InputError(f"Hugging Face {cause}: {hub_id}. Pass its config.json or a preset. {hint}") from None
    return _read_model(config_path, hub_id, quant_path)


def resolve_model(text: str, *, download: bool = True) -> tuple[ModelShape, str | None]:
    """A preset, a config.json or its folder, or a Hugging Face id, with the precision of that checkpoint.

    The precision is None where the checkpoint is quantised in a way that is not known.
    """
    text = text.strip()
    path = _as_path(text) if text else None
    if path and os.path.isfile(path / "config.json"):
        return _local_model(path)
    if shape := find_preset(text):
        return shape, preset_dtype(text)
    if path:
        return _local_model(path)
    if download and _HUB_ID.fullmatch(text):
        return _hub_model(text)
    raise InputError(
        f"unknown model {text[:80]!r}. {did_you_mean(text[:80], PRESETS)} A config.json or a Hugging Face id works too."
    )


def model_facts(text: str, *, download: bool = True) -> Facts:
    shape, dtype = resolve_model(text, download=download)
    return Facts.declared(model=shape, **{CHECKPOINT: dtype or UNKNOWN})


def declared_facts(options: DeploymentFlags, resolved: Facts | None = None, *, names_suffice: bool = False) -> Facts:
    """What the flags say. `resolved` stands in for a GPU or a model that need not be looked up.

    Where `names_suffice`, nothing is downloaded, and a GPU or model that is neither known nor a file stays a name.
    """
    resolved = resolved or Facts()
    facts = Facts.declared(**merge_sizes({name: getattr(options, name) for name in DeploymentFlags.flags}, flag_of))
    for name, text in (("gpu", options.gpu), ("model", options.model)):
        if text is None or name in resolved:
            continue
        try:
            if name == "gpu":
                facts |= Facts.declared(gpu=resolve_gpu(text))
            else:
                facts |= model_facts(text, download=not names_suffice)
        except InputError:
            if not names_suffice or text.lower().endswith(".json"):
                raise
    return facts | resolved


def resolve_deployment(**flags: Any) -> Deployment:
    """A deployment that an engine could start with, from its flags as text or as Python values."""
    deployment = declared_facts(DeploymentFlags.parse(**flags)).deployment()
    check_deployment(deployment)
    return deployment
