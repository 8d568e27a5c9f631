"""DTensors and context parallelism on 2 and 4 processes. Each rank also works out the whole result alone."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import flexattn
from flexattn import masks, mods
from flexattn.distributed import context_parallel_attention
from flexattn.templates.torch import backend as tiled
from tests.adoption.ranks import DEVICE, Ranks
from tests.judge import TOLERANCE, assert_near, check, listed_causal, on, seeded

# A rank imports this module after it has joined.
HERE = on(DEVICE, torch.float64 if DEVICE == "cpu" else torch.float16)
COMPILER = "aot_eager" if DEVICE == "cpu" else "inductor"
BY = {"batch": Shard(0), "head": Shard(1), "length": Shard(2), "none": Replicate()}


@pytest.fixture(scope="module")
def pools():
    started = {2: Ranks(2), 4: Ranks(4), "gpu": Ranks(2, "cuda")}
    yield started
    for pool in started.values():
        pool.stop()


@pytest.fixture(params=[2, 4])
def ranks(request, pools):
    return pools[request.param]


@functools.cache
def mesh_of(dimensions=1):
    if dimensions == 1:
        return init_device_mesh(DEVICE, (dist.get_world_size(),))
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))


def learnable(*shape):
    return torch.randn(shape).to(DEVICE, torch.promote_types(HERE.dtype, torch.float32)).requires_grad_()


def spread(tensor, mesh, placements):
    """With a gradient that comes back whole."""
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim).redistribute(placements=placements)


def sharded(split, attention=flexattn.flex_attention, mesh=None):
    """A `flex_attention` of ordinary tensors that shards them as `split` says, and gathers the results."""
    placements = [BY[name] for name in split.split()]
    mesh = mesh or mesh_of(len(placements))

    def attend(q, k, v, *args, **kwargs):
        results = attention(*(spread(tensor, mesh, placements) for tensor in (q, k, v)), *args, **kwargs)
        assert all(list(result.placements) == placements for result in results)
        return [result.full_tensor() for result in results]

    return attend


def reading_every_index(batch, heads, q_len, kv_len):
    """Mods and a sink under which no two entries, heads or rows are alike."""
    pair, by_head, gain = learnable(batch, heads, q_len, kv_len), learnable(heads), learnable()
    sink, shift = learnable(heads), kv_len - q_len
    arguments = {
        "score_mod": lambda s, b, h, q, kv: gain * s + pair[b, h, q - shift, kv] + by_head[h] * (q - kv) / 50,
        "mask_mod": lambda b, h, q, kv: (q >= kv) & (q - kv < 20 + 9 * b + 5 * h),
        "align": "bottom_right",
        "sink": sink,
    }
    return arguments, [pair, by_head, gain, sink]


def _against_the_reference(split, batch, heads, kv_heads, q_len, kv_len, kv_batch=None):
    qkv = HERE.qkv(batch, heads, q_len, kv_len, kv_heads=kv_heads, kv_batch=kv_batch, value_dim=8)
    arguments, learned = reading_every_index(batch, heads, q_len, kv_len)
    check(qkv, learnable=learned, attention=sharded(split), enable_gqa=True, **arguments)


SHAPES = {
    "even": (4, 8, 4, 64, 64),
    "uneven, with groups cut in two": (5, 6, 2, 45, 71),
    "some ranks hold nothing": (1, 1, 1, 1, 30),
    "keys shared by all entries and heads": (4, 4, 1, 50, 50, 1),
    "more queries than keys": (3, 3, 3, 40, 3),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("split", BY)
def test_mods_see_the_whole_and_captures_get_all_of_their_gradient(ranks, split, shape):
    ranks.run(_against_the_reference, split, *SHAPES[shape])


@pytest.mark.parametrize("split", ["batch head", "head length", "length length", "head head", "none length"])
def test_a_mesh_of_two_dimensions(pools, split):
    for shape in list(SHAPES.values())[:2]:
        pools[4].run(_against_the_reference, split, *shape)


def _second_derivatives(split):
    qkv, (arguments, learned) = HERE.qkv(2, 2, 16), reading_every_index(2, 2, 16, 16)
    for wanted in (qkv[0], learned[1]):
        out = sharded(split)(*qkv, **arguments, return_lse=True)[0]
        with pytest.raises(NotImplementedError, match="flexattn has no second derivative.* for a sharded"):
            torch.autograd.grad(out.sin().sum(), wanted, create_graph=True)
    attend = functools.partial(context_parallel_attention, mesh=mesh_of(), sum_captured_gradients=True)
    with pytest.raises(NotImplementedError, match="flexattn has no forward mode, vmap"):
        torch.func.jvp(attend, tuple(qkv), tuple(qkv))


@pytest.mark.parametrize("split", ["head", "length"])
def test_other_derivatives_raise(pools, split):
    pools[2].run(_second_derivatives, split)


def _three_of_four():
    mesh, (arguments, learned) = DeviceMesh("cpu", [0, 1, 2]), reading_every_index(1, 2, 50, 50)
    qkv = HERE.qkv(q_len=50)
    if dist.get_rank() < 3:
        check(qkv, learnable=learned, attention=sharded("length", mesh=mesh), **arguments)
        return
    with pytest.raises(ValueError, match="not in the query's device mesh"):
        flexattn.flex_attention(*(distribute_tensor(t.detach(), mesh, [Shard(2)], src_data_rank=None) for t in qkv))


def test_an_odd_number_of_ranks(pools):
    pools[4].run(_three_of_four)


def _block_masks(split):
    batch, heads, length = 3, 4, 100
    mod = lambda b, h, q, kv: (q >= kv) & (q - kv < 20 + 9 * b + 15 * h)
    built = flexattn.create_block_mask(mod, batch, heads, length, length, DEVICE, (16, 32))
    chosen, sizes = HERE.tensor(torch.rand(batch, heads, 5, 5) < 0.6), HERE.tensor([20, 3, 20, 11, 20])
    lists = copy.copy(built)
    every_kind = [
        built,
        built,  # with what the first call kept
        flexattn.create_block_mask(mod, None, None, length, length, DEVICE, 16),
        flexattn.create_block_mask(masks.causal, None, None, length, length, DEVICE),
        built.to_torch(),
        flexattn.BlockMask.from_kv_blocks(
            lists.kv_num_blocks[0, 0], lists.kv_indices[0, 0], BLOCK_SIZE=(16, 32), seq_lengths=(length, length)
        ),
        flexattn.BlockMask.from_block_map(chosen, 20, kv_block_sizes=sizes),
        None,
    ]
    for mask in every_kind:
        check(HERE.qkv(batch, heads, length), None, mask, attention=sharded(split))
    shifted = flexattn.create_block_mask(mod, batch, heads, 70, length, DEVICE, 16, align="bottom_right")
    check(HERE.qkv(batch, heads, 70, length), None, shifted, attention=sharded(split))


@pytest.mark.parametrize("split", ["batch", "head", "length"])
def test_each_kind_of_block_mask_is_for_the_whole_call(ranks, split):
    ranks.run(_block_masks, split)


def _one_mask_for_both(split):
    mask, qkv = HERE.mask(lambda b, h, q, kv: q >= kv + 30 * h, 300, heads=2, BLOCK_SIZE=32), HERE.qkv(2, 2, 300)
    for attention in (sharded(split), flexattn.flex_attention) * 2:
        check(qkv, None, mask, attention=attention)


@pytest.mark.parametrize("split", ["head", "length"])
def test_a_sharded_call_leaves_its_mask_fit_for_an_ordinary_one(pools, split):
    pools[2].run(_one_mask_for_both, split)


def results_and_gradients(attention, inputs, *args, **kwargs):
    out, lse = attention(*inputs[:3], *args, **kwargs, return_lse=True)
    weights = torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return out, lse, *torch.autograd.grad((out * weights).sum() + lse.sum(), inputs)


def assert_all_near(got, want):
    for place, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert_near(ours, exact, TOLERANCE[HERE.dtype], 1, f"result {place}")


def _dropout(split):
    (arguments, learned), qkv = reading_every_index(3, 4, 75, 90), HERE.qkv(3, 4, 75, 90)
    both = (seeded(sharded(split)), seeded(flexattn.flex_attention))
    assert_all_near(*(results_and_gradients(call, qkv + learned, **arguments, dropout_p=0.3) for call in both))


@pytest.mark.parametrize("split", ["batch", "head", "length"])
def test_dropout_draws_what_one_process_would(ranks, split):
    ranks.run(_dropout, split)


def _captured_dtensors():
    mesh, qkv, slopes, sink, ids = (
        mesh_of(),
        HERE.qkv(2, 4, 40),
        learnable(4),
        learnable(4),
        HERE.tensor(range(40)) // 9,
    )
    documents = masks.documents(spread(ids, mesh, [Shard(0)]))
    arguments = {
        "score_mod": mods.alibi(spread(slopes, mesh, [Shard(0)])),
        "block_mask": flexattn.create_block_mask(documents, None, None, 40, 40, DEVICE, 8),
        "sink": spread(sink, mesh, [Shard(0)]),
    }
    truth = {"score_mod": mods.alibi(slopes), "block_mask": None, "mask_mod": masks.documents(ids), "sink": sink}
    check(qkv, learnable=[slopes, sink], attention=sharded("head"), truth=truth, **arguments)


def test_a_capture_or_a_sink_may_be_a_dtensor(ranks):
    ranks.run(_captured_dtensors)


def _other_placements():
    mesh, qkv = mesh_of(), HERE.qkv(2, 4, 40)
    want = flexattn.reference.flex_attention(*qkv, mask_mod=masks.causal)
    for of_query, of_keys in ((Shard(3), Shard(3)), (Partial(), Shard(2)), (Shard(1), Shard(0))):
        query, key, value = (spread(tensor, mesh, [of_keys]) for tensor in qkv)
        if of_query.is_partial():
            query = DTensor.from_local(qkv[0].detach() / mesh.size(), mesh, [of_query])
        else:
            query = query.redistribute(placements=[of_query])
        if of_query == Shard(1):
            out = flexattn.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            flexattn.errors._warn.cache_clear()
            with pytest.warns(flexattn.PerformanceWarning, match="each rank gathers it"):
                out = flexattn.flex_attention(query, key, value, mask_mod=masks.causal)
        assert_all_near([out.full_tensor()], [want])
        gradients = [torch.autograd.grad(y.sin().sum(), qkv[1:], retain_graph=True) for y in (out.full_tensor(), want)]
        assert_all_near(*gradients)


def test_other_placements_are_redistributed(pools):
    pools[2].run(_other_placements)


def _order_in_memory(split):
    mesh, whole = mesh_of(), [torch.randn(4, 32, 4, 16) for _ in range(3)]
    placement = Shard({"batch": 0, "length": 1, "head": 2}[split])
    q, k, v = (spread(tensor, mesh, [placement]) for tensor in whole)
    request = flexattn.AuxRequest(max_scores=True)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    out, aux = flexattn.flex_attention(*heads_first, mask_mod=masks.causal, return_aux=request)
    heads_first = [tensor.transpose(1, 2) for tensor in whole]
    want, want_aux = flexattn.flex_attention(*heads_first, mask_mod=masks.causal, return_aux=request)
    torch.testing.assert_close(out.transpose(1, 2).view(4, 32, 64).full_tensor(), want.transpose(1, 2).flatten(2))
    torch.testing.assert_close(aux.max_scores.full_tensor(), want_aux.max_scores)
    torch.testing.assert_close(flexattn.flash_attn_func(q, k, v, causal=True).full_tensor(), want.transpose(1, 2))


@pytest.mark.parametrize("split", ["batch", "head", "length"])
def test_the_output_lies_as_the_query_does(pools, split):
    pools[2].run(_order_in_memory, split)


def _visible_blocks():
    """How many blocks this rank's kernels are given under a causal mask."""
    counts, forward = [], tiled.forward
    length = 64 * dist.get_world_size()
    mask = flexattn.create_block_mask(listed_causal, None, None, length, length, DEVICE, 16)
    with pytest.MonkeyPatch.context() as patch:
        counting = lambda problem, results: [
            counts.append(problem.blocks.states.count_nonzero()),
            forward(problem, results),
        ]
        patch.setattr(tiled, "forward", counting)
        sharded("length")(*HERE.qkv(q_len=length), None, mask, return_lse=True)
    return int(sum(counts))


