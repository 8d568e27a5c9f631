"""The functions that a program's steps may be, by name. `decomposition` reduces whatever else a mod calls to these.

A program may come from a file, so its names are only ever looked up here. The names are part of the stored format:
add to them freely, and never remove one.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

COMPARISONS = frozenset(
    """eq ne lt le gt ge greater greater_equal less less_equal not_equal
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__""".split()
)
POWERS = frozenset("pow __pow__".split())
FLOOR_DIVISIONS = frozenset("floordiv floor_divide __floordiv__ __rfloordiv__".split())
FILLS = frozenset("full_like new_full".split())

#: Functions whose Python numbers are run-time operands. Anywhere else a number is part of the program's text.
LIFTING = (
    COMPARISONS
    | POWERS
    | FILLS
    | frozenset(
        """add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv remainder mod fmod
        and_ or_ xor lshift rshift bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
        where masked_fill clamp clip clamp_min clamp_max
        __add__ __sub__ __mul__ __truediv__ __floordiv__ __mod__ __and__ __or__ __xor__ __lshift__ __rshift__
        __rsub__ __rdiv__ __rtruediv__ __rfloordiv__ __rmod__ __rpow__""".split()
    )
)

_POINTWISE = """abs absolute neg negative pos positive invert __invert__ bitwise_not sign sgn signbit copysign
    reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy xlog1py logit
    sin cos tan asin acos atan atan2 arcsin arccos arctan arctan2 sinh cosh tanh asinh acosh atanh arcsinh arccosh
    arctanh sinc erf erfc erfinv ndtr hypot deg2rad rad2deg floor ceil round trunc fix frac ldexp float_power
    maximum minimum fmax fmin lerp addcmul addcdiv heaviside nan_to_num isnan isinf isfinite isneginf isposinf isclose
    logical_and logical_or logical_xor logical_not"""
_ACTIVATIONS = """sigmoid expit relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh
    hardsigmoid hardswish hardshrink softshrink tanhshrink threshold"""
_CASTS = "to type type_as bool byte char short int long half bfloat16 float double clone detach contiguous"
_CONSTRUCTORS = "zeros_like ones_like new_zeros new_ones"
_VECTORS = """sum mean prod amax amin max min argmax argmin any all count_nonzero cumsum logsumexp softmax log_softmax
    norm vector_norm dot inner vecdot matmul __matmul__ linear cosine_similarity
    getitem select stack cat unbind split chunk flip squeeze unsqueeze reshape view view_as flatten expand expand_as
    transpose permute t"""

_NAMESPACES = {
    "special": torch.special,
    "linalg": torch.linalg,
    "functional": torch.nn.functional,
    "torch": torch,
    "Tensor": torch.Tensor,
    "operator": operator,
}
_SHORT_NAMES = sorted(LIFTING | set(f"{_POINTWISE} {_ACTIVATIONS} {_CASTS} {_CONSTRUCTORS} {_VECTORS}".split()))

FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(namespace, name)
    for prefix, namespace in _NAMESPACES.items()
    for name in _SHORT_NAMES
    if callable(getattr(namespace, name, None)) and (prefix, name[:2]) != ("operator", "__")
}
NAMES: dict[Any, str] = {function: name for name, function in FUNCTIONS.items()}

#: The only strings that a function above takes.
WORDS = frozenset({"floor", "trunc", "none", "tanh", "fro"})

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def short_name(name: str) -> str:
    return name.partition(".")[2]
