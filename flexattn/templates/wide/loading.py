"""Where a share's rows and keys lie, and the producer, whose four warps copy them to shared memory.

A head is cut into slices: two halves, and any columns that the keys have beyond the values. Each slice has a ring of
its own. `value` is absent if it is the keys' leading columns.
"""

from typing import Any, NamedTuple

from flexattn.templates.chosen.lists import BLOCK_SIZE
from flexattn.templates.common.pages import PAGE_SIZE, pages_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import COLUMN_STRIDE, HEAD_DIM, HEAD_STRIDE, POINTER, ROW_STRIDE, SLAB_STRIDE
from flexattn.templates.common.scores import MASK
from flexattn.templates.decoding.splits import HeadRows
from flexattn.templates.decoding.tiles import may_hide
from flexattn.templates.hopper.ring import Ring, await_empty, new_barriers, slot_of
from flexattn.templates.wide.shares import (
    DISTANCE,
    FIRST_HEAD,
    FIRST_QUERY,
    FIRST_TILE,
    KV_HEAD,
    KV_LEN,
    KV_SLAB,
    Q_SLAB,
    REAL_ROWS,
    SEQUENCE,
    TILE,
    VISITS,
)
from flexattn.triton_private import arrive_after_copies, copy_async, gl, gluon, mbarrier, thread_barrier

ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Share(NamedTuple):
    record: Any
    visible: Any  # its first word
    group: Any
    slots: Any  # of a list of chosen keys


class Keys(NamedTuple):
    """For each column of a tile."""

    kv: Any
    present: Any
    slab: Any  # these two place it in the keys and the values
    row: Any


@gluon.jit
def recorded(share, FIELD: gl.constexpr):
    return gl.load(share.record + FIELD).to(gl.int32)


@gluon.jit
def new_ring(DTYPE: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr):
    """Each of the producer's threads reports its copies. One group has a slice's last use, and releases it."""
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, TILE, COLUMNS], gl.NVMMASharedLayout(128, 16, rank=2))
    return Ring(tiles, new_barriers(STAGES, 128), new_barriers(STAGES, 1))


@gluon.jit
def new_rings(DTYPE: gl.constexpr, HALF: gl.constexpr, REST: gl.constexpr, STAGES: gl.constexpr):
    if REST > 0:
        return new_ring(DTYPE, HALF, STAGES), new_ring(DTYPE, HALF, STAGES), new_ring(DTYPE, REST, STAGES)
    else:
        return new_ring(DTYPE, HALF, STAGES), new_ring(DTYPE, HALF, STAGES)


@gluon.jit
def new_columns(STAGES: gl.constexpr):
    """A stage is empty once that of the keys' first slice is."""
    full = new_barriers(STAGES, 1)
    return Ring(gl.allocate_shared_memory(gl.int32, [STAGES, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])), full, full)


@gluon.jit
def publish(shared, step, keys):
    """Each column's position, or -1 if it has no key. So the scores' group need not read lists and pages again."""
    await_empty(shared.k[0], step)
    shared.columns.tiles.index(slot_of(shared.columns, step)).store(gl.where(keys.present, keys.kv, -1))
    thread_barrier()
    mbarrier.arrive(shared.columns.full.index(slot_of(shared.columns, step)))


@gluon.jit
def rows_of(share, LAYOUT: gl.constexpr):
    offsets, count = gl.arange(0, TILE, LAYOUT), recorded(share, REAL_ROWS)
    places = recorded(share, FIRST_HEAD) + gl.minimum(offsets, count - 1)
    h = recorded(share, KV_HEAD) * share.group + places % share.group
    return HeadRows(recorded(share, FIRST_QUERY) + places // share.group, h, offsets < count)


@gluon.jit
def row_starts(tensor, slab, row, h):
    starts = slab.to(gl.int64) * tensor[SLAB_STRIDE] + row.to(gl.int64) * tensor[ROW_STRIDE]
    return tensor[POINTER] + (starts + h.to(gl.int64) * tensor[HEAD_STRIDE])


@gluon.jit
def next_visible(share, turn, lists, context, MODS):
    """From this turn on. There must be one."""
    if not is_given(lists) and may_hide(context, MODS[MASK]):
        while (gl.load(share.visible + (turn >> 6)) >> (turn & 63).to(gl.int64)) & 1 == 0:
            turn += 1
    return turn


@gluon.jit
def first_column(share, turn):
    return (recorded(share, FIRST_TILE) + turn * recorded(share, DISTANCE)) * TILE


@gluon.jit
def keys_at(share, first, lists, pages, LAYOUT: gl.constexpr):
    """A wrong entry or page holds no key."""
    kv, kv_len = first + gl.arange(0, TILE, LAYOUT), recorded(share, KV_LEN)
    present = kv < kv_len
    if is_given(lists):
        SIZE: gl.constexpr = lists[BLOCK_SIZE]
        own = row_starts(lists, recorded(share, Q_SLAB), recorded(share, FIRST_QUERY), recorded(share, KV_HEAD))
        entries = gl.load(own + (kv // SIZE).to(gl.int64) * lists[COLUMN_STRIDE], mask=kv < share.slots, other=-1)
        kv = entries.to(gl.int32) * SIZE + kv % SIZE
        present = (entries >= 0) & (entries < gl.cdiv(kv_len, SIZE)) & (kv < kv_len)
    if is_given(pages):
        page, present = pages_of(pages, recorded(share, SEQUENCE), kv, present)
        return Keys(kv, present, page, kv.to(gl.uint32) % pages[PAGE_SIZE])
    else:
        return Keys(kv, present, recorded(share, KV_SLAB), kv)


@gluon.jit
def copy_slice(rings, step, starts, wanted, DIM: gl.constexpr, NUMBER: gl.constexpr):
    ring = rings[NUMBER]
    columns = (
        NUMBER * rings[0].tiles.shape[2] + gl.arange(0, ring.tiles.shape[2], gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    )
    pointers = gl.multiple_of(starts[:, None] + columns, [1, 16])
    await_empty(ring, step)
    copy_async(ring.tiles.index(slot_of(ring, step)), pointers, wanted[:, None] & (columns < DIM))
    arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)


@gluon.jit
def copy_rows(rings, step, tensor, slab, row, h, wanted):
    starts = row_starts(tensor, slab, row, h)
    for number in gl.static_range(len(rings)):
        copy_slice(rings, step, starts, wanted, tensor[HEAD_DIM], number)


@gluon.jit
def producer(shared, share, query, key, value, lists, pages, context, MODS):
    ROWS: gl.constexpr = gl.SliceLayout(1, ROW_LAYOUT)
    rows, kv_h, turn = rows_of(share, ROWS), recorded(share, KV_HEAD), gl.to_tensor(0)
    copy_rows(shared.q, 0, query, recorded(share, Q_SLAB), rows.q, rows.h, rows.real)
    for step in range(recorded(share, VISITS)):
        turn = next_visible(share, turn, lists, context, MODS)
        keys = keys_at(share, first_column(share, turn), lists, pages, ROWS)
        starts = row_starts(key, keys.slab, keys.row, kv_h)
        if len(shared.k) == 3:  # this slice is the first to be free
            copy_slice(shared.k, step, starts, keys.present, key[HEAD_DIM], 2)
        if is_given(lists) or is_given(pages):
            publish(shared, step, keys)
        for side in gl.static_range(2):
            copy_slice(shared.k, step, starts, keys.present, key[HEAD_DIM], side)
        if is_given(value):
            copy_rows(shared.v, step, value, keys.slab, keys.row, kv_h, keys.present)
        turn += 1
