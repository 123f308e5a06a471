"""The GPUs that a plan searches, and what each costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from roofcal.calibration.specs.deployment import Gpu
from roofcal.harness.resolve import resolve_gpu
from roofcal.results.errors import InputError

# USD a GPU-hour: the middle of the ranges that clouds' articles quoted (2.00-3.00, 2.60-3.80 and 4.00-6.50).
SAMPLE_PRICES = {"h100-sxm": 2.50, "h200-sxm": 3.20, "b200": 5.25}
SAMPLE_PRICES_NOTED = "2026-12"


@dataclass(frozen=True)
class Offer:
    gpu: Gpu
    name: str  # as typed, which for the user's own GPU is its file
    price: float
    sample: bool


def offers(gpus: Sequence[str], prices: Sequence[tuple[str, float]]) -> list[Offer]:
    """Prices name their GPUs, or there is one for each GPU in order, or one for all."""
    priced = [name for name, _ in prices if name]
    names = gpus or [*SAMPLE_PRICES, *priced]
    searched = {gpu.id: (gpu, name) for name in names for gpu in [resolve_gpu(name)]}
    values = [price for _, price in prices]
    if priced and len(priced) == len(prices):
        ids = [name if name in searched else resolve_gpu(name).id for name in priced]
    elif not priced and (len(values) <= 1 or (gpus and len(values) == len(searched))):
        ids, values = list(searched), values * len(searched) if len(values) == 1 else values
    else:
        raise InputError("--price does not say which GPU costs what. Write it like h100=2.50,h200=3.20.")
    if len(set(ids)) < len(ids):
        raise InputError("--price names one GPU twice. Keep one of its prices.")
    if stray := [name for name in ids if name not in searched]:
        raise InputError(f"--price names {stray[0]}, which --gpu leaves out. Add it there, or drop its price.")
    known = dict(zip(ids, values, strict=False))
    if unpriced := [name for name in searched if name not in known and name not in SAMPLE_PRICES]:
        raise InputError(f"{unpriced[0]} has no sample price. Add --price {unpriced[0]}=USD, for a GPU-hour.")
    return [
        Offer(gpu, name, known.get(gpu.id) or SAMPLE_PRICES[gpu.id], sample=gpu.id not in known)
        for gpu, name in searched.values()
    ]
