"""attention-gym's masks and mods, with its imports of PyTorch's flex module redirected and nothing else changed."""

import builtins
import importlib
from unittest import mock

import pytest
import torch

import flexattn
from tests.judge import causal, check, on

LENGTH = 64


@pytest.fixture(scope="module")
def gym():
    original = builtins.__import__

    def redirected(name, scope=None, *rest, **named):
        if name == "torch.nn.attention.flex_attention" and (scope or {}).get("__name__", "").startswith("attn_gym"):
            return flexattn
        return original(name, scope, *rest, **named)

    with mock.patch.object(builtins, "__import__", redirected):
        package = importlib.import_module("attn_gym")
    assert package.masks.causal.BlockMask is flexattn.BlockMask
    return package


def mask_mods(masks, tensor):
    offsets, sizes = tensor([0, 20, 21, 45, 64]), tensor([16, 3, 16, 9])
    tree = masks.build_tree_ancestor_matrix([-1, *(node // 2 for node in range(LENGTH - 1))], offsets.device)
    return {
        "causal_mask": (),
        "batchify_mask_mod": (causal, 16),
        "generate_block_diffusion_mask": (32, 8),
        "generate_dilated_sliding_window": (12, 3),
        "generate_doc_mask_mod": (causal, offsets),
        "generate_packed_causal_doc_mask_mod": (offsets,),
        "generate_vision_cross_attention_mask_mod": (tensor([[0, 30], [10, 64], [40, 50], [0, 5]]), 16),
        "generate_global_sliding_window": (5, tensor(torch.arange(LENGTH) % 13 == 0)),
        "generate_jetspec_training_mask_mod": (16, 8),
        "generate_jetspec_tree_causal_mask_mod": (0, tree),
        "generate_natten": (8, 8, 3, 3),
        "generate_tiled_natten": (8, 8, 3, 3, 4, 4),
        "generate_morton_natten": (8, 8, 3, 3),
        "generate_prefix_lm_mask": (20,),
        "generate_shared_prefix_mask_mod": (offsets, tensor([0, 0, 0, 3])),
        "generate_sliding_window": (9,),
        "generate_sta_mask_mod_2d": ((8, 8), (6, 6), (2, 2)),
        "generate_sta_mask_mod_3d": ((4, 4, 4), (2, 2, 2), (2, 2, 2)),
        "generate_spatial_head_mask_mod": (4, 5, 12, 2, True, 4),
        "generate_temporal_head_mask_mod": (4, 5, 12, 2),
        "generate_vsa_mask_mod": (tensor(torch.rand(2, 2, 4, 4).argsort()[..., :2]), 16, sizes),
    }


def test_masks(gym):
    backend = on("cpu")
    cases = mask_mods(gym.masks, backend.tensor)
    assert {name for name in vars(gym.masks) if name.startswith("generate_")} <= set(cases)
    for name, arguments in cases.items():
        mask_mod = getattr(gym.masks, name)(*arguments) if arguments else getattr(gym.masks, name)
        check(backend.qkv(2, 2, LENGTH), block_mask=backend.mask(mask_mod, LENGTH, batch=2, heads=2, BLOCK_SIZE=16))


def test_masks_that_it_lists_itself(gym):
    qkv, chosen = on("cpu").qkv(2, 2, LENGTH), torch.rand(2, 2, 4, 4).argsort()[..., :2].int()
    for separate in (True, False):
        mask = gym.masks.causal.create_causal_block_mask_fast(2, 2, LENGTH, LENGTH, torch.device("cpu"), 16, separate)
        check(qkv, block_mask=mask, truth={"block_mask": None, "mask_mod": causal})
    sizes = torch.tensor([16, 3, 16, 9])
    truth = {"block_mask": None, "mask_mod": gym.masks.generate_vsa_mask_mod(chosen, 16, sizes)}
    check(qkv, block_mask=gym.masks.create_vsa_block_mask(chosen, 16, 4, sizes), truth=truth)


def test_mods(gym):
    backend, mods = on("cpu"), gym.mods
    graph = torch.rand(2, LENGTH, LENGTH) < 0.05
    paths = mods.shortest_path_edge_types(graph, torch.randint(3, graph.shape), 2)
    spatial, edges, rotary = backend.learnable(2, 6), backend.learnable(2, 2, 3), backend.learnable(2, 2, LENGTH, 4)
    cases = {
        "generate_activation_score_mod": ((), []),
        "generate_alibi_bias": ((2,), []),
        "generate_graphormer_spatial_bias": ((spatial, mods.shortest_path_distances(graph, 4)), [spatial]),
        "generate_graphormer_edge_bias": ((edges, *paths), [edges]),
        "generate_mla_rope_score_mod": ((rotary, rotary[:, :1], 2), [rotary]),
        "generate_sandwich_bias": ((2, LENGTH), []),
        "generate_tanh_softcap": ((3,), []),
    }
    assert {name for name in vars(mods) if name.startswith("generate_")} == set(cases)
    for name, (arguments, learnable) in cases.items():
        check(backend.qkv(2, 2, LENGTH), getattr(mods, name)(*arguments), mask_mod=causal, learnable=learnable)


def test_its_custom_operator_is_refused_by_name(gym):
    with pytest.raises(flexattn.ModError, match=r"softcapping.py:\d+: `approx::tanh` is not supported"):
        flexattn.flex_attention(*on("cpu").qkv(), gym.mods.generate_tanh_softcap(3, approx=True))
