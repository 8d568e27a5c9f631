"""Every choice of tiles for the Hopper kernels."""

import functools
from typing import NamedTuple

from flexattn.compiler.codegen import Kernel
from flexattn.compiler.ir import BOTH, ancestors
from flexattn.compiler.simplify import BY_KEY_GROUP, BY_PAIR, GENERAL, Simplified
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates.hopper.descriptors import tile_width, used_width
from flexattn.templates.hopper.ring import GROUP_ROWS, LAUNCH_REGISTERS, TRIO_LAUNCH_REGISTERS
from flexattn.templates.problem import Problem

#: Tiles for one consumer group, of which two blocks share a processor, and for two and three groups.
NARROW: int = GROUP_ROWS.value
WIDE, TALL = 2 * NARROW, 3 * NARROW

#: Up to this mean length, a packed batch gains more from the narrow tiles' overlapping items than it loses in the loop.
_SHORT_SEQUENCE = 768
_L2_BYTES = 50 << 20

#: From these lengths, without a mask and with one, three groups gain more in the loop than their tall tiles lose at the
#: end and on the diagonal.
_LONG_SEQUENCE, _LONG_MASKED_SEQUENCE = 2048, 6144

#: The backward shares out a key head's query heads until there are this many items for each processor, or until an
#: item is left with this many queries.
_ENOUGH_ITEMS, _FEWEST_QUERIES = 4, 4096


class Tiles(NamedTuple):
    """Of one kernel."""

    q: int
    kv: int
    key_rows: bool  # a block keeps a tile of keys, and streams through the queries
    head_width: int  # the wider head dim as a tile has it, and twice that where each tile comes with a tangent

    @property
    def groups(self) -> int:
        return (self.kv if self.key_rows else self.q) // NARROW

    @property
    def has_wide_heads(self) -> bool:
        """Shared memory then holds only one block."""
        return self.head_width > 128

    @property
    def blocks_a_processor(self) -> int:
        return 1 if self.groups > 1 or self.has_wide_heads else 2

    @property
    def options(self) -> dict[str, int]:
        registers = TRIO_LAUNCH_REGISTERS if self.groups == 3 else LAUNCH_REGISTERS[self.blocks_a_processor]
        return {"num_warps": 4, "maxnreg": registers}

    @property
    def kernel(self) -> Kernel:
        """With the room that the accumulators leave in the registers."""
        return Kernel(self.key_rows, True, 1 if self.head_width == 64 else 0.5)


def for_forward(problem: Problem, mods: Simplified) -> Tiles:
    if problem.invariant or problem.is_paged:  # whose lengths play no part, or are not known
        width = _head_width(problem)
        return Tiles(WIDE, WIDE if width <= 128 else NARROW, False, width)
    width, tile = _head_width(problem), min(_widest(problem, "BLOCK_M", "BLOCK_N"))
    if width > 128:
        return Tiles(tile, NARROW, False, width)
    # With narrow heads the exponentials set the pace, and a third group hides more of them. It leaves no registers for
    # a mod, and its tile straddles blocks, so neighbouring rows had better see the same keys, as under a causal mask.
    mask, blocks = mods.masks["kv"], problem.blocks
    alike = (blocks is None or blocks.is_built) and mask.first is None and mask.rest is None
    bare = mods.score is None and problem.extras.seeds is None and width == 64
    suits = tile == WIDE and alike and bare and not problem.is_packed and problem.tuning.get("BLOCK_M", TALL) >= TALL
    long = _LONG_MASKED_SEQUENCE if problem.block_size else _LONG_SEQUENCE
    is_tall = suits and ("BLOCK_M" in problem.tuning or problem.query.shape[2] >= long)
    return Tiles(TALL if is_tall else tile, tile, False, width)


def for_tangent(problem: Problem) -> Tiles | None:
    """A group's registers hold no wider result beside its tangent."""
    width, tile = _head_width(problem), min(_widest(problem, "BLOCK_M", "BLOCK_N"))
    return Tiles(tile, tile if width == 64 else NARROW, False, 2 * width) if width <= 128 else None


