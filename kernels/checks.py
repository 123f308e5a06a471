"""Value checks: how far a kernel's whole result lies from a plain reference that is given the same inputs."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roofcal.kernels.kv_cache import KvCache
from roofcal.kernels.linear import Operand, relative_error, widened
from roofcal.kernels.routing import Groups, Routing
from roofcal.kernels.small_ops import PlainOps

# Rounding stays several times below these. A wrong layout or index gives errors near 1.
TOLERANCES = {"fp32": 2e-3, "bf16": 3e-2, "fp16": 1e-2, "fp8": 6e-2, "nvfp4": 6e-2}
# Two right quantisers round values near a midpoint in opposite directions, by a whole step of the format.
QUANTISER_TOLERANCES = TOLERANCES | {"nvfp4": 0.15}
_PROJECTED_COLUMNS = 64
_WORST_OVER_TYPICAL = 6.0  # among a million errors of rounding
_QUERY_STRIDE = 61  # of a prefill's checked tokens: one in every tile, at a different place in each


def worst(errors: Iterable[float]) -> float:
    """The largest, or NaN if there is one, which `max` could drop."""
    return float(np.max(list(errors)))


def chunks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows that take little memory in float64. Each starts on a tile of block scales."""
    step = max(1, 2 ** (19 if device.type == "cpu" else 23) // width // 128) * 128
    return (slice(start, start + step) for start in range(0, rows, step))


def product_error(result: Tensor, x: Operand, weight: Operand) -> float:
    """Check every element of `linear(x, weight)`, at a 64th of the product's cost.

    Each 64 columns of the result are summed with random signs, and so are the 64 rows of weights behind them. The
    error is the typical one, or a sixth of the worst, so that one bad tile is not averaged away.
    """
    n, device = len(weight.data), result.device
    signs = torch.randn(_PROJECTED_COLUMNS, device=device).sign().double()

    def project(rows: Tensor) -> Tensor:
        whole = F.pad(rows, (0, 0, 0, -len(rows) % len(signs))) if len(rows) % len(signs) else rows
        return signs @ whole.reshape(-1, len(signs), rows.shape[1])

    projected = torch.cat([project(widened(weight, rows)) for rows in chunks(n, weight.data.shape[1], device)])
    pairs = []
    for rows in chunks(len(result), max(n, projected.shape[1]), device):
        inputs = widened(x, rows).T
        # Each row is judged at its own size: in a prefill, the first tokens' are many times larger than the rest.
        sizes = inputs.norm(dim=0).clamp_min(1e-30)
        pairs.append(torch.stack([project(result[rows].double().T) * weight.global_scale, projected @ inputs]) / sizes)
    given, wanted = torch.cat(pairs, dim=2)
    errors = given - wanted
    largest = torch.maximum(errors.square().mean(), (errors.abs().max() / _WORST_OVER_TYPICAL) ** 2)
    return float((largest / wanted.square().mean()).sqrt())


def grouped_error(result: Tensor, x: Operand, weights: Operand, groups: Groups) -> float:
    return worst(
        product_error(result[first:end], x._replace(data=x.data[first:end]), weights.expert(expert))
        for expert, first, end in groups.spans
    )


def attention_error(result: Tensor, queries: Tensor, kv: KvCache, context: int) -> float:
    """The worst error of any sequence and head, against softmax(QK')V in float32. A prefill's tokens are sampled."""
    batch, tokens, heads, width = queries.shape
    kv_heads, device = kv.keys.shape[1], queries.device
    checked = torch.arange((tokens - 1) % _QUERY_STRIDE, tokens, _QUERY_STRIDE, device=device)
    hidden = torch.arange(context, device=device) > (checked + context - tokens)[:, None]
    step, errors = max(1, 2**25 // (context * kv_heads * width)), []
    for sequences in (slice(start, start + step) for start in range(0, batch, step)):
        keys, values = kv.read(sequences, 0, context)
        asked = torch.unflatten(queries[sequences, checked].float(), 2, (kv_heads, -1)) * kv.score_scale
        weights = torch.einsum("btkgd,bckd->bkgtc", asked, keys).masked_fill_(hidden, -torch.inf).softmax(4)
        wanted = torch.einsum("bkgtc,bckd->btkgd", weights, values).flatten(2, 3)
        given = result.view(batch, tokens, heads, -1)[sequences, checked]
        errors.append(((given - wanted).norm(dim=3) / wanted.norm(dim=3)).max())
    return float(torch.stack(errors).max())


class CheckedOps(PlainOps):
    """Runs `ops`, and adds to `errors` how far each result lies from the plain operation in float64."""

    def __init__(self, ops: PlainOps, device: torch.device) -> None:
        super().__init__(device)
        self._ops, self._plain, self.errors = ops, PlainOps(device), list[float]()

    def _rows(self, of: Tensor) -> Iterator[slice]:
        return chunks(len(of), of.shape[1], of.device)

    def _compare(self, result: Operand, rows: slice, wanted: Operand) -> None:
        self.errors.append(relative_error(widened(result, rows), widened(wanted)))

    def operand(self, values: Tensor, dtype: str) -> Operand:
        result = self._ops.operand(values, dtype)
        for rows in self._rows(values) if result.data is not values else ():
            self._compare(result, rows, self._plain.operand(values[rows].double(), dtype))
        return result

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, dtype: str, scale: float = 1.0
    ) -> tuple[Tensor, Operand]:
        summed, normed = self._ops.add_norm(update, residual, weight, dtype, scale)
        for rows in self._rows(update):
            wanted = self._plain.add_norm(update[rows].double(), residual[rows].double(), weight.double(), dtype, scale)
            self.errors.append(relative_error(summed[rows], wanted[0]))
            self._compare(normed, rows, wanted[1])
        return summed, normed

    def silu_gate(self, gate_up: Tensor, dtype: str, scale: float = 1.0) -> Operand:
        result = self._ops.silu_gate(gate_up, dtype, scale)
        for rows in self._rows(gate_up):
            self._compare(result, rows, self._plain.silu_gate(gate_up[rows].double(), dtype, scale))
        return result

    def rotate_and_cache(self, qkv: Tensor, angles: Tensor, kv: KvCache, start: int, scale: float = 1.0) -> Tensor:
        queries = self._ops.rotate_and_cache(qkv, angles, kv, start, scale)
        batch, count = queries.shape[:2]
        pages = (kv.keys.new_empty(batch, kv.keys.shape[1], count, kv.keys.shape[3]) for _ in range(2))
        scratch = KvCache(next(pages), next(pages), torch.arange(batch, device=qkv.device)[:, None], kv.score_scale)
        wanted = self._plain.rotate_and_cache(qkv.double(), angles[start:].double(), scratch, 0, scale)
        written = zip(kv.read(slice(None), start, start + count), scratch.read(slice(None), 0, count), strict=True)
        self.errors += [relative_error(*pair) for pair in ((queries, wanted), *written)]
        return queries

    def combine(self, outputs: Tensor, logits: Tensor, routing: Routing) -> Tensor:
        result = self._ops.combine(outputs, logits, routing)
        for rows in self._rows(result):
            part = routing._replace(experts=routing.experts[rows], rows=routing.rows[rows])
            self.errors.append(relative_error(result[rows], self._plain.combine(outputs, logits[rows].double(), part)))
        return result
