"""How the decoding kernel's programs share the work, and where each leaves its result.

The rows of a key head are its sequence's queries, each with all the query heads of the group. A tile of rows goes to
`splits` programs, which take the key tiles in turn, so that any run of visible tiles is shared evenly.
`dues` says how many.

That makes a row's last bits depend on `splits`. So under `INVARIANT` they take whole chunks of keys in turn, and leave
a part for each: see `common.invariance`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.invariance import Part
from flexattn.templates.common.pages import check_pages
from flexattn.templates.common.records import HEIGHT, WIDTH, is_given, record
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_DIM,
    HEAD_STRIDE,
    PADDED_DIM,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
)
from flexattn.templates.common.schedule import Rows, first_statistic
from flexattn.templates.common.scores import Site, finish_rows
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
from flexattn.templates.decoding.dues import WAVES, is_too_long, splits_for
from flexattn.templates.decoding.saving import clear_tasks

# These take the place of the last three fields of `common.sequences`.
FIRST_PART = tl.constexpr(5)
FIRST_PROGRAM = tl.constexpr(6)
SPLITS = tl.constexpr(7)  # of each tile of rows, and from `PARTS_SHIFT` on, its parts
PARTS_SHIFT = tl.constexpr(16)

#: Among so few paged sequences with equally many queries, each program works out its share, which spares a launch.
FEW = tl.constexpr(32)

# The fields of `few`, which is absent for any other call
KV_LENS, ROOM, BUDGET, FEWEST_TILES, KEY_TILE, SPLIT_RULE = (tl.constexpr(number) for number in range(6))


@record
class SplitWalk(NamedTuple):
    """The `walk` of these kernels."""

    kv_heads: Any
    bottom_right: Any  # 1 if that is the alignment
    dense_splits: Any  # as `SPLITS` has them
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
    parts: Any  # none unless there are several splits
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
def share_out(placement, queries, keys, built, pages, sizes, taken, tasks, TILES, CHUNK: tl.constexpr, RULE):
    """The first program fills in the sequences, and meanwhile any others check the `pages`."""
    if is_given(pages):
        if tl.program_id(0) > 0:
            check_pages(tl.program_id(0) - 1, pages, keys)
            return
    if is_given(tasks):
        clear_tasks(*tasks)
    group, budget, fewest_tiles = sizes
    lay_out(placement, queries, keys, built, TILES, False, CHUNK)
    tl.debug_barrier()
    sequences = Sequences(*placement)
    work = tl.full([], 0, tl.int64)
    count, parts, programs = work, work, work
    for first in range(0, sequences.batch + 1, CHUNK):
        rows, columns = tiles_of(sequences, first + tl.arange(0, CHUNK), group, taken, TILES)
        work, count = work + tl.sum(rows * columns, 0), count + tl.sum(rows, 0)
    too_long = work < 0
    if RULE[WAVES] > 1:
        for first in range(0, sequences.batch + 1, CHUNK):
            rows, columns = tiles_of(sequences, first + tl.arange(0, CHUNK), group, taken, TILES)
            too_long |= is_too_long(rows, columns, (work, count), budget, TILES[WIDTH], RULE)
    for first in range(0, sequences.batch + 1, CHUNK):
        b = first + tl.arange(0, CHUNK)
        rows, columns = tiles_of(sequences, b, group, taken, TILES)
        splits, own_parts = splits_for(columns, (work, count), budget, too_long, fewest_tiles, TILES[WIDTH], RULE)
        first_part, parts = running_sum(rows * own_parts, parts)
        first_program, programs = running_sum(rows * splits, programs)
        fields = (first_part, first_program, own_parts << PARTS_SHIFT | splits)
        for number in tl.static_range(3):
            tl.store(field_pointer(sequences, FIRST_PART + number, b), fields[number], mask=b <= sequences.batch)


@triton.jit
def among_few(number, few, sizes, each, FIRST: tl.constexpr, ROWS: tl.constexpr):
    """What `share_out` would have written for a program's or a part's sequence: which it is, its keys, its `SPLITS`,
    and its first part and first such number. A spare one's is the number of sequences."""
    _, lengths = span_of((few[KV_LENS], few[ROOM]), each, sizes.batch, 0)
    rows = tl.where(each < sizes.batch, tl.cdiv(sizes.q_len * sizes.group, ROWS), 0)
    columns = tl.cdiv(lengths, few[KEY_TILE])
    totals, budget = (tl.sum(rows * columns, 0), sizes.batch * tl.cdiv(sizes.q_len * sizes.group, ROWS)), few[BUDGET]
    too_long = totals[0] < 0
    if few[SPLIT_RULE][WAVES] > 1:
        too_long = is_too_long(rows, columns, totals, budget, few[KEY_TILE], few[SPLIT_RULE])
    splits, parts = splits_for(columns, totals, budget, too_long, few[FEWEST_TILES], few[KEY_TILE], few[SPLIT_RULE])
    splits, parts = splits.to(tl.int32), parts.to(tl.int32)
    amounts = rows * (parts if FIRST == FIRST_PART else splits)
    before = (tl.cumsum(amounts, 0) <= number) & (each < sizes.batch)
    b = tl.sum(before.to(tl.int32), 0)
    kv_len = tl.sum(tl.where(each == b, lengths.to(tl.int32), 0), 0)
    counts = tl.sum(tl.where(each == b, parts << PARTS_SHIFT | splits, 0), 0)
    return b, kv_len, counts, tl.sum(tl.where(before, rows * parts, 0), 0), tl.sum(tl.where(before, amounts, 0), 0)


