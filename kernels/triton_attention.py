# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Decode attention over a paged KV cache in 16 bits or fp8, grouped-query or latent. Importing this needs Triton.

It is built to be bound by memory. A program serves all the query heads of one KV head, so the cache is read once. It
loads one tile while it works on the last. The context is split among programs until every multiprocessor has several,
and a second kernel merges their results.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from roofcal.kernels.kv_cache import KvCache

WARPS, STAGES = 4, 5  # looking up the block table takes stages too: with fewer, no tile loads while another is used
_TILE_BYTES = 2**15
_MOST_TILE_TOKENS = 64  # with more, an fp8 cache takes all 255 registers
_FEWEST_ROWS = 16  # of a tensor core's product
_MOST_SPLITS = 64
_LONG_SPLIT = 1024  # tokens, beside which a split's own results are no traffic to speak of
_MERGED_COLUMNS = 64


@triton.jit
def _load(pointers, rows_inside, columns, WIDTH: tl.constexpr):
    return tl.load(
        pointers[:, None] + columns[None, :], mask=rows_inside[:, None] & (columns < WIDTH)[None, :], other=0.0
    )


@triton.jit(do_not_specialize=["context", "split_tiles", "table_width"])
def attend_split(
    queries,
    keys,
    values,
    table,
    out,
    log_sums,
    context,
    split_tiles,
    table_width,
    SCORE_SCALE: tl.constexpr,
    VALUE_SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program for each sequence, split of its context, and ROWS query heads of a KV head.

    A key is WIDTH + ROPE wide. With ROPE above 0 the cache is latent: a key's first WIDTH elements are also its value.
    """
    blocks: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    kv_head, split, sequence = tl.program_id(0) // blocks, tl.program_id(1), tl.program_id(2).to(tl.int64)
    members = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    heads, real = (sequence * KV_HEADS + kv_head) * GROUP + members, members < GROUP
    columns = tl.arange(0, COLUMNS)
    query = _load(queries + heads * (WIDTH + ROPE), real, columns, WIDTH)
    if keys.dtype.element_ty.is_fp8():  # one instruction widens fp8 to fp16, and none to bf16
        query = query.to(tl.float16)
    if ROPE > 0:
        rope_columns = tl.arange(0, ROPE)
        rope_query = _load(queries + heads * (WIDTH + ROPE) + WIDTH, real, rope_columns, ROPE).to(query.dtype)

    highest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    # A tile is whole pages, so all of a token's address but its page is worked out ahead of the loop.
    tokens = tl.arange(0, TILE)
    entries = table + sequence * table_width + tokens // PAGE
    in_page = (kv_head * PAGE + tokens % PAGE) * (WIDTH + ROPE)
    first = split * split_tiles
    for tile in range(first, tl.minimum(first + split_tiles, tl.cdiv(context, TILE))):
        seen = tokens < context - tile * TILE
        pages = tl.load(entries + tile * (TILE // PAGE), mask=seen, other=0).to(tl.int64)
        slots = pages * (KV_HEADS * PAGE * (WIDTH + ROPE)) + in_page
        key = _load(keys + slots, seen, columns, WIDTH).to(query.dtype)
        scores = tl.dot(query, tl.trans(key))
        if ROPE > 0:
            rope_key = _load(keys + slots + WIDTH, seen, rope_columns, ROPE).to(query.dtype)
            scores, value = tl.dot(rope_query, tl.trans(rope_key), scores), key
        else:
            value = _load(values + slots, seen, columns, WIDTH).to(query.dtype)
        scores = tl.where(seen[None, :], scores * SCORE_SCALE, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), value, mixed * decay[:, None])
        highest = raised

    results = heads * tl.num_programs(1) + split
    mixed = (mixed * (VALUE_SCALE / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + results[:, None] * WIDTH + columns[None, :], mixed, mask=real[:, None] & (columns < WIDTH)[None, :])
    tl.store(log_sums + results, highest + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(parts, log_sums, out, splits, WIDTH: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """Average one head's splits, each weighted by its share of the softmax's sum."""
    head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    results, real = head * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    logs = tl.load(log_sums + results, mask=real, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(_load(parts + results * WIDTH, real, columns, WIDTH) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * WIDTH + columns, mixed.to(out.dtype.element_ty), mask=columns < WIDTH)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def tiles_per_split(context: int, programs: int, tile: int, multiprocessors: int) -> int:
    """Short splits only to give each multiprocessor two programs; long ones to shorten the last wave."""
    to_fill = cdiv(2 * multiprocessors, programs)
    to_balance = min(cdiv(16 * multiprocessors, programs), context // _LONG_SPLIT)
    return int(cdiv(context, min(max(to_fill, to_balance), _MOST_SPLITS) * tile))


def constants(heads: int, kv: KvCache) -> dict[str, float]:
    """The compile-time arguments of `attend_split`."""
    _, kv_heads, page, key_width = kv.keys.shape
    width, group = kv.values.shape[3], heads // kv_heads
    token_bytes = next_power_of_2(width) * kv.keys.itemsize * (1 if key_width > width else 2)
    return {
        "SCORE_SCALE": kv.score_scale * kv.unit * math.log2(math.e),
        "VALUE_SCALE": kv.unit,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "WIDTH": width,
        "ROPE": key_width - width,
        "PAGE": page,
        "ROWS": min(max(next_power_of_2(group), _FEWEST_ROWS), 32),
        "COLUMNS": next_power_of_2(width),
        "TILE": max(min(_TILE_BYTES // token_bytes, _MOST_TILE_TOKENS), page),
    }


def attend_paged(queries: Tensor, kv: KvCache, context: int) -> Tensor:
    """One token's queries, [batch, heads, key width], over the first `context` tokens. Returns [batch, width]."""
    batch, heads, _ = queries.shape
    fixed, width = constants(heads, kv), kv.values.shape[3]
    blocks = fixed["KV_HEADS"] * cdiv(fixed["GROUP"], fixed["ROWS"])
    split_tiles = tiles_per_split(context, batch * blocks, int(fixed["TILE"]), _multiprocessors(queries.device))
    splits = cdiv(context, split_tiles * fixed["TILE"])
    out = queries.new_empty(batch, heads * width)
    log_sums = queries.new_empty(batch, heads, splits, dtype=torch.float32)
    parts = out if splits == 1 else log_sums.new_empty(batch, heads, splits, width)
    tensors = queries, kv.keys, kv.values, kv.table, parts, log_sums
    warps = WARPS * (2 if fixed["ROWS"] * width > 2**13 else 1)  # so that the accumulator stays in registers
    attend_split[blocks, splits, batch](
        *tensors, context, split_tiles, kv.table.shape[1], **fixed, num_warps=warps, num_stages=STAGES
    )
    if splits > 1:
        grid = batch * heads, cdiv(width, _MERGED_COLUMNS)
        merge_splits[grid](parts, log_sums, out, splits, width, next_power_of_2(splits), _MERGED_COLUMNS)
    return out
