"""Models of Hugging Face transformers on flexattn, against the same weights on their own eager attention."""

import copy
import itertools

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import flexattn
from flexattn.integrations.transformers import register
from tests.judge import assert_near

register()

#: Large weights, so that attention is far from uniform and the soft-cap bends its scores
SMALL = dict(vocab_size=97, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
             num_key_value_heads=2, head_dim=16, initializer_range=0.2, pad_token_id=0, eos_token_id=None)  # fmt: skip
CONFIGS = {
    "llama": lambda **more: transformers.LlamaConfig(**SMALL, **more),
    "gemma2": lambda **more: transformers.Gemma2Config(
        **SMALL, sliding_window=9, attn_logit_softcapping=2.0, query_pre_attn_scalar=9, **more
    ),
    "gpt_oss": lambda **more: transformers.GptOssConfig(
        **SMALL, sliding_window=9, num_local_experts=2, num_experts_per_tok=2, experts_implementation="eager", **more
    ),
}
LENGTH, TOLERANCE = 140, 1e-4  # more than one block; both sides round in float32, through the whole model


def beside_eager(model, device):
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("flexattn")
    assert (ours.config._attn_implementation, model.config._attn_implementation) == ("flexattn", "eager")
    return ours.to(device).eval(), model.to(device).eval()


def small(family, device, **more):
    model = AutoModelForCausalLM.from_config(CONFIGS[family](**more), attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 2.0)
    return beside_eager(model, device)


@pytest.fixture(params=CONFIGS)
def models(request, device):
    return small(request.param, device)


def batch(device, padding=None, length=LENGTH):
    ids = torch.randint(1, 97, (3, length), device=device)
    real = torch.arange(length, device=device) < torch.tensor([[length], [length - 3], [5]], device=device)
    if padding is None:
        return {"input_ids": ids}
    return {"input_ids": ids, "attention_mask": (real.flip(1) if padding == "left" else real).long()}


def step(model, inputs, counted=None):
    """The logits of the real tokens, and the parameters' gradients from them."""
    logits = model(**inputs)[0]
    logits = logits.flatten(0, 1) if counted is None else logits[counted.bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits, parameters, weights, materialize_grads=True)
    return {"logits": logits.detach(), **dict(zip(names, gradients, strict=True))}


def assert_same(got, want):
    floor = max(gradient.norm() for name, gradient in want.items() if name != "logits") * 1e-3  # key biases cancel
    for name, expected in zip(got, want.values(), strict=True):
        assert_near(got[name], expected, TOLERANCE, 0 if name == "logits" else floor, name)


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_and_gradients(models, device, padding):
    inputs = batch(device, padding)
    assert_same(*(step(model, inputs, inputs.get("attention_mask")) for model in models))


def chunked_llama4(device):
    sizes = dict(intermediate_size_mlp=64, num_local_experts=2, attention_chunk_size=4, no_rope_layers=[1, 0])
    config = transformers.Llama4TextConfig(**SMALL, **sizes, moe_layers=[])
    return beside_eager(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), device)


PACKINGS = list(itertools.product(CONFIGS, ["position_ids", "cu_seq_lens", "a mask of ones too"], [True, False]))
#: Llama 4 does not hand its positions to attention, so they count only where transformers looks at them itself.
PACKINGS += [("llama4", "cu_seq_lens", True), ("llama4", "cu_seq_lens", False), ("llama4", "position_ids", False)]


@pytest.mark.parametrize(("family", "marked_by", "use_cache"), PACKINGS)
def test_packed_sequences_are_each_on_their_own(family, device, marked_by, use_cache):
    (ours, eager), lengths = chunked_llama4(device) if family == "llama4" else small(family, device), [50, 1, 89]
    ids = batch(device)["input_ids"][:1]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=marked_by == "cu_seq_lens")
    inputs = collate([{"input_ids": part.tolist()} for part in ids[0].split(lengths)])
    inputs = {
        name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items() if name != "labels"
    }
    inputs |= {"attention_mask": torch.ones_like(ids)} if "ones" in marked_by else {}
    rows = torch.nn.utils.rnn.pad_sequence(ids[0].split(lengths), batch_first=True)
    apart = step(eager, {"input_ids": rows, "attention_mask": rows != 0}, rows != 0)
    assert_same(step(ours, inputs | {"use_cache": use_cache}), apart)


