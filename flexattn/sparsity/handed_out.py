"""Lists that a mask has derived for the user to read, and that count only once the user changes them."""

from collections.abc import Sequence

import torch

from flexattn import torch_private
from flexattn.sparsity import states
from flexattn.sparsity.stamps import Stamp, writes_go_unseen

Tensor = torch.Tensor


def cannot_look() -> bool:
    """Whether a write can only be found on the device."""
    return torch.compiler.is_compiling() or writes_go_unseen()


class HandedOut:
    """One side's four lists. The query side's `blocks` are the mask's, transposed."""

    def __init__(
        self, lists: states.Lists, blocks: Tensor, sources: Sequence[Tensor], was_assigned: bool = False
    ) -> None:
        """`sources` are the mask's tensors that the blocks come from."""
        self.lists, self.was_assigned = lists, was_assigned
        self._accept(blocks, sources)

    def _accept(self, blocks: Tensor, sources: Sequence[Tensor]) -> None:
        """The lists as they now are say `blocks`."""
        self.blocks = blocks
        self._stamps = None if self.was_assigned or cannot_look() else (self._stamp().seal(), Stamp(sources))

    def _stamp(self) -> Stamp:
        """With the versions, so that a write counts even if it changes nothing."""
        return Stamp([(tensor, torch_private.version(tensor)) for tensor in self.lists if tensor is not None])

    def with_list(self, position: int, tensor: Tensor | None) -> "HandedOut":
        lists = (*self.lists[:position], tensor, *self.lists[position + 1 :])
        return HandedOut(lists, self.blocks, (), was_assigned=True)

    def is_edited(self) -> bool:
        """As far as the host can tell."""
        if self.was_assigned or cannot_look():
            return self.was_assigned
        if self._stamps is None:  # a graph made them
            return bool(self.differs())
        return not self._stamp().matches(self._stamps[0])

    def listed(self) -> Tensor:
        return states.from_lists(self.lists, self.blocks.shape[-1])

    def differs(self) -> Tensor:
        return (self.listed() != self.blocks).any()

    def follow(self, blocks: Tensor, sources: Sequence[Tensor]) -> None:
        """Bring the lists up to date in place, since the user may hold them, unless a graph finds them edited."""
        if not cannot_look() and self._stamps is not None and Stamp(sources).matches(self._stamps[1]):
            return
        edited = self.differs()
        for own, new in zip(self.lists, states.as_lists(blocks), strict=True):
            if own is not None and new is not None:
                own.copy_(torch.where(edited, own, new))
        self._accept(torch.where(edited, self.blocks, blocks), sources)


def lists_of(blocks: Tensor, has_full: bool) -> states.Lists:
    if torch.compiler.is_compiling():
        lists = states.as_lists(blocks)
    else:
        with torch.inference_mode(False):  # or they would have no version
            lists = states.as_lists(blocks)
    return lists if has_full else (*lists[:2], None, None)
