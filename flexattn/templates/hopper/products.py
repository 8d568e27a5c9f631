"""A consumer group's matrix products.

A tile is a power of two wide, and a head dim need not be. So the columns in use are one or two *slices*, each a power
of two wide, and so are the results that have such columns. Each slice's product counts as one that is pending.
"""

from flexattn.templates.hopper.ring import GROUP_ROWS
from flexattn.triton_private import gl, gluon, warpgroup_mma, warpgroup_mma_wait


@gluon.constexpr_function
def accumulator_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_layout(columns):
    """Of a left operand in registers, for a product with so many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.constexpr_function
def first_width(columns):
    return 1 << columns.bit_length() - 1


@gluon.constexpr_function
def columns_of(slices):
    return sum(part.shape[1] for part in slices)


@gluon.jit
def new_accumulator(COLUMNS: gl.constexpr):
    return gl.zeros([GROUP_ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def new_result(COLUMNS: gl.constexpr):
    FIRST: gl.constexpr = first_width(COLUMNS)
    if COLUMNS == FIRST:
        return (new_accumulator(FIRST),)
    else:
        return new_accumulator(FIRST), new_accumulator(COLUMNS - FIRST)


@gluon.jit
def used_columns(tile, COLUMNS: gl.constexpr):
    FIRST: gl.constexpr = first_width(COLUMNS)
    if COLUMNS == tile.shape[1]:
        return (tile,)
    elif COLUMNS == FIRST:
        return (tile.slice(0, FIRST, dim=1),)
    else:
        return tile.slice(0, FIRST, dim=1), tile.slice(FIRST, COLUMNS - FIRST, dim=1)


@gluon.jit
def in_registers(slices, COLUMNS: gl.constexpr):
    """As the left operand of a product with so many columns."""
    held = ()
    for number in gl.static_range(len(slices)):
        held += (slices[number].load(left_layout(COLUMNS)),)
    return held


@gluon.jit
def start_product(slices, tile):
    """`slices` times `tile` transposed."""
    right = used_columns(tile, columns_of(slices))
    product = new_accumulator(tile.shape[0])
    for number in gl.static_range(len(slices)):
        product = warpgroup_mma(
            slices[number], right[number].permute((1, 0)), product, use_acc=number > 0, is_async=True
        )
    return product


@gluon.jit
def as_left(weights, result):
    """For `start_adding`."""
    return gl.convert_layout(weights, left_layout(result[0].shape[1]))


@gluon.jit
def start_adding(result, left, tile):
    """`left` times `tile`, to the result's slices."""
    right, pending = used_columns(tile, columns_of(result)), ()
    for number in gl.static_range(len(result)):
        own = gl.convert_layout(left, left_layout(result[number].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(own, right[number], result[number], is_async=True),)
    return pending


@gluon.jit
def await_sum(pending, left, LATER: gl.constexpr):
    """Of `start_adding`, after which `LATER` products have been started. `left` keeps its registers until then."""
    return warpgroup_mma_wait(LATER, deps=pending + (left,))[: len(pending)]


@gluon.jit
def scaled(result, factor):
    slices = ()
    for number in gl.static_range(len(result)):
        slices += (result[number] * factor,)
    return slices


@gluon.jit
def store_result(tile, result):
    """The tile's other columns lie outside the tensor, where TMA stores nothing."""
    slices = used_columns(tile, columns_of(result))
    for number in gl.static_range(len(result)):
        slices[number].store(result[number].to(tile.dtype))
