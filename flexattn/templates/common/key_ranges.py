"""Which key tiles a tile of rows may see, by the range of keys that the mask gives each row."""

import triton
import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE, has_states
from flexattn.templates.common.scores import FIRST_VISIBLE, LAST_VISIBLE, place_of


@triton.jit
def tiles_in_range(terms, q, site, context, MODS, TILE: tl.constexpr):
    """The first tile that a row may see, and the end of them. A block listed as full would overrule the mod."""
    low, end = site.kv_len * 0, site.kv_len
    if not has_states(context):
        place, zeros = place_of(q, q, site, False), q.step
        if MODS[FIRST_VISIBLE] is not None:
            first = tl.min(zeros + MODS[FIRST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False))
            low = tl.maximum(low, first)
        if MODS[LAST_VISIBLE] is not None:
            last = tl.max(zeros + MODS[LAST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False))
            end = tl.maximum(tl.minimum(last, end - 1), -1) + 1
    return tl.minimum(low, site.kv_len) // TILE, tl.cdiv(end, TILE)


@triton.jit
def tiles_within_range(terms, q, site, context, MODS, TILE: tl.constexpr):
    """The first tile that lies within every row's range, and the end of them."""
    first, last = site.kv_len * 0, site.kv_len - 1
    place, zeros = place_of(q, q, site, False), q.step * 0
    if MODS[FIRST_VISIBLE] is not None:
        first = tl.maximum(
            first, tl.max(zeros + MODS[FIRST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False))
        )
    if MODS[LAST_VISIBLE] is not None:
        last = tl.minimum(
            last, tl.min(zeros + MODS[LAST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False))
        )
    return tl.cdiv(tl.minimum(first, site.kv_len), TILE), (tl.maximum(last, -1) + 1) // TILE
