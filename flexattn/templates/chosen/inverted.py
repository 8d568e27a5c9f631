"""The backward over chosen blocks, with the lists inverted. `backward` describes most arguments.

All the lists' entries are sorted by the block that they name. A program takes a run of them, keeps a block's keys and
their gradients, and streams through the heads of the queries that chose it. So the atomic sums are those of dq, which
are far fewer. The queries go by stretches whose rows fit in the L2 cache.

`heads` has the queries, the output's gradient, three terms and the sums for dq, each with a padded row for each head of
each list. So one number finds them all.
"""

import triton
import triton.language as tl

from flexattn.templates.chosen.backward import (
    HeadTerms,
    add_to_rows,
    head_terms,
    is_saturated,
    slot_gradients,
)
from flexattn.templates.chosen.lists import (
    BLOCK_SIZE,
    SCANNED,
    Keys,
    ListWalk,
    entries_at,
    gather,
    head_rows,
    heads_in,
    keys_of,
    load_heads,
    locate_heads,
    locate_list,
)
from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import add_carried, new_sums, place_of
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.splits import HeadRows

# The fields of `heads`
QUERIES, GRADS, TERMS, SUMS = (tl.constexpr(number) for number in range(4))

#: A block is taken by tiles of so many keys.
TILE = tl.constexpr(64)

#: The sorted entries of a program
RUN = tl.constexpr(256)

#: What an entry that names no block is sorted by
NOTHING = tl.constexpr(2**63 - 1)


