"""Random histories of a mask. A plain model says which pairs each mask should show, and never asks the mask."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, rule, run_state_machine_as_test
from torch.utils import _pytree as pytree

from flexattn import flex_attention, reference
from tests import expressions
from tests.judge import TOLERANCE, assert_near
from tests.test_block_mask import saved_and_loaded

BATCH, HEADS, LONGEST, BLOCK = 2, 2, 160, 64
sizes = st.sampled_from([20, 64, 100, 200])


@dataclasses.dataclass
class Inputs:
    ids: torch.Tensor
    ends: torch.Tensor
    reach: int

    def __call__(self, b, h, q, kv):
        return (self.ids[q] == self.ids[kv]) & (kv < self.ends[b]) & (q - kv < self.reach * (h + 1))

    def snapshot(self):
        return Inputs(self.ids.clone(), self.ends.clone(), self.reach)


@dataclasses.dataclass
class Entry:
    mask: object
    inputs: Inputs  # what its mod reads: the live ones, or a snapshot
    lengths: tuple
    follows: bool = True
    first_row: int = 0
    blocks: torch.Tensor | None = None  # (B, H, Lq, Lk): each pair's state, once the user has taken the blocks over

    def by_mod(self):
        b, h, q, kv = (at.to(self.inputs.ids.device) for at in expressions.positions(BATCH, HEADS, *self.lengths))
        return self.inputs(b, h, q + self.first_row, kv)

    def pairs(self):
        return self.by_mod() if self.blocks is None else (self.blocks == 2) | ((self.blocks == 1) & self.by_mod())

    def states(self):
        """Of a mask that has blocks for each entry and head."""
        if self.blocks is not None:
            return self.blocks
        pairs = torch.nn.functional.pad(self.by_mod(), (0, -self.lengths[1] % BLOCK, 0, -self.lengths[0] % BLOCK))
        counts = pairs.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).sum((3, 5))
        states = (counts > 0).int() + (counts == BLOCK**2)
        return states.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)[..., : self.lengths[0], : self.lengths[1]]


class Histories(RuleBasedStateMachine):
    entries = Bundle("entries")

    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.backend, self.made = backend, []
        self.inputs = Inputs(backend.tensor(torch.arange(LONGEST) // 64), backend.tensor([LONGEST, 70]), 200)

    def note(self, entry, **changes):
        self.made.append(dataclasses.replace(entry, **changes))
        return self.made[-1]

    @initialize(target=entries, size=st.sampled_from([None, 1, 2, 2]))
    def build(self, size):
        mask_mod = lambda b, h, q, kv, inputs=self.inputs: inputs(b, h, q, kv)
        mask = self.backend.mask(mask_mod, LONGEST, LONGEST, size, size, BLOCK_SIZE=BLOCK)
        return self.note(Entry(mask, self.inputs, (LONGEST, LONGEST)))

    @rule(size=sizes, in_place=st.booleans())
    def edit_documents(self, size, in_place):
        ids = self.backend.tensor(torch.arange(LONGEST) // size)
        self.inputs.ids = self.inputs.ids.copy_(ids) if in_place else ids

    @rule(end=sizes, reach=sizes)
    def edit_the_rest(self, end, reach):
        self.inputs.ends[1], self.inputs.reach = end, reach

    @rule(target=entries, entry=entries, how=st.sampled_from(["deepcopy", "copy", "pytree", "to"]))
    def copy_it(self, entry, how):
        if how != "deepcopy" and (entry.blocks is not None or entry.mask._handed_out):
            how = "deepcopy"  # a shallow copy shares its lists, as in PyTorch, which the model does not follow
        copiers = {"pytree": lambda mask: pytree.tree_map(lambda x: x, mask), "to": lambda m: m.to(self.backend.device)}
        return self.note(entry, mask=(copiers.get(how) or getattr(copy, how))(entry.mask))

    @rule(target=entries, entry=entries, how=st.sampled_from(["frozen", "saved", "moved"]))
    def fix_it(self, entry, how):
        mask = entry.mask.frozen() if how == "frozen" else saved_and_loaded(entry.mask)
        mask = mask.to("cpu").to(self.backend.device) if how == "moved" else mask
        return self.note(entry, mask=mask, inputs=entry.inputs.snapshot(), follows=False)

    @rule(entry=entries, name=st.sampled_from(["kv_indices", "full_kv_num_blocks", "q_num_blocks"]))
    def read_a_list(self, entry, name):
        assert getattr(entry.mask, name).numel()

    @rule(entry=entries)
    def hide_the_full_blocks(self, entry):
        if entry.mask.shape[:2] == (BATCH, HEADS):
            entry.blocks = entry.states() % 2
            entry.mask.full_kv_num_blocks.zero_()

    @rule(target=entries, entry=entries)
    def slice_it(self, entry):
        if entry.mask.shape[:2] != (BATCH, HEADS) or entry.lengths[0] <= BLOCK or entry.blocks is not None:
            return entry
        part, inputs = entry.mask[:, :, 1:], entry.inputs
        part.mask_mod = lambda b, h, q, kv: inputs(b, h, q + BLOCK, kv)
        lengths = (entry.lengths[0] - BLOCK, entry.lengths[1])
        return self.note(entry, mask=part, lengths=lengths, first_row=BLOCK, blocks=entry.states()[:, :, BLOCK:])

    @rule(target=entries, entry=consumes(entries), lengths=st.tuples(*[st.sampled_from([70, 128, LONGEST])] * 2))
    def resize(self, entry, lengths):
        if entry.follows and entry.blocks is None:
            entry.mask.seq_lengths = entry.lengths = lengths
        return entry

    @rule(entry=entries)
    def attend(self, entry):
        qkv, pairs = [tensor.detach() for tensor in self.backend.qkv(BATCH, HEADS, *entry.lengths)], entry.pairs()
        want = reference.flex_attention(*qkv, mask_mod=lambda b, h, q, kv: pairs[b, h, q, kv])
        assert_near(flex_attention(*qkv, block_mask=entry.mask), want, TOLERANCE[self.backend.dtype], 0, "out")

    def teardown(self):
        for entry in self.made[-3:]:
            self.attend(entry)


@pytest.mark.parametrize("number", range(2))
def test_random_histories(backend, number):
    examples = 1 if (backend.name, backend.device) == ("TRITON", "cpu") else 40
    options = settings(
        max_examples=examples,
        stateful_step_count=16,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(lambda: Histories(backend)), settings=options)
