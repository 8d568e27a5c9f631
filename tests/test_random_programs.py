"""Random mods, masks, shapes and strides against the reference."""

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.judge import check
from tests.test_attention import LAYOUTS

SIZE = 37

# An expression is a tuple of a function's name and its operands, so that a failing one can be read.
FUNCTIONS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "xor": torch.bitwise_xor,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "le": torch.le,
    "ne": torch.ne,
    "abs": torch.abs,
    "sin": torch.sin,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "where": torch.where,
}


def call(names, *operands):
    return st.tuples(st.sampled_from(names.split()), *operands)


integers = st.recursive(
    st.sampled_from(["q", "kv", "q", "kv", "b", "h"]),
    lambda inner: (
        call("add sub xor", inner, inner)
        | call("add sub floordiv mod", inner, st.sampled_from([-5, 2, 3, 16, 70]))
        | call("abs ids", inner)
    ),
    max_leaves=4,
)
truths = st.recursive(
    call("le ne", integers, integers), lambda inner: call("and or", inner, inner) | call("not", inner), max_leaves=3
)
scores = st.recursive(
    st.just("s") | call("table", integers, integers),
    lambda inner: (
        call("add sub", inner, inner)
        | call("mul", call("sigmoid", inner), inner)
        | call("mul add", inner, st.sampled_from([-0.7, 0.5, 1]))
        | call("sin sigmoid gelu", inner)
        | call("where", truths, inner, inner)
    ),
    max_leaves=4,
)
lengths = st.sampled_from([1, 2, 63, 64, 65, 127, 128, 129]) | st.integers(1, 270)


def evaluate(expression, names):
    if not isinstance(expression, tuple):
        return names.get(expression, expression)
    operands = [evaluate(operand, names) for operand in expression[1:]]
    if expression[0] in ("ids", "table"):
        return names[expression[0]][tuple(operand % (2 * SIZE) - SIZE for operand in operands)]
    return FUNCTIONS[expression[0]](*operands)


@pytest.mark.parametrize("number", range(4))  # a GPU takes seconds to compile each program, so workers share them
def test_random_programs(backend, number):
    @seed(number)
    @settings(
        max_examples=40 if backend.name == "TORCH" else 4,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        score=scores,
        mask=truths | st.none(),
        shape=st.tuples(st.integers(1, 2), st.integers(1, 2), lengths, lengths, st.sampled_from([16, 24, 64, 80])),
        sharing=st.fixed_dictionaries({"kv_heads": st.sampled_from([None, 1]), "kv_batch": st.sampled_from([None, 1])}),
        layouts=st.tuples(*[st.sampled_from([None, "length before heads", "length first", "head dim outside"])] * 3),
        block_size=st.sampled_from([128, 64, (16, 128), 50]),
        align=st.sampled_from(["top_left", "bottom_right"]),
    )
    def one_program(score, mask, shape, sharing, layouts, block_size, align):
        torch.manual_seed(0)
        tensors = {"table": backend.learnable(SIZE, SIZE), "ids": backend.tensor(torch.randint(-99, 99, (SIZE,)))}
        qkv = [LAYOUTS[name](x) if name else x for name, x in zip(layouts, backend.qkv(*shape, **sharing), strict=True)]

        def score_mod(s, b, h, q, kv):
            return (
                evaluate(score, tensors | {"s": s, "b": b, "h": h, "q": q, "kv": kv}) + s * tensors["table"][0, 0].cos()
            )

        def mask_mod(b, h, q, kv):
            return evaluate(mask, tensors | {"b": b, "h": h, "q": q, "kv": kv})

        blocks = mask and backend.mask(mask_mod, *shape[2:4], BLOCK_SIZE=block_size, align=align)
        truth = {"block_mask": None, "mask_mod": mask and mask_mod}
        check(
            qkv, score_mod, block_mask=blocks, enable_gqa=True, align=align, learnable=[tensors["table"]], truth=truth
        )

    one_program()


huge_integers = st.recursive(
    call("mul add sub", integers, st.sampled_from([2**31 - 1, -(2**33) - 1, 10**15, 2**62 + 3])),
    lambda inner: call("add sub mul xor", inner, inner | integers) | call("floordiv mod", inner, st.just(2**32 + 15)),
    max_leaves=3,
)
huge_truths = call("le", huge_integers, huge_integers) | call("ne", call("mod", huge_integers, st.just(3)), st.just(0))


@pytest.mark.parametrize("number", range(2))
def test_random_programs_with_huge_integers_and_extreme_scores(backend, number):
    """The extreme scores are exact in float32, so that float64 is still the standard."""

    @seed(number)
    @settings(
        max_examples=30 if backend.name == "TORCH" else 3,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        score=call("where", truths | huge_truths, st.sampled_from([-(2.0**30), 2.0**30, -5000.0, 2.0**20]), scores),
        mask=huge_truths,
        shape=st.tuples(st.just(1), st.integers(1, 2), lengths, lengths),
    )
    def one_program(score, mask, shape):
        torch.manual_seed(0)
        tensors = {"table": backend.learnable(SIZE, SIZE), "ids": backend.tensor(torch.randint(-99, 99, (SIZE,)))}
        names = lambda *indices: tensors | dict(zip(("b", "h", "q", "kv"), indices, strict=True))
        score_mod = lambda s, *indices: evaluate(score, names(*indices) | {"s": s}) + 0 * s
        check(backend.qkv(*shape), score_mod, mask_mod=lambda *indices: evaluate(mask, names(*indices)))

    one_program()
