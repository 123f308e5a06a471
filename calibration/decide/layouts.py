"""How a model is split among GPUs: the sizes that an answer shows, and those that a plan searches."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from msgspec import Struct, structs

from roofcal.calibration.model import counts
from roofcal.calibration.model.network import nvlink_gpus
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of

TP_SIZES = (1, 2, 4, 8)
_WIDE_SIZES = (16, 32, 64)
_MOST_SPLIT_HEADS = 16  # beyond this many GPUs, only DP attention is tried
_STAGES = (2, 4, 8)
_MOST_GPUS = 64
# Stages and further nodes cost latency and buy memory, so they are tried only while the weights would take over
# this share of the memory of half as many GPUs.
_CROWDED = 0.25


class LayoutSizes(Struct, frozen=True, kw_only=True):
    """The sizes beside `tp` and `replicas`. With separate pools, `tp`, `ep` and `attention_dp` are for decode."""

    ep: int = 1
    attention_dp: int = 1
    pp: int = 1
    prefill_workers: int | None = None
    decode_workers: int | None = None
    prefill_tp: int | None = None
    prefill_ep: int | None = None
    prefill_attention_dp: int | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return {name: value for name, value in structs.asdict(self).items() if isinstance(value, int)}


def worker_sizes(base: Deployment, fixed: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Yield the `tp`, `ep`, `attention_dp` and `pp` of each layout to try. `fixed` has those that the user chose."""
    weights_gpus = counts.stored_weight_bytes(base.model, base.dtype) / base.gpu.memory_bytes

    def is_worth(gpus: int) -> bool:
        return weights_gpus < gpus <= _MOST_GPUS and weights_gpus > _CROWDED * gpus / 2

    splits_further = "pp" in engine_of(base.engine).command.flags
    wide = [tp for tp in _WIDE_SIZES if splits_further and is_worth(tp)]
    spanned = [size for name in ("ep", "attention_dp") for size in fixed.get(name, ())]
    for tp in fixed.get("tp") or sorted({*TP_SIZES, *wide, *spanned}):
        if "tp" not in fixed and any(tp % size for size in spanned):
            continue
        stages = fixed.get("pp") or [1, *(pp for pp in _STAGES if splits_further and is_worth(tp * pp))]
        for pp, (ep, ranks) in product(stages, _mixture_sizes(base, tp, fixed) if splits_further else [(1, 1)]):
            chosen = "tp" in fixed or tp in spanned
            fits_nvlink = pp == 1 or "pp" in fixed or tp <= nvlink_gpus(base.gpu)  # stages are the cheaper way across
            if chosen or (fits_nvlink and tp // ranks <= _MOST_SPLIT_HEADS):
                yield {"tp": tp, "ep": ep, "attention_dp": ranks, "pp": pp}


def _mixture_sizes(base: Deployment, tp: int, fixed: Mapping[str, Sequence[int]]) -> list[tuple[int, int]]:
    """The sizes of EP and DP attention that every engine can start: neither, whole experts, or DP attention too."""
    experts = base.model.experts
    usual = [(1, 1), (tp, 1), (tp, tp)] if experts and experts % tp == 0 else [(1, 1)]
    pairs = (product(fixed.get("ep", [ep]), fixed.get("attention_dp", [ranks])) for ep, ranks in usual)
    return list(dict.fromkeys(pair for group in pairs for pair in group))
