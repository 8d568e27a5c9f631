"""A plan that is used again does what a new one would, and costs little. No kernel runs here."""

import contextlib
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import flexattn
from flexattn import masks
from flexattn.api import preparation
from flexattn.runtime import execution, launches, plans
from flexattn.runtime.buffers import Buffer, Descriptor
from flexattn.runtime.environment import environment_of
from flexattn.runtime.script import Script
from flexattn.runtime.symbols import larger
from flexattn.sparsity import classification, work_lists
from flexattn.triton_private import TensorDescriptor
from tests import offline, random_calls
from tests.judge import listed_causal
from tests.random_calls import Draw


@contextlib.contextmanager
def recording(backend):
    """Yields a list of the launches. A tensor becomes its memory's rank and size, and its place in that."""
    seen, ranks = [], {}

    def describe(argument):
        if isinstance(argument, TensorDescriptor):
            return describe(argument.base), argument.shape, argument.strides, argument.block_shape, argument.layout
        if isinstance(argument, torch.Tensor):
            memory = argument.untyped_storage()
            rank = ranks.setdefault(memory, len(ranks))
            return rank, memory.nbytes(), argument.data_ptr() - memory.data_ptr(), argument.dtype
        return type(argument), argument

    def note(kernel, programs, arguments, options):
        if not seen:
            ranks.clear()
        seen.append([kernel, programs, options, *map(describe, arguments)])

    with offline.pretending("sm90", backend), mock.patch.object(launches, "run", note):
        yield seen


def counting_plans():
    return mock.patch.object(Script, "finish", autospec=True, side_effect=Script.finish)


def names(seen):
    return [kernel.__name__.removeprefix("flexattn_") for kernel, *_ in seen]


@pytest.mark.parametrize("backend_name", ["HOPPER", "TRITON"])
@pytest.mark.parametrize("form", random_calls.FORMS)
def test_a_plan_that_is_used_again_launches_what_a_new_one_would(form, backend_name):
    lengths = [1, 16, 17, 100, 128, 700, 800, 2048, 2100] + [6144, 33000] * (form != "pair_bias")
    alike = {"dim": [64], "batch": [2], "kv_heads": [2], "group": [4], "width": [100], "spare": [0, 5]}
    draws = [(seed, alike | {"layout": ["plain"], "skipped": [0]} if seed % 3 else alike) for seed in range(24)]

    def launches_of_each(forgets):
        for seed, choices in draws:
            classification._slot.cache_clear()
            if forgets:
                plans.plans_for.cache_clear()
            seen.clear()
            random_calls.run(form, Draw(seed, q_len=lengths, kv_len=lengths, **choices))
            yield list(seen)

    with recording(backend_name) as seen, counting_plans() as written:
        new, count = list(launches_of_each(forgets=True)), written.call_count
        assert list(launches_of_each(forgets=False)) == new and all(new)
    assert written.call_count < 2 * count


@pytest.mark.parametrize("form", ["plain", "causal", "window", "documents", "regularised", "packed", "paged"])
@pytest.mark.parametrize("q_len", [1, 512])
def test_a_new_length_needs_no_new_plan(form, q_len):
    def call(kv_len):
        random_calls.run(
            form, Draw(0, kv_len=[kv_len], q_len=[q_len], layout=["plain"], skipped=[0], batch=[2], width=[100])
        )

    with recording("HOPPER"):
        call(2200)
        with counting_plans() as written:
            for kv_len in range(2201, 2300, 7):
                call(kv_len)
    assert not written.called


def python_calls(action):
    """Of the library's own functions, and of its plans."""
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        action()
    finally:
        sys.setprofile(None)
    return [place for place in called if place.startswith((flexattn.__path__[0], "<flexattn"))]


@contextlib.contextmanager
def launching_by_address(backend):
    """As on NVIDIA's cards. Yields the allocations, and the launches: a name, and each buffer's address and size."""
    allocated, launched = [], []

    def allocate(shape, strides, dtype):
        allocated.append(torch.empty_strided(shape, strides, dtype=dtype))
        return allocated[-1]

    def spell(launch, script):
        given = [argument.base if isinstance(argument, Descriptor) else argument for argument in launch.arguments]
        spans = [f"({x.address}, {script.spell(x.numel() * x.element_size())})" for x in given if isinstance(x, Buffer)]
        name = launch.kernel.__name__.removeprefix("flexattn_")
        return f"{script.spell(launched.append)}(({name!r}, [{', '.join(spans)}]))"

    with (
        offline.pretending("sm90", backend),
        mock.patch.object(launches, "spell", spell),
        mock.patch("flexattn.torch_private.allocator", lambda device: allocate),
    ):
        yield allocated, launched


