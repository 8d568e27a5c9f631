"""How `step` takes its chunks where a program has its processor to itself.

One group of warps would wait on each phase of a tile in turn. So four groups take a phase each: they copy the keys and
values, multiply the keys, find the weights, and sum the values. They pass their tiles through `slots`, without a pause
between chunks. `chunks` are the program's first, their end and their distance.
"""

import triton.language as tl

from flexattn.templates.common.invariance import partial_sums, tiles_of_chunk, whole_sums
from flexattn.templates.common.scores import GAIN, MASK, RunningMaximum, no_scores_yet
from flexattn.templates.decoding.copying import KEYS, VALUES, copy_tile, leave_places, pages_at
from flexattn.templates.decoding.layouts import LEFT, PRODUCT, RIGHT, SCORE_ROWS, ones_in, zeros_beside
from flexattn.templates.decoding.queries import arranged, own_rows
from flexattn.templates.decoding.scoring import (
    add_products,
    no_result,
    short_product,
    short_scores,
    weights_of,
    whole_result,
)
from flexattn.templates.decoding.searching import visible_among
from flexattn.templates.decoding.slots import (
    NO_TILE,
    announce,
    await_slot,
    over_keys,
    pass_on,
    pass_on_copies,
    rows_in,
    tile_in,
)
from flexattn.templates.decoding.tiles import ROUND, may_hide
from flexattn.templates.hopper.ring import await_empty, slot_of
from flexattn.triton_private import gl, gluon

#: A thread's registers. The group that sums has the rest.
LAUNCH_REGISTERS = 128
COPYING_REGISTERS, MULTIPLYING_REGISTERS, WEIGHING_REGISTERS = gl.constexpr(72), gl.constexpr(160), gl.constexpr(120)

_FIRST_LANE = gl.constexpr(
    "{ .reg .b32 l, h; mov.b64 {l, h}, $1; shfl.sync.idx.b32 l, l, 0, 31, -1; shfl.sync.idx.b32 h, h, 0, 31, -1;"
    "mov.b64 $0, {l, h}; }"
)


@gluon.jit
def copy_chunks(ring, chunks, span, task, source, ROWS: gl.constexpr, MODS):
    """The visible tiles within that `span` of them."""
    own, _, site = own_rows(task, source.context, ROWS, PRODUCT, MODS)
    step = gl.to_tensor(0)
    for chunk in tl.range(chunks[0], chunks[1], chunks[2], disable_licm=True):
        start, stop = tiles_of_chunk(chunk, *span, source.TILE)
        for first in tl.range(start, stop, ROUND, disable_licm=True):
            if may_hide(source.context, MODS[MASK]):
                bits = visible_among(first, stop, 1, 0, own, site, source.context, MODS, source.TILE)[3]
                # So that ptxas knows that a warp's threads agree. It would have them arrive in a loop.
                bits = gl.inline_asm_elementwise(_FIRST_LANE, "=l,l", [bits], gl.int64, True, 1)
            else:
                bits = (2 << (gl.minimum(stop - first, ROUND) - 1).to(gl.int64)) - 1
            step = copy_tiles(ring, step, source, first, stop, bits)
        await_empty(ring, step)
        announce(ring, step, NO_TILE)
        step = pass_on_copies(ring, step)


@gluon.jit
def copy_tiles(ring, step, source, first, end, bits):
    """From the first on, those that have their bit set."""
    tile = first + ones_in(~bits & (bits - 1))
    pages = pages_at(source, tile, end)
    while bits != 0:
        bits &= bits - 1
        next_tile = first + ones_in(~bits & (bits - 1))
        next_pages = pages_at(source, next_tile, end)
        await_empty(ring, step)
        leave_places(ring.tiles.stages, source, slot_of(ring, step), tile, pages)
        announce(ring, step, tile)
        copy_tile(ring.tiles.stages, source, slot_of(ring, step))
        step, tile, pages = pass_on_copies(ring, step), next_tile, next_pages
    return step


@gluon.jit
def multiply_chunks(ring, chunks, task, source, ROWS: gl.constexpr, MODS):
    own = arranged(own_rows(task, source.context, ROWS, PRODUCT, MODS)[0], source.caches[KEYS])
    step = gl.to_tensor(0)
    for _ in tl.range(chunks[0], chunks[1], chunks[2], disable_licm=True):
        tile = await_slot(ring, ring.full, step)
        while tile != NO_TILE:
            over_keys(ring, step, gl.float32, ROWS).store(short_product(own, tile_in(ring, step, KEYS)))
            step = pass_on(ring, ring.tiles.multiplied, step)
            tile = await_slot(ring, ring.full, step)
        step = pass_on(ring, ring.tiles.multiplied, step)


@gluon.jit
def weigh_chunks(ring, chunks, task, source, ROWS: gl.constexpr, MODS):
    own, _rows, site = own_rows(task, source.context, ROWS, PRODUCT, MODS)
    DTYPE: gl.constexpr = own.queries.dtype
    step = gl.to_tensor(0)
    for _ in tl.range(chunks[0], chunks[1], chunks[2], disable_licm=True):
        running = no_scores_yet(gl.zeros([ROWS], gl.float32, SCORE_ROWS), own.terms[GAIN], MODS)
        sums = partial_sums(zeros_beside(own, source.TILE, gl.float32))
        tile = await_slot(ring, ring.tiles.multiplied, step)
        while tile != NO_TILE:
            product = over_keys(ring, step, gl.float32, ROWS).load(PRODUCT)
            places = ring.tiles.stages[KEYS].places.index(slot_of(ring, step))
            scores = short_scores(product, places, tile, source, own, site, MODS)
            weights, rescale, running, sums = weights_of(scores, running, sums, own, MODS)
            over_keys(ring, step, DTYPE, own.queries.shape[0]).slice(0, ROWS).store(weights.to(DTYPE))
            rows_in(ring, step, 0, ROWS).store(rescale)
            step = pass_on(ring, ring.tiles.weighed, step)
            tile = await_slot(ring, ring.tiles.multiplied, step)
        statistics = running.maximum, running.base, whole_sums(sums)
        for field in gl.static_range(3):
            rows_in(ring, step, field, ROWS).store(statistics[field])
        step = pass_on(ring, ring.tiles.weighed, step)


@gluon.jit
def sum_chunk(ring, step, source, own):
    """Returns what `scoring.take_chunk` does, and the next step."""
    HEIGHT: gl.constexpr = own.queries.shape[0]  # the rows of padding may hold anything
    result, tile = no_result(source, own), await_slot(ring, ring.tiles.weighed, step)
    while tile != NO_TILE:
        values = tile_in(ring, step, VALUES).load(RIGHT)
        weights = over_keys(ring, step, own.queries.dtype, HEIGHT).load(LEFT)
        rescale = rows_in(ring, step, 0, HEIGHT).load(SCORE_ROWS)
        step = pass_on(ring, ring.empty, step)
        result = add_products(result, rescale, weights, values)
        tile = await_slot(ring, ring.tiles.weighed, step)
    statistics = ()
    for field in gl.static_range(3):
        statistics += (rows_in(ring, step, field, own.q.whole.shape[0]).load(SCORE_ROWS),)
    step = pass_on(ring, ring.empty, step)
    return (whole_result(result, own), RunningMaximum(*statistics[:2]), statistics[2]), step
