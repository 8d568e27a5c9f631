"""The backward over chosen keys for heads wider than 256, with the arguments of `backward`.

Its atomic sums bound it, and a tile of more heads has fewer of them. So that one has room, each product goes by slices
of the head. A program adds to dk and dv for each tile of its list, and leaves the products' gradients in its own
`spilled` memory. Each slice of dq is then one long product with those.

`value` is absent if it is the keys' leading columns.
"""

import triton
import triton.language as tl

from flexattn.templates.chosen.backward import add_to_keys, head_terms, put_queries, raise_largest, slot_gradients
from flexattn.templates.chosen.lists import (
    ListWalk,
    entries_at,
    heads_of,
    keys_of,
    load_head_slice,
    load_slice,
    locate_heads,
    up_to_last_entry,
)
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, POINTER
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import add_carried, new_sums, place_of
from flexattn.templates.common.sequences import Sequences

#: The slots of a tile whose scores are found, and the columns that its products take in each turn
SCORED, STEP = tl.constexpr(128), tl.constexpr(64)

#: The slots that the product for dq takes in each turn, and its columns
TILE, COLUMNS = tl.constexpr(64), tl.constexpr(128)


@triton.jit
def attention_chosen_sliced(
    query, key, value, out, grad_out, dq, dk, dv, stats, overlap, largest, units, lists, spilled, count, sizes, walk,
    placement, context, ROWS: tl.constexpr, PACKED: tl.constexpr, LIMITS, MODS,
):  # fmt: skip
    """The programs take the `count` tiles of heads in turn. Nothing is hoisted out of the loops: it would spill."""
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    spilled += tl.program_id(0).to(tl.int64) * tl.cdiv(walk.slots, SCORED) * (SCORED * ROWS)
    for number in tl.range(tl.program_id(0), count, tl.num_programs(0), disable_licm=True):
        at, first_head = locate_heads(number, sizes, walk, Sequences(*placement), ROWS, PACKED)
        if at.slots > 0:
            at = up_to_last_entry(lists, at)
            heads = heads_of(at, first_head, sizes, context, MODS, ROWS)
            own = head_terms(out, grad_out, stats, overlap, at, heads.rows, sizes, PACKED, LIMITS)
            magnitudes = take_list(
                spilled, query, key, value, grad_out, dk, dv, largest, units, lists, at, heads, own, context, MODS
            )
            if is_given(largest):
                for column in range(0, max(query[HEAD_DIM], out[HEAD_DIM]), STEP):
                    raise_largest(largest, magnitudes, *own_slices(query, grad_out, at, heads.rows, own.live, column))
            if not is_given(units):
                tl.debug_barrier()
                for column in tl.range(0, query[HEAD_DIM], COLUMNS, disable_licm=True):
                    result = tl.where(own.live[:, None], sum_keys(spilled, key, lists, at, column, ROWS), 0.0)
                    put_queries(dq, result, at, heads.rows, column, context, False)
                tl.debug_barrier()


@triton.jit
def take_list(spilled, query, key, value, grad_out, dk, dv, largest, units, lists, at, heads, own, context, MODS):
    """Returns each row's sum of the gradients' magnitudes."""
    ROWS: tl.constexpr = heads.rows.q.shape[0]
    DTYPE: tl.constexpr = query[POINTER].dtype.element_ty
    sums, magnitudes = new_sums(heads.q, MODS), tl.zeros([ROWS], tl.float32)
    for first in tl.range(0, at.slots, SCORED, disable_licm=True):
        chosen = keys_of(entries_at(first, lists, at, SCORED), first, lists, at)
        products = both_products(query, key, value, grad_out, heads.rows, own.live, chosen, at)
        weights, d_product, sums = slot_gradients(*products, chosen, heads, own, sums, context, MODS, DTYPE)
        if not is_given(units):
            tl.store(spilled_pointers(spilled, first, ROWS, SCORED), d_product)
        if is_given(largest):
            magnitudes += tl.sum(tl.abs(d_product.to(tl.float32)), 1)
        else:
            for column in range(0, max(query[HEAD_DIM], grad_out[HEAD_DIM]), STEP):
                queries, grads = own_slices(query, grad_out, at, heads.rows, own.live, column)
                add_to_keys(
                    dk, dv, d_product, weights, (queries,), (grads,), units, chosen, at, column, context, "ieee"
                )
    add_carried(sums, place_of(heads.q, heads.q, heads.site, True), context, MODS, None)
    return magnitudes


@triton.jit
def own_slices(query, grad_out, at, rows, live, column):
    return load_head_slice(query, at, rows, rows.real, column, STEP), load_head_slice(
        grad_out, at, rows, live, column, STEP
    )


@triton.jit
def gather_slice(tensor, keys, at, column, COLUMNS: tl.constexpr):
    return load_slice(tensor, keys.slab, keys.row, at.site.h, keys.listed, column, COLUMNS)


@triton.jit
def add_slices(total, left, wanted, right, rows, keys, at, start, end):
    for column in range(start, end, STEP):
        others = tl.trans(gather_slice(right, keys, at, column, STEP))
        total = tl.dot(load_head_slice(left, at, rows, wanted, column, STEP), others, total)
    return total


@triton.jit
def both_products(query, key, value, grad_out, rows, live, keys, at):
    product = tl.zeros([rows.q.shape[0], SCORED], tl.float32)
    d_weights = product
    if is_given(value):
        product = add_slices(product, query, rows.real, key, rows, keys, at, 0, key[HEAD_DIM])
        d_weights = add_slices(d_weights, grad_out, live, value, rows, keys, at, 0, value[HEAD_DIM])
    else:
        for column in range(0, grad_out[HEAD_DIM], STEP):
            queries, grads = own_slices(query, grad_out, at, rows, live, column)
            others = tl.trans(gather_slice(key, keys, at, column, STEP))
            product, d_weights = tl.dot(queries, others, product), tl.dot(grads, others, d_weights)
        product = add_slices(product, query, rows.real, key, rows, keys, at, grad_out[HEAD_DIM], key[HEAD_DIM])
    return product, d_weights


@triton.jit
def spilled_pointers(spilled, first, ROWS: tl.constexpr, SLOTS: tl.constexpr):
    """Each `TILE` of slots is contiguous."""
    rows, slots = tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    return spilled + tl.cast(first, tl.int64) * ROWS + ((slots // TILE * ROWS + rows) * TILE + slots % TILE)


@triton.jit
def sum_keys(spilled, key, lists, at, column, ROWS: tl.constexpr):
    """Each times its spilled gradient, from this column on."""
    result, entries = tl.zeros([ROWS, COLUMNS], tl.float32), entries_at(0, lists, at, TILE)
    for first in range(0, at.slots, TILE):
        chosen, entries = keys_of(entries, first, lists, at), entries_at(first + TILE, lists, at, TILE)
        d_product = tl.load(spilled_pointers(spilled, first, ROWS, TILE))
        result = tl.dot(d_product, gather_slice(key, chosen, at, column, COLUMNS), result)
    return result
