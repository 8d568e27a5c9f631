"""Where a share's rows and keys lie, and the producer, whose four warps copy them to shared memory.

A head is cut into slices: two halves, and any columns that the keys have beyond the values. Each slice has a ring of
its own. `value` is absent if it is the keys' leading columns.
"""

from typing import Any, NamedTuple

import triton.language as tl

from flexattn.templates.chosen.lists import BLOCK_SIZE
from flexattn.templates.common.pages import PAGE_SIZE, is_cached, pages_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_DIM,
    HEAD_STRIDE,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
)
from flexattn.templates.common.scores import MASK
from flexattn.templates.decoding.splits import HeadRows
from flexattn.templates.decoding.tiles import may_hide
from flexattn.templates.hopper.ring import FOR_WGMMA, Ring, await_empty, new_barriers, slot_of
from flexattn.templates.wide.shares import (
    COUNT,
    DISTANCE,
    FIELDS,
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
    # These are the record's. Read in a loop, each would wait behind the producer's copies.
    first_tile: Any
    distance: Any
    kv_len: Any
    b: Any
    kv_h: Any
    kv_slab: Any


class Keys(NamedTuple):
    """For each column of a tile."""

    kv: Any
    present: Any
    slab: Any  # these two place it in the keys and the values
    row: Any


@gluon.jit
def share_at(shares, number, sizes):
    """They go backwards, which under a causal mask has the heaviest first."""
    records, visible, words, count, slots = shares
    place = (count - 1 - number).to(gl.int64)
    record, fields = records + place * FIELDS, ()
    for field in gl.static_range(6):
        fields += (gl.load(record + (FIRST_TILE, DISTANCE, KV_LEN, SEQUENCE, KV_HEAD, KV_SLAB)[field]).to(gl.int32),)
    return Share(record, visible + place * words, sizes.group, slots, *fields)


@gluon.jit
def recorded(share, FIELD: gl.constexpr):
    return gl.load(share.record + FIELD).to(gl.int32)


@gluon.jit
def new_ring(DTYPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr):
    """Each of the producer's threads reports its copies. One group has a slice's last use, and releases it."""
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, COLUMNS], FOR_WGMMA)
    return Ring(tiles, new_barriers(STAGES, 128), new_barriers(STAGES, 1))


@gluon.jit
def new_rings(DTYPE: gl.constexpr, ROWS: gl.constexpr, HALF: gl.constexpr, REST: gl.constexpr, STAGES: gl.constexpr):
    left, right = new_ring(DTYPE, ROWS, HALF, STAGES), new_ring(DTYPE, ROWS, HALF, STAGES)
    return (left, right, new_ring(DTYPE, ROWS, REST, STAGES)) if REST > 0 else (left, right)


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
def rows_of(share, offsets):
    count = recorded(share, REAL_ROWS)
    places = recorded(share, FIRST_HEAD) + gl.minimum(offsets, count - 1)
    h = share.kv_h * share.group + places % share.group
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
def first_column(share, turn):
    return (share.first_tile + turn * share.distance) * TILE


@gluon.jit
def columns_at(share, turn):
    return first_column(share, turn) + gl.arange(0, TILE, gl.SliceLayout(1, ROW_LAYOUT))


@gluon.jit
def look_up(share, turn, own_list, lists, pages):
    """A tile's entries in the list, or else in the page table."""
    kv = columns_at(share, turn)
    if is_given(lists):
        places = own_list + (kv // lists[BLOCK_SIZE]).to(gl.int64) * lists[COLUMN_STRIDE]
        return gl.load(places, mask=kv < share.slots, other=-1)
    elif is_given(pages):
        return pages_of(pages, share.b, kv, kv < share.kv_len)[0]
    else:
        return kv


@gluon.jit
def keys_at(share, turn, entries, lists, pages):
    """A wrong entry or page holds no key."""
    kv = columns_at(share, turn)
    present = kv < share.kv_len
    if is_given(lists):
        SIZE: gl.constexpr = lists[BLOCK_SIZE]
        kv = entries.to(gl.int32) * SIZE + kv % SIZE
        present = (entries >= 0) & (entries < gl.cdiv(share.kv_len, SIZE)) & (kv < share.kv_len)
    if is_given(pages):
        page = pages_of(pages, share.b, kv, present)[0] if is_given(lists) else entries
        return Keys(kv, is_cached(pages, page), page, kv.to(gl.uint32) % pages[PAGE_SIZE])
    else:
        return Keys(kv, present, share.kv_slab, kv)


@gluon.jit
def copy_tile(shared, step, keys, kv_h, key, value, HAS_HOLES: gl.constexpr):
    starts = row_starts(key, keys.slab, keys.row, kv_h)
    if len(shared.k) == 3:  # this slice is the first to be free
        copy_slice(shared.k, step, starts, keys.present, key[HEAD_DIM], 2)
    if HAS_HOLES:
        publish(shared, step, keys)
    for side in gl.static_range(2):
        copy_slice(shared.k, step, starts, keys.present, key[HEAD_DIM], side)
    if is_given(value):
        copy_rows(shared.v, step, value, keys.slab, keys.row, kv_h, keys.present)


@gluon.jit
def copy_tiles(shared, share, first, done, query, key, value, lists, pages, context, MODS):
    """Each tile is looked up before the copies of the last one, behind which that load would wait."""
    visits, own_list, turn = recorded(share, VISITS), 0, gl.to_tensor(0)
    if is_given(lists):
        own_list = row_starts(lists, recorded(share, Q_SLAB), recorded(share, FIRST_QUERY), share.kv_h)
    if visits > 0:
        turn = next_visible(share, turn, lists, context, MODS)
    entries = look_up(share, turn, own_list, lists, pages)
    rows = rows_of(share, gl.arange(0, shared.factors.shape[0], gl.SliceLayout(1, ROW_LAYOUT)))
    copy_rows(shared.q, done, query, recorded(share, Q_SLAB), rows.q, rows.h, rows.real)
    # Triton 3.6 takes `first` for unused if it only bounds this loop, and then stops advancing it.
    for visit in range(visits):
        keys = keys_at(share, turn, entries, lists, pages)
        turn += 1
        if visit + 1 < visits:
            turn = next_visible(share, turn, lists, context, MODS)
        entries = look_up(share, turn, own_list, lists, pages)
        copy_tile(shared, first + visit, keys, share.kv_h, key, value, is_given(lists) or is_given(pages))


@gluon.jit
def producer(shared, shares, sizes, query, key, value, lists, pages, context, MODS):
    first, done = gl.to_tensor(0), gl.to_tensor(0)
    for number in tl.range(gl.program_id(0), shares[COUNT], gl.num_programs(0), disable_licm=True):
        share = share_at(shares, number, sizes)
        if recorded(share, REAL_ROWS) > 0:
            end = first + recorded(share, VISITS)
            copy_tiles(shared, share, first, done, query, key, value, lists, pages, context, MODS)
            first, done = end, done + 1
