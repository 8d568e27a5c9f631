"""Fills a ring from a paged cache. A value that is beyond the length or in no page arrives as zeros.

There are three ways, from the fastest down:

- The cache comes as descriptors, whose block is a piece of a tile that lies within one page.
- It comes as a tensor of `common.rows`. The producer is then four warps, whose threads copy 16 bytes at a time.
- Those threads load and convert it, if it has another dtype than the query, or its rows are not aligned.
"""

from flexattn.templates.common.pages import PAGE_SIZE, converted, pages_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_DIM,
    HEAD_STRIDE,
    PADDED_DIM,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
)
from flexattn.templates.common.schedule import Rows
from flexattn.templates.hopper.ring import (
    CONSUMER_REGISTERS,
    FOR_WGMMA,
    PRODUCER_REGISTERS,
    Ring,
    await_empty,
    corner,
    height_of,
    new_barriers,
    slot_of,
    stacked,
    width_of,
)
from flexattn.templates.paged.states import WORD
from flexattn.triton_private import (
    arrive_after_copies,
    copy_async,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpreted,
    thread_barrier,
    tma_load,
)

GATHERING_WARPS = gl.constexpr(4)

#: A further field of such a tensor: whether it needs no converting
IS_COPIED = gl.constexpr(8)

#: The bytes that a converting thread loads at once. It has registers for two such loads.
_BYTES = gl.constexpr(64)


@gluon.constexpr_function
def is_gathered(cache):
    return isinstance(cache, gl.tuple) and len(cache) > IS_COPIED.value


@gluon.constexpr_function
def converts(key, value):
    return is_gathered(key) and not (key[IS_COPIED] and value[IS_COPIED])


@gluon.constexpr_function
def worker_registers(key, value):
    """Of a thread of the second consumer group, and of the producer. The first group gets as many as the second."""
    if is_gathered(key):
        return [216, 72] if converts(key, value) else [232, 40]
    return [CONSUMER_REGISTERS.value, PRODUCER_REGISTERS.value]


@gluon.jit
def new_paged_ring(
    cache, DTYPE: gl.constexpr, TILE: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr, GROUPS: gl.constexpr
):
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, TILE, tile_columns(DIM)], FOR_WGMMA)
    return Ring(tiles, new_barriers(STAGES, arrivals(cache)), new_barriers(STAGES, GROUPS))


@gluon.constexpr_function
def tile_columns(dim):
    return max(64, 1 << (dim - 1).bit_length())


@gluon.constexpr_function
def arrivals(cache):
    return 32 * GATHERING_WARPS.value if is_gathered(cache) and cache[IS_COPIED] else 1


@gluon.jit
def fill_from_pages(ring, step, cache, pages, rows, first):
    """As `ring.fill`. The `rows`' slab is the sequence."""
    if not is_gathered(cache):
        load_pieces(ring, step, cache, pages, rows, first)
    elif cache[IS_COPIED]:
        copy_rows(ring, step, cache, pages, rows, first)
    else:
        convert_rows(ring, step, cache, pages, rows, first)


