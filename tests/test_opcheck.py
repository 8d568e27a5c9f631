"""PyTorch's own checks of the operators: their schemas, fake kernels, autograd kernels and compilation."""

import pytest
import torch

from flexattn import attention_weights, flex_attention, flex_attention_paged, flex_attention_varlen, masks, mods
from flexattn.torch_private import TorchDispatchMode
from tests.judge import listed_causal


class Calls(TorchDispatchMode):
    """The first call of each of the library's operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "flexattn":
            self.arguments.setdefault(func, args)
        return func(*args, **(kwargs or {}))


def dense(target):
    table, sink, ids = target.learnable(2, 9), target.learnable(2), target.tensor(torch.arange(70) // 30)
    given = {"mask_mod": masks.documents(ids), "sink": sink, "dropout_p": 0.2, "deterministic": True}
    flex_attention(*target.qkv(1, 2, 70), mods.relative_bias(table), **given).sum().backward()
    return {"attention", "attention_backward", "classify_blocks"}


def packed(target):
    offsets, qkv = target.tensor(torch.tensor([0, 30, 70])), [x[0].transpose(0, 1) for x in target.qkv(1, 2, 70)]
    flex_attention_varlen(*qkv, offsets, offsets, mask_mod=listed_causal, deterministic=True).sum().backward()
    return {"attention", "attention_backward", "classify_blocks"}


@torch.no_grad()
def paged(target):
    query, key, value = target.qkv(1, 2, 32)
    caches = [cache[0].transpose(0, 1).unflatten(0, (2, 16)) for cache in (key, value)]
    flex_attention_paged(query[:, :, :1], *caches, *map(target.tensor, (torch.tensor([[1, 0]]), torch.tensor([20]))))
    return {"attention"}


def weights(target):
    attention_weights(*target.qkv(1, 2, 20)[:2], mods.soft_cap(5.0), mask_mod=masks.causal)
    return {"attention_weights"}


def chosen(target):
    qkv, lists = target.qkv(1, 2, 9), target.tensor(torch.randint(-1, 3, (1, 1, 9, 2)))
    flex_attention(*qkv, key_indices=lists, key_block_size=3, deterministic=True).sum().backward()
    attention_weights(*qkv[:2], key_indices=lists, key_block_size=3)
    return {"attention", "attention_backward", "attention_weights"}


def second_derivatives(target):
    (q, k, v), table = target.qkv(1, 2, 20), target.learnable(2, 9)
    out = flex_attention(q, k, v, mods.relative_bias(table), sink=target.learnable(2), deterministic=True)
    sum(x.square().sum() for x in torch.autograd.grad(out.sum(), (q, table), create_graph=True)).backward()
    return {"attention", "attention_backward", "attention_tangent", "attention_hessian"}


@pytest.mark.parametrize("form", [dense, packed, paged, weights, chosen, second_derivatives])
def test_opcheck(target, form):
    with Calls() as calls:
        expected = form(target)
    assert {op.name().removeprefix("flexattn::") for op in calls.arguments} == expected
    for op, arguments in calls.arguments.items():
        learns = form is not paged and op is torch.ops.flexattn.attention.default
        leaf = lambda tensor, learns=learns: tensor.detach().requires_grad_(learns and tensor.is_floating_point())
        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments))
