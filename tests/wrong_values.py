"""Calls that are mistakes. `python -m tests.wrong_values BACKEND CASE ROUTE` makes one on a GPU, which it spoils."""

import sys

import torch

import flexattn
from flexattn import BlockMask, flex_attention, flex_attention_paged, flex_attention_varlen, masks
from tests.judge import Backend, captured, causal
from tests.paged import make_cache

#: Each gives a call, a tensor that it reads, and values for that tensor that make it a mistake.
CASES = {}


def case(message):
    """The message is a pattern for what the host or the device says."""
    return lambda make: CASES.setdefault(make.__name__, (make, message))


def dense(backend, length=200, **options):
    return [tensor.detach() for tensor in backend.qkv(1, 2, length, **options)]


def packed(backend):
    return [tensor[0].transpose(0, 1) for tensor in dense(backend)]


READ = "a mod reads index|_mod reads a tensor out of range"


@case(READ)
def index_by_key(backend):
    qkv, table, where = dense(backend), backend.tensor(torch.randn(5)), backend.tensor([0] * 200)
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: s + table[where[kv]]), where, [0] * 150 + [5] * 50


@case(READ)
def index_by_distance(backend):
    qkv, table, reach = dense(backend, 400), backend.tensor(torch.randn(41)), backend.tensor([40])
    window = lambda b, h, q, kv: (q >= kv) & (q - kv <= reach[0])
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: s + table[q - kv], mask_mod=window), reach, [41]


@case(READ)
def index_by_pair(backend):
    qkv, table, where = (
        dense(backend),
        backend.tensor(torch.randn(5)),
        backend.tensor(torch.full((200, 200), 9).triu(1)),
    )
    wrong = where.cpu().clone()
    wrong[170, 141] = -6
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: s + table[where[q, kv]], mask_mod=causal), where, wrong


@case(READ)
def index_by_score(backend):
    qkv, table, gain = dense(backend), backend.tensor(torch.randn(30)), backend.tensor([1.0])
    return lambda: flex_attention(*qkv, lambda s, *_: s + table[(s * gain[0]).long()]), gain, [100.0]


@case(READ)
def index_into_a_computed_vector(backend):
    qkv, where = dense(backend), backend.tensor([0, 1])
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: torch.stack([s, -s])[where[h]]), where, [0, 2]


@case(READ)
def index_in_decoding(backend):
    (q, k, v), table, first = dense(backend), backend.tensor(torch.randn(200)), backend.tensor([0])
    return lambda: flex_attention(q[:, :, :1], k, v, lambda s, b, h, q, kv: s + table[first[0] + kv]), first, [1]


@case(READ)
def index_in_a_packed_batch(backend):
    qkv, table, cu = packed(backend), backend.tensor(torch.randn(150)), backend.tensor([0, 100, 200])
    return lambda: flex_attention_varlen(*qkv, cu, cu, score_mod=lambda s, b, h, q, kv: s + table[kv]), cu, [0, 49, 200]


@case(READ)
def index_that_hides_a_pair(backend):
    qkv, flags, first = dense(backend), backend.tensor([True] * 200), backend.tensor([0])
    return lambda: flex_attention(*qkv, mask_mod=lambda b, h, q, kv: flags[first[0] + kv]), first, [72]


@case(READ)
def index_in_the_mod_of_a_block_map(backend):
    qkv, flags, shown = dense(backend, 256), backend.tensor([True] * 200), backend.tensor([[[[True, False]] * 2]])
    mask = BlockMask.from_block_map(shown, mask_mod=lambda b, h, q, kv: flags[kv])
    return lambda: flex_attention(*qkv, block_mask=mask), shown, [[[[True, False], [True, True]]]]


@case(READ)
def index_in_a_paged_mask(backend):
    query, cache, flags = dense(backend, 1)[0], make_cache(backend, [40]), backend.tensor([True] * 39)
    cache[3].fill_(39)
    return lambda: flex_attention_paged(query, *cache, mask_mod=lambda b, h, q, kv: flags[kv]), cache[3], [40]


