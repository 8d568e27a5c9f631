"""The forward for wide heads. A result of 64 rows by 512 columns fills the registers of two warp groups.

So one group finds the scores and their softmax, and hands each tile's weights on through shared memory. Each of two
others multiplies them by half of the values. Queries and two tiles of keys fill the rest of that memory.

A program may take several shares, and its producer then runs ahead into the next one. `step` counts the tiles of all of
them, and `done` the shares. The weights' ring has one more step for each share, which hands on the last factors.

Under `STAGGERS` the second half waits for the next tile's scores, so that the matrix units have work during that tile's
softmax. Its place is then free later, so to delay both halves loses up to a fifth. To start two tiles' scores before
either's softmax, or to prefetch keys into the L2 cache, gains nothing.
"""

from typing import Any, NamedTuple

import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE
from flexattn.templates.common.pages import head_scale, scaled_product
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import POINTER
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
from flexattn.templates.decoding.layouts import product_layout
from flexattn.templates.decoding.splits import Parts, with_heads
from flexattn.templates.hopper.ring import (
    FOR_WGMMA,
    Ring,
    await_empty,
    new_barriers,
    release,
)
from flexattn.templates.hopper.softmax import row_maxima, row_sums, scale_rows, thread_maxima, thread_sums
from flexattn.templates.wide.loading import (
    first_column,
    new_columns,
    new_rings,
    next_visible,
    producer,
    recorded,
    rows_of,
    share_at,
)
from flexattn.templates.wide.products import SHORT, await_scores, held_queries, start_scores
from flexattn.templates.wide.shares import (
    COUNT,
    FIRST_QUERY,
    FIRST_STATE,
    Q_LEN,
    Q_SLAB,
    REAL_ROWS,
    SHIFT,
    TILE,
    VISITS,
)
from flexattn.templates.wide.summing import add_up, part_places, take
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    thread_barrier,
)

#: Of a thread
LAUNCH_REGISTERS = 128

#: In a group that sums, and in the producer. The scores' group gets what is left.
TALL_REGISTERS, SHORT_REGISTERS = gl.constexpr((160, 56)), gl.constexpr((104, 64))


class Shared(NamedTuple):
    q: Any  # these three have a ring for each slice
    k: Any
    v: Any
    columns: Any  # a ring of each tile's keys, as `loading.publish` writes them
    weights: Any  # a ring of one stage
    factors: Any  # with each tile's weights, for the rows' earlier sums; after the last, for their results
    started: Any  # a barrier, with a phase for each tile whose scores are under way


class OwnRows(NamedTuple):
    terms: Any
    q: Any  # `Positions`
    queries: Any  # as `held_queries` returns them
    k_scale: Any


class Softmax(NamedTuple):
    """What one tile leaves for the next."""

    turn: Any  # from which to look for it
    running: Any
    sums: Any  # each thread's part of its rows' sums


@gluon.jit
def wide_forward(
    query, key, value, out, stats, parts, shares, lists, pages, scales, sizes, context,
    ROWS: gl.constexpr, HALF: gl.constexpr, REST: gl.constexpr, PACKED: gl.constexpr, STAGGERS: gl.constexpr, MODS,
):  # fmt: skip
    DTYPE: gl.constexpr = query[POINTER].dtype.element_ty
    STAGES: gl.constexpr = 1 if is_given(value) else 2
    REGISTERS: gl.constexpr = SHORT_REGISTERS if ROWS == SHORT else TALL_REGISTERS
    stats, parts, sizes = Statistics(*stats), Parts(*parts), Sizes(*sizes)
    keys = new_rings(DTYPE, TILE, HALF, REST, STAGES)
    tiles = gl.allocate_shared_memory(DTYPE, [1, ROWS, TILE], FOR_WGMMA)
    shared = Shared(
        new_rings(DTYPE, ROWS, HALF, REST, 1),
        keys,
        new_rings(DTYPE, TILE, HALF, 0, 1) if is_given(value) else keys,
        new_columns(STAGES),
        Ring(tiles, new_barriers(1, 1), new_barriers(1, 2)),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, 1),
    )
    gl.warp_specialize(
        [
            (weigh, (shared, shares, sizes, stats, parts, lists, pages, scales, context, MODS, PACKED)),
            (add_up, (shared, shares, sizes, out, parts, 0, False)),
            (add_up, (shared, shares, sizes, out, parts, 1, STAGGERS)),
            (producer, (shared, shares, sizes, query, key, value, lists, pages, context, MODS)),
        ],
        [4, 4, 4],
        [REGISTERS[0], REGISTERS[0], REGISTERS[1]],
    )


@gluon.jit
def weigh(shared, shares, sizes, stats, parts, lists, pages, scales, context, MODS, PACKED: gl.constexpr):
    first, done = gl.to_tensor(0), gl.to_tensor(0)
    for number in tl.range(gl.program_id(0), shares[COUNT], gl.num_programs(0), disable_licm=True):
        share = share_at(shares, number, sizes)
        if recorded(share, REAL_ROWS) > 0:
            end = first + recorded(share, VISITS)
            weigh_share(
                shared, share, first, end, done, sizes, stats, parts, lists, pages, scales, context, MODS, PACKED
            )
            first, done = end, done + 1


