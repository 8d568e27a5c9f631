"""`explain`: what a call of `flex_attention` or `flex_attention_varlen` would do."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from flexattn.api import attention, checks, preparation
from flexattn.compiler import binding, codegen, lowering, simplify
from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import Kernel, ModSource
from flexattn.compiler.target import Target, target_of
from flexattn.compiler.writer import reads_a_tile
from flexattn.runtime import operand_checks, selection
from flexattn.runtime.environment import environment_of
from flexattn.runtime.execution import problem_of
from flexattn.runtime.steps import Immediate
from flexattn.sparsity.offsets import Offsets

#: The card that source is shown for when the tensors are not on a GPU.
_EXAMPLE_TARGET = Target("cuda", (9, 0), 227 * 1024, 132)

_SUMMED = {
    simplify.CONSTANT: "summed over whole tiles, in registers",
    simplify.BY_QUERY: "summed for each query within a tile",
    simplify.BY_KEY: "summed for each key, in registers",
    simplify.BY_DIAGONAL: "summed along each diagonal, and then added where the diagonal reads",
    simplify.BY_PAIR: "written a tile at a time, one element for each pair",
    simplify.GENERAL: "summed for each element if a tile reads few, and else added pair by pair, with atomics",
    simplify.BY_KEY_GROUP: "summed for each query and group of keys, by a matrix product",
    simplify.OVER_BATCH: "summed over the batch, in registers",
}
_SUMMED_BY_HEAD = "summed over a tile's heads or keys where they read one element, and then added with atomics"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    reason: str
    backward_backend: str
    backward_reason: str
    captures: tuple[str, ...]
    forward_graph: torch.fx.GraphModule  # both mods
    joint_graph: torch.fx.GraphModule  # the same, with `score_mod`'s backward
    source: str  # Triton, for the backward and for building the mask; TORCH runs the plain IR with PyTorch operations
    simplifications: tuple[str, ...] = ()  # what was done on the way to that source

    def __repr__(self) -> str:
        sections = {
            "Backend": f"forward: {self.backend}, since {self.reason}\n"
            f"backward: {self.backward_backend}, since {self.backward_reason}",
            "Captured": "\n".join(self.captures) or "nothing",
            "Traced mods, returning (score, mask)": _code(self.forward_graph),
            "Derived backward, also returning the gradients of the score and of each read": _code(self.joint_graph),
            "Simplified for the GPU": "\n".join(self.simplifications) or "nothing",
            "Generated Triton source": self.source or "none: the mods do nothing",
        }
        return "\n\n".join(f"== {title} ==\n{text.strip()}" for title, text in sections.items())


def explain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Explanation:
    """Takes the arguments of `flex_attention` or `flex_attention_varlen`, and computes nothing. Print the result."""
    checks.refuse_dtensors("explain", query, key, value)
    with torch.random.fork_rng([query.device] if getattr(query, "is_cuda", False) else []):  # dropout draws seeds
        body, tensors = _prepare(query, key, value, *args, **kwargs)
    operand_checks.check(*tensors, paged=False)
    body.builds = None  # the mask is to keep nothing
    spec, operands = body.call(*tensors)
    mods, environment = spec.mods(operands), environment_of(query.device, operands.query.dtype)
    learnable = tuple(capture.requires_grad for capture in mods.captures)
    forward, backward = (selection.for_call(spec, environment, operands, back) for back in (False, True))
    ints = binding.runtime_ints(mods.ints)
    target = target_of(query.device) if query.is_cuda else _EXAMPLE_TARGET
    gradients = {slot: capture for slot, capture in enumerate(mods.captures) if learnable[slot]}
    problem = problem_of(Immediate(query.device), spec, environment, operands, backward=True)
    if problem.repeatable:  # only the buffers' dtype counts here
        gradients = {slot: torch.empty(0, dtype=torch.int64) for slot in gradients}
    compiled = problem.bound_mods(target, gradients, prefetches=backward.name == "TRITON")
    kernel = Kernel(key_rows=True, gluon=backward.name == "HOPPER")
    kernel = kernel if problem.chosen is None else Kernel(key_rows=False, head_rows=True)
    captures = [
        f"tensor {slot}: {capture.dtype} {tuple(capture.shape)}{', gets a gradient' if learnable[slot] else ''}"
        for slot, capture in enumerate(mods.captures)
    ]
    sources = list(_sources(compiled, kernel))
    if lowering.outline(mods.program).mask is not None and problem.chosen is None:
        sources.append(
            binding.bound(codegen.for_mask, binding.lowered_mask(mods, compiled.extent), mods, target).source
        )
    return Explanation(
        backend=forward.name,
        reason=forward.reason,
        backward_backend=backward.name,
        backward_reason=backward.reason,
        captures=(*captures, *(f"{kind}: {v}" for kind, v in (("ints", mods.ints), ("floats", mods.floats)) if v)),
        forward_graph=lowering.capture_graph(mods.program, ints, None).module,
        joint_graph=lowering.capture_graph(mods.program, ints, learnable).module,
        source="\n\n".join(source.text for source in sources if source.text),
        simplifications=tuple(_simplifications(compiled)),
    )


def _sources(mods: CallMods, kernel: Kernel) -> Iterator[ModSource]:
    for table in mods.pair_tables:
        yield from (codegen.for_pair_table(table, mods.dialect, back) for back in (False, True)[: 1 + table.learns])
    if mods.simplified.tables:
        yield codegen.for_tables(mods.simplified, mods.dialect)
    yield codegen.for_attention(mods.simplified, mods.dialect, kernel, mods.proofs(kernel))
    for other in (Kernel(key_rows=False), Kernel(key_rows=False, over_batch=True)):
        if mods.simplified.has_gradient(*other.gradient_kinds):
            yield codegen.for_attention(mods.simplified, mods.dialect, other, mods.proofs(other))
    if any(gradient.has_sums for gradient in mods.simplified.gradients):
        yield codegen.for_sums(mods.simplified, mods.dialect)


def _simplifications(mods: CallMods) -> Iterator[str]:
    """The terms and loads are those of the forward."""
    simplified, forward = mods.simplified, Kernel(key_rows=False)
    yield from simplified.notes
    if simplified.base_2:
        yield f"{'the scale and log2(e) are' if simplified.gain.op != 'constant' else 'log2(e) is'} folded into exp2"
    mask = simplified.masks["kv"]
    if mask.first or mask.last:
        yield f"{'part of ' if mask.rest else ''}the mask is a range of keys for each query"
    if hoisted := [node for node in codegen.hoisted(simplified, forward) if node not in mask]:
        yield f"terms computed once for a tile of queries, outside the loop: {len(hoisted)}"
    for gather, slot, learns in mods.pair_tables:
        with_gradient = ", whose gradient is handed out afterwards" * learns
        yield f"tensor {gather.detail} is gathered once for the whole batch, into tensor {slot}{with_gradient}"
    for table in simplified.tables:
        yield f"a term is computed once for each {table.kind}, into a table"
    for load in filter(reads_a_tile, codegen.loads_in_loop(simplified, forward)):
        wide = mods.dialect.row_units[load.detail] > 1
        yield f"tensor {load.detail} is read in " + ("wide loads" if wide else "narrow loads: its rows are not aligned")
    if indices := binding.indices_in_loop(simplified, forward):
        always, inside = map(len, mods.proofs(forward))
        yield f"bounds checks removed: {always} of {len(indices)} in masked tiles, and {inside} in the others"
    for gradient in simplified.gradients:
        how = _SUMMED_BY_HEAD if mods.extent.chosen else _SUMMED[gradient.kind]
        yield f"the gradient of tensor {gradient.slot} is {how}"


def _prepare(*args: Any, **kwargs: Any) -> preparation.Prepared:
    packed = "cu_seqlens_q" in kwargs or (len(args) > 3 and isinstance(args[3], torch.Tensor))
    function = attention.flex_attention_varlen if packed else attention.flex_attention
    given = inspect.signature(function).bind(*args, **kwargs).arguments  # type: ignore[arg-type]
    tensors = (given["query"], given["key"], given["value"])
    keywords = preparation.Keywords(**{name: given[name] for name in preparation.Keywords._fields if name in given})
    if not packed:
        return preparation.prepare(*tensors, keywords)
    return preparation.prepare_varlen(*tensors, Offsets(*(given.get(name) for name in Offsets._fields)), keywords)  # type: ignore[arg-type]


def _code(module: torch.fx.GraphModule) -> str:
    """The graph's Python, without the statements that only free memory."""
    return "\n".join(line.partition(";")[0] for line in module.code.splitlines()).replace("torch.ops.", "")