@pytest.mark.parametrize("form", ["map", "lists", "pytorch", "built", "edited"])
@pytest.mark.parametrize("ends", [[0, LENGTH], [0, 50, LENGTH]], ids=str)
def test_the_users_own_blocks_count_in_packed_sequences(device, form, ends):
    (ours, eager), ids = small("llama", device), batch(device)["input_ids"][:1]
    block_map = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=device).tril()
    mask = flexattn.BlockMask.from_block_map(block_map, 32, seq_lengths=(LENGTH, LENGTH))
    if form in ("built", "edited"):
        mask = flexattn.create_block_mask(flexattn.masks.causal, None, None, LENGTH, LENGTH, device, 32)
        if form == "edited":
            mask.full_kv_num_blocks.clamp_(max=1)
    elif form != "map":
        mask = mask.to_torch() if form == "pytorch" else flexattn.BlockMask(*mask.as_tuple(False)[:9], (32, 32))
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    sequence = torch.bucketize(torch.arange(LENGTH, device=device), offsets, right=True)
    visible = flexattn.reference.visible_pairs((1, 1, LENGTH, LENGTH), device, mask) & (sequence[:, None] == sequence)
    added = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    got = step(ours, {"input_ids": ids, "attention_mask": mask, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets})
    assert_same(got, step(eager, {"input_ids": ids, "attention_mask": added}))


def test_lengths_in_place_of_offsets_are_refused():
    lengths = torch.tensor([90, 50], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seq_lens must never decrease"):
        small("llama", "cpu")[0](batch("cpu")["input_ids"][:1], cu_seq_lens_q=lengths, cu_seq_lens_k=lengths)


def test_a_mask_of_ones_costs_nothing():
    build = transformers.AttentionMaskInterface()["flexattn"]
    ones, step = torch.ones(2, 9, dtype=torch.bool), {"q_offset": 8, "allow_is_causal_skip": True}
    assert build(2, 1, 9, attention_mask=ones, **step) is None
    assert build(2, 9, 9, attention_mask=ones)._of_model.real is None
    assert build(2, 1, 12, attention_mask=ones, **step)._of_model.real.sum() == 18  # a static cache's spare keys


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_generation(models, device, cache):
    inputs = batch(device, "left", length=7)  # the window fills up on the way
    options = dict(max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    got = models[0].generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
    want = models[1].generate(**inputs, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_near(torch.stack(got.logits), torch.stack(want.logits), TOLERANCE, 0, "logits")


def test_a_prompt_in_chunks(models, device):
    inputs = batch(device, "left", length=30)
    ids, real, cache, parts = inputs["input_ids"], inputs["attention_mask"], None, []
    for start, stop in ((0, 13), (13, 27), (27, 30)):
        result = models[0](ids[:, start:stop], attention_mask=real[:, :stop], past_key_values=cache)
        cache, parts = result.past_key_values, [*parts, result.logits]
    assert_near(torch.cat(parts, 1)[real.bool()], models[1](**inputs).logits[real.bool()], TOLERANCE, 0, "logits")


def test_dropout_is_for_training_and_follows_the_seed(device):
    ours, eager = small("llama", device, attention_dropout=0.2)
    inputs = batch(device, length=20)
    assert_same(step(ours, inputs), step(eager, inputs))

    def logits(model, seed):
        torch.manual_seed(seed)
        return model.train()(**inputs).logits.detach()

    assert torch.equal(logits(ours, 0), logits(ours, 0))
    spread, eager_spread = (torch.stack([logits(model, n) for n in range(16)]).std(0).mean() for model in (ours, eager))
    assert 0.9 < spread / eager_spread < 1.1


def test_checkpointing_repeats_the_dropout(device):
    ours, _ = small("gemma2", device, attention_dropout=0.2)
    inputs = batch(device, "right", length=20) | {"use_cache": False}
    torch.manual_seed(1)
    want = step(ours.train(), inputs)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(1)
    assert_same(step(ours, inputs), want)


def test_attention_weights(models, device):
    inputs = batch(device, length=20)
    got, want = (model(**inputs, output_attentions=True).attentions for model in models)
    assert_near(torch.stack(got), torch.stack(want), TOLERANCE, 0, "weights")


@pytest.mark.parametrize("form", ["block mask", "bool", "float"])
def test_the_users_own_mask(device, form):
    (ours, eager), inputs = small("llama", device), batch(device)
    prefix = flexattn.masks.prefix_lm(30)
    visible = flexattn.create_mask(prefix, 3, 1, LENGTH, LENGTH, device)
    added = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    block_mask = flexattn.create_block_mask(prefix, None, None, LENGTH, LENGTH, device)
    given = {"block mask": block_mask, "bool": visible, "float": added}[form]
    assert_same(step(ours, inputs | {"attention_mask": given}), step(eager, inputs | {"attention_mask": added}))


def test_compiles_as_one_graph(device):
    (ours, eager), inputs = small("gemma2", device), batch(device, "left")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    assert_same(*(step(model, inputs, inputs["attention_mask"]) for model in (compiled, eager)))


def test_compiled_decoding_with_a_static_cache_settles(device):
    (ours, eager), inputs, graphs = small("llama", device), batch(device, "left", length=7), []
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    options = dict(max_new_tokens=8, do_sample=False)
    got = ours.generate(**inputs, **options, cache_implementation="static", disable_compile=True)
    assert torch.equal(got, eager.generate(**inputs, **options))
    assert len(graphs) == 2  # the prompt, and a token


def test_an_encoder(device):
    sizes = dict(vocab_size=97, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    model = AutoModel.from_config(transformers.BertConfig(**sizes, initializer_range=0.2), attn_implementation="eager")
    for inputs in (batch(device), batch(device, "right")):
        assert_same(*(step(one, inputs, inputs.get("attention_mask")) for one in beside_eager(model, device)))


def test_an_encoder_and_decoder_with_learned_position_biases(device):
    def built(implementation):
        torch.manual_seed(0)
        sizes = dict(vocab_size=97, d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=2)
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        return AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation).to(device).eval()

    models, inputs = (built("flexattn"), built("eager")), batch(device, "right", length=40)
    answers = {"decoder_input_ids": inputs["input_ids"][:, :11]}
    assert_same(*(step(model, inputs | answers) for model in models))
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=4, do_sample=False) for model in models))


