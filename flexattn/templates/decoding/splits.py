"""How the decoding kernel's programs share the work, and how their parts are merged.

The rows of a key head are its sequence's queries, each with all the query heads of the group. A tile of rows goes to
`splits` programs, which take the key tiles in turn, so that any run of visible tiles is shared evenly.

That makes a row's last bits depend on `splits`. So under `INVARIANT` a tile of rows goes to one program, or else to one
for each chunk of its keys: see `common.invariance`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.runtime.options import MOST_SPLITS
from flexattn.templates.common.invariance import Part, chunk_count, merged, no_part
from flexattn.templates.common.pages import check_pages
from flexattn.templates.common.records import HEIGHT, WIDTH, is_given, record
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_STRIDE,
    PADDED_DIM,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
    whole_rows,
)
from flexattn.templates.common.schedule import Rows, Sizes, first_statistic
from flexattn.templates.common.scores import LOG2E, Site, Statistics, finish_rows
from flexattn.templates.common.sequences import (
    KV_LEN,
    KV_START,
    Q_LEN,
    Q_START,
    Sequences,
    field,
    field_pointer,
    is_taken,
    lay_out,
    lengths_of,
    running_sum,
    sequence_at,
    span_of,
)

# These take the place of the last three fields of `common.sequences`.
FIRST_PART = tl.constexpr(5)
FIRST_PROGRAM = tl.constexpr(6)
SPLITS = tl.constexpr(7)

MOST = tl.constexpr(MOST_SPLITS)

#: Among so few paged sequences with equally many queries, each program works out its share, which spares a launch.
FEW = tl.constexpr(32)

# The fields of `few`, which is absent for any other call
KV_LENS, ROOM, BUDGET, FEWEST_TILES, KEY_TILE, IN_CHUNKS = (tl.constexpr(number) for number in range(6))


@record
class SplitWalk(NamedTuple):
    """The `walk` of these kernels."""

    kv_heads: Any
    bottom_right: Any  # 1 if that is the alignment
    dense_splits: Any
    lanes: Any  # the merge's programs for each part, each of which takes one row of all the tile's parts
    shares: Any  # of this kernel's work. A ragged batch has spare ones at the end.
    programs: Any  # that take those in turn. Any others check the pages.


@record
class Parts(NamedTuple):
    """Pointers to what a program leaves if it is one of several."""

    results: Any  # not normalised
    statistics: Any  # each row's maximum and sum, side by side


@record
class Share(NamedTuple):
    """One program's part of the work."""

    kv_h: Any
    row_tile: Any
    split: Any
    splits: Any
    first_part: Any  # the number of the tile's first part
    q_slab: Any
    kv_slab: Any


@record
class HeadRows(NamedTuple):
    """For each of a tile's rows. Those that are not real repeat the last one."""

    q: Any
    h: Any
    real: Any


@triton.jit
def tiles_of(sequences, b, group, taken, TILES):
    """Of rows and of keys. The empty sequence stands in for those beyond it."""
    b = tl.minimum(b, sequences.batch)
    q_len = field(sequences, Q_LEN, b)
    rows = tl.where(is_taken(q_len, taken), tl.cdiv(q_len * group, TILES[HEIGHT]), 0)
    return rows, tl.cdiv(field(sequences, KV_LEN, b), TILES[WIDTH])


