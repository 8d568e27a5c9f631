"""How a block that stays resident gets its work items.

Its producer warp draws them, and announces each with the tiles that the item loads once. Those go through a `ring`,
whose steps are the block's turns. `notices` has an item's number for each of its stages.
"""

from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import has_rows, item_count
from flexattn.templates.hopper.ring import await_full, slot_of
from flexattn.triton_private import gl, gluon, mbarrier


@gluon.jit
def new_notices(STAGES: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def announce(ring, notices, turn, number):
    """Once that turn's stage is empty."""
    notices.index(slot_of(ring, turn)).store(
        gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    )


@gluon.jit
def announce_end(ring, notices, turn, number):
    announce(ring, notices, turn, number)
    mbarrier.arrive(ring.full.index(slot_of(ring, turn)))


@gluon.jit
def notice_of(ring, notices, turn):
    return gl.max(notices.index(slot_of(ring, turn)).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def announced(ring, notices, turn):
    await_full(ring, turn)
    return notice_of(ring, notices, turn)


@gluon.jit
def unless_spare(schedule, number, KEY_ROWS: gl.constexpr):
    """A packed batch's spare items count as past the end."""
    if is_given(schedule.items.records):
        number = gl.where(has_rows(schedule, number, KEY_ROWS), number, item_count(schedule))
    return number


@gluon.jit
def draw(drawn, schedule, KEY_ROWS: gl.constexpr):
    """`drawn` counts the items taken beyond each block's first. It is not read if there are none."""
    number = gl.num_programs(0)
    if number < item_count(schedule):
        number += gl.atomic_add(drawn, 1, sem="relaxed")
    return unless_spare(schedule, number, KEY_ROWS)


@gluon.jit
def stop_drawing(drawn, schedule):
    """A second counter has the blocks that are done. The last of them leaves both at 0, as the next launch needs."""
    if gl.num_programs(0) < item_count(schedule):
        if gl.atomic_add(drawn + 1, 1, sem="acq_rel") == gl.num_programs(0) - 1:
            gl.store(drawn, 0)
            gl.store(drawn + 1, 0)