@gluon.jit
def weigh_share(shared, share, first, end, done, sizes, stats, parts, lists, pages, scales, context, MODS, PACKED):
    ROWS: gl.constexpr = shared.factors.shape[0]
    offsets, kv_h = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(ROWS, TILE))), share.kv_h
    rows, lengths = rows_of(share, offsets), (recorded(share, Q_LEN), share.kv_len, recorded(share, SHIFT))
    site = Site(share.b, rows.h[:, None], *lengths, share.record + FIRST_STATE if PACKED else 0)
    each = gl.zeros_like(offsets)[:, None]
    queries = each + recorded(share, FIRST_QUERY) if is_given(lists) else rows.q[:, None]  # one, as the compiler sees
    q = Positions(queries, queries, each)
    terms = steady_terms(q, site, context, MODS, False)
    own = OwnRows(terms, q, held_queries(shared.q, done), head_scale(scales[0], kv_h))
    zeros = gl.zeros([ROWS, TILE], gl.float32, product_layout(ROWS, TILE))
    running = no_scores_yet(gl.zeros_like(offsets).to(gl.float32), terms[GAIN], MODS)
    state = Softmax(gl.to_tensor(0), running, zeros if ROWS == SHORT else thread_sums(zeros))
    if ROWS == SHORT:
        release_queries(shared, done)
    for step in range(first, end):
        state = take_tile(step, done, state, own, shared, share, lists, pages, scales, site, context, MODS)
    if ROWS != SHORT:
        release_queries(shared, done)
    _, running, sums = state
    row_sum = gl.sum(sums, 1) if ROWS == SHORT else row_sums(sums, TILE)
    maximum, factor = row_maximum(running, row_sum, terms[GAIN], MODS)
    factor *= finish(stats, parts, share, maximum, row_sum * factor, rows, site, sizes, PACKED)
    await_empty(shared.weights, end + done)
    hand_on(shared, factor * head_scale(scales[1], kv_h), False)


@gluon.jit
def release_queries(shared, done):
    thread_barrier()
    for number in gl.static_range(len(shared.q)):
        release(shared.q[number], done)


@gluon.jit
def take_tile(step, done, state, own, shared, share, lists, pages, scales, site, context, MODS):
    ROWS: gl.constexpr = shared.factors.shape[0]
    COLUMNS: gl.constexpr = gl.SliceLayout(0, product_layout(ROWS, TILE))
    turn, running, sums = state
    product = start_scores(shared, own.queries, step)
    mbarrier.arrive(shared.started.index(0))
    turn = next_visible(share, turn, lists, context, MODS)
    first = first_column(share, turn)
    kv = across(first, gl.arange(0, TILE, COLUMNS))
    keys = take(shared.columns, step).load(COLUMNS)[None, :] if is_given(lists) or is_given(pages) else kv.whole
    if is_given(lists):
        kv = Positions(gl.maximum(keys, 0), gl.maximum(keys, 0), gl.zeros_like(kv.step))
    place = place_of(own.q, kv, site, False)
    tile = Tile(tile_terms(own.terms, place, context, MODS, True), place, own.q.whole)
    product = await_scores(product, ROWS)
    # With two stages, the halves serve as values too.
    for number in gl.static_range(2 if shared.k[0].full.shape[0] == 2 else 0, len(shared.k)):
        release(shared.k[number], step)
    if is_given(scales[0]):
        product = scaled_product(product, own.k_scale)
    scores = scores_of(product, tile, first, keys, site, context, MODS, is_given(lists) or is_given(pages))
    largest = gl.max(scores, 1) if ROWS == SHORT else row_maxima(thread_maxima(scores), scores)
    running, rescale = raise_maximum(largest, running, own.terms[GAIN], MODS)
    weights = running_weights(scores, running, own.terms[GAIN], MODS)
    await_empty(shared.weights, step + done)
    shared.weights.tiles.index(0).store(weights.to(shared.weights.tiles.dtype))
    hand_on(shared, rescale, ROWS != SHORT)
    return Softmax(turn + 1, running, (weights if ROWS == SHORT else thread_sums(weights)) + scale_rows(sums, rescale))


@gluon.jit
def scores_of(product, tile, first, keys, site, context, MODS, HAS_HOLES: gl.constexpr):
    scores = tile_scores(product, tile, 2 * (first // TILE) + PARTIAL, site, context, MODS, True, False)
    if MODS[MASK_FAULT] is not None:
        fault = MODS[MASK_FAULT](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], False)
        scores = gl.where(fault, FAULTY_SCORE, scores)
    return gl.where(keys >= 0, scores, float("-inf")) if HAS_HOLES else scores


@gluon.jit
def hand_on(shared, factors, TO_WGMMA: gl.constexpr):
    shared.factors.store(factors)
    if TO_WGMMA:
        fence_async_shared()
    thread_barrier()
    mbarrier.arrive(shared.weights.full.index(0))


@gluon.jit
def finish(stats, parts, share, maximum, row_sum, rows, site, sizes, PACKED: gl.constexpr):
    """Stores the rows' statistics, or a part's. Returns what normalises the result."""
    factor = gl.full_like(maximum, 1)
    if share.distance == 1:
        first = first_statistic(sizes, Rows(recorded(share, Q_SLAB), rows.h), PACKED)
        q = gl.where(rows.real, rows.q, site.q_len)
        factor = finish_rows(stats, first, q, maximum, row_sum, with_heads(site, rows.h))
    else:
        places = parts.statistics + 2 * part_places(share, gl.arange(0, maximum.shape[0], maximum.type.layout))
        gl.store(places, maximum, mask=rows.real)
        gl.store(places + 1, row_sum, mask=rows.real)
    return factor
