# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""The Triton kernels: a streaming read, and a decoder's small operations at one launch each.

Offsets are 64-bit, as a long prefill's activations pass 2^31 elements. Widths are compile-time constants, so that
masks keep the loads 128 bits wide.
"""

import triton
import triton.language as tl


@triton.jit
def read_sum(source, sums, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    """Each program sums BLOCK x STEPS floats. The sum is stored because a load that is not used is compiled away."""
    program = tl.program_id(0).to(tl.int64)
    start = source + program * (BLOCK * STEPS) + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for step in tl.static_range(STEPS):
        total += tl.load(start + step * BLOCK)
    tl.store(sums + program, tl.sum(total, 0))


@triton.jit
def _store(pointers, values, mask, GAIN: tl.constexpr):
    """GAIN is that of an fp8 output, or 0."""
    if GAIN > 0:
        values = tl.minimum(tl.maximum(values * GAIN, -448.0), 448.0)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def add_norm(
    update,
    residual,
    weight,
    summed,
    normed,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPSILON: tl.constexpr,
    GAIN: tl.constexpr,
    SCALE: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    total = tl.load(update + at, mask=inside, other=0.0).to(tl.float32) * SCALE
    total += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    _store(summed + at, total, inside, 0)
    _store(normed + at, total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + EPSILON) * gains, inside, GAIN)


@triton.jit
def silu_gate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GAIN: tl.constexpr, SCALE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * (2 * WIDTH) + columns, mask=inside, other=0.0).to(tl.float32) * SCALE
    up = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + columns, mask=inside, other=0.0).to(tl.float32) * SCALE
    _store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside, GAIN)


@triton.jit
def _rotate(source, target, cos, sin, mask, HALF: tl.constexpr, GAIN: tl.constexpr):
    first = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=mask, other=0.0).to(tl.float32)
    _store(target, first * cos - second * sin, mask, GAIN)
    _store(target + HALF, second * cos + first * sin, mask, GAIN)


@triton.jit(do_not_specialize=["start", "tokens", "page", "table_width"])
def rotate_and_cache(
    qkv,
    angles,
    queries,
    keys,
    values,
    table,
    start,
    tokens,
    page,
    table_width,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    GAIN: tl.constexpr,
    SCALE: tl.constexpr,
):
    """One program for each token and KV head. `tokens` is the number of new ones in each sequence."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = start + row % tokens
    lanes = tl.arange(0, HALF_BLOCK)[None, :]
    inside = lanes < HALF
    cos = tl.load(angles + position * (2 * HALF) + lanes, mask=inside, other=0.0).to(tl.float32) * SCALE
    sin = tl.load(angles + position * (2 * HALF) + HALF + lanes, mask=inside, other=0.0).to(tl.float32) * SCALE
    source = qkv + row * ((GROUP + 2) * KV_HEADS * 2 * HALF)

    members = tl.arange(0, GROUP_BLOCK)[:, None]
    at = (head * GROUP + members) * (2 * HALF) + lanes
    _rotate(
        source + at, queries + row * (GROUP * KV_HEADS * 2 * HALF) + at, cos, sin, inside & (members < GROUP), HALF, 0
    )

    page_number = tl.load(table + row // tokens * table_width + position // page).to(tl.int64)
    slot = ((page_number * KV_HEADS + head) * page + position % page) * (2 * HALF) + lanes
    key = source + (GROUP * KV_HEADS + head) * (2 * HALF) + lanes
    _rotate(key, keys + slot, cos, sin, inside, HALF, GAIN)
    for part in tl.static_range(2):
        value = tl.load(key + (2 * KV_HEADS + part) * HALF, mask=inside).to(tl.float32)
        _store(values + slot + part * HALF, value * SCALE, inside, GAIN)


@triton.jit
def combine(
    outputs,
    logits,
    experts,
    rows,
    out,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    ACTIVE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sum a token's rows of `outputs`, weighted by the softmax of its experts' logits."""
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, ACTIVE_BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, inside = choices < ACTIVE, columns < WIDTH
    chosen = tl.load(experts + token * ACTIVE + choices, mask=real, other=0)
    scores = tl.load(logits + token * EXPERTS + chosen, mask=real, other=float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    at = tl.load(rows + token * ACTIVE + choices, mask=real, other=0)[:, None] * WIDTH + columns[None, :]
    parts = tl.load(outputs + at, mask=real[:, None] & inside[None, :], other=0.0).to(tl.float32)
    _store(out + token * WIDTH + columns, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), inside, 0)


@triton.jit
def to_fp8(source, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GAIN: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    _store(out + at, tl.load(source + at, mask=columns < WIDTH, other=0.0).to(tl.float32), columns < WIDTH, GAIN)


@triton.jit(do_not_specialize=["rows"])
def to_nvfp4(source, packed, scales, rows, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    """BLOCKS blocks of 16 values a program. The grid covers whole tiles of scales, whose padding is zeroed."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    real = (blocks < WIDTH // 16) & (row < rows)
    at = row * WIDTH + blocks[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = tl.load(source + at, mask=real[:, None], other=0.0).to(tl.float32)
    scale = tl.minimum(tl.maximum(tl.max(tl.abs(values), 1) / 6.0, 0.001953125), 448.0)
    scale = tl.where(real, scale, 0.0).to(tl.float8e4nv)
    size = tl.abs(values) / tl.where(real, scale.to(tl.float32), 1.0)[:, None]
    # The code of a size is the number of midpoints between 0, 0.5, 1, 1.5, 2, 3, 4 and 6 that it passes.
    codes = (size > 0.25).to(tl.int32) + (size > 0.75).to(tl.int32) + (size > 1.25).to(tl.int32)
    codes += (size > 1.75).to(tl.int32) + (size > 2.5).to(tl.int32) + (size > 3.5).to(tl.int32)
    codes += (size > 5.0).to(tl.int32) + (values < 0).to(tl.int32) * 8
    low, high = tl.split(tl.reshape(codes, [BLOCKS, 8, 2]))
    at = row * (WIDTH // 2) + blocks[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(packed + at, (low + 16 * high).to(tl.uint8), mask=real[:, None])

    tiles_across: tl.constexpr = (WIDTH + 63) // 64
    tiled = (row // 128 * tiles_across + blocks // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + blocks % 4
    tl.store(scales + tiled, scale, mask=blocks < 4 * tiles_across)
