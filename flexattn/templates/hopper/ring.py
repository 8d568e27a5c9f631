"""A ring of shared-memory tiles that the producer warp fills by TMA and the consumer groups read.

`step` counts the tiles that have gone through the ring. Both sides count alike, and so agree on slot and phase.
"""

from typing import Any, NamedTuple

import triton

from flexattn.triton_private import gl, gluon, mbarrier, tma_load

#: A consumer warp group's rows: the height of one wgmma.
GROUP_ROWS = gl.constexpr(64)

#: Registers a thread, by the number of blocks that share a processor. 2 * 128 * 240 + 128 * 24 is all that 384 threads
#: of 168 may have between them. Blocks that share have one consumer group each, which is left 232.
LAUNCH_REGISTERS = {1: 168, 2: 128}
CONSUMER_REGISTERS = gl.constexpr(240)
PRODUCER_REGISTERS = gl.constexpr(24)

#: The same for a block of three consumer groups, which has 512 threads.
TRIO_LAUNCH_REGISTERS = 128
TRIO_REGISTERS = gl.constexpr(160)

#: The widest values beside whose result the forward has registers for the queries.
NARROW_VALUES = gl.constexpr(128)

#: Whether LLVM's scheduler moves the wgmma descriptors of a loop's later products up to its first one.
HOISTS_DESCRIPTORS = gl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))

#: Of a tile of 16-bit elements that threads write and wgmma reads
FOR_WGMMA = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))

#: No sequence is longer.
FAR = gl.constexpr(1 << 30)


class Ring(NamedTuple):
    tiles: Any  # (stages, *the descriptor's block); a power of two of stages
    full: Any  # a barrier for each stage, on which the consumers wait
    empty: Any  # likewise, for the producer


@gluon.constexpr_function
def stacked(count, shape):
    return [count, *shape]


@gluon.constexpr_function
def height_of(shape):
    return shape[-2]


@gluon.constexpr_function
def width_of(shape):
    return shape[-1]


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def new_tiles(descriptor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, stacked(COUNT, descriptor.block_shape), descriptor.layout)


@gluon.jit
def new_ring(descriptor, STAGES: gl.constexpr, GROUPS: gl.constexpr):
    return Ring(new_tiles(descriptor, STAGES), new_barriers(STAGES, 1), new_barriers(STAGES, GROUPS))


@gluon.jit
def matrix(tiles, index):
    """One tile, without its batch and head dimensions."""
    return tiles.index(index).reshape([height_of(tiles.shape), width_of(tiles.shape)])


@gluon.jit
def unforeseen_zero(position):
    """The compiler cannot tell that it is 0. A tile found by it has its wgmma descriptors made anew in each turn of a
    loop, where they would otherwise be kept in registers, and spill."""
    return position >> 30


@gluon.jit
def opaque(index):
    """The same number, unknown to LLVM before this point. A tile found by it gets its descriptors no earlier."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, False, 1)


@gluon.jit
def corner(descriptor, rows, first, COLUMN: gl.constexpr = 0):
    """The coordinates of the tile that starts at row `first` of these `Rows`: see `descriptors`."""
    if len(descriptor.block_shape) == 4:
        return rows.slab, rows.head, first, COLUMN
    else:
        slab_rows = descriptor.shape[0] - (FAR + 1)  # that extent is free to carry this number
        return FAR, rows.slab * slab_rows + rows.length, rows.head, FAR - rows.length + first, COLUMN


@gluon.jit
def slot_of(ring, step):
    return step & (ring.full.shape[0] - 1)


@gluon.jit
def phase_of(ring, step):
    return (step & ring.full.shape[0]) // ring.full.shape[0]


@gluon.jit
def await_empty(ring, step):
    mbarrier.wait(ring.empty.index(slot_of(ring, step)), phase_of(ring, step) ^ 1)


@gluon.jit
def fill(ring, step, descriptor, rows, first, MORE_BYTES: gl.constexpr = 0):
    """Start the load of a tile. `MORE_BYTES` are what the caller will load against the same barrier."""
    place = corner(descriptor, rows, first)
    await_empty(ring, step)
    slot = slot_of(ring, step)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes + MORE_BYTES)
    tma_load(descriptor, place, ring.full.index(slot), ring.tiles.index(slot))


@gluon.jit
def await_full(ring, step):
    mbarrier.wait(ring.full.index(slot_of(ring, step)), phase_of(ring, step))


@gluon.jit
def take(ring, step):
    await_full(ring, step)
    return matrix(ring.tiles, slot_of(ring, step))


@gluon.jit
def release(ring, step):
    mbarrier.arrive(ring.empty.index(slot_of(ring, step)))


@gluon.jit
def let_pass(ring, step):
    """Without the wait, a group could release one slot twice before another group has released it once."""
    await_full(ring, step)
    release(ring, step)
