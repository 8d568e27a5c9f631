"""The forward's running softmax, in the layout of a wgmma's result, where four threads share each row."""

from flexattn.templates.common.scores import exponential, raise_peak
from flexattn.templates.hopper.ring import GROUP_ROWS, accumulator_layout, left_layout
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
def scale_rows(tile, factor):
    return tile * gl.convert_layout(factor, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def row_maxima(scores):
    """In two chains of comparisons for each row, which do not wait for each other."""
    largest = gl.max(gl.max(gl.max(by_thread(scores), 1), 2), 1)
    return gl.convert_layout(largest, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def thread_sums(weights):
    """(rows, 4). A row's threads add theirs together only at its end, in `row_sums`."""
    return gl.sum(gl.sum(by_thread(weights), 1), 2)


@gluon.jit
def row_sums(totals, COLUMNS: gl.constexpr):
    return gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, accumulator_layout(COLUMNS)), assert_trivial=True)


@gluon.jit
def found_by_now(decay, step):
    """ptxas moves nothing across a branch. Left alone it would find the decay last, and so rescale the result after
    the exponentials instead of between them."""
    return gl.inline_asm_elementwise(_BRANCH, "=f,=f,0,1,r,r", [decay, step], gl.float32, False, 2)


@gluon.jit
def first_weights(scores, tile, MODS):
    """Returns them, the peak and the totals."""
    largest = row_maxima(scores)
    base, _, peak = raise_peak(largest, gl.full_like(largest, float("-inf")), tile, MODS)
    weights = exponential(scores, base[:, None], tile, MODS)
    return weights, peak, thread_sums(weights)


@gluon.jit
def next_weights(scores, peak, totals, step, tile, MODS):
    """Returns them, the factor for the earlier ones, the peak and the totals."""
    base, decay, peak = raise_peak(row_maxima(scores), peak, tile, MODS)
    decay = found_by_now(decay, step)
    weights = exponential(scores, base[:, None], tile, MODS)
    return weights, decay, peak, thread_sums(weights) + scale_rows(totals, decay)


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