def gemma4(device):
    """Its last layers take the keys of earlier ones, and only the queries whose logits are wanted."""
    sizes = SMALL | dict(num_hidden_layers=4, global_head_dim=16, vocab_size_per_layer_input=97, sliding_window=9)
    layers = dict(layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2)
    config = transformers.Gemma4TextConfig(**sizes, **layers, hidden_size_per_layer_input=8)
    return beside_eager(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), device)


@pytest.mark.parametrize("kept", [0, 3])
def test_shared_keys(device, kept):
    models, inputs = gemma4(device), batch(device, "left", length=20) | {"logits_to_keep": kept}
    assert_same(*(step(model, inputs, inputs["attention_mask"][:, -kept:]) for model in models))
    ids = inputs["input_ids"][:1]
    packed = {"input_ids": ids, "position_ids": torch.cat([torch.arange(14), torch.arange(6)])[None].to(device)}
    want = models[1](ids[:, 14:]).logits[:, -3:]
    assert_near(models[0](**packed, logits_to_keep=kept, use_cache=True).logits[:, -3:], want, TOLERANCE, 0, "packed")
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(model.generate(**prompt, max_new_tokens=3, do_sample=False) for model in models))


def test_a_model_that_computes_on_its_mask():
    sizes = dict(moe_intermediate_size=32, n_routed_experts=2, num_experts_per_tok=2, q_lora_rank=16, o_lora_rank=16)
    sizes |= SMALL | dict(num_key_value_heads=1, o_groups=2, sliding_window=5)
    config = transformers.DeepseekV4Config(**sizes, experts_implementation="eager")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    models, inputs = beside_eager(model, "cpu"), batch("cpu", "right", length=20)
    assert_same(*(step(one, inputs, inputs["attention_mask"]) for one in models))
    prompts = batch("cpu", "left", length=20)
    assert torch.equal(*(one.generate(**prompts, max_new_tokens=5, do_sample=False) for one in models))


def test_a_model_that_drops_block_masks_is_refused():
    model = AutoModelForCausalLM.from_config(transformers.DogeConfig(**SMALL), attn_implementation="flexattn")
    for mask in (None, flexattn.create_block_mask(flexattn.masks.causal, None, None, 20, 20, "cpu")):
        with pytest.raises(ValueError, match="Doge drops a BlockMask"):
            model(**batch("cpu", length=20), attention_mask=mask)


