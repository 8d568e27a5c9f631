"""The examples."""

import copy
import functools
import itertools

import torch
from torch.nn.attention import flex_attention as pytorch_flex

import flexattn
from examples import train_gpt, train_meanflow
from examples.train_gpt import GPT, START, Size

SIZE = Size(layers=2, heads=2, head_dim=16, batch=2, length=400)


def alone(model, tokens):
    """One document's logits, by the reference."""
    attend = functools.partial(flexattn.reference.flex_attention, mask_mod=flexattn.masks.causal, dtype=torch.float32)
    return model(torch.as_tensor(tokens)[None], [attend] * SIZE.layers)[0]


def test_training_lowers_the_loss_and_moves_the_bias(device):
    model = GPT(SIZE).to(device)
    before = model.layers[0].bias.detach().clone()
    losses, _ = train_gpt.train(model, 40, device)
    assert losses[0] > 5 and losses[-1] < 3
    moved = model.layers[0].bias != before
    assert moved[:, train_gpt.REACH - 3 : train_gpt.REACH + 1].all() and not moved[:, train_gpt.REACH + 1 :].any()


def test_each_packed_document_is_on_its_own():
    model, rows = GPT(SIZE), next(train_gpt.batches(SIZE, "cpu"))
    logits = []
    for tokens in rows[:, :-1]:
        edges = sorted({0, *(tokens == START).nonzero()[:, 0].tolist(), len(tokens)})
        assert len(edges) > 2
        logits += [alone(model, tokens[start:stop]) for start, stop in itertools.pairwise(edges)]
    want = torch.nn.functional.cross_entropy(torch.cat(logits), rows[:, 1:].flatten())
    torch.testing.assert_close(train_gpt.loss_of(model, rows), want)
    torch.testing.assert_close(torch.compile(train_gpt.loss_of, fullgraph=True, backend="aot_eager")(model, rows), want)
    with torch.no_grad():  # it has no backward on a CPU
        torch.testing.assert_close(train_gpt.loss_of(model.requires_grad_(False), rows, pytorch_flex), want)


def test_paged_generation_gives_the_text_of_whole_forward_passes():
    model, prompts = GPT(SIZE), ["", "A prompt that is longer than one page", "é"]
    for parameter in model.layers.parameters():  # so that the next token depends on more than the last
        parameter.data *= 3
    for prompt, text in zip(prompts, train_gpt.generate(model, prompts, 20, temperature=0), strict=True):
        known = 1 + len(prompt.encode())
        assert text[:known] == [START, *prompt.encode()] and len(text) == known + 20
        assert text[known:] == alone(model, text[:-1])[known - 1 :, :START].argmax(1).tolist()


def test_meanflows_loss_falls_and_follows_the_dense_models(device):
    model = train_meanflow.Velocity().to(device)
    attends = (train_meanflow.fused, train_meanflow.dense)
    ours, dense = (torch.tensor(train_meanflow.train(copy.deepcopy(model), f, 20, device)) for f in attends)
    torch.testing.assert_close(ours, dense, atol=0, rtol=1e-3)
    assert ours[-5:].mean() < 0.8 * ours[:2].mean()
