"""From a tile of q·k products to its scores, weights and gradients. Every loop of every kernel goes through here.

    q, kv    `Positions`: the ones that a kernel keeps, and those it streams through
    context  see `context`
    terms    values that the mods' functions share, of which only the `GAIN` has a name
    MODS     the generated functions and constants, in the order below; a function is None where it would do nothing

Under `BASE_2` one FMA applies the gain, log2(e) and the base, which is in base 2. But some mods may return -1e30 or
less beside ordinary scores. Theirs have a gain of 1, have the base subtracted first, and stay in base e.

The backward takes lse for its base, which beside an extreme maximum has rounded away some or all of the row's sum. A
head with such a row has all its tiles visited as masked ones, with the maximum subtracted first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import (
    BLOCK_STATES,
    KEY_COUNTS,
    OPERANDS,
    SCALE,
    BlockStates,
    KeyCounts,
    block_width,
    has_short_blocks,
    has_states,
)
from flexattn.templates.common.records import is_given, record

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
PARTIAL = tl.constexpr(1)
FULL = tl.constexpr(2)
LOWEST = tl.constexpr(-3.4028234663852886e38)
HUGE_EXPONENT = tl.constexpr(2.0**28)  # see `huge_score`

#: The score of a pair that reads out of range, which so becomes its row's maximum. It is just under float32's largest.
FAULTY_SCORE = tl.constexpr((2**24 - 11) * 2.0**104)

HOIST = tl.constexpr(0)  # the terms that no tile of the loop changes
FETCH = tl.constexpr(1)  # adds a tile's loads to those
SCORE = tl.constexpr(2)
FIRST_VISIBLE = tl.constexpr(3)  # for each row of a tile, the range of positions outside which the mask hides all
LAST_VISIBLE = tl.constexpr(4)
MASK = tl.constexpr(5)  # what else it hides
SCORE_GRADIENT = tl.constexpr(6)
CAPTURE_GRADIENTS = tl.constexpr(7)
ADD_CARRIED = tl.constexpr(8)  # ends the gradients that are summed across the loop
READS_OUTSIDE = tl.constexpr(9)  # where the score is to be `FAULTY_SCORE`
MASK_FAULT = tl.constexpr(10)  # where the mask cannot be decided; only for chosen keys
CARRIED = tl.constexpr(11)  # how many gradients are summed across the loop
LINEAR = tl.constexpr(12)  # whether the gradients are linear in the incoming one
BASE_2 = tl.constexpr(13)
GLUON = tl.constexpr(14)
KEEPS_ZEROS = tl.constexpr(15)  # whether the score's gradient is 0 wherever the weight is
BOUNDED = tl.constexpr(16)  # whether no score can be huge; only under `BASE_2`
CARRIED_COLUMNS = tl.constexpr(17)  # of each of those sums
TANGENT = tl.constexpr(18)  # these two are there only for the kernels that use `tangents`
TANGENT_GRADIENT = tl.constexpr(19)

GAIN = tl.constexpr(0)  # in `terms`: a positive factor that the scores still lack


@record
class Site(NamedTuple):
    """One head of one sequence."""

    b: Any
    h: Any
    q_len: Any
    kv_len: Any
    shift: Any  # what the alignment adds to q
    first_state: Any = 0  # given in a packed batch: points to the sequence's first place in the states


@record
class Positions(NamedTuple):
    """Along one side of a tile: whole, and as the sum of a base and a step.

    In a matrix instruction's layout all of a thread's elements have one base, and each register's step is a constant.
    So what is linear in the positions is computed once a thread, and equal diagonals share a register.
    """

    whole: Any
    base: Any
    step: Any


@record
class Place(NamedTuple):
    """The mods' parameters, which the generated functions unpack in this order. The queries are shifted."""

    b: Any
    h: Any
    q: Any
    q_base: Any
    q_step: Any
    kv: Any
    kv_base: Any
    kv_step: Any


@record
class Tile(NamedTuple):
    terms: Any
    place: Any
    state_rows: Any  # the queries by which to look up block states; the first may stand for all that share its block


@record
class RunningMaximum(NamedTuple):
    maximum: Any  # each row's largest score so far, without the gain
    base: Any  # what its weights are relative to


@record
class Statistics(NamedTuple):
    """Pointers: to the statistics of `problem.Results`, and to each head's sink."""

    lse: Any
    max_scores: Any
    log_sums: Any
    sinks: Any = None


@record
class RowTerms(NamedTuple):
    """What the backward subtracts from each padded row's scores, and from its dP."""

    bases: Any
    deltas: Any