DIVISION = "mod divides an integer by 0"


@case(DIVISION)
def divisor_by_head(backend):
    qkv, widths = dense(backend), backend.tensor([3, 5])
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: s * (kv // widths[h] % 2)), widths, [3, 0]


@case(DIVISION)
def divisor_by_score(backend):
    qkv, least = dense(backend), backend.tensor([1])
    return lambda: flex_attention(*qkv, lambda s, b, h, q, kv: s + q % (s.abs().long() + least[0]) / 9), least, [0]


@case(DIVISION)
def divisor_in_decoding(backend):
    (q, k, v), widths = dense(backend), backend.tensor([3, 5])
    return lambda: flex_attention(q[:, :, :1], k, v, lambda s, b, h, q, kv: s + kv % widths[h]), widths, [3, 0]


@case(DIVISION)
def divisor_in_a_mask(backend):
    qkv, steps = dense(backend), backend.tensor([2] * 200)
    return lambda: flex_attention(*qkv, mask_mod=lambda b, h, q, kv: (q - kv) % steps[q] == 0), steps, [2] * 199 + [0]


def with_offsets(backend, wrong, **keywords):
    qkv, cu = packed(backend), backend.tensor([0, 120, 200], torch.int32)
    return lambda: flex_attention_varlen(*qkv, cu, cu, **keywords), cu, wrong


@case("must never decrease")
def lengths_for_offsets(backend):
    return with_offsets(backend, [120, 50, 30], mask_mod=causal)


@case("must lie within")
def offsets_that_overrun(backend):
    return with_offsets(backend, [0, 120, 201])


@case("leaves? .*room")
def sequence_beyond_its_slot(backend):
    return with_offsets(backend, [0, 121, 200], cu_seqlens_k_padded=backend.tensor([0, 120, 200]))


@case("block_mask was built for")
def mask_for_other_offsets(backend):
    cu = backend.tensor([0, 120, 200], torch.int32)
    return with_offsets(backend, [0, 80, 200], block_mask=flexattn.create_varlen_block_mask(causal, cu, cu, 200, 200))


@case("page_table.*cache")
def page_beyond_the_cache(backend):
    query, cache = dense(backend, 1)[0], make_cache(backend, [40])
    call = lambda: flex_attention_paged(query, *cache, mask_mod=masks.sliding_window(3))
    return call, cache[2], [[9, 0, 1, 2, 3]]


@case("kv_lens.*room")
def length_beyond_the_table(backend):
    query, (k, v, table, lengths) = dense(backend, 1)[0], make_cache(backend, [48])
    return lambda: flex_attention_paged(query, k, v, table[:, :3], lengths), lengths, [49]


@case("page_table.*cache")
def page_beyond_the_cache_in_a_prefill(backend):
    query, cache = dense(backend, 130)[0], make_cache(backend, [40])
    return lambda: flex_attention_paged(query, *cache), cache[2], [[9, 0, 1, 2, 3]]


@case("kv_lens.*room")
def length_beyond_the_table_in_a_prefill(backend):
    query, (k, v, table, lengths) = dense(backend, 130)[0], make_cache(backend, [48])
    return lambda: flex_attention_paged(query, k, v, table[:, :3], lengths), lengths, [49]


@case(READ)
def index_in_a_paged_prefill(backend):
    query, cache, bias = dense(backend, 130)[0], make_cache(backend, [40]), backend.tensor([1.0] * 39)
    cache[3].fill_(39)
    return lambda: flex_attention_paged(query, *cache, score_mod=lambda s, b, h, q, kv: s + bias[kv]), cache[3], [40]


def with_lists(backend):
    qkv, counts, indices = dense(backend, 100), backend.tensor([2]), backend.tensor([[0, -1]])
    mask = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(100, 100))
    return lambda: flex_attention(*qkv, block_mask=mask), counts, indices


