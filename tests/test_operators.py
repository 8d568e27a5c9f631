"""Each function that a mod may call gives PyTorch's value and gradient.

With one key and a query of zeros, a row's lse is the mod's result, so attention becomes a way to evaluate a mod.
"""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from flexattn import flex_attention
from flexattn.compiler.target import interpreting
from flexattn.tracing import vocabulary
from tests.judge import on

ROWS = 64


def unary(names, shape=lambda x: x):
    return {name: lambda x, y, function=function: function(shape(x)) for name, function in find(names)}


def binary(names, shape=lambda x: x):
    return {name: lambda x, y, function=function: function(shape(x), y) for name, function in find(names)}


def find(names):
    for name in names.split():
        candidates = (getattr(space, name, None) for space in (torch, F, torch.special, torch.Tensor))
        yield name, next(filter(callable, candidates))


def in_place(x, y):
    z = x.clone()
    z += y
    z.mul_(3).clamp_(min=-2)
    return F.relu(z, inplace=True) + z


def unpacked(x, y):
    first, _, third = x
    return first * third + y.max(0).values + y.min(0)[1] + x.argmax() - y.argmin(0)


FLOAT = {
    **unary("abs absolute neg negative positive sign sgn signbit reciprocal square exp exp2 expm1 sin cos atan arctan"),
    **unary("sinh cosh tanh asinh arcsinh sinc erf erfc ndtr deg2rad rad2deg floor ceil round trunc fix frac"),
    **unary("sigmoid expit relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh"),
    **unary("hardsigmoid hardswish hardshrink softshrink tanhshrink clone detach contiguous zeros_like ones_like"),
    **unary("half bfloat16 float double bool char short int long"),
    **unary("sqrt rsqrt log log2 log10 log1p acosh arccosh byte", lambda x: x.abs() + 1.1),
    **unary("tan asin acos atanh arcsin arccos arctanh erfinv logit", lambda x: x.abs() / 8 + 0.1),
    **unary("isnan isinf isfinite isneginf isposinf nan_to_num", lambda x: x.detach().round() / (x > 2)),
    **binary("add sub subtract rsub mul multiply div divide true_divide remainder fmod atan2 arctan2 hypot copysign"),
    **binary("maximum minimum fmax fmin max min logaddexp logaddexp2 isclose clamp_min clamp_max type_as"),
    **binary("eq ne lt le gt ge greater greater_equal less less_equal not_equal logical_and logical_or logical_xor"),
    **binary("pow float_power", lambda x: x.abs() + 0.5),
    "xlogy": lambda x, y: torch.xlogy(x, y.abs()) + torch.special.xlog1py(x, y.abs()),
    "ldexp": lambda x, y: torch.ldexp(x, y.detach().int().abs()),
    "heaviside": lambda x, y: torch.heaviside(x.detach().round(), y.detach()),
    "floor_divide": lambda x, y: x.detach() // y.detach() + x.div(y, rounding_mode="trunc"),
    "ternary": lambda x, y: torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2) + torch.addcdiv(x, x, y),
    "numbers": lambda x, y: (2 - x) / 3 + 1.5 / y + x % 1.5 + 2**x + y.abs() ** 1.7 + x.add(y, alpha=2) + (+x),
    "powers": lambda x, y: x**2 + x**3 + x**5 + y**-2 + y.abs() ** 0.5 + y.abs() ** -0.5 + x**0,
    "clamps": lambda x, y: x.clamp(-1, 0.5) + torch.clip(y, max=1) + y.clamp_min(0) + x.clamp_max(1) + x.clamp(min=y),
    "clamp at the bound": lambda x, y: (x - x.detach()).clamp(0, 1) + (y - y.detach()).clamp(max=0),
    "selection": lambda x, y: (
        torch.where(x > 0, y, 2) + x.where(y > 0, 0.5) + x.masked_fill(y < 1, -3) + torch.where(x > y, 1, 0.5)
    ),
    "constructors": lambda x, y: (
        x.new_ones(()) + y.new_zeros(()) + x.new_full((), 2.5) * torch.full_like(x, 3) + x.new_tensor(4)
    ),
    "settings": lambda x, y: (
        F.gelu(x, approximate="tanh") + F.softplus(y, 2, 3) + F.threshold(x, 0.5, 2) + F.elu(y, 0.3)
    ),
    "half arithmetic": lambda x, y: (x.half() * 0.1 + y.half()).to(torch.bfloat16) * 3 > 1.3,
    "double arithmetic": lambda x, y: (x.double() + 1e10 + 0.1 - 1e10).type(torch.float32),
    "in place": in_place,
    "logical_not": lambda x, y: torch.logical_not(x.round()) + ((x > 0) + (y > 0)) * 2 + ((x > 0) * (y > 0)).int(),
}

