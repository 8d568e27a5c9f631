"""The portable forward: one program for each query tile of each head."""

import triton
import triton.language as tl

from flexattn.templates.common.rows import load_rows, store_rows
from flexattn.templates.common.schedule import (
    are_adjacent,
    entry_after,
    entry_at,
    kv_slice_of,
    locate,
    row_tile_of,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import finish_rows, softmax_step, tile_scores


@triton.jit
def attention_forward(
    query, key, value, out, stats, sizes, walk, plan, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    b, h, rank = locate(tl.program_id(0), walk)
    row_tile = row_tile_of(plan, b, h, rank)
    visits, masked_count, count = visits_of(plan, walk, b, h, row_tile)
    site = site_of(sizes, b, h)
    kv_b, kv_h = kv_slice_of(sizes, b, h)
    q = row_tile * TILE_Q + tl.arange(0, TILE_Q)
    queries = load_rows(query, b, h, row_tile * TILE_Q, sizes[2], TILE_Q, True)

    peak = tl.full([TILE_Q], float("-inf"), tl.float32)
    total = tl.zeros([TILE_Q], tl.float32)
    result = tl.zeros([TILE_Q, value[6]], tl.float32)
    # Each entry is read one turn ahead, which lets the compiler prefetch the tiles it names.
    entry = entry_at(visits, 0)
    adjacent = are_adjacent(visits, masked_count, count)
    for plain in tl.static_range(2):
        for position in range(masked_count if plain else 0, count if plain else masked_count):
            first = (entry >> 1) * TILE_KV
            keys = load_rows(key, kv_b, kv_h, first, sizes[3], TILE_KV, not plain)
            # Loaded this early, the values never reuse the keys' shared memory. ptxas 12.8 miscompiles the wgmma
            # descriptors of an address that is read with two different swizzles.
            values = load_rows(value, kv_b, kv_h, first, sizes[3], TILE_KV, not plain)
            product = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            kv = first + tl.arange(0, TILE_KV)
            scores = tile_scores(product, q[:, None], kv[None, :], entry, site, context, MODS, not plain, False)
            weights, decay, peak, total = softmax_step(scores, peak, total, context, MODS)
            result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision=PRECISION)
            entry = entry_after(visits, position, entry, adjacent, plain == 1)

    factor = finish_rows(stats, q, peak, total, site, sizes[1], MODS)
    store_rows(out, result * factor[:, None], b, h, row_tile * TILE_Q, sizes[2])