@triton.jit
def splits_for(columns, work, budget, fewest_tiles, TILE: tl.constexpr, INVARIANT: tl.constexpr):
    """Sequences get the `budget` of parts in proportion to their work. Under `INVARIANT`, one that would get several
    gets one for each of its chunks."""
    splits = tl.minimum(columns * budget // tl.maximum(work, 1), tl.minimum(columns // fewest_tiles, MOST))
    splits = tl.maximum(splits, 1)
    if INVARIANT:
        splits = tl.where(splits > 1, chunk_count(columns, TILE), 1).to(tl.int64)
    return splits


@triton.jit
def share_out(
    placement, queries, keys, built, pages, sizes, taken, TILES, CHUNK: tl.constexpr, INVARIANT: tl.constexpr
):
    """The first program fills in the sequences, and meanwhile any others check the `pages`."""
    if is_given(pages):
        if tl.program_id(0) > 0:
            check_pages(tl.program_id(0) - 1, pages, keys)
            return
    group, budget, fewest_tiles = sizes
    lay_out(placement, queries, keys, built, TILES, False, CHUNK)
    tl.debug_barrier()
    sequences = Sequences(*placement)
    work = tl.full([], 0, tl.int64)
    parts, programs = work, work
    for first in range(0, sequences.batch + 1, CHUNK):
        rows, columns = tiles_of(sequences, first + tl.arange(0, CHUNK), group, taken, TILES)
        work += tl.sum(rows * columns, 0)
    for first in range(0, sequences.batch + 1, CHUNK):
        b = first + tl.arange(0, CHUNK)
        rows, columns = tiles_of(sequences, b, group, taken, TILES)
        splits = splits_for(columns, work, budget, fewest_tiles, TILES[WIDTH], INVARIANT)
        first_part, parts = running_sum(tl.where(splits > 1, rows * splits, 0), parts)
        first_program, programs = running_sum(rows * splits, programs)
        fields = (first_part, first_program, splits)
        for number in tl.static_range(3):
            tl.store(field_pointer(sequences, FIRST_PART + number, b), fields[number], mask=b <= sequences.batch)


@triton.jit
def among_few(number, few, sizes, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """What `share_out` would have written for a program's or a part's sequence: which it is, its keys, its splits, and
    its first part and first such number. A spare one's is the number of sequences."""
    each = tl.arange(0, FEW)
    _, lengths = span_of((few[KV_LENS], few[ROOM]), each, sizes.batch, 0)
    rows = tl.where(each < sizes.batch, tl.cdiv(sizes.q_len * sizes.group, ROWS), 0)
    columns = tl.cdiv(lengths, few[KEY_TILE])
    work = tl.sum(rows * columns, 0)
    splits = splits_for(columns, work, few[BUDGET], few[FEWEST_TILES], few[KEY_TILE], few[IN_CHUNKS]).to(tl.int32)
    parts = tl.where(splits > 1, rows * splits, 0)
    amounts = parts if FIRST == FIRST_PART else rows * splits
    before = (tl.cumsum(amounts, 0) <= number) & (each < sizes.batch)
    b = tl.sum(before.to(tl.int32), 0)
    kv_len, own_splits = (
        tl.sum(tl.where(each == b, lengths.to(tl.int32), 0), 0),
        tl.max(tl.where(each == b, splits, 1), 0),
    )
    return b, kv_len, own_splits, tl.sum(tl.where(before, parts, 0), 0), tl.sum(tl.where(before, amounts, 0), 0)


@triton.jit
def locate_share(number, sizes, walk, sequences, few, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """Of a program, or with `FIRST_PART` of a part. Key heads go side by side, as they do in a page.

    Also returns the site, in which `b` stands in for the head. A spare share has no queries.
    """
    kv_h, number = number % walk.kv_heads, number // walk.kv_heads
    if is_given(sequences.fields):
        b = sequence_at(sequences, FIRST, number)
        number -= field(sequences, FIRST, b).to(tl.int32)
        q_len, kv_len = lengths_of(sequences, b)
        splits = field(sequences, SPLITS, b).to(tl.int32)
        tile, first_part = number // splits, field(sequences, FIRST_PART, b).to(tl.int32)
        site = Site(b, b, q_len, kv_len, walk.bottom_right * (kv_len - q_len))
        q_slab, kv_slab = field(sequences, Q_START, b), field(sequences, KV_START, b)
    elif is_given(few):
        b, kv_len, splits, first_part, first = among_few(number, few, sizes, FIRST, ROWS)
        number -= first
        tile, q_len = number // splits, tl.where(b < sizes.batch, sizes.q_len, 0)
        site = Site(b, b, q_len, kv_len, walk.bottom_right * (kv_len - q_len))
        q_slab, kv_slab = b, b
    else:
        splits, tiles, first_part = walk.dense_splits, tl.cdiv(sizes.q_len * sizes.group, ROWS), 0
        b, tile = number // splits // tiles, number // splits % tiles
        site = Site(b, b, sizes.q_len, sizes.kv_len, sizes.shift)
        q_slab, kv_slab = b, tl.minimum(b, sizes.kv_batch - 1)
    return Share(kv_h, tile, number % splits, splits, first_part + number - number % splits, q_slab, kv_slab), site


@triton.jit
def is_spare(number, walk, sequences, FIRST: tl.constexpr):
    """Sooner than `locate_share` can tell. In a mixed batch that may be all of a launch's programs."""
    if is_given(sequences.fields):
        return number // walk.kv_heads >= field(sequences, FIRST, sequences.batch)
    else:
        return False


@triton.jit
def with_heads(site, h):
    """`h` has a head for each row."""
    return Site(site.b, h, site.q_len, site.kv_len, site.shift)


@triton.jit
def rows_at(offsets, share, site, sizes, ROWS: tl.constexpr):
    rows, count = share.row_tile.to(tl.int64) * ROWS + offsets, site.q_len.to(tl.int64) * sizes.group
    q = tl.minimum(rows, count - 1) // sizes.group
    h = share.kv_h * sizes.group + (tl.minimum(rows, count - 1) - q * sizes.group)
    return HeadRows(q.to(tl.int32), h.to(tl.int32), rows < count)


@triton.jit
def head_pointers(tensor, slab, q, h):
    starts = slab.to(tl.int64) * tensor[SLAB_STRIDE] + h.to(tl.int64) * tensor[HEAD_STRIDE]
    starts += q.to(tl.int64) * tensor[ROW_STRIDE]
    rows = tensor[POINTER] + starts[:, None]
    return rows + tl.arange(0, tensor[PADDED_DIM]).to(tl.int64)[None, :] * tensor[COLUMN_STRIDE]


@triton.jit
def part_rows(share, walk, offsets, ROWS: tl.constexpr):
    """Where the first split leaves these rows. The others follow it, so the merge reads at constant distances."""
    first = tl.cast(share.first_part, tl.int64) * walk.kv_heads * ROWS
    return first + (share.kv_h.to(tl.int64) * ROWS + offsets) * share.splits


@triton.jit
def store_part(parts, part, places, real):
    DIM: tl.constexpr = part.result.shape[1]
    tl.store(parts.results + places[:, None] * DIM + tl.arange(0, DIM), part.result, mask=real[:, None])
    tl.store(parts.statistics + 2 * places, part.maximum, mask=real)
    tl.store(parts.statistics + 2 * places + 1, part.row_sum, mask=real)


@triton.jit
def finish_heads(out, stats, result, maximum, row_sum, rows, slab, site, sizes, PACKED: tl.constexpr):
    q, h, real = rows
    first = first_statistic(sizes, Rows(slab, h), PACKED)
    factor = finish_rows(stats, first, tl.where(real, q, site.q_len), maximum, row_sum, with_heads(site, h))
    result = (result * factor[:, None]).to(out[POINTER].dtype.element_ty)
    tl.store(head_pointers(out, slab, q, h), result, mask=whole_rows(out, real))


@triton.jit
def merged_in_order(part, parts, row, splits):
    """One row's parts."""
    DIM: tl.constexpr = part.result.shape[1]
    for first in range(0, splits, 8):
        for step in tl.static_range(8):  # so that their loads are under way together
            split = first + step + tl.arange(0, 1)
            statistics, there = parts.statistics + 2 * (row + split), split < splits
            pointers = parts.results + (row + split)[:, None] * DIM + tl.arange(0, DIM)
            result = tl.load(pointers, mask=there[:, None], other=0.0)
            maximum = tl.load(statistics, mask=there, other=float("-inf"))
            part = merged(part, Part(result, maximum, tl.load(statistics + 1, mask=there, other=0.0)))
    return part


@triton.jit
def merged_at_once(part, parts, share, walk, offset, ROWS: tl.constexpr):
    """Likewise, in whatever order is quickest."""
    maximum, row_sum, result = part.maximum, part.row_sum, part.result
    DIM: tl.constexpr = result.shape[1]
    CHUNK: tl.constexpr = min(64, 8192 // DIM)
    for first in range(0, share.splits, CHUNK):
        row, splits = part_rows(share, walk, offset, ROWS) + first, tl.arange(0, CHUNK)
        statistics, there = parts.statistics + 2 * row + 2 * splits, splits < share.splits - first
        maxima = tl.load(statistics, mask=there, other=float("-inf"))
        sums = tl.load(statistics + 1, mask=there, other=0.0)
        elements = splits[:, None] * DIM + tl.arange(0, DIM)
        results = tl.load(parts.results + row * DIM + elements, mask=there[:, None], other=0.0)
        new_maximum = tl.maximum(maximum, tl.max(maxima, 0))
        base = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        rescale, weights = tl.exp2((maximum - base) * LOG2E), tl.exp2((maxima - base) * LOG2E)
        result = result * rescale[:, None] + tl.sum(results * weights[:, None], 0)[None, :]
        maximum, row_sum = new_maximum, row_sum * rescale + tl.sum(sums * weights, 0)
    return Part(result, maximum, row_sum)


@triton.jit
def merge_parts(
    out, stats, parts, sizes, walk, placement, few, ROWS: tl.constexpr, PACKED: tl.constexpr, INVARIANT: tl.constexpr
):
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), tl.program_id(0)
    if is_spare(number // walk.lanes, walk, sequences, FIRST_PART):
        return
    while number < walk.shares:
        share, site = locate_share(number // walk.lanes, sizes, walk, sequences, few, FIRST_PART, ROWS)
        offset = number % walk.lanes * share.splits + share.split
        if (offset < ROWS) & (share.row_tile.to(tl.int64) * ROWS + offset < site.q_len.to(tl.int64) * sizes.group):
            part = no_part(1, out[PADDED_DIM])
            if INVARIANT:
                part = merged_in_order(part, parts, part_rows(share, walk, offset, ROWS), share.splits)
            else:
                part = merged_at_once(part, parts, share, walk, offset, ROWS)
            own = rows_at(offset + tl.arange(0, 1), share, site, sizes, ROWS)
            finish_heads(out, stats, *part, own, share.q_slab, site, sizes, PACKED)
        number = following(number, site, walk)


@triton.jit
def following(number, site, walk):
    """A program's next share."""
    return tl.where(site.q_len == 0, walk.shares, number + walk.programs)
