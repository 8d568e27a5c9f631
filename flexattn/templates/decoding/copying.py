"""How `step` copies its tiles to shared memory, a few turns ahead.

A turn earlier still, each thread finds the places of one key and its value, as `saving` has them, and leaves them for
the threads that copy those rows. `tiles` are a loop's first, their end and their distance. Where some are hidden, a
fourth member counts the visible ones up to each.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.pages import CACHED_PAGES, pages_of, without_block_padding
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM, POINTER
from flexattn.templates.decoding.saving import PLACE_BYTES, places_in
from flexattn.templates.decoding.values import WARPS, swizzled
from flexattn.triton_private import async_copy, copy_async, gl, gluon, thread_barrier

#: Two programs then fit on a processor in float8, and else one.
STAGES = gl.constexpr(3)

FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))

#: A thread takes 16 bytes each of some adjacent rows, whose places it reads at once.
COPY = gl.constexpr(gl.BlockedLayout([4, 8], [4, 8], [WARPS, 1], [1, 0]))


class Tiles(NamedTuple):
    k: Any
    v: Any
    key_places: Any  # these two have one more stage
    value_places: Any
    weights: Any


@record
class Cache(NamedTuple):
    """As `common.pages` has it. Beside a member that is no tuple, Triton 3.6 would lose the others' constants."""

    key: Any
    value: Any
    pages: Any
    rows: Any
    tiles: Any


@gluon.jit
def new_tiles(query, key, value, HEIGHT: gl.constexpr, TILE: gl.constexpr):
    DTYPE: gl.constexpr = query[POINTER].dtype.element_ty
    CACHED: gl.constexpr = key[POINTER].dtype.element_ty
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Tiles(
        gl.allocate_shared_memory(CACHED, [STAGES, TILE, key[PADDED_DIM]], swizzled(key[PADDED_DIM])),
        gl.allocate_shared_memory(CACHED, [STAGES, TILE, value[PADDED_DIM]], swizzled(value[PADDED_DIM])),
        gl.allocate_shared_memory(gl.int32, [STAGES + 1, TILE], PLAIN),
        gl.allocate_shared_memory(gl.int32, [STAGES + 1, TILE], PLAIN),
        gl.allocate_shared_memory(DTYPE, [HEIGHT, TILE], swizzled(TILE)),
    )


@gluon.jit
def stage_of(ring, turn):
    return ring.index(gl.to_tensor(turn % ring.shape[0]))


@gluon.jit
def present_keys(cache, turn, LAYOUT: gl.constexpr):
    return stage_of(cache.tiles.key_places, turn).load(LAYOUT) != -1


@gluon.jit
def turns_of(tiles):
    return gl.max(tiles[3], 0) if len(tiles) > 3 else gl.cdiv(gl.maximum(tiles[1] - tiles[0], 0), tiles[2])


@gluon.jit
def tile_of(tiles, turn):
    """After the last turn, it is no less than their end."""
    return tiles[0] + (gl.sum((tiles[3] <= turn).to(gl.int32), 0) if len(tiles) > 3 else turn) * tiles[2]


@gluon.jit
def keys_at(cache, tiles, turn):
    TILE: gl.constexpr = cache.tiles.k.shape[1]
    return tile_of(tiles, turn) * TILE + gl.arange(0, TILE, FLAT)


@gluon.jit
def pages_at(cache, site, context, tiles, turn):
    kv = keys_at(cache, tiles, turn)
    wanted = kv < gl.minimum(site.kv_len, tiles[1] * kv.shape[0])
    wanted = without_block_padding(wanted, kv, wanted, context)
    if is_given(cache.pages):
        return pages_of(cache.pages, site.b, kv, wanted)[0]
    else:
        return wanted.to(gl.int32) - 1


@gluon.jit
def leave_places(cache, tiles, turn, pages):
    kv, present = keys_at(cache, tiles, turn), pages >= 0
    if is_given(cache.pages):
        present &= pages < cache.pages[CACHED_PAGES]
    stage_of(cache.tiles.key_places, turn).store(places_in(cache.key, cache.pages, cache.rows, pages, kv, present))
    stage_of(cache.tiles.value_places, turn).store(places_in(cache.value, cache.pages, cache.rows, pages, kv, present))


@gluon.jit
def copy_rows(tile, tensor, places):
    columns = gl.arange(0, tensor[PADDED_DIM], gl.SliceLayout(0, COPY))[None, :]
    pointers = tensor[POINTER] + columns + places[:, None].to(gl.uint32).to(gl.int64) * (PLACE_BYTES // 2)
    copy_async(tile, gl.multiple_of(pointers, [1, 16]), (places[:, None] != -1) & (columns < tensor[HEAD_DIM]))


@gluon.jit
def copy_tile(cache, turn, WITH_VALUES: gl.constexpr):
    key_places = stage_of(cache.tiles.key_places, turn).load(gl.SliceLayout(1, COPY))
    value_places = stage_of(cache.tiles.value_places, turn).load(gl.SliceLayout(1, COPY))
    copy_rows(stage_of(cache.tiles.k, turn), cache.key, key_places)
    if WITH_VALUES:
        copy_rows(stage_of(cache.tiles.v, turn), cache.value, value_places)
    async_copy.commit_group()


@gluon.jit
def start_copying(cache, site, context, tiles, WITH_VALUES: gl.constexpr):
    """Into all stages but one. Returns what `look_ahead` takes."""
    pages = ()
    for turn in gl.static_range(STAGES + 1):
        pages += (pages_at(cache, site, context, tiles, turn),)
    async_copy.wait_group(0)  # an earlier loop has filled its spare stages with zeros
    thread_barrier()
    for turn in gl.static_range(STAGES):
        leave_places(cache, tiles, turn, pages[turn])
    thread_barrier()
    for turn in gl.static_range(STAGES - 1):
        copy_tile(cache, turn, WITH_VALUES)
    return pages[STAGES]


@gluon.jit
def await_tile(cache, turn, WITH_VALUES: gl.constexpr):
    """The stage before it is then free, and is filled again."""
    async_copy.wait_group(STAGES - 2)
    thread_barrier()
    copy_tile(cache, turn + STAGES - 1, WITH_VALUES)


@gluon.jit
def look_ahead(cache, site, context, tiles, turn, pages):
    """Once in each turn, with the pages that the last one returned."""
    leave_places(cache, tiles, turn + STAGES, pages)
    return pages_at(cache, site, context, tiles, turn + STAGES + 1)
