"""From a tile of q·k products to its scores, weights and gradients. Every loop of every kernel goes through here.

    q, kv    positions, one as a column and the other as a row
    site     (b, h, q_len, kv_len, what the alignment adds to q), and in a packed batch a pointer to the sequence's
             first place in the states
    context  (scale, the mods' operands, blocks, key counts)
    blocks   (states, four strides, block height, block width); absent where a tile never straddles mask blocks
    key counts  (how many keys of each block are real, block width); absent where all are
    MODS     (score_mod, mask_mod, score_gradient, capture_gradients, whether the gradients are linear);
             a function is None where it would do nothing

Without a score_mod, scores stay unscaled and one FMA applies the scale, log2(e) and the row's maximum. Maxima and lse
are then kept in base 2. A mod may return -1e30 or less, which that FMA would round into an overflow, so its scores
have the maximum subtracted first, and stay in base e.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
PARTIAL = tl.constexpr(1)
FULL = tl.constexpr(2)


@triton.jit
def pair_states(q, kv, site, context):
    b, h, q_len, kv_len = site[:4]
    states, stride_b, stride_h, stride_q, stride_kv = context[2][:5]
    row, column, inside = q // context[2][5], kv // context[2][6], (q < q_len) & (kv < kv_len)
    states += h.to(tl.int64) * stride_h
    if len(site) > 5:
        first = tl.load(site[5])
        states += first + row.to(tl.int64) * tl.cdiv(kv_len, context[2][6]) + column
        return tl.where(inside, tl.load(states, mask=(inside & (first >= 0)) != 0, other=PARTIAL), 0)
    else:
        if len(context[3]) > 1:
            inside &= kv % context[2][6] < tl.load(context[3][0] + column, mask=kv < kv_len, other=0)
        states += b.to(tl.int64) * stride_b + row.to(tl.int64) * stride_q + column.to(tl.int64) * stride_kv
        return tl.load(states, mask=inside, other=0)


@triton.jit
def visible_pairs(q, kv, entry, site, context, MODS, BOUND_Q: tl.constexpr):
    b, h, q_len, kv_len, shift = site[:5]
    visible = kv < kv_len
    if BOUND_Q:
        visible = visible & (q < q_len)
    if len(context[2]) > 1:
        state = pair_states(q, kv, site, context)
        visible = state != 0
        unconditional = state == FULL
    else:
        unconditional = (entry & 1) == 0
    if MODS[1] is not None:
        visible = visible & (unconditional | MODS[1](b, h, q + shift, kv, context[1]))
    return visible


@triton.jit
def tile_scores(product, q, kv, entry, site, context, MODS, MASKED: tl.constexpr, BOUND_Q: tl.constexpr):
    """Hidden pairs are selected away, since a mod may give NaN there."""
    scores = product
    if MODS[0] is not None:
        modified = MODS[0](product * context[0], site[0], site[1], q + site[4], kv, context[1])
        scores = tl.broadcast(modified, product)[0]
    if MASKED:
        scores = tl.where(visible_pairs(q, kv, entry, site, context, MODS, BOUND_Q), scores, float("-inf"))
    return scores


@triton.jit
def exponential(scores, base, context, MODS):
    """exp(score - base), with each in the form that this file keeps it in."""
    if MODS[0] is None:
        return tl.exp2(scores * (context[0] * LOG2E) - base)
    else:
        return tl.exp2((scores - base) * LOG2E)


@triton.jit
def softmax_step(scores, peak, total, context, MODS):
    """Take one more tile into a running softmax. Returns the weights, the factor for earlier ones, peak and total."""
    if MODS[0] is None:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (context[0] * LOG2E))
        unit: tl.constexpr = 1.0
    else:
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        unit: tl.constexpr = LOG2E
    base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    decay = tl.exp2((peak - base) * unit)
    weights = exponential(scores, base[:, None], context, MODS)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def finish_rows(stats, first, q, peak, total, site, MODS):
    """Store lse and the maximum score, in base e. Returns the factor that normalises the output."""
    if MODS[0] is None:
        peak = peak * LN2
    offsets = first + q
    tl.store(stats[0] + offsets, peak + tl.log2(total) * LN2, mask=q < site[2])
    tl.store(stats[1] + offsets, peak, mask=q < site[2])
    return tl.where(total == 0.0, 0.0, 1.0 / total)


@triton.jit
def through_mod(grad, product, weights, q, kv, site, context, MODS, MASKED: tl.constexpr):
    if MODS[2] is not None:
        grad = MODS[2](product * context[0], grad, site[0], site[1], q + site[4], kv, context[1])
        grad = tl.broadcast(grad, product)[0]
        if MASKED:
            grad = tl.where(weights == 0.0, 0.0, grad)
    return grad


@triton.jit
def gradient_factor(product, weights, q, kv, site, context, MODS, MASKED: tl.constexpr):
    """The part of the score's gradient that needs no dP. Taken early, it frees the registers of the mod's values."""
    if MODS[4]:
        weights = through_mod(weights, product, weights, q, kv, site, context, MODS, MASKED)
    return weights


@triton.jit
def product_gradient(factor, spread, product, q, kv, site, context, MODS, MASKED: tl.constexpr):
    """The gradient of the scaled product, from `gradient_factor` and `spread`, which is dP - delta."""
    grad = factor * spread
    if not MODS[4]:
        grad = through_mod(grad, product, factor, q, kv, site, context, MODS, MASKED)
    return grad


@triton.jit
def add_capture_gradients(weights, spread, product, q, kv, site, context, MODS):
    """The tile must have keys down its rows."""
    if MODS[3] is not None:
        score = product * context[0]
        MODS[3](score, weights * spread, weights != 0.0, site[0], site[1], q + site[4], kv, context[1])