@triton.jit
def prepare_inverted(
    query, out, grad_out, heads, ranks, stats, overlap, lists, counts, sizes, walk, placement,
    ROWS: tl.constexpr, PACKED: tl.constexpr, LIMITS,
):  # fmt: skip
    """Fills in `heads`, and what to sort each entry by. `lists` and `walk` count each entry as one slot.

    `counts` are a stretch's queries, and the most blocks that a sequence has.
    """
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    stretch, blocks = counts
    at, first_head = locate_heads(tl.program_id(0), sizes, walk, Sequences(*placement), ROWS, PACKED)
    number = (tl.program_id(0) // tl.cdiv(sizes.group, ROWS)).to(tl.int64)
    whose = at.site.b.to(tl.int64) * walk.kv_heads + at.site.h
    lowest = (whose * tl.cdiv(sizes.q_len, stretch) + at.q // stretch) * blocks
    for first in range(0, tl.where(first_head == 0, walk.slots, 0), SCANNED):
        entries, slots = entries_at(first, lists, at, SCANNED), first + tl.arange(0, SCANNED)
        rank = tl.where((entries >= 0) & (entries < blocks), lowest + entries, NOTHING)
        tl.store(ranks + number * walk.slots + slots, rank, mask=slots < walk.slots)
    places = first_head + tl.arange(0, ROWS)
    rows, numbers = head_rows(at, places, sizes), number * sizes.group + places
    tl.store(rows_in(heads[SUMS], numbers, query[PADDED_DIM]), 0.0, mask=rows.real[:, None])
    if at.slots > 0:
        own = head_terms(out, grad_out, stats, overlap, at, rows, sizes, PACKED, LIMITS)
        for field in tl.static_range(3):
            tl.store(heads[TERMS] + numbers * 3 + field, own[field], mask=rows.real)
        queries, grads = load_heads(query, at, rows, rows.real), load_heads(grad_out, at, rows, own.live)
        tl.store(rows_in(heads[QUERIES], numbers, query[PADDED_DIM]), queries, mask=rows.real[:, None])
        tl.store(rows_in(heads[GRADS], numbers, grad_out[PADDED_DIM]), grads, mask=rows.real[:, None])


@triton.jit
def rows_in(pointer, numbers, WIDTH: tl.constexpr):
    return pointer + numbers.to(tl.int64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def attention_chosen_inverted(
    key, value, dk, dv, heads, ranks, owners, lists, counts, sizes, walk, placement, context,
    ROWS: tl.constexpr, GROUP: tl.constexpr, PACKED: tl.constexpr, LIMITS, MODS,
):  # fmt: skip
    """`ranks` are sorted, and `owners` has the list of each. `counts` are those entries, and the blocks as above."""
    PIECES: tl.constexpr = (lists[BLOCK_SIZE] + TILE - 1) // TILE
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    total, blocks = counts
    start, within = (tl.program_id(0) // PIECES).to(tl.int64) * RUN, tl.program_id(0) % PIECES * TILE
    own_ranks = tl.load(ranks + start + tl.arange(0, RUN), mask=start + tl.arange(0, RUN) < total, other=NOTHING)
    end = start + tl.sum((own_ranks != NOTHING).to(tl.int32), 0)
    while tl.condition(start < end, disable_licm=True):
        rank, number = tl.load(ranks + start), tl.load(owners + start)
        count = tl.sum((own_ranks == rank).to(tl.int32), 0)
        at = locate_list(number, sizes, walk, Sequences(*placement), PACKED)
        block = keys_of(tl.full([TILE], rank % blocks, tl.int32), within, lists, at)
        listed = block.listed & (within + tl.arange(0, TILE) < lists[BLOCK_SIZE])
        take_block(
            Keys(block.kv, listed, block.slab, block.row, block.wrong), owners + start, count, number, key, value, dk,
            dv, heads, at, context, ROWS, GROUP, LIMITS, MODS,
        )  # fmt: skip
        start += count


@triton.jit
def take_block(
    block, owners, count, number, key, value, dk, dv, heads, at, context, ROWS: tl.constexpr, GROUP: tl.constexpr,
    LIMITS, MODS,
):  # fmt: skip
    """For `count` lists of one sequence and key head, of which that `number` is `at`."""
    keys, values = gather(key, block, at), gather(value, block, at)
    for_keys = tl.zeros([key[PADDED_DIM], TILE], tl.float32)  # turned, so that two warp groups share the rows
    for_values = tl.zeros([value[PADDED_DIM], TILE], tl.float32)
    lists = owners_of(tl.arange(0, ROWS), owners, count, GROUP)  # a turn ahead, as in `backward`
    for first in range(0, count * GROUP, ROWS):
        places = first + tl.arange(0, ROWS)
        h = (places.to(tl.uint32) % GROUP).to(tl.int32)
        rows = HeadRows(at.q + (lists - number), at.site.h * GROUP + h, places < count * GROUP)
        numbers, lists = lists * GROUP + h, owners_of(places + ROWS, owners, count, GROUP)
        own, tile = (
            saved_terms(heads[TERMS] + numbers.to(tl.int64) * 3, rows.real, LIMITS),
            heads_in(rows, at, context, MODS),
        )
        queries = tl.load(rows_in(heads[QUERIES], numbers, key[PADDED_DIM]), mask=rows.real[:, None], other=0.0)
        grads = tl.load(rows_in(heads[GRADS], numbers, value[PADDED_DIM]), mask=rows.real[:, None], other=0.0)
        products, sums = (tl.dot(queries, tl.trans(keys)), tl.dot(grads, tl.trans(values))), new_sums(tile.q, MODS)
        weights, d_product, sums = slot_gradients(*products, block, tile, own, sums, context, MODS, keys.dtype)
        add_carried(sums, place_of(tile.q, tile.q, tile.site, True), context, MODS, None)
        for_keys = tl.dot(tl.trans(queries), d_product, for_keys)
        for_values = tl.dot(tl.trans(grads), weights, for_values)
        # Last, since its change of layout needs the weights' shared memory
        totals = rows_in(heads[SUMS], numbers, key[PADDED_DIM])
        tl.atomic_add(totals, tl.dot(d_product, keys), mask=own.live[:, None], sem="relaxed")
    add_to_rows(dk, tl.trans(for_keys), (), 0, block, at, 0)
    add_to_rows(dv, tl.trans(for_values), (), 1, block, at, 0)


@triton.jit
def saved_terms(pointers, real, LIMITS):
    maximum, log_sum, delta = tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2)
    return HeadTerms(maximum, log_sum, delta, is_saturated(maximum, log_sum, LIMITS), real & (log_sum != float("-inf")))


@triton.jit
def owners_of(places, owners, count, GROUP: tl.constexpr):
    """Beyond the end, the last."""
    return tl.load(owners + tl.minimum((places.to(tl.uint32) // GROUP).to(tl.int32), count - 1))
