"""The Triton functions that sum captured tensors' gradients. `templates.common.scores` calls them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flexattn.compiler import simplify, summing
from flexattn.compiler.ir import COMPUTED, Node
from flexattn.compiler.simplify import Gradient
from flexattn.compiler.writer import PLACE, TILE, Proofs, Scope, Writer, by_tile, decisive

#: The most sums of a column's size that are kept in registers across a kernel's loop
_MOST_CARRIED = 4

_CAPTURE_GRADIENTS = f"capture_gradients(sums, product, grad, live, {TILE}, REDUCERS)"
_CARRIED_GRADIENTS = "carried_gradients(sums, place, operands, REDUCERS)"

#: The entries of `REDUCERS`, as `templates.common.reductions` describes them
_ADD_FEW, _ADD_DIAGONALS, _ADD_COLUMNS, _SUM_GROUPS = (f"REDUCERS[{place}]" for place in range(4))


class Summing(NamedTuple):
    """The functions' texts are empty where they would do nothing."""

    in_loop: str = ""
    after_loop: str = ""
    carried: int = 0  # the sums that go from the one to the other
    columns: int = 1  # of each sum


def adding(mods: simplify.Simplified, kinds: Sequence[str], writer: Writer, proofs: Proofs) -> Summing:
    """For the gradients of these kinds. `writer` knows what the kernel has computed for the tile."""
    own = [(number, gradient) for number, gradient in enumerate(mods.gradients) if gradient.kind in kinds]
    carried = _carried([gradient for _, gradient in own])
    sums = [f"sums[{n}]" for n in range(max(1, len(carried)))]
    # If what `terms` holds placed a gradient, Inductor would take every capture to be written.
    placer = Writer(writer.scope, _exact_indices([gradient for _, gradient in own]), None, proofs)
    placer.lines = writer.lines
    for number, gradient in own:
        value = _value(writer, gradient, mods.base_2)
        if gradient in carried:
            place = carried.index(gradient)
            sums[place] = _added(writer, gradient, sums[place], value)
        elif gradient.has_sums:
            reducer = _ADD_DIAGONALS if gradient.kind == simplify.BY_DIAGONAL else _ADD_COLUMNS
            writer.lines.append(f"{reducer}({placer.origin('sums', number, gradient.indices)}, {value}, place)")
        else:
            _add_tile(placer, gradient, value, owned=_owns_its_elements(mods, gradient))
    in_loop = writer.function(_CAPTURE_GRADIENTS, f"({', '.join(sums)},)") if own else ""
    columns = max((gradient.groups for gradient in carried), default=1)
    return Summing(in_loop, _after_loop(writer.scope, carried, columns), len(carried), columns)


def adding_by_head(mods: simplify.Simplified, writer: Writer, gathers_queries: bool) -> Summing:
    """For a kernel whose rows are heads, of one query or of several, and whose columns are any keys. Every tile of it
    is masked."""
    steady = [x for x in mods.gradients if not any("kv" in index.axes for index in x.indices)]
    carried = [x for x in steady if steady.count(x) == 1][:_MOST_CARRIED]
    sums = [f"sums[{n}]" for n in range(max(1, len(carried)))]
    for gradient in mods.gradients:
        value = _value(writer, gradient, mods.base_2)
        if gradient in carried:
            sums[carried.index(gradient)] += f" + tl.sum({value}, 1)[:, None]"
        else:
            _add_heads(writer, gradient, value, gradient not in steady, gathers_queries)
    last = Writer(writer.scope, _exact_indices(carried))
    last.lines.append(PLACE)
    for number, gradient in enumerate(carried):
        _add_heads(last, gradient, f"sums[{number}]", False, gathers_queries)
    in_loop = writer.function(_CAPTURE_GRADIENTS, f"({', '.join(sums)},)") if mods.gradients else ""
    return Summing(in_loop, last.function(_CARRIED_GRADIENTS) if carried else "", len(carried))


