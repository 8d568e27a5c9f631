"""Pairs a call's mods with the Triton source that serves them and the run-time arguments that it takes."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from flexattn.compiler import affine, codegen, folding, lowering, narrowing, pair_tables, simplify, summing, writer
from flexattn.compiler.bounds import Faults
from flexattn.compiler.codegen import Kernel, ModSource
from flexattn.compiler.extent import Extent
from flexattn.compiler.ir import LoweredMods, Node, ancestors
from flexattn.compiler.lowering import IntKinds, Marks
from flexattn.compiler.pair_tables import PairTable
from flexattn.compiler.ranges import Ranges
from flexattn.compiler.simplify import Simplified
from flexattn.compiler.target import Target
from flexattn.compiler.writer import WIDE_SIZE, Dialect, Index, Operand, Proofs
from flexattn.runtime.launcher import Aligned, Literal
from flexattn.runtime.symbols import apply, compares_freely
from flexattn.tracing.program import Mods

Root = TypeVar("Root")

#: Well under `Problem.extreme_score` in half precision
_LARGEST_CAP = 512


class BoundMods(NamedTuple):
    source: ModSource
    operands: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class CallMods:
    """The mods of one forward or backward, with the buffers that they fill."""

    mods: Mods  # with the `pair_tables`, or the tangents, after its own captures
    lowered: LoweredMods  # as the user wrote them, without those
    simplified: Simplified
    dialect: Dialect
    extent: Extent
    buffers: dict[str, Mapping[int, torch.Tensor]]  # by the kind of operand, and its slot
    pair_tables: tuple[PairTable, ...] = ()
    faults: Faults | None = None  # for a forward to look for: see `templates.read_checks`

    def bind(self, source: ModSource) -> BoundMods:
        return BoundMods(source, tuple(self._argument(operand) for operand in source.operands))

    def for_kernel(self, kernel: Kernel) -> BoundMods:
        faults = (self.faults.of_score, self.faults.of_mask) if self.faults else ()
        return self.bind(codegen.for_attention(self.simplified, self.dialect, kernel, self.proofs(kernel), *faults))

    def proofs(self, kernel: Kernel) -> Proofs:
        indices = indices_in_loop(self.simplified, kernel)
        sizes = tuple(self.mods.captures[slot].shape[dimension] for slot, dimension, _ in indices)
        if not indices or not compares_freely(*sizes, *self.extent, *self.mods.ints):
            return Proofs()
        return _prove(self.simplified, indices, sizes, self.extent, tuple(self.mods.ints))

    def _argument(self, operand: Operand) -> Any:
        if operand.kind in self.buffers:
            buffer = self.buffers[operand.kind][operand.slot]
            in_tiles = operand.kind == "gradient" and self.dialect.row_units[operand.slot] > 1
            return Aligned(buffer) if in_tiles or operand.kind == "table" else buffer
        if operand.kind in ("heads", "reach"):
            return getattr(self.extent, operand.kind) // operand.unit
        return _argument(operand, self.mods)


def runtime_ints(ints: Sequence[int]) -> IntKinds:
    """Every int as an argument. A symbolic one is taken to be as wide as its example, under a guard."""
    return tuple(lowering.int_dtype(value) for value in ints)


def specialised_ints(mods: Mods) -> IntKinds:
    kinds = zip(mods.constants, mods.ints, strict=True)
    return tuple(lowering.int_dtype(value) if constant is None else constant for constant, value in kinds)


def _lowered(mods: Mods, extent: Extent, learnable: Marks = None, dual: Marks = None) -> LoweredMods:
    plain = lowering.lower(mods.program, specialised_ints(mods), learnable, dual)
    return narrowing.narrowed(plain, extent.limit, extent.has_negative_queries)


def marks(mods: Mods, slots: Container[int] | None) -> Marks:
    return None if slots is None else tuple(slot in slots for slot in range(len(mods.captures)))


def with_tangents(mods: Mods, tangents: Mapping[int, torch.Tensor]) -> Mods:
    """As more captures, which is how the IR reads them."""
    return dataclasses.replace(mods, captures=(*mods.captures, *(tangents[slot] for slot in sorted(tangents))))


def lowered_mask(mods: Mods, extent: Extent) -> Node:
    mask = _lowered(mods, extent).mask
    assert mask is not None
    return mask


def bound(generate: Callable[[Root, Dialect], ModSource], root: Root, mods: Mods, target: Target) -> BoundMods:
    """For a kernel that has no scores and no buffers of the mods'."""
    source = generate(root, _dialect(mods, (root,) if isinstance(root, Node) else (), target, fast_math=False))
    return BoundMods(source, tuple(_argument(operand, mods) for operand in source.operands))


