"""How `step` copies its tiles to shared memory, a few turns ahead.

A turn earlier still, each thread finds the place of one key or value, as `saving` has it, and leaves it for the threads
that copy that row. `tiles` are a loop's first, their end and their distance. Where some are hidden, a fourth member has
a bit for each that is not. `stages` are the keys' and the values', of which a loop may lack one.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.pages import is_cached, pages_of, without_block_padding
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM, POINTER
from flexattn.templates.decoding.layouts import FLAT, PLAIN, WARPS, ones_in, running_counts, swizzled
from flexattn.templates.decoding.saving import PLACE_BYTES, places_in
from flexattn.triton_private import async_copy, copy_async, gl, gluon, thread_barrier

#: As many as fit in 16 bits. In float8, more are slower.
STAGES = gl.constexpr(3)

#: A thread takes 16 bytes each of some adjacent rows, whose places it reads at once.
COPY = gl.constexpr(gl.BlockedLayout([4, 8], [4, 8], [WARPS, 1], [1, 0]))

KEYS, VALUES = gl.constexpr(0), gl.constexpr(1)


class Stages(NamedTuple):
    tiles: Any
    places: Any  # these have room for more turns


@record
class Source(NamedTuple):
    """Of one sequence and head. It is built where it is passed: assigned to a name, it would lose its constants."""

    caches: Any  # the keys and the values
    pages: Any
    rows: Any
    sequence: Any
    length: Any
    context: Any
    TILE: Any


@gluon.jit
def new_stages(source, SIDE: gl.constexpr, COUNT: gl.constexpr = STAGES, LAYOUT: gl.constexpr = None):
    WIDTH: gl.constexpr = source.caches[SIDE][PADDED_DIM]
    DTYPE: gl.constexpr = source.caches[SIDE][POINTER].dtype.element_ty
    return Stages(
        gl.allocate_shared_memory(DTYPE, [COUNT, source.TILE, WIDTH], swizzled(WIDTH) if LAYOUT is None else LAYOUT),
        gl.allocate_shared_memory(gl.int32, [max(COUNT, STAGES) + 1, source.TILE], PLAIN),
    )


@gluon.jit
def stage_of(ring, turn):
    return ring.index((gl.to_tensor(turn).to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def turns_of(tiles):
    if len(tiles) > 3:
        return ones_in(tiles[3])
    else:
        return gl.cdiv(gl.maximum(tiles[1] - tiles[0], 0), tiles[2])


@gluon.jit
def tile_of(tiles, turn):
    """After the last turn, it is no less than their end."""
    if len(tiles) > 3:
        turn = gl.sum((running_counts(tiles[3]) <= turn).to(gl.int32), 0)
    return tiles[0] + turn * tiles[2]


@gluon.jit
def keys_of(source, tile):
    return tile * source.TILE + gl.arange(0, source.TILE, FLAT)


@gluon.jit
def pages_at(source, tile, end):
    """There are none from the `end` of the tiles on."""
    kv = keys_of(source, tile)
    wanted = kv < gl.minimum(source.length, end * source.TILE)
    wanted = without_block_padding(wanted, kv, wanted, source.context)
    if is_given(source.pages):
        return pages_of(source.pages, source.sequence, kv, wanted)[0]
    else:
        return wanted.to(gl.int32) - 1


@gluon.jit
def places_at(source, SIDE: gl.constexpr, kv, pages):
    present = is_cached(source.pages, pages) if is_given(source.pages) else pages >= 0
    return places_in(source.caches[SIDE], source.pages, source.rows, pages, kv, present)


@gluon.jit
def leave_places(stages, source, turn, tile, pages):
    for side in gl.static_range(2):
        if is_given(stages[side]):
            stage_of(stages[side].places, turn).store(places_at(source, side, keys_of(source, tile), pages))


@gluon.jit
def copy_tile(stages, source, turn, FIRST: gl.constexpr = KEYS, LAST: gl.constexpr = VALUES):
    places = ()
    for side in gl.static_range(FIRST, LAST + 1):  # first, or the second would wait behind the copies
        places += (stage_of(stages[side].places, turn).load(gl.SliceLayout(1, COPY)) if is_given(stages[side]) else 0,)
    for side in gl.static_range(FIRST, LAST + 1):
        if is_given(stages[side]):
            columns = gl.arange(0, source.caches[side][PADDED_DIM], gl.SliceLayout(0, COPY))[None, :]
            first_row, wanted = source.caches[side][POINTER] + columns, columns < source.caches[side][HEAD_DIM]
            copy_rows(stage_of(stages[side].tiles, turn), first_row, places[side - FIRST][:, None], wanted)
    async_copy.commit_group()


@gluon.jit
def copy_rows(tile, first_row, places, wanted):
    """Of 16-bit elements. `first_row` points to the cache's. A row that has no place is zeros."""
    pointers = first_row + places.to(gl.uint32).to(gl.int64) * (PLACE_BYTES // 2)
    copy_async(tile, gl.multiple_of(pointers, [1, 16]), (places != -1) & wanted)


@gluon.jit
def start_copying(stages, source, tiles):
    """Into all stages but one. Returns the pages of this turn and the next ones, for `look_ahead`."""
    pages = ()
    for turn in gl.static_range(STAGES + 1):
        pages += (pages_at(source, tile_of(tiles, turn), tiles[1]),)
    for turn in gl.static_range(STAGES):
        leave_places(stages, source, turn, tile_of(tiles, turn), pages[turn])
    thread_barrier()
    for turn in gl.static_range(stages[KEYS].tiles.shape[0] - 1):
        copy_tile(stages, source, turn)
    return pages


@gluon.jit
def await_tile():
    async_copy.wait_group(STAGES - 2)
    thread_barrier()


@gluon.jit
def refill(stages, source, turn):
    """The stage before this turn's, which is free once that has arrived."""
    copy_tile(stages, source, turn + STAGES - 1)


@gluon.jit
def look_ahead(stages, source, tiles, turn, pages):
    """Once in each turn, with the pages that the last one returned."""
    leave_places(stages, source, turn + STAGES, tile_of(tiles, turn + STAGES), pages[STAGES])
    return pages[1:] + (pages_at(source, tile_of(tiles, turn + STAGES + 1), tiles[1]),)


@gluon.jit
def stop_copying():
    """The last turns have filled spare stages with zeros."""
    async_copy.wait_group(0)
    thread_barrier()
