"""`batch_invariant=True`: a row's bits follow from its own sequence and the mods."""

import dataclasses
import itertools
import random

import pytest
import torch

import flexattn
from flexattn import flex_attention, flex_attention_paged, flex_attention_varlen, masks, mods, or_masks
from flexattn.runtime import ops, spec
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, on
from tests.packed import cumulative
from tests.paged import check_paged, judge_paged, make_cache, queries

CPU = on("cpu")
INVARIANT = {"batch_invariant": True, "enable_gqa": True, "return_lse": True, "align": "bottom_right"}
FORWARD = {"FORCE_USE_FLEX_ATTENTION": True}


@dataclasses.dataclass
class Tokens:
    """One sequence: (length, heads, head dim) each."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def chunk(self, start, end):
        """What a step has that brings these tokens."""
        return Tokens(self.q[start:end], self.k[:end], self.v[:end])


def draw(backend, q_len, kv_len, heads=(4, 2), dim=16, dtype=None):
    shapes = [(q_len, heads[0], dim), *[(kv_len, heads[1], dim)] * 2]
    return Tokens(*(queries(backend, *shape, dtype=dtype) for shape in shapes))


def sides(batch):
    return [[getattr(tokens, name) for tokens in batch] for name in "qkv"]


def dense(batch, attention=flex_attention, **keywords):
    """These three return each sequence's (queries, heads, Dv) output and (heads, queries) lse."""
    out, lse = attention(*(torch.stack(side).transpose(1, 2) for side in sides(batch)), **keywords)
    return list(zip(out.transpose(1, 2), lse, strict=True))


def by_sequence(batch, out, lse):
    lengths = [len(tokens.q) for tokens in batch]
    return list(zip(out.split(lengths), lse.split(lengths, 1), strict=True))


def packed(batch, **keywords):
    offsets = [cumulative(on(batch[0].q.device.type), map(len, side)) for side in sides(batch)[:2]]
    return by_sequence(batch, *flex_attention_varlen(*map(torch.cat, sides(batch)), *offsets, **keywords))


