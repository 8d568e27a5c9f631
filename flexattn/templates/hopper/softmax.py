"""The forward's running softmax, in the layout of a wgmma's result, where four threads share each row."""

from flexattn.templates.common.invariance import invariant_weights, partial_sums
from flexattn.templates.common.scores import (
    BASE_2,
    BOUNDED,
    LOG2E,
    huge_score,
    no_scores_yet,
    raise_maximum,
    running_weights,
)
from flexattn.templates.hopper.products import (
    accumulator_layout,
    left_layout,
)
from flexattn.templates.hopper.ring import GROUP_ROWS
from flexattn.triton_private import gl, gluon

#: A loop that is never entered, since no step is -1
_BRANCH = gl.constexpr(
    "{ .reg .pred p; setp.ne.s32 p, $4, -1; @p bra.uni GO; STAY: nanosleep.u32 0; @!p bra.uni STAY; GO: }"
)


@gluon.jit
def by_thread(tile):
    """(rows, a thread's pairs, the row's threads, 2)"""
    return tile.reshape([GROUP_ROWS, tile.shape[1] // 8, 4, 2])


@gluon.jit
def for_rows(factor, tile):
    return gl.convert_layout(factor, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def scale_rows(tile, factor):
    return tile * for_rows(factor, tile)


@gluon.jit
def scale_result(result, factor):
    slices = ()
    for number in gl.static_range(len(result)):
        slices += (scale_rows(result[number], factor),)
    return slices


@gluon.jit
def thread_maxima(scores):
    """(rows, 4), in two chains of comparisons for each row, which do not wait for each other."""
    # Three-way integer maxima are up to 4% faster, but wrong for a row whose scores are all negative.
    return gl.max(gl.max(by_thread(scores), 1), 2)


@gluon.jit
def row_maxima(own, scores):
    return gl.convert_layout(gl.max(own, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def thread_sums(weights):
    """(rows, 4). A row's threads add theirs together only at its end, in `row_sums`."""
    return gl.sum(gl.sum(by_thread(weights), 1), 2)


@gluon.jit
def row_sums(sums, COLUMNS: gl.constexpr):
    return gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, accumulator_layout(COLUMNS)), assert_trivial=True)


@gluon.jit
def found_by_now(rescale, step):
    """ptxas moves nothing across a branch. Left alone it would find this factor last, and so rescale the result
    after the exponentials instead of between them."""
    return gl.inline_asm_elementwise(_BRANCH, "=f,=f,0,1,r,r", [rescale, step], gl.float32, False, 2)


@gluon.constexpr_function
def _less_huge_maxima(count):
    """PTX for `count` scores of a thread, which go by rows as 0, 0, 1, 1, 0, 0 and so on."""
    names = ("scores", "bases", "_", "own", "earlier", "maximum", "base", "limit")
    at = {name: (f"${count * n}", f"${count * n + 2}") for n, name in enumerate(names)}
    ptx = ["{ .reg .pred p<2>; .reg .f32 m<2>, b<2>"]
    for row in (0, 1):
        ptx += [f"max.f32 m{row}, {at['own'][row]}, {at['earlier'][row]}", f"abs.f32 m{row}, m{row}"]
        ptx += [f"mov.f32 b{row}, {at['base'][row]}"]
    ptx += ["max.f32 m0, m0, m1", f"setp.gt.f32 p0, m0, {at['limit'][0]}", "vote.sync.any.pred p0, p0, -1"]
    ptx += ["@!p0 bra.uni GO"]
    for row in (0, 1):
        ptx += [f"abs.f32 m{row}, {at['maximum'][row]}", f"setp.gt.f32 p{row}, m{row}, {at['limit'][0]}"]
        ptx += [f"selp.f32 m{row}, {at['maximum'][row]}, 0.0, p{row}", f"selp.f32 b{row}, 0.0, b{row}, p{row}"]
    ptx += [f"sub.f32 ${n}, ${n}, m{n // 2 % 2}" for n in range(count)]
    ptx += [f"{'' if n else 'GO: '}neg.f32 ${count + n}, b{n // 2 % 2}" for n in range(count)]
    return "; ".join(ptx) + "; }"


@gluon.constexpr_function
def _constraints(count):
    return ",".join(["=f"] * (2 * count) + [str(n) for n in range(count)] + ["f"] * (6 * count))


@gluon.jit
def weights_in_base_2(scores, own, earlier, running, rescale, gain):
    """As `running_weights`, but with one factor for all rows, with which the FMAs are faster.

    A huge maximum is subtracted in a branch, on which the threads vote while they exchange their `own` maxima. That
    branch also does for `rescale` what `found_by_now` does. A factor for each row, or a vote after the exchange, is
    up to a tenth slower.
    """
    COUNT: gl.constexpr = scores.shape[1] // 2
    own = gl.broadcast(own[:, :, None][:, None, :, :], by_thread(scores))[0].reshape(scores.shape)
    own = gl.convert_layout(own, scores.type.layout, assert_trivial=True)
    maximum, base = running
    given = [scores, own, earlier[:, None], maximum[:, None], base[:, None], huge_score(gain), rescale[:, None]]
    scores, bases = gl.inline_asm_elementwise(
        _less_huge_maxima(COUNT), _constraints(COUNT), given, (gl.float32, gl.float32), False, COUNT
    )
    return gl.exp2(gl.fma(scores, gl.full_like(scores, 1) * (gain * LOG2E), bases))


@gluon.jit
def first_weights(scores, gain, MODS, INVARIANT: gl.constexpr):
    """Returns them, the softmax's `running` and the threads' sums."""
    largest = row_maxima(thread_maxima(scores), scores)
    running, _ = raise_maximum(largest, no_scores_yet(gl.full_like(largest, 0), gain, MODS), gain, MODS)
    if INVARIANT:
        weights = invariant_weights(scores, running, gain, MODS)
        sums = partial_sums(weights)
    else:
        weights = running_weights(scores, running, gain, MODS)
        sums = thread_sums(weights)
    return weights, running, sums


@gluon.jit
def next_weights(scores, running, sums, step, gain, MODS, INVARIANT: gl.constexpr):
    """Returns them, the factor for the earlier ones, `running` and the threads' sums."""
    own, earlier = thread_maxima(scores), running.maximum
    running, rescale = raise_maximum(row_maxima(own, scores), running, gain, MODS)
    if MODS[BASE_2] and not MODS[BOUNDED]:
        weights = weights_in_base_2(scores, own, earlier, running, rescale, gain)
    else:
        rescale = found_by_now(rescale, step)
        weights = running_weights(scores, running, gain, MODS)
    if INVARIANT:
        sums = gl.fma(sums, for_rows(rescale, sums), partial_sums(weights))
    else:
        sums = thread_sums(weights) + scale_rows(sums, rescale)
    return weights, rescale, running, sums


@gluon.jit
def packed(weights, DTYPE: gl.constexpr):
    """Rounded, with each two in the first one's register. From one loop into the next, LLVM would carry half-precision
    values one to a register, and spend an instruction a weight on taking them apart and joining them."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,=r,f,f", [weights], gl.int32, True, 2)


@gluon.jit
def unpacked(words, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.int16, True, 2)
    return gl.convert_layout(weights.to(DTYPE, bitcast=True), left_layout(COLUMNS))
