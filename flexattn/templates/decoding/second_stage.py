"""The second stage of a step under `batch_invariant`: see `saving`. It also merges the parts of the longer sequences.

Most tiles of rows leave it no task, and its programs are too large to start one for each. So one wave of them shares
out the tasks that there are.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from flexattn.templates.common.invariance import (
    chunk_count,
    chunk_of,
    merged,
    tiles_of_chunk,
)
from flexattn.templates.common.pages import head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM, POINTER
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import Site, Statistics
from flexattn.templates.decoding.layouts import (
    FLAT,
    IN_EACH_WARP,
    WARPS,
    running_counts,
)
from flexattn.templates.decoding.merging import merged_in_order
from flexattn.templates.decoding.saving import (
    ARRIVALS,
    FIRST_PART,
    GAIN_BITS,
    GROUP,
    HEIGHT,
    HIGH,
    KV_HEAD,
    LANES,
    LOW,
    MOST_CHUNKS,
    MOST_HELD,
    ORIGIN,
    PARTS,
    Q_LEN,
    Q_SLAB,
    RECORD,
    RECORDS,
    ROW_TILE,
    SAVED_KEYS,
    SLICES,
    TASKS,
    saved_tiles,
)
from flexattn.templates.decoding.splits import (
    Parts,
    Share,
    SplitWalk,
    finish_columns,
    part_rows,
    rows_at,
    store_columns,
)
from flexattn.templates.decoding.tiles import part_of
from flexattn.templates.decoding.values import (
    RESULT,
    RESULT_COLUMNS,
    Source,
    no_part,
    take_chunk,
)
from flexattn.triton_private import gl, gluon, thread_barrier

#: As `RESULT`, with all columns
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0]))

#: The records among which each warp, by itself, looks for a task at once
_AT_ONCE, _SEARCH = gl.constexpr(256), gl.constexpr(gl.BlockedLayout([8], [32], [WARPS], [0]))

#: The parts whose loads are under way together. A sequence that takes two stages has few.
_FEW_IN_FLIGHT, _IN_FLIGHT = gl.constexpr(4), gl.constexpr(8)


class Task(NamedTuple):
    record: Any
    fields: Any  # of that
    lane: Any
    slice: Any
    first_row: Any
    rows: Any  # that are real, from there on


@gluon.jit
def attention_values(
    value, out, stats, parts, saved, scales, sizes, walk, ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS
):
    """`walk` has the number of records for its `shares`."""
    gdc_wait()  # a dependent launch may start before the first stage's stores are visible
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    number, total = gl.program_id(0), walk.programs
    while number < total:
        record, own, total = find_task(saved[TASKS], walk.shares, number)
        if number < total:
            task = read_task(saved, record, own, sizes, ROWS)
            if task.rows > 0:
                if task.fields[LANES] > 0:
                    sum_slice(task, value, out, stats, parts, saved, scales, sizes, walk, ROWS, PACKED, HOW, MODS)
                else:
                    merge_chunks(task, out, stats, parts, saved, sizes, walk, ROWS, PACKED)
        number += walk.programs


@gluon.jit
def find_task(tasks, records, number):
    """Returns its record's number, its own among that record's tasks, and the count of all tasks."""
    record, before, total = number * 0, number * 0, number * 0
    for first in tl.range(0, records, _AT_ONCE, disable_licm=True):
        each = first + gl.arange(0, _AT_ONCE, _SEARCH)
        counts = gl.load(tasks + each, mask=each < records, other=0)
        are_earlier = tl.cumsum(counts, 0) <= number - total
        record += gl.sum(are_earlier.to(gl.int32), 0)
        before += gl.sum(gl.where(are_earlier, counts, 0), 0)
        total += gl.sum(counts, 0)
    return record, number - before, total


@gluon.jit
def read_task(saved, number, own, sizes, ROWS: gl.constexpr):
    GROUPS: gl.constexpr = saved[HEIGHT] // GROUP
    record, fields = saved[RECORDS] + number.to(gl.int64) * RECORD, ()
    for field in gl.static_range(ORIGIN + 1):  # volatile, or half of them would wait for the caller's tests
        word = gl.load(record + field, volatile=True)
        fields += (word if field == ORIGIN else word.to(gl.int32),)
    first_row, own = own % GROUPS * GROUP, own // GROUPS
    rows = fields[Q_LEN] * sizes.group - fields[ROW_TILE] * ROWS - first_row
    return Task(record, fields, own // saved[SLICES], own % saved[SLICES], first_row, rows)


@gluon.jit
def share_of(task):
    fields = task.fields
    return Share(fields[KV_HEAD], fields[ROW_TILE], 0, 0, fields[PARTS], fields[FIRST_PART], fields[Q_SLAB], 0)


@gluon.jit
def chunks_of(task, saved):
    """The first, and how many."""
    first = chunk_of(task.fields[LOW], saved[SAVED_KEYS])
    return first, chunk_count(task.fields[HIGH], saved[SAVED_KEYS]) - first


@gluon.jit
def parts_of_rows(task, walk, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    """Where each row's parts start, and which rows are real."""
    each = gl.arange(0, GROUP, gl.SliceLayout(1, LAYOUT))
    return part_rows(share_of(task), walk, task.first_row + each, ROWS), each < task.rows


