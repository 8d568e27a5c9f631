"""Launches the Hopper kernels."""

import dataclasses
import functools
from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import Kernel
from flexattn.compiler.ir import BOTH, ancestors
from flexattn.compiler.simplify import BY_PAIR, GENERAL, Simplified
from flexattn.runtime.launcher import Template
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import fixed_point, planning, read_checks, row_passes, tabulation
from flexattn.templates.hopper.backward import hopper_backward
from flexattn.templates.hopper.descriptors import describe, describe_row_terms, product_depth, tile_width
from flexattn.templates.hopper.dkdv import hopper_dkdv
from flexattn.templates.hopper.dq import hopper_dq
from flexattn.templates.hopper.forward import hopper_forward
from flexattn.templates.hopper.ring import GROUP_ROWS, LAUNCH_REGISTERS, TRIO_LAUNCH_REGISTERS
from flexattn.templates.packing import Table
from flexattn.templates.problem import Gradients, Problem, Results

_FORWARD = Template(hopper_forward, aligned=("query", "key", "value", "out"), gluon=True)
_BACKWARD = Template(
    hopper_backward, aligned=("query", "key", "value", "grad_out", "row_terms", "dq_sum", "dk", "dv"), gluon=True
)
_DKDV = Template(hopper_dkdv, aligned=("query", "key", "value", "grad_out", "row_terms", "dk", "dv"), gluon=True)
_DQ = Template(hopper_dq, aligned=("query", "key", "value", "grad_out", "dq"), gluon=True)

#: Tiles for one compute group, of which two blocks share a processor, and for two and three groups.
_NARROW: int = GROUP_ROWS.value
_WIDE, _TALL = 2 * _NARROW, 3 * _NARROW

#: Up to this mean length, a packed batch gains more from the narrow tiles' overlapping items than it loses in the loop.
_SHORT_SEQUENCE = 768
_L2_BYTES = 50 << 20

#: From these lengths, without a mask and with one, three groups gain more in the loop than their tall tiles lose at the
#: end and on the diagonal.
_LONG_SEQUENCE, _LONG_MASKED_SEQUENCE = 2048, 6144