@record
class Extremes(NamedTuple):
    maxima: Any  # each padded row's maximum if that is extreme, and else 0
    flags: Any = None  # for each head, whether it has such a row; absent where none can


@triton.jit
def down(first, offsets):
    """A column of positions."""
    offsets = offsets[:, None]
    return Positions(first + offsets, first + (offsets & ~8), offsets & 8)


@triton.jit
def across(first, offsets):
    """A row of positions."""
    offsets = offsets[None, :]
    return Positions(first + offsets, first + (offsets & 6), offsets & ~6)


@triton.jit
def place_of(q, kv, site, KEY_ROWS: tl.constexpr):
    """A tile of queries may overhang and still be unmasked, so the rows that are not there repeat the last one."""
    rows = q.whole if KEY_ROWS else tl.minimum(q.whole, site.q_len - 1)
    return Place(site.b, site.h, rows + site.shift, q.base + site.shift, q.step, kv.whole, kv.base, kv.step)


@triton.jit
def steady_terms(own, site, context, MODS, KEY_ROWS: tl.constexpr):
    """`own` are the positions that the kernel keeps."""
    if MODS[HOIST] is None:
        return (context[SCALE],)
    else:
        return MODS[HOIST](place_of(own, own, site, KEY_ROWS), context[SCALE], context[OPERANDS])


@triton.jit
def tile_terms(terms, place, context, MODS, MASKED: tl.constexpr):
    """Called before the product is awaited, so that the loads are under way meanwhile."""
    if MODS[FETCH] is None:
        return terms
    else:
        return MODS[FETCH](terms, place, context[SCALE], context[OPERANDS], not MASKED)


@triton.jit
def pair_states(q, kv, site, context):
    blocks = BlockStates(*context[BLOCK_STATES])
    row, column, inside = q // blocks.height, kv // blocks.width, (q < site.q_len) & (kv < site.kv_len)
    states = blocks.pointer + site.h.to(tl.int64) * blocks.head_stride
    if is_given(site.first_state):
        first = tl.load(site.first_state)
        states += first + row.to(tl.int64) * tl.cdiv(site.kv_len, blocks.width) + column
        return tl.where(inside, tl.load(states, mask=(inside & (first >= 0)) != 0, other=PARTIAL), 0)
    else:
        if has_short_blocks(context):
            counts = KeyCounts(*context[KEY_COUNTS])
            inside &= kv % blocks.width < tl.load(counts.pointer + column, mask=kv < site.kv_len, other=0)
        offsets = site.b.to(tl.int64) * blocks.batch_stride + row.to(tl.int64) * blocks.row_stride
        return tl.load(states + (offsets + column.to(tl.int64) * blocks.column_stride), mask=inside, other=0)


@triton.jit
def visible_pairs(tile, entry, site, context, MODS, KEY_ROWS: tl.constexpr):
    """The lengths and the mask's range become bounds on the step, which take one comparison each."""
    terms, place, q = tile
    base, step = (place.q_base, place.q_step) if KEY_ROWS else (place.kv_base, place.kv_step)
    if KEY_ROWS:
        last = tl.where(place.kv < site.kv_len, site.q_len + site.shift - 1 - base, -1)
    else:
        last = site.kv_len - 1 - base
    if has_states(context):
        kv = place.kv
        TILE_KV: tl.constexpr = int(kv.shape[1])
        if not KEY_ROWS and not has_short_blocks(context) and block_width(context) % TILE_KV == 0:
            kv = (entry >> 1) * TILE_KV  # only the rows straddle blocks, so a row has one state
        state = pair_states(q, kv, site, context)
        last = tl.where(state != 0, last, -1)
        unconditional = state == FULL
    else:
        unconditional = (entry & 1) == 0
    if MODS[LAST_VISIBLE] is not None:
        limit = MODS[LAST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False) - base
        last = tl.where(unconditional, last, tl.minimum(last, limit))
    visible = step <= last
    if MODS[FIRST_VISIBLE] is not None:
        first = MODS[FIRST_VISIBLE](terms, place, context[SCALE], context[OPERANDS], False) - base
        visible = visible & (step >= tl.where(unconditional, 0, first))
    if MODS[MASK] is not None:
        visible = visible & (unconditional | MODS[MASK](terms, place, context[SCALE], context[OPERANDS], False))
    return visible