@gluon.jit
def finish_task(task, out, stats, part, columns, sizes, ROWS: gl.constexpr, PACKED: gl.constexpr):
    site = Site(0, 0, task.fields[Q_LEN], 0, 0)
    rows = rows_at(task.first_row + gl.arange(0, GROUP, part.maximum.type.layout), share_of(task), site, sizes, ROWS)
    finish_columns(out, stats, part, rows, columns, task.fields[Q_SLAB], site, sizes, PACKED)


@gluon.jit
def merge_chunks(task, out, stats, parts, saved, sizes, walk, ROWS: gl.constexpr, PACKED: gl.constexpr):
    DIM: gl.constexpr = out[PADDED_DIM]
    places, real = parts_of_rows(task, walk, ROWS, WHOLE_ROWS)
    columns, count = gl.arange(0, DIM, gl.SliceLayout(0, WHOLE_ROWS)), chunks_of(task, saved)[1]
    part = merged_in_order(no_part(GROUP, DIM, WHOLE_ROWS), parts, places, count, real, columns, DIM, _IN_FLIGHT)
    finish_task(task, out, stats, part, columns, sizes, ROWS, PACKED)


@gluon.jit
def sum_slice(
    task, value, out, stats, parts, saved, scales, sizes, walk, ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS
):
    COLUMNS: gl.constexpr = out[HEAD_DIM] // saved[SLICES]
    WIDTH: gl.constexpr = COLUMNS // 2 if value.dtype.element_ty == gl.int16 else COLUMNS
    low, high, tiles = task.fields[LOW], task.fields[HIGH], saved_tiles(saved, task.fields[ORIGIN])
    first, count = chunks_of(task, saved)
    if is_given(tiles.seen):
        counts = gl.arange(1, MOST_CHUNKS + 1, IN_EACH_WARP)
        if count > task.fields[LANES]:  # or all run at once, and it would not pay to look for empty ones
            counts = count_filled_chunks(tiles.seen, low, high - low, saved[SAVED_KEYS])
            count = gl.max(counts, 0)
    lanes = gl.maximum(gl.minimum(count, task.fields[LANES]), 1)
    if task.lane < lanes:
        places, real = parts_of_rows(task, walk, ROWS, RESULT)
        columns, part = task.slice * COLUMNS + gl.arange(0, COLUMNS, RESULT_COLUMNS), no_part(GROUP, COLUMNS, RESULT)
        gain, v_scale = task.fields[GAIN_BITS].to(gl.float32, bitcast=True), head_scale(scales[1], task.fields[KV_HEAD])
        source = Source(tiles, value + task.slice * WIDTH, task.first_row, task.rows, gain)
        for turn in range(task.lane, count, lanes):
            chunk = first + (gl.sum((counts <= turn).to(gl.int32), 0) if is_given(tiles.seen) else turn)
            start, stop = tiles_of_chunk(chunk, low, high, saved[SAVED_KEYS])
            sums = take_chunk(source, start, stop, saved[SAVED_KEYS], WIDTH, out[POINTER].dtype.element_ty, MODS)
            part = merged(part, part_of(*sums, gain, v_scale, HOW, MODS))
            if lanes > 1:
                store_columns(parts, part, places + turn, real, columns, out[PADDED_DIM])
                part = no_part(GROUP, COLUMNS, RESULT)
        is_last = lanes == 1
        if lanes > 1:  # the last to arrive merges
            thread_barrier()
            arrivals = task.record + ARRIVALS + task.first_row // GROUP * saved[SLICES] + task.slice
            is_last = gl.atomic_add(arrivals, 1, sem="acq_rel") == lanes - 1
            if is_last:
                part = merged_in_order(part, parts, places, count, real, columns, out[PADDED_DIM], _FEW_IN_FLIGHT)
        if is_last:
            finish_task(task, out, stats, part, columns, sizes, ROWS, PACKED)


@gluon.jit
def count_filled_chunks(seen, low, held, TILE: gl.constexpr):
    """For each of `MOST_CHUNKS` from the first, how many up to it have a visible tile."""
    each = gl.arange(0, MOST_HELD, FLAT)
    found = gl.load(seen + low + each, mask=each < held, other=0).to(gl.int64)
    bits = tl.reduce_or(found << gl.minimum(chunk_of(low + each, TILE) - chunk_of(low, TILE), MOST_CHUNKS - 1), 0)
    return running_counts(bits)
