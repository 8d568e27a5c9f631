"""How a kernel reads the work list. An item is one row tile of one head, and lists the column tiles to visit.

Rows are queries in the forward and for dq, and keys for dk and dv.

    sizes  (batch, heads, q_len, kv_len, kv batch, query heads for each kv head, what the alignment adds to q,
            how many (batch entry, query head) pairs read each slice of K and V)
    walk   (row tiles, column tiles, batch * heads on the rows' side, those heads, how many heads share the L2 cache,
            whether the last column tile overhangs, the first row tile whose every visit needs bounds)
    plan   (counts, entries, order, batch stride, head stride): see `planning.Plan`; absent when there is no mask

An entry is twice a column tile's number, plus one if `mask_mod` applies there. Entries that need a mask or bounds
come first, so that the others run in a loop that has neither.
"""

import triton
import triton.language as tl


@triton.jit
def locate(item, walk):
    """An item's batch entry, head and rank by weight. Heavy tiles go first, within heads that fit in L2 together."""
    row_tiles, _, slices, heads, together = walk[:5]
    first = item // (together * row_tiles) * together
    rest = item - first * row_tiles
    count = tl.minimum(together, slices - first)
    rank = rest // count
    which = first + rest - rank * count
    b = which // heads
    return b, which - b * heads, rank


@triton.jit
def row_tile_of(plan, b, h, rank):
    if len(plan) > 1:
        rank = tl.load(plan[2] + (b * plan[3] + h * plan[4] + rank)).to(tl.int32)
    return rank


@triton.jit
def visits_of(plan, walk, b, h, row_tile):
    """A handle for `entry_at`, the number of masked entries, and the number of all."""
    if len(plan) > 1:
        row = tl.cast(b * plan[3] + h * plan[4] + row_tile, tl.int64)
        return (plan[1] + row * (walk[1] + 1),), tl.load(plan[0] + 2 * row), tl.load(plan[0] + 2 * row + 1)
    else:
        return (walk[1] - 1, 0), tl.where(row_tile >= walk[6], walk[1], walk[5]), walk[1]


@triton.jit
def entry_at(visits, position):
    """The position may be one past the last, and then the result means nothing."""
    if len(visits) == 1:
        return tl.load(visits[0] + position).to(tl.int32)
    else:
        return 2 * (visits[0] - position)


@triton.jit
def are_adjacent(visits, masked_count, count):
    """Whether the unmasked tiles follow one another, as under most masks they do."""
    last = tl.maximum(count - 1, masked_count)
    return entry_at(visits, last) - entry_at(visits, masked_count) == 2 * (last - masked_count)


@triton.jit
def entry_after(visits, position, entry, adjacent, PLAIN: tl.constexpr):
    """A pipelined loop waits for this before it can prefetch, so among adjacent tiles the read is left out."""
    if PLAIN and len(visits) == 1:
        listed = tl.load(visits[0] + position + 1, mask=not adjacent).to(tl.int32)
        return tl.where(adjacent, entry + 2, listed)
    elif len(visits) == 1:
        return entry_at(visits, position + 1)
    else:
        # Were this linear in the position, the compiler would keep a running pointer for each load, and spill them.
        return tl.maximum(entry - 2, 0)


@triton.jit
def site_of(sizes, b, h):
    return b, h, sizes[2], sizes[3], sizes[6]


@triton.jit
def kv_slice_of(sizes, b, h):
    """The batch entry and head of K and V that a query head reads."""
    return tl.minimum(b, sizes[4] - 1), h // sizes[5]


@triton.jit
def reader_of(sizes, kv_b, kv_h, number):
    return kv_b + number // sizes[5], kv_h * sizes[5] + number % sizes[5]
