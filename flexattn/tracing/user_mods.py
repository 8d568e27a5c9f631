"""Calls a user's mods on stand-ins and checks what they return. Dynamo traces this code too."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn.errors import ModError

#: Makes the stand-in for parameter N of (score, b, h, q_idx, kv_idx).
Parameters = Callable[[int], torch.Tensor]

_SIGNATURES = {"score_mod": "(score, b, h, q_idx, kv_idx)", "mask_mod": "(b, h, q_idx, kv_idx)"}


def run_score_mod(score_mod: Callable[..., Any], score: torch.Tensor, parameter: Parameters) -> torch.Tensor:
    result = _call("score_mod", score_mod, [score] + [parameter(position) for position in range(1, 5)])
    if isinstance(result, (int, float)) and not isinstance(result, bool):
        return score.new_full((), result)
    if not isinstance(result, torch.Tensor) or result.dtype == torch.bool or result.numel() != 1:
        _refuse(score_mod, f"score_mod must return one number, not {_describe(result)}; a mask goes in `mask_mod`")
    return result


def run_mask_mod(mask_mod: Callable[..., Any], parameter: Parameters) -> torch.Tensor:
    result = _call("mask_mod", mask_mod, [parameter(position) for position in range(1, 5)])
    if isinstance(result, bool):
        return parameter(1).new_full((), result, dtype=torch.bool)
    if not isinstance(result, torch.Tensor) or result.dtype != torch.bool or result.numel() != 1:
        _refuse(mask_mod, f"mask_mod must return one bool, not {_describe(result)}; end it with a comparison")
    return result


def accepts(mod: Callable[..., Any], count: int) -> bool:
    """Whether `mod` can be called with `count` positional arguments."""
    try:
        inspect.signature(mod.forward if isinstance(mod, torch.nn.Module) else mod).bind(*range(count))
    except TypeError:
        return False
    return True


def _call(role: str, mod: Callable[..., Any], arguments: Sequence[torch.Tensor]) -> Any:
    if not callable(mod):
        raise ModError(f"{role} must be a function of {_SIGNATURES[role]}, not a {type(mod).__name__}")
    try:
        return mod(*arguments)
    except TypeError:
        if accepts(mod, len(arguments)):
            raise
    _refuse(mod, f"{role} must take the {len(arguments)} arguments {_SIGNATURES[role]}")


def _describe(result: Any) -> str:
    if isinstance(result, torch.Tensor):
        return f"a {result.dtype} tensor of shape {tuple(result.shape)}"
    return f"a {type(result).__name__}"


def _refuse(mod: Callable[..., Any], message: str) -> NoReturn:
    code = getattr(mod, "__code__", None)
    raise ModError(f"{code.co_filename}:{code.co_firstlineno}: {message}" if code else message)
