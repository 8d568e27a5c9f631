"""A call as two values: its `Spec`, which keys its plans, and its `Operands`, which a plan takes at run time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn.runtime.options import INVARIANT, LISTS_KEYS, VALUE_IS_KEY
from flexattn.sparsity.chosen import ChosenKeys
from flexattn.sparsity.offsets import Offsets
from flexattn.tracing.program import READ, Mods, Step, parse, references

Tensor = torch.Tensor

#: Layouts. A paged call's queries may be packed too.
DENSE, PACKED, PAGED = "dense", "packed", "paged"

#: What says which blocks are visible: nothing, `sparsity.states`, a bool for each block, lists of blocks, or a list of
#: keys for each query
NO_BLOCKS, STATES, MAP, LISTS, CHOSEN = "none", "states", "map", "lists", "chosen"

#: For each of a program's ints: its value if that is compiled in, or else None
Constants = tuple[int | None, ...]

#: By program and number of ints: the value that each int has always had, or None once it has had two
_steady_ints: dict[tuple[str, int], Constants] = {}


class Extras(NamedTuple):
    """A sink, dropout and a paged cache."""

    sink: Tensor | None = None  # (H,), of lse's dtype
    seeds: Tensor | None = None  # as `dropout` describes them
    page_table: Tensor | None = None  # (sequences, most pages)
    kv_lens: Tensor | None = None  # (sequences,)
    k_scale: Tensor | None = None  # (Hkv,), of lse's dtype
    v_scale: Tensor | None = None
    dropout_p: float = 0  # under `dynamic=True`, any default that is a float makes Dynamo trace the caller again

    def key_room(self, key: Tensor) -> int:
        """The keys of a batch entry, or the most that a paged sequence can have."""
        return key.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])


class Operands(NamedTuple):
    query: Tensor  # (B, H, Lq, D)
    key: Tensor  # (B or 1, Hkv, Lk, D)
    value: Tensor  # (B or 1, Hkv, Lk, Dv)
    mask: Sequence[Tensor]  # nothing, states, a map, two or four lists, packed states and their offsets, or chosen keys
    captures: Sequence[Tensor]  # these three are the mods'
    ints: Sequence[int]
    floats: Sequence[float]
    scale: float | None  # positive; None when the query or the mod has it
    key_counts: Tensor | None = None  # (key blocks,): how many leading keys of each are real
    offsets: Offsets | None = None
    extras: Extras = Extras()

    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self.extras.sink, self.query, self.key, self.value, *self.captures

    def with_differentiable(self, tensors: Sequence[Any]) -> "Operands":
        sink, query, key, value, *captures = tensors
        return self._replace(
            query=query, key=key, value=value, captures=captures, extras=self.extras._replace(sink=sink)
        )

    def take_apart(self, with_mask: bool) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
        """The tensors, and the rest, for `put_together`."""
        *optional, dropout_p = flat_layout(self.key_counts, self.offsets, self.extras)
        saved, kept = (self.mask, ()) if with_mask else ((), self.mask)
        rest = (len(saved), kept, self.ints, self.floats, self.scale, dropout_p)
        return (self.query, self.key, self.value, *optional, *saved, *self.captures), rest


def put_together(tensors: Sequence[Any], rest: tuple[Any, ...]) -> Operands:
    count, kept, ints, floats, scale, dropout_p = rest
    first = 3 + _OPTIONAL_TENSORS
    mask, captures = kept or tensors[first : first + count], tensors[first + count :]
    layout = nested_layout(*tensors[3:first], dropout_p)
    return Operands(tensors[0], tensors[1], tensors[2], mask, captures, ints, floats, scale, *layout)


class Spec(NamedTuple):
    """All of a call that is neither a tensor nor a run-time number."""

    program: str
    constants: Constants
    layout: str
    sparsity: str
    block_size: tuple[int, int]
    bottom_right: bool
    options: str  # as `options.encode` writes them

    def mods(self, operands: Operands) -> Mods:
        return bound_mods(self.program, self.constants, operands.captures, operands.ints, operands.floats)

    def without_invariance(self) -> "Spec":
        return self._replace(options=self.options.replace(INVARIANT, ""))

    def with_value_as_key(self) -> "Spec":
        """For a backward. Only one over chosen keys has a use for it."""
        return self._replace(options=f"{self.options} {VALUE_IS_KEY}") if self.sparsity == CHOSEN else self

    def chosen(self, operands: Operands) -> ChosenKeys | None:
        return ChosenKeys(operands.mask[0], self.block_size[1]) if self.sparsity == CHOSEN else None


def spec_of(operands: Operands, program: str, block_size: Sequence[int], bottom_right: bool, options: str) -> Spec:
    layout = PAGED if operands.extras.page_table is not None else DENSE if operands.offsets is None else PACKED
    if not (mask := operands.mask):
        sparsity = NO_BLOCKS
    elif LISTS_KEYS in options:
        sparsity = CHOSEN
    elif len(mask) > 1:
        sparsity = LISTS if operands.offsets is None else STATES
    else:
        sparsity = MAP if mask[0].dtype is torch.bool else STATES
    constants = constants_of(program, operands.ints)
    if INVARIANT in options:  # what is compiled in goes by the process's earlier calls
        constants = tuple([x if slot in _ints_without_rounding(program) else None for slot, x in enumerate(constants)])
    return Spec(program, constants, layout, sparsity, (block_size[0], block_size[1]), bottom_right, options)


@functools.lru_cache(maxsize=256)
def _ints_without_rounding(text: str) -> frozenset[int]:
    """Those that can be compiled in without changing a bit. A constant may change how floats are regrouped, or remove
    a read, by which some cards choose their tiles. So these are only a mask's that has neither."""
    program = parse(text)
    of_score, of_mask = (
        [program.steps[number] for number in program.steps_behind([root])] for root in (program.score, program.mask)
    )
    if any(step.function == READ or step.dtype is None or step.dtype.is_floating_point for step in of_mask):
        return frozenset()
    return _ints_of(of_mask) - _ints_of(of_score)