@case("kv_indices lists")
def block_beyond_the_keys(backend):
    return *with_lists(backend)[::2], [[0, 5]]


@case("kv_num_blocks")
def count_beyond_the_list(backend):
    return *with_lists(backend)[:2], [3]


@case("kv_block_sizes")
def size_beyond_the_block(backend):
    qkv, sizes = dense(backend, 64), backend.tensor([64])
    mask = BlockMask.from_block_map(backend.tensor([[[[True]]]]), 64, kv_block_sizes=sizes)
    return lambda: flex_attention(*qkv, block_mask=mask), sizes, [65]


def with_chosen_keys(backend, **keywords):
    (q, k, v), lists = dense(backend, 50), backend.tensor([[[[0, -1, 4]]]])
    return lambda: flex_attention(q[:, :, :1], k, v, key_indices=lists, **keywords), lists


@case("key_indices holds")
def chosen_block_beyond_the_keys(backend):
    return *with_chosen_keys(backend, key_block_size=12), [[[[0, 5, 4]]]]


@case("key_indices holds")
def chosen_key_that_wraps_in_32_bits(backend):
    return *with_chosen_keys(backend), [[[[0, -(2**32), 4]]]]


@case("key_indices holds")
def chosen_key_of_another_sequence(backend):
    (q, k, v), lists = packed(backend), backend.tensor([[[99]], [[99]]])
    cu_q, cu_k = backend.tensor([0, 1, 2]), backend.tensor([0, 100, 200])
    return lambda: flex_attention_varlen(q[:2], k, v, cu_q, cu_k, key_indices=lists), lists, [[[100]], [[99]]]


@case("key_indices holds")
def chosen_key_where_there_are_none(backend):
    (q, k, v), lists = dense(backend, 1, kv_len=0), backend.tensor([[[[-1]]]])
    return lambda: flex_attention(q, k, v, key_indices=lists), lists, [[[[0]]]]


@case(READ)
def index_at_a_chosen_key(backend):
    table = backend.tensor(torch.randn(5))
    return *with_chosen_keys(backend, score_mod=lambda s, b, h, q, kv: s + table[kv]), [[[[0, 5, 4]]]]


@case(READ)
def index_that_hides_a_chosen_key(backend):
    flags = backend.tensor([True] * 5)
    return *with_chosen_keys(backend, mask_mod=lambda b, h, q, kv: flags[kv]), [[[[0, 5, 4]]]]


@case("the cache.* room")
def step_beyond_the_cache(backend):
    (q, k, v), ends = (tensor.transpose(1, 2).contiguous() for tensor in dense(backend, 32)), backend.tensor([32])
    return lambda: flexattn.flash_attn_with_kvcache(q[:, :1], k, v, cache_seqlens=ends), ends, [33]


@case("different lengths")
def values_at_other_offsets(backend):
    qkv, offsets = packed(backend), [backend.tensor([0, 120, 200]) for _ in range(3)]
    nested = [torch.nested.nested_tensor_from_jagged(x, at).transpose(1, 2) for x, at in zip(qkv, offsets, strict=True)]
    return lambda: flex_attention(*nested).values(), offsets[2], [0, 100, 200]


@case("behind PyTorch's back")
def write_that_no_version_shows(backend):
    qkv, ids = dense(backend), backend.tensor([0] * 200)
    mask = backend.mask(masks.documents(ids), 200)
    return lambda: flex_attention(*qkv, block_mask=mask), ids.data, [0] * 199 + [1]


def spoil(tensor, values):
    tensor.copy_(torch.as_tensor(values))


def main(name, chosen, route):
    call, tensor, wrong = CASES[chosen][0](Backend(name, "cuda", torch.float16))
    call = torch.compile(call, fullgraph=True, dynamic=False) if route == "compiled" else call
    call = captured(call)[0].replay if route == "graph" else call
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    print("right values pass", flush=True)
    spoil(tensor, wrong)
    torch.cuda.set_sync_debug_mode("error")
    call()
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
