"""The padded path under the habits of transformers 5.17, which are simulated so that any version can run the tests."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from chatflow.models.body import Body
from chatflow.models.probe import choose_body
from chatflow.rollout.builtin.padded import cache_is_exact
from scripts.harness.tiny import save_tiny_lm
from tests.models.reference import assert_close, mixed_rows, plain_lm


@pytest.mark.parametrize("name", ["cache", "cache_params", "past_key_values"])
def test_the_cache_is_used_under_each_of_its_names(tmp_path, name):
    model = plain_lm(save_tiny_lm(tmp_path, "bloom"))
    original = model.forward
    own_name = "cache" if "cache" in original(torch.tensor([[3]]), use_cache=True) else "past_key_values"

    def run(input_ids, use_cache, given):
        output = original(input_ids=input_ids, use_cache=use_cache, **{own_name: given})
        return SimpleNamespace(logits=output.logits, **{name: output.get(own_name)})

    model.forward = {
        "cache": lambda input_ids, use_cache, cache=None: run(input_ids, use_cache, cache),
        "cache_params": lambda input_ids, use_cache, cache_params=None: run(input_ids, use_cache, cache_params),
        "past_key_values": lambda input_ids, use_cache, past_key_values=None: run(
            input_ids, use_cache, past_key_values
        ),
    }[name]
    with torch.no_grad():
        assert cache_is_exact(model)


def test_a_soft_cap_applies_even_if_transformers_chooses_an_attention_that_ignores_it(tmp_path, monkeypatch):
    def ignoring_the_cap(*args, softcap=None, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)

    path, rows = save_tiny_lm(tmp_path, "gemma2"), mixed_rows()
    model, eager = plain_lm(path), plain_lm(path)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", ignoring_the_cap)
    model.config._attn_implementation = "sdpa"
    states = Body(model.base_model, packed=False).states(rows, [one.predictors for one in rows])
    alone = [eager.base_model(torch.from_numpy(one.tokens)[None]).last_hidden_state[0, one.predictors] for one in rows]
    assert_close(states, torch.cat(alone))
    assert choose_body(model).packed
    assert model.config._attn_implementation == "sdpa"
