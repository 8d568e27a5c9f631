"""How the plain Triton kernels load a tile of a cache, paged or not, and check a page table.

`scales` are those of the keys and of the values, each (pointer, stride) or absent.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import KEY_COUNTS, KeyCounts, has_short_blocks
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_STRIDE,
    PADDED_DIM,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
    row_pointers,
    whole_rows,
)

# The fields of `pages`, which is absent if the keys are contiguous
PAGE_TABLE = tl.constexpr(0)
PAGE_TABLE_STRIDE = tl.constexpr(1)  # of its rows
CACHED_PAGES = tl.constexpr(2)
PAGE_SIZE = tl.constexpr(3)

PAGES_AT_ONCE = tl.constexpr(1024)


@record
class Cache(NamedTuple):
    """Built where it is passed: assigned to a name, it would lose its constants."""

    key: Any
    value: Any
    pages: Any
    rows: Any


@triton.jit
def head_scale(scales, kv_h):
    if is_given(scales):
        pointer, stride = scales
        return tl.load(pointer + kv_h * stride)
    else:
        return 1.0


@triton.constexpr_function
def starts_anywhere(page_size, tile):
    """Whether a tile may start within one page and go on in the next."""
    return page_size % tile != 0 and tile % page_size != 0


@triton.jit
def pages_on(first, SIZE: tl.constexpr, TILE: tl.constexpr):
    """For each key of such a tile, how many pages it lies after the first key's."""
    PIECE: tl.constexpr = min(SIZE & -SIZE, TILE)  # these keys share a page, and so the compiler finds it once
    places = tl.arange(0, TILE) // PIECE * PIECE
    if SIZE > TILE:
        return (places >= SIZE - first % SIZE).to(tl.int32)
    else:
        return ((places + first % SIZE).to(tl.uint32) // SIZE).to(tl.int32)


@triton.jit
def page_entries(pages, site, first, TILE: tl.constexpr):
    """Each key's entry in the page table."""
    if not is_given(pages):
        return first
    else:
        SIZE: tl.constexpr = pages[PAGE_SIZE]
        row = pages[PAGE_TABLE] + (site.b.to(tl.int64) * pages[PAGE_TABLE_STRIDE] + first // SIZE)
        if starts_anywhere(SIZE, TILE):
            steps, first = pages_on(first, SIZE, TILE), first - first % SIZE
        else:
            steps = tl.arange(0, TILE) // SIZE
        return tl.load(row + steps, mask=first + steps * SIZE < site.kv_len, other=-1)


@triton.jit
def load_tile(
    key,
    value,
    pages,
    rows,
    entries,
    first,
    site,
    context,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    ANY_DTYPE: tl.constexpr,
):
    """Keys and values, which are 0 beyond the length, and which of the others are there.

    A short block's padding is not, nor are the keys of a page that is -1 or wrong. Those are 0 too. Without `ANY_DTYPE`
    the values, and so the weights, have the queries' dtype whatever the cache's is.
    """
    kv = first + tl.arange(0, TILE)
    inside = kv < site.kv_len
    present = without_block_padding(tl.full([TILE], True, tl.int1), kv, inside, context)
    if is_given(pages):
        present &= is_cached(pages, entries)
        keys = slot_pointers(key, entries, rows.head, first, pages[PAGE_SIZE])
        values = slot_pointers(value, entries, rows.head, first, pages[PAGE_SIZE])
    else:
        keys, values = row_pointers(key, rows, first, TILE), row_pointers(value, rows, first, TILE)
    keys = tl.load(keys, mask=whole_rows(key, inside & present), other=0.0)
    values = tl.load(values, mask=whole_rows(value, inside & present), other=0.0)
    # float16 holds any float8 and any weight, and takes a third of the instructions to reach.
    IN_FLOAT16: tl.constexpr = ANY_DTYPE and values.dtype.primitive_bitwidth == 8 and DTYPE == tl.bfloat16
    return converted(keys, DTYPE), converted(values, tl.float16 if IN_FLOAT16 else DTYPE), present


@triton.jit
def without_block_padding(present, kv, inside, context):
    if has_short_blocks(context):
        counts, width = KeyCounts(*context[KEY_COUNTS])
        present &= kv % width < tl.load(counts + kv // width, mask=inside, other=0)
    return present


@triton.jit
def slot_pointers(tensor, page, kv_h, first, SIZE: tl.constexpr):
    TILE: tl.constexpr = page.shape[0]
    start = kv_h.to(tl.int64) * tensor[HEAD_STRIDE]
    if SIZE > TILE or starts_anywhere(SIZE, TILE):
        start += (first % SIZE).to(tl.int64) * tensor[ROW_STRIDE]
    slots = tl.arange(0, TILE) if starts_anywhere(SIZE, TILE) else tl.arange(0, TILE) % SIZE
    slots, across_head = slots.to(tl.int64), tl.arange(0, tensor[PADDED_DIM]).to(tl.int64)
    in_page = tensor[POINTER] + start
    in_page += slots[:, None] * tensor[ROW_STRIDE] + across_head[None, :] * tensor[COLUMN_STRIDE]
    page_start = page.to(tl.int64) * tensor[SLAB_STRIDE]
    if starts_anywhere(SIZE, TILE):  # the slots have run on beyond the first page
        page_start -= pages_on(first, SIZE, TILE).to(tl.int64) * (SIZE * tl.cast(tensor[ROW_STRIDE], tl.int64))
    return in_page + page_start[:, None]


@triton.jit
def converted(tile, DTYPE: tl.constexpr):
    """Where the hardware lacks float8, it arrives as bytes. Moved into a float16, they are 256 times too small.

    Pairs of float8 stay as they are: see `decoding.float8`.
    """
    if tile.dtype == tl.uint8:
        word = tile.to(tl.uint16)
        bits = tl.where(word & 127 == 127, 0x7E00, (word & 128) << 8 | (word & 127) << 7).to(tl.uint16)  # NaN stays
        tile = bits.to(tl.float16, bitcast=True) * 256
    elif tile.dtype == tl.float8e4nv and DTYPE == tl.bfloat16:  # the direct conversion takes a slow instruction
        tile = tile.to(tl.float32)
    return tile if tile.dtype == tl.int16 else tile.to(DTYPE)


@triton.jit
def check_pages(number, pages, keys, each=None):
    """One run of one sequence's entries. Those beyond its length may hold anything. Gluon gives `each` place in it."""
    kv_lens, room = keys
    runs = tl.cdiv(room // pages[PAGE_SIZE], PAGES_AT_ONCE)
    b, entry = number // runs, number % runs * PAGES_AT_ONCE + (tl.arange(0, PAGES_AT_ONCE) if each is None else each)
    row = pages[PAGE_TABLE] + b.to(tl.int64) * pages[PAGE_TABLE_STRIDE]
    page = tl.load(row + entry, mask=entry < room // pages[PAGE_SIZE], other=-1)
    fine = (entry * pages[PAGE_SIZE] >= tl.load(kv_lens + b)) | ((page >= -1) & (page < pages[CACHED_PAGES]))
    tl.device_assert(fine, "flexattn: page_table names a page that is not in the cache")


@triton.jit
def pages_of(pages, b, kv, wanted):
    """The page of each of these keys, and whether it is `wanted` and in the cache."""
    row = pages[PAGE_TABLE] + b.to(tl.int64) * pages[PAGE_TABLE_STRIDE]
    page = tl.load(row + kv.to(tl.uint32) // pages[PAGE_SIZE], mask=wanted, other=-1)
    return page, is_cached(pages, page)


@triton.jit
def is_cached(pages, page):
    return (page >= 0) & (page < pages[CACHED_PAGES])


@triton.jit
def scaled_product(product, k_scale):
    """As an FMA, which the compiler fuses with nothing that follows."""
    return tl.fma(product, k_scale, 0.0)
