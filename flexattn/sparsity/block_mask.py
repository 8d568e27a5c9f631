"""`BlockMask`: which blocks of the attention matrix are hidden, partial or full, and the mod for the partial ones."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from flexattn import torch_private
from flexattn.errors import require
from flexattn.sparsity import display, for_pytorch, slicing, states, storage
from flexattn.sparsity.base_mask import MaskMod, Settings
from flexattn.sparsity.builds import GIVEN, UNSETTLED
from flexattn.sparsity.handed_out import HandedOut, cannot_look, lists_of
from flexattn.sparsity.sizes import as_lengths, as_pair
from flexattn.sparsity.states import Lists, count_blocks
from flexattn.torch_private import Reader, pytree

#: How many fields that only steer PyTorch's kernels the installed release has in `as_tuple`.
_STEERING_FIELDS = sum(name.startswith("dq_") for name in inspect.signature(TorchBlockMask).parameters)

_DISAGREEMENT = "the mask's q_ lists were edited, and list other blocks than its kv_ lists; edit those too"


def noop_mask(batch: torch.Tensor, head: torch.Tensor, token_q: torch.Tensor, token_kv: torch.Tensor) -> torch.Tensor:
    """The `mask_mod` that hides nothing."""
    return batch.new_ones((), dtype=torch.bool)


class _Assignable(property):
    """Under torch 2.11, Dynamo would skip an ordinary property's setter. It does run a `__set__` in Python."""

    def __init__(self, read: Callable[..., Any], assign: Callable[..., None]) -> None:
        super().__init__(read, assign)
        self.assign = assign

    def __set__(self, mask: Any, value: Any) -> None:
        self.assign(mask, value)


_assignable: Callable[..., Any] = _Assignable  # so that a field can have its value's type


def _list(side: str, position: int) -> Any:
    return _Assignable(
        lambda mask: mask._read_list(side, position), lambda mask, tensor: mask._assign_list(side, position, tensor)
    )


