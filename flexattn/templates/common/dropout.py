"""Dropout within a tile, with the draws that `flexattn.runtime.dropout` describes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.runtime import dropout
from flexattn.templates.common.context import DROPOUT, has_dropout
from flexattn.templates.common.records import record
from flexattn.templates.common.scores import GLUON

ROUNDS = tl.constexpr(dropout.ROUNDS)
MULTIPLIER = tl.constexpr(dropout.MULTIPLIER)
KEY_STEP = tl.constexpr(dropout.KEY_STEP)


@record
class Dropout(NamedTuple):
    seeds: Any  # points to two for each head of each batch entry
    heads: Any
    threshold: Any  # the least 16 bits that are kept
    gain: Any  # of what is kept


@triton.jit
def counter_and_choice(base, step, seed):
    """From base and step, so that the compiler sees which of a thread's registers have one counter."""
    return ((base & ~8) + seed + (step & ~8)).to(tl.uint32, bitcast=True), ((base | step) & 8) != 0


@triton.jit
def halves_of_product(word, FUSED: tl.constexpr):
    """High and low. ptxas makes one instruction of the two only when told to, and then a backward would spill."""
    multiplier = tl.cast(MULTIPLIER, tl.uint32)
    if FUSED:
        WIDE: tl.constexpr = "{ .reg .b64 w; mul.wide.u32 w, $2, $3; mov.b64 {$1, $0}, w; }"
        return tl.inline_asm_elementwise(WIDE, "=r,=r,r,r", [word, multiplier], (tl.uint32, tl.uint32), True, 1)
    else:
        return tl.umulhi(word, multiplier), word * multiplier


@triton.jit
def draws_and_least(place, site, context, FUSED: tl.constexpr):
    """Each pair's 16 bits, and the least that are kept, at the top of their words."""
    settings = Dropout(*context[DROPOUT])
    seeds = settings.seeds + 2 * (site.b * settings.heads + site.h)
    left, takes_right = counter_and_choice(place.q_base - site.shift, place.q_step, tl.load(seeds).to(tl.int32))
    right, takes_low = counter_and_choice(place.kv_base, place.kv_step, tl.load(seeds + 1).to(tl.int32))
    for turn in tl.static_range(ROUNDS):
        high, low = halves_of_product(left, FUSED)
        left, right = high ^ right ^ (turn * KEY_STEP % 2**32), low
    word = tl.where(takes_right, right, left)
    return tl.where(takes_low, word << 16, word), tl.cast(settings.threshold, tl.uint32) << 16


@triton.jit
def kept_pairs(place, site, context):
    if not has_dropout(context):
        return 0
    else:
        draws, least = draws_and_least(place, site, context, False)
        return draws >= least


@triton.jit
def drop_out(weights, place, site, context, MODS):
    """For a forward, which needs the choice only once."""
    if MODS[GLUON] and has_dropout(context):
        # LLVM would gather half the comparisons into the bits of a word, and then pick them out again.
        SELECT: tl.constexpr = "{ .reg .pred p; setp.ge.u32 p, $2, $3; selp.f32 $0, $1, 0f00000000, p; }"
        draws, least = draws_and_least(place, site, context, True)
        return tl.inline_asm_elementwise(SELECT, "=f,f,r,r", [weights, draws, least], tl.float32, True, 1)
    else:
        return only_kept(weights, kept_pairs(place, site, context), context)


@triton.jit
def only_kept(values, kept, context):
    if has_dropout(context):
        values = tl.where(kept, values, 0.0)
    return values


@triton.jit
def with_gain(values, context):
    if has_dropout(context):
        values = values * Dropout(*context[DROPOUT]).gain
    return values


@triton.jit
def less_delta(d_weights, delta, kept, context):
    """dP - delta, where dP has come back through the dropout."""
    if has_dropout(context):
        return tl.where(kept, with_gain(d_weights, context) - delta, -delta)
    else:
        return d_weights - delta
