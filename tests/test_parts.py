"""What one rank of a sharded call computes, on each backend. `tests/adoption` has the communication."""

import pytest
import torch

from flexattn import flex_attention
from flexattn.api.preparation import Keywords, prepare
from flexattn.distributed.part import Parts
from tests.judge import TOLERANCE, assert_near, seeded


@pytest.mark.parametrize("built", [False, True])
def test_a_part_gives_its_share_of_the_whole(backend, built):
    q, k, v = backend.qkv(2, 3, 150, 170)
    table, sink = backend.learnable(3, 170), backend.learnable(3)
    mask_mod = lambda b, h, q, kv: (q >= kv) & (q - kv < 40 + 30 * b + 9 * h)
    mask = backend.mask(mask_mod, 150, 170, 2, 3, BLOCK_SIZE=64, align="bottom_right")
    call = {"block_mask": mask} if built else {"mask_mod": mask_mod, "align": "bottom_right"}
    call |= {"score_mod": lambda s, b, h, q, kv: s + table[h, q - kv], "sink": sink, "dropout_p": 0.2}
    whole = seeded(flex_attention)(q, k, v, **call)[1:, 1:, 85:140]
    parts = Parts(seeded(prepare)(q, k, v, Keywords(**call))[0], entries=(1, 2), heads=(1, 3), shift=20, groups=())
    part = parts.attend(q[1:, 1:, 85:140], k[1:, 1:], v[1:, 1:], first_row=85)[0]
    grad = torch.randn_like(whole)
    got, want = ([out, *torch.autograd.grad(out, (q, k, v, table, sink), grad)] for out in (part, whole))
    for name, ours, expected in zip(("out", "dq", "dk", "dv", "table", "sink"), got, want, strict=True):
        assert_near(ours, expected, TOLERANCE[backend.dtype], 0, name)
