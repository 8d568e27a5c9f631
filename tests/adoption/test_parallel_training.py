"""PyTorch's own pipelining, context parallelism, DDP and FSDP2 train a small model with a document mask."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.experimental import _attention as context
from torch.distributed.tensor.parallel import parallelize_module

import flexattn
from flexattn import masks
from flexattn.runtime import ops
from tests.adoption.ranks import Ranks
from tests.judge import assert_near

BATCH, LENGTH = 4, 256


@pytest.fixture(scope="module")
def ranks():
    yield (started := Ranks(2))
    started.stop()


class Attention(nn.Module):
    function = staticmethod(flexattn.flex_attention)

    def forward(self, query, key, value, block_mask):
        return self.function(query, key, value, block_mask=block_mask)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.attention = nn.Linear(16, 48, dtype=torch.float64), Attention()

    def forward(self, tokens, mask):
        q, k, v = self.project(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return tokens + self.attention(q, k, v, mask).transpose(1, 2).flatten(2)


def problem(batch=BATCH):
    ids = torch.arange(LENGTH) // torch.tensor([[40], [100], [150], [256]])
    mask_mod = flexattn.and_masks(masks.causal, masks.documents(ids))
    tokens, targets = torch.randn(2, BATCH, LENGTH, 16, dtype=torch.float64)
    return tokens, targets, flexattn.create_block_mask(mask_mod, batch, None, LENGTH, LENGTH, "cpu")


def loss_of(out, targets):
    return (out - targets).square().mean()


def train(parameters, step):
    optimiser = torch.optim.SGD(parameters, lr=0.5)
    for _ in range(2):
        optimiser.zero_grad()
        step()
        optimiser.step()


def alone(layers, tokens, targets, mask):
    """The layers after training in one process, on the reference."""
    layers = copy.deepcopy(nn.ModuleList(layers))

    def step():
        out = tokens
        for layer in layers:
            layer.attention.function = flexattn.reference.flex_attention
            out = layer(out, mask)
        loss_of(out, targets).backward()

    train(layers.parameters(), step)
    return layers


def assert_trained_alike(layer, want):
    for ours, exact in zip(layer.parameters(), want.parameters(), strict=True):
        whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in (ours, ours.grad)]
        assert_near(whole[0], exact, 1e-10, 0, "a weight")
        assert_near(whole[1], exact.grad, 1e-10, 0, "a gradient")


def _pipeline():
    layers, (tokens, targets, mask), rank = [Layer(), Layer()], problem(), dist.get_rank()
    want = alone(layers, tokens, targets, mask)[rank]
    schedule = ScheduleGPipe(PipelineStage(layers[rank], rank, 2, torch.device("cpu")), 2, loss_of)
    step = lambda: schedule.step(target=targets, mask=mask) if rank else schedule.step(tokens, mask=mask)
    train(layers[rank].parameters(), step)
    assert_trained_alike(layers[rank], want)


def test_a_pipeline_of_two_stages(ranks):
    ranks.run(_pipeline)


@torch.compiler.set_stance("force_eager")  # PyTorch compiles its mask builder, for which a CPU needs a C++ compiler
def _context_parallelism(kind):
    layer, (tokens, targets, mask), mesh = Layer(), problem(), init_device_mesh("cpu", (2,))
    if kind == "map":
        sizes = torch.tensor([64, 9, 64, 30])
        mask = flexattn.BlockMask.from_block_map(torch.rand(BATCH, 1, 4, 4) < 0.7, 64, kv_block_sizes=sizes)
    (want,) = alone([layer], tokens, targets, mask)
    flex = context._ContextParallel(seq_dim=2, attention_type=context._ContextParallel.AttentionType.FLEX)
    parallelize_module(layer.attention, mesh, flex)
    balancer = context._HeadTailLoadBalancer(LENGTH, 2, "cpu")
    own, own_targets, own_mask = context._context_parallel_shard(mesh, [tokens, targets, mask], [1, 1, 2], balancer)
    model = nn.parallel.DistributedDataParallel(layer)
    train(model.parameters(), lambda: loss_of(model(own, own_mask), own_targets).backward())
    assert_trained_alike(layer, want)
    with pytest.raises(ValueError, match="build it with the batch size"):
        context._context_parallel_shard(mesh, [tokens, problem(None)[2]], [1, 2])


@pytest.mark.parametrize("kind", ["documents", "map"])
def test_pytorchs_context_parallelism(ranks, kind):
    ranks.run(_context_parallelism, kind)


def _wrapped(wrapper):
    layer, (tokens, targets, mask), builds = Layer(), problem(), []
    (want,) = alone([layer], tokens, targets, mask)
    mesh = init_device_mesh("cpu", (2,))
    model = nn.parallel.DistributedDataParallel(layer) if wrapper == "DDP" else fully_shard(layer, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "classify_blocks", lambda *args: builds.append(args))
        train(model.parameters(), lambda: loss_of(model(tokens.clone().requires_grad_(), mask), targets).backward())
    assert_trained_alike(layer, want)
    assert not builds and not mask._handed_out and mask._is_its_mod()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_wrapper_leaves_the_mask_as_it_was(ranks, wrapper):
    ranks.run(_wrapped, wrapper)
