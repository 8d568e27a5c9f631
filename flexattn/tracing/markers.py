"""The stage on which Dynamo traces a body. It leaves marker operators in a subgraph, which never run."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.compiler.cache import library_digest
from flexattn.runtime.execution import accumulation_dtype, empty_in_order_of, empty_weights
from flexattn.runtime.ops import CU_SEQLENS_SCHEMA
from flexattn.runtime.spec import LAYOUT_SCHEMA
from flexattn.runtime.steps import Immediate
from flexattn.sparsity.classification import nested_grid
from flexattn.tracing.stages import Recording

Tensor = torch.Tensor

#: The last word of a parameter's `environment`, where it holds
IN_FORWARD_MODE = "forward_mode"


_library = torch.library.Library("flexattn", "FRAGMENT")


def _marker(name: str, schema: str, fake: Callable[..., Any]) -> Any:
    """Dynamo goes by its example results. So they have gradients, tangents and samples where the real ones will."""

    def example(*arguments: Any) -> Any:
        if not torch_private.is_tracing_a_graph():
            raise RuntimeError("a marker of flexattn's was run outside its higher-order op")
        results = fake(*arguments)
        if name == "parameter" and arguments[1]:  # an index
            return results
        tensors = [leaf for leaf in torch_private.pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        link: Any = sum(tensor.float().sum().to(tensors[0].device) for tensor in tensors)
        return torch_private.pytree.tree_map(lambda result: result + link.to(result.dtype), results)

    _library.define(f"mark_{name}{schema}", tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(f"mark_{name}", example, key)
    return getattr(torch.ops.flexattn, f"mark_{name}").default


def _fake_parameter(anchors: list[Tensor], position: int, environment: str) -> Tensor:
    return Immediate(anchors[0].device).new((), torch.int64 if position else accumulation_dtype(anchors[0].dtype))


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = [query.new_empty(query.shape[:3], dtype=accumulation_dtype(query.dtype)) for _ in range(2)]
    return empty_in_order_of(Immediate(query.device), query, value.shape[3]), *rows


_MASK_SETTINGS = "int[] block_size, bool bottom_right, bool[] open_dimensions"
_ORIGIN = "str built_from, SymInt[] built_ints"
PARAMETER = _marker("parameter", "(Tensor[] anchors, int position, str environment) -> Tensor", _fake_parameter)
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor[] mask, Tensor score, Tensor? visible, "
    f"{_MASK_SETTINGS}, {_ORIGIN}, str options, {LAYOUT_SCHEMA}"
)
ATTEND = _marker("attend", f"({_CALL}) -> (Tensor, Tensor, Tensor)", _fake_attend)
ATTEND_ACROSS = _marker(
    "attend_across", f"(str groups, {_CALL}) -> (Tensor, Tensor, Tensor)", lambda groups, *args: _fake_attend(*args)
)
WEIGH = _marker(
    "weigh",
    f"(Tensor heads, Tensor rows, {_CALL}) -> Tensor",
    lambda heads, rows, *call: empty_weights(heads, rows, call[0], call[1], call[3], call[6], call[11]),
)
CLASSIFY = _marker(
    "classify",
    f"(Tensor visible, Tensor? earlier, {_ORIGIN}, SymInt[] shape, {_MASK_SETTINGS}, {CU_SEQLENS_SCHEMA}) -> Tensor",
    lambda visible, *args: nested_grid(*args[3:6], *args[7:]).empty_states(Immediate(visible.device)),
)


@torch.compiler.assume_constant_result
def _environment() -> str:
    """What shapes the compiled code, and is not otherwise in the graph that `torch.compile`'s caches are keyed on."""
    switches = [os.environ.get(name, "") for name in ("FLEXATTN_BACKEND", "FLEXATTN_DEBUG", "TRITON_INTERPRET")]
    return " ".join([library_digest(), *switches, *[IN_FORWARD_MODE] * torch_private.in_forward_mode()])


class Marking:
    def __init__(self, anchors: Sequence[Tensor]) -> None:
        # The score requires grad if an anchor does, or Dynamo would drop the backward of an `autograd.Function`.
        self.anchors = list(anchors)

    def parameter(self, position: int) -> Tensor:
        return PARAMETER(self.anchors, position, _environment())

    def scaled_score(self, scale: Any) -> Tensor:
        return self.parameter(0) * scale

    def attend(self, *arguments: Any) -> Sequence[Tensor]:
        out, lse, max_scores = ATTEND(*arguments)
        return out, lse, max_scores.detach()

    def attend_across(self, *arguments: Any) -> Sequence[Tensor]:
        out, lse, max_scores = ATTEND_ACROSS(*arguments)
        return out, lse, max_scores.detach()

    def weigh(self, *arguments: Any) -> Tensor:
        return WEIGH(*arguments).detach()

    def classify(self, *arguments: Any) -> Tensor:
        return CLASSIFY(*arguments)


#: What each marker that ends a body stands for
ENDINGS: dict[Any, Callable[..., Any]] = {
    ATTEND: Recording.attend,
    ATTEND_ACROSS: Recording.attend_across,
    WEIGH: Recording.weigh,
    CLASSIFY: Recording.classify,
}

Stage = Recording | Marking