@gluon.jit
def load_pieces(ring, step, descriptors, pages, rows, first):
    """TMA itself gives zeros for a page that is not in the cache. A key beyond the length may be anything, since its
    score is selected away. But a value is multiplied by 0, so a sequence's last ones take a bounded descriptor."""
    TILE: gl.constexpr = height_of(ring.tiles.shape)
    HEIGHT: gl.constexpr = height_of(descriptors[0].block_shape)
    found = ()
    for piece in gl.static_range(TILE // HEIGHT):  # all at once, for their latency
        found += (pages_of(pages, rows.slab, first + piece * HEIGHT, first + piece * HEIGHT < rows.length)[0],)
    await_empty(ring, step)
    mbarrier.expect(ring.full.index(slot_of(ring, step)), 2 * TILE * width_of(ring.tiles.shape))
    if len(descriptors) == 2 and first + TILE > rows.length:
        for number in range(TILE // HEIGHT):
            kv = first + number * HEIGHT
            page = page_at(pages, rows, kv)
            length = gl.where(page < 0, 0, slot_in_page(pages, kv) + gl.minimum(rows.length - kv, HEIGHT))
            load_piece(
                ring,
                step,
                descriptors[-1],
                Rows(gl.maximum(page, 0), rows.head, length),
                slot_in_page(pages, kv),
                number,
            )
    else:
        for piece in gl.static_range(TILE // HEIGHT):
            whole = Rows(found[piece].to(gl.int32), rows.head)
            load_piece(ring, step, descriptors[0], whole, slot_in_page(pages, first + piece * HEIGHT), piece)


@gluon.jit
def load_piece(ring, step, descriptor, rows, first, piece):
    """A tile lies in shared memory as strips of 64 columns, one after the other."""
    PIECES: gl.constexpr = height_of(ring.tiles.shape) // height_of(descriptor.block_shape)
    STRIPS: gl.constexpr = width_of(ring.tiles.shape) // 64
    SHAPE: gl.constexpr = stacked(ring.full.shape[0] * STRIPS * PIECES, descriptor.block_shape)
    places, slot = reinterpreted(ring.tiles, descriptor.dtype, SHAPE, descriptor.layout), slot_of(ring, step)
    for strip in gl.static_range(STRIPS):
        place = places.index((slot * STRIPS + strip) * PIECES + piece)
        tma_load(descriptor, corner(descriptor, rows, first, 64 * strip), ring.full.index(slot), place)


@gluon.jit
def slot_in_page(pages, kv):
    return (kv.to(gl.uint32) % pages[PAGE_SIZE]).to(gl.int32)


@gluon.jit
def page_at(pages, rows, kv):
    """Or -1, where there is none to read."""
    page, present = pages_of(pages, rows.slab, kv, kv < rows.length)
    return gl.where(present, page, -1).to(gl.int32)


@gluon.jit
def row_places(cache, pages, rows, page, kv, LAYOUT: gl.constexpr):
    """The pointers to these keys' rows, and which of those are to be read."""
    columns = gl.arange(0, cache[PADDED_DIM], gl.SliceLayout(0, LAYOUT))[None, :]
    slot = slot_in_page(pages, kv).to(gl.uint32).to(gl.int64)
    starts = page.to(gl.uint32).to(gl.int64) * cache[SLAB_STRIDE] + slot * cache[ROW_STRIDE]
    head = cache[POINTER] + rows.head.to(gl.int64) * cache[HEAD_STRIDE]
    pointers = head + columns.to(gl.int64) * cache[COLUMN_STRIDE] + starts[:, None]
    if cache[IS_COPIED]:  # Triton knows only of strides that are multiples of 16 elements
        pointers = gl.multiple_of(pointers, [1, 16])
    return pointers, (page >= 0)[:, None] & (columns < cache[HEAD_DIM])


@gluon.jit
def copy_rows(ring, step, cache, pages, rows, first):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [GATHERING_WARPS, 1], [1, 0])
    kv = first + gl.arange(0, height_of(ring.tiles.shape), gl.SliceLayout(1, LAYOUT))
    pointers, wanted = row_places(cache, pages, rows, page_at(pages, rows, kv), kv, LAYOUT)
    await_empty(ring, step)
    copy_async(ring.tiles.index(slot_of(ring, step)), pointers, wanted)
    arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)


@gluon.constexpr_function
def converting_layout(columns, dtype):
    each = 128 // dtype.primitive_bitwidth
    threads = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // threads, threads], [GATHERING_WARPS.value, 1], [1, 0])


@gluon.jit
def convert_rows(ring, step, cache, pages, rows, first):
    """Each piece is loaded while the one before is converted."""
    DTYPE: gl.constexpr = cache[POINTER].dtype.element_ty
    LAYOUT: gl.constexpr = converting_layout(cache[PADDED_DIM], DTYPE)
    HEIGHT: gl.constexpr = min(64, 32 * GATHERING_WARPS * _BYTES * 8 // DTYPE.primitive_bitwidth // cache[PADDED_DIM])
    PIECES: gl.constexpr = height_of(ring.tiles.shape) // HEIGHT
    kv, found = first + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), ()
    for piece in gl.static_range(PIECES):
        found += (page_at(pages, rows, kv + piece * HEIGHT),)
    following = gl.load(*row_places(cache, pages, rows, found[0], kv, LAYOUT), other=0.0)
    tile = ring.tiles.index(slot_of(ring, step))
    for piece in gl.static_range(PIECES):
        loaded = following
        if piece + 1 < PIECES:
            places = row_places(cache, pages, rows, found[piece + 1], kv + (piece + 1) * HEIGHT, LAYOUT)
            following = gl.load(*places, other=0.0)
        if piece == 0:
            await_empty(ring, step)
        tile.slice(piece * HEIGHT, HEIGHT).store(converted(loaded, tile.dtype))
    fence_async_shared()
    thread_barrier()
    mbarrier.arrive(ring.full.index(slot_of(ring, step)))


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