def test_causal_work_is_even(ranks):
    rows = 4 * ranks.count
    assert ranks.run(_visible_blocks) == [rows * (rows + 1) // 2 // ranks.count] * ranks.count


def _compiled(split):
    (arguments, learned), qkv = reading_every_index(4, 4, 48, 64), HERE.qkv(4, 4, 48, 64, kv_heads=2)
    mask_mod, align = arguments.pop("mask_mod"), arguments.pop("align")
    mask = flexattn.create_block_mask(mask_mod, 4, 4, 48, 64, DEVICE, 16, align=align)
    compiled = sharded(split, torch.compile(flexattn.flex_attention, fullgraph=True, backend=COMPILER))
    check(qkv, learnable=learned, attention=compiled, block_mask=mask, enable_gqa=True, **arguments)


@pytest.mark.parametrize("split", ["batch", "head", "length"])
def test_compiles_as_one_graph(pools, split):
    pools[2].run(_compiled, split)


def _compiled_for_any_length():
    mesh, slopes, gain = mesh_of(), learnable(4), learnable()
    score_mod = lambda slopes, gain: lambda s, b, h, q, kv: gain * s + slopes[h] * (q - kv) / 9

    def attend(q, k, v, *captures):
        return flexattn.flex_attention(q, k, v, score_mod(*captures), mask_mod=masks.causal, return_lse=True)

    compiled = torch.compile(attend, fullgraph=True, backend=COMPILER)
    for split, length in (("head", 40), ("head", 52), ("length", 40), ("length", 52), ("length", 45)):
        captures = spread(slopes, mesh, [Shard(0)]), spread(gain, mesh, [Replicate()])
        call = sharded(split, lambda *qkv, return_lse, captures=captures: compiled(*qkv, *captures))
        truth = {"score_mod": score_mod(slopes, gain), "mask_mod": masks.causal}
        check(HERE.qkv(2, 4, length), learnable=[slopes, gain], attention=call, truth=truth)


def test_compiles_with_changing_lengths_and_a_captured_dtensor(pools):
    pools[2].run(_compiled_for_any_length)


def _local_tensors(compiles):
    mesh, (arguments, learned) = mesh_of(), reading_every_index(2, 2, 48, 64)
    call = context_parallel_attention
    call = torch.compile(call, fullgraph=True, backend=COMPILER) if compiles else call

    def attend(*qkv, **kwargs):
        own = [spread(tensor, mesh, [Shard(2)]).to_local() for tensor in qkv]
        results = call(*own, mesh, sum_captured_gradients=True, **kwargs)
        return [DTensor.from_local(result, mesh, [Shard(2)]).full_tensor() for result in results]

    check(HERE.qkv(2, 2, 48, 64), learnable=learned, attention=attend, **arguments)


@pytest.mark.parametrize(("count", "compiles"), [(2, False), (4, False), (2, True)])
def test_context_parallelism_on_ordinary_tensors(pools, count, compiles):
    pools[count].run(_local_tensors, compiles)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(16, 48, bias=False, dtype=torch.float64)
        self.table, self.sink = torch.nn.Parameter(learnable(2, 21)), torch.nn.Parameter(learnable(2))

    def forward(self, tokens, attention):
        q, k, v = self.project(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        out = attention(q, k, v, score_mod=mods.relative_bias(self.table), mask_mod=masks.causal, sink=self.sink)
        return out.sin().mean()


def _training(wrapper, split):
    alone, tokens = Layer(), torch.randn(4, 32, 16, dtype=torch.float64)
    model, mesh = copy.deepcopy(alone), mesh_of(len(split.split()))
    own = spread(tokens, mesh, [Shard(["batch", "length"].index(name)) for name in split.split()]).to_local()
    attention = flexattn.flex_attention
    if "length" in split:
        context = mesh if mesh.ndim == 1 else mesh["context"]
        attention = functools.partial(context_parallel_attention, mesh=context, sum_captured_gradients=False)
    model = DistributedDataParallel(model) if wrapper == "DDP" else fully_shard(model, mesh=mesh_of())
    runs = ((model, own, attention), (alone, tokens, flexattn.reference.flex_attention))
    for layer, given, call in runs:
        optimiser = torch.optim.SGD(layer.parameters(), lr=3.0)
        for _ in range(2):
            optimiser.zero_grad()
            layer(given, call).backward()
            optimiser.step()
    got = [parameter.grad if wrapper == "DDP" else parameter.grad.full_tensor() for parameter in model.parameters()]
    for ours, exact in zip(got, alone.parameters(), strict=True):
        assert_near(ours, exact.grad, 1e-10, 0, "a gradient after one step")


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@pytest.mark.parametrize(("count", "split"), [(2, "batch"), (4, "batch"), (2, "length"), (4, "batch length")])
def test_training_matches_one_process(pools, wrapper, count, split):
    pools[count].run(_training, wrapper, split)


ON_A_GPU = [
    *((_against_the_reference, split, *shape) for split in BY for shape in SHAPES.values()),
    *(
        (function, split)
        for function in (_block_masks, _one_mask_for_both, _dropout, _compiled)
        for split in ("batch", "head", "length")
    ),
    (_captured_dtensors,),
    (_compiled_for_any_length,),
    (_local_tensors, False),
    (_local_tensors, True),
]


@pytest.mark.gpu
@pytest.mark.parametrize("call", ON_A_GPU, ids=lambda call: "-".join([call[0].__name__, *map(str, call[1:])]))
def test_two_processes_that_share_a_gpu(pools, call):
    pools["gpu"].run(*call)


def _refusals():
    mesh, plain = mesh_of(), [tensor.detach() for tensor in HERE.qkv(2, 2, 16)]
    q, k, v = (spread(tensor, mesh, [Shard(1)]) for tensor in plain)
    slopes, offsets = spread(torch.ones(2), mesh, [Shard(0)]), torch.tensor([0, 2], dtype=torch.int32)
    local_mask = flexattn.create_block_mask(masks.causal, None, None, 8, 16, "cpu")
    uneven = [tensor[:, :, dist.get_rank() :] for tensor in plain]
    in_context = functools.partial(context_parallel_attention, sum_captured_gradients=True)
    elsewhere = spread(plain[1], DeviceMesh("cpu", [[0, 1]]), [Replicate(), Shard(1)])
    cases = {
        "only one of query and key is a DTensor": lambda: flexattn.flex_attention(q, plain[1], v),
        "use one mesh": lambda: flexattn.flex_attention(q, elsewhere, v),
        "a mod reads a DTensor": lambda: flexattn.flex_attention(*plain, mods.alibi(slopes)),
        "the sink of an ordinary query": lambda: flexattn.flex_attention(*plain, sink=slopes),
        "a packed batch takes no": lambda: flexattn.flex_attention_varlen(q[0], k[0], v[0], offsets, offsets),
        "a paged call takes no": lambda: flexattn.flex_attention_paged(q, k, v, offsets[:, None], offsets),
        "attention_weights takes no": lambda: flexattn.attention_weights(q, k),
        "explain takes no": lambda: flexattn.explain(q, k, v),
        "built for lengths": lambda: in_context(*plain, mesh, None, local_mask),
        "must be alike on all ranks": lambda: in_context(*uneven, mesh),
        "a DeviceMesh of one dimension": lambda: in_context(*plain, dist.group.WORLD),
        "context_parallel_attention takes no": lambda: in_context(q, k, v, mesh),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_refusals(pools):
    pools[2].run(_refusals)
