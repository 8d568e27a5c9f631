"""How a kernel sums a tile of a captured tensor's gradient before it reaches memory.

A kernel hands the generated functions its own as `REDUCERS`, in the order of this file. `origin` is position 0 of a
row of `tabulation`'s sums. The functions that take one get a tile with keys down its rows.
"""

import triton
import triton.language as tl

#: Beyond this many elements for a tile, an atomic addition for each pair is quicker than a sum for each element.
MOST_FEW = tl.constexpr(256)


@triton.jit
def add_few(pointer, offsets, stride, values, across):
    """The offsets are a multiple of `stride` apart, or are -1 for none. `across` are the columns' positions.

    Each element's sums for the rows go to a column of their own, so that the warps meet once for many elements.
    No address may depend on `values`, or Inductor would take all that those come from to be written.
    """
    highest = tl.max(tl.max(offsets, 1), 0)
    lowest = tl.min(tl.min(tl.where(offsets < 0, highest, offsets), 1), 0)
    count = tl.where(highest < 0, 0, (highest - lowest) // tl.maximum(stride, 1) + 1)
    if count <= MOST_FEW:
        columns = across - tl.min(tl.min(across, 1), 0)
        for first in range(0, count, values.shape[1]):
            sums = tl.where(columns < 0, values, 0.0)
            for column in range(tl.minimum(count - first, values.shape[1])):
                of_rows = tl.sum(tl.where(offsets == lowest + (first + column) * stride, values, 0.0), 1)
                sums = tl.where(columns == column, of_rows[:, None], sums)
            totals, places = tl.sum(sums, 0), pointer + (lowest + (first + tl.max(columns, 0)) * stride)
            tl.atomic_add(places, totals.to(pointer.dtype.element_ty), mask=totals != 0.0, sem="relaxed")
    else:
        counts = (offsets >= 0) & (values != 0.0)
        tl.atomic_add(pointer + offsets, values.to(pointer.dtype.element_ty), mask=counts, sem="relaxed")


@triton.jit
def add_diagonals(origin, values, place):
    """At q - kv. Each row is turned by its number, so a column holds diagonals that are a whole width apart."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    columns = tl.arange(0, COLUMNS)
    sources = tl.arange(0, ROWS)[:, None] + columns[None, :]
    turned = tl.gather(values, sources % COLUMNS, 1)
    corner = origin + (tl.min(tl.min(place.q, 1), 0) - tl.min(tl.min(place.kv, 1), 0))
    for turns in tl.static_range((ROWS + COLUMNS - 2) // COLUMNS + 1):
        total = tl.sum(tl.where(sources // COLUMNS == turns, turned, 0.0), 0)
        total = total.to(origin.dtype.element_ty)
        tl.atomic_add(corner + (columns - turns * COLUMNS), total, mask=total != 0, sem="relaxed")


@triton.jit
def add_columns(origin, values, place):
    """At q."""
    total = tl.sum(values, 0).to(origin.dtype.element_ty)
    tl.atomic_add(origin + tl.reshape(place.q, [values.shape[1]]), total, sem="relaxed")


@triton.jit
def sum_groups(sums, values, groups, size, IN_HALVES: tl.constexpr):
    """Adds each key's column of `values` to the column of `sums` that its group names, as a matrix product."""
    groups = tl.reshape(tl.where(groups < 0, groups + size, groups), [values.shape[1]])
    chosen = tl.where(groups[:, None] == tl.arange(0, sums.shape[1])[None, :], 1.0, 0.0)
    if IN_HALVES:
        high, chosen = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True), chosen.to(tl.bfloat16)
        return tl.dot(high.to(tl.bfloat16), chosen, tl.dot((values - high).to(tl.bfloat16), chosen, sums))
    else:
        return tl.dot(values, chosen, sums, input_precision="ieee")
