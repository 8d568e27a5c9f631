"""A view such as `z.conj().imag` is stored with the other sign, which Inductor overlooks in a graph's input."""

from typing import Any

import torch

from flexattn import torch_private
from flexattn.runtime import tangents

_library = torch.library.Library("flexattn", "FRAGMENT")


@torch.library.custom_op("flexattn::resolve_negation", mutates_args=())
def _resolve_negation(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


_resolve_negation.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_resolve_negation.register_autograd(lambda ctx, gradient: gradient)
_library.impl("resolve_negation", torch.library.fallthrough_kernel, "Negative")  # or PyTorch would put a clone first


def resolved(argument: Any) -> Any:
    """By an operator that Inductor cannot look into. It must come before any other, even a cast."""
    is_traced = torch.compiler.is_compiling() and isinstance(argument, torch.Tensor)
    if not is_traced or not torch_private.is_negated(argument):
        return argument
    tangents.refuse_transforms("a lazily negated tensor under torch.compile; call its resolve_neg() beforehand")
    return _resolve_negation(argument)