def for_call(
    mods: Mods,
    target: Target,
    dtype: torch.dtype,
    extent: Extent,
    gradients: Mapping[int, torch.Tensor] | None = None,
    may_walk_batch: Callable[[], bool] = lambda: False,
    new_pair_tables: Callable[[Sequence[Node]], Sequence[torch.Tensor]] = lambda gathers: (),
    prefetches: bool = False,
    tangents: Mapping[int, torch.Tensor] | None = None,
) -> CallMods:
    """With `gradients`, a buffer for each learnable capture, the backward is included. No table is filled yet.

    The buffers are float32, or all int64 for sums in fixed point. With `tangents`, of the captures that have one, the
    tangent is included. Its kernels take no table of pairs, and sum all gradients in the pass for dk and dv.
    """
    lowered = written = _lowered(mods, extent, marks(mods, gradients), marks(mods, tangents))
    fixed_point = any(buffer.dtype == torch.int64 for buffer in (gradients or {}).values())
    tables: tuple[PairTable, ...] = ()
    if tangents is not None:
        mods = with_tangents(mods, tangents)
    elif (gathers := pair_tables.shared_gathers(written)) and (buffers := new_pair_tables(gathers)):
        lowered, tables = pair_tables.through_tables(written, len(mods.captures), not fixed_point)
        mods = dataclasses.replace(mods, captures=(*mods.captures, *buffers))
    short = bool(extent.q_len <= affine.LONGEST) and bool(extent.kv_len <= affine.LONGEST)
    positive = tuple(map(folding.is_ordinary_and_positive, mods.floats))
    few_keys = extent.paged or extent.chosen
    of_layout = (extent.has_negative_queries, extent.packed, short, positive, few_keys, not extent.invariant)
    premises = simplify.Premises(dtype.itemsize == 2, *of_layout, prefetches)
    simplified = simplify.simplify(lowered, premises)
    dialect = _dialect(mods, (lowered.score, lowered.mask, lowered.tangent), target, premises.fast_math, lowered.score)
    bounded = _is_bounded(simplified, mods.floats)
    dialect = dataclasses.replace(dialect, fixed_point=fixed_point, bounded=bounded, invariant=extent.invariant)
    if tangents is None:
        may_group = not fixed_point and not extent.chosen
        simplified = summing.rerouted(simplified, [x.shape for x in mods.captures], may_walk_batch, may_group)
    return CallMods(mods, written, simplified, dialect, extent, {"gradient": gradients or {}}, tables)


def _is_bounded(mods: Simplified, floats: Sequence[float]) -> bool:
    gain = mods.gain
    if not mods.base_2 or mods.score is None or mods.score.op != "tanh" or gain.op not in ("constant", "float"):
        return False
    return bool((floats[gain.detail] if gain.op == "float" else gain.detail) <= _LARGEST_CAP)


def _dialect(
    mods: Mods, roots: tuple[Node | None, ...], target: Target, fast_math: bool, score: Node | None = None
) -> Dialect:
    tiled = _read_in_tiles(roots)
    # Aligned rows also halve the loads of a bias for each key, which gains too little to be worth a guard.
    tiled = tiled | {slot for slot in _read_by_key(score) if compares_freely(*mods.captures[slot].shape)}
    units = tuple(_row_unit(capture) if slot in tiled else 1 for slot, capture in enumerate(mods.captures))
    return Dialect(fast_math, target.kind, tuple(map(_needs_64_bits, mods.captures)), units)


@functools.lru_cache(maxsize=256)
def _read_in_tiles(roots: tuple[Node | None, ...]) -> set[int]:
    return {node.detail for node in ancestors(roots) if writer.reads_a_tile(node)}


@functools.lru_cache(maxsize=256)
def _read_by_key(score: Node | None) -> set[int]:
    reads = (node for node in ancestors([score]) if node.op == "read" and node.args and node.dtype.is_floating_point)
    return {node.detail for node in reads if node.args[-1].op == "parameter" and node.args[-1].detail == "kv"}


def _row_unit(capture: torch.Tensor) -> int:
    """The elements in 16 bytes, if the rows are contiguous and a whole number of those."""
    unit, (*strides, last_stride) = 16 // capture.element_size(), capture.stride()
    # Innermost first: under `torch.compile` each test becomes a guard, and the outer strides vary with more sizes.
    return unit if last_stride == 1 and all(n % unit == 0 for n in (capture.shape[-1], *strides[::-1])) else 1


@functools.lru_cache(maxsize=256)
def indices_in_loop(mods: Simplified, kernel: Kernel) -> tuple[Index, ...]:
    places = [(load.detail, load.args) for load in codegen.loads_in_loop(mods, kernel) if load.op == "read"]
    kinds = (simplify.BY_QUERY, simplify.BY_PAIR, simplify.GENERAL) if kernel.key_rows else ()
    places += [(gradient.slot, gradient.indices) for gradient in mods.gradients if gradient.kind in kinds]
    return tuple(dict.fromkeys((slot, *entry) for slot, indices in places for entry in enumerate(indices)))


def _prove(
    mods: Simplified, indices: Sequence[Index], sizes: Sequence[int], extent: Extent, ints: Sequence[int]
) -> Proofs:
    """A tensor that covers the lengths does so at any length, so a new length leaves the outcome as it was."""
    known: dict[str | int, tuple[int, int]] = {slot: (value, value) for slot, value in enumerate(ints)}
    positions = extent.positions()
    known |= {"b": positions["b"], "h": positions["h"]}

    def proved(ranges: Ranges) -> frozenset[Index]:
        spans = ((index, ranges[index[2]], size) for index, size in zip(indices, sizes, strict=True))
        return frozenset(index for index, (low, high), size in spans if -size <= low and high < size)

    always = proved(Ranges(mods.premises.positions() | known))
    return Proofs(always, always | proved(Ranges({**known, **positions})))


def _needs_64_bits(capture: torch.Tensor) -> bool:
    reach = sum(size * stride for size, stride in zip(capture.shape, capture.stride(), strict=True))
    return bool(reach >= 2**31) or bool(capture.numel() >= 2**31) or any(n >= WIDE_SIZE for n in capture.shape)


def _argument(operand: Operand, mods: Mods) -> Any:
    match operand.kind:
        case "data":
            return mods.captures[operand.slot]
        case "aligned":
            return Aligned(mods.captures[operand.slot])
        case "size":
            return mods.captures[operand.slot].shape[operand.dimension] // operand.unit
        case "stride":
            capture = mods.captures[operand.slot]
            stride = capture.stride(operand.dimension)
            return Literal(1) if operand.dimension == capture.ndim - 1 and stride == 1 else stride // operand.unit
        case "int":
            return mods.ints[operand.slot]
        case "float":
            return mods.floats[operand.slot]
    return apply(writer.float_bits, mods.floats[operand.slot])
