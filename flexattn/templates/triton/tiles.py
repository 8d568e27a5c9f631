"""Tile sizes for the portable kernels: a preferred tiling, shrunk until it fits the card's shared memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from flexattn.compiler.target import Target
from flexattn.runtime.symbols import larger, smaller

FORWARD, DQ, DKDV, OVER_BATCH = "forward", "dq", "dkdv", "over batch"
WHOLE, DQ_OVER_BATCH = "whole backward", "dq over batch"

#: The kernels whose programs walk a run of batch entries. The user's settings do not reach them.
WALKING = (OVER_BATCH, WHOLE, DQ_OVER_BATCH)

#: With heads up to this wide, a pass for dq has registers for a run of so many batch entries.
NARROW_HEAD, RUN = 32, 4

#: The shortest inner dimension of a matrix product.
_SMALLEST = 16

#: A wgmma instruction takes twice as many rows, so Triton takes the older matrix instructions for these.
_WITHOUT_WGMMA = 32

#: Up to these lengths tiles have at most 64 rows: in every kernel, and in the backward for heads of 128.
ONE_TILE, _SHORT = 64, 512

#: PyTorch's names for each kernel's query tile and key tile.
_OPTION_NAMES = {FORWARD: ("BLOCK_M", "BLOCK_N"), DKDV: ("BLOCK_M1", "BLOCK_N1"), DQ: ("BLOCK_M2", "BLOCK_N2")}

#: Rows, columns, warps and stages for half precision, by kernel and head width.
_MEASURED_ON_HOPPER = {
    (FORWARD, 64): (128, 64, 4, 3),
    (FORWARD, 128): (64, 64, 4, 3),
    (FORWARD, 256): (128, 64, 8, 2),
    (DQ, 64): (64, 64, 4, 3),
    (DQ, 128): (128, 64, 8, 3),
    (DQ, 256): (128, 32, 8, 2),
    (DKDV, 64): (64, 64, 4, 3),
    (DKDV, 128): (128, 64, 8, 3),
    (DKDV, 256): (64, 64, 8, 2),
}

#: The same for heads of 128, where the blocks or the length call for 64 rows. A processor holds two such programs.
_MEASURED_FOR_64_ROWS = {DQ: (64, 64, 4, 2), DKDV: (64, 32, 4, 4)}

#: The same for narrow heads and a bias for each pair
_MEASURED_FOR_PAIRS = {FORWARD: (64, 64, 4, 3), DQ: (64, 64, 4, 3), DKDV: (64, 32, 4, 2)}

#: The same for float32 in three parts
_MEASURED_FOR_SPLITS = {
    (FORWARD, 64): (128, 64, 8, 2),
    (FORWARD, 128): (64, 32, 4, 1),
    (DQ, 64): (128, 64, 8, 2),
    (DQ, 128): (64, 32, 4, 1),
    (DKDV, 64): (128, 64, 8, 2),
    (DKDV, 128): (64, 32, 4, 1),
}

#: The same for the kernels with tangents, in half precision. Where narrower tiles would spill less, they are slower.
_FOR_TANGENTS = {
    (FORWARD, 64): (64, 64, 4, 3),
    (FORWARD, 128): (128, 64, 8, 2),
    (DQ, 64): (128, 64, 8, 3),
    (DQ, 128): (128, 32, 8, 3),
    (DKDV, 64): (64, 32, 4, 3),
    (DKDV, 128): (128, 32, 8, 3),
}

#: Columns and stages of the decoding kernel, for half precision and heads up to 128 wide. A step over a paged cache
#: takes wider tiles, which share out the wait for each tile's page numbers. In float8 there is room for a second one.
_DECODING, _PAGED_STEP, _FLOAT8_STEP = (64, 3), (128, 2), (128, 3)


class Demand(NamedTuple):
    itemsize: int
    key_width: int  # head dimensions, padded
    value_width: int
    pair_reads: int  # bytes of captures for each (query, key) pair
    reads_tiles: bool  # one of those has an element for each pair
    reads_by_score: bool
    gathers: bool  # the index of a read comes from another read for each pair
    block_size: tuple[int, int] | None
    may_transpose: bool  # an input's head dimension is not its innermost, or not its only innermost
    length: int | None  # of the rows' side, where it is to count: with many heads, and if it needs no guard
    splits: bool  # the products take float32 in three parts
    groups: int  # the keys are summed in so many groups, by a further product; 1 if they are not
    has_tangents: bool = False  # each of query, key and value comes with one


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A program keeps `rows` of one operand, and streams through the other `columns` at a time."""

    key_rows: bool
    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def q(self) -> int:
        return self.columns if self.key_rows else self.rows

    @property
    def kv(self) -> int:
        return self.rows if self.key_rows else self.columns