def paged(batch, page_size=16, attention=flex_attention_paged, **keywords):
    backend, (q, k, v) = on(batch[0].q.device.type, batch[0].k.dtype), sides(batch)
    dims = k[0].shape[2], v[0].shape[2]
    *caches, table, lengths = make_cache(backend, list(map(len, k)), page_size, k[0].shape[1], dims)
    for (cache, side), b in itertools.product(zip(caches, (k, v), strict=True), range(len(batch))):
        at = torch.arange(len(side[b]), device=table.device)
        cache[table[b, at // page_size], at % page_size] = side[b]
    offsets = cumulative(backend, map(len, q))
    return by_sequence(batch, *attention(torch.cat(q), *caches, table, lengths, cu_seqlens_q=offsets, **keywords))


def same_bits(got, whole, start, end):
    wanted = (whole[0][start:end], whole[1][:, start:end])
    return all(torch.equal(*(x.contiguous().view(torch.uint8) for x in pair)) for pair in zip(got, wanted, strict=True))


def models(backend, length):
    """A score_mod, a mask and a sink each. The second has a term that an ordinary dense call would put in a table."""
    slopes, table = mods.alibi_slopes(4, backend.device), backend.learnable(4, 33).detach()
    alibi, cap, window = mods.alibi(slopes), mods.soft_cap(5.0), masks.sliding_window(length // 2)
    return {
        "window": {"score_mod": lambda s, *at: alibi(cap(s, *at), *at), "mask_mod": window, "sink": slopes * 3},
        "listed": {
            "score_mod": lambda s, b, h, q, kv: s + table[h, (q - kv).clamp(0, 32)] - (1 + (q - kv).abs()).log(),
            "mask_mod": or_masks(window, lambda b, h, q, kv: (kv < 3 + h) & (kv <= q)),
        },
    }


def some_call(chooser, backend, own, shape):
    """A random layout and batch, as a function of the keywords that returns the results of `own`."""
    layout, count = chooser.choice([dense, packed, paged, paged]), chooser.randrange(3)
    lengths = [(chooser.choice([0, 1, 3, 20]), chooser.randrange(20, 700)) for _ in range(count)]
    batch = [draw(backend, *((len(own.q), len(own.k)) if layout is dense else pair), **shape) for pair in lengths]
    batch.insert(place := chooser.randrange(count + 1), own)
    steering = {"kernel_options": chooser.choice([None, {"SPLIT_KV": 1}, {"SPLIT_KV": 4, "BLOCK_N": 32}, FORWARD])}
    steering |= {"page_size": chooser.choice([1, 16, 528])} if layout is paged else {}
    return lambda keywords: layout(batch, **keywords, **steering)[place]


@pytest.mark.parametrize("model", ["window", "listed"])
def test_every_way_to_a_row_gives_the_same_bits(backend, model):
    """It also shows that these sizes tell the default mode apart."""
    is_interpreted = (backend.name, backend.device) == ("TRITON", "cpu")
    length, calls = (1100, 5) if is_interpreted else (1100, 24) if backend.device == "cpu" else (20_000, 24)
    shape = {"dim": 128, "dtype": torch.bfloat16} if backend.device == "cuda" else {}
    shape |= {"dtype": torch.float16} if is_interpreted else {}
    keywords, first = models(backend, length)[model] | INVARIANT, length - 40 if is_interpreted else 0
    ordinary, tokens = keywords | {"batch_invariant": False}, draw(backend, length, length, **shape)
    whole, usual = (dense([tokens.chunk(first, length)], **given)[0] for given in (keywords, ordinary))
    assert_near(whole[0], usual[0].double(), 2 * TOLERANCE[tokens.q.dtype], 0, "out")
    chooser, default_differs = random.Random(model), False
    for _ in range(calls):
        start = chooser.randrange(first, length)
        end = min(start + chooser.choice([1, 1, 4, 19, 300]), length)
        call = some_call(chooser, backend, tokens.chunk(start, end), shape)
        assert same_bits(call(keywords), whole, start - first, end - first), (start, end)
        default_differs = default_differs or not same_bits(call(ordinary), usual, start - first, end - first)
    assert default_differs


def test_keys_whose_chunks_have_doubled_twice(backend, monkeypatch):
    """In the interpreter chunks are made small, so that a short sequence's do."""
    length = 270_000 if backend.device == "cuda" else 40_000
    if (backend.name, backend.device) == ("TRITON", "cpu"):
        from flexattn.templates.common import invariance

        monkeypatch.setattr(invariance.CHUNK_KEYS, "value", 64)
        monkeypatch.setattr(invariance.DOUBLING, "value", 2)
        length = 1000
    tokens = draw(backend, 2, length, heads=(2, 1))
    keywords = {"mask_mod": masks.sliding_window(length * 6 // 7), **INVARIANT}
    whole = dense([tokens], **keywords, kernel_options={"SPLIT_KV": 1})[0]
    step = Tokens(tokens.q[:1], tokens.k[:-1], tokens.v[:-1])
    assert same_bits(paged([step], **keywords, kernel_options={"SPLIT_KV": 8})[0], whole, 0, 1)
    for layout in (dense, paged):
        assert same_bits(layout([step], **keywords, kernel_options=FORWARD)[0], whole, 0, 1)
    del keywords["batch_invariant"]
    want = dense([tokens], flexattn.reference.flex_attention, **keywords)[0]
    assert_near(whole[0], want[0], TOLERANCE[backend.dtype], 0, "out")


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dim", "dtype"),
    [
        ("causal", 128, torch.bfloat16),
        ("huge", 64, torch.bfloat16),
        ("products", 96, torch.float16),
        ("blocks", 256, torch.bfloat16),
    ],
)
def test_the_hopper_forward_and_the_decoding_kernel_agree(kind, dim, dtype):
    """Each height of the decoding kernel's tiles has other instructions, or another layout."""
    gpu = on("cuda", dtype)
    tokens, table = draw(gpu, 4500, 4500, dim=dim), gpu.learnable(4, 4500).detach()
    keywords = INVARIANT | {"mask_mod": causal, "scale": 1e8 if kind == "huge" else None}
    if kind == "products":  # a compiler could fuse either one with their sum
        keywords["score_mod"] = lambda s, b, h, q, kv: s * table[h, q] - (s * table[h, kv]).abs() * table[0, q - kv]
    if kind == "blocks":
        keywords["mask_mod"] = lambda b, h, q, kv: (kv <= q) & (kv // 200 % 3 != h)
    whole = dense([tokens], **keywords)[0]
    for rows, layout in ((8, dense), (8, paged), (12, dense), (30, paged)):
        for start in range(104, 4400, 416):  # another order of sums may change only one element in thousands
            assert same_bits(layout([tokens.chunk(start, start + rows)], **keywords)[0], whole, start, start + rows)
    assert same_bits(paged([tokens.chunk(1900, 2333)], **keywords)[0], whole, 1900, 2333)
    assert same_bits(packed([tokens.chunk(0, 7), tokens.chunk(1900, 4333)], **keywords)[1], whole, 1900, 4333)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "dtype", "cached", "mask_mod"),
    [
        ((128, 128), torch.bfloat16, torch.bfloat16, causal),
        ((80, 48), torch.bfloat16, torch.float8_e4m3fn, masks.sliding_window(2500)),
        ((256, 256), torch.float16, torch.float8_e4m3fn, lambda b, h, q, kv: kv // 300 % 3 > h // 4),
        ((256, 256), torch.float16, torch.float8_e4m3fn, None),
        ((128, 128), torch.bfloat16, torch.bfloat16, or_masks(masks.sliding_window(2500), lambda b, h, q, kv: kv < 4)),
        ((64, 112), torch.float16, torch.float16, lambda b, h, q, kv: kv // 300 % 5 > 0),
        ((128, 128), torch.bfloat16, torch.float8_e4m3fn, lambda b, h, q, kv: kv % 3968 == 5 + h),
    ],
    ids=["causal", "window", "stripes", "none", "first keys", "most keys", "single keys"],
)
def test_two_stages_give_the_bits_of_one(dims, dtype, cached, mask_mod):
    """As the lengths change, a sequence takes one program, two stages, or a program for each chunk. The longest has
    chunks of twice the size."""
    gpu = on("cuda", dtype)
    cache, query = make_cache(gpu, [140_000, 5000, 5000], 48, dims=dims, dtype=cached), queries(gpu, 6, 8, dims[0])
    cache[2][1, 3], offsets, sink = -1, cumulative(gpu, [1, 1, 1]), gpu.learnable(8).detach()
    keywords = {"cu_seqlens_q": offsets, "mask_mod": mask_mod, "sink": sink, "v_scale": 3.0, **INVARIANT}
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    for lengths, rows in [
        ([140_000, 300, 0], [1, 1, 1]),
        ([4097, 5000, 129], [1, 0, 5]),
        ([20_000, 2048, 1], [2, 3, 1]),
        ([0, 0, 2049], [0, 0, 1]),
    ]:
        cache[3].copy_(torch.tensor(lengths))
        offsets.copy_(cumulative(gpu, rows))
        graph.replay()
        alone = flex_attention_paged(query, *cache, **keywords, kernel_options={"SPLIT_KV": 1})
        many = [flex_attention_paged(query, *cache, **keywords, kernel_options={"SPLIT_KV": n}) for n in range(2, 12)]
        assert all(same_bits(got, alone, 0, 6) for got in (results, *many)), lengths
    judge_paged(results, query, cache, keywords)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "rows", "dim", "cached", "mask_mod"),
    [
        (9, 1, 128, torch.float8_e4m3fn, causal),
        (9, None, 64, torch.float8_e4m3fn, lambda b, h, q, kv: kv // 3000 % 3 > b % 2),
        (9, 8, 128, torch.float8_e4m3fn, lambda b, h, q, kv: kv // 300 % 5 > h // 16),
        (9, 8, 64, torch.float8_e4m3fn, None),
        (18, None, 128, torch.bfloat16, causal),
        (36, 1, 128, torch.float8_e4m3fn, causal),
        (27, 1, 64, torch.bfloat16, causal),
        (27, 8, 64, torch.bfloat16, causal),
    ],
    ids=["step", "empty chunks", "drafts", "narrow drafts", "packed", "one group", "one group in 16 bits", "portable"],
)
def test_a_step_in_one_wave_of_programs_and_in_several(count, rows, dim, cached, mask_mod):
    """So many sequences of eight key heads fill a wave badly. As they grow or differ, either mode takes more."""
    gpu = on("cuda", torch.bfloat16)
    cache = make_cache(gpu, [9000] * count, 48, 8, (dim, dim), dtype=cached)
    query = queries(gpu, count, 32, dim) if rows is None else queries(gpu, count, 32, rows, dim)
    keywords = {"cu_seqlens_q": None if rows else cumulative(gpu, [1] * count), "mask_mod": mask_mod, **INVARIANT}
    step = lambda **given: flex_attention_paged(query, *cache, **keywords | given)
    graph, (invariant, default) = captured(lambda: (step(), step(batch_invariant=False)))
    for lengths in ([9000] * 9, [3000] * 9, [0, 130] * 4 + [9000], [0] * 9, range(100, 9000, 1100)):
        cache[3].copy_(torch.tensor(lengths).repeat(count // 9))
        graph.replay()
        assert same_bits(invariant, step(kernel_options={"BACKEND": "TRITON", "SPLIT_KV": 1}), 0, 36), lengths
        judge_paged(default, query, cache, keywords)
    judge_paged(invariant, query, cache, keywords)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "rows", "dims", "cached", "mask_mod"),
    [
        (8, 1, (128, 128), torch.float8_e4m3fn, causal),
        (8, 3, (128, 128), torch.bfloat16, lambda b, h, q, kv: kv // 700 % 3 > h // 16),
        (40, None, (128, 128), torch.bfloat16, causal),
        (40, 1, (192, 80), torch.bfloat16, masks.sliding_window(2500)),
        (70, 1, (64, 64), torch.float8_e4m3fn, lambda b, h, q, kv: kv // 700 % 3 > 0),
        (20, 1, (32, 32), torch.bfloat16, causal),
    ],
    ids=["groups", "drafts", "packed", "wide heads", "many records", "portable"],
)
def test_long_sequences_among_many_short_ones(count, rows, dims, cached, mask_mod):
    """They take two stages, with up to several tasks for a program. What one step leaves must not reach the next."""
    gpu, chooser = on("cuda", torch.bfloat16), random.Random(count)
    cache = make_cache(gpu, [7000] * count, 48, 8, dims, dtype=cached)
    query = queries(gpu, count, 32, dims[0]) if rows is None else queries(gpu, count, 32, rows, dims[0])
    keywords = {"cu_seqlens_q": None if rows else cumulative(gpu, [1] * count), "mask_mod": mask_mod, **INVARIANT}
    step = lambda **given: flex_attention_paged(query, *cache, **keywords, sink=query.new_ones(32).float(), **given)
    graph, results = captured(step)
    for longest in ([7000], [2049, 2048], [], [1600, 1700, 1800, 2100], [7000] * 5, [4100]):
        lengths = longest + chooser.choices([0, 1, 100], k=count - len(longest))
        cache[3].copy_(torch.tensor(chooser.sample(lengths, count)))
        graph.replay()
        alone = step(kernel_options={"BACKEND": "TRITON", "SPLIT_KV": 1})
        assert all(map(torch.equal, results, alone)), cache[3]
    judge_paged(results, query, cache, keywords | {"sink": query.new_ones(32).float()})


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize("room", [2048, 4096])
@pytest.mark.parametrize("count", [7, 10, 12])
def test_a_narrow_page_table_leaves_no_share_without_a_program(count, room):
    """The table's width bounds the launch."""
    gpu = on("cuda", torch.bfloat16)
    cache = make_cache(gpu, [room] * count, 64, 8, (128, 128), dtype=torch.float8_e4m3fn)
    cache[2] = cache[2][:, : room // 64]
    query, keywords = queries(gpu, count, 32, 1, 128), {"mask_mod": causal, **INVARIANT}
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    for lengths in ([room] * count, [1] * (count - 1) + [room], [room * (n + 1) // count for n in range(count)]):
        cache[3].copy_(torch.tensor(lengths))
        graph.replay()
        judge_paged(results, query, cache, keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [17, 34])
def test_a_dense_step_in_several_waves(count):
    tokens = draw(on("cuda", torch.bfloat16), 1, 6500, heads=(16, 8), dim=64)
    want = dense([tokens], flexattn.reference.flex_attention, enable_gqa=True, return_lse=True)[0]
    assert same_bits(dense([tokens] * count, **INVARIANT)[-1], dense([tokens], **INVARIANT)[0], 0, 1)
    for out, _ in dense([tokens] * count, enable_gqa=True, return_lse=True):
        assert_near(out, want[0], TOLERANCE[out.dtype], 0, "out")


@pytest.mark.hopper
@pytest.mark.gpu
def test_what_an_earlier_step_saved_for_a_hidden_tile_never_shows():
    gpu, shown = on("cuda", torch.bfloat16), torch.ones(3072, dtype=torch.bool, device="cuda")
    cache, query = make_cache(gpu, [3072], 128, dims=(128, 128)), queries(gpu, 1, 8, 1, 128)
    keywords = {"mask_mod": lambda b, h, q, kv: shown[kv], **INVARIANT}
    for pages in cache[:2]:
        pages[cache[2][0, 3:18]] = torch.nan
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    graph.replay()
    assert results[0].isnan().all()
    shown[3 * 128 : 18 * 128] = False
    graph.replay()
    for pages in cache[:2]:
        pages[cache[2][0, 3:18]] = 0
    judge_paged(results, query, cache, keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_token_by_token_is_the_training_forward(device, dtype):
    backend = on(device, dtype)
    tokens, keywords = draw(backend, 300, 300, dim=24), models(backend, 300)["window"] | INVARIANT
    whole = dense([Tokens(*(x.clone().requires_grad_() for x in (tokens.q, tokens.k, tokens.v)))], **keywords)[0]
    for at in range(0, 300, 1 if device == "cuda" else 7):
        assert same_bits(paged([tokens.chunk(at, at + 1)], **keywords)[0], whole, at, at + 1), at


def test_queries_that_have_no_position(backend):
    """As in cross-attention: a row stands elsewhere in its tile, and the keys have other strides."""
    tokens, keywords = draw(backend, 37, 70), INVARIANT | {"align": "top_left"}
    whole = dense([tokens], **keywords)[0]
    some = [x.transpose(0, 1)[None].mT.contiguous().mT for x in (tokens.q[5:], tokens.k, tokens.v)]
    out, lse = flex_attention(*some, **keywords)
    assert same_bits((out[0].transpose(0, 1), lse[0]), whole, 5, 37)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "dim", "dtype", "model"),
    [(4, 128, torch.bfloat16, "window"), (8, 80, torch.float16, "listed"), (13, 128, torch.bfloat16, "listed")],
    ids=str,
)
def test_a_float8_step_is_the_training_forward(rows, dim, dtype, model):
    gpu = on("cuda", dtype)
    tokens, keywords = draw(gpu, 4500, 4500, dim=dim), models(gpu, 6000)[model] | INVARIANT
    tokens.k, tokens.v = tokens.k.to(torch.float8_e4m3fn), tokens.v.to(torch.float8_e4m3fn)
    whole = dense([tokens], **keywords)[0]
    for start, splits in itertools.product(range(104, 4400, 416), (1, 2, 40)):
        step = paged([tokens.chunk(start, start + rows)], **keywords, kernel_options={"SPLIT_KV": splits})[0]
        assert same_bits(step, whole, start, start + rows), (start, splits)
    for count, sequences in itertools.product((1, rows), (40, 100)):  # tiles of full height, in four groups and in one
        batch = [tokens.chunk(3000 + n, 3000 + n + count) for n in range(sequences)]
        many = paged(batch, **keywords, kernel_options={"SPLIT_KV": 2})
        assert all(same_bits(step, whole, 3000 + n, 3000 + n + count) for n, step in enumerate(many))


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "dtype", "model"),
    [
        ((128, 128), torch.bfloat16, "window"),
        ((80, 48), torch.float16, "listed"),
        ((64, 128), torch.bfloat16, "listed"),
    ],
    ids=str,
)
def test_long_drafts_are_the_training_forward(dims, dtype, model):
    """So many sequences keep their tiles of 64 rows."""
    gpu = on("cuda", dtype)
    tokens, keywords = draw(gpu, 4500, 4500, dim=dims[0]), models(gpu, 6000)[model] | INVARIANT
    tokens.v = queries(gpu, 4500, 2, dims[1])
    whole, starts = dense([tokens], **keywords)[0], range(7, 4400, 227)
    for splits in (1, 3):
        steered = keywords | {"kernel_options": {"SPLIT_KV": splits}}
        ragged = paged([tokens.chunk(start, start + 45) for start in starts], **steered)
        assert all(same_bits(draft, whole, start, start + 45) for start, draft in zip(starts, ragged, strict=True))
        assert same_bits(dense([tokens.chunk(4200, 4220)] * 20, **steered)[-1], whole, 4200, 4220)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "length"), [(2, 3000), (2, 600_000), (20, 100_000)])
def test_a_step_skips_hidden_tiles_and_the_padding_of_blocks(rows, length):
    """The longest has chunks of more tiles than are searched at once."""
    gpu, count = on("cuda", torch.bfloat16), length // 200
    tokens, sizes = draw(gpu, rows, length, dim=64), torch.randint(201, (count,), device="cuda")
    shown = torch.rand(1, 4, 1, count, device="cuda") < 0.1
    shown[..., -1], sizes[-1] = True, 150
    mask = flexattn.BlockMask.from_block_map(shown, 200, kv_block_sizes=sizes, seq_lengths=(rows, length))
    keywords = {"block_mask": mask, "enable_gqa": True, "return_lse": True}
    want = dense([tokens], flexattn.reference.flex_attention, **keywords)[0]
    padding = (torch.arange(200, device="cuda") >= sizes[:, None]).flatten()
    tokens.k[padding] = tokens.v[padding] = torch.nan
    call = lambda **options: dense([tokens], **keywords, batch_invariant=True, kernel_options=options)[0]
    plain = call(BACKEND="TRITON")
    assert_near(plain[0], want[0], TOLERANCE[gpu.dtype], 0, "out")
    assert all(same_bits(call(SPLIT_KV=splits), plain, 0, rows) for splits in (1, 3, 64))


def test_a_float8_cache_equals_its_keys_in_a_dense_call(device):
    tokens = draw(on(device, torch.bfloat16), 8, 700, heads=(64, 32), dim=64)  # enough for a rare difference to show
    tokens.k, tokens.v = tokens.k.to(torch.float8_e4m3fn), tokens.v.to(torch.float8_e4m3fn)
    whole = dense([tokens], **INVARIANT, kernel_options=FORWARD)[0]
    assert all(same_bits(paged([tokens], **INVARIANT, kernel_options=x)[0], whole, 0, 8) for x in (None, FORWARD))
    step = paged([tokens.chunk(7, 700)], **INVARIANT, kernel_options={"SPLIT_KV": 1})[0]
    assert same_bits(step, whole, 7, 8)


@pytest.mark.parametrize("of", ["distance", "head and key"])
def test_a_module_in_a_mod(device, of):
    backend, nn = on(device), torch.nn
    net = nn.Sequential(nn.Linear(1, 48), nn.GELU(), nn.Linear(48, 4)).to(device)
    score_mod = {
        "distance": lambda s, b, h, q, kv: s + net((q - kv).float()[None] / 50)[h],
        "head and key": lambda s, b, h, q, kv: s + net((kv + h).float()[None] / 50).sum(),
    }[of]
    tokens, keywords = draw(backend, 200, 200), {"score_mod": score_mod, "mask_mod": causal, **INVARIANT}
    whole = dense([tokens], **keywords)[0]
    with torch.no_grad():
        for at in (0, 1, 2, 6, 77):
            assert same_bits(dense([tokens.chunk(at, at + 1)], **keywords)[0], whole, at, at + 1)
            assert same_bits(paged([tokens.chunk(at, at + 1)], 1, **keywords)[0], whole, at, at + 1)
    keywords = {"score_mod": score_mod, "mask_mod": causal, "learnable": list(net.parameters())}
    check(backend.qkv(1, 4, 40), attention=invariant, **keywords)


def invariant(*args, **kwargs):
    return flex_attention(*args, **kwargs, batch_invariant=True)


@pytest.mark.parametrize("reads", [False, True])
def test_only_the_ints_of_a_plain_mask_are_compiled_in(monkeypatch, reads):
    """Or the bits would go by whether another call has had others."""
    found, bound_mods, shown = set(), spec.bound_mods, torch.ones(70, dtype=torch.bool)
    monkeypatch.setattr(spec, "_steady_ints", {})
    monkeypatch.setattr(spec, "bound_mods", lambda *given: found.update(given[1]) or bound_mods(*given))
    factor, width = 3, 7
    mask_mod = lambda b, h, q, kv: (q // width >= kv // width) & (shown[kv] if reads else kv <= q)
    with torch.no_grad():
        invariant(*CPU.qkv(1, 1, 1, 70), lambda s, *_: s * factor, mask_mod=mask_mod)
    assert found == ({None} if reads else {None, width})


@pytest.mark.parametrize("kind", ["blocks", "map", "extreme"])
def test_values_and_gradients(backend, kind):
    table, sink = backend.learnable(2, 2, 140), backend.learnable(2)
    score_mod, keywords = lambda s, b, h, q, kv: s + table[b, h, q - kv], {"sink": sink, "learnable": [table, sink]}
    if kind == "blocks":
        keywords["block_mask"] = backend.mask(lambda b, h, q, kv: q >= kv + 20 * h + b, 40, 100, 2, 2, BLOCK_SIZE=24)
    elif kind == "map":
        shown, sizes = backend.tensor([[[[True, False, True, True]] * 2]]), backend.tensor([32, 5, 0, 3])
        mask = flexattn.BlockMask.from_block_map(shown, 32, kv_block_sizes=sizes, seq_lengths=(40, 100))
        keywords["block_mask"] = mask
    else:
        score_mod, keywords = lambda s, *_: s * 1e9, {}
    overflows = kind == "extreme" and backend.dtype == torch.float16  # lse gives dq a gradient of 1e9
    qkv = backend.qkv(2, 2, 40, 100, kv_batch=1, dtype=torch.bfloat16 if overflows else None)
    check(qkv, score_mod, attention=invariant, **keywords)


def test_holes_scales_and_empty_sequences(backend):
    cache = make_cache(backend, [600, 0, 40], 48, heads=1)
    cache[2][0, 3] = -1
    attention = lambda *args, **kwargs: flex_attention_paged(*args, **kwargs, batch_invariant=True)
    keywords = {"cu_seqlens_q": cumulative(backend, [3, 2, 0]), "k_scale": 0.5, "v_scale": 3.0, "mask_mod": causal}
    check_paged(queries(backend, 7, 2, 16), cache, attention, **keywords)


def test_compiled(target):
    tokens, keywords = draw(target, 300, 300, dim=32), models(target, 300)["window"] | INVARIANT
    whole = dense([tokens], **keywords)[0]
    assert same_bits(dense([tokens], counted(flex_attention, target)[0], **keywords)[0], whole, 0, 300)
    step = paged([tokens.chunk(290, 293)], 16, counted(flex_attention_paged, target, dynamic=True)[0], **keywords)
    assert same_bits(step[0], whole, 290, 293)


@pytest.mark.parametrize("scales", [(0.3, 0.7), (2, 3)])
def test_numbers_that_dynamo_makes_symbolic_reach_the_kernels_as_in_an_eager_call(monkeypatch, scales):
    """The simplifier regroups around a float whose sign it knows, and the kernels fold a scale that is a number."""
    calls, attend = [], ops.attention
    qkv, compiled = CPU.qkv(), counted(invariant, CPU, dynamic=True)[0]

    def watched(settings, operands):
        calls.append((list(operands.floats), operands.scale))
        return attend(settings, operands)

    monkeypatch.setattr(ops, "attention", watched)
    for scale, limit in zip(scales, (5.0, 7.0), strict=True):
        score_mod = mods.soft_cap(limit)
        assert torch.equal(compiled(*qkv, score_mod, scale=scale), invariant(*qkv, score_mod, scale=scale))
        assert calls[-1] == ([limit, limit], scale)


def test_refusals():
    with pytest.raises(ValueError, match="batch_invariant call has no dropout"):
        invariant(*CPU.qkv(), dropout_p=0.1)
    query, (k, v, table, lengths) = queries(CPU, 1, 2, 1, 16), make_cache(CPU, [9])
    with pytest.raises(ValueError, match="batch_invariant takes up to"):
        flex_attention_paged(query, k, v, table[:, :1].expand(1, 2**23), lengths, batch_invariant=True)


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_bits_as_lengths_grow():
    gpu = on("cuda")
    cache, query = make_cache(gpu, [5000, 5000], dims=(64, 64)), queries(gpu, 2, 4, 1, 64)
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **INVARIANT))
    for lengths in ([3, 5000], [700, 0], [4999, 4100]):
        cache[3].copy_(torch.tensor(lengths))
        graph.replay()
        alone = flex_attention_paged(query[:1], *cache[:2], cache[2][:1], cache[3][:1], **INVARIANT)
        assert all(torch.equal(got[:1], want) for got, want in zip(results, alone, strict=True))
