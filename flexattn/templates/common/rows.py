"""Loads and stores of whole rows, and the passes that go over every row once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.schedule import Rows, Sizes, first_statistic, padded_length
from flexattn.templates.common.scores import LOG2E, Extremes, RowTerms
from flexattn.templates.common.sequences import (
    FIRST_PADDED,
    KV_LEN,
    KV_START,
    Q_LEN,
    Q_START,
    Sequences,
    field,
    sequence_at,
)

# The fields of a tensor
POINTER, SLAB_STRIDE, HEAD_STRIDE, ROW_STRIDE, COLUMN_STRIDE = (tl.constexpr(number) for number in range(5))
HEAD_DIM = tl.constexpr(5)
PADDED_DIM = tl.constexpr(6)  # the head dim as a tile has it
WIDE_OFFSETS = tl.constexpr(7)  # whether offsets within a tile need 64 bits

#: Of a tile of the sum for dq
SUMMED_ROWS = tl.constexpr(64)

# What `MODS` holds in `each_position` and `each_pair`
AT_POSITIONS = tl.constexpr(0)


@record
class SavedStatistics(NamedTuple):
    """Pointers to the tensors of these names in `problem.Gradients`."""

    maxima: Any
    log_sums: Any
    grad_lse: Any = None


@triton.jit
def row_pointers(tensor, rows, first, ROWS: tl.constexpr):
    start = rows.slab.to(tl.int64) * tensor[SLAB_STRIDE] + rows.head.to(tl.int64) * tensor[HEAD_STRIDE]
    start += first.to(tl.int64) * tensor[ROW_STRIDE]
    down, across = tl.arange(0, ROWS), tl.arange(0, tensor[PADDED_DIM])
    if tensor[WIDE_OFFSETS]:
        down, across = down.to(tl.int64), across.to(tl.int64)
    return tensor[POINTER] + start + (down[:, None] * tensor[ROW_STRIDE] + across[None, :] * tensor[COLUMN_STRIDE])


@triton.jit
def whole_rows(tensor, chosen):
    inside = chosen[:, None]
    if tensor[HEAD_DIM] < tensor[PADDED_DIM]:
        inside = inside & (tl.arange(0, tensor[PADDED_DIM]) < tensor[HEAD_DIM])[None, :]
    return inside


@triton.jit
def load_rows(tensor, rows, first, ROWS: tl.constexpr, BOUNDED: tl.constexpr):
    pointers = row_pointers(tensor, rows, first, ROWS)
    if BOUNDED:
        return tl.load(pointers, mask=whole_rows(tensor, first + tl.arange(0, ROWS) < rows.length), other=0.0)
    elif tensor[HEAD_DIM] < tensor[PADDED_DIM]:
        return tl.load(pointers, mask=(tl.arange(0, tensor[PADDED_DIM]) < tensor[HEAD_DIM])[None, :], other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def store_rows(tensor, values, rows, first):
    ROWS: tl.constexpr = values.shape[0]
    inside = whole_rows(tensor, first + tl.arange(0, ROWS) < rows.length)
    tl.store(row_pointers(tensor, rows, first, ROWS), values.to(tensor[POINTER].dtype.element_ty), mask=inside)


@triton.jit
def padded_tile(sizes, sequences, ROWS: tl.constexpr):
    """This program's place in the backward's per-row buffers, as the query rows and the first of them."""
    place = tl.program_id(0).to(tl.int64) * ROWS
    if is_given(sequences.fields):
        b = sequence_at(sequences, FIRST_PADDED, place // sizes.heads)
        q_len = field(sequences, Q_LEN, b).to(tl.int32)
        place -= field(sequences, FIRST_PADDED, b) * sizes.heads
        h = (place // padded_length(q_len)).to(tl.int32)
        length = tl.where((place >= 0) & (h < sizes.heads), q_len, 0)  # sequences leave gaps between them
        return Rows(field(sequences, Q_START, b), h, length), (tl.abs(place) % padded_length(q_len)).to(tl.int32)
    else:
        which = tl.program_id(0) // (padded_length(sizes.q_len) // ROWS).to(tl.int32)
        first = (place - which * padded_length(sizes.q_len)).to(tl.int32)
        return Rows(which // sizes.heads, which % sizes.heads, sizes.q_len), first


@triton.jit
def is_extreme(maximum, EXTREME: tl.constexpr):
    return (tl.abs(maximum) > EXTREME) & (maximum != float("-inf"))


@triton.jit
def flag_extremes(flags, maxima, sizes, EXTREME: tl.constexpr):
    """The first programs each take all the rows of a head, so that no flag has to be cleared beforehand."""
    CHUNK: tl.constexpr = 2048
    head = tl.program_id(0)
    if head < sizes.batch * sizes.heads:
        found = tl.zeros([CHUNK], tl.int32)
        for first in range(0, sizes.q_len, CHUNK):
            q = first + tl.arange(0, CHUNK)
            maximum = tl.load(maxima + head.to(tl.int64) * sizes.q_len + q, mask=q < sizes.q_len, other=0.0)
            found |= is_extreme(maximum, EXTREME).to(tl.int32)
        tl.store(flags + head, tl.max(found, 0))


@triton.jit
def clear_rows(pointer, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """This program's share of a contiguous buffer that has the padded rows."""
    offsets = tl.arange(0, ROWS * PADDED)
    tl.store(pointer + tl.program_id(0).to(tl.int64) * (ROWS * DIM) + offsets, 0.0, mask=offsets < ROWS * DIM)


