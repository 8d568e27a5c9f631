"""Loads and stores of whole rows, and the backward's two passes over them.

A tensor is (pointer, its four strides, head dim, head dim rounded up to a power of two, whether offsets within a
tile need 64 bits).
"""

import triton
import triton.language as tl

from flexattn.templates.common.scores import LOG2E

#: The backward's per-row buffers are padded to a multiple of this.
ROW_PADDING = tl.constexpr(128)


@triton.jit
def row_pointers(tensor, b, h, first, ROWS: tl.constexpr):
    start = tensor[0] + (b.to(tl.int64) * tensor[1] + h.to(tl.int64) * tensor[2] + first.to(tl.int64) * tensor[3])
    rows, columns = tl.arange(0, ROWS), tl.arange(0, tensor[6])
    if tensor[7]:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return start + (rows[:, None] * tensor[3] + columns[None, :] * tensor[4])


@triton.jit
def rows_inside(tensor, first, length, ROWS: tl.constexpr):
    inside = (first + tl.arange(0, ROWS) < length)[:, None]
    if tensor[5] < tensor[6]:
        inside = inside & (tl.arange(0, tensor[6]) < tensor[5])[None, :]
    return inside


@triton.jit
def load_rows(tensor, b, h, first, length, ROWS: tl.constexpr, BOUNDED: tl.constexpr):
    pointers = row_pointers(tensor, b, h, first, ROWS)
    if BOUNDED:
        return tl.load(pointers, mask=rows_inside(tensor, first, length, ROWS), other=0.0)
    elif tensor[5] < tensor[6]:
        return tl.load(pointers, mask=(tl.arange(0, tensor[6]) < tensor[5])[None, :], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_rows(tensor, values, b, h, first, length):
    ROWS: tl.constexpr = values.shape[0]
    pointers = row_pointers(tensor, b, h, first, ROWS)
    tl.store(pointers, values.to(tensor[0].dtype.element_ty), mask=rows_inside(tensor, first, length, ROWS))


@triton.jit
def padded_row(sizes, b, h):
    """Where a head starts in the backward's per-row buffers."""
    return (b * sizes[1] + h).to(tl.int64) * tl.cdiv(sizes[2], ROW_PADDING) * ROW_PADDING


@triton.jit
def query_tile(sizes, ROWS: tl.constexpr):
    tiles = tl.cdiv(sizes[2], ROW_PADDING) * (ROW_PADDING // ROWS)
    which = tl.program_id(0) // tiles
    return which // sizes[1], which % sizes[1], tl.program_id(0) % tiles * ROWS


@triton.jit
def prepare_backward(out, grad_out, lse, row_terms, dq_sum, sizes, ROWS: tl.constexpr, BASE_2: tl.constexpr):
    """Write each row's lse and delta, and clear `dq_sum` if there is one. `lse` may be followed by its gradient.

    A row that is padding or sees no key gets an lse of +inf, so that all its weights come out as 0.
    """
    b, h, first = query_tile(sizes, ROWS)
    q = first + tl.arange(0, ROWS)
    output = load_rows(out, b, h, first, sizes[2], ROWS, True).to(tl.float32)
    delta = tl.sum(output * load_rows(grad_out, b, h, first, sizes[2], ROWS, True).to(tl.float32), 1)
    offsets = (b * sizes[1] + h).to(tl.int64) * sizes[2] + q
    base = tl.load(lse[0] + offsets, mask=q < sizes[2], other=float("-inf"))
    if len(lse) > 1:
        delta -= tl.load(lse[1] + offsets, mask=q < sizes[2], other=0.0)
    empty = base == float("-inf")
    if BASE_2:
        base *= LOG2E
    padded = padded_row(sizes, b, h) + q
    tl.store(row_terms[0] + padded, tl.where(empty, float("inf"), base))
    tl.store(row_terms[1] + padded, tl.where(empty, 0.0, delta))
    if len(dq_sum) > 1:
        columns = tl.arange(0, dq_sum[1])
        tl.store(dq_sum[0] + padded[:, None] * dq_sum[1] + columns[None, :], tl.zeros([ROWS, dq_sum[1]], tl.float32))


@triton.jit
def finish_dq(dq_sum, dq, scale, sizes, ROWS: tl.constexpr):
    b, h, first = query_tile(sizes, ROWS)
    padded = padded_row(sizes, b, h) + first + tl.arange(0, ROWS)
    total = tl.load(dq_sum[0] + padded[:, None] * dq_sum[1] + tl.arange(0, dq[6])[None, :])
    store_rows(dq, total * scale, b, h, first, sizes[2])
