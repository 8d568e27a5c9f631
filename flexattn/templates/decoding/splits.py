"""How the decoding kernel's programs share the work, and how their parts are merged.

The rows of a key head are its sequence's queries, each with all the query heads of the group. A tile of rows goes to
`splits` programs, which take the key tiles in turn, so that any run of visible tiles is shared evenly.

    sizes  as in `common.schedule`
    walk   (key heads, whether the alignment is bottom-right, the splits of a dense batch)
    table  as in `common.sequences`, for a packed batch or a paged cache; its last three fields are those below
    parts  what a program leaves if it is one of several: (unnormalised results, each row's maximum and total)
    share  (b, key head, tile of rows, split, splits, the number of the tile's first part)
"""

import triton
import triton.language as tl

from flexattn.runtime.options import MOST_SPLITS
from flexattn.templates.common.rows import whole_rows
from flexattn.templates.common.schedule import first_statistic
from flexattn.templates.common.scores import LOG2E, finish_rows
from flexattn.templates.common.sequences import (
    FIRST_STATE,
    KV_LEN,
    KV_START,
    Q_LEN,
    Q_START,
    field,
    lay_out,
    lengths_of,
    running_sum,
    sequence_at,
)

FIRST_PART = tl.constexpr(5)
FIRST_PROGRAM = tl.constexpr(6)
SPLITS = tl.constexpr(7)

MOST = tl.constexpr(MOST_SPLITS)
PAGES_AT_ONCE = tl.constexpr(1024)


@triton.jit
def tiles_of(table, b, group, TILES):
    """Of rows and of keys. The table's empty sequence stands in for those beyond it."""
    b = tl.minimum(b, table[1])
    return tl.cdiv(field(table, Q_LEN, b) * group, TILES[0]), tl.cdiv(field(table, KV_LEN, b), TILES[1])


