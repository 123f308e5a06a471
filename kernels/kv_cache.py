"""One layer's KV cache, as pages and a block table."""

from typing import NamedTuple

import torch
from torch import Tensor

from roofcal.calibration.specs.deployment import ModelShape
from roofcal.kernels.linear import FLOATS, FP8_GAIN, to_fp8

PAGE_TOKENS = 16  # vLLM's default block size


class KvCache(NamedTuple):
    """Keys and values are [pages, KV heads, tokens, width]. A contiguous cache has one page for each sequence.

    A latent cache has one head, and its values are a view of the front of its keys.
    """

    keys: Tensor
    values: Tensor
    table: Tensor  # [batch, pages of a sequence]
    score_scale: float

    @property
    def unit(self) -> float:
        """The value of a stored 1."""
        return 1 / FP8_GAIN if self.keys.dtype == torch.float8_e4m3fn else 1.0

    def _slots(self, sequences: slice, start: int, end: int) -> tuple[Tensor | slice, ...]:
        """An index that gives [sequences, tokens, KV heads, width]."""
        positions, page = torch.arange(start, end, device=self.table.device), self.keys.shape[2]
        return self.table[sequences, positions // page].long(), slice(None), positions % page

    def read(self, sequences: slice, start: int, end: int) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, as float32 [sequences, tokens, KV heads, width]."""
        slots = self._slots(sequences, start, end)
        return self.keys[slots].float().mul_(self.unit), self.values[slots].float().mul_(self.unit)

    def write(self, keys: Tensor, values: Tensor, start: int) -> None:
        """Store [batch, tokens, KV heads, width] from position `start`."""
        end = start + keys.shape[1]
        for pages, new in ((self.keys, keys), (self.values, values)):
            stored = new if self.unit == 1 else to_fp8(new)
            if self.table.shape[1] == 1:
                pages[:, :, start:end] = stored.transpose(1, 2)
            else:
                pages[self._slots(slice(None), start, end)] = stored.to(pages.dtype)


def random_caches(
    shape: ModelShape, batch: int, capacity: int, dtype: str, count: int, device: torch.device, *, paged: bool
) -> list[KvCache]:
    """`count` copies of a full cache. Pages lie in random order, as they do in a server that has run for a while."""
    page = PAGE_TOKENS if paged else capacity
    pages = batch * -(-capacity // page)
    table = torch.randperm(pages) if pages > batch else torch.arange(pages)
    table = table.view(batch, -1).int().to(device)

    def stored(heads: int, width: int) -> Tensor:
        first = torch.randn(pages, heads, page, width, dtype=FLOATS.get(dtype, torch.float16), device=device)
        first = to_fp8(first) if dtype == "fp8" else first
        return first.view(torch.uint8).expand(count, -1, -1, -1, -1).contiguous().view(first.dtype)

    if shape.kv_lora_rank:
        keys = stored(1, shape.kv_lora_rank + shape.qk_rope_head_dim)
        values = keys[..., : shape.kv_lora_rank]
    else:
        keys, values = stored(shape.kv_heads, shape.head_dim), stored(shape.kv_heads, shape.head_dim)
    return [KvCache(*pair, table, shape.head_dim**-0.5) for pair in zip(keys, values, strict=True)]
