"""The ring through which the `groups` pass their tiles. Steps count as in `hopper.ring`.

A slot is full once its keys and values have arrived. Their products, and then the weights, take the keys' place. A slot
with `NO_TILE` ends a chunk, and carries the rows' statistics.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.decoding.copying import KEYS, VALUES, new_stages
from flexattn.templates.decoding.layouts import FLAT, GROUP_WARPS, PLAIN, swizzled
from flexattn.templates.decoding.tiles import PRODUCT_ROWS
from flexattn.templates.hopper.ring import Ring, new_barriers, phase_of, slot_of
from flexattn.triton_private import arrive_after_copies, gl, gluon, mbarrier, reinterpreted, thread_barrier

NO_TILE = gl.constexpr(-1)

#: Steps skip the slots whose tiles would be beyond so many elements of 16 bits.
_SLOTS, _ELEMENTS = gl.constexpr(8), gl.constexpr(96 * 1024)

_FOR_PRODUCTS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


class Slots(NamedTuple):
    stages: Any  # as `copying` has them
    numbers: Any  # of the tiles
    rows: Any  # three numbers for each: what to rescale it by, or at a chunk's end its `running` and its sum
    multiplied: Any  # a barrier for each slot
    weighed: Any  # likewise


@gluon.jit
def new_ring(source, ROWS: gl.constexpr):
    WIDTH: gl.constexpr = source.caches[KEYS][PADDED_DIM] + source.caches[VALUES][PADDED_DIM]
    COUNT: gl.constexpr = min(_SLOTS, _ELEMENTS // (source.TILE * WIDTH))
    slots = Slots(
        (new_stages(source, KEYS, COUNT), new_stages(source, VALUES, COUNT)),
        gl.allocate_shared_memory(gl.int32, [_SLOTS, 1], PLAIN),
        gl.allocate_shared_memory(gl.float32, [3 * COUNT, max(ROWS, PRODUCT_ROWS)], PLAIN),
        new_barriers(_SLOTS, 1),
        new_barriers(_SLOTS, 1),
    )
    return Ring(slots, new_barriers(_SLOTS, 1 + 32 * GROUP_WARPS), new_barriers(_SLOTS, 1))


@gluon.jit
def next_step(ring, step):
    COUNT: gl.constexpr = ring.tiles.stages[KEYS].tiles.shape[0]
    return step + gl.where(slot_of(ring, step) == COUNT - 1, _SLOTS - COUNT + 1, 1)


@gluon.jit
def announce(ring, step, tile):
    """The arrival for what the copying threads have stored."""
    ring.tiles.numbers.index(slot_of(ring, step)).store(gl.full([1], 0, gl.int32, FLAT) + tile)
    thread_barrier()
    mbarrier.arrive(ring.full.index(slot_of(ring, step)))


@gluon.jit
def pass_on_copies(ring, step):
    """Each thread's arrival, once its copies have arrived. Returns the next step."""
    arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)
    return next_step(ring, step)


@gluon.jit
def pass_on(ring, barriers, step):
    """Returns the next step."""
    thread_barrier()
    mbarrier.arrive(barriers.index(slot_of(ring, step)))
    return next_step(ring, step)


@gluon.jit
def await_slot(ring, barriers, step):
    """Returns the number of its tile."""
    mbarrier.wait(barriers.index(slot_of(ring, step)), phase_of(ring, step))
    return gl.max(ring.tiles.numbers.index(slot_of(ring, step)).load(FLAT), 0)


@gluon.jit
def tile_in(ring, step, SIDE: gl.constexpr):
    return ring.tiles.stages[SIDE].tiles.index(slot_of(ring, step))


@gluon.jit
def over_keys(ring, step, DTYPE: gl.constexpr, HEIGHT: gl.constexpr):
    """A tile of products or of weights."""
    keys = ring.tiles.stages[KEYS].tiles
    EACH: gl.constexpr = keys.shape[2] * 16 // (HEIGHT * DTYPE.primitive_bitwidth)
    LAYOUT: gl.constexpr = _FOR_PRODUCTS if DTYPE == gl.float32 else swizzled(keys.shape[1])
    tiles = reinterpreted(keys, DTYPE, [keys.shape[0] * EACH, HEIGHT, keys.shape[1]], LAYOUT)
    return tiles.index(slot_of(ring, step) * EACH)


@gluon.jit
def rows_in(ring, step, FIELD: gl.constexpr, ROWS: gl.constexpr):
    return ring.tiles.rows.index(3 * slot_of(ring, step) + FIELD).slice(0, ROWS)
