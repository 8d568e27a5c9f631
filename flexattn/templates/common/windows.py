"""Which tiles a window shows: see `compiler.windows`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.records import record


@record
class Window(NamedTuple):
    """Absent under any other mask."""

    first: Any  # the least and the most that a visible pair's column is beyond its row, before any shift
    last: Any = None
    last_rows_first: Any = None  # 1 if the first row tiles are the lightest


@triton.jit
def tiles_in_window(window, row_tile, site, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, KEY_ROWS: tl.constexpr):
    """The last column tile that a row tile visits, and how many it visits: in all, masked, and masked at its right."""
    row_length, column_length = (site.kv_len, site.q_len) if KEY_ROWS else (site.q_len, site.kv_len)
    # It is 0, but keeps the compiler from computing the sums with it once, and holding them across a block's items.
    # With narrow tiles of keys they do less harm than computing them anew.
    zero = row_tile >> 30 if KEY_ROWS or WIDTH > 64 else 0
    shift = (-site.shift if KEY_ROWS else site.shift) ^ zero
    top = row_tile * HEIGHT
    bottom = tl.minimum(top + HEIGHT, row_length) - 1
    first, last = window.first + shift, window.last + shift
    start, end = tl.maximum(top + first, 0), tl.minimum(bottom + last + 1, column_length)
    is_empty = (end <= start) | (bottom < top)
    last_tile = (end - 1) // WIDTH
    count = tl.where(is_empty, 0, last_tile + 1 - start // WIDTH)
    plain_end = tl.maximum(tl.minimum(top + last + 1, column_length), 0) // WIDTH
    plain = tl.where(is_empty, 0, tl.maximum(plain_end - tl.cdiv(tl.maximum(bottom + first, 0), WIDTH), 0))
    if KEY_ROWS:  # a query past the end harms nothing, but a key past the end would reach dq
        plain = tl.where(top + HEIGHT > row_length, 0, plain)
    else:  # as in a list, an empty row visits one tile past the end
        last_tile = tl.where(is_empty, tl.cdiv(column_length ^ zero, WIDTH), last_tile)
        count = tl.where(is_empty, (bottom >= top).to(tl.int32), count)
    return last_tile, count, count - plain, tl.where(plain > 0, last_tile + 1 - plain_end, count)


@triton.jit
def is_outside(window, top, bottom, left, right):
    """Whether it hides a whole rectangle of shifted queries and keys, given with its ends."""
    return (left - bottom > window.last) | (right - top < window.first)
