"""Forward mode is not implemented. PyTorch would silently drop an operator's tangents, so each route asks here."""

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from flexattn import torch_private


def refuse(*arguments: Any) -> None:
    """Raise if a tensor among them, or in a list among them, has a tangent."""
    if not torch_private.in_forward_mode():
        return
    for leaf in torch_private.pytree.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            _raise()


def refuse_in_dynamo() -> None:
    """It sees no input's tangent, and the code that it compiles would drop them all.

    Call it in the function that calls the higher-order op. On an error Dynamo compiles each callee on its own.
    """
    if torch.compiler.is_dynamo_compiling() and torch_private.in_forward_mode():
        _raise()


def _raise() -> NoReturn:
    raise NotImplementedError(
        "flexattn has no forward-mode derivative (jvp, jacfwd, forward_ad); use a backward pass, or flexattn.reference"
    )