def _add_heads(writer: Writer, gradient: Gradient, value: str, by_key: bool, gathers_queries: bool) -> None:
    """First sum along an axis on which the index stays the same."""
    offset, _, check, _ = _locate(writer, gradient)
    offset = writer.assign(f"{offset} + tl.zeros({value}.shape, tl.int32)")
    offset = writer.assign(f"tl.where({writer.mask(check, offset)}, {offset}, -1)") if check else offset
    by_row = any(x.inputs & {"h", *COMPUTED} or (gathers_queries and "q" in x.axes) for x in gradient.indices)
    if not (by_row and by_key):
        axis = int(not by_key)
        value, offset = writer.assign(f"tl.sum({value}, {axis})"), writer.assign(f"tl.max({offset}, {axis})")
    counts, amount = f"({offset} >= 0) & ({value} != 0.0)", value + ".to(tl.int64)" * writer.dialect.fixed_point
    address = f"{writer.operand('gradient', gradient.slot)} + {offset}"
    writer.lines.append(f'tl.atomic_add({address}, {amount}, mask={counts}, sem="relaxed")')


def measuring(mods: simplify.Simplified, writer: Writer) -> Summing:
    """In the pass for dq: sums the magnitudes of what each query will add to each capture's gradient."""
    slots = sorted({gradient.slot for gradient in mods.gradients})
    sums = {slot: f"sums[{n}]" for n, slot in enumerate(slots)}
    for gradient in mods.gradients:
        size = f"tl.where(live, tl.abs({writer.value(gradient.value)}.to(tl.float32)), 0.0)"
        sums[gradient.slot] += f" + tl.sum({size}, 1)[:, None]"
    reporter = Writer(writer.scope, set())
    for number, slot in enumerate(slots):  # NaN counts as infinite
        sizes = reporter.assign(f'tl.where(sums[{number}] < float("inf"), sums[{number}], float("inf"))')
        largest = f"tl.max(tl.max({sizes}, 1), 0).to(tl.int32, bitcast=True)"
        reporter.lines.append(f'tl.atomic_max({reporter.operand("largest", slot)}, {largest}, sem="relaxed")')
    in_loop = writer.function(_CAPTURE_GRADIENTS, f"({', '.join(sums.values())},)")
    return Summing(in_loop, reporter.function(_CARRIED_GRADIENTS), len(slots))


def _carried(gradients: Sequence[Gradient]) -> list[Gradient]:
    distinct = list(dict.fromkeys(gradients))
    steady = [gradient for gradient in distinct if gradient.kind in (simplify.CONSTANT, simplify.BY_KEY)]
    return steady[:_MOST_CARRIED] + [x for x in distinct if x.kind in (simplify.BY_KEY_GROUP, simplify.OVER_BATCH)]


def _exact_indices(gradients: Sequence[Gradient]) -> set[Node]:
    return decisive(index for gradient in gradients for index in gradient.indices)


def _value(writer: Writer, gradient: Gradient, base_2: bool) -> str:
    value = writer.assign(f"{writer.value(gradient.value)}.to(tl.float32)")
    if writer.dialect.fixed_point:
        value = writer.assign(f"{value} * tl.load({writer.operand('unit', gradient.slot)})")
    factors = gradient.value.args if gradient.value.op == "mul" else (gradient.value,)
    is_plain = lambda node: node.detail == "grad" or (node.op == "constant" and math.isfinite(node.detail))
    finite = base_2 or all(map(is_plain, factors))  # where a weight is 0 in an unmasked tile
    selected = f"tl.where(live, {value}, 0.0)"
    return writer.assign(by_tile(selected, value if finite and "grad" in gradient.value.inputs else selected))


def _added(writer: Writer, gradient: Gradient, total: str, value: str) -> str:
    if gradient.kind == simplify.OVER_BATCH:
        return f"{total} + {value}"
    if gradient.kind != simplify.BY_KEY_GROUP:
        return f"{total} + tl.sum({value}, 1)[:, None]"
    dimension = gradient.group_dimension
    size = writer.size(gradient.slot, dimension, len(gradient.indices))
    in_halves = writer.dialect.fast_math and writer.dialect.target != "interpreter"
    return f"{_SUM_GROUPS}({total}, {value}, {writer.value(gradient.indices[dimension])}, {size}, {in_halves})"