INTEGER = {
    **binary("add sub mul div floor_divide remainder fmod maximum minimum bitwise_and bitwise_or bitwise_xor ge"),
    **binary("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", lambda x: x % 3 - 1),
    **unary("abs neg sign bitwise_not bool square floor sigmoid"),
    "operators": lambda x, y: (x & y) + (x | 5) + (3 ^ y) + ~x + (x << 2) + (x >> 1) + abs(y) + (1 << y.abs() % 8),
    "by constants": lambda x, y: x // 4 + x % 4 + x // 7 + x % 7 + x // -3 + x % -3 + 100 // y + 100 % y,
    "truncation": lambda x, y: torch.div(x, y, rounding_mode="trunc") + torch.div(x, 3, rounding_mode="floor"),
    "exact quotients": lambda x, y: ((x * 7) / 7).floor() + ((x * y) / y).floor(),
    "powers": lambda x, y: x**2 + 2 ** (y.abs() % 10) + (x % 3 - 1) ** y.abs(),
    "overflow": lambda x, y: (x * 1103515245 + 12345) % 1000 + (x * 2654435761) % 1000,
    "wide": lambda x, y: (x.long() * 2**40 + y) % 1009 + (x.long() < 2**40),
    "narrow": lambda x, y: x.char() * y.char() + (x.byte() + 200) // 3 + x.short() * 1000,
    "promotion": lambda x, y: x * 0.5 + (y > 2.5) + x.clamp(-2.5, 3) + (x > 0) * 3 + torch.where(x > 0, x, 0.5),
}

VECTOR = {
    **unary("sum mean prod max min norm"),
    **binary("dot inner matmul"),
    "extremes": lambda x, y: x.amax() + y.amin(0) + torch.logsumexp(x, 0) + torch.count_nonzero(y.round()),
    "truths": lambda x, y: (x > 1).any() * 2 + (y > -3).all(0) + (x > y).sum(),
    "softmax": lambda x, y: (x.softmax(0) * y).sum() + F.log_softmax(x, dim=-1)[1] + x.cumsum(0)[-2],
    "norms": lambda x, y: (
        torch.linalg.vector_norm(x, 1) + torch.linalg.vecdot(x, y) + F.cosine_similarity(x, y, 0) + (x - y).norm()
    ),
    "matrices": lambda x, y: (
        (x[:, None] * y).t().flatten()[1] + x @ torch.stack([x, y, x]) @ y + F.linear(x, torch.stack([y, x]))[0]
    ),
    "moves": lambda x, y: (
        torch.cat([x, y]).view(2, 3).transpose(0, 1).permute(1, 0).flip(0).reshape(-1)[1:4:2].select(0, 1)
    ),
    "pieces": lambda x, y: (
        x.unbind()[1] * y.split(2)[1].squeeze()
        + x.chunk(3)[0].expand(2).sum()
        + y.unsqueeze(0).expand_as(x[None]).view_as(x)[..., 2]
    ),
    "unpacking": unpacked,
    "picked": lambda x, y: (x * 2)[y.argmax()] + x.exp()[y.argmin() - 3],
}


