"""What the decoding kernel saves for `second_stage`, where a step under `batch_invariant` takes two stages.

A chunk's sums are in a fixed order, so a few short sequences would leave most processors idle. But scores need no
order, and no column of the values needs another. So the decoding kernel's programs share such a sequence's tiles as
they do by default, and only save the scores. `second_stage` then has a task for every few columns of each chunk.

The host knows no lengths. Each tile of rows decides on the GPU, and says so in its record.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.invariance import CHUNK_KEYS, chunk_count, chunk_of
from flexattn.templates.common.pages import PAGE_SIZE
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import HEAD_DIM, HEAD_STRIDE, POINTER, ROW_STRIDE, SLAB_STRIDE

# The fields of `saved`, which is absent for any other call. The first three have room for `HELD_TILES` key tiles for
# each program. The next two have a place for each key head of each tile of rows.
SCORES = tl.constexpr(0)
PLACES = tl.constexpr(1)  # each key's value as a uint32, in `PLACE_BYTES` from the cache's start, or -1
SEEN = tl.constexpr(2)  # only where a mask may hide tiles within the rows' range
TASKS = tl.constexpr(3)  # how many it leaves to the second stage
RECORDS = tl.constexpr(4)  # which mean nothing without tasks
HELD_TILES = tl.constexpr(5)
SAVED_KEYS = tl.constexpr(6)  # of each of those tiles
HEIGHT = tl.constexpr(7)  # the most rows that a tile really has, in whole `GROUP`s
SLICES = tl.constexpr(8)  # of the values' columns
MOST_SCORED = tl.constexpr(9)  # the key tiles of a program. With more, the chunks alone keep enough processors busy.

#: With fewer key tiles, the second stage costs more than it saves.
FEWEST_SCORED = tl.constexpr(3)

PLACE_BYTES = tl.constexpr(16)

#: Where a mask may hide tiles, the second stage looks for visible ones among so many tiles and chunks at once.
MOST_HELD, MOST_CHUNKS = tl.constexpr(1024), tl.constexpr(64)

#: The rows of a task
GROUP = tl.constexpr(8)

# A record's int64s. Its `LANES` take the chunks in turn, with a task for each group and slice. Without any, a task for
# each group merges the parts. From `ARRIVALS` on it counts, for each group and slice, the lanes that have ended.
PARTS, LANES, LOW, HIGH, GAIN_BITS, KV_HEAD, ROW_TILE, FIRST_PART, Q_SLAB, Q_LEN, ORIGIN = map(tl.constexpr, range(11))
ARRIVALS = tl.constexpr(16)
RECORD = tl.constexpr(256)

_PREFETCH = tl.constexpr("@$2 prefetch.global.L2 [$1];")


@record
class SavedTiles(NamedTuple):
    """Pointers to where a sequence's first tile would be."""

    scores: Any
    places: Any
    seen: Any
    height: Any


@triton.constexpr_function
def fewest_scorers(scored, tile):
    """Enough for a chunk, so that the second stage has about as many tasks as the first had programs."""
    return CHUNK_KEYS.value // tile // scored


@triton.jit
def gains_by_stages(programs, tiles, SCORED: tl.constexpr, TILE: tl.constexpr):
    return (programs >= fewest_scorers(SCORED, TILE)) & (tiles >= FEWEST_SCORED)