@triton.jit
def locate_share(number, sizes, walk, sequences, few, FIRST: tl.constexpr, ROWS: tl.constexpr, each=None):
    """Of a program, or with `FIRST_PART` of a part. Key heads go side by side, as they do in a page.

    Also returns the site, in which `b` stands in for the head. A spare share has no queries. Gluon gives `each` of
    `FEW` numbers, in a layout.
    """
    each = tl.arange(0, FEW) if each is None else each
    kv_h, number = number % walk.kv_heads, number // walk.kv_heads
    if is_given(sequences.fields):
        b = sequence_at(sequences, FIRST, number, each)
        number -= field(sequences, FIRST, b).to(tl.int32)
        q_len, kv_len = lengths_of(sequences, b)
        counts, first_part = field(sequences, SPLITS, b).to(tl.int32), field(sequences, FIRST_PART, b).to(tl.int32)
        tile, split, splits, parts = place_among(number, counts, FIRST)
        site = Site(b, b, q_len, kv_len, walk.bottom_right * (kv_len - q_len))
        q_slab, kv_slab = field(sequences, Q_START, b), field(sequences, KV_START, b)
    elif is_given(few):
        b, kv_len, counts, first_part, first = among_few(number, few, sizes, each, FIRST, ROWS)
        tile, split, splits, parts = place_among(number - first, counts, FIRST)
        q_len = tl.where(b < sizes.batch, sizes.q_len, 0)
        site = Site(b, b, q_len, kv_len, walk.bottom_right * (kv_len - q_len))
        q_slab, kv_slab = b, b
    else:
        tile, split, splits, parts = place_among(number, walk.dense_splits, FIRST)
        tiles = tl.cdiv(sizes.q_len * sizes.group, ROWS)
        b, tile = tile // tiles, tile % tiles
        site, first_part = Site(b, b, sizes.q_len, sizes.kv_len, sizes.shift), b * tiles * parts
        q_slab, kv_slab = b, tl.minimum(b, sizes.kv_batch - 1)
    return Share(kv_h, tile, split, splits, parts, first_part + tile * parts, q_slab, kv_slab), site


