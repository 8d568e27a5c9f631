"""`kernel_options`. They are checked once, and then travel to the operators as text."""

import difflib
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

BACKENDS = ("AUTO", "HOPPER", "TRITON", "TORCH")
PRESCALED = "prescaled=1"
BUILT = "built=1"  # the blocks were built from the mod as it now is
NUMERIC = "numeric=1"  # by this very call, from no tensor; so an operator that gets none can find them again
INVARIANT = "invariant=1"
VALUE_IS_KEY = "same=1"  # of a backward, whose dk and dv autograd will add up
LISTS_KEYS = "chosen=1"  # the mask is `key_indices`, and the blocks' width `key_block_size`
SUMS_HEADS = "sum_heads=1"  # of the weights of chosen keys
SHARDED = "sharded=1"  # it is one rank's part of a call
MOST_SPLITS = 256
_MEANS_AUTO = ("FLASH", "TRITON_DECODE", "FLYDSL")


class FlexKernelOptions(TypedDict, total=False):
    """PyTorch's keys. Each may also have the prefix `fwd_` or `bwd_`."""

    BACKEND: str
    PRESCALE_QK: bool
    # These steer the decoding kernel.
    FORCE_USE_FLEX_ATTENTION: bool
    SPLIT_KV: int
    # These steer that and the TRITON backend. HOPPER takes the first four tile sizes.
    num_warps: int
    num_stages: int
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_M1: int
    BLOCK_N1: int
    BLOCK_M2: int
    BLOCK_N2: int
    # These only steer PyTorch's kernels, and are ignored.
    ROWS_GUARANTEED_SAFE: bool
    BLOCKS_ARE_CONTIGUOUS: bool
    WRITE_DQ: bool
    USE_TMA: bool
    FLYDSL_DQ_ACCUM_FP32: bool
    NUM_XCCS: int
    kpack: int
    matrix_instr_nonkdim: int
    waves_per_eu: int


_KEYS = (*FlexKernelOptions.__annotations__, "IS_DIVISIBLE", "FLOAT32_PRECISION")
_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TUNING_VALUES = {
    "num_warps": _POWERS[:5],
    "num_stages": tuple(range(1, 9)),
    **{key: _POWERS[4:] for key in _KEYS if key.startswith("BLOCK_")},
}


class Options(NamedTuple):
    backend: str | None
    deterministic: bool | None
    tuning: dict[str, int]
    may_decode: bool
    invariant: bool


def backend_name(name: object, origin: str) -> str:
    upper = name.upper() if isinstance(name, str) else None
    if upper in _MEANS_AUTO:
        return "AUTO"
    if upper is None or upper not in BACKENDS:
        raise ValueError(f"{origin} is {name!r}, but must be one of {', '.join(BACKENDS)}")
    return upper


def encode(kernel_options: Mapping[str, Any] | None, deterministic: bool | None, invariant: bool) -> tuple[str, bool]:
    """The options as `key=value` words, and whether the query is to be scaled first."""
    if kernel_options is None and deterministic is None and not invariant:
        return "", False
    words = [] if deterministic is None else [f"deterministic={int(bool(deterministic))}"]
    words += [INVARIANT] if invariant else []
    prescale = False
    for key, value in (kernel_options or {}).items():
        name = key[4:] if key[:4] in ("fwd_", "bwd_") else key
        if name not in _KEYS:
            nearest = difflib.get_close_matches(name.lower(), [known.lower() for known in _KEYS], 1, 0)[0]
            suggestion = next(known for known in _KEYS if known.lower() == nearest)
            raise ValueError(f"kernel_options has no key {key!r}; the nearest is {suggestion!r}")
        if name == "BACKEND":
            words.append(f"{key}={backend_name(value, 'the BACKEND in kernel_options')}")
        elif name == "PRESCALE_QK":
            prescale = prescale or bool(value)  # the backward must see the scores that the forward saw
        elif name == "FORCE_USE_FLEX_ATTENTION":
            words.append(f"{key}={int(bool(value))}")
        elif name == "SPLIT_KV":
            words.append(f"{key}={max(1, min(operator.index(value), MOST_SPLITS))}")
        elif name in _TUNING_VALUES:
            if not isinstance(value, int) or operator.index(value) not in _TUNING_VALUES[name]:
                raise ValueError(f"kernel_options[{key!r}] is {value!r}, but must be one of {_TUNING_VALUES[name]}")
            words.append(f"{key}={operator.index(value)}")
    return " ".join([*words, PRESCALED] if prescale else words), prescale


@functools.cache
def decode(text: str, backward: bool) -> Options:
    """The options of one direction, in which a prefixed key beats the plain one."""
    given = dict(word.split("=") for word in text.split())
    prefix = "bwd_" if backward else "fwd_"
    given |= {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
    deterministic = given["deterministic"] == "1" if "deterministic" in given else None
    tuning = {key: int(given[key]) for key in (*_TUNING_VALUES, "SPLIT_KV") if key in given}
    may_decode = given.get("FORCE_USE_FLEX_ATTENTION") != "1"
    return Options(given.get("BACKEND"), deterministic, tuning, may_decode, INVARIANT in text)