def groups(kind, table, size=12):
    names = list(table)
    return [
        pytest.param(kind, {n: table[n] for n in names[at : at + size]}, id=f"{kind}-{names[at]}")
        for at in range(0, len(names), size)
    ]


GROUPS = groups("float", FLOAT) + groups("integer", INTEGER) + groups("vector", VECTOR, 6)


def operands(kind, count, device):
    """Two tables, with a slice for each function."""
    shape = (count, ROWS, 3) if kind == "vector" else (count, ROWS)
    if kind == "integer":
        return [(torch.randint(1, 40, shape) * (torch.randint(2, shape) * 2 - 1)).int().to(device) for _ in range(2)]
    return [(torch.rand(shape) * 8 - 4).to(device).requires_grad_() for _ in range(2)]


def one_for_each_head(functions, tables, by_batch=False):
    def score_mod(s, b, h, q, kv):
        values = [table[h, b if by_batch else q] for table in tables]
        for head, function in enumerate(functions):
            # Another head's function must not send a NaN back.
            own = (torch.where(h == head, value, value.detach()) for value in values)
            s = torch.where(h == head, function(*own).float(), s)
        return s

    return score_mod


def evaluate_and_compare(backend, kind, functions, attention):
    tables = operands(kind, len(functions), backend.device)
    # A dozen functions unrolled over a whole tile take minutes to compile, so a GPU gets each value as a batch entry.
    by_batch = backend.name in ("TRITON", "HOPPER") and not interpreting()
    batch, length = (ROWS, 1) if by_batch else (1, ROWS)
    query = torch.zeros(batch, len(functions), length, 16, dtype=backend.dtype, device=backend.device)
    score_mod = one_for_each_head(list(functions.values()), tables, by_batch)
    got = attention(query, query[:, :, :1], query[:, :, :1], score_mod, return_lse=True)[1].transpose(0, 1).flatten(1)
    gradients = () if kind == "integer" else torch.autograd.grad(got.sum(), tables, materialize_grads=True)
    # Half-precision kernels use the hardware's approximate tanh.
    tolerance = {"atol": 2e-5, "rtol": 2e-5} if backend.dtype == torch.float32 else {"atol": 2e-4, "rtol": 2e-4}
    for head, (name, function) in enumerate(functions.items()):
        x, y = (table[head].detach().cpu().requires_grad_(table.requires_grad) for table in tables)
        want = torch.stack([function(x[row], y[row]).float() for row in range(ROWS)])
        torch.testing.assert_close(got[head].cpu(), want, **tolerance, msg=lambda text, name=name: f"{name}: {text}")
        if gradients:
            for ours, exact in zip(gradients, torch.autograd.grad(want.sum() + 0 * (x + y).sum(), (x, y)), strict=True):
                message = lambda text, name=name: f"gradient of {name}: {text}"
                torch.testing.assert_close(ours[head].cpu(), exact, **tolerance, msg=message)


@pytest.mark.parametrize(("kind", "functions"), GROUPS)
def test_values_and_gradients(backend, kind, functions):
    evaluate_and_compare(backend, kind, functions, flex_attention)


@pytest.mark.parametrize(("kind", "functions"), GROUPS)
def test_values_and_gradients_through_dynamo(kind, functions):
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    evaluate_and_compare(on("cpu"), kind, functions, compiled)


def test_these_tests_cover_the_vocabulary():
    source = Path(__file__).read_text()
    as_operators = "and_ or_ xor lshift rshift invert getitem truediv floordiv mod pos".split()
    names = {vocabulary.short_name(name) for name in vocabulary.FUNCTIONS} - set(as_operators)
    assert not [name for name in names if not name.startswith("__") and not re.search(rf"\b{name}\b", source)]
