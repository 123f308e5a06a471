"""Which experts each token goes to. It is drawn ahead of the timing, so that the bytes that a case reads are known."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    """Consecutive runs of rows, one for each expert, in the form that each kernel takes."""

    spans: list[tuple[int, int, int]]  # expert, first row and end row, for those that have rows
    ends: Tensor  # every expert's end row
    tile_rows: int
    tiles: Tensor  # the spans, cut into tiles of at most `tile_rows`


class Routing(NamedTuple):
    """Each token is copied to one row for each of its experts, and the rows are sorted by expert."""

    groups: Groups
    experts: Tensor  # [tokens, active experts]
    rows: Tensor  # the same shape: where each copy lies
    tokens: Tensor  # the token of each row


def group_rows(counts: list[int], device: torch.device) -> Groups:
    ends = list(accumulate(counts))
    spans = [(expert, end - count, end) for expert, (count, end) in enumerate(zip(counts, ends, strict=True)) if count]
    mean = ends[-1] / len(spans)
    size = 16 if mean <= 16 else 64 if mean <= 128 else 128
    tiles = [(expert, row, min(row + size, end)) for expert, first, end in spans for row in range(first, end, size)]
    on_device = (torch.tensor(numbers, dtype=torch.int32).to(device) for numbers in (ends, tiles))
    return Groups(spans, next(on_device), size, next(on_device))


def draw_routing(tokens: int, active: int, reached: int, experts: int, device: torch.device) -> Routing:
    """Uniformly at random among the first `reached` experts, each of which gets at least one token.

    Equal loads would fill the tiles more neatly than a router does. The draw is the same in every case of one size.
    """
    scores = torch.rand(tokens, reached, generator=torch.Generator().manual_seed(tokens))
    scores[torch.arange(reached) // active, torch.arange(reached)] = 2
    chosen = scores.topk(active).indices
    order = chosen.flatten().argsort(stable=True)
    groups = group_rows(chosen.flatten().bincount(minlength=experts).tolist(), device)
    return Routing(groups, chosen.to(device), order.argsort().view_as(chosen).to(device), (order // active).to(device))
