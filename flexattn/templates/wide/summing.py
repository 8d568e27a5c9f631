"""The two groups of `forward` that multiply the weights by half of the values each, and store the result."""

import triton.language as tl

from flexattn.templates.common.rows import COLUMN_STRIDE, HEAD_DIM
from flexattn.templates.decoding.layouts import product_layout
from flexattn.templates.hopper.ring import await_full, release, slot_of
from flexattn.templates.hopper.softmax import scale_result
from flexattn.templates.wide.loading import ROW_LAYOUT, recorded, row_starts, rows_of, share_at
from flexattn.templates.wide.products import PIECE, add_products
from flexattn.templates.wide.shares import COUNT, FIRST_PART_ROW, Q_SLAB, REAL_ROWS, VISITS
from flexattn.triton_private import gl, gluon, mbarrier, thread_barrier


@gluon.jit
def take(ring, step):
    await_full(ring, step)
    return ring.tiles.index(slot_of(ring, step))


@gluon.jit
def part_places(share, offsets):
    return gl.load(share.record + FIRST_PART_ROW) + offsets * share.distance


@gluon.jit
def add_up(shared, shares, sizes, out, parts, SIDE: gl.constexpr, WAITS: gl.constexpr):
    values, first, done = shared.v[SIDE], gl.to_tensor(0), gl.to_tensor(0)
    for number in tl.range(gl.program_id(0), shares[COUNT], gl.num_programs(0), disable_licm=True):
        share = share_at(shares, number, sizes)
        if recorded(share, REAL_ROWS) > 0:
            end = first + recorded(share, VISITS)
            result = sum_tiles(shared, values, first, end, done, WAITS)
            if share.distance == 1:
                store_half(values, first, end, result, share, out, SIDE)
            else:
                if end > first:
                    release(values, end - 1)
                store_part(parts, result, share, SIDE)
            first, done = end, done + 1


@gluon.jit
def sum_tiles(shared, values, first, end, done, WAITS: gl.constexpr):
    """The last tile of values is not released."""
    ROWS: gl.constexpr = shared.factors.shape[0]
    LAYOUT: gl.constexpr = product_layout(ROWS, PIECE)
    result = ()
    for _ in gl.static_range(values.tiles.shape[2] // PIECE):
        result += (gl.zeros([ROWS, PIECE], gl.float32, LAYOUT),)
    for step in range(first, end):
        weights = take(shared.weights, step + done)
        result = scale_result(result, shared.factors.load(gl.SliceLayout(1, LAYOUT)))
        if WAITS:
            mbarrier.wait(shared.started.index(0), (step + 1) & 1, pred=step + 1 < end)
        result = add_products(result, weights, take(values, step))
        if step + 1 < end:
            release(values, step)
        release(shared.weights, step + done)
    await_full(shared.weights, end + done)
    result = scale_result(result, shared.factors.load(gl.SliceLayout(1, LAYOUT)))
    thread_barrier()
    release(shared.weights, end + done)
    return result


@gluon.jit
def store_part(parts, result, share, SIDE: gl.constexpr):
    LAYOUT: gl.constexpr = result[0].type.layout
    HALF: gl.constexpr = PIECE * len(result)
    offsets = gl.arange(0, result[0].shape[0], gl.SliceLayout(1, LAYOUT))
    columns = SIDE * HALF + gl.arange(0, PIECE, gl.SliceLayout(0, LAYOUT))
    places = parts.results + part_places(share, offsets)[:, None] * (2 * HALF) + columns[None, :]
    for number in gl.static_range(len(result)):
        gl.store(places + number * PIECE, result[number], mask=(offsets < recorded(share, REAL_ROWS))[:, None])


@gluon.jit
def store_half(values, first, end, result, share, out, SIDE: gl.constexpr):
    """By way of the last values' place, after which a warp has whole runs of a row. Without those it is 0."""
    ROWS: gl.constexpr = result[0].shape[0]
    if end > first:
        spare = values.tiles.index(slot_of(values, end - 1)).slice(0, ROWS)
        for number in gl.static_range(len(result)):
            spare.slice(number * PIECE, PIECE, dim=1).store(result[number].to(spare.dtype))
        thread_barrier()
        half = spare.load(ROW_LAYOUT)
        thread_barrier()
        release(values, end - 1)
        store_rows(half, share, out, SIDE)
    else:
        store_rows(gl.zeros([ROWS, PIECE * len(result)], values.tiles.dtype, ROW_LAYOUT), share, out, SIDE)


@gluon.jit
def store_rows(half, share, out, SIDE: gl.constexpr):
    ROWS: gl.constexpr = half.shape[0]
    HALF: gl.constexpr = half.shape[1]
    rows = rows_of(share, gl.arange(0, ROWS, gl.SliceLayout(1, ROW_LAYOUT)))
    columns = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    starts = row_starts(out, recorded(share, Q_SLAB), rows.q, rows.h)[:, None]
    wanted = rows.real[:, None] & (columns < out[HEAD_DIM])
    gl.store(starts + columns.to(gl.int64) * out[COLUMN_STRIDE], half, mask=wanted)
