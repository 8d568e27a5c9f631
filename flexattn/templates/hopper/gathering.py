"""Fills a ring from a paged cache. The producer is then four warps, whose threads each copy 16 bytes at a time.

So any page size serves, and a key that is beyond the length or in no page is never read, and arrives as zeros.
"""

from flexattn.templates.common.pages import PAGE_SIZE, pages_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, HEAD_STRIDE, PADDED_DIM, POINTER, ROW_STRIDE, SLAB_STRIDE
from flexattn.templates.hopper.ring import Ring, await_empty, height_of, new_barriers, slot_of, width_of
from flexattn.templates.paged.states import WORD
from flexattn.triton_private import arrive_after_copies, copy_async, gl, gluon

GATHERING_WARPS = gl.constexpr(4)

#: Of a thread of the producer, and of each of two consumer groups beside it
GATHERING_REGISTERS, REMAINING_REGISTERS = gl.constexpr(40), gl.constexpr(232)

#: The elements of one copy. A cache's strides are given in these, which tells the compiler that they are aligned.
UNIT = gl.constexpr(8)


@gluon.jit
def new_gathered_ring(cache, TILE: gl.constexpr, STAGES: gl.constexpr, GROUPS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    tiles = gl.allocate_shared_memory(cache[POINTER].dtype.element_ty, [STAGES, TILE, cache[PADDED_DIM]], LAYOUT)
    return Ring(tiles, new_barriers(STAGES, 32 * GATHERING_WARPS), new_barriers(STAGES, GROUPS))


@gluon.jit
def gather(ring, step, cache, pages, rows, first):
    """As `ring.fill`. The `rows`' slab is the sequence."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, UNIT], [4, 8], [GATHERING_WARPS, 1], [1, 0])
    kv = first + gl.arange(0, height_of(ring.tiles.shape), gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, width_of(ring.tiles.shape), gl.SliceLayout(0, LAYOUT))[None, :]
    page, present = pages_of(pages, rows.slab, kv, kv < rows.length)
    slot = kv.to(gl.uint32) % pages[PAGE_SIZE]
    starts = page.to(gl.int64) * cache[SLAB_STRIDE] + slot.to(gl.int32).to(gl.int64) * cache[ROW_STRIDE]
    head = cache[POINTER] + rows.head.to(gl.int64) * cache[HEAD_STRIDE] * UNIT
    wanted = present[:, None] & (columns < cache[HEAD_DIM])
    await_empty(ring, step)
    copy_async(ring.tiles.index(slot_of(ring, step)), head + columns + (starts * UNIT)[:, None], wanted)
    arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)


@gluon.jit
def presence_of(presence, entry, TILE: gl.constexpr, MASKED: gl.constexpr):
    """A masked tile's words."""
    words = (0,)
    if MASKED and is_given(presence):
        words = ()
        for number in gl.static_range(TILE // WORD):
            words += (gl.load(presence + ((entry >> 1) * (TILE // WORD) + number)),)
    return words


@gluon.jit
def hide_absent(scores, words, place):
    """Each of a thread's keys has a constant step, and so a constant word and bit."""
    word = gl.zeros_like(place.kv_step) + words[0]
    for number in gl.static_range(1, len(words)):
        word = gl.where(place.kv_step >= number * WORD, words[number], word)
    is_there = (word >> (place.kv_base & (WORD - 1))) & (1 << (place.kv_step & (WORD - 1)))
    return gl.where(is_there != 0, scores, float("-inf"))
