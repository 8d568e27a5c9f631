"""Under `batch_invariant` tiles are visited in rising order. A run is some masked ones, and then plain ones."""

from typing import Any, NamedTuple

from flexattn.templates.common.context import has_short_blocks
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import Visits, entry_at
from flexattn.triton_private import gl, gluon

#: A run has at most so many tiles: each thread of a warp looks at one.
LONGEST = gl.constexpr(32)


class Order(NamedTuple):
    visits: Any
    count: Any
    first_plain: Any  # these two positions bound the plain tiles, unless there is a list
    plain_end: Any


@gluon.jit
def in_rising_order(visits, count):
    """A list was written so."""
    if is_given(visits.entries):
        return visits
    else:
        return Visits(0, visits.last_tile, (count * 0, count))


@gluon.jit
def order_of(visits, masked_count, count):
    """From what `schedule.visits_of` returns."""
    at_right = visits.rising[0] if is_given(visits.rising) else masked_count
    return Order(in_rising_order(visits, count), count, masked_count - at_right, count - at_right)


@gluon.jit
def run_at(order, start, end_tile, site, context, TILE: gl.constexpr):
    """The positions at which its masked tiles end, and its plain ones. It stops before `end_tile`."""
    positions = start + gl.arange(0, LONGEST, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    entries = entry_at(order.visits, gl.minimum(positions, order.count - 1))
    beyond = (positions >= order.count) | (entries >> 1 >= end_tile)
    if has_short_blocks(context):
        plain = positions < 0
    elif is_given(order.visits.entries):
        plain = (entries & 1 == 0) & (entries >> 1 < site.kv_len // TILE)
    else:
        plain = (positions >= order.first_plain) & (positions < order.plain_end)
    masked_end = gl.min(gl.where(plain | beyond, positions, start + LONGEST), 0)
    stops = (positions >= masked_end) & (beyond | ~plain)
    return masked_end, gl.min(gl.where(stops, positions, start + LONGEST), 0)
