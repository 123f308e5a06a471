"""Separate prefill and decode pools, each as a plain deployment whose replicas are the pool's workers."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.errors import InputError

SIZES = ("tp", "ep", "attention_dp")
WORKERS = ("prefill_workers", "decode_workers")
PREFILL_SIZES, DECODE_SIZES = (tuple(f"{pool}_{size}" for size in SIZES) for pool in ("prefill", "decode"))
_ONE_POOL = dict.fromkeys((*WORKERS, *PREFILL_SIZES))


def merge_sizes(values: Mapping[str, Any], name: Callable[[str], str]) -> dict[str, Any]:
    """Turn the pools' flags or columns into fields of Deployment. `name` gives a field's flag or column.

    `tp`, `ep` and `attention_dp` hold for a pool that has no value of its own, and become the decode pool's.
    """
    merged = {key: value for key, value in values.items() if key not in DECODE_SIZES}
    given = [key for key in (*WORKERS, *PREFILL_SIZES, *DECODE_SIZES) if values.get(key)]
    if not given:
        return merged
    if missing := [name(key) for key in WORKERS if key not in given]:
        raise InputError(f"{name(given[0])} describes separate prefill and decode pools. Add {' and '.join(missing)}.")
    for size, prefill, decode in zip(SIZES, PREFILL_SIZES, DECODE_SIZES, strict=True):
        merged[size] = values.get(decode) or values.get(size)
        merged[prefill] = values.get(prefill) or values.get(size) or (values.get(decode) and 1)
    return merged


def decode_pool(deployment: Deployment) -> Deployment:
    return replace(deployment, replicas=deployment.decoders, **_ONE_POOL)


def prefill_pool(deployment: Deployment) -> Deployment:
    """The workers that prefill. A stated batch limit and KV cache size hold only for those that decode."""
    if not deployment.prefill_workers:
        return deployment
    sizes = {size: getattr(deployment, f"prefill_{size}") or getattr(deployment, size) for size in SIZES}
    workers = deployment.replicas * deployment.prefill_workers
    return replace(deployment, replicas=workers, max_batch=None, kv_tokens=None, **sizes, **_ONE_POOL)


def pools(deployment: Deployment) -> dict[str, Deployment]:
    """Each pool, by the prefix of its fields. Without separate pools, that is the deployment itself."""
    if not deployment.prefill_workers:
        return {"": deployment}
    return {"prefill_": prefill_pool(deployment), "decode_": decode_pool(deployment)}
