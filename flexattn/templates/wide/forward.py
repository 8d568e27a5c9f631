"""The forward for wide heads. A result of 64 rows by 512 columns fills the registers of two warp groups.

So one group finds the scores and their softmax, and hands each tile's weights on through shared memory. Each of two
others multiplies them by half of the values. Queries and two tiles of keys fill the rest of that memory.

To start two tiles' products before either's softmax loses 4 to 10%.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.context import OPERANDS, SCALE
from flexattn.templates.common.pages import head_scale, scaled_product
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import COLUMN_STRIDE, HEAD_DIM, POINTER
from flexattn.templates.common.schedule import Rows, Sizes, first_statistic
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    GAIN,
    MASK_FAULT,
    PARTIAL,
    Positions,
    Site,
    Statistics,
    Tile,
    across,
    finish_rows,
    no_scores_yet,
    place_of,
    raise_maximum,
    row_maximum,
    running_weights,
    steady_terms,
    tile_scores,
    tile_terms,
)
from flexattn.templates.decoding.splits import Parts, with_heads
from flexattn.templates.hopper.products import accumulator_layout, new_accumulator
from flexattn.templates.hopper.ring import (
    Ring,
    await_empty,
    await_full,
    new_barriers,
    opaque,
    release,
    slot_of,
    unforeseen_zero,
)
from flexattn.templates.hopper.softmax import row_maxima, row_sums, scale_result, scale_rows, thread_maxima, thread_sums
from flexattn.templates.wide.loading import (
    ROW_LAYOUT,
    Share,
    first_column,
    new_columns,
    new_rings,
    next_visible,
    producer,
    recorded,
    row_starts,
    rows_of,
)
from flexattn.templates.wide.shares import (
    DISTANCE,
    FIELDS,
    FIRST_PART_ROW,
    FIRST_STATE,
    KV_HEAD,
    KV_LEN,
    Q_LEN,
    Q_SLAB,
    REAL_ROWS,
    SEQUENCE,
    SHIFT,
    TILE,
    VISITS,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    thread_barrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

#: Of a thread: at the launch, in a group that sums, and in the producer. The scores' group gets what is left.
LAUNCH_REGISTERS = 128
SUMMING_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(160), gl.constexpr(56)

#: The columns of one product with the values. ptxas refuses a wider one where the launch has so few registers.
PIECE = gl.constexpr(128)


class Shared(NamedTuple):
    q: Any  # these three have a ring for each slice
    k: Any
    v: Any
    columns: Any  # a ring of each tile's keys, as `loading.publish` writes them
    weights: Any  # a ring of one stage
    factors: Any  # with each tile's weights, for the rows' earlier sums; after the last, for their results


class OwnRows(NamedTuple):
    terms: Any
    q: Any  # `Positions`
    k_scale: Any


class Softmax(NamedTuple):
    """What one tile leaves for the next."""

    turn: Any  # from which to look for it
    running: Any
    sums: Any  # each thread's part of its rows' sums


@gluon.jit
def wide_forward(
    query, key, value, out, stats, parts, shares, lists, pages, scales, sizes, context,
    HALF: gl.constexpr, REST: gl.constexpr, PACKED: gl.constexpr, MODS,
):  # fmt: skip
    DTYPE: gl.constexpr = query[POINTER].dtype.element_ty
    STAGES: gl.constexpr = 1 if is_given(value) else 2
    stats, parts, sizes = Statistics(*stats), Parts(*parts), Sizes(*sizes)
    records, visible, words, slots = shares
    number = (gl.num_programs(0) - 1 - gl.program_id(0)).to(gl.int64)  # under a causal mask, the heaviest first
    share = Share(records + number * FIELDS, visible + number * words, sizes.group, slots)
    if recorded(share, REAL_ROWS) > 0:
        keys = new_rings(DTYPE, HALF, REST, STAGES)
        tiles = gl.allocate_shared_memory(DTYPE, [1, TILE, TILE], gl.NVMMASharedLayout(128, 16, rank=2))
        shared = Shared(
            new_rings(DTYPE, HALF, REST, 1),
            keys,
            new_rings(DTYPE, HALF, 0, 1) if is_given(value) else keys,
            new_columns(STAGES),
            Ring(tiles, new_barriers(1, 1), new_barriers(1, 2)),
            gl.allocate_shared_memory(gl.float32, [TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        )
        gl.warp_specialize(
            [
                (weigh, (shared, share, stats, parts, lists, pages, scales, sizes, context, MODS, PACKED)),
                (add_up, (shared, share, out, parts, 0)),
                (add_up, (shared, share, out, parts, 1)),
                (producer, (shared, share, query, key, value, lists, pages, context, MODS)),
            ],
            [4, 4, 4],
            [SUMMING_REGISTERS, SUMMING_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.jit
def take(ring, step):
    await_full(ring, step)
    return ring.tiles.index(slot_of(ring, step))


@gluon.jit
def weigh(shared, share, stats, parts, lists, pages, scales, sizes, context, MODS, PACKED: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TILE))
    rows, kv_h = rows_of(share, ROWS), recorded(share, KV_HEAD)
    lengths = (recorded(share, Q_LEN), recorded(share, KV_LEN), recorded(share, SHIFT))
    site = Site(recorded(share, SEQUENCE), rows.h[:, None], *lengths, share.record + FIRST_STATE if PACKED else 0)
    q = Positions(rows.q[:, None], rows.q[:, None], gl.zeros_like(rows.q)[:, None])
    terms = steady_terms(q, site, context, MODS, False)
    own = OwnRows(terms, q, head_scale(scales[0], kv_h))
    running = no_scores_yet(gl.zeros([TILE], gl.float32, ROWS), terms[GAIN], MODS)
    state = Softmax(gl.to_tensor(0), running, thread_sums(new_accumulator(TILE)))
    visits = recorded(share, VISITS)
    for number in gl.static_range(len(shared.q)):
        await_full(shared.q[number], 0)
    for step in range(visits):
        state = take_tile(step, state, own, shared, share, lists, pages, scales, site, context, MODS)
    _, running, sums = state
    row_sum = row_sums(sums, TILE)
    maximum, factor = row_maximum(running, row_sum, terms[GAIN], MODS)
    factor *= finish(stats, parts, share, maximum, row_sum * factor, rows, site, sizes, PACKED)
    await_empty(shared.weights, visits)
    hand_on(shared, factor * head_scale(scales[1], kv_h))


@gluon.jit
def take_tile(step, state, own, shared, share, lists, pages, scales, site, context, MODS):
    COLUMNS: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE))
    turn, running, sums = state
    product = start_scores(shared, step)
    turn = next_visible(share, turn, lists, context, MODS)
    first = first_column(share, turn)
    kv = across(first, gl.arange(0, TILE, COLUMNS))
    keys = take(shared.columns, step).load(COLUMNS)[None, :] if is_given(lists) or is_given(pages) else kv.whole
    if is_given(lists):
        kv = Positions(gl.maximum(keys, 0), gl.maximum(keys, 0), gl.zeros_like(kv.step))
    place = place_of(own.q, kv, site, False)
    tile = Tile(tile_terms(own.terms, place, context, MODS, True), place, own.q.whole)
    product = warpgroup_mma_wait(0, deps=[product])
    # With two stages, the halves serve as values too.
    for number in gl.static_range(2 if shared.k[0].full.shape[0] == 2 else 0, len(shared.k)):
        release(shared.k[number], step)
    if is_given(scales[0]):
        product = scaled_product(product, own.k_scale)
    scores = scores_of(product, tile, first, keys, site, context, MODS, is_given(lists) or is_given(pages))
    running, rescale = raise_maximum(row_maxima(thread_maxima(scores), scores), running, own.terms[GAIN], MODS)
    weights = running_weights(scores, running, own.terms[GAIN], MODS)
    await_empty(shared.weights, step)
    shared.weights.tiles.index(0).store(weights.to(shared.weights.tiles.dtype))
    hand_on(shared, rescale)
    return Softmax(turn + 1, running, thread_sums(weights) + scale_rows(sums, rescale))


@gluon.jit
def start_scores(shared, step):
    """The slices go in their order, so that the backward finds the same bits. Each makes its wgmma descriptors
    anew, which would otherwise be kept in registers, and spill."""
    product = new_accumulator(TILE)
    for number in gl.static_range(len(shared.k)):
        await_full(shared.k[number], step)
        zero = unforeseen_zero(opaque(step))
        queries = shared.q[number].tiles.index(zero)
        keys = shared.k[number].tiles.index(slot_of(shared.k[number], step) + zero)
        product = warpgroup_mma(queries, keys.permute((1, 0)), product, use_acc=number > 0, is_async=True)
    return product


@gluon.jit
def scores_of(product, tile, first, keys, site, context, MODS, HAS_HOLES: gl.constexpr):
    scores = tile_scores(product, tile, 2 * (first // TILE) + PARTIAL, site, context, MODS, True, False)
    if MODS[MASK_FAULT] is not None:
        fault = MODS[MASK_FAULT](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], False)
        scores = gl.where(fault, FAULTY_SCORE, scores)
    return gl.where(keys >= 0, scores, float("-inf")) if HAS_HOLES else scores


@gluon.jit
def hand_on(shared, factors):
    shared.factors.store(factors)
    fence_async_shared()
    thread_barrier()
    mbarrier.arrive(shared.weights.full.index(0))


@gluon.jit
def finish(stats, parts, share, maximum, row_sum, rows, site, sizes, PACKED: gl.constexpr):
    """Stores the rows' statistics, or a part's. Returns what normalises the result."""
    ROWS: gl.constexpr = maximum.type.layout
    factor = gl.full_like(maximum, 1)
    if recorded(share, DISTANCE) == 1:
        first = first_statistic(sizes, Rows(recorded(share, Q_SLAB), rows.h), PACKED)
        q = gl.where(rows.real, rows.q, site.q_len)
        factor = finish_rows(stats, first, q, maximum, row_sum, with_heads(site, rows.h))
    else:
        places = parts.statistics + 2 * part_places(share, ROWS)
        gl.store(places, maximum, mask=rows.real)
        gl.store(places + 1, row_sum, mask=rows.real)
    return factor


@gluon.jit
def part_places(share, LAYOUT: gl.constexpr):
    return gl.load(share.record + FIRST_PART_ROW) + gl.arange(0, TILE, LAYOUT) * recorded(share, DISTANCE)


@gluon.jit
def add_up(shared, share, out, parts, SIDE: gl.constexpr):
    HALF: gl.constexpr = shared.v[SIDE].tiles.shape[2]
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(PIECE))
    result, visits = (), recorded(share, VISITS)
    for _ in gl.static_range(HALF // PIECE):
        result += (new_accumulator(PIECE),)
    for step in range(visits):
        weights = take(shared.weights, step)
        result, pending = scale_result(result, shared.factors.load(ROWS)), ()
        values = take(shared.v[SIDE], step)
        for number in gl.static_range(len(result)):
            piece = values.slice(number * PIECE, PIECE, dim=1)
            pending += (warpgroup_mma(weights, piece, result[number], is_async=True),)
        result = await_all(pending)
        release(shared.v[SIDE], step)
        release(shared.weights, step)
    await_full(shared.weights, visits)
    result = scale_result(result, shared.factors.load(ROWS))
    if recorded(share, DISTANCE) == 1:
        store_half(shared.q[SIDE].tiles.index(0), result, share, out, SIDE * HALF)
    else:
        columns = SIDE * HALF + gl.arange(0, PIECE, gl.SliceLayout(0, accumulator_layout(PIECE)))
        places = parts.results + part_places(share, ROWS)[:, None] * (2 * HALF) + columns[None, :]
        real = gl.arange(0, TILE, ROWS) < recorded(share, REAL_ROWS)
        for number in gl.static_range(len(result)):
            gl.store(places + number * PIECE, result[number], mask=real[:, None])


@gluon.jit
def await_all(pending):
    if len(pending) == 1:
        return (warpgroup_mma_wait(0, deps=pending),)
    else:
        return warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def store_half(spare, result, share, out, FIRST: gl.constexpr):
    """By way of the queries' place, after which a warp has whole runs of a row."""
    for number in gl.static_range(len(result)):
        spare.slice(number * PIECE, PIECE, dim=1).store(result[number].to(spare.dtype))
    thread_barrier()
    rows = rows_of(share, gl.SliceLayout(1, ROW_LAYOUT))
    columns = FIRST + gl.arange(0, spare.shape[1], gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    starts = row_starts(out, recorded(share, Q_SLAB), rows.q, rows.h)[:, None]
    wanted = rows.real[:, None] & (columns < out[HEAD_DIM])
    gl.store(starts + columns.to(gl.int64) * out[COLUMN_STRIDE], spare.load(ROW_LAYOUT), mask=wanted)