#: The backward shares out a key head's query heads until there are this many items for each processor, or until an
#: item is left with this many queries.
_ENOUGH_ITEMS, _FEWEST_QUERIES = 8, 4096


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results)
    tiles, stats = _forward_tiles(problem, mods.simplified), row_passes.stats_of(problem, results)
    out = describe(results.out, _NARROW, problem.is_packed)
    table = _launch_resident(_FORWARD, problem, mods, tiles, out=out, stats=stats, GROUPS=tiles[0] // _NARROW)
    row_passes.clear_padding(problem.steps, table, [results.out], stats=stats)
    read_checks.after_forward(problem.steps, mods, results)


def backward(problem: Problem, gradients: Gradients) -> None:
    """A block has one tile of keys, so few key heads would leave processors idle. They are repeated as needed."""
    copies = _key_head_copies(problem)
    if copies == 1:
        return _backward(problem, gradients)
    steps, (batch, heads, length, _), given = problem.steps, problem.key.shape, (problem.key, problem.value)
    shapes, dtype = [(batch, heads * copies, length, tensor.shape[3]) for tensor in given], problem.key.dtype
    key, value = (steps.made(shape, dtype, _repeated, x, copies) for shape, x in zip(shapes, given, strict=True))
    parts = gradients._replace(dk=steps.new(shapes[0], dtype), dv=steps.new(shapes[1], dtype))
    _backward(dataclasses.replace(problem, key=key, value=value), parts)
    for total, part in ((gradients.dk, parts.dk), (gradients.dv, parts.dv)):
        steps.do(_add_up_copies, total, part, copies)


def _repeated(heads: torch.Tensor, copies: int) -> torch.Tensor:
    return heads.repeat_interleave(copies, 1)


def _add_up_copies(total: torch.Tensor, parts: torch.Tensor, copies: int) -> None:
    total.copy_(parts.unflatten(1, (-1, copies)).sum(2))


def _key_head_copies(problem: Problem) -> int:
    """Each is left at least two query heads, since the kernel for one is compiled apart."""
    (batch, kv_heads, kv_len, _), (_, heads, q_len, _) = problem.key.shape, problem.query.shape
    group, items = heads // kv_heads, batch * kv_heads * count_blocks(kv_len, _WIDE)
    queries = group * q_len // (1 if problem.offsets is None else larger(1, problem.offsets.sequences))
    wanted = _ENOUGH_ITEMS * problem.target.processors // items
    most = larger(1, smaller(smaller(group // 2, wanted), queries // _FEWEST_QUERIES))
    return max(copies for copies in range(1, most + 1) if group % copies == 0)


def _backward(problem: Problem, gradients: Gradients) -> None:
    mods = tabulation.prepare(problem, gradients.captures)
    (tile_q, tile_kv), packed = _backward_tiles(problem, mods.simplified), problem.is_packed
    work = planning.schedule(problem, mods, tile_q, tile_kv, Kernel(True, True, _spare_tiles(problem)))
    dq_sum = problem.steps.zeros(problem.query.shape, torch.float32) if tile_kv == _WIDE else None
    of_rows = row_passes.prepare(problem, gradients, mods, work.table)
    grad_out = describe(gradients.grad_out, tile_q, packed)  # for both passes, since it may take a copy
    if dq_sum is None:
        given = {"grad_out": grad_out, **of_rows, "dq": describe(gradients.dq, _NARROW, packed)}
        table = _launch_resident(_DQ, problem, mods, (_NARROW, _NARROW), **given)
        row_passes.clear_padding(problem.steps, table, [gradients.dq])
        fixed_point.choose_units(problem.steps, mods, gradients.log_sums.numel())
    particular: dict[str, Any]
    if _has_wide_heads(problem):
        template, options, particular = _DKDV, _options(sharing=1), {"DEPTH": product_depth(problem.key)}
    elif dq_sum is None:
        template, options, particular = _BACKWARD, _options(sharing=2), {"dq_sum": ()}
    else:
        part = describe(dq_sum, _NARROW, packed, width=tile_q * tile_width(problem.key) // _WIDE)
        template, options, particular = _BACKWARD, _options(sharing=1), {"dq_sum": part}
    template.launch(
        problem.steps,
        work.items,
        work.source,
        options,
        query=describe(problem.query, tile_q, packed),
        grad_out=grad_out,
        key=describe(work.key, tile_kv, packed, problem.has_short_blocks),
        value=describe(work.value, tile_kv, packed, problem.has_short_blocks),
        dk=describe(gradients.dk, tile_kv, packed),
        dv=describe(gradients.dv, tile_kv, packed),
        row_terms=tuple(describe_row_terms(terms, tile_q) for terms in of_rows["row_terms"]),
        extremes=of_rows["extremes"],
        **particular,
        **work.arguments,
    )
    tabulation.finish(problem.steps, mods, gradients.captures)
    row_passes.clear_padding(problem.steps, work.table, [gradients.dk, gradients.dv], keys=True)
    if dq_sum is not None:
        row_passes.finish_dq(problem, dq_sum, gradients.dq)


def _launch_resident(
    template: Template, problem: Problem, mods: CallMods, tiles: tuple[int, int], **arguments: Any
) -> Table:
    """A kernel whose blocks draw tiles of queries until none is left."""
    work = planning.schedule(problem, mods, *tiles, Kernel(False, True, _spare_tiles(problem)))
    sharing = 1 if tiles[0] > _NARROW or _has_wide_heads(problem) else 2
    blocks = smaller(work.items, problem.target.processors * sharing)
    new_counter = problem.steps.zeros if blocks < work.items else problem.steps.new
    template.launch(
        problem.steps,
        blocks,
        work.source,
        {"num_warps": 4, "maxnreg": TRIO_LAUNCH_REGISTERS} if tiles[0] == _TALL else _options(sharing),
        query=describe(problem.query, _NARROW, problem.is_packed),
        key=describe(work.key, tiles[1], problem.is_packed, problem.has_short_blocks),
        value=describe(work.value, tiles[1], problem.is_packed, problem.has_short_blocks),
        drawn=new_counter((1,), torch.int32),
        **arguments,
        **work.arguments,
        DEPTH=product_depth(problem.key),
    )
    return work.table


def _forward_tiles(problem: Problem, mods: Simplified) -> tuple[int, int]:
    tile = min(_widest_tiles(problem))
    if _has_wide_heads(problem):
        return tile, _NARROW
    # With narrow heads the exponentials set the pace, and a third group hides more of them. It leaves no registers for
    # a mod, and its tile straddles blocks, so neighbouring rows had better see the same keys, as under a causal mask.
    mask, blocks = mods.masks["kv"], problem.blocks
    alike = blocks is None or (blocks.is_built and mask.first is None and mask.rest is None)
    bare = mods.score is None and problem.extras.seeds is None and _head_width(problem) == 64
    long = not problem.is_packed and problem.query.shape[2] >= (_LONG_MASKED_SEQUENCE if blocks else _LONG_SEQUENCE)
    return _TALL if tile == _WIDE and alike and bare and long else tile, tile


def _backward_tiles(problem: Problem, mods: Simplified) -> tuple[int, int]:
    # Over few keys, a second pass costs less than dq's float32 sum, once that is too large for the L2 cache.
    bound_by_memory = problem.key.shape[2] <= _SHORT_SEQUENCE and 4 * problem.query.numel() > _L2_BYTES
    if problem.repeatable or bound_by_memory or _has_wide_heads(problem):
        return _NARROW, _NARROW
    tile_q, tile_kv = _widest_tiles(problem)
    # Narrow heads leave registers for twice the queries, unless the score_mod or dropout needs them.
    roomy = _head_width(problem) == 64 and _is_light(mods) and problem.extras.seeds is None
    return tile_q if roomy and tile_kv == _WIDE else _NARROW, tile_kv


@functools.lru_cache(maxsize=256)
def _is_light(mods: Simplified) -> bool:
    """Whether the score_mod only adds a bias that takes half a tile of registers, as a table of diagonals does."""
    steps = [node for node in ancestors([mods.score], lambda node: node.op == "table") if node.axes == BOTH]
    simple = all(node.op in ("parameter", "table", "add", "mul") for node in steps)
    learns_little = len(mods.gradients) <= 1 and all(g.kind not in (BY_PAIR, GENERAL) for g in mods.gradients)
    return simple and len(steps) <= 5 and mods.score_gradient is None and learns_little


def _spare_tiles(problem: Problem) -> float:
    """The room that the accumulators leave in the registers: see `Kernel`."""
    return 1 if _head_width(problem) == 64 else 0.5


def _head_width(problem: Problem) -> int:
    return max(tile_width(problem.key), tile_width(problem.value))


def _has_wide_heads(problem: Problem) -> bool:
    """Shared memory then holds only narrow tiles of keys, and a group's registers only one result."""
    return _head_width(problem) > 128


def _options(sharing: int) -> dict[str, int]:
    return {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS[sharing]}


def _widest_tiles(problem: Problem) -> tuple[int, int]:
    """Of queries and of keys. A wide tile would compute the hidden neighbours of a smaller block."""
    if problem.offsets is not None and problem.key.shape[2] <= _SHORT_SEQUENCE * problem.offsets.sequences:
        return _NARROW, _NARROW
    size_q, size_kv = problem.blocks.size if problem.blocks else (_WIDE, _WIDE)
    return _NARROW if size_q % _WIDE else _WIDE, _NARROW if size_kv % _WIDE else _WIDE