@triton.jit
def lanes_of(saved, splits, low, high, visible):
    """None if it takes one stage. All its programs must decide alike, but `visible` may be an estimate."""
    chunks = chunk_count(high, saved[SAVED_KEYS]) - chunk_of(low, saved[SAVED_KEYS])
    fits = (high - low <= saved[HELD_TILES] * splits) & (visible <= saved[MOST_SCORED] * splits)
    if is_given(saved[SEEN]):
        fits &= (high - low <= MOST_HELD) & (chunks <= MOST_CHUNKS)
    most = tl.cdiv(saved[MOST_SCORED] * splits, CHUNK_KEYS // saved[SAVED_KEYS])
    fits &= gains_by_stages(splits, high - low, saved[MOST_SCORED], saved[SAVED_KEYS])
    return tl.where(fits, tl.minimum(chunks, most), 0)


@triton.jit
def number_of(share, site, sizes, walk, ROWS: tl.constexpr, PACKED: tl.constexpr):
    """Of a tile of rows with its key head. A packed batch leaves some out."""
    if PACKED:
        before = share.q_slab * sizes.group // ROWS + site.b
    else:
        before = site.b * tl.cdiv(sizes.q_len * sizes.group, ROWS)
    return (before + share.row_tile).to(tl.int64) * walk.kv_heads + share.kv_h


@triton.jit
def choose_stages(
    saved, program, share, site, sizes, walk, tiles, gain, each, ROWS: tl.constexpr, PACKED: tl.constexpr
):
    """Returns whether it takes two, and where its sequence's first tile would be among the saved ones.

    `tiles` are as `lanes_of` takes them, and `each` numbers the record's words.
    """
    low, high, visible = tiles
    first = program - share.split * walk.kv_heads + share.kv_h * (share.splits - 1)  # its programs pool their room
    lanes, origin = lanes_of(saved, share.splits, low, high, visible), first.to(tl.int64) * saved[HELD_TILES] - low
    if share.split == 0:
        number, tasks = number_of(share, site, sizes, walk, ROWS, PACKED), tl.maximum(lanes * saved[SLICES], 1)
        tl.store(saved[TASKS] + number, tl.where(share.parts > 0, tasks * (saved[HEIGHT] // GROUP), 0))
        if share.parts > 0:
            gain_bits = tl.cast(gain, tl.float32).to(tl.int32, bitcast=True)
            fields = (share.parts, lanes, low, high, gain_bits, share.kv_h, share.row_tile, share.first_part)
            store_record(saved[RECORDS] + number * RECORD, fields + (share.q_slab, site.q_len, origin), each)
    return lanes > 0, origin


@triton.jit
def store_record(record, fields, each):
    words = each.to(tl.int64) * 0
    for number in tl.static_range(len(fields)):
        words = tl.where(each == number, tl.cast(fields[number], tl.int64), words)
    tl.store(record + each, words)


@triton.jit
def saved_tiles(saved, origin):
    keys = origin * saved[SAVED_KEYS]
    seen = saved[SEEN] + origin if is_given(saved[SEEN]) else 0
    return SavedTiles(saved[SCORES] + keys * saved[HEIGHT], saved[PLACES] + keys, seen, saved[HEIGHT])


@triton.jit
def score_pointers(saved, first, rows, columns):
    """From a tile's first key. What a warp of `values` reads at once is contiguous."""
    in_tile = rows // GROUP * (GROUP * columns.shape[1]) + (columns // 16 * GROUP + rows % GROUP) * 16 + columns % 16
    return saved.scores + first.to(tl.int64) * saved.height + in_tile


@triton.jit
def clear_tasks(tasks, count):
    """For the numbers that are left out."""
    for first in range(0, count, 128):
        each = first + tl.arange(0, 128)
        tl.store(tasks + each, 0, mask=each < count)


@triton.jit
def save_scores(saved, first, scores, rows, columns):
    tl.store(score_pointers(saved, first, rows[:, None], columns[None, :]), scores, mask=rows[:, None] < saved.height)


@triton.jit
def places_in(tensor, pages, kv_rows, entries, kv, present):
    """As `PLACES` has them. `entries` are those keys' in the page table."""
    if is_given(pages):
        slab, row = entries, kv.to(tl.uint32) % pages[PAGE_SIZE]
    else:
        slab, row = kv_rows.slab, kv
    EACH: tl.constexpr = 8 * PLACE_BYTES // tensor[POINTER].dtype.element_ty.primitive_bitwidth
    start = slab.to(tl.int64) * tensor[SLAB_STRIDE] + kv_rows.head.to(tl.int64) * tensor[HEAD_STRIDE]
    return tl.where(present, ((start + row.to(tl.int64) * tensor[ROW_STRIDE]).to(tl.uint64) // EACH).to(tl.int32), -1)


@triton.jit
def store_places(saved, value, kv, places):
    """It also fetches those values into the L2 cache, while the second stage is launched."""
    BYTES: tl.constexpr = value[HEAD_DIM] * value[POINTER].dtype.element_ty.primitive_bitwidth // 8
    starts = value[POINTER].to(tl.int64) + places.to(tl.uint32).to(tl.int64) * PLACE_BYTES
    for line in tl.static_range(0, BYTES, 128):
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,b", [starts + line, places != -1], tl.int32, False, 1)
    tl.store(saved.places + kv, places)
