"""The decoding kernel in Gluon, for a step under `batch_invariant` on Hopper.

Such a step waits for its longest chunk, which one program takes, so the time of each tile counts. Here no tile but the
weights changes its layout. Its loops are in `scoring`, or with `IN_GROUPS` in `groups`. It takes the same arguments,
with float8 caches in pairs and a program for each share.
"""

import triton.language as tl

from flexattn.templates.common.invariance import chunk_count, chunk_of, merged, tiles_of_chunk
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import PAGES_AT_ONCE, check_pages, head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import GAIN, MASK, Statistics
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.copying import Source
from flexattn.templates.decoding.groups import (
    COPYING_REGISTERS,
    MULTIPLYING_REGISTERS,
    WEIGHING_REGISTERS,
    copy_chunks,
    multiply_chunks,
    sum_chunk,
    weigh_chunks,
)
from flexattn.templates.decoding.layouts import FLAT, GROUP_WARPS, columns_beside, product_layout
from flexattn.templates.decoding.queries import Task, own_rows
from flexattn.templates.decoding.saving import MOST_SCORED, RECORD, choose_stages, gains_by_stages, saved_tiles
from flexattn.templates.decoding.scoring import score_range, take_chunk
from flexattn.templates.decoding.searching import estimate_visible
from flexattn.templates.decoding.slots import new_ring
from flexattn.templates.decoding.splits import (
    FEW,
    FIRST_PROGRAM,
    KV_LENS,
    ROOM,
    Parts,
    SplitWalk,
    end_parts,
    finish_columns,
    is_spare,
    locate_share,
    part_rows,
    store_columns,
)
from flexattn.templates.decoding.tiles import IN_GROUPS, TILE_KEYS, may_hide, part_of
from flexattn.templates.decoding.values import no_part
from flexattn.triton_private import gl, gluon


@gluon.jit
def attention_step(
    query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, placement, few, context,
    ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), gl.program_id(0)
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]), gl.arange(0, PAGES_AT_ONCE, FLAT))
            return
    if is_spare(number, walk, sequences, FIRST_PROGRAM):
        return
    share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS, gl.arange(0, FEW, FLAT))
    if site.q_len > 0:
        kv_rows = Rows(share.kv_slab, share.kv_h)
        attend(
            Task(query, scales, share, with_first_state(site, sequences), sizes),
            Source((key, value), pages, kv_rows, site.b, site.kv_len, context, HOW[TILE_KEYS]),
            out, stats, parts, saved, walk, ROWS, PACKED, HOW, MODS,
        )  # fmt: skip


@gluon.jit
def attend(task, source, out, stats, parts, saved, walk, ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS):
    own, rows, site = own_rows(task, source.context, ROWS, product_layout(ROWS, out[PADDED_DIM]), MODS)
    share, sizes = task.share, task.sizes
    low, high = tiles_in_range(own.terms, own.q, site, source.context, MODS, source.TILE)
    if is_given(saved):
        visible = high - low
        if may_hide(source.context, MODS[MASK]):
            gains = gains_by_stages(share.splits, visible, saved[MOST_SCORED], source.TILE)
            if gains & (visible > saved[MOST_SCORED] * share.splits):
                visible = estimate_visible(low, high, own, site, source.context, MODS, source.TILE)
        staged, origin = choose_stages(
            saved, gl.program_id(0), share, site, sizes, walk, (low, high, visible), own.terms[GAIN],
            gl.arange(0, RECORD, FLAT), ROWS, PACKED,
        )  # fmt: skip
        if staged:
            score_range(saved_tiles(saved, origin), (low + share.split, high, share.splits), source, own, site, MODS)
            return
    span, found = (low, high), (own, rows, site, parts, walk)
    chunks = chunk_of(low, source.TILE) + share.split, chunk_count(high, source.TILE), share.splits
    if HOW[IN_GROUPS]:
        ring = new_ring(source, ROWS)
        gl.warp_specialize(
            [
                (take_chunks, (ring, chunks, span, task, source, found, out, stats, saved, PACKED, HOW, MODS)),
                (weigh_chunks, (ring, chunks, task, source, ROWS, MODS)),
                (multiply_chunks, (ring, chunks, task, source, ROWS, MODS)),
                (copy_chunks, (ring, chunks, span, task, source, ROWS, MODS)),
            ],
            [GROUP_WARPS, GROUP_WARPS, GROUP_WARPS],
            [WEIGHING_REGISTERS, MULTIPLYING_REGISTERS, COPYING_REGISTERS],
        )
    else:
        take_chunks(0, chunks, span, task, source, found, out, stats, saved, PACKED, HOW, MODS)


@gluon.jit
def take_chunks(ring, chunks, span, task, source, found, out, stats, saved, PACKED: gl.constexpr, HOW, MODS):
    """`found` is what `own_rows` returned, and where the parts go."""
    own, rows, site, parts, walk = found
    ROWS: gl.constexpr = own.q.whole.shape[0]
    LAYOUT: gl.constexpr = own.q.whole.type.layout
    share, step, columns = task.share, gl.to_tensor(0), columns_beside(own, out[PADDED_DIM])
    places = part_rows(share, walk, gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), ROWS)
    part, v_scale = no_part(ROWS, out[PADDED_DIM], LAYOUT), head_scale(task.scales[1], share.kv_h)
    first, end = chunks[0] - share.split, chunks[1]
    # Hoisted, the masks of its stores would take the inner loop's predicates, and ptxas would overlap nothing there.
    for chunk in tl.range(chunks[0], end, share.splits, disable_licm=True):
        if HOW[IN_GROUPS]:
            sums, step = sum_chunk(ring, step, source, own)
        else:
            sums = take_chunk(*tiles_of_chunk(chunk, *span, source.TILE), source, own, site, MODS)
        part = merged(part, part_of(*sums, own.terms[GAIN], v_scale, HOW, MODS))
        if share.splits > 1:
            store_columns(parts, part, places + chunk - first, rows.real, columns, out[PADDED_DIM])
            part = no_part(ROWS, out[PADDED_DIM], LAYOUT)
    if not is_given(saved):
        end_parts(parts, share, places, end - first, rows.real)
    if share.splits == 1:
        finish_columns(out, stats, part, rows, columns, share.q_slab, site, task.sizes, PACKED)
