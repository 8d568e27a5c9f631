"""`BlockMask`: which blocks of the attention matrix are hidden, partial or full, and the mod for the partial ones."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from flexattn.sparsity import display, states, storage
from flexattn.sparsity.states import Lists, count_blocks
from flexattn.sparsity.storage import MaskMod, Settings, unassigned_mask_mod

#: How many fields that only steer PyTorch's kernels the installed release has in `as_tuple`.
_STEERING_FIELDS = sum(name.startswith("dq_") for name in inspect.signature(TorchBlockMask).parameters)


def noop_mask(batch: torch.Tensor, head: torch.Tensor, token_q: torch.Tensor, token_kv: torch.Tensor) -> torch.Tensor:
    """The `mask_mod` that hides nothing."""
    return batch.new_ones((), dtype=torch.bool)


def as_pair(block_size: int | tuple[int, int]) -> tuple[int, int]:
    sizes = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"BLOCK_SIZE must be a positive int or a pair of them, not {block_size!r}")
    return operator.index(sizes[0]), operator.index(sizes[1])


def _kv_list(position: int) -> Any:
    def assign(mask: BlockMask, tensor: torch.Tensor | None) -> None:
        lists = mask._handed_out_lists()
        mask._lists = (*lists[:position], tensor, *lists[position + 1 :])

    return property(lambda mask: mask._handed_out_lists()[position], assign)


def _q_list(position: int) -> Any:
    return property(lambda mask: mask._transposed_lists()[position])


class BlockMask(storage.StorableMask):
    """A block-sparse mask. Make one with `create_block_mask`, `from_kv_blocks` or `from_block_map`.

    A pair is visible if its block is listed as full, or is listed as partial and `mask_mod` is true there.
    """

    # A built mask holds one byte a block, which nobody else can change, so its work lists are kept. Once its index
    # lists have been handed out they may be written to: from then on they are the mask, and each call reads them.
    # A block map is the user's own bool tensor, which stands in for the states.
    _states: torch.Tensor | None
    _lists: Lists
    _open: tuple[bool, bool]  # B and H were None: if the mod reads b or h, each call builds the blocks
    _has_q_lists: bool
    _seq_lengths: tuple[int, int]
    BLOCK_SIZE: tuple[int, int]
    align: str | None  # None: as the call says
    kv_block_sizes: torch.Tensor | None

    kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices = (_kv_list(position) for position in range(4))
    q_num_blocks, q_indices, full_q_num_blocks, full_q_indices = (_q_list(position) for position in range(4))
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
        """The query-side lists are always derived from the key-side ones, and the `dq_` arguments are ignored."""
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        states.check_shapes(lists)
        self._fill(None, lists, seq_lengths, as_pair(BLOCK_SIZE), mask_mod, has_q_lists=q_indices is not None)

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
        self._states, self._lists, self._plans, self.kv_block_sizes = block_states, lists, {}, kv_block_sizes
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
        return cls._assemble(None, lists, seq_lengths, size, mod, has_q_lists=compute_q_blocks)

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
        if seq_lengths is None:
            seq_lengths = (rows * size[0], columns * size[1])
        elif count_blocks(seq_lengths[0], size[0]) != rows or count_blocks(seq_lengths[1], size[1]) != columns:
            raise ValueError(
                f"block_map has {(rows, columns)} blocks, but seq_lengths {seq_lengths} make "
                f"{tuple(map(count_blocks, seq_lengths, size))} of size {size}"
            )
        mod = noop_mask if mask_mod is None else mask_mod
        return cls._assemble(block_map, (), seq_lengths, size, mod, kv_block_sizes=kv_block_sizes)

    @property
    def mask_mod(self) -> MaskMod:
        return self._mask_mod

    @mask_mod.setter
    def mask_mod(self, mask_mod: MaskMod) -> None:
        self._mask_mod, self._open = mask_mod, (False, False)

    @property
    def seq_lengths(self) -> tuple[int, int]:
        return self._seq_lengths

    @seq_lengths.setter
    def seq_lengths(self, lengths: tuple[int, int]) -> None:
        if self._states is not None:
            self._states = self._resized(lengths)
        self._seq_lengths, self._plans = (lengths[0], lengths[1]), {}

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
        """The fields in the order of the installed PyTorch's `BlockMask.as_tuple`."""
        lists = (*self._handed_out_lists(), *self._transposed_lists(), *[None] * _STEERING_FIELDS)
        if flatten:
            return (*self._seq_lengths, *lists, *self.BLOCK_SIZE, self._mask_mod)
        return (self._seq_lengths, *lists, self.BLOCK_SIZE, self._mask_mod)

    def to_torch(self) -> TorchBlockMask:
        """The same mask for PyTorch's own `flex_attention`."""
        mask_mod, shift, counts, width = self._mask_mod, self._shift(), self.kv_block_sizes, self.BLOCK_SIZE[1]
        shifted = (lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx + shift, kv_idx)) if shift else mask_mod
        blocks, whole = self._block_states(), shifted
        if counts is not None:
            blocks = states.demote_short(blocks, counts, width)
            whole = lambda b, h, q, kv: (kv % width < counts[kv // width]) & shifted(b, h, q, kv)
        fields: Any = (*states.as_lists(blocks), *states.as_lists(blocks.mT), self.BLOCK_SIZE, whole)
        return TorchBlockMask(self._seq_lengths, *fields)

    def __getitem__(self, index: Any) -> BlockMask:
        """Choose batch entries, heads and query blocks. Assign the result's `mask_mod` before using it."""
        rows = self._rows_shape()
        keys = index if isinstance(index, tuple) else (index,)
        if len(keys) > len(rows):
            raise IndexError("a BlockMask is indexed by batch entry, head and query block, and by nothing more")
        keys = tuple(_keeping_dimension(key, size) for key, size in zip(keys, rows, strict=False))

        def choose(tensor: torch.Tensor) -> torch.Tensor:
            for dimension, key in enumerate(keys):
                tensor = tensor[(slice(None),) * dimension + (key,)]
            return tensor

        part = self._map(choose)
        q_len, kv_len = self._seq_lengths
        if len(keys) == len(rows):
            chosen = part._rows_shape()[-1]
            has_last = rows[-1] - 1 in range(rows[-1])[keys[-1]][-1:] if isinstance(keys[-1], slice) else rows[-1] == 1
            q_len = chosen * self.BLOCK_SIZE[0] - (rows[-1] * self.BLOCK_SIZE[0] - q_len if has_last else 0)
        part._seq_lengths, part.align, part.mask_mod = (q_len, kv_len), None, unassigned_mask_mod
        return part

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """The mask's upper left corner. That is the mask for the new lengths only if the mod ignores the lengths."""
        if self.align == "bottom_right" and new_kv_len - new_q_len != self._shift():
            raise ValueError("cropping would move a bottom_right mask's diagonal; build a mask for the new lengths")
        lengths = (new_q_len, new_kv_len)
        blocks = self._resized(lengths)
        rest = (self.BLOCK_SIZE, self._mask_mod, self.align, self._open, True, self.kv_block_sizes)
        return self._assemble(blocks[(None,) * (4 - blocks.ndim)], (), lengths, *rest)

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

    def _kept_plans(self) -> dict[Any, Any] | None:
        """None if the user holds any of the mask's tensors."""
        return None if self._states is None or self._is_map() or self.kv_block_sizes is not None else self._plans

    def _shift(self) -> int:
        return self._seq_lengths[1] - self._seq_lengths[0] if self.align == "bottom_right" else 0

    def _tensors(self) -> list[torch.Tensor]:
        """The states, or two or four lists."""
        return [tensor for tensor in (self._states, *self._lists) if tensor is not None]

    def _rows_shape(self) -> tuple[int, ...]:
        return tuple(self._tensors()[0].shape[:3])

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> BlockMask:
        blocks, *lists = (None if tensor is None else function(tensor) for tensor in (self._states, *self._lists))
        rest = (self._seq_lengths, self.BLOCK_SIZE, self._mask_mod, self.align, self._open, self._has_q_lists)
        return self._assemble(blocks, tuple(lists), *rest, self.kv_block_sizes)

    def _block_states(self) -> torch.Tensor:
        blocks = self._resized(self._seq_lengths)
        return states.from_map(blocks, self._mask_mod is not noop_mask) if self._is_map() else blocks

    def _resized(self, lengths: tuple[int, int]) -> torch.Tensor:
        """The states for these lengths, or a view of the map."""
        rows, columns = count_blocks(lengths[0], self.BLOCK_SIZE[0]), count_blocks(lengths[1], self.BLOCK_SIZE[1])
        if self._states is None:
            return states.from_lists(self._lists, columns)[..., :rows, :]
        if self._is_map():
            return self._states[..., :rows, :columns]
        more = columns - self._states.shape[-1]
        return states.on_stored(lambda own: torch.nn.functional.pad(own[..., :rows, :], (0, more)), self._states)

    def _handed_out_lists(self) -> Lists:
        if self._states is not None:
            self._lists = states.as_lists(self._block_states() if self._is_map() else self._states)
            self._states, self._plans = None, {}
        return self._lists

    def _transposed_lists(self) -> Lists:
        if not self._has_q_lists:
            return (None,) * 4
        lists = states.as_lists(self._block_states().mT)
        return (*lists[:2], None, None) if self._states is None and self._lists[2] is None else lists


def _keeping_dimension(key: Any, size: int) -> Any:
    if isinstance(key, int):
        if not -size <= key < size:
            raise IndexError(f"index {key} is out of range for a BlockMask dimension of size {size}")
        return slice(key % size, key % size + 1)
    return key.reshape(-1) if isinstance(key, torch.Tensor) else key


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
