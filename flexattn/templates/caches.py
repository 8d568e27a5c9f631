"""Describes a call's keys and values as `common.pages` takes them."""

from typing import Any

import torch

from flexattn.compiler.target import Target
from flexattn.runtime.launcher import Literal
from flexattn.sparsity.states import count_blocks
from flexattn.templates.common.pages import PAGES_AT_ONCE
from flexattn.templates.problem import Problem
from flexattn.templates.row_passes import strided


def has_float8(target: Target) -> bool:
    return target.nvidia and target.capability >= (8, 9)


def page_checks(problem: Problem) -> int:
    """The programs that `check_pages` takes."""
    table = problem.extras.page_table
    return 0 if table is None else table.shape[0] * count_blocks(table.shape[1], PAGES_AT_ONCE.value)


def cache_arguments(problem: Problem) -> dict[str, Any]:
    extras, target, (pages, _, page_size, _) = problem.extras, problem.target, problem.key.shape
    page_table = extras.page_table
    if page_table is not None and page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    arguments = {
        "pages": () if page_table is None else (page_table, page_table.stride(0), pages, Literal(page_size)),
        "scales": tuple(() if x is None else (x, x.stride(0)) for x in (extras.k_scale, extras.v_scale)),
    }
    for name, cache in (("key", problem.key), ("value", problem.value)):
        readable = cache.view(torch.uint8) if cache.element_size() == 1 and not has_float8(target) else cache
        arguments[name] = strided(readable, problem.is_packed and page_table is None)
    return arguments


def is_latent(key: Any, value: Any) -> bool:
    """Whether one `Buffer` is the other's leading columns."""
    same_layout = all(a == b or size == 1 for a, b, size in zip(key.stride(), value.stride(), value.shape, strict=True))
    return bool(key.start == value.start and same_layout and value.shape[3] <= key.shape[3])
