"""`explain`: what a call of `flex_attention` or `flex_attention_varlen` would do."""

import dataclasses
import inspect
from typing import Any

import torch

from flexattn import attention, preparation
from flexattn.inductor import binding, lowering
from flexattn.inductor.target import Target, target_of
from flexattn.sparsity.offsets import Offsets
from flexattn.stages import Recording

#: The card that source is shown for when the tensors are not on a GPU.
_EXAMPLE_TARGET = Target("cuda", (9, 0), 227 * 1024, 132)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    reason: str
    backward_backend: str
    backward_reason: str
    captures: tuple[str, ...]
    forward_graph: torch.fx.GraphModule  # both mods
    joint_graph: torch.fx.GraphModule  # the same, with `score_mod`'s backward
    source: str  # Triton; the TORCH backend runs the same IR with PyTorch operations

    def __repr__(self) -> str:
        sections = {
            "Backend": f"forward: {self.backend}, since {self.reason}\n"
            f"backward: {self.backward_backend}, since {self.backward_reason}",
            "Captured": "\n".join(self.captures) or "nothing",
            "Traced mods, returning (score, mask)": _code(self.forward_graph),
            "Derived backward, also returning the gradients of the score and of each read": _code(self.joint_graph),
            "Generated Triton source": self.source or "none: the mods do nothing",
        }
        return "\n\n".join(f"== {title} ==\n{text.strip()}" for title, text in sections.items())


def explain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Explanation:
    """Takes the arguments of `flex_attention` or `flex_attention_varlen`, and computes nothing. Print the result."""
    body, tensors = _prepare(query, key, value, *args, **kwargs)
    with Recording(tensors[0]) as stage:
        call = stage.call(*body.arguments(stage, *tensors))
    mods = call.mods
    learnable = tuple(capture.requires_grad for capture in mods.captures)
    forward, backward = call.choose_backend(), call.choose_backend(learnable)
    ints = binding.runtime_ints(mods.ints)
    target = target_of(query.device) if query.is_cuda else _EXAMPLE_TARGET
    gradients = {slot: capture for slot, capture in enumerate(mods.captures) if learnable[slot]}
    captures = [
        f"tensor {slot}: {capture.dtype} {tuple(capture.shape)}{', gets a gradient' if learnable[slot] else ''}"
        for slot, capture in enumerate(mods.captures)
    ]
    return Explanation(
        backend=forward.name,
        reason=forward.reason,
        backward_backend=backward.name,
        backward_reason=backward.reason,
        captures=(*captures, *(f"{kind}: {v}" for kind, v in (("ints", mods.ints), ("floats", mods.floats)) if v)),
        forward_graph=lowering.capture_graph(mods.program, ints, None).module,
        joint_graph=lowering.capture_graph(mods.program, ints, learnable).module,
        source=binding.bind(mods, target, call.query.dtype, gradients).source.text,
    )


def _prepare(*args: Any, **kwargs: Any) -> preparation.Prepared:
    packed = "cu_seqlens_q" in kwargs or (len(args) > 3 and isinstance(args[3], torch.Tensor))
    function = attention.flex_attention_varlen if packed else attention.flex_attention
    given = inspect.signature(function).bind(*args, **kwargs).arguments  # type: ignore[arg-type]
    given = {name: item for name, item in given.items() if not name.startswith(("return_", "max_seqlen_"))}
    if not packed:
        return preparation.prepare(**given)
    offsets = Offsets(*(given.pop(name, None) for name in Offsets._fields))
    return preparation.prepare_varlen(**given, offsets=offsets)


def _code(module: torch.fx.GraphModule) -> str:
    """The graph's Python, without the statements that only free memory."""
    return "\n".join(line.partition(";")[0] for line in module.code.splitlines()).replace("torch.ops.", "")