def _ints_of(steps: Sequence[Step]) -> frozenset[int]:
    arguments = [argument for step in steps for argument in (*step.args, *step.kwargs.values())]
    return frozenset(ref.index for ref in references(arguments) if ref.kind == "i")


def constants_of(program: str, ints: Sequence[Any]) -> Constants:
    """An int is compiled in, which makes `q // 64` a shift, until it changes. Then it is an argument for good."""
    if not ints:
        return ()
    values = tuple([value if isinstance(value, int) else None for value in ints])
    steady = _steady_ints.setdefault((program, len(ints)), values)
    if steady != values:
        steady = tuple([old if old == new else None for old, new in zip(steady, values, strict=True)])
        _steady_ints[program, len(ints)] = steady
    return steady


def bound_mods(
    program: str, constants: Constants, captures: Sequence[Tensor], ints: Sequence[int], floats: Sequence[float]
) -> Mods:
    """As a planner hands them to the compiler."""
    values = [value if constant is None else constant for constant, value in zip(constants, ints, strict=True)]
    mods = Mods(program, captures, values, floats, constants=constants)
    mods.check_operands()
    return mods


# The operators take a call as flat arguments. Exported programs hold those, so they may only grow, at the end.

MODS_SCHEMA = "Tensor[] captures, SymInt[] ints, float[] floats, str program"
_OPTIONAL_NAMES = ("kv_block_sizes", *Offsets._fields, *Extras._fields[:-1])
_OPTIONAL_TENSORS = len(_OPTIONAL_NAMES)
LAYOUT_SCHEMA = "".join(f"Tensor? {name}=None, " for name in _OPTIONAL_NAMES) + "float dropout_p=0."
CALL_SCHEMA = (
    f"Tensor query, Tensor key, Tensor value, Tensor[] mask, {MODS_SCHEMA}, "
    f"float? scale, int[] block_size, bool bottom_right, str options, {LAYOUT_SCHEMA}"
)
_PLAIN_LAYOUT = (None, None, Extras())


def flat_layout(key_counts: Tensor | None, offsets: Offsets | None, extras: Extras) -> tuple[Any, ...]:
    return key_counts, *((None, None, None, None) if offsets is None else offsets), *extras


def nested_layout(*flat: Any) -> tuple[Tensor | None, Offsets | None, Extras]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    if not flat:
        return _PLAIN_LAYOUT
    return flat[0], Offsets(*flat[1:5]) if len(flat) > 1 and flat[1] is not None else None, Extras(*flat[5:])


def flat_call(spec: Spec, operands: Operands) -> tuple[Any, ...]:
    query, key, value, *lists, scale, key_counts, offsets, extras = operands
    settings = (spec.program, scale, list(spec.block_size), spec.bottom_right, spec.options)
    return query, key, value, *map(list, lists), *settings, *flat_layout(key_counts, offsets, extras)  # type: ignore[arg-type]


def flat_operands(flat: Sequence[Any]) -> Operands:
    return Operands(*flat[:7], flat[8], *nested_layout(*flat[12:]))  # type: ignore[call-arg]


def nested_call(flat: Sequence[Any]) -> tuple[Spec, Operands]:
    operands = flat_operands(flat)
    return spec_of(operands, flat[7], flat[9], flat[10], flat[11]), operands