@triton.jit
def check_pages(number, pages, keys):
    """One run of one sequence's entries. Those beyond its length may hold anything."""
    runs = tl.cdiv(keys[1] // pages[3], PAGES_AT_ONCE)
    b, entry = number // runs, number % runs * PAGES_AT_ONCE + tl.arange(0, PAGES_AT_ONCE)
    page = tl.load(pages[0] + b.to(tl.int64) * pages[1] + entry, mask=entry < keys[1] // pages[3], other=-1)
    fine = (entry * pages[3] >= tl.load(keys[0] + b)) | ((page >= -1) & (page < pages[2]))
    tl.device_assert(fine, "flexattn: page_table names a page that is not in the cache")


@triton.jit
def share_out(table, queries, keys, built, pages, sizes, TILES, CHUNK: tl.constexpr):
    """The first program fills the table, and meanwhile any others check the `pages`, which `attend` describes.

    Sequences get the `budget` of parts in proportion to their work.
    """
    if len(pages) > 1:
        if tl.program_id(0) > 0:
            check_pages(tl.program_id(0) - 1, pages, keys)
            return
    group, budget, fewest_tiles = sizes
    lay_out(table, queries, keys, built, TILES, False, CHUNK)
    tl.debug_barrier()
    work = tl.full([], 0, tl.int64)
    parts, programs = work, work
    for first in range(0, table[1] + 1, CHUNK):
        rows, columns = tiles_of(table, first + tl.arange(0, CHUNK), group, TILES)
        work += tl.sum(rows * columns, 0)
    for first in range(0, table[1] + 1, CHUNK):
        b = first + tl.arange(0, CHUNK)
        rows, columns = tiles_of(table, b, group, TILES)
        splits = tl.minimum(columns * budget // tl.maximum(work, 1), tl.minimum(columns // fewest_tiles, MOST))
        splits = tl.maximum(splits, 1)
        first_part, parts = running_sum(tl.where(splits > 1, rows * splits, 0), parts)
        first_program, programs = running_sum(rows * splits, programs)
        fields = (first_part, first_program, splits)
        for number in tl.static_range(3):
            tl.store(table[0] + ((FIRST_PART + number) * (table[1] + 1) + b), fields[number], mask=b <= table[1])


@triton.jit
def locate_share(number, sizes, walk, table, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """Of a program, or with `FIRST_PART` of a part. Key heads go side by side, as they do in a page.

    Also returns the site, without its head, and the slabs of the queries and the keys. A spare one has no queries.
    """
    kv_h, number = number % walk[0], number // walk[0]
    if len(table) > 1:
        b = sequence_at(table, FIRST, number)
        number -= field(table, FIRST, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        splits = field(table, SPLITS, b).to(tl.int32)
        tile, first_part = number // splits, field(table, FIRST_PART, b).to(tl.int32)
        site = (b, b, q_len, kv_len, walk[1] * (kv_len - q_len))
        slabs = (field(table, Q_START, b), field(table, KV_START, b))
    else:
        splits, tiles, first_part = walk[2], tl.cdiv(sizes[2] * sizes[5], ROWS), 0
        b, tile = number // splits // tiles, number // splits % tiles
        site = (b, b, sizes[2], sizes[3], sizes[6])
        slabs = (b, tl.minimum(b, sizes[4] - 1))
    return (b, kv_h, tile, number % splits, splits, first_part + number - number % splits), site, slabs


@triton.jit
def with_heads(site, h, table):
    """The site as `common.scores` takes it, with a head for each row."""
    site = (site[0], h) + site[2:]
    if len(table) > 1:
        return site + (table[0] + (FIRST_STATE * (table[1] + 1) + site[0]),)
    else:
        return site


@triton.jit
def rows_at(offsets, share, site, sizes, ROWS: tl.constexpr):
    """The query and the head of these rows of the tile, and which are there. The others repeat the last one."""
    rows, count = share[2].to(tl.int64) * ROWS + offsets, site[2].to(tl.int64) * sizes[5]
    q = tl.minimum(rows, count - 1) // sizes[5]
    h = share[1] * sizes[5] + (tl.minimum(rows, count - 1) - q * sizes[5])
    return q.to(tl.int32), h.to(tl.int32), rows < count


@triton.jit
def head_pointers(tensor, slab, q, h):
    starts = slab.to(tl.int64) * tensor[1] + h.to(tl.int64) * tensor[2] + q.to(tl.int64) * tensor[3]
    return tensor[0] + starts[:, None] + tl.arange(0, tensor[6]).to(tl.int64)[None, :] * tensor[4]


@triton.jit
def part_rows(share, walk, splits, offsets, ROWS: tl.constexpr):
    return ((share[5] + splits).to(tl.int64) * walk[0] + share[1]) * ROWS + offsets


@triton.jit
def finish_heads(out, stats, state, rows, slab, site, sizes, PACKED: tl.constexpr):
    result, peak, total = state
    q, h, real = rows
    first = first_statistic(sizes, (slab, h), PACKED)
    factor = finish_rows(stats, first, tl.where(real, q, site[2]), peak, total, (site[0], h, site[2]))
    result = (result * factor[:, None]).to(out[0].dtype.element_ty)
    tl.store(head_pointers(out, slab, q, h), result, mask=whole_rows(out, real))


@triton.jit
def merge_parts(out, stats, parts, sizes, walk, table, ROWS: tl.constexpr, PACKED: tl.constexpr):
    """A tile has `walk[3]` programs for each of its parts, and each of them takes one row of all the parts."""
    CHUNK: tl.constexpr = min(64, 8192 // out[6])
    share, site, slabs = locate_share(tl.program_id(0) // walk[3], sizes, walk, table, FIRST_PART, ROWS)
    offset = tl.program_id(0) % walk[3] * share[4] + share[3]
    if (offset < ROWS) & (share[2].to(tl.int64) * ROWS + offset < site[2].to(tl.int64) * sizes[5]):
        peak, total = tl.full([1], float("-inf"), tl.float32), tl.zeros([1], tl.float32)
        result = tl.zeros([1, out[6]], tl.float32)
        for first in range(0, share[4], CHUNK):
            splits = first + tl.arange(0, CHUNK)
            rows, there = part_rows(share, walk, splits, offset, ROWS), splits < share[4]
            peaks = tl.load(parts[1] + 2 * rows, mask=there, other=float("-inf"))
            totals = tl.load(parts[1] + 2 * rows + 1, mask=there, other=0.0)
            results = tl.load(parts[0] + rows[:, None] * out[6] + tl.arange(0, out[6]), mask=there[:, None], other=0.0)
            new_peak = tl.maximum(peak, tl.max(peaks, 0))
            base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            decay, weights = tl.exp2((peak - base) * LOG2E), tl.exp2((peaks - base) * LOG2E)
            result = result * decay[:, None] + tl.sum(results * weights[:, None], 0)[None, :]
            peak, total = new_peak, total * decay + tl.sum(totals * weights, 0)
        own = rows_at(offset + tl.arange(0, 1), share, site, sizes, ROWS)
        finish_heads(out, stats, (result, peak, total), own, slabs[0], site, sizes, PACKED)