class BlockMask(storage.StorableMask, TorchBlockMask):
    """A block-sparse mask. Make one with `create_block_mask`, `from_kv_blocks` or `from_block_map`.

    A pair is visible if its block is listed as full, or is listed as partial and `mask_mod` is true there. A built
    mask follows its mod, until you assign or write to its lists, or assign its `mask_mod`.
    """

    _FIELDS = ("_lists", "_handed_out", "_separates_full", "_has_q_lists", "_seq_lengths", "kv_block_sizes")

    # It holds one byte a block, or a block map, which is the user's own bool tensor, or else the user's lists.
    _states: torch.Tensor | None
    _lists: Lists
    _handed_out: dict[str, HandedOut]  # by side, "kv" or "q". Copies share the dict, so it is replaced and not changed.
    _separates_full = True
    _sliced_from: tuple[BlockMask, tuple[Any, ...]] | None = None  # if it is some queries of that, with all keys
    _has_q_lists: bool
    _seq_lengths: tuple[int, int]
    BLOCK_SIZE: tuple[int, int]
    align: str | None  # None: as the call says
    kv_block_sizes: torch.Tensor | None

    kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices = (_list("kv", position) for position in range(4))
    q_num_blocks, q_indices, full_q_num_blocks, full_q_indices = (_list("q", position) for position in range(4))
    dq_write_order = dq_write_order_full = dq_kv_order = dq_kv_order_spt = None

    def __init__(
        self,
        seq_lengths: tuple[int, int],
        kv_num_blocks: torch.Tensor,
        kv_indices: torch.Tensor,
        full_kv_num_blocks: torch.Tensor | None,
        full_kv_indices: torch.Tensor | None,
        q_num_blocks: torch.Tensor | None,
        q_indices: torch.Tensor | None,
        full_q_num_blocks: torch.Tensor | None,
        full_q_indices: torch.Tensor | None,
        BLOCK_SIZE: tuple[int, int] = (128, 128),
        mask_mod: MaskMod = noop_mask,
        *,
        dq_write_order: torch.Tensor | None = None,
        dq_write_order_full: torch.Tensor | None = None,
        dq_kv_order: torch.Tensor | None = None,
        dq_kv_order_spt: bool | None = None,
    ) -> None:
        """The query-side lists are derived from the key-side ones, and the `dq_` arguments are ignored."""
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        states.check_shapes(lists)
        lengths, size = as_lengths(seq_lengths), as_pair(BLOCK_SIZE)
        self._fill(None, lists, lengths, size, mask_mod, has_q_lists=q_indices is not None)

    def _fill(
        self,
        block_states: torch.Tensor | None,
        lists: Lists,
        seq_lengths: tuple[int, int],
        block_size: tuple[int, int],
        mask_mod: MaskMod,
        align: str | None = None,
        open_dimensions: tuple[bool, bool] = (False, False),
        has_q_lists: bool = True,
        kv_block_sizes: torch.Tensor | None = None,
    ) -> None:
        self._set_states(block_states, GIVEN)
        self._lists, self._handed_out, self.kv_block_sizes = lists, {}, kv_block_sizes
        self._seq_lengths, self.BLOCK_SIZE, self._mask_mod = (seq_lengths[0], seq_lengths[1]), block_size, mask_mod
        self.align, self._open, self._has_q_lists = align, open_dimensions, has_q_lists

    @classmethod
    def _assemble(cls, *fields: Any, **named_fields: Any) -> BlockMask:
        mask = object.__new__(cls)
        mask._fill(*fields, **named_fields)
        return mask

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: torch.Tensor,
        kv_indices: torch.Tensor,
        full_kv_num_blocks: torch.Tensor | None = None,
        full_kv_indices: torch.Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, int] = 128,
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
        compute_q_blocks: bool = True,
        *,
        dq_write_order: torch.Tensor | None = None,
        dq_write_order_full: torch.Tensor | None = None,
        dq_kv_order: torch.Tensor | bool | None = None,
    ) -> BlockMask:
        """A mask from lists of blocks, in any order. They are not copied: each call reads them as they then are."""
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        states.check_shapes(lists)
        size = as_pair(BLOCK_SIZE)
        if seq_lengths is None:
            seq_lengths = (kv_indices.shape[-2] * size[0], kv_indices.shape[-1] * size[1])
        mod = noop_mask if mask_mod is None else mask_mod
        return cls._assemble(None, lists, as_lengths(seq_lengths), size, mod, has_q_lists=compute_q_blocks)

    @classmethod
    def from_block_map(
        cls,
        block_map: torch.Tensor,
        BLOCK_SIZE: int | tuple[int, int] = 128,
        *,
        kv_block_sizes: torch.Tensor | None = None,
        mask_mod: MaskMod | None = None,
        seq_lengths: tuple[int, int] | None = None,
    ) -> BlockMask:
        """A mask from one bool a block. The tensors are not copied: each call reads them as they then are.

        Args:
            block_map: (B or 1, H or 1, query blocks, key blocks), true where a block is visible.
            BLOCK_SIZE: The queries and keys in a block. Multiples of 64 cost only their own pairs.
            kv_block_sizes: (key blocks,): how many leading keys of each block are real. The rest may hold anything.
            mask_mod: Hides pairs within the visible blocks.
            seq_lengths: By default every block is whole.
        """
        size = as_pair(BLOCK_SIZE)
        states.check_map(block_map, kv_block_sizes)
        rows, columns = block_map.shape[2:]
        seq_lengths = (rows * size[0], columns * size[1]) if seq_lengths is None else as_lengths(seq_lengths)
        if count_blocks(seq_lengths[0], size[0]) != rows or count_blocks(seq_lengths[1], size[1]) != columns:
            raise ValueError(
                f"block_map has {(rows, columns)} blocks, but seq_lengths {seq_lengths} make "
                f"{tuple(map(count_blocks, seq_lengths, size))} of size {size}"
            )
        mod = noop_mask if mask_mod is None else mask_mod
        return cls._assemble(block_map, (), seq_lengths, size, mod, kv_block_sizes=kv_block_sizes)

    def _assign_mask_mod(self, mask_mod: MaskMod) -> None:
        if self._origin[0] != GIVEN[0] or any(self._open):
            self._set_states(self._up_to_date()._states, GIVEN)
        self._mask_mod, self._open = mask_mod, (False, False)

    def _assign_seq_lengths(self, lengths: tuple[int, int]) -> None:
        self._settle()
        lengths, shift = as_lengths(lengths), self._shift()
        if lengths == self._seq_lengths:
            return
        if self._origin[0] != GIVEN[0] or self.align is not None:
            moves = self.align == "bottom_right" and lengths[1] - lengths[0] != shift
            grows = lengths[0] > self._seq_lengths[0] or lengths[1] > self._seq_lengths[1]
        else:  # the blocks are the user's, who may use more of the last one
            moves, grows = False, self._states is not None and self._block_counts(lengths)[1] > self._states.shape[3]
        if (moves or grows) and not self._may_change():
            raise ValueError(
                f"these blocks are for lengths {self._seq_lengths}, and do not hold for {lengths}; "
                "build a mask for the new lengths"
            )
        blocks = None if self._states is None else self._resized(lengths)
        self._set_states(blocks, UNSETTLED if self._may_change() else self._origin)
        self._seq_lengths, self._handed_out = lengths, {}

    def _read_mask_mod(self) -> MaskMod:
        """PyTorch's context parallelism builds its masks from the mod alone."""
        return for_pytorch.whole_mod(self) if torch_private.mask_reader() is Reader.CONTEXT else self._mask_mod

    mask_mod: MaskMod = _assignable(_read_mask_mod, _assign_mask_mod)
    seq_lengths: tuple[int, int] = _assignable(lambda mask: mask._seq_lengths, _assign_seq_lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._rows_shape()[:-1], *self._seq_lengths)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """The percentage of blocks that are hidden."""
        return 100 * (states.stored(self._block_states()) == states.HIDDEN).float().mean().item()

    def to_dense(self) -> torch.Tensor:
        """One int32 a block: 1 if it is partial or full."""
        return (self._block_states() != states.HIDDEN).to(torch.int32)

    def to_string(self, grid_size: int | tuple[int, int] = (20, 20), limit: int = 4) -> str:
        """A picture of the first `limit` heads, in at most `grid_size` cells each; -1 gives a cell to every block."""
        return display.draw(self.to_dense(), grid_size, limit)

    def plot(self, b: int = 0, h: int = 0, ax: Any = None) -> Any:
        """Draw the blocks of one batch entry and head, on new matplotlib axes or on `ax`, and return the axes."""
        blocks = self._block_states()
        blocks = blocks[(None,) * (4 - blocks.ndim)]
        chosen = blocks[b if blocks.shape[0] > 1 else 0, h if blocks.shape[1] > 1 else 0]
        return display.plot(chosen, self.BLOCK_SIZE, self._seq_lengths, ax)

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows. Without matplotlib it shows the `repr`."""
        return display.png(lambda ax: self.plot(ax=ax)) if self.numel() else None

    def __str__(self) -> str:
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%,\n{self.to_string().rstrip()}\n)"

    def __repr__(self) -> str:
        name = getattr(self._mask_mod, "__name__", type(self._mask_mod).__name__)
        return (
            f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}, sparsity={self.sparsity():.2f}%, "
            f"align={self.align!r}, mask_mod={name})"
        )

    def as_tuple(self, flatten: bool = True) -> tuple[Any, ...]:
        """The fields in the order of the installed PyTorch's `BlockMask.as_tuple`, and with its meaning."""
        is_only_read = torch.compiler.is_compiling() or torch_private.mask_reader() is not None
        if (is_only_read and self._states is not None) or for_pytorch.differs(self):
            return self.to_torch().as_tuple(flatten)  # type: ignore[call-overload]
        lists = (*self._lists_of("kv"), *self._lists_of("q"), *[None] * _STEERING_FIELDS)
        if flatten:
            return (*self._seq_lengths, *lists, *self.BLOCK_SIZE, self._mask_mod)
        return (self._seq_lengths, *lists, self.BLOCK_SIZE, self._mask_mod)

    def to_torch(self) -> TorchBlockMask:
        """The same mask for PyTorch's own `flex_attention`."""
        return for_pytorch.converted(self)

    def __getitem__(self, index: Any) -> BlockMask:
        """Choose batch entries, heads and query blocks, and then assign the result's `mask_mod`.

        `mask[:, :, queries, keys]`, with two slices, chooses tokens instead, and its result is ready for use.
        """
        keys = index if isinstance(index, tuple) else (index,)
        return (slicing.by_blocks if len(keys) <= len(self._rows_shape()) else slicing.by_tokens)(self, keys)

    def _flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return for_pytorch.flatten(self)

    def _flatten_with_keys(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        leaves, context = self._flatten()
        return tuple((pytree.SequenceKey(place), leaf) for place, leaf in enumerate(leaves)), context

    @classmethod
    def _unflatten(cls, leaves: Any, context: Any) -> Any:
        return for_pytorch.unflatten(cls, leaves, context)

    def _as_leaf(self) -> TorchBlockMask:
        return for_pytorch.as_leaf(self)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """The mask's upper left corner. That is the mask for the new lengths only if the mod ignores the lengths."""
        if self.align == "bottom_right" and new_kv_len - new_q_len != self._shift():
            raise ValueError("cropping would move a bottom_right mask's diagonal; build a mask for the new lengths")
        mask = self._copy()
        mask.seq_lengths = (new_q_len, new_kv_len)
        if mask._states is None:
            blocks = mask._resized(mask._seq_lengths)
            mask._lists, mask._has_q_lists = (), True
            mask._set_states(blocks[(None,) * (4 - blocks.ndim)], GIVEN)
        return mask

    def _parts(self) -> tuple[list[torch.Tensor], Settings]:
        """The tensors are the states, the map or the lists, and then any `kv_block_sizes`."""
        tensors = self._tensors() + ([] if self.kv_block_sizes is None else [self.kv_block_sizes])
        settings = {
            "format": 2 if self._is_map() or self.kv_block_sizes is not None else 1,
            "block_tensors": len(tensors),
            "seq_lengths": self._seq_lengths,
            "block_size": self.BLOCK_SIZE,
            "align": self.align,
            "open": self._open,
            "has_q_lists": self._has_q_lists,
        }
        return tensors, settings if self.kv_block_sizes is None else {**settings, "has_kv_block_sizes": True}

    def _restore(self, tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> None:
        blocks, key_counts = (tensors[:-1], tensors[-1]) if "has_kv_block_sizes" in settings else (tensors, None)
        block_states, lists = (blocks[0], ()) if len(blocks) == 1 else (None, (*blocks, None, None)[:4])
        lengths, size, is_open = (tuple(settings[name]) for name in ("seq_lengths", "block_size", "open"))
        fields: Any = (lengths, size, mask_mod, settings["align"], is_open, settings["has_q_lists"], key_counts)
        self._fill(block_states, lists, *fields)

    def _is_map(self) -> bool:
        return self._states is not None and self._states.dtype == torch.bool

    def _shown(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks if self._separates_full else states.on_stored(lambda own: own.clamp(max=states.PARTIAL), blocks)

    def _shift(self) -> int:
        return self._seq_lengths[1] - self._seq_lengths[0] if self.align == "bottom_right" else 0

    def _tensors(self) -> list[torch.Tensor]:
        """The states, or two or four lists."""
        return [tensor for tensor in self._lists if tensor is not None] if self._states is None else [self._states]

    def _rows_shape(self) -> tuple[int, ...]:
        return tuple(self._tensors()[0].shape[:3])

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> BlockMask:
        blocks, *lists = (None if tensor is None else function(tensor) for tensor in (self._states, *self._lists))
        rest = (self._seq_lengths, self.BLOCK_SIZE, self._mask_mod, self.align, (False, False), self._has_q_lists)
        return self._assemble(blocks, tuple(lists), *rest, self.kv_block_sizes)

    def _block_states(self) -> torch.Tensor:
        return self._for_call()._up_to_date()._own_states()

    def _own_states(self) -> torch.Tensor:
        blocks = self._resized(self._seq_lengths)
        return states.from_map(blocks, self._mask_mod is not noop_mask) if self._is_map() else blocks

    def _block_counts(self, lengths: tuple[int, int]) -> tuple[int, int]:
        return count_blocks(lengths[0], self.BLOCK_SIZE[0]), count_blocks(lengths[1], self.BLOCK_SIZE[1])

    def _resized(self, lengths: tuple[int, int]) -> torch.Tensor:
        """The states for these lengths, or a view of the map."""
        rows, columns = self._block_counts(lengths)
        if self._states is None:
            return states.from_lists(self._lists, columns)[..., :rows, :]
        if self._is_map():
            return self._states[..., :rows, :columns]
        more = (0, columns - self._states.shape[3], 0, rows - self._states.shape[2])
        return states.on_stored(lambda own: torch.nn.functional.pad(own, more), self._states)

    def _read_list(self, side: str, position: int) -> torch.Tensor | None:
        if (reader := torch_private.mask_reader()) is None:
            return self._lists_of(side)[position]
        return for_pytorch.list_for(reader, self, side, position)

    def _lists_of(self, side: str) -> Lists:
        if side == "q" and side in self._handed_out and self._handed_out[side].was_assigned:
            return self._handed_out[side].lists  # the others may be yet to follow
        if self._states is not None or side == "q":
            self._settle()
        if side == "kv" and self._states is None:
            return self._lists
        if side == "q" and not self._has_q_lists and side not in self._handed_out:
            return (None,) * 4
        now = self._up_to_date()
        blocks = now._own_states() if side == "kv" else now._own_states().mT
        if side in self._handed_out and self._handed_out[side].blocks.shape == blocks.shape:
            self._handed_out[side].follow(blocks, now._tensors())
        else:
            has_full = self._separates_full if self._states is not None else self._lists[2] is not None
            self._handed_out = {**self._handed_out, side: HandedOut(lists_of(blocks, has_full), blocks, now._tensors())}
        return self._handed_out[side].lists

    def _assign_list(self, side: str, position: int, tensor: torch.Tensor | None) -> None:
        if side == "kv":
            lists = self._lists_of(side)
            self._take_lists((*lists[:position], tensor, *lists[position + 1 :]))
        elif tensor is not None or self._has_q_lists:
            self._has_q_lists = True
            self._lists_of(side)
            self._handed_out = {**self._handed_out, side: self._handed_out[side].with_list(position, tensor)}

    def _take_lists(self, lists: Lists) -> None:
        """They are the truth from now on."""
        self._set_states(None, GIVEN)
        self._lists, self._open = lists, (False, False)
        self._handed_out = {side: held for side, held in self._handed_out.items() if side == "q"}

    def _settle(self) -> None:
        super()._settle()
        if not self._handed_out:
            return
        if "kv" in self._handed_out and self._handed_out["kv"].is_edited():
            self._take_lists(self._handed_out["kv"].lists)
        if "q" in self._handed_out and self._handed_out["q"].is_edited():
            self._take_query_lists(self._handed_out["q"])

    def _take_query_lists(self, held: HandedOut) -> None:
        """The key side is made from them, unless it is the user's too. Then the two must agree."""
        self._handed_out = {side: other for side, other in self._handed_out.items() if side == "kv"}
        if all(tensor is None for tensor in held.lists):
            self._has_q_lists = False
            return
        states.check_shapes(held.lists)
        rows, columns = self._block_counts(self._seq_lengths)
        listed = states.from_lists(held.lists, rows)[..., :columns, :]
        if self._states is not None:
            self._take_lists(states.as_lists(listed.mT))
        else:
            require(_agree(listed.mT, self._own_states()), _DISAGREEMENT)
        self._handed_out = {"q": HandedOut(held.lists, listed, self._tensors())}

    def _as_settled(self, query: torch.Tensor | None = None) -> BlockMask:
        """A graph cannot tell whether the lists that were read have been written to, so it finds out on the device."""
        if not self._handed_out or not cannot_look():
            return self
        slices = None if query is None else [max(x, y) for x, y in zip(query.shape[:2], self.shape, strict=False)]
        if self._states is None:
            held = self._handed_out["q"]
            require(~held.differs() | _agree(held.listed().mT, self._own_states()), _DISAGREEMENT)
            return self
        if self._origin[0] != GIVEN[0] or any(self._open):
            blocks = self._built_states(slices or self._states.shape[:2], (False, False) if slices else self._open)
        else:
            blocks = self._own_states()
        for side, held in [(side, self._handed_out[side]) for side in ("q", "kv") if side in self._handed_out]:
            blocks = torch.where(held.differs(), held.listed().mT if side == "q" else held.listed(), blocks)
        rest = (self.align, (False, False), True, self.kv_block_sizes)
        return self._assemble(blocks, (), self._seq_lengths, self.BLOCK_SIZE, self._mask_mod, *rest)


def _agree(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape[-2:] != second.shape[-2:]:
        raise ValueError(_DISAGREEMENT)
    return ((first == states.HIDDEN) == (second == states.HIDDEN)).all()


def adopt(mask: BlockMask | TorchBlockMask) -> BlockMask:
    if isinstance(mask, BlockMask):
        return mask
    if not isinstance(mask, TorchBlockMask):
        raise TypeError(
            f"block_mask must be a BlockMask, not a {type(mask).__name__}; make one with create_block_mask, "
            "or pass a function as mask_mod="
        )
    lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    return BlockMask.from_kv_blocks(*lists, mask.BLOCK_SIZE, mask.mask_mod, mask.seq_lengths)


storage.register(BlockMask)
