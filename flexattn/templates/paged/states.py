"""The kernels that find the states of a paged prefill's tiles, from the mask and the pages.

`presence` is (pointer, a sequence's words), with a bit for each key that is in the cache. It is written for the tiles
within some row's range. A tile that lacks a key is never full.
"""

import triton
import triton.language as tl

from flexattn.templates.common.classify import state_of
from flexattn.templates.common.key_ranges import tiles_in_range, tiles_within_range
from flexattn.templates.common.pages import check_pages, pages_of
from flexattn.templates.common.records import HEIGHT, WIDTH, is_given
from flexattn.templates.common.scores import (
    MASK,
    PARTIAL,
    Positions,
    Site,
    Tile,
    across,
    place_of,
    steady_terms,
    visible_pairs,
)
from flexattn.templates.common.sequences import (
    FIRST_STATE,
    FIRST_TILE,
    Sequences,
    field,
    lay_out,
    lengths_of,
    sequence_at,
)

#: The key tiles that a program judges at once
GROUP = tl.constexpr(8)

#: The keys of a word of `presence`
WORD = tl.constexpr(32)


@triton.jit
def place_sequences(placement, queries, keys, built, pages, taken, TILES, CHUNK: tl.constexpr):
    """The first program fills in the sequences, and meanwhile any others check the `pages`."""
    if is_given(pages):
        if tl.program_id(0) > 0:
            check_pages(tl.program_id(0) - 1, pages, keys)
            return
    lay_out(placement, queries, keys, built, TILES, False, CHUNK, taken)


@triton.jit
def judge_tiles(states, presence, pages, placement, sizes, context, TILES, MODS):
    """`states` is (pointer, the size of one head's). The programs share whatever rows of tiles there turn out to be."""
    sequences = Sequences(*placement)
    heads, bottom_right = sizes
    pointer, head_size = states
    rows = field(sequences, FIRST_TILE, sequences.batch).to(tl.int32) * heads
    lanes = tl.maximum(tl.num_programs(0) // tl.maximum(rows, 1), 1)
    for number in range(tl.program_id(0), rows * lanes, tl.num_programs(0)):
        h, row_tile = number % heads, number % rows // heads
        b = sequence_at(sequences, FIRST_TILE, row_tile)
        row_tile -= field(sequences, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(sequences, b)
        site, columns = Site(b, h, q_len, kv_len, bottom_right * (kv_len - q_len)), tl.cdiv(kv_len, TILES[WIDTH])
        whole = tl.minimum(row_tile * TILES[HEIGHT] + tl.arange(0, TILES[HEIGHT]), q_len - 1)[:, None]
        q = Positions(whole, whole, tl.zeros_like(whole))
        row = pointer + (
            h.to(tl.int64) * head_size + field(sequences, FIRST_STATE, b) + row_tile.to(tl.int64) * columns
        )
        for first in range(number // rows * GROUP, columns, lanes * GROUP):
            tiles = first + tl.arange(0, GROUP)
            found = states_of(first, q, site, presence, pages, context, MODS, TILES[WIDTH])
            tl.store(row + tiles, found, mask=tiles < columns)


@triton.jit
def states_of(first, q, site, presence, pages, context, MODS, TILE: tl.constexpr):
    """Of the `GROUP` of tiles from the `first`."""
    terms, tiles = steady_terms(q, site, context, MODS, False), first + tl.arange(0, GROUP)
    low, high = tiles_in_range(terms, q, site, context, MODS, TILE)
    plain_low, plain_high = tiles_within_range(terms, q, site, context, MODS, TILE)
    some, every = (tiles >= low) & (tiles < high), (tiles >= plain_low) & (tiles < plain_high)
    kv = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    _, present = pages_of(pages, site.b, kv, some[:, None] & (kv < site.kv_len))
    if is_given(presence):
        store_presence(presence, site.b, tiles, present, some)
    count = tl.sum(present.to(tl.int32), 1)
    some, every = count > 0, every & (count == TILE)
    if MODS[MASK] is not None:
        for tile in range(tl.maximum(first, low), tl.minimum(first + GROUP, high)):
            place = place_of(q, across(tile * TILE, tl.arange(0, TILE)), site, False)
            visible = visible_pairs(Tile(terms, place, q.whole), tile * 0 + PARTIAL, site, context, MODS, False)
            seen = tl.sum(tl.broadcast(visible, q.whole)[0].to(tl.int32))
            some &= (tiles != tile) | (seen > 0)
            every &= (tiles != tile) | (seen == q.whole.shape[0] * TILE)
    return state_of(some, every)


@triton.jit
def store_presence(presence, b, tiles, present, wanted):
    WORDS: tl.constexpr = present.shape[1] // WORD
    pointer, room = presence
    words = tl.sum(tl.reshape(present.to(tl.int32), [GROUP, WORDS, WORD]) << tl.arange(0, WORD)[None, None, :], 2)
    places = b.to(tl.int64) * room + tiles[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    tl.store(pointer + places, words, mask=wanted[:, None])
