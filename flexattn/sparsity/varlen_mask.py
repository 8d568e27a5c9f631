"""`VarlenBlockMask`: the blocks of each sequence of a packed batch."""

from collections.abc import Sequence

import torch

from flexattn.sparsity import offsets, storage
from flexattn.sparsity.base_mask import MaskMod, Settings
from flexattn.sparsity.block_mask import BlockMask
from flexattn.sparsity.builds import GIVEN, UNSETTLED
from flexattn.sparsity.states import HIDDEN


class VarlenBlockMask(storage.StorableMask):
    """Made by `create_varlen_block_mask`. Blocks are counted from each sequence's start, so padding does not matter."""

    _states: torch.Tensor  # see `offsets.split_states`
    _FIELDS = ("_built_for", "seq_lengths")
    _built_for: Sequence[torch.Tensor]  # its own copies of cu_seqlens_q and cu_seqlens_k
    seq_lengths: tuple[int, int]  # total_q and total_k
    BLOCK_SIZE: tuple[int, int]
    align: str
    kv_block_sizes = None

    @property
    def mask_mod(self) -> MaskMod:
        return self._mask_mod

    @property
    def sequences(self) -> int:
        return self._built_for[0].shape[0] - 1

    def __getitem__(self, sequence: int) -> BlockMask:
        """The mask of one sequence alone. This waits for the device."""
        number, spans, mask_mod = range(self.sequences)[sequence], self._spans(), self._mask_mod
        states = offsets.split_states(self._up_to_date()._states, spans, self.BLOCK_SIZE)[number].clone()
        own_mod: MaskMod = lambda b, h, q_idx, kv_idx: mask_mod(b.new_full((), number), h, q_idx, kv_idx)
        mask = BlockMask._assemble(states, (), spans[number].lengths, self.BLOCK_SIZE, own_mod, self.align, self._open)
        mask._origin = UNSETTLED if self._may_change() else self._origin
        return mask

    def sparsity(self) -> float:
        """The percentage of the sequences' blocks that are hidden. This waits for the device."""
        blocks = self._up_to_date()._states
        matrices = offsets.split_states(blocks, self._spans(), self.BLOCK_SIZE)
        count = sum(states.shape[2:].numel() for states in matrices)
        return 100 * (blocks[..., :count] == HIDDEN).float().mean().item() if count else 0.0

    def __repr__(self) -> str:
        return (
            f"VarlenBlockMask(sequences={self.sequences}, seq_lengths={self.seq_lengths}, "
            f"BLOCK_SIZE={self.BLOCK_SIZE}, sparsity={self.sparsity():.2f}%, align={self.align!r})"
        )

    def _spans(self) -> list[offsets.Span]:
        return offsets.read_spans(offsets.Offsets(*self._built_for), *self.seq_lengths)

    def _tensors(self) -> list[torch.Tensor]:
        return [self._states, *self._built_for]

    def _parts(self) -> tuple[list[torch.Tensor], Settings]:
        shape = {"seq_lengths": self.seq_lengths, "block_size": self.BLOCK_SIZE}
        return self._tensors(), {"format": 2, "block_tensors": 3, **shape, "align": self.align, "open": self._open}

    def _restore(self, tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> None:
        self._set_states(tensors[0], GIVEN)
        self._built_for, self._mask_mod = tuple(tensors[1:]), mask_mod
        self.seq_lengths, self.BLOCK_SIZE = tuple(settings["seq_lengths"]), tuple(settings["block_size"])
        self.align, self._open = settings["align"], tuple(settings["open"])


storage.register(VarlenBlockMask)
