"""A few small shapes whose every tile overhangs, for `compute-sanitizer`."""

import itertools

import torch

from flexattn import create_block_mask, flex_attention

if __name__ == "__main__":
    for backend, (q_len, kv_len) in itertools.product(("HOPPER", "TRITON"), ((1, 129), (131, 67), (250, 257))):
        shapes = ((2, 2, q_len, 80), (2, 1, kv_len, 80), (2, 1, kv_len, 40))
        q, k, v = (torch.randn(shape).to("cuda", torch.bfloat16).requires_grad_() for shape in shapes)
        flags, table = (torch.rand(kv_len) < 0.7).cuda(), torch.randn(2, 50).cuda().requires_grad_()
        mask_mod = lambda b, h, q, kv, flags=flags: flags[kv] & (q >= kv)
        mask = create_block_mask(mask_mod, None, None, q_len, kv_len, BLOCK_SIZE=48, align="bottom_right")
        score_mod = lambda s, b, h, q, kv, table=table: s * table[h, kv] + table[h, q - kv]  # mostly out of range
        out = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, kernel_options={"BACKEND": backend})
        out.sum().backward()
        print(backend, q_len, kv_len, all(tensor.grad.isfinite().all() for tensor in (q, k, v, table)))
