"""A program's own rows in `step`."""

from typing import Any, NamedTuple

from flexattn.templates.common.pages import head_scale
from flexattn.templates.common.records import record
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM
from flexattn.templates.common.scores import Positions, steady_terms
from flexattn.templates.decoding.float8 import even_columns_first, is_in_pairs
from flexattn.templates.decoding.layouts import LEFT, TALL, WARPS
from flexattn.templates.decoding.splits import column_pointers, rows_at, with_heads
from flexattn.templates.decoding.tiles import PRODUCT_ROWS, OwnRows
from flexattn.templates.hopper.ring import FOR_WGMMA
from flexattn.triton_private import fence_async_shared, gl, gluon

_AS_LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))


@record
class Task(NamedTuple):
    """From which any group of warps can find them. Like a `Source`, it is built where it is passed."""

    query: Any
    scales: Any  # the keys' and the values'
    share: Any
    site: Any
    sizes: Any


@gluon.jit
def own_rows(task, context, ROWS: gl.constexpr, LAYOUT: gl.constexpr, MODS):
    """Returns `OwnRows`, `HeadRows`, and the site with their heads. A short tile's queries are yet to be `arranged`."""
    rows = rows_at(gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), task.share, task.site, task.sizes, ROWS)
    queries, site = load_queries(task, ROWS), with_heads(task.site, rows.h[:, None])
    q = Positions(rows.q[:, None], rows.q[:, None], gl.zeros_like(rows.q)[:, None])
    terms = steady_terms(q, site, context, MODS, False)
    return OwnRows(terms, q, queries, head_scale(task.scales[0], task.share.kv_h)), rows, site


@gluon.jit
def load_queries(task, ROWS: gl.constexpr):
    """With padding."""
    offsets = gl.arange(0, max(ROWS, PRODUCT_ROWS), gl.SliceLayout(1, _AS_LOADED))
    rows = rows_at(offsets, task.share, task.site, task.sizes, ROWS)
    columns = gl.arange(0, task.query[PADDED_DIM], gl.SliceLayout(0, _AS_LOADED))
    wanted = rows.real[:, None] & (columns < task.query[HEAD_DIM])[None, :]
    queries = gl.load(column_pointers(task.query, task.share.q_slab, rows.q, rows.h, columns), mask=wanted, other=0.0)
    if ROWS == TALL:
        queries = gl.allocate_shared_memory(queries.dtype, queries.shape, FOR_WGMMA, queries)
        fence_async_shared()
    return queries


@gluon.jit
def arranged(own, key):
    """As a product takes them. That waits for the queries, so it comes after the first keys are asked for."""
    queries = gl.convert_layout(even_columns_first(own.queries) if is_in_pairs(key) else own.queries, LEFT)
    return OwnRows(own.terms, own.q, queries, own.k_scale)