def test_what_a_repeated_call_costs():
    q, k, v, grad = (torch.empty(1, 2, 256, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(4))

    def cost(action):
        action()
        del launched[:], allocated[:]
        return len(python_calls(action)), [name for name, _ in launched], len(allocated)

    with launching_by_address("HOPPER") as (allocated, launched):
        mask = flexattn.create_block_mask(masks.causal, None, None, 256, 256, "cpu")
        attend = lambda: flexattn.flex_attention(q, k, v, block_mask=mask)
        with torch.no_grad():
            calls, *rest = cost(attend)
        assert rest == [["hopper_forward"], 2] and calls <= 45, calls
        calls, *rest = cost(lambda: torch.autograd.grad(attend(), (q, k, v), grad))
        assert rest == [["hopper_forward", "prepare_backward", "hopper_backward", "finish_dq"], 8]
        assert calls <= 70, calls


@pytest.mark.parametrize("backend_name", ["HOPPER", "TRITON"])
def test_the_buffers_in_one_allocation_lie_apart(backend_name):
    calls = [  # they stay alive, so that no address is used twice
        (torch.empty(tokens, 3, 64, dtype=torch.bfloat16, requires_grad=True), torch.tensor([0, 17, tokens]))
        for tokens in (300, 777, 2049)
    ]
    with launching_by_address(backend_name) as (allocated, launched):
        for q, offsets in calls:
            flexattn.flex_attention_varlen(q, q, q, offsets, offsets, mask_mod=listed_causal).backward(q)
            keys = q.detach().transpose(0, 1)[None]
            flexattn.flex_attention(keys[:, :, :1], keys, keys)
    spans, parts = sorted({span for _, spans in launched for span in spans}), 0
    for tensor in (tensor for tensor in allocated if tensor.dtype == torch.uint8 and tensor.ndim == 1):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        inside = [(address, size) for address, size in spans if start <= address < end]
        limits = [*(address for address, _ in inside[1:]), end]
        for (address, size), limit in zip(inside, limits, strict=True):
            assert address % 16 == 0 and address + size <= limit
        parts += len(inside)
    assert parts >= 3 * 15


@pytest.mark.parametrize("inference", [False, True])
def test_compiled_layers_and_steps_share_a_masks_work_lists(inference):
    layer = torch.compile(flexattn.flex_attention, backend="aot_eager", fullgraph=True)
    with recording("HOPPER") as seen, torch.inference_mode(inference):
        mask = flexattn.create_block_mask(listed_causal, 2, None, 256, 256, "cpu")
        q = torch.empty(2, 2, 256, 64, dtype=torch.bfloat16, requires_grad=not inference)
        for _ in range(2):
            out = layer(layer(q, q, q, block_mask=mask).detach().requires_grad_(not inference), q, q, block_mask=mask)
            if not inference:
                out.backward(torch.empty_like(out))
    assert names(seen).count("hopper_forward") == 4
    assert names(seen).count("list_tiles") == (1 if inference else 2)


@pytest.mark.parametrize("source", ["mask_mod", "built inside"])
def test_compiled_layers_and_steps_share_a_mask_of_numbers(source):
    def layers(q):
        window, length = flexattn.or_masks(masks.sliding_window(100), listed_causal), q.shape[2]
        given = {"mask_mod": window}
        if source == "built inside":
            given = {"block_mask": flexattn.create_block_mask(window, None, None, length, length, "cpu")}
        return flexattn.flex_attention(flexattn.flex_attention(q, q, q, **given), q, q, **given)

    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    classification._slot.cache_clear()
    with recording("HOPPER") as seen:
        for length in (256, 256, 400, 400):
            out = compiled(torch.empty(2, 2, length, 64, dtype=torch.bfloat16, requires_grad=True))
            out.backward(torch.empty_like(out))
    assert [names(seen).count(name) for name in ("classify_blocks", "list_tiles", "hopper_backward")] == [2, 4, 8]


def test_inductors_layers_share_the_lists_of_a_mask_that_the_graph_builds():
    def layers(q, *document_ids):
        for ids in document_ids:
            mask = flexattn.create_block_mask(masks.documents(ids), None, None, 256, 256, "cpu")
            for _ in range(3):
                q = flexattn.flex_attention(q, key, key, block_mask=mask)
        return q

    key, compiled = torch.empty(1, 2, 256, 64, dtype=torch.bfloat16), torch.compile(layers, fullgraph=True)
    with recording("HOPPER") as seen, torch._inductor.config.patch(force_disable_caches=True):
        for size in (100, 50):
            out = compiled(torch.empty_like(key).requires_grad_(), torch.arange(256) // size, torch.arange(256) // 9)
            out.backward(torch.empty_like(out))
    assert [names(seen).count(name) for name in ("classify_blocks", "list_tiles", "hopper_backward")] == [4, 8, 12]


def test_a_graphs_states_keep_no_lists_once_they_part_from_their_mod():
    states = torch.zeros(1, 1, 2, 2, dtype=torch.uint8)
    work_lists.offer_within_graph(states)
    work_lists.keep(states, True, (0, "first"), lists := (torch.zeros(1),))
    work_lists.keep(states, False, (0, "second"), lists)
    assert work_lists.find(states, True, (0, "first")) is lists
    assert not work_lists.find(states, False, (0, "first")) and not work_lists.find(states, True, (0, "second"))


@pytest.mark.parametrize("inference", [False, True])
def test_no_work_list_outlives_a_write_to_the_states(inference):
    q = torch.empty(1, 2, 256, 64, dtype=torch.bfloat16)
    with recording("HOPPER") as seen, torch.inference_mode(inference):
        mask = flexattn.create_block_mask(listed_causal, None, None, 256, 256, "cpu")
        part = mask[:, :, :]
        part.mask_mod = listed_causal
        attend = lambda: [flexattn.flex_attention(q, q, q, block_mask=which) for which in (mask, part)]
        attend()
        assert names(seen).count("list_tiles") == 1
        torch.utils._pytree.tree_leaves(mask)[0].zero_()
        seen.clear()
        attend()
    assert names(seen).count("list_tiles") == (2 if inference else 1)


@pytest.mark.parametrize(
    ("length", "options", "forward", "backward"),
    [
        (4096, {}, (3, 128), (128, 128)),
        (4096, {"BLOCK_M": 128, "BLOCK_M1": 64}, (2, 128), (64, 128)),
        (4096, {"BLOCK_N": 32, "BLOCK_N1": 64}, (1, 64), (64, 64)),
        (512, {"fwd_BLOCK_M": 256}, (3, 128), (128, 128)),
    ],
)
def test_kernel_options_choose_the_hopper_tiles(length, options, forward, backward):
    """The forward's are its groups of 64 queries, and its keys."""
    q = torch.empty(1, 1, length, 64, dtype=torch.float16, requires_grad=True)
    with recording("HOPPER") as seen:
        flexattn.flex_attention(q, q, q, kernel_options=options).backward(torch.empty_like(q))
    launched = dict(zip(names(seen), seen, strict=True))
    height = lambda name, part: launched[name][3 + launched[name][0].arg_names.index(part)][3][2]
    assert f"GROUPS={forward[0]}," in launched["hopper_forward"][0].src
    assert height("hopper_forward", "key_0") == forward[1]
    assert (height("hopper_backward", "query_0"), height("hopper_backward", "key_0")) == backward


def test_a_write_to_the_states_is_seen_through_a_view_that_inductor_made():
    q = torch.empty(1, 2, 256, 64, dtype=torch.bfloat16)
    with recording("HOPPER") as seen:
        mask = flexattn.create_block_mask(listed_causal, None, None, 256, 256, "cpu")
        spec, operands = preparation.prepare(q, q, q, preparation.Keywords(block_mask=mask))[0].call(q, q, q)
        for writes in (False, False, True):
            states = mask._states.zero_() if writes else mask._states
            view = torch._C._dynamo.guards._reinterpret_tensor(states, tuple(states.shape), states.stride(), 0)
            execution.forward(spec, operands._replace(mask=[view]))
    assert names(seen).count("list_tiles") == 2


def test_work_lists_go_with_their_mask():
    q = torch.empty(1, 2, 256, 64, dtype=torch.bfloat16)
    with recording("HOPPER") as seen:
        mask = flexattn.create_block_mask(listed_causal, None, None, 256, 256, "cpu")
        flexattn.flex_attention(q, q, q, block_mask=mask)
        (lists,) = work_lists._kept[mask._states.untyped_storage()].lists.values()
    order = weakref.ref(lists[2])
    del mask, lists, seen
    gc.collect()
    assert order() is None


def test_a_planners_number_cannot_outlive_it():
    def planner(steps, settings, environment, length):
        steps.do(lambda: [0] * length)
        return steps.new((larger(length, 4),), torch.int32)

    with pytest.raises(RuntimeError, match="after planning"):
        plans.run(planner, None, environment_of(torch.device("cpu")), (3,))


def test_a_tensor_on_another_device_never_reaches_a_kernel():
    q, elsewhere = (
        torch.empty(1, 1, 64, 64, dtype=torch.float16),
        torch.empty(1, 1, 1, 1, dtype=torch.uint8, device="meta"),
    )
    program = flexattn.tracing.stages.traced_mods(q, None, None, 1.0)[0].program
    call = (q, q, q, [elsewhere], [], [], [], program, 1.0, [128, 128], False, "")
    with recording("TRITON") as seen, pytest.raises(ValueError, match="a tensor on meta"):
        execution.forward(*flexattn.runtime.spec.nested_call(call))
    assert not seen


@pytest.mark.offline
@pytest.mark.parametrize(
    ("backend_name", "forms", "kernels"),
    [("HOPPER", ["causal"], {"hopper_forward", "hopper_backward"}), ("TRITON", ["paged"], {"attention_forward"})],
)
def test_a_direct_launch_gives_the_driver_what_triton_would(backend_name, forms, kernels):
    command = [sys.executable, "-m", "tests.direct_launches", backend_name, "8", *forms]
    launched = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert kernels <= set(launched.replace("flexattn_", "").split())
