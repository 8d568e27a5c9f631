"""Loads and stores of whole rows, and the passes that go over every row once.

A tensor is (pointer, its four strides, head dim, head dim rounded up to a power of two, whether offsets within a
tile need 64 bits). `rows` are (slab, head, length), as `schedule` describes them.
"""

import triton
import triton.language as tl

from flexattn.templates.common.schedule import first_statistic, padded_length
from flexattn.templates.common.scores import LOG2E
from flexattn.templates.common.sequences import FIRST_PADDED, KV_LEN, KV_START, Q_LEN, Q_START, field, sequence_at


@triton.jit
def row_pointers(tensor, rows, first, ROWS: tl.constexpr):
    start = rows[0].to(tl.int64) * tensor[1] + rows[1].to(tl.int64) * tensor[2] + first.to(tl.int64) * tensor[3]
    down, across = tl.arange(0, ROWS), tl.arange(0, tensor[6])
    if tensor[7]:
        down, across = down.to(tl.int64), across.to(tl.int64)
    return tensor[0] + start + (down[:, None] * tensor[3] + across[None, :] * tensor[4])


@triton.jit
def whole_rows(tensor, chosen):
    inside = chosen[:, None]
    if tensor[5] < tensor[6]:
        inside = inside & (tl.arange(0, tensor[6]) < tensor[5])[None, :]
    return inside


