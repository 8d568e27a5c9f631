"""transformers' models that choose keys for each query, against their own eager attention."""

import pytest
import torch
import transformers

import flexattn
from flexattn.integrations import indexers
from flexattn.integrations import transformers as adapter
from tests.adoption.test_transformers import TOLERANCE, assert_same, batch, beside_eager, step
from tests.judge import assert_near

#: Each model takes those that its configuration has.
SIZES = dict(
    vocab_size=97, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4, head_dim=16,
    initializer_range=0.2, pad_token_id=0, bos_token_id=None, eos_token_id=None, moe_intermediate_size=16,
    n_routed_experts=2, num_local_experts=2, num_experts=2, num_experts_per_tok=2, n_group=1, topk_group=1,
    shared_experts_intermediate_size=16, shared_expert_intermediate_size=16, shared_intermediate_size=16,
    dense_intermediate_size=16, mlp_only_intermediate_size=16, kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8,
    qk_nope_head_dim=8, v_head_dim=8, index_topk=8, index_head_dim=16, index_n_heads=2, index_block_size=4,
    index_topk_blocks=2, rotary_dim=8, indexer_budget=8, indexer_head_dim=16, indexer_n_heads=2, hc_lowrank=8,
)  # fmt: skip
LATENT, INDEXED = {"num_key_value_heads": 4}, {"layer_types": ["indexed_attention"] * 2}
FAMILIES = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT,
    "hy_v4": LATENT,
    "qwen4": INDEXED | {"num_key_value_heads": 2},
    "minimax_m3_vl": INDEXED | {"num_key_value_heads": 2},
}


def small(family, device, **more):
    default = transformers.AutoConfig.for_model(family).get_text_config()
    sizes = {name: size for name, size in SIZES.items() if name in default.to_dict()} | FAMILIES.get(family, more)
    config = type(default)(**sizes, experts_implementation="eager")
    return beside_eager(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), device)


@pytest.fixture
def listed(monkeypatch):
    """For each call of attention, whether it took lists."""
    calls, attention = [], adapter.flex_attention

    def watched(*arguments, **keywords):
        calls.append("key_indices" in keywords)
        return attention(*arguments, **keywords)

    monkeypatch.setattr(adapter, "flex_attention", watched)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_greedy_text(family, device, listed, monkeypatch):
    models, inputs = small(family, device), batch(device, "left", length=30)
    for cache in ("dynamic", "static"):
        settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
        assert torch.equal(*(model.generate(**inputs, **settings) for model in models))
    assert listed[-1] and listed[0] == (family == "minimax_m3_vl")
    want = step(models[1], inputs, inputs["attention_mask"])
    assert_same(step(models[0], inputs, inputs["attention_mask"]), want)
    monkeypatch.setattr(indexers, "_DENSE_ROWS", 1)
    assert_same(step(models[0], inputs, inputs["attention_mask"]), want)
    assert listed[-1]


def test_the_weights_are_over_all_keys():
    inputs = batch("cpu", length=14)
    got, want = (model(**inputs, output_attentions=True).attentions for model in small("minimax_m3_vl", "cpu"))
    assert_near(torch.stack(got), torch.stack(want), TOLERANCE, 0, "weights")


def test_packed_sequences_are_kept_apart_or_refused(monkeypatch):
    monkeypatch.setattr(indexers, "_DENSE_ROWS", 1)
    offsets, positions = torch.tensor([0, 11, 30]), torch.cat([torch.arange(11), torch.arange(19)])[None]
    inputs = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    ids = torch.randint(1, 97, (1, 30))
    assert_near(*(model(ids, **inputs).logits for model in small("deepseek_v32", "cpu")), TOLERANCE, 0, "logits")
    with pytest.raises(ValueError, match="chooses blocks across packed sequences"):
        small("minimax_m3_vl", "cpu")[0](ids, **inputs)


@pytest.mark.parametrize(("q_len", "list_heads"), [(1, 1), (20, 1), (20, 2)])
def test_indices_count_beside_a_mask_that_does_not_hold_them(q_len, list_heads):
    """So transformers 5.17 passes them."""
    query, key, value = torch.randn(2, 4, q_len, 8), *torch.randn(2, 2, 2, 20, 8)
    indices, mask = torch.rand(2, list_heads, q_len, 20).argsort()[..., :6], torch.rand(2, 1, q_len, 20) < 0.7
    got, _ = adapter._attend(torch.nn.Identity(), query, key, value, mask, indices=indices.squeeze(1))
    keywords = {"key_indices": indices, "mask_mod": lambda b, h, q, kv: mask[b, 0, q, kv], "enable_gqa": True}
    assert_near(got.transpose(1, 2), flexattn.reference.flex_attention(query, key, value, **keywords), 1e-5, 0, "out")
