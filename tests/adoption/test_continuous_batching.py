"""transformers' `generate_batch` on flexattn, against eager attention over each whole text."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from flexattn.integrations import paged_cache
from tests.adoption.test_transformers import CONFIGS, SMALL, beside_eager, small

#: Prompts are cut into chunks and span pages, and requests join a batch that is decoding.
TIGHT = {"page_size": 6, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 3}
NEW_TOKENS = 12


def generate(model, prompts, **settings):
    config = transformers.ContinuousBatchingConfig(**TIGHT | settings, return_logprobs=True)
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(prompts, greedy, config).values())


def check_against_eager(ours, eager, prompts, **settings):
    outputs = generate(ours, prompts, **settings)
    assert [output.error for output in outputs] == [None] * len(prompts)
    assert ours.config._attn_implementation == "flexattn"
    for output in outputs:
        ids = torch.tensor([output.prompt_ids + output.generated_tokens[:-1]], device=eager.device)
        with torch.no_grad():
            best = eager(ids).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert output.generated_tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(output.logprobs), best.values.cpu(), atol=2e-4, rtol=0)


def random_prompts():
    """The last starts as the first does, whose pages it may share."""
    prompts = [torch.randint(1, 97, (length,)).tolist() for length in (40, 3, 21, 1)]
    return [*prompts, prompts[0][:30] + prompts[1]]


@pytest.fixture
def paged_calls(monkeypatch):
    """Each one's page size, and whether a sequence has several queries."""
    calls, attention = set(), paged_cache.flex_attention_paged

    def watched(query, keys, values, table, lengths, **keywords):
        calls.add((keys.shape[1], len(query) > len(lengths)))
        return attention(query, keys, values, table, lengths, **keywords)

    monkeypatch.setattr(paged_cache, "flex_attention_paged", watched)
    return calls


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_tokens_and_their_probabilities(device, family, paged_calls):
    ours, eager = small(family, device)
    ours.set_experts_implementation("batched_mm")  # the eager ones wait for the GPU, which a CUDA graph cannot
    check_against_eager(ours, eager, random_prompts())
    assert paged_calls >= {(6, True), (6, False)} and ((1, False) in paged_calls) == (family != "llama")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_batches_that_are_padded_as_for_a_cuda_graph(family, monkeypatch):
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(runner, "pad_inputs", property(lambda self: True, lambda self, value: None), raising=False)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "max_requests_per_batch": 4}
    check_against_eager(*small(family, "cpu"), random_prompts()[:3], **padding)


def test_a_latent_cache_is_expanded_by_its_model():
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    config = transformers.DeepseekV3Config(**SMALL | {"num_key_value_heads": 4, "head_dim": 8}, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    check_against_eager(*beside_eager(model, "cpu"), random_prompts()[:3])


def test_keys_that_change_after_caching_are_refused():
    model = AutoModelForCausalLM.from_config(transformers.DiffLlamaConfig(**SMALL), attn_implementation="flexattn")
    (output,) = generate(model, random_prompts()[1:2])
    assert "changes its keys or values after it has cached them" in output.error


def test_other_implementations_run_as_before(paged_calls):
    model = small("gemma2", "cpu")[1]
    assert [len(output.generated_tokens) for output in generate(model, random_prompts()[:2])] == [NEW_TOKENS] * 2
    assert not paged_calls


def test_a_pretrained_model(device):
    name = "distilbert/distilgpt2"
    prompts = ["The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns living in"]
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    check_against_eager(*beside_eager(model, device), AutoTokenizer.from_pretrained(name)(prompts).input_ids)