@triton.jit
def prepare_backward(
    out, grad_out, stats, row_terms, extremes, overlap, dq_sum, placement, sizes,
    ROWS: tl.constexpr, BASE_2: tl.constexpr, EXTREME: tl.constexpr, SATURATING: tl.constexpr, SATURATED: tl.constexpr,
):  # fmt: skip
    """Write `row_terms` and `extremes`, as `scores` describes them.

    `overlap` starts with its pointer, or is absent. A row that is padding or sees no key gets a base of +inf, so that
    all its weights come out as 0.
    """
    stats, row_terms, extremes = SavedStatistics(*stats), RowTerms(*row_terms), Extremes(*extremes)
    sequences, sizes = Sequences(*placement), Sizes(*sizes)
    rows, first = padded_tile(sizes, sequences, ROWS)
    q = first + tl.arange(0, ROWS)
    output = load_rows(out, rows, first, ROWS, True).to(tl.float32)
    delta = tl.sum(output * load_rows(grad_out, rows, first, ROWS, True).to(tl.float32), 1)
    offsets = first_statistic(sizes, rows, is_given(sequences.fields)) + q
    maximum = tl.load(stats.maxima + offsets, mask=q < rows.length, other=0.0)
    log_sum = tl.load(stats.log_sums + offsets, mask=q < rows.length, other=float("-inf"))
    if is_given(overlap):
        tl.store(overlap[POINTER] + offsets, delta, mask=q < rows.length)
    empty, extreme = log_sum == float("-inf"), is_extreme(maximum, EXTREME)
    saturated = is_extreme(maximum, SATURATING) & (log_sum < SATURATED)
    delta = tl.where(saturated, 0.0, delta)
    if is_given(stats.grad_lse):
        delta -= tl.load(stats.grad_lse + offsets, mask=q < rows.length, other=0.0)
    base = tl.where(extreme, log_sum, maximum + log_sum) * (LOG2E if BASE_2 else 1.0)
    base = tl.where(saturated, 0.0, tl.where(base == 0, 1e-30, base))  # only a saturated row's is 0
    padded = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(row_terms.bases + padded, tl.where(empty, float("inf"), base))
    tl.store(row_terms.deltas + padded, tl.where(empty, 0.0, delta))
    tl.store(extremes.maxima + padded, tl.where(extreme, maximum, 0.0))
    if is_given(extremes.flags):
        flag_extremes(extremes.flags, stats.maxima, sizes, EXTREME)
    if is_given(dq_sum):
        clear_rows(*dq_sum, ROWS)


@triton.jit
def finish_dq(dq_sum, dq, scale, placement, sizes, WIDTH: tl.constexpr):
    """`dq_sum` has the padded rows, in tiles that lie as a wgmma's result does in its threads' registers.

    Row 16w + 8r + g and column 8j + 2t + e of a tile stand at (j, w, g, t, r, e), so a warp adds to 512 adjacent bytes.
    """
    EIGHTS: tl.constexpr = dq[PADDED_DIM] // 8
    offsets = tl.arange(0, SUMMED_ROWS * dq[PADDED_DIM])
    start = dq_sum + tl.program_id(0).to(tl.int64) * (SUMMED_ROWS * WIDTH)
    tile = (tl.load(start + offsets, mask=offsets < SUMMED_ROWS * WIDTH) * scale).to(dq[POINTER].dtype.element_ty)
    tile = tl.permute(tl.reshape(tile, [EIGHTS, 4, 8, 4, 2, 2]), [1, 4, 2, 0, 3, 5])
    rows, first = padded_tile(Sizes(*sizes), Sequences(*placement), SUMMED_ROWS)
    store_rows(dq, tl.reshape(tile, [SUMMED_ROWS, dq[PADDED_DIM]]), rows, first)


@triton.jit
def clear_padding(tensors, stats, placement, sizes, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """In the rows of a packed batch that belong to no sequence, write 0 to `tensors` and -inf to `stats`."""
    START: tl.constexpr = KV_START if KEYS else Q_START
    sequences = Sequences(*placement)
    heads, total = sizes
    first = tl.program_id(0) * ROWS
    tokens = first + tl.arange(0, ROWS)
    padding = tokens < total
    for b in range(sequence_at(sequences, START, first), sequence_at(sequences, START, first + ROWS - 1) + 1):
        position = tokens - field(sequences, START, b)
        padding &= (position < 0) | (position >= field(sequences, KV_LEN if KEYS else Q_LEN, b))
    if tl.max(padding.to(tl.int32), 0) > 0:
        for head in range(heads):
            h = tl.cast(head, tl.int64)
            for number in tl.static_range(len(tensors)):
                pointers = row_pointers(tensors[number], Rows(first * 0, h), first, ROWS)
                zeros = tl.zeros(pointers.shape, tensors[number][POINTER].dtype.element_ty)
                tl.store(pointers, zeros, mask=whole_rows(tensors[number], padding))
            if is_given(stats):
                for number in tl.static_range(3):  # all but the sinks
                    tl.store(stats[number] + (h * total + tokens), float("-inf"), mask=padding)


@triton.jit
def each_position(sizes, operands, CHUNK: tl.constexpr, MODS):
    """Run a generated function over the positions of a table, which lie evenly around 0."""
    heads, chunks = sizes
    which, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    MODS[AT_POSITIONS](which // heads, which % heads, (chunk - chunks // 2) * CHUNK + tl.arange(0, CHUNK), operands)


@triton.jit
def each_pair(table, sizes, operands, CHUNK: tl.constexpr, MODS):
    """Run a generated function over the elements of a contiguous (heads, queries, keys)."""
    count, height, width = sizes
    places = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    rows = places // width
    MODS[AT_POSITIONS](rows // height, rows % height, places % width, table + places, places < count, operands)