@triton.jit
def tile_scores(product, tile, entry, site, context, MODS, MASKED: tl.constexpr, KEY_ROWS: tl.constexpr):
    """Hidden pairs are selected away, since a mod may give NaN there."""
    scores = product
    if MODS[SCORE] is not None:
        scores = MODS[SCORE](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], not MASKED)
        scores = tl.broadcast(scores, product)[0]
    if MODS[READS_OUTSIDE] is not None:
        outside = MODS[READS_OUTSIDE](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], not MASKED)
        scores = tl.where(outside, FAULTY_SCORE, scores)
    if MASKED:
        visible = visible_pairs(tile, entry, site, context, MODS, KEY_ROWS)
        if MODS[GLUON] and not KEY_ROWS and (MODS[FIRST_VISIBLE] is not None or MODS[MASK] is not None):
            # LLVM would select once for each condition that `visible` joins. With keys as rows, this cure spills.
            SELECT: tl.constexpr = "selp.f32 $0, $1, 0fFF800000, $2;"
            scores = tl.inline_asm_elementwise(SELECT, "=f,f,b", [scores, visible], tl.float32, True, 1)
        else:
            scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def exponential(scores, base, tile, MODS):
    """The backward's weights, from `rows.prepare_backward`'s base."""
    if MODS[BASE_2]:
        return tl.exp2(scores * (tile.terms[GAIN] * LOG2E) - base)
    else:
        return tl.exp2((scores - base) * LOG2E)