@pytest.mark.parametrize("change", ["both sides", "another mod"])
def test_a_mask_that_the_user_sliced_is_packed_as_it_stands(change):
    (ours, eager), ids = small("llama", "cpu"), batch("cpu", length=20)["input_ids"][:1]
    whole = flexattn.create_block_mask(
        flexattn.masks.causal, None, None, 30, 30 if change == "both sides" else 20, "cpu"
    )
    mask = whole[:, :, 10:, -20:]
    if change == "another mod":
        mask.mask_mod = flexattn.masks.causal
    offsets = torch.tensor([0, 14, 20], dtype=torch.int32)
    got = ours(ids, attention_mask=mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits[:, 14:]
    assert_near(got, eager(ids[:, 14:]).logits, TOLERANCE, 0, "logits")


VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
IMAGE = 96  # its token


def with_images(counts, device):
    inputs = batch(device, "right", length=40)
    inputs = {"input_ids": inputs["input_ids"][:2].clamp(max=90), "attention_mask": inputs["attention_mask"][:2]}
    for row, count in enumerate(counts):
        inputs["input_ids"][row, 2 + row : 2 + row + count] = IMAGE
    return inputs, (inputs["input_ids"] == IMAGE).int()


def vit(device):
    config = transformers.ViTConfig(**VISION, image_size=48, initializer_range=0.2)
    return config, {"pixel_values": torch.randn(2, 3, 48, 48, device=device)}


def gemma3(device):
    """An image's tokens see each other in both directions."""
    text, vision = SMALL | {"sliding_window": 9}, VISION | {"image_size": 16}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=IMAGE
    )
    inputs, marks = with_images((16, 16), device)
    return config, inputs | {"token_type_ids": marks, "pixel_values": torch.randn(2, 3, 16, 16, device=device)}


def qwen2_5_vl(device):
    """Its tower packs the images, and cuts them into windows."""
    text = SMALL | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, patch_size=4, out_hidden_size=64)
    vision |= dict(window_size=16, fullatt_block_indexes=[1], initializer_range=0.2)
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    inputs, marks = with_images((6, 8), device)
    images = {"pixel_values": torch.randn(56, 96), "image_grid_thw": torch.tensor([[1, 4, 6], [1, 8, 4]])}
    return config, inputs | {name: x.to(device) for name, x in images.items()} | {"mm_token_type_ids": marks}


@pytest.mark.parametrize("make", [vit, gemma3, qwen2_5_vl])
def test_vision_and_multimodal_models(device, make):
    config, inputs = make(device)
    models = beside_eager(AutoModel.from_config(config, attn_implementation="eager"), device)
    assert_same(*(step(model, inputs, inputs.get("attention_mask")) for model in models))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.compiler.set_stance("force_eager")  # on a CPU, PyTorch's kernel would need a C++ compiler
@torch.no_grad()
def test_transformers_own_flex_path_takes_our_mask():
    (theirs, eager), inputs, prefix = small("llama", "cpu"), batch("cpu"), flexattn.masks.prefix_lm(30)
    theirs.set_attn_implementation("flex_attention")
    got = theirs(**inputs, attention_mask=flexattn.create_block_mask(prefix, None, None, LENGTH, LENGTH, "cpu"))
    added = torch.where(flexattn.create_mask(prefix, 3, 1, LENGTH, LENGTH, "cpu"), 0.0, -torch.inf)
    assert_near(got.logits, eager(**inputs, attention_mask=added).logits, TOLERANCE, 0, "logits")


@pytest.mark.parametrize("keyword", ["indices", "block_indices", "sinks", "head_mask"])
def test_what_cannot_be_honoured_raises(keyword):
    with pytest.raises(ValueError, match=f"LlamaAttention attends with `{keyword}`"):
        small("llama", "cpu")[0](**batch("cpu", length=8), **{keyword: torch.zeros(1)})


def test_a_pretrained_model(device):
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompts = ["The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns living in"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    models = [
        AutoModelForCausalLM.from_pretrained(name, attn_implementation=implementation).to(device)
        for implementation in ("flexattn", "eager")
    ]
    assert_same(*(step(model, inputs, inputs["attention_mask"]) for model in models))
    got, want = (tokenizer.batch_decode(one.generate(**inputs, max_new_tokens=20, do_sample=False)) for one in models)
    assert got == want