def choose(kernel: str, target: Target, demand: Demand, tuning: Mapping[str, Any]) -> Tiling:
    """The user's settings replace the preferred ones, and shrink as those do."""
    key_rows, tuning = kernel == DKDV, {} if kernel in WALKING else tuning
    rows, columns, warps, stages = _preferred(kernel, target, demand)
    rows = min(rows, ONE_TILE) if demand.length is not None and demand.length <= ONE_TILE else rows
    sizes = [columns, rows] if key_rows else [rows, columns]
    for axis, block in enumerate(demand.block_size or ()):
        if block % 32 == 0:  # a tile inside one block needs no look-up for each pair
            sizes[axis] = min(sizes[axis], block & -block)
    names = _OPTION_NAMES.get(kernel, _OPTION_NAMES[DQ])
    sizes = [tuning.get(name, size) for name, size in zip(names, sizes, strict=True)]
    rows, columns = reversed(sizes) if key_rows else sizes
    # To prefetch a read whose index needs the score, Triton would move the product ahead too, and it crashes trying.
    # To prefetch gathers takes it up to five times as long as to wait for them.
    stages = 1 if demand.reads_by_score else tuning.get("num_stages", 1 if demand.gathers else stages)
    tiling = Tiling(key_rows, rows, columns, warps, stages)
    while shared_memory(kernel, tiling, demand) > target.shared_memory and (shrunk := _shrink(tiling, target)):
        tiling = shrunk
    few_rows = tiling.rows < 128 and max(demand.key_width, demand.value_width) <= 128
    tiling = dataclasses.replace(tiling, warps=tuning.get("num_warps", 4 if few_rows else warps))
    if target.hopper and tiling.rows > _WITHOUT_WGMMA and _may_mix_swizzles(tiling, demand):
        return dataclasses.replace(tiling, rows=_WITHOUT_WGMMA, warps=min(tiling.warps, 4))
    return tiling


def least_width(kernel: str) -> int:
    """The whole backward turns its weights in shared memory, so its heads get rows as long: see `_may_mix_swizzles`."""
    return ONE_TILE if kernel == WHOLE else 0


def _may_mix_swizzles(tiling: Tiling, demand: Demand) -> bool:
    """Whether the products' operands may lie in shared memory with rows of different lengths under 128 bytes.

    Triton may then give two of them one address in turn, and ptxas 12.8 builds wrong wgmma descriptors from it.
    """
    widths, itemsize = {demand.key_width, demand.value_width}, 2 if demand.splits else demand.itemsize
    if demand.may_transpose or itemsize == 4:  # a product in TF32 needs its operands turned
        widths |= {tiling.rows, tiling.columns}
    if tiling.rows < 16 * tiling.warps:  # the warps then pass the weights to each other
        widths.add(tiling.columns)
    if demand.groups > 1:
        widths |= {tiling.columns, demand.groups}
    return len({min(128, width * itemsize) for width in widths}) > 1


def choose_for_decoding(
    rows: int, is_paged: bool, is_float8: bool, target: Target, demand: Demand, tuning: Mapping[str, Any]
) -> Tiling:
    """`rows` is how many a sequence has for each key head, on average."""
    height, width, _, stages = _preferred(FORWARD, target, demand)
    height = int(smaller(height, larger(_SMALLEST, 1 << (rows - 1).bit_length())))
    if target.kind == "interpreter":
        width = 64  # so that short tests have tiles to split
    elif max(demand.key_width, demand.value_width) > 128:
        height, width = min(height, 64), min(width, 32)  # the forward's larger tiles are unmeasured here
    elif target.nvidia and demand.itemsize == 2:
        width, stages = _PAGED_STEP if is_paged and height == _SMALLEST else _DECODING
        width, stages = _FLOAT8_STEP if is_float8 and target.hopper and height < ONE_TILE else (width, stages)
    elif demand.splits:  # unlike the forward, it waits on memory
        stages = 2
    preferred = {"BLOCK_M": height, "BLOCK_N": width, "num_stages": stages}
    if is_float8 and target.hopper and demand.itemsize == 2 and demand.key_width == demand.value_width == 128 <= rows:
        preferred |= {"BLOCK_M": 128, "num_warps": 8}  # more rows share each tile's conversion
    return choose(FORWARD, target, demand, preferred | dict(tuning))