def _after_loop(scope: Scope, carried: Sequence[Gradient], columns: int) -> str:
    writer = Writer(scope, _exact_indices(carried))
    writer.lines.append(PLACE)
    for number, gradient in enumerate(carried):
        if gradient.kind == simplify.BY_KEY_GROUP:
            gradient = summing.by_column(gradient)
            group = gradient.indices[gradient.group_dimension]
            writer.names[group] = writer.assign(f"tl.arange(0, {columns})[None, :]")
        _add_tile(writer, gradient, f"sums[{number}]")
    return writer.function(_CARRIED_GRADIENTS) if carried else ""


def _owns_its_elements(mods: simplify.Simplified, gradient: Gradient) -> bool:
    """Whether no two pairs of the whole call add to one element."""
    alone = sum(other.slot == gradient.slot for other in mods.gradients) == 1
    named = {index.detail for index in gradient.indices if index.op == "parameter"}
    return alone and len(named) == 4 and not mods.premises.bottom_right


def _add_tile(writer: Writer, gradient: Gradient, value: str, owned: bool = False) -> None:
    """First sum along the axes on which the index stays the same."""
    varying = [dimension for dimension, index in enumerate(gradient.indices) if index.axes]
    has_position = any(gradient.indices[dimension].op == "parameter" for dimension in varying)
    if gradient.kind in (simplify.GENERAL, simplify.OVER_BATCH) and not has_position:
        offset, strides, check, _ = _locate(writer, gradient)
        offset = f"tl.where({check}, {offset}, -1)" if check else offset
        pointer, across = writer.operand("gradient", gradient.slot), "q" if gradient.kind == simplify.GENERAL else "kv"
        writer.lines.append(f"{_ADD_FEW}({pointer}, {offset}, {strides[varying[-1]]}, {value}, {across})")
        return
    if gradient.kind == simplify.CONSTANT:
        value = writer.assign(f"tl.sum(tl.sum({value}, 1), 0)")
    axis = {simplify.BY_QUERY: 0, simplify.BY_KEY: 1}.get(gradient.kind)
    add_to_gradient(writer, gradient, value, axis, owned)


def _locate(writer: Writer, gradient: Gradient) -> tuple[str, list[str], str, str]:
    """The offset in the gradient's buffer, which is contiguous, its strides, and the checks of an `Address`."""
    slot, count = gradient.slot, len(gradient.indices)
    bits = 32 << writer.dialect.wide_captures[slot]
    sizes = [f"tl.cast({writer.size(slot, dimension, count)}, tl.int{bits})" for dimension in range(count)]
    strides = [f"({' * '.join([*sizes[dimension + 1 :], '1'])})" for dimension in range(count)]
    offsets, check, check_inside = writer.locate(slot, gradient.indices, strides)
    return " + ".join(offsets or ["0"]), strides, check, check_inside


def add_to_gradient(
    writer: Writer, gradient: Gradient, value: str, summed_axis: int | None = None, owned: bool = False
) -> None:
    offset, _, check, check_inside = _locate(writer, gradient)
    if summed_axis is not None:
        # Down to one dimension: in a wgmma layout, Triton 3.6 repeats an atomic on a tensor of shape (1, n).
        value = writer.assign(f"tl.sum({value}, {summed_axis})")
        offset = writer.assign(f"tl.max(tl.where({check or True}, {offset}, -1), {summed_axis})")
        check = check_inside = f"({offset} >= 0)"
    address, nonzero = f"{writer.operand('gradient', gradient.slot)} + {offset}", f"({value} != 0.0)"
    anywhere, inside = (writer.mask(f"{nonzero} & {c}" if c else nonzero, address) for c in (check, check_inside))
    if gradient.kind == simplify.BY_PAIR and not check_inside:  # a check alone may be a scalar, which Gluon refuses
        inside = "None"
    elif gradient.kind == simplify.OVER_BATCH and simplify.names_each_pair(gradient.indices):
        anywhere = inside = writer.mask(check, address)  # zeros are added too, so that four go in one instruction
    value += ".to(tl.int64)" * writer.dialect.fixed_point
    arguments = f"{address}, {value}, mask={by_tile(anywhere, inside)}"
    writer.lines.append(f"tl.store({arguments})" if owned else f'tl.atomic_add({arguments}, sem="relaxed")')
