"""From the text of `--gpu`, `--model` and their neighbours to the deployment that they name."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from roofcal.calibration.model.memory import check_deployment
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import default_kv_dtype, parse_dtype, parse_kv_dtype, supports
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.specs.gpus import DataSheet, find_gpu, gpu_from_sheet
from roofcal.calibration.specs.hf_config import dtype_from_config, shape_from_config
from roofcal.calibration.specs.models import PRESETS, find_preset, preset_dtype
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers.documents import read_document
from roofcal.results.readers.quantities import parse_count

MOST_TP = 128
MOST_REPLICAS = 100_000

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
    """A card of the table, or the user's own from a JSON file of its data sheet."""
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
            f"{path} is not a card's data sheet: {str(error)[:200]}. It needs at least"
            ' {"tflops": {"bf16": 989}, "bandwidth_gb_s": 3350, "memory_gb": 80}.'
        ) from None


def _read_model(config_path: Path, name: str, quant_path: Path | None) -> tuple[ModelShape, str | None]:
    config: dict[str, Any] = read_document(config_path)
    shape = shape_from_config(config, name)
    if quant_path and quant_path.is_file():
        config["quantization_config"] = read_document(quant_path).get("quantization") or True
    return shape, dtype_from_config(config)


def _local_model(path: Path) -> tuple[ModelShape, str | None]:
    config_path = path / "config.json" if os.path.isdir(path) else path
    if config_path.name != "config.json":
        return _read_model(config_path, config_path.stem, None)
    return _read_model(config_path, config_path.absolute().parent.name, config_path.with_name(_QUANT_CONFIG))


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


def checkpoint_dtype(shape: ModelShape, hint: str | None, gpu: Gpu) -> str:
    """The precision to assume when the user gives none."""
    if hint is None:
        raise InputError(f"{shape.name} is quantised in a way that is not known. Give its precision with --dtype.")
    return "fp16" if hint == "bf16" and not supports(gpu, hint) else hint


def resolve_deployment(
    *,
    gpu: str | Gpu | None,
    model: str | ModelShape | None,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    tp: str | int | None = None,
    replicas: str | int | None = None,
    engine: str | None = None,
    max_batch: str | int | None = None,
    kv_tokens: str | int | None = None,
    chunked_prefill: bool | None = None,
) -> Deployment:
    """A deployment that an engine could start with. Whether it fits in memory is left to `memory.require_fit`."""
    if gpu is None:
        raise InputError("no GPU was named. Add --gpu, such as --gpu h100.")
    if model is None:
        raise InputError("no model was named. Add --model, such as --model llama-3.1-8b.")
    card = gpu if isinstance(gpu, Gpu) else resolve_gpu(gpu)
    shape, hint = (model, "bf16") if isinstance(model, ModelShape) else resolve_model(model)
    weights = checkpoint_dtype(shape, hint, card) if dtype is None else parse_dtype(dtype)
    engine = None if engine is None else parse_engine(engine)
    deployment = Deployment(
        model=shape,
        gpu=card,
        dtype=weights,
        kv_dtype=default_kv_dtype(weights, engine) if kv_dtype in (None, "auto") else parse_kv_dtype(str(kv_dtype)),
        tp=1 if tp is None else parse_count(tp, "--tp", most=MOST_TP),
        replicas=1 if replicas is None else parse_count(replicas, "--replicas", most=MOST_REPLICAS),
        engine=engine,
        max_batch=None if max_batch is None else parse_count(max_batch, "--max-batch", most=10**6),
        kv_tokens=None if kv_tokens is None else parse_count(kv_tokens, "--kv-tokens"),
        chunked_prefill=chunked_prefill,
    )
    check_deployment(deployment)
    return deployment