@triton.jit
def place_among(number, counts, FIRST: tl.constexpr):
    """From a sequence's `SPLITS`: the tile of rows, the split, the splits and the parts. The merge splits by part."""
    parts = counts >> PARTS_SHIFT
    splits = tl.maximum(parts if FIRST == FIRST_PART else counts - (parts << PARTS_SHIFT), 1)
    return number // splits, number % splits, splits, parts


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
    return Site(site.b, h, site.q_len, site.kv_len, site.shift, site.first_state)


@triton.jit
def rows_at(offsets, share, site, sizes, ROWS: tl.constexpr):
    rows, count = share.row_tile.to(tl.int64) * ROWS + offsets, site.q_len.to(tl.int64) * sizes.group
    q = tl.minimum(rows, count - 1) // sizes.group
    h = share.kv_h * sizes.group + (tl.minimum(rows, count - 1) - q * sizes.group)
    return HeadRows(q.to(tl.int32), h.to(tl.int32), rows < count)


@triton.jit
def head_pointers(tensor, slab, q, h):
    return column_pointers(tensor, slab, q, h, tl.arange(0, tensor[PADDED_DIM]))


@triton.jit
def column_pointers(tensor, slab, q, h, columns):
    starts = slab.to(tl.int64) * tensor[SLAB_STRIDE] + h.to(tl.int64) * tensor[HEAD_STRIDE]
    starts += q.to(tl.int64) * tensor[ROW_STRIDE]
    rows = tensor[POINTER] + starts[:, None]
    return rows + columns.to(tl.int64)[None, :] * tensor[COLUMN_STRIDE]


@triton.jit
def part_rows(share, walk, offsets, ROWS: tl.constexpr):
    """Where the first split leaves these rows. The others follow it, so the merge reads at constant distances."""
    first = tl.cast(share.first_part, tl.int64) * walk.kv_heads * ROWS
    return first + (share.kv_h.to(tl.int64) * ROWS + offsets) * share.parts


@triton.jit
def store_part(parts, part, places, real):
    DIM: tl.constexpr = part.result.shape[1]
    store_columns(parts, part, places, real, tl.arange(0, DIM), DIM)


@triton.jit
def store_columns(parts, part, places, real, columns, DIM: tl.constexpr):
    tl.store(parts.results + places[:, None] * DIM + columns[None, :], part.result, mask=real[:, None])
    tl.store(parts.statistics + 2 * places, part.maximum, mask=real)
    tl.store(parts.statistics + 2 * places + 1, part.row_sum, mask=real)


@triton.jit
def end_parts(parts, share, places, count, real):
    """Marks the first part that a tile of rows does not fill, since `merge_parts` knows no mask."""
    if (share.split == 0) & (tl.maximum(count, 0) < share.parts):
        tl.store(parts.statistics + 2 * (places + tl.maximum(count, 0)) + 1, -1.0, mask=real)


@triton.jit
def finish_heads(out, stats, result, maximum, row_sum, rows, slab, site, sizes, PACKED: tl.constexpr):
    columns = tl.arange(0, out[PADDED_DIM])
    finish_columns(out, stats, Part(result, maximum, row_sum), rows, columns, slab, site, sizes, PACKED)


@triton.jit
def finish_columns(out, stats, part, rows, columns, slab, site, sizes, PACKED: tl.constexpr):
    q, h, real = rows
    first = first_statistic(sizes, Rows(slab, h), PACKED)
    factor = finish_rows(stats, first, tl.where(real, q, site.q_len), part.maximum, part.row_sum, with_heads(site, h))
    result, inside = (part.result * factor[:, None]).to(out[POINTER].dtype.element_ty), real[:, None]
    if out[HEAD_DIM] < out[PADDED_DIM]:
        inside = inside & (columns < out[HEAD_DIM])[None, :]
    tl.store(column_pointers(out, slab, q, h, columns), result, mask=inside)


@triton.jit
def following(number, site, walk):
    """A program's next share."""
    return tl.where(site.q_len == 0, walk.shares, number + walk.programs)
