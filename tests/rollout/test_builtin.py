from dataclasses import replace

import numpy as np
import pytest
import torch

from chatflow.models.language import LanguageModel
from chatflow.parallel.forwards import replaced_by
from chatflow.records.errors import Refused, RunFailed
from chatflow.rollout.builtin.engine import BuiltinEngine
from chatflow.rollout.engine import Rollout
from scripts.harness.tiny import save_tiny_lm
from tests.models.architectures import PACKED, PADDED, save
from tests.models.reference import CPU, assert_close, plain_lm, plain_scores, row
from tests.rollout.sampled import PARAMS, assert_exact_logprobs, requests, tokens


@pytest.mark.parametrize("name", [*PACKED, *PADDED])
def test_logprobs_match_plain_transformers_under_any_budget(tmp_path, name):
    path = save(tmp_path, name)
    model, plain = LanguageModel.load(path, **CPU), plain_lm(path)
    ample, tight = (BuiltinEngine(model, *budgets).sample(requests(), PARAMS) for budgets in ((4096, 512), (70, 8)))
    assert tokens(ample) == tokens(tight)
    assert {completion.finish_reason for completion in ample} == {"stop", "length"}
    rows = [row(request.prompt, done.tokens) for request, done in zip(requests(), ample, strict=True)]
    with torch.no_grad():
        if name == "longrope":  # a token's distribution depends on the length so far
            steps = [(one.tokens[: t + 1], one.tokens[t + 1]) for one in rows for t in one.predictors]
            logits = [(plain(torch.from_numpy(past)[None]).logits[0, -1], token) for past, token in steps]
            expected = torch.stack([(scores / 0.6).log_softmax(0)[token] for scores, token in logits])
        else:
            expected = plain_scores(plain, rows, 0.6)[0]
    for completions in (ample, tight):
        assert_close(np.concatenate([completion.logprobs for completion in completions]), expected)


def test_a_row_depends_on_its_seed_and_not_on_its_batch(llama):
    engine, asked = BuiltinEngine(llama, 4096, 512), requests()
    together = tokens(engine.sample(asked, PARAMS))
    order = np.random.default_rng(0).permutation(len(asked))
    assert tokens(engine.sample([asked[i] for i in order], PARAMS)) == [together[i] for i in order]
    assert tokens(BuiltinEngine(llama, 1, 1).sample(asked, PARAMS)) == together
    assert tokens(engine.sample(asked[4:5], PARAMS)) == together[4:5]
    assert len({tuple(ids) for ids in together}) > len(asked) / 2


def test_greedy_decoding_equals_generate(llama):
    (request,) = requests([6], 1)
    (completion,) = BuiltinEngine(llama, 512, 512).sample([request], replace(PARAMS, temperature=0, stop_ids=()))
    prompt = torch.from_numpy(request.prompt)[None]
    # Without a mask, `generate` would hide the pad id inside the prompt.
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    expected = llama.model.generate(prompt, max_new_tokens=12, **options)[0, 6:]
    assert completion.tokens.tolist() == expected.tolist()
    assert_close(completion.logprobs, llama([row(request.prompt, completion.tokens)], 0.6)[0].detach())


def test_any_of_several_stop_ids_ends_a_row_and_is_kept(llama):
    engine, asked = BuiltinEngine(llama, 512, 512), requests([5], 1)
    hot = replace(PARAMS, temperature=3.0, stop_ids=())
    (free,) = tokens(engine.sample(asked, hot))
    for last, limit in ((1, 12), (1, 2), (0, 1)):
        params = replace(hot, stop_ids=(free[5], free[last]), max_new_tokens=limit)
        (done,) = engine.sample(asked, params)
        assert (done.tokens.tolist(), done.finish_reason) == (free[: last + 1], "stop")


def test_the_models_own_sampling_defaults_are_ignored(tmp_path, llama):
    path = save_tiny_lm(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "temperature": 0.1}')
    ours, theirs = (BuiltinEngine(model, 512, 512) for model in (LanguageModel.load(path, **CPU), llama))
    assert tokens(ours.sample(requests(), PARAMS)) == tokens(theirs.sample(requests(), PARAMS))


@pytest.mark.parametrize("seed", range(4))
def test_rows_may_arrive_pause_grow_and_leave_at_any_pass(llama, seed):
    random, budget = np.random.default_rng(seed), 130 + 60 * seed
    engine, rows = BuiltinEngine(llama, budget, 16), []
    coming = [Rollout(request, PARAMS, engine) for request in requests(random.integers(1, 30, 4))]
    while coming or not all(each.finished for each in rows):
        if coming and random.random() < 0.4:
            rows.append(coming.pop(random.integers(len(coming))))
            rows[-1].in_episode = random.random() < 0.7
        for each in rows:
            if each.in_episode and not each.remaining_tokens and random.random() < 0.15:
                each.in_episode = len(each.tokens) < 40
                each.begin_turn(random.integers(3, 300, random.integers(12)).tolist(), 4)
        if random.random() < 0.02:
            engine.reset_cache()
        with engine.running():
            engine.decode([each for each in rows if not each.finished], lambda: False)
        cache = engine.decoder.runner.cache
        assert cache.blocks * cache.block_size <= budget
    assert_exact_logprobs(llama, rows)


def test_weights_are_packed_again_only_when_a_few_rows_become_more(llama, monkeypatch):
    sizes = []
    monkeypatch.setattr("chatflow.rollout.builtin.paged.small_batch_forwards", lambda _, rows: sizes.append(rows) or {})
    engine = BuiltinEngine(llama, 4096, 512)
    rows = [Rollout(request, replace(PARAMS, stop_ids=()), engine) for request in requests(samples=6)]
    with engine.running():
        for count in (4, 3, 9, 20, 30):
            engine.decode(rows[:count], lambda: False)
    assert sizes == [4, 9, 20]


def test_new_weights_are_used_at_once(tmp_path):
    model, other = (LanguageModel.load(save_tiny_lm(tmp_path / str(i), seed=i), **CPU) for i in range(2))
    engine = BuiltinEngine(model, 512, 512)
    before = tokens(engine.sample(requests(), PARAMS))
    model.load_state_dict(other.state_dict())
    after = tokens(engine.sample(requests(), PARAMS))
    assert before != after == tokens(BuiltinEngine(other, 512, 512).sample(requests(), PARAMS))
    assert not any(replaced_by(module) for module in model.modules())


def test_rows_stop_at_the_context(tmp_path):
    engine = BuiltinEngine(LanguageModel.load(save_tiny_lm(tmp_path, "gpt2", n_positions=16), **CPU), 512, 512)
    completions = engine.sample(requests([2, 13, 16], 1), replace(PARAMS, stop_ids=()))
    assert [(len(c.tokens), c.finish_reason) for c in completions] == [(n, "length") for n in (12, 3, 0)]
    assert engine.sample([], PARAMS) == []
    for length, message in ((17, "17 tokens"), (0, "no tokens")):
        with pytest.raises(Refused, match=message):
            engine.sample(requests([length], 1), PARAMS)


def test_diverged_weights_are_an_error(tmp_path):
    model = LanguageModel.load(save_tiny_lm(tmp_path), **CPU)
    model.model.model.norm.weight.detach().fill_(torch.nan)
    with pytest.raises(RunFailed, match="not finite"):
        BuiltinEngine(model, 512, 512).sample(requests(), replace(PARAMS, top_p=0.9))