@triton.jit
def load_rows(tensor, rows, first, ROWS: tl.constexpr, BOUNDED: tl.constexpr):
    pointers = row_pointers(tensor, rows, first, ROWS)
    if BOUNDED:
        return tl.load(pointers, mask=whole_rows(tensor, first + tl.arange(0, ROWS) < rows[2]), other=0.0)
    elif tensor[5] < tensor[6]:
        return tl.load(pointers, mask=(tl.arange(0, tensor[6]) < tensor[5])[None, :], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_rows(tensor, values, rows, first):
    ROWS: tl.constexpr = values.shape[0]
    inside = whole_rows(tensor, first + tl.arange(0, ROWS) < rows[2])
    tl.store(row_pointers(tensor, rows, first, ROWS), values.to(tensor[0].dtype.element_ty), mask=inside)


@triton.jit
def padded_tile(sizes, table, ROWS: tl.constexpr):
    """This program's place in the backward's per-row buffers, as the query rows and the first of them."""
    place = tl.program_id(0).to(tl.int64) * ROWS
    if len(table) > 1:
        b = sequence_at(table, FIRST_PADDED, place // sizes[1])
        q_len = field(table, Q_LEN, b).to(tl.int32)
        place -= field(table, FIRST_PADDED, b) * sizes[1]
        h = (place // padded_length(q_len)).to(tl.int32)
        length = tl.where((place >= 0) & (h < sizes[1]), q_len, 0)  # sequences leave gaps between them
        return (field(table, Q_START, b), h, length), (tl.abs(place) % padded_length(q_len)).to(tl.int32)
    else:
        which = tl.program_id(0) // (padded_length(sizes[2]) // ROWS).to(tl.int32)
        first = (place - which * padded_length(sizes[2])).to(tl.int32)
        return (which // sizes[1], which % sizes[1], sizes[2]), first


@triton.jit
def is_extreme(maximum, EXTREME: tl.constexpr):
    return (tl.abs(maximum) > EXTREME) & (maximum != float("-inf"))


@triton.jit
def flag_extremes(flags, maxima, sizes, EXTREME: tl.constexpr):
    """The first programs each take all the rows of a head, so that no flag has to be cleared beforehand."""
    CHUNK: tl.constexpr = 2048
    head = tl.program_id(0)
    if head < sizes[0] * sizes[1]:
        found = tl.zeros([CHUNK], tl.int32)
        for first in range(0, sizes[2], CHUNK):
            q = first + tl.arange(0, CHUNK)
            maximum = tl.load(maxima + head.to(tl.int64) * sizes[2] + q, mask=q < sizes[2], other=0.0)
            found |= is_extreme(maximum, EXTREME).to(tl.int32)
        tl.store(flags + head, tl.max(found, 0))


@triton.jit
def prepare_backward(
    out, grad_out, stats, row_terms, extremes, overlap, table, sizes,
    ROWS: tl.constexpr, BASE_2: tl.constexpr, EXTREME: tl.constexpr, SATURATED: tl.constexpr,
):  # fmt: skip
    """Write each row's base and delta, and `extremes`, as `scores` describes them.

    `stats` are the maxima and the log-sums, and perhaps lse's gradient. `overlap` may be absent. A row that is padding
    or sees no key gets a base of +inf, so that all its weights come out as 0.
    """
    rows, first = padded_tile(sizes, table, ROWS)
    q = first + tl.arange(0, ROWS)
    output = load_rows(out, rows, first, ROWS, True).to(tl.float32)
    delta = tl.sum(output * load_rows(grad_out, rows, first, ROWS, True).to(tl.float32), 1)
    offsets = first_statistic(sizes, rows, len(table) > 1) + q
    maximum = tl.load(stats[0] + offsets, mask=q < rows[2], other=0.0)
    log_sum = tl.load(stats[1] + offsets, mask=q < rows[2], other=float("-inf"))
    if len(overlap) > 1:
        tl.store(overlap[0] + offsets, delta, mask=q < rows[2])
    empty, extreme = log_sum == float("-inf"), is_extreme(maximum, EXTREME)
    saturated = extreme & (log_sum < SATURATED)
    delta = tl.where(saturated, 0.0, delta)
    if len(stats) > 2:
        delta -= tl.load(stats[2] + offsets, mask=q < rows[2], other=0.0)
    base = tl.where(extreme, log_sum, maximum + log_sum) * (LOG2E if BASE_2 else 1.0)
    base = tl.where(saturated, 0.0, tl.where(base == 0, 1e-30, base))  # only a saturated row's is 0
    padded = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(row_terms[0] + padded, tl.where(empty, float("inf"), base))
    tl.store(row_terms[1] + padded, tl.where(empty, 0.0, delta))
    tl.store(extremes[0] + padded, tl.where(extreme, maximum, 0.0))
    flag_extremes(extremes[1], stats[0], sizes, EXTREME)


@triton.jit
def finish_dq(dq_sum, dq, scale, sizes, ROWS: tl.constexpr):
    rows, first = padded_tile(sizes, (0,), ROWS)
    store_rows(dq, load_rows(dq_sum, rows, first, ROWS, True) * scale, rows, first)


@triton.jit
def clear_padding(tensors, stats, table, sizes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """In the rows of a packed batch that belong to no sequence, write 0 to `tensors` and -inf to `stats`."""
    START: tl.constexpr = KV_START if KEYS else Q_START
    heads, total = sizes
    first = tl.program_id(0) * ROWS
    tokens = first + tl.arange(0, ROWS)
    padding = tokens < total
    for b in range(sequence_at(table, START, first), sequence_at(table, START, first + ROWS - 1) + 1):
        position = tokens - field(table, START, b)
        padding &= (position < 0) | (position >= field(table, KV_LEN if KEYS else Q_LEN, b))
    if tl.max(padding.to(tl.int32), 0) > 0:
        for head in range(heads):
            h = tl.cast(head, tl.int64)
            for number in tl.static_range(len(tensors)):
                pointers = row_pointers(tensors[number], (first * 0, h), first, ROWS)
                zeros = tl.zeros(pointers.shape, tensors[number][0].dtype.element_ty)
                tl.store(pointers, zeros, mask=whole_rows(tensors[number], padding))
            if len(stats) > 1:
                for number in tl.static_range(3):
                    tl.store(stats[number] + (h * total + tokens), float("-inf"), mask=padding)


@triton.jit
def each_position(sizes, operands, CHUNK: tl.constexpr, MODS):
    """Run a generated function over the positions of a table, which lie evenly around 0."""
    heads, chunks = sizes
    which, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    MODS[0](which // heads, which % heads, (chunk - chunks // 2) * CHUNK + tl.arange(0, CHUNK), operands)