def choose_for_invariance(rows: int, is_alone: bool, itemsize: int, target: Target, demand: Demand) -> Tiling:
    """For the decoding kernel, whose queries have that `itemsize`. A tile's size must follow from the head dims, the
    dtype and the mods alone, with room for any strides and any mask's blocks.

    Where the Hopper forward may take the same rows, the width is that kernel's. The height is then free.
    A program that `is_alone` on its processor has room to load further ahead. It is bound by its own instructions, so
    a tile of 8 rows gains there, as it does not by default.
    """
    demand, width = demand._replace(length=None), max(demand.key_width, demand.value_width)
    if not target.hopper or itemsize != 2 or width > 256:
        demand = demand._replace(block_size=(1, 1), may_transpose=True)
        return choose_for_decoding(ONE_TILE, False, False, target, demand, {})
    height = int(smaller(ONE_TILE, larger(_SMALLEST // 2, 1 << (rows - 1).bit_length())))
    tiling = Tiling(
        False, height, 128 if width <= 128 else 64, 4, 1 if demand.reads_by_score or demand.gathers else 2 + is_alone
    )
    if _may_mix_swizzles(tiling, demand):
        tiling = dataclasses.replace(tiling, rows=min(height, _WITHOUT_WGMMA))
    for stages in range(tiling.stages, 0, -1):
        if shared_memory(FORWARD, tiling := dataclasses.replace(tiling, stages=stages), demand) <= target.shared_memory:
            return tiling
    return dataclasses.replace(tiling, rows=_SMALLEST)


def choose_for_lists(
    kernel: str, group: int, in_blocks: bool, target: Target, demand: Demand, tuning: Mapping[str, Any] | None
) -> Tiling:
    """For chosen keys, where the rows are a `group` of heads. `tuning` is None under `batch_invariant`.

    These are the decoding kernel's tiles, with blocks for pages. The backward turns its tiles for dk and dv, so both
    their sides stay too short for wgmma.
    """
    demand = demand._replace(length=None, may_transpose=demand.may_transpose or tuning is None)
    forward = choose_for_decoding(smaller(group, ONE_TILE), in_blocks, False, target, demand, tuning or {})
    if kernel == FORWARD:
        return forward
    sizes = {"BLOCK_M2": min(forward.rows, _WITHOUT_WGMMA), "BLOCK_N2": min(forward.columns, _WITHOUT_WGMMA)}
    tiling = choose(DQ, target, demand, sizes | {"num_stages": 2})
    while shared_memory(DKDV, tiling, demand) > target.shared_memory and (shrunk := _shrink(tiling, target)):
        tiling = shrunk
    # The heads are then a product's inner dimension, which only float32 may have shorter.
    return tiling if demand.itemsize == 4 else dataclasses.replace(tiling, rows=max(tiling.rows, _SMALLEST))


def has_room(target: Target, itemsize: int, head_dims: tuple[int, int]) -> bool:
    """Whether the smallest tiles fit, for a head that is padded to 1024."""
    widths = [1 << (dim - 1).bit_length() for dim in head_dims]
    rows = 8 if target.nvidia and itemsize == 4 else _SMALLEST
    needed = (rows + _SMALLEST) * sum(widths) * itemsize + _SMALLEST * max(widths) * 2
    return needed < target.shared_memory


def _preferred(kernel: str, target: Target, demand: Demand) -> tuple[int, int, int, int]:
    """Rows, columns, warps and stages."""
    width = max(demand.key_width, demand.value_width)
    if kernel in (WHOLE, DQ_OVER_BATCH):
        return (ONE_TILE, ONE_TILE, 4, 2) if kernel == WHOLE else (64, 32, 4, 3)
    if demand.has_tangents:
        return _for_tangents(kernel, target, demand, width)
    if target.kind == "interpreter":
        return 128, 128, 4, 1
    if kernel in WALKING:
        return (64, 64, 4, 3) if demand.itemsize == 2 else (32, 32, 4, 2)
    if demand.splits:
        return _MEASURED_FOR_SPLITS[kernel, max(width, 64)]
    if demand.itemsize == 4:
        return (64, 32, 4, 2) if width <= 64 else (32, 32, 4, 2) if width == 128 else (16, 16, 8, 1)
    if width > 512:  # any larger spill by the kilobyte
        return 16, 16, 8, 2
    if width > (256 if target.hopper else 128):
        return (64, 32, 8, 2) if kernel == FORWARD and width == 256 else (32, 32, 8, 2)
    if not target.nvidia:
        return (128, 64, 4, 1) if kernel == FORWARD else (64, 64, 4, 1)
    if target.capability[0] < 9:
        return (128, 64, 4 if width <= 64 else 8, 3) if kernel == FORWARD else (64, 64, 4, 2)
    if demand.groups > 1:
        return 64, 64, 4, 3
    if width <= NARROW_HEAD and demand.reads_tiles:
        return _MEASURED_FOR_PAIRS[kernel]
    if width == 128 and kernel != FORWARD:
        is_short = demand.length is not None and demand.length <= _SHORT
        if is_short or (demand.block_size and demand.block_size[kernel == DKDV] % 128 == 64):
            return _MEASURED_FOR_64_ROWS[kernel]
    return _MEASURED_ON_HOPPER[kernel, max(width, 64)]


def _for_tangents(kernel: str, target: Target, demand: Demand, width: int) -> tuple[int, int, int, int]:
    if target.kind == "interpreter":
        return 64, 64, 4, 1
    if demand.itemsize == 4 or width > 256:
        return (32, 16, 4, 1) if width <= 128 else (16, 16, 8, 1)
    if not target.hopper or width > 128:
        return (64, 32, 4, 2) if width <= 64 else (32, 32, 8, 2)
    return _FOR_TANGENTS[kernel, max(width, 64)]


def shared_memory(kernel: str, tiling: Tiling, demand: Demand) -> int:
    """An upper bound on what Triton will allocate. Compiled kernels are held against it in the tests."""
    both = (demand.key_width + demand.value_width) * (RUN if kernel == DQ_OVER_BATCH else 1)
    kept = tiling.rows * (demand.key_width if kernel == FORWARD else both) * demand.itemsize
    streamed = tiling.stages * tiling.columns * (both * demand.itemsize + 8)
    if demand.has_tangents:  # only the pass for dq keeps something without one: the output's gradient
        kept = 2 * kept - (kernel == DQ) * tiling.rows * demand.value_width * demand.itemsize
        streamed *= 2
    if demand.splits:  # three parts take half as much again, beside what is on its way
        kept, streamed = (
            kept * 3 // 2,
            streamed + tiling.columns * both * (2 if tiling.stages > 1 else 6) * (1 + demand.has_tangents),
        )
    if kernel in (OVER_BATCH, WHOLE):  # they stream through both sides
        kept *= tiling.stages
    if kernel == WHOLE:  # the weights and their gradient
        kept += 2 * tiling.rows * tiling.columns * demand.itemsize
    if demand.groups > 1:
        streamed += 2 * (tiling.rows + tiling.columns) * demand.groups * 4
    widest = max(demand.key_width, demand.value_width)
    if (kernel == DKDV and tiling.stages == 1 and demand.itemsize == 2) or widest > 512:
        streamed += tiling.columns * widest * demand.itemsize  # one operand is then held in two layouts
    straddles = demand.block_size is not None and (demand.block_size[0] % tiling.q or demand.block_size[1] % tiling.kv)
    pair_bytes = (demand.pair_reads + bool(straddles)) * tiling.stages + 4  # and the scores, changing layout
    return kept + streamed + tiling.rows * tiling.columns * pair_bytes


def _shrink(tiling: Tiling, target: Target) -> Tiling | None:
    if tiling.stages > 2:
        return dataclasses.replace(tiling, stages=tiling.stages - 1)
    if tiling.columns > 32 and 2 * tiling.columns >= tiling.rows:
        return dataclasses.replace(tiling, columns=tiling.columns // 2)
    if tiling.rows > 32:
        return dataclasses.replace(tiling, rows=tiling.rows // 2)
    if tiling.stages > 1:
        return dataclasses.replace(tiling, stages=1)
    if tiling.columns > _SMALLEST:
        return dataclasses.replace(tiling, columns=tiling.columns // 2)
    if tiling.rows > (8 if target.nvidia else _SMALLEST):
        return dataclasses.replace(tiling, rows=tiling.rows // 2)
    return None
