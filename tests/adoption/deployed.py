"""A model to package: documents with a learned bias and a sink, a step of decoding with a term, and a packed batch."""

import torch

import flexattn
from flexattn import masks, mods


class Deployed(torch.nn.Module):
    def forward(self, q, k, v, ids, table, sink, offsets, library=flexattn):
        bias, cap = mods.relative_bias(table), mods.soft_cap(3.5)
        score_mod = lambda s, b, h, q, kv: cap(bias(s + table[h, ids[kv]], b, h, q, kv), b, h, q, kv)
        documents = flexattn.and_masks(masks.causal, masks.documents(ids))
        term = lambda s, b, h, q, kv: s + (table[h, :12] * ((q - kv) // 7) / 50).tanh().mean()
        packed = [tensor[0].transpose(0, 1) for tensor in (q, k, v)]
        return (
            library.flex_attention(q, k, v, score_mod, mask_mod=documents, sink=sink),
            library.flex_attention(q[:, :, :1], k, v, term, mask_mod=masks.sliding_window(100), align="bottom_right"),
            library.flex_attention_varlen(*packed, offsets, offsets, mask_mod=masks.causal),
        )


def inputs(length, device, dtype):
    qkv = [torch.randn(2, 4, length, 64, dtype=dtype) for _ in range(3)]
    others = [torch.arange(length) // 70, torch.randn(4, 33), torch.randn(4), torch.tensor([0, 9, 9, length])]
    return tuple(tensor.to(device) for tensor in (*qkv, *others))


def package(example, path):
    length = torch.export.Dim("length", min=129, max=100_000)
    lengths = ({2: length}, {2: length}, {2: length}, {0: length}, None, None, None)
    with torch.no_grad():
        program = torch.export.export(Deployed(), example, dynamic_shapes=lengths)
        return torch._inductor.aoti_compile_and_package(program, package_path=str(path))