@triton.jit
def power_of_two_above(factor):
    return ((factor.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def huge_score(gain):
    """The FMA does not round its product, and the base is rounded. Beyond this the difference could overflow a weight,
    so the weights are taken relative to the maximum itself."""
    return HUGE_EXPONENT / power_of_two_above(gain * LOG2E)


@triton.jit
def no_scores_yet(zeros, gain, MODS):
    """For a softmax that has not begun. It is finite, so the loop needs no test for an empty row."""
    if MODS[BASE_2]:
        return RunningMaximum(zeros + LOWEST / tl.maximum(2 * power_of_two_above(gain * LOG2E), 1.0), zeros + LOWEST)
    else:
        return RunningMaximum(zeros + LOWEST, zeros + LOWEST)


@triton.jit
def raise_maximum(largest, running, gain, MODS):
    """From a tile's largest scores: the new `running`, and the factor for earlier weights."""
    maximum = tl.maximum(running.maximum, largest)
    if MODS[BASE_2]:
        base = tl.fma(maximum, gain * LOG2E, 0.0)  # a plain product would be fused into the next line
        return RunningMaximum(maximum, base), tl.exp2(running.base - base)
    else:
        return RunningMaximum(maximum, maximum), tl.exp2((running.maximum - maximum) * LOG2E)


@triton.jit
def running_weights(scores, running, gain, MODS):
    """A huge row's factor is raised to a power of two, which rounds nothing. Its unequal scores are 8 apart anyway."""
    if MODS[BASE_2]:
        factor = tl.broadcast(gain * LOG2E, running.maximum)[0]
        if not MODS[BOUNDED]:
            factor = tl.where(tl.abs(running.maximum) > huge_score(gain), power_of_two_above(gain * LOG2E), factor)
        # The FMA takes `* -1` for free, where Triton's minus sign is a subtraction from 0.
        return tl.exp2(tl.fma(scores, factor[:, None], tl.fma(running.maximum, factor, 0.0)[:, None] * -1))
    else:
        return tl.exp2((scores - running.maximum[:, None]) * LOG2E)


@triton.jit
def weights_without_delay(scores, running, gain, MODS):
    """The same bits as `running_weights`, with one step less after the maximum. With that step, ptxas holds back all of
    the portable forward's exponentials until the last row's maximum is known."""
    if MODS[BASE_2] and not MODS[BOUNDED]:
        is_huge, power = tl.abs(running.maximum) > huge_score(gain), power_of_two_above(gain * LOG2E)
        factor, base = tl.where(is_huge, power, gain * LOG2E), tl.where(is_huge, running.maximum * power, running.base)
        return tl.exp2(tl.fma(scores, factor[:, None], base[:, None] * -1))
    else:
        return running_weights(scores, running, gain, MODS)


@triton.jit
def add_weights(sums, weights, rescale):
    """`sums` keeps each row's sum in parts, of which each takes every so many columns."""
    ROWS: tl.constexpr = sums.shape[0]
    PARTS: tl.constexpr = sums.shape[1]
    if PARTS < weights.shape[1]:
        weights = tl.sum(tl.reshape(weights, [ROWS, weights.shape[1] // PARTS, PARTS]), 1)
    return sums * rescale[:, None] + weights


@triton.jit
def row_maximum(running, row_sum, gain, MODS):
    """The largest score with its gain, and the factor that makes the weights relative to that."""
    maximum, factor = running.maximum, 1.0
    if MODS[BASE_2]:
        # Spelled as in the loop, this would get a block of its own for a loop of no turns. ptxas would then find the
        # accumulator written there, and wait for each wgmma of a portable kernel.
        is_huge = tl.abs(maximum * power_of_two_above(gain * LOG2E)) > HUGE_EXPONENT
        factor = tl.where(is_huge, 1.0, tl.exp2(-tl.fma(maximum, gain * LOG2E, -running.base)))
        maximum *= gain
    maximum = tl.where(row_sum == 0, float("-inf"), maximum)
    if MODS[READS_OUTSIDE] is not None:
        maximum = tl.where(running.maximum == FAULTY_SCORE, FAULTY_SCORE, maximum)
    return maximum, factor


@triton.jit
def finish_rows(stats, first, q, maximum, row_sum, site):
    """Store each row's statistics, from a sum that is relative to its maximum. Returns what normalises the output."""
    offsets, share, top = first + q, 1.0, tl.maximum(maximum, LOWEST)
    tl.store(stats.max_scores + offsets, maximum, mask=q < site.q_len)
    if is_given(stats.sinks):
        sink = tl.load(stats.sinks + site.h)
        share = tl.exp2((top - tl.maximum(top, sink)) * LOG2E)
        top = tl.maximum(top, sink)
        row_sum = row_sum * share + tl.exp2((sink - top) * LOG2E)
    log_sum = tl.log2(row_sum) * LN2
    tl.store(stats.lse + offsets, top + log_sum, mask=q < site.q_len)
    tl.store(stats.log_sums + offsets, log_sum, mask=q < site.q_len)
    return tl.where(row_sum == 0.0, 0.0, share / row_sum)


@triton.jit
def less_maximum(scores, maxima, tile):
    """For the extreme rows. Each score is rounded as the maximum was, and may have come out a little above it."""
    gain = tile.terms[GAIN]
    return tl.where(maxima == 0, scores, (tl.minimum(scores * gain, maxima) - maxima) * (1 / gain))


@triton.jit
def unless_saturated(d_weights, base):
    """A base of 0 marks an extreme row with one weight of 1. Its dP and delta would cancel but for their rounding,
    which the scale or the mod may then multiply by a billion. So both are left out."""
    return tl.where(base == 0, 0.0, d_weights)


@triton.jit
def through_mod(grad, product, weights, tile, context, MODS, MASKED: tl.constexpr):
    if MODS[SCORE_GRADIENT] is not None:
        grad = MODS[SCORE_GRADIENT](
            product, grad, tile.terms, tile.place, context[SCALE], context[OPERANDS], not MASKED
        )
        grad = tl.broadcast(grad, product)[0]
        if MASKED and not (MODS[KEEPS_ZEROS] and MODS[LINEAR]):
            grad = tl.where(weights == 0.0, 0.0, grad)
    return grad


@triton.jit
def gradient_factor(product, weights, tile, context, MODS, MASKED: tl.constexpr):
    """The part of the score's gradient that needs no dP. Taken early, it frees the registers of the mod's values."""
    if MODS[LINEAR]:
        weights = through_mod(weights, product, weights, tile, context, MODS, MASKED)
    return weights


@triton.jit
def product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED: tl.constexpr):
    """The gradient of the scaled product, from `gradient_factor` and dP - delta."""
    grad = factor * dp_less_delta
    if not MODS[LINEAR]:
        grad = through_mod(grad, product, factor, tile, context, MODS, MASKED)
    return grad


@triton.jit
def new_sums(own, MODS):
    """For each of the kernel's own positions, the gradients that it sums across its loop. There is always one, if
    only a spare."""
    zeros = (own.whole * 0).to(tl.float32)
    if MODS[CARRIED_COLUMNS] > 1:
        zeros = tl.zeros([zeros.shape[0], MODS[CARRIED_COLUMNS]], tl.float32)
    sums = (zeros,)
    for _ in tl.static_range(1, MODS[CARRIED]):
        sums += (zeros,)
    return sums


@triton.jit
def add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, MASKED: tl.constexpr, REDUCERS):
    """`REDUCERS` are the kernel's functions, as `reductions` describes them."""
    if MODS[CAPTURE_GRADIENTS] is None:
        return sums
    else:
        grad, live = weights * dp_less_delta, weights != 0.0
        return MODS[CAPTURE_GRADIENTS](
            sums,
            product,
            grad,
            live,
            tile.terms,
            tile.place,
            context[SCALE],
            context[OPERANDS],
            not MASKED,
            REDUCERS,
        )


@triton.jit
def add_carried(sums, place, context, MODS, REDUCERS):
    if MODS[ADD_CARRIED] is not None:
        MODS[ADD_CARRIED](sums, place, context[OPERANDS], REDUCERS)
