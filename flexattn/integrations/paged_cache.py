"""transformers' continuous batching, on the paged call.

transformers has no registry for this. It lets only its own kernels through, by their names, and hands any other a copy
of each request's keys. So `register` wraps three of its functions, which act as before for every other model.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn import masks
from flexattn.api.attention import flex_attention_paged, flex_attention_varlen

#: The keyword that takes a `Step` from the cache's update to the attention of the same layer
STEP = "flexattn_step"


class Pages(NamedTuple):
    """Where one kind of layer has this step's keys. A slot counts tokens through the whole cache."""

    size: int
    table: Tensor
    lengths: Tensor
    new_slots: Tensor


class Step(NamedTuple):
    """What a layer's attention needs besides its arguments."""

    window: int | None  # how many keys a query sees, its own included
    cache: tuple[Tensor, ...] = ()  # as the paged call takes it. Without it, the layer was handed all its keys
    new: tuple[Tensor, ...] = ()  # with it, the keys and values that it was handed


@functools.cache
def register() -> None:
    """A version of transformers that lacks one of these refuses "flexattn" for continuous batching by itself."""
    with contextlib.suppress(ImportError, AttributeError):
        from transformers.generation.continuous_batching import cache, continuous_api, initialization

        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (cache.PagedAttentionCache, "update", _update),
            (initialization, "ensure_block_table_is_available", _keep_block_table),
            *((module, "is_flash_attention_requested", _needs_no_mask) for module in (initialization, continuous_api)),
        ]
        for owner, name, wrapped in [(x, name, _wrap(getattr(x, name), wrapper)) for x, name, wrapper in wrappers]:
            setattr(owner, name, wrapped)


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _is_ours(config: Any) -> bool:
    return bool(config._attn_implementation == "flexattn")


def _needs_no_mask(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """By this question those two modules let a kernel through, and turn on CUDA graphs for it."""
    name = args[0]._attn_implementation if args else kwargs.get("requested_attention_implementation")
    return (name == "flexattn" and "version" not in kwargs) or original(*args, **kwargs)


def _keep_block_table(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """Without the table, the host lists the slot of every cached token at every step."""
    from transformers.generation.continuous_batching import cache

    is_table = lambda kind: cache.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
    if not (_is_ours(config) and all(map(is_table, cache.group_layers_by_attn_type(config)))):
        original(config, *args, **kwargs)


def _update(original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
    return _write(original, cache, *args, **kwargs) if _is_ours(cache.config) else original(cache, *args, **kwargs)


def _write(
    update: Callable[..., Any], cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
) -> Any:
    """Stores a layer's new (1, Hkv, tokens, D) keys and values, and leaves a `Step` among its keywords."""
    allocator = cache.layer_to_allocator[layer_idx]
    window = getattr(allocator, "sliding_window", None)
    has_past = kwargs.get("block_table") is not None or kwargs["read_index"][allocator.index].numel() > 0
    # A window's cache is a ring, in which a chunk overwrites keys that it needs. A latent one holds no keys.
    if not has_past or (window is not None and kwargs["max_length_q"] > 1) or allocator.rows_per_token != 2:
        kwargs[STEP] = Step(window)
        return update(cache, key_states, value_states, layer_idx, kwargs)
    if layer_idx == allocator.layer_indices[0]:
        allocator._flexattn_pages = _pages_of(allocator, kwargs)
    pages, views = allocator._flexattn_pages, allocator._kv_page_views[layer_idx]
    for view, states in zip(views, (key_states, value_states), strict=True):
        view.flatten(0, 1).index_copy_(0, pages.new_slots, states[0].transpose(0, 1))
    caches = (view.view(-1, pages.size, *view.shape[2:]) for view in views)
    kwargs[STEP] = Step(window, (*caches, pages.table, pages.lengths), (key_states, value_states))
    return key_states, value_states


def _pages_of(allocator: Any, kwargs: dict[str, Any]) -> Pages:
    """Nothing here reads a value on the host. The requests that pad a batch have no keys."""
    offsets, size = kwargs["cu_seq_lens_k"][allocator.layer_type], allocator.tokens_per_page
    lengths = offsets.diff()
    if kwargs.get("block_table") is not None:  # each request has one new token
        table, last = kwargs["block_table"][allocator.index], (lengths.long() - 1).clamp(min=0)
        page = table.gather(1, last[:, None] // size)[:, 0].long()
        new_slots = torch.where((lengths > 0) & (page >= 0), page * size + last % size, allocator.write_trash_index)
        return Pages(size, table, lengths, new_slots)
    slots, new_slots = kwargs["read_index"][allocator.index], kwargs["write_index"][allocator.index]
    is_ring = hasattr(allocator, "sliding_window")
    size = 1 if is_ring else size  # a ring starts anywhere
    positions = torch.arange(0, kwargs["max_length_k"][allocator.layer_type], size, device=offsets.device)
    firsts = slots[(offsets[:-1, None] + positions).clamp(max=len(slots) - 1)]
    if is_ring:
        firsts = torch.where(firsts == allocator.sentinel_index, new_slots[: len(lengths), None], firsts)
    return Pages(size, firsts // size, lengths, new_slots)


def attend(step: Step, query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Any, Any], **keywords: Any) -> Tensor:
    """Takes (1, heads, tokens, D), and returns (1, tokens, H, Dv)."""
    mask_mod = masks.causal if step.window is None else masks.sliding_window(step.window - 1)
    keywords |= {"mask_mod": mask_mod, "enable_gqa": True, "align": "bottom_right"}
    queries = query[0].transpose(0, 1)
    if not step.cache:
        out = flex_attention_varlen(queries, key[0].transpose(0, 1), value[0].transpose(0, 1), *offsets, **keywords)
    elif key is step.new[0] and value is step.new[1]:
        out = flex_attention_paged(queries, *step.cache, cu_seqlens_q=offsets[0], **keywords)
    else:
        raise ValueError(
            "this model changes its keys or values after it has cached them, so flexattn cannot read them in place; "
            "for continuous batching, load it with another attn_implementation"
        )
    return out[None].contiguous()