def for_backward(problem: Problem, mods: Simplified) -> Tiles:
    """Of the pass for dk and dv. With wide tiles of keys it also sums dq."""
    width = _head_width(problem)
    needs_dq_pass = problem.repeatable or mods.has_gradient(BY_KEY_GROUP) or not _fits_one_pass(problem)
    if needs_dq_pass or ("BLOCK_N1" not in problem.tuning and _is_bound_by_memory(problem)):
        return Tiles(NARROW, NARROW, True, width)
    tile_q, tile_kv = _widest(problem, "BLOCK_M1", "BLOCK_N1")
    # Narrow heads leave registers for twice the queries, unless the score_mod or dropout needs them.
    roomy = width == 64 and _is_light(mods) and problem.extras.seeds is None
    return Tiles(tile_q if roomy and tile_kv == WIDE else NARROW, tile_kv, True, width)


def key_stages(problem: Problem, tiles: Tiles) -> int:
    """In the backward the next item's keys and values arrive early, where they take no room that is needed.

    The widest heads need it, and a second block. Wide tiles add to dq through the L1 cache, and with less of that they
    are up to 5% slower.
    """
    return 1 if tiles.kv == WIDE or tile_width(problem.key) == tile_width(problem.value) >= 128 else 2


def for_dq(problem: Problem) -> Tiles:
    return Tiles(NARROW, NARROW, False, _head_width(problem))


def key_head_copies(problem: Problem) -> int:
    """Each is left at least two query heads, since the kernel for one is compiled apart."""
    (batch, kv_heads, kv_len, _), (_, heads, q_len, _) = problem.key.shape, problem.query.shape
    group, items = heads // kv_heads, batch * kv_heads * count_blocks(kv_len, WIDE)
    queries = group * q_len // (1 if problem.offsets is None else larger(1, problem.offsets.sequences))
    wanted = _ENOUGH_ITEMS * problem.target.processors // items
    most = larger(1, smaller(smaller(group // 2, wanted), queries // _FEWEST_QUERIES))
    return max(copies for copies in range(1, most + 1) if group % copies == 0)


def _fits_one_pass(problem: Problem) -> bool:
    """Whether a group's registers hold both dk and dv, beside at least half a tile of scores."""
    return used_width(problem.key) <= 192 and tile_width(problem.value) <= 128


def _is_bound_by_memory(problem: Problem) -> bool:
    """Over few keys, a second pass costs less than dq's float32 sum, once that is too large for the L2 cache."""
    few = _SHORT_SEQUENCE if _head_width(problem) <= 128 else _LONG_SEQUENCE
    return problem.key.shape[2] <= few and 4 * problem.query.numel() > _L2_BYTES


@functools.lru_cache(maxsize=256)
def _is_light(mods: Simplified) -> bool:
    """Whether the score_mod only adds a bias that takes half a tile of registers, as a table of diagonals does."""
    steps = [node for node in ancestors([mods.score], lambda node: node.op == "table") if node.axes == BOTH]
    simple = all(node.op in ("parameter", "table", "add", "mul") for node in steps)
    learns_little = len(mods.gradients) <= 1 and not mods.has_gradient(BY_PAIR, GENERAL)
    return simple and len(steps) <= 5 and mods.score_gradient is None and learns_little


@functools.lru_cache(maxsize=256)
def is_light_in_forward(mods: Simplified) -> bool:
    """Whether the score_mod takes no more than ALiBi does: a few plain steps for each key, and no load."""
    steps = [node for node in ancestors([mods.score]) if "kv" in node.axes]
    return len(steps) <= 14 and all(node.op in ("parameter", "add", "mul", "cast", "abs") for node in steps)


def _head_width(problem: Problem) -> int:
    return max(tile_width(problem.key), tile_width(problem.value))


def _widest(problem: Problem, *options: str) -> list[int]:
    """Of queries and of keys, which the two `options` name. A wide tile would compute a smaller block's neighbours."""
    offsets, is_chosen = problem.offsets, any(name in problem.tuning for name in options)
    if offsets is not None and not is_chosen and problem.key.shape[2] <= _SHORT_SEQUENCE * offsets.sequences:
        return [NARROW, NARROW]
    if not is_chosen and smaller(problem.query.shape[2], problem.key.shape[2]) <= NARROW and problem.has_many_heads():
        return [NARROW, NARROW]
    sizes = zip(problem.block_size or (WIDE, WIDE), options, strict=True)
    return [NARROW if size % WIDE or problem.tuning.get(name, WIDE) < WIDE else WIDE for size, name in sizes]
